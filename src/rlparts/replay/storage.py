"""A ring of transitions, as one preallocated array a field."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import NoneType
from typing import Any, NamedTuple

import attrs
import numpy as np

from rlparts.nest import Node, container_kind, list_shape, name_of
from rlparts.replay import fast_path
from rlparts.replay.cells import IN_POOL, Cells, encode_batch, extent_of_row
from rlparts.replay.columns import Objects
from rlparts.replay.columns.objects import copy_of
from rlparts.replay.columns.pool import Pool
from rlparts.replay.fields import Field, Misfit, as_rows, count_rows, field_for
from rlparts.replay.layout import Layout
from rlparts.replay.memory import Extent, Memory
from rlparts.replay.ring import Ring
from rlparts.replay.spec import Spec, column_of
from rlparts.validation import Array, ValidationError, invalid

Leaves = dict[str, Any]  # A value for each field, by path.
Fields = dict[str, Field]

_MAX_WIDENING = 10**9  # In bytes. More is far likelier to be one stray value than to be meant.


class Rules(NamedTuple):
    """What a kind of transition asks of its storage.

    Attributes:
        design: Checks the first fields, and may give them other columns.
        tags: An array by slot, which takes a number that comes with each row: a step's stream.
        optional_parts: The paths at which a first value of None means that there is no field.
        optional_flags: The paths at which a batch may have one False for all its rows.
    """

    design: Callable[[Fields], Fields] = dict
    tags: Array | None = None
    optional_parts: tuple[str, ...] = ()
    optional_flags: tuple[str, ...] = ()


class Stacked(NamedTuple):
    """Transitions that were taken apart: their structure, and each field's values."""

    root: Node | None
    columns: list[tuple[Any, ...]]

    @property
    def rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0


class Storage:
    """Has no fields until the first transition. Not thread-safe: the buffer holds the lock.

    A write checks all of its input, allocates whatever must widen, encodes, and only then touches
    a row, so an error leaves no trace.
    """

    def __init__(self, ring: Ring, spec: Spec, memory: Memory, rules: Rules | None = None) -> None:
        self.ring, self.spec, self.memory, self.rules = ring, spec, memory, rules or Rules()
        self.layout = Layout(None, {}, ring, memory)

    @property
    def nbytes(self) -> int:
        return sum(cells.nbytes(self.ring) for cells in self.layout.cells.values())

    def check_stored(self, ids: Any) -> Array:
        """Accept `[B]` ids to read. Even none cannot be read before there are fields."""
        checked = self.ring.check_stored(ids)
        if self.layout.root is None:
            raise invalid("ids", "ids that are stored", "a buffer that never held a row")
        return checked

    # Taking input apart

    def structure(self, value: Any, batch: bool, path: str = "") -> Node:
        """Tell the containers of a transition, or of a batch, from its fields."""
        root = Node.of(value, lambda here, part: self._kind_of(here, part, batch), path)
        if not path and not root.field_paths():
            raise invalid("transition", "at least one field", "none")
        return root

    def is_container(self, path: str) -> bool:
        return path in self.layout.nodes and path not in self.layout.fields

    def _kind_of(self, path: str, part: Any, batch: bool) -> type[Any] | None:
        if part is None and path in self.rules.optional_parts and path not in self.spec:
            return NoneType
        if isinstance(column_of(self.spec, path), Objects):
            return None
        if path and isinstance(part, list) and not self.is_container(path):
            return None if batch or list_shape(path, part) else list
        return container_kind(part)

    def stack(self, transitions: Iterable[Any]) -> Stacked:
        """Take transitions apart. It changes nothing, so a slow iterator need not hold the lock."""
        rows: list[list[Any]] = []
        layout = self.layout
        root = layout.root
        for transition in transitions:
            try:
                root = root or self.structure(transition, batch=False)
                leaves = layout.unpack(transition) if layout.root else root.flatten(transition)
                if not isinstance(transitions, (list, tuple)):  # A generator may reuse its arrays.
                    leaves = list(map(copy_of, leaves))
            except ValueError as error:
                raise ValidationError(f"In row {len(rows)}, {error}") from None
            rows.append(leaves)
        return Stacked(root, list(zip(*rows, strict=True)))

    def split(self, columns: Any, path: str = "") -> list[Any]:
        """Turn a batch into transitions. It need not have the structure of the stored ones."""
        root = self.layout.root if not path else None
        with contextlib.suppress(ValidationError):
            if root and {np.ndarray}.issuperset(map(type, arrays := root.flatten(columns, True))):
                return _split(self.layout.build, dict(zip(self.layout.fields, arrays, strict=True)))
        root = self.structure(columns, batch=True, path=path)
        return _split(fast_path.builder(root), _leaves(root, columns, batch=True))

    # Fitting. These may change the layout, so they belong inside `trying`.

    def trying(self) -> _Attempt:
        """Take back any change to the fields, if the block raises before it has stored a row."""
        return _Attempt(self, self.layout, self.ring.next_id)

    def make_fit(self, transition: Any) -> None:
        """Create or widen the fields, so that `layout.append` takes this transition."""
        root = self.layout.root or self.structure(transition, batch=False)
        self._adapt(root, _leaves(root, transition, batch=False), None)

    def fit_batch(self, columns: Any) -> Leaves:
        """Give the checked leaves of a batch, or none if it has no rows."""
        with contextlib.suppress(Misfit):
            return self.layout.fit_batch(columns)
        root = self.layout.root or self.structure(columns, batch=True)
        leaves = _leaves(root, columns, batch=True)
        rows = _count_rows(leaves)
        return self.fit(root, leaves, rows) if rows else {}  # No rows say nothing about fields.

    def fit_stacked(self, stacked: Stacked) -> Leaves:
        """Give the checked leaves of what `stack` gave, or none if it has no rows."""
        root, columns = stacked
        if root is None or not columns:
            return {}
        if self.layout.root not in (None, root):  # Another thread has set the structure meanwhile.
            return self.fit_stacked(self.stack(list(map(fast_path.builder(root), *columns))))
        return self.fit(root, dict(zip(root.field_paths(), columns, strict=True)), stacked.rows)

    def fit(self, root: Node, leaves: Leaves, rows: int) -> Leaves:
        """Check `rows` values for each of some fields."""
        if fields := self.layout.fields:
            with contextlib.suppress(Misfit):
                return {path: fields[path].fit(value, rows) for path, value in leaves.items()}
        self._adapt(root, leaves, rows)
        return self.fit(root, leaves, rows)

    def _adapt(self, root: Node, leaves: Leaves, rows: int | None) -> None:
        old, ring = self.layout, self.ring
        fields = dict(old.fields)
        for path, value in leaves.items():
            if not old.root:
                first = value if rows is None else as_rows(path, value)[0]
                fields[path] = field_for(path, first, column_of(self.spec, path))

            def stored(path: str = path) -> Iterator[Array]:
                return (
                    (values for _, values in old.cells[path].chunks(ring)) if old.root else iter(())
                )

            fields[path] = fields[path].adapted(value, rows, stored)
        if not old.root:
            self.check_spec(root)
            fields = self.rules.design(fields)
        examples = {
            path: fields[path].fit([value if rows is None else as_rows(path, value)[0]], 1)
            for path, value in leaves.items()
            if path not in old.fields or old.fields[path].dtype != fields[path].dtype
        }
        self.install(root, fields, {p: extent_of_row(fields[p], v) for p, v in examples.items()})

    def check_spec(self, root: Node) -> None:
        if unknown := self.spec.keys() - {node.path for node in root.walk()}:
            raise invalid("spec", f"paths among {root.field_paths()}", repr(min(unknown)))

    def install(self, root: Node, fields: Fields, extents: Mapping[str, Extent]) -> None:
        """Swap in a new layout. The fields in `extents` get new arrays, with the stored rows."""
        old, ring = self.layout, self.ring
        self.memory.before_write()
        sizes = {p: Extent((ring.capacity, *row.shape), row.dtype) for p, row in extents.items()}
        _check_widening(old, fields, sizes)
        arrays = dict(zip(sizes, self.memory.zeros(*sizes.values()), strict=True))
        in_pool = [path for path, row in extents.items() if row is IN_POOL]
        pool = old.pool or (Pool(self.memory) if in_pool else None)
        cells = {}
        for path, field in fields.items():
            if path not in arrays:
                cells[path] = Cells(field, old.cells[path].array, old.cells[path].pool)
                continue
            cells[path] = new = Cells(field, arrays[path], pool if path in in_pool else None)
            for slots, values in old.cells[path].chunks(ring) if path in old.cells else ():
                new.array[slots] = new.encode(values.astype(field.dtype))
        if pool:
            pool.fresh = 0  # No sweep in this write: if it is refused, the old layout comes back.
        rules = self.rules
        self.layout = Layout(root, cells, ring, self.memory, rules.tags, rules.optional_flags)

    # Writing

    def append_slowly(self, transition: Any) -> int:
        """Store a transition that `layout.append` raised `Misfit` for."""
        with self.trying():
            self.make_fit(transition)
            return self.layout.append(transition, None)

    def encode(self, leaves: Leaves, excess: int = 0) -> Leaves:
        """Turn checked leaves into what the cells hold. `excess` first rows are only checked."""
        cells = self.layout.cells
        for path, values in leaves.items() if excess else ():
            encode_batch(cells[path].field, values[:excess])
        self.layout.prepare()
        return {path: cells[path].encode(values[excess:]) for path, values in leaves.items()}

    def write(self, encoded: Leaves, tags: Array | None = None) -> None:
        """Store at most `capacity` encoded rows as the next ones."""
        ring, cells = self.ring, self.layout.cells
        pairs = [(cells[path].array, values) for path, values in encoded.items()]
        if tags is not None and self.rules.tags is not None:
            pairs.append((self.rules.tags, tags))
        stop = ring.next_id + len(pairs[0][1])
        ring.first_id = max(ring.first_id, stop - ring.capacity)
        done = 0
        for span in ring.spans(ring.next_id, stop):
            rows = slice(done, done := done + span.stop - span.start)
            for array, values in pairs:
                array[span] = values[rows]
        ring.next_id = stop

    def next_ids(self, leaves: Leaves) -> tuple[Array, int]:
        """The ids that a checked batch will get, and how many of its rows are too many to hold."""
        rows = count_in(leaves)
        ids = np.arange(self.ring.next_id, self.ring.next_id + rows, dtype=np.int64)
        return ids, max(0, rows - self.ring.capacity)

    def clear(self) -> None:
        self.ring.first_id = self.ring.next_id
        for cells in self.layout.cells.values():
            if cells.array.dtype.hasobject:
                cells.array.fill(None)


@attrs.define
class _Attempt:
    storage: Storage
    layout: Layout
    next_id: int

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None and self.storage.ring.next_id == self.next_id:
            self.storage.layout = self.layout


def count_in(leaves: Leaves) -> int:
    """The number of rows in a checked batch."""
    return len(next(iter(leaves.values()), ()))


def _check_widening(old: Layout, fields: Fields, sizes: Mapping[str, Extent]) -> None:
    added = {
        p: size.nbytes - old.cells[p].array.nbytes for p, size in sizes.items() if p in old.cells
    }
    if sum(added.values()) > _MAX_WIDENING:
        path = max(added, key=added.__getitem__)
        expected = f"values that {old.fields[path].dtype} holds"
        got = f"some that need {fields[path].dtype}, and {sum(added.values()) / 1e9:.1f} GB more"
        raise invalid(name_of(path), expected, got, "If that is meant, pin the dtype in `spec`.")


def _leaves(root: Node, value: Any, batch: bool) -> Leaves:
    return dict(zip(root.field_paths(), root.flatten(value, batch), strict=True))


def _count_rows(leaves: Leaves) -> int:
    (leader, rows), *others = ((path, count_rows(path, value)) for path, value in leaves.items())
    for path, count in others:
        if count != rows:
            raise invalid(path, f"{rows} rows, as in {leader}", str(count))
    return rows


def _split(build: fast_path.Function, leaves: Leaves) -> list[Any]:
    if not leaves:
        return []
    _count_rows(leaves)
    return list(map(build, *map(as_rows, leaves, leaves.values())))
