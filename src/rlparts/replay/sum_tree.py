"""A wide tree of sums, to find leaves in proportion to their mass in a few NumPy calls."""

from __future__ import annotations

import numpy as np

from rlparts.replay.memory import Memory
from rlparts.validation import Array

_BITS = 5
_FAN_OUT = 1 << _BITS
_TOP_SIZE = 1024
_TARGETS_AT_ONCE = 1024  # Keeps the running sums in cache, and their rounding small.
# NumPy takes longer over a Python number than over the arithmetic on a small batch.
_SHIFT = np.array(_BITS)
_ONES = np.ones(_FAN_OUT)


class SumTree:
    """A parent is always summed afresh from its children, so rounding never accumulates."""

    def __init__(self, size: int, memory: Memory) -> None:
        sizes = [size]
        while sizes[-1] > _TOP_SIZE:
            parents = -(-sizes.pop() // _FAN_OUT)
            sizes += [parents * _FAN_OUT, parents]
        self.levels = memory.zeros(*(((size,), np.float64) for size in sizes))  # Leaves first.
        self.leaves, self._top = self.levels[0], self.levels[-1]
        self._families = [level.reshape(-1, _FAN_OUT) for level in self.levels[:-1]]
        self._upwards = list(zip(self._families, self.levels[1:], strict=True))

    def set(self, slots: Array, masses: Array) -> None:
        """Of repeated slots the last wins."""
        self.leaves.put(slots, masses)
        for families, parents in self._upwards:
            slots = slots >> _SHIFT
            parents[slots] = families.take(slots, 0).dot(_ONES)

    def refresh(self, span: slice) -> None:
        """Bring the sums up to date after a write to `leaves[span]`."""
        for families, parents in self._upwards:
            span = slice(span.start >> _BITS, ((span.stop - 1) >> _BITS) + 1)
            parents[span] = families[span].dot(_ONES)

    def top_sums(self) -> Array:
        """Running sums over the top level. The last is the total."""
        return np.add.accumulate(self._top)

    def mass_before(self, slot: int, top_sums: Array) -> float:
        mass = 0.0
        for level in self.levels[:-1]:
            mass += sum(level.data[slot & -_FAN_OUT : slot])
            slot >>= _BITS
        return mass + top_sums.item(slot - 1) if slot else mass

    def find(self, targets: Array, top_sums: Array) -> Array:
        """The leaf at which the running sum passes each target.

        Rounding can, very rarely, give a neighbour with no mass or past the end.
        """
        if len(targets) > _TARGETS_AT_ONCE:
            parts = np.array_split(targets, -(-len(targets) // _TARGETS_AT_ONCE))
            return np.concatenate([self.find(part, top_sums) for part in parts])
        sums = top_sums
        nodes = places = sums.searchsorted(targets, "right")
        ranks = np.arange(len(targets))
        for families in reversed(self._families):
            # Lay the chosen nodes' children end to end, and search all of them at once.
            to_end = targets - sums.take(places, None, None, "clip")
            sums = np.add.accumulate(families.take(nodes, 0, None, "clip").ravel())
            targets = sums[_FAN_OUT - 1 :: _FAN_OUT] + to_end
            places = sums.searchsorted(targets, "right")
            nodes = ((nodes - ranks) << _SHIFT) + places
        return nodes
