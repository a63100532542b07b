"""`a.extend(b)`: copying all of one buffer's rows into another, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlparts.nest import name_of
from rlparts.replay.bulk import first_priorities
from rlparts.replay.cells import encode_batch, extent_of_row
from rlparts.replay.columns import Objects
from rlparts.replay.contents import Contents
from rlparts.replay.fields import field_of
from rlparts.replay.spec import column_of
from rlparts.replay.storage import Storage
from rlparts.validation import Array, invalid, require


def priorities_for(target: Contents, source: Contents, errors: Any) -> Array | None:
    """The merged rows' priorities: from `errors`, or else the source's if both have some."""
    if errors is not None or not target.priorities or not source.priorities:
        return first_priorities(target, errors, source.storage.ring.count)
    ring, limit = source.storage.ring, target.priorities.limit
    priorities = source.priorities.get(np.arange(ring.first_id, ring.next_id))
    require("priorities", priorities, priorities <= limit, f"at most {limit:.3g}, under this alpha")
    return priorities


def merge(target: Storage, source: Storage, write: Callable[[Any, Array], Any]) -> Array:
    """Store each chunk by `write(columns, their slots in source)`, and give the new ids."""
    ring, first_id = source.ring, target.ring.next_id
    chunks = ring.chunks(min(4 * source.layout.rows_per_chunk, target.ring.capacity))
    if chunks:
        with target.trying():
            _make_fit(target, source, chunks)
    for slots in map(ring.slots_of, chunks):
        write(source.layout.read(slots), slots)
    return np.arange(first_id, first_id + ring.count, dtype=np.int64)


def _make_fit(target: Storage, source: Storage, chunks: list[range]) -> None:
    """Refuse now whatever would be refused half way through."""
    first = source.ring.slots_of(chunks[0][:1])
    if target.layout.root is None:
        _adopt_fields(target, source, first)
    target.fit_batch(source.layout.read(first))
    ours, theirs = target.layout.fields, source.layout.fields
    choosy = [
        path
        for path, field in ours.items()
        if field.column is column_of(target.spec, path) and field.column != theirs[path].column
    ]
    if choosy or any(f.dtype != theirs[p].dtype or f.dtype.hasobject for p, f in ours.items()):
        for slots in map(source.ring.slots_of, chunks):
            leaves = target.fit_batch(source.layout.read(slots))
            for path in choosy:
                encode_batch(ours[path], leaves[path])


def _adopt_fields(target: Storage, source: Storage, first: Array) -> None:
    """Take the source's structure, which a batch of its rows does not wholly show."""
    root, fields = source.layout.root, {}
    assert root
    for path in source.layout.nodes.keys() - source.layout.fields.keys():
        if isinstance(column_of(target.spec, path), Objects):
            remedy = "To store them as objects, pass `list(buffer)`."
            raise invalid(name_of(path), "one object a row, as `spec` says", "fields", remedy)
    for path, field in source.layout.fields.items():
        column = column_of(target.spec, path) or (field.column if field.dtype.hasobject else None)
        fields[path] = field_of(path, field.shape, field.dtype, field.python, column)
    target.check_spec(root)
    fields = target.rules.design(fields)
    rows = {path: f.fit(source.layout.cells[path].take(first), 1) for path, f in fields.items()}
    target.install(root, fields, {p: extent_of_row(fields[p], row) for p, row in rows.items()})
