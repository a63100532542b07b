"""KataGo's rules for searching what noise proposes, then taking it out of the training target.

From Wu 2019, "Accelerating Self-Play Learning in Go". Both take the priors that the search used,
noise included, and ignore whatever stands at an unvisited action.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rlparts.root.legal import (
    LARGE,
    MAX_VISITS,
    LegalActions,
    as_roots,
    check_visits,
    extreme,
    sum_actions,
)
from rlparts.validation import Array, as_floats, check_number, check_shape, require

_MAX_PRIOR = 1.001  # Allows for rounding.


def forced_playouts(visits: Any, priors: Any, *, k: float = 2) -> Array:
    """Give the visits that each action is owed: simulate one first wherever `visits` is below.

    That is `sqrt(k * prior * total visits)`, and 0 for an unvisited action: `[A]` or `[B, A]`.
    """
    k = check_number("k", k, 0, LARGE)
    visits = as_roots("visits", visits)
    visits = check_visits(visits if visits.dtype == np.int64 else as_floats("visits", visits))
    priors = check_shape(
        "priors", as_floats("priors", priors), visits.shape, "It must match visits."
    )
    if extreme(priors) > _MAX_PRIOR:
        priors = _check_priors(priors, visits)
    owed: Array = np.multiply(visits > 0, k * sum_actions(visits), order="C")
    owed *= priors
    return np.sqrt(owed, out=owed)


def prune_visits(visits: Any, priors: Any, q_values: Any, *, c_puct: float) -> Array:
    """Take back the visits that PUCT would not have made, given the final `q_values`.

    The most visited action keeps all of its own; each other keeps as many as bring its PUCT score
    down to that one's. Q is from the root player's side. Shapes are `[A]` or `[B, A]`.
    """
    c_puct = check_number("c_puct", c_puct, 0, LARGE)
    visits = as_roots("visits", visits)
    visited = LegalActions(visits != 0, "visits", "visited")
    counts, bonus = visited.gather("visits", visits), visited.gather("priors", priors)
    if extreme(counts) > MAX_VISITS or extreme(bonus) > _MAX_PRIOR:
        _check_priors(visited.scatter(bonus), check_visits(visited.scatter(counts)))
    q_values = visited.gather("q_values", q_values)
    visited.require("q_values", q_values, np.isfinite(q_values), "finite numbers")

    bonus *= visited.spread(c_puct * (visited.reduce(np.add, counts) + 0.01) ** 0.5)
    offsets = np.arange(0, visits.size, visits.shape[-1]) if visits.ndim > 1 else 0
    best = visited.index.searchsorted(offsets + visits.argmax(-1).reshape(np.shape(offsets)))
    with np.errstate(all="ignore"):  # Infinities are clipped, and gaps of 0 are not used.
        gaps = visited.spread(q_values[best] + bonus[best] / (1 + counts[best])) - q_values
        wanted = np.ceil(np.maximum(bonus / gaps - 1, 0))
    kept = np.where(gaps > 0, np.minimum(wanted, counts), counts)
    kept[best] = counts[best]
    return visited.scatter(kept)


def _check_priors(priors: Array, visits: Array) -> Array:
    priors = np.where(visits > 0, priors, 0)
    require("priors", priors, (priors >= 0) & (priors <= _MAX_PRIOR), "probabilities from 0 to 1")
    return priors
