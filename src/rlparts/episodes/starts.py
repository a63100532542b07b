"""Which steps can start a window, under a view with `pad=False` or a `stride`."""

from typing import NamedTuple

import numpy as np

from rlparts.episodes.links import Links
from rlparts.validation import Array

_STEPS_AT_ONCE = 2**16


class StartCondition(NamedTuple):
    """A start has `needed` steps stored, itself included, and a timestep that `stride` divides."""

    needed: int
    stride: int
    across_episodes: bool


class Starts:
    """The ids of the steps that can be drawn, updated at a cost in proportion to the new ones."""

    def __init__(self, links: Links, condition: StartCondition) -> None:
        self.condition, self._links = condition, links
        self._array, self._begin, self._end = np.zeros(0, np.int64), 0, 0
        self._waiting = np.zeros(0, np.int64)  # Each stream's newest steps, which lack successors.
        self._seen = 0

    @property
    def ids(self) -> Array:
        """In ascending order."""
        return self._array[self._begin : self._end]

    def catch_up(self) -> int:
        """Take in the steps that were linked since the last call.

        Returns:
            The oldest id that may have become a start, or ceased to be one.
        """
        ring = self._links.ring
        oldest = ring.next_id if self._seen else 0
        if self._seen != ring.next_id:
            for start in range(max(self._seen, ring.first_id), ring.next_id, _STEPS_AT_ONCE):
                ids = self._full(np.arange(start, min(start + _STEPS_AT_ONCE, ring.next_id)))
                if self.condition.stride > 1:
                    ids = ids[
                        self._links.timesteps[ids % ring.capacity] % self.condition.stride == 0
                    ]
                if len(ids):
                    oldest = min(oldest, self._insert(ids))
            self._seen = ring.next_id
        if self._begin < self._end and self._array.item(self._begin) < ring.first_id:
            self._begin += int(self.ids.searchsorted(ring.first_id))
        return oldest

    def _full(self, new: Array) -> Array:
        """The steps whose windows these new ones complete."""
        links, ahead = self._links, self.condition.needed - 1
        if not ahead:
            return new
        ids = np.concatenate([self._waiting[self._waiting >= links.ring.first_id], new])
        slots = ids % links.ring.capacity
        streams = links.streams.take(slots)
        order = streams.argsort(kind="stable")
        ids, slots, streams = ids.take(order), slots.take(order), streams.take(order)
        following = (
            links.next_on_stream if self.condition.across_episodes else links.next_in_episode
        )
        runs = np.zeros(len(ids), np.int64)  # Counts the breaks so far.
        np.add.accumulate(following.take(slots[:-1]) != slots[1:], dtype=np.int64, out=runs[1:])
        waiting = np.ones(len(ids), bool)
        waiting[:-ahead] = streams[ahead:] != streams[:-ahead]
        self._waiting = ids[waiting]
        full: Array = ids[:-ahead][runs[ahead:] == runs[:-ahead]]
        return full

    def _insert(self, new: Array) -> int:
        if self._end + len(new) > len(self._array):
            array = np.zeros((len(self.ids) + len(new)) * 3 // 2, np.int64)
            array[: len(self.ids)] = self.ids
            self._array, self._begin, self._end = array, 0, len(self.ids)
        oldest: int = new.item(new.argmin())
        index = self._begin + int(self.ids.searchsorted(oldest))
        self._array[self._end : self._end + len(new)] = new
        self._end += len(new)
        self._array[index : self._end].sort()
        return oldest
