"""Turns logits and visit counts into probabilities."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.legal import (
    LARGE,
    SMALL,
    Floats,
    LegalActions,
    as_roots,
    check_per_root,
    check_visits,
    largest_or_inf,
    sum_actions,
)
from rlparts.validation import as_array, as_mask

_FEW_ACTIONS = 64  # For an array up to this size, and any list, plain Python is quicker than NumPy.


def masked_softmax(
    logits: ArrayLike, legal_mask: ArrayLike | None = None, temperature: ArrayLike = 1
) -> Floats:
    """Return the softmax of `logits / temperature` over the legal actions.

    Args:
        logits: `[A]` or `[B, A]`. A legal logit of -inf gets a probability of 0.
        legal_mask: In the same shape. If it is left out, every action is legal.
        temperature: 0 or more: a number, or `[B]`. At 0 the largest logits share evenly.

    Returns:
        Probabilities in the shape of `logits`, exactly 0 at illegal actions.

    Raises:
        ValidationError: A legal logit is NaN or +inf, or a root has no finite legal logit.
    """
    mask = None if legal_mask is None else as_mask("legal_mask", legal_mask)
    if type(temperature) in (int, float) and temperature == 1:
        probabilities = _softmax_of_few(logits, mask)
        if probabilities is not None:
            return probabilities
    legal = LegalActions(np.ones(as_roots("logits", logits).shape, bool) if mask is None else mask)
    temperature = check_per_root("temperature", temperature, legal.shape[:-1])
    return legal.scatter(legal.softmax("logits", legal.gather("logits", logits), temperature))


def _softmax_of_few(logits: Any, mask: Any) -> Floats | None:
    """Serve a search that expands one small node at a time. Returns None for all else."""
    if type(logits) is not list or set(map(type, logits)) != {float}:
        logits = as_array("logits", logits)
        if logits.ndim != 1 or not 0 < len(logits) <= _FEW_ACTIONS or logits.dtype.kind != "f":
            return None
        logits = logits.tolist()
    if mask is not None:
        if mask.shape != (len(logits),):
            return None
        logits = [x if legal else -math.inf for x, legal in zip(logits, mask.tolist(), strict=True)]
    top, exp = max(logits), math.exp
    weights = [exp(logit - top) for logit in logits]
    total = sum(weights)
    return None if math.isnan(total) else np.array([weight / total for weight in weights])


def visit_policy(visits: ArrayLike, temperature: ArrayLike = 1) -> Floats:
    """Return probabilities in proportion to `visits ** (1 / temperature)`.

    Args:
        visits: `[A]` or `[B, A]`. They may be fractional.
        temperature: 0 or more: a number, or `[B]`. At 0 the most visited actions share evenly.

    Returns:
        Probabilities in the shape of `visits`, exactly 0 at unvisited actions.

    Raises:
        ValidationError: A count is negative or not finite, or a root has no visits.
    """
    visits = as_roots("visits", visits)
    heat = check_per_root("temperature", temperature, visits.shape[:-1])
    # Gathering pays only in a batch, and NumPy takes these three powers faster still.
    if isinstance(heat, float) and (heat in (0.5, 1, 2) or (visits.ndim == 1 and heat)):
        weights: Floats = visits.astype(np.float64, order="C")
        if largest_or_inf(weights) < LARGE ** min(heat, 1):
            if heat != 1:
                weights **= 1 / heat
            totals = sum_actions(weights)
            if (totals if visits.ndim == 1 else totals.min(initial=1)) > SMALL:
                weights /= totals
                return weights
    visited = LegalActions(visits != 0, "visits", "visited")
    weights = visited.gather("visits", visits)
    if largest_or_inf(weights) == np.inf:
        check_visits(visited.scatter(weights), sys.float_info.max)
    weights /= visited.spread(visited.reduce(np.maximum, weights))  # So no power overflows.
    with np.errstate(divide="ignore", over="ignore"):
        power = np.divide(1, abs(visited.spread(heat)))
    weights **= power
    return visited.scatter(visited.normalize("visits", weights))
