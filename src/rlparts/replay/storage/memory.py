"""Where arrays and growing runs of bytes live: in RAM, or in nameless temporary files."""

import contextlib
import itertools
import math
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from rlparts.validation import Array, Shape, ValidationError, describe, invalid

_CACHE_LINE = 64
_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}
_ONE_WRITER = "Use an `Inbox` to write from other processes, or give each its own buffer."


class Extent(NamedTuple):
    """The shape and dtype of an array that is yet to be allocated."""

    shape: Shape
    dtype: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(np.dtype(self.dtype).itemsize)


def to_scratch_dir(path: str | os.PathLike[str] | None) -> str | None:
    """Accept None, or a directory that exists."""
    if path is None:
        return None
    if not (isinstance(path, str | os.PathLike) and os.path.isdir(os.path.expanduser(path))):
        raise invalid("scratch_dir", "a directory that exists", describe(path))
    return os.path.abspath(os.path.expanduser(path))


class Memory:
    """Allocates zeroed arrays, mapped from files in `scratch_dir` if there is one.

    A forked process shares those files. It may read them until their owner next writes, which it
    learns from a count of writes that both can see.
    """

    def __init__(self, scratch_dir: str | None = None) -> None:
        self.scratch_dir = scratch_dir
        self._owner, self._writes = 0, 0
        self._shared_writes = np.zeros(1, np.int64)

    def zeros(self, *extents: Extent) -> list[Array]:
        """Return one array for each extent, or refuse them all."""
        sizes = [0 if np.dtype(e.dtype).hasobject else _aligned(e.nbytes) for e in extents]
        with self.refusing(sum(extent.nbytes for extent in extents)):
            if self.scratch_dir is None or not any(sizes):
                # Ask for the sum first: the system would promise each array alone, then run out.
                np.empty(sum(sizes), np.uint8)
                return list(map(_zeros_in_ram, extents))
            with tempfile.TemporaryFile(dir=self.scratch_dir) as file:
                mapping = self.map(file, sum(sizes))  # One for all, as each holds a descriptor.
            starts = itertools.accumulate(sizes, initial=0)
            return [
                np.ndarray(*extent, mapping, start) if size else np.zeros(*extent)
                for extent, size, start in zip(extents, sizes, starts, strict=False)
            ]

    @contextlib.contextmanager
    def refusing(self, nbytes: int) -> Iterator[None]:
        """Turn a failure to allocate `nbytes` into an error that says what to do."""
        try:
            yield
        except (MemoryError, ValueError, OSError, OverflowError) as error:
            room = f"disk in {self.scratch_dir} ({error})" if self.scratch_dir else "memory"
            raise ValidationError(
                f"capacity: needs {nbytes} bytes ({nbytes / 1e9:,.1f} GB) of {room}, which cannot"
                " be allocated. Lower it, pin smaller dtypes, or pass a `scratch_dir` with room."
            ) from error

    def map(self, file: IO[bytes], nbytes: int) -> mmap.mmap:
        """Extend a file in `scratch_dir` to `nbytes`, and map it."""
        assert self.scratch_dir
        if nbytes - os.fstat(file.fileno()).st_size > shutil.disk_usage(self.scratch_dir).free:
            raise OSError("too little free space")
        if not self._owner:
            self._shared_writes = np.ndarray(1, np.int64, mmap.mmap(-1, 8))
            self._owner = os.getpid()
        file.truncate(nbytes)
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, nbytes)  # Or a full disk is a bus error later.
        return _advised(mmap.mmap(file.fileno(), nbytes), on_disk=True)

    @property
    def is_inherited(self) -> bool:
        """Whether the files belong to a process that this one was forked from."""
        return self._owner not in (0, os.getpid())

    def before_write(self) -> None:
        """Refuse to write into another process's files, and tell forked readers of ours."""
        if self._owner:
            if self.is_inherited:
                got = "one from a forked process, which shares its files"
                raise invalid("scratch_dir", "writes from the buffer's owner", got, _ONE_WRITER)
            self._writes += 1
            self._shared_writes[0] = self._writes

    def after_read(self) -> None:
        """Refuse what a forked process has read, if the owner has written since the fork."""
        if self._shared_writes[0] != self._writes:
            got = "files that the parent process has written to since"
            remedy = "Fork again after writing, or keep the buffer in RAM."
            raise invalid("scratch_dir", "the rows as they were at the fork", got, remedy)


class Arena:
    """A growing run of bytes for rows of varying size or for frames, handed out in whole units.

    Nothing is given back one row at a time. Now and then the owner tells `keep` what is still in
    use, and the gaps are filled again. So a write that fails half way leaks nothing for long.

    Attributes:
        used: The end of the last allocation, in units. Memory beyond it has not been touched.
        fresh: How many units were handed out since the last `keep`.
    """

    def __init__(self, memory: Memory, unit: int = 1, expected: int = 0) -> None:
        self.unit, self.used, self.fresh = unit, 0, 0
        self._gaps: list[tuple[int, int]] = []  # Size and start, by size.
        self._next = self._end = 0  # The gap that is being filled.
        self._memory, self._file = memory, None
        with memory.refusing(expected * unit):
            if memory.scratch_dir is not None:
                self._file = tempfile.TemporaryFile(dir=memory.scratch_dir)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self.data = self._map(max(expected * unit, mmap.PAGESIZE))

    def add(self, data: bytes | memoryview) -> int:
        """Store a whole number of units, and return their start."""
        unit, nbytes = self.unit, len(data)
        start = self.allocate(nbytes // unit)
        self.data[start * unit : start * unit + nbytes] = data
        return start

    def allocate(self, size: int) -> int:
        """Return the start of `size` free units."""
        self.fresh += size
        if self._next + size <= self._end or self._open_gap(size):
            self._next += size
            return self._next - size
        nbytes = (self.used + size) * self.unit
        if nbytes > len(self.data):
            with self._memory.refusing(nbytes):
                self._grow(nbytes + nbytes // 4)
        self.used += size
        return self.used - size

    def _open_gap(self, size: int) -> bool:
        """Go on in the smallest gap that has room, if there is one."""
        gaps = self._gaps
        if not gaps or gaps[-1][0] < size:
            return False
        room, start = gaps.pop(bisect_left(gaps, (size, 0)))
        rest = self._end - self._next, self._next
        self._next, self._end = start, start + room
        if rest[0] * 4 > size:
            insort(gaps, rest)
        return True

    def keep(self, starts: Array, stops: Array) -> None:
        """Free all but these allocations, which come in ascending order."""
        gaps, used = [], 0
        if len(starts):
            # Slivers would cost more to list than they hold. They join their neighbours later.
            least = max(1, int(stops.sum() - starts.sum()) // (4 * len(starts)))
            sizes = starts[1:] - stops[:-1]
            (found,) = (sizes >= least).nonzero()
            gaps = list(zip(sizes[found].tolist(), stops[found].tolist(), strict=True))
            gaps, used = sorted([(starts.item(0), 0), *gaps]), stops.item(-1)
        self._gaps, self._next, self._end, self.used, self.fresh = gaps, 0, 0, used, 0

    def read(self, spans: Array) -> list[bytes]:
        """Copy bytes out, from `[B, 2]` starts and stops."""
        data, starts, stops = self.data, spans[:, 0].tolist(), spans[:, 1].tolist()
        return [data[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def units(self) -> Array:
        """Return a `[used, unit]` view. Drop it soon: while it lives, growing takes a copy."""
        return np.ndarray((self.used, self.unit), np.uint8, self.data)

    def check_valid(self, starts: Array, stops: Array) -> None:
        """Assert that these allocations, which are all that are in use, and the gaps are apart."""
        spans = [*zip(starts, stops, strict=True), (self._next, self._end)]
        spans += [(start, start + size) for size, start in self._gaps]
        edges = [edge for span in sorted(spans) if span[0] < span[1] for edge in span]
        assert edges == sorted(edges)
        assert max(edges, default=0) <= self.used <= len(self.data) // self.unit

    def _map(self, nbytes: int) -> mmap.mmap:
        if self._file:
            return self._memory.map(self._file, nbytes)
        return _advised(mmap.mmap(-1, nbytes, **_PRIVATE), on_disk=False)

    def _grow(self, nbytes: int) -> None:
        if self._file:
            self.data = self._map(nbytes)
            return
        try:
            self.data.resize(nbytes)
        except (AttributeError, SystemError, BufferError):  # On macOS, or under a live view.
            larger = self._map(nbytes)
            larger[: len(self.data)] = self.data
            self.data = larger


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _CACHE_LINE) * _CACHE_LINE


def _zeros_in_ram(extent: Extent) -> Array:
    if np.dtype(extent.dtype).hasobject or not extent.nbytes:
        return np.zeros(*extent)
    raw = np.zeros(extent.nbytes + _CACHE_LINE, np.uint8)
    # Aligned, so that a short row lies in one cache line.
    return np.ndarray(*extent, raw, -raw.ctypes.data % _CACHE_LINE)


def _advised(mapping: mmap.mmap, on_disk: bool) -> mmap.mmap:
    if sys.platform == "linux":
        # Huge pages read faster while they are in memory, but otherwise load 2 MB a row.
        fits = not on_disk or len(mapping) < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
        with contextlib.suppress(OSError):  # Advice, which a kernel may not know.
            mapping.madvise(mmap.MADV_HUGEPAGE if fits else mmap.MADV_RANDOM)
    return mapping
