"""How frames lie in an arena of equal pages. A reference to a frame is an int64."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlparts.replay.columns import zstd
from rlparts.replay.storage.memory import Arena, Memory
from rlparts.saving.state import CHUNK_BYTES, Rows
from rlparts.validation import Array, State, check_count

_FRAMES_A_PACKED_PAGE = 64
_KEYS_A_LAP = 4


class FramePages:
    """One frame a page, and a reference is the page's number.

    Pages that were never used cost no memory, so the arena reserves more than it expects to need.
    """

    references_a_page = 1
    spare_pages = 8  # This many may be dead before the first sweep.

    def __init__(self, page_bytes: int, pages: int, memory: Memory) -> None:
        self.arena = Arena(memory, page_bytes, pages)

    def add(self, frame: bytes | memoryview) -> int:
        return self.arena.add(frame)

    def read(self, references: Array, more_follow: bool) -> Array:
        """Return the frames' bytes, in order. With `more_follow`, the next read shares some."""
        return self.arena.units().take(references, 0)

    def keep(self, pages: Array) -> None:
        """Free all but these pages, which come in ascending order."""
        self.arena.keep(pages, pages + 1)

    def page_of(self, references: Array) -> Array:
        return references // self.references_a_page if self.references_a_page > 1 else references

    def checkpoint_state(self, numbers: Array) -> State:
        """Describe the pages of these numbers."""
        arena, step = self.arena, 1 + CHUNK_BYTES // self.arena.unit

        def chunks() -> Iterator[Array]:
            for start in range(0, len(numbers), step):
                yield arena.units().take(numbers[start : start + step], 0)

        pages = Rows((len(numbers), arena.unit), np.dtype(np.uint8), chunks)
        return {"numbers": Rows.of([numbers]), "pages": pages}

    @contextmanager
    def restore_state(self, state: State, references: list[Array]) -> Iterator[None]:
        """Fill new pages, with no gaps between them, and renumber the `references` to match."""
        count = check_count("pages", state["pages"].shape[0], 0)
        self.arena.allocate(count)
        state["pages"].copy_into([self.arena.units()])
        numbers = state["numbers"].to_vector(np.int64, count)
        yield
        for piece in Rows.of(references).pieces():
            saved = self.page_of(piece)
            pages = numbers.searchsorted(saved)
            if not len(numbers) or (numbers.take(pages, mode="clip") != saved).any():
                raise ValueError("a step refers to a frame that is missing")
            piece += (pages - saved) * self.references_a_page


class PackedFramePages(FramePages):
    """A page holds a key frame, then frames that zstd packed with that as their dictionary.

    A reference is a frame's offset in the arena, shifted left, plus its size in bytes.
    """

    spare_pages = 0

    def __init__(self, frame_bytes: int, frames: int, memory: Memory) -> None:
        # Atari frames pack to less than a tenth; the arena grows for frames that do not.
        pages = 2 + frames // (10 * _FRAMES_A_PACKED_PAGE)
        super().__init__(frame_bytes * _FRAMES_A_PACKED_PAGE, pages, memory)
        self._frame_bytes, self._size_bits = frame_bytes, (frame_bytes * 2 + 64).bit_length()
        self.references_a_page = self.arena.unit << self._size_bits
        self._offset = self._end = 0  # The room that is left in the open page.
        # Pages share keys, since a decompressor takes longer to build than a frame to unpack.
        self._added, self._next_key, self._key_life = 0, 0, frames // _KEYS_A_LAP
        self._key = b""
        self._pack: Callable[[bytes | memoryview], bytes] = bytes
        self._unpackers: dict[int, Any] = {}  # By page.
        self._unpacker_for = functools.lru_cache(4 * _KEYS_A_LAP)(_unpacker)
        self._unpacked: dict[int, bytes] = {}

    def add(self, frame: bytes | memoryview) -> int:
        data = self._pack(frame)
        if self._offset + len(data) > self._end:
            self._open_page(frame)
            data = self._pack(frame)
        start, self._offset = self._offset, self._offset + len(data)
        self.arena.data[start : self._offset] = data
        self._added += 1
        return start << self._size_bits | len(data)

    def _open_page(self, frame: bytes | memoryview) -> None:
        self._offset = self._end = 0
        if self._added >= self._next_key:  # Soon at first, in case that was a title screen.
            key = bytes(frame)
            pack = zstd().ZstdCompressor(1, _dictionary(key)).compress
            self._key, self._pack = key, pack
            self._next_key = self._added + min(self._added, self._key_life)
        # The zeros keep bits of dropped frames out of checkpoints.
        page = self.arena.add(self._key.ljust(self.arena.unit, b"\0"))
        self._unpackers.pop(page, None)
        start = page * self.arena.unit
        self._offset, self._end = start + self._frame_bytes, start + self.arena.unit

    def read(self, references: Array, more_follow: bool) -> Array:
        wanted, frames = references.ravel().tolist(), {} if more_follow else self._unpacked
        new = np.fromiter(set(wanted).difference(frames), np.int64)
        new.sort()
        starts, sizes = np.divmod(new, 1 << self._size_bits)
        size, unpackers, data = self.arena.unit, self._unpackers, self.arena.data
        pages = (starts // size).tolist()
        for page in set(pages).difference(unpackers):
            key = data[page * size : page * size + self._frame_bytes]
            unpackers[page] = self._unpacker_for(key)
        spans = zip(pages, starts.tolist(), (starts + sizes).tolist(), strict=True)
        unpacked = [unpackers[page](data[start:end]) for page, start, end in spans]
        frames.update(zip(new.tolist(), unpacked, strict=True))
        self._unpacked = frames if more_follow else {}
        return np.frombuffer(bytearray().join(map(frames.__getitem__, wanted)), np.uint8)

    def keep(self, pages: Array) -> None:
        self._unpacked = {}
        if self._end and self._end // self.arena.unit - 1 not in pages:
            self._offset = self._end = 0
        super().keep(pages)


def _dictionary(key: bytes) -> Any:
    return zstd().ZstdCompressionDict(key, zstd().DICT_TYPE_RAWCONTENT)


def _unpacker(key: bytes) -> Any:
    return zstd().ZstdDecompressor(_dictionary(key)).decompress
