"""Whether a step's `obs` is the `next_obs` of the step before."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlparts.nest import container_kind, keys_of, values_of
from rlparts.replay.fields import is_numeric
from rlparts.validation import Array, ValidationError, as_array


def same_rows(a: Array, b: Array) -> Array:
    """Which of `[N, ...]` rows are equal. Numbers go by their bits, so NaN equals NaN.

    A row also equals itself rounded to a narrower float type.
    """
    if a.dtype.hasobject:
        return np.fromiter(map(_same_object, a, b), bool)
    same = _same_bits(a, b)
    if a.dtype.kind == b.dtype.kind == "f" and not same.all():
        narrow = min(a.dtype, b.dtype, np.dtype(np.float32), key=lambda dtype: dtype.itemsize)
        if narrow.itemsize < max(a.itemsize, b.itemsize):
            a, b = a[differ := ~same], b[differ]
            with np.errstate(all="ignore"):
                rounded_a, rounded_b = (
                    a.astype(narrow).astype(b.dtype),
                    b.astype(narrow).astype(a.dtype),
                )
            same[differ] = _same_bits(a, rounded_b) | _same_bits(rounded_a, b)
    return same


def _same_bits(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype:
        zero = np.zeros(1, np.promote_types(a.dtype, b.dtype))
        a, b = a + zero, b + zero  # Also turns -0.0, which an integer field stores as 0, into 0.
    if a.tobytes() == b.tobytes():
        return np.ones(len(a), bool)
    row = f"V{a.nbytes // len(a)}"
    same: Array = a.reshape(-1).view(row) == b.reshape(-1).view(row)
    return same


def _same_object(a: Any, b: Any) -> bool:
    try:
        return _same_value(a, b, {})
    except Exception:  # The step is written by now, so nothing in a user's object may raise.
        return False


def _same_value(a: Any, b: Any, under_way: dict[tuple[int, int], Any]) -> bool:
    """`==` alone fails on arrays, on NaN, and on copies of objects that do not define it."""
    if a is b or (id(a), id(b)) in under_way:  # A cycle is as equal as the rest of it.
        return True
    if isinstance(a, (str, bytes, int, complex)) and isinstance(b, (str, bytes, int, complex)):
        return a == b
    under_way[id(a), id(b)] = a, b  # Kept alive, so that their ids are not reused.
    if is_numeric(a) and is_numeric(b):
        with contextlib.suppress(ValidationError):
            x, y = as_array("obs", a), as_array("obs", b)
            return x.shape == y.shape and bool(same_rows(x.ravel()[None], y.ravel()[None])[0])
    if container_kind(a) and container_kind(b) and set(keys := keys_of(a)) == set(keys_of(b)):
        pairs = zip(values_of(a, keys), values_of(b, keys), strict=True)
        return all(_same_value(*pair, under_way) for pair in pairs)
    with contextlib.suppress(Exception):
        if (a == b) is True:
            return True
    if type(a) is not type(b) or isinstance(a, (list, tuple)):
        return False
    return _same_value(_state(a), _state(b), under_way)


def _state(value: Any) -> list[Any]:
    """What `copy` and `pickle` rebuild an object from."""
    return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
