"""`Writer`: a buffer's calls for writing, in another process than the buffer."""

from __future__ import annotations

import copy
import os
import pickle
import threading
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from rlparts.episodes.step import Step, check_step
from rlparts.replay.buffer import ReplayBuffer, check_many
from rlparts.replay.storage.fields import count_rows
from rlparts.validation import (
    as_integers,
    check_count,
    check_flag,
    check_positive,
    check_shape,
    invalid,
    require,
)
from rlparts.writers.forms import Form, Pieces, take_apart
from rlparts.writers.layout import Layout, Packed, stack
from rlparts.writers.terms import Rehearsal, Terms
from rlparts.writers.write import Portable, Write

_MAX_LAYOUTS = 64  # Rows of ever new shapes go the slow way, and take no more memory.
_alive: weakref.WeakSet[Writer] = weakref.WeakSet()
_inherited: list[Transport] = []  # Kept, since freeing Ray's objects in a forked child can hang.


class Transport(Protocol):
    """Carries one writer's writes to the buffer, in order. A copy of it starts afresh."""

    timeout: float
    pickler: type[Portable]

    def send(self, write: Write, packed: Packed | None, unusual: bool) -> None:
        """Copy `write` or its `packed` form, or raise and send nothing.

        An `unusual` write is unlike those before it, and so the buffer may well refuse it.
        """

    def flush(self) -> None:
        """Wait until every write so far is stored, and raise what the buffer has refused."""


class Writer:
    """Writes to a buffer in another process. Get one from an `Inbox` or a `ShardedReplay`.

    Its calls are the buffer's own, but they copy the data and return before it is stored, so they
    give no ids. Every copy of a writer, whether pickled or forked, has streams of its own. Threads
    can share one. As a context manager, it calls `flush` at the end of the block.

    Every call can raise the following, and has then written nothing.

    Raises:
        ValidationError: The input is bad in itself, or the buffer refused an earlier write.
        TimeoutError: The buffer, or the learner under `samples_per_insert`, made no progress.
        RuntimeError: The buffer is gone, or its process has no descriptor left for this writer.
    """

    __slots__ = ("__weakref__", "_layouts_", "_lock_", "_rehearsal_", "_terms_", "_transport_")

    def __init__(self, terms: Terms, transport: Transport) -> None:
        self._terms_, self._transport_ = terms, transport
        self._lock_, self._rehearsal_ = threading.RLock(), Rehearsal(terms)
        self._layouts_: dict[tuple[str, bool, Form], Layout] = {}
        _alive.add(self)

    @property
    def timeout(self) -> float:
        """The longest wait without progress, in seconds. It can be assigned."""
        return self._transport_.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._transport_.timeout = check_positive("timeout", seconds)

    def append(self, transition: Any, stream: int = 0) -> None:
        """Write one transition. To an `EpisodeBuffer`, it is the next `Step` on `stream`."""
        if self._terms_.episodes and type(transition) is not Step:
            transition = check_step("step", transition)
        streams = self._check_stream_(stream)
        # The tuple's own constructor takes half the time of `Write`'s.
        write = tuple.__new__(Write, ("append", transition, 1, streams, None))
        self._send_(write, self._take_apart_(transition))

    def extend(
        self, transitions: Iterable[Any], stream: int = 0, *, priorities: Any = None
    ) -> None:
        """Write all of `transitions` or none of them.

        Args:
            transitions: Consecutive transitions, or a buffer to be merged into the other.
            stream: Their stream, in an `EpisodeBuffer`.
            priorities: `[B]` initial priorities, taken like `update_priorities`' errors.
        """
        streams = self._check_stream_(stream)
        if isinstance(transitions, ReplayBuffer):
            if streams:
                raise invalid("stream", "none for a merge, which keeps its episodes", str(streams))
            priorities = self._terms_.check_priorities("extend", priorities, len(transitions))
            self._send_(Write("extend", transitions, len(transitions), None, priorities), None)
            return
        rows: Any = check_many(transitions)
        if not isinstance(rows, list | tuple):  # A generator may reuse its arrays.
            rows = [pickle.loads(self._transport_.pickler.dumps(row)) for row in rows]
        if self._terms_.episodes:
            rows = [check_step("step", step) for step in rows]
        priorities = self._terms_.check_priorities("extend", priorities, len(rows))
        pieces = stack(map(self._take_apart_, rows))
        self._send_(Write("extend", rows, len(rows), streams, priorities), pieces)

    def append_batch(self, columns: Any, streams: Any = None, *, priorities: Any = None) -> None:
        """Write a transition whose every field has a leading axis, as B rows.

        Args:
            columns: The fields, each `[B, ...]`.
            streams: In an `EpisodeBuffer`, the `[B]` streams of the rows, or one for them all.
                By default row i goes on stream i.
            priorities: `[B]` initial priorities, taken like `update_priorities`' errors.
        """
        if streams is not None:
            self._terms_.require_episodes("streams")
        if self._terms_.episodes:
            columns = check_step("steps", columns)
            rows = count_rows("terminated", columns.terminated)
            if columns.truncated is False:
                columns = columns._replace(truncated=np.zeros(rows, bool))
            if streams is None:
                self._rehearsal_.check_one_step_an_env(columns, rows)
            streams = _check_streams(streams, rows)
        pieces = self._take_apart_(columns, batch=True)
        lengths = {part.shape[:1] for part in pieces[1]} if pieces else set()
        if len(lengths) == 1 and not lengths & {(), (0,)}:
            ((rows,),) = lengths
        else:  # The rehearsal will say what is wrong, if anything is.
            pieces = None
            rows = rows if self._terms_.episodes else self._terms_.count_rows(columns)
        priorities = self._terms_.check_priorities("append_batch", priorities, rows)
        self._send_(Write("append_batch", columns, rows, streams, priorities), pieces)

    def append_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        *,
        terminated: bool,
        extras: Any = None,
        priorities: Any = None,
    ) -> None:
        """Write a whole episode to an `EpisodeBuffer`. Open episodes stay open.

        Args:
            observations: T + 1 of them, as a list or with a leading axis on every field.
            actions: T of them, likewise.
            rewards: T of them.
            terminated: Whether the last step is terminated. If not, it is truncated.
            extras: T of them, or None.
            priorities: `[T]` initial priorities, taken like `update_priorities`' errors.
        """
        self._terms_.require_episodes("append_episode")
        rows, terminated = count_rows("rewards", rewards), check_flag("terminated", terminated)
        episode = {"observations": observations, "actions": actions, "rewards": rewards}
        episode |= {"terminated": terminated, "extras": extras}
        priorities = self._terms_.check_priorities("append_episode", priorities, rows)
        self._send_(Write("append_episode", episode, rows, None, priorities), None)

    def end_episode(self, stream: int = 0) -> None:
        """Make the next step on `stream` the first of a new episode."""
        self._terms_.require_episodes("end_episode")
        self._send_(Write("end_episode", None, 0, self._check_stream_(stream)), None)

    def flush(self) -> None:
        """Wait until every write so far is stored."""
        with self._lock_:
            self._transport_.flush()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._terms_, copy.copy(self._transport_))

    def _check_stream_(self, stream: int) -> int | None:
        if type(stream) is not int or not 0 <= stream < 2**62:
            stream = check_count("stream", stream, 0)
        if stream:
            self._terms_.require_episodes("stream")
        return stream if self._terms_.episodes else None

    def _take_apart_(self, nest: Any, batch: bool = False) -> Pieces | None:
        if self._terms_.overridden or self._terms_.object_paths:
            return None  # The buffer may want the very objects, and not their numbers.
        return take_apart(nest, batch)

    def _send_(self, write: Write, pieces: Pieces | None) -> None:
        """Check and deliver `write`. If it has only numbers, `pieces` are those of its data."""
        if pieces is None:
            packed, unusual = None, self._rehearsal_.check(write)
        else:
            form, parts = pieces
            key = write.method, write.priorities is None, form
            layout, unusual = self._layouts_.get(key), False
            if layout is None:  # Else the checks that this form has passed before still hold.
                unusual = self._rehearsal_.check(write)
                if len(self._layouts_) < _MAX_LAYOUTS and (layout := Layout.of(write, parts)):
                    self._layouts_[key] = layout
            packed = layout.pack(write, parts) if layout else None
        with self._lock_:
            self._transport_.send(write, packed, unusual)


def _check_streams(streams: Any, rows: int) -> Any:
    if streams is None:
        return np.arange(rows)
    if np.ndim(streams) == 0:
        return np.full(rows, check_count("streams", streams, 0))
    array = check_shape("streams", as_integers("streams", streams), (rows,))
    require("streams", array, array >= 0, "numbers from 0 up")
    return array


def _part_from_the_parent() -> None:
    for writer in list(_alive):
        _inherited.append(writer._transport_)
        Writer.__init__(writer, writer._terms_, copy.copy(writer._transport_))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_part_from_the_parent)
