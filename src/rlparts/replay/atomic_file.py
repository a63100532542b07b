"""Replacing a file so that a crash at any moment leaves the old one or the new one."""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator
from typing import IO

if os.name == "posix":
    import fcntl


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path` only once it is whole and on disk."""
    for leftover in glob.glob(f"{glob.escape(path)}.{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError), open(leftover, "rb") as file:
            _claim(file)  # Fails unless its writer is dead.
            os.unlink(leftover)
    partial = f"{path}.{os.urandom(8).hex()}.partial"
    try:
        with open(partial, "xb") as output:
            _claim(output)
            if os.path.exists(path):
                shutil.copymode(path, partial)
            yield output
            output.flush()
            os.fsync(output.fileno())
            if os.name != "posix":
                output.close()  # Windows renames no open file.
            os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    if os.name == "posix":  # The rename is durable only once its directory is.
        directory = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _claim(file: IO[bytes]) -> None:
    if os.name == "posix":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
