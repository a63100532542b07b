"""`Inbox`: feeds an ordinary buffer from other processes of this machine."""

from __future__ import annotations

import atexit
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import attrs

from rlparts.replay.buffer import Batch, ReplayBuffer
from rlparts.replay.joining import rows_needed
from rlparts.replay.samplers import Sampler
from rlparts.validation import ValidationError, check_count, check_instance, checked, invalid
from rlparts.writers.ratio import Counts, Paced, Ratio, ratio_for
from rlparts.writers.terms import Terms
from rlparts.writers.writer import Writer

if TYPE_CHECKING:
    from rlparts.writers.server import Server

T = TypeVar("T")

_LOOK_AGAIN_SECONDS = 0.05  # Rows that are appended to the buffer directly wake nobody.


@attrs.define(slots=False, eq=False, repr=False)
class Inbox(Paced, Generic[T]):
    """Stores in `buffer` what writers in other processes of this machine send.

    A thread does the storing, from now until `close` or the end of the `with` block. The buffer
    stays an ordinary one, and can be used meanwhile. It needs Linux or another Unix.

    Args:
        buffer: A `ReplayBuffer` or an `EpisodeBuffer`, or an instance of a subclass.
        min_rows: `sample_batch` waits until the buffer holds so many rows.
        samples_per_insert: If given, each row stored beyond `min_rows` earns so many sampled rows.
            `sample_batch` waits while it has drawn more than was earned.
        slack: Under `samples_per_insert`, writers wait while they are so many rows ahead.
        timeout: The seconds that any wait may take, here and in writers. It can be assigned.

    Raises:
        ValidationError: An option is bad, or `min_rows` is more than the buffer can hold.
    """

    buffer: ReplayBuffer[T] = attrs.field(
        **checked(check_instance, "buffer", ReplayBuffer, fixed=True)
    )
    sampler: Sampler = attrs.field(init=False, on_setattr=attrs.setters.frozen)
    _ratio: Ratio = attrs.field(init=False)
    _server: Server = attrs.field(init=False)
    _pid: int = attrs.field(init=False, factory=os.getpid)
    _sampled: int = attrs.field(init=False, default=0)
    _wanted: int = attrs.field(init=False, default=0)  # Drawable rows that the last batch needed.

    def _assemble_(self) -> None:
        from rlparts.writers.server import Server  # Sockets are slow to import.

        if os.name != "posix":
            raise invalid("Inbox", "a Unix, such as Linux", os.name, "Use WSL or ShardedReplay.")
        object.__setattr__(self, "sampler", self.buffer.sampler)
        self._ratio = ratio_for(self, len(self.buffer), self.buffer.capacity)
        self._server = Server(self.buffer, self._rows_allowed)
        self._server.start()
        atexit.register(self.close)

    def __len__(self) -> int:
        """How many rows are stored, once all writes that have returned are."""
        if self._server.running:
            self.flush()
        return len(self.buffer)

    def writer(self, number: int = 0) -> Writer:
        """Give a writer, to be handed to any number of processes under any start method.

        Args:
            number: Has no effect. It picks the shard of a `ShardedReplay`.
        """
        from rlparts.writers.sender import Sender

        check_count("number", number, 0)
        self._require_open()
        return Writer(Terms.of(self.buffer), Sender(self._server.address, self.timeout))

    def sample_batch(self, batch_size: int) -> Batch[Any]:
        """Draw from the buffer, once it has enough rows and `samples_per_insert` allows it.

        Raises:
            ValidationError: The buffer has refused a write, or can never give such a batch.
            TimeoutError: The wait outlasted `timeout`. The call can be made again.
        """
        batch_size, server = check_count("batch_size", batch_size), self._server
        self._require_owner()
        wanted = rows_needed(self.sampler, batch_size, self.buffer.capacity)
        with server.changed:
            self._wanted = wanted
            self._wait(
                lambda: self._ratio.batches_allowed(self._counts(), batch_size) >= 1,
                f"rows for a batch of {batch_size}",
            )
            batch = self.buffer.sample_batch(batch_size)
            self._sampled += batch_size
            self._let_writers_on()
            return batch

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """The buffer's `update_priorities`."""
        self._require_owner()
        return self.buffer.update_priorities(ids, errors)

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """The buffer's `update`."""
        self._require_owner()
        return self.buffer.update(ids, values)

    def flush(self) -> None:
        """Wait until every write that has returned, in any process, is stored.

        Raises:
            ValidationError: The buffer has refused a write.
        """
        self._require_owner()
        with self._server.changed:
            ticket = self._server.wake()
            self._wait(lambda: self._server.has_served(ticket), "the buffer")

    def close(self) -> None:
        """Store all that was written, end the writers' open episodes, and stop the thread.

        Writers raise from then on. In a forked copy of the inbox this does nothing.

        Raises:
            ValidationError: The buffer has refused a write.
        """
        from rlparts.writers.sender import hang_up

        if os.getpid() == self._pid:
            self._server.stop()
            atexit.unregister(self.close)
            hang_up(self._server.address)
            self._raise_refusal()

    def __enter__(self) -> Inbox[T]:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        with contextlib.suppress(Exception) if kind else contextlib.nullcontext():
            self.close()  # A refusal must not hide the error that is under way.

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Inbox stays in its process. Send `inbox.writer()` to the others.")

    def _counts(self) -> Counts:
        starved = self.buffer.count_drawable() < self._wanted
        return Counts(len(self.buffer), self._server.inserted, self._sampled, starved)

    def _wait(self, ready: Callable[[], bool], wanted: str) -> None:
        """The caller holds `changed`."""
        deadline = time.monotonic() + self.timeout
        while True:
            self._raise_refusal()
            self._require_open()
            if ready():
                return
            if (left := deadline - time.monotonic()) <= 0:
                raise self._ratio.timed_out(self.timeout, wanted, self._counts())
            self._let_writers_on()
            self._server.changed.wait(min(left, _LOOK_AGAIN_SECONDS))

    def _rows_allowed(self) -> float:
        return self._ratio.rows_allowed(self._counts())

    def _let_writers_on(self) -> None:
        if self._server.writers_wait and self._rows_allowed() > 0:
            self._server.wake()

    def _raise_refusal(self) -> None:
        error, self._server.error = self._server.error, None
        if isinstance(error, ValidationError):
            raise ValidationError(f"{error} (In a write that the buffer refused.)") from error
        if error is not None:
            raise error

    def _require_open(self) -> None:
        if not self._server.running:
            raise RuntimeError("This Inbox is closed.")

    def _require_owner(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("This is a forked copy of an Inbox. Only its writers work here.")
