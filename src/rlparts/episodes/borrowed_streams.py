"""Streams for steps that come with none: whole episodes, and the steps of a merged buffer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rlparts.episodes.links import NO_STEP, NOTHING_KNOWN, Links
from rlparts.validation import Array, check_count

Linked = Callable[[], Links]  # Gives a buffer's links, brought up to date.


class BorrowedStreams:
    """Lends out unused streams, and leaves them so that a later step is the first on its stream."""

    def __init__(self) -> None:
        self._stream = self._head = NO_STEP  # Where the last whole episode went, and its last id.

    @contextlib.contextmanager
    def for_an_episode(self, linked: Linked) -> Iterator[int]:
        """Whole episodes follow each other on one stream, until the caller takes that number."""
        links, stream = linked(), self._stream
        if 0 <= stream < len(links.heads) and links.heads[stream] == NO_STEP:
            links.heads[stream] = self._head
        else:
            links.make_room(stream := int(links.unused_streams(1)[0]))
            links.forget(stream)
        try:
            yield stream
        finally:
            self._stream, self._head = stream, linked().heads.item(stream)
            links.forget(stream)

    @contextlib.contextmanager
    def for_a_merge(self, linked: Linked, source: Links) -> Iterator[Array]:
        """Give an unused stream for each of the source's, by the source's numbers."""
        links, their_streams = linked(), np.concatenate(source.ring.stored(source.streams))
        (used,) = np.bincount(their_streams).nonzero()
        free = links.unused_streams(len(used) + 1)
        streams = np.zeros(len(source.heads), np.int64)
        streams[used] = borrowed = free[free != self._stream][: len(used)]
        links.make_room(borrowed.max(initial=0))
        links.forget(borrowed)
        try:
            yield streams
        finally:  # The source's open episodes go no further here.
            linked().known = NOTHING_KNOWN
            links.forget(borrowed)

    def to_state(self) -> dict[str, int]:
        return {"stream": self._stream, "head": self._head}

    def load(self, state: Mapping[str, Any], next_id: int) -> None:
        self._stream = check_count("stream", state["stream"], NO_STEP)
        self._head = check_count("head", state["head"], NO_STEP, next_id - 1)
