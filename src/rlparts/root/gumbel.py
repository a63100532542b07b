"""Gumbel top-k with sequential halving.

From Danihelka et al. 2022, "Policy improvement by planning with Gumbel". M stands for the
candidates, the actions that the search may visit.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.randomness import Seed, to_generator
from rlparts.root.legal import (
    BOUNDED,
    LARGE,
    MAX_VISITS,
    Floats,
    LegalActions,
    check_per_root,
    check_visits,
    largest_or_inf,
)
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    Shape,
    as_array,
    as_floats,
    check_count,
    check_number,
    check_shape,
    require,
)

MAX_SIMULATIONS = 10**7
LEAST_PRIOR = 1e-300  # So that the priors of the visited actions never sum to 0.
_LEAST_LOGIT = -1e300  # Keeps a legal action with a logit of -inf ahead of the illegal ones.
_RESTART = "Visit only what next_action gives, starting from zero visits."


# The search compiles these three for single numbers. If one changes, see search/kernels.py.


def halving_round(candidates: int, simulations: int, done: int) -> tuple[int, int]:
    """After `done` simulations: the visits that the next one's action has, and the actions left."""
    phases, due = math.ceil(math.log2(max(candidates, 2))), 0
    while True:
        rounds = max(1, simulations // (phases * candidates))
        if done < candidates * rounds:
            return due + done // candidates, candidates
        done -= candidates * rounds
        due += rounds
        candidates = max(2, candidates // 2)


def unvisited_q(value: Any, weighted_q: Any, weight: Any, visits: Any) -> Any:
    """Mix a node's value with the mean Q of its visited actions, weighted by their priors."""
    mean = weighted_q / np.maximum(weight, LEAST_PRIOR)
    return mean + (value - mean) / (visits + 1)


def logits_per_q(span: Any, most_visits: Any, c_visit: float, c_scale: float) -> Any:
    """Return the factor that rescales a node's Q, of which the range is `span`, into logits."""
    return (c_visit + most_visits) * c_scale / np.maximum(span, 1e-8)


@lru_cache(maxsize=256)
def halving_schedule(candidates: int, simulations: int) -> Array:
    """Return, for each simulation, the visits that its action must have had before it."""
    return np.array([halving_round(candidates, simulations, k)[0] for k in range(simulations)])


@lru_cache(maxsize=8)
def _all_actions(shape: Shape) -> LegalActions:
    return LegalActions(np.ones(shape, bool))


def draw_candidates(
    legal: LegalActions,
    logits: Floats,
    gumbel: ArrayLike | None,
    rng: np.random.Generator,
    max_considered: int,
    gumbel_scale: float,
) -> tuple[Array, Floats]:
    """Sample from the `[L]` logits without replacement, with `gumbel` as the noise if given.

    Returns:
        The `[B, M]` candidates, as ascending indices into the flattened `[B, A]`, and their noise
        plus logit. Illegal actions, with -inf, pad a root that has too few.
    """
    if gumbel is None:
        noise = rng.gumbel(size=len(logits))
    else:
        noise = legal.gather("gumbel", gumbel)
        legal.require("gumbel", noise, abs(noise) <= LARGE, BOUNDED)
    scores = np.full(legal.shape, -math.inf)
    scores.ravel()[legal.index] = np.maximum(logits, _LEAST_LOGIT) + gumbel_scale * noise
    if max_considered >= legal.shape[-1]:
        return np.arange(scores.size).reshape(scores.shape), scores
    index = _top_indices(scores, max_considered)
    return index, scores.take(index)


def _top_indices(scores: Floats, count: int) -> Array:
    """Return where each root's `count` greatest scores are. A tie goes to the lower action."""
    cutoff = np.partition(scores, -count)[..., -count, None]
    above, level = scores > cutoff, scores == cutoff
    room = count - above.sum(-1, keepdims=True)
    index = np.flatnonzero(above | (level & (level.cumsum(-1) <= room)))
    return index.reshape(*scores.shape[:-1], count)


def temper(scores: Floats, logits: Floats, temperature: ArrayLike) -> Floats:
    """Multiply the noise in `[B, M]` scores, which are noise plus `logits`, by `temperature`."""
    batch = scores.shape[:-1]
    heat = check_per_root("temperature", temperature, batch, LARGE)
    heat = heat if isinstance(heat, float) else heat.reshape(*batch, 1)
    noise = np.where(scores > -math.inf, scores - np.maximum(logits, _LEAST_LOGIT), 0)
    tempered: Floats = scores + (heat - 1) * noise
    return tempered


def q_gains(
    listed: LegalActions,
    priors: Floats,
    visits: Floats,
    q_values: Floats,
    values: Floats | float,
    actions: int,
    c_visit: float,
    c_scale: float,
) -> Floats:
    """Return the `[L]` logits that Q adds to each action, less what it adds to an unvisited one.

    Args:
        listed: The actions to score. Unvisited ones can be left out.
        priors, visits, q_values: `[L]`. Priors are at least `LEAST_PRIOR`, and Q is finite.
        values: The network's value of each root.
        actions: How many actions a root has, listed or not.
        c_visit, c_scale: As for `GumbelRoot`.
    """
    visited = np.sign(visits)
    weights = priors * visited
    sums = [listed.reduce(np.add, each) for each in (weights * q_values, weights, visits)]
    gains: Floats = q_values - listed.spread(unvisited_q(values, *sums))
    gains *= visited
    high, low = listed.reduce(np.maximum, gains), listed.reduce(np.minimum, gains)
    # The gain of 0 widens the range wherever an action is not listed.
    span = np.where(listed.counts < actions, np.maximum(high, 0) - np.minimum(low, 0), high - low)
    gains *= listed.spread(logits_per_q(span, listed.reduce(np.maximum, visits), c_visit, c_scale))
    return gains


@attrs.define(init=False, eq=False, repr=False, slots=False)
class GumbelRoot(Subclassable):
    """Steers one search of your own, at one root or a batch, by sequential halving.

    The tree and its statistics stay yours. Each method takes the root's `visits` and mean
    `q_values`, both `[A]` or `[B, A]`, and changes nothing. Q and `value` are from the side of
    the root's player. Q is ignored at unvisited actions.

    An unvisited action's Q is taken to be a mix of `value` and the visited actions' Q. As in mctx,
    that mix enters the range by which Q is rescaled whenever any action is unvisited, even an
    illegal one.

    Args:
        logits: The policy's logits, `[A]` or `[B, A]`.
        legal_mask: In the same shape.
        value: The network's value of the root: a number, `[B]` or `[B, 1]`.
        simulations: How many times `next_action` will be asked, from 1 to 10 million.
        max_considered: The most candidates to sample, without replacement.
        c_visit, c_scale: Q, rescaled to [0, 1], counts `(c_visit + most visits) * c_scale` logits.
        gumbel_scale: Multiplies the noise. 0 turns it off, for evaluation.
        gumbel: Noise to use, in the shape of `logits`, in place of a draw.
        seed: Pass one `Generator` to all searches; the same integer draws the same noise again.

    Raises:
        ValidationError: As for `masked_softmax`; a value is NaN or above 1e100 in size; an option
            is out of range.
    """

    _legal_: LegalActions
    _logits_: Array  # [L]
    _value_: Array  # [B, 1]
    _rows_: Any  # [B]: 0, 1, 2, ...
    _index_: Array  # [B, M], into the flattened [B, A]. Illegal actions pad a root with too few.
    _priors_: Array  # [B, M]
    _scores_: Array  # [B, M]: noise plus logit, and -inf at padding.
    _schedule_: Array  # [B, simulations]
    _c_visit_: float
    _c_scale_: float

    def __init__(
        self,
        logits: ArrayLike,
        legal_mask: ArrayLike,
        value: ArrayLike,
        *,
        simulations: int,
        max_considered: int = 16,
        c_visit: float = 50,
        c_scale: float = 0.1,
        gumbel_scale: float = 1,
        gumbel: ArrayLike | None = None,
        seed: Seed = None,
    ) -> None:
        simulations = check_count("simulations", simulations, 1, MAX_SIMULATIONS)
        max_considered = check_count("max_considered", max_considered)
        gumbel_scale = check_number("gumbel_scale", gumbel_scale, 0, LARGE)
        self._c_visit_ = check_number("c_visit", c_visit, 0, LARGE)
        self._c_scale_ = check_number("c_scale", c_scale, 0, LARGE)
        self._legal_ = legal = LegalActions(legal_mask)
        self._logits_ = legal.center("logits", legal.gather("logits", logits))
        batch = legal.shape[:-1]
        value = as_floats("value", value)
        if value.shape != (*batch, 1):  # As a value head gives it.
            value = check_shape("value", value, batch)[..., None]
        require("value", value[..., 0], abs(value[..., 0]) <= LARGE, BOUNDED)
        self._value_ = value.copy()
        self._index_, self._scores_ = draw_candidates(
            legal, self._logits_, gumbel, to_generator(seed), max_considered, gumbel_scale
        )
        counts = np.minimum(legal.counts, max_considered).ravel().tolist()
        schedules = np.array([halving_schedule(count, simulations) for count in counts], np.intp)
        self._schedule_ = schedules.reshape(*batch, simulations)
        self._rows_ = np.arange(math.prod(batch)).reshape(batch)[()]
        priors = legal.scatter(np.exp(self._logits_)).take(self._index_)
        self._priors_ = np.maximum(priors, LEAST_PRIOR)

    def next_action(self, visits: ArrayLike, q_values: ArrayLike) -> Any:
        """Return the root action to simulate next.

        Args:
            visits: `[A]` or `[B, A]`, counted from zero and following this method.
            q_values: Each action's mean return so far, in the same shape.

        Returns:
            An int, or `[B]` for a batch.

        Raises:
            ValidationError: As for `move`; the budget is spent; no candidate has the visits that
                the schedule calls for.
        """
        visits, gains = self._gains_(visits, q_values)
        done, budget = visits.sum(-1), self._schedule_.shape[-1]
        expected = f"fewer than simulations={budget} in all"
        self._legal_.require_roots("visits", done < budget, expected, "the whole budget")
        due = self._schedule_.take(self._rows_ * budget + done.astype(np.intp))
        return self._best_(self._scores_ + gains, visits == due[..., None])

    def move(self, visits: ArrayLike, q_values: ArrayLike, temperature: ArrayLike = 1) -> Any:
        """Return the action to play: of the most visited, the best by noise, logit and scaled Q.

        Args:
            visits, q_values: As for `next_action`.
            temperature: Multiplies the noise in this last choice: a number, or `[B]`. The paper
                uses 1.

        Returns:
            An int, or `[B]` for a batch.

        Raises:
            ValidationError: The visits are not whole counts, or lie outside the candidates; a
                visited action's Q is NaN or above 1e100 in size.
        """
        visits, gains = self._gains_(visits, q_values)
        logits = self._legal_.scatter(self._logits_).take(self._index_)
        scores = temper(self._scores_, logits, temperature) + gains
        return self._best_(scores, visits == visits.max(-1, keepdims=True))

    def improved_policy(self, visits: ArrayLike, q_values: ArrayLike) -> Floats:
        """Return the training target, the softmax of the logits plus scaled Q.

        Args:
            visits, q_values: As for `next_action`.

        Returns:
            Probabilities, `[A]` or `[B, A]`, exactly 0 at illegal actions.

        Raises:
            ValidationError: As for `move`.
        """
        legal, gains = self._legal_, np.zeros(self._legal_.shape)
        gains.put(self._index_, self._gains_(visits, q_values)[1])
        return legal.scatter(legal.softmax("logits", self._logits_ + gains.take(legal.index)))

    def _best_(self, scores: Array, eligible: Array) -> Any:
        scores = np.where(eligible, scores, -math.inf)
        best = self._rows_ * scores.shape[-1] + scores.argmax(-1)
        found = scores.take(best) > -math.inf
        self._legal_.require_roots("visits", found, "the halving schedule", "others", _RESTART)
        actions = self._index_.take(best) % self._legal_.shape[-1]
        return actions if actions.ndim else int(actions)

    def _gains_(self, visits: ArrayLike, q_values: ArrayLike) -> tuple[Array, Array]:
        """Return `[B, M]` visits, and the logits that Q adds, with 0 for an unvisited action."""
        shape = self._legal_.shape
        all_visits = check_shape("visits", as_array("visits", visits), shape)
        all_q = check_shape("q_values", as_array("q_values", q_values), shape)
        visits = all_visits.take(self._index_).astype(np.float64)
        visited = (visits > 0) & (self._scores_ > -math.inf)
        q_values = np.where(visited, all_q.take(self._index_).astype(np.float64), 0)
        strays = np.count_nonzero(all_visits != 0) - np.count_nonzero(visited)
        too_large = largest_or_inf(visits) > MAX_VISITS or largest_or_inf(abs(q_values)) > LARGE
        if strays or too_large or (all_visits.dtype.kind == "f" and (visits % 1).any()):
            self._refuse_(as_floats("visits", all_visits), as_floats("q_values", all_q))
        gains = q_gains(
            _all_actions(visits.shape),
            self._priors_.ravel(),
            visits.ravel(),
            q_values.ravel(),
            self._value_.item() if visits.ndim == 1 else self._value_.ravel(),
            shape[-1],
            self._c_visit_,
            self._c_scale_,
        )
        return visits, gains.reshape(visits.shape)

    def _refuse_(self, visits: Array, q_values: Array) -> None:
        allowed = np.zeros(visits.shape, bool)
        allowed.put(self._index_, self._scores_ > -math.inf)
        unvisited = check_visits(visits) == 0
        require("visits", visits, visits % 1 == 0, "whole numbers")
        require("visits", visits, unvisited | allowed, "0 outside the candidates", _RESTART)
        require("q_values", q_values, unvisited | (abs(q_values) <= LARGE), BOUNDED)
