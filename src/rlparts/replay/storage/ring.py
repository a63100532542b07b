"""Which ids are stored, and in which slots. An id lives in slot `id % capacity`."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from rlparts.validation import (
    Array,
    Shape,
    as_array,
    as_integers,
    as_vector,
    extremes,
    invalid,
    require,
)

PADDING = -1  # Stands for no step, in `[B, T]` ids.
_BLOCK = 1024  # The slots of a `Subset` that are listed again when one of them changes.
_INT64 = np.dtype(np.int64)

Assignment: TypeAlias = tuple[Any, Any, Any]  # `target[key] = value`, also on `vars(owner)`.

# Python runs a signal handler only between its own instructions. So neither a handler nor Ctrl-C
# can come between the assignments of `at_once(assigning(plan))`, which is one call into C.
assigning: Callable[[Iterable[Assignment]], Iterator[Any]] = functools.partial(
    itertools.starmap, operator.setitem
)
at_once: Callable[[Iterator[Any]], Any] = deque(maxlen=0).extend


@functools.lru_cache(32, typed=True)
def operand(number: float) -> Array:
    """A number as a 0-d array, which NumPy reads sooner. That saves a tenth of a small draw."""
    return np.array(number, np.int64 if type(number) is int else np.float64)


def as_ids(ids: Any) -> Array:
    """Accept one id, `[B]` or `[B, T]`, as int64 `[B]` or `[B, T]`."""
    array = as_array("ids", ids)
    if array.ndim == 1 and array.dtype is _INT64:
        return array
    if array.ndim > 2:
        raise invalid("ids", "shape (B,) or (B, T)", f"shape {array.shape}")
    return as_integers("ids", array.ravel()).reshape(array.shape or 1)


@attrs.define(eq=False)
class NamedIds:
    """The ids that a caller named.

    Attributes:
        shape: `(B,)` or `(B, T)`, as they were given.
        unpadded: The flat indices of those that are not padding, or None if all are stored.
        ids: `[N]`, those that are not padding.
        is_stored: `[N]`, which of those are still stored, or None if all are.
    """

    shape: Shape
    unpadded: Array | None
    ids: Array
    is_stored: Array | None


class Ring:
    """The ids from `first_id` up to `next_id` are stored.

    A write first raises `first_id` past the rows that it replaces, then copies, and then raises
    `next_id`. Wherever it is interrupted, every stored row is whole.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.first_id, self.next_id = capacity, 0, 0
        self._modulus, self._offset = operand(capacity), np.zeros((), np.int64)

    @property
    def count(self) -> int:
        return self.next_id - self.first_id

    @property
    def ids(self) -> range:
        return range(self.first_id, self.next_id)

    def spans(self, start: int, stop: int) -> list[slice]:
        """The slots of the ids from `start` up to `stop`, as at most two slices."""
        slot = start % self.capacity
        end = slot + max(0, stop - start)
        if end > self.capacity:
            return [slice(slot, self.capacity), slice(0, end - self.capacity)]
        return [slice(slot, end)]

    def stored(self, array: Array) -> list[Array]:
        """Views of an array's stored rows, oldest first."""
        return [array[span] for span in self.spans(self.first_id, self.next_id)]

    def indices(self, slots: Array) -> Array:
        """How many stored rows are older than the row in each slot."""
        return self.slots(slots - self.first_id % self.capacity)

    def slots(self, ids: Array) -> Array:
        slots: Array = ids % self._modulus
        return slots

    def ids_of(self, indices: Array) -> Array:
        """The ids of the rows at these indices. It writes `_offset`, so hold the lock."""
        self._offset[()] = self.first_id  # An `operand` that changes too often to be cached.
        return indices + self._offset

    def ids_at(self, slots: Array) -> Array:
        """The ids of the rows in these slots."""
        return self.ids_of(self.indices(slots))

    def slots_of(self, ids: range) -> Array:
        start = ids.start % self.capacity
        stop = start + ids.stop - ids.start
        slots = np.arange(start, stop, ids.step)
        return slots if 0 <= stop <= self.capacity else slots % self.capacity  # Dividing is slow.

    def chunks(self, size: int) -> Iterator[Array]:
        """Yield the slots of the stored rows, oldest first, at most `size` at a time."""
        ids = self.ids
        return (self.slots_of(ids[start : start + size]) for start in range(0, len(ids), size))

    def check_ids(self, ids: Any) -> NamedIds:
        """Accept `[B]`, `[B, 1]` or padded `[B, T]` ids. Refuses ids that were never issued."""
        ids = as_ids(ids)
        low, high = extremes(ids) if ids.size else (self.first_id, -1)
        if self.first_id <= low and high < self.next_id:
            return NamedIds(ids.shape, None, ids.ravel(), None)
        lowest = PADDING if ids.ndim == 2 else 0
        if low < lowest or high >= self.next_id:
            expected = f"ids that this buffer issued, below {self.next_id}"
            require("ids", ids, (ids >= lowest) & (ids < self.next_id), expected)
        unpadded = np.flatnonzero(ids != PADDING)
        flat = ids.take(unpadded)
        return NamedIds(ids.shape, unpadded, flat, flat >= self.first_id)

    def check_stored(self, ids: Any) -> Array:
        """Accept `[B]` ids that are all still stored."""
        named = self.check_ids(as_vector("ids", ids))
        if named.is_stored is not None:
            require("ids", named.ids, named.is_stored, "ids that are still stored")
        return named.ids


class Subset:
    """Some of the stored rows, as a sequence of ascending ids that is cheap to change anywhere.

    Attributes:
        mask: By slot, whether its row is one of them.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, blocks = ring, -(-ring.capacity // _BLOCK)
        self.mask = np.zeros(blocks * _BLOCK, bool)
        # Each block lists its members' slots, and then repeats its last slot, so all is in order.
        self._members = np.arange(len(self.mask)) | (_BLOCK - 1)
        self._counts = np.zeros(blocks + 1, np.intp)  # Block b's is at b + 1.
        self._before = self._counts.copy()  # How many members earlier blocks have.
        self._oldest: Any = 0  # The rank of the oldest member.

    def set(self, slots: Array, values: Array) -> None:
        """Say which of these slots are members. They must include any whose row was dropped."""
        blocks = slots[self.mask[slots] != values] // _BLOCK
        self.mask[slots] = values
        for block in np.bincount(blocks).nonzero()[0].tolist():
            start, stop = block * _BLOCK, (block + 1) * _BLOCK
            (found,) = self.mask[start:stop].nonzero()
            self._members[start : start + len(found)] = found + start
            self._members[start + len(found) : stop] = stop - 1
            self._counts[block + 1] = len(found)
        self._before = np.add.accumulate(self._counts)
        self._oldest = self._ranks(self._ring.first_id % self._ring.capacity)

    def _ranks(self, slots: Any) -> Any:
        """How many members are in lower slots."""
        # The search ends in the slot's own block, since that lists its last slot at the latest.
        return self._before[slots // _BLOCK] + self._members.searchsorted(slots) % _BLOCK

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, indices: Any) -> Array:
        ranks = (indices + self._oldest) % len(self)
        blocks = self._before[1:].searchsorted(ranks, "right")
        return self._ring.ids_at(self._members[ranks - self._before[blocks] + blocks * _BLOCK])

    def indices(self, slots: Array) -> Array:
        """How many members are older than the one in each slot."""
        indices: Array = (self._ranks(slots) - self._oldest) % len(self)
        return indices
