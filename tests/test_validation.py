import collections

import numpy as np
import pytest

from rlparts import ValidationError
from rlparts import validation as v


@pytest.mark.parametrize("value", [1000, np.int16(1000), 1e3, np.float32(1000), np.array(1000)])
def test_counts_take_integers_and_whole_floats(value):
    count = v.check_count("n", value)
    assert count == 1000 and type(count) is int


@pytest.mark.parametrize(
    "value", [True, np.True_, "3", 2.5, 0, -1, None, np.nan, np.inf, [3], 2**63, 10**400, 3j]
)
def test_counts_refuse_the_rest(value):
    with pytest.raises(ValidationError, match="n: expected a whole number from 1"):
        v.check_count("n", value)


@pytest.mark.parametrize("value", [True, "0.5", -0.1, 1.1, np.nan, None, [0.5], 10**400])
def test_numbers_must_be_real_and_in_bounds(value):
    with pytest.raises(ValidationError, match=r"x: expected a finite number in \[0, 1\]"):
        v.check_number("x", value, 0, 1)


def test_number_bounds():
    assert [v.check_number("x", x, 0, 1) for x in (0, np.float16(1), np.float32(0.5))] == [
        0,
        1,
        0.5,
    ]
    for value in (0, np.inf):
        with pytest.raises(ValidationError):
            v.check_positive("x", value)


def test_validation_error_is_a_value_error():
    assert issubclass(ValidationError, ValueError)


@pytest.mark.parametrize(
    "value",
    [
        [1, 2],
        (1.0, 2),
        np.array([1, 2], ">i4"),
        np.array([1, 2], object),
        np.array([2, 0, 1], np.float16)[::-2],
        np.frombuffer(bytes([1, 2]), np.uint8),
        np.ma.array([1, 2]),
    ],
)
def test_arrays_come_in_any_layout(value):
    array = v.as_array("x", value)
    assert array.tolist() == [1, 2] and type(array) is np.ndarray and array.dtype in v.REAL_DTYPES


def cyclic():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    "value",
    [
        "1",
        None,
        [1, None],
        [[1], [1, 2]],
        [1j],
        [2**53 + 1, 0.5],
        [[np.nan], [2**53 + 1]],
        [2**63 + 1, -1],
        2**70,
        np.ma.array([1, 2], mask=[0, 1]),
        [np.ones(2), np.ma.array([1, 2], mask=[0, 1])],
        np.array([2**53 + 1, 0.5], object),
        collections.deque([2**53 + 1, 0.5]),
        [[1, 2], np.ma.array([1, 2], mask=[0, 1])],
        [-1, 2**63 + 1, 2.0],
        cyclic(),
    ],
)
def test_arrays_refuse_what_would_change(value):
    with pytest.raises(ValidationError, match="x: expected"):
        v.as_array("x", value)


def test_masks_name_the_row_at_fault():
    assert v.as_mask("m", [1.0, 0]).tolist() == [True, False]
    with pytest.raises(ValidationError, match="got 2 at index 0 of row 1"):
        v.as_mask("m", [[1, 0], [2, 0]])
    with pytest.raises(ValidationError, match=r"shape \(2,\), got shape \(1,\)"):
        v.as_mask("m", [1], (2,))


@pytest.mark.parametrize("value", [[True], [0.5], [np.nan], [[1, 2]], np.float32([2**24]), [2**63]])
def test_integers_refuse_masks_fractions_and_rounded_floats(value):
    with pytest.raises(ValidationError, match="ids"):
        v.as_integers("ids", value)


def test_torch_and_jax_arrays():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    leaf = torch.tensor([1.0, 2.5], requires_grad=True)
    for value in (
        leaf,
        leaf.bfloat16(),
        list(leaf * 1),
        [1.0, leaf[1] * 1],
        jnp.array([1, 2.5], jnp.bfloat16),
    ):
        assert v.as_floats("x", value).tolist() == [1, 2.5]
    assert v.check_number("x", leaf[1]) == 2.5
