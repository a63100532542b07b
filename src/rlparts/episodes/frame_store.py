"""Frame sharing: a stack of frames is stored as references, and a frame that repeats only once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.frame_pages import FramePages, PackedFramePages
from rlparts.episodes.frames import Frames
from rlparts.replay.at_once import Assignment
from rlparts.replay.columns import Column
from rlparts.replay.fields import Field
from rlparts.replay.memory import Memory
from rlparts.replay.ring import Ring
from rlparts.validation import Array, describe, invalid

_SWEEPS_A_LAP = 128  # So dead frames take at most that share of the pool.
_STEPS_AT_ONCE = 2**14


@attrs.define(eq=False)
class Stack:
    """A stack's bytes, frame after frame, each frame's reference, and the step it came with."""

    data: bytes
    references: list[int]
    step_id: int


NO_STACK = Stack(b"", [], 0)


@attrs.define(eq=False)
class _Marks:
    last_user: Array  # By page: the newest step that refers to it,
    until: int  # among the steps before this one.

    @classmethod
    def none(cls) -> _Marks:
        return cls(np.zeros(0, np.int64), 0)


class FrameStore:
    """Turns the stacks of `obs` and `next_obs` into references, and back.

    Attributes:
        stream: The stream of the step that is being appended. Each stack is compared with the one
            that came before it on its stream.
    """

    def __init__(self, frames: Frames, field: Field, ring: Ring, memory: Memory) -> None:
        self.stack, self._shape, self._dtype = frames.stack, field.shape, field.dtype
        # The size of what lies before the stack's axis.
        self._outer = math.prod(field.shape[: (frames.axis or 0) % len(field.shape)])
        self._frame_bytes = math.prod(field.shape) * field.dtype.itemsize // frames.stack
        # One frame a step, and room for the first frames of all but the shortest episodes.
        expected_frames = ring.capacity + ring.capacity // 4 + 2 * frames.stack
        kind = PackedFramePages if frames.compress else FramePages
        self.pages = kind(self._frame_bytes, expected_frames, memory)
        self.stream = 0
        self._ring, self._unswept, self._marks = ring, 0, _Marks.none()
        self._newest: dict[int, Stack] = {}  # By stream.

    def add_next(self, stack: Array) -> list[int]:
        """Store the next stack of `stream`, and give its references."""
        added = self._newest[self.stream] = self._add(
            stack, self._newest.get(self.stream, NO_STACK)
        )
        return added.references

    def add_steps(self, obs: Array, next_obs: Array, streams: Array) -> Array:
        """`add_next` for B steps in turn. Gives the `[2, B, stack]` references of both stacks."""
        references = np.zeros((2, len(obs), self.stack), np.int64)
        for row, stream in enumerate(streams.tolist()):
            self.stream = stream
            references[:, row] = self.add_next(obs[row]), self.add_next(next_obs[row])
        return references

    def add_alone(self, stack: Array) -> list[int]:
        return self._add(stack, NO_STACK).references

    def _add(self, stack: Array, before: Stack) -> Stack:
        """Store the frames of `stack` that neither `before` nor `stack` itself already has."""
        ordered, size, step_id = self._in_frame_order(stack), self._frame_bytes, self._ring.next_id
        if before.data.startswith(ordered):  # Compares in place, where `==` would need a copy.
            return before
        data = ordered.tobytes()
        if before.data and data.startswith(memoryview(before.data)[size:]):
            references = [*before.references[1:], self.pages.add(memoryview(data)[-size:])]
            return Stack(data, references, step_id)
        known = dict(zip(self._split(before.data), before.references, strict=True))
        frames = self._split(data)
        for frame in frames:
            if frame not in known:
                known[frame] = self.pages.add(frame)
        return Stack(data, [known[frame] for frame in frames], step_id)

    def read(self, references: Array, more_follow: bool) -> Array:
        """Turn `[B, stack]` references into `[B, *shape]` stacks."""
        frames = self.pages.read(references, more_follow).view(self._dtype)
        if self._outer > 1:
            frames = frames.reshape(len(references), self.stack, self._outer, -1)
            frames = np.stack(list(frames.swapaxes(0, 1)), axis=2)
        return frames.reshape(len(references), *self._shape)

    def _in_frame_order(self, stack: Array) -> Any:
        if self._outer > 1:
            stack = stack.reshape(self._outer, self.stack, -1).swapaxes(0, 1)
        return np.ascontiguousarray(stack)

    def _split(self, data: bytes) -> list[bytes]:
        return [data[at : at + self._frame_bytes] for at in range(0, len(data), self._frame_bytes)]

    # `arrays` are those of `obs` and `next_obs`, which hold every reference that is in use.

    def before_write(self, steps: int, arrays: list[Array]) -> None:
        if self._unswept > self._ring.capacity // _SWEEPS_A_LAP + 8:
            self.sweep(arrays)
        self._unswept += steps

    def sweep(self, arrays: list[Array]) -> None:
        """Free the frames that neither a stored step nor a stream's newest stack refers to."""
        ring, in_use = self._ring, self._in_use(arrays)
        self._newest = {k: v for k, v in self._newest.items() if v.step_id >= ring.first_id}
        for stack in self._newest.values():
            in_use[self.pages.page_of(np.array(stack.references))] = True
        self.pages.keep(np.flatnonzero(in_use))
        self._unswept = 0

    def after_write_back(self) -> Assignment:
        """What must go with overwriting stored references."""
        return vars(self), "_marks", _Marks.none()

    def nbytes(self, arrays: list[Array]) -> int:
        return int(np.count_nonzero(self._in_use(arrays))) * self.pages.pool.unit

    def _in_use(self, arrays: list[Array]) -> Array:
        ring, marks, pages = self._ring, self._marks, self.pages.pool.used
        until = marks.until  # Read first: a handler that saves may move it on meanwhile.
        if (missing := pages - len(marks.last_user)) > 0:
            grown = np.append(marks.last_user, np.full(missing + pages // 4, -1))
            marks.until, marks.last_user = until, grown
        for start in range(max(until, ring.first_id), ring.next_id, _STEPS_AT_ONCE):
            ids = np.arange(start, min(start + _STEPS_AT_ONCE, ring.next_id), dtype=np.int64)
            for array in arrays:
                used = self.pages.page_of(array.take(ids % ring.capacity, 0))
                np.maximum.at(marks.last_user, used.ravel(), ids.repeat(self.stack))
        marks.until = ring.next_id
        return marks.last_user[:pages] >= ring.first_id

    def to_state(self, arrays: list[Array]) -> dict[str, Any]:
        return self.pages.to_state(np.flatnonzero(self._in_use(arrays)))

    def load(self, state: Mapping[str, Any], arrays: list[Array]) -> Callable[[], None]:
        """Fill a new store from `to_state`. Call the result once all `Rows` have arrived."""
        renumber = self.pages.load(state)

        def finish() -> None:
            for array in arrays:
                if array.shape[1:] != (self.stack,) or array.dtype != np.int64:
                    raise ValueError(f"stacks of {array.dtype} {array.shape[1:]} references")
                for part in self._ring.stored(array):
                    for start in range(0, len(part), _STEPS_AT_ONCE):
                        renumber(part[start : start + _STEPS_AT_ONCE])

        return finish

    def go_on_from(self, stream: int, step_id: int, references: Array) -> None:
        """Make a stored stack the newest of `stream`, so that the next one shares its frames."""
        data = self._in_frame_order(self.read(references[None], False)[0]).tobytes()
        self._newest[stream] = Stack(data, references.tolist(), step_id)


@attrs.frozen(eq=False)
class FrameColumn(Column):
    """Keeps a stack as references into `store`, which `obs` and `next_obs` share."""

    store: FrameStore
    is_obs: bool
    dtype: np.dtype[Any] | None = None

    def encode(self, values: Array) -> Array:
        """Store `[B, ...]` stacks that belong to no stream."""
        return np.array(list(map(self.store.add_alone, values)), np.int64)

    def encode_one(self, value: Array) -> Any:
        """Store the next stack of the store's `stream`."""
        return self.store.add_next(value)

    def decode(self, stored: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Lay out `[B, *shape]` stacks. `next_obs` is read next, and shares `obs`'s frames."""
        return self.store.read(stored, more_follow=self.is_obs)


@attrs.frozen(eq=False)
class FrameField(Field):
    """A field of stacks. The frames that it shares cannot widen."""

    def adapted(self, value: Any, rows: int | None, stored: Any) -> Field:
        field = super().adapted(value, rows, list)
        if field.dtype != self.dtype:
            remedy = "Shared frames cannot widen, so pin their dtype in `spec`."
            raise invalid(self.path, f"values that {self.dtype} holds", describe(value), remedy)
        return field
