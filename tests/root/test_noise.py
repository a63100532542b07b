import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import DirichletNoise, RootNoiseMixer, ShapedDirichletNoise, ValidationError
from tests.root.strategies import assert_distribution, by_row, exact_shares, masks, weights

DRAWS = 40_000
CONCENTRATION = st.floats(5e-324, 1.7e308) | st.floats(1e-6, 1e3) | st.floats(5e-324, 1e-6)


def rng():
    return np.random.default_rng(0)


def many(row):
    return np.tile(row, (DRAWS, 1))


def assert_dirichlet(draws, alpha):
    """Means and variances are within five standard errors of the Dirichlet's."""
    mean = alpha / np.sum(alpha)
    variance = mean * (1 - mean) / (np.sum(alpha) + 1)
    squares = (draws - mean) ** 2
    assert (abs(draws.mean(0) - mean) <= 5 * np.sqrt(variance / len(draws))).all()
    assert (abs(squares.mean(0) - variance) <= 5 * squares.std(0) / np.sqrt(len(draws))).all()


@given(masks(), CONCENTRATION, st.data())
def test_any_concentration_gives_a_distribution(mask, size, data):
    assert_distribution(DirichletNoise(alpha=size).sample(mask, rng()), mask)
    assert_distribution(DirichletNoise(total=size).sample(mask, rng()), mask)
    shaped = ShapedDirichletNoise(total=size, cap=data.draw(CONCENTRATION))
    assert_distribution(shaped.sample(mask, rng(), weights(data.draw, mask)), mask)


def test_at_a_huge_alpha_a_draw_is_its_mean():
    assert_allclose(DirichletNoise(1.78e308).sample([1, 1, 0], rng()), [0.5, 0.5, 0])


@pytest.mark.parametrize("alpha", [1e-320, 1e-6, 1e-4, 1e-2, 0.03, 0.3, 1, 10, 1e3])
def test_moments_match_the_dirichlet(alpha):
    mask = np.array([1, 0, 1, 1, 1])
    assert_dirichlet(DirichletNoise(alpha).sample(many(mask), rng()), alpha * mask)


def test_a_total_is_shared_by_each_roots_own_legal_count():
    mask = np.array([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]])
    draws = DirichletNoise(total=2).sample(np.tile(mask, (DRAWS, 1, 1)), rng())
    assert_dirichlet(draws[:, 0], mask[0] * 1.0)
    assert_dirichlet(draws[:, 1], mask[1] * 0.4)
    by_total, by_alpha = DirichletNoise(total=2), DirichletNoise(alpha=1)
    assert_array_equal(by_total.sample(mask[0], rng()), by_alpha.sample(mask[0], rng()))


def test_at_a_tiny_alpha_each_action_is_largest_equally_often():
    mask = many([True] * 4)
    draws = DirichletNoise(1e-4).sample(mask, rng())
    assert_distribution(draws, mask)
    assert_allclose(np.bincount(draws.argmax(1)) / DRAWS, 0.25, atol=0.01)


@pytest.mark.parametrize("total", [1e-320, 1e-3, 10.83])
def test_shaped_noise_has_katagos_concentrations(total):
    priors = many([0.9, 0.0989, 0.001, 0.0001])
    draws = ShapedDirichletNoise(total).sample(priors > 0, rng(), priors)
    assert_dirichlet(draws, total * np.array([0.375, 0.375, 0.125, 0.125]))


def test_shaped_defaults():
    assert ShapedDirichletNoise() == ShapedDirichletNoise(total=10.83, cap=0.01)


@given(masks(), st.integers(0, 1000), st.sampled_from([0.01, 0.2]))
def test_shaped_shares_match_a_naive_oracle(mask, seed, cap):
    def naive(priors, mask):
        logs = np.log(np.minimum(exact_shares(priors, mask).astype(float), cap) + 1e-20)
        above = np.where(mask & (logs > logs[mask].mean() + 1e-9), logs - logs[mask].mean(), 0)
        even = mask / mask.sum()
        return (even + above / above.sum()) / 2 if above.any() else even

    priors = np.random.default_rng(seed).lognormal(0, 4, mask.shape)
    priors[priors < 0.05] = 0
    priors += ~(priors * mask).any(-1, keepdims=True)
    shares = ShapedDirichletNoise(1e300, cap).sample(mask, rng(), priors)  # A draw is its mean.
    assert_allclose(shares, by_row(naive, priors, mask), rtol=1e-9)


def test_shaped_noise_is_even_for_priors_without_mass():
    mixer = RootNoiseMixer(noise=ShapedDirichletNoise(1e300), on_zero_mass="uniform")
    assert_allclose(mixer.explore([0, 0, 1], [1, 1, 0]), [0.5, 0.5, 0])


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, True, "1"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (DirichletNoise, "alpha"),
        (DirichletNoise, "total"),
        (ShapedDirichletNoise, "total"),
        (ShapedDirichletNoise, "cap"),
    ],
)
def test_parameters_must_be_positive_numbers(kind, name, value):
    with pytest.raises(ValidationError, match=f"^{name}: "):
        kind(**{name: value})


def test_parameters_become_plain_floats():
    assert type(DirichletNoise(np.float32(0.5)).alpha) is float


def test_exactly_one_of_alpha_and_total():
    with pytest.raises(ValidationError, match="got neither"):
        DirichletNoise()
    with pytest.raises(ValidationError, match="got both"):
        DirichletNoise(alpha=1, total=1)


def test_a_refused_sample_draws_nothing():
    generator = rng()
    with pytest.raises(ValidationError, match="legal_mask"):
        DirichletNoise(1).sample([0, 0], generator)
    with pytest.raises(ValidationError, match="priors"):
        ShapedDirichletNoise().sample([1, 1], generator, [1, -1])
    with pytest.raises(ValidationError, match="rng"):
        DirichletNoise(1).sample([1, 1], np.random)
    assert generator.random() == rng().random()
