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
        self._slots, self.before, self._replaced = slots, before, _ = trail
        self.mask: Array = np.empty_like(slots, bool)
        self.mask[:, before] = True
        np.not_equal(slots[:, before + 1 :], slots[:, before:-1], self.mask[:, before + 1 :])
        if before:
            np.not_equal(slots[:, :before], slots[:, 1 : before + 1], self.mask[:, :before])

    @property
    def lengths(self) -> Array:
        """`[B]`: how many steps each window has from the drawn one on, itself included."""
        lengths: Array = np.add.reduce(self.mask[:, self.before :], 1)
        return lengths

    @property
    def ids(self) -> Array:
        """`[B, T]`: the ids of the steps, and -1 where `mask` is false."""
        ids = self._ring.indices(self._slots) + self._ring.first_id
        return np.ascontiguousarray(np.where(self.mask, ids, PADDING), np.int64)

    def first(self, path: str = "") -> Any:
        """Give `[B, ...]` values at the drawn step."""
        return self._at(path, self.before)

    def last(self, path: str = "") -> Any:
        """Give `[B, ...]` values at the last step that each window really has."""
        return self._at(path, -1)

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
        slots, (padding,) = np.ascontiguousarray(self._slots), (~self.mask).ravel().nonzero()
        return self._over_time(self._layout.node(path), slots, padding, first_only, omit)

    def _over_time(
        self,
        node: Node,
        slots: Array,
        padding: Array | None,  # None within a path that is read at the drawn step alone.
        first_only: Collection[str],
        omit: Collection[str],
    ) -> Any:
        padding = None if node.path in first_only else padding
        if node.path in omit:
            return None
        if node.kind:
            parts = [self._over_time(c, slots, padding, first_only, omit) for c in node.children]
            return pack(node.kind, node.keys, parts)
        if padding is None:
            return self.first(node.path)
        values = self._leaf(node.path, slots, _ALL)
        if len(padding):
            rows = values.reshape(slots.size, *values.shape[2:])
            rows[padding] = None if values.dtype.hasobject else 0
        return values

    def _at(self, path: str, time: int) -> Any:
        slots = self._slots[:, time]
        if not self._replaced:
            return self._layout.reader(path)(slots)
        return self._layout.node(path).build(lambda leaf: self._leaf(leaf, slots, time))

    def _leaf(self, path: str, slots: Array, time: int | slice) -> Array:
        if path in self._replaced:
            return self._replaced[path][:, time].copy()
        return self._layout.cells[path].take(slots)
