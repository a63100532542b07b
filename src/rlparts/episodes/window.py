"""What a view reads from: drawn steps and their neighbours. It only ever gives copies."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlparts.nest import Node, pack
from rlparts.replay.layout import Layout
from rlparts.replay.ring import PADDING, Ring
from rlparts.validation import Array

_ALL = slice(None)


class Trail(NamedTuple):
    """Where the steps of B windows are.

    Attributes:
        slots: `[B, T]`. Past either end, a window repeats the step at that end.
        before: The time of the drawn step.
        replaced: By path, `[B, T, ...]` values that stand in for the stored ones.
    """

    slots: Array
    before: int
    replaced: Mapping[str, Array]


class Window:
    """The steps around each of B drawn steps, over T times, for `View.read`.

    A path names a field or a container of `Step`, such as `"reward"`, `"obs"` or `"extras.value"`,
    and `""` is the whole step. Whatever a method gives is a new copy, after any relabelling.

    Attributes:
        before: The time of the drawn step, which is the view's `before`.
        mask: `[B, T]`, true for the steps that are really there.
    """

    def __init__(self, layout: Layout, ring: Ring, trail: Trail) -> None:
        self._layout, self._ring = layout, ring
        slots, before = trail.slots, trail.before
        self._slots, self.before, self._replaced = slots, before, trail.replaced
        by_time = slots.T  # A short window is built time by time, so this is the quick way round.
        self._firsts, self._lasts = by_time[before], by_time[-1]
        mask = np.empty_like(by_time, bool)  # A step is padding if it repeats its inner neighbour.
        mask[before] = True
        np.not_equal(by_time[before + 1 :], by_time[before:-1], mask[before + 1 :])
        if before:
            np.not_equal(by_time[:before], by_time[1 : before + 1], mask[:before])
        self.mask: Array = mask.T
        self._padding = None  # Its places in the flattened `[B, T]`, if there is any.
        if np.count_nonzero(mask) < mask.size:
            (self._padding,) = (~self.mask).ravel().nonzero()

    @property
    def lengths(self) -> Array:
        """`[B]`: how many steps each window has from the drawn one on, itself included."""
        lengths = np.empty(len(self.mask), np.intp)
        if self._padding is None:
            lengths.fill(self.mask.shape[1] - self.before)
        else:
            np.add.reduce(self.mask.T[self.before :], 0, np.intp, out=lengths)
        return lengths

    @property
    def ids(self) -> Array:
        """`[B, T]`: the ids of the steps, and -1 where `mask` is false."""
        ids = self._ring.ids_at(self._slots)
        return np.ascontiguousarray(np.where(self.mask, ids, PADDING), np.int64)

    def first(self, path: str = "") -> Any:
        """Give `[B, ...]` values at the drawn step."""
        if self._replaced:
            return self._relabelled(path, self._firsts, self.before)
        return self._layout.readers[path](self._firsts)

    def last(self, path: str = "") -> Any:
        """Give `[B, ...]` values at the last step that each window really has."""
        if self._replaced:
            return self._relabelled(path, self._lasts, -1)
        return self._layout.readers[path](self._lasts)

    def over_time(
        self, path: str = "", *, first_only: Collection[str] = (), omit: Collection[str] = ()
    ) -> Any:
        """Give `[B, T, ...]` values, which are zero (or None, for objects) where `mask` is false.

        Args:
            path: What to read.
            first_only: Paths within it to read as `first` does.
            omit: Paths within it to leave as None.

        Raises:
            ValidationError: For a path that the steps do not have.
        """
        for named in (*first_only, *omit):
            self._layout.node(named)
        return self._over_time(self._layout.node(path), True, first_only, omit)

    def _over_time(
        self, node: Node, whole: bool, first_only: Collection[str], omit: Collection[str]
    ) -> Any:
        whole = whole and node.path not in first_only
        if node.path in omit:
            return None
        if node.kind:
            parts = [self._over_time(child, whole, first_only, omit) for child in node.children]
            return pack(node.kind, node.keys, parts)
        if not whole:
            return self.first(node.path)
        values = self._leaf(node.path, self._slots, _ALL)
        if self._padding is not None:
            rows = values.reshape(self._slots.size, *values.shape[2:])
            rows[self._padding] = None if values.dtype.hasobject else 0
        return values

    def _relabelled(self, path: str, slots: Array, time: int) -> Any:
        return self._layout.node(path).build(lambda leaf: self._leaf(leaf, slots, time))

    def _leaf(self, path: str, slots: Array, time: int | slice) -> Array:
        if path in self._replaced:
            return self._replaced[path][:, time].copy()
        return self._layout.cells[path].take(slots)
