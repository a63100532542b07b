"""What linking reads from stored steps: their flags, and whether observations repeat."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rlparts.episodes.equality import same_rows
from rlparts.replay.cells import Cells
from rlparts.replay.columns import Dense
from rlparts.replay.encoding import CHUNK_BYTES
from rlparts.replay.layout import Layout
from rlparts.validation import Array

_MOST_STEPS_AT_ONCE = 4096


class _Twin(NamedTuple):
    """A field of `obs` and the same one of `next_obs`.

    If equal cells mean equal values, `size` is the bytes of a cell, and the views show them all.
    """

    obs: Cells
    next_obs: Cells
    size: int = 0
    obs_bytes: memoryview = memoryview(b"")
    next_obs_bytes: memoryview = memoryview(b"")

    @classmethod
    def of(cls, obs: Cells, next_obs: Cells) -> _Twin:
        a, b = obs.array, next_obs.array
        if obs.field.dtype != next_obs.field.dtype or a.dtype.hasobject or obs.pool or not a.size:
            return cls(obs, next_obs)
        return cls(obs, next_obs, a[0].nbytes, *(c.ravel().view(np.uint8).data for c in (a, b)))

    def same(self, before: Array, after: Array) -> Array:
        if not self.size or type(self.obs.field.column) is Dense:
            return same_rows(self.obs.take(after), self.next_obs.take(before))
        # Decoding can be slow, and is needed only where the cells differ.
        same = same_rows(self.obs.array.take(after, 0), self.next_obs.array.take(before, 0), False)
        for row in (~same).nonzero()[0].reshape(-1, 1):
            same[row] = same_rows(self.obs.take(after[row]), self.next_obs.take(before[row]))
        return same


class StepEvidence:
    """The `Evidence` of one layout. With `trust_flags`, observations are taken to repeat."""

    def __init__(self, layout: Layout, trust_flags: bool) -> None:
        self.layout, self._trust_flags, cells = layout, trust_flags, layout.cells
        paths = layout.nodes["obs"].field_paths() if cells else []
        self._twins = [_Twin.of(cells[path], cells[f"next_{path}"]) for path in paths]
        flags = [cells[name].array for name in ("terminated", "truncated") if cells]
        self._terminated, self._truncated = flags or np.zeros((2, 0), bool)
        size = sum(twin.size or math.prod(twin.obs.field.shape) * 8 for twin in self._twins)
        # So few that they are still in the processor's cache when they are compared.
        self.steps_at_once = min(1 + CHUNK_BYTES // (size or 1), _MOST_STEPS_AT_ONCE)

    def ended(self, slots: Array) -> Array:
        ended: Array = np.logical_or(self._terminated.take(slots), self._truncated.take(slots))
        return ended

    def ended_one(self, slot: int) -> bool:
        return bool(self._terminated.item(slot) or self._truncated.item(slot))

    def continue_from(self, before: Array, after: Array) -> Array:
        if self._trust_flags:
            return np.ones(len(before), bool)
        return self.same_observations(before, after)

    def continues_one(self, before: int, after: int) -> bool:
        if not self._trust_flags:
            for _, _, size, obs, next_obs in self._twins:
                row, last = obs[after * size : (after + 1) * size], before * size
                if not (size and row.tobytes().startswith(next_obs[last : last + size])):
                    return bool(self.same_observations(np.array([before]), np.array([after]))[0])
        return True

    def same_observations(self, before: Array, after: Array) -> Array:
        """Whether the `obs` in each slot of `after` is the `next_obs` in that of `before`."""
        same = np.ones(len(before), bool)
        for twin in self._twins if len(before) else ():
            same &= twin.same(before, after)
        return same

    def count_distinct(self, slots: Array) -> int:
        """How many different observations these steps have."""
        columns = [twin.obs.take(slots) for twin in self._twins]
        keys = [map(repr if c.dtype.hasobject else lambda row: row.tobytes(), c) for c in columns]
        return len(set(zip(*keys, strict=True)))
