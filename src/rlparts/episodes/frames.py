"""Frame sharing: a stack of frames is stored as references, and a frame that repeats only once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.frame_pages import FramePages, PackedFramePages
from rlparts.nest import join
from rlparts.replay.columns import Column, zstd
from rlparts.replay.storage.fields import Field
from rlparts.replay.storage.layout import Fields, Leaves
from rlparts.replay.storage.memory import Extent, Memory
from rlparts.replay.storage.ring import Assignment, Ring
from rlparts.validation import (
    Array,
    DType,
    Shape,
    State,
    check_count,
    check_flag,
    check_instance,
    checked,
    describe,
    invalid,
)

_SWEEPS_A_LAP = 128  # So dead frames take at most that share of the arena.
_STEPS_AT_ONCE = 2**14


@attrs.frozen
class Frames:
    """Says that an observation is a stack of frames, so that each frame is stored only once.

    Args:
        stack: How many frames a stack has. `Frames(1)` stores each observation once.
        axis: The axis along which they are stacked or concatenated. Left out, it is 0, and a shape
            that looks stacked along its last axis is an error. Its length is a multiple of `stack`.
        key: The path of the stack within the observation, if that has several fields.
        compress: Whether to pack each frame with zstd. It needs the extra `rlparts[compress]`.
    """

    stack: int = attrs.field(**checked(check_count, "stack"))
    axis: int | None = attrs.field(
        default=None, **checked(check_count, "axis", -64, 63, optional=True)
    )
    key: Any = None
    compress: bool = attrs.field(default=False, **checked(check_flag, "compress"))

    def __attrs_post_init__(self) -> None:
        if self.compress:
            zstd()  # So that a missing extra shows now, not at the first step.

    def path_in(self, observation: str) -> str:
        """Return the path of the stack in `"obs"` or in `"next_obs"`."""
        return observation if self.key is None else join(observation, self.key)


def to_frames(frames: Frames | Sequence[Frames] | None) -> Frames | tuple[Frames, ...] | None:
    """Accept None, one `Frames`, or several with different keys."""
    if not isinstance(frames, list | tuple):
        return None if frames is None else check_instance("frames", frames, Frames)  # type: ignore[return-value]
    paths = [check_instance("frames", each, Frames).path_in("obs") for each in frames]
    if len(set(paths)) < len(paths):
        raise invalid("frames", "one for each key", f"several for {max(paths, key=paths.count)}")
    return tuple(frames) or None


def each_of(frames: Frames | tuple[Frames, ...] | None) -> tuple[Frames, ...]:
    return (frames,) if isinstance(frames, Frames) else frames or ()


def share_frames(frames: Frames, fields: Fields, ring: Ring, memory: Memory) -> Fields:
    """Return the two fields that keep this stack of `obs` and of `next_obs` in one new store."""
    obs, next_obs = fields[frames.path_in("obs")], fields[frames.path_in("next_obs")]
    axis, stack, shape = frames.axis or 0, frames.stack, obs.shape
    if not -len(shape) <= axis < len(shape) or shape[axis] % stack or 0 in shape:
        expected = f"{stack} frames along axis {axis}, as `frames` says"
        raise invalid(obs.path, expected, f"shape {shape}", "Check its `stack` and `axis`.")
    looks_last = stack > 1 and shape[0] != stack and shape[-1] < shape[0] and not shape[-1] % stack
    # Saved steps are taken as they are.
    if looks_last and frames.axis is None and not ring.next_id:
        remedy = f"Pass Frames({stack}, axis=-1), or axis=0 if they really lie along the first."
        raise invalid(obs.path, "an `axis` for its frames", f"none, and shape {shape}", remedy)
    dtype = np.promote_types(obs.dtype, next_obs.dtype)
    store, shared = FrameStore(frames, shape, dtype, ring, memory), Fields()
    for field in (obs, next_obs):
        column = SharedFrames(store, field is obs, field.column.dtype)
        shared[field.path] = FrameField(field.path, shape, dtype, field.python, column)
    return shared


@attrs.frozen(eq=False)
class SharedFrames(Column):
    """Keeps a stack as references into `store`, which `obs` and `next_obs` share."""

    store: FrameStore
    is_obs: bool
    dtype: DType | None

    def encode(self, values: Array) -> Array:
        """Store `[B, ...]` stacks that belong to no stream."""
        return np.array([self.store.add(stack, _NO_STACK).references for stack in values], np.int64)

    def decode(self, stored: Array, shape: Shape, dtype: DType) -> Array:
        """Lay out `[B, *shape]` stacks. `next_obs` is read next, and shares `obs`'s frames."""
        return self.store.read(stored, more_follow=self.is_obs)


@attrs.frozen(eq=False)
class FrameField(Field):
    """A field of stacks. The frames that it shares cannot widen."""

    column: SharedFrames

    @property
    def encode_on_stream(self) -> Callable[[Any, int], list[int]]:
        return self.column.store.add_next

    def widened(self, value: Any, rows: int | None, stored: Any) -> Field:
        field = super().widened(value, rows, lambda: ())
        if field.dtype != self.dtype:
            remedy = "Shared frames cannot widen, so pin their dtype in `spec`."
            raise invalid(self.path, f"values that {self.dtype} holds", describe(value), remedy)
        return field

    def cell_extent(self, example: Array) -> Extent:
        return Extent((self.column.store.stack,), np.dtype(np.int64))


@attrs.define(eq=False)
class _Stack:
    """A stack's bytes, frame after frame, each frame's reference, and the step it came with."""

    data: bytes
    references: list[int]
    step_id: int


_NO_STACK = _Stack(b"", [], 0)


@attrs.define(eq=False)
class _LastUses:
    """By page, the newest step that refers to it, among the steps before the id `until`."""

    ids: Array = attrs.Factory(lambda: np.zeros(0, np.int64))
    until: int = 0


class FrameStore:
    """Turns the stacks of `obs` and `next_obs` into references, and back.

    Attributes:
        paths: Those of the two fields.
        arrays: Their cells, which hold every reference that is in use. The layout sets them.
    """

    def __init__(
        self,
        frames: Frames,
        shape: Shape,
        dtype: DType,
        ring: Ring,
        memory: Memory,
    ) -> None:
        self.stack, self._shape, self._dtype = frames.stack, shape, dtype
        self.paths, self.arrays = (frames.path_in("obs"), frames.path_in("next_obs")), list[Array]()
        # The size of what lies before the stack's axis.
        self._outer = math.prod(shape[: (frames.axis or 0) % len(shape)])
        self._frame_bytes = math.prod(shape) * dtype.itemsize // frames.stack
        # One frame a step, and room for the first frames of all but the shortest episodes.
        expected_frames = ring.capacity + ring.capacity // 4 + 2 * frames.stack
        kind = PackedFramePages if frames.compress else FramePages
        self.pages = kind(self._frame_bytes, expected_frames, memory)
        self._ring, self._last_uses = ring, _LastUses()
        self._newest: dict[int, _Stack] = {}  # By stream.

    def add_next(self, stack: Any, stream: int) -> list[int]:
        """Store the next stack of `stream`, and return its references."""
        added = self._newest[stream] = self.add(stack, self._newest.get(stream, _NO_STACK))
        return added.references

    def add_steps(self, leaves: Leaves, streams: Array) -> Leaves:
        """`add_next` for both stacks of B steps in turn. Returns their `[B, stack]` references."""
        references = np.zeros((2, len(streams), self.stack), np.int64)
        obs, next_obs = leaves[self.paths[0]], leaves[self.paths[1]]
        for row, stream in enumerate(streams.tolist()):
            references[0, row] = self.add_next(obs[row], stream)
            references[1, row] = self.add_next(next_obs[row], stream)
        return dict(zip(self.paths, references, strict=True))

    def add(self, stack: Array, before: _Stack) -> _Stack:
        """Store the frames of `stack` that neither `before` nor `stack` itself already has."""
        ordered, size, step_id = self._in_frame_order(stack), self._frame_bytes, self._ring.next_id
        if before.data.startswith(ordered):  # Compares in place, where `==` would need a copy.
            return before
        data = ordered.tobytes()
        if before.data and data.startswith(memoryview(before.data)[size:]):
            references = [*before.references[1:], self.pages.add(memoryview(data)[-size:])]
            return _Stack(data, references, step_id)
        known = dict(zip(self._frames_in(before.data), before.references, strict=True))
        frames = self._frames_in(data)
        for frame in frames:
            if frame not in known:
                known[frame] = self.pages.add(frame)
        return _Stack(data, [known[frame] for frame in frames], step_id)

    def read(self, references: Array, more_follow: bool) -> Array:
        """Turn `[B, stack]` references into `[B, *shape]` stacks."""
        frames = self.pages.read(references, more_follow).view(self._dtype)
        if self._outer > 1:
            frames = frames.reshape(len(references), self.stack, self._outer, -1)
            frames = np.stack(list(frames.swapaxes(0, 1)), axis=2)
        return frames.reshape(len(references), *self._shape)

    def _in_frame_order(self, stack: Any) -> Any:
        if self._outer > 1:
            stack = stack.reshape(self._outer, self.stack, -1).swapaxes(0, 1)
        return np.ascontiguousarray(stack, self._dtype)

    def _frames_in(self, data: bytes) -> list[bytes]:
        return [data[at : at + self._frame_bytes] for at in range(0, len(data), self._frame_bytes)]

    def sweep_if_due(self) -> None:
        arena = self.pages.arena
        if arena.fresh > arena.used // _SWEEPS_A_LAP + self.pages.spare_pages:
            self.sweep()

    def sweep(self) -> None:
        """Free the frames that neither a stored step nor a stream's newest stack refers to."""
        in_use = self._in_use()
        self._newest = {k: v for k, v in self._newest.items() if v.step_id >= self._ring.first_id}
        for stack in self._newest.values():
            in_use[self.pages.page_of(np.array(stack.references))] = True
        self.pages.keep(np.flatnonzero(in_use))

    def plan_recount(self) -> Assignment:
        """Return the assignment that must go with overwriting stored references."""
        return vars(self), "_last_uses", _LastUses()

    def nbytes(self) -> int:
        return int(np.count_nonzero(self._in_use())) * self.pages.arena.unit

    def _in_use(self) -> Array:
        """Return which pages a stored step refers to."""
        ring, uses, pages = self._ring, self._last_uses, self.pages.arena.used
        until = uses.until  # Read first: a handler that saves may move it on meanwhile.
        if pages > len(uses.ids):
            grown = np.append(uses.ids, np.full(pages - len(uses.ids) + pages // 4, -1))
            uses.until, uses.ids = until, grown
        for start in range(max(until, ring.first_id), ring.next_id, _STEPS_AT_ONCE):
            ids = np.arange(start, min(start + _STEPS_AT_ONCE, ring.next_id), dtype=np.int64)
            for array in self.arrays:
                used = self.pages.page_of(array.take(ids % ring.capacity, 0))
                np.maximum.at(uses.ids, used.ravel(), ids.repeat(self.stack))
        uses.until = ring.next_id
        return uses.ids[:pages] >= ring.first_id

    def checkpoint_state(self) -> State:
        return self.pages.checkpoint_state(np.flatnonzero(self._in_use()))

    def restore_state(self, state: State) -> AbstractContextManager[None]:
        parts = [part for array in self.arrays for part in self._ring.stored(array)]
        return self.pages.restore_state(state, parts)
