"""Where frames are kept. A reference to a frame is an int64."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlparts.replay.encoding import Rows
from rlparts.replay.memory import Memory
from rlparts.validation import Array, check_count, import_extra

_FRAMES_A_PACKED_PAGE = 32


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
    """A page holds one plain frame, then frames that zstd packed with it as their dictionary.

    A reference is a frame's offset in the pool, shifted left, plus its size in bytes. A frame
    that packing does not shrink is kept plain, which its size tells.
    """

    def __init__(self, frame_bytes: int, frames: int, memory: Memory) -> None:
        # Atari frames pack to less than a tenth; the pool grows for frames that do not.
        pages = 2 + frames // (10 * _FRAMES_A_PACKED_PAGE)
        super().__init__(frame_bytes * _FRAMES_A_PACKED_PAGE, pages, memory)
        self._zstd = import_extra("zstandard", "compress")
        self._frame_bytes, self._size_bits = frame_bytes, frame_bytes.bit_length()
        self._offset = self._end = 0  # The room that is left in the open page.
        self._unpacked: dict[int, Any] = {}

    def add(self, frame: bytes | memoryview) -> int:
        data = self._compressor.compress(frame) if self._offset < self._end else frame
        data = data if len(data) < len(frame) else frame
        if self._offset + len(data) > self._end:
            page = self._free.pop() if self._free else self._fresh_page()
            self._pages[page] = 0  # Or a checkpoint would carry bits of dropped frames.
            self._offset, self._end = page * self._page_bytes, (page + 1) * self._page_bytes
            self._compressor: Any = self._zstd.ZstdCompressor(1, self._dictionary(frame))
            data = frame
        start, self._offset = self._offset, self._offset + len(data)
        self._bytes[start : self._offset] = data
        return start << self._size_bits | len(data)

    def read(self, references: Array, more_follow: bool) -> Array:
        wanted, frames = references.ravel().tolist(), self._unpacked
        page_end = 0
        for reference in sorted(set(wanted).difference(frames)):
            start, size = divmod(reference, 1 << self._size_bits)
            frame = self._bytes[start : start + size]
            if size < self._frame_bytes:
                if start >= page_end:
                    page = start - start % self._page_bytes
                    key = self._dictionary(self._bytes[page : page + self._frame_bytes])
                    unpack, page_end = (
                        self._zstd.ZstdDecompressor(key).decompress,
                        page + self._page_bytes,
                    )
                frame = unpack(frame)
            frames[reference] = frame
        self._unpacked = frames if more_follow else {}
        return np.frombuffer(bytearray().join(map(frames.__getitem__, wanted)), np.uint8)

    def keep(self, in_use: Array) -> None:
        super().keep(in_use)
        self._unpacked = {}
        if self._end and not in_use[self._end // self._page_bytes - 1]:
            self._offset = self._end = 0

    def page_of(self, references: Array) -> Array:
        return (references >> self._size_bits) // self._page_bytes

    def _dictionary(self, frame: bytes | memoryview) -> Any:
        return self._zstd.ZstdCompressionDict(frame, self._zstd.DICT_TYPE_RAWCONTENT)
