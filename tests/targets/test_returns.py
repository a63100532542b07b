import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlparts import ValidationError
from rlparts.targets import lambda_returns
from tests.test_docs import ROOT, blocks


def naive(rewards, discounts, values, n, lam, mask, cut):
    lams = np.broadcast_to(lam, len(rewards))

    def look(t, left):
        if discounts[t] == 0:
            return rewards[t]
        if left == 1 or t + 1 == len(rewards) or not mask[t + 1] or cut[t]:
            return rewards[t] + discounts[t] * values[t]
        later = look(t + 1, left - 1)
        return rewards[t] + discounts[t] * ((1 - lams[t]) * values[t] + lams[t] * later)

    return [look(t, n or len(rewards)) if mask[t] else 0 for t in range(len(rewards))]


def rollout(seed, shape, ends=0.1):
    rng = np.random.default_rng(seed)
    discounts = rng.choice([0.9, 0.99, 1], shape) * (rng.random(shape) >= ends)
    return rng.normal(size=shape), discounts, rng.normal(size=shape)


@given(
    seed=st.integers(0, 2**32),
    rows=st.sampled_from([1, 3, 130]),
    length=st.integers(1, 20),
    n=st.none() | st.integers(1, 22),
    lam=st.sampled_from([0, 0.3, 1]),
    rarity=st.sampled_from([0, 0.05, 0.4]),
    time_first=st.booleans(),
)
def test_it_matches_a_naive_recursion(seed, rows, length, n, lam, rarity, time_first):
    rng = np.random.default_rng(seed)
    rewards, discounts, values = rollout(seed + 1, (rows, length), rarity)
    discounts *= rng.choice([-1, 1], discounts.shape)
    padding, cut = rng.random((2, rows, length)) < rarity
    values[discounts == 0] = rng.choice([np.nan, np.inf])
    rewards[padding] = discounts[padding] = values[padding] = np.nan
    arrays = rewards, discounts, values, ~padding, cut
    expected = [naive(*row[:3], n, lam, *row[3:]) for row in zip(*arrays, strict=True)]
    for array in arrays:
        array.flags.writeable = False
    *inputs, mask, cut = (array.T if time_first else array for array in arrays)
    returns = lambda_returns(*inputs, n=n, lam=lam, mask=mask, cut=cut, axis=time_first - 1)
    np.testing.assert_allclose(returns.T if time_first else returns, expected, atol=1e-12)


def test_small_cases():
    assert lambda_returns([1, 1, 1], [0.5, 0.5, 0], [8, 16, np.nan], n=1).tolist() == [5, 9, 1]
    assert lambda_returns([0, 0, 1], [-1, -1, 0], [9, 9, 9]).tolist() == [1, -1, 1]
    assert lambda_returns([1, 1, 1], 0.5, [4, 8, 16], cut=[0, 1, 0]).tolist() == [3.5, 5, 9]
    assert lambda_returns([7, 1, 7], 0.5, [4, 8, 16], mask=[0, 1, 0]).tolist() == [0, 5, 0]


@pytest.mark.parametrize("n", [1, 2, 3, 5, None])
def test_two_players_each_get_the_outcome_as_they_see_it(n):
    rewards, _, values = rollout(0, 9)
    player = np.array([0, 1, 1, 0, 1, 0, 0, 0, 1, 0])  # Some moves earn another turn.
    expected = []
    for t in range(9):
        end = min(t + (n or 9), 9)
        side = np.where(player == player[t], 1, -1)
        bootstrap = 0 if end == 9 else side[end] * values[end - 1]
        expected.append(sum(side[k] * rewards[k] for k in range(t, end)) + bootstrap)
    discounts = np.where(player[1:] == player[:-1], 1, -1) * (np.arange(9) < 8)
    np.testing.assert_allclose(lambda_returns(rewards, discounts, values, n=n), expected)


@pytest.mark.parametrize("shape", [(3, 1), (1, 3, 1), (2, 3, 1)])
def test_a_last_axis_of_one_is_not_taken_for_time(shape):
    ones = np.ones(shape)
    with pytest.raises(ValidationError, match=r"^axis: "):
        lambda_returns(ones, 1, 0 * ones)
    assert (lambda_returns(ones, 1, 0 * ones, axis=-2) == [[3], [2], [1]]).all()
    assert (lambda_returns(ones, 1, 0 * ones, axis=-1) == 1).all()


def test_one_step_alone_needs_no_axis():
    assert lambda_returns([1], 0.5, [4]).tolist() == [3]
    assert lambda_returns([[1]], 0.5, [[4]]).tolist() == [[3]]


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_time_can_be_any_axis(axis):
    arrays = rollout(1, (3, 4, 5))
    moved = lambda_returns(*(np.moveaxis(array, axis, -1) for array in arrays), n=2, lam=0.5)
    returns = lambda_returns(*arrays, n=2, lam=0.5, axis=axis)
    assert (np.moveaxis(returns, axis, -1) == moved).all() and returns.flags.c_contiguous


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_no_steps_give_no_returns(shape):
    assert lambda_returns(np.ones(shape), 1, np.ones(shape), mask=np.ones(shape)).shape == shape


def test_float32_stays_float32():
    small, whole = np.ones(3, np.float32), np.ones(3, np.uint8)
    assert lambda_returns(whole, 0.5, small).dtype == np.float32
    assert lambda_returns(small, np.ones(3), small).dtype == np.float64
    assert lambda_returns(whole * 255, whole, whole).tolist() == [766, 511, 256]


@pytest.mark.parametrize("length", [128, 5000])
def test_float32_keeps_its_digits_over_long_episodes(length):
    ones, gamma = np.ones(length, np.float32), np.float32(0.9993)
    exact = np.cumsum(float(gamma) ** np.arange(length))[::-1]
    np.testing.assert_allclose(lambda_returns(ones, gamma, 0 * ones), exact, rtol=3e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rewards", 1),
        ("rewards", [1, np.nan]),
        ("discounts", [1, 1.5]),
        ("discounts", [np.nan, 1]),
        ("discounts", [1]),
        ("next_values", [[1], [1]]),
        ("next_values", [1, np.inf]),
        ("n", 0),
        ("lam", 1.1),
        ("lam", [0, 1.1]),
        ("lam", [np.nan, 0]),
        ("lam", [1]),
        ("mask", [1, 0.5]),
        ("cut", [True]),
        ("axis", 1),
    ],
)
def test_bad_input_is_named(name, value):
    arguments = {"rewards": [1, 1], "discounts": [1, 1], "next_values": [1, 1], name: value}
    with pytest.raises(ValidationError, match=f"^{name}: "):
        lambda_returns(**arguments)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_matches_rlax():
    rlax = pytest.importorskip("rlax")
    arrays = rollout(2, 12)
    for lam in 0.0, 0.8, 1.0:
        theirs = rlax.lambda_returns(*arrays, lam)
        np.testing.assert_allclose(lambda_returns(*arrays, lam=lam), theirs, atol=1e-5)
        for n in 1, 3, 6, 12, 15:
            theirs = rlax.n_step_bootstrapped_returns(*arrays, n, lam)
            np.testing.assert_allclose(lambda_returns(*arrays, n=n, lam=lam), theirs, atol=1e-5)


def test_each_step_can_have_its_own_lambda():
    assert lambda_returns([1, 1, 1], 0.5, [8] * 3, lam=[1, 0.5, 0]).tolist() == [3.125, 4.25, 5]


@given(st.integers(0, 2**32), st.sampled_from([1, 130]), st.sampled_from([None, 1, 3]))
def test_lambdas_match_a_naive_oracle(seed, rows, n):
    rng, arrays = np.random.default_rng(seed), rollout(seed, (9, rows))
    mask, cut = rng.random((2, 9, rows)) < [[[0.8]], [[0.2]]]
    lam = np.where(mask, rng.random((9, rows)), np.nan)
    returns = lambda_returns(*arrays, n=n, lam=lam, mask=mask, cut=cut, axis=0)
    expected = naive(*(array[:, -1] for array in arrays), n, lam[:, -1], mask[:, -1], cut[:, -1])
    np.testing.assert_allclose(returns[:, -1], expected, atol=1e-12)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
def test_the_recipes_for_retrace_and_vtrace_match_rlax(seed):
    rlax, recipes = pytest.importorskip("rlax"), {}
    exec("\n".join(blocks(ROOT / "docs/sequences.md")), recipes)
    rng, (rewards, discounts, _) = np.random.default_rng(seed), rollout(seed, 12)
    q, actions = rng.normal(size=(13, 3)), rng.integers(3, size=13)
    pi, mu = rng.dirichlet(np.ones(3), 13), rng.uniform(0.1, 1, 13)
    taken = np.arange(13), actions
    ratios, values = pi[taken] / mu, (pi * q).sum(1)

    arguments = q[:-1], q[1:], actions[:-1], actions[1:], rewards, discounts, pi[1:], mu[1:]
    theirs = rlax.retrace(*arguments, 0.9) + q[taken][:-1]
    ours = recipes["retrace"](rewards, discounts, q[taken][1:], values[1:], ratios[1:], lam=0.9)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)

    theirs = rlax.vtrace(values[:-1], values[1:], rewards, discounts, ratios[:-1], 0.9)
    ours = recipes["vtrace"](rewards, discounts, values[:-1], values[1:], ratios[:-1], lam=0.9)
    np.testing.assert_allclose(ours, theirs + values[:-1], atol=1e-4)


def test_it_matches_the_gae_of_stable_baselines3():
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    import torch
    from gymnasium.spaces import Discrete

    rng = np.random.default_rng(3)
    rewards, values = rng.normal(size=(2048, 8)), rng.normal(size=(2049, 8))
    dones = rng.random((2048, 8)) < 0.01
    theirs = buffers.RolloutBuffer(2048, Discrete(2), Discrete(2), "cpu", 0.95, 0.99, 8)
    theirs.rewards[:], theirs.values[:] = rewards, values[:-1]
    theirs.episode_starts[1:] = dones[:-1]
    theirs.compute_returns_and_advantage(torch.tensor(values[-1]), dones[-1])
    next_values = torch.tensor(values[1:], requires_grad=True)
    returns = lambda_returns(rewards, 0.99 * ~dones, next_values, lam=0.95, axis=0)
    np.testing.assert_allclose(returns - values[:-1], theirs.advantages, atol=1e-4)
