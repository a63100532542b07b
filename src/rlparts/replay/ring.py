"""Which ids are stored, and in which slots. An id lives in slot `id % capacity`."""

from typing import Any

import attrs
import numpy as np

from rlparts.validation import Array, as_integers, extremes, require


@attrs.define(eq=False)
class Ring:
    capacity: int
    next_id: int = 0
    floor: int = 0  # Ids below this were cleared.
    # NumPy takes longer to read a Python number than to add it to a small batch.
    _operand: Array = attrs.field(init=False, factory=lambda: np.zeros((), np.int64))

    @property
    def count(self) -> int:
        count = self.next_id - self.floor
        return count if count < self.capacity else self.capacity

    @property
    def first_id(self) -> int:
        lap_ago = self.next_id - self.capacity
        return lap_ago if lap_ago > self.floor else self.floor

    def slots(self, ids: Array) -> Array:
        """The slots of stored ids. Older laps come out negative, which is cheaper than `%`."""
        self._operand[()] = self.next_id - self.next_id % self.capacity
        return ids - self._operand

    def ids(self, indices: Array) -> Array:
        self._operand[()] = self.first_id
        return indices + self._operand

    def spans(self, first_id: int, count: int) -> list[slice]:
        """The slots of consecutive ids, as at most two slices."""
        start = first_id % self.capacity
        over = start + count - self.capacity
        return (
            [slice(start, self.capacity), slice(0, over)]
            if over > 0
            else [slice(start, start + count)]
        )

    def stored(self, column: Array) -> list[Array]:
        """Views of a column's stored rows, oldest first."""
        return [column[span] for span in self.spans(self.first_id, self.count)]

    def put(self, columns: list[Array], batch: list[Array]) -> None:
        """Write the next ids, without counting them. Of more than fit, the last stay."""
        start = max(0, len(batch[0]) - self.capacity)
        for span in self.spans(self.next_id + start, len(batch[0]) - start):
            rows = slice(start, start := start + span.stop - span.start)
            for column, values in zip(columns, batch, strict=True):
                column[span] = values[rows]

    def check_ids(self, ids: Any) -> tuple[Array, Array | None]:
        """Refuse ids never issued. Also gives a mask of those still stored, unless all are."""
        array = as_integers("ids", ids)
        if len(array):
            low, high = extremes(array)
            if low < self.first_id or high >= self.next_id:
                issued = (array >= 0) & (array < self.next_id)
                require("ids", array, issued, f"ids that this buffer issued, below {self.next_id}")
                return array, array >= self.first_id
        return array, None
