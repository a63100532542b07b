"""`Mixture`: batches that take fixed shares of their rows from several buffers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from rlparts.randomness import to_generator
from rlparts.replay.buffer import Batch, ReplayBuffer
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
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    as_floats,
    check_count,
    check_instance,
    describe,
    invalid,
    require,
)


def _to_buffers(buffers: Iterable[ReplayBuffer[Any]]) -> tuple[ReplayBuffer[Any], ...]:
    if not isinstance(buffers, Sequence) or not buffers:
        raise invalid("buffers", "a list of one buffer or more", describe(buffers))
    return tuple(check_instance("buffers", buffer, ReplayBuffer) for buffer in buffers)


def _to_shares(shares: Sequence[float] | Array) -> tuple[float, ...]:
    array = as_floats("shares", shares)
    if array.ndim != 1 or not array.any():
        raise invalid("shares", "a list of numbers, not all 0", describe(shares))
    require("shares", array, (array >= 0) & (array < 1e300), "finite numbers, none below 0")
    return tuple((array / array.sum()).tolist())


def _one_share_a_buffer(mixture: Mixture, field: object, shares: tuple[float, ...]) -> None:
    if len(shares) != len(mixture.buffers):
        raise invalid("shares", f"{len(mixture.buffers)}, one for each buffer", str(len(shares)))


@functools.lru_cache(16)
def _quotas(shares: tuple[float, ...], batch_size: int) -> tuple[list[float], tuple[int, ...]]:
    """Give the running totals of the shares' rows from 0, and each share's rows rounded up."""
    ends = [round(total * batch_size, 6) for total in itertools.accumulate(shares, initial=0)]
    return ends, tuple(
        math.ceil(round(stop - start, 6)) for start, stop in itertools.pairwise(ends)
    )


@attrs.define(slots=False, eq=False)
class Mixture(Subclassable):
    """Draws each batch from several buffers, such as demonstrations and online experience.

    Each buffer draws its rows with its own sampler, view and `on_sample`, and stays yours to fill.
    Among n buffers, the row with id i in `buffers[k]` has the id `i * n + k`.

    Args:
        buffers: Their batches must have the same fields and shapes.
        shares: One number for each buffer, at any scale. They are kept as fractions that sum to 1,
            and can be assigned.
        seed: Governs all draws. The buffers' own generators are not used.
    """

    buffers: tuple[ReplayBuffer[Any], ...] = attrs.field(
        converter=_to_buffers, on_setattr=attrs.setters.frozen
    )
    shares: Sequence[float] = attrs.field(converter=_to_shares, validator=_one_share_a_buffer)
    rng: np.random.Generator = attrs.field(
        default=None, alias="seed", converter=to_generator, repr=False
    )
    _joiner_: Joiner = attrs.field(init=False, repr=False, factory=lambda: Joiner("buffers"))

    def sample_batch(self, batch_size: int) -> Batch[Any]:
        """Draw `share * batch_size` rows from each buffer, and give them in random order.

        Where that is no whole number it is rounded up or down by lot, so that it is right on
        average. Each row has the weight that its buffer gave it.

        Raises:
            ValidationError: A buffer has too few rows for its share, or the buffers' batches
                differ in their fields or shapes.
        """
        sizes, parts = self._share_out_(check_count("batch_size", batch_size)), []
        for index, (buffer, size) in enumerate(zip(self.buffers, sizes, strict=True)):
            if size:
                data, ids, weights = buffer.sample_batch(size, seed=self.rng)
                parts.append(Batch(data, joint_ids(ids, index, len(sizes)), weights))
        return self._joiner_.join(parts, self.rng)

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Set priorities to `|error| + epsilon`, in rows that a prioritized buffer still stores.

        Args:
            ids: `[B]` or `[B, T]` ids that `sample_batch` gave.
            errors: One for each id.

        Returns:
            How many rows were found. Those of buffers without priorities are skipped.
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
        """
        updates = [
            (self.buffers[index], own, pick_rows(values, rows))
            for index, rows, own in route(self._check_ids_(ids), len(self.buffers))
        ]
        for update in updates[1:]:
            rehearse_update(*update)
        return sum(buffer.update(own, picked) for buffer, own, picked in updates)

    def _share_out_(self, batch_size: int) -> Sequence[int]:
        """Lay the shares end to end, and cut at whole numbers after one random shift."""
        ends, largest = _quotas(self.shares, batch_size)
        for index, buffer in enumerate(self.buffers):
            most, drawable = largest[index], buffer.count_drawable()
            if drawable < most and drawable < rows_needed(buffer.sampler, most, buffer.capacity):
                expected = f"enough rows to draw for its share of {most}"
                raise invalid(f"buffers[{index}]", expected, str(drawable))
        if sum(largest) == batch_size:
            return largest
        shift = self.rng.random()
        return [int(stop + shift) - int(start + shift) for start, stop in itertools.pairwise(ends)]

    def _check_ids_(self, ids: Any) -> Array:
        issued = [buffer.stored_ids().stop for buffer in self.buffers]
        return check_joint_ids(ids, issued)
