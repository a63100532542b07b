"""Training targets: λ-returns, and values as distributions over bins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rlparts.validation import (
    Array,
    as_array,
    as_mask,
    check_choice,
    check_count,
    check_number,
    check_shape,
    checked,
    describe,
    invalid,
    require,
)

MAX_BINS = 2**20
_WIDE = 128  # From this many sequences on, a loop over time is quicker than doubling.
_FLOAT32_STEPS = 128  # Products of more discounts lose too many digits in float32.
_MUZERO_SLOPE = 0.001
_SUM_TOLERANCE = 0.02  # A softmax in bfloat16 misses 1 by up to 0.01.


def lambda_returns(
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_values: ArrayLike,
    *,
    n: int | None = None,
    lam: ArrayLike = 1,
    mask: ArrayLike | None = None,
    cut: ArrayLike | None = None,
    axis: int | None = None,
) -> Array:
    """Return the λ-return of every step, looking at most `n` steps ahead.

        G[t] = r[t] + d[t] * ((1 - lam[t]) * v[t] + lam[t] * G[t + 1])

    The sum stops with `r[t] + d[t] * v[t]` at the n-th step, at the last step, at the last one
    before padding, and where `cut` is true. GAE is the result less the values of the steps' own
    observations.

    Args:
        rewards: `[..., T]`, with time along `axis`.
        discounts: `[..., T]`, or one number for all steps, from -1 to 1. A discount of 0 ends an
            episode, and a negative one hands the move to the opponent.
        next_values: `[..., T]`, the value of each step's `next_obs`. It may be NaN where the
            discount is 0.
        n: The most rewards in one return. None sets no limit.
        lam: λ, from 0 (one-step targets) to 1 (n-step returns): `[..., T]`, or one number.
        mask: `[..., T]`, false at padding. Any input may be NaN there.
        cut: `[..., T]`, true where an episode was truncated.
        axis: The time axis of all of these. None means the last. For `[T, 1]` or `[B, T, 1]`
            it must be named: -2, or -1 if the sequences are one step long.

    Returns:
        `[..., T]` returns, 0 where `mask` is false. They are float32 if the arrays of floats that
        were given are all float32 or narrower, and float64 otherwise.

    Raises:
        ValidationError: The shapes differ, an argument is out of its range, a reward or value
            that counts is not finite, or `axis` is left out for a shape such as `[T, 1]`.
    """
    rewards = as_array("rewards", rewards)
    discounts = as_array("discounts", discounts)
    if not rewards.ndim:
        raise invalid("rewards", "an array with a time axis", describe(rewards.item()))
    shape = rewards.shape
    remedy = "It must match `rewards`."
    next_values = check_shape("next_values", as_array("next_values", next_values), shape, remedy)
    if discounts.ndim:
        check_shape("discounts", discounts, shape, remedy)
    lams = as_array("lam", lam)
    dtype = _result_dtype(rewards, discounts, next_values, lams)
    if axis is None and shape[-1] == 1 and rewards.size > 1:  # As a value head gives it.
        remedy = "Drop the last axis, or pass axis=-1 if the sequences are one step long."
        raise invalid("axis", f"the time axis of shape {shape}", "none", remedy)
    axis = -1 if axis is None else check_count("axis", axis, -len(shape), len(shape) - 1)
    length = shape[axis]
    n = length if n is None else check_count("n", n)

    if mask is not None:
        mask = as_mask("mask", mask, shape)
        rewards = np.where(mask, rewards, 0)
        discounts = np.where(mask, discounts, 0)
    require("rewards", rewards, np.isfinite(rewards), "finite numbers")
    if not (discounts.min(initial=0) >= -1 and discounts.max(initial=0) <= 1):  # Builds no array.
        require("discounts", discounts, (discounts >= -1) & (discounts <= 1), "from -1 to 1")
    if not np.isfinite(next_values).all():
        next_values = np.where(discounts == 0, 0, next_values)
        require("next_values", next_values, np.isfinite(next_values), "finite numbers")

    # From here on time comes first, and G[t] = offset[t] + slope[t] * G[t + 1].
    if not discounts.ndim:
        discounts = np.full(shape, discounts)
    precision = dtype if min(n, length) <= _FLOAT32_STEPS else np.float64
    r, d, v = (
        array.swapaxes(axis, 0).astype(precision, order="C", copy=False)
        for array in (rewards, discounts, next_values)
    )
    if lams.ndim:
        lams = np.where(discounts == 0, 0, check_shape("lam", lams, shape, remedy))
        require("lam", lams, (lams >= 0) & (lams <= 1), "from 0 to 1")
        slope = d * lams.swapaxes(axis, 0).astype(precision)
    else:
        slope = d * check_number("lam", lam, 0, 1)
    slope[-1:] = 0
    if cut is not None:
        slope[as_mask("cut", cut, shape).swapaxes(axis, 0)] = 0
    if mask is not None:
        before_padding = ~mask.swapaxes(axis, 0)[1:]
        slope[:-1][before_padding] = 0
    offset = d - slope
    offset *= v
    offset += r
    if n < length:
        returns = _look_ahead(r + d * v, offset, slope, n - 1)
    else:
        returns = _look_to_the_end(offset, slope)
    return returns.swapaxes(0, axis).astype(dtype, order="C", copy=False)


def _look_to_the_end(offset: Array, slope: Array) -> Array:
    """Solve for `[T, ...]` returns. Both arguments are overwritten."""
    if offset.size >= _WIDE * len(offset):
        for t in reversed(range(len(offset) - 1)):
            offset[t] += slope[t] * offset[t + 1]
    else:
        for bit in range((len(offset) - 1).bit_length()):
            _double(offset, slope, 1 << bit)
    return offset


def _look_ahead(returns: Array, offset: Array, slope: Array, steps: int) -> Array:
    """Lengthen `[T, ...]` returns by `steps`, one span for each bit. All three are overwritten."""
    for bit in range(steps.bit_length()):
        span = 1 << bit
        if bit:
            _double(offset, slope, span // 2)
        if steps & span:
            returns[:-span] = offset[:-span] + slope[:-span] * returns[span:]
            returns[-span:] = offset[-span:]
    return returns


def _double(offset: Array, slope: Array, span: int) -> None:
    """Turn the map from G[t + span] to G[t] into the one from G[t + 2 * span], in place."""
    offset[:-span] += slope[:-span] * offset[span:]
    slope[:-span] = slope[:-span] * slope[span:]


def _result_dtype(*arrays: Array) -> DTypeLike:
    """As in NumPy's arithmetic, one number does not widen an array."""
    sizes = [array.itemsize for array in arrays if array.dtype.kind == "f" and array.ndim]
    return np.float32 if max(sizes, default=8) <= 4 else np.float64


def _muzero(x: Array) -> Array:
    squashed: Array = np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + _MUZERO_SLOPE * x
    return squashed


def _muzero_inverse(y: Array) -> Array:
    # s = sqrt(|x| + 1) - 1 solves slope * s**2 + b * s = |y|. This form of the root cannot cancel.
    b = 1 + 2 * _MUZERO_SLOPE
    s = 2 * abs(y) / (b + np.sqrt(b * b + 4 * _MUZERO_SLOPE * abs(y)))
    x: Array = np.sign(y) * s * (s + 2)
    return x


# Each transform, and its inverse.
_TRANSFORMS: dict[str | None, tuple[Callable[[Array], Array], ...]] = {
    None: (lambda x: x, lambda y: y),
    "muzero": (_muzero, _muzero_inverse),
    "symlog": (lambda x: np.sign(x) * np.log1p(abs(x)), lambda y: np.sign(y) * np.expm1(abs(y))),
}
_TRANSFORMS["symexp"] = _TRANSFORMS["symlog"][0], lambda y: y  # Its support is not squashed.


@attrs.frozen
class TwoHot:
    """Writes a number as weights on its two nearest bins, for a value or reward head.

    The bins lie evenly from `low` to `high`, after `transform`. So MuZero's head is
    `TwoHot(-300, 300, 601, "muzero")`, which holds values up to about 58,700.

    Args:
        low: The first bin.
        high: The last bin.
        bins: The number of bins, from 2 to 2**20.
        transform: None, "muzero" for `sign(x) * (sqrt(|x| + 1) - 1) + 0.001 * x`, or "symlog" for
            `sign(x) * ln(|x| + 1)`, as in TD-MPC2. DreamerV3's "symexp" has the bins of "symlog",
            but splits and averages raw values.

    Raises:
        ValidationError: An argument is out of its range, or `high` is not above `low`.
    """

    low: float = attrs.field(**checked(check_number, "low", -1e300, 1e300))
    high: float = attrs.field(**checked(check_number, "high", -1e300, 1e300))
    bins: int = attrs.field(**checked(check_count, "bins", 2, MAX_BINS))
    transform: Literal["muzero", "symlog", "symexp"] | None = None

    def __attrs_post_init__(self) -> None:
        if self.high <= self.low:
            raise invalid("high", f"a number above low={self.low}", str(self.high))
        if self.transform is not None:
            check_choice("transform", self.transform, ("muzero", "symlog", "symexp"))
        if self.transform == "symexp":  # Beyond this, a bin is too large for a float.
            check_number("low and high", max(-self.low, self.high), 0, 700)

    @property
    def support(self) -> Array:
        """`[bins]`: where the bins lie, after `transform`. Under "symexp", as raw values."""
        even = np.linspace(self.low, self.high, self.bins)
        return _TRANSFORMS["symlog"][1](even) if self.transform == "symexp" else even

    def encode(self, values: ArrayLike) -> Array:
        """Split each value between two neighbouring bins, so that their weighted mean is the value.

        Args:
            values: `[...]`. Those beyond the ends go to the end bins.

        Returns:
            `[..., bins]` probabilities: float32 for an array of float32 or narrower floats, and
            float64 otherwise.

        Raises:
            ValidationError: A value is NaN, or is not a number.
        """
        values = as_array("values", values)
        require("values", values, values == values, "numbers other than NaN")
        squash, _ = _TRANSFORMS[self.transform]
        raw = values.astype(np.float64).ravel()
        inside = squash(raw).clip(self.low, self.high)
        last = self.bins - 1
        position = np.minimum((inside - self.low) * last / (self.high - self.low), last)
        lower = np.minimum(position.astype(np.intp), last - 1)
        upper_share = position - lower
        if self.transform == "symexp":
            below, above = self.support[[lower, lower + 1]]
            upper_share = (raw.clip(below, above) - below) / (above - below)
        probabilities = np.zeros(values.size * self.bins, _result_dtype(values))
        lower += np.arange(0, probabilities.size, self.bins)
        probabilities[lower] = 1 - upper_share
        probabilities[lower + 1] = upper_share
        return probabilities.reshape(*values.shape, self.bins)

    def decode(self, probabilities: ArrayLike) -> Array:
        """Return the mean bin of each distribution, with `transform` undone.

        Args:
            probabilities: `[..., bins]`, such as the softmax of a head's logits.

        Returns:
            `[...]` values: float32 for float32 or narrower floats, and float64 otherwise.

        Raises:
            ValidationError: The last axis is not `bins` long, an entry is negative or NaN, or a
                distribution's sum misses 1 by more than 0.02. Those are most likely logits.
        """
        name = "probabilities"
        remedy = "If these are logits, take their softmax first."
        probabilities = as_array(name, probabilities)
        check_shape(name, probabilities, (*probabilities.shape[:-1], self.bins))
        if not probabilities.min(initial=0) >= 0:
            require(name, probabilities, probabilities >= 0, "numbers of at least 0", remedy)
        weights = probabilities.astype(np.float64, copy=False)
        totals = weights.sum(-1)
        require(name, totals, abs(totals - 1) <= _SUM_TOLERANCE, "a sum of 1", remedy)
        _, unsquash = _TRANSFORMS[self.transform]
        values = unsquash(weights @ self.support / totals)
        return values.astype(_result_dtype(probabilities), copy=False)
