"""The fast path: transitions of numbers alone travel as bare bytes, and are stored many at once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from rlparts.nest import Node, batch_kind
from rlparts.validation import REAL_DTYPES, Array
from rlparts.writers.forms import Part, Pieces
from rlparts.writers.write import Write


def stack(rows: Iterable[Pieces | None]) -> Pieces | None:
    """Give the form of these transitions and their parts field by field, if they have one form."""
    forms, parts = set(), []
    for row in rows:
        if row is None:
            return None
        forms.add(row[0])
        parts.append(row[1])
    if len(forms) != 1:
        return None
    return forms.pop(), [part for field in zip(*parts, strict=True) for part in field]


class _Column(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    row_bytes: int


@attrs.frozen(eq=False)
class Layout:
    """Where the values of a write lie in its bytes: all the rows of one column, then the next.

    The transition's fields come first, then the streams and the priorities if there are any.
    """

    root: Node
    columns: tuple[_Column, ...]
    has_streams: bool
    has_priorities: bool
    row_bytes: int

    @classmethod
    def of(cls, write: Write, parts: list[Part]) -> Layout | None:
        """Describe `write`, whose data has these parts.

        Gives None if some value needs a check or a conversion that its form does not show.
        """
        example, batch = write.data, write.method == "append_batch"
        if write.method == "extend":
            example, parts = example[0], parts[:: write.rows]
        root = Node.of(example, batch_kind)
        dtypes = dict(zip(root.field_paths(), (part.dtype for part in parts), strict=True))
        has_streams, has_priorities = write.streams is not None, write.priorities is not None
        flags = [dtypes["terminated"], dtypes["truncated"]] if has_streams else []
        nones = {node.path for node in root.walk() if node.kind is NoneType}
        if nones - ({"extras"} if has_streams else set()):  # Any other None is a field of objects.
            return None
        if not REAL_DTYPES.issuperset(dtypes.values()) or any(flag.kind != "b" for flag in flags):
            return None
        shapes = [(part.dtype, part.shape[batch:]) for part in parts]
        shapes += [(np.dtype(np.int64), ())] * has_streams
        shapes += [(np.dtype(np.float64), ())] * has_priorities
        columns = [_Column(d, shape, d.itemsize * math.prod(shape)) for d, shape in shapes]
        row_bytes = sum(column.row_bytes for column in columns)
        return cls(root, tuple(columns), has_streams, has_priorities, row_bytes)

    def pack(self, write: Write, parts: list[Part]) -> Packed:
        """Add the streams and priorities of `write` to the parts of its data."""
        if write.method == "append" and write.streams is not None:
            parts.append(np.int64(write.streams))
        elif isinstance(write.streams, np.ndarray):
            parts.append(np.ascontiguousarray(write.streams, np.int64))
        elif write.streams is not None:
            parts.append(np.full(write.rows, write.streams, np.int64))
        if write.priorities is not None:
            parts.append(np.ascontiguousarray(write.priorities, np.float64))
        return self, parts

    def read(self, memory: Array, rows: int) -> Write:
        """Give, as one batch, the writes of `rows` rows each whose bytes are `[writes, bytes]`."""
        arrays, start = [], 0
        for dtype, shape, row_bytes in self.columns:
            stop = start + rows * row_bytes
            arrays.append(memory[:, start:stop].view(dtype).reshape(len(memory) * rows, *shape))
            start = stop
        priorities = arrays.pop() if self.has_priorities else None
        streams = arrays.pop() if self.has_streams else None
        fields = iter(arrays)
        batch = self.root.build(lambda path: next(fields))
        return Write("append_batch", batch, len(memory) * rows, streams, priorities)


# A write as its layout, and the parts whose bytes follow each other in that layout.
Packed: TypeAlias = tuple[Layout, list[Part]]
