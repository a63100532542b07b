import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import ValidationError, forced_playouts, prune_visits, visit_policy
from tests.root.strategies import assert_distribution, by_row, masks, values

VISITS, PRIORS, Q = [80, 12, 6, 2], [0.5, 0.2, 0.25, 0.05], [0.5, 0.4, -0.5, -0.8]
prune = partial(prune_visits, c_puct=1.1)


@st.composite
def searches(draw):
    visited = draw(masks())
    visits = values(draw, visited, st.integers(1, 50), st.just(0))
    q_values = values(draw, visited, st.floats(-1, 1) | st.floats(-1.7e308, 1.7e308))
    dtype = draw(st.sampled_from(["i8", "u1", "f4", "f8"]))
    return visits.astype(dtype), values(draw, visited, st.floats(0, 1)), q_values


def test_worked_example():
    assert_allclose(forced_playouts(VISITS, PRIORS), [10, 6.32, 7.07, 3.16], atol=0.005)
    assert prune(VISITS, PRIORS, Q).tolist() == [80, 12, 2, 0]


def test_pruning_adds_a_hundredth_to_the_total_as_katago_does():
    # The second action's claim is E - 1, with E = 0.6 * sqrt(25.01) just above 3.
    assert prune_visits([21, 4], [0, 1], [1, 0], c_puct=0.6).tolist() == [21, 3]


def test_a_large_prior_makes_up_for_one_visit_as_in_katago():
    assert prune_visits([5, 4], [0, 1], [0, 1], c_puct=1).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("priors", "kept"),
    [([0.6, 0.3, 0.1], [10, 10, 2]), ([0.3, 0.6, 0.1], [1, 10, 0]), ([0.4, 0.4, 0.2], [3, 10, 1])],
)
def test_a_tie_for_most_visits_is_pruned_alike_in_either_order(priors, kept):
    search = [10, 10, 2], priors, [0.1, 0.6, 0.2]
    assert prune(*search).tolist() == kept
    assert prune(*(x[::-1] for x in search)).tolist() == kept[::-1]


@given(searches())
def test_the_order_of_the_actions_does_not_matter(search):
    assert_array_equal(prune(*(x[..., ::-1] for x in search))[..., ::-1], prune(*search))


def test_each_root_can_have_its_own_c_puct():
    kept = prune_visits([VISITS] * 2, [PRIORS] * 2, [Q] * 2, c_puct=[1.1, 0])
    assert kept.tolist() == [[80, 12, 2, 0], [80, 0, 0, 0]]


def test_nothing_is_owed_to_an_unvisited_action():
    assert forced_playouts([4, 0], [0.5, 0.5]).tolist() == [2, 0]
    assert forced_playouts([0, 0], [0.5, 0.5]).tolist() == [0, 0]


def test_priors_may_be_a_rounding_above_one():
    assert forced_playouts([2], [1 + 1e-7]) == pytest.approx([2])


@given(searches(), st.floats(0, 10))
def test_forced_playouts_match_a_naive_oracle_and_their_rows(search, k):
    def naive(visits, priors):
        total = sum(visits.tolist())
        return [math.sqrt(k * total * p) if n else 0 for n, p in zip(visits, priors, strict=True)]

    visits, priors, _ = search
    before = visits.tobytes(), priors.tobytes()
    owed = forced_playouts(visits, priors, k=k)
    assert (visits.tobytes(), priors.tobytes()) == before
    assert_allclose(owed, by_row(naive, visits, priors), rtol=1e-14)
    assert_array_equal(owed, by_row(partial(forced_playouts, k=k), visits, priors))
    assert forced_playouts(*map(np.asfortranarray, (visits, priors))).flags.c_contiguous


def naive_prune(visits, priors, q_values):
    visits, priors, q_values = visits.tolist(), priors.tolist(), q_values.tolist()
    scale = 1.1 * math.sqrt(sum(visits) + 0.01)
    ranks = [
        (n + 2 * p, q + scale * p / (1 + n)) if n else (0, 0)
        for n, p, q in zip(visits, priors, q_values, strict=True)
    ]
    score = max(ranks)[1]
    kept = list(visits)
    for action, count in enumerate(visits):
        if count and ranks[action] != max(ranks) and score > q_values[action]:
            wanted = scale * priors[action] / (score - q_values[action]) - 1
            kept[action] = math.ceil(min(count, max(0, wanted)))
    return kept


@given(searches())
def test_pruning_matches_a_naive_oracle_and_its_rows(search):
    before = [array.tobytes() for array in search]
    kept = prune(*search)
    assert [array.tobytes() for array in search] == before
    assert_array_equal(kept, by_row(naive_prune, *search))
    assert_array_equal(kept, by_row(prune, *search))
    assert_distribution(visit_policy(kept), search[0] > 0)


@pytest.mark.parametrize("call", [forced_playouts, partial(prune, q_values=[[0, 0, 0]])])
@pytest.mark.parametrize(
    ("visits", "priors", "message"),
    [
        ([0, 1, -1], [0, 0.5, 0.5], "visits: .*at index 2 of row 0"),
        ([0, 1, np.nan], [0, 0.5, 0.5], "visits: .*got nan"),
        ([0, 2**62, 2**62], [0, 0.5, 0.5], "visits: expected counts"),
        ([0, 1, 1], [0, 0.5, 2], "priors: expected probabilities.*at index 2 of row 0"),
        ([0, 1, 1], [0, -0.5, 0.5], "priors: expected probabilities"),
        ([0, 1, 1], [0, np.nan, 0.5], "priors: expected probabilities"),
        ([0, 1, 1], [0.5], "priors: expected shape.*match visits"),
    ],
)
def test_bad_input_names_its_cause(call, visits, priors, message):
    with pytest.raises(ValidationError, match=message):
        call([visits], [priors])


def test_other_faults_are_named():
    with pytest.raises(ValidationError, match=r"q_values: .*nan at index 1"):
        prune([0, 1], [0.5, 0.5], [0, np.nan])
    with pytest.raises(ValidationError, match=r"visits: .*one visited action"):
        prune([0, 0], [0.5, 0.5], [0, 0])
    with pytest.raises(ValidationError, match="c_puct"):
        prune_visits(VISITS, PRIORS, Q, c_puct=-1)
    with pytest.raises(ValidationError, match=r"^k: "):
        forced_playouts(VISITS, PRIORS, k=-1)
