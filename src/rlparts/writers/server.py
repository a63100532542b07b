"""The thread of an inbox, which takes in writers and stores what they commit."""

from __future__ import annotations

import contextlib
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
from collections.abc import Callable
from typing import Any

from rlparts.replay.buffer import ReplayBuffer
from rlparts.writers import wire
from rlparts.writers.line import Line
from rlparts.writers.receiver import Receiver

FIRST_STREAM = 2**14  # Those below are left to whoever appends to the buffer directly.
_LONGEST_DIRECTORY = 80  # In bytes. The path of a socket can have only 103.

# After a round with little to store the thread naps, unless a writer asks for something. Rows then
# come in larger batches, and the learner is interrupted less often.
_NAP_MILLISECONDS, _LITTLE_BYTES = 1, 2**18

_of_the_main_thread: set[Server] = set()


class Server:
    """Runs from `start` to `stop`. Other threads read its attributes under `lock`.

    Attributes:
        address: The path of its socket, in a directory that only this user can enter.
        changed: The condition of `lock`. It is notified after each round.
        stores: How often writes were passed to the buffer.
        sampled: How many rows the learner has drawn.
        inserted: How many rows the buffer has gained from writers.
        error: The first error that nobody has taken yet, if any.
        writers_wait: Whether some writer waits for `rows_allowed` to rise.
        running: False once the thread has stored the last write and cleaned up.
    """

    def __init__(self, buffer: ReplayBuffer[Any], rows_allowed: Callable[[], float]) -> None:
        self._buffer, self._rows_allowed = buffer, rows_allowed
        self._receiver = Receiver(buffer, FIRST_STREAM)
        self._lines: list[Line] = []
        self._stopping = False
        self.lock = threading.RLock()  # Ctrl-C can come inside a condition's own `with`.
        self.changed = threading.Condition(self.lock)
        self.error: BaseException | None = None
        self.stores = self.sampled = self.inserted = 0
        self._spare: socket.socket | None = None  # Given up to tell a writer that there is no room.
        self._calls = self._calls_served = 0  # Of `wake`.
        self.writers_wait, self.running = False, True
        with contextlib.ExitStack() as resources, wire.no_forks:
            too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_DIRECTORY
            directory = tempfile.mkdtemp(prefix="rlparts-", dir="/tmp" if too_long else None)
            resources.callback(shutil.rmtree, directory, ignore_errors=True)
            ends = socket.socket(socket.AF_UNIX), *socket.socketpair()
            for end in ends:
                resources.enter_context(wire.not_inherited(end)).setblocking(False)
            self._listener, self._bell, self._button = ends
            self.address = os.path.join(directory, "inbox")
            self._listener.bind(self.address)
            self._listener.listen(socket.SOMAXCONN)
            with open(self.address + wire.PROGRESS_SUFFIX, "w+b", buffering=0) as file:
                file.write(bytes(wire.PROGRESS.size))
                self._progress = resources.enter_context(mmap.mmap(file.fileno(), 0))
            self._keep_a_spare()
            resources.callback(self._give_up_the_spare)
            self._resources = resources.pop_all()
        self._thread = threading.Thread(target=self._run, name="rlparts inbox", daemon=True)

    def start(self) -> None:
        """Start the thread."""
        self._thread.start()
        if threading.current_thread() is threading.main_thread():
            _of_the_main_thread.add(self)

    @property
    def writers(self) -> int:
        """How many writers are connected."""
        return len(self._lines)

    def publish(self) -> None:
        """Show the counts to writers that wait."""
        counts = self.stores, self.sampled, self.inserted, self.writers
        self._progress[:] = wire.PROGRESS.pack(*counts)  # `pack_into` would show zeros first.

    def require_unblocked(self, call: str) -> None:
        """Refuse a call that would wait for the thread, while it holds a lock that that needs."""
        locks = self.lock, self._buffer._lock_, wire.no_forks
        if self.running and any(map(_is_held_by_this_thread, locks)):
            raise RuntimeError(
                f"`{call}` cannot work inside another call of the inbox or its buffer, as in a"
                " signal handler. Call `buffer.save` alone there, or set a flag for your loop."
            )

    def wake(self) -> int:
        """Have another round begin soon. Gives the ticket to ask `has_served` with."""
        with self.lock:
            self._calls += 1
            if self.running:
                with contextlib.suppress(BlockingIOError):  # It is ringing already.
                    self._button.send(b"\0")
            return self._calls

    def has_served(self, ticket: int) -> bool:
        """Whether every write is stored that was committed before `wake` gave this ticket."""
        return self._calls_served >= ticket

    def stop(self) -> None:
        """Store all that was committed, hang up on every writer, and wait for the thread to end."""
        self._stopping = True
        self.wake()
        self._thread.join()
        _of_the_main_thread.discard(self)

    def _run(self) -> None:
        try:
            while not self._stopping:
                if self._round(self._wait(for_commits=True)) < _LITTLE_BYTES:
                    self._wait(for_commits=False)
        except BaseException as error:
            self._report(error)
        for line in self._lines:
            try:
                line.close()
            except BaseException as error:
                self._report(error)
        with self.lock:
            self.running, self.writers_wait, self._lines = False, False, []
            self._resources.close()
            self.changed.notify_all()

    def _wait(self, for_commits: bool) -> set[int]:
        """Give the descriptors that have news."""
        poll = select.poll()
        ends: list[Any] = [self._bell, *(line.socket for line in self._lines)]
        if for_commits or self._spare:  # Else a writer that cannot be accepted would end each nap.
            ends.append(self._listener)
        for end in ends + [line.pipe for line in self._lines if line.pipe and for_commits]:
            poll.register(end, select.POLLIN)
        return {
            descriptor for descriptor, _ in poll.poll(None if for_commits else _NAP_MILLISECONDS)
        }

    def _round(self, news: set[int]) -> int:
        """Give how many bytes were stored."""
        contents = self._buffer._contents_
        first_id, stored, calls = self._buffer.stored_ids().stop, 0, self._calls_served
        if rung := self._bell.fileno() in news:
            with self.lock:
                self._bell.recv(2**16)
                calls = self._calls
        if self._listener.fileno() in news:
            self._accept()
        for line in list(self._lines):
            if line.socket.fileno() in news and not line.listen():
                self._lines.remove(line)
                line.close()
                self._keep_a_spare()
            elif line.pipe and (rung or line.pipe.fileno() in news):
                stored += line.store_commits()
        with self.lock:
            new_rows = self._buffer.stored_ids().stop - first_id
            if self._buffer._contents_ is contents:  # Else a `restore` has changed the ids.
                self.inserted += new_rows
            self.publish()
            for line in self._lines:
                if line.request:
                    line.answer(self._rows_allowed())
            self.writers_wait = any(line.request for line in self._lines)
            self._calls_served = calls
            self.changed.notify_all()
        return stored

    def _accept(self) -> None:
        self._keep_a_spare()
        try:
            self._add_line()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._give_up_the_spare()
            with contextlib.suppress(OSError):  # The writer then waits for a later round.
                self._add_line()

    def _add_line(self) -> None:
        with wire.no_forks:
            connection = wire.not_inherited(self._listener.accept()[0])
        connection.setblocking(False)
        self._lines.append(Line(connection, self._receiver, self._report, self._count_store))

    def _keep_a_spare(self) -> None:
        with contextlib.suppress(OSError), wire.no_forks:
            self._spare = self._spare or wire.not_inherited(socket.socket(socket.AF_UNIX))

    def _give_up_the_spare(self) -> None:
        if self._spare:
            self._spare.close()
        self._spare = None

    def _count_store(self) -> None:
        self.stores += 1
        self.publish()

    def _report(self, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)  # They hold views of a writer's page.
        with self.lock:
            self.error = self.error or error


def _is_held_by_this_thread(lock: Any) -> bool:
    return hasattr(lock, "_is_owned") and lock._is_owned()


def _stop_with_the_main_thread() -> None:
    for server in list(_of_the_main_thread):
        server.stop()


# Python joins threads and executors before it runs `atexit`, and writers in them may never end.
# These hooks run in reverse, so the executors must have added theirs first.
with contextlib.suppress(RuntimeError):  # The main thread has ended already.
    importlib.import_module("concurrent.futures.process")
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_stop_with_the_main_thread)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_of_the_main_thread.clear)
