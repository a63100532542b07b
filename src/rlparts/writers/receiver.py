"""The buffer's side of any transport: each writer's streams become streams of the buffer."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from rlparts.replay.buffer import ReplayBuffer
from rlparts.writers.write import Write


class _StreamPool:
    """Lends one buffer's streams from `first` up, always the lowest that is free."""

    def __init__(self, first: int) -> None:
        self._unused, self._lock = itertools.count(first), threading.Lock()
        self._returned: list[int] = []  # A heap.

    def lend(self, buffer: Any) -> int:
        with self._lock:
            stream = heapq.heappop(self._returned) if self._returned else next(self._unused)
        buffer.end_episode(stream)  # A checkpoint may have left it open.
        return stream

    def take_back(self, buffer: Any, stream: int) -> None:
        buffer._abandon_(stream)
        with self._lock:
            heapq.heappush(self._returned, stream)


_pools: dict[int, _StreamPool] = {}  # By the `id` of a buffer, which several inboxes may feed.


class Receiver:
    """Stores the writes of many writers in one buffer, and keeps their episodes apart."""

    def __init__(self, buffer: ReplayBuffer[Any], first_stream: int) -> None:
        self._buffer: Any = buffer
        self._pool = _pools.setdefault(id(buffer), _StreamPool(first_stream))
        weakref.finalize(buffer, _pools.pop, id(buffer), None)
        self._streams: dict[Hashable, dict[int, int]] = {}  # By writer, then by its own number.

    def store(self, writer: Hashable, write: Write) -> None:
        """Apply `write`, which came from `writer`. Raises whatever the buffer raises."""
        if write.streams is not None:
            names = np.ravel(write.streams).tolist()
            own = self._streams.setdefault(writer, {})
            for name in sorted(set(names).difference(own)):
                own[name] = self._pool.lend(self._buffer)
            streams = [own[name] for name in names]
            one = write.method != "append_batch"
            write = write._replace(streams=streams[0] if one else np.array(streams, np.int64))
        write.apply(self._buffer)

    def note_refusal(self, writer: Hashable) -> None:
        """End the episodes of a writer that has lost a write, so that none runs across the gap."""
        for stream in self._streams.get(writer, {}).values():
            self._buffer.end_episode(stream)
        self.release(writer)  # The write may have been refused for taking too many streams.

    def release(self, writer: Hashable) -> None:
        """Take back the streams of a writer that has left, and end its open episodes."""
        for stream in self._streams.pop(writer, {}).values():
            self._pool.take_back(self._buffer, stream)
