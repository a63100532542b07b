"""The steps around drawn steps: finding their `[B, T]` slots, and reading copies from those.

Past either end, a window's slots repeat the step at that end.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rlparts.episodes.links import Links
from rlparts.nest import Node, join, pack
from rlparts.replay.storage.layout import Layout
from rlparts.replay.storage.ring import PADDING
from rlparts.validation import Array, State, as_integers, check_choice, require

FILLS = "zeros", "edge"
_ALL = slice(None)
_SHORT = 8  # Up to this length, guessing the hops costs more than making them.


class Window:
    """The steps around each of B drawn steps, over T times, for `View.read`.

    A path names a field or a container of `Step`, such as `"reward"`, `"obs"` or `"extras.value"`,
    and `""` is the whole step. Whatever a method gives is a new copy, after any relabelling.

    Attributes:
        before: The time of the drawn step, which is the view's `before`.
        mask: `[B, T]`, true for the steps that are really there.
    """

    def __init__(
        self, layout: Layout, slots: Array, before: int, replaced: Mapping[str, Array]
    ) -> None:
        """`replaced` has, by path, `[B, T, ...]` values that stand in for the stored ones."""
        self._layout, self._slots, self.before, self._replaced = layout, slots, before, replaced
        by_time = slots.T  # A short window is built time by time, so this is the quick way round.
        self._firsts, self._lasts = by_time[before], by_time[-1]
        mask = np.empty_like(by_time, bool)  # A step is padding if it repeats its inner neighbour.
        mask[before] = True
        np.not_equal(by_time[before + 1 :], by_time[before:-1], mask[before + 1 :])
        if before:
            np.not_equal(by_time[:before], by_time[1 : before + 1], mask[:before])
        self.mask: Array = mask.T
        self._padding = None  # Its indices in the flattened `[B, T]`, if there is any.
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
        ids = self._layout.ring.ids_at(self._slots)
        return np.ascontiguousarray(np.where(self.mask, ids, PADDING), np.int64)

    def first(self, path: str = "") -> Any:
        """Return `[B, ...]` values at the drawn step."""
        return self._read(path, self._firsts, self.before)

    def last(self, path: str = "") -> Any:
        """Return `[B, ...]` values at the last step that each window really has."""
        return self._read(path, self._lasts, -1)

    def over_time(
        self,
        path: str = "",
        *,
        at: Mapping[str, Any] | None = None,
        first_only: Collection[str] = (),
        omit: Collection[str] = (),
        fill: str = "zeros",
    ) -> Any:
        """Return `[B, T, ...]` values.

        Args:
            path: What to read.
            at: For paths within it, the times to read, counted from the drawn step. A list gives
                `[B, len(times), ...]`, and one number `[B, ...]`.
            first_only: Paths within it to read at time 0.
            omit: Paths within it to leave as None.
            fill: What stands where `mask` is false: "zeros" (None for objects), or with "edge"
                the nearest real step.

        Raises:
            ValidationError: For a path that the steps do not have, or a time outside the window.
        """
        columns: State = dict.fromkeys(first_only, self.before)
        if at:
            columns |= columns_at(at, self.before, self.mask.shape[1] - self.before)
        for named in (path, *columns, *omit):
            self._layout.readers[named]  # It refuses an unknown path.
        if fill != "zeros":
            check_choice("fill", fill, FILLS)
        zeroes = fill == "zeros" and self._padding is not None
        return self._over_time(self._layout.nodes[path], _ALL, columns, omit, zeroes)

    def _over_time(
        self, node: Node, times: Any, columns: State, omit: Collection[str], zeroes: bool
    ) -> Any:
        """Read `node` at `times`, or at those that `columns` has for it or for its parts."""
        if node.path in omit:
            return None
        times = columns.get(node.path, times)
        if node.kind:
            parts = [self._over_time(part, times, columns, omit, zeroes) for part in node.children]
            return pack(node.kind, node.keys, parts)
        slots = self._slots if times is _ALL else self._slots[:, times]
        values = self._read(node.path, slots, times)
        if zeroes:
            padding = self._padding if times is _ALL else ~self.mask[:, times].ravel()
            rows = values.reshape(slots.size, *values.shape[slots.ndim :])
            rows[padding] = None if values.dtype.hasobject else 0
        return values

    def _read(self, path: str, slots: Array, times: Any) -> Any:
        """Read a path at these slots, which are those of these times."""
        read = self._layout.readers[path]
        if not self._replaced:
            return read(slots)
        if path in self._replaced:
            return self._replaced[path][:, times].copy()
        if path in self._layout.fields:
            return read(slots)
        return self._layout.nodes[path].build(lambda field: self._read(field, slots, times))


def columns_at(at: Mapping[Any, Any], before: int, length: int) -> State:
    """Accept times inside a window, and return them as indices along its time axis."""
    columns = {}
    for path, given in at.items():
        name = f"at[{path!r}]"
        times = as_integers(name, given)
        require(name, times, (times >= -before) & (times < length), f"{-before} to {length - 1}")
        columns[join("", path)] = times.reshape(np.shape(given)[:1]) + before
    return columns


def window_slots(
    links: Links, ids: Array, before: int, length: int | None, across_episodes: bool
) -> Array:
    """Follow the links from these steps. A `length` of None goes on for as long as any can."""
    ring, drawn = links.ring, links.ring.slots(ids)
    successors = links.next_on_stream if across_episodes else links.next_in_episode
    # Most draws reach none of the newest steps, which can then wait to be linked together.
    is_behind = links.linked != ring.next_id and length != 1 and len(ids)
    if is_behind and ids.item(ids.argmax()) >= links.settled:
        links.catch_up_in_time()
        is_behind = False
    slots = forward(successors, drawn, length)
    if is_behind:
        reached = ring.indices(slots[:, -1])
        if ring.first_id + reached.item(reached.argmax()) >= links.settled:
            links.catch_up_in_time()
            slots = forward(successors, drawn, length)
    if not before:
        return slots
    earlier = _backward(links, drawn, before, across_episodes)
    return np.ascontiguousarray(np.hstack([earlier, slots]))


def forward(successors: Array, slots: Array, length: int | None) -> Array:
    """Return each step and those after it."""
    if length is None:
        path = [slots, successors.take(slots)]
        while np.count_nonzero(path[-1] != path[-2]):
            path.append(successors.take(path[-1]))
        return np.array(path[:-1]).T
    if length <= _SHORT:
        return _hop(successors, slots, length).T
    window = _at_even_hops(successors, slots, length)
    return np.ascontiguousarray(_hop(successors, slots, length).T) if window is None else window


def _backward(links: Links, slots: Array, count: int, across_episodes: bool) -> Array:
    """Return the `count` steps before each one, oldest first."""
    path, times = _hop(links.previous_on_stream, slots, count + 1), np.arange(1, count + 1)[:, None]
    indices = links.ring.indices(path)
    real = indices[1:] < indices[:-1]  # Else there is none, or a newer step has taken its slot.
    if not across_episodes:
        real &= times <= links.timesteps.take(slots)
    hops = np.logical_and.accumulate(real).sum(0)
    earlier: Array = path[np.minimum(times[::-1], hops), np.arange(len(slots))]
    return earlier.T


def _hop(neighbours: Array, slots: Array, length: int) -> Array:
    path = [slots]
    for _ in range(length - 1):
        path.append(neighbours.take(path[-1]))
    return np.array(path)


def _at_even_hops(successors: Array, slots: Array, length: int) -> Array | None:
    """Streams that take turns leave equal gaps, so guess all hops at once, and then verify."""
    hop, times, start = (successors.take(slots) - slots)[:, None], np.arange(length), slots[:, None]
    window: Array = start + times * hop
    stops = successors.take(window, mode="clip") != window + hop
    stops[:, -1] = True
    hops = stops.argmax(1)
    (short,) = (hops < length - 1).nonzero()
    if len(short):
        window[short] = start[short] + np.minimum(times, hops[short, None]) * hop[short]
        lasts = window[short, -1]
        if np.count_nonzero(successors.take(lasts) != lasts):
            return None
    return window
