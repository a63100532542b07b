"""`Writer`: an actor process's way into one shard."""

from __future__ import annotations

import copy
import uuid
from collections import deque
from typing import TYPE_CHECKING, Any

from rlparts.integrations.ray.columns import portable
from rlparts.integrations.ray.shard import Unanswered
from rlparts.validation import ValidationError, as_integers, check_count, check_flag, check_shape

if TYPE_CHECKING:
    from rlparts.integrations.ray.replay import ShardedReplay


class Writer:
    """Sends batches to one shard without waiting for each. Every copy has streams of its own.

    A write that the shard refuses raises from a later call, `flush` at the latest.
    """

    def __init__(self, replay: ShardedReplay, shard: int) -> None:
        self._replay, self._shard, self._name = copy.copy(replay), shard, uuid.uuid4().hex
        self._pending: deque[Any] = deque()
        self._sent, self._allowance = 0, 0.0

    @property
    def timeout(self) -> float:
        return self._replay.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._replay.timeout = seconds

    def append_batch(self, columns: Any, streams: Any = None, *, priorities: Any = None) -> None:
        """As the buffer's own. `priorities` are taken as `update_priorities` takes errors."""
        columns, rows = portable(columns)
        if streams is not None:
            streams = check_shape("streams", as_integers("streams", streams), (rows,))
        arguments = {"columns": columns, "rows": rows, "streams": streams}
        self._send("append_batch", arguments, rows, priorities)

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
        """As `EpisodeBuffer.append_episode`."""
        episode = {"rewards": rewards, "observations": observations, "actions": actions}
        episode, rows = portable(episode | {"extras": extras})
        episode["terminated"] = check_flag("terminated", terminated)
        self._send("append_episode", episode, rows, priorities)

    def end_episode(self, stream: int = 0) -> None:
        """Make the next step on `stream` the first of a new episode."""
        self._send("end_episode", {"stream": check_count("stream", stream, 0)}, 0, None)

    def flush(self) -> None:
        """Wait until every write so far is stored."""
        self._drain(0)

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._replay, self._shard)

    def _send(self, method: str, arguments: dict[str, Any], rows: int, priorities: Any) -> None:
        replay = self._replay
        with replay._local.lock:
            if priorities is not None:
                priorities = replay._check_errors("priorities", priorities, rows)
            self._drain(replay.max_pending - 1)
            if replay.samples_per_insert and rows and self._allowance <= 0:
                self._allowance = replay._wait(self._room, "the learner to catch up")
            ticket = self._name, self._sent, self._sent - len(self._pending)
            reply = replay._call(self._shard, "write", ticket, method, arguments, priorities)
            self._pending.append(reply)
            self._sent, self._allowance = self._sent + 1, self._allowance - rows

    def _room(self) -> float | None:
        """How many rows may be sent before asking again."""
        replay = self._replay
        statuses = replay._survey()
        starved = sum(status.rows for status in statuses) < replay.min_rows
        room = replay.slack - (0 if starved else max(0, replay._lead(statuses)))
        return room if room > 0 else None

    def _drain(self, keep: int) -> None:
        with self._replay._local.lock:
            while len(self._pending) > keep:
                reply = self._pending.popleft()
                try:
                    self._replay._get(reply)
                except (Unanswered, KeyboardInterrupt):
                    self._pending.appendleft(reply)
                    raise
                except ValidationError as error:
                    age = len(self._pending) + 1
                    raise ValidationError(
                        f"{error} (In the write {age} before this call.)"
                    ) from error
