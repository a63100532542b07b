"""The room in which rows of varying size and shared frames are kept."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from rlparts.replay.memory import Block, Memory
from rlparts.validation import Array


class Pool:
    """A growing run of bytes, handed out in whole units.

    Nothing is given back one row at a time. Now and then the owner tells `keep` what is still in
    use, and the gaps are filled again. So a write that fails half way leaks nothing for long.

    Attributes:
        used: The end of the last allocation, in units. Memory beyond it has not been touched.
        fresh: How many units were handed out since the last `keep`.
    """

    def __init__(self, memory: Memory, unit: int = 1, expected: int = 0) -> None:
        self.unit, self.used, self.fresh = unit, 0, 0
        self.block = Block(memory, expected * unit)
        self._gaps: list[tuple[int, int]] = []  # Size and start, by size.
        self._next = self._end = 0  # The gap that is being filled.

    def add(self, data: bytes | memoryview) -> int:
        """Store a whole number of units, and give their start."""
        unit, nbytes = self.unit, len(data)
        start = self.allocate(nbytes // unit)
        self.block.bytes[start * unit : start * unit + nbytes] = data
        return start

    def allocate(self, size: int) -> int:
        """Give the start of `size` free units."""
        self.fresh += size
        if self._next + size <= self._end or self._open_gap(size):
            self._next += size
            return self._next - size
        self.block.reserve((self.used + size) * self.unit)
        self.used += size
        return self.used - size

    def _open_gap(self, size: int) -> bool:
        """Go on in the smallest gap that has room, if there is one."""
        gaps = self._gaps
        if not gaps or gaps[-1][0] < size:
            return False
        room, start = gaps.pop(bisect_left(gaps, (size, 0)))
        rest, self._next, self._end = (self._end - self._next, self._next), start, start + room
        if rest[0] * 4 > size:
            insort(gaps, rest)
        return True

    def keep(self, starts: Array, stops: Array) -> None:
        """Free all but these allocations, which come in ascending order."""
        gaps, used = [], 0
        if len(starts):
            # Slivers would cost more to list than they hold. They join their neighbours later.
            least = max(1, int(stops.sum() - starts.sum()) // (4 * len(starts)))
            sizes = starts[1:] - stops[:-1]
            (found,) = (sizes >= least).nonzero()
            gaps = list(zip(sizes[found].tolist(), stops[found].tolist(), strict=True))
            gaps, used = sorted([(starts.item(0), 0), *gaps]), stops.item(-1)
        self._gaps, self._next, self._end, self.used, self.fresh = gaps, 0, 0, used, 0

    def read(self, starts: Array, stops: Array) -> list[bytes]:
        """Copy ranges of bytes out."""
        data = self.block.bytes
        return [data[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def units(self) -> Array:
        """A `[used, unit]` view. Drop it soon: while it lives, growing takes a copy."""
        return np.ndarray((self.used, self.unit), np.uint8, self.block.bytes)
