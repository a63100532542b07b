"""`EpisodeBuffer`: a replay buffer that knows which step follows which."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from rlparts.episodes.frames import Frames
from rlparts.episodes.hindsight import Hindsight
from rlparts.episodes.links import MAX_STREAMS, NO_STEP
from rlparts.episodes.step import Step, check_step
from rlparts.episodes.storage import StepStorage
from rlparts.episodes.views import SequenceRow, View
from rlparts.episodes.window import Window
from rlparts.nest import Node
from rlparts.replay import fast_path
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.fields import as_rows, count_rows
from rlparts.replay.memory import Memory
from rlparts.validation import (
    Array,
    as_integers,
    check_count,
    check_flag,
    check_instance,
    check_shape,
    checked,
    extremes,
    invalid,
    require,
)

_STEPS = View()


@attrs.define(slots=False, eq=False, repr=False)
class EpisodeBuffer(ReplayBuffer):
    """Holds `Step`s from any number of streams, such as the envs of a vector env.

    An episode ends at `terminated`, at `truncated`, at `end_episode`, or when a step's `obs` is
    not its stream's last `next_obs`. `buffer[i]` is always the step as it was appended.
    """

    view: View | None = attrs.field(
        default=None,
        kw_only=True,
        **checked(check_instance, "view", View, optional=True),
    )
    frames: Frames | None = attrs.field(
        default=None,
        kw_only=True,
        **checked(check_instance, "frames", Frames, optional=True, fixed=True),
    )
    hindsight: Hindsight | None = attrs.field(
        default=None,
        kw_only=True,
        **checked(check_instance, "hindsight", Hindsight, optional=True, fixed=True),
    )
    # Set twice: a subclass may skip our `__attrs_post_init__`, or declare `view` after this.
    _first_view: str = attrs.field(
        init=False,
        repr=False,
        default=attrs.Factory(lambda s: repr(getattr(s, "view", None)), True),
    )
    if TYPE_CHECKING:
        _storage: StepStorage = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._first_view = repr(self.view)

    def append(self, step: Step, stream: int = 0) -> int:
        """Store a copy of `step` as the next one on `stream`, and give its id."""
        if type(stream) is not int or not 0 <= stream < MAX_STREAMS:
            stream = _check_stream(stream)
        if type(step) is not Step:
            step = check_step("step", step)
        with self._lock:
            return self._storage.add(self._storage.one.check(step), stream)

    def extend(self, transitions: Iterable[Step], stream: int = 0) -> Array:
        """Store consecutive steps of one stream. Gives their ids."""
        stream = _check_stream(stream)
        if type(self).append is not EpisodeBuffer.append:
            keywords = {"stream": stream}
            return self._append_each((step, keywords) for step in self._iterate(transitions))
        steps: Iterable[Step] = (check_step("step", step) for step in self._iterate(transitions))
        stacked = self._storage.stack(list(steps) if type(transitions) is list else steps)
        with self._lock:
            leaves = self._storage.check_stacked(*stacked)
            return self._storage.add_batch(leaves, np.full(len(leaves[0]) if leaves else 0, stream))

    def append_batch(self, steps: Step, streams: Any = None) -> Array:
        """Store a `Step` of `[B, ...]` fields. Row i goes on stream i, or on `streams[i]`."""
        steps = steps if type(steps) is Step else check_step("steps", steps)
        rows = count_rows("terminated", steps.terminated)
        if steps.truncated is False:
            steps = Step._make((*steps[:5], np.zeros(rows, bool), steps.extras))
        if streams is not None:
            streams = check_shape("streams", as_integers("streams", streams), (rows,))
            low, high = extremes(streams) if rows else (0, 0)
            if low < 0 or high >= MAX_STREAMS:
                ok = (streams >= 0) & (streams < MAX_STREAMS)
                require("streams", streams, ok, f"0 to {MAX_STREAMS - 1}")
        elif rows > MAX_STREAMS:
            raise invalid("steps", f"at most {MAX_STREAMS} streams", str(rows), "Pass `streams`.")
        if type(self).append is not EpisodeBuffer.append:
            names = range(rows) if streams is None else streams.tolist()
            pairs = zip(self._storage.split(steps), names, strict=True)
            return self._append_each((step, {"stream": stream}) for step, stream in pairs)
        with self._lock:
            return self._storage.add_batch(self._storage.many.check(steps), streams)

    def append_episode(
        self, observations: Any, actions: Any, rewards: Any, *, terminated: bool, extras: Any = None
    ) -> Array:
        """Store a whole episode: T + 1 observations, and T of the rest. Open episodes stay open.

        Each argument is a list with one entry a step, or has a leading axis on every field.
        Unless `terminated`, the last step is truncated.
        """
        length, terminated = count_rows("rewards", rewards), check_flag("terminated", terminated)
        rewards = list(rewards) if isinstance(rewards, tuple) else rewards
        last = np.arange(length) == length - 1
        flags = last & terminated, last & (not terminated)
        with self._lock:
            storage, stream = self._storage, self._storage.links.idle_stream()
            obs, next_obs = (
                self._entries("obs", observations, length + 1, s) for s in np.s_[:-1, 1:]
            )
            actions = self._entries("action", actions, length)
            extras = extras if extras is None else self._entries("extras", extras, length)
            steps = Step(obs, actions, rewards, next_obs, *flags, extras)
            try:
                if list not in (type(obs), type(actions), type(extras)):
                    return self.append_batch(steps, np.full(length, stream))
                columns = [
                    part if type(part) is list else storage.split(part, name) or [part] * length
                    for name, part in steps._asdict().items()
                ]
                return self.extend(list(map(Step, *columns)), stream)
            finally:
                self.end_episode(stream)

    def _entries(self, path: str, value: Any, count: int, part: slice = slice(None)) -> Any:
        """Check that an argument of `append_episode` has `count` entries, and slice them."""
        if type(value) is tuple and len(value) == count and not self._storage.is_container(path):
            got = f"a tuple of {count}, which could be either"
            raise invalid(path, "one entry a step, or one array a field", got, "Pass a list.")
        node = Node(path) if isinstance(value, list) else self._storage.structure(value, True, path)
        leaves = list(map(as_rows, node.field_paths(), node.flatten(value)))
        for leaf in leaves:
            if len(leaf) != count:
                remedy = "Give T + 1 observations, and T of the rest, for T rewards."
                raise invalid(path, f"{count} entries", str(len(leaf)), remedy)
        return fast_path.builder(node)(*(leaf[part] for leaf in leaves))

    def end_episode(self, stream: int = 0) -> None:
        """Make the next step on `stream` the first of a new episode."""
        stream = _check_stream(stream)
        with self._lock:
            self._storage.links.heads[stream : stream + 1] = NO_STEP

    def _read(self, ids: Array, rng: np.random.Generator | None) -> Any:
        """`get` passes no `rng`, and so gives the goals that were stored."""
        if self.view is None and self.hindsight is None:
            return super()._read(ids, rng)
        view = self.view or _STEPS
        window = Window(self._storage, ids, view.length)
        if self.hindsight and rng:
            self.hindsight.relabel(window, rng)
        return view.read(window)

    def _read_rows(self, ids: Array, rng: np.random.Generator | None) -> list[Any]:
        return self._split(self._read(ids, rng), over_time=False)

    def _split(self, batch: Any, over_time: bool) -> list[Any]:
        """Turn what a view gave into rows."""
        if isinstance(batch, SequenceRow):
            return list(map(SequenceRow, self._split(batch.steps, over_time=True), batch.mask))
        storage, columns = self._storage, []
        for name, value in zip(batch._fields, batch, strict=True):
            if name in storage.nodes:
                pairs = zip(storage.paths[name], storage.nodes[name].flatten(value), strict=True)
                leaves = [v if over_time else storage.fields[path].split(v) for path, v in pairs]
                rows = zip(*leaves, strict=True) if leaves else itertools.repeat(())
                value = itertools.starmap(storage.builders[name], rows)
            columns.append(value)
        return list(map(type(batch), *columns))

    def _settings(self) -> dict[str, Any]:
        frames, hindsight = self.frames, self.hindsight
        stacks = frames and [frames.stack, frames.axis, frames.path_in("obs"), frames.compress]
        return super()._settings() | {
            "kind": "EpisodeBuffer",
            "frames": stacks,
            "hindsight": hindsight and [hindsight.strategy, hindsight.ratio],
        }

    def _small_state(self) -> dict[str, Any]:
        view: Any = self.view
        current = view and [type(view), *attrs.astuple(view)]
        return super()._small_state() | {"view": {"first": self._first_view, "current": current}}

    def _become(self, storage: Any, small_state: Mapping[str, Any]) -> None:
        """A view that the saved buffer was built with gives way to the one it had come to."""
        super()._become(storage, small_state)
        first, current = small_state["view"]["first"], small_state["view"]["current"]
        if self._small_state()["view"]["current"] != current:
            if repr(self.view) != first or (current and not issubclass(current[0], View)):
                remedy = "Build the buffer with that view, and assign another after `restore`."
                raise invalid("view", f"{first}, as in the checkpoint", repr(self.view), remedy)
            self.view = current and current[0](*current[1:])
        self._first_view = first

    def _empty_storage(self, memory: Memory) -> StepStorage:
        return StepStorage(self.capacity, self.spec, memory, self.frames, bool(self.hindsight))


def _check_stream(stream: Any) -> int:
    return check_count("stream", stream, 0, MAX_STREAMS - 1)
