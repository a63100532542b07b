"""Gumbel top-k with sequential halving.

From Danihelka et al. 2022, "Policy improvement by planning with Gumbel". M stands for the
candidates, the actions that the search may visit.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.randomness import Seed, to_generator
from rlparts.root.groups import Groups, OneGroup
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


@lru_cache(maxsize=256)
def halving_schedule(candidates: int, simulations: int) -> Array:
    """For each simulation, give the visits that its action must have had before it."""
    phases = math.ceil(math.log2(max(candidates, 2)))
    widths: list[int] = []  # How many candidates are visited in each round.
    planned = 0
    while planned < simulations:
        rounds = max(1, simulations // (phases * candidates))
        widths += [candidates] * rounds
        planned += candidates * rounds
        candidates = max(2, candidates // 2)
    return np.arange(len(widths)).repeat(widths)[:simulations]


@lru_cache(maxsize=8)
def _even_groups(count: int, size: int) -> Groups:
    return Groups.of(np.full(count, size))


class Candidates(NamedTuple):
    """The actions that one search may visit. Illegal actions pad a root that has too few."""

    places: Array  # [B, M], into the flattened [B, A], ascending.
    scores: Floats  # [B, M]: noise plus logit, and -inf at padding.
    schedule: Array  # [B, simulations], from `halving_schedule`.


def draw_candidates(
    legal: LegalActions,
    logits: Floats,
    gumbel: ArrayLike | None,
    rng: np.random.Generator,
    *,
    simulations: int,
    max_considered: int,
    gumbel_scale: float,
) -> Candidates:
    """Sample from the `[L]` logits without replacement, with `gumbel` as the noise if given."""
    if gumbel is None:
        noise = rng.gumbel(size=len(logits))
    else:
        noise = legal.gather("gumbel", gumbel)
        legal.require("gumbel", noise, abs(noise) <= LARGE, BOUNDED)
    batch, width = legal.shape[:-1], legal.shape[-1]
    scores = np.full(legal.shape, -math.inf)
    scores.ravel()[legal.index] = np.maximum(logits, _LEAST_LOGIT) + gumbel_scale * noise
    places = _top_places(scores, min(max_considered, width))
    counts = np.minimum(legal.counts, max_considered).ravel().tolist()
    schedules = np.array([halving_schedule(count, simulations) for count in counts], np.intp)
    return Candidates(places, scores.take(places), schedules.reshape(*batch, simulations))


def _top_places(scores: Floats, count: int) -> Array:
    """Return where each root's `count` greatest scores are. A tie goes to the lower action."""
    cutoff = np.partition(scores, -count)[..., -count, None]
    above, level = scores > cutoff, scores == cutoff
    room = count - above.sum(-1, keepdims=True)
    places = np.flatnonzero(above | (level & (level.cumsum(-1) <= room)))
    return places.reshape(*scores.shape[:-1], count)


def temper(scores: Floats, logits: Floats, temperature: ArrayLike) -> Floats:
    """Multiply the noise in `[B, M]` scores, which are noise plus `logits`, by `temperature`."""
    batch = scores.shape[:-1]
    heat = check_per_root("temperature", temperature, batch, LARGE)
    heat = heat if isinstance(heat, float) else heat.reshape(*batch, 1)
    noise = np.where(scores > -math.inf, scores - np.maximum(logits, _LEAST_LOGIT), 0)
    tempered: Floats = scores + (heat - 1) * noise
    return tempered


class Gains(NamedTuple):
    """The logits that Q adds."""

    per_action: Floats  # [E]
    greatest: Floats  # [N]


def q_gains(
    groups: Groups | OneGroup,
    priors: Floats,
    visits: Floats,
    q_values: Floats,
    values: Floats | float,
    node_visits: Floats | float,
    *,
    actions: int,
    c_visit: float,
    c_scale: float,
) -> Gains:
    """Return the logits that Q adds to each action, less what it adds to an unvisited one.

    An unvisited action's Q is `(value + n * mean Q) / (n + 1)`, where n is the node's visits and
    the mean over its visited actions is weighted by their priors. Each node's Q is then rescaled
    to a range of `(c_visit + most visits) * c_scale`.

    Args:
        groups: The node of each listed action. Unvisited actions need not be listed.
        priors, visits, q_values: `[E]`. Priors are at least `LEAST_PRIOR`, and Q is finite.
        values: `[N]`, the network's value of each node.
        node_visits: `[N]`, n + 1.
        actions: How many actions a node has, listed or not.
        c_visit, c_scale: As for `GumbelRoot`.
    """
    visited = np.sign(visits)
    weights = priors * visited
    mean = groups.total(weights * q_values) / np.maximum(groups.total(weights), LEAST_PRIOR)
    gains: Floats = q_values - groups.spread(mean + (values - mean) / node_visits)
    gains *= visited
    high, low = groups.greatest(gains), groups.least(gains)
    # The gain of 0 widens the range wherever an action is not listed.
    span = np.where(groups.sizes < actions, np.maximum(high, 0) - np.minimum(low, 0), high - low)
    scale = (c_visit + groups.greatest(visits)) * c_scale / np.maximum(span, 1e-8)
    gains *= groups.spread(scale)
    return Gains(gains, high * scale)


@attrs.define(init=False, eq=False, repr=False, slots=False)
class GumbelRoot(Subclassable):
    """Steers one search of your own, at one root or a batch, by sequential halving.

    The tree and its statistics stay yours. Each method takes the root's `visits` and mean
    `q_values`, both `[A]` or `[B, A]`, and changes nothing. Q and `value` are from the side of
    the root's player. Q is ignored at unvisited actions.

    Args:
        logits: The policy's logits, `[A]` or `[B, A]`.
        legal_mask: In the same shape.
        value: The network's value of the root: a number, `[B]` or `[B, 1]`.
        simulations: How many times `next_action` will be asked.
        max_considered: The most candidates to sample, without replacement.
        c_visit, c_scale: Q, rescaled to [0, 1], counts `(c_visit + most visits) * c_scale` logits.
        gumbel_scale: Multiplies the noise. 0 turns it off, for evaluation.
        gumbel: Noise to use, in the shape of `logits`, in place of a draw.
        seed: Pass one `Generator` to all searches; the same integer draws the same noise again.

    Raises:
        ValidationError: As for `masked_softmax`; a value is not finite; an option is out of range.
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
        self._index_, self._scores_, self._schedule_ = draw_candidates(
            legal,
            self._logits_,
            gumbel,
            to_generator(seed),
            simulations=simulations,
            max_considered=max_considered,
            gumbel_scale=gumbel_scale,
        )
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
            ValidationError: The budget is spent, the visits are not ones that this search can have
                made, or a visited action's Q is not finite.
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
            ValidationError: A visit lies outside the candidates, or its Q is not finite.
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
        width, flat = visits.shape[-1], visits.ravel()
        groups = OneGroup(width) if visits.ndim == 1 else _even_groups(self._value_.size, width)
        gains, _ = q_gains(
            groups,
            self._priors_.ravel(),
            flat,
            q_values.ravel(),
            self._value_.item() if visits.ndim == 1 else self._value_.ravel(),
            groups.total(flat) + 1,
            actions=shape[-1],
            c_visit=self._c_visit_,
            c_scale=self._c_scale_,
        )
        return visits, gains.reshape(visits.shape)

    def _refuse_(self, visits: Array, q_values: Array) -> None:
        allowed = np.zeros(visits.shape, bool)
        allowed.put(self._index_, self._scores_ > -math.inf)
        unvisited = check_visits(visits) == 0
        require("visits", visits, visits % 1 == 0, "whole numbers")
        require("visits", visits, unvisited | allowed, "0 outside the candidates", _RESTART)
        require("q_values", q_values, unvisited | (abs(q_values) <= LARGE), BOUNDED)
