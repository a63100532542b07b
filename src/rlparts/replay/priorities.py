"""The priorities of one buffer's rows. The buffer owns them, so a sampler can be shared."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator

from rlparts.replay.storage.memory import Extent, Memory
from rlparts.replay.storage.ring import Ring, Subset, assigning, at_once, operand
from rlparts.saving.state import Rows, check_range
from rlparts.validation import (
    Array,
    Shape,
    State,
    ValidationError,
    as_array,
    check_number,
    check_shape,
    require,
)

# Between these, sums neither overflow nor lose digits to subnormal numbers.
_MIN_TOTAL, _MAX_MASS = 1e-290, 1e280
_ROUNDING = 1.000001
_LEAF_BITS, _BITS = 3, 4  # Eight leaves are one cache line. Higher levels stay in cache.
_TOP_SIZE = 1024
_TARGETS_AT_ONCE = 1024  # Keeps the products in cache, and on one thread.


class Prioritization(Protocol):
    """How errors become masses, `(|error| + epsilon) ** alpha`, and how many rows have one."""

    @property
    def alpha(self) -> float: ...
    @property
    def epsilon(self) -> float: ...
    @property
    def window(self) -> int | None: ...


def check_errors(
    name: str,
    errors: Any,
    shape: Shape,
    settings: Prioritization,
    unpadded: Array | None = None,
) -> Array:
    """Accept one error for each id, and return their sizes as flat float64.

    Args:
        shape: That of the ids. Either side may have a last axis of 1.
        unpadded: The flat indices that count, if not all do.
    """
    errors = as_array(name, errors)
    if errors.shape != shape and _squeezed(errors.shape) != _squeezed(shape):
        check_shape(name, errors, shape)
    errors = errors.ravel() if unpadded is None else errors.take(unpadded)
    sizes: Array = np.abs(errors, dtype=np.float64)
    limit = _limit(settings.alpha) - settings.epsilon
    if len(sizes) and not sizes.item(sizes.argmax()) <= limit:
        require(name, errors, sizes <= limit, f"finite numbers, at most {limit:.3g} in size")
    return sizes


def _squeezed(shape: Shape) -> Shape:
    return _squeezed(shape[:-1]) if shape[-1:] == (1,) else shape


def _limit(alpha: float) -> float:
    return _MAX_MASS if alpha <= 1 else float(_MAX_MASS ** (1 / alpha))


class Priorities:
    """Each row's priority, and a tree of the masses, `priority ** alpha`, of those to draw from.

    Indices count the rows that can be drawn, from the oldest. Rows outside the sampler's window
    have no mass. The tree is brought up to date when it is next used, so `append` pays nothing.
    """

    def __init__(self, ring: Ring, settings: Prioritization) -> None:
        self._ring, self._settings = ring, settings
        self._tree = _SumTree(ring.capacity)
        (self._values,) = Memory().zeros(Extent((ring.capacity,), np.float64))
        self.limit = _limit(settings.alpha)  # The highest priority whose mass can be summed.
        self._highest = 1.0
        self._first_unset = 0  # Rows from this id on have yet to get their priority.
        self._drawable: Subset | None = None  # Unless every row can be drawn.
        # The tree is right for the ids from `_low` up to `_high`, and is zero for older ones.
        self._low = self._high = 0
        self._is_intact = True  # False while the tree changes, and so after an interrupted change.

    @property
    def nbytes(self) -> int:
        """The bytes of the priorities and their tree."""
        return self._values.nbytes + sum(array.nbytes for array in self._tree.arrays)

    @property
    def highest(self) -> float:
        """The priority that a new row gets: the highest so far, and 1 at first.

        It can be assigned.
        """
        return self._highest

    @highest.setter
    def highest(self, priority: float) -> None:
        self._set_new_rows()
        self._highest = check_number("highest", priority, 0, self.limit * _ROUNDING)

    def total(self) -> float:
        """Return the sum of the masses."""
        self._catch_up()
        return float(self._tree.top_sums()[-1])

    def masses(self, indices: Array) -> Array:
        """Return the masses at `[B]` indices."""
        self._catch_up()
        ids = indices + self._ring.first_id if self._drawable is None else self._drawable[indices]
        masses: Array = self._tree.leaves[self._ring.slots(ids)]
        return masses

    def draw(self, batch_size: int, rng: Generator) -> tuple[Array, Array]:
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
            targets = rng.random(batch_size)
            targets += np.arange(float(batch_size))
            targets *= total / batch_size
            if head:  # Start at the oldest row, so that the draw is the same wherever that lies.
                targets += tree.mass_before(head, sums)
                targets[targets.searchsorted(total) :] -= total
            slots = tree.find(targets, sums)
            rng.shuffle(slots)
            masses = tree.leaves[slots]
            if masses.item(masses.argmin()):  # Else rounding landed on an empty leaf.
                break
        return (ring if self._drawable is None else self._drawable).indices(slots), masses

    def get(self, ids: Array) -> Array:
        """Return the priorities of stored ids."""
        self._set_new_rows()
        return self._values.take(self._ring.slots(ids))

    def from_errors(
        self, name: str, errors: Any, shape: Shape, unpadded: Array | None = None
    ) -> Array:
        """Accept errors as `check_errors` does, and return their priorities."""
        priorities = check_errors(name, errors, shape, self._settings, unpadded)
        priorities += self._settings.epsilon
        return priorities

    def set(self, ids: Array, priorities: Array) -> None:
        """Give stored ids these priorities. Of repeated ids the last wins."""
        if not len(ids):
            return
        self._catch_up()
        slots = self._ring.slots(ids)
        masses = self._masses_of(slots, priorities)
        highest = priorities.item(priorities.argmax())
        self._is_intact = False
        if highest > self._highest:  # Ctrl-C must leave both changes, or neither.
            plan = [(self._values.flat, slots, priorities), (vars(self), "_highest", highest)]
            at_once(assigning(plan))
        else:
            self._values.put(slots, priorities)
        self._tree.set(slots, masses)
        self._is_intact = True

    def restrict(self, drawable: Subset | None, changed: Array | None = None) -> None:
        """Take the rows that can be drawn (None for all), and the slots that may have changed."""
        if drawable is not self._drawable:
            self._is_intact, self._drawable = False, drawable
        elif changed is not None and self._is_intact:
            self._catch_up()
            self._is_intact = False
            self._tree.set(changed, self._masses_of(changed, self._values.take(changed)))
            self._is_intact = True

    def _masses_of(self, slots: Array, priorities: Array) -> Array:
        """Return the masses that these rows have under these priorities."""
        masses: Array = np.power(priorities, self._settings.alpha)
        if self._low > self._ring.first_id:
            masses[self._ring.ids_at(slots) < self._low] = 0
        if self._drawable is not None:
            masses *= self._drawable.mask[slots]
        return masses

    def _set_new_rows(self) -> None:
        ring = self._ring
        if self._first_unset != ring.next_id:
            for span in ring.spans(max(self._first_unset, ring.first_id), ring.next_id):
                self._values[span] = self._highest
            self._first_unset = ring.next_id

    def _catch_up(self) -> None:
        ring, window = self._ring, self._settings.window
        low, high = ring.first_id, ring.next_id
        if window is not None:
            ids = ring.ids if self._drawable is None else self._drawable
            if window < len(ids):
                low = max(low, int(ids[-window]))
        if low == self._low and high == self._high and self._is_intact:
            return
        self._set_new_rows()
        if not self._is_intact:
            self._low, self._high = -ring.capacity, 0
        self._is_intact = False
        # Ids of an earlier lap need no clearing, since newer ones have their slots.
        self._refill(max(self._low, high - ring.capacity), low, in_play=False)  # They left play.
        self._refill(low, min(self._low, self._high), in_play=True)  # A wider window took them in.
        self._refill(max(low, min(self._high, high)), high, in_play=True)  # They are new.
        self._low, self._high, self._is_intact = low, high, True

    def _refill(self, start: int, stop: int, in_play: bool) -> None:
        """Work out the masses of these ids again. Unless they are `in_play`, those are 0."""
        if start >= stop:
            return
        leaves = self._tree.leaves
        for span in self._ring.spans(start, stop):
            if in_play:
                np.power(self._values[span], self._settings.alpha, leaves[span])
                if self._drawable is not None:
                    leaves[span] *= self._drawable.mask[span]
            else:
                leaves[span] = 0
            self._tree.refresh(span)

    def check_valid(self) -> None:
        """Assert that the leaves are the masses of the rows in play, and each parent their sum."""
        self._catch_up()
        ring, tree = self._ring, self._tree
        slots = ring.slots_of(ring.ids)
        if self._drawable is not None:
            slots = slots[self._drawable.mask[slots]]
        slots = slots[-(self._settings.window or len(slots)) :]
        masses = np.zeros_like(tree.leaves)
        masses[slots] = self._values[slots] ** self._settings.alpha
        assert np.allclose(tree.leaves, masses, atol=0)
        for level in tree.levels:
            assert np.allclose(level.parents[: len(level.families)], level.families.sum(1), atol=0)

    def checkpoint_state(self) -> State:
        """Describe the priorities of the stored rows."""
        self._set_new_rows()
        return {"highest": self._highest, "values": Rows.of(self._ring.stored(self._values))}

    @contextmanager
    def restore_state(self, state: State) -> Iterator[None]:
        """Fill new priorities."""
        self._first_unset = self._ring.next_id
        self.highest = state["highest"]
        state["values"].copy_into(self._ring.stored(self._values))
        yield
        check_range("a priority", self._ring.stored(self._values), 0, self.limit * _ROUNDING)


class _Level:
    """The children of a level of parents, as one family of `2**bits` a parent.

    A small draw is all call overhead. The operands that are prepared here save a tenth of it.
    """

    def __init__(self, masses: Array, parents: Array, bits: int) -> None:
        size = 1 << bits
        self.view, self.families, self.parents = masses.data, masses.reshape(-1, size), parents
        self.bits, self.shift, self.ones = bits, operand(bits), np.ones(size)
        self.later = np.tri(size, k=-1)  # `family @ later` sums the children after each child.
        self.starts = np.arange(_TARGETS_AT_ONCE) * size


class _SumTree:
    """A wide tree of sums, which finds leaves in proportion to their mass in a few NumPy calls.

    A parent is always summed afresh from its children, so rounding never accumulates.
    """

    def __init__(self, size: int) -> None:
        sizes, bits = [size], list[int]()
        while sizes[-1] > _TOP_SIZE:
            bits.append(_BITS if bits else _LEAF_BITS)
            parents = -(-sizes.pop() >> bits[-1])
            sizes += [parents << bits[-1], parents]
        self.arrays = Memory().zeros(*(Extent((size,), np.float64) for size in sizes))
        self.leaves, self._top = self.arrays[0], self.arrays[-1]
        self.levels = list(map(_Level, self.arrays, self.arrays[1:], bits))  # Leaves first.

    def set(self, slots: Array, masses: Array) -> None:
        """Give leaves their masses. Of repeated slots the last wins."""
        self.leaves.put(slots, masses)
        for level in self.levels:
            slots = slots >> level.shift
            level.parents[slots] = level.families.take(slots, 0).dot(level.ones)

    def refresh(self, span: slice) -> None:
        """Bring the sums up to date after a write to `leaves[span]`."""
        for level in self.levels:
            span = slice(span.start >> level.bits, ((span.stop - 1) >> level.bits) + 1)
            level.parents[span] = level.families[span].dot(level.ones)

    def top_sums(self) -> Array:
        """Running sums over the top level. The last is the total."""
        return np.add.accumulate(self._top)

    def mass_before(self, slot: int, top_sums: Array) -> float:
        mass = 0.0
        for level in self.levels:
            parent = slot >> level.bits
            mass += sum(level.view[parent << level.bits : slot])
            slot = parent
        return mass + top_sums.item(slot - 1) if slot else mass

    def find(self, targets: Array, top_sums: Array) -> Array:
        """The leaf at which the running sum passes each target.

        Rounding can, very rarely, give a neighbour that has no mass.
        """
        count = len(targets)
        if count > _TARGETS_AT_ONCE:
            parts = np.array_split(targets, -(-count // _TARGETS_AT_ONCE))
            return np.concatenate([self.find(part, top_sums) for part in parts])
        nodes = top_sums[:-1].searchsorted(targets, "right")
        # Measured back from a node's end, a target always falls in one of its children.
        to_end = top_sums[nodes] - targets
        column = to_end[:, None]
        for level in reversed(self.levels):
            later = level.families.take(nodes, 0).dot(level.later)
            children = (later < column).argmax(1)
            nodes = (nodes << level.shift) + children
            if level is not self.levels[0]:
                to_end -= later.take(level.starts[:count] + children)
        return nodes
