"""Which steps can start a window, under a view with a `stride` or without plain padding."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlparts.episodes.arrangement import ByStream
from rlparts.episodes.links import FIRST, Links
from rlparts.replay.storage.ring import Subset
from rlparts.validation import Array

_STEPS_AT_ONCE = 2**16


class StartCondition(NamedTuple):
    """A start has a timestep that `stride` divides, and a finished window.

    A window is finished once `ahead` steps follow its start or, with `or_ends`, its episode ends.
    """

    ahead: int
    or_ends: bool
    stride: int
    across_episodes: bool


class Starts:
    """The steps that can be drawn, updated at a cost that follows the steps that have changed.

    Attributes:
        subset: Those steps.
        to_check: The ids of steps at which an episode has since ended, or whose timestep changed.
    """

    def __init__(self, links: Links, condition: StartCondition) -> None:
        self.condition, self._links = condition, links
        self.subset, self.to_check = Subset(links.ring), list[int]()
        self._is_finished = np.zeros(links.ring.capacity, bool)
        self._seen = range(0)
        # Each stream that has come gets a row, from 1 up. That holds the ids of its newest `ahead`
        # steps, as a ring, and last how many steps it has had in a row.
        self._rows = np.zeros(0, np.intp)
        self._recent = np.zeros((0, condition.ahead + 1), np.int64)

    def catch_up(self) -> Iterator[Array]:
        """Take in what has happened since the last call. Yields the slots that may have changed."""
        links, ring, stride = self._links, self._links.ring, self.condition.stride
        while self._seen != ring.ids or self.to_check:
            gone = ring.slots_of(range(self._seen.start, min(self._seen.stop, ring.first_id)))
            self._is_finished[gone] = False
            parts = [gone]
            start = max(self._seen.stop, ring.first_id)
            span = ring.spans(start, min(start + _STEPS_AT_ONCE, ring.next_id))[0]
            if span.start < span.stop:
                parts += self._take_in(span)
            if self.to_check:
                ids = np.array(self.to_check)
                slots = ring.slots(ids[ids >= ring.first_id])
                parts += [slots, *self._mark_ends(slots)]
            self._seen, self.to_check = range(ring.first_id, start + span.stop - span.start), []
            changed = np.concatenate(parts)
            is_start = self._is_finished[changed]
            if stride > 1:
                is_start &= links.timesteps[changed] % stride == 0
            self.subset.set(changed, is_start)
            yield changed

    def _take_in(self, span: slice) -> Iterator[Array]:
        """Mark the windows that these new steps finish. Yields the slots of their starts."""
        links, new = self._links, np.arange(span.start, span.stop)
        if self.condition.ahead < links.ring.capacity:
            starts = self._steps_far_before(span) if self.condition.ahead else new
            self._is_finished[starts] = True
            yield starts
        if self.condition.or_ends:  # A new step can also show that the one before it was an end.
            yield from self._mark_ends(np.append(new, links.previous_on_stream[span]))

    def _steps_far_before(self, span: slice) -> Array:
        """Return the slots from which a window reaches one of these steps in `ahead` hops."""
        links, ring, ahead = self._links, self._links.ring, self.condition.ahead
        steps = ByStream(links.streams[span], span.start)
        slots, rows = steps.slots.numbers, self._rows_of(steps.streams)
        counts = steps.timesteps(links.relations[slots] != FIRST, self._recent[rows, -1])
        self._recent[rows, -1] = counts[steps.lasts] + 1
        rows = rows.repeat(steps.lasts + 1 - steps.firsts)
        ids, cells = ring.ids_at(slots), rows * (ahead + 1) + counts % ahead
        starts = self._recent.take(cells)
        np.copyto(starts[ahead:], ids[:-ahead], where=rows[ahead:] == rows[:-ahead])
        self._recent.put(cells, ids)
        if not self.condition.across_episodes:
            counts = np.minimum(counts, links.timesteps[slots])
        return ring.slots(starts[(counts >= ahead) & (starts >= ring.first_id)])

    def _rows_of(self, streams: Array) -> Array:
        if len(self._rows) < len(self._links.heads):
            self._rows = np.pad(self._rows, (0, len(self._links.heads)))
        newcomers = streams[self._rows[streams] == 0]
        if len(newcomers):
            self._rows[newcomers] = self._rows.max() + 1 + np.arange(len(newcomers))
            last = self._rows[newcomers[-1]]
            if last >= len(self._recent):
                self._recent = np.pad(self._recent, [(0, last + 1), (0, 0)])
        return self._rows.take(streams)

    def _mark_ends(self, slots: Array) -> Iterator[Array]:
        """Mark the windows that an episode's end at one of these cuts short. Yields their slots."""
        if self.condition.across_episodes:
            return
        links, ring = self._links, self._links.ring
        slots, found = slots[links.is_last(slots) & ~links.is_open_head(slots)], list[Array]()
        while len(slots) and len(found) < self.condition.ahead:
            found.append(slots)
            before = links.previous_on_stream.take(slots)
            slots = before[(links.next_in_episode.take(before) == slots) & (before != slots)]
        if found:
            slots = np.concatenate(found)
            slots = slots[ring.indices(slots) < ring.count]  # A dropped step may still be linked.
            self._is_finished[slots] = self.condition.or_ends
            yield slots
