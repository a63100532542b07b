"""KataGo's rules for searching what noise proposes, then taking it out of the training target.

From Wu 2019, "Accelerating Self-Play Learning in Go". Both take the priors that the search used,
noise included, and ignore whatever stands at an unvisited action.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.legal import (
    LARGE,
    MAX_VISITS,
    Floats,
    LegalActions,
    as_roots,
    check_per_root,
    check_visits,
    largest_or_inf,
    sum_actions,
)
from rlparts.validation import Array, as_floats, check_number, check_shape, require

_MAX_PRIOR = 1.001  # Allows for rounding.


def forced_playouts(visits: ArrayLike, priors: ArrayLike, *, k: float = 2) -> Floats:
    """Return the visits that each action is owed: `sqrt(k * prior * total visits)`.

    Simulate an action before any other while its `visits` are below this.

    Args:
        visits: The root's counts so far, `[A]` or `[B, A]`. They may be fractional.
        priors: The probabilities that the search uses, noise included, in the same shape.
        k: How strongly to force. KataGo uses 2.

    Returns:
        Counts in the shape of `visits`, and 0 for an unvisited action.

    Raises:
        ValidationError: A count is outside [0, 1e12], or a visited action's prior outside [0, 1].
    """
    k = check_number("k", k, 0, LARGE)
    visits = as_roots("visits", visits)
    visits = check_visits(visits if visits.dtype == np.int64 else as_floats("visits", visits))
    priors = as_floats("priors", priors)
    check_shape("priors", priors, visits.shape, "It must match visits.")
    if largest_or_inf(priors) > _MAX_PRIOR:
        priors = _check_priors(priors, visits)
    owed: Floats = squared_owed_visits(np.ascontiguousarray(priors), sum_actions(visits), k)
    owed *= visits > 0
    return np.sqrt(owed, out=owed)


# The search compiles these two for single numbers. If one changes, see search/kernels.py.


def squared_owed_visits(prior: Any, total_visits: Any, k: float) -> Any:
    return k * total_visits * prior


def exploration(node_visits: Any, c: float, base: float) -> Any:
    """Return PUCT's exploration constant, which grows slowly with a node's visits."""
    return c + np.log((node_visits + base + 1) / base)


def prune_visits(
    visits: ArrayLike, priors: ArrayLike, q_values: ArrayLike, *, c_puct: ArrayLike
) -> Floats:
    """Take back the visits that PUCT would not have made, given the final `q_values`.

    The best action is the one with the greatest `N + 2 * P`, and in a tie the greatest score
    `S = Q + E * P / (1 + N)`, where `E = c_puct * sqrt(total visits + 0.01)`. It keeps all of its
    visits. Each other action keeps `ceil(E * P / (S - Q) - 1)`, between 0 and its own N, or all
    of them if its Q is at least the best action's S.

    Args:
        visits: The root's final counts N, `[A]` or `[B, A]`.
        priors: The probabilities P that the search used, noise included, in the same shape.
        q_values: Each action's mean return Q for the root's player, in the same shape.
        c_puct: The search's exploration constant: a number, or `[B]`.

    Returns:
        The counts to train on, in the shape of `visits`.

    Raises:
        ValidationError: As for `forced_playouts`; a root has no visits; a visited action's Q is
            not finite.
    """
    visits = as_roots("visits", visits)
    c_puct = check_per_root("c_puct", c_puct, visits.shape[:-1], LARGE)
    visited = LegalActions(visits != 0, "visits", "visited")
    counts, priors = visited.gather("visits", visits), visited.gather("priors", priors)
    if largest_or_inf(counts) > MAX_VISITS or largest_or_inf(priors) > _MAX_PRIOR:
        _check_priors(visited.scatter(priors), check_visits(visited.scatter(counts)))
    q_values = visited.gather("q_values", q_values)
    visited.require("q_values", q_values, np.isfinite(q_values), "finite numbers")

    bonus = priors * visited.spread(c_puct * (visited.reduce(np.add, counts) + 0.01) ** 0.5)
    standing = counts + 2 * priors
    leaders = (standing == visited.spread(visited.reduce(np.maximum, standing))).nonzero()[0]
    scores = q_values[leaders] + bonus[leaders] / (1 + counts[leaders])
    best_scores = np.maximum.reduceat(scores, leaders.searchsorted(visited.starts))
    best_scores = best_scores.repeat(visited.counts)
    with np.errstate(all="ignore"):  # Infinities are clipped, and gaps of 0 are not used.
        gaps = best_scores - q_values
        wanted = np.ceil(np.maximum(bonus / gaps - 1, 0))
    kept = np.where(gaps > 0, np.minimum(wanted, counts), counts)
    best = leaders[scores == best_scores[leaders]]
    kept[best] = counts[best]
    return visited.scatter(kept)


def _check_priors(priors: Array, visits: Array) -> Array:
    priors = np.where(visits > 0, priors, 0)
    require("priors", priors, (priors >= 0) & (priors <= _MAX_PRIOR), "probabilities from 0 to 1")
    return priors
