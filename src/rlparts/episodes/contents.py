"""The contents of an `EpisodeBuffer`: transitions that are `Step`s, and the links between them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from rlparts.episodes import saved_links
from rlparts.episodes.borrowed_streams import BorrowedStreams
from rlparts.episodes.evidence import StepEvidence
from rlparts.episodes.frame_store import FrameColumn, FrameField, FrameStore
from rlparts.episodes.frames import Frames, check_shape_of_stack, each_of
from rlparts.episodes.hindsight import Hindsight
from rlparts.episodes.links import FIRST, NO_STEP, UNFLAGGED_RESET, Known, Links
from rlparts.episodes.reading import Reader
from rlparts.episodes.step import (
    ACHIEVED,
    DESIRED,
    FLAGS,
    Step,
    check_fields,
    in_observation,
    step_spec,
)
from rlparts.episodes.views import View
from rlparts.replay import at_once, merging, write_back
from rlparts.replay.batch import Ids
from rlparts.replay.columns import Column, Dense, Objects
from rlparts.replay.contents import Finish, Transitions
from rlparts.replay.fields import Misfit
from rlparts.replay.memory import Memory
from rlparts.replay.ring import Ring, Selection
from rlparts.replay.samplers import Sampler
from rlparts.replay.spec import Spec, column_of
from rlparts.replay.stats import Stats
from rlparts.replay.storage import Fields, Leaves, Rules, Storage
from rlparts.validation import Array, check_count, invalid


@attrs.frozen
class EpisodeStats(Stats):
    """An `EpisodeBuffer`'s counts. See `Stats` for the rest.

    Attributes:
        episodes: The episodes of which at least one step is stored.
        mean_length: Their stored steps, on average, or 0.
        unflagged_resets: The stored steps whose `obs` ended an episode that had no flag.
    """

    episodes: int
    mean_length: float
    unflagged_resets: int


class Options(Protocol):
    """The buffer's fields. Only `view` can change."""

    capacity: int
    spec: Spec
    scratch_dir: str | None
    sampler: Sampler
    view: View | None
    frames: Frames | tuple[Frames, ...] | None
    hindsight: Hindsight | None
    trust_flags: bool


class _SharedFrames(NamedTuple):
    store: FrameStore
    paths: tuple[str, str]  # In `obs`, and in `next_obs`.
    arrays: list[Array]


class _LayoutParts(NamedTuple):
    """What linking and frame sharing need from one layout."""

    evidence: StepEvidence
    frames: list[_SharedFrames]


class Steps:
    """Follows `replay.contents.Contents`.

    Args:
        options: A weak proxy of the buffer, since a cycle would keep gigabytes until a collection.
    """

    def __init__(self, options: Options) -> None:
        self._options, self._frames = options, each_of(options.frames)
        ring, memory = Ring(options.capacity), Memory(options.scratch_dir)
        spec = step_spec(options.spec)
        for path in (frames.path_in("obs") for frames in self._frames):
            if not isinstance(column_of(spec, path) or Dense(), Dense | Objects):
                remedy = "To compress frames, use Frames(..., compress=True)."
                raise invalid(path, "either `frames` or a column in `spec`", "both", remedy)
        self.links = Links(ring)
        design = functools.partial(_design, self._frames, bool(options.hindsight), ring, memory)
        rules = Rules(
            design,
            tags=self.links.streams,
            optional_parts=("extras",),
            optional_flags=("truncated",),
        )
        self.storage = Storage(ring, spec, memory, rules)
        self._rows = Transitions(self.storage, options.sampler.prioritization)
        self.priorities, self.draws = self._rows.priorities, self._rows.draws
        self._reader = Reader(self.links, self.priorities, options.hindsight)
        self._last_parts = _LayoutParts(StepEvidence(self.storage.layout, options.trust_flags), [])
        self.audit, self.borrowed = self._reader.audit, BorrowedStreams()

    def _parts(self) -> _LayoutParts:
        layout = self.storage.layout
        if self._last_parts.evidence.layout is not layout:
            shared = []
            for frames in self._frames if layout.root else ():
                paths = frames.path_in("obs"), frames.path_in("next_obs")
                column: Any = layout.fields[paths[0]].column
                arrays = [layout.cells[path].array for path in paths]
                shared.append(_SharedFrames(column.store, paths, arrays))
            self._last_parts = _LayoutParts(StepEvidence(layout, self._options.trust_flags), shared)
        return self._last_parts

    def linked(self) -> Links:
        """The links, brought up to date."""
        if self.links.linked != self.storage.ring.next_id:
            self.links.catch_up(self._parts().evidence)
        return self.links

    # Writing

    def append(self, step: Step, stream: int) -> int:
        storage = self.storage
        if storage.ring.next_id >= self.links.due:  # Otherwise linking waits for a read.
            self.links.catch_up_in_time(self._parts().evidence)
        if self._frames:
            for store, _, arrays in self._parts().frames:
                store.before_write(1, arrays)
                store.stream = stream  # For the store's columns, which are given only a stack.
        try:
            return storage.layout.append(step, stream)
        except Misfit:
            pass
        with storage.trying():
            storage.make_fit(step)
            self._parts()  # Lets go of the old layout's arrays.
            return self.append(step, stream)

    def append_batch(self, steps: Step, streams: Array) -> Ids:
        """Store `len(streams)` steps."""
        storage, rows = self.storage, len(streams)
        if storage.ring.next_id + rows > self.links.due:
            self.links.catch_up_in_time(self._parts().evidence)
        try:
            return storage.layout.append_batch(steps, streams)
        except Misfit:
            pass
        if steps.truncated is False:
            steps = steps._replace(truncated=np.zeros(rows, bool))
        with storage.trying():
            return self.write(storage.fit_batch(steps), streams)

    def note_batch_of_envs(self, rows: int) -> None:
        """See whether the newest `rows` steps, which named no streams, are consecutive ones."""
        self.audit.note_batch(self._parts().evidence, rows)

    def write(self, leaves: Leaves, streams: Array) -> Ids:
        """Store a checked batch, and give its ids. Of more steps than fit, the last stay."""
        storage, parts = self.storage, self._parts()
        ids, excess = storage.next_ids(leaves)
        if not len(ids):
            return ids
        if storage.ring.next_id + len(ids) > self.links.due:
            self.links.catch_up_in_time(parts.evidence)
        others = dict(leaves)
        stacks = {path: others.pop(path)[excess:] for each in parts.frames for path in each.paths}
        encoded = storage.encode(others, excess)
        for store, paths, arrays in parts.frames:
            store.before_write(len(ids), arrays)
            references = store.add_steps(stacks[paths[0]], stacks[paths[1]], streams[excess:])
            encoded.update(zip(paths, references, strict=True))
        if excess:
            self.links.skip(streams[:excess], np.logical_or(*(leaves[f][:excess] for f in FLAGS)))
        storage.write(encoded, streams[excess:])
        return ids

    def end_episode(self, stream: int) -> None:
        self.linked().next_places[stream : stream + 1] = 0

    def abandon(self, stream: int) -> None:
        """End the episode on `stream` as a reset without a flag would."""
        links = self.linked()
        if stream < len(links.heads) and links.next_places[stream]:
            self.audit.abandon([links.heads.item(stream)])
        self.end_episode(stream)

    def merge(self, source: Steps) -> Ids:
        """Store all of the source's steps, linked as they are there."""
        theirs, ring = source.linked(), source.storage.ring

        def write(steps: Step, slots: Array) -> None:
            follows = ring.indices(theirs.previous_on_stream[slots]) < ring.indices(slots)
            relations = np.where(follows, theirs.relations[slots], FIRST)
            ids = range(self.storage.ring.next_id, self.storage.ring.next_id + len(slots))
            self.linked()  # The last chunk, while it is still known.
            self.links.known = Known(ids, relations, theirs.places[slots])
            self.append_batch(steps, streams[theirs.streams[slots]])

        with self.borrowed.for_a_merge(self.linked, theirs) as streams:
            ids = merging.merge(self.storage, source.storage, write)
        self.audit.merge(source.audit)
        return ids

    def update(self, selection: Selection, values: Mapping[Any, Any]) -> None:
        links = self.links
        for store, _, arrays in self._parts().frames:
            store.before_write(len(selection.ids), arrays)
        with self.storage.trying():
            slots, leaves, assignments = write_back.plan(self.storage, selection, values)
        if any(in_observation(path) or path in FLAGS for path in leaves):
            self.linked()  # By the steps as they were appended.
        shared = self._parts().frames
        assignments += [s.store.after_write_back() for s in shared if leaves.keys() & s.paths]
        flags = [leaves[flag] for flag in FLAGS if flag in leaves]
        cuts = slots[np.any(flags, 0)] if flags else slots[:0]
        if len(cuts):
            self.audit.abandoned -= set(self.storage.ring.ids_at(cuts).tolist())
            self.audit.start_over()
        with self._reader.splitting(cuts[links.next_in_episode[cuts] != cuts]):
            at_once.run(at_once.prepare(assignments + (links.plan_cuts(cuts) if len(cuts) else [])))

    def clear(self) -> None:
        links, self.borrowed = self.linked(), BorrowedStreams()
        ring, every = self.storage.ring, slice(None)
        plan: list[at_once.Assignment] = [(vars(ring), "first_id", ring.next_id)]
        plan += (links.heads, every, NO_STEP), (links.next_places, every, 0)
        at_once.run(at_once.prepare(plan))
        self.storage.clear()
        for store, _, arrays in self._parts().frames:
            store.sweep(arrays)

    # Reading

    @property
    def reads_rows_as_stored(self) -> bool:
        return self._options.view is None and self._reader.hindsight is None

    @property
    def reads_can_fail(self) -> bool:
        return self._reader.can_fail(self._options.view)

    def drawable(self, audit: bool = True) -> Ids | None:
        view = self._options.view
        if audit and self.storage.ring.next_id >= self.audit.due:
            self._reader.check_links(view, self._parts().evidence, relabels=True)
        return self._reader.drawable(view, self.linked)

    def why_not_all(self) -> str:
        return self._reader.why_not_all(self._options.view)

    def read(self, ids: Ids, rng: np.random.Generator | None) -> tuple[Any, Ids]:
        view = self._options.view
        if view is None and (rng is None or self._reader.hindsight is None):
            return self._rows.read(ids, rng)
        return self._reader.read(view, self._parts().evidence, ids, rng)

    def read_through(self, view: View, ids: Ids) -> Any:
        return self._reader.read(view, self._parts().evidence, ids, None)[0]

    @property
    def nbytes(self) -> int:
        frames = sum(store.nbytes(arrays) for store, _, arrays in self._parts().frames)
        return self._rows.nbytes + self.links.nbytes + frames

    def nbytes_by_path(self) -> dict[str, int]:
        sizes = self._rows.nbytes_by_path()
        for store, paths, arrays in self._parts().frames:
            sizes[paths[0]] += store.nbytes(arrays)
        return sizes

    def stats(self) -> EpisodeStats:
        links, ring = self.linked(), self.storage.ring
        spans = ring.spans(ring.first_id, ring.next_id)
        ends = sum(
            np.count_nonzero(links.next_in_episode[s] == np.arange(s.start, s.stop)) for s in spans
        )
        resets = sum(np.count_nonzero(links.relations[span] == UNFLAGGED_RESET) for span in spans)
        counts = attrs.asdict(self._rows.stats()) | {"nbytes": self.nbytes}
        length = ring.count / (int(ends) or 1)
        return EpisodeStats(
            **counts, episodes=int(ends), mean_length=length, unflagged_resets=int(resets)
        )

    # Checkpoints

    def to_state(self) -> dict[str, Any]:
        return self._rows.to_state() | {
            "links": saved_links.to_state(self.linked()),
            "frames": {s.paths[0]: s.store.to_state(s.arrays) for s in self._parts().frames},
            **self.audit.to_state(),
            "whole_episodes": self.borrowed.to_state(),
        }

    def load(self, state: Mapping[str, Any]) -> Finish:
        def finish_frames() -> None:
            for finish in frame_finishers:
                finish()

        finish_rows = self._rows.load(state, finish_frames)
        shared = self._parts().frames
        frame_finishers = [s.store.load(state["frames"][s.paths[0]], s.arrays) for s in shared]
        finish_links = saved_links.load(self.links, state["links"])
        self.audit.load(state)
        self.borrowed.load(state["whole_episodes"], self.storage.ring.next_id)

        def finish() -> None:
            finish_rows()
            finish_links(self._parts().evidence)
            links, ring = self.links, self.storage.ring
            going_on = (links.heads >= ring.first_id) & (links.next_places > 0)
            for store, _, arrays in shared:
                for stream in np.flatnonzero(going_on).tolist():
                    head = links.heads.item(stream)
                    store.go_on_from(stream, head, arrays[1][head % ring.capacity])

        return finish

    def upgraded(self, state: Mapping[str, Any]) -> dict[str, Any]:
        next_id = check_count("next_id", state["next_id"], 0)
        count = check_count("count", state["count"], 0, next_id)
        return self._rows.upgraded(state) | {
            "links": saved_links.upgraded(state["links"], next_id, count),
            "frames": {frames.path_in("obs"): state["frames"] for frames in self._frames},
            "widest_batch": 0,
            "whole_episodes": BorrowedStreams().to_state(),
        }


def _design(
    all_frames: tuple[Frames, ...], relabels: bool, ring: Ring, memory: Memory, fields: Fields
) -> Fields:
    """Check the fields of a first step, and give the stacks of frames their columns."""
    stacks = [frames.path_in(name) for frames in all_frames for name in ("obs", "next_obs")]
    check_fields(fields, stacks + [ACHIEVED, DESIRED] * relabels)
    fields = dict(fields)
    for frames in all_frames:
        obs, next_obs = fields[frames.path_in("obs")], fields[frames.path_in("next_obs")]
        check_shape_of_stack(frames, obs.path, obs.shape, guess=not ring.next_id)
        dtype = np.promote_types(obs.dtype, next_obs.dtype)  # They share one pool.
        store = FrameStore(frames, attrs.evolve(obs, dtype=dtype), ring, memory)
        for field in (obs, next_obs):
            column: Column = FrameColumn(store, field is obs, field.column.dtype)
            fields[field.path] = FrameField(field.path, field.shape, dtype, field.python, column)
    return fields
