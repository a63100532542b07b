"""The priorities of one buffer's rows. The buffer owns them, so a sampler can be shared."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlparts.replay.encoding import Rows
from rlparts.replay.memory import Memory
from rlparts.replay.ring import Ring
from rlparts.replay.sum_tree import SumTree
from rlparts.validation import (
    Array,
    ValidationError,
    as_vector,
    check_number,
    check_shape,
    require,
)

# Between these, sums neither overflow nor lose digits to subnormal numbers.
_MIN_TOTAL, _MAX_MASS = 1e-290, 1e280


@functools.lru_cache(8)
def _strata(batch_size: int) -> Array:
    return np.arange(float(batch_size))


class Priorities:
    """Holds each row's mass, `priority ** alpha`. Indices count from the oldest row."""

    def __init__(self, ring: Ring, alpha: float, epsilon: float, memory: Memory) -> None:
        self._ring, self._tree = ring, SumTree(ring.capacity, memory)
        self._alpha, self._epsilon = np.array(alpha), np.array(epsilon)
        self._limit = _MAX_MASS ** (1 / max(alpha, 1))
        self._capacity = np.array(ring.capacity)
        self.highest = 1.0  # The mass of a new row.
        self._next_id = 0  # Rows from here on have yet to get their mass.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._tree.arrays)

    def total(self) -> float:
        """The sum of the masses."""
        self._catch_up()
        return float(self._tree.top_sums()[-1])

    def masses(self, indices: Array) -> Array:
        self._catch_up()
        slots: Array = (indices + self._ring.first_id) % self._capacity
        return self._tree.leaves[slots]

    def draw(self, batch_size: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Give indices and their masses: one from each of `batch_size` equal shares of the mass."""
        self._catch_up()
        tree, head = self._tree, self._ring.first_id % self._ring.capacity
        sums = tree.top_sums()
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
            masses = tree.leaves[slots]
            if masses.item(masses.argmin()):  # Else rounding landed on an empty leaf.
                return (slots - head) % self._capacity, masses

    def update(self, ids: Any, errors: Any) -> int:
        ids, stored = self._ring.check_ids(ids)
        errors = check_shape("errors", as_vector("errors", errors), ids.shape)
        priorities = np.abs(errors, dtype=np.float64)
        priorities += self._epsilon
        if len(ids) and not priorities.item(priorities.argmax()) <= self._limit:
            expected = f"finite numbers, at most {self._limit:.3g} in size"
            require("errors", errors, priorities <= self._limit, expected)
        if stored is not None:
            ids, priorities = ids[stored], priorities[stored]
        if len(ids):
            self._catch_up()
            masses = priorities**self._alpha
            self._tree.set(ids % self._capacity, masses)
            self.highest = max(self.highest, masses.item(masses.argmax()))
        return len(ids)

    def clear(self) -> None:
        for array in self._tree.arrays:
            array.fill(0)

    def _catch_up(self) -> None:
        """Give new rows their mass. Waiting for the next use makes `append` cost nothing extra."""
        ring = self._ring
        if self._next_id != ring.next_id:
            first_id = max(self._next_id, ring.first_id)
            for span in ring.spans(first_id, ring.next_id - first_id):
                self._tree.leaves[span] = self.highest
                self._tree.refresh(span)
            self._next_id = ring.next_id

    def to_state(self) -> dict[str, Any]:
        self._catch_up()
        return {"highest": self.highest, "masses": Rows.of(self._ring.stored(self._tree.leaves))}

    def load(self, state: Mapping[str, Any]) -> None:
        ring = self._ring
        state["masses"].copy_into(ring.stored(self._tree.leaves))
        for span in ring.spans(ring.first_id, ring.count):
            self._tree.refresh(span)
        self.highest, self._next_id = check_number("highest", state["highest"], 1), ring.next_id
        if not math.isfinite(self.total()):
            raise ValueError("the priorities are not finite")
