"""Straight-line functions for one structure, written once that structure is known.

A loop over fields costs more than the copies in it. These functions hold no rule of their own:
they skip `Node.unpack` and `Field.fit` where a glance shows that a value is ready as it is.
For transitions such as `(obs, reward)`, `append` comes out roughly as:

    a, b = x if type(x) is tuple and len(x) == 2 else node.unpack(x)
    if not (type(a) is ndarray and a.dtype is float32 and a.shape == (4,)): a = obs.fit(a)
    if not (type(b) is float): b = reward.fit(b)
    obs_column[slot] = a
    reward_column[slot] = b

Keys, classes and columns are bound to made-up names, so no user's text is ever compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlparts.nest import Node, pack
from rlparts.replay.fields import Field, Misfit, count_rows
from rlparts.replay.ring import Ring

Function = Callable[..., Any]

_SHORT = {(size,) for size in range(1, 65)}  # Lists that Python checks sooner than NumPy does.
_WRITERS = """
def unpack(x):
    {unpack}
    return [{values}]

def check(x):
    try:
        {check}
    except Misfit:
        return adapt(x).check(x)
    return [{values}]

def write(values):
    {values} = values
    {write}

def append(x):
    try:
        {check}
    except Misfit:
        return adapt(x).append(x)
    {write}
"""
# No call stands between the copies and the new count, so not even Ctrl-C can split them.
_WRITE_ONE = """first = ring.next_id
    slot = first % {capacity}
    {copies}
    ring.next_id = first + 1
    return first"""
_WRITE_BATCH = """first, rows = ring.next_id, len({leader})
    start = first % {capacity}
    try:
        if (stop := start + rows) <= {capacity}:
            slot = slice(start, stop)
            {copies}
        else:
            ring.put(columns, [{values}])
    except ValueError:  # A memoryview copies faster than NumPy, but not from every layout.
        ring.put(columns, [{values}])
    ring.next_id = stop = first + rows
    return arange(first, stop, 1, int64)"""
_UNPACK_DICT = """try:
    if type({x}) is not {kind} or len({x}) != {size}: raise KeyError
    {parts}
except KeyError:
    [{targets}] = {general}"""


class Writers(NamedTuple):
    """The ways in, either for single transitions or for batches."""

    unpack: Function  # transition -> its leaves, unchecked
    check: Function  # transition -> its leaves, ready to be written
    write: Function  # checked leaves -> ids
    append: Function  # `check` and `write` in one call


class _Scope(dict[str, Any]):
    """The global names of a piece of generated code."""

    def bind(self, value: Any) -> str:
        self[name := f"_{len(self)}"] = value
        return name

    def run(self, text: str, *names: str) -> list[Function]:
        scope: dict[str, Any] = dict(
            self, ndarray=np.ndarray, vdot=np.vdot, arange=np.arange, int64=np.dtype(np.int64)
        )
        exec(_compile(text), scope)
        return [scope.pop(name) for name in names]  # Left in, they would be a reference cycle.


@functools.lru_cache(64)
def _compile(text: str) -> Any:
    return compile(text, "<rlparts fast path>", "exec")


def writers(
    root: Node, fields: Mapping[str, Field], ring: Ring, adapt: Function, *, batch: bool
) -> Writers:
    """`adapt(x)` changes the fields so that `x` fits, and gives the new writers."""
    columns = [field.column for field in fields.values()]
    scope = _Scope(ring=ring, adapt=adapt, columns=columns, Misfit=Misfit, count_rows=count_rows)
    names = {node.path: f"x{index or ''}" for index, node in enumerate(root.walk())}
    leaves = {names[path]: field for path, field in fields.items()}
    leader = next(iter(leaves))
    unpack = "\n".join(_unpack(scope, node, names, batch) for node in root.walk() if node.kind)
    check = unpack.splitlines()
    if batch:
        general = f"count_rows({scope.bind(leaves[leader].path)}, {leader})"
        quick = f"len({leader}) if type({leader}) is ndarray and {leader}.ndim"
        check.append(f"rows = {quick} else {general}")
    for name, field in leaves.items():
        fit = f"{scope.bind(field.fit)}({name}, {'rows' if batch else None})"
        if field.pinned and field.dtype == np.float32 and not batch:
            # Simulators give float64. Ruling out overflow is quicker than catching it.
            is_double = _is_array(scope, name, np.dtype(float), field.shape)
            small = f"{is_double} and vdot({name}, {name}) < 1e76"
            fit = f"{name}.astype({scope.bind(field.dtype)}) if {small} else {fit}"
        check.append(f"if not ({_is_ready(scope, name, field, batch)}): {name} = {fit}")
    values = ", ".join(leaves) + ","
    targets = [c.data if batch and c.ndim == 1 and not c.dtype.hasobject else c for c in columns]
    copies = "; ".join(f"{scope.bind(c)}[slot] = {x}" for c, x in zip(targets, leaves, strict=True))
    write = (_WRITE_BATCH if batch else _WRITE_ONE).format(
        capacity=ring.capacity, leader=leader, values=values, copies=copies
    )
    text = _WRITERS.format(
        unpack=unpack.replace("\n", "\n    "),
        check="\n        ".join(check),
        values=values,
        write=write,
    )
    return Writers(*scope.run(text, *Writers._fields))


def _unpack(scope: _Scope, node: Node, names: Mapping[str, str], batch: bool) -> str:
    assert node.kind is not None
    x, kind, size = names[node.path], scope.bind(node.kind), len(node.keys)
    children = [names[child.path] for child in node.children]
    targets, general = ", ".join(children), f"{scope.bind(node.unpack)}({x}, {batch})"
    if issubclass(node.kind, dict):
        pairs = zip(children, node.keys, strict=True)
        parts = "; ".join(f"{child} = {x}[{scope.bind(key)}]" for child, key in pairs)
        return _UNPACK_DICT.format(**locals())
    if issubclass(node.kind, list | tuple):
        return f"[{targets}] = {x} if type({x}) is {kind} and len({x}) == {size} else {general}"
    parts = "".join(f"getattr({x}, {scope.bind(key)}), " for key in node.keys)
    return f"[{targets}] = ({parts}) if type({x}) is {kind} else {general}"


def _is_ready(scope: _Scope, x: str, field: Field, batch: bool) -> str:
    """A test that is true only where `field.fit` would accept the value and not change it."""
    dtype = field.dtype
    if dtype.hasobject:
        return "False" if batch else f"{x} is None or type({x}) is str"
    if not batch and dtype == np.float64 and type(field) is Field and field.shape in _SHORT:
        floats = (
            f"len({x}) == {field.shape[0]} and {scope.bind({float})}.issuperset(map(type, {x}))"
        )
        return f"{_is_array(scope, x, dtype, field.shape)} or type({x}) is list and {floats}"
    if batch or field.shape:
        return _is_array(scope, x, dtype, ("rows", *field.shape) if batch else field.shape)
    tests = _python_tests(x, dtype, field.pinned) if field.python else []
    return " or ".join([*tests, f"type({x}) is {scope.bind(dtype.type)}"])


def _is_array(scope: _Scope, x: str, dtype: np.dtype[Any], sizes: tuple[Any, ...]) -> str:
    shape = f"{x}.shape == ({', '.join(map(str, sizes))})"
    if len(sizes) == 1:
        shape = f"{x}.ndim == 1 and len({x}) == {sizes[0]}"
    return f"type({x}) is ndarray and {x}.dtype is {scope.bind(dtype)} and {shape}"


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


def reader(node: Node, fields: Mapping[str, Field]) -> Function:
    """A function from slots to the container under `node`, with one array a field."""
    scope = _Scope()

    def take(path: str) -> str:
        field = fields[path]
        return f"{scope.bind(field.column.take if type(field) is Field else field.take)}(slots, 0)"

    return scope.run(f"def read(slots): return {_build(scope, node, take)}", "read")[0]


def builder(node: Node) -> Function:
    """A function from one argument a field to the container under `node`."""
    scope, names = _Scope(), {path: f"x{index}" for index, path in enumerate(node.field_paths())}
    body = _build(scope, node, names.__getitem__)
    return scope.run(f"def build({', '.join(names.values())}): return {body}", "build")[0]


def _build(scope: _Scope, node: Node, leaf: Callable[[str], str]) -> str:
    if node.kind is None:
        return leaf(node.path)
    parts = [_build(scope, child, leaf) + ", " for child in node.children]
    if node.kind is dict:
        pairs = zip(node.keys, parts, strict=True)
        return "{" + "".join(f"{scope.bind(key)}: {part}" for key, part in pairs) + "}"
    if issubclass(node.kind, tuple):
        return f"{scope.bind(tuple.__new__)}({scope.bind(node.kind)}, ({''.join(parts)}))"
    return f"{scope.bind(functools.partial(pack, node.kind, node.keys))}([{''.join(parts)}])"
