"""A storage's rows as the state that checkpoints and pickles hold, and back.

Loading has two phases, since a pickle delivers its rows only after the rest. `start_loading` gives
each `Rows` its destination; `finish_loading` checks what arrived there.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlparts.nest import Node, attribute_names, defaults_of, join
from rlparts.replay.cells import IN_POOL, Cells, extent_of_row
from rlparts.replay.columns import Objects
from rlparts.replay.encoding import Rows
from rlparts.replay.fields import Field, field_for, field_of
from rlparts.replay.memory import Extent
from rlparts.replay.ring import Ring
from rlparts.replay.spec import column_of
from rlparts.replay.storage import Leaves, Storage
from rlparts.validation import REAL_DTYPES, Array, check_count, check_flag, invalid

_ROWS_AT_ONCE = 1024


def to_state(storage: Storage) -> dict[str, Any]:
    """Describe the stored rows. The `Rows` in the result read them later, so hold the lock."""
    ring, layout = storage.ring, storage.layout
    return {
        "next_id": ring.next_id,
        "count": ring.count,
        "structure": layout.root and layout.root.to_state(),
        "fields": {path: _describe(field) for path, field in layout.fields.items()},
        "data": {path: _data(cells, ring) for path, cells in layout.cells.items()},
        "sizes": {path: _sizes(cells, ring) for path, cells in layout.cells.items() if cells.pool},
    }


def _describe(field: Field) -> dict[str, Any]:
    about = {"shape": list(field.shape), "dtype": field.dtype.name, "python": field.python}
    return about | ({"any_object": field.pinned} if field.dtype.hasobject else {})


def _data(cells: Cells, ring: Ring) -> Rows:
    if cells.pool is None:
        return Rows.of(ring.stored(cells.array))

    def chunks() -> Iterator[Array]:
        for ids in ring.chunks(_ROWS_AT_ONCE if cells.field.shape else 16 * _ROWS_AT_ONCE):
            yield np.frombuffer(b"".join(cells.stored(ring.slots_of(ids))), np.uint8)

    return Rows((cells.nbytes(ring) - cells.array.nbytes,), np.dtype(np.uint8), chunks)


def _sizes(cells: Cells, ring: Ring) -> Rows:
    return Rows.of(ring.stored(cells.array)).map(lambda places: places[:, 1] - places[:, 0])


def start_loading(storage: Storage, state: Mapping[str, Any]) -> None:
    """Allocate a new storage's arrays, and send the rows of `to_state` there."""
    ring = storage.ring
    ring.next_id = check_count("next_id", state["next_id"], 0)
    count = check_count("count", state["count"], 0, ring.next_id)
    if count > ring.capacity:
        expected = f"at least {count}, the rows in the checkpoint"
        raise invalid("capacity", expected, str(ring.capacity))
    ring.first_id = ring.next_id - count
    if not state["fields"]:
        if count:
            raise ValueError("it has rows, but no fields")
        return
    root, data, sizes = Node.from_state(state["structure"]), state["data"], state["sizes"]
    fields = {path: _field(storage, path, state["fields"][path]) for path in root.field_paths()}
    extents = {
        p: IN_POOL if p in sizes else Extent(data[p].shape[1:], data[p].dtype) for p in fields
    }
    storage.install(root, storage.rules.design(fields), extents)
    layout = storage.layout
    for path, cells in layout.cells.items():
        if cells.pool is None:
            data[path].copy_into(ring.stored(cells.array))
        else:  # The sizes wait where the stops will be.
            sizes[path].copy_into(ring.stored(cells.array[:, 1]))
    if layout.pool:
        totals = {
            path: check_count(path, data[path].shape[0], 0) for path in fields if path in sizes
        }
        layout.pool.allocate(sum(totals.values()))
        room = layout.pool.units()[:, 0]
        for path, total in totals.items():
            data[path].copy_into([room[:total]])
            room = room[total:]


def _field(storage: Storage, path: str, saved: Mapping[str, Any]) -> Field:
    dtype, column = np.dtype(saved["dtype"]), column_of(storage.spec, path)
    if dtype not in REAL_DTYPES and dtype.kind != "O":
        raise ValueError(f"{path} claims the dtype {dtype}")
    if column is None and dtype.hasobject and saved.get("any_object"):
        column = Objects(dtype)
    shape = tuple(check_count(path, size, 0) for size in saved["shape"])
    field = field_of(path, shape, dtype, check_flag(path, saved["python"]), column)
    if (field.shape, field.dtype) != (shape, dtype):
        raise ValueError(f"{path} claims {dtype} {shape}, against `spec`")
    return field


def finish_loading(storage: Storage, state: Mapping[str, Any]) -> None:
    """Check the rows that have arrived, and find those of varying size in their pool."""
    ring, layout, end = storage.ring, storage.layout, 0
    for path, cells in layout.cells.items():
        if cells.pool:
            stop = end + state["data"][path].shape[0]
            for places in filter(len, ring.stored(cells.array)):
                sizes = places[:, 1].copy()
                if sizes.min() < 0 or sizes.max() > stop:
                    raise ValueError(f"a row of {path} has an impossible size")
                places[:, 1] = sizes.cumsum() + end
                places[:, 0], end = places[:, 1] - sizes, places.item(-1, 1)
            if end != stop:
                raise ValueError(f"the sizes of {path} do not add up")


def check_extents(storage: Storage) -> None:
    """Refuse cells that are not what their field's column makes."""
    ring = storage.ring
    first = ring.slots_of(ring.ids[:1])
    for path, cells in storage.layout.cells.items():
        plain = cells.is_dense or cells.field.dtype.hasobject
        if plain or len(first):
            extent = extent_of_row(cells.field, first if plain else cells.take(first))
            found = Extent(cells.array.shape[1:], cells.array.dtype)
            if extent != found or (extent is IN_POOL) != bool(cells.pool):
                raise ValueError(f"{path} holds {found} where {extent} belongs")


def add_gained_fields(storage: Storage) -> None:
    """Give the stored rows the defaults of the fields that their classes have gained."""
    layout, defaults = storage.layout, Leaves()
    if layout.root is None:
        return
    root = _grown(storage, layout.root, defaults)
    new = {path: field_for(path, v, column_of(storage.spec, path)) for path, v in defaults.items()}
    fields = {path: layout.fields.get(path) or new[path] for path in root.field_paths()}
    storage.check_spec(root)
    if [node.keys for node in root.walk()] != [node.keys for node in layout.root.walk()]:
        rows = {path: new[path].fit([value], 1) for path, value in defaults.items()}
        storage.install(root, fields, {p: extent_of_row(new[p], row) for p, row in rows.items()})
        for path, row in rows.items():
            cells = storage.layout.cells[path]
            for slots in map(storage.ring.slots_of, storage.ring.chunks(layout.rows_per_chunk)):
                cells.array[slots] = cells.encode(row.repeat(len(slots), 0))


def _grown(storage: Storage, node: Node, values: Leaves) -> Node:
    """`node` with the fields that its classes have now. The new ones' defaults go into `values`."""
    if node.kind is None:
        return node
    pairs = zip(node.keys, node.children, strict=True)
    children = {key: _grown(storage, child, values) for key, child in pairs}
    keys = attribute_names(node.kind) or node.keys
    if set(keys) != set(node.keys):
        defaults = defaults_of(node.kind)
        if not set(keys) - set(defaults) <= set(node.keys) <= set(keys):
            expected = f"the saved fields {node.keys}, and others only with defaults"
            raise invalid(node.kind.__name__, expected, str(keys))
        for key in set(keys) - set(node.keys):
            children[key] = part = storage.structure(defaults[key], False, join(node.path, key))
            values.update(zip(part.field_paths(), part.flatten(defaults[key]), strict=True))
    return Node(node.path, node.kind, keys, tuple(children[key] for key in keys))
