"""The priorities of one buffer's rows. The buffer owns them, so a sampler can be shared."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from rlparts.replay.encoding import Rows
from rlparts.replay.memory import Extent, Memory
from rlparts.replay.ring import Ring, Selection
from rlparts.replay.sum_tree import SumTree
from rlparts.validation import Array, ValidationError, as_array, check_number, check_shape, require

# Between these, sums neither overflow nor lose digits to subnormal numbers.
_MIN_TOTAL, _MAX_MASS = 1e-290, 1e280
_ROUNDING = 1.000001


class Prioritization(Protocol):
    """How errors become masses, `(|error| + epsilon) ** alpha`, and how many rows have one."""

    @property
    def alpha(self) -> float: ...
    @property
    def epsilon(self) -> float: ...
    @property
    def window(self) -> int | None: ...


def check_errors(
    name: str, errors: Any, shape: tuple[int, ...], rule: Prioritization, real: Array | None = None
) -> Array:
    """Accept one error for each id, and give them as flat float64.

    Args:
        shape: That of the ids. Either side may have a last axis of 1.
        real: The flat places that count, if not all do.
    """
    flat = _one_each(name, errors, shape, real).astype(np.float64)
    _to_priorities(name, flat, rule.epsilon, _limit(rule.alpha))
    return flat


def _one_each(name: str, errors: Any, shape: tuple[int, ...], real: Array | None) -> Array:
    array = as_array(name, errors)
    if array.shape != shape and _squeezed(array.shape) != _squeezed(shape):
        check_shape(name, array, shape)
    return array.ravel() if real is None else array.take(real)


def _to_priorities(name: str, errors: Array, epsilon: float, limit: float) -> Array:
    priorities: Array = np.abs(errors, dtype=np.float64)
    priorities += epsilon
    if len(errors) and not priorities.item(priorities.argmax()) <= limit:
        require(name, errors, priorities <= limit, f"finite numbers, at most {limit:.3g} in size")
    return priorities


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _squeezed(shape[:-1]) if shape[-1:] == (1,) else shape


def _limit(alpha: float) -> float:
    return _MAX_MASS if alpha <= 1 else float(_MAX_MASS ** (1 / alpha))


@functools.lru_cache(8)
def _strata(batch_size: int) -> Array:
    return np.arange(float(batch_size))


class Priorities:
    """Each row's priority, and a tree of the masses, `priority ** alpha`, of those to draw from.

    Indices count the rows that can be drawn, from the oldest. Rows outside the sampler's window
    have no mass. The tree is brought up to date when it is next used, so `append` pays nothing.
    """

    def __init__(self, ring: Ring, rule: Prioritization) -> None:
        self._ring, self._rule, self._tree = ring, rule, SumTree(ring.capacity)
        (self._values,) = Memory().zeros(Extent((ring.capacity,), np.float64))
        self.limit = _limit(rule.alpha)  # The highest priority whose mass can be summed.
        self._highest = 1.0
        self._valued = 0  # Rows from this id on have yet to get their priority.
        self._drawable: Array | None = None  # Ascending ids, unless every row can be drawn.
        self._low = self._high = 0  # The tree is right for these ids, and is zero for older ones,
        self._whole = True  # unless a change to it was interrupted.

    @property
    def nbytes(self) -> int:
        """The bytes of the priorities and their tree."""
        return self._values.nbytes + sum(array.nbytes for array in self._tree.arrays)

    @property
    def highest(self) -> float:
        """The priority that a new row gets: the highest so far, and 1 at first."""
        return self._highest

    @highest.setter
    def highest(self, priority: float) -> None:
        self._value_new_rows()
        self._highest = check_number("highest", priority, 0, self.limit * _ROUNDING)

    def total(self) -> float:
        """Give the sum of the masses."""
        self._catch_up()
        return float(self._tree.top_sums()[-1])

    def masses(self, indices: Array) -> Array:
        """Give the masses at `[B]` indices."""
        self._catch_up()
        ids = indices + self._ring.first_id if self._drawable is None else self._drawable[indices]
        masses: Array = self._tree.leaves[self._ring.slots(ids)]
        return masses

    def draw(self, batch_size: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw one row from each of `batch_size` equal shares of the total mass.

        Returns:
            `[B]` indices, in random order, and their `[B]` masses.

        Raises:
            ValidationError: If every priority is 0.
        """
        self._catch_up()
        tree, ring = self._tree, self._ring
        sums, head = tree.top_sums(), ring.first_id % ring.capacity
        total = sums.item(-1)
        if total < _MIN_TOTAL:
            raise ValidationError(
                "priorities: every priority is 0, or too close to it, so no row can be drawn."
                " Use an epsilon above 0."
            )
        while True:
            targets = rng.random(batch_size) + _strata(batch_size)
            targets *= total / batch_size
            if head:  # Start at the oldest row, so that the draw is the same wherever that lies.
                targets += tree.mass_before(head, sums)
                targets[targets.searchsorted(total) :] -= total
            slots = tree.find(targets, sums)
            rng.shuffle(slots)
            masses = tree.leaves[slots]
            if masses.item(masses.argmin()):  # Else rounding landed on an empty leaf.
                break
        indices = ring.indices(slots)
        if self._drawable is not None:
            indices = self._drawable.searchsorted(ring.ids_of(indices))
        return indices, masses

    def check(self, name: str, errors: Any, rows: int) -> Array:
        """Accept `rows` errors, as `[rows]` float64."""
        return check_errors(name, errors, (rows,), self._rule)

    def get(self, ids: Array) -> Array:
        """Give the priorities of stored ids."""
        self._value_new_rows()
        return self._values.take(self._ring.slots(ids))

    def update(self, selection: Selection, errors: Any) -> int:
        """Set priorities from errors, in the rows that are still stored. Gives how many were."""
        ids, stored = selection.ids, selection.stored
        errors = _one_each("errors", errors, selection.shape, selection.real)
        priorities = _to_priorities("errors", errors, self._rule.epsilon, self.limit)
        if stored is not None:
            ids, priorities = ids[stored], priorities[stored]
        self.set(ids, priorities)
        return len(ids)

    def set_new(self, ids: Array, priorities: Array) -> None:
        """Give priorities to ids that were just issued, some of which may be gone already."""
        stored = ids >= self._ring.first_id
        self.set(ids[stored], priorities[stored])

    def from_errors(self, name: str, errors: Any, rows: int) -> Array:
        """Accept `rows` errors, and give their `[rows]` priorities."""
        errors = _one_each(name, errors, (rows,), None)
        return _to_priorities(name, errors, self._rule.epsilon, self.limit)

    def set(self, ids: Array, priorities: Array) -> None:
        """Give stored ids these priorities. Of repeated ids the last wins."""
        if not len(ids):
            return
        self._catch_up()
        slots, masses = self._ring.slots(ids), np.power(priorities, self._rule.alpha)
        if self._low > self._ring.first_id:
            masses *= ids >= self._low
        if (drawable := self._drawable) is not None:
            masses *= drawable.searchsorted(ids, "right") - drawable.searchsorted(ids)
        highest = max(self._highest, priorities.item(priorities.argmax()))
        self._whole, self._highest = False, highest
        self._values.put(slots, priorities)
        self._tree.set(slots, masses)
        self._whole = True

    def restrict(self, drawable: Array | None, changed_from: int) -> None:
        """Say which ids can be drawn (None for all), and the oldest for which that is news."""
        if drawable is not None or self._drawable is not None:
            if drawable is None or self._drawable is None:
                changed_from = 0
            self._drawable, self._high = drawable, min(self._high, changed_from)

    def _value_new_rows(self) -> None:
        ring = self._ring
        if self._valued != ring.next_id:
            for span in ring.spans(max(self._valued, ring.first_id), ring.next_id):
                self._values[span] = self._highest
            self._valued = ring.next_id

    def _catch_up(self) -> None:
        ring, window = self._ring, self._rule.window
        low, high = ring.first_id, ring.next_id
        if window is not None and self._drawable is None:
            low = max(low, high - window)
        elif window is not None and self._drawable is not None and window < len(self._drawable):
            low = max(low, self._drawable.item(-window))
        if low == self._low and high == self._high and self._whole:
            return
        self._value_new_rows()
        if not self._whole:
            self._low, self._high = -ring.capacity, 0
        self._whole = False
        # Ids of an earlier lap need no clearing, since newer ones have their slots.
        self._refill(max(self._low, high - ring.capacity), low, counts=False)
        self._refill(low, min(self._low, self._high), counts=True)
        self._refill(max(low, min(self._high, high)), high, counts=True)
        self._low, self._high, self._whole = low, high, True

    def _refill(self, start: int, stop: int, counts: bool) -> None:
        """Work out the masses of these ids again, which are 0 unless the rows count."""
        if start >= stop:
            return
        ring, leaves, drawable = self._ring, self._tree.leaves, self._drawable
        spans = ring.spans(start, stop)
        for span in spans:
            if counts and drawable is None:
                np.power(self._values[span], self._rule.alpha, leaves[span])
            else:
                leaves[span] = 0
        if counts and drawable is not None:
            slots = drawable[drawable.searchsorted(start) : drawable.searchsorted(stop)]
            slots = ring.slots(slots)
            leaves[slots] = np.power(self._values[slots], self._rule.alpha)
        for span in spans:
            self._tree.refresh(span)

    def to_state(self) -> dict[str, Any]:
        """Describe the priorities for a checkpoint."""
        self._value_new_rows()
        return {"highest": self._highest, "values": Rows.of(self._ring.stored(self._values))}

    def start_loading(self, state: Mapping[str, Any]) -> None:
        """Send the rows of `to_state` into new priorities."""
        self._valued, self.highest = self._ring.next_id, state["highest"]
        state["values"].copy_into(self._ring.stored(self._values))

    def finish_loading(self) -> None:
        """Check the priorities that have arrived."""
        for part in filter(len, self._ring.stored(self._values)):
            if not 0 <= part.min() <= part.max() <= self.limit * _ROUNDING:
                raise ValueError("a priority is negative, too large or not a number")
