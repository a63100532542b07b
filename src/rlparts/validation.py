"""The checks and the type aliases that every component shares.

Each check takes the name to blame and the value, and returns the value in its plain form. An array
result may share memory with the input: callers only read it.
"""

from __future__ import annotations

import functools
import importlib
import math
import numbers
import operator
import reprlib
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
State = dict[str, Any]  # What a checkpoint or a pickle holds of one object.
T = TypeVar("T")

MAX_DEPTH = 32
MAX_COUNT = 2**62  # Leaves room to add two counts in an int64.
REAL_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQefdg"))
_BOOL = np.dtype(bool)


class ValidationError(ValueError):
    """Bad input. The call that raised it changed nothing."""


def invalid(name: str, expected: str, got: str, remedy: str = "") -> ValidationError:
    """Build the one form of message: what is at fault, what it should be, and what it is."""
    return ValidationError(f"{name}: expected {expected}, got {got}. {remedy}".rstrip())


def describe(value: Any) -> str:
    """Show a value briefly, with its type."""
    if getattr(value, "ndim", 0) and not isinstance(value, type):
        return f"an array of shape {tuple(value.shape)}"
    return "None" if value is None else f"{reprlib.repr(value)} ({type(value).__name__})"


def require(name: str, values: Array, ok: Array, expected: str, remedy: str = "") -> None:
    """Refuse `values` unless `ok`, of the same shape, is true everywhere. Names the first fault."""
    if not ok.all():
        where = np.unravel_index(ok.argmin(), ok.shape)
        got = f"{values[where]}"
        if where:
            got += f" at index {where[-1]}"
        if len(where) > 1:
            got += f" of row {', '.join(map(str, where[:-1]))}"
        raise invalid(name, expected, got, remedy)


def extremes(values: Array) -> tuple[Any, Any]:
    """The least and the greatest value, NaN if there is one. Quicker to call than min and max."""
    return values.item(values.argmin()), values.item(values.argmax())


def checked(
    check: Callable[..., Any], name: str, *args: Any, fixed: bool = False, optional: bool = False
) -> State:
    """Keywords for `attrs.field`: run `check` on each assignment, or if `fixed` allow none."""

    def convert(value: Any) -> Any:
        return None if optional and value is None else check(name, value, *args)

    return {"converter": convert} | ({"on_setattr": attrs.setters.frozen} if fixed else {})


def check_count(name: str, value: Any, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    """Accept an integer or a whole float within the bounds, never a bool."""
    count = value if type(value) is int else _as_real(value)
    if not minimum <= count <= maximum or count % 1:
        top = "2**62" if maximum == MAX_COUNT else maximum
        raise invalid(name, f"a whole number from {minimum} to {top}", describe(value))
    return int(count)


def check_number(name: str, value: Any, minimum: float = 0, maximum: float = math.inf) -> float:
    """Accept a finite number within the bounds."""
    number = value if type(value) is float else _as_real(value)
    if not (minimum <= number <= maximum and abs(number) < 1.79e308):
        raise invalid(name, f"a finite number in [{minimum}, {maximum}]", describe(value))
    return float(number)


def check_positive(name: str, value: Any) -> float:
    """Accept a finite number above 0."""
    if not 0 < _as_real(value) < 1.79e308:
        raise invalid(name, "a finite number above 0", describe(value))
    return float(value)


def _as_real(value: Any) -> Any:
    """Return NaN, which fails every bound, for whatever is not one real number."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    return value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def check_flag(name: str, value: Any) -> bool:
    """Accept one value of a mask."""
    return bool(as_mask(name, value, ()))


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Accept one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise invalid(name, f"one of {', '.join(map(repr, choices))}", describe(value))
    return value


def check_instance(name: str, value: T, kind: Any) -> T:
    """Accept an instance of the class `kind`."""
    if not isinstance(value, kind):
        raise invalid(name, f"an instance of {kind.__name__}", describe(value))
    return value


def check_shape(name: str, array: Array, shape: Shape, remedy: str = "") -> Array:
    """Accept exactly this shape: nothing is broadcast."""
    if array.shape != shape:
        raise invalid(name, f"shape {shape}", f"shape {array.shape}", remedy)
    return array


def check_unlabelled(name: str, value: Any, batch: bool) -> None:
    """Refuse a pandas row, or a frame or list of them: only the labels say which value is which."""
    if batch and isinstance(value, (list, tuple)):
        if any(hasattr(kind, "iloc") for kind in set(map(type, value))):
            for row in value:
                check_unlabelled(name, row, batch=False)
    elif hasattr(value, "iloc"):
        for labels in map(list, value.axes[1:] if batch else value.axes):
            if labels != list(range(len(labels))):
                got = f"a {type(value).__name__} with the labels {reprlib.repr(labels)}"
                remedy = "Pass `dict(value)` to go by label, or `value.to_numpy()` to go by order."
                raise invalid(name, "values without labels", got, remedy)


def as_array(name: str, value: Any, remedy: str = "") -> Array:
    """Accept real numbers from Python, NumPy, torch or JAX. No value changes."""
    if type(value) is np.ndarray and value.dtype in REAL_DTYPES:
        return value
    try:
        return _to_numpy(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        got = f"{describe(value)}: {str(error).partition('.')[0]}"
        raise invalid(name, "real numbers in a regular array", got, remedy) from error


def _to_numpy(value: Any) -> Array:
    if hasattr(value, "detach"):  # A torch tensor.
        try:
            value = value.numpy(force=True)
        except TypeError:  # NumPy has no bfloat16, and float32 holds every one of them.
            value = value.float().numpy(force=True)
    elif isinstance(value, (list, tuple, deque)):
        value = _from_list(value)
    elif hasattr(value, "mask") and np.ma.is_masked(value):
        raise ValueError("masked entries have no value")
    array = np.asarray(value)
    if array.dtype in REAL_DTYPES:
        return array
    if array.dtype == object and array.ndim:
        array = _from_list(array.tolist())
    if array.dtype.isbuiltin == 2:  # JAX's bfloat16 and its like.
        array = array.astype(np.float32, casting="safe")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"its dtype is {array.dtype}")
    return array.astype(array.dtype.type, copy=False)  # In the machine's byte order.


def _from_list(items: Any) -> Array:
    first = items
    depth = 0
    while isinstance(first, (list, tuple, deque)) and first:
        first = first[0]
        depth += 1
        if depth > MAX_DEPTH:  # NumPy can hang on a list that holds itself.
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    # NumPy would drop the masks of masked arrays, and fails on some tensors.
    flat = depth == 1 and isinstance(first, (int, float, np.generic))
    if not flat and not {np.ndarray, list}.issuperset(map(type, items)):
        items = [_to_numpy(item) for item in items]
    try:
        array = np.asarray(items)
    except (TypeError, RuntimeError):
        items = [_to_numpy(item) for item in items]
        array = np.asarray(items)
    if array.dtype.kind != "f" or array.itemsize < 8 or not array.size:
        return array
    size = abs(array)
    if size.item(size.argmax()) < 2.0**53:
        return array
    # It makes floats of lists such as [2**53 + 1, 0.5] and [2**63 + 1, 5], without a word.
    for where in np.argwhere((size >= 2.0**53) & (size <= 2.0**64)):
        if int(functools.reduce(operator.getitem, where, items)) != int(array[tuple(where)]):
            if (array == array.round()).all():  # This raises where they do not fit.
                return np.array(items, np.int64 if array.min() < 0 else np.uint64)
            raise ValueError("no one dtype holds them all exactly")
    return array


def as_floats(name: str, value: Any) -> Array:
    """Accept real numbers, as float64."""
    return as_array(name, value).astype(np.float64, copy=False)


def as_mask(name: str, value: Any, shape: Shape | None = None) -> Array:
    """Accept booleans, or numbers that are all 0 or 1, as booleans."""
    if type(value) is np.ndarray and value.dtype is _BOOL and shape is None:
        return value
    if type(value) is list and value and type(value[0]) in (int, bool):
        with suppress(TypeError, ValueError):  # `bytes` reads small integers faster than NumPy.
            value = np.frombuffer(bytes(value), np.uint8)
    array = as_array(name, value)
    if shape is not None:
        check_shape(name, array, shape)
    if array.dtype.kind == "b":
        return array
    # Bytes are booleans as they are if the largest, read without a sign, is 0 or 1.
    if array.itemsize == 1 and array.size and 0 <= array.item(array.view(np.uint8).argmax()) <= 1:
        return array.view(bool)
    mask = array.astype(bool)
    require(name, array, mask == array, "booleans, or only 0 and 1")
    return mask


def as_vector(name: str, value: Any) -> Array:
    """Accept one number, `[B]` or `[B, 1]`, as `[B]`."""
    array = as_array(name, value)
    if array.ndim == 1:
        return array
    if array.shape[1:] not in ((), (1,)):
        raise invalid(name, "shape (B,) or (B, 1)", f"shape {array.shape}")
    return array.reshape(-1)


def as_integers(name: str, value: Any) -> Array:
    """Accept a vector of whole numbers, as int64. Booleans are a mask, so they are refused."""
    array = as_vector(name, value)
    if array.dtype.kind == "b":
        raise invalid(name, "whole numbers", "booleans")
    if array.dtype.kind != "i":
        # A float too large to tell its neighbours apart may already have been rounded.
        limit = 2 ** (np.finfo(array.dtype).nmant + 1) if array.dtype.kind == "f" else MAX_COUNT
        require(name, array, (abs(array) < limit) & (array.round() == array), "whole numbers")
    return array.astype(np.int64, copy=False)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:  # It is installed, but something that it imports is not.
            raise
        message = f"This needs the extra rlparts[{extra}]. To get it: pip install {module}"
        raise ModuleNotFoundError(message, name=module) from error
