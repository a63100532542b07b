"""The one way to compute over legal actions: gather them, work on that, scatter the result.

A stands for actions, B for any leading axes, and L for the legal actions of all roots, end to
end. Illegal entries are never gathered, so they can neither reach a result nor raise a warning.
"""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlparts.validation import (
    Array,
    as_array,
    as_floats,
    as_mask,
    check_number,
    check_shape,
    invalid,
    require,
)

Floats = NDArray[np.float64]

SMALL, LARGE = 1e-100, 1e100  # Between these, no sum, square or ratio leaves float64's range.
BOUNDED = "finite numbers, at most 1e+100 in size"
MAX_VISITS = 1e12  # Their sum must fit an int64.
_FLOAT, _BITS = np.dtype(np.float64), np.dtype(np.uint64)
_ONE_START = np.zeros(1, np.intp)
_sum_from = np.add.reduceat


def largest_or_inf(values: Array) -> float:
    """Return the largest of 8-byte `values`, or infinity if one is NaN or has a minus sign."""
    # Read as unsigned integers, those sort above all other floats, so one pass finds them too.
    value: float = values.item(values.view(_BITS).argmax()) if values.size else 1.0
    return value if value > 0 or (value == 0 and math.copysign(1, value) > 0) else math.inf


def as_roots(name: str, value: ArrayLike) -> Array:
    """Accept real numbers of shape `[A]` or `[B, A]`."""
    array = as_array(name, value)
    if not array.ndim or not array.shape[-1]:
        raise invalid(name, "a last axis of one or more actions", f"shape {array.shape}")
    return array


def check_per_root(
    name: str, value: ArrayLike, batch: tuple[int, ...], most: float = math.inf
) -> float | Floats:
    """Accept a finite number from 0 to `most`, or one for each root, which comes back flat."""
    if not isinstance(value, (list, tuple)) and not getattr(value, "ndim", 0):
        return check_number(name, value, 0, most)
    array = as_floats(name, value)
    if array.shape not in (batch, (*batch, 1)):
        raise invalid(name, f"a number, or one for each root: {batch}", f"shape {array.shape}")
    array = array.reshape(batch)
    ok = (array >= 0) & (array <= most) & np.isfinite(array)
    require(name, array, ok, f"finite numbers in [0, {most}]")
    return array.ravel() if batch else array.item()


def sum_actions(values: Array) -> Any:
    """Sum `[A]` to a plain number, or `[B, A]` to `[B, 1]`, in half the time of `sum`."""
    if values.ndim == 1:
        return _sum_from(values, _ONE_START).item()
    return np.einsum("...a->...", values)[..., None]


def check_visits(visits: Array, most: float = MAX_VISITS) -> Array:
    """Accept int64 or float64 visit counts. They may be fractional, as weighted visits are."""
    if largest_or_inf(visits) > most:
        require("visits", visits, (visits >= 0) & (visits <= most), f"counts from 0 to {most:.3g}")
    return visits


def mix_one_root(priors: Array, noise: Array, mask: Array, epsilon: float) -> Array | None:
    """Mix one ordinary root to the same bits as `LegalActions`, a sixth sooner for its fewer calls.

    Returns None for anything else, errors included.
    """
    shape = mask.shape
    if len(shape) != 1 or priors.shape != shape or noise.shape != shape or not SMALL < epsilon < 1:
        return None
    index = mask.nonzero()[0]
    priors, noise = priors[index], noise[index]
    if priors.dtype is not _FLOAT or noise.dtype is not _FLOAT:
        priors, noise = priors.astype(_FLOAT), noise.astype(_FLOAT)
    if not (
        index.size
        and SMALL < priors.item(priors.view(_BITS).argmax()) < LARGE
        and SMALL < noise.item(noise.view(_BITS).argmax()) < LARGE
    ):
        return None
    priors /= _sum_from(priors, _ONE_START).item() / (1 - epsilon)
    noise /= _sum_from(noise, _ONE_START).item() / epsilon
    priors += noise
    mixed = np.zeros(shape)
    mixed[index] = priors
    return mixed


@attrs.define(init=False, eq=False)
class LegalActions:
    """Where a mask `[B, A]` is true. A value for each root is a plain number if there is no B."""

    name: str
    shape: tuple[int, ...]
    single: bool
    index: Array  # [L], into the flattened mask.
    starts: Array  # Where each root begins in L.
    counts: Any

    def __init__(self, mask: ArrayLike, name: str = "legal_mask", kind: str = "legal") -> None:
        mask = as_mask(name, mask)
        self.name, self.shape = name, mask.shape
        self.single = mask.ndim == 1
        if self.single:
            self.index = mask.nonzero()[0]
            self.starts = _ONE_START
            self.counts = fewest = len(self.index)
        else:
            self.index = as_roots(name, mask).ravel().nonzero()[0]
            edges = self.index.searchsorted(np.arange(0, mask.size + 1, mask.shape[-1]))
            self.starts = edges[:-1]
            self.counts = edges[1:] - self.starts
            fewest = self.counts.min(initial=1)
        if not fewest:
            self.require_roots(name, self.counts > 0, f"at least one {kind} action", "none")

    def gather(self, name: str, values: ArrayLike) -> Array:
        """Copy the legal entries of `[B, A]` into a float64 `[L]`."""
        array = as_array(name, values)
        if array.shape != self.shape:
            check_shape(name, array, self.shape, f"It must match {self.name}.")
        return array.take(self.index).astype(_FLOAT, copy=False)

    def scatter(self, values: Array) -> Array:
        """Lay `[L]` out as a new `[B, A]`, with zeros at illegal actions."""
        result = np.zeros(self.shape)
        result.ravel()[self.index] = values
        return result

    def reduce(self, operation: np.ufunc, values: Array) -> Any:
        """Reduce `[L]` to a value for each root."""
        result = operation.reduceat(values, self.starts)
        return result.item() if self.single else result

    def spread(self, per_root: Any) -> Any:
        """Give each root's value, or one number, to the legal actions: for use with `[L]`."""
        shared = self.single or isinstance(per_root, float)
        return per_root if shared else per_root.repeat(self.counts)

    def require(self, name: str, values: Array, ok: Array, expected: str) -> None:
        """Refuse `[L]` unless it is `ok` everywhere, naming the fault's index in `[B, A]`."""
        if not ok.all():
            require(name, self.scatter(values), self.scatter(~ok) == 0, expected)

    def require_roots(self, name: str, ok: Any, expected: str, got: str, remedy: str = "") -> None:
        """Refuse unless every root is `ok`, naming the first row that is not."""
        if not (ok if self.single else ok.all()):
            row = ", ".join(map(str, np.unravel_index(np.argmin(ok), self.shape[:-1])))
            raise invalid(name, expected, f"{got} in row {row}" if row else got, remedy)

    def normalize(
        self, name: str, weights: Array, share: float = 1.0, zero_mass_ok: bool = False
    ) -> Array:
        """Scale `[L]` in place to sum to `share` at each root. Accepted zeros become uniform."""
        totals = self.reduce(np.add, weights) if largest_or_inf(weights) < LARGE else None
        if totals is None or (totals if self.single else totals.min(initial=1)) < SMALL:
            self._rescale(name, weights, zero_mass_ok or not share)
            totals = self.reduce(np.add, weights)
        if share > SMALL:
            weights /= self.spread(totals / share)
        else:  # Dividing by this share could overflow.
            weights /= self.spread(totals)
            weights *= share
        return weights

    def _rescale(self, name: str, weights: Array, zero_mass_ok: bool) -> None:
        """Check the weights, and bring each root's largest near 1 by an exact power of two."""
        ok = (weights >= 0) & (weights < math.inf)
        self.require(name, weights, ok, "finite numbers, none negative")
        peaks = self.reduce(np.maximum, weights)
        if not zero_mass_ok:
            remedy = 'A RootNoiseMixer with on_zero_mass="uniform" treats that as uniform.'
            self.require_roots(name, peaks > 0, "weight on a legal action", "only zeros", remedy)
        np.ldexp(weights, self.spread(-np.frexp(peaks)[1]), out=weights)
        weights += self.spread(np.where(peaks == 0, 1.0, 0.0))

    def center(self, name: str, logits: Array) -> Array:
        """Check `[L]` logits, and shift them in place so that each root's largest is 0."""
        peaks = self.reduce(np.maximum, logits)
        if not (math.isfinite(peaks) if self.single else np.isfinite(peaks).all()):
            self.require(name, logits, logits < math.inf, "finite numbers or -inf")
            self.require_roots(name, peaks > -math.inf, "a finite legal logit", "only -inf")
        with np.errstate(over="ignore"):  # A gap too wide for a float is as good as infinite.
            logits -= self.spread(peaks)
        return logits

    def softmax(self, name: str, logits: Array, temperature: float | Floats = 1.0) -> Array:
        """Turn `[L]` logits into probabilities, in place. Temperature 0 shares among the top."""
        if isinstance(temperature, float) and temperature == 1:
            self.center(name, logits)
        else:
            temperature = abs(self.spread(temperature))
            divisor = np.where(temperature > 1, 2, 1)  # Halved, even the widest gap is finite.
            logits /= divisor
            self.center(name, logits)
            with np.errstate(all="ignore"):
                logits /= temperature / divisor
            np.fmin(logits, 0, out=logits)  # At temperature 0, the top ones are 0 / 0.
        return self.normalize(name, np.exp(logits, out=logits))
