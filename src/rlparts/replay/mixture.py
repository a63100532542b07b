"""`Mixture`: batches that take fixed shares of their rows from several buffers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.random import Generator

from rlparts.randomness import to_generator
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.contents import Batch, shared_ones
from rlparts.replay.joining import (
    Joiner,
    check_joint_ids,
    joint_ids,
    pick_rows,
    priority_update,
    rehearse_update,
    route,
    rows_needed,
)
from rlparts.saving import older_formats
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    Shape,
    State,
    ValidationError,
    as_floats,
    check_count,
    check_instance,
    describe,
    invalid,
    require,
)


def _to_buffers(buffers: Iterable[ReplayBuffer]) -> tuple[ReplayBuffer, ...]:
    if not isinstance(buffers, Sequence) or not buffers:
        raise invalid("buffers", "a list of one buffer or more", describe(buffers))
    return tuple(check_instance("buffers", buffer, ReplayBuffer) for buffer in buffers)


def _to_shares(shares: Sequence[float] | Array) -> tuple[float, ...]:
    array = as_floats("shares", shares)
    if array.ndim != 1 or not array.any():
        raise invalid("shares", "a list of numbers, not all 0", describe(shares))
    require("shares", array, (array >= 0) & (array < 1e300), "finite numbers, none below 0")
    return tuple((array / array.sum()).tolist())


def _one_share_per_buffer(mixture: Mixture, field: object, shares: tuple[float, ...]) -> None:
    if len(shares) != len(mixture.buffers):
        raise invalid("shares", f"{len(mixture.buffers)}, one for each buffer", str(len(shares)))


@functools.lru_cache(16)
def _quotas(shares: tuple[float, ...], batch_size: int) -> tuple[list[float], Shape]:
    """Return the running totals of the shares' rows from 0, and each share's rows rounded up."""
    ends = [round(total * batch_size, 6) for total in itertools.accumulate(shares, initial=0)]
    return ends, tuple(
        math.ceil(round(stop - start, 6)) for start, stop in itertools.pairwise(ends)
    )


@functools.lru_cache(16)
def _averager(rows: int) -> Array:
    """A dot product with this is the mean. It is quicker than `mean`, and cannot overflow."""
    return np.full(rows, 1 / rows, np.float32)


def _mean_of_1(weights: Array) -> Array:
    """Scale weights so that their mean is 1, unless all are 0."""
    rows = len(weights)
    if weights.tobytes() == shared_ones(rows).tobytes():  # A uniform draw, known without a sum.
        return weights
    mean = weights.dot(_averager(rows))
    return weights / mean if mean else weights


@attrs.define(slots=False, eq=False)
class Mixture(Subclassable):
    """Draws each batch from several buffers, such as demonstrations and online experience.

    Each buffer draws its rows with its own sampler, view and `on_sample`, and stays yours to fill.
    Among n buffers, the row with id i in `buffers[k]` has the id `i * n + k`. In `[B, T]` ids, -1
    stays -1.

    Args:
        buffers: Their batches must have the same fields and shapes.
        shares: One number for each buffer, at any scale. They are kept as fractions that sum to 1,
            and can be assigned.
        seed: Governs all draws. The buffers' own generators are not used.
    """

    buffers: tuple[ReplayBuffer, ...] = attrs.field(
        converter=_to_buffers, on_setattr=attrs.setters.frozen
    )
    shares: Sequence[float] = attrs.field(converter=_to_shares, validator=_one_share_per_buffer)
    rng: Generator = attrs.field(default=None, alias="seed", converter=to_generator, repr=False)
    _joiner_: Joiner = attrs.field(init=False, repr=False, factory=lambda: Joiner("buffers"))

    def sample_batch(self, batch_size: int) -> Batch[Any]:
        """Draw `share * batch_size` rows from each buffer, and return them in random order.

        Where that is no whole number it is rounded up or down by lot, so that it is right on
        average. Each buffer's rows have the share of the total weight that they have of the rows,
        and the largest weight is 1. A weight of 0 stays 0.

        The parts are joined as NumPy arrays. Where their dtypes differ, the batch has one that
        holds every value, and that field never narrows again.

        Raises:
            ValidationError: A buffer has too few rows for its share, or the buffers' batches
                differ in their fields or shapes. The error names the buffers. Their counts and the
                random state stay as they were.
        """
        batch_size, rng = check_count("batch_size", batch_size), self.rng
        # Batches can be compared only once they are drawn, so a refusal has to undo the draws.
        random_state = rng.bit_generator.state
        marks = [buffer._contents_.draws.mark() for buffer in self.buffers]
        try:
            batch = self._draw_(batch_size)
        except BaseException:
            rng.bit_generator.state = random_state
            for buffer, mark in zip(self.buffers, marks, strict=True):
                with buffer._lock_:
                    buffer._contents_.draws.rewind(mark)
            raise
        weights = batch.weights
        largest = weights.item(weights.argmax())
        if largest and largest != 1:
            weights /= largest
        return batch

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Set priorities to `|error| + epsilon`, in rows that a prioritized buffer still stores.

        Args:
            ids: `[B]` or `[B, T]` ids that `sample_batch` gave.
            errors: One for each id.

        Returns:
            How many rows were found. Those of buffers without priorities are skipped.

        Raises:
            ValidationError: No buffer has priorities, or as for a buffer's `update_priorities`.
        """
        samplers = [buffer.sampler for buffer in self.buffers]
        ids, errors = priority_update(self._check_ids_(ids), errors, samplers)
        return sum(
            self.buffers[index].update_priorities(own, errors[rows])
            for index, rows, own in route(ids, len(self.buffers))
            if self.buffers[index].sampler.prioritization
        )

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """Overwrite the fields that `values` names, in rows still stored.

        Args:
            ids: `[B]` or `[B, T]` ids that `sample_batch` gave.
            values: By path, `[B, ...]` or `[B, T, ...]` values.

        Returns:
            How many rows were found.

        Raises:
            ValidationError: A buffer refuses the values. Then none of them changes.
        """
        updates = [
            (self.buffers[index], own, pick_rows(values, rows))
            for index, rows, own in route(self._check_ids_(ids), len(self.buffers))
        ]
        for update in updates[1:]:  # The first one checks itself before anything changes.
            rehearse_update(*update)
        return sum(buffer.update(own, picked) for buffer, own, picked in updates)

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_joiner_": self._joiner_.dtypes}

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._joiner_ = Joiner("buffers", older_formats.mixture_dtypes(self._joiner_))

    def _draw_(self, batch_size: int) -> Batch[Any]:
        sizes, parts, indices = self._share_out_(batch_size), [], []
        for index, size in enumerate(sizes):
            if not size:
                continue
            try:
                data, ids, weights = self.buffers[index].sample_batch(size, seed=self.rng)
            except ValidationError:
                self._require_rows_(index, size)  # If that is the cause, name the buffer.
                raise
            parts.append((data, joint_ids(ids, index, len(sizes)), _mean_of_1(weights)))
            indices.append(index)
        return self._joiner_.join(parts, self.rng, indices)

    def _share_out_(self, batch_size: int) -> Sequence[int]:
        """Lay the shares end to end, and cut at whole numbers after one random shift."""
        ends, largest = _quotas(self.shares, batch_size)
        if sum(largest) == batch_size:
            return largest
        for index, most in enumerate(largest):  # A refusal must not depend on the lot.
            self._require_rows_(index, most)
        shift = self.rng.random()
        return [int(stop + shift) - int(start + shift) for start, stop in itertools.pairwise(ends)]

    def _require_rows_(self, index: int, size: int) -> None:
        buffer = self.buffers[index]
        drawable = buffer.count_drawable()
        if drawable < size and drawable < rows_needed(buffer.sampler, size, buffer.capacity):
            expected = f"enough rows to draw for its share of {size}"
            raise invalid(f"buffers[{index}]", expected, str(drawable)) from None

    def _check_ids_(self, ids: Any) -> Array:
        issued = [buffer.stored_ids().stop for buffer in self.buffers]
        return check_joint_ids(ids, issued)
