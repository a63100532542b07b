import math
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import ValidationError, masked_softmax, visit_policy
from tests.root.strategies import ANY_WEIGHT, assert_distribution, by_row, masks, values, weights

NAN, INF = np.nan, np.inf
TEMPERATURE = st.sampled_from([0, 0.5, 1, 2, 5e-324, 1e308]) | st.floats(1e-3, 100)
LOGIT = st.floats(-30, 30) | st.floats(allow_nan=False, allow_infinity=False) | st.just(1.0)


def naive_softmax(logits, mask, temperature):
    top = max(logits[mask])
    gaps = [Decimal(x) - Decimal(top) if ok else None for x, ok in zip(logits, mask, strict=True)]
    if not temperature:
        terms = [gap == 0 for gap in gaps]
    else:
        terms = [0 if gap is None else math.exp(gap / Decimal(temperature)) for gap in gaps]
    return np.divide(terms, sum(terms))


@given(masks(), TEMPERATURE, st.data())
def test_softmax_matches_a_naive_oracle_and_its_rows(mask, temperature, data):
    logits = values(data.draw, mask, LOGIT)
    before = logits.tobytes()
    result = masked_softmax(logits, mask, temperature)
    assert logits.tobytes() == before
    assert_distribution(result, mask)
    naive = by_row(partial(naive_softmax, temperature=temperature), logits, mask)
    assert_allclose(result, naive, atol=1e-12)
    rows = by_row(partial(masked_softmax, temperature=temperature), logits, mask)
    assert_allclose(result, rows, rtol=1e-14, atol=1e-300)


@pytest.mark.parametrize(
    ("logits", "mask", "temperature", "expected"),
    [
        ([-2000, -2000, 2000], [1, 1, 0], 1, [0.5, 0.5, 0]),
        ([-INF, 3, 3], [1, 1, 1], 1, [0, 0.5, 0.5]),
        ([2, 1, 2, 9], [1, 1, 1, 0], 0, [0.5, 0, 0.5, 0]),
        ([1e308, -1e308], [1, 1], 1e308, [1 / (1 + math.exp(-2)), 1 / (1 + math.exp(2))]),
        ([1e15, 1e15 + 3], [1, 1], 3, [1 / (1 + math.e), 1 / (1 + 1 / math.e)]),
        ([1e15, 1e15 + 1], [1, 1], 3, [1 / (1 + math.exp(1 / 3)), 1 / (1 + math.exp(-1 / 3))]),
        ([1e308, 1e307], [1, 1], 1e-3, [1, 0]),
    ],
)
def test_softmax_examples(logits, mask, temperature, expected):
    assert_allclose(masked_softmax(logits, mask, temperature), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([0, 1, NAN], "logits: .*got nan at index 2"),
        ([0, INF, 1], "logits: .*got inf at index 1"),
        ([0, -INF, -INF], "logits: .*only -inf"),
        ([0, 1], "logits: expected shape"),
    ],
)
def test_bad_logits_are_named(logits, message):
    with pytest.raises(ValidationError, match=message):
        masked_softmax(logits, [0, 1, 1])
    with pytest.raises(ValidationError, match=message):
        masked_softmax([logits], [[0, 1, 1]])


def naive_visit_policy(visits, temperature):
    top = Decimal(max(visits))
    logs = np.array([float((Decimal(count) / top).ln()) if count else 0 for count in visits])
    return naive_softmax(logs, visits > 0, temperature)


@given(masks(), TEMPERATURE, st.sampled_from([1, 1e-310, 1e-160, 1e160, 1e305]), st.data())
def test_visit_policy_matches_a_naive_oracle_and_its_rows(mask, temperature, scale, data):
    visits = weights(data.draw, mask, st.integers(0, 1000), st.just(0)) * scale
    before = visits.tobytes()
    result = visit_policy(visits, temperature)
    assert visits.tobytes() == before
    assert_distribution(result, visits > 0)
    naive = by_row(partial(naive_visit_policy, temperature=temperature), visits)
    assert_allclose(result, naive, atol=1e-12)
    rows = by_row(partial(visit_policy, temperature=temperature), visits)
    assert_allclose(result, rows, atol=1e-13)


@given(masks(), TEMPERATURE, st.data())
def test_visit_policy_takes_any_finite_weights(mask, temperature, data):
    visits = weights(data.draw, mask, ANY_WEIGHT, st.just(0))
    assert_distribution(visit_policy(np.asfortranarray(visits), temperature), visits > 0)


def test_visit_policy_examples():
    cold = visit_policy([800, 400, 0], 0.001)
    assert cold[0] == 1 and cold[1] < 1e-300 and cold[2] == 0
    assert_array_equal(visit_policy([7, 3, 7, 0], 0), [0.5, 0, 0.5, 0])
    assert_array_equal(visit_policy([1, 3, 0]), [0.25, 0.75, 0])
    assert_allclose(visit_policy(np.array([100, 200], np.uint8), 0.5), [0.2, 0.8])
    assert_allclose(visit_policy([1e-161, 2e-161], 0.5), [0.2, 0.8])  # The squares are subnormal.
    assert visit_policy(np.ones((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("temperature", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("visits", "message"),
    [
        ([0, 0, 0], "one visited action"),
        ([[1, 0], [0, 0]], "none in row 1"),
        ([3, -1], r"got -1.0 at index 1"),
        ([[1, 1], [NAN, 1]], "got nan at index 0 of row 1"),
        ([INF, 1], "got inf"),
        (3, "last axis"),
        ([], "last axis"),
    ],
)
def test_bad_visits_are_named(visits, message, temperature):
    with pytest.raises(ValidationError, match=f"^visits: .*{message}"):
        visit_policy(visits, temperature)


@pytest.mark.parametrize("temperature", [-1, NAN, INF, [1, 1]])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(ValidationError, match="temperature"):
        visit_policy([1, 1], temperature)
    with pytest.raises(ValidationError, match="temperature"):
        masked_softmax([1, 1], [1, 1], temperature)


@given(masks(), st.data())
def test_each_root_can_have_its_own_temperature(mask, data):
    batch = mask.shape[:-1]
    heats = np.reshape([float(data.draw(TEMPERATURE)) for _ in np.ndindex(batch)], batch)
    logits = values(data.draw, mask, LOGIT)
    visits = weights(data.draw, mask, st.integers(0, 1000), st.just(0))
    for given_heats in heats, heats.tolist(), heats[..., None]:
        softmax, policy = (
            masked_softmax(logits, mask, given_heats),
            visit_policy(visits, given_heats),
        )
        for row in np.ndindex(batch):
            assert_allclose(
                softmax[row], naive_softmax(logits[row], mask[row], heats[row]), 0, 1e-12
            )
            assert_allclose(policy[row], naive_visit_policy(visits[row], heats[row]), 0, 1e-12)


@pytest.mark.parametrize("call", [visit_policy, masked_softmax])
def test_a_bad_temperature_of_one_root_is_named(call):
    for heats, message in ([1, -1], "-1.0 at index 1"), ([NAN, 1], "nan"), ([1, 1, 1], "each root"):
        with pytest.raises(ValidationError, match=f"^temperature: .*{message}"):
            call(np.ones((2, 3)), temperature=heats)
    assert call([[1, 2]], temperature=[-0.0]).tolist() == [[0, 1]]


@given(masks(), TEMPERATURE, st.data())
def test_without_a_mask_every_action_is_legal(mask, temperature, data):
    everything = np.ones_like(mask)
    logits = values(data.draw, everything, LOGIT)
    naive = by_row(partial(naive_softmax, temperature=temperature), logits, everything)
    for form in logits, logits.tolist():
        result = masked_softmax(form, temperature=temperature)
        assert_distribution(result, everything)
        assert_allclose(result, naive, atol=1e-12)


@pytest.mark.parametrize("form", [list, np.array])
@pytest.mark.parametrize(
    "logits", [[NAN, 1.0], [1.0, NAN], [INF, 1.0], [-INF, -INF], [], [1.0, "2"], [1.0, None]]
)
def test_bad_logits_are_refused_without_a_mask(logits, form):
    with pytest.raises(ValidationError, match=r"^logits: "):
        masked_softmax(form(logits))
