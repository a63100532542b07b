"""What a view reads from: drawn steps and their successors. It only ever changes copies."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rlparts.episodes.step import DESIRED
from rlparts.episodes.storage import StepStorage
from rlparts.validation import Array

FIRST, LAST, ALL = 0, -1, slice(None)


class Window:
    """`slots` is `[T, B]`. Past its end, a window repeats its last step."""

    def __init__(self, storage: StepStorage, ids: Array, length: int) -> None:
        self.storage = storage
        self.slots = storage.links.follow(storage.ring.slots(ids), length)
        self.replaced: dict[str, Array] = {}  # `[T, B, ...]` values that stand in for stored ones.
        self.goals: tuple[Array, Array] | None = None  # Rows, and the goal that each now desires.

    @functools.cached_property
    def _by_row(self) -> Array:
        return np.ascontiguousarray(self.slots.T)

    def mask(self) -> Array:
        """`[T, B]`: true for the steps that are really there."""
        mask = np.empty(self.slots.shape, bool)
        mask[0] = True
        np.not_equal(self.slots[1:], self.slots[:-1], mask[1:])
        return mask

    def read(self, name: str, time: int | slice) -> Any:
        """A field of `Step`: `[B, ...]` at `FIRST` or `LAST`, and `[B, T, ...]` for `ALL`."""
        if name in self.replaced:
            values = self.replaced[name]
            return (values.swapaxes(0, 1) if time is ALL else values[time]).copy()
        storage, slots = self.storage, self._by_row if time is ALL else self.slots[time]
        if not self.goals or name not in ("obs", "next_obs"):
            return storage.readers[name](slots)
        leaves = {path: storage.fields[path].take(slots) for path in storage.paths[name]}
        (rows, goals), path = self.goals, DESIRED.replace("obs", name, 1)
        leaves[path] = leaves[path].astype(np.promote_types(leaves[path].dtype, goals.dtype))
        leaves[path][rows] = goals[:, None] if time is ALL else goals
        return storage.builders[name](*leaves.values())

    def over_time(self, name: str) -> Array:
        """`reward` or `terminated`, as `[T, B, ...]`."""
        if name in self.replaced:
            return self.replaced[name]
        return self.storage.readers[name](self.slots)  # type: ignore[no-any-return]

    def stop_at_termination(self) -> None:
        """End each window at its first terminated step."""
        stops = self.over_time("terminated").astype(bool)
        stops[-1] = True
        times = np.minimum(np.arange(len(stops))[:, None], stops.argmax(0))
        kept = times, np.arange(stops.shape[1])
        self.slots = self.slots[kept]
        self.replaced = {name: values[kept] for name, values in self.replaced.items()}
