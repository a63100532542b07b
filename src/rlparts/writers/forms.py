"""Recognising a nest of numbers that is like an earlier one, so that its checks can be skipped.

This walks in the order of `rlparts.nest`, but names no paths, and so takes a tenth of the time.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from rlparts.nest import container_kind, keys_of, values_of
from rlparts.validation import REAL_DTYPES, Array, ValidationError, as_array

Part: TypeAlias = Array | np.generic  # Either has its bytes in one piece.
Form: TypeAlias = tuple[Any, ...]
Pieces: TypeAlias = tuple[Form, list[Part]]

_AS_NUMPY = {bool: np.bool_, int: np.int64, float: np.float64}
_NUMPY_SCALARS = frozenset(dtype.type for dtype in REAL_DTYPES)


def is_tensor(value: Any) -> bool:
    """Whether this is an array of another library than NumPy."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)


def take_apart(nest: Any, batch: bool) -> Pieces | None:
    """Give the form and the leaves of a transition or a batch, or None unless all are numbers.

    A None counts as an empty container. Two nests have equal forms if they differ only in their
    values and their number of rows.
    """
    form: list[Any] = []
    parts: list[Part] = []
    try:
        _collect((nest,), form, parts, batch, top=True)
    except (TypeError, OverflowError, RecursionError, ValidationError):
        return None
    return tuple(form), parts


def _collect(
    values: Iterable[Any], form: list[Any], parts: list[Part], batch: bool, top: bool = False
) -> None:
    for value in values:
        kind = type(value)
        form.append(kind)
        if kind is np.ndarray:
            form += value.dtype, value.shape[batch:]
            parts.append(value if value.flags.c_contiguous else value.copy())
        elif kind in _AS_NUMPY:
            parts.append(_AS_NUMPY[kind](value))
        elif kind in _NUMPY_SCALARS:
            parts.append(value)
        elif kind is dict:
            form.append(tuple(value))
            _collect(value.values(), form, parts, batch)
        elif isinstance(value, tuple) or (kind is list and top):
            form.append(len(value))
            _collect(value, form, parts, batch)
        elif kind is list and len(kinds := set(map(type, value))) == 1 and kinds <= set(_AS_NUMPY):
            _collect((np.array(value, _AS_NUMPY[kinds.pop()]),), form, parts, batch)
        elif value is None:
            pass
        elif is_tensor(value):
            _collect((as_array("transition", value),), form, parts, batch)
        elif container_kind(value) not in (None, list):
            form.append(keys := keys_of(value))
            _collect(values_of(value, keys), form, parts, batch)
        else:
            raise TypeError("not a number")
