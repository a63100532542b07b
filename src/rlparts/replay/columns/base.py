"""The contract that every way of keeping a field follows."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from rlparts.subclassing import settings_of
from rlparts.validation import REAL_DTYPES, Array, describe, invalid


class Column:
    """Says how one field is kept. Override `encode` and `decode`, and name an instance in `spec`.

    A column only translates. The buffer checks the values, holds what `encode` gives, and looks
    after eviction, checkpoints, pickles and `scratch_dir`. One instance can serve many fields and
    buffers, so it should keep nothing about the rows.

    Attributes:
        dtype: Pins the field, as a dtype in `spec` does. With None, the field takes the dtype of
            its first value and widens, which decodes and encodes the stored rows again.
    """

    dtype: Any = None

    def encode(self, values: Array) -> Array | list[bytes]:
        """Turn values into what is stored.

        Args:
            values: `[B, *shape]`, in the field's dtype. They may be the caller's, so only read.

        Returns:
            Numbers `[B, ...]`, whose shape and dtype follow from those of `values`. Or, for rows
            of varying size, one `bytes` a row.

        Raises:
            ValueError: To refuse the values. The write then changes nothing.
        """
        raise NotImplementedError

    def decode(self, stored: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Undo `encode`.

        Args:
            stored: A copy of B rows, in the form that `encode` gave.
            shape: The shape of one value.
            dtype: The field's dtype.

        Returns:
            `[B, *shape]` values, which become the caller's.
        """
        raise NotImplementedError

    def encode_one(self, value: Array) -> Any:
        """Encode one value, with no batch axis. Override this only to make `append` quicker."""
        rows = self.encode(value[None])
        if not (isinstance(rows, list) or np.ndim(rows)) or len(rows) != 1:
            raise ValueError(
                f"expected one row from {type(self).__name__}.encode, got {describe(rows)}"
            )
        return rows[0]

    def settings(self) -> dict[str, Any]:
        """Give the plain data that must be equal for a checkpoint to be restored.

        By default, those are the attributes that are named as the constructor's parameters.
        """
        return settings_of(self)


@attrs.frozen
class Dense(Column):
    """Keeps numbers as they are. A dtype in `spec`, or no entry, stands for this."""

    dtype: np.dtype[Any] | None = None

    def encode(self, values: Array) -> Array:
        """Give the values themselves."""
        return values

    def decode(self, stored: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Give the stored rows themselves."""
        return stored


def check_dtype(name: str, value: Any, objects: bool = False) -> np.dtype[Any]:
    """Accept a real dtype or, with `objects`, also `object` or `str`."""
    expected = "a real NumPy dtype, object, or an instance of a Column"
    error = invalid(name, expected if objects else "a real NumPy dtype", describe(value))
    if value is None or (isinstance(value, type) and issubclass(value, Column)):
        raise error
    try:
        dtype: np.dtype[Any] = np.dtype(object if value is str else value)
    except (TypeError, ValueError, RecursionError):
        raise error from None
    if dtype not in REAL_DTYPES and not (objects and dtype.kind == "O"):
        raise error
    return dtype
