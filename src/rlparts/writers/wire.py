"""What joins one writer to an inbox: a page of shared memory, a pipe and a Unix socket.

The writer copies a write onto its page, and then puts the offset of the write's end into the pipe.
That is the commit: it happens whole or not at all, and both page and pipe outlive the writer. The
inbox stores whatever lies before the last offset that it finds.

The socket carries the rest. The writer sends a `Request`, and gets its `Answer` once all its writes
are stored. It has to ask whenever its page is full, which is what holds it back. Either side learns
of the other's death from the socket's end. The writer keeps both ends of the pipe open, since a
write to a pipe that has no reader raises SIGPIPE.

A file beside the socket holds the inbox's `Progress`, which writers read during a long wait.
"""

from __future__ import annotations

import os
import socket
import struct
import threading
import weakref
from typing import Any, NamedTuple, TypeVar

End = TypeVar("End")

WORD = struct.Struct("q")

# A page starts with a signal from the inbox, and with the offset up to which it has stored. Each
# write starts with a word, `count * MAX_LAYOUTS + number`. Layout number `PICKLED` is followed by
# `count` bytes of a pickle, and any other by `count` rows.
SIGNAL_AT, STORED_AT, FIRST_WRITE_AT = 0, 8, 16
QUIET, REFUSED, CLOSING = range(3)
PICKLED, MAX_LAYOUTS = 0, 256


class Request(NamedTuple):
    """One that turns the page may bring a new page's descriptor. The first also brings the pipe's.

    Attributes:
        number: Counts a writer's requests, since it may have given up on earlier ones.
        turns_page: Whether the next write will start at the top of the page.
        wants_rows: Whether the answer should wait until the ratio allows some rows.
    """

    number: int
    turns_page: bool
    wants_rows: bool


class Answer(NamedTuple):
    """Says that every write before the request `number` has been dealt with.

    Attributes:
        number: That of the request.
        rows_allowed: How many rows the writer may send before it asks again.
        bad_input: Whether `refusal` was a `ValidationError`.
        refusal: Why a write or the request's descriptors were refused, if they were.
    """

    number: int
    rows_allowed: float
    bad_input: bool
    refusal: bytes


class Progress(NamedTuple):
    """How an inbox gets on.

    Attributes:
        stores: How often it has passed writes to the buffer.
        sampled: The rows that the learner has drawn.
        inserted: The rows that the buffer has gained from writers.
        writers: The writers that are connected.
    """

    stores: int = 0
    sampled: int = 0
    inserted: int = 0
    writers: int = 0


REQUEST, ANSWER = struct.Struct("q??"), struct.Struct("qd?2000s")
PROGRESS, PROGRESS_SUFFIX = struct.Struct("4q"), ".progress"
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

# A forked child that kept these open would hide the death of its parent from the other side.
_ends: weakref.WeakSet[Any] = weakref.WeakSet()
no_forks = threading.RLock()


def not_inherited(end: End) -> End:
    """Have forked children close this socket or file. Open it and call this under `no_forks`."""
    _ends.add(end)
    return end


def _close_in_child() -> None:
    for end in list(_ends):
        end.close()
    no_forks.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=_close_in_child
    )
