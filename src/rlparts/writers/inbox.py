"""`Inbox`: feeds an ordinary buffer from other processes of this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import attrs

from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.contents import Batch
from rlparts.replay.joining import rows_needed
from rlparts.replay.samplers import Sampler
from rlparts.validation import ValidationError, check_count, check_instance, checked, invalid
from rlparts.writers.ratio import Counts, Deadline, Paced, Ratio, ratio_for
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
        timeout: The longest wait without progress, here and in writers. It can be assigned.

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
    _first_id_: int = attrs.field(init=False)  # The buffer's next id when the inbox opened.
    _close_at_exit_: Any = attrs.field(init=False)
    _wanted_: int = attrs.field(init=False, default=0)  # Drawable rows that the last batch needed.

    def _assemble_(self) -> None:
        if os.name != "posix":
            raise invalid("Inbox", "a Unix, such as Linux", os.name, "Use WSL or ShardedReplay.")
        from multiprocessing.util import Finalize

        from rlparts.writers.server import Server  # Sockets are slow to import.

        object.__setattr__(self, "sampler", self.buffer.sampler)
        self._ratio_ = ratio_for(self, len(self.buffer), self.buffer.capacity)
        self._first_id_ = self.buffer.stored_ids().stop
        self._server_ = Server(self.buffer, self._rows_allowed_)
        self._server_.start()
        # Unlike `atexit`, this runs before child processes are joined, and in a child too.
        self._close_at_exit_ = Finalize(None, self.close, exitpriority=0)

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
            TimeoutError: There was no progress for `timeout` seconds. The call can be made again.
        """
        batch_size, server = check_count("batch_size", batch_size), self._server_
        self._require_owner_()
        wanted = rows_needed(self.sampler, batch_size, self.buffer.capacity)
        with server.lock:
            self._wanted_ = wanted
            self._wait_for_rows_(batch_size)
            batch = self.buffer.sample_batch(batch_size)
            server.sampled += batch_size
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
            RuntimeError: It came inside another call of the inbox or the buffer.
        """
        self._require_owner_()
        server, deadline = self._server_, Deadline(self.timeout)
        server.require_unblocked("flush")
        with server.lock:
            ticket = server.wake()
            while True:
                self._raise_refusal_()
                self._require_open_()
                if server.has_served(ticket):
                    return
                if deadline.has_passed(server.stores):
                    raise deadline.error("the buffer", server.inserted, server.writers)
                server.changed.wait(min(self.timeout, _LOOK_AGAIN_SECONDS))

    def close(self) -> None:
        """Store all that was written, end the writers' open episodes, and stop the thread.

        Writers raise from then on. In a forked copy of the inbox this does nothing.

        Raises:
            ValidationError: The buffer has refused a write.
            RuntimeError: It came inside another call of the inbox or the buffer.
        """
        if os.getpid() != self._pid_:
            return
        self._server_.require_unblocked("close")
        self._server_.stop()
        self._close_at_exit_.cancel()
        from rlparts.writers.sender import hang_up  # Only now is there surely a free descriptor.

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
        server, starved = self._server_, self.buffer.count_drawable() < self._wanted_
        ids = self.buffer.stored_ids()
        others = max(0, ids.stop - self._first_id_ - server.inserted)
        return Counts(len(ids), server.inserted, server.sampled, starved, server.writers, others)

    def _wait_for_rows_(self, batch_size: int) -> None:
        """The caller holds the server's lock."""
        deadline = None
        while True:
            self._raise_refusal_()
            self._require_open_()
            counts = self._counts_()
            if self._ratio_.batches_allowed(counts, batch_size) >= 1:
                return
            deadline = deadline or Deadline(self.timeout)
            if deadline.has_passed(counts.progress()):
                raise self._ratio_.timed_out(deadline, f"rows for a batch of {batch_size}", counts)
            self._let_writers_on_()
            self._server_.changed.wait(min(self.timeout, _LOOK_AGAIN_SECONDS))

    def _rows_allowed_(self) -> float:
        return self._ratio_.rows_allowed(self._counts_())

    def _let_writers_on_(self) -> None:
        if self._server_.writers_wait:
            self._server_.publish()
            if self._rows_allowed_() > 0:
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
