"""A writer's transport to an inbox. `wire` describes the protocol."""

from __future__ import annotations

import array
import contextlib
import io
import mmap
import os
import select
import socket
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlparts.validation import ValidationError
from rlparts.writers import wire
from rlparts.writers.layout import Layout, Packed
from rlparts.writers.ratio import Deadline
from rlparts.writers.write import Portable, Write

PAGE_BYTES = 2**22
_LOOK_AGAIN_SECONDS = 0.05  # How often a wait looks at the inbox's progress.
# Asking whether the inbox's process lives costs a tenth of a small write, so a burst asks once.
_BURST_SECONDS = 50e-6
_GONE = "The inbox is gone: it was closed, or its process has ended."
_connected: weakref.WeakSet[Sender] = weakref.WeakSet()


class Sender:
    """Connects at its first write, and hangs up when it is collected."""

    pickler = Portable

    def __init__(self, address: str, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        self._connection: _Connection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Sender, (self.address, self.timeout)

    def send(self, write: Write, packed: Packed | None, unusual: bool) -> None:
        """Commit `write`. After an `unusual` one, the next call waits for the buffer's verdict."""
        if (connection := self._connection) is None:
            connection = self._connection = _Connection(self.address, self.timeout)
            _connected.add(self)
        connection.send(write, packed, unusual, self.timeout)

    def flush(self) -> None:
        """Wait until every write so far is stored, and raise what the buffer has refused."""
        if connection := self._connection:
            connection.ask(self.timeout)


def hang_up(address: str) -> None:
    """Free the descriptors that writers in this process hold for an inbox that has closed."""
    for sender in list(_connected):
        if sender.address == address:
            sender._connection = None


class _Connection:
    """Its state changes in an order that leaves it sound wherever Ctrl-C or a timeout strikes."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._page: Any = None
        self._end = self._limit = 0  # Of the last write, and of the room on the page.
        self._requests, self._rows_allowed, self._in_doubt = 0, 0.0, False
        self._burst_ends = 0.0
        self._numbers: dict[Layout, int] = {}
        with contextlib.ExitStack() as ends:
            with wire.no_forks:
                self._socket = ends.enter_context(wire.not_inherited(socket.socket(socket.AF_UNIX)))
                far, near = os.pipe()
                self._pipe = ends.enter_context(wire.not_inherited(io.FileIO(near, "w")))
                ends.enter_context(wire.not_inherited(io.FileIO(far)))
            os.set_blocking(near, False)
            self._socket.settimeout(timeout)
            self._news = select.poll()
            self._news.register(self._socket, select.POLLIN)
            with self._telling_if_gone():
                self._socket.connect(address)
            self._turn_page(0, timeout, far)
            # Not at exit, when others may still write.
            weakref.finalize(self, ends.pop_all().close).atexit = False

    def send(self, write: Write, packed: Packed | None, unusual: bool, timeout: float) -> None:
        parts: list[Any]
        layout, parts = packed or (None, [])
        if layout and (number := self._numbers.get(layout)):
            count, size, new_layout = write.rows, write.rows * layout.row_bytes, None
        else:  # The first write of a layout also shows the buffer which numbers were Python's.
            new_layout = layout
            parts = [Portable.dumps((write, new_layout, len(self._numbers) + 1))]
            number, count, size = wire.PICKLED, len(parts[0]), len(parts[0])
        size += wire.WORD.size
        if self._end + size > self._limit:
            self._turn_page(size, timeout)
        if time.monotonic() > self._burst_ends:
            if self._news.poll(0):
                self._in_doubt = True
            self._burst_ends = time.monotonic() + _BURST_SECONDS
        if self._in_doubt or self._page[wire.SIGNAL_AT]:
            self.ask(timeout)
        if self._rows_allowed <= 0 and write.rows:
            self.ask(timeout, wants_rows=True)
        while not self._commit(count * wire.MAX_LAYOUTS + number, parts, timeout):
            self.ask(timeout)
        self._rows_allowed -= write.rows
        self._in_doubt = unusual or new_layout is not None
        if new_layout:
            self._numbers[new_layout] = len(self._numbers) + 1

    def _commit(self, header: int, parts: list[Any], timeout: float) -> bool:
        """Tell whether the write was made. It is not if the pipe is full."""
        page, start = self._page, self._end
        page.seek(start)
        page.write(wire.WORD.pack(header))
        for part in parts:
            page.write(part)
        self._end = page.tell()  # From here on, the next commit would commit this write too.
        if not self._pipe.write(wire.WORD.pack(self._end)):
            self._end = start
            return False
        if page[wire.SIGNAL_AT] == wire.CLOSING:  # Its last look at the pipe may have been earlier.
            with contextlib.suppress(RuntimeError):
                self.ask(timeout)
            if wire.WORD.unpack_from(page, wire.STORED_AT)[0] < self._end:
                raise RuntimeError(_GONE)
        return True

    def _turn_page(self, size: int, timeout: float, *descriptors: int) -> None:
        """Start again at the top of a page that suits a write of `size` bytes."""
        self._limit, wanted = 0, max(PAGE_BYTES, 2 * size)
        if self._page and wanted // 2 + wire.FIRST_WRITE_AT <= len(self._page) <= 4 * wanted:
            self.ask(timeout, turns_page=True)
        else:
            self._page = None
            with _shared_file() as file:
                file.truncate(wanted)
                page = mmap.mmap(file.fileno(), wanted)
                self.ask(timeout, turns_page=True, descriptors=[file.fileno(), *descriptors])
            self._page = page
        self._end, self._limit = wire.FIRST_WRITE_AT, len(self._page)

    def ask(
        self,
        timeout: float,
        turns_page: bool = False,
        wants_rows: bool = False,
        descriptors: list[int] | None = None,
    ) -> None:
        self._requests, self._in_doubt = self._requests + 1, True
        request = wire.REQUEST.pack(self._requests, turns_page, wants_rows)
        extras = []
        if descriptors:
            extras.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)))
        with self._telling_if_gone():
            if self._limit:  # In case Ctrl-C came between the last write and its commit.
                self._pipe.write(wire.WORD.pack(self._end))
            self._socket.sendmsg([request], extras, wire.NO_SIGPIPE)
            while self._in_doubt:
                self._wait_for_news(timeout, wants_rows)
                data = self._socket.recv(wire.ANSWER.size)
                if not data:
                    raise BrokenPipeError
                answer = wire.Answer._make(wire.ANSWER.unpack(data))
                self._rows_allowed = answer.rows_allowed
                self._in_doubt = answer.number < self._requests
                if refusal := answer.refusal.rstrip(b"\0").decode(errors="ignore"):
                    self._numbers.clear()  # It may have been unable to unpickle a layout.
                    raise (ValidationError if answer.bad_input else RuntimeError)(refusal)

    def _wait_for_news(self, timeout: float, wants_rows: bool) -> None:
        deadline, progress = Deadline(timeout), wire.Progress()
        wanted = "the learner to catch up with samples_per_insert" if wants_rows else "the inbox"
        while not self._news.poll(1000 * min(timeout, _LOOK_AGAIN_SECONDS)):
            with contextlib.suppress(OSError):  # This process may be out of descriptors.
                data = Path(self._address + wire.PROGRESS_SUFFIX).read_bytes()
                progress = wire.Progress._make(wire.PROGRESS.unpack(data))
            if deadline.has_passed(progress.sampled if wants_rows else progress.stores):
                raise deadline.error(wanted, progress.inserted, progress.writers)

    @contextlib.contextmanager
    def _telling_if_gone(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionRefusedError, FileNotFoundError):
            raise RuntimeError(_GONE) from None
        except ConnectionError:
            with contextlib.suppress(OSError):  # An inbox that was killed could not tidy up.
                os.unlink(self._address)
                os.unlink(self._address + wire.PROGRESS_SUFFIX)
                os.rmdir(os.path.dirname(self._address))
            raise RuntimeError(_GONE) from None


def _shared_file() -> Any:
    """A file with no name. Where it can, it lies in memory, which a full disk does not affect."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlparts-inbox"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
