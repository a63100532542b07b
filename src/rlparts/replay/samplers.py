"""Samplers choose which rows to read. They see a count and priorities, never data."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import numpy as np
from numpy.random import Generator

from rlparts.replay.priorities import Priorities, Prioritization
from rlparts.replay.storage.ring import operand
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    State,
    ValidationError,
    as_floats,
    as_integers,
    check_count,
    check_flag,
    check_number,
    check_shape,
    checked,
    describe,
    invalid,
    require,
)

Draw: TypeAlias = tuple[Array, Array | None]

_per_thread = threading.local()


class TooFewRows(ValidationError):
    """A batch is larger than what there is to draw from."""


class Sampler(Subclassable):
    """The base of all samplers. Override `draw`."""

    if TYPE_CHECKING:  # So that `buffer.sampler.beta = 0.5` passes, whichever sampler it is.
        beta: float
        window: int | None

    @property
    def prioritization(self) -> Prioritization | None:
        """How the buffer is to keep priorities for this sampler, or None if it needs none."""
        return None

    def draw(
        self, count: int, batch_size: int, rng: Generator, priorities: Priorities | None
    ) -> Draw:
        """Choose the rows of one batch.

        Args:
            count: How many rows can be drawn. Index 0 is the oldest of them.
            batch_size: B, at least 1.
            rng: The source of all randomness.
            priorities: The buffer's priorities, if this sampler has a `prioritization`.

        Returns:
            `[B]` indices below `count`, in any order, and their `[B]` weights or None.
        """
        raise NotImplementedError

    def settings(self) -> State:
        """Return the plain data that must be equal for a checkpoint to be restored."""
        return {}

    def checkpoint_state(self) -> State:
        """Return what changes during a run, as plain data, to be saved with the buffer."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Take back what `checkpoint_state` gave."""


@attrs.define(slots=False, eq=False)
class Uniform(Sampler):
    """Draws every row with equal probability.

    Args:
        replace: Whether a batch can hold a row twice.
        window: Draw only from this many of the newest rows. It can be assigned later.
    """

    replace: bool = attrs.field(default=False, **checked(check_flag, "replace", fixed=True))
    window: int | None = attrs.field(default=None, **checked(check_count, "window", optional=True))

    def draw(
        self, count: int, batch_size: int, rng: Generator, priorities: Priorities | None
    ) -> Draw:
        """Return `[B]` indices in random order, and no weights. See `Sampler.draw`.

        Raises:
            ValidationError: If there are too few rows to draw without replacement.
        """
        window = count if self.window is None else min(count, self.window)
        if batch_size > window and not self.replace:
            where = "there are" if window == count else "in the sampler's window"
            remedy = "Append more first, or use Uniform(replace=True)."
            expected = f"at most the {window} rows {where}"
            raise TooFewRows(*invalid("batch_size", expected, str(batch_size), remedy).args)
        if type(rng) is IntegerSeed:
            indices = rng.random_state().choice(window, batch_size, self.replace).astype(np.int64)
        elif self.replace:
            indices = _below(window, batch_size, rng)
        else:
            indices = _distinct(window, batch_size, rng)
        return (indices if window == count else indices + (count - window)), None

    def settings(self) -> State:
        """Return `replace`."""
        return {"replace": self.replace}

    def checkpoint_state(self) -> State:
        """Return `window`."""
        return {"window": self.window}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Take back `window`."""
        self.window = state["window"]


def _below(count: int, size: int, rng: Generator) -> Array:
    """`rng.integers(count, size=size)`, in a third of the time."""
    return (rng.random(size) * operand(float(count))).astype(np.int64)


def _distinct(count: int, size: int, rng: Generator) -> Array:
    """`rng.choice(count, size, replace=False)`, several times quicker where repeats are rare.

    Getting rid of repeats treats all rows alike, so every ordered subset stays equally likely.
    """
    if size * size < 2 * count:  # So less than one repeat is expected.
        indices = _below(count, size, rng)
        while True:
            ordered = indices.copy()
            ordered.sort()
            repeats = ordered[1:] == ordered[:-1]
            if not np.count_nonzero(repeats):
                return indices
            for index in ordered[1:][repeats].tolist():
                indices[(indices == index).argmax()] = rng.random() * count
    while size * 16 < count and size * count < 2**60:
        drawn = size + size * size // count + 8  # With spares for twice the expected repeats.
        indices, bits = _below(count, drawn, rng), drawn.bit_length()
        keys = (indices << bits) + np.arange(drawn)  # Sorting these is quicker than `argsort`.
        keys.sort()
        ordered, is_first = keys >> bits, np.ones(drawn, bool)
        is_first[keys[1:][ordered[1:] == ordered[:-1]] % (1 << bits)] = False
        indices = indices[is_first]
        if len(indices) >= size:
            return indices[:size]
    return rng.choice(count, size, replace=False)


@attrs.define(slots=False, eq=False)
class Prioritized(Sampler):
    """Proportional prioritized replay (Schaul et al. 2016), stratified and with replacement.

    A row's priority is `p = |error| + epsilon`. Its chance is `P = p ** alpha / sum(p ** alpha)`,
    and its weight is `(N * P) ** -beta` over the largest weight in the batch.

    Args:
        alpha: How much priorities count, from 0 (not at all) up.
        beta: How much of the bias the weights undo, in [0, 1]. It can be assigned later.
        epsilon: Keeps rows with no error in play. At least 0.
        window: Draw only from this many of the newest rows. It can be assigned later.
    """

    alpha: float = attrs.field(default=0.6, **checked(check_number, "alpha", fixed=True))
    beta: float = attrs.field(default=0.4, **checked(check_number, "beta", 0, 1))
    epsilon: float = attrs.field(default=1e-6, **checked(check_number, "epsilon", fixed=True))
    window: int | None = attrs.field(
        default=None, kw_only=True, **checked(check_count, "window", optional=True)
    )

    @property
    def prioritization(self) -> Prioritization:
        """This sampler itself, which has `alpha`, `epsilon` and `window`."""
        return self

    def draw(
        self, count: int, batch_size: int, rng: Generator, priorities: Priorities | None
    ) -> Draw:
        """Return `[B]` indices in random order, and their float32 weights. See `Sampler.draw`."""
        assert priorities is not None
        indices, masses = priorities.draw(batch_size, rng)
        return indices, importance_weights(masses, self.beta)

    def settings(self) -> State:
        """Return `alpha` and `epsilon`."""
        return {"alpha": self.alpha, "epsilon": self.epsilon}

    def checkpoint_state(self) -> State:
        """Return `beta` and `window`."""
        return {"beta": self.beta, "window": self.window}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Take back `beta` and `window`."""
        self.beta, self.window = state["beta"], state.get("window")


# These need no checking or shuffling. Knowing that saves time, and changes no row that is drawn.
BUILT_IN_DRAWS = (Uniform.draw, Prioritized.draw)


def importance_weights(masses: Array, beta: float) -> Array:
    """`(N * probability) ** -beta` over its largest value. N and the total mass cancel."""
    weights: Array = np.power(masses.item(masses.argmin()) / masses, beta).astype(np.float32)
    return weights


class IntegerSeed(Generator):
    """`default_rng(seed)`, which also offers `RandomState(seed)` to `Uniform`."""

    def __init__(self, seed: Any) -> None:
        self._seed: int | None = check_count("seed", seed, 0, 2**32 - 1)
        super().__init__(np.random.PCG64(self._seed))

    def spawn(self, n_children: int) -> list[Generator]:
        return Generator(self.bit_generator).spawn(n_children)

    def random_state(self) -> np.random.RandomState:
        if not hasattr(_per_thread, "state"):
            _per_thread.state = np.random.RandomState(0)  # Far slower to build than to reseed.
        state: np.random.RandomState = _per_thread.state
        if self._seed is not None:
            state.seed(self._seed)
            self._seed = None
        return state


def checked_draw(
    sampler: Sampler, count: int, size: int, rng: Generator, priorities: Priorities | None
) -> Draw:
    """Check and shuffle what a user's sampler draws."""
    before = repr(rng.bit_generator.state)
    draw = sampler.draw(count, size, rng, priorities)
    if not isinstance(draw, tuple) or len(draw) != 2:
        raise invalid("sampler.draw", "a pair of indices and weights or None", describe(draw))
    name = "sampler.draw's indices"
    indices = check_shape(name, as_integers(name, draw[0]), (size,))
    require(name, indices, (indices >= 0) & (indices < count), f"0 to {count - 1}")
    # The shuffle only peeks at `rng`, so that an override that calls `super()` goes on to draw
    # the rows that its base would. If the sampler took no random number, this one has to count.
    after = rng.bit_generator.state
    order = np.random.default_rng(rng.integers(2**63)).permutation(size)
    if repr(after) != before:
        rng.bit_generator.state = after
    if draw[1] is None:
        return indices[order], None
    name = "sampler.draw's weights"
    weights = check_shape(name, as_floats(name, draw[1]), (size,))
    require(name, weights, (weights >= 0) & (weights < 3e38), "finite numbers, none below 0")
    return indices[order], weights[order].astype(np.float32)
