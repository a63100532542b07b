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
    _ratio_: Ratio = attrs.field(init=False)
    _server_: Server = attrs.field(init=False)
    _pid_: int = attrs.field(init=False, factory=os.getpid)
    _sampled_: int = attrs.field(init=False, default=0)
    _wanted_: int = attrs.field(init=False, default=0)  # Drawable rows that the last batch needed.

    def _assemble_(self) -> None:
        from rlparts.writers.server import Server  # Sockets are slow to import.

        if os.name != "posix":
            raise invalid("Inbox", "a Unix, such as Linux", os.name, "Use WSL or ShardedReplay.")
        object.__setattr__(self, "sampler", self.buffer.sampler)
        self._ratio_ = ratio_for(self, len(self.buffer), self.buffer.capacity)
        self._server_ = Server(self.buffer, self._rows_allowed_)
        self._server_.start()
        atexit.register(self.close)

    def __len__(self) -> int:
        """How many rows are stored, once all writes that have returned are."""
        if self._server_.running:
            self.flush()
        return len(self.buffer)

    def writer(self, number: int = 0) -> Writer:
        """Give a writer, to be handed to any number of processes under any start method.

        Args:
            number: Has no effect. It picks the shard of a `ShardedReplay`.
        """
        from rlparts.writers.sender import Sender

        check_count("number", number, 0)
        self._require_open_()
        return Writer(Terms.of(self.buffer), Sender(self._server_.address, self.timeout))

    def sample_batch(self, batch_size: int) -> Batch[Any]:
        """Draw from the buffer, once it has enough rows and `samples_per_insert` allows it.

        Raises:
            ValidationError: The buffer has refused a write, or can never give such a batch.
            TimeoutError: The wait outlasted `timeout`. The call can be made again.
        """
        batch_size, server = check_count("batch_size", batch_size), self._server_
        self._require_owner_()
        wanted = rows_needed(self.sampler, batch_size, self.buffer.capacity)
        with server.changed:
            self._wanted_ = wanted
            self._wait_(
                lambda: self._ratio_.batches_allowed(self._counts_(), batch_size) >= 1,
                f"rows for a batch of {batch_size}",
            )
            batch = self.buffer.sample_batch(batch_size)
            self._sampled_ += batch_size
            self._let_writers_on_()
            return batch

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """The buffer's `update_priorities`."""
        self._require_owner_()
        return self.buffer.update_priorities(ids, errors)

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """The buffer's `update`."""
        self._require_owner_()
        return self.buffer.update(ids, values)

    def flush(self) -> None:
        """Wait until every write that has returned, in any process, is stored.

        Raises:
            ValidationError: The buffer has refused a write.
        """
        self._require_owner_()
        with self._server_.changed:
            ticket = self._server_.wake()
            self._wait_(lambda: self._server_.has_served(ticket), "the buffer")

    def close(self) -> None:
        """Store all that was written, end the writers' open episodes, and stop the thread.

        Writers raise from then on. In a forked copy of the inbox this does nothing.

        Raises:
            ValidationError: The buffer has refused a write.
        """
        from rlparts.writers.sender import hang_up

        if os.getpid() == self._pid_:
            self._server_.stop()
            atexit.unregister(self.close)
            hang_up(self._server_.address)
            self._raise_refusal_()

    def __enter__(self) -> Inbox[T]:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        with contextlib.suppress(Exception) if kind else contextlib.nullcontext():
            self.close()  # A refusal must not hide the error that is under way.

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Inbox stays in its process. Send `inbox.writer()` to the others.")

    def _counts_(self) -> Counts:
        starved = self.buffer.count_drawable() < self._wanted_
        return Counts(len(self.buffer), self._server_.inserted, self._sampled_, starved)

    def _wait_(self, ready: Callable[[], bool], wanted: str) -> None:
        """The caller holds `changed`."""
        deadline = time.monotonic() + self.timeout
        while True:
            self._raise_refusal_()
            self._require_open_()
            if ready():
                return
            if (left := deadline - time.monotonic()) <= 0:
                raise self._ratio_.timed_out(self.timeout, wanted, self._counts_())
            self._let_writers_on_()
            self._server_.changed.wait(min(left, _LOOK_AGAIN_SECONDS))

    def _rows_allowed_(self) -> float:
        return self._ratio_.rows_allowed(self._counts_())

    def _let_writers_on_(self) -> None:
        if self._server_.writers_wait and self._rows_allowed_() > 0:
            self._server_.wake()

    def _raise_refusal_(self) -> None:
        error, self._server_.error = self._server_.error, None
        if isinstance(error, ValidationError):
            raise ValidationError(f"{error} (In a write that the buffer refused.)") from error
        if error is not None:
            raise error

    def _require_open_(self) -> None:
        if not self._server_.running:
            raise RuntimeError("This Inbox is closed.")

    def _require_owner_(self) -> None:
        if os.getpid() != self._pid_:
            raise RuntimeError("This is a forked copy of an Inbox. Only its writers work here.")
