"""Everything that depends on a buffer's fields, as one object that is swapped whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import numpy as np

from rlparts.nest import Node, container_kind, name_of, pack
from rlparts.replay import fast_path
from rlparts.replay.cells import Cells, sweep_if_due
from rlparts.replay.columns.pool import Pool
from rlparts.replay.encoding import CHUNK_BYTES
from rlparts.replay.fast_path import Function, Writers, misfit
from rlparts.replay.fields import count_rows
from rlparts.replay.memory import Memory
from rlparts.replay.ring import Ring
from rlparts.validation import Array, invalid


class Layout:
    """A structure, the cells of its fields, and the code that reads and writes them.

    It never changes. A field that widens makes a new one, which takes over with one assignment.
    Before the first transition, `root` is None and there are no cells.

    Attributes:
        unpack, fit_batch, append, append_batch: The generated `fast_path.Writers`.
        read: From slots to a batch. `readers` has the same for each path.
        build: From one value a field to a transition.
        decodes: Whether a column has to decode numbers, which a user's may fail to do.
        prepare: To be called before each write.
        pool: What the fields of varying size share, if there are any.
    """

    def __init__(
        self,
        root: Node | None,
        cells: Mapping[str, Cells],
        ring: Ring,
        memory: Memory,
        tags: Array | None = None,
        optional_flags: Collection[str] = (),
    ) -> None:
        self.root, self.cells = root, cells
        self.fields = {path: part.field for path, part in cells.items()}
        self.nodes = {node.path: node for node in root.walk()} if root else {}
        self.pool = next((part.pool for part in cells.values() if part.pool), None)
        self.decodes = any(not (c.is_dense or c.field.dtype.hasobject) for c in cells.values())
        self.prepare = _preparation(cells, self.pool, ring, memory)
        writers = Writers(misfit, misfit, misfit, misfit)
        if root:
            needed = self.prepare if memory.scratch_dir or self.pool else None
            writers = fast_path.writers(root, cells, ring, needed, tags, optional_flags)
        self.unpack, self.fit_batch, self.append, self.append_batch = writers
        self.readers = _Readers(self.nodes, cells)
        self.read = self.readers[""] if root else misfit
        self.build = fast_path.builder(root) if root else misfit

    @property
    def rows_per_chunk(self) -> int:
        """How many decoded rows stay in the processor's cache."""
        sizes = (math.prod(field.shape) * field.dtype.itemsize for field in self.fields.values())
        return 1 + CHUNK_BYTES // (8 + sum(sizes))

    def node(self, path: str) -> Node:
        return self.nodes.get(path) or _no_such_path(self.nodes, path)

    def rows(self, slots: Array) -> list[Any]:
        """These slots as a list of transitions."""
        columns = [part.field.split(part.take(slots)) for part in self.cells.values()]
        return list(map(self.build, *columns)) if columns else []

    def split(self, data: Any, rows: int, path: str = "") -> list[Any]:
        """Turn whatever a view or `on_sample` made of a batch into one value a row."""
        return _split(self, Node.of(data, _kind_in_output, path), data, rows)


class _Readers(dict[str, Function]):
    """By path, a function from slots to that field or container. Each is written on first use."""

    def __init__(self, nodes: Mapping[str, Node], cells: Mapping[str, Cells]) -> None:
        self._nodes, self._cells = nodes, cells

    def __missing__(self, path: str) -> Function:
        node = self._nodes.get(path) or _no_such_path(self._nodes, path)
        return self.setdefault(path, fast_path.reader(node, self._cells))


def _no_such_path(nodes: Mapping[str, Node], path: str) -> NoReturn:
    raise invalid("path", f"one of {list(nodes)[1:]}", repr(path))


def _preparation(
    cells: Mapping[str, Cells], pool: Pool | None, ring: Ring, memory: Memory
) -> Callable[[], None]:
    """What comes before each write. It must not refer to the layout, or that would be a cycle."""
    arrays = [part.array for part in cells.values() if part.pool]

    def prepare() -> None:
        memory.before_write()
        if pool:
            sweep_if_due(pool, ring, arrays)

    return prepare


def _kind_in_output(path: str, part: Any) -> type[Any] | None:
    if part is None:
        return type(None)
    if isinstance(part, list) and path and not any(hasattr(item, "shape") for item in part[:1]):
        return None
    return container_kind(part)


def _split(layout: Layout, node: Node, data: Any, rows: int) -> list[Any]:
    if node.kind is None:
        if (found := count_rows(node.path, data)) != rows:
            raise invalid(name_of(node.path), f"{rows} rows, to make a list of", str(found))
        field = layout.fields.get(node.path)
        as_stored = field and type(data) is np.ndarray and data.shape[1:] == field.shape
        return field.split(data) if field and as_stored else list(data)
    pairs = zip(node.children, node.unpack(data, True), strict=True)
    columns = [_split(layout, child, part, rows) for child, part in pairs]
    parts = zip(*columns, strict=True) if columns else [()] * rows
    return [pack(node.kind, node.keys, list(values)) for values in parts]
