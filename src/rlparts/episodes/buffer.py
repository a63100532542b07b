"""`EpisodeBuffer`: a replay buffer that knows which step follows which."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, overload

import attrs
import numpy as np

from rlparts.episodes.contents import EpisodeStats, Steps
from rlparts.episodes.frames import Frames, each_of, to_frames
from rlparts.episodes.hindsight import Hindsight
from rlparts.episodes.links import MAX_STREAMS
from rlparts.episodes.step import Step, StepLayout, check_step
from rlparts.episodes.views import SavedView, View, check_view, describe_view, restored_view
from rlparts.nest import Node, map_leaves
from rlparts.replay.buffer import ReplayBuffer, check_many
from rlparts.replay.contents import Batch, Ids
from rlparts.replay.storage.fields import as_rows, count_rows
from rlparts.replay.storage.layout import Layout
from rlparts.replay.storage.memory import Memory
from rlparts.replay.storage.ring import Ring
from rlparts.validation import (
    MAX_COUNT,
    Array,
    State,
    as_array,
    as_integers,
    check_count,
    check_flag,
    check_instance,
    check_shape,
    checked,
    describe,
    extremes,
    invalid,
    require,
)


def _to_view(view: View | None) -> View | None:
    return None if view is None else check_view(view)


def _share_view(buffer: EpisodeBuffer, field: object, view: View | None) -> View | None:
    view = _to_view(view)
    with buffer._lock_:
        buffer._contents_.view = view
    return view


@attrs.define(slots=False, eq=False, repr=False)
class EpisodeBuffer(ReplayBuffer[Any]):
    """Holds `Step`s from any number of streams, such as the envs of a vector env.

    An episode ends at `terminated`, at `truncated`, at `end_episode`, or when a step's `obs` is
    not its stream's last `next_obs`. Draws and `get` read through `view`, while `buffer[i]` is
    always the step as it was appended. It takes every argument of `ReplayBuffer` too. Of its
    own arguments, only `view` can be assigned later.

    Numbers in observations are compared bit for bit, except that a float also matches itself
    rounded to a narrower type. Objects are compared by `==` or, failing that, by the state that a
    copy is made from. If the step before has been dropped, its flags alone decide.

    A read that looks beyond the drawn step raises `ValidationError` while a stream holds 8
    episodes in a row that each ended, with no flag, in fewer than 16 steps.

    Args:
        view: What a row of a batch holds, such as `NStep` or `Sequences`. It can be assigned later.
        frames: A `Frames`, or one for each key of the observation, to store each frame once.
        hindsight: Relabels the goals of drawn rows.
        trust_flags: Whether to leave observations uncompared, so that only flags and `end_episode`
            end an episode. It is for those who normalise or augment before they append.
    """

    view: View | None = attrs.field(
        default=None, kw_only=True, converter=_to_view, on_setattr=_share_view
    )
    frames: Frames | tuple[Frames, ...] | None = attrs.field(
        default=None, kw_only=True, converter=to_frames, on_setattr=attrs.setters.frozen
    )
    hindsight: Hindsight | None = attrs.field(
        default=None,
        kw_only=True,
        **checked(check_instance, "hindsight", Hindsight, optional=True, fixed=True),
    )
    trust_flags: bool = attrs.field(
        default=False, kw_only=True, **checked(check_flag, "trust_flags", fixed=True)
    )
    _first_view_: SavedView = attrs.field(init=False, repr=False, eq=False)

    _FIELDS_ = (*ReplayBuffer._FIELDS_, "frames", "hindsight", "trust_flags")

    if TYPE_CHECKING:  # What a view gives can be anything, but indexing always gives steps.
        _contents_: Steps

        @overload
        def __getitem__(self, index: int) -> Step: ...
        @overload
        def __getitem__(self, index: slice) -> list[Step]: ...
        def __getitem__(self, index: int | slice) -> Any: ...
        def __iter__(self) -> Iterator[Step]: ...

    def _assemble_(self) -> None:
        super()._assemble_()
        self._first_view_ = describe_view(self.view)

    def _new_contents_(self) -> Steps:
        ring, memory, frames = Ring(self.capacity), Memory(self.scratch_dir), each_of(self.frames)
        layout = StepLayout(ring, memory, self.spec, frames, bool(self.hindsight), self.trust_flags)
        return Steps(layout, self.sampler.prioritization, self.view, self.hindsight)

    def append(self, step: Step, stream: int = 0) -> int:
        """Store a copy of `step` as the next one on `stream`, which is from 0 to 2**20 - 1.

        Returns:
            Its id.

        Raises:
            ValidationError: As `ReplayBuffer.append`, for anything but a `Step`, and if `obs` and
                `next_obs` differ in their fields or shapes.
        """
        if type(stream) is not int or not 0 <= stream < MAX_STREAMS:
            stream = _check_stream(stream)
        if type(step) is not Step:
            step = check_step("step", step)
        with self._lock_:
            return self._contents_.append(step, stream)

    def extend(
        self, transitions: Iterable[Step], stream: int = 0, *, priorities: Any = None
    ) -> Ids:
        """Store consecutive steps of one stream: all of them or, on an error, none.

        Args:
            transitions: Any iterable of steps. Another `EpisodeBuffer` is merged, with its episodes
                as they are, on streams that are unused here.
            stream: Their stream.
            priorities: `[N]` errors, from which the steps get their first priorities.

        Returns:
            `[N]` ids.
        """
        stream = _check_stream(stream)
        if isinstance(transitions, EpisodeBuffer):
            if stream:
                raise invalid("stream", "none for a merge, which keeps its episodes", str(stream))
            return self._merge_(transitions, priorities)
        steps: Iterable[Step] = check_many(transitions)
        if not self._overrides_append_():
            steps = map(functools.partial(check_step, "step"), steps)
            steps = list(steps) if type(transitions) is list else steps
        return self._extend_(steps, priorities, {"stream": stream})

    def append_batch(self, steps: Step, streams: Any = None, *, priorities: Any = None) -> Ids:
        """Store B steps that come as one `Step` of `[B, ...]` fields.

        A batch without `streams` is taken for a misplaced rollout if it is the widest so far and,
        for some k, most of its rows are continued by the row k later. Reads that look beyond the
        drawn step then raise `ValidationError` while it is stored.

        Args:
            steps: `truncated` may be left at its default.
            streams: By default row i goes on stream i, as for a vector env. One number puts all
                rows on that stream in order, and `[B]` numbers name each row's.
            priorities: `[B]` errors, from which the steps get their first priorities.

        Returns:
            `[B]` ids.
        """
        steps = steps if type(steps) is Step else check_step("steps", steps)
        rows = count_rows("terminated", steps.terminated)
        named = _one_each(rows) if streams is None else check_streams(streams, rows)
        with self._lock_:
            contents = self._contents_
            if priorities is not None:
                priorities = contents.first_priorities(priorities, rows)
            if type(self).append is EpisodeBuffer.append:  # `_overrides_append_`, inline for speed.
                if contents.ring.next_id + rows > contents.links.due:
                    contents.links.catch_up_in_time()
                ids = contents.append_batch(steps, named, priorities)
                if streams is None:  # No stream has grown by more than one step.
                    contents.audit.due += rows - 1
            else:
                if steps.truncated is False:
                    steps = steps._replace(truncated=np.zeros(rows, bool))
                pairs = zip(contents.storage.layout.unbatch(steps), named.tolist(), strict=True)
                first_id = contents.ring.next_id
                ids = self._append_each_(
                    lambda pair: self.append(pair[0], stream=pair[1]), pairs, priorities
                )
                rows = contents.ring.next_id - first_id
            if streams is None and rows > contents.audit.widest_batch:
                contents.audit.note_batch(rows)
            return ids

    def append_rollout(self, steps: Step, streams: Any = None, *, priorities: Any = None) -> Ids:
        """Store T steps of each of N envs, as `append_batch` would one time after another.

        Args:
            steps: Each field is a `[T, N, ...]` array, or a list with one `[N, ...]` entry a time.
            streams: `[N]` different streams. By default env i goes on stream i.
            priorities: `[T, N]` errors, from which the steps get their first priorities.

        Returns:
            `[T * N]` ids, time by time.
        """
        steps, streams, options = flatten_rollout(steps, streams, priorities)
        return self.append_batch(steps, streams, **options)

    def append_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        *,
        terminated: bool,
        extras: Any = None,
        priorities: Any = None,
    ) -> Ids:
        """Store a whole episode of T steps. Open episodes stay open.

        Each argument is a list with one entry a step, or has a leading axis on every field.

        Whole episodes borrow a stream that is not in use, and follow each other on it, which
        matters under `across_episodes`. If you then use that number, later ones move to another.

        Args:
            observations: T + 1 of them, the final one included.
            actions: T of them.
            rewards: T of them.
            terminated: Whether the last step is terminated. If not, it is truncated.
            extras: T of them, or None.
            priorities: `[T]` errors, from which the steps get their first priorities.

        Returns:
            `[T]` ids.

        Raises:
            ValidationError: As `append`, and if an argument has another number of entries.
        """
        options = {} if priorities is None else {"priorities": priorities}
        with self._lock_:
            parts = observations, actions, rewards, terminated, extras
            steps = _steps_of_episode(self._contents_.storage.layout, *parts)
            with self._contents_.stream_for_an_episode() as stream:
                if isinstance(steps, list):
                    return self.extend(steps, stream, **options)
                return self.append_batch(steps, np.full(len(steps.terminated), stream), **options)

    def end_episode(self, stream: int = 0) -> None:
        """Make the next step on `stream` the first of a new episode."""
        stream = _check_stream(stream)
        with self._lock_:
            self._contents_.end_episode(stream)

    def _abandon_(self, stream: int) -> None:
        """End the episode on `stream`, whose writer has left. If it is open, that is no flag."""
        with self._lock_:
            self._contents_.end_episode(stream, is_flag=False)

    def get(self, ids: Any, *, view: View | None = None) -> Any:
        """Read steps by id, as a `Batch.data`, with the goals that were stored.

        Args:
            ids: `[B]`, any that are stored.
            view: Reads through this in place of the buffer's own. `View()` gives the plain steps.

        Raises:
            ValidationError: For an id that is not stored.
        """
        with self._lock_:
            ids = self._contents_.storage.check_stored(ids)
            return self._contents_.read(ids, None, _to_view(view))[0]

    def episodes(self) -> Iterator[Batch[Step]]:
        """Yield each stored episode, by its oldest stored step, as it was appended.

        Steps that are dropped before their episode's turn are left out.

        Yields:
            A `Batch` whose data is a `Step` of `[T, ...]` arrays, in order.
        """
        with self._lock_:
            episodes = self._contents_.links.episodes()
        return filter(None, map(self._episode_, episodes))

    def _episode_(self, ids: Ids) -> Batch[Step] | None:
        with self._lock_:
            ring, layout = self._contents_.ring, self._contents_.storage.layout
            ids = ids[(ids >= ring.first_id) & (ids < ring.next_id)]
            weights = np.ones(len(ids), np.float32)
            return Batch(layout.read(ids % ring.capacity), ids, weights) if len(ids) else None

    def stats(self) -> EpisodeStats:
        """Return the counts of `ReplayBuffer.stats`, and those of episodes, which take a pass."""
        with self._lock_:
            return self._contents_.stats()

    def _overrides_append_(self) -> bool:
        return type(self).append is not EpisodeBuffer.append

    def _merge_each_(self, source: EpisodeBuffer, priorities: Array | None) -> Ids:
        contents, theirs = self._contents_, source._contents_

        def append(pair: tuple[int, Step]) -> int:
            their_id, step = pair
            slot = their_id % source.capacity
            stream = streams.item(theirs.links.streams[slot])
            id_ = self.append(step, stream=stream)
            if theirs.links.is_last(slot):
                contents.end_episode(stream, is_flag=not theirs.audit.ends_unflagged(their_id))
            if theirs.links.next_on_stream[slot] == slot:
                contents.links.forget(stream)
            return id_

        pairs = zip(source.stored_ids(), source, strict=True)
        with contents.streams_for_a_merge(theirs.links) as streams:
            return self._append_each_(append, pairs, priorities)

    def _settings_(self) -> State:
        stacks = [
            [f.stack, f.axis or 0, f.path_in("obs"), f.compress] for f in each_of(self.frames)
        ]
        return super()._settings_() | {
            "kind": "EpisodeBuffer",
            "frames": sorted(stacks),
            "hindsight": self.hindsight and [self.hindsight.strategy, self.hindsight.ratio],
            "trust_flags": self.trust_flags,
        }

    def _header_(self) -> State:
        views = {"first": self._first_view_, "last": describe_view(self.view)}
        return super()._header_() | {"view": views}

    def _saved_attributes_(self, state: State) -> State:
        first, last = state["view"]["first"], state["view"]["last"]
        return {"view": restored_view(self.view, first, last), "_first_view_": first}

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._contents_.view = self.view


def _check_stream(stream: Any) -> int:
    return check_count("stream", stream, 0, MAX_STREAMS - 1)


def check_streams(streams: Any, rows: int, last: int = MAX_STREAMS - 1) -> Array:
    """Accept one stream or `[rows]` of them, as `[rows]`."""
    array = as_array("streams", streams)
    if not array.ndim:
        return np.full(rows, check_count("streams", streams, 0, last))
    array = check_shape("streams", as_integers("streams", array), (rows,))
    low, high = extremes(array) if rows else (0, 0)
    if low < 0 or high > last:
        require("streams", array, (array >= 0) & (array <= last), f"numbers from 0 to {last}")
    return array


def flatten_rollout(steps: Step, streams: Any, priorities: Any) -> tuple[Step, Array, State]:
    """Return the arguments of `append_batch` for those of `append_rollout`."""
    shape = as_array("terminated", check_step("steps", steps).terminated).shape
    if len(shape) != 2:
        raise invalid("terminated", "shape (T, N)", f"shape {shape}")
    length, envs = shape

    def flattened(path: str, field: Any) -> Any:
        if path == "truncated" and field is False:
            return field
        if isinstance(field, list):
            times = [() if isinstance(rows, tuple) else as_rows(path, rows) for rows in field]
            if list(map(len, times)) == [envs] * length:
                return [row for rows in times for row in rows]
        elif getattr(field, "shape", ())[:2] == shape:
            return field.reshape(length * envs, *field.shape[2:])
        remedy = "Give [T, N, ...], or T lists or arrays of N rows. A tuple could be envs or parts."
        raise invalid(path, f"the leading axes {shape}, as in terminated", describe(field), remedy)

    named = check_streams(range(envs) if streams is None else streams, envs, MAX_COUNT)
    if len(set(named.tolist())) < envs:
        raise invalid("streams", "a different one for each env", describe(named.tolist()))
    options = {} if priorities is None else {"priorities": flattened("priorities", priorities)}
    return map_leaves(flattened, steps), np.tile(named, length), options


@functools.lru_cache(4)
def _one_each(rows: int) -> Array:
    if rows > MAX_STREAMS:
        raise invalid("steps", f"at most {MAX_STREAMS} streams", str(rows), "Pass `streams`.")
    return np.arange(rows, dtype=np.int32)


def _steps_of_episode(
    layout: Layout, observations: Any, actions: Any, rewards: Any, terminated: bool, extras: Any
) -> Step | list[Step]:
    """Return a batch of steps or, if an argument is a list with one entry a step, a list."""
    length, terminated = count_rows("rewards", rewards), check_flag("terminated", terminated)
    rewards = list(rewards) if isinstance(rewards, tuple) else rewards
    obs = _entries(layout, "obs", observations, length + 1, np.s_[:-1])
    next_obs = _entries(layout, "obs", observations, length + 1, np.s_[1:])
    actions = _entries(layout, "action", actions, length)
    extras = extras if extras is None else _entries(layout, "extras", extras, length)
    flags = np.zeros((2, length), bool)
    flags[0 if terminated else 1, -1:] = True
    steps = Step(obs, actions, rewards, next_obs, flags[0], flags[1], extras)
    if list not in (type(obs), type(actions), type(extras)):
        return steps
    columns = [
        part if type(part) is list else layout.unbatch(part, name) or [part] * length
        for name, part in steps._asdict().items()
    ]
    return list(map(Step, *columns))


def _entries(layout: Layout, path: str, value: Any, count: int, part: slice = slice(None)) -> Any:
    """Check that an argument has `count` entries, and slice them."""
    if type(value) is tuple and len(value) == count and not layout.is_container(path):
        got = f"a tuple of {count}, which could be either"
        raise invalid(path, "one entry a step, or one array a field", got, "Pass a list.")

    def sliced(leaf_path: str, leaf: Any) -> Any:
        rows = as_rows(leaf_path, leaf)
        if len(rows) != count:
            remedy = "Give T + 1 observations, and T of the rest, for T rewards."
            raise invalid(path, f"{count} entries", str(len(rows)), remedy)
        return rows[part]

    node = Node(path) if isinstance(value, list) else layout.structure(value, True, path)
    return node.map(sliced, value)
