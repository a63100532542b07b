"""Samplers choose which rows to read. They see a count and priorities, never data."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from rlparts.replay.priorities import Priorities
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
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

Draw = tuple[Array, Array | None]

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_per_thread = threading.local()


@functools.lru_cache(16)
def _operand(number: float) -> Array:
    """NumPy takes longer to read a Python number than to apply it to a small batch."""
    return np.array(number, np.float64)


class Sampler(Subclassable):
    """The base of all samplers. Override `draw`."""

    def draw(
        self, count: int, batch_size: int, rng: np.random.Generator, priorities: Priorities | None
    ) -> Draw:
        """Give `batch_size` indices below `count` (0 is the oldest), and their weights or None.

        Take all randomness from `rng`. Only subclasses of `Prioritized` are given `priorities`.
        """
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """What must be equal for a checkpoint to be restored."""
        return {}

    def checkpoint_state(self) -> dict[str, Any]:
        """What changes during a run, to be saved with the buffer."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Take back what `checkpoint_state` gave."""


@attrs.define(slots=False, eq=False)
class Uniform(Sampler):
    """Draws every row, or every one of the newest `window` rows, with equal probability."""

    replace: bool = attrs.field(default=False, **checked(check_flag, "replace", fixed=True))
    window: int | None = attrs.field(default=None, **checked(check_count, "window", optional=True))

    def draw(
        self, count: int, batch_size: int, rng: np.random.Generator, priorities: Priorities | None
    ) -> Draw:
        window = count if self.window is None else min(count, self.window)
        if batch_size > window and not self.replace:
            where = "stored" if window == count else "in the sampler's window"
            remedy = "Append more first, or use Uniform(replace=True)."
            raise invalid(
                "batch_size", f"at most the {window} rows {where}", str(batch_size), remedy
            )
        indices: Array
        if not isinstance(rng, np.random.Generator):
            indices = np.sort(rng.choice(window, batch_size, self.replace))
        elif self.replace or batch_size * 16 < window:
            # Narrow integers sort faster, but cost a call to widen.
            narrow = batch_size > 512 and window < 2**31
            indices = (rng.random(batch_size) * _operand(window)).astype(
                _INT32 if narrow else _INT64
            )
            indices.sort()
            # Redrawing repeats treats all rows alike, so every subset stays equally likely.
            while not self.replace and 1 in (repeats := indices[1:] == indices[:-1]).tobytes():
                (places,) = repeats.nonzero()
                indices[places] = rng.random(len(places)) * window
                indices.sort(kind="stable")  # Quick on what is nearly sorted.
            indices = indices.astype(_INT64) if narrow else indices
        else:
            indices = rng.choice(window, batch_size, replace=False, shuffle=False)
            indices.sort()
        return (indices if window == count else indices + (count - window)), None

    def settings(self) -> dict[str, Any]:
        return {"replace": self.replace}

    def checkpoint_state(self) -> dict[str, Any]:
        return {"window": self.window}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        self.window = state["window"]


@attrs.define(slots=False, eq=False)
class Prioritized(Sampler):
    """Proportional prioritized replay (Schaul et al. 2016), stratified and with replacement."""

    alpha: float = attrs.field(default=0.6, **checked(check_number, "alpha", fixed=True))
    beta: float = attrs.field(default=0.4, **checked(check_number, "beta", 0, 1))
    epsilon: float = attrs.field(
        default=1e-6,
        **checked(check_number, "epsilon", fixed=True),
    )

    def draw(
        self, count: int, batch_size: int, rng: np.random.Generator, priorities: Priorities | None
    ) -> Draw:
        assert priorities is not None
        indices, masses = priorities.draw(batch_size, rng)
        return indices, importance_weights(masses, self.beta)

    def settings(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "epsilon": self.epsilon}

    def checkpoint_state(self) -> dict[str, Any]:
        return {"beta": self.beta}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        self.beta = state["beta"]


BUILT_IN_DRAWS = (Uniform.draw, Prioritized.draw)


def importance_weights(masses: Array, beta: float) -> Array:
    """`(N * probability) ** -beta` over its largest value. N and the total mass cancel."""
    weights: Array = ((masses.item(masses.argmin()) / masses) ** _operand(beta)).astype(np.float32)
    return weights


def generator_for(sampler: Sampler, seed: Any) -> Any:
    """For an integer seed, the uniform draw promises the frozen stream of `RandomState`."""
    if isinstance(seed, np.random.Generator):
        return seed
    seed = check_count("seed", seed, 0, 2**32 - 1)
    if type(sampler).draw is not Uniform.draw:
        return np.random.default_rng(seed)
    if not hasattr(_per_thread, "legacy"):
        _per_thread.legacy = np.random.RandomState(0)  # Far slower to build than to reseed.
    _per_thread.legacy.seed(seed)
    return _per_thread.legacy


def check_draw(draw: Any, count: int, batch_size: int) -> Draw:
    """Check and sort what a user's sampler gave."""
    if not isinstance(draw, tuple) or len(draw) != 2:
        raise invalid("sampler.draw", "a pair of indices and weights or None", describe(draw))
    name = "sampler.draw's indices"
    indices = check_shape(name, as_integers(name, draw[0]), (batch_size,))
    require(name, indices, (indices >= 0) & (indices < count), f"0 to {count - 1}")
    order = indices.argsort(kind="stable")
    if draw[1] is None:
        return indices[order], None
    name = "sampler.draw's weights"
    weights = check_shape(name, as_floats(name, draw[1]), (batch_size,))
    require(name, weights, (weights >= 0) & (weights < 3e38), "finite numbers, none below 0")
    return indices[order], weights[order].astype(np.float32)
