"""The ways in which a field can be kept, and `spec`, which chooses among them by path."""

import copy
import functools
import math
import operator
import threading
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

from rlparts.nest import join
from rlparts.subclassing import settings_of
from rlparts.validation import (
    MAX_DEPTH,
    REAL_DTYPES,
    Array,
    DType,
    Shape,
    State,
    check_instance,
    describe,
    import_extra,
    invalid,
)

_IMMUTABLE = frozenset({bool, int, float, str, bytes, NoneType})
_AS_BITS = {size: np.dtype(f"u{size}") for size in (2, 4, 8)}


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

    def decode(self, stored: Any, shape: Shape, dtype: DType) -> Array:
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

    def settings(self) -> State:
        """Return the plain data that must be equal for a checkpoint to be restored.

        By default, those are the attributes that are named as the constructor's parameters.
        """
        return settings_of(self)


@attrs.frozen
class Dense(Column):
    """Keeps numbers as they are, so it is never asked to translate. It is the default."""

    dtype: DType | None = None


def _check_dtype(name: str, value: Any, objects: bool = False) -> DType:
    """Accept a real dtype or, with `objects`, also `object` or `str`."""
    expected = "a real NumPy dtype, object, or an instance of a Column"
    error = invalid(name, expected if objects else "a real NumPy dtype", describe(value))
    if value is None or (isinstance(value, type) and issubclass(value, Column)):
        raise error
    try:
        dtype: DType = np.dtype(object if value is str else value)
    except (TypeError, ValueError, RecursionError):
        raise error from None
    if dtype not in REAL_DTYPES and not (objects and dtype.kind == "O"):
        raise error
    return dtype


@attrs.frozen
class Objects(Column):
    """Keeps references. Mutable objects are copied on the way in and on the way out."""

    dtype: DType | None = None

    def encode(self, values: Array) -> Array:
        """Copy `[B]` objects."""
        return np.fromiter(map(copy_of, values), object, len(values))

    def encode_one(self, value: Any) -> Any:
        """Copy one object."""
        return value if type(value) in _IMMUTABLE else copy_of(value)

    def decode(self, stored: Array, shape: Shape, dtype: DType) -> Array:
        """Copy `[B]` objects."""
        if _IMMUTABLE.issuperset(map(type, stored)):
            return stored
        return np.fromiter(map(copy_of, stored), object, len(stored))


def copy_of(value: Any) -> Any:
    """Return a value that the caller can no longer change, or raise `ValueError`."""
    if type(value) in _IMMUTABLE or isinstance(value, np.number):
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if type(value) in (list, tuple):
        all_ints = operator.countOf(map(type, value), int) == len(value)  # A quarter sooner.
        if all_ints or _IMMUTABLE.issuperset(map(type, value)):
            return value[:]
    try:
        return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(f"expected an object that can be copied, got {describe(value)}") from error


def _to_pin(dtype: DTypeLike | None) -> DType | None:
    return None if dtype is None else _check_dtype("dtype", dtype)


def _is_set(values: Array) -> Array:
    """Where any bit is set. Unlike `!= 0`, that includes -0.0."""
    if values.dtype.kind != "f":
        return values.astype(bool, copy=False)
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
        if ones is not values:
            wrong = ones != (values == 1)
            if np.count_nonzero(wrong):
                raise ValueError(f"expected only 0 and 1, as `Bits` keeps, got {values[wrong][0]}")
        return np.packbits(ones.reshape(len(values), math.prod(values.shape[1:])), axis=1)

    def decode(self, stored: Array, shape: Shape, dtype: DType) -> Array:
        """Unpack `[B, bytes]` into `[B, *shape]`."""
        bits = np.unpackbits(stored, axis=1, count=math.prod(shape)).reshape(len(stored), *shape)
        return bits.view(dtype) if dtype.itemsize == 1 else bits.astype(dtype)


@attrs.frozen
class Sparse(Column):
    """Keeps a row's nonzero values and their indices, however many there are.

    NaN and -0.0 count as nonzero. A row takes 16 bytes, and each such value with its index. An
    index takes one byte in rows of up to 256 values, two up to 65,536, and four beyond that.

    Args:
        dtype: Pins the field, as a dtype in `spec` does.
    """

    dtype: DType | None = attrs.field(default=None, converter=_to_pin)

    def encode(self, values: Array) -> list[bytes]:
        """Return each of `[B, ...]` rows as pairs of an index and a value."""
        return list(map(self.encode_one, values))

    def encode_one(self, value: Array) -> bytes:
        """Return one row as pairs of an index and a value."""
        flat = value.ravel()
        (indices,) = _is_set(flat).nonzero()
        entries = np.empty(len(indices), _entry(len(flat), flat.dtype))
        entries["index"] = indices
        entries["value"] = flat[indices]
        return entries.tobytes()

    def decode(self, stored: list[bytes], shape: Shape, dtype: DType) -> Array:
        """Scatter the pairs into `[B, *shape]` zeros."""
        rows, width = len(stored), math.prod(shape)
        entry = _entry(width, dtype)
        entries = np.frombuffer(b"".join(stored), entry)
        counts = np.fromiter(map(len, stored), np.intp, rows) // entry.itemsize
        indices = (np.arange(rows) * width).repeat(counts)
        indices += entries["index"]
        values = np.zeros(rows * width, dtype)
        values[indices] = entries["value"].copy()  # Aligned, which is several times quicker.
        return values.reshape(rows, *shape)


@functools.lru_cache(64)
def _entry(width: int, dtype: DType) -> DType:
    return np.dtype([("index", np.min_scalar_type(max(width - 1, 0))), ("value", dtype)])


@attrs.frozen
class Compressed(Column):
    """Keeps each row through zstd, losslessly. It needs the extra `rlparts[compress]`.

    Args:
        dtype: Pins the field, as a dtype in `spec` does.
    """

    dtype: DType | None = attrs.field(default=None, converter=_to_pin)

    def __attrs_post_init__(self) -> None:
        zstd()  # So that a missing extra shows now, not at the first row.

    def encode(self, values: Array) -> list[bytes]:
        """Compress each of `[B, ...]` rows."""
        return list(map(self.encode_one, values))

    def encode_one(self, value: Array) -> bytes:
        """Compress one row."""
        packed: bytes = _coders.compress(value.tobytes())
        return packed

    def decode(self, stored: list[bytes], shape: Shape, dtype: DType) -> Array:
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


Spec: TypeAlias = dict[str, DType | Column]


def to_spec(spec: Mapping[Any, Any] | None) -> Spec:
    """Return a flat `{dotted path: dtype or column}`."""
    return dict(_entries(check_instance("spec", {} if spec is None else spec, Mapping), ""))


def _entries(spec: Mapping[Any, Any], container: str) -> Iterator[tuple[str, Any]]:
    for key, value in spec.items():
        path = join(container, key)
        if isinstance(value, Mapping) and path.count(".") < MAX_DEPTH:
            yield from _entries(value, path)
        elif isinstance(value, Column):
            if value.dtype is not None:
                _check_dtype(f"spec[{path!r}].dtype", value.dtype)
            yield path, value
        else:
            yield path, _check_dtype(f"spec[{path!r}]", value, objects=True)


def column_of(spec: Spec, path: str) -> Column | None:
    """The column that `spec` gives this field, or else the nearest container around it."""
    while path and path not in spec:
        path = path.rpartition(".")[0]
    entry = spec.get(path)
    if isinstance(entry, np.dtype):
        return Objects(entry) if entry.hasobject else Dense(entry)
    return entry


def describe_entry(entry: DType | Column) -> Any:
    """An entry as plain data, which is equal for entries that store alike."""
    if isinstance(entry, np.dtype):
        return entry.name
    dtype = None if entry.dtype is None else np.dtype(entry.dtype).name
    return {**entry.settings(), "class": type(entry).__name__, "dtype": dtype}
