"""Replacing a file so that a crash at any moment leaves the old one or the new one."""

import errno
import glob
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from rlparts.validation import describe, invalid

if os.name == "posix":
    import fcntl

_ABANDONED_AFTER = 3600  # Seconds without a write, where no lock can tell that its writer is dead.
_own_partials: set[str] = set()  # A signal handler's save must leave the one it interrupted alone.


def resolve(path: str | os.PathLike[str]) -> str:
    """Return the absolute path of the file that a user means, with `~` and symlinks followed.

    The file need not exist.

    Raises:
        ValidationError: `path` is not a path, or names a FIFO, a socket or a device.
        OSError: `path` is a folder, or its folder is missing.
    """
    if not isinstance(path, str | os.PathLike):
        raise invalid("path", "a str or a Path", describe(path))
    given = os.fsdecode(path)
    expanded = os.path.expanduser(given)
    if os.path.isdir(expanded):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), given)
    if os.path.exists(expanded) and not os.path.isfile(expanded):
        raise invalid("path", "a regular file", f"a FIFO, socket or device at {given}")
    target = os.path.realpath(expanded)
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(errno.ENOENT, "No such folder for the file", given)
    return target


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path` only once it is whole and on disk.

    The sync and the rename happen on leaving the block. If it raises, `path` stays as it was. Of
    two writers at once, the later to finish wins.

    Raises:
        ValidationError: As `resolve`.
        OSError: As `resolve`, or the file cannot be written.
    """
    target = resolve(path)
    for leftover in glob.glob(f"{glob.escape(target)}.{'[0-9a-f]' * 16}.partial"):
        if leftover not in _own_partials:
            with suppress(OSError):
                _remove_if_abandoned(leftover)
    while True:
        partial = f"{target}.{os.urandom(8).hex()}.partial"
        try:
            _own_partials.add(partial)
            with open(partial, "xb") as output:
                if not _claim(output):
                    continue
                with suppress(OSError):  # No old file, or a mount without modes.
                    shutil.copymode(target, partial)
                yield output
                output.flush()
                os.fsync(output.fileno())
                if os.name != "posix":
                    output.close()  # Windows renames no open file.
                os.replace(partial, target)
                break
        finally:
            _own_partials.discard(partial)
            with suppress(OSError):
                os.unlink(partial)
    _sync_folder(os.path.dirname(target))


def _claim(output: IO[bytes]) -> bool:
    """Lock a new file as ours. False if another process has just taken it for a leftover."""
    if os.name == "posix":
        with suppress(OSError):  # Lustre and some NFS mounts have no locks.
            fcntl.flock(output, fcntl.LOCK_EX)
    return os.path.exists(output.name)


def _remove_if_abandoned(leftover: str) -> None:
    """Remove a killed writer's file. Raises `OSError` if its writer is alive."""
    if os.name != "posix":
        os.unlink(leftover)  # Windows refuses while the writer has it open.
        return
    try:
        with open(leftover, "r+b") as file:  # NFS locks only a file that is open for writing.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(leftover)
    except BlockingIOError:
        raise
    except OSError:
        if time.time() - os.path.getmtime(leftover) > _ABANDONED_AFTER:
            os.unlink(leftover)


def _sync_folder(folder: str) -> None:
    """Make a rename durable. Windows and some file systems cannot, and the file is saved anyway."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
