"""Consecutive steps, arranged so that NumPy can look along each one's stream."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rlparts.validation import Array


class Slots(NamedTuple):
    """The slots of some steps, and an index that picks them: a slice if possible, for speed."""

    numbers: Array
    picker: Array | slice

    @classmethod
    def at(cls, slots: Array) -> Slots:
        return cls(slots, slots)

    @classmethod
    def run(cls, start: int, count: int) -> Slots:
        return cls(np.arange(start, start + count), slice(start, start + count))


class ByStream:
    """Any N steps of S streams, sorted by stream and then by age. `[N]` arrays go in that order.

    Attributes:
        slots: Those of the steps.
        streams: `[S]`, each stream once.
        firsts, lasts: They pick each stream's oldest step, and its newest.
    """

    def __init__(self, streams: Array, first_slot: int) -> None:
        if len(streams) > 256 and streams.item(streams.argmax()) < 2**16:
            streams = streams.astype(np.uint16)  # NumPy sorts these by radix, five times sooner.
        self.order = streams.argsort(kind="stable")
        self.slots, streams = Slots.at(self.order + first_slot), streams.take(self.order)
        edges = np.empty(len(streams) + 1, bool)
        edges[0] = edges[-1] = True
        np.not_equal(streams[1:], streams[:-1], edges[1:-1])
        self.firsts, self.lasts = edges[:-1].nonzero()[0], edges[1:].nonzero()[0]
        self.streams = streams.take(self.firsts).astype(np.intp)

    def before_each(self, values: Array, carried: Array) -> Array:
        """Return the value of the step before each. `carried` has those of earlier steps."""
        shifted = np.empty_like(values)
        shifted[1:] = values[:-1]
        shifted[self.firsts] = carried
        return shifted

    def timesteps(self, continues: Array, carried: Array) -> Array:
        """Return each step's timestep. A stream's first is at `carried`, if it continues."""
        offsets = np.zeros(len(continues), np.int64)
        offsets[self.firsts] = np.where(continues[self.firsts], carried, 0)
        return self.count_up(continues, offsets)

    def count_up(self, continues: Array, offsets: Array) -> Array:
        """Count from `offsets`, afresh at each step that does not continue one of these."""
        afresh = ~continues
        afresh[self.firsts] = True
        (starts,) = afresh.nonzero()
        lengths = np.empty_like(starts)
        lengths[:-1], lengths[-1] = starts[1:] - starts[:-1], len(afresh) - starts[-1]
        timesteps: Array = np.arange(len(afresh)) + (offsets.take(starts) - starts).repeat(lengths)
        return timesteps


class InTurns:
    """`ByStream` for whole rounds in which `width` streams take turns, as those of a vector env do.

    Slices in place of sorting take from a fifth to two fifths off a step of 64 to 1,024 envs.
    """

    def __init__(self, streams: Array, first_slot: int, width: int) -> None:
        self.slots = Slots.run(first_slot, len(streams))
        self.streams = streams[:width].astype(np.intp)
        self.firsts, self.lasts = slice(width), slice(-width, None)

    def before_each(self, values: Array, carried: Array) -> Array:
        return np.concatenate([carried, values[: -len(carried)]])

    def timesteps(self, continues: Array, carried: Array) -> Array:
        if len(continues) == len(carried):
            return np.where(continues, carried, 0)
        timesteps: Array = carried + np.arange(len(continues) // len(carried))[:, None]
        if np.count_nonzero(continues) < len(continues):
            at_starts = np.where(continues.reshape(timesteps.shape), 0, timesteps)
            timesteps -= np.maximum.accumulate(at_starts)
        return timesteps.ravel()
