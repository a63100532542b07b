"""A ring of transitions, as one preallocated array a field."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np

from rlparts.nest import Node, attribute_names, defaults_of, join, name_of
from rlparts.replay.columns import Objects, Spec, column_of
from rlparts.replay.storage.fields import (
    IN_ARENA,
    Cells,
    Field,
    Misfit,
    as_rows,
    field_for,
    field_of,
)
from rlparts.replay.storage.layout import Fields, Layout, Leaves
from rlparts.replay.storage.memory import Arena, Extent
from rlparts.replay.storage.ring import Assignment, NamedIds, Ring
from rlparts.saving.state import Rows
from rlparts.validation import (
    REAL_DTYPES,
    Array,
    State,
    as_array,
    check_count,
    check_flag,
    check_instance,
    invalid,
)

_MAX_WIDENING = 10**9  # In bytes. More is far likelier to be one stray value than to be meant.


class Storage:
    """Has no fields until the first transition. Not thread-safe: the buffer holds the lock.

    A write checks all of its input, allocates whatever must widen, encodes, and only then touches
    a row, so an error leaves no trace.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self.ring = layout, layout.ring

    def check_stored(self, ids: Any) -> Array:
        """Accept `[B]` ids to read. Even none cannot be read before there are fields."""
        checked = self.ring.check_stored(ids)
        if self.layout.root is None:
            raise invalid("ids", "ids that are stored", "a buffer that never held a row")
        return checked

    # Writing

    def append(self, transition: Any, stream: int | None = None) -> int:
        try:
            return self.layout.append(transition, stream)  # type: ignore[no-any-return]
        except Misfit:
            pass
        with self.attempt():
            root = self.layout.root or self.layout.structure(transition, batch=False)
            self._widen(root, root.leaves(transition), None)
            return self.append(transition, stream)

    def write(self, encoded: Leaves, streams: Array | None) -> None:
        """Store at most `capacity` encoded rows as the next ones."""
        ring, layout = self.ring, self.layout
        pairs = [(layout.cells[path].array, values) for path, values in encoded.items()]
        if layout.streams is not None:
            pairs.append((layout.streams, streams))
        stop, done = ring.next_id + len(pairs[0][1]), 0
        ring.first_id = max(ring.first_id, stop - ring.capacity)
        for span in ring.spans(ring.next_id, stop):
            rows = slice(done, done + span.stop - span.start)
            for array, values in pairs:
                array[span] = values[rows]
            done = rows.stop
        ring.next_id = stop

    def plan_update(
        self, named: NamedIds, values: Mapping[Any, Any]
    ) -> tuple[Array, Leaves, list[Assignment]]:
        """Check an update, and widen fields for it. No row changes yet.

        Returns:
            The slots to overwrite, their new values, and the assignments that store those.
        """
        layout = self.layout
        if layout.root is None:
            return named.ids, {}, []
        leaves = layout.named_leaves(check_instance("values", values, Mapping))
        if len(named.shape) > 1:
            leaves = {p: _one_row_per_id(layout.fields[p], v, named) for p, v in leaves.items()}
        leaves = self.fit(layout.root, leaves, len(named.ids))
        rows = _rows_to_write(named)
        slots = self.ring.slots(named.ids[rows])
        leaves = {path: column[rows] for path, column in leaves.items()}
        cells, encoded = self.layout.cells, self.layout.encode(leaves)
        return slots, leaves, [(cells[path].array, slots, rows) for path, rows in encoded.items()]

    def clear(self) -> None:
        self.ring.first_id = self.ring.next_id
        for cells in self.layout.cells.values():
            if cells.array.dtype.hasobject:
                cells.array.fill(None)

    # Fitting. These may change the layout, so they belong inside an `attempt`.

    def attempt(self) -> _Attempt:
        """Take back any change to the fields, if the block raises before it has stored a row."""
        return _Attempt(self, self.layout, self.ring.next_id)

    def fit(self, root: Node, leaves: Leaves, rows: int) -> Leaves:
        """Check `rows` values for each of some fields, and return them in the fields' dtypes."""
        fields = self.layout.fields
        if fields:
            try:
                return {path: fields[path].fit(value, rows) for path, value in leaves.items()}
            except Misfit:
                pass
        self._widen(root, leaves, rows)
        return self.fit(root, leaves, rows)

    def fit_rows_of(self, source: Storage) -> None:
        """Refuse now whatever a merge of all the source's rows would refuse half way through."""
        theirs = source.layout
        for slots in source.ring.chunks(4 * theirs.rows_per_chunk):
            if self.layout.root is None:
                self._adopt_fields(theirs, slots[:1])
            leaves = self.fit(*self.layout.batch_leaves(theirs.read(slots)), len(slots))
            fields = self.layout.fields.values()
            unlike = [field for field in fields if not field.is_like(theirs.fields[field.path])]
            if not unlike:
                break
            for field in unlike:
                if field.column is column_of(self.layout.spec, field.path):  # A user's may refuse.
                    field.encode(leaves[field.path])

    def _adopt_fields(self, theirs: Layout, first: Array) -> None:
        """Take another buffer's structure, which a batch of its rows does not wholly show."""
        spec, fields = self.layout.spec, {}
        for path in filter(theirs.is_container, theirs.nodes):
            if isinstance(column_of(spec, path), Objects):
                remedy = "To store them as objects, pass `list(buffer)`."
                raise invalid(name_of(path), "one object a row, as `spec` says", "fields", remedy)
        for path, field in theirs.fields.items():
            column = column_of(spec, path) or (field.column if field.dtype.hasobject else None)
            fields[path] = field_of(path, field.shape, field.dtype, field.python, column)
        examples = {path: cells.take(first)[0] for path, cells in theirs.cells.items()}
        self._set_fields(theirs.nodes[""], fields, examples)

    def _widen(self, root: Node, leaves: Leaves, rows: int | None) -> None:
        """Create or widen fields, so that they hold one value each, or a batch of `rows`."""
        old = self.layout
        fields, examples = dict(old.fields), {}
        for path, value in leaves.items():
            example = value if rows is None else as_rows(path, value)[0]
            field = fields.get(path) or field_for(path, example, column_of(old.spec, path))
            fields[path] = field.widened(value, rows, functools.partial(self._stored_values, path))
            if path not in old.fields or fields[path].dtype != field.dtype:
                examples[path] = example
        self._set_fields(root, {path: fields[path] for path in root.field_paths()}, examples)

    def _stored_values(self, path: str) -> Iterator[Array]:
        cells = self.layout.cells.get(path)
        return map(cells.take, cells.chunks(self.ring)) if cells else iter(())

    def _set_fields(self, root: Node, fields: Fields, examples: Leaves) -> None:
        """Swap in a layout with these fields. Those that have an example value get new cells."""
        unknown = self.layout.spec.keys() - {node.path for node in root.walk()}
        if unknown:
            raise invalid("spec", f"paths among {root.field_paths()}", repr(min(unknown)))
        if self.layout.root is None:
            fields = self.layout.design(fields)
        rows = {path: fields[path].fit([value], 1) for path, value in examples.items()}
        self._allocate(root, fields, {p: fields[p].cell_extent(row) for p, row in rows.items()})

    def _allocate(self, root: Node, fields: Fields, extents: Mapping[str, Extent]) -> None:
        """Swap in a new layout. The fields in `extents` get new arrays, with the stored rows."""
        old, ring = self.layout, self.ring
        old.memory.before_write()
        sizes = {p: Extent((ring.capacity, *row.shape), row.dtype) for p, row in extents.items()}
        _check_widening(old, fields, sizes)
        arrays = dict(zip(sizes, old.memory.zeros(*sizes.values()), strict=True))
        arena, cells = old.arena, {}
        for path, field in fields.items():
            if path not in arrays:
                cells[path] = Cells(field, old.cells[path].array, old.cells[path].arena)
                continue
            cells[path] = new = Cells(field, arrays[path])
            if extents[path] is IN_ARENA:
                new.arena = arena = arena or Arena(old.memory)
            for slots in old.cells[path].chunks(ring) if path in old.cells else ():
                new.array[slots] = new.encode(old.cells[path].take(slots).astype(field.dtype))
        if arena:
            arena.fresh = 0  # No sweep in this write: if it is refused, the old layout comes back.
        self.layout = old.with_cells(root, cells)

    # Checkpoints

    def checkpoint_state(self) -> State:
        """Describe the stored rows. The `Rows` in the result read them later, so hold the lock."""
        ring, layout = self.ring, self.layout
        return {
            "next_id": ring.next_id,
            "count": ring.count,
            "structure": layout.root and _describe_node(layout.root),
            "fields": {path: _describe_field(field) for path, field in layout.fields.items()},
            "data": {path: _encoded_rows(cells, ring) for path, cells in layout.cells.items()},
            "sizes": {path: c.sizes(ring) for path, c in layout.cells.items() if c.arena},
        }

    @contextmanager
    def restore_state(self, state: State) -> Iterator[None]:
        """Fill a new storage."""
        ring, data, sizes = self.ring, state["data"], state["sizes"]
        ring.next_id = check_count("next_id", state["next_id"], 0)
        count = check_count("count", state["count"], 0, ring.next_id)
        if count > ring.capacity:
            expected = f"at least {count}, the rows in the checkpoint"
            raise invalid("capacity", expected, str(ring.capacity))
        ring.first_id = ring.next_id - count
        if not state["fields"]:
            if count:
                raise ValueError("it has rows, but no fields")
            yield
            return
        root, spec = _saved_node(state["structure"], ""), self.layout.spec
        fields = {p: _saved_field(p, state["fields"][p], spec) for p in root.field_paths()}
        extents = {p: Extent(data[p].shape[1:], data[p].dtype) for p in fields}
        self._allocate(root, self.layout.design(fields), extents | dict.fromkeys(sizes, IN_ARENA))
        all_cells, arena, spans = self.layout.cells, self.layout.arena, {}
        for path in fields.keys() - sizes.keys():
            data[path].copy_into(ring.stored(all_cells[path].array))
        if arena:
            for path in sizes:
                size = check_count(path, data[path].shape[0], 0)
                spans[path] = slice(arena.used, arena.used + size)
                arena.allocate(size)
            for path, span in spans.items():
                data[path].copy_into([arena.units()[span, 0]])
                sizes[path].copy_into(ring.stored(all_cells[path].array[:, 1]))
        yield
        for path, span in spans.items():
            _sizes_to_spans(ring.stored(all_cells[path].array), span)
        for cells in all_cells.values():
            _check_extent(cells, ring)
        self._add_gained_fields(root)

    def _add_gained_fields(self, saved: Node) -> None:
        """Give the stored rows the defaults of the fields that their classes have gained."""
        defaults = Leaves()
        root = _with_gained_fields(self.layout, saved, defaults)
        self._widen(root, defaults, None)
        for path, value in defaults.items():
            cells = self.layout.cells[path]
            row = cells.field.fit([value], 1)
            for slots in cells.chunks(self.ring):
                cells.array[slots] = cells.encode(row.repeat(len(slots), 0))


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


def _check_widening(old: Layout, fields: Fields, sizes: Mapping[str, Extent]) -> None:
    added = {
        p: size.nbytes - old.cells[p].array.nbytes for p, size in sizes.items() if p in old.cells
    }
    if sum(added.values()) > _MAX_WIDENING:
        path = max(added, key=added.__getitem__)
        expected = f"values that {old.fields[path].dtype} holds"
        got = f"some that need {fields[path].dtype}, and {sum(added.values()) / 1e9:.1f} GB more"
        raise invalid(name_of(path), expected, got, "If that is meant, pin the dtype in `spec`.")


def _rows_to_write(named: NamedIds) -> Array | slice:
    """Select the stored ids, and of repeated ones the last, which NumPy does not promise."""
    ids, is_stored = named.ids, named.is_stored
    ordered = ids.copy()
    ordered.sort()
    if not np.count_nonzero(ordered[1:] == ordered[:-1]):
        return slice(None) if is_stored is None else is_stored
    last: Array = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
    return last if is_stored is None else last[is_stored[last]]


def _one_row_per_id(field: Field, value: Any, named: NamedIds) -> Any:
    """Join the two leading axes that go with `[B, T]` ids, and leave out the padding."""
    name, shape = name_of(field.path), named.shape
    if not field.dtype.hasobject:
        value = as_array(name, value)
    elif not isinstance(value, np.ndarray):
        value = _object_array(field.path, value, shape[1])
    if value.shape == (*shape, *field.shape):
        value = value.reshape(shape[0] * shape[1], *field.shape)
    elif shape[1] != 1 or value.shape[:1] != shape[:1]:  # `[B, 1]` ids also stand for `[B]`.
        raise invalid(name, f"shape {(*shape, *field.shape)}, as the ids", f"shape {value.shape}")
    return value if named.unpadded is None else value[named.unpadded]


def _object_array(path: str, value: Any, length: int) -> Array:
    """Return lists of `length` objects each as `[B, length]`, and any other rows as `[B]`."""
    rows = as_rows(path, value)
    if length > 1 and all(len(as_rows(path, row)) == length for row in rows):
        return np.fromiter((item for row in rows for item in row), object).reshape(-1, length)
    return np.fromiter(rows, object)


def _describe_node(node: Node) -> Any:
    children = list(map(_describe_node, node.children))
    return node.kind and {"kind": node.kind, "keys": list(node.keys), "children": children}


def _saved_node(saved: Any, path: str) -> Node:
    if saved is None:
        return Node(path)
    pairs = zip(saved["keys"], saved["children"], strict=True)
    children = tuple(_saved_node(child, join(path, key)) for key, child in pairs)
    return Node(path, saved["kind"], tuple(saved["keys"]), children)


def _describe_field(field: Field) -> State:
    about = {"shape": list(field.shape), "dtype": field.dtype.name, "python": field.python}
    return about | ({"any_object": field.pinned} if field.dtype.hasobject else {})


def _saved_field(path: str, saved: State, spec: Spec) -> Field:
    dtype, column = np.dtype(saved["dtype"]), column_of(spec, path)
    if dtype not in REAL_DTYPES and dtype.kind != "O":
        raise ValueError(f"{path} claims the dtype {dtype}")
    if column is None and dtype.hasobject and saved.get("any_object"):
        column = Objects(dtype)
    shape = tuple(check_count(path, size, 0) for size in saved["shape"])
    field = field_of(path, shape, dtype, check_flag(path, saved["python"]), column)
    if (field.shape, field.dtype) != (shape, dtype):
        raise ValueError(f"{path} claims {dtype} {shape}, against `spec`")
    return field


def _encoded_rows(cells: Cells, ring: Ring) -> Rows:
    if cells.arena is None:
        return Rows.of(ring.stored(cells.array))

    def chunks() -> Iterator[Array]:
        for slots in ring.chunks(1024):
            yield np.frombuffer(b"".join(cells.encoded(slots)), np.uint8)

    return Rows((cells.arena_bytes(ring),), np.dtype(np.uint8), chunks)


def _sizes_to_spans(parts: list[Array], whole: slice) -> None:
    """Lay rows end to end over `whole`. Their sizes wait in `parts`, where their stops will be."""
    end = whole.start
    for spans in filter(len, parts):
        sizes = spans[:, 1].copy()
        if sizes.min() < 0 or sizes.max() > whole.stop:
            raise ValueError("a row has an impossible size")
        spans[:, 1] = sizes.cumsum() + end
        spans[:, 0] = spans[:, 1] - sizes
        end = spans.item(-1, 1)
    if end != whole.stop:
        raise ValueError("the sizes of the rows do not add up")


def _check_extent(cells: Cells, ring: Ring) -> None:
    """Refuse cells that are not what their field's column makes."""
    field, found = cells.field, Extent(cells.array.shape[1:], cells.array.dtype)
    if cells.is_dense or field.dtype.hasobject:
        extent = Extent(field.shape, field.dtype)
    elif ring.count:
        try:
            extent = field.cell_extent(cells.take(ring.slots_of(ring.ids[:1])))
        except MemoryError:
            raise ValueError(f"{field.path} claims a shape of which no row fits") from None
    else:
        return
    if extent != found or (extent is IN_ARENA) != bool(cells.arena):
        raise ValueError(f"{field.path} holds {found} where {extent} belongs")


def _with_gained_fields(layout: Layout, node: Node, values: Leaves) -> Node:
    """Return `node` with the fields that its classes have now. Their defaults go into `values`."""
    if node.kind is None:
        return node
    pairs = zip(node.keys, node.children, strict=True)
    children = {key: _with_gained_fields(layout, child, values) for key, child in pairs}
    keys = attribute_names(node.kind) or node.keys
    if set(keys) != set(node.keys):
        defaults = defaults_of(node.kind)
        if not set(keys) - set(defaults) <= set(node.keys) <= set(keys):
            expected = f"the saved fields {node.keys}, and others only with defaults"
            raise invalid(node.kind.__name__, expected, str(keys))
        for key in set(keys) - set(node.keys):
            children[key] = layout.structure(defaults[key], False, join(node.path, key))
            values |= children[key].leaves(defaults[key])
    return Node(node.path, node.kind, keys, tuple(children[key] for key in keys))
