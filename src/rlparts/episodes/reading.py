"""Reading through a view: follow links, relabel, and hand the view its window."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlparts.episodes import trails
from rlparts.episodes.audit import Audit
from rlparts.episodes.episode_index import EpisodeIndex
from rlparts.episodes.evidence import StepEvidence
from rlparts.episodes.hindsight import Hindsight, relabel
from rlparts.episodes.links import Links
from rlparts.episodes.starts import StartRule, Starts
from rlparts.episodes.views import NStep, View
from rlparts.episodes.window import Trail, Window
from rlparts.replay.batch import Ids
from rlparts.replay.layout import Layout
from rlparts.replay.priorities import Priorities
from rlparts.validation import Array, invalid

_PLAIN_VIEW = View()  # Gives the drawn step itself.


class Reader:
    """Holds the indexes that reads derive from the links.

    Each is taken out while it is changed, and put back when it is whole. After a Ctrl-C in between,
    the next read finds none and builds it again.
    """

    def __init__(
        self, links: Links, priorities: Priorities | None, hindsight: Hindsight | None
    ) -> None:
        self._links, self._priorities, self.hindsight = links, priorities, hindsight
        self.audit = Audit(links)
        self._starts: Starts | None = None
        self._index: EpisodeIndex | None = None

    def can_fail(self, view: View | None) -> bool:
        return self.hindsight is not None or (view is not None and type(view) is not NStep)

    def check_links(self, view: View | None, evidence: StepEvidence, relabels: bool) -> None:
        """Refuse senseless links, if a read is about to follow them."""
        view = _PLAIN_VIEW if view is None else view
        if view.length != 1 or view.before or (relabels and self.hindsight is not None):
            self.audit.check(evidence)

    def drawable(self, view: View | None, linked: Callable[[], Links]) -> Ids | None:
        """The steps that can start a window, or None if all can. The priorities learn of them."""
        if view is None or (view.pad and view.stride == 1):
            self._starts = None
            if self._priorities:
                self._priorities.restrict(None, 0)
            return None
        rule = StartRule(1 if view.pad else view.length or 1, view.stride, view.across_episodes)
        links = linked()
        starts, self._starts = self._starts, None
        if starts is None or starts.rule != rule:
            starts, changed_from = Starts(links, rule), 0
            starts.catch_up()
        else:
            changed_from = starts.catch_up()
        if self._priorities:
            self._priorities.restrict(starts.ids, changed_from)
        self._starts = starts
        return starts.ids

    def why_not_all(self, view: View | None) -> str:
        view, reasons = view or _PLAIN_VIEW, []
        if not view.pad:
            where = "on its stream" if view.across_episodes else "in its episode"
            reasons.append(f"With pad=False, a step needs {view.length} stored steps {where}.")
        if view.stride > 1:
            reasons.append(f"With stride={view.stride}, that must divide its place in its episode.")
        return " ".join(reasons)

    def read(
        self, view: View | None, evidence: StepEvidence, ids: Ids, rng: np.random.Generator | None
    ) -> tuple[Any, Ids]:
        """Give `Batch.data` and `Batch.ids`. With no `rng`, goals stay as they were stored."""
        view, links, layout = _PLAIN_VIEW if view is None else view, self._links, evidence.layout
        across, hindsight = view.across_episodes, None if rng is None else self.hindsight
        if links.ring.next_id >= self.audit.due:
            self.check_links(view, evidence, hindsight is not None)
        if across or view.before or hindsight:
            links.catch_up(evidence)
        trail = Trail(self._follow(view, evidence, ids), view.before, {})
        if hindsight and rng:
            trail = relabel(hindsight, layout, links, self._episode_index(), trail, across, rng)
        if across:
            trail = self._with_every_end_flagged(layout, trail)
        window = Window(layout, links.ring, trail)
        shown_ids = window.ids if view.step_ids else ids  # First, as a view may change the mask.
        if (data := view.read(window)) is None:
            raise invalid("view.read", "a method that returns the batch", "one that gave None")
        return data, shown_ids

    def _follow(self, view: View, evidence: StepEvidence, ids: Ids) -> Array:
        """Give the `[B, T]` slots of the windows."""
        links, ring, across = self._links, self._links.ring, view.across_episodes
        drawn = ring.slots(ids)
        following = links.next_on_stream if across else links.next_in_episode
        # Most draws reach none of the newest steps, which can then wait to be linked together.
        behind = links.linked != ring.next_id and view.length != 1 and len(ids)
        if behind and ids.item(ids.argmax()) >= links.settled:
            links.catch_up_in_time(evidence)
            behind = False
        slots = trails.forward(following, drawn, view.length)
        if behind:
            reached = ring.indices(slots[:, -1])
            if ring.first_id + reached.item(reached.argmax()) >= links.settled:
                links.catch_up_in_time(evidence)
                slots = trails.forward(following, drawn, view.length)
        if view.before:
            earlier = trails.backward(links, drawn, view.before, across)
            return np.ascontiguousarray(np.hstack([earlier, slots]))
        return slots

    def _with_every_end_flagged(self, layout: Layout, trail: Trail) -> Trail:
        """Within one window, only a flag can show where an episode ends."""
        links, slots = self._links, trail.slots
        ends = (links.next_in_episode.take(slots) == slots).nonzero()
        terminated = trail.replaced.get("terminated")
        flagged = (
            layout.cells["terminated"].take(slots[ends]) if terminated is None else terminated[ends]
        )
        unflagged = ~np.logical_or(flagged, links.is_open_head(slots[ends]))
        truncated = layout.cells["truncated"].take(slots)
        truncated[ends[0][unflagged], ends[1][unflagged]] = True
        return Trail(slots, trail.before, {**trail.replaced, "truncated": truncated})

    def _episode_index(self) -> EpisodeIndex:
        index, self._index = self._index or EpisodeIndex(self._links), None
        index.catch_up()
        self._index = index
        return index

    @contextlib.contextmanager
    def splitting(self, slots: Array) -> Iterator[None]:
        """Surround a change that ends episodes in the middle, at the steps in these slots."""
        if not len(slots):
            yield
            return
        ring, index, self._index, self._starts = self._links.ring, self._index, None, None
        yield
        if index:
            index.split(ring.ids_at(slots))
            self._index = index
