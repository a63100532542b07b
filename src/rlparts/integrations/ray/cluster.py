"""The shards of one run, as the learner and its writers call them."""

import contextlib
import os
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlparts.integrations.ray.shard import Status, ray
from rlparts.replay.joining import route
from rlparts.validation import Array, ValidationError
from rlparts.writers.pacing import POLL_SECONDS, Counts, Deadline, Ratio
from rlparts.writers.write import Form, Write, WritePickler, is_tensor
from rlparts.writers.writer import Sender

_INLINE_BYTES = 100_000  # Ray sends less than this with the call, and more through its store.

_forked_from_ray: list[bool] = []  # For each fork that led to this process.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forked_from_ray.append(ray.is_initialized()))


class Unanswered(TimeoutError):
    """A call to a shard is still under way."""


def connected() -> Any:
    """Return the `ray` module, if it is connected. Else it would start a cluster of its own."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not initialised. Connect to your cluster with ray.init first.")
    if any(_forked_from_ray):
        raise RuntimeError("Ray does not work in a forked process. Use a Ray task, or an Inbox.")
    return ray


def _new_token() -> int:
    """A number that names one call, with room above it for those of a writer's later calls."""
    return uuid.uuid4().int >> 66


def fetch(replies: Any, timeout: float) -> Any:
    """Wait for one reply or a list of them. An error is raised as the shard raised it."""
    try:
        return connected().get(replies, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.GetTimeoutError as error:
        raise Unanswered(f"Waited {timeout} s for a shard to answer.") from error
    except ray.exceptions.RayActorError as error:
        cause = "it was closed, its creator ended, or it died with no checkpoint_dir"
        raise RuntimeError(f"A shard is gone: {cause}.") from error


def when_collected(copy: object, last_call: Callable[..., Any], *arguments: Any) -> None:
    """Make a last call for `copy` once it is dropped, as a task's arguments are at its end."""

    def call() -> None:
        with contextlib.suppress(RuntimeError, Unanswered):  # The shards may have gone first.
            last_call(*arguments)

    weakref.finalize(copy, call).atexit = False  # By then Ray may be half shut down.


class Cluster(NamedTuple):
    """The actors, and the rules that all their callers share."""

    actors: tuple[Any, ...]
    in_parts: bool = True
    ratio: Ratio = Ratio(1, None, 1, 0)
    closed: bool = False

    def call(
        self, shard: int, method: str, *arguments: Any, token: int = 0, results: int = 1
    ) -> Any:
        """Start a method of a shard. Return its reply, or a list of them for several `results`."""
        connected()
        if self.closed:
            raise RuntimeError("This ShardedReplay is closed.")
        call = self.actors[shard].call
        call = call if results == 1 else call.options(num_returns=results)
        return call.remote(token or _new_token(), method, *arguments)

    def survey(
        self,
        timeout: float,
        updates: list[tuple[Array, Array]] | None = None,
        sampler_state: bytes = b"",
        needed: int = 0,
    ) -> list[Status]:
        """Ask every shard how it stands. `updates` of priorities go along, and are emptied."""
        by_shard = {}
        if updates:
            ids, errors = map(np.concatenate, zip(*updates, strict=True))
            updates.clear()
            for shard, rows, serials in route(ids, len(self.actors)):
                by_shard[shard] = serials, errors[rows]
        replies = [
            self.call(shard, "sync", sampler_state, needed, by_shard.get(shard))
            for shard in range(len(self.actors))
        ]
        return list(fetch(replies, timeout))

    def watch(
        self, survey: Callable[[], list[Status]], deadline: Deadline
    ) -> Iterator[tuple[list[Status], Counts]]:
        """Yield one `survey` after another, with its sums. The pauses between them grow."""
        pause = 0.001
        while True:
            statuses = survey()
            drawable = (sum if self.in_parts else max)(status.drawable for status in statuses)
            counts = Counts(
                stored=sum(status.rows for status in statuses),
                inserted=sum(status.inserted for status in statuses),
                sampled=sum(status.sampled for status in statuses),
                starved=drawable < max(status.needed for status in statuses),
                writers=sum(status.writers for status in statuses),
            )
            yield statuses, counts
            self.ratio.check_progress(deadline, counts)
            pause = min(2 * pause, POLL_SECONDS)
            time.sleep(pause)


class _CloudPickler(WritePickler, ray.cloudpickle.CloudPickler):  # type: ignore[misc]
    """Also pickles the classes that a shard cannot import, as Ray does."""

    def reducer_override(self, value: Any) -> Any:
        """Return the recipe for a tensor, a class or a function."""
        kind = WritePickler if is_tensor(value) else ray.cloudpickle.CloudPickler
        return kind.reducer_override(self, value)


class _Pending(NamedTuple):
    number: int
    payload: Any  # Kept, since the shard may ask for it again.
    reply: Any


class ShardSender(Sender):
    """Numbers a writer's writes, and keeps each until the shard has stored it in its turn.

    Its address is the cluster, the shard's index and `max_pending`.
    """

    pickler = _CloudPickler

    def __init__(self, address: tuple[Cluster, int, int], timeout: float) -> None:
        self._cluster, self._shard, self._max_pending = address
        self._token = _new_token()
        self._name = str(self._token)
        self._pending: deque[_Pending] = deque()
        self._sent = 0
        self._rows_allowed = 0.0
        when_collected(self, self._cluster.call, self._shard, "release", self._name)

    def send(
        self, write: Write, is_new: bool, form: Form | None, fields: list[Array], timeout: float
    ) -> None:
        """Send a pickle of `write`, once few enough are under way and the ratio allows it."""
        cluster = self._cluster
        memory: list[Any] = []
        head = self.pickler.dumps(write, memory.append)
        self._settle(self._max_pending - 1, timeout)
        if cluster.ratio.samples_per_insert and write.rows and self._rows_allowed <= 0:
            deadline = Deadline(timeout, "the learner to catch up")
            for _, counts in cluster.watch(partial(cluster.survey, timeout), deadline):
                self._rows_allowed = cluster.ratio.rows_allowed(counts)
                if self._rows_allowed > 0:
                    break
        arrays = [np.frombuffer(part.raw(), np.uint8) for part in memory]
        if len(head) + sum(map(len, arrays)) < _INLINE_BYTES:
            payload = head, [array.tobytes() for array in arrays]
        else:
            payload = connected().put((head, arrays))
        # Counted first: after Ctrl-C a number may be skipped, but none may name two writes.
        self._sent += 1
        self._rows_allowed -= write.rows
        self._pending.append(self._post(self._sent, payload))

    def flush(self, timeout: float) -> None:
        """Wait until every write so far is stored, and raise what the shard has refused."""
        self._settle(0, timeout)

    def _post(self, number: int, payload: Any) -> _Pending:
        oldest = self._pending[0].number if self._pending else number
        reply = self._cluster.call(
            self._shard, "write", self._name, number, oldest, payload, token=self._token + number
        )
        return _Pending(number, payload, reply)

    def _settle(self, keep: int, timeout: float) -> None:
        """Deal with the replies that are in, and wait for more until only `keep` are missing."""
        while self._pending:
            due = len(self._pending) > keep
            if not due and not connected().wait([self._pending[0].reply], timeout=0)[0]:
                return
            try:
                stored = fetch(self._pending[0].reply, timeout)
            except Unanswered:
                raise
            except Exception as error:
                if not due:  # Which call raises should not depend on timing.
                    return
                place = f"(In the write {len(self._pending)} before this call.)"
                self._pending.popleft()
                if isinstance(error.__cause__, ray.exceptions.RayTaskError):
                    fetch(self._cluster.call(self._shard, "forget_refusals", self._name), timeout)
                if type(error) in (ValidationError, RuntimeError):
                    raise type(error)(f"{error} {place}") from error
                raise
            if stored:
                self._pending.popleft()
            else:
                self._pending = deque(self._post(p.number, p.payload) for p in self._pending)
