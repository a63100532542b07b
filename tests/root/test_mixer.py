import copy
import pickle
import random
from fractions import Fraction
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import DirichletNoise, RootNoiseMixer, ShapedDirichletNoise, ValidationError
from tests.root.strategies import (
    EPSILON,
    assert_distribution,
    by_row,
    exact_shares,
    masks,
    weights,
)

T, F = True, False
NAN, INF = np.nan, np.inf


@st.composite
def mixtures(draw, **options):
    mask = draw(masks())
    return weights(draw, mask, **options), weights(draw, mask, **options), mask


@pytest.mark.parametrize(
    ("priors", "noise", "mask", "epsilon", "expected"),
    [
        ([2, 1, 0], [0, 3, 4], [T, T, F], 0.25, [0.5, 0.5, 0]),
        ([1, 3, 5], [4, 0, 96], [T, T, F], 1, [1, 0, 0]),
        ([10, 0, 2], [7, 8, 5], [F, F, T], 0.6, [0, 0, 1]),
        ([0.5, 0.5, 0, 0], [0.1, 0.3, 0.4, 0.2], [T, T, F, F], 0.25, [0.4375, 0.5625, 0, 0]),
        ([0.03, 0.01, 0.96], [0, 1, 0], [T, T, F], 0.25, [0.5625, 0.4375, 0]),
        ([1, 5, 3], [1, 5, 3], np.array([1, 0, 1], np.int8), 0.25, [0.25, 0, 0.75]),
        ([1e308, 1e308], [1e-320, 1e-320], [T, T], 0.25, [0.5, 0.5]),
        ([0, 0], [1, 3], [T, T], 1, [0.25, 0.75]),
        ([1, 3], [0, 0], [T, T], 0, [0.25, 0.75]),
    ],
)
def test_worked_examples(priors, noise, mask, epsilon, expected):
    assert_allclose(RootNoiseMixer(epsilon).apply(priors, noise, mask), expected, rtol=1e-15)


def test_zero_mass_is_an_error_unless_treated_as_uniform():
    inputs = [0, 0, 1], [1, 0, 0], [T, T, F]
    with pytest.raises(ValidationError, match=r"priors: .*only zeros.*on_zero_mass"):
        RootNoiseMixer().apply(*inputs)
    lenient = RootNoiseMixer(on_zero_mass="uniform")
    assert lenient.apply(*inputs).tolist() == [0.625, 0.375, 0]
    mixed = lenient.apply([[1, 3], [1, 0]], [[1, 3], [0, 0]], [[T, T], [T, T]])
    assert mixed.tolist() == [[0.25, 0.75], [0.875, 0.125]]


@given(mixtures(), EPSILON)
def test_agrees_with_rational_arithmetic_and_leaves_inputs_alone(inputs, epsilon):
    def exact(priors, noise, mask):
        share = Fraction(epsilon)
        return (1 - share) * exact_shares(priors, mask) + share * exact_shares(noise, mask)

    before = [array.tobytes() for array in inputs]
    mixed = RootNoiseMixer(epsilon).apply(*inputs)
    assert_distribution(mixed, inputs[2])
    assert_allclose(mixed, by_row(exact, *inputs), rtol=1e-12, atol=1e-300)
    assert [array.tobytes() for array in inputs] == before
    assert not any(np.shares_memory(mixed, array) for array in inputs)


@given(mixtures(elements=st.floats(1e-9, 1)), EPSILON, st.floats(1e-290, 1e308))
def test_ignores_scale_and_illegal_actions(inputs, epsilon, scale):
    priors, noise, mask = inputs
    apply = RootNoiseMixer(epsilon).apply
    clean_priors, clean_noise = np.where(mask, priors, 0), np.where(mask, noise, 0)
    mixed = apply(priors, noise, mask)
    assert_array_equal(apply(clean_priors, clean_noise, mask), mixed)
    assert_allclose(apply(clean_priors * scale, noise, mask), mixed, rtol=1e-12)
    assert_allclose(apply(priors, clean_noise * scale, mask), mixed, rtol=1e-12)


@given(mixtures(), EPSILON)
def test_a_batch_equals_its_rows(inputs, epsilon):
    apply = RootNoiseMixer(epsilon).apply
    assert_allclose(apply(*inputs), by_row(apply, *inputs), rtol=0, atol=1e-300)


def test_long_rows_equal_their_batch_bit_for_bit():
    priors, noise, draws = np.random.default_rng(0).random((3, 8, 1000))
    inputs, apply = (priors, noise, draws < 0.7), RootNoiseMixer().apply
    assert_array_equal(apply(*inputs), by_row(apply, *inputs))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        read_only,
        lambda array: array.repeat(2, -1)[..., ::2],
        *(
            lambda array, dtype=dtype: array.astype(dtype)
            for dtype in ("i1", "u1", "u8", "f2", "f4", ">f8", "g", object)
        ),
    ],
)
def test_any_dtype_or_layout_gives_the_same_result(convert, batched):
    inputs = np.array([[[100, 120, 7], [1, 2, 4]], [[0, 3, 4], [9, 9, 1]], [[1, 1, 0], [0, 1, 1]]])
    inputs = inputs if batched else inputs[:, 0]
    mixed = RootNoiseMixer().apply(*map(convert, inputs))
    assert_distribution(mixed, inputs[2] == 1)
    assert_array_equal(mixed, RootNoiseMixer().apply(*inputs.astype(float)))


def test_an_empty_batch_gives_an_empty_result():
    assert RootNoiseMixer().explore(np.ones((0, 3)), np.ones((0, 3), bool)).shape == (0, 3)


@pytest.mark.parametrize("fault", [NAN, -NAN, INF, -INF, -1, -5e-324])
@pytest.mark.parametrize("epsilon", [0, 0.25, 1])
@pytest.mark.parametrize("name", ["priors", "noise"])
def test_a_bad_legal_weight_is_named_with_its_place(name, epsilon, fault):
    inputs = {"priors": np.ones((2, 3)), "noise": np.ones((2, 3)), "legal_mask": [[F, T, T]] * 2}
    inputs[name][1, 2] = fault
    with pytest.raises(ValidationError, match=f"^{name}: .* at index 2 of row 1"):
        RootNoiseMixer(epsilon).apply(**inputs)
    with pytest.raises(ValidationError, match=rf"^{name}: .* at index 2\."):
        RootNoiseMixer(epsilon).apply(**{key: rows[1] for key, rows in inputs.items()})


@pytest.mark.parametrize(
    ("priors", "noise", "mask", "message"),
    [
        ([1, 1], [1], [T, T], r"noise: expected shape \(2,\), got shape \(1,\)"),
        ([1, 1], [1, 1, 1], [T, T], "noise: expected shape"),
        ([1, 1, 1], [1, 1], [T, T], "priors: expected shape"),
        ([[1, 1]] * 2, [[1, 1]] * 2, [T, T], "priors: .*must match legal_mask"),
        ([1, 1], [1, 1], [F, F], r"legal_mask: .*one legal action, got none\."),
        ([[1], [1]], [[1], [1]], [[T], [F]], "legal_mask: .*none in row 1"),
        ([[[1], [1]]], [[[1], [0]]], [[[T], [T]]], "noise: .*only zeros in row 0, 1"),
        ([1, 1], [0, 0], [T, T], "noise: .*only zeros"),
        ([1, 1], [1, 1], [0, 2], "legal_mask: .*only 0 and 1, got 2"),
        ([1, 1], [1, 1], [1, 0.5], "legal_mask: .*only 0 and 1, got 0.5"),
        ([1, 1], [1, 1], [1, 256], "legal_mask: .*only 0 and 1, got 256"),
        ([1, 1], [1, 1], np.array([1, -1], np.int8), "legal_mask: .*only 0 and 1, got -1"),
        ([], [], [], "legal_mask"),
        ([[]], [[]], [[]], "legal_mask: .*last axis"),
        (1, 1, T, "legal_mask: .*last axis"),
        ("ab", [1, 1], [T, T], "priors: expected real numbers"),
    ],
)
def test_bad_input_names_its_cause(priors, noise, mask, message):
    with pytest.raises(ValidationError, match=message):
        RootNoiseMixer().apply(priors, noise, mask)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("epsilon", value) for value in (-0.1, 1.1, NAN, True, "0.5", None)),
        ("noise", 0.3),
        ("noise", DirichletNoise),
        ("on_zero_mass", "skip"),
    ],
)
def test_options_are_checked_when_given_and_when_assigned(name, value):
    with pytest.raises(ValidationError, match=name):
        RootNoiseMixer(**{name: value})
    mixer = RootNoiseMixer()
    with pytest.raises(ValidationError, match=name):
        setattr(mixer, name, value)
    assert repr(mixer) == repr(RootNoiseMixer())


def test_defaults_and_assignment():
    mixer = RootNoiseMixer()
    assert (mixer.epsilon, mixer.noise) == (0.25, DirichletNoise(alpha=0.3))
    mixer.epsilon = 1
    assert mixer.apply([1, 0], [0, 1], [T, T]).tolist() == [0, 1]
    with pytest.raises(TypeError):
        RootNoiseMixer(0.25, DirichletNoise(1))


def test_the_whole_share_of_noise_lands_on_few_legal_actions():
    mask = np.arange(4672) % 156 == 0
    priors = np.random.default_rng(0).dirichlet(np.ones(30))
    dense = np.zeros(4672)
    dense[mask] = priors
    added = RootNoiseMixer(seed=0).explore(dense, mask)[mask] - 0.75 * priors
    assert added.min() > -1e-15
    assert added.sum() == pytest.approx(0.25)


@given(mixtures(), st.sampled_from([DirichletNoise(0.3), ShapedDirichletNoise()]))
def test_explore_applies_what_the_noise_draws(inputs, noise):
    priors, _, mask = inputs
    extra = [priors] if isinstance(noise, ShapedDirichletNoise) else []
    drawn = noise.sample(mask, np.random.default_rng(3), *extra)
    mixer = RootNoiseMixer(noise=noise, seed=3)
    assert_array_equal(mixer.explore(priors, mask), mixer.apply(priors, drawn, mask))


def draw(mixer):
    return tuple(mixer.explore([1, 2, 3], [T, T, T]))


def test_equal_seeds_repeat_and_all_else_differs():
    global_states = pickle.dumps((np.random.get_state(), random.getstate()))
    mixer = RootNoiseMixer(seed=1)
    assert draw(mixer) == draw(RootNoiseMixer(seed=1))
    workers = [*mixer.rng.spawn(2), *np.random.SeedSequence(1).spawn(4)[2:]]
    others = [mixer, mixer, *(RootNoiseMixer(seed=seed) for seed in (1, 2, None, None, *workers))]
    assert len(set(map(draw, others))) == len(others)
    assert pickle.dumps((np.random.get_state(), random.getstate())) == global_states


@pytest.mark.parametrize("priors", [[1, NAN, 1], [0, 0, 0], [1, 1]])
@pytest.mark.parametrize("noise", [DirichletNoise(1), ShapedDirichletNoise()])
def test_a_refused_call_leaves_the_random_state(noise, priors):
    mixer = RootNoiseMixer(noise=noise, seed=0)
    with pytest.raises(ValidationError, match="priors"):
        mixer.explore(priors, [T, T, T])
    assert draw(mixer) == draw(RootNoiseMixer(noise=noise, seed=0))


def test_own_noise_gets_priors_only_if_it_names_them():
    class Scaled:
        def sample(self, legal_mask, rng, first=3):
            return np.array([first, 1]) * legal_mask

    reverse = SimpleNamespace(sample=lambda legal_mask, rng, priors: priors[::-1])
    assert RootNoiseMixer(1, noise=Scaled()).explore([1, 1], [1, 1]).tolist() == [0.75, 0.25]
    assert RootNoiseMixer(1, noise=reverse).explore([1, 3], [1, 1]).tolist() == [0.75, 0.25]


def test_own_noise_is_checked():
    negative = SimpleNamespace(sample=lambda legal_mask, rng: -rng.random(legal_mask.shape))
    mixer = RootNoiseMixer(noise=negative, seed=0)
    with pytest.raises(ValidationError, match=r"noise: .*none negative"):
        draw(mixer)
    assert mixer.rng.random() == np.random.default_rng(0).random()


class Plain(RootNoiseMixer):
    epsilon = 0.25

    def apply(self, priors, noise, legal_mask):
        self.last = super().apply(priors, noise, legal_mask)
        return self.last


@attrs.define
class Redeclared(RootNoiseMixer):
    epsilon: float = 0.5
    label: str = "a"

    def __attrs_post_init__(self):
        self.ready = True


@attrs.define(slots=False)
class Unslotted(RootNoiseMixer):
    epsilon: float = attrs.field(default=0.5, validator=attrs.validators.instance_of((int, float)))


@attrs.define
class Grandchild(Redeclared):
    epsilon: float = 0.75


SUBCLASSES = [Plain, Redeclared, Unslotted, Grandchild]


def test_explore_goes_through_apply():
    mixer = Plain()
    assert mixer.explore([1, 1], [T, T]) is mixer.last


@pytest.mark.parametrize("subclass", SUBCLASSES)
def test_a_redeclared_epsilon_is_still_checked(subclass):
    with pytest.raises(ValidationError, match="epsilon"):
        subclass(epsilon=2)
    mixer = subclass(epsilon=0.125)
    with pytest.raises(ValidationError, match="epsilon"):
        mixer.epsilon = -1
    assert mixer.apply([1, 0], [0, 1], [T, T]).tolist() == [0.875, 0.125]


def test_an_epsilon_computed_by_a_property_is_checked_at_use():
    class Scheduled(RootNoiseMixer):
        epsilon = property(lambda self: 1.5, lambda self, value: None)

    with pytest.raises(ValidationError, match="epsilon"):
        draw(Scheduled())


def test_a_redeclared_default_is_used():
    assert [kind().epsilon for kind in (Redeclared, Unslotted, Grandchild)] == [0.5, 0.5, 0.75]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda mixer: pickle.loads(pickle.dumps(mixer))])
@pytest.mark.parametrize("kind", [RootNoiseMixer, *SUBCLASSES])
def test_copies_keep_attributes_and_random_state(kind, clone):
    mixer = kind(epsilon=0.125, noise=DirichletNoise(total=3), seed=4)
    extras = {} if kind is RootNoiseMixer else {"label": "b", "note": [1]}
    for name, value in extras.items():
        setattr(mixer, name, value)
    twin = clone(mixer)
    assert (type(twin), twin.epsilon) == (kind, 0.125)
    assert {name: getattr(twin, name) for name in extras} == extras
    assert draw(twin) == draw(mixer)
