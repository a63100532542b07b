"""`EpisodeBuffer`: a replay buffer that knows which step follows which."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.frames import Frames
from rlparts.episodes.hindsight import Hindsight
from rlparts.episodes.links import MAX_STREAMS, NO_STEP
from rlparts.episodes.step import Step, check_step
from rlparts.episodes.storage import StepStorage
from rlparts.episodes.views import SequenceRow, View
from rlparts.episodes.window import Window
from rlparts.replay import fast_path
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.fields import count_rows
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
    # Declared again so that it is built after the fields above.
    _storage: StepStorage = attrs.field(
        init=False, repr=False, default=attrs.Factory(lambda s: s._new_storage(), takes_self=True)
    )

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
        with self._lock:
            leaves = self._storage.check_rows(list(steps) if type(transitions) is list else steps)
            return self._storage.add_batch(leaves, np.full(len(leaves[0]) if leaves else 0, stream))

    def append_batch(self, steps: Step, streams: Any = None) -> Array:
        """Store a `Step` of `[B, ...]` fields. Row i goes on stream i, or on `streams[i]`."""
        steps = check_step("steps", steps)
        rows = count_rows("terminated", steps.terminated)
        if steps.truncated is False:
            steps = Step(*steps[:5], np.zeros(rows, bool), steps.extras)
        if streams is not None:
            streams = check_shape("streams", as_integers("streams", streams), (rows,))
            if rows and not 0 <= extremes(streams)[0] <= extremes(streams)[1] < MAX_STREAMS:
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
        length = count_rows("rewards", rewards)
        last = np.arange(length) == length - 1
        flags = (
            (last, last & False) if check_flag("terminated", terminated) else (last & False, last)
        )
        with self._lock:
            storage = self._storage
            observations, actions = (
                storage.transpose("obs", observations),
                storage.transpose("action", actions),
            )
            node = storage.structure(observations, batch=True, path="obs")
            leaves, build = node.flatten(observations), fast_path.builder(node)
            for path, leaf in zip(node.field_paths(), leaves, strict=True):
                if count_rows(path, leaf) != length + 1:
                    expected = f"{length + 1}, one more than the rewards"
                    raise invalid("observations", expected, f"{len(leaf)} for {path}")
            obs, next_obs = (build(*(leaf[k : length + k] for leaf in leaves)) for k in (0, 1))
            steps = Step(
                obs, actions, rewards, next_obs, *flags, storage.transpose("extras", extras)
            )
            stream = storage.links.idle_stream()
            try:
                return self.append_batch(steps, np.full(length, stream))
            finally:
                self.end_episode(stream)

    def end_episode(self, stream: int = 0) -> None:
        """Make the next step on `stream` the first of a new episode."""
        stream = _check_stream(stream)
        with self._lock:
            self._storage.links.heads[stream : stream + 1] = NO_STEP

    def _read(self, ids: Array, rng: np.random.Generator | None) -> Any:
        """`get` passes no `rng`, and so gives the goals that were stored."""
        hindsight = rng and self.hindsight
        if not self.view and not hindsight:
            return super()._read(ids, rng)
        view = self.view or _STEPS
        window = Window(self._storage, ids, view.length)
        if hindsight and rng:
            hindsight.relabel(window, rng)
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

    def _read_can_fail(self) -> bool:
        return self.hindsight is not None

    def _settings(self) -> dict[str, Any]:
        frames, hindsight = self.frames, self.hindsight
        return super()._settings() | {
            "kind": "EpisodeBuffer",
            "view": self.view and repr(self.view),
            "frames": frames
            and [frames.stack, frames.axis, frames.path_in("obs"), frames.compress],
            "hindsight": hindsight and [hindsight.strategy, hindsight.ratio],
        }

    def _empty_storage(self, memory: Memory) -> StepStorage:
        return StepStorage(self.capacity, self.spec, memory, self.frames, bool(self.hindsight))


def _check_stream(stream: Any) -> int:
    return check_count("stream", stream, 0, MAX_STREAMS - 1)
