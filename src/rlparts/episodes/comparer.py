"""What linking reads from stored steps: their flags, and whether observations repeat."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlparts.episodes.arrangement import Slots
from rlparts.nest import container_kind, keys_of, values_of
from rlparts.replay.storage.fields import Cells, is_numeric
from rlparts.saving.state import CHUNK_BYTES, rows_per_chunk
from rlparts.validation import Array, ValidationError, as_array

_MOST_STEPS_AT_ONCE = 4096
_ROWS_EXAMINED, _PROBES, _MOST_ENVS = 256, 3, 2**16  # These bound the work of `is_rollout`.
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_NONE = np.zeros(0, np.intp)


class _FieldPair(NamedTuple):
    """A field of `obs` and the same one of `next_obs`.

    If equal cells mean equal values, `size` is the bytes of a cell, and the views show them all.
    Otherwise `size` is 0.
    """

    obs: Cells
    next_obs: Cells
    size: int = 0
    obs_bytes: memoryview = memoryview(b"")
    next_obs_bytes: memoryview = memoryview(b"")

    @classmethod
    def of(cls, obs: Cells, next_obs: Cells) -> _FieldPair:
        a, b = obs.array, next_obs.array
        if obs.field.dtype != next_obs.field.dtype or a.dtype.hasobject or obs.arena or not a.size:
            return cls(obs, next_obs)
        return cls(obs, next_obs, a[0].nbytes, *(c.ravel().view(np.uint8).data for c in (a, b)))

    def same(self, before: Array, after: Array) -> Array:
        step = rows_per_chunk(self.obs.field.shape, self.obs.field.dtype)
        pieces = [slice(start, start + step) for start in range(0, len(after), step)]
        same = [_same_rows(self.obs.take(after[s]), self.next_obs.take(before[s])) for s in pieces]
        return np.concatenate(same)

    def suspects(self, before: Slots, after: Slots, wanted: Array) -> Array:
        """Return the rows among `wanted` whose cells differ, so that their values may."""
        if not self.size:
            (rows,) = wanted.nonzero()
            if self.obs.arena and self.obs.field.dtype == self.next_obs.field.dtype:
                obs = self.obs.encoded(after.numbers[rows])
                next_obs = self.next_obs.encoded(before.numbers[rows])
                rows = rows[np.fromiter(map(operator.ne, obs, next_obs), bool, len(rows))]
            return rows
        a, b = _cells(self.obs.array, after.picker), _cells(self.next_obs.array, before.picker)
        word = _WORDS[math.gcd(self.size, 8)]
        (rows,) = (a.view(word) != b.view(word)).nonzero()
        if not len(rows):
            return _NONE
        differs = np.zeros(len(wanted), bool)
        differs[rows // (self.size // word.itemsize)] = True
        return np.flatnonzero(differs & wanted)


def _cells(array: Array, index: Array | slice) -> Array:
    return (array[index] if isinstance(index, slice) else array.take(index, 0)).ravel()


class StepComparer:
    """Reads the cells of one layout. With `trust_flags`, observations are taken to repeat."""

    def __init__(self, cells: Mapping[str, Cells], trust_flags: bool) -> None:
        paths = [path for path in cells if path.partition(".")[0] == "obs"]
        self._pairs = [_FieldPair.of(cells[path], cells[f"next_{path}"]) for path in paths]
        self._compared = [] if trust_flags else self._pairs
        if cells:
            self._terminated, self._truncated = cells["terminated"].array, cells["truncated"].array
        size = sum(pair.size or math.prod(pair.obs.field.shape) * 8 for pair in self._pairs)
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
        for pair in self._compared:
            rows = pair.suspects(before, after, wanted)
            if len(rows):
                same = pair.same(before.numbers[rows], after.numbers[rows])
                resets = np.concatenate([resets, rows[~same]])
        return resets

    def continues_one(self, before: int, after: int) -> bool:
        if self.all_continue(before, after, 1):
            return True
        return bool(self.same_observations(np.array([before]), np.array([after]))[0])

    def all_continue(self, before: int, after: int, count: int) -> bool:
        """Whether the bytes alone show that `count` steps from slot `after` on continue as many."""
        for _, _, size, obs, next_obs in self._compared:
            rows = obs[after * size : (after + count) * size].tobytes()
            # `startswith` compares in place, where `==` would need a second copy.
            if not (size and rows.startswith(next_obs[before * size : (before + count) * size])):
                return False
        return True

    def same_observations(self, before: Array, after: Array) -> Array:
        """Whether the `obs` in each slot of `after` is the `next_obs` in that of `before`."""
        same = np.ones(len(before), bool)
        if len(before):
            for pair in self._pairs:
                same &= pair.same(before, after)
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
        columns = [pair.obs.take(slots) for pair in self._pairs]
        keys = [map(repr if c.dtype.hasobject else lambda row: row.tobytes(), c) for c in columns]
        return len(set(zip(*keys, strict=True)))


def _same_rows(a: Array, b: Array) -> Array:
    """Which of `[N, ...]` rows are equal. Numbers go by their bits, so NaN equals NaN.

    A row also equals itself rounded to a narrower float type.
    """
    if a.dtype.hasobject:
        return np.fromiter(map(_same_object, a, b), bool)
    same = _same_bits(a, b)
    if a.dtype.kind == b.dtype.kind == "f" and not same.all():
        narrow = min(a.dtype, b.dtype, np.dtype(np.float32), key=lambda dtype: dtype.itemsize)
        if narrow.itemsize < max(a.itemsize, b.itemsize):
            differ = ~same
            a, b = a[differ], b[differ]
            with np.errstate(all="ignore"):
                rounded_a = a.astype(narrow).astype(b.dtype)
                rounded_b = b.astype(narrow).astype(a.dtype)
            same[differ] = _same_bits(a, rounded_b) | _same_bits(rounded_a, b)
    return same


def _same_bits(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype:
        zero = np.zeros(1, np.promote_types(a.dtype, b.dtype))
        a, b = a + zero, b + zero  # Also turns -0.0, which an integer field stores as 0, into 0.
    if a.tobytes() == b.tobytes():
        return np.ones(len(a), bool)
    row = f"V{a.nbytes // len(a)}"
    same: Array = a.reshape(-1).view(row) == b.reshape(-1).view(row)
    return same


def _same_object(a: Any, b: Any) -> bool:
    try:
        return _same_value(a, b, {})
    except Exception:  # The step is written by now, so nothing in a user's object may raise.
        return False


def _same_value(a: Any, b: Any, under_way: dict[tuple[int, int], Any]) -> bool:
    """`==` alone fails on arrays, on NaN, and on copies of objects that do not define it."""
    if a is b or (id(a), id(b)) in under_way:  # A cycle is as equal as the rest of it.
        return True
    if isinstance(a, (str, bytes, int, complex)) and isinstance(b, (str, bytes, int, complex)):
        return a == b
    under_way[id(a), id(b)] = a, b  # Kept alive, so that their ids are not reused.
    if is_numeric(a) and is_numeric(b):
        with contextlib.suppress(ValidationError):
            x, y = as_array("obs", a), as_array("obs", b)
            return x.shape == y.shape and bool(_same_rows(x.ravel()[None], y.ravel()[None])[0])
    if container_kind(a) and container_kind(b) and set(keys_of(a)) == set(keys_of(b)):
        pairs = zip(values_of(a, keys_of(a)), values_of(b, keys_of(a)), strict=True)
        return all(_same_value(*pair, under_way) for pair in pairs)
    with contextlib.suppress(Exception):
        if (a == b) is True:
            return True
    if type(a) is not type(b) or isinstance(a, (list, tuple)):
        return False
    return _same_value(_state(a), _state(b), under_way)


def _state(value: Any) -> list[Any]:
    """What `copy` and `pickle` rebuild an object from."""
    return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
