"""Keeps buffers usable in a forked child, whatever other threads were doing at the fork."""

import os
import threading
import weakref
from typing import Any

# A call that takes longer than this is a save or the like, which a fork can safely come between.
_PATIENCE_SECONDS = 1


_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_held_by_thread: dict[int, list[Any]] = {}


def new_lock(buffer: Any) -> Any:
    """Return a lock for `buffer`, which forks will wait for and then replace."""
    _buffers[id(buffer)] = buffer
    return threading.RLock()


class _CheckingLock:
    """The lock of a buffer whose files are the parent's. Each call ends with a check of them."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._lock = weakref.proxy(buffer), threading.RLock()
        self.acquire, self.release = self._lock.acquire, self._lock.release

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()
        self._buffer._contents_.storage.layout.memory.after_read()


def _alive() -> list[Any]:
    found = (reference() for reference in _buffers.valuerefs())
    return [buffer for buffer in found if buffer is not None and hasattr(buffer, "_contents_")]


def _wait_for_calls() -> None:
    held = _held_by_thread[threading.get_ident()] = []
    for lock in [buffer._lock_ for buffer in _alive()]:
        if lock.acquire(timeout=_PATIENCE_SECONDS):
            held.append(lock)


def _release_locks() -> None:
    for lock in _held_by_thread.pop(threading.get_ident(), ()):
        lock.release()


def _replace_locks() -> None:
    _release_locks()
    for buffer in _alive():
        shares_files = buffer._contents_.storage.layout.memory.is_inherited
        buffer._lock_ = _CheckingLock(buffer) if shares_files else threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_calls, after_in_parent=_release_locks, after_in_child=_replace_locks
    )
