"""The column for text, None and other objects."""

from __future__ import annotations

import copy
from types import NoneType
from typing import Any

import attrs
import numpy as np

from rlparts.replay.columns.base import Column
from rlparts.validation import Array, describe

_IMMUTABLE = frozenset({bool, int, float, str, bytes, NoneType})


@attrs.frozen
class Objects(Column):
    """Keeps references. Mutable objects are copied on the way in and on the way out."""

    dtype: np.dtype[Any] | None = None

    def encode(self, values: Array) -> Array:
        """Copy `[B]` objects."""
        return np.fromiter(map(copy_of, values), object, len(values))

    def encode_one(self, value: Any) -> Any:
        """Copy one object."""
        return value if type(value) in _IMMUTABLE else copy_of(value)

    def decode(self, stored: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Copy `[B]` objects."""
        if _IMMUTABLE.issuperset(map(type, stored)):
            return stored
        return np.fromiter(map(copy.deepcopy, stored), object, len(stored))


def copy_of(value: Any) -> Any:
    """Give a value that the caller can no longer change, or raise `ValueError`."""
    if type(value) in _IMMUTABLE or isinstance(value, np.number):
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    try:
        return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(f"expected an object that can be copied, got {describe(value)}") from error
