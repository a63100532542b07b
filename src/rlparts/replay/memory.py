"""Where columns live: in RAM, or in nameless temporary files."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import shutil
import sys
import tempfile
from typing import Any

import attrs
import numpy as np

from rlparts.validation import Array, ValidationError, describe, invalid

_CACHE_LINE = 64


def check_scratch_dir(path: Any) -> str | None:
    if path is not None and not (isinstance(path, str | os.PathLike) and os.path.isdir(path)):
        raise invalid("scratch_dir", "a directory that exists", describe(path))
    return None if path is None else os.path.abspath(path)


@attrs.frozen
class Memory:
    """Allocates zeroed arrays, mapped from files in `scratch_dir` if there is one."""

    scratch_dir: str | None

    def zeros(self, *layouts: tuple[tuple[int, ...], Any]) -> list[Array]:
        """Give one array for each `(shape, dtype)`, or refuse them all."""
        nbytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts)
        try:
            # Ask for the sum first: the system would promise each array alone, then run out.
            if self.scratch_dir is None:
                np.empty(nbytes, np.uint8)
            elif nbytes > shutil.disk_usage(self.scratch_dir).free:
                raise OSError("too little free space")
            return [self._zeros(shape, np.dtype(dtype), nbytes) for shape, dtype in layouts]
        except (MemoryError, ValueError, OSError) as error:
            place = (
                "memory" if self.scratch_dir is None else f"disk in {self.scratch_dir} ({error})"
            )
            raise ValidationError(
                f"capacity: needs {nbytes} bytes ({nbytes / 1e9:,.1f} GB) of {place}, which cannot"
                " be allocated. Lower it, pin smaller dtypes, or pass a `scratch_dir` with room."
            ) from error

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any], total: int) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or not nbytes:
            return np.zeros(shape, dtype)
        if self.scratch_dir is None:  # Aligned, so that a short row lies in one cache line.
            raw = np.zeros(nbytes + _CACHE_LINE, np.uint8)
            return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _CACHE_LINE)
        with tempfile.TemporaryFile(dir=self.scratch_dir) as file:
            file.truncate(nbytes)
            mapping = mmap.mmap(file.fileno(), nbytes)
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, nbytes)  # Or a full disk is a bus error later.
                # Huge pages read as fast as RAM while cached, but otherwise load 2 MB a row.
                cached = total < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
                with contextlib.suppress(OSError):  # Advice, which a kernel may not know.
                    mapping.madvise(mmap.MADV_HUGEPAGE if cached else mmap.MADV_RANDOM)
            return np.ndarray(shape, dtype, mapping)
