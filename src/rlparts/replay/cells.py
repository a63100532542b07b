"""What a field's column gave, by slot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from rlparts.nest import name_of
from rlparts.replay.columns import Dense
from rlparts.replay.columns.pool import Pool
from rlparts.replay.encoding import CHUNK_BYTES
from rlparts.replay.fields import Field
from rlparts.replay.memory import Extent
from rlparts.replay.ring import Ring
from rlparts.validation import REAL_DTYPES, Array, ValidationError, describe, invalid

IN_POOL = Extent((2,), np.dtype(np.int64))  # Where a row of varying size starts and stops.
_SWEEPS_A_LAP = 32  # So evicted and overwritten rows take about that share of the pool.


@attrs.frozen(eq=False)
class Cells:
    """`array[slot]` is a row as its column encoded it or, if there is a `pool`, its place there."""

    field: Field
    array: Array
    pool: Pool | None = None

    @property
    def is_dense(self) -> bool:
        """Whether values go in and out of `array` as they are."""
        return type(self.field.column) is Dense

    def encode(self, values: Array) -> Array:
        """Turn a fitted batch into rows of `array`."""
        if self.is_dense:
            return values
        if not len(values):
            return self.array[:0]
        encoded = encode_batch(self.field, values)
        if self.pool is None:
            return self._checked(encoded, (len(values), *self.array.shape[1:]))
        if not isinstance(encoded, list) or len(encoded) != len(values):
            raise _bad_result(self.field, "encode", f"{len(values)} bytes objects", encoded)
        return np.array(list(map(self._add_to_pool, encoded)), np.int64)

    def encode_one(self, value: Any) -> Any:
        """Turn one fitted value into a row of `array`."""
        field = self.field
        try:
            if field.dtype.hasobject:
                return field.column.encode_one(value)
            is_array = type(value) is np.ndarray
            encoded = field.column.encode_one(value if is_array else np.asarray(value, field.dtype))
        except ValueError as error:
            raise _refusal(field, error) from error
        if self.pool is not None:
            return self._add_to_pool(encoded)
        if type(encoded) is list and (len(encoded),) == self.array.shape[1:]:
            return encoded  # Numbers in a list are several times quicker to make than an array.
        return self._checked(np.asarray(encoded), self.array.shape[1:])

    def take(self, slots: Array) -> Array:
        """Copy the values in these slots out."""
        field = self.field
        if self.is_dense:
            return self.array.take(slots, 0)
        shape = (*slots.shape, *field.shape)
        if not slots.size:
            return np.zeros(shape, field.dtype)
        stored = self.stored(slots.ravel())
        try:
            values = np.asarray(field.column.decode(stored, field.shape, field.dtype))
        except Exception as error:
            got = f"{type(error).__name__}: {error}"
            raise invalid(name_of(field.path), "rows that its column decodes", got) from error
        if values.shape != (slots.size, *field.shape):
            raise _bad_result(field, "decode", f"shape {(slots.size, *field.shape)}", values)
        return values.astype(field.dtype, "C", copy=not values.flags.writeable).reshape(shape)

    def stored(self, slots: Array) -> Any:
        """Copy `[B]` slots out as their column encoded them."""
        rows = self.array.take(slots, 0)
        return rows if self.pool is None else self.pool.read(rows[:, 0], rows[:, 1])

    def chunks(self, ring: Ring) -> Iterator[tuple[Array, Array]]:
        """Yield the stored slots and their values, a few at a time."""
        size = math.prod(self.field.shape) * self.field.dtype.itemsize
        for ids in ring.chunks(1 + CHUNK_BYTES // (size + 8)):
            yield (slots := ring.slots_of(ids)), self.take(slots)

    def nbytes(self, ring: Ring) -> int:
        parts = ring.stored(self.array) if self.pool else []
        return self.array.nbytes + sum(int((part[:, 1] - part[:, 0]).sum()) for part in parts)

    def _checked(self, encoded: Any, shape: tuple[int, ...]) -> Array:
        dtype = self.array.dtype
        if not isinstance(encoded, np.ndarray) or encoded.shape != shape or encoded.dtype != dtype:
            raise _bad_result(self.field, "encode", f"{dtype} {shape}, as before", encoded)
        return encoded

    def _add_to_pool(self, data: Any) -> tuple[int, int]:
        if type(data) is not bytes or self.pool is None:
            raise _bad_result(self.field, "encode", "one bytes object a row", data)
        start = self.pool.add(data) if data else 0
        return start, start + len(data)


def extent_of_row(field: Field, example: Array) -> Extent:
    """What one row takes in `Cells.array`, found by encoding a fitted batch of one."""
    if type(field.column) is Dense or field.dtype.hasobject:
        return Extent(field.shape, field.dtype)
    encoded = encode_batch(field, example)
    if isinstance(encoded, list):
        return IN_POOL
    if not isinstance(encoded, np.ndarray) or encoded.dtype not in REAL_DTYPES:
        raise _bad_result(field, "encode", "an array of numbers, or a list of bytes", encoded)
    return Extent(encoded.shape[1:], encoded.dtype)


def encode_batch(field: Field, values: Array) -> Any:
    """Call a field's column, and name the field if it refuses."""
    try:
        return field.column.encode(values)
    except ValueError as error:
        raise _refusal(field, error) from error


def _refusal(field: Field, error: ValueError) -> ValidationError:
    return ValidationError(f"{name_of(field.path)}: {error}")


def sweep_if_due(pool: Pool, ring: Ring, arrays: list[Array]) -> None:
    """Free what no stored row refers to. Call it between writes, when `arrays` know of all rows."""
    if pool.fresh > pool.used // _SWEEPS_A_LAP + 4096:
        parts = [part for array in arrays for part in ring.stored(array)]
        starts, stops = (np.concatenate([part[:, side] for part in parts]) for side in (0, 1))
        starts.sort()  # Rows never overlap, so each start stays with its stop.
        stops.sort()
        pool.keep(starts, stops)


def _bad_result(field: Field, method: str, expected: str, result: Any) -> ValidationError:
    name = f"{name_of(field.path)}: {type(field.column).__name__}.{method}'s result"
    dtype = f" and dtype {result.dtype}" if isinstance(result, np.ndarray) else ""
    return invalid(name, expected, describe(result) + dtype)
