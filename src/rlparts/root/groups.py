"""Arithmetic over many short groups of values laid end to end, such as the edges of nodes.

E stands for the values, and N for the groups. For a few values a group, these calls take a third
of the time of `reduceat` or of a reduction over a last axis.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rlparts.root.legal import sum_actions
from rlparts.validation import Array


class Groups(NamedTuple):
    """Says which group each value is in. No group is empty."""

    sizes: Array  # [N]
    owners: Array  # [E], ascending.

    @classmethod
    def of(cls, sizes: Array) -> Groups:
        """Lay out groups of these `[N]` sizes."""
        return cls(sizes, np.arange(len(sizes)).repeat(sizes))

    def spread(self, per_group: Array) -> Array:
        """Give each group's number to its values: `[N]` to `[E]`."""
        return per_group.take(self.owners)

    def total(self, values: Array) -> Array:
        """Sum `[E]` to `[N]`."""
        return np.bincount(self.owners, values, len(self.sizes))

    def greatest(self, values: Array, at_least: float = -np.inf) -> Array:
        """Return each group's greatest value: `[E]` to `[N]`."""
        return self._reduce(np.maximum, values, at_least)

    def least(self, values: Array, at_most: float = np.inf) -> Array:
        """Return each group's least value: `[E]` to `[N]`."""
        return self._reduce(np.minimum, values, at_most)

    def _reduce(self, operation: np.ufunc, values: Array, start: float) -> Array:
        result = np.empty(len(self.sizes))
        result.fill(start)
        operation.at(result, self.owners, values)
        return result


class OneGroup(NamedTuple):
    """`Groups` for a lone root. Its `[N]` arrays are plain numbers, which cost less to use."""

    sizes: int

    def spread(self, per_group: Any) -> Any:
        """Return the number itself, which broadcasts."""
        return per_group

    def total(self, values: Array) -> Any:
        """Sum `[E]`."""
        return sum_actions(values)

    def greatest(self, values: Array) -> Any:
        """Return the greatest of `[E]`."""
        return values.item(values.argmax())

    def least(self, values: Array) -> Any:
        """Return the least of `[E]`."""
        return values.item(values.argmin())
