"""The buffer's side of any transport: each writer's streams become streams of the buffer."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np

from rlparts.replay.buffer import ReplayBuffer
from rlparts.writers.write import Write


class _StreamPool:
    """Lends one buffer's streams from `first` up, and by preference those that have come back."""

    def __init__(self, first: int) -> None:
        self._unused, self._lock = itertools.count(first), threading.Lock()
        self._returned: deque[tuple[int, int]] = deque()  # Each with the buffer's next id then.

    def lend(self, buffer: Any) -> int:
        ids = buffer.stored_ids()
        # Such a view would read on from the last borrower's steps into the next one's.
        must_be_empty = buffer.view is not None and buffer.view.across_episodes
        with self._lock:
            if self._returned and not (must_be_empty and self._returned[0][1] > ids.start):
                stream = self._returned.popleft()[0]
            else:
                stream = next(self._unused)
        buffer.end_episode(stream)  # A checkpoint may have left it open.
        return stream

    def take_back(self, buffer: Any, stream: int) -> None:
        buffer.end_episode(stream)
        self._returned.append((stream, buffer.stored_ids().stop))


_pools: dict[int, _StreamPool] = {}  # By the `id` of a buffer, which several inboxes may feed.


class Receiver:
    """Stores the writes of many writers in one buffer, and keeps their episodes apart."""

    def __init__(self, buffer: ReplayBuffer[Any], first_stream: int) -> None:
        self._buffer, self._pool = buffer, _pools.setdefault(id(buffer), _StreamPool(first_stream))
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

    def release(self, writer: Hashable) -> None:
        """End the open episodes of a writer that has gone, or that has lost a write."""
        for stream in self._streams.pop(writer, {}).values():
            self._pool.take_back(self._buffer, stream)
