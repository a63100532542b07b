import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import GumbelRoot, ValidationError, masked_softmax
from tests.root.strategies import assert_distribution, masks, values

NAN, INF = np.nan, np.inf


def search(root, q_values, simulations):
    """Search a bandit whose Q is known exactly after one visit. Gives actions, move and policy."""
    visits, actions = np.zeros(np.shape(q_values), int), []
    rows = tuple(np.indices(visits.shape[:-1]))
    for _ in range(simulations):
        actions.append(root.next_action(visits, np.where(visits, q_values, NAN)))
        visits[(*rows, actions[-1])] += 1
    seen = np.where(visits, q_values, NAN)
    return np.stack(actions, -1), root.move(visits, seen), root.improved_policy(visits, seen)


def naive_policy(logits, mask, value, visits, q_values, c_visit=50, c_scale=0.1):
    visited, total = visits > 0, visits.sum()
    mean = np.average(q_values[visited], weights=np.exp(logits[visited]))
    completed = np.where(visited, q_values, (value + total * mean) / (total + 1))
    scaled = (completed - completed.min()) / max(np.ptp(completed), 1e-8)
    terms = np.exp((logits + (c_visit + visits.max()) * c_scale * scaled)[mask])
    return terms / terms.sum()


@settings(max_examples=60)
@given(masks(), st.integers(1, 20), st.integers(1, 13), st.data())
def test_a_search_matches_its_rows_and_a_naive_policy(mask, simulations, considered, data):
    logits, gumbel = (values(data.draw, mask, st.floats(-5, 5)) for _ in range(2))
    q_values = values(data.draw, mask, st.integers(-8, 8).map(lambda n: n / 8))
    value = np.random.default_rng(simulations).uniform(-1, 1, mask.shape[:-1])
    scaling = {"c_visit": data.draw(st.floats(0, 60)), "c_scale": data.draw(st.floats(0, 1))}
    options = {"simulations": simulations, "max_considered": considered, **scaling}

    def run(row):
        root = GumbelRoot(logits[row], mask[row], value[row], gumbel=gumbel[row], **options)
        return search(root, q_values[row], simulations)

    actions, moves, policy = run(...)
    assert_distribution(policy, mask)
    for row in np.ndindex(mask.shape[:-1]):
        own_actions, own_move, own_policy = run(row)
        assert_array_equal(own_actions, actions[row])
        assert type(own_move) is int and own_move == np.asarray(moves)[row]
        assert_allclose(own_policy, policy[row], atol=1e-12)
        visits = np.bincount(own_actions, minlength=mask.shape[-1])
        assert not visits[~mask[row]].any() and visits[own_move] == visits.max()
        assert np.count_nonzero(visits) == min(considered, simulations, mask[row].sum())
        naive = naive_policy(logits[row], mask[row], value[row], visits, q_values[row], **scaling)
        assert_allclose(own_policy[mask[row]], naive, atol=1e-9)


@pytest.mark.parametrize(
    ("actions", "simulations", "expected"),
    [
        (8, 48, [2, 2, 2, 2, 6, 6, 14, 14]),
        (5, 30, [2, 2, 2, 12, 12]),
        (4, 6, [1, 1, 2, 2]),
        (1, 3, [3]),
    ],
)
def test_halving_spends_the_budget_on_the_better_half(actions, simulations, expected):
    root = GumbelRoot([0] * actions, [1] * actions, 0, simulations=simulations, gumbel_scale=0)
    taken, move, _ = search(root, np.arange(actions), simulations)
    assert np.bincount(taken).tolist() == expected
    assert move == actions - 1


def test_the_first_action_is_a_draw_from_the_priors():
    logits = np.tile(np.log([0.6, 9, 0.3, 0.1]), (20_000, 1))
    root = GumbelRoot(logits, logits < 0, np.zeros((20_000, 1)), simulations=1, seed=0)
    first = root.next_action(np.zeros_like(logits), np.zeros_like(logits))
    assert_allclose(np.bincount(first) / 20_000, [0.6, 0, 0.3, 0.1], atol=0.012)


def order(**options):
    root = GumbelRoot(np.zeros(16), np.ones(16), 0, simulations=16, **options)
    return search(root, np.zeros(16), 16)[0].tolist()


def test_seeds_and_scale():
    assert order(seed=1) == order(seed=1) != order(seed=2)
    assert order() != order()
    assert order(gumbel_scale=0) == list(range(16))


def test_before_any_visit_the_policy_is_the_prior():
    root = GumbelRoot([1, 2, 3], [1, 1, 0], 0.7, simulations=4)
    assert_allclose(root.improved_policy([0] * 3, [NAN] * 3), masked_softmax([1, 2, 3], [1, 1, 0]))


@pytest.mark.parametrize(("width", "considered"), [(2, 2), (3, 2), (3, 3)])
def test_the_mixed_value_widens_the_range_only_if_an_action_is_unvisited(width, considered):
    logits, mask = np.zeros(width), np.arange(width) < 2
    visits, q_values = mask.astype(int), np.linspace(0, 0.1, width)
    root = GumbelRoot(logits, mask, 1, simulations=2, max_considered=considered)
    expected = naive_policy(logits, mask, 1, visits, q_values)
    assert_allclose(root.improved_policy(visits, q_values)[mask], expected)


def test_visited_actions_without_prior_mass_still_count_in_the_mixed_value():
    root = GumbelRoot([0, -2000], [1, 1], 1.5, simulations=4, c_visit=0, c_scale=3000)
    assert root.improved_policy([0, 1], [0, 1]).tolist() == [1, 0]  # The mix is 1.25, not 0.75.


def test_ties_go_to_the_lowest_action():
    logits = np.random.default_rng(0).integers(5, size=1000)
    root = GumbelRoot(logits, logits >= 0, 0, simulations=4, max_considered=4, gumbel_scale=0)
    assert search(root, np.zeros(1000), 4)[0].tolist() == np.flatnonzero(logits == 4)[:4].tolist()
    root = GumbelRoot([0, 0], [1, 1], 0.5, simulations=2, c_visit=0, c_scale=1, gumbel=[0, 1])
    assert root.move([1, 1], [1, 0]) == 0


def test_legal_actions_without_prior_mass_still_come_before_illegal_ones():
    root = GumbelRoot([9, -INF, 1e308, -1e308], [0, 1, 1, 1], 0, simulations=6, max_considered=3)
    actions, move, policy = search(root, [NAN, 1, 0, 1], 6)
    assert (set(actions), move, policy.tolist()) == ({1, 2, 3}, 2, [0, 0, 1, 0])


def test_inputs_are_not_kept_and_copies_agree():
    inputs = np.array([[0.0, 1, 2]]), np.ones((1, 3), bool), np.array([0.5])
    root = GumbelRoot(*inputs, simulations=2, seed=0)
    expected = search(root, [[1, 0, -1]], 2)
    for array in inputs:
        array[...] = 0
    for twin in root, copy.deepcopy(root), pickle.loads(pickle.dumps(root)):
        np.testing.assert_equal(search(twin, [[1, 0, -1]], 2), expected)


def test_an_empty_batch_gives_empty_results():
    empty = np.ones((0, 3))
    actions, moves, policy = search(GumbelRoot(empty, empty, [], simulations=2), empty, 2)
    assert (actions.shape, moves.shape, policy.shape) == ((0, 2), (0,), (0, 3))


@pytest.mark.parametrize(
    "fault",
    [
        {"logits": [0, NAN]},
        {"legal_mask": [0, 0]},
        {"value": NAN},
        {"value": [0, 0]},
        {"simulations": 0},
        {"max_considered": 0},
        {"c_visit": -1},
        {"c_scale": NAN},
        {"gumbel_scale": -1},
        {"gumbel": [0, INF]},
        {"gumbel": [0]},
    ],
)
def test_a_refused_root_names_the_cause_and_draws_nothing(fault):
    rng = np.random.default_rng(0)
    good = {"logits": [0, 0], "legal_mask": [1, 1], "value": 0, "simulations": 4, "seed": rng}
    with pytest.raises(ValidationError, match=f"^{next(iter(fault))}: "):
        GumbelRoot(**good | fault)
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("considered", [2, 4])
@pytest.mark.parametrize(
    ("visits", "q_values", "message"),
    [
        ([0, 0, 0, 1], [0] * 4, "visits: .*outside the candidates.*index 3"),
        ([-1, 0, 0, 0], [0] * 4, "visits: expected counts"),
        ([NAN, 0, 0, 0], [0] * 4, "visits: expected counts"),
        ([INF, 0, 0, 0], [0] * 4, "visits: expected counts"),
        ([0.5, 0, 0, 0], [0] * 4, "visits: expected whole"),
        ([1, 0, 0], [0] * 4, "visits: expected shape"),
        ([1, 0, 0, 0], [0] * 3, "q_values: expected shape"),
        ([1, 0, 0, 0], [NAN] * 4, "q_values: .*nan at index 0"),
        ([1, 0, 0, 0], [-1e308] * 4, "q_values: expected finite"),
        ([2, 0, 0, 0], [0] * 4, "visits: .*halving schedule"),
        ([2, 2, 0, 0], [0] * 4, "visits: .*fewer than simulations=4"),
    ],
)
def test_statistics_that_the_search_cannot_have_made_are_refused(
    visits, q_values, message, considered
):
    options = {"simulations": 4, "max_considered": considered, "gumbel_scale": 0}
    root = GumbelRoot([0] * 4, [1, 1, 0, 0], 0, **options)
    with pytest.raises(ValidationError, match=message):
        root.next_action(visits, q_values)


def test_the_temperature_of_a_move_multiplies_its_noise():
    logits, mask = [[1, 0, 9]] * 3, [[1, 1, 0]] * 3
    root = GumbelRoot(logits, mask, [0] * 3, simulations=2, gumbel=[[0, 2, 9]] * 3)
    statistics = mask, np.zeros((3, 3))
    assert root.move(*statistics).tolist() == [1, 1, 1]
    assert root.move(*statistics, temperature=[0, 0.4, 0.6]).tolist() == [0, 0, 1]
    with pytest.raises(ValidationError, match="temperature"):
        root.move(*statistics, temperature=-1)


@pytest.mark.parametrize("name", ["c_visit", "seed", "simulations"])
def test_a_setting_cannot_be_assigned_to_no_effect(name):
    root = GumbelRoot([0, 0], [1, 1], 0, simulations=2)
    with pytest.raises(ValidationError, match=name):
        setattr(root, name, 3)
