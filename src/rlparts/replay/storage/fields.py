"""One field of the transitions: which values it takes unchanged, and the cells that hold them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from rlparts.nest import PIN_OBJECT, container_kind, name_of
from rlparts.replay.columns import Column, Dense, Objects
from rlparts.replay.storage.memory import Arena, Extent
from rlparts.replay.storage.ring import Ring
from rlparts.saving.state import Rows, rows_per_chunk
from rlparts.validation import (
    REAL_DTYPES,
    Array,
    DType,
    Shape,
    ValidationError,
    as_array,
    check_shape,
    check_unlabelled,
    describe,
    invalid,
    require,
)

IN_ARENA = Extent((2,), np.dtype(np.int64))  # A row's start and stop. Compare it with `is`.
_PYTHON_NUMBERS = frozenset({bool, int, float})


class Misfit(Exception):
    """The input may be good, but the fields have to be created or widened for it first."""


@attrs.frozen(eq=False)
class Field:
    """Numbers of one shape. With `python`, single rows come back as Python numbers or lists."""

    path: str
    shape: Shape
    dtype: DType
    python: bool
    column: Column

    @property
    def pinned(self) -> bool:
        return self.column.dtype is not None

    def is_like(self, other: Field) -> bool:
        """Whether this is sure to take every value of a field that has the same shape."""
        return (self.dtype, self.column) == (other.dtype, other.column) and not self.dtype.hasobject

    def fit(self, value: Any, rows: int | None = None) -> Any:
        """Check one value, or a batch of `rows`, and return it in this field's dtype."""
        shape = self.shape if rows is None else (rows, *self.shape)
        if type(value) is not np.ndarray and hasattr(value, "__dlpack__"):  # From torch or JAX.
            value = as_array(name_of(self.path), value, PIN_OBJECT)
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == shape:
            return value
        array = self._as_array(value, rows)
        if not self.python and self._holds_python_numbers(value, rows):
            raise Misfit
        if array.dtype == self.dtype:
            return array
        if self.pinned:
            return self._cast_to_pin(array)
        cast, exact = _cast(array, self.dtype)
        if not exact.all():
            raise Misfit
        return cast

    def widened(self, value: Any, rows: int | None, stored: Callable[[], Iterable[Array]]) -> Field:
        """Return a field that holds both `value` and the values that `stored()` yields."""
        field = attrs.evolve(self, python=self.python or self._holds_python_numbers(value, rows))
        with contextlib.suppress(Misfit):
            field.fit(value, rows)
            return field
        array = self._as_array(value, rows)
        for dtype in (np.promote_types(self.dtype, array.dtype), np.dtype("i8"), np.dtype("u8")):
            if _cast(array, dtype)[1].all() and all(_cast(p, dtype)[1].all() for p in stored()):
                return attrs.evolve(field, dtype=dtype)
        expected = f"a value that one dtype holds exactly along with the stored {self.dtype} values"
        raise invalid(name_of(self.path), expected, describe(value), "Pin a dtype in `spec`.")

    def to_rows(self, values: Array) -> list[Any]:
        """Turn a batch into one value a row."""
        return values.tolist() if self.python else list(values)

    def encode(self, values: Array) -> Any:
        """Put a fitted batch through the column, and name the field if that refuses."""
        try:
            return values if type(self.column) is Dense else self.column.encode(values)
        except ValueError as error:
            raise ValidationError(f"{name_of(self.path)}: {error}") from error

    def cell_extent(self, example: Array) -> Extent:
        """Return what one row takes in `Cells.array`, found by encoding a fitted batch of one."""
        if self.dtype.hasobject:
            return Extent((), self.dtype)
        encoded = self.encode(example)
        if isinstance(encoded, list):
            return IN_ARENA
        if not isinstance(encoded, np.ndarray) or encoded.dtype not in REAL_DTYPES:
            raise self.bad_result("encode", "an array of numbers, or a list of bytes", encoded)
        return Extent(encoded.shape[1:], encoded.dtype)

    def bad_result(self, method: str, expected: str, result: Any) -> ValidationError:
        name = f"{name_of(self.path)}: {type(self.column).__name__}.{method}'s result"
        dtype = f" and dtype {result.dtype}" if isinstance(result, np.ndarray) else ""
        return invalid(name, expected, describe(result) + dtype)

    def _as_array(self, value: Any, rows: int | None) -> Array:
        shape = self.shape if rows is None else (rows, *self.shape)
        packed = self._pack_floats(value, shape) if type(value) is list else None
        if packed is not None:
            return packed
        name = name_of(self.path)
        try:
            if type(value) is not np.ndarray:
                check_unlabelled(name, value, batch=rows is not None)
            return check_shape(name, as_array(name, value, PIN_OBJECT), shape, PIN_OBJECT)
        except ValidationError:
            if rows is not None and isinstance(value, (list, tuple)):  # Find the row to blame.
                for row, item in enumerate(value):
                    attrs.evolve(self, path=f"{name} in row {row}")._as_array(item, None)
            raise

    def _pack_floats(self, items: list[Any], shape: Shape) -> Array | None:
        """A list that fits a float field, or else None. `struct` is several times quicker."""
        code = self.dtype.char
        if code not in "fd" or not shape or len(items) != shape[0]:
            return None
        for size in shape[1:]:
            if set(map(type, items)) != {list} or set(map(len, items)) != {size}:
                return None
            items = list(itertools.chain.from_iterable(items))
        if not _PYTHON_NUMBERS.issuperset(map(type, items)):
            return None
        form = f"={len(items)}{code}"
        try:
            packed = struct.pack(form, *items)
        except (OverflowError, struct.error):
            return None
        if self.column.dtype is None and list(struct.unpack(form, packed)) != items:
            return None
        return np.ndarray(shape, self.dtype, packed)

    def _holds_python_numbers(self, value: Any, rows: int | None) -> bool:
        if rows is None:
            return type(value) in _PYTHON_NUMBERS
        return isinstance(value, (list, tuple)) and not _PYTHON_NUMBERS.isdisjoint(map(type, value))

    def _cast_to_pin(self, array: Array) -> Array:
        if self.dtype.kind == "f":
            try:
                with np.errstate(over="raise"):
                    return array.astype(self.dtype)
            except FloatingPointError:
                cast = _cast(array, self.dtype)[0]
                ok = np.isfinite(cast) | ~np.isfinite(array)
        else:
            cast, ok = _cast(array, self.dtype)
        if not ok.all():
            require(name_of(self.path), array, ok, f"a value that its pinned {self.dtype} holds")
        return cast


@attrs.frozen(eq=False)
class ObjectField(Field):
    """Text, None and other objects. Unless it is pinned, it takes no numbers or containers."""

    def fit(self, value: Any, rows: int | None = None) -> Any:
        if rows is None:
            return self._fit_one(name_of(self.path), value)
        value = as_rows(self.path, value)
        if len(value) != rows:
            raise invalid(name_of(self.path), f"{rows} rows", str(len(value)))
        if not {str, type(None)}.issuperset(map(type, value)):
            name = name_of(self.path)
            value = [self._fit_one(f"{name} in row {i}", v) for i, v in enumerate(value)]
        return np.fromiter(value, object, rows)

    def _fit_one(self, name: str, value: Any) -> Any:
        if isinstance(value, np.character):
            return value.item()
        if not self.pinned and (is_numeric(value) or container_kind(value)):
            raise invalid(name, "text, None or an object, as before", describe(value), PIN_OBJECT)
        return value


class Cells:
    """`array[slot]` is a row as its column encoded it or, if there is an `arena`, its span there.

    Attributes:
        is_dense: Whether values go in and out of `array` as they are.
    """

    def __init__(self, field: Field, array: Array, arena: Arena | None = None) -> None:
        self.field, self.array, self.arena = field, array, arena
        self.is_dense = type(field.column) is Dense

    def encode(self, values: Array) -> Array:
        """Turn a fitted batch into rows of `array`."""
        if self.is_dense:
            return values
        if not len(values):
            return self.array[:0]
        encoded = self.field.encode(values)
        if self.arena is None:
            return self._checked(encoded, (len(values), *self.array.shape[1:]))
        if not isinstance(encoded, list) or len(encoded) != len(values):
            raise self.field.bad_result("encode", f"{len(values)} bytes objects", encoded)
        return np.array(list(map(self._add_to_arena, encoded)), np.int64)

    def encode_one(self, value: Any) -> Any:
        """Turn one fitted value into a row of `array`."""
        field = self.field
        if type(value) is not np.ndarray and not field.dtype.hasobject:
            value = np.asarray(value, field.dtype)
        try:
            encoded = field.column.encode_one(value)
        except ValueError as error:
            raise ValidationError(f"{name_of(field.path)}: {error}") from error
        if self.arena is not None:
            return self._add_to_arena(encoded)
        if field.dtype.hasobject:
            return encoded
        return self._checked(np.asarray(encoded), self.array.shape[1:])

    def take(self, slots: Array) -> Array:
        """Copy the values in these slots out."""
        field = self.field
        if self.is_dense:
            return self.array.take(slots, 0)
        shape = (*slots.shape, *field.shape)
        if not slots.size:
            return np.zeros(shape, field.dtype)
        stored = self.encoded(slots.ravel())
        try:
            values = np.asarray(field.column.decode(stored, field.shape, field.dtype))
        except MemoryError:
            raise
        except Exception as error:
            got = f"{type(error).__name__}: {error}"
            raise invalid(name_of(field.path), "rows that its column decodes", got) from error
        if values.shape != (slots.size, *field.shape):
            raise field.bad_result("decode", f"shape {(slots.size, *field.shape)}", values)
        return values.astype(field.dtype, "C", copy=not values.flags.writeable).reshape(shape)

    def encoded(self, slots: Array) -> Any:
        """Copy `[B]` slots out as their column encoded them."""
        rows = self.array.take(slots, 0)
        return rows if self.arena is None else self.arena.read(rows)

    def chunks(self, ring: Ring) -> Iterator[Array]:
        """Yield the stored slots, in chunks whose values stay in cache."""
        return ring.chunks(rows_per_chunk(self.field.shape, self.field.dtype))

    def sizes(self, ring: Ring) -> Rows:
        """Return the bytes that each stored row takes in the arena."""
        return Rows.of(ring.stored(self.array)).map(lambda spans: spans[:, 1] - spans[:, 0])

    def arena_bytes(self, ring: Ring) -> int:
        return sum(int(sizes.sum()) for sizes in self.sizes(ring).chunks()) if self.arena else 0

    def _checked(self, encoded: Any, shape: Shape) -> Array:
        dtype = self.array.dtype
        if not isinstance(encoded, np.ndarray) or encoded.shape != shape or encoded.dtype != dtype:
            raise self.field.bad_result("encode", f"{dtype} {shape}, as before", encoded)
        return encoded

    def _add_to_arena(self, data: Any) -> tuple[int, int]:
        if type(data) is not bytes or self.arena is None:
            raise self.field.bad_result("encode", "one bytes object a row", data)
        start = self.arena.add(data) if data else 0
        return start, start + len(data)


def field_for(path: str, value: Any, column: Column | None) -> Field:
    """Design a field from its first value, and the column that `spec` asks for."""
    numbers = is_numeric(value) or isinstance(value, list)
    if isinstance(column, Objects) or (column is None and not numbers):
        return field_of(path, (), np.dtype(object), True, column)
    array = as_array(name_of(path), value, PIN_OBJECT)
    python = isinstance(value, (int, float, list)) and not isinstance(value, np.generic)
    return field_of(path, array.shape, array.dtype, python, column)


def field_of(path: str, shape: Shape, dtype: DType, python: bool, column: Column | None) -> Field:
    """The field for values of this shape and dtype, unless `column` pins another dtype."""
    if isinstance(column, Objects) or (column is None and dtype.hasobject):
        return ObjectField(path, (), np.dtype(object), True, column or Objects())
    column = Dense() if column is None else column
    dtype = dtype if column.dtype is None else np.dtype(column.dtype)
    if dtype.hasobject:
        raise invalid(name_of(path), f"numbers, as {type(column).__name__} keeps", "objects")
    return Field(path, shape, dtype, python, column)


def is_numeric(value: Any) -> bool:
    """Whether this is a real number, or any library's array of them."""
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biuf" or dtype.isbuiltin == 2
    return isinstance(value, (int, float)) or hasattr(value, "__array__")


def as_rows(path: str, column: Any) -> Any:
    """A field of a batch, as something whose items are its rows."""
    if not isinstance(column, (list, tuple)) and not getattr(column, "shape", ()):
        raise invalid(name_of(path), "an array or a list with one entry a row", describe(column))
    labelled = hasattr(column, "__array__") and not hasattr(column, "__dlpack__")
    return np.asarray(column) if labelled else column  # pandas indexes by label.


def count_rows(path: str, column: Any) -> int:
    return len(column) if type(column) is np.ndarray and column.ndim else len(as_rows(path, column))


@functools.cache
def dtypes_within(dtype: DType) -> frozenset[DType]:
    """The dtypes that `dtype` holds exactly. NumPy calls int64 to float64 safe; it is not."""
    return frozenset(
        other
        for other in REAL_DTYPES
        if np.can_cast(other, dtype) and (other.kind in ("b", dtype.kind) or other.itemsize < 8)
    )


def _cast(array: Array, dtype: DType) -> tuple[Array, Any]:
    """Return the cast, and where it kept the value."""
    if array.dtype in dtypes_within(dtype):
        return array.astype(dtype, copy=False), np.True_
    if dtype.kind == "b" or (dtype.kind in "iu" and array.dtype.kind in "iu"):  # These never warn.
        cast = array.astype(dtype)
        return cast, cast == array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        exact = (cast == array) & (cast.astype(array.dtype) == array) | (cast != cast)
        for floats, integers in ((cast, array), (array, cast)):
            # Some processors saturate, which makes 2.0**63 look like the largest int64.
            if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
                exact &= floats < float(np.iinfo(integers.dtype).max + 1)
    return cast, exact
