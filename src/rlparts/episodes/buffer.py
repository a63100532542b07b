"""`EpisodeBuffer`: a replay buffer that knows which step follows which."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, overload

import attrs
import numpy as np

from rlparts.episodes import saved_views
from rlparts.episodes.contents import EpisodeStats, Steps
from rlparts.episodes.frames import Frames, each_of, to_frames
from rlparts.episodes.hindsight import Hindsight
from rlparts.episodes.links import MAX_STREAMS
from rlparts.episodes.step import Step, check_step
from rlparts.episodes.views import View, check_view
from rlparts.episodes.whole_episode import steps_of_episode
from rlparts.replay import bulk
from rlparts.replay.batch import Batch, Ids
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.fields import count_rows
from rlparts.validation import (
    Array,
    as_array,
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


def _to_view(view: View | None) -> View | None:
    return None if view is None else check_view(view)


@attrs.define(slots=False, eq=False, repr=False)
class EpisodeBuffer(ReplayBuffer[Any]):
    """Holds `Step`s from any number of streams, such as the envs of a vector env.

    An episode ends at `terminated`, at `truncated`, at `end_episode`, or when a step's `obs` is
    not its stream's last `next_obs`. Draws and `get` read through `view`, while `buffer[i]` is
    always the step as it was appended. It takes every argument of `ReplayBuffer` too.

    Args:
        view: What a row of a batch holds, such as `NStep` or `Sequences`. It can be assigned later.
        frames: A `Frames`, or one for each key of the observation, to store each frame once.
        hindsight: Relabels the goals of drawn rows.
        trust_flags: Whether to leave observations uncompared, so that only flags and `end_episode`
            end an episode. It is for those who normalise or augment before they append.
    """

    view: View | None = attrs.field(default=None, kw_only=True, converter=_to_view)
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
    _first_view_: saved_views.SavedView = attrs.field(init=False, repr=False, eq=False)

    _SHAPING_ = (*ReplayBuffer._SHAPING_, "frames", "hindsight", "trust_flags")

    if TYPE_CHECKING:  # What a view gives can be anything, but indexing always gives steps.

        @overload
        def __getitem__(self, index: int) -> Step: ...
        @overload
        def __getitem__(self, index: slice) -> list[Step]: ...
        def __getitem__(self, index: int | slice) -> Any: ...
        def __iter__(self) -> Iterator[Step]: ...

    def _assemble_(self) -> None:
        super()._assemble_()
        self._contents_: Steps  # type: ignore[assignment]
        self._first_view_ = saved_views.describe_view(self.view)

    def _new_contents_(self) -> Steps:  # type: ignore[override]
        return Steps(weakref.proxy(self))

    def append(self, step: Step, stream: int = 0) -> int:
        """Store a copy of `step` as the next one on `stream`, which is from 0 to 2**20 - 1.

        Returns:
            Its id.

        Raises:
            ValidationError: As `ReplayBuffer.append`, and if `obs` and `next_obs` differ in form.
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
        if type(self).append is not EpisodeBuffer.append:
            append = functools.partial(self.append, stream=stream)
            rows, first = bulk.counted(self._contents_, bulk.check_many(transitions), priorities)
            return bulk.append_each(self._contents_, self._lock_, append, rows, first)
        steps: Iterable[Step] = (check_step("step", step) for step in bulk.check_many(transitions))
        stacked = self._contents_.storage.stack(list(steps) if type(transitions) is list else steps)
        with self._lock_, self._contents_.storage.trying():
            contents = self._contents_
            first = bulk.first_priorities(contents, priorities, stacked.rows)
            ids = contents.write(
                contents.storage.fit_stacked(stacked), np.full(stacked.rows, stream)
            )
            return bulk.prioritize(contents, ids, first)

    def append_batch(self, steps: Step, streams: Any = None, *, priorities: Any = None) -> Ids:
        """Store B steps that come as one `Step` of `[B, ...]` fields.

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
        named = _one_each(rows) if streams is None else _check_streams(streams, rows)
        with self._lock_:
            contents = self._contents_
            first_id = contents.storage.ring.next_id
            if type(self).append is not EpisodeBuffer.append:
                ids = self._append_split_(steps, named, priorities)
            elif priorities is None:
                ids = contents.append_batch(steps, named)
            else:
                first = bulk.first_priorities(contents, priorities, rows)
                ids = bulk.prioritize(contents, contents.append_batch(steps, named), first)
            if streams is None and rows > contents.audit.widest_batch:
                contents.note_batch_of_envs(contents.storage.ring.next_id - first_id)
            return ids

    def _append_split_(self, steps: Step, streams: Array, errors: Any) -> Ids:
        """Send a batch through a subclass's `append`."""
        contents = self._contents_
        if steps.truncated is False:
            steps = steps._replace(truncated=np.zeros(len(streams), bool))
        pairs = list(zip(contents.storage.split(steps), streams.tolist(), strict=True))
        first = bulk.first_priorities(contents, errors, len(pairs))
        return bulk.append_each(
            contents, self._lock_, lambda pair: self.append(pair[0], stream=pair[1]), pairs, first
        )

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

        Args:
            observations: T + 1 of them, the final one included.
            actions: T of them.
            rewards: T of them.
            terminated: Whether the last step is terminated. If not, it is truncated.
            extras: T of them, or None.
            priorities: `[T]` errors, from which the steps get their first priorities.

        Returns:
            `[T]` ids.
        """
        options = {} if priorities is None else {"priorities": priorities}
        with self._lock_:
            contents = self._contents_
            parts = observations, actions, rewards, terminated, extras
            steps = steps_of_episode(contents.storage, *parts)
            with contents.borrowed.for_an_episode(contents.linked) as stream:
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
            self._contents_.abandon(stream)

    def get(self, ids: Any, *, view: View | None = None) -> Any:
        """Read steps by id, as a `Batch.data`, with the goals that were stored.

        Args:
            ids: `[B]`, any that are stored.
            view: Reads through this in place of the buffer's own. `View()` gives the plain steps.

        Raises:
            ValidationError: For an id that is not stored.
        """
        if view is None:
            return super().get(ids)
        with self._lock_:
            ids = self._contents_.storage.check_stored(ids)
            return self._contents_.read_through(check_view(view), ids)

    def episodes(self) -> Iterator[Batch[Step]]:
        """Yield each stored episode, by its oldest stored step, as it was appended.

        Steps that are dropped before their episode's turn are left out.

        Yields:
            A `Batch` whose data is a `Step` of `[T, ...]` arrays, in order.
        """
        with self._lock_:
            episodes = self._contents_.linked().episodes()
        return filter(None, map(self._episode_, episodes))

    def _episode_(self, ids: Ids) -> Batch[Step] | None:
        with self._lock_:
            ring, layout = self._contents_.storage.ring, self._contents_.storage.layout
            ids = ids[(ids >= ring.first_id) & (ids < ring.next_id)]
            weights = np.ones(len(ids), np.float32)
            return Batch(layout.read(ids % ring.capacity), ids, weights) if len(ids) else None

    def stats(self) -> EpisodeStats:
        """Give the counts of `ReplayBuffer.stats`, and those of episodes, from a pass over them."""
        with self._lock_:
            return self._contents_.stats()

    def _take_rows_of_(self, source: ReplayBuffer[Any], priorities: Array | None) -> Ids:
        contents = self._contents_
        assert isinstance(source, EpisodeBuffer)
        theirs = source._contents_
        if type(self).append is EpisodeBuffer.append:
            return bulk.prioritize(contents, contents.merge(theirs), priorities)

        def append(pair: tuple[int, Step]) -> int:
            slot = pair[0] % source.capacity
            stream = streams.item(theirs.links.streams[slot])
            id_ = self.append(pair[1], stream=stream)
            if theirs.audit.ends_unflagged(pair[0]):
                self._abandon_(stream)
            elif theirs.links.next_in_episode[slot] == slot:
                self.end_episode(stream)
            if theirs.links.next_on_stream[slot] == slot:
                contents.linked().forget(stream)
            return id_

        pairs = zip(source.stored_ids(), source, strict=True)
        with contents.borrowed.for_a_merge(contents.linked, theirs.linked()) as streams:
            return bulk.append_each(contents, self._lock_, append, pairs, priorities)

    def _settings_(self) -> dict[str, Any]:
        stacks = [
            [f.stack, f.axis or 0, f.path_in("obs"), f.compress] for f in each_of(self.frames)
        ]
        return super()._settings_() | {
            "kind": "EpisodeBuffer",
            "frames": sorted(stacks),
            "hindsight": self.hindsight and [self.hindsight.strategy, self.hindsight.ratio],
            "trust_flags": self.trust_flags,
        }

    def _upgraded_(self, state: dict[str, Any]) -> dict[str, Any]:
        if (settings := state["settings"])["kind"] != "EpisodeBuffer":
            return state
        # Format 1 had one `Frames` at most, and its users may now want `trust_flags`.
        frames = [settings["frames"]] if settings["frames"] else []
        settings = settings | {"frames": frames, "trust_flags": self.trust_flags}
        return state | {"settings": settings, "view": saved_views.upgraded(state["view"])}

    def _small_state_(self) -> dict[str, Any]:
        views = {"first": self._first_view_, "last": saved_views.describe_view(self.view)}
        return super()._small_state_() | {"view": views}

    def _checked_small_state_(self, state: Mapping[str, Any]) -> dict[str, Any]:
        first, last = state["view"]["first"], state["view"]["last"]
        views = saved_views.restored_view(self.view, first, last), first
        return super()._checked_small_state_(state) | {"views": views}

    def _take_small_state_(self, state: Mapping[str, Any]) -> None:
        self.view, self._first_view_ = state["views"]
        super()._take_small_state_(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self._first_view_, str):  # As format 1 kept it.
            self._first_view_ = saved_views.from_repr(self._first_view_)


def _check_stream(stream: Any) -> int:
    return check_count("stream", stream, 0, MAX_STREAMS - 1)


def _check_streams(streams: Any, rows: int) -> Array:
    if not (array := as_array("streams", streams)).ndim:
        return np.full(rows, check_count("streams", streams, 0, MAX_STREAMS - 1), np.int32)
    array = check_shape("streams", as_integers("streams", array), (rows,))
    low, high = extremes(array) if rows else (0, 0)
    if low < 0 or high >= MAX_STREAMS:
        require("streams", array, (array >= 0) & (array < MAX_STREAMS), f"0 to {MAX_STREAMS - 1}")
    return array


@functools.lru_cache(4)
def _one_each(rows: int) -> Array:
    if rows > MAX_STREAMS:
        raise invalid("steps", f"at most {MAX_STREAMS} streams", str(rows), "Pass `streams`.")
    return np.arange(rows, dtype=np.int32)
