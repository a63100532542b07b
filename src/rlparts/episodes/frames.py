"""Frame sharing: a stack of frames is stored as references, and a frame that repeats only once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.frame_pool import FramePool, PackedFramePool, zstd
from rlparts.episodes.links import NO_STEP
from rlparts.nest import join
from rlparts.replay.fields import Field
from rlparts.replay.memory import Memory
from rlparts.replay.ring import Ring
from rlparts.validation import (
    Array,
    check_count,
    check_flag,
    checked,
    describe,
    invalid,
)

# A stack's bytes, frame after frame, and the reference of each frame.
Stack = tuple[bytes, list[int]]
NO_STACK: Stack = (b"", [])
_SWEEPS_A_LAP = 128  # So dead frames take at most that share of the pool.
_STEPS_AT_ONCE = 2**14


@attrs.frozen
class Frames:
    """Says that the observation, or its field `key`, is `stack` frames along `axis`."""

    stack: int = attrs.field(**checked(check_count, "stack"))
    axis: int = attrs.field(default=0, **checked(check_count, "axis", -64, 63))
    key: Any = None
    compress: bool = attrs.field(default=False, **checked(check_flag, "compress"))

    def __attrs_post_init__(self) -> None:
        if self.compress:
            zstd()  # So that a missing extra shows now, not at the first step.

    def path_in(self, observation: str) -> str:
        return observation if self.key is None else join(observation, self.key)


class FrameStore:
    """Turns the stacks of `obs` and `next_obs` into references, and back."""

    _newest: dict[int, tuple[int, Stack]]  # By stream: an id and its `next_obs`.
    _last_user: Array  # By page: the newest step that refers to it,
    _unmarked: int  # among the steps before this one.

    def __init__(self, frames: Frames, field: Field, ring: Ring, memory: Memory) -> None:
        shape, axis = field.shape, frames.axis
        if not -len(shape) <= axis < len(shape) or shape[axis] % frames.stack or 0 in shape:
            expected = f"{frames.stack} frames along axis {axis}, as `frames` says"
            raise invalid(field.path, expected, f"shape {shape}")
        self.stack, self._shape, self._dtype = frames.stack, shape, field.dtype
        self._outer = math.prod(shape[: axis % len(shape)])  # What lies before the stack's axis.
        self._frame_bytes = math.prod(shape) * field.dtype.itemsize // frames.stack
        # One frame a step, and room for the first frames of all but the shortest episodes.
        expected_frames = ring.capacity + ring.capacity // 4 + 2 * frames.stack
        kind = PackedFramePool if frames.compress else FramePool
        self.pool = kind(self._frame_bytes, expected_frames, memory)
        self.columns: list[Array] = []  # Of `obs` and of `next_obs`.
        self._ring, self._unswept = ring, 0
        self.forget()

    def share(
        self, obs: Array, next_obs: Array, stream: int, previous: int, id_: int
    ) -> tuple[list[int], list[int], int]:
        """Give the references of a step's stacks, and `previous` if `obs` is its `next_obs`."""
        known, before = self._newest.get(stream, (None, NO_STACK))
        if known != previous:
            before = NO_STACK
            if previous >= self._ring.first_id:
                references = self.columns[1][previous % self._ring.capacity]
                stack = self._in_frame_order(self.read(references, False))
                before = stack.tobytes(), references.tolist()
        first = self.add(obs, before)
        second = self.add(next_obs, first)
        self._newest[stream] = id_, second
        return first[1], second[1], previous if first is before else NO_STEP

    def share_batch(
        self, obs: Array, next_obs: Array, streams: Array, previous: Array
    ) -> tuple[Array, Array, Array]:
        """`share`, for the next ids."""
        rows, first_id = len(obs), self._ring.next_id
        first, second = np.zeros((2, rows, self.stack), np.int64)
        skipped = max(0, rows - self._ring.capacity)  # These would be dropped at once.
        previous = np.where(previous < (skipped and first_id + skipped), NO_STEP, previous)
        self.prepare(rows)
        for row in range(skipped, rows):
            step = obs[row], next_obs[row], streams.item(row), previous.item(row), first_id + row
            first[row], second[row], previous[row] = self.share(*step)
        return first, second, previous

    def prepare(self, steps: int) -> None:
        """Call before each write, while the columns hold every reference that is in use."""
        if self._unswept > self._ring.capacity // _SWEEPS_A_LAP + 8:
            self.sweep()
        self._unswept += steps

    def sweep(self) -> None:
        """Free the frames that no stored step refers to."""
        recent = max(self._unmarked, self._ring.first_id)
        self._newest = {stream: last for stream, last in self._newest.items() if last[0] >= recent}
        self.pool.keep(self.pages_in_use())
        self._unswept = 0

    def forget(self) -> None:
        """Start afresh from the columns, after stored references were overwritten."""
        self._newest, self._last_user, self._unmarked = {}, np.zeros(0, np.int64), 0

    def pages_in_use(self) -> Array:
        ring, pages = self._ring, self.pool.used
        if len(self._last_user) < pages:
            self._last_user = np.append(
                self._last_user, np.full(pages // 4 + pages - len(self._last_user), -1)
            )
        for start in range(max(self._unmarked, ring.first_id), ring.next_id, _STEPS_AT_ONCE):
            ids = np.arange(start, min(start + _STEPS_AT_ONCE, ring.next_id), dtype=np.int64)
            for column in self.columns:
                used = self.pool.page_of(column.take(ring.slots(ids), 0))
                np.maximum.at(self._last_user, used.ravel(), ids.repeat(self.stack))
        self._unmarked = ring.next_id
        return self._last_user[:pages] >= ring.first_id

    def _in_frame_order(self, stack: Array) -> Any:
        if self._outer > 1:
            stack = stack.reshape(self._outer, self.stack, -1).swapaxes(0, 1)
        return np.ascontiguousarray(stack)

    def add(self, stack: Array, before: Stack) -> Stack:
        """Store the frames of `stack` that neither `before` nor `stack` itself already has."""
        ordered, size = self._in_frame_order(stack), self._frame_bytes
        if before[0].startswith(ordered):  # Compares in place, where `==` would need a copy.
            return before
        data = ordered.tobytes()
        if before[0] and data.startswith(memoryview(before[0])[size:]):
            return data, [*before[1][1:], self.pool.add(memoryview(data)[-size:])]
        known = dict(zip(self._split(before[0]), before[1], strict=True))
        frames = self._split(data)
        for frame in frames:
            if frame not in known:
                known[frame] = self.pool.add(frame)
        return data, [known[frame] for frame in frames]

    def read(self, references: Array, more_follow: bool) -> Array:
        """Turn `[..., stack]` references into `[..., *shape]` stacks."""
        frames = self.pool.read(references, more_follow).view(self._dtype)
        if self._outer > 1 and frames.size:
            frames = frames.reshape(references.size // self.stack, self.stack, self._outer, -1)
            frames = np.stack(list(frames.swapaxes(0, 1)), axis=2)
        return frames.reshape(references.shape[:-1] + self._shape)

    def _split(self, data: bytes) -> list[bytes]:
        return [data[at : at + self._frame_bytes] for at in range(0, len(data), self._frame_bytes)]


@attrs.define(eq=False)
class FrameField(Field):
    """A field whose column holds references into `store`."""

    store: FrameStore

    def layout(self, capacity: int) -> tuple[tuple[int, ...], Any]:
        return (capacity, self.store.stack), np.int64

    def adapted(self, value: Any, rows: int | None, stored: Iterable[Array]) -> Field:
        field = super().adapted(value, rows, [])
        if field.dtype != self.dtype:
            remedy = "Shared frames cannot widen, so pin their dtype in `spec`."
            raise invalid(self.path, f"values that {self.dtype} holds", describe(value), remedy)
        return field

    def encode(self, values: Array) -> Array:
        references = [self.store.add(stack, NO_STACK)[1] for stack in values]
        return np.array(references, np.int64).reshape(len(values), self.store.stack)

    def take(self, slots: Array, axis: int = 0) -> Array:
        # `next_obs` is always read straight after `obs`, and shares most of its frames.
        return self.store.read(self.column.take(slots, 0), self.path.startswith("obs"))
