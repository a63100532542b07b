"""A draw: ask the sampler, read the rows, and pass them through `on_sample`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rlparts.replay.batch import Batch, Ids, shared_ones
from rlparts.replay.contents import Contents
from rlparts.replay.samplers import BUILT_IN_DRAWS, IntegerSeed, Sampler, TooFewRows, checked_draw
from rlparts.validation import check_count, invalid

OnSample: TypeAlias = Callable[[Any, np.random.Generator], Any]

_LARGE_BATCH, _MAX_BATCH = 4096, 2**32


def draw(
    contents: Contents,
    sampler: Sampler,
    size: int,
    rng: np.random.Generator,
    on_sample: OnSample | None,
    as_list: bool = False,
) -> Batch[Any]:
    """Draw `size` rows. With `as_list`, `Batch.data` is a list of them, by ascending id."""
    if type(size) is not int or not 0 < size <= _MAX_BATCH:
        size = check_count("batch_size", size, 1, _MAX_BATCH)
    storage, drawable = contents.storage, contents.drawable()
    ring = storage.ring
    count = ring.next_id - ring.first_id if drawable is None else len(drawable)
    built_in = type(sampler).draw in BUILT_IN_DRAWS
    # An error must leave `rng` as it was. After numbers were drawn, only users' code can fail, or
    # the memory for a large batch.
    can_fail = not built_in or on_sample or contents.reads_can_fail or storage.layout.decodes
    before = rng.bit_generator.state if can_fail or size > _LARGE_BATCH else None
    try:
        if not count:
            raise TooFewRows(
                "batch_size: expected at most the rows there are, got an empty buffer."
            )
        if built_in:
            indices, weights = sampler.draw(count, size, rng, contents.priorities)
        else:
            indices, weights = checked_draw(sampler, count, size, rng, contents.priorities)
        ids = ring.ids_of(indices) if drawable is None else drawable[indices]
        if as_list or type(rng) is IntegerSeed:
            order = ids.argsort(kind="stable")
            ids, weights = ids[order], None if weights is None else weights[order]
        return read(contents, ids, weights, rng, on_sample, as_list)
    except BaseException as error:
        if before is not None:
            rng.bit_generator.state = before
        if isinstance(error, MemoryError):
            raise invalid("batch_size", "a batch that fits in memory", str(size)) from error
        if isinstance(error, TooFewRows) and count < min(size, ring.count):
            expected = f"at most the {count} rows that can be drawn, of {ring.count} stored"
            raise invalid("batch_size", expected, str(size), contents.why_not_all()) from None
        raise


def read(
    contents: Contents,
    ids: Ids,
    weights: Any,
    rng: np.random.Generator,
    on_sample: OnSample | None,
    as_list: bool = False,
) -> Batch[Any]:
    """Make a batch of the rows that were chosen, and count them as drawn."""
    storage = contents.storage
    if as_list and on_sample is None and contents.reads_rows_as_stored:
        data, shown_ids = storage.layout.rows(storage.ring.slots(ids)), ids
    else:
        data, shown_ids = contents.read(ids, rng)
        if on_sample is not None and (data := on_sample(data, rng)) is None:
            raise invalid("on_sample", "a function that returns the batch", "one that gave None")
        if as_list:
            data = storage.layout.split(data, len(ids))
    contents.draws.note(ids, storage.ring.next_id)
    return Batch(data, shown_ids, shared_ones(len(ids)).copy() if weights is None else weights)


class Epoch:
    """The ids that could be drawn when it began, shuffled, and handed out a batch at a time."""

    def __init__(self, contents: Contents, window: int | None, rng: np.random.Generator) -> None:
        ring, drawable = contents.storage.ring, contents.drawable()
        ids = np.arange(ring.first_id, ring.next_id) if drawable is None else drawable
        self._left = ids[-(window or len(ids)) :].astype(np.int64)
        self._source = None if drawable is None else drawable.base
        rng.shuffle(self._left)

    def next_ids(self, contents: Contents, size: int) -> Ids:
        """Give the next `size` ids that can still be drawn, or all that remain."""
        drawable = contents.drawable(audit=False)
        # Stored rows stop being drawable only when the list is built afresh, in a new array.
        if drawable is not None and drawable.base is not self._source:
            self._left, self._source = self._left[np.isin(self._left, drawable)], drawable.base
        ring, ids = contents.storage.ring, self._left[:0]
        while len(self._left) and (missing := size - len(ids)):
            more, self._left = self._left[:missing], self._left[missing:]
            ids = np.concatenate([ids, more[(more >= ring.first_id) & (more < ring.next_id)]])
        return ids
