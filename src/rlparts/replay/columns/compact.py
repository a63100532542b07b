"""Columns that keep mostly empty or repetitive arrays in less room, bit for bit."""

from __future__ import annotations

import functools
import math
import threading
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from rlparts.replay.columns.base import Column, check_dtype
from rlparts.validation import Array, import_extra

_AS_BITS = {size: np.dtype(f"u{size}") for size in (2, 4, 8)}


def _to_pin(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    return None if dtype is None else check_dtype("dtype", dtype)


def _is_set(values: Array) -> Array:
    """Where any bit is set. Unlike `!= 0`, that includes -0.0."""
    if values.dtype.kind == "b":
        return values
    if values.dtype.kind != "f":
        return values.astype(bool)
    bits = _AS_BITS.get(values.itemsize)
    found: Array = values.view(bits).astype(bool) if bits else (values != 0) | np.signbit(values)
    return found


@attrs.frozen
class Bits(Column):
    """Keeps one bit a value, for legal masks and binary planes. Reads give the dtype that came in.

    A value other than 0 and 1 is a `ValidationError`. So is -0.0, whose sign would be lost.
    """

    def encode(self, values: Array) -> Array:
        """Pack `[B, ...]` zeros and ones into `[B, bytes]`."""
        ones = _is_set(values)
        if ones is not values and np.count_nonzero(wrong := ones != (values == 1)):
            raise ValueError(f"expected only 0 and 1, as `Bits` keeps, got {values[wrong][0]}")
        return np.packbits(ones.reshape(len(values), math.prod(values.shape[1:])), axis=1)

    def decode(self, stored: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Unpack `[B, bytes]` into `[B, *shape]`."""
        bits = np.unpackbits(stored, axis=1, count=math.prod(shape)).reshape(len(stored), *shape)
        return bits.view(dtype) if dtype.itemsize == 1 else bits.astype(dtype)


@attrs.frozen
class Sparse(Column):
    """Keeps a row's nonzero values and their places, however many there are.

    Args:
        dtype: Pins the field, as a dtype in `spec` does.
    """

    dtype: np.dtype[Any] | None = attrs.field(default=None, converter=_to_pin)

    def encode(self, values: Array) -> list[bytes]:
        """Give each of `[B, ...]` rows as pairs of a place and a value."""
        return list(map(self.encode_one, values))

    def encode_one(self, value: Array) -> bytes:
        """Give one row as pairs of a place and a value."""
        flat = value.ravel()
        (places,) = _is_set(flat).nonzero()
        entries = np.empty(len(places), _entry(len(flat), flat.dtype))
        entries["place"] = places
        entries["value"] = flat[places]
        return entries.tobytes()

    def decode(self, stored: list[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Scatter the pairs into `[B, *shape]` zeros."""
        rows, width = len(stored), math.prod(shape)
        entry = _entry(width, dtype)
        entries = np.frombuffer(b"".join(stored), entry)
        counts = np.fromiter(map(len, stored), np.intp, rows) // entry.itemsize
        places = (np.arange(rows) * width).repeat(counts)
        places += entries["place"]
        values = np.zeros(rows * width, dtype)
        values[places] = entries["value"].copy()  # Aligned, which is several times quicker.
        return values.reshape(rows, *shape)


@functools.lru_cache(64)
def _entry(width: int, dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([("place", np.min_scalar_type(max(width - 1, 0))), ("value", dtype)])


@attrs.frozen
class Compressed(Column):
    """Keeps each row through zstd, losslessly. It needs the extra `rlparts[compress]`.

    Args:
        dtype: Pins the field, as a dtype in `spec` does.
    """

    dtype: np.dtype[Any] | None = attrs.field(default=None, converter=_to_pin)

    def __attrs_post_init__(self) -> None:
        zstd()  # So that a missing extra shows now, not at the first row.

    def encode(self, values: Array) -> list[bytes]:
        """Compress each of `[B, ...]` rows."""
        return list(map(self.encode_one, values))

    def encode_one(self, value: Array) -> bytes:
        """Compress one row."""
        packed: bytes = _coders.compress(value.tobytes())
        return packed

    def decode(self, stored: list[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Decompress into `[B, *shape]`."""
        values = np.empty((len(stored), *shape), dtype)
        target, size = values.reshape(-1).view(np.uint8).data, math.prod(shape) * dtype.itemsize
        for row, data in enumerate(map(_coders.decompress, stored)):
            target[row * size : (row + 1) * size] = data
        return values


class _Coders(threading.local):
    """A zstd context serves one thread at a time."""

    @functools.cached_property
    def compress(self) -> Any:
        return zstd().ZstdCompressor().compress

    @functools.cached_property
    def decompress(self) -> Any:
        return zstd().ZstdDecompressor().decompress


_coders = _Coders()


def zstd() -> Any:
    """The `zstandard` module."""
    return import_extra("zstandard", "compress")
