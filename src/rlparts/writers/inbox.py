"""`Inbox`: feeds an ordinary buffer from other processes of this machine, by a thread."""

import errno
import importlib
import mmap
import os
import select
import shutil
import socket
import tempfile
import threading
import traceback
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize
from typing import Any, Generic, NoReturn, TypeVar

import attrs

from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.contents import Batch
from rlparts.replay.joining import rows_needed
from rlparts.replay.samplers import Sampler
from rlparts.validation import ValidationError, check_count, check_instance, checked, invalid
from rlparts.writers.connection import (
    PROGRESS,
    PROGRESS_SUFFIX,
    InboxSender,
    WriterConnection,
    no_forks,
    not_inherited,
)
from rlparts.writers.pacing import POLL_SECONDS, Counts, Deadline, Paced, Ratio
from rlparts.writers.write import WriteReceiver
from rlparts.writers.writer import BufferInfo, Writer, disconnect

T = TypeVar("T")

_FIRST_STREAM = 2**14  # Those below are left to whoever appends to the buffer directly.
_LONGEST_DIRECTORY = 80  # In bytes. The path of a socket can have only 103.

# After a round with little to store the thread naps, unless a writer asks for something. Rows then
# come in larger batches, and the learner is interrupted less often.
_NAP_MILLISECONDS = 1
_LITTLE_BYTES = 2**18


@attrs.define(slots=False, eq=False, repr=False)
class Inbox(Paced, Generic[T]):
    """Stores in `buffer` what writers in other processes of this machine send.

    A thread does the storing, from now until `close` or the end of the `with` block. The buffer
    stays an ordinary one, and can be used meanwhile. It needs Linux or another Unix. An inbox that
    the main thread opened closes when that thread ends, at the latest.

    Each writer that has written holds four file descriptors in its own process, three in this one,
    and a page of shared memory. The page has 4 MiB, or up to eight times the size of a write of
    more than 2 MiB. If this process runs out of descriptors, those writers go on, unless a write
    needs a page of another size. Closing leaves no file, thread or descriptor behind. If this
    process is killed, the first of those writers to notice removes the socket's directory.

    Transitions of numbers and arrays travel as bare bytes, and many are stored in one call. All
    else is pickled. So is every `append_episode`, and every write to a buffer that overrides a call
    for writing or whose `spec` pins a field to `object`.

    After a write whose fields, shapes or dtypes are new to it, a writer's next call waits for the
    buffer's verdict. A refusal that depends on the values, such as an overflow of a pinned dtype,
    comes from its first call after the inbox has reached that write. If this process is killed, a
    writer's next call raises, or in a burst of writes the first call after 50 microseconds.

    Args:
        buffer: A `ReplayBuffer` or an `EpisodeBuffer`, or an instance of a subclass.
        min_rows: `sample_batch` waits until the buffer holds this many rows.
        samples_per_insert: If given, each row stored beyond `min_rows` earns this many sampled
            rows. `sample_batch` waits while it has drawn more than was earned.
        slack: Under `samples_per_insert`, writers wait while they are this many rows ahead.
        timeout: The longest wait without progress, in seconds. It can be assigned. A new writer
            starts with it. The `TimeoutError` says how many rows have come and how many writers
            are alive, where a writer counts from its first write.

    Attributes:
        sampler: The buffer's own.

    Raises:
        ValidationError: An option is bad, or `min_rows` is more than the buffer can hold.
    """

    buffer: ReplayBuffer[T] = attrs.field(
        **checked(check_instance, "buffer", ReplayBuffer, fixed=True)
    )
    sampler: Sampler = attrs.field(init=False, on_setattr=attrs.setters.frozen)

    def _assemble_(self) -> None:
        if os.name != "posix":
            raise invalid("Inbox", "a Unix, such as Linux", os.name, "Use WSL or ShardedReplay.")
        object.__setattr__(self, "sampler", self.buffer.sampler)
        ratio = self._new_ratio_(len(self.buffer), self.buffer.capacity)
        self._server_ = _Server(self.buffer, ratio)
        # Unlike `atexit`, this runs before child processes are joined, and in a child too.
        self._close_at_exit_ = Finalize(None, self.close, exitpriority=0)

    def __len__(self) -> int:
        """How many rows are stored, once all writes that have returned are."""
        if self._server_.running:
            self.flush()
        return len(self.buffer)

    def writer(self, number: int = 0) -> Writer:
        """Return a writer, to be handed to any number of processes under any start method.

        Args:
            number: Has no effect. It picks the shard of a `ShardedReplay`.
        """
        check_count("number", number, 0)
        self._server_.require_open()
        return Writer(BufferInfo(self.buffer), InboxSender, self._server_.address, self.timeout)

    def sample_batch(self, batch_size: int) -> Batch[Any]:
        """Draw from the buffer, once it has enough rows and `samples_per_insert` allows it.

        Raises:
            ValidationError: The buffer has refused a write, or can never give such a batch.
            TimeoutError: There was no progress for `timeout` seconds. The call can be made again.
        """
        batch_size = check_count("batch_size", batch_size)
        self._require_owner_()
        return self._server_.sample_batch(batch_size, self.timeout)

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
        self._server_.flush(self.timeout)

    def close(self) -> None:
        """Store all that was written, end the writers' open episodes, and stop the thread.

        Writers raise from then on. In a forked copy of the inbox this does nothing.

        Raises:
            ValidationError: The buffer has refused a write.
            RuntimeError: It came inside another call of the inbox or the buffer.
        """
        if os.getpid() == self._server_.pid:
            self._server_.stop()
            self._close_at_exit_.cancel()
            disconnect(self._server_.address)
            self._server_.raise_refusal()

    def __enter__(self) -> "Inbox[T]":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        try:
            self.close()
        except Exception:
            if kind is None:  # A refusal must not hide the error that is under way.
                raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Inbox stays in its process. Send `inbox.writer()` to the others.")

    def _require_owner_(self) -> None:
        if os.getpid() != self._server_.pid:
            raise RuntimeError("This is a forked copy of an Inbox. Only its writers work here.")


class _Server:
    """An inbox's thread, and the learner's waits for it. The two share the counts under `_lock`.

    Attributes:
        address: The path of its socket, in a directory that only this user can enter.
        pid: The process in which the thread runs.
        running: False once the thread has stored the last write and cleaned up.
    """

    def __init__(self, buffer: ReplayBuffer[Any], ratio: Ratio) -> None:
        self.pid = os.getpid()
        self.running = True
        self._buffer = buffer
        self._ratio = ratio
        self._receiver = WriteReceiver(buffer, _FIRST_STREAM)
        self._connections: list[WriterConnection] = []
        self._lock = threading.RLock()  # Ctrl-C can come inside a condition's own `with`.
        self._round_ended = threading.Condition(self._lock)
        self._error: BaseException | None = None  # The first that has not been raised yet.
        self._first_id = buffer.stored_ids().stop
        self._stores = self._sampled = self._inserted = 0  # See `PROGRESS`.
        self._needed = 0  # The drawable rows that the last batch needed.
        self._wakes = self._wakes_served = 0
        self._stopping = self._writers_wait = False
        self._open_files()
        self._thread = threading.Thread(target=self._run, name="rlparts inbox", daemon=True)
        self._thread.start()
        if threading.current_thread() is threading.main_thread():
            _stop_with_the_main_thread(self)

    def _open_files(self) -> None:
        with ExitStack() as files, no_forks:
            too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_DIRECTORY
            directory = tempfile.mkdtemp(prefix="rlparts-", dir="/tmp" if too_long else None)
            files.callback(shutil.rmtree, directory, ignore_errors=True)
            sockets = socket.socket(socket.AF_UNIX), *socket.socketpair()
            for each in sockets:
                files.enter_context(not_inherited(each)).setblocking(False)
            self._listener, self._wake_reader, self._wake_writer = sockets
            self.address = os.path.join(directory, "inbox")
            self._listener.bind(self.address)
            self._listener.listen(socket.SOMAXCONN)
            with open(self.address + PROGRESS_SUFFIX, "w+b", buffering=0) as file:
                file.write(bytes(PROGRESS.size))
                self._progress = files.enter_context(mmap.mmap(file.fileno(), 0))
            # Closed to make room for a writer, only to tell it that there is no room.
            self._spare = not_inherited(socket.socket(socket.AF_UNIX))
            files.callback(lambda: self._spare.close())
            self._files = files.pop_all()

    # What the learner calls

    def sample_batch(self, batch_size: int, timeout: float) -> Batch[Any]:
        """Wait until there are enough rows and the ratio allows a batch, and draw it."""
        needed = rows_needed(self._buffer.sampler, batch_size, self._buffer.capacity)
        deadline = None
        with self._lock:
            self._needed = needed
            while True:
                self.raise_refusal()
                self.require_open()
                counts = self._counts()
                if self._ratio.batches_allowed(counts, batch_size) > 0:
                    break
                deadline = deadline or Deadline(timeout, f"rows for a batch of {batch_size}")
                self._ratio.check_progress(deadline, counts)
                self._let_writers_on()
                self._round_ended.wait(min(timeout, POLL_SECONDS))  # Direct appends wake nobody.
            batch = self._buffer.sample_batch(batch_size)
            self._sampled += batch_size
            self._let_writers_on()
            return batch

    def flush(self, timeout: float) -> None:
        """Wait for the end of a round that begins after this call."""
        self._require_unblocked("flush")
        deadline = Deadline(timeout, "the buffer")
        with self._lock:
            self._wake()
            wakes = self._wakes
            while True:
                self.raise_refusal()
                self.require_open()
                if self._wakes_served >= wakes:
                    return
                deadline.check(self._stores, self._inserted, len(self._connections))
                self._round_ended.wait(min(timeout, POLL_SECONDS))

    def stop(self) -> None:
        """Store all that was committed, hang up on every writer, and wait for the thread to end."""
        self._require_unblocked("close")
        self._stopping = True
        self._wake()
        self._thread.join()

    def raise_refusal(self) -> None:
        """Raise, once, the first error that the thread has met."""
        error, self._error = self._error, None
        if isinstance(error, ValidationError):
            raise ValidationError(f"{error} (In a write that the buffer refused.)") from error
        if error is not None:
            raise error

    def require_open(self) -> None:
        if not self.running:
            raise RuntimeError("This Inbox is closed.")

    def _require_unblocked(self, call: str) -> None:
        """Refuse a call that would wait for the thread while it holds a lock that that needs."""
        locks: list[Any] = [self._lock, self._buffer._lock_, no_forks]
        if self.running and any(hasattr(lock, "_is_owned") and lock._is_owned() for lock in locks):
            raise RuntimeError(
                f"`{call}` cannot work inside another call of the inbox or its buffer, as in a"
                " signal handler. Call `buffer.save` alone there, or set a flag for your loop."
            )

    def _counts(self) -> Counts:
        starved = self._buffer.count_drawable() < self._needed
        ids = self._buffer.stored_ids()
        others = max(0, ids.stop - self._first_id - self._inserted)
        writers = len(self._connections)
        return Counts(len(ids), self._inserted, self._sampled, starved, writers, others)

    def _let_writers_on(self) -> None:
        if self._writers_wait:
            self._publish_progress()
            if self._ratio.rows_allowed(self._counts()) > 0:
                self._wake()

    def _wake(self) -> None:
        """Have the thread begin a round that looks at every writer."""
        with self._lock:
            self._wakes += 1
            if self.running:
                with suppress(BlockingIOError):  # The thread has yet to read earlier wakes.
                    self._wake_writer.send(b"\0")

    # What the thread does

    def _run(self) -> None:
        try:
            while not self._stopping:
                if self._round(self._wait(for_commits=True)) < _LITTLE_BYTES:
                    self._wait(for_commits=False)
        except BaseException as error:
            self._report(error)
        for connection in self._connections:
            try:
                connection.close()
            except BaseException as error:
                self._report(error)
        with self._lock:
            self.running = self._writers_wait = False
            self._connections.clear()
            self._files.close()
            self._round_ended.notify_all()

    def _wait(self, for_commits: bool) -> dict[int, int]:
        """Wait for news, or without `for_commits` for one nap at most. Return it by descriptor."""
        poll = select.poll()
        poll.register(self._wake_reader, select.POLLIN)
        # With no spare descriptor, a writer that cannot be accepted would end each nap.
        if for_commits or self._spare.fileno() >= 0:
            poll.register(self._listener, select.POLLIN)
        for connection in self._connections:
            poll.register(connection.socket, select.POLLIN)
            if for_commits and connection.pipe:
                poll.register(connection.pipe, select.POLLIN)
        return dict(poll.poll(None if for_commits else _NAP_MILLISECONDS))

    def _round(self, news: dict[int, int]) -> int:
        """Store the commits and answer the requests. Return how many bytes were stored."""
        contents = self._buffer._contents_
        first_id = self._buffer.stored_ids().stop
        wakes = self._wakes_served
        woken = self._wake_reader.fileno() in news
        if woken:
            with self._lock:
                self._wake_reader.recv(2**16)
                wakes = self._wakes
        if self._listener.fileno() in news:
            self._accept()
        stored = 0
        for connection in list(self._connections):
            if connection.socket.fileno() in news and not connection.take_request():
                self._connections.remove(connection)
                connection.close()
                self._reopen_spare()
            elif connection.pipe and (woken or connection.pipe.fileno() in news):
                stored += connection.store_commits()
        with self._lock:
            new_rows = self._buffer.stored_ids().stop - first_id
            if self._buffer._contents_ is contents:  # Else a `restore` has changed the ids.
                self._inserted += new_rows
            self._publish_progress()
            for connection in self._connections:
                if connection.request:
                    connection.answer(self._ratio.rows_allowed(self._counts()))
            self._writers_wait = any(connection.request for connection in self._connections)
            self._wakes_served = wakes
            self._round_ended.notify_all()
        return stored

    def _accept(self) -> None:
        """Accept a writer, if need be on the spare descriptor. Failing that, a later round will."""
        self._reopen_spare()
        for _ in range(2):  # The second try may have the spare descriptor.
            try:
                with no_forks:
                    accepted = not_inherited(self._listener.accept()[0])
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._spare.close()
                continue
            accepted.setblocking(False)
            connection = WriterConnection(accepted, self._receiver, self._report, self._count_store)
            self._connections.append(connection)
            return

    def _reopen_spare(self) -> None:
        if self._spare.fileno() < 0:
            with suppress(OSError), no_forks:
                self._spare = not_inherited(socket.socket(socket.AF_UNIX))

    def _count_store(self) -> None:
        self._stores += 1
        self._publish_progress()

    def _publish_progress(self) -> None:
        counts = self._stores, self._sampled, self._inserted, len(self._connections)
        self._progress[:] = PROGRESS.pack(*counts)  # `pack_into` would show zeros first.

    def _report(self, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)  # They hold views of a writer's page.
        with self._lock:
            self._error = self._error or error


def _stop_with_the_main_thread(server: _Server) -> None:
    """Python joins threads and executors before `atexit`, and writers in them may never end."""
    reference = weakref.ref(server)

    def stop() -> None:
        server = reference()
        if server and server.pid == os.getpid():
            server.stop()

    with suppress(RuntimeError):  # The main thread has ended already.
        # These hooks run in reverse, so the executors must have added theirs first.
        importlib.import_module("concurrent.futures.process")
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(stop)  # type: ignore[attr-defined]
