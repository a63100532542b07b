"""Batches of any structure: making them fit to travel, picking rows, and joining parts."""

from __future__ import annotations

from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from rlparts.nest import Node, container_kind, name_of, pack
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.fields import count_rows
from rlparts.validation import Array, as_array, invalid


def structure(columns: Any) -> Node:
    def kind_of(path: str, part: Any) -> type[Any] | None:
        if part is None:  # A step without extras.
            return NoneType
        return None if path and isinstance(part, list) else container_kind(part)

    return Node.of(columns, kind_of, "")


def combine(node: Node, function: Callable[..., Any], *batches: Any) -> Any:
    """Build one batch, whose every field is `function(path, *that field of each batch)`."""
    if node.kind is None:
        return function(node.path, *batches)
    parts = zip(node.children, *(node.unpack(batch, True) for batch in batches), strict=True)
    return pack(node.kind, node.keys, [combine(child, function, *rest) for child, *rest in parts])


def portable(columns: Any) -> tuple[Any, int]:
    """Turn tensors into arrays, as a shard may lack their device. Also counts the first field."""
    lengths: list[int] = []

    def convert(path: str, column: Any) -> Any:
        if not lengths:
            lengths.append(count_rows(path, column))
        tensor = hasattr(column, "__dlpack__") and not isinstance(column, np.ndarray)
        return as_array(name_of(path), column) if tensor else column

    return combine(structure(columns), convert, columns), lengths[0]


def select(columns: Any, mask: Array) -> Any:
    def pick(path: str, column: Any) -> Any:
        if count_rows(path, column) != len(mask):
            raise invalid(path, f"{len(mask)} rows, one for each id", str(len(column)))
        return column[mask] if hasattr(column, "shape") else [column[i] for i in mask.nonzero()[0]]

    return combine(structure(columns), pick, columns)


def join(dtypes: dict[str, np.dtype[Any]], path: str, *parts: Array) -> Array:
    """Concatenate into a new array, as wide as `dtypes` says that this field has ever been."""
    dtype, shape = dtypes.setdefault(path, parts[0].dtype), parts[0].shape[1:]
    if all(part.dtype == dtype and part.shape[1:] == shape for part in parts):
        return np.concatenate(parts)
    # The shards differ. A buffer knows how to hold all these values unchanged, or why none can.
    dtypes[path] = np.result_type(dtype, *parts)
    rows, name = sum(map(len, parts)), f"{name_of(path)} across shards"
    buffer = ReplayBuffer(rows)
    for part in (np.zeros((1, *shape), dtypes[path]), *parts):
        buffer.append_batch({name: part})
    return np.asarray(buffer.get(np.arange(1, rows + 1))[name])
