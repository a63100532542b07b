"""The structure of a buffer's transitions: how input is taken apart, and how rows are read."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from rlparts.nest import Node, batch_kind, container_kind, join, list_shape, name_of, pack
from rlparts.replay.columns import Objects, Spec, column_of, copy_of
from rlparts.replay.storage import codegen
from rlparts.replay.storage.codegen import Function
from rlparts.replay.storage.fields import Cells, Field, Misfit, as_rows, count_rows
from rlparts.replay.storage.memory import Arena, Memory
from rlparts.replay.storage.ring import Ring
from rlparts.saving.state import CHUNK_BYTES
from rlparts.validation import Array, ValidationError, invalid

Leaves = dict[str, Any]  # A value for each field, by path.
Fields = dict[str, Field]

_SWEEPS_PER_LAP = 32  # So dropped and overwritten rows take about that share of the arena.


def _misfit(*arguments: Any) -> Any:
    """Stands in for a function that there is no code for."""
    raise Misfit


class Layout:
    """A structure, the cells of its fields, and the code that reads and writes them.

    It never changes. A field that widens makes a new one, which takes over with one assignment.
    Before the first transition, `root` is None and there are no cells.

    Attributes:
        append, append_batch: From `codegen.appender`.
        readers: By path, a function from slots to that field or container. `read` is the root's.
        decodes: Whether a column has to decode numbers, which a user's may fail to do.
        arena: What the fields of varying size share, if there are any.
        streams: By slot, each row's stream, if rows have one.
        optional_parts: The paths at which a first value of None means that there is no field.
        optional_flags: The paths at which a batch may have one False for all its rows.
    """

    streams: Array | None = None
    optional_parts: tuple[str, ...] = ()
    optional_flags: tuple[str, ...] = ()

    def __init__(self, ring: Ring, memory: Memory, spec: Spec) -> None:
        self.ring, self.memory, self.spec = ring, memory, spec
        self._set_cells(None, {})

    def with_cells(self, root: Node, cells: dict[str, Cells]) -> Layout:
        layout = copy.copy(self)
        layout._set_cells(root, cells)
        return layout

    def design(self, fields: Fields) -> Fields:
        """Check the fields of the first transition. A subclass may return others."""
        return fields

    def _set_cells(self, root: Node | None, cells: dict[str, Cells]) -> None:
        self.root, self.cells = root, cells
        self.fields = {path: each.field for path, each in cells.items()}
        self.nodes = {node.path: node for node in root.walk()} if root else {}
        self.arena = next((each.arena for each in cells.values() if each.arena), None)
        self.decodes = any(not (c.is_dense or c.field.dtype.hasobject) for c in cells.values())
        self.readers = _Readers(self.nodes, cells)
        self._before_write = self._preparations()
        self.append = self.append_batch = self.read = self._build = _misfit
        if root:
            arguments = root, cells, self.ring, self.streams, self._before_write
            self.append = codegen.appender(*arguments, False)
            if all(each.is_dense for each in cells.values()):
                self.append_batch = codegen.appender(*arguments, True, self.optional_flags)
            self.read, self._build = self.readers[""], codegen.builder(root)
            self._unpack = codegen.unpacker(root, batch=False)
            self._unpack_batch = codegen.unpacker(root, batch=True)

    def _preparations(self) -> list[Callable[[], None]]:
        """Return what comes before each write. A reference to the layout would be a cycle."""
        calls: list[Callable[[], None]] = []
        if self.memory.scratch_dir:
            calls.append(self.memory.before_write)
        if self.arena:
            arrays = [each.array for each in self.cells.values() if each.arena]
            calls.append(functools.partial(_sweep_if_due, self.arena, self.ring, arrays))
        return calls

    @property
    def rows_per_chunk(self) -> int:
        """How many decoded rows stay in the processor's cache."""
        sizes = (math.prod(field.shape) * field.dtype.itemsize for field in self.fields.values())
        return 1 + CHUNK_BYTES // (8 + sum(sizes))

    def nbytes_by_path(self) -> dict[str, int]:
        return {path: c.array.nbytes + c.arena_bytes(self.ring) for path, c in self.cells.items()}

    def encode(self, leaves: Leaves, streams: Array | None = None) -> Leaves:
        """Turn fitted leaves into what the cells hold."""
        for prepare in self._before_write:
            prepare()
        return {path: self.cells[path].encode(values) for path, values in leaves.items()}

    # Taking input apart

    def structure(self, value: Any, batch: bool, path: str = "") -> Node:
        """Tell the containers of a transition, or of a batch, from its fields."""
        root = Node.of(value, functools.partial(self._kind_of, batch), path)
        if not path and not root.field_paths():
            raise invalid("transition", "at least one field", "none")
        return root

    def is_container(self, path: str) -> bool:
        return path in self.nodes and path not in self.fields

    def _kind_of(self, batch: bool, path: str, part: Any) -> type | None:
        if part is None and path in self.optional_parts and path not in self.spec:
            return NoneType
        if isinstance(column_of(self.spec, path), Objects):
            return None
        if path and isinstance(part, list) and not self.is_container(path):
            return None if batch or list_shape(path, part) else list
        return container_kind(part)

    def batch_leaves(self, columns: Any) -> tuple[Node, Leaves]:
        """Return the structure of a batch, which must be the stored one, and its leaves."""
        if self.root:
            return self.root, dict(zip(self.fields, self._unpack_batch(columns), strict=True))
        root = self.structure(columns, batch=True)
        return root, root.leaves(columns, batch=True)

    def stack(self, transitions: Iterable[Any]) -> tuple[Node | None, Leaves]:
        """Return the structure of these transitions, and all their values of each field."""
        root, rows = self.root, list[list[Any]]()
        for transition in transitions:
            try:
                root = root or self.structure(transition, batch=False)
                values = self._unpack(transition) if self.root else root.flatten(transition)
                if not isinstance(transitions, (list, tuple)):  # A generator may reuse its arrays.
                    values = list(map(copy_of, values))
            except ValueError as error:
                raise ValidationError(f"In row {len(rows)}, {error}") from None
            rows.append(values)
        paths = root.field_paths() if root else []
        return root, dict(zip(paths, zip(*rows, strict=True), strict=False))

    def unbatch(self, columns: Any, path: str = "") -> list[Any]:
        """Turn a batch into transitions. It need not have the structure of the stored ones."""
        if self.root and not path:
            with suppress(ValidationError):
                _, leaves = self.batch_leaves(columns)
                if all(hasattr(leaf, "__dlpack__") for leaf in leaves.values()):
                    return _unbatch(self._build, leaves)
        root = self.structure(columns, batch=True, path=path)
        return _unbatch(codegen.builder(root), root.leaves(columns, batch=True))

    def named_leaves(self, value: Any, path: str = "") -> Leaves:
        """Resolve an update's `{"extras": {"value": v}}` and `{"extras.value": v}` alike."""
        if not isinstance(value, Mapping) or (path and not self.nodes[path].children):
            return self.nodes[path].leaves(value, batch=True)
        leaves: Leaves = {}
        for key, part in value.items():
            child = join(path, key)
            if child not in self.nodes:
                raise invalid("values", f"paths among {list(self.fields)}", repr(child))
            leaves |= self.named_leaves(part, child)
        return leaves

    # Reading

    def rows(self, slots: Array) -> list[Any]:
        """Return these slots as a list of transitions."""
        columns = [each.field.to_rows(each.take(slots)) for each in self.cells.values()]
        return list(map(self._build, *columns)) if columns else []

    def rows_of_batch(self, data: Any, rows: int, node: Node | None = None) -> list[Any]:
        """Turn whatever a view or `on_sample` made of a batch into one value a row."""
        node = node or Node.of(data, _kind_in_output)
        if node.kind is None:
            found, field = count_rows(node.path, data), self.fields.get(node.path)
            if found != rows:
                raise invalid(name_of(node.path), f"{rows} rows, to make a list of", str(found))
            if field and type(data) is np.ndarray and data.shape[1:] == field.shape:
                return field.to_rows(data)
            return list(data)
        pairs = zip(node.children, node.unpack(data, True), strict=True)
        columns = [self.rows_of_batch(part, rows, child) for child, part in pairs]
        parts = zip(*columns, strict=True) if columns else [()] * rows
        return [pack(node.kind, node.keys, list(values)) for values in parts]


class _Readers(dict[str, Function]):
    """Writes each path's reader when it is first used."""

    def __init__(self, nodes: Mapping[str, Node], cells: Mapping[str, Cells]) -> None:
        self._nodes, self._cells = nodes, cells

    def __missing__(self, path: str) -> Function:
        if path not in self._nodes:
            raise invalid("path", f"one of {list(self._nodes)[1:]}", repr(path))
        return self.setdefault(path, codegen.reader(self._nodes[path], self._cells))


def count_batch(leaves: Leaves) -> int:
    """Return the number of rows in a batch, on which its fields must agree."""
    counts = {path: count_rows(path, value) for path, value in leaves.items()}
    leader, rows = next(iter(counts.items()), ("", 0))
    for path, count in counts.items():
        if count != rows:
            raise invalid(path, f"{rows} rows, as in {leader}", str(count))
    return rows


def _unbatch(build: Function, leaves: Leaves) -> list[Any]:
    return list(map(build, *map(as_rows, leaves, leaves.values()))) if count_batch(leaves) else []


def _kind_in_output(path: str, part: Any) -> type | None:
    """As `batch_kind`, but a list of arrays is a container of fields."""
    if isinstance(part, list) and part and hasattr(part[0], "shape"):
        return container_kind(part)
    return batch_kind(path, part)


def _sweep_if_due(arena: Arena, ring: Ring, arrays: list[Array]) -> None:
    """Free what no stored row refers to. `arrays` hold the spans of all fields in the arena."""
    if arena.fresh > arena.used // _SWEEPS_PER_LAP + 4096:
        parts = [part for array in arrays for part in ring.stored(array)]
        starts, stops = (np.concatenate([part[:, side] for part in parts]) for side in (0, 1))
        starts.sort()  # Rows never overlap, so each start stays with its stop.
        stops.sort()
        arena.keep(starts, stops)
