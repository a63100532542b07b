"""A writer's transport to an inbox. `wire` describes the protocol."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

from rlparts.validation import ValidationError
from rlparts.writers import wire
from rlparts.writers.layout import Layout, Packed
from rlparts.writers.write import Portable, Write

PAGE_BYTES = 2**22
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
        self._numbers: dict[Layout, int] = {}
        with wire.no_forks:
            self._socket = wire.not_inherited(socket.socket(socket.AF_UNIX))
            far, near = os.pipe()
            self._pipe = wire.not_inherited(open(near, "wb", buffering=0))  # noqa: SIM115
            far_end = wire.not_inherited(open(far, "rb", buffering=0))  # noqa: SIM115
        for end in self._socket, self._pipe:
            weakref.finalize(self, end.close).atexit = False  # Others may still write at exit.
        os.set_blocking(near, False)
        with far_end, self._waiting(timeout, "the inbox"):
            self._socket.connect(address)
            socket.send_fds(self._socket, [wire.REQUEST.pack(0, False, False)], [far])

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
        try:
            if not self._pipe.write(wire.WORD.pack(self._end)):
                self._end = start
                return False
        except BrokenPipeError:
            raise self._hung_up() from None
        if page[wire.SIGNAL_AT] == wire.CLOSING:  # Its last look at the pipe may have been earlier.
            with contextlib.suppress(RuntimeError):
                self.ask(timeout)
            if wire.WORD.unpack_from(page, wire.STORED_AT)[0] < self._end:
                raise RuntimeError(_GONE)
        return True

    def _turn_page(self, size: int, timeout: float) -> None:
        """Start again at the top of a page that suits a write of `size` bytes."""
        self._limit, wanted = 0, max(PAGE_BYTES, 2 * size)
        if self._page and wanted // 2 + wire.FIRST_WRITE_AT <= len(self._page) <= 4 * wanted:
            self.ask(timeout, turns_page=True)
        else:
            self._page = None
            with _shared_file() as file:
                file.truncate(wanted)
                page = mmap.mmap(file.fileno(), wanted)
                self.ask(timeout, turns_page=True, descriptors=[file.fileno()])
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
        wanted = "the learner to catch up with samples_per_insert" if wants_rows else "the inbox"
        with self._waiting(timeout, wanted):
            if self._limit:  # In case Ctrl-C came between the last write and its commit.
                self._pipe.write(wire.WORD.pack(self._end))
            socket.send_fds(self._socket, [request], descriptors or [])
            while self._in_doubt:
                if not (data := self._socket.recv(wire.ANSWER.size)):
                    raise BrokenPipeError
                answer = wire.Answer._make(wire.ANSWER.unpack(data))
                self._rows_allowed = answer.rows_allowed
                self._in_doubt = answer.number < self._requests
                if refusal := answer.refusal.rstrip(b"\0").decode(errors="ignore"):
                    self._numbers.clear()  # It may have been unable to unpickle a layout.
                    kind = ValidationError if answer.bad_input else RuntimeError
                    raise kind(f"{refusal} (In an earlier write, which was not stored.)")

    @contextlib.contextmanager
    def _waiting(self, timeout: float, wanted: str) -> Iterator[None]:
        self._socket.settimeout(timeout)
        try:
            yield
        except TimeoutError:
            raise TimeoutError(f"Waited {timeout} s for {wanted}.") from None
        except (ConnectionRefusedError, FileNotFoundError):
            raise RuntimeError(_GONE) from None
        except ConnectionError:
            raise self._hung_up() from None

    def _hung_up(self) -> RuntimeError:
        with contextlib.suppress(OSError):  # An inbox that was killed could not tidy up.
            os.unlink(self._address)
            os.rmdir(os.path.dirname(self._address))
        return RuntimeError(_GONE)


def _shared_file() -> Any:
    """A file with no name. Where it can, it lies in memory, which a full disk does not affect."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlparts-inbox"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
