"""`update`: overwriting named fields of stored rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlparts.nest import Node, join, name_of
from rlparts.replay.at_once import Assignment
from rlparts.replay.fields import Field, as_rows
from rlparts.replay.ring import Selection
from rlparts.replay.storage import Leaves, Storage
from rlparts.validation import Array, as_array, check_instance, invalid


class WriteBack(NamedTuple):
    """An update that is checked and encoded: its slots, their values by path, and the writes."""

    slots: Array
    leaves: Leaves
    assignments: list[Assignment]


def plan(storage: Storage, selection: Selection, values: Mapping[Any, Any]) -> WriteBack:
    """Check an update, and widen fields for it. No row changes yet."""
    layout, ids, stored = storage.layout, selection.ids, selection.stored
    if layout.root is None:
        return WriteBack(ids, {}, [])
    leaves = dict(_named_leaves(layout.nodes, "", check_instance("values", values, Mapping)))
    if len(selection.shape) > 1:
        leaves = {p: _one_row_an_id(layout.fields[p], v, selection) for p, v in leaves.items()}
    leaves = storage.fit(layout.root, leaves, len(ids))
    keep: Any = slice(None) if stored is None else stored
    ordered = ids.copy()
    ordered.sort()
    if np.count_nonzero(ordered[1:] == ordered[:-1]):
        # Of repeated ids the last wins, which NumPy's assignment does not promise.
        keep = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
        keep = keep if stored is None else keep[stored[keep]]
    slots, leaves = storage.ring.slots(ids[keep]), {p: v[keep] for p, v in leaves.items()}
    cells, encoded = storage.layout.cells, storage.encode(leaves)
    return WriteBack(slots, leaves, [(cells[path].array, slots, v) for path, v in encoded.items()])


def _one_row_an_id(field: Field, value: Any, selection: Selection) -> Any:
    """Join the two leading axes that go with `[B, T]` ids, and leave out the padding."""
    name, shape, real = name_of(field.path), selection.shape, selection.real
    if not field.dtype.hasobject:
        value = as_array(name, value)
    elif not isinstance(value, np.ndarray):
        rows = as_rows(field.path, value)
        nested = shape[1] > 1 and all(len(as_rows(field.path, row)) == shape[1] for row in rows)
        value = np.fromiter((item for row in rows for item in row) if nested else rows, object)
        value = value.reshape(-1, shape[1]) if nested else value
    if value.shape == (*shape, *field.shape):
        value = value.reshape(shape[0] * shape[1], *field.shape)
    elif shape[1] != 1 or value.shape[:1] != shape[:1]:  # `[B, 1]` ids also stand for `[B]`.
        raise invalid(name, f"shape {(*shape, *field.shape)}, as the ids", f"shape {value.shape}")
    return value if real is None else value[real]


def _named_leaves(nodes: Mapping[str, Node], path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Resolve `{"extras": {"value": v}}` and `{"extras.value": v}` alike."""
    if isinstance(value, Mapping) and (not path or nodes[path].children):
        for key, part in value.items():
            if (child := join(path, key)) not in nodes or (path and child == path):
                raise invalid("values", f"paths among {nodes[''].field_paths()}", repr(child))
            yield from _named_leaves(nodes, child, part)
    else:
        yield from zip(nodes[path].field_paths(), nodes[path].flatten(value, True), strict=True)
