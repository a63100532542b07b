"""A wide tree of sums, to find leaves in proportion to their mass in a few NumPy calls."""

from __future__ import annotations

import numpy as np

from rlparts.replay.memory import Extent, Memory
from rlparts.replay.ring import operand
from rlparts.validation import Array

_LEAF_BITS, _BITS = 3, 4  # Eight leaves are one cache line. Higher levels stay in cache.
_TOP_SIZE = 1024
_TARGETS_AT_ONCE = 1024  # Keeps the products in cache, and on one thread.


class _Level:
    """The children of a level of parents, as one family of `2**bits` a parent.

    A small draw is all call overhead. The operands that are prepared here save a tenth of it.
    """

    def __init__(self, masses: Array, parents: Array, bits: int) -> None:
        size = 1 << bits
        self.view, self.families, self.parents = masses.data, masses.reshape(-1, size), parents
        self.bits, self.shift, self.ones = bits, operand(bits), np.ones(size)
        self.later = np.tri(size, k=-1)  # `family @ later` sums the children after each child.
        self.starts = np.arange(_TARGETS_AT_ONCE) * size


class SumTree:
    """A parent is always summed afresh from its children, so rounding never accumulates."""

    def __init__(self, size: int) -> None:
        sizes, bits = [size], list[int]()
        while sizes[-1] > _TOP_SIZE:
            bits.append(_BITS if bits else _LEAF_BITS)
            parents = -(-sizes.pop() >> bits[-1])
            sizes += [parents << bits[-1], parents]
        self.arrays = Memory().zeros(*(Extent((size,), np.float64) for size in sizes))
        self.leaves, self._top = self.arrays[0], self.arrays[-1]
        self._levels = list(map(_Level, self.arrays, self.arrays[1:], bits))  # Leaves first.

    def set(self, slots: Array, masses: Array) -> None:
        """Give leaves their masses. Of repeated slots the last wins."""
        self.leaves.put(slots, masses)
        for level in self._levels:
            slots = slots >> level.shift
            level.parents[slots] = level.families.take(slots, 0).dot(level.ones)

    def refresh(self, span: slice) -> None:
        """Bring the sums up to date after a write to `leaves[span]`."""
        for level in self._levels:
            span = slice(span.start >> level.bits, ((span.stop - 1) >> level.bits) + 1)
            level.parents[span] = level.families[span].dot(level.ones)

    def top_sums(self) -> Array:
        """Running sums over the top level. The last is the total."""
        return np.add.accumulate(self._top)

    def mass_before(self, slot: int, top_sums: Array) -> float:
        mass = 0.0
        for level in self._levels:
            parent = slot >> level.bits
            mass, slot = mass + sum(level.view[parent << level.bits : slot]), parent
        return mass + top_sums.item(slot - 1) if slot else mass

    def find(self, targets: Array, top_sums: Array) -> Array:
        """The leaf at which the running sum passes each target.

        Rounding can, very rarely, give a neighbour that has no mass.
        """
        count = len(targets)
        if count > _TARGETS_AT_ONCE:
            parts = np.array_split(targets, -(-count // _TARGETS_AT_ONCE))
            return np.concatenate([self.find(part, top_sums) for part in parts])
        nodes = top_sums[:-1].searchsorted(targets, "right")
        # Measured back from a node's end, a target always falls in one of its children.
        to_end = top_sums[nodes] - targets
        column = to_end[:, None]
        for level in reversed(self._levels):
            later = level.families.take(nodes, 0).dot(level.later)
            children = (later < column).argmax(1)
            nodes = (nodes << level.shift) + children
            if level is not self._levels[0]:
                to_end -= later.take(level.starts[:count] + children)
        return nodes
