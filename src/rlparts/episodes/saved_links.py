"""Links in checkpoints. Only each step's stream, relation and place are saved."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlparts.episodes.links import (
    CONTINUES,
    FIRST,
    MAX_STREAMS,
    NO_STEP,
    NOTHING_KNOWN,
    Evidence,
    Known,
    Links,
)
from rlparts.replay.encoding import Rows
from rlparts.validation import MAX_COUNT, Array

_STEPS_AT_ONCE = 2**14


def to_state(links: Links) -> dict[str, Any]:
    """Describe links that are up to date."""
    by_slot = {"streams": links.streams, "relations": links.relations, "places": links.places}
    state = {name: Rows.of(links.ring.stored(array)) for name, array in by_slot.items()}
    return state | {"heads": Rows.of([links.heads]), "next_places": Rows.of([links.next_places])}


def load(links: Links, state: Mapping[str, Any]) -> Callable[[Evidence], None]:
    """Fill new links from `to_state`. Call the result once all `Rows` have arrived."""
    ring = links.ring
    most = 4 * (MAX_STREAMS + ring.capacity)  # A merge may give each step a stream of its own.
    for name in ("streams", "relations", "places"):
        state[name].copy_into(ring.stored(getattr(links, name)))
    heads, next_places = (state[name].whole(np.int64, most) for name in ("heads", "next_places"))

    def finish(evidence: Evidence) -> None:
        _check_range("a stream", ring.stored(links.streams), 0, len(heads) - 1)
        _check_range("a relation", ring.stored(links.relations), FIRST, CONTINUES)
        _check_range("a place", [*ring.stored(links.places), next_places], 0, MAX_COUNT)
        _check_range("a stream's newest id", [heads], NO_STEP, ring.next_id - 1)
        links.heads, links.next_places = np.full_like(heads, NO_STEP), np.zeros_like(heads)
        links.linked = ring.first_id
        for ids in ring.chunks(_STEPS_AT_ONCE):
            slots = ring.slots_of(ids)
            links.known = Known(ids, links.relations[slots], links.places[slots])
            links.catch_up(evidence, ids.stop)
        links.known = NOTHING_KNOWN
        stored = heads >= ring.first_id
        if len(next_places) != len(heads) or (heads != links.heads)[stored].any():
            raise ValueError("the streams' newest steps are not those that it names")
        is_open = stored & (next_places > 0)
        next_places[is_open] = links.places[heads[is_open] % ring.capacity] + 1
        links.heads, links.next_places = heads, next_places * (heads != NO_STEP)

    return finish


def _check_range(name: str, parts: list[Array], low: int, high: int) -> None:
    if any(len(part) and not low <= part.min() <= part.max() <= high for part in parts):
        raise ValueError(f"{name} is outside {low} to {high}")


def upgraded(state: Mapping[str, Any], next_id: int, count: int) -> dict[str, Any]:
    """Format 1 kept each step's distance to its successor, and the heads of open episodes.

    Each episode gets a stream that no other is on at the time, and no next episode.
    """
    gaps = state["gaps"].whole(np.int64, count)
    heads = state["heads"].whole(np.int64, 2 * MAX_STREAMS + 1) - (next_id - count)
    steps = np.arange(len(gaps))
    if len(gaps) != count or ((gaps < 0) | (gaps >= count - steps)).any() or (heads >= count).any():
        raise ValueError("a link leads to no stored step")
    successors = (steps + gaps)[gaps > 0]
    relations = np.full(count, FIRST, np.uint8)
    relations[successors] = CONTINUES
    if np.count_nonzero(relations) != len(successors):
        raise ValueError("two steps have one successor")
    ends = steps + gaps
    while not np.array_equal(further := ends[ends], ends):
        ends = further

    stream_by_end = np.full(count, NO_STEP, np.int32)
    stream_by_end[heads[heads >= 0]] = np.flatnonzero(heads >= 0)
    busy: list[tuple[int, int]] = []  # The last step of an episode, and its stream.
    for start in np.flatnonzero((relations == FIRST) & (stream_by_end[ends] < 0)).tolist():
        reusable = busy and busy[0][0] < start
        stream = heapq.heappop(busy)[1] if reusable else len(heads) + len(busy)
        stream_by_end[ends[start]] = stream
        heapq.heappush(busy, (ends.item(start), stream))
    heads = np.append(np.where(heads >= 0, heads + next_id - count, NO_STEP), [NO_STEP] * len(busy))
    arrays = {
        "streams": stream_by_end[ends],
        "relations": relations,
        "places": np.zeros(count, np.int64),
        "heads": heads.astype(np.int64),
        "next_places": (heads >= 0).astype(np.int64),
    }
    return {name: Rows.of([array]) for name, array in arrays.items()}
