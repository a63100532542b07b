import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlparts import ValidationError
from rlparts.targets import TwoHot

FORMULAS = {
    None: lambda x: x,
    "muzero": lambda x: math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x,
    "symlog": lambda x: math.copysign(math.log(abs(x) + 1), x),
}


@given(
    transform=st.sampled_from(list(FORMULAS)),
    low=st.floats(-20, 5),
    width=st.floats(0.1, 40),
    bins=st.integers(2, 300),
    value=st.floats(-30, 30) | st.floats(-1e6, 1e6),
)
def test_a_value_is_split_between_its_neighbours(transform, low, width, bins, value):
    coder = TwoHot(low, low + width, bins, transform)
    squashed = min(max(FORMULAS[transform](value), low), low + width)
    spacing = width / (bins - 1)
    expected = [max(0, 1 - abs(low + k * spacing - squashed) / spacing) for k in range(bins)]
    probabilities = coder.encode(value)
    np.testing.assert_allclose(probabilities, expected, atol=1e-9)
    assert probabilities.min() >= 0 and np.count_nonzero(probabilities) <= 2
    assert FORMULAS[transform](coder.decode(probabilities)) == pytest.approx(squashed, abs=1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-11)])
@pytest.mark.parametrize(
    "coder",
    [TwoHot(-6e4, 6e4, 3), TwoHot(-300, 300, 601, "muzero"), TwoHot(-20, 20, 255, "symlog")],
)
def test_round_trip(coder, dtype, tolerance):
    values = (np.geomspace(1e-3, 58_000, 60) * [[1], [-1]]).astype(dtype)
    probabilities = coder.encode(values)
    assert probabilities.shape == (2, 60, coder.bins) and probabilities.dtype == dtype
    decoded = pickle.loads(pickle.dumps(coder)).decode(probabilities)
    assert decoded.dtype == dtype
    np.testing.assert_allclose(decoded, values, tolerance, tolerance)


@pytest.mark.parametrize("transform", FORMULAS)
def test_the_ends_take_what_lies_beyond(transform):
    encoded = TwoHot(-1, 1, 3, transform).encode([-np.inf, -50, 0, 50, np.inf])
    assert encoded.tolist() == np.eye(3)[[0, 0, 1, 2, 2]].tolist()


def test_small_cases():
    coder = TwoHot(0, 4, 5)
    assert coder.support.tolist() == [0, 1, 2, 3, 4]
    assert coder.encode(np.uint8([3])).tolist() == [[0, 0, 0, 1, 0]]
    assert coder.encode(2.25).tolist() == [0, 0, 0.75, 0.25, 0]
    assert coder.decode([0.5, 0, 0, 0, 0.5]) == 2
    assert coder.decode([0, 0, 0, 0, 0.99]) == 4  # Rounding in a softmax does not move the mean.
    assert coder.decode(coder.encode(np.zeros((0, 2)))).shape == (0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TwoHot(1, 1, 5), "high"),
        (lambda: TwoHot(np.nan, 1, 5), "low"),
        (lambda: TwoHot(0, 1, 1), "bins"),
        (lambda: TwoHot(0, 1, 10**12), "bins"),
        (lambda: TwoHot(0, 1, 5, "log"), "transform"),
        (lambda: TwoHot(0, 1, 2).encode([0, np.nan]), "values.*index 1"),
        (lambda: TwoHot(0, 1, 2).encode(np.nan), "values"),
        (lambda: TwoHot(0, 1, 2).decode([1, 0, 0]), "probabilities.*shape"),
        (lambda: TwoHot(0, 1, 2).decode(1), "probabilities.*shape"),
        (lambda: TwoHot(0, 1, 2).decode([2, -1]), "probabilities.*softmax"),
        (lambda: TwoHot(0, 1, 2).decode([2, 1]), "probabilities.*softmax"),
        (lambda: TwoHot(0, 1, 2).decode([1, np.nan]), "probabilities.*nan"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValidationError, match=f"^{message}"):
        call()


@given(st.floats(-1e10, 1e10))
def test_symexp_splits_and_averages_raw_values(value):
    head = TwoHot(-20, 20, 255, "symexp")
    bins = np.array([math.copysign(math.expm1(abs(x)), x) for x in np.linspace(-20, 20, 255)])
    expected = [np.interp(value, bins, one_hot) for one_hot in np.eye(255)]
    np.testing.assert_allclose(head.support, bins)
    np.testing.assert_allclose(head.encode(value), expected, atol=1e-12)
    assert head.decode(expected) == pytest.approx(np.clip(value, bins[0], bins[-1]), abs=1e-12)


def test_symexp_keeps_the_mean_of_a_mixture():
    head = TwoHot(-20, 20, 255, "symexp")
    assert head.decode(head.encode([0, 100]).mean(0)) == pytest.approx(50)
    assert head.encode([-np.inf, np.inf])[:, [0, -1]].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValidationError, match="low and high"):
        TwoHot(0, 1000, 3, "symexp")
