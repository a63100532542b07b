"""`Frames`: which part of an observation is a stack of frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from rlparts.nest import join
from rlparts.replay.columns.compact import zstd
from rlparts.validation import check_count, check_flag, check_instance, checked, invalid


@attrs.frozen
class Frames:
    """Says that an observation is a stack of frames, so that each frame is stored only once.

    Args:
        stack: How many frames a stack has. `Frames(1)` stores each observation once.
        axis: The axis along which they are stacked or concatenated. Left out, it is 0, and a shape
            that looks stacked along its last axis is an error.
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
        """Give the path of the stack in `"obs"` or in `"next_obs"`."""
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


def check_shape_of_stack(frames: Frames, path: str, shape: tuple[int, ...], guess: bool) -> None:
    """Refuse a shape that is not this stack or, with `guess`, that seems stacked the other way."""
    axis, stack = frames.axis or 0, frames.stack
    if not -len(shape) <= axis < len(shape) or shape[axis] % stack or 0 in shape:
        expected = f"{stack} frames along axis {axis}, as `frames` says"
        raise invalid(path, expected, f"shape {shape}", "Check its `stack` and `axis`.")
    last_fits = not shape[-1] % stack and shape[-1] < shape[0]
    if guess and frames.axis is None and stack > 1 and shape[0] != stack and last_fits:
        remedy = f"Pass Frames({stack}, axis=-1), or axis=0 if they really lie along the first."
        raise invalid(path, "an `axis` for its frames", f"none, and shape {shape}", remedy)
