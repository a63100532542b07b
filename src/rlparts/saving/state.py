"""What a state is made of: `Rows`, and Python values that go to JSON and back exactly.

Every class with something to save has `checkpoint_state()` and `restore_state(state)`. A pickle
delivers its rows only after the rest. So where a state holds `Rows`, `restore_state` is a context
manager: on entry it says where they go, inside the block they arrive, and on exit it checks them.
Such a state must hold no tuple, since in a pickle a tuple stands in for a `Rows`.
"""

from __future__ import annotations

import importlib
import math
import pickle
import sys
from base64 import b64decode, b64encode
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any

import attrs
import numpy as np

from rlparts.nest import attribute_names, defaults_of
from rlparts.validation import (
    Array,
    DType,
    Shape,
    State,
    ValidationError,
    check_count,
    describe,
    invalid,
)

VERSION = 3  # Of checkpoints and pickles alike.
CHUNK_BYTES = 2**18  # This much stays in the processor's cache.
_PLAIN_KINDS = {kind.__name__: kind for kind in (list, tuple, dict, OrderedDict, NoneType)}


def check_version(version: int) -> None:
    if check_count("version", version) > VERSION:
        got = f"version {version}, from a newer rlparts"
        raise invalid("checkpoint", f"format version 1 to {VERSION}", got, "Upgrade rlparts.")


def check_range(name: str, parts: list[Array], low: float, high: float) -> None:
    """Refuse rows that have arrived, unless all of their values are within the bounds."""
    if any(len(part) and not low <= part.min() <= part.max() <= high for part in parts):
        raise ValueError(f"{name} is outside {low} to {high}")


def rows_per_chunk(row_shape: Shape, dtype: DType) -> int:
    return 1 + CHUNK_BYTES // (math.prod(row_shape) * dtype.itemsize or 1)


@attrs.frozen
class Rows:
    """An array that is too large to copy whole, as a stream of chunks of its rows."""

    shape: Shape
    dtype: DType
    chunks: Callable[[], Iterable[Array]] = list  # By default there are none.

    @classmethod
    def of(cls, parts: list[Array]) -> Rows:
        """The concatenation of `parts`."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return cls(shape, parts[0].dtype, lambda: parts)

    def map(self, function: Callable[[Array], Array]) -> Rows:
        """These rows, each put through a function that works on any number of them."""
        example = function(np.zeros((0, *self.shape[1:]), self.dtype))
        shape = (self.shape[0], *example.shape[1:])
        return Rows(shape, example.dtype, lambda: map(function, self.pieces()))

    def pieces(self) -> Iterator[Array]:
        """The chunks, cut to at most about `CHUNK_BYTES`."""
        step = rows_per_chunk(self.shape[1:], self.dtype)
        for chunk in self.chunks():
            for start in range(0, len(chunk), step):
                yield chunk[start : start + step]

    def copy_into(self, parts: list[Array]) -> None:
        """Fill `parts`, which together must have this very shape and dtype."""
        filler = Filler(self, parts)
        for chunk in self.chunks():
            filler.put(chunk)
        filler.check_full()

    def to_vector(self, dtype: Any, most: int) -> Array:
        """Return a new vector that these rows are copied into. There may be `most` of them."""
        array = np.zeros(check_count("rows", self.shape[0], 0, most), dtype)
        self.copy_into([array])
        return array


class Filler:
    """Copies the chunks of `rows`, as they come, into consecutive `parts`."""

    def __init__(self, rows: Rows, parts: list[Array]) -> None:
        target = Rows.of(parts)
        if (rows.shape, rows.dtype.name) != (target.shape, target.dtype.name):
            raise ValueError(
                f"{rows.dtype} {rows.shape} where {target.dtype} {target.shape} belongs"
            )
        self._parts = [part for part in parts if len(part)]

    def put(self, chunk: Array) -> None:
        while len(chunk):
            part = self._parts.pop(0)
            size = min(len(chunk), len(part))
            part[:size] = chunk[:size]
            chunk = chunk[size:]
            if size < len(part):
                self._parts.insert(0, part[size:])

    def check_full(self) -> None:
        if self._parts:
            raise ValueError("rows are missing")


def to_json(name: str, value: Any, allow_pickle: bool) -> Any:
    """Return what `json` can write. Whatever JSON lacks becomes `{"$tag": content}`."""
    try:
        return _to_json(value)
    except (TypeError, RecursionError):
        if not allow_pickle:
            remedy = "Pass allow_pickle=True to both `save` and `restore`."
            raise invalid(name, "plain data", describe(value), remedy) from None
    try:
        return {"$pickle": _base64(pickle.dumps(value))}
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise invalid(name, "an object that can be pickled", describe(value)) from error


def _to_json(value: Any) -> Any:
    kind = type(value)
    if kind in (NoneType, bool, int, float, str):
        return value
    if kind is list:
        return [_to_json(item) for item in value]
    if kind is dict:
        return dict_to_json([(_to_json(key), _to_json(value[key])) for key in value])
    if kind in (tuple, set):
        return {f"${kind.__name__}": _to_json(list(value))}
    if kind is bytes:
        return {"$bytes": _base64(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
        content = [value.dtype.str, value.shape, _base64(np.asarray(value).tobytes())]
        if value.dtype.itemsize and value.dtype.isbuiltin != 2:
            return {"$array" if kind is np.ndarray else "$scalar": content}
    if isinstance(value, type):
        names = () if value in _PLAIN_KINDS.values() else attribute_names(value)
        if names is not None:
            return {"$class": [value.__module__, value.__qualname__, names]}
    raise TypeError(kind)


def dict_to_json(pairs: list[tuple[Any, Any]]) -> State:
    """Return the JSON for a dict, given that for its keys and values."""
    if all(type(key) is str and key[:1] != "$" for key, _ in pairs):
        return dict(pairs)
    return {"$dict": pairs}


def from_json(pairs: State, allow_pickle: bool) -> Any:
    """The `object_hook` for `json.loads` that undoes `to_json`."""
    tag = next(iter(pairs), "")
    content: Any = pairs.get(tag)
    if tag == "$pickle":
        if not allow_pickle:
            raise ValidationError(
                "allow_pickle: this checkpoint holds pickled objects, which can run code."
                " If you trust it, pass allow_pickle=True."
            )
        return pickle.loads(b64decode(content))
    if tag in ("$array", "$scalar"):
        dtype, shape, data = content
        array = np.frombuffer(b64decode(data), dtype).reshape(shape).copy()
        return array if tag == "$array" else array[()]
    return _DECODERS[tag](content) if tag[:1] == "$" else pairs


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _find_class(content: list[Any]) -> type:
    """Find a container class among those defined already: a file never makes us import one."""
    module, name, fields = content
    if name in _PLAIN_KINDS and not fields:
        return _PLAIN_KINDS[name]
    if module.startswith("rlparts.episodes."):  # Our own, such as `Step`, are always known.
        importlib.import_module("rlparts.episodes.views")
    found: list[type] = [
        kind
        for kind in family_tree(object)
        if kind.__name__ == name.rpartition(".")[2] and _holds(kind, fields)
    ]
    if not found:
        remedy = "Define or import that class before `restore`."
        raise invalid("checkpoint", f"a class {module}.{name} with fields {fields}", "none", remedy)
    # Best is the class that the module now has under that name. Of equals, the latest wins.
    current = getattr(sys.modules.get(module), name, None)
    return sorted(
        found,
        key=lambda kind: (kind is current, kind.__qualname__ == name, kind.__module__ == module),
    )[-1]


def _holds(kind: type, fields: list[str]) -> bool:
    """Whether a class has these fields, and defaults for any that it has gained."""
    names = attribute_names(kind)
    if names is None or not set(fields) <= set(names):
        return False
    return all(name in fields or name in defaults_of(kind) for name in names)


def family_tree(kind: type[Any]) -> Iterator[type]:
    """Yield `kind` and all that derive from it. Siblings come in the order of their definition."""
    yield kind
    for child in type.__subclasses__(kind):
        yield from family_tree(child)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$bytes": b64decode,
    "$class": _find_class,
}
