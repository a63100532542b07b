"""Where frames are kept. A reference to a frame is an int64."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlparts.replay.encoding import Rows
from rlparts.replay.memory import Memory
from rlparts.validation import Array, check_count, import_extra

_FRAMES_A_PACKED_PAGE = 64
_KEYS_A_LAP = 4


class FramePool:
    """Pages of one frame each.

    Pages that were never used cost no memory, so the pool reserves more than it expects to need.
    """

    def __init__(self, page_bytes: int, pages: int, memory: Memory) -> None:
        self._memory = memory
        (self._pages,) = memory.zeros(((pages, page_bytes), np.uint8))
        self._bytes, self._page_bytes = self._pages.reshape(-1).data, page_bytes
        self.used = 0
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return self.used * self._page_bytes

    def add(self, frame: bytes | memoryview) -> int:
        page = self._free.pop() if self._free else self._fresh_page()
        self._bytes[page * self._page_bytes : (page + 1) * self._page_bytes] = frame
        return page

    def read(self, references: Array, more_follow: bool) -> Array:
        """Give the frames' bytes, in order. `more_follow` says the next read will share frames."""
        return self._pages.take(references, 0)

    def keep(self, in_use: Array) -> None:
        """Free the pages that this mask leaves out."""
        self._free = np.flatnonzero(~in_use)[::-1].tolist()

    def page_of(self, references: Array) -> Array:
        return references

    def _fresh_page(self) -> int:
        self._reserve(self.used + 1)
        self.used += 1
        return self.used - 1

    def _reserve(self, pages: int) -> None:
        if pages > len(self._pages):
            shape = max(pages, 2 * len(self._pages)), self._page_bytes
            (larger,) = self._memory.zeros((shape, np.uint8))
            larger[: self.used] = self._pages[: self.used]
            self._pages, self._bytes = larger, larger.reshape(-1).data

    def to_state(self, in_use: Array) -> dict[str, Any]:
        numbers, pages = np.flatnonzero(in_use), self._pages

        def chunks() -> Iterator[Array]:
            for start in range(0, len(numbers), rows.rows_per_chunk):
                yield pages.take(numbers[start : start + rows.rows_per_chunk], 0)

        rows = Rows((len(numbers), self._page_bytes), pages.dtype, chunks)
        return {"numbers": Rows.of([numbers]), "pages": rows}

    def load(self, state: Mapping[str, Any]) -> None:
        numbers = np.concatenate([np.zeros(0, np.int64), *state["numbers"].chunks()])
        used = check_count("pages", numbers.max(initial=-1) + 1, 0)
        self._reserve(used)
        self.used = used
        self.keep(np.bincount(numbers) > 0)
        for chunk in state["pages"].chunks():
            self._pages[numbers[: len(chunk)]], numbers = chunk, numbers[len(chunk) :]
        if len(numbers):
            raise ValueError("frames are missing")


class PackedFramePool(FramePool):
    """A page holds a key frame, then frames that zstd packed with that as their dictionary.

    A reference is a frame's offset in the pool, shifted left, plus its size in bytes.
    """

    def __init__(self, frame_bytes: int, frames: int, memory: Memory) -> None:
        # Atari frames pack to less than a tenth; the pool grows for frames that do not.
        pages = 2 + frames // (10 * _FRAMES_A_PACKED_PAGE)
        super().__init__(frame_bytes * _FRAMES_A_PACKED_PAGE, pages, memory)
        self._frame_bytes, self._size_bits = frame_bytes, (frame_bytes * 2 + 64).bit_length()
        self._offset = self._end = 0  # The room that is left in the open page.
        # Pages share keys, since a decompressor takes longer to build than a frame to unpack.
        self._added, self._next_key, self._key_life = 0, 0, frames // _KEYS_A_LAP
        self._unpackers: dict[int, Any] = {}  # By page.
        self._unpacker_for = functools.lru_cache(4 * _KEYS_A_LAP)(_unpacker)
        self._unpacked: dict[int, bytes] = {}

    def add(self, frame: bytes | memoryview) -> int:
        if not self._end or self._offset + len(data := self._pack(frame)) > self._end:
            self._open_page(frame)
            data = self._pack(frame)
        start, self._offset = self._offset, self._offset + len(data)
        self._bytes[start : self._offset] = data
        self._added += 1
        return start << self._size_bits | len(data)

    def _open_page(self, frame: bytes | memoryview) -> None:
        page = self._free.pop() if self._free else self._fresh_page()
        if self._added >= self._next_key:  # Soon at first, in case that was a title screen.
            self._key, self._next_key = bytes(frame), self._added + min(self._added, self._key_life)
            self._pack = zstd().ZstdCompressor(1, _dictionary(self._key)).compress
        start = page * self._page_bytes
        self._offset, self._end = start + self._frame_bytes, start + self._page_bytes
        self._pages[page] = 0  # Or a checkpoint would carry bits of dropped frames.
        self._bytes[start : self._offset] = self._key
        self._unpackers.pop(page, None)

    def read(self, references: Array, more_follow: bool) -> Array:
        wanted, frames = references.ravel().tolist(), self._unpacked
        new = np.fromiter(set(wanted).difference(frames), np.int64)
        new.sort()
        starts, sizes = np.divmod(new, 1 << self._size_bits)
        pages, unpackers, data = (starts // self._page_bytes).tolist(), self._unpackers, self._bytes
        for page in set(pages).difference(unpackers):
            unpackers[page] = self._unpacker_for(self._pages[page, : self._frame_bytes].tobytes())
        places = zip(pages, starts.tolist(), (starts + sizes).tolist(), strict=True)
        unpacked = [unpackers[page](data[start:end]) for page, start, end in places]
        frames.update(zip(new.tolist(), unpacked, strict=True))
        self._unpacked = frames if more_follow else {}
        return np.frombuffer(bytearray().join(map(frames.__getitem__, wanted)), np.uint8)

    def keep(self, in_use: Array) -> None:
        super().keep(in_use)
        self._unpacked = {}
        if self._end and not in_use[self._end // self._page_bytes - 1]:
            self._offset = self._end = 0

    def page_of(self, references: Array) -> Array:
        return (references >> self._size_bits) // self._page_bytes


def zstd() -> Any:
    return import_extra("zstandard", "compress")


def _dictionary(key: bytes) -> Any:
    return zstd().ZstdCompressionDict(key, zstd().DICT_TYPE_RAWCONTENT)


def _unpacker(key: bytes) -> Any:
    return zstd().ZstdDecompressor(_dictionary(key)).decompress
