"""A writer's transport to one shard."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from rlparts.integrations.ray.cluster import (
    Cluster,
    Unanswered,
    connected,
    fetch,
    new_token,
    when_collected,
)
from rlparts.integrations.ray.shard import Status, Ticket, ray
from rlparts.validation import ValidationError
from rlparts.writers.forms import is_tensor
from rlparts.writers.layout import Packed
from rlparts.writers.write import Portable, Write

_INLINE_BYTES = 100_000  # Ray sends less than this with the call, and more through its store.


class CloudPortable(Portable, ray.cloudpickle.CloudPickler):  # type: ignore[misc]
    """Also pickles the classes that a shard cannot import, as Ray does."""

    def reducer_override(self, value: Any) -> Any:
        """Give pickle the recipe for a tensor, a class or a function."""
        kind = Portable if is_tensor(value) else ray.cloudpickle.CloudPickler
        return kind.reducer_override(self, value)


class _Pending(NamedTuple):
    number: int
    payload: Any  # Kept, since the shard may ask for it again.
    reply: Any


class Sender:
    """Numbers its writes, and keeps each until the shard has stored it in its turn."""

    pickler: type[Portable] = CloudPortable

    def __init__(self, cluster: Cluster, shard: int, max_pending: int, timeout: float) -> None:
        self._cluster, self._shard, self._max_pending = cluster, shard, max_pending
        self.timeout, self._name = timeout, new_token()
        self._pending: deque[_Pending] = deque()
        self._sent, self._rows_allowed = 0, 0.0 if cluster.ratio.samples_per_insert else math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return Sender, (self._cluster, self._shard, self._max_pending, self.timeout)

    def send(self, write: Write, packed: Packed | None, unusual: bool) -> None:
        """Send a copy of `write`, once few enough are under way and the ratio allows it."""
        cluster, memory = self._cluster, list[Any]()
        head = self.pickler.dumps(write, memory.append)
        self._settle(self._max_pending - 1)
        if write.rows and self._rows_allowed <= 0:
            allowed, wanted = cluster.ratio.rows_allowed, "the learner to catch up"
            statuses = cluster.wait(self._survey, allowed, wanted, self.timeout)
            self._rows_allowed = allowed(cluster.counts(statuses))
        arrays = [np.frombuffer(part.raw(), np.uint8) for part in memory]
        if len(head) + sum(map(len, arrays)) < _INLINE_BYTES:
            payload = head, [array.tobytes() for array in arrays]
        else:
            payload = connected().put((head, arrays))
        if not self._sent:
            when_collected(self, cluster.call, self._shard, "release", str(self._name))
        # Counted first: after Ctrl-C a number may be skipped, but none may name two writes.
        self._sent, self._rows_allowed = self._sent + 1, self._rows_allowed - write.rows
        self._pending.append(self._post(self._sent - 1, payload))

    def flush(self) -> None:
        """Wait until every write so far is stored, and raise what the shard has refused."""
        self._settle(0)

    def _post(self, number: int, payload: Any) -> _Pending:
        oldest = self._pending[0].number if self._pending else number
        ticket = Ticket(str(self._name), number, oldest)
        reply = self._cluster.call(self._shard, "write", ticket, payload, token=self._name + number)
        return _Pending(number, payload, reply)

    def _settle(self, keep: int) -> None:
        """Deal with the replies that are in, and wait for more until only `keep` are missing."""
        while self._pending:
            due = len(self._pending) > keep
            if not due and not connected().wait([self._pending[0].reply], timeout=0)[0]:
                return
            try:
                stored = fetch(self._pending[0].reply, self.timeout)
            except Unanswered:
                raise
            except Exception as error:
                if not due:  # Which call raises should not depend on timing.
                    return
                place = f"(In the write {len(self._pending)} before this call.)"
                self._pending.popleft()
                if isinstance(error.__cause__, ray.exceptions.RayTaskError):
                    told = self._cluster.call(self._shard, "forget_refusals", str(self._name))
                    fetch(told, self.timeout)
                if type(error) in (ValidationError, RuntimeError):
                    raise type(error)(f"{error} {place}") from error
                raise
            if stored:
                self._pending.popleft()
            else:
                self._pending = deque(self._post(p.number, p.payload) for p in self._pending)

    def _survey(self) -> list[Status]:
        shards = range(len(self._cluster.actors))
        return list(fetch([self._cluster.call(shard, "status") for shard in shards], self.timeout))
