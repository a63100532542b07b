"""The ids of each episode's steps, so that hindsight reaches any of them in constant time."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from operator import attrgetter, getitem
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.links import Links
from rlparts.validation import Array


@attrs.define(eq=False)
class _Episode:
    ids: array[int] = attrs.Factory(lambda: array("q"))
    length: int = 0  # With the evicted steps, whose ids may have been cut from the front.


class EpisodeIndex:
    """Derived from the links when it is read, so `append` and checkpoints know nothing of it."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._episodes: Array = np.zeros(0)
        self._positions: Array = np.zeros(0)
        self._next_id = 0
        self._open: list[tuple[int, _Episode]] = []

    def pick(self, slots: Array, strategy: str, uniforms: Array) -> Array:
        """The id of a stored step in the episode of each slot, chosen by a number in [0, 1)."""
        self._catch_up()
        episodes, first_id = self._episodes.take(slots).tolist(), self._links.ring.first_id
        ids = list(map(attrgetter("ids"), episodes))
        choices: Any = 1  # How many of each episode's last steps there are to choose from.
        if strategy == "future":
            lengths = np.fromiter(map(attrgetter("length"), episodes), np.int64, len(ids))
            choices = lengths - self._positions.take(slots)
        elif strategy == "episode":
            choices = [len(i) - (i[0] < first_id and bisect_left(i, first_id)) for i in ids]
        from_the_end = (-1 - (uniforms * choices).astype(np.int64)).tolist()
        return np.fromiter(map(getitem, ids, from_the_end), np.int64, len(ids))

    def _catch_up(self) -> None:
        ring, gaps = self._links.ring, self._links.gaps
        if self._next_id == ring.next_id:
            return
        capacity, first_id = ring.capacity, ring.first_id
        if not len(self._episodes):
            layouts = ((capacity,), object), ((capacity,), np.int64)
            self._episodes, self._positions = self._links.memory.zeros(*layouts)
        # The episode of each step whose predecessor has been seen.
        awaited = {i + gaps.item(i % capacity): e for i, e in self._open if i >= first_id}
        for id_ in range(max(self._next_id, first_id), ring.next_id):
            episode, slot = awaited.pop(id_, None) or _Episode(), id_ % capacity
            self._episodes[slot] = episode
            self._positions[slot] = episode.length
            episode.length += 1
            episode.ids.append(id_)
            if gap := gaps.item(slot):
                awaited[id_ + gap] = episode
        heads = self._links.heads
        self._open = [(i, self._episodes[i % capacity]) for i in heads[heads >= first_id].tolist()]
        for _, episode in self._open:  # An episode that never ends must not grow for ever.
            half = len(episode.ids) // 2
            if episode.ids[half] < first_id:
                del episode.ids[:half]
        self._next_id = ring.next_id
