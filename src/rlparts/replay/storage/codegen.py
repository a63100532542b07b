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

import functools
import linecache
import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from types import CodeType, NoneType
from typing import Any

import numpy as np

from rlparts.nest import Node, pack
from rlparts.replay.storage.fields import Cells, Field, Misfit, count_rows, dtypes_within
from rlparts.replay.storage.ring import Ring
from rlparts.validation import Array

Function = Callable[..., Any]

_SHORT = {(size,) for size in range(1, 65)}  # Lists that Python checks sooner than NumPy does.
_GLOBALS = {
    "Misfit": Misfit,
    "FLOAT": {float},
    "ndarray": np.ndarray,
    "arange": np.arange,
    "vdot": np.vdot,
    "hypot": math.hypot,
    "int64": np.dtype(np.int64),
    "float64": np.dtype(np.float64),
}
_APPEND = """
id_ = {ring}.next_id
if id_ - {ring}.first_id == {capacity}: {ring}.first_id += 1
slot = id_ % {capacity}
{copies}
{ring}.next_id = id_ + 1
return id_"""
_APPEND_BATCH = """
id_ = {ring}.next_id
start = id_ % {capacity}
if start + rows > {capacity}: raise Misfit
slot, stop = slice(start, start + rows), id_ + rows
if stop - {capacity} > {ring}.first_id: {ring}.first_id = stop - {capacity}
{copies}
{ring}.next_id = stop
return arange(id_, stop, 1, int64)"""
_UNPACK_DICT = """try:
    if type({x}) is not {kind} or len({x}) != {size}: raise KeyError
    {parts}
except KeyError:
    [{targets}] = {general}"""


class _Code:
    """One function that is being written. Its values have the names in `names`, by path."""

    def __init__(self, root: Node) -> None:
        self._root, self._scope = root, dict[str, Any](_GLOBALS)
        self.names = {node.path: f"x{index or ''}" for index, node in enumerate(root.walk())}
        self.fields = ", ".join(self.names[path] for path in root.field_paths())
        self.lines: list[str] = []

    def bind(self, value: Any) -> str:
        """Return a global name for `value`."""
        name = f"_{len(self._scope)}"
        self._scope[name] = value
        return name

    def define(self, parameters: str, last_lines: str) -> Function:
        body = "\n".join([*self.lines, last_lines]).replace("\n", "\n    ")
        exec(_compile(f"def generated({parameters}):\n    {body}\n"), self._scope)
        function: Function = self._scope.pop("generated")  # Left in, it would be a reference cycle.
        return function

    def unpack(self, batch: bool) -> None:
        """Add the lines that take `x` apart."""
        for node in self._root.walk():
            if node.kind is None:
                continue
            x, kind, size = self.names[node.path], self.bind(node.kind), len(node.keys)
            targets = ", ".join(self.names[child.path] for child in node.children)
            general = f"{self.bind(node.unpack)}({x}, {batch})"
            keys = list(map(self.bind, node.keys))
            if issubclass(node.kind, dict):
                pairs = zip(node.children, keys, strict=True)
                parts = "; ".join(f"{self.names[child.path]} = {x}[{key}]" for child, key in pairs)
                line = _UNPACK_DICT.format(
                    x=x, kind=kind, size=size, parts=parts, targets=targets, general=general
                )
            elif issubclass(node.kind, list | tuple):
                is_ready = f"type({x}) is {kind} and len({x}) == {size}"
                line = f"[{targets}] = {x} if {is_ready} else {general}"
            else:
                parts = "".join(f"getattr({x}, {key}), " for key in keys)
                line = f"[{targets}] = ({parts}) if type({x}) is {kind} else {general}"
            self.lines.append(line)

    def fit(self, cells: Cells, batch: bool, may_be_false: bool = False) -> None:
        """Add a line that leaves one field's value ready to be written."""
        field, x = cells.field, self.names[cells.field.path]
        tests = [f"{x} is False"] if may_be_false else []
        fit = f"{self.bind(field.fit)}({x}, {'rows' if batch else None})"
        shape = ("rows", *field.shape) if batch else field.shape
        is_array = f"type({x}) is ndarray and {x}.shape == ({', '.join(map(str, shape))})"
        if len(shape) == 1:
            is_array = f"type({x}) is ndarray and {x}.ndim == 1 and len({x}) == {shape[0]}"
        dtype = self.bind(field.dtype)
        # Copying into a dense array also widens a narrower dtype.
        within = dtypes_within(field.dtype) if cells.is_dense else {field.dtype}
        if field.dtype.hasobject:
            tests += ["False"] if batch else [f"{x} is None", f"type({x}) is str"]
        elif shape:
            tests.append(
                f"{is_array} and ({x}.dtype is {dtype} or {x}.dtype in {self.bind(within)})"
            )
        else:
            tests += _number_tests(x, field)
            tests.append(f"type({x}) in {self.bind({each.type for each in within})}")
            if field.dtype.kind in "iu":  # An action, as `argmax` and Gymnasium give it.
                tests.append(f"type({x}) is int64.type and 0 <= {x} <= {np.iinfo(field.dtype).max}")

        # Simulators give float64 arrays and lists. Ruling out overflow is quicker than catching it.
        is_list = (
            f"type({x}) is list and (len({x}),) == {shape} and FLOAT.issuperset(map(type, {x}))"
        )
        if field.pinned and field.dtype == np.float32:
            is_small = f"{is_array} and {x}.dtype is float64 and vdot({x}, {x}) < 1e76"
            fit = f"{x}.astype({dtype}) if {is_small} else {fit}"
            if shape in _SHORT:
                tests.append(f"{is_list} and hypot(*{x}) < 3e38")
        elif field.dtype == np.float64 and shape in _SHORT:
            tests.append(is_list)
        self.lines.append(f"if not ({' or '.join(tests)}): {x} = {fit}")

    def build(self, node: Node, leaf: Callable[[str], str]) -> str:
        """Return an expression for the container under `node`, with `leaf(path)` for each field."""
        if node.kind is None:
            return leaf(node.path)
        if node.kind is NoneType:
            return "None"
        parts = [self.build(child, leaf) + ", " for child in node.children]
        if node.kind is dict:
            pairs = zip(node.keys, parts, strict=True)
            return "{" + "".join(f"{self.bind(key)}: {part}" for key, part in pairs) + "}"
        if issubclass(node.kind, tuple):  # Skips the class's `__new__`, which is not for batches.
            return f"{self.bind(tuple.__new__)}({self.bind(node.kind)}, ({''.join(parts)}))"
        return f"{self.bind(functools.partial(pack, node.kind, node.keys))}([{''.join(parts)}])"


@functools.lru_cache(256)
def _compile(text: str) -> CodeType:
    """Compile `text`, and put it where tracebacks and debuggers find it."""
    name = f"<rlparts generated {zlib.crc32(text.encode()):08x}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    return compile(text, name, "exec")


def _number_tests(x: str, field: Field) -> list[str]:
    """Return tests for the Python numbers that plainly fit a field, the likeliest first."""
    if not field.python:
        return []
    dtype = field.dtype
    if dtype.kind == "f":
        low, high = -(2 ** np.finfo(dtype).nmant), 2 ** np.finfo(dtype).nmant
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    is_bool, is_int = f"type({x}) is bool", f"type({x}) is int and {low} <= {x} <= {high}"
    is_float = f"type({x}) is float and {low} <= {x} <= {high} and {x}.is_integer()"
    if dtype == np.float64:
        is_float = f"type({x}) is float"
    elif dtype.kind == "f" and field.pinned:
        is_float = f"isinstance({x}, float) and {low} <= {x} <= {high}"
    return [{"b": is_bool, "f": is_float}.get(dtype.kind, is_int), is_int, is_bool, is_float]


def appender(
    root: Node,
    all_cells: Mapping[str, Cells],
    ring: Ring,
    streams: Array | None,
    before_write: Sequence[Callable[[], None]],
    batch: bool,
    optional_flags: Collection[str] = (),
) -> Function:
    """Write `append(transition, stream)`, or for dense fields `append_batch(columns, streams)`.

    It returns the ids. It raises `Misfit`, having changed nothing, if a field has to widen or if a
    batch would wrap around.

    Args:
        streams: By slot, where each row's stream goes, if rows have one.
        before_write: What to call before anything is encoded or copied.
        optional_flags: The paths at which a batch may have one False for all its rows.
    """
    code, copies = _Code(root), []
    code.unpack(batch)
    if batch:
        path = next(iter(all_cells))
        x, general = code.names[path], code.bind(functools.partial(count_rows, path))
        code.lines.append(
            f"rows = len({x}) if type({x}) is ndarray and {x}.ndim else {general}({x})"
        )
    for path, cells in all_cells.items():
        code.fit(cells, batch, path in optional_flags)
    code.lines += [f"{code.bind(function)}()" for function in before_write]
    for path, cells in all_cells.items():
        x = code.names[path]
        if hasattr(cells.field, "encode_on_stream"):  # Shared frames depend on the step before.
            code.lines.append(f"{x} = {code.bind(cells.field.encode_on_stream)}({x}, stream)")
        elif not cells.is_dense:
            code.lines.append(f"{x} = {code.bind(cells.encode_one)}({x})")
        copies.append(f"{code.bind(cells.array)}[slot] = {x}")
    if streams is not None:
        copies.append(f"{code.bind(streams)}[slot] = stream")
    write = _APPEND_BATCH if batch else _APPEND
    write = write.format(ring=code.bind(ring), capacity=ring.capacity, copies="\n".join(copies))
    return code.define("x, stream", write)


def unpacker(root: Node, batch: bool) -> Function:
    """Write a function from a transition or a batch to the list of its fields, unchecked."""
    code = _Code(root)
    code.unpack(batch)
    return code.define("x", f"return [{code.fields}]")


def builder(root: Node) -> Function:
    """Write a function from one argument a field to a transition or a batch."""
    code = _Code(root)
    return code.define(code.fields, f"return {code.build(root, code.names.__getitem__)}")


def reader(node: Node, all_cells: Mapping[str, Cells]) -> Function:
    """Write a function from slots to the container under `node`, with one array a field."""
    code = _Code(node)

    def take(path: str) -> str:
        cells = all_cells[path]
        if cells.is_dense:
            return f"{code.bind(cells.array.take)}(slots, 0)"
        return f"{code.bind(cells.take)}(slots)"

    return code.define("slots", f"return {code.build(node, take)}")
