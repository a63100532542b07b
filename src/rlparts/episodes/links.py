"""Which step follows which. A step links to its successor, which is younger, so no link dangles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlparts.replay.encoding import Rows
from rlparts.replay.memory import Memory
from rlparts.replay.ring import Ring
from rlparts.validation import Array

MAX_STREAMS = 2**20
NO_STEP = -(2**62)  # Older than any stored id.


class Links:
    """`gaps[slot]` is the successor's id less this step's, or 0 if it has none.

    `heads[stream]` is the id of the newest step of that stream's open episode, or `NO_STEP`.
    """

    def __init__(self, ring: Ring, memory: Memory) -> None:
        self.ring, self.memory = ring, memory
        (self.gaps,) = memory.zeros(((ring.capacity,), np.int64))
        self.heads = np.full(1, NO_STEP)

    def make_room(self, stream: int) -> None:
        if stream >= len(self.heads):
            self.heads = np.append(self.heads, np.full(stream + 1, NO_STEP))

    def idle_stream(self) -> int:
        """A stream that has no open episode."""
        return int(np.append(self.heads, NO_STEP).argmin())

    def plan(self, streams: Array | None, ids: Array, ended: Array) -> tuple[Array, Any, Array]:
        """For steps about to be written: the step before each, and which heads become what."""
        heads = np.where(ended, NO_STEP, ids) if 1 in ended.tobytes() else ids
        if streams is None:
            self.make_room(len(ids) - 1)
            return self.heads[: len(ids)], slice(len(ids)), heads
        self.make_room(streams.item(streams.argmax()))
        previous = self.heads.take(streams)
        if 0 not in (streams[1:] > streams[:-1]).tobytes():
            return previous, streams, heads
        order = streams.argsort(kind="stable")
        again = streams[order[1:]] == streams[order[:-1]]
        previous[order[1:][again]] = heads[order[:-1][again]]
        last = order[np.append(~again, True)]
        return previous, streams[last], heads[last]

    def pairs(self, previous: Array, ids: Array) -> tuple[Any, Any, Any]:
        """For steps just written whose predecessor is stored: its slot, theirs, and the gap."""
        ring, rows = self.ring, len(ids)
        first_id = ring.next_id - rows
        slot = first_id % ring.capacity
        if (
            rows <= slot <= ring.capacity - rows
            and previous.tobytes() == np.arange(first_id - rows, first_id).tobytes()
        ):
            return slice(slot - rows, slot), slice(slot, slot + rows), rows  # Streams in lockstep.
        (joined,) = (previous >= ring.first_id).nonzero()
        before, after = ring.slots(previous.take(joined)), ring.slots(ids.take(joined))
        return before, after, after - before

    def follow(self, slots: Array, length: int) -> Array:
        """Give `[length, B]` slots: each step and its successors. The last one there is repeats."""
        if length > 8 and (window := self._follow_evenly(slots, length)) is not None:
            return window
        take, path = self.gaps.take, [slots]
        for _ in range(length - 1):
            path.append(slots := slots + take(slots))
        return np.array(path)

    def _follow_evenly(self, slots: Array, length: int) -> Array | None:
        """Streams that take turns leave equal gaps, so guess all hops at once, then verify."""
        strides, times = self.gaps.take(slots), np.arange(length)[:, None]
        stops = self.gaps.take(slots + times * strides, mode="wrap") != strides
        stops[-1] = True
        hops = stops.argmax(0)
        window: Array = slots + np.minimum(times, hops) * strides
        cut_short = np.logical_and(self.gaps.take(window[-1]), hops < length - 1)
        return None if 1 in cut_short.tobytes() else window

    def cut(self, ids: Array) -> bool:
        """End episodes at these steps. Tells whether that splits any in two."""
        slots = self.ring.slots(ids)
        splits = bool(self.gaps[slots].any())
        self.gaps[slots] = 0
        self.heads[np.isin(self.heads, ids)] = NO_STEP
        return splits

    def to_state(self) -> dict[str, Any]:
        return {"gaps": Rows.of(self.ring.stored(self.gaps)), "heads": Rows.of([self.heads])}

    def load(self, state: Mapping[str, Any]) -> None:
        state["gaps"].copy_into(self.ring.stored(self.gaps))
        self.heads = np.concatenate(list(state["heads"].chunks())).astype(np.int64)
