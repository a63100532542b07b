"""Following links from drawn steps, to the `[B, T]` slots of their windows.

Where a window has no more steps, the last one that it has is repeated.
"""

from __future__ import annotations

import numpy as np

from rlparts.episodes.links import Links
from rlparts.validation import Array

_SHORT = 8  # Up to this length, guessing the hops costs more than making them.


def forward(successor: Array, slots: Array, length: int | None) -> Array:
    """Give each step and those after it: `length` of them, or with None all that there are."""
    if length is None:
        path = [slots]
        while np.count_nonzero((slots := successor.take(slots)) != path[-1]):
            path.append(slots)
        return np.array(path).T
    if length > _SHORT and (window := _at_even_hops(successor, slots, length)) is not None:
        return window
    window = _hop(successor, slots, length).T
    return np.ascontiguousarray(window) if length > _SHORT else window


def backward(links: Links, slots: Array, count: int, across_episodes: bool) -> Array:
    """Give the `count` steps before each one, oldest first."""
    path, times = _hop(links.previous_on_stream, slots, count + 1), np.arange(1, count + 1)[:, None]
    indices = links.ring.indices(path)
    real = indices[1:] < indices[:-1]  # Else there is none, or a newer step has taken its slot.
    if not across_episodes:
        real &= times <= links.places.take(slots)
    hops = np.logical_and.accumulate(real).sum(0)
    earlier: Array = path[np.minimum(times[::-1], hops), np.arange(len(slots))]
    return earlier.T


def _hop(links: Array, slots: Array, length: int) -> Array:
    path = [slots]
    for _ in range(length - 1):
        path.append(slots := links.take(slots))
    return np.array(path)


def _at_even_hops(successor: Array, slots: Array, length: int) -> Array | None:
    """Streams that take turns leave equal gaps, so guess all hops at once, and then verify."""
    hop, times, start = (successor.take(slots) - slots)[:, None], np.arange(length), slots[:, None]
    window: Array = start + times * hop
    stops = successor.take(window, mode="clip") != window + hop
    stops[:, -1] = True
    hops = stops.argmax(1)
    if len(short := (hops < length - 1).nonzero()[0]):
        window[short] = start[short] + np.minimum(times, hops[short, None]) * hop[short]
        lasts = window[short, -1]
        if np.count_nonzero(successor.take(lasts) != lasts):
            return None
    return window
