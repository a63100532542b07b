"""Notices steps that were appended in a way that makes every window one step long."""

from __future__ import annotations

import numpy as np

from rlparts.episodes.evidence import StepEvidence
from rlparts.episodes.links import CONTINUES, UNFLAGGED_RESET, Links
from rlparts.validation import invalid

_MIN_RESETS = 8  # Fewer can be chance.
_MIN_CHAIN = 3  # As can fewer envs that happen to start where their neighbours went.
_STREAMS_EXAMINED = 256
_AUDITS_A_LAP = 16


class Audit:
    """Looks over the links now and then, so that a read costs no more for it.

    Attributes:
        widest_batch: The most rows in an `append_batch` that named no streams.
        due: The next id from which to look again.
    """

    def __init__(self) -> None:
        self.widest_batch = self.due = 0

    def check(self, links: Links, evidence: StepEvidence) -> None:
        """Refuse links that are up to date, if most steps fail to continue."""
        ring = links.ring
        self._check_streams(links, evidence)
        resets, continued = (
            sum(np.count_nonzero(part == relation) for part in ring.stored(links.relations))
            for relation in (UNFLAGGED_RESET, CONTINUES)
        )
        if resets > continued and resets >= min(_MIN_RESETS, max(3, ring.capacity - 1)):
            raise invalid(
                "steps",
                "each `obs` to be the last `next_obs` of its stream",
                f"{resets} of {resets + continued} that are not, so windows would be one step long",
                "Give each env its own `stream` in `append`. For consecutive steps in"
                " `append_batch`, pass `streams=0`. If observations are normalised or augmented"
                " before they are appended, build the buffer with `trust_flags=True`.",
            )
        self.due = ring.next_id + 1 + ring.count // _AUDITS_A_LAP

    def _check_streams(self, links: Links, evidence: StepEvidence) -> None:
        """Do the only steps of neighbouring streams continue each other?"""
        ring, heads = links.ring, links.heads[: self.widest_batch]
        slots = heads % ring.capacity
        # With no step stored before them on their stream.
        alone = (heads >= ring.first_id) & (ring.ids_at(links.previous_on_stream[slots]) >= heads)
        is_open = links.next_places[: len(heads)] > 0
        pairs = alone[:-1] & is_open[:-1] & alone[1:] & (heads[1:] == heads[:-1] + 1)
        ids = heads[:-1][pairs][-_STREAMS_EXAMINED:]
        slots, next_slots = ids % ring.capacity, (ids + 1) % ring.capacity
        moved = ~evidence.same_observations(slots, slots)
        chained = slots[moved & evidence.same_observations(slots, next_slots)]
        if (
            2 * len(chained) > np.count_nonzero(moved)
            and evidence.count_distinct(chained) >= _MIN_CHAIN
        ):
            raise invalid(
                "streams",
                "one step of each env, in an `append_batch` without `streams`",
                "consecutive steps of one env, so windows would be one step long",
                "Pass `streams=0` for a rollout or a flat data set. If they really are as many"
                " envs, pass `streams=range(n)`.",
            )
