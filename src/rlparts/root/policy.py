"""Turns logits and visit counts into probabilities."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rlparts.root.legal import (
    LARGE,
    SMALL,
    LegalActions,
    as_roots,
    check_visits,
    extreme,
    sum_actions,
)
from rlparts.validation import Array, check_number


def masked_softmax(logits: Any, legal_mask: Any, temperature: float = 1) -> Array:
    """Give the softmax of `logits / temperature` over the legal actions: `[A]` or `[B, A]`.

    A legal logit of -inf gets 0. Temperature 0 splits evenly among the largest.
    """
    temperature = check_number("temperature", temperature)
    legal = LegalActions(legal_mask)
    return legal.scatter(legal.softmax("logits", legal.gather("logits", logits), temperature))


def visit_policy(visits: Any, temperature: float = 1) -> Array:
    """Give probabilities in proportion to `visits ** (1 / temperature)`: `[A]` or `[B, A]`.

    An unvisited action gets exactly 0. Temperature 0 splits evenly among the most visited.
    """
    temperature = check_number("temperature", temperature)
    visits = as_roots("visits", visits)
    # Gathering pays only in a batch, and NumPy takes these three powers faster still.
    if temperature in (0.5, 1, 2) or (visits.ndim == 1 and temperature):
        weights: Array = visits.astype(np.float64, order="C")
        if extreme(weights) < LARGE ** min(temperature, 1):
            if temperature != 1:
                weights **= 1 / temperature
            totals = sum_actions(weights)
            if (totals if visits.ndim == 1 else totals.min(initial=1)) > SMALL:
                weights /= totals
                return weights
    visited = LegalActions(visits != 0, "visits", "visited")
    weights = visited.gather("visits", visits)
    if extreme(weights) == np.inf:
        check_visits(visited.scatter(weights), sys.float_info.max)
    weights /= visited.spread(visited.reduce(np.maximum, weights))  # So no power overflows.
    weights **= 1 / temperature if temperature else np.inf
    return visited.scatter(visited.normalize("visits", weights))
