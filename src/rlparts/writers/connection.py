"""Both ends of what joins one writer to an inbox: a page of shared memory, a pipe and a socket.

The writer copies a write onto its page, and then puts the offset of the write's end into the pipe.
That is the commit: it happens whole or not at all, and both page and pipe outlive the writer. The
inbox stores whatever lies before the last offset that it finds. Through a socket, a small write
takes twice as long to move, and an Atari transition four times.

The socket carries the rest. The writer sends a request, and gets its answer once all its writes are
stored. It has to ask whenever its page is full, which is what holds it back. Either side learns of
the other's death from the socket's end. The writer keeps both ends of the pipe open, since a write
to a pipe that has no reader raises SIGPIPE.

A file beside the socket holds the inbox's `PROGRESS`, which writers read during a long wait.
"""

import array
import errno
import io
import mmap
import os
import pickle
import select
import shutil
import socket
import struct
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from rlparts.validation import Array, ValidationError
from rlparts.writers.pacing import POLL_SECONDS, Deadline
from rlparts.writers.write import Form, Write, WriteReceiver
from rlparts.writers.writer import Sender

File = TypeVar("File")

# A page starts with a signal from the inbox, and with the offset up to which it has stored. Each
# write starts with a word, `count * _FORM_NUMBERS + number`. The number `_PICKLED` is followed by
# `count` bytes of a pickle, and any other by `count` rows of the form that has this number.
PAGE_BYTES = 2**22
_WORD = struct.Struct("q")
_SIGNAL_AT, _STORED_AT, _FIRST_WRITE_AT = 0, 8, 16
_QUIET, _REFUSED, _CLOSING = range(3)
_PICKLED, _FORM_NUMBERS = 0, 2**20

# A request's number, since the writer may have given up on earlier ones; whether the next write
# will start at the top of the page; and whether the answer should wait until the ratio allows rows.
# It may bring the descriptor of a new page. The first also brings the pipe's.
_REQUEST = struct.Struct("q??")
# The request's number; how many rows the writer may send before it asks again; whether a refusal
# was a `ValidationError`; and why a write or the descriptors were refused, if they were.
_ANSWER = struct.Struct("qd?2000s")
# How often the inbox has passed writes to the buffer, the rows that were sampled and inserted, and
# the writers that are connected.
PROGRESS = struct.Struct("4q")
PROGRESS_SUFFIX = ".progress"

_JOIN_BYTES = 2**19  # Batches are copied to be stored in one call, as far as that stays in cache.
# Asking whether the inbox's process lives costs a tenth of a small write, so a burst asks once.
_BURST_SECONDS = 50e-6
_TWO_DESCRIPTORS_BYTES = struct.calcsize("2i")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_GONE = "The inbox is gone: it was closed, or its process has ended."

# A forked child that kept these open would hide the death of its parent from the other side.
_not_inherited: weakref.WeakSet[Any] = weakref.WeakSet()
no_forks = threading.RLock()


def not_inherited(file: File) -> File:
    """Have forked children close this socket or file. Open it and call this under `no_forks`."""
    _not_inherited.add(file)
    return file


def _close_in_child() -> None:
    for file in list(_not_inherited):
        file.close()
    no_forks.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=_close_in_child
    )


class InboxSender(Sender):
    """The writer's end. Its state stays sound wherever Ctrl-C or a timeout strikes."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._page: Any = None
        self._end = 0  # Of the last write.
        self._limit = 0  # Of the room on the page.
        self._requests = 0
        self._rows_allowed = 0.0
        self._must_ask = False  # Whether the next write has to wait for an answer.
        self._burst_ends = 0.0
        self._numbers: dict[Form | None, int] = {}  # Of the forms that the inbox knows.
        with ExitStack() as files:
            with no_forks:
                self._socket = files.enter_context(not_inherited(socket.socket(socket.AF_UNIX)))
                reading, writing = os.pipe()
                self._pipe = files.enter_context(not_inherited(io.FileIO(writing, "w")))
                files.enter_context(not_inherited(io.FileIO(reading)))
            os.set_blocking(reading, False)
            os.set_blocking(writing, False)
            self._socket.settimeout(timeout)
            self._news = select.poll()
            self._news.register(self._socket, select.POLLIN)
            with self._raising_if_gone():
                self._socket.connect(address)
            self._turn_page(0, timeout, reading)
            # Not at exit, when others may still write.
            weakref.finalize(self, files.pop_all().close).atexit = False

    def send(
        self, write: Write, is_new: bool, form: Form | None, fields: list[Array], timeout: float
    ) -> None:
        """Commit `write`. If it or its form is new, the next call waits for the verdict."""
        if is_new:  # The writer has dropped its earlier forms.
            self._numbers.clear()
        number = self._numbers.get(form, _PICKLED)
        if form and number != _PICKLED:
            parts = form.pack(write, fields)
            count = write.rows
            size = _WORD.size + count * form.row_bytes
        else:  # The first write of a form also shows the buffer which numbers were Python's.
            new_number = len(self._numbers) + 1
            parts = [self.pickler.dumps((write, form, new_number))]
            count = len(parts[0])
            size = _WORD.size + count
        if self._end + size > self._limit:
            self._turn_page(size, timeout)
        if time.monotonic() > self._burst_ends:
            if self._news.poll(0):
                self._must_ask = True
            self._burst_ends = time.monotonic() + _BURST_SECONDS
        if self._must_ask or self._page[_SIGNAL_AT]:
            self._ask(timeout)
        if self._rows_allowed <= 0 and write.rows:
            self._ask(timeout, wants_rows=True)
        while not self._commit(count * _FORM_NUMBERS + number, parts, timeout):
            self._ask(timeout)
        self._rows_allowed -= write.rows
        self._must_ask = is_new
        if form and number == _PICKLED:  # This write has brought its form to the inbox.
            self._must_ask = True
            self._numbers[form] = new_number

    def flush(self, timeout: float) -> None:
        """Wait until every write so far is stored, and raise what the buffer has refused."""
        self._ask(timeout)

    def _commit(self, header: int, parts: list[Any], timeout: float) -> bool:
        """Return whether the write was made. It is not if the pipe is full."""
        page = self._page
        start = self._end
        page.seek(start)
        page.write(_WORD.pack(header))
        for part in parts:
            page.write(part)
        self._end = page.tell()  # From here on, the next commit would commit this write too.
        if not self._pipe.write(_WORD.pack(self._end)):
            self._end = start
            return False
        if page[_SIGNAL_AT] == _CLOSING:  # The inbox's last look at the pipe may have been earlier.
            with suppress(RuntimeError):
                self._ask(timeout)
            if _WORD.unpack_from(page, _STORED_AT)[0] < self._end:
                raise RuntimeError(_GONE)
        return True

    def _turn_page(self, size: int, timeout: float, *descriptors: int) -> None:
        """Start again at the top of a page that suits a write of `size` bytes."""
        self._limit = 0
        wanted = max(PAGE_BYTES, 2 * size)
        if self._page and wanted // 2 + _FIRST_WRITE_AT <= len(self._page) <= 4 * wanted:
            self._ask(timeout, turns_page=True)
        else:
            self._page = None
            with _shared_file() as file:
                file.truncate(wanted)
                page = mmap.mmap(file.fileno(), wanted)
                self._ask(timeout, turns_page=True, descriptors=[file.fileno(), *descriptors])
            self._page = page
        self._end = _FIRST_WRITE_AT
        self._limit = len(self._page)

    def _ask(
        self,
        timeout: float,
        turns_page: bool = False,
        wants_rows: bool = False,
        descriptors: Sequence[int] = (),
    ) -> None:
        """Send a request and wait for its answer. Raise any refusal that comes meanwhile."""
        self._must_ask = True
        self._requests += 1
        request = _REQUEST.pack(self._requests, turns_page, wants_rows)
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
        with self._raising_if_gone():
            if self._limit:  # In case Ctrl-C came between the last write and its commit.
                self._pipe.write(_WORD.pack(self._end))
            self._socket.sendmsg([request], [rights] if descriptors else [], _NO_SIGPIPE)
            while self._must_ask:
                self._wait_for_news(timeout, wants_rows)
                answer = self._socket.recv(_ANSWER.size)
                if not answer:
                    raise BrokenPipeError
                number, self._rows_allowed, bad_input, text = _ANSWER.unpack(answer)
                self._must_ask = number < self._requests
                refusal = text.rstrip(b"\0").decode(errors="ignore")
                if refusal:
                    self._numbers.clear()  # The inbox may have been unable to unpickle a form.
                    raise (ValidationError if bad_input else RuntimeError)(refusal)

    def _wait_for_news(self, timeout: float, wants_rows: bool) -> None:
        wanted = "the learner to catch up with samples_per_insert" if wants_rows else "the inbox"
        deadline = Deadline(timeout, wanted)
        progress = bytes(PROGRESS.size)
        while not self._news.poll(1000 * min(timeout, POLL_SECONDS)):
            with suppress(OSError):  # This process may be out of descriptors.
                progress = Path(self._address + PROGRESS_SUFFIX).read_bytes()
            stores, sampled, inserted, writers = PROGRESS.unpack(progress)
            deadline.check(sampled if wants_rows else stores, inserted, writers)

    @contextmanager
    def _raising_if_gone(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionRefusedError, FileNotFoundError):
            raise RuntimeError(_GONE) from None
        except ConnectionError:  # An inbox that was killed could not remove its directory.
            shutil.rmtree(os.path.dirname(self._address), ignore_errors=True)
            raise RuntimeError(_GONE) from None


def _shared_file() -> Any:
    """A file with no name. Where it can, it lies in memory, which a full disk does not affect."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlparts-inbox"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


@attrs.define(eq=False)
class WriterConnection:
    """The inbox's end, which stores what the writer commits. Only the inbox's thread uses it.

    Attributes:
        socket: Brings the writer's requests, and takes the answers.
        pipe: Becomes readable at each commit. It is None until the writer has sent it.
        request: The number of the writer's latest request, or 0 once that is answered.
    """

    socket: socket.socket
    _receiver: WriteReceiver
    _report: Callable[[Exception], None]
    _count_store: Callable[[], None]
    pipe: io.FileIO | None = None
    request: int = 0
    _wants_rows: bool = False
    _page: Array = attrs.Factory(lambda: np.zeros(_FIRST_WRITE_AT, np.uint8))
    _start: int = _FIRST_WRITE_AT  # Of the first write that is not yet stored.
    _forms: dict[int, Form] = attrs.Factory(dict)
    _refusal: str = ""
    _bad_input: bool = False

    def take_request(self) -> bool:
        """Read a request from the socket, which has news. Return False if the writer has left."""
        try:
            with no_forks:  # `socket.recv_fds` would drop the flag.
                data, rights, flags, _ = self.socket.recvmsg(
                    _REQUEST.size, socket.CMSG_SPACE(_TWO_DESCRIPTORS_BYTES), _CLOSE_ON_EXEC
                )
                descriptors = array.array("i", rights[0][2] if rights else b"")
                files = [not_inherited(io.FileIO(descriptor)) for descriptor in descriptors]
        except ConnectionError:
            return False
        if not data:
            return False
        self.store_commits()
        self.request, turns_page, self._wants_rows = _REQUEST.unpack(data)
        if turns_page:
            self._start = _FIRST_WRITE_AT
        try:
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if files:
                self._page = np.frombuffer(mmap.mmap(files[0].fileno(), 0), np.uint8)
            if len(files) > 1:
                self.pipe = files.pop()
        except OSError as error:
            cause = f"The inbox's process has no room for this writer: {error}."
            self._refusal = self._refusal or f"{cause} Raise its `ulimit -n`."
        for file in files:
            file.close()
        return True

    def answer(self, rows_allowed: float) -> None:
        """Answer the request, unless it has to wait for the learner."""
        if self._wants_rows and rows_allowed <= 0 and not self._refusal:
            return
        refusal = self._refusal.encode(errors="replace")
        answer = _ANSWER.pack(self.request, rows_allowed, self._bad_input, refusal)
        self.request = 0
        self._refusal = ""
        self._bad_input = False
        self._page[_SIGNAL_AT] = _QUIET
        with suppress(ConnectionError):  # `take_request` will find that the writer has left.
            self.socket.send(answer, _NO_SIGPIPE)

    def store_commits(self) -> int:
        """Store every write that the writer has committed. Return how many bytes that was."""
        commits = self.pipe and self.pipe.read(2**20)
        if not commits:
            return 0
        start = self._start
        end: int = _WORD.unpack(commits[-_WORD.size :])[0]
        while self._start < end:
            self._start += self._store_first(self._page[self._start : end])
            self._count_store()
        return end - start

    def close(self) -> None:
        """Store the last writes, end the writer's open episodes, and hang up."""
        with self.socket, self.pipe or ExitStack():
            self._page[_SIGNAL_AT] = _CLOSING
            self.store_commits()
            _WORD.pack_into(self._page.data, _STORED_AT, self._start)
            self._receiver.release(self)
        del self._page  # Its mapping holds a descriptor.

    def _store_first(self, memory: Array) -> int:
        """Store the first write, and those like it that follow. Return how many bytes they take."""
        header: int = _WORD.unpack_from(memory.data)[0]
        count, number = divmod(header, _FORM_NUMBERS)
        if number == _PICKLED:
            self._store_pickle(memory[_WORD.size : _WORD.size + count])
            return _WORD.size + count
        form = self._forms[number]
        size = _WORD.size + count * form.row_bytes
        room = len(memory) if count == 1 else min(len(memory), _JOIN_BYTES)
        most = max(1, room // size)
        writes = memory[: most * size].reshape(most, size)
        if most > 1:
            unlike = writes[:, : _WORD.size].view(np.int64)[:, 0] != header
            if unlike.any():
                writes = writes[: unlike.argmax()]
        self._store_packed(form, writes[:, _WORD.size :], count)
        return writes.size

    def _store_packed(self, form: Form, writes: Array, rows: int) -> None:
        """Store these writes in one call or, if the buffer refuses that, one by one."""
        try:
            self._receiver.store(self, form.unpack(writes, rows))
            return
        except Exception as error:
            if len(writes) == 1:
                self._note_refusal(error)
                return
        for write in writes:
            self._store_packed(form, write[None], rows)

    def _store_pickle(self, memory: Array) -> None:
        try:
            write, form, number = pickle.loads(memory.data)
            if form:
                self._forms[number] = form
            self._receiver.store(self, write)
        except Exception as error:
            self._note_refusal(error)

    def _note_refusal(self, error: Exception) -> None:
        self._receiver.note_refusal(self)
        if not self._refusal:
            self._bad_input = isinstance(error, ValidationError)
            text = str(error) if self._bad_input else repr(error)
            self._refusal = f"{text} (In an earlier write, which was not stored.)"
        self._page[_SIGNAL_AT] = max(self._page[_SIGNAL_AT], _REFUSED)
        self._report(error)
