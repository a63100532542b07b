"""Fields: one column each, and the rules by which a value goes in unchanged."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from types import NoneType
from typing import Any

import attrs
import numpy as np

from rlparts.nest import PIN_OBJECT, container_kind, name_of
from rlparts.validation import (
    Array,
    ValidationError,
    as_array,
    check_shape,
    describe,
    invalid,
    require,
)

PYTHON_NUMBERS = frozenset({bool, int, float})
IMMUTABLE = PYTHON_NUMBERS | {str, bytes, NoneType}


class Misfit(Exception):
    """A value is good, but the field has to change before it can hold it."""


@attrs.define(eq=False)
class Field:
    """Numbers of one shape. With `python`, single rows come back as Python numbers or lists."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pinned: bool
    python: bool
    column: Array = attrs.field(init=False, default=None)

    def layout(self, capacity: int) -> tuple[tuple[int, ...], Any]:
        """The shape and dtype of the column."""
        return (capacity, *self.shape), self.dtype

    def fit(self, value: Any, rows: int | None = None) -> Any:
        """Check one value, or a batch of `rows`, and give it ready to be written."""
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

    def adapted(self, value: Any, rows: int | None, stored: Iterable[Array]) -> Field:
        """Give a field, without a column, that holds both `value` and the `stored` values."""
        field = attrs.evolve(self, python=self.python or self._holds_python_numbers(value, rows))
        with contextlib.suppress(Misfit):
            field.fit(value, rows)
            return field
        parts = [self._as_array(value, rows), *stored]
        for dtype in (np.promote_types(self.dtype, parts[0].dtype), np.int64, np.uint64):
            if all(_cast(part, np.dtype(dtype))[1].all() for part in parts):
                return attrs.evolve(field, dtype=np.dtype(dtype))
        expected = f"a value that one dtype holds exactly along with the stored {self.dtype} values"
        raise invalid(name_of(self.path), expected, describe(value), "Pin a dtype in `spec`.")

    def encode(self, values: Array) -> Array:
        """Turn a fitted batch into what the column holds."""
        return values

    def take(self, slots: Array, axis: int = 0) -> Array:
        """Copy these slots out. The signature is that of `ndarray.take`, which can stand in."""
        return self.column.take(slots, axis)

    def split(self, values: Array) -> list[Any]:
        """Turn a batch into one value a row."""
        return values.tolist() if self.python else list(values)

    def _as_array(self, value: Any, rows: int | None) -> Array:
        name, shape = name_of(self.path), self.shape if rows is None else (rows, *self.shape)
        try:
            return check_shape(name, as_array(name, value, PIN_OBJECT), shape, PIN_OBJECT)
        except ValidationError:
            if rows is not None and isinstance(value, (list, tuple)):  # Find the row to blame.
                for row, item in enumerate(value):
                    attrs.evolve(self, path=f"{name} in row {row}")._as_array(item, None)
            raise

    def _holds_python_numbers(self, value: Any, rows: int | None) -> bool:
        if rows is None:
            return type(value) in PYTHON_NUMBERS
        return isinstance(value, (list, tuple)) and not PYTHON_NUMBERS.isdisjoint(map(type, value))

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


@attrs.define(eq=False)
class ObjectField(Field):
    """Text, None and other objects. Mutable ones are copied on the way in and on the way out."""

    def fit(self, value: Any, rows: int | None = None) -> Any:
        if rows is None:
            return self._fit_one(name_of(self.path), value)
        if len(value := as_rows(self.path, value)) != rows:
            raise invalid(name_of(self.path), f"{rows} rows", str(len(value)))
        items = (self._fit_one(f"{name_of(self.path)} in row {i}", v) for i, v in enumerate(value))
        return np.fromiter(items, object, rows)

    def take(self, slots: Array, axis: int = 0) -> Array:
        values = self.column.take(slots)
        if IMMUTABLE.issuperset(map(type, values.flat)):
            return values
        return np.fromiter(map(copy.deepcopy, values.flat), object).reshape(values.shape)

    def _fit_one(self, name: str, value: Any) -> Any:
        if isinstance(value, np.character):
            return value.item()
        if not self.pinned and (is_numeric(value) or container_kind(value)):
            raise invalid(name, "text, None or an object, as before", describe(value), PIN_OBJECT)
        return copy_of(name, value)


def copy_of(name: str, value: Any) -> Any:
    """A value that the caller can no longer change."""
    if type(value) in IMMUTABLE or isinstance(value, np.number):
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    try:
        return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise invalid(name, "an object that can be copied", describe(value)) from error


def field_for(path: str, value: Any, pin: np.dtype[Any] | None) -> Field:
    """Design a field from its first value."""
    if not (is_numeric(value) or isinstance(value, list)) if pin is None else pin.hasobject:
        return ObjectField(path, (), np.dtype(object), pin is not None, python=True)
    array = as_array(name_of(path), value, PIN_OBJECT)
    python = isinstance(value, (int, float, list)) and not isinstance(value, np.generic)
    return Field(path, array.shape, array.dtype if pin is None else pin, pin is not None, python)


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


def _cast(array: Array, dtype: np.dtype[Any]) -> tuple[Array, Any]:
    """Give the cast, and where it kept the value. NumPy calls int64 to float64 safe; it is not."""
    if array.dtype.kind in ("b", dtype.kind) and np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False), np.True_
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        exact = (cast == array) & (cast.astype(array.dtype) == array) | (cast != cast)
        for floats, integers in ((cast, array), (array, cast)):
            # Some processors saturate, which makes 2.0**63 look like the largest int64.
            if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
                exact &= floats < float(np.iinfo(integers.dtype).max + 1)
    return cast, exact
