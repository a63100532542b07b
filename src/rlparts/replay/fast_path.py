"""Straight-line functions for one structure, written once that structure is known.

A loop over fields costs more than the copies in it. These functions hold no rule of their own:
they skip `Node.unpack` and `Field.fit` where a glance shows that a value is ready as it is.
For transitions such as `(obs, reward)`, `append` comes out roughly as:

    a, b = x if type(x) is tuple and len(x) == 2 else node.unpack(x)
    if not (type(a) is ndarray and a.dtype is float32 and a.shape == (4,)): a = obs.fit(a)
    if not (type(b) is float): b = reward.fit(b)
    if the ring is full: ring.first_id += 1
    obs_array[slot] = a
    reward_array[slot] = b
    ring.next_id += 1

Keys, classes and arrays are bound to made-up names, so no user's text is ever compiled.
"""

from __future__ import annotations

import functools
import linecache
import math
import zlib
from collections.abc import Callable, Collection, Mapping
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from rlparts.nest import Node, pack
from rlparts.replay.cells import Cells
from rlparts.replay.fields import Field, Misfit, count_rows, dtypes_within
from rlparts.replay.ring import Ring
from rlparts.validation import Array

Function = Callable[..., Any]

_SHORT = {(size,) for size in range(1, 65)}  # Lists that Python checks sooner than NumPy does.
_APPEND = """
id_ = ring.next_id
if id_ - ring.first_id == {capacity}: ring.first_id += 1
slot = id_ % {capacity}
{copies}
ring.next_id = id_ + 1
return id_"""
_APPEND_BATCH = """
id_ = ring.next_id
start = id_ % {capacity}
if start + rows > {capacity}: raise Misfit
slot, stop = slice(start, start + rows), id_ + rows
if stop - {capacity} > ring.first_id: ring.first_id = stop - {capacity}
{copies}
ring.next_id = stop
return arange(id_, stop, 1, int64)"""
_UNPACK_DICT = """try:
    if type({x}) is not {kind} or len({x}) != {size}: raise KeyError
    {parts}
except KeyError:
    [{targets}] = {general}"""


class Writers(NamedTuple):
    """The ways in. Each raises `Misfit`, having changed nothing, if it cannot take its input."""

    unpack: Callable[[Any], list[Any]]  # A transition's leaves, unchecked.
    fit_batch: Callable[[Any], dict[str, Array]]  # A batch's leaves by path, checked.
    append: Callable[[Any, Any], int]  # Takes a transition and its tag.
    append_batch: Callable[[Any, Any], Array]  # Only dense fields, and no wrap-around.


def misfit(*arguments: Any) -> Any:
    """Stands in for a writer that there is no code for."""
    raise Misfit


class _Scope(dict[str, Any]):
    """The global names of a piece of generated code."""

    def bind(self, value: Any) -> str:
        self[name := f"_{len(self)}"] = value
        return name

    def define(self, parameters: str, *lines: str) -> Function:
        body = "\n".join(lines).replace("\n", "\n    ")
        scope = dict(self, ndarray=np.ndarray, vdot=np.vdot, arange=np.arange, Misfit=Misfit)
        exec(_compile(f"def generated({parameters}):\n    {body}\n"), scope)
        function: Function = scope.pop("generated")  # Left in, it would be a reference cycle.
        return function


@functools.lru_cache(256)
def _compile(text: str) -> CodeType:
    """Tracebacks and debuggers find the source in `linecache`."""
    name = f"<rlparts generated {zlib.crc32(text.encode()):08x}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    return compile(text, name, "exec")


def writers(
    root: Node,
    cells: Mapping[str, Cells],
    ring: Ring,
    prepare: Callable[[], None] | None,
    tags: Array | None,
    optional_flags: Collection[str],
) -> Writers:
    """Write the code for one structure.

    Args:
        prepare: Called before anything is encoded or copied.
        tags: Takes each row's tag, if there is one.
        optional_flags: The paths at which a batch may have one False for all its rows.
    """
    scope = _Scope(ring=ring, count_rows=count_rows, int64=np.dtype(np.int64))
    names = {node.path: f"x{index or ''}" for index, node in enumerate(root.walk())}
    leaves = {names[path]: part for path, part in cells.items()}
    containers = [node for node in root.walk() if node.kind]
    unpack, unpack_batch = (
        [_unpack(scope, n, names, b) for n in containers] for b in (False, True)
    )

    fit = [_fit(scope, x, part, False) for x, part in leaves.items()]
    fit_batch = _fit_batch(scope, leaves, ())
    by_path = ", ".join(f"{scope.bind(path)}: {names[path]}" for path in cells)
    get_ready = [f"{scope.bind(prepare)}()"] if prepare else []
    encode = [f"{x} = {scope.bind(c.encode_one)}({x})" for x, c in leaves.items() if not c.is_dense]
    copies = [f"{scope.bind(part.array)}[slot] = {x}" for x, part in leaves.items()]
    copies += [] if tags is None else [f"{scope.bind(tags)}[slot] = tag"]
    write, write_batch = (
        text.format(capacity=ring.capacity, copies="\n".join(copies))
        for text in (_APPEND, _APPEND_BATCH)
    )
    batch_lines = *unpack_batch, *_fit_batch(scope, leaves, optional_flags), *get_ready, write_batch
    return Writers(
        scope.define("x", *unpack, f"return [{', '.join(leaves)}]"),
        scope.define("x", *unpack_batch, *fit_batch, f"return {{{by_path}}}"),
        scope.define("x, tag", *unpack, *fit, *get_ready, *encode, write),
        misfit if encode else scope.define("x, tag", *batch_lines),
    )


def _fit(scope: _Scope, x: str, cells: Cells, batch: bool, or_false: bool = False) -> str:
    """A line that leaves `x` ready to be written."""
    field = cells.field
    fit = f"{scope.bind(field.fit)}({x}, {'rows' if batch else None})"
    if field.pinned and field.dtype == np.float32:
        # Simulators give float64. Ruling out overflow is quicker than catching it.
        doubles = f"{_is_array(x, field, batch)} and {x}.dtype is {scope.bind(np.dtype(float))}"
        cast = f"{x}.astype({scope.bind(field.dtype)})"
        fit = f"{cast} if {doubles} and vdot({x}, {x}) < 1e76 else {fit}"
    return (
        f"if not ({f'{x} is False or ' * or_false}{_is_ready(scope, x, cells, batch)}): {x} = {fit}"
    )


def _fit_batch(scope: _Scope, leaves: Mapping[str, Cells], flags: Collection[str]) -> list[str]:
    x, leader = next(iter(leaves.items()))
    general = f"count_rows({scope.bind(leader.field.path)}, {x})"
    count = f"rows = len({x}) if type({x}) is ndarray and {x}.ndim else {general}"
    return [count, *(_fit(scope, x, c, True, c.field.path in flags) for x, c in leaves.items())]


def _unpack(scope: _Scope, node: Node, names: Mapping[str, str], batch: bool) -> str:
    assert node.kind is not None
    x, kind, size = names[node.path], scope.bind(node.kind), len(node.keys)
    children = [names[child.path] for child in node.children]
    targets, general = ", ".join(children), f"{scope.bind(node.unpack)}({x}, {batch})"
    if issubclass(node.kind, dict):
        pairs = zip(children, node.keys, strict=True)
        parts = "; ".join(f"{child} = {x}[{scope.bind(key)}]" for child, key in pairs)
        return _UNPACK_DICT.format(
            x=x, kind=kind, size=size, parts=parts, targets=targets, general=general
        )
    if issubclass(node.kind, list | tuple):
        return f"[{targets}] = {x} if type({x}) is {kind} and len({x}) == {size} else {general}"
    parts = "".join(f"getattr({x}, {scope.bind(key)}), " for key in node.keys)
    return f"[{targets}] = ({parts}) if type({x}) is {kind} else {general}"


def _is_ready(scope: _Scope, x: str, cells: Cells, batch: bool) -> str:
    """A test that is true only where `field.fit` would accept the value and not change it."""
    field, dtype = cells.field, cells.field.dtype
    if dtype.hasobject:
        return "False" if batch else f"{x} is None or type({x}) is str"
    # Copying into a dense array also widens a narrower dtype.
    within = dtypes_within(dtype) if cells.is_dense else {dtype}
    if batch or field.shape:
        right = f"{x}.dtype is {scope.bind(dtype)} or {x}.dtype in {scope.bind(within)}"
        is_array = f"{_is_array(x, field, batch)} and ({right})"
        rounds = dtype == np.float32 and field.pinned
        if batch or field.shape not in _SHORT or not (rounds or dtype == np.float64):
            return is_array
        floats = (
            f"len({x}) == {field.shape[0]} and {scope.bind({float})}.issuperset(map(type, {x}))"
        )
        small = f" and {scope.bind(math.hypot)}(*{x}) < 3e38" * rounds
        return f"{is_array} or type({x}) is list and {floats}{small}"
    tests = _python_tests(x, dtype, field.pinned) if field.python else []
    return " or ".join([*tests, f"type({x}) in {scope.bind({each.type for each in within})}"])


def _is_array(x: str, field: Field, batch: bool) -> str:
    sizes = ("rows", *field.shape) if batch else field.shape
    if len(sizes) == 1:
        return f"type({x}) is ndarray and {x}.ndim == 1 and len({x}) == {sizes[0]}"
    return f"type({x}) is ndarray and {x}.shape == ({', '.join(map(str, sizes))})"


def _python_tests(x: str, dtype: np.dtype[Any], pinned: bool) -> list[str]:
    """One test for each type of Python number, the likeliest first."""
    is_bool = f"type({x}) is bool"
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        is_int = f"type({x}) is int and {low} <= {x} <= {high}"
        is_whole = f"type({x}) is float and {low} <= {x} <= {high} and {x}.is_integer()"
        return [is_bool, is_int, is_whole] if dtype.kind == "b" else [is_int, is_bool, is_whole]
    is_float, info = f"type({x}) is float", np.finfo(dtype if dtype.itemsize < 8 else float)
    if dtype.itemsize < 8:
        tiny, top = float(info.tiny), float(info.max)
        # Veltkamp's split rounds a double to the column's digits.
        exact = f"(big := {x} * {2.0 ** (52 - info.nmant) + 1}) - (big - {x}) == {x}"
        rounds = f"isinstance({x}, float) and {-top} <= {x} <= {top}"
        normal = f"({tiny} <= abs({x}) <= {top} or not {x})"
        is_float = rounds if pinned else f"{is_float} and {normal} and {exact}"
    return [is_float, f"type({x}) is int and abs({x}) <= {2**info.nmant}", is_bool]


def reader(node: Node, cells: Mapping[str, Cells]) -> Function:
    """A function from slots to the container under `node`, with one array a field."""
    scope = _Scope()

    def take(path: str) -> str:
        part = cells[path]
        if part.is_dense:
            return f"{scope.bind(part.array.take)}(slots, 0)"
        return f"{scope.bind(part.take)}(slots)"

    return scope.define("slots", f"return {_build(scope, node, take)}")


def builder(node: Node) -> Function:
    """A function from one argument a field to the container under `node`."""
    scope, names = _Scope(), {path: f"x{index}" for index, path in enumerate(node.field_paths())}
    body = _build(scope, node, names.__getitem__)
    return scope.define(", ".join(names.values()), f"return {body}")


def _build(scope: _Scope, node: Node, leaf: Callable[[str], str]) -> str:
    if node.kind is None:
        return leaf(node.path)
    parts = [_build(scope, child, leaf) + ", " for child in node.children]
    if node.kind is dict:
        pairs = zip(node.keys, parts, strict=True)
        return "{" + "".join(f"{scope.bind(key)}: {part}" for key, part in pairs) + "}"
    if issubclass(node.kind, tuple):  # Past the class's own `__new__`, which is not for batches.
        return f"{scope.bind(tuple.__new__)}({scope.bind(node.kind)}, ({''.join(parts)}))"
    return f"{scope.bind(functools.partial(pack, node.kind, node.keys))}([{''.join(parts)}])"
