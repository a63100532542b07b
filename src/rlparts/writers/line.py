"""An inbox's end of the connection to one writer. `wire` describes the protocol."""

from __future__ import annotations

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


class Line:
    """Stores what one writer commits, and answers its requests. Only the inbox's thread uses it.

    Attributes:
        request: The writer's latest request, until it is answered.
        pipe: Becomes readable at each commit. It is None until the writer has sent it.
    """

    def __init__(
        self, connection: socket.socket, receiver: Receiver, report: Callable[[Exception], None]
    ) -> None:
        self.socket, self._receiver, self._report = connection, receiver, report
        self.pipe: io.FileIO | None = None
        self.request: wire.Request | None = None
        self._page: Array = np.zeros(wire.FIRST_WRITE_AT, np.uint8)
        self._start = wire.FIRST_WRITE_AT  # Of the first write that is not yet stored.
        self._layouts: dict[int, Layout] = {}
        self._refusal: Exception | None = None

    def listen(self) -> bool:
        """Take in the writer's requests. Tells whether it is still there."""
        while True:
            try:
                with wire.no_forks:
                    data, descriptors, flags, _ = socket.recv_fds(self.socket, wire.REQUEST.size, 1)
                    if flags & socket.MSG_CTRUNC:
                        raise OSError(errno.EMFILE, "An inbox needs three descriptors a writer")
                    if descriptors and self.pipe is None:
                        self.pipe = wire.not_inherited(io.FileIO(descriptors.pop()))
                        os.set_blocking(self.pipe.fileno(), False)
                        continue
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
            for descriptor in descriptors:
                with io.FileIO(descriptor):
                    self._page = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)

    def answer(self, rows_allowed: float) -> None:
        """Answer the request, if there is one and it need not wait for the learner."""
        request, refusal = self.request, self._refusal
        if request is None or (request.wants_rows and rows_allowed <= 0 and refusal is None):
            return
        bad_input = isinstance(refusal, ValidationError)
        text = "" if refusal is None else str(refusal) if bad_input else repr(refusal)
        self.request = self._refusal = None
        self._page[wire.SIGNAL_AT] = wire.QUIET
        answer = request.number, rows_allowed, bad_input, text.encode(errors="replace")
        with contextlib.suppress(ConnectionError):  # `listen` will find that it has gone.
            self.socket.send(wire.ANSWER.pack(*answer))

    def store_commits(self) -> int:
        """Store every write that the writer has committed. Gives how many bytes that was."""
        start, commits = self._start, self.pipe and self.pipe.read(2**20)
        end = wire.WORD.unpack(commits[-wire.WORD.size :])[0] if commits else start
        while self._start < end:
            self._start += self._store_first(self._page[self._start : end])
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
            self._refusal = self._refusal or error
            self._page[wire.SIGNAL_AT] = max(self._page[wire.SIGNAL_AT], wire.REFUSED)
            self._report(error)
