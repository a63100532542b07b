"""An inbox's end of the connection to one writer. `wire` describes the protocol."""

from __future__ import annotations

import array
import contextlib
import errno
import io
import mmap
import os
import pickle
import socket
from collections.abc import Callable

import numpy as np

from rlparts.validation import Array, ValidationError
from rlparts.writers import wire
from rlparts.writers.layout import Layout
from rlparts.writers.receiver import Receiver

_JOIN_BYTES = 2**19  # Batches are copied to be stored in one call, as far as that stays in cache.
_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(2 * array.array("i").itemsize)
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)


class Line:
    """Stores what one writer commits, and answers its requests. Only the inbox's thread uses it.

    Attributes:
        request: The writer's latest request, until it is answered.
        pipe: Becomes readable at each commit. It is None until the writer has sent it.
    """

    def __init__(
        self,
        connection: socket.socket,
        receiver: Receiver,
        report: Callable[[Exception], None],
        count_store: Callable[[], None],
    ) -> None:
        self.socket, self._receiver = connection, receiver
        self._report, self._count_store = report, count_store
        self.pipe: io.FileIO | None = None
        self.request: wire.Request | None = None
        self._page: Array = np.zeros(wire.FIRST_WRITE_AT, np.uint8)
        self._start = wire.FIRST_WRITE_AT  # Of the first write that is not yet stored.
        self._layouts: dict[int, Layout] = {}
        self._refusal, self._bad_input = "", False

    def listen(self) -> bool:
        """Take in the writer's requests. Tells whether it is still there."""
        while True:
            try:
                data, files, complete = self._receive()
            except BlockingIOError:
                return True
            except ConnectionError:
                return False
            if not data:
                return False
            self.store_commits()
            self.request = wire.Request._make(wire.REQUEST.unpack(data))
            if self.request.turns_page:
                self._start = wire.FIRST_WRITE_AT
            try:
                self._take_files(files, complete)
            except OSError as error:
                cause = f"The inbox's process has no room for this writer: {error}."
                self._refusal = self._refusal or f"{cause} Raise its `ulimit -n`."

    def _receive(self) -> tuple[bytes, list[io.FileIO], bool]:
        """Returns a request, its files, and whether this process had descriptors for them all."""
        descriptors = array.array("i")
        with wire.no_forks:
            # `socket.recv_fds` drops its flags.
            data, extras, flags, _ = self.socket.recvmsg(
                wire.REQUEST.size, _ROOM_FOR_DESCRIPTORS, _CLOSE_ON_EXEC
            )
            for _, _, numbers in extras:
                descriptors.frombytes(numbers)
            files = [wire.not_inherited(io.FileIO(descriptor)) for descriptor in descriptors]
        return data, files, not flags & socket.MSG_CTRUNC

    def _take_files(self, files: list[io.FileIO], complete: bool) -> None:
        """Map the page and keep the pipe, if they came."""
        with contextlib.ExitStack() as stack:
            for file in files:
                stack.enter_context(file)
            if not complete:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if files:
                self._page = np.frombuffer(mmap.mmap(files[0].fileno(), 0), np.uint8)
                files[0].close()
            if len(files) > 1:
                self.pipe = files[1]
                os.set_blocking(self.pipe.fileno(), False)
                stack.pop_all()

    def answer(self, rows_allowed: float) -> None:
        """Answer the request, if there is one and it need not wait for the learner."""
        request, refusal = self.request, self._refusal
        if request is None or (request.wants_rows and rows_allowed <= 0 and not refusal):
            return
        answer = request.number, rows_allowed, self._bad_input, refusal.encode(errors="replace")
        self.request, self._refusal, self._bad_input = None, "", False
        self._page[wire.SIGNAL_AT] = wire.QUIET
        with contextlib.suppress(ConnectionError):  # `listen` will find that it has gone.
            self.socket.send(wire.ANSWER.pack(*answer), wire.NO_SIGPIPE)

    def store_commits(self) -> int:
        """Store every write that the writer has committed. Gives how many bytes that was."""
        start, commits = self._start, self.pipe and self.pipe.read(2**20)
        end = wire.WORD.unpack(commits[-wire.WORD.size :])[0] if commits else start
        while self._start < end:
            self._start += self._store_first(self._page[self._start : end])
            self._count_store()
        return end - start

    def close(self) -> None:
        """Store the last writes, end the writer's open episodes, and hang up."""
        with self.socket, self.pipe or contextlib.nullcontext():
            self._page[wire.SIGNAL_AT] = wire.CLOSING
            self.store_commits()
            wire.WORD.pack_into(self._page.data, wire.STORED_AT, self._start)
            self._receiver.release(self)
        self._page = self._page[: wire.FIRST_WRITE_AT].copy()

    def _store_first(self, memory: Array) -> int:
        """Store the first write, and those like it that follow. Gives how many bytes they take."""
        (header,) = wire.WORD.unpack_from(memory.data)
        count, number = divmod(header, wire.MAX_LAYOUTS)
        if number == wire.PICKLED:
            self._attempt(self._store_pickle, memory[wire.WORD.size : wire.WORD.size + count])
            return int(wire.WORD.size + count)
        layout = self._layouts[number]
        size = wire.WORD.size + count * layout.row_bytes
        most = max(1, (len(memory) if count == 1 else min(len(memory), _JOIN_BYTES)) // size)
        writes = memory[: most * size].reshape(most, size)
        if most > 1:
            unlike = writes[:, : wire.WORD.size].view(np.int64)[:, 0] != header
            writes = writes[: unlike.argmax() or most]

        def store(part: Array) -> None:
            self._receiver.store(self, layout.read(part[:, wire.WORD.size :], count))

        if len(writes) > 1:
            with contextlib.suppress(Exception):  # Then find the writes that are to blame.
                store(writes)
                return writes.size
        for index in range(len(writes)):
            self._attempt(store, writes[index : index + 1])
        return writes.size

    def _store_pickle(self, memory: Array) -> None:
        write, layout, number = pickle.loads(memory.data)
        if layout:
            self._layouts[number] = layout
        self._receiver.store(self, write)

    def _attempt(self, store: Callable[[Array], None], memory: Array) -> None:
        try:
            store(memory)
        except Exception as error:
            self._receiver.note_refusal(self)
            if not self._refusal:
                self._bad_input = isinstance(error, ValidationError)
                text = str(error) if self._bad_input else repr(error)
                self._refusal = f"{text} (In an earlier write, which was not stored.)"
            self._page[wire.SIGNAL_AT] = max(self._page[wire.SIGNAL_AT], wire.REFUSED)
            self._report(error)
