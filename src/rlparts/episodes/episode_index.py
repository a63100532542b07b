"""The ids of each episode's steps, so that hindsight reaches any of them in constant time."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from operator import getitem, is_, itemgetter
from typing import Any

import numpy as np

from rlparts.episodes.links import NO_STEP, Links
from rlparts.validation import Array


class EpisodeIndex:
    """Derived from the links when it is read, so `append` and checkpoints know nothing of it."""

    def __init__(self, links: Links) -> None:
        self._links = links
        # By slot, an `array` of its episode's ids. Dropped ones may have been cut from the front.
        self._episodes = np.empty(links.ring.capacity, object)
        self._seen = 0

    def pick(self, slots: Array, strategy: str, uniforms: Array) -> Array:
        """The id of a stored step in the episode of each slot, chosen by a number in [0, 1)."""
        episodes, ring, places = (
            self._episodes.take(slots).tolist(),
            self._links.ring,
            self._links.places,
        )
        choices: Any = 1  # How many of each episode's last steps there are to choose from.
        if strategy == "future":
            lasts = np.fromiter(map(itemgetter(-1), episodes), np.int64, len(slots))
            choices = places.take(lasts % ring.capacity) - places.take(slots) + 1
        elif strategy == "episode":
            oldest = ring.first_id
            choices = [len(ids) - bisect_left(ids, oldest) for ids in episodes]
        from_the_end = (-1 - (uniforms * choices).astype(np.int64)).tolist()
        return np.fromiter(map(getitem, episodes, from_the_end), np.int64, len(slots))

    def in_one_episode(self, slots: Array, others: Array) -> Array:
        """Whether each step is in the episode of the other."""
        pairs = self._episodes.take(slots), self._episodes.take(others)
        return np.fromiter(map(is_, *pairs), bool, len(slots))

    def catch_up(self) -> None:
        """Take in the steps that were linked since the last call."""
        links, ring, episodes = self._links, self._links.ring, self._episodes
        for id_ in range(max(self._seen, ring.first_id), ring.next_id):
            slot, id_before = id_ % ring.capacity, links.id_before(id_)
            before = id_before % ring.capacity
            if id_before == NO_STEP or links.next_in_episode.item(before) != slot:
                episodes[slot] = array("q", [id_])
                continue
            episodes[slot] = ids = episodes[before]
            ids.append(id_)
            if ids[len(ids) // 2] < ring.first_id:  # One that never ends must not grow for ever.
                del ids[: len(ids) // 2]
        self._seen = ring.next_id

    def split(self, cuts: Array) -> None:
        """Make what follows each of these ids an episode of its own."""
        capacity = self._links.ring.capacity
        for cut in sorted(cuts[cuts < self._seen].tolist(), reverse=True):
            ids = self._episodes[cut % capacity]
            tail = ids[(at := bisect_right(ids, cut)) :]
            del ids[at:]
            for id_ in tail:
                self._episodes[id_ % capacity] = tail
