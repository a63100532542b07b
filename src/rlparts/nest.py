"""The one walker of nested values: how to take one apart into fields, and put one together.

A container is a dict, list, tuple, named tuple, dataclass or attrs instance. Everything else is a
leaf. A path joins the keys that lead to a part with dots, and the path of the whole is empty.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import NoneType
from typing import Any

import attrs
import numpy as np

from rlparts.validation import MAX_DEPTH, Shape, describe, invalid

KindOf = Callable[[str, Any], type | None]

MAX_NODES = 4096
PIN_OBJECT = "If this field is ragged, sometimes None or not numbers, pin it to object in `spec`."


@attrs.frozen(eq=False)
class Node:
    """A container of class `kind`, or a field if `kind` is None. The root's path is empty."""

    path: str
    kind: type | None = None
    keys: tuple[Any, ...] = ()
    children: tuple[Node, ...] = ()

    @classmethod
    def of(cls, value: Any, kind_of: KindOf, path: str = "") -> Node:
        """Read the structure of `value`. `kind_of(path, part)` tells containers from fields."""
        return _read_node(path, value, kind_of, set(), 0)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def field_paths(self) -> list[str]:
        return [node.path for node in self.walk() if node.kind is None]

    def unpack(self, value: Any, batch: bool) -> list[Any]:
        """Return the values in this container, if `value` is of its kind and has its keys."""
        assert self.kind is not None
        kind = NoneType if value is None else container_kind(value)
        if self.kind is dict and isinstance(value, Mapping):
            kind = dict  # Even for a mapping that has a class of its own.
        if kind is None or _family(kind, batch) != _family(self.kind, batch):
            expected = "None" if self.kind is NoneType else f"a {self.kind.__name__}"
            raise invalid(name_of(self.path), f"{expected}, as before", describe(value), PIN_OBJECT)
        keys = keys_of(value)
        if keys != self.keys and set(keys) != set(self.keys):
            key = min(set(keys) ^ set(self.keys), key=str)
            fault = ("this field", "none") if key in self.keys else ("no such field", "one")
            remedy = "No field can be missing or extra, unless `spec` pins its container to object."
            raise invalid(join(self.path, key), *fault, remedy)
        return values_of(value, self.keys)

    def flatten(self, value: Any, batch: bool = False) -> list[Any]:
        """Return the value of each field under this node, in order."""
        if self.kind is None:
            return [value]
        pairs = zip(self.children, self.unpack(value, batch), strict=True)
        return [leaf for child, part in pairs for leaf in child.flatten(part, batch)]

    def leaves(self, value: Any, batch: bool = False) -> dict[str, Any]:
        """Return the value of each field under this node, by path."""
        return dict(zip(self.field_paths(), self.flatten(value, batch), strict=True))

    def map(self, function: Callable[..., Any], *nests: Any) -> Any:
        """`map_leaves`, for nests that are known to have this structure."""
        if self.kind is None:
            return function(self.path, *nests)
        parts = zip(self.children, *(self.unpack(nest, True) for nest in nests), strict=True)
        return pack(self.kind, self.keys, [child.map(function, *rest) for child, *rest in parts])

    def build(self, leaf: Callable[[str], Any]) -> Any:
        """Build a nest of this structure, whose leaves are `leaf(path)`."""
        if self.kind is None:
            return leaf(self.path)
        return pack(self.kind, self.keys, [child.build(leaf) for child in self.children])


def batch_kind(path: str, part: Any) -> type | None:
    """A `KindOf` for batches, where a list below the top level holds the rows of one field."""
    if part is None:
        return NoneType
    return None if path and isinstance(part, list) else container_kind(part)


def leaves(nest: Any, kind_of: KindOf = batch_kind) -> dict[str, Any]:
    """Return the leaves of `nest` by path."""
    return Node.of(nest, kind_of).leaves(nest, batch=True)


def map_leaves(function: Callable[..., Any], *nests: Any, kind_of: KindOf = batch_kind) -> Any:
    """Build a nest like the first, whose leaves are `function(path, *that leaf of each nest)`."""
    return Node.of(nests[0], kind_of).map(function, *nests)


def _read_node(path: str, value: Any, kind_of: KindOf, seen: set[str], depth: int) -> Node:
    _check_depth(path, depth)
    if path in seen:
        raise invalid(name_of(path), "one field at this path", "two", "Rename a key.")
    seen.add(path)
    if len(seen) > MAX_NODES:
        expected = f"at most {MAX_NODES} fields and containers"
        raise invalid("transition", expected, "more", "Hold many numbers in an array.")
    kind = kind_of(path, value)
    if kind is None:
        return Node(path)
    keys = keys_of(value)
    parts = zip(keys, values_of(value, keys), strict=True)
    children = [_read_node(join(path, key), part, kind_of, seen, depth + 1) for key, part in parts]
    return Node(path, kind, keys, tuple(children))


def join(path: str, key: Any) -> str:
    """Extend a dotted path by a key, a position, or a tuple of them."""
    tail = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
    return f"{path}.{tail}" if path else tail


def name_of(path: str) -> str:
    return path or "transition"


def _attribute_names(kind: type) -> tuple[str, ...] | None:
    """The fields of a named tuple, dataclass or attrs class; None for any other class."""
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if issubclass(kind, dict):
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return tuple(field.name for field in attrs.fields(kind)) if attrs.has(kind) else None


attribute_names: Callable[[type], tuple[str, ...] | None] = functools.lru_cache(_attribute_names)


def defaults_of(kind: type[Any]) -> dict[str, Any]:
    """The default values of the fields of a named tuple, dataclass or attrs class."""
    if issubclass(kind, tuple):
        return dict(getattr(kind, "_field_defaults", {}))
    defaults = {}
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            if field.default_factory is not dataclasses.MISSING:
                defaults[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                defaults[field.name] = field.default
        return defaults
    for name, attribute in attrs.fields_dict(kind).items():
        default: Any = attribute.default
        if default is not attrs.NOTHING and not getattr(default, "takes_self", False):
            defaults[name] = default.factory() if hasattr(default, "takes_self") else default
    return defaults


def container_kind(value: Any) -> type | None:
    """The class that `value` is rebuilt as, if it is a container."""
    if attribute_names(type(value)) is not None:  # First, as chex's dataclasses are mappings too.
        return type(value)
    if isinstance(value, Mapping):
        return OrderedDict if isinstance(value, OrderedDict) else dict
    if isinstance(value, list):
        return list
    return tuple if isinstance(value, tuple) else None


def list_shape(path: str, value: Any, depth: int = 0) -> Shape | None:
    """The shape of a number or of a regular list of numbers; None for anything else."""
    if not isinstance(value, list):
        return () if isinstance(value, (int, float, np.integer, np.floating, np.bool_)) else None
    _check_depth(path, depth)
    shapes = {list_shape(path, item, depth + 1) for item in value} or {()}
    inner = shapes.pop()
    return None if shapes or inner is None else (len(value), *inner)


def keys_of(container: Any) -> tuple[Any, ...]:
    names = () if container is None else attribute_names(type(container))
    if names is not None:
        return names
    return tuple(container if isinstance(container, Mapping) else range(len(container)))


def pack(kind: type, keys: tuple[Any, ...], values: list[Any]) -> Any:
    """Build a container without its `__init__`, whose converters and checks are not for batches."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    if issubclass(kind, dict):
        return kind(zip(keys, values, strict=True))
    if kind is NoneType:
        return None
    if issubclass(kind, list):
        return values
    instance = object.__new__(kind)
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(instance, key, value)
    return instance


def values_of(container: Any, keys: tuple[Any, ...]) -> list[Any]:
    if isinstance(container, (list, tuple)):
        return list(container)
    if isinstance(container, Mapping) and attribute_names(type(container)) is None:
        return [container[key] for key in keys]
    try:
        return [getattr(container, key) for key in keys]
    except AttributeError as error:
        raise invalid(type(container).__name__, "a value in each field", str(error)) from None


def _family(kind: type, batch: bool) -> object:
    """Kinds that stand in for each other. A class goes by name, as notebooks redefine them."""
    if kind in (list, tuple):
        return list if batch else kind
    return dict if issubclass(kind, dict) else (kind.__name__, attribute_names(kind))


def _check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        expected = f"nesting to a depth of at most {MAX_DEPTH}"
        raise invalid(name_of(path.partition(".")[0]), expected, "deeper nesting, or a cycle")
