"""What linking reads from stored steps: their flags, and whether observations repeat."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import numpy as np

from rlparts.episodes.arrangement import Slots
from rlparts.episodes.equality import same_rows
from rlparts.replay.cells import Cells
from rlparts.replay.encoding import CHUNK_BYTES
from rlparts.replay.layout import Layout
from rlparts.validation import Array

_MOST_STEPS_AT_ONCE = 4096
_ROWS_EXAMINED, _PROBES, _MOST_ENVS = 256, 3, 2**16  # These bound the work of `is_rollout`.
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_NONE = np.zeros(0, np.intp)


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
        step = _rows_in_cache(self.obs)
        pieces = [slice(start, start + step) for start in range(0, len(after), step)]
        same = [same_rows(self.obs.take(after[s]), self.next_obs.take(before[s])) for s in pieces]
        return np.concatenate(same)

    def suspects(self, before: Slots, after: Slots, wanted: Array) -> Array:
        """The rows among `wanted` that may differ: a glance at the cells clears most."""
        if not self.size:
            (rows,) = wanted.nonzero()
            if self.obs.pool and self.obs.field.dtype == self.next_obs.field.dtype:
                pairs = (
                    self.obs.stored(after.numbers[rows]),
                    self.next_obs.stored(before.numbers[rows]),
                )
                rows = rows[np.fromiter(map(operator.ne, *pairs), bool, len(rows))]
            return rows
        a, b = _cells(self.obs.array, after.picker), _cells(self.next_obs.array, before.picker)
        word = _WORDS[math.gcd(self.size, 8)]
        (rows,) = (a.view(word) != b.view(word)).nonzero()
        if not len(rows):
            return _NONE
        differs = np.zeros(len(wanted), bool)
        differs[rows // (self.size // word.itemsize)] = True
        return np.flatnonzero(differs & wanted)


def _rows_in_cache(cells: Cells) -> int:
    return 1 + CHUNK_BYTES // (math.prod(cells.field.shape) * cells.field.dtype.itemsize or 1)


def _cells(array: Array, index: Array | slice) -> Array:
    return (array[index] if isinstance(index, slice) else array.take(index, 0)).ravel()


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

    def ended(self, steps: Slots) -> Array:
        ended: Array = np.logical_or(self._terminated[steps.picker], self._truncated[steps.picker])
        return ended

    def ended_one(self, slot: int) -> bool:
        return bool(self._terminated.item(slot) or self._truncated.item(slot))

    def resets(self, before: Slots, after: Slots, wanted: Array) -> Array:
        """The rows among `wanted` whose `obs` is not the `next_obs` of the step before."""
        resets = _NONE
        for twin in () if self._trust_flags else self._twins:
            if len(rows := twin.suspects(before, after, wanted)):
                same = twin.same(before.numbers[rows], after.numbers[rows])
                resets = np.concatenate([resets, rows[~same]])
        return resets

    def continues_one(self, before: int, after: int) -> bool:
        if self.all_continue(before, after, 1):
            return True
        return bool(self.same_observations(np.array([before]), np.array([after]))[0])

    def all_continue(self, before: int, after: int, count: int) -> bool:
        """Whether the bytes alone show that `count` steps from slot `after` on continue as many."""
        if not self._trust_flags:
            for _, _, size, obs, next_obs in self._twins:
                rows = obs[after * size : (after + count) * size].tobytes()
                if not (
                    size and rows.startswith(next_obs[before * size : (before + count) * size])
                ):
                    return False
        return True

    def same_observations(self, before: Array, after: Array) -> Array:
        """Whether the `obs` in each slot of `after` is the `next_obs` in that of `before`."""
        same = np.ones(len(before), bool)
        for twin in self._twins if len(before) else ():
            same &= twin.same(before, after)
        return same

    def is_rollout(self, slots: Array) -> bool:
        """Whether these steps are those of a few envs over time, and not one of each of many.

        They are if, for some number of envs k, most are continued by the step k rows later.
        """
        moves = ~self.ended(Slots.at(slots[:_ROWS_EXAMINED]))
        moves &= ~self.same_observations(slots[: len(moves)], slots[: len(moves)])
        (rows,) = moves.nonzero()
        widths = set[int]()
        for row in rows[:_PROBES].tolist():
            later = slots[row + 1 :][: min(len(slots) // 2, _MOST_ENVS)]
            found = self.same_observations(np.full_like(later, slots[row]), later)
            widths.update((np.flatnonzero(found) + 1).tolist())
        for width in sorted(widths):
            pairs = rows[rows + width < len(slots)]
            continued = pairs[self.same_observations(slots[pairs], slots[pairs + width])]
            if 2 * len(continued) > len(pairs) and self._count_distinct(slots[continued]) > 2:
                return True  # Fewer distinct ones may be envs that happen to start there.
        return False

    def _count_distinct(self, slots: Array) -> int:
        """How many different observations these steps have."""
        columns = [twin.obs.take(slots) for twin in self._twins]
        keys = [map(repr if c.dtype.hasobject else lambda row: row.tobytes(), c) for c in columns]
        return len(set(zip(*keys, strict=True)))
