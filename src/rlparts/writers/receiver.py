"""The buffer's side of any transport: each writer's streams become streams of the buffer."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from rlparts.replay.buffer import ReplayBuffer
from rlparts.writers.write import Write


class StreamPool:
    """Lends stream numbers from `first` up, and those that came back first. Thread-safe."""

    def __init__(self, first: int) -> None:
        self._unused = itertools.count(first)
        self.returned: list[int] = []

    def take(self) -> int:
        """Give a number that nobody else has."""
        try:
            return self.returned.pop()
        except IndexError:
            return next(self._unused)


class Receiver:
    """Stores the writes of many writers in one buffer, and keeps their episodes apart."""

    def __init__(self, buffer: ReplayBuffer[Any], pool: StreamPool) -> None:
        self._buffer: Any = buffer
        self._pool = pool
        self._streams: dict[Hashable, dict[int, int]] = {}  # By writer, then by its own number.

    def store(self, writer: Hashable, write: Write) -> None:
        """Apply `write`, which came from `writer`. Raises whatever the buffer raises."""
        if write.streams is not None:
            names = np.ravel(write.streams).tolist()
            own = self._streams.setdefault(writer, {})
            for name in sorted(set(names).difference(own)):
                stream = self._pool.take()
                self._buffer.end_episode(stream)  # A checkpoint may have left it open.
                own[name] = stream
            streams = [own[name] for name in names]
            one = write.method != "append_batch"
            write = write._replace(streams=streams[0] if one else np.array(streams, np.int64))
        write.apply(self._buffer)

    def release(self, writer: Hashable) -> None:
        """End the open episodes of a writer that has gone, or that has lost a write."""
        for stream in self._streams.pop(writer, {}).values():
            self._buffer.end_episode(stream)
            self._pool.returned.append(stream)
