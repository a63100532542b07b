"""All that an `EpisodeBuffer` holds: transitions that are `Step`s, and the links between them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import NoneType
from typing import Any

import attrs
import numpy as np
from numpy.random import Generator

from rlparts.episodes.audit import Audit
from rlparts.episodes.frames import FrameStore
from rlparts.episodes.hindsight import Hindsight, Relabeler
from rlparts.episodes.links import FIRST, NO_STEP, UNFLAGGED_RESET, GivenLinks, Links
from rlparts.episodes.starts import StartCondition, Starts
from rlparts.episodes.step import FLAGS, Step, StepLayout, in_observation
from rlparts.episodes.views import NStep, View, follows_links
from rlparts.episodes.window import Window, window_slots
from rlparts.nest import Node
from rlparts.replay.contents import Ids, Transitions
from rlparts.replay.priorities import Prioritization
from rlparts.replay.stats import Stats
from rlparts.replay.storage.fields import Misfit
from rlparts.replay.storage.layout import Leaves
from rlparts.replay.storage.ring import Assignment, NamedIds, Subset, assigning, at_once
from rlparts.validation import Array, State, check_count, invalid

_PLAIN_VIEW = View()  # It reads the drawn step itself.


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


class Steps(Transitions):
    """Adds links, and reads through a view: follow links, relabel, and hand the view its window.

    Attributes:
        view: The buffer's, which sets it here when it is assigned.
    """

    def __init__(
        self,
        layout: StepLayout,
        settings: Prioritization | None,
        view: View | None,
        hindsight: Hindsight | None,
    ) -> None:
        super().__init__(layout, settings)
        self.view, self._hindsight = view, hindsight
        self.links = Links(self.storage, layout.streams)
        self.audit = Audit(self.links)
        self._episode_stream = self._episode_head = NO_STEP  # Where `append_episode` last wrote.
        # Reads derive these from the links. Each is taken out while it changes, and is put back
        # when it is whole. After a Ctrl-C in between, the next read finds none and builds it again.
        self._starts: Starts | None = None
        self._relabeler: Relabeler | None = None

    @property
    def _frame_stores(self) -> list[FrameStore]:
        return self.storage.layout.frame_stores  # type: ignore[attr-defined, no-any-return]

    # Writing

    def append(self, step: Step, stream: int) -> int:
        if self.ring.next_id >= self.links.due:  # Otherwise linking waits for a read.
            self.links.catch_up_in_time()
        try:
            return self.storage.layout.append(step, stream)  # type: ignore[no-any-return]
        except Misfit:
            pass
        return self.storage.append(step, stream)

    def write(
        self, root: Node | None, leaves: Leaves, streams: Any, priorities: Array | None
    ) -> Ids:
        if self.ring.next_id + len(streams) > self.links.due:
            self.links.catch_up_in_time()
        if leaves.get("truncated") is False:
            leaves["truncated"] = np.zeros(len(streams), bool)
        return super().write(root, leaves, streams, priorities)

    def _skip(self, count: int, leaves: Leaves, streams: Array) -> None:
        # So large a write was past `links.due`, so all earlier steps are linked.
        self.links.skip(streams[:count], np.logical_or(*(leaves[flag][:count] for flag in FLAGS)))

    def end_episode(self, stream: int, is_flag: bool = True) -> None:
        """End the episode on `stream`. Unless this `is_flag`, the audit counts it as a reset."""
        links = self.links
        links.catch_up()
        if stream < len(links.heads) and links.next_timesteps[stream]:
            if not is_flag:
                self.audit.abandon([links.heads.item(stream)])
            self._note_ends([links.heads.item(stream)])
            links.next_timesteps[stream] = 0

    def _note_ends(self, ids: list[int]) -> None:
        """Have the starts look again at these steps, which are about to end or change episodes."""
        if self._starts and len(self._starts.to_check) < self.ring.capacity:
            self._starts.to_check += ids
        else:
            self._starts = None

    @contextmanager
    def stream_for_an_episode(self) -> Iterator[int]:
        """Lend an unused stream. Whole episodes follow each other on it until it is taken."""
        links, stream = self.links, self._episode_stream
        links.catch_up()
        if 0 <= stream < len(links.heads) and links.heads[stream] == NO_STEP:
            links.heads[stream] = self._episode_head
        else:
            stream = int(links.unused_streams(1)[0])
            links.make_room(stream)
            links.forget(stream)
        try:
            yield stream
        finally:
            links.catch_up()
            self._episode_stream, self._episode_head = stream, links.heads.item(stream)
            self._note_ends([self._episode_head])
            links.forget(stream)

    @contextmanager
    def streams_for_a_merge(self, source: Links) -> Iterator[Array]:
        """Lend an unused stream for each of the source's, by the source's numbers."""
        links = self.links
        links.catch_up()
        source.catch_up()
        (used,) = np.bincount(np.concatenate(source.ring.stored(source.streams))).nonzero()
        free = links.unused_streams(len(used) + 1)
        streams = np.zeros(len(source.heads), np.int64)
        streams[used] = borrowed = free[free != self._episode_stream][: len(used)]
        links.make_room(borrowed.max(initial=0))
        links.forget(borrowed)
        try:
            yield streams
        finally:  # The source's open episodes go no further here.
            links.catch_up()
            links.given = None
            self._note_ends(links.heads[borrowed].tolist())
            links.forget(borrowed)

    def _copy_chunks(self, source: Steps, chunks: Iterable[Array]) -> None:
        """Store the source's steps, linked as they are there."""
        theirs, ring = source.links, source.ring
        with self.streams_for_a_merge(theirs) as streams:
            for slots in chunks:
                follows = ring.indices(theirs.previous_on_stream[slots]) < ring.indices(slots)
                relations = np.where(follows, theirs.relations[slots], FIRST)
                ids = range(self.ring.next_id, self.ring.next_id + len(slots))
                self.links.catch_up()  # The last chunk, while its links are still given.
                self.links.given = GivenLinks(ids, relations, theirs.timesteps[slots])
                steps = source.storage.layout.read(slots)
                self.append_batch(steps, streams[theirs.streams[slots]], None)
        self.audit.merge(source.audit)

    def update(self, ids: NamedIds, values: Mapping[Any, Any]) -> None:
        links = self.links
        with self.storage.attempt():
            slots, leaves, plan = self.storage.plan_update(ids, values)
        if any(in_observation(path) or path in FLAGS for path in leaves):
            links.catch_up()  # By the steps as they were appended.
        plan += [
            store.plan_recount() for store in self._frame_stores if leaves.keys() & store.paths
        ]
        flags = [leaves[flag] for flag in FLAGS if flag in leaves]
        cuts = slots[np.any(flags, 0)] if flags else slots[:0]
        splits, relabeler = cuts[~links.is_last(cuts)], self._relabeler
        if len(cuts):
            assignments, moved = links.plan_cuts(cuts)
            plan += assignments
            self._note_ends(self.ring.ids_at(np.concatenate([cuts, moved])).tolist())
            self.audit.note_cuts(cuts)
        if len(splits):
            self._relabeler = None
        at_once(assigning(plan))
        if len(splits) and relabeler:
            relabeler.cut(self.ring.ids_at(splits))
            self._relabeler = relabeler

    def clear(self) -> None:
        links, ring, every = self.links, self.ring, slice(None)
        links.catch_up()
        self._episode_stream = self._episode_head = NO_STEP
        plan: list[Assignment] = [(vars(ring), "first_id", ring.next_id)]
        plan += (links.heads, every, NO_STEP), (links.next_timesteps, every, 0)
        at_once(assigning(plan))
        super().clear()
        for store in self._frame_stores:
            store.sweep()

    # Reading

    @property
    def reads_rows_as_stored(self) -> bool:  # type: ignore[override]
        return self.view is None and self._hindsight is None

    @property
    def reads_can_fail(self) -> bool:  # type: ignore[override]
        return self._hindsight is not None or type(self.view) not in (NoneType, NStep)

    def update_drawable(self, check_links: bool = False) -> Subset | None:
        """Also tell the priorities. With `check_links`, first run the audit, which may raise."""
        view = self.view or _PLAIN_VIEW
        is_due = check_links and self.ring.next_id >= self.audit.due
        if is_due and follows_links(view, self._hindsight):
            self.audit.check()
        or_ends = view.pad == "ends"
        is_padded = view.pad and not or_ends
        if is_padded and view.stride == 1:
            self._starts = None
            if self.priorities:
                self.priorities.restrict(None)
            return None
        ahead = 0 if is_padded else (view.length or self.ring.capacity + 1) - 1
        condition = StartCondition(ahead, or_ends, view.stride, view.across_episodes)
        self.links.catch_up()
        starts, self._starts = self._starts, None
        if starts is None or starts.condition != condition:
            starts = Starts(self.links, condition)
        for changed in starts.catch_up():
            if self.priorities:
                self.priorities.restrict(starts.subset, changed)
        self._starts = starts
        return starts.subset

    def _why_not_all(self) -> str:
        view, reasons = self.view or _PLAIN_VIEW, []
        where = "on its stream" if view.across_episodes else "in its episode"
        if not view.pad:
            reasons.append(f"With pad=False, a step needs {view.length} stored steps {where}.")
        if view.pad == "ends":
            reasons.append('With pad="ends", a step needs a window that can grow no more.')
        if view.stride > 1:
            reasons.append(f"With stride={view.stride}, that must divide its timestep.")
        return " ".join(reasons)

    def read(self, ids: Ids, rng: Generator | None, view: View | None = None) -> tuple[Any, Ids]:
        """Read through `view`, or else the buffer's. With no `rng`, no goal is relabelled."""
        view = view or self.view
        hindsight = None if rng is None else self._hindsight
        if view is None and hindsight is None:
            return super().read(ids, rng)
        view, links, layout = view or _PLAIN_VIEW, self.links, self.storage.layout
        if self.ring.next_id >= self.audit.due and follows_links(view, hindsight):
            self.audit.check()
        if view.across_episodes or view.before or hindsight:
            links.catch_up()
        slots = window_slots(links, ids, view.before, view.length, view.across_episodes)
        replaced: dict[str, Array] = {}
        if hindsight and rng:
            relabeler = self._relabeler or Relabeler(hindsight, links)
            self._relabeler = None
            relabeler.catch_up()
            self._relabeler = relabeler
            slots, replaced = relabeler.relabel(layout, slots, view, rng)
        if view.across_episodes:
            replaced["truncated"] = self._truncated_at_every_end(slots, replaced.get("terminated"))
        window = Window(layout, slots, view.before, replaced)
        shown_ids = window.ids if view.step_ids else ids  # First, as a view may change the mask.
        data = view.read(window)
        if data is None:
            raise invalid("view.read", "a method that returns the batch", "one that gave None")
        return data, shown_ids

    def _truncated_at_every_end(self, slots: Array, terminated: Array | None) -> Array:
        """Return the flags `truncated`, set also at unflagged ends, which only a flag can show."""
        links, cells = self.links, self.storage.layout.cells
        ends = links.is_last(slots).nonzero()
        flagged = cells["terminated"].take(slots[ends]) if terminated is None else terminated[ends]
        unflagged = ~np.logical_or(flagged, links.is_open_head(slots[ends]))
        truncated = cells["truncated"].take(slots)
        truncated[ends[0][unflagged], ends[1][unflagged]] = True
        return truncated

    # Counts and checkpoints

    def nbytes(self) -> int:
        return super().nbytes() + self.links.nbytes

    def stats(self) -> EpisodeStats:
        links, ring = self.links, self.ring
        links.catch_up()
        episodes = sum(int(np.count_nonzero(links.is_last(s))) for s in ring.chunks(2**16))
        parts = ring.stored(links.relations)
        resets = sum(int(np.count_nonzero(part == UNFLAGGED_RESET)) for part in parts)
        counts: Any = attrs.astuple(super().stats())
        return EpisodeStats(*counts, episodes, ring.count / (episodes or 1), resets)  # type: ignore[call-arg]

    def checkpoint_state(self) -> State:
        return super().checkpoint_state() | {
            "links": self.links.checkpoint_state(),
            "frames": {store.paths[0]: store.checkpoint_state() for store in self._frame_stores},
            "whole_episodes": {"stream": self._episode_stream, "head": self._episode_head},
            **self.audit.checkpoint_state(),
        }

    @contextmanager
    def restore_state(self, state: State) -> Iterator[None]:
        links, ring, whole_episodes = self.links, self.ring, state["whole_episodes"]
        with contextlib.ExitStack() as parts:  # They finish in reverse, so frames before rows.
            parts.enter_context(super().restore_state(state))
            parts.enter_context(links.restore_state(state["links"]))
            for store in self._frame_stores:
                parts.enter_context(store.restore_state(state["frames"][store.paths[0]]))
            yield
        self.audit.restore_state(state)
        self._episode_stream = check_count("stream", whole_episodes["stream"], NO_STEP)
        self._episode_head = check_count("head", whole_episodes["head"], NO_STEP, ring.next_id - 1)
