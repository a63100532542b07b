"""Consecutive steps, arranged so that NumPy can look along each one's stream."""

from __future__ import annotations

from typing import NamedTuple, Protocol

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


class Arrangement(Protocol):
    """N steps of S streams. Arrays of N values go by the order of `slots`."""

    @property
    def slots(self) -> Slots: ...

    @property
    def streams(self) -> Array:
        """`[S]`, each stream once."""

    @property
    def firsts(self) -> Array | slice:
        """Picks each stream's oldest step."""

    @property
    def lasts(self) -> Array | slice:
        """Picks each stream's newest step."""

    def before_each(self, values: Array, carried: Array) -> Array:
        """For each step, the value of the one before it. `carried` has those of earlier steps."""

    def places(self, continues: Array, carried: Array) -> Array:
        """Each step's place in its episode. A stream's first is at `carried`, if it continues."""


class ByStream:
    """Any steps, sorted by stream and then by age."""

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
        shifted = np.empty_like(values)
        shifted[1:] = values[:-1]
        shifted[self.firsts] = carried
        return shifted

    def places(self, continues: Array, carried: Array) -> Array:
        offsets = np.zeros(len(continues), np.int64)
        offsets[self.firsts] = carried * continues[self.firsts]
        return self.count_up(continues, offsets)

    def count_up(self, continues: Array, offsets: Array) -> Array:
        """Count from `offsets`, afresh at each step that does not continue one of these."""
        afresh = ~continues
        afresh[self.firsts] = True
        (starts,) = afresh.nonzero()
        lengths = np.empty_like(starts)
        lengths[:-1], lengths[-1] = starts[1:] - starts[:-1], len(afresh) - starts[-1]
        places: Array = np.arange(len(afresh)) + (offsets.take(starts) - starts).repeat(lengths)
        return places


class InTurns:
    """Whole rounds in which `width` streams take turns. Slices do here what sorting does above."""

    def __init__(self, streams: Array, first_slot: int, width: int) -> None:
        self.slots, self.streams = (
            Slots.run(first_slot, len(streams)),
            streams[:width].astype(np.intp),
        )
        self.firsts, self.lasts = slice(width), slice(-width, None)

    def before_each(self, values: Array, carried: Array) -> Array:
        return np.concatenate([carried, values[: -len(carried)]])

    def places(self, continues: Array, carried: Array) -> Array:
        if len(continues) == len(carried):
            places: Array = carried * continues
            return places
        places = carried + np.arange(len(continues) // len(carried))[:, None]
        if np.count_nonzero(continues) < len(continues):
            places -= np.maximum.accumulate(places * ~continues.reshape(places.shape))
        return places.ravel()
