"""The transition that an `EpisodeBuffer` holds, and what its fields must be."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlparts.episodes.comparer import StepComparer
from rlparts.episodes.frames import Frames, SharedFrames, share_frames
from rlparts.nest import Node
from rlparts.replay.columns import Column, Dense, Objects, Spec, column_of, describe_entry
from rlparts.replay.storage.fields import Cells, Field
from rlparts.replay.storage.layout import Fields, Layout, Leaves
from rlparts.replay.storage.memory import Extent, Memory
from rlparts.replay.storage.ring import Ring
from rlparts.validation import Array, describe, invalid

FLAGS = ("terminated", "truncated")
ACHIEVED, DESIRED = "obs.achieved_goal", "obs.desired_goal"


class Step(NamedTuple):
    """One call of `env.step`. Observations, actions and `extras` can be nested freely.

    Both flags are stored as booleans.

    Attributes:
        obs: What the agent saw.
        action: What it did.
        reward: A number, or an array of them.
        next_obs: What it saw next. At an episode's end, that is the final observation.
        terminated: Whether the episode ended for good, so that nothing is bootstrapped.
        truncated: Whether it was cut short, as by a time limit.
        extras: Anything else, such as a search policy. Give it in every step or in none.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any = False
    extras: Any = None


def check_step(name: str, value: Any) -> Step:
    """Accept a `Step`, or an instance of a subclass as a plain one."""
    if not isinstance(value, Step):
        raise invalid(name, "a Step", describe(value))
    return value if type(value) is Step else Step(*value)


def in_observation(path: str) -> bool:
    return path.partition(".")[0] in ("obs", "next_obs")


class StepLayout(Layout):
    """The layout of steps, which adds their streams and their shared frames.

    Attributes:
        comparer: What linking reads from these cells.
        frame_stores: One for each `Frames`, once there are fields.
    """

    optional_parts, optional_flags = ("extras",), ("truncated",)
    streams: Array

    def __init__(
        self,
        ring: Ring,
        memory: Memory,
        spec: Spec,
        frames: tuple[Frames, ...],
        has_goals: bool,
        trust_flags: bool,
    ) -> None:
        spec = _step_spec(spec)
        for path in (each.path_in("obs") for each in frames):
            if not isinstance(column_of(spec, path) or Dense(), Dense | Objects):
                remedy = "To compress frames, use Frames(..., compress=True)."
                raise invalid(path, "either `frames` or a column in `spec`", "both", remedy)
        self._frames, self._has_goals, self._trust_flags = frames, has_goals, trust_flags
        (self.streams,) = Memory().zeros(Extent((ring.capacity,), np.int32))
        super().__init__(ring, memory, spec)

    def design(self, fields: Fields) -> Fields:
        needed = [each.path_in("obs") for each in self._frames]
        _check_fields(fields, [*needed, ACHIEVED, DESIRED] if self._has_goals else needed)
        for each in self._frames:
            fields = fields | share_frames(each, fields, self.ring, self.memory)
        return fields

    def _set_cells(self, root: Node | None, cells: dict[str, Cells]) -> None:
        self.comparer, self.frame_stores = StepComparer(cells, self._trust_flags), []
        for column in (each.field.column for each in cells.values()):
            if isinstance(column, SharedFrames) and column.is_obs:
                column.store.arrays = [cells[path].array for path in column.store.paths]
                self.frame_stores.append(column.store)
        super()._set_cells(root, cells)

    def _preparations(self) -> list[Callable[[], None]]:
        return super()._preparations() + [store.sweep_if_due for store in self.frame_stores]

    def nbytes_by_path(self) -> dict[str, int]:
        sizes = super().nbytes_by_path()
        for store in self.frame_stores:
            sizes[store.paths[0]] += store.nbytes()
        return sizes

    def encode(self, leaves: Leaves, streams: Array | None = None) -> Leaves:
        if streams is None or not self.frame_stores:
            return super().encode(leaves)
        stacks = {path for store in self.frame_stores for path in store.paths}
        encoded = super().encode({path: v for path, v in leaves.items() if path not in stacks})
        for store in self.frame_stores:
            encoded |= store.add_steps(leaves, streams)
        return encoded


def _step_spec(spec: Spec) -> Spec:
    """Pin the flags, and pin both observations alike: rounding only one would end every episode."""
    pins: Spec = dict.fromkeys(FLAGS, np.dtype(bool)) | spec
    for path in ("", *FLAGS):
        if isinstance(spec.get(path), Column):
            raise invalid("spec", "a dtype for the flags", f"a column at {path!r}")
    for path in filter(in_observation, spec):
        twin = f"next_{path}" if path.startswith("obs") else path.removeprefix("next_")
        if describe_entry(pins.setdefault(twin, spec[path])) != describe_entry(spec[path]):
            expected = f"one dtype or column for {path} and {twin}"
            raise invalid("spec", expected, f"{spec[path]}, {spec[twin]}")
    return pins


def _check_fields(fields: Mapping[str, Field], needed: Iterable[str]) -> None:
    """Check the fields of a first step. Those in `needed` must be there, and be numbers."""
    shapes = {path: "object" if f.dtype.hasobject else f.shape for path, f in fields.items()}
    for path in filter(in_observation, shapes):
        own = path.removeprefix("next_")
        if shapes.get(own) != shapes.get(f"next_{own}"):
            expected = f"the shape of {own}, {shapes.get(own, 'which is missing')}"
            raise invalid(f"next_{own}", expected, str(shapes.get(f"next_{own}", "no such field")))
    for path in ("reward", *FLAGS, *needed):
        if shapes.get(path, "object") == "object":
            raise invalid(path, "a number or an array", f"a step with the fields {shapes}")
    for path in FLAGS:
        if shapes[path]:
            remedy = "Use `append_batch` for a step of N envs, and `append_rollout` for T of those."
            raise invalid(path, "one flag a step", f"shape {shapes[path]}", remedy)
    if DESIRED in needed and shapes[DESIRED] != shapes[ACHIEVED]:
        raise invalid(DESIRED, f"the shape of {ACHIEVED}, {shapes[ACHIEVED]}", str(shapes[DESIRED]))
