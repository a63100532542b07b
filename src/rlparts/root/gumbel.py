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

from rlparts.root.legal import LARGE, MAX_VISITS, LegalActions, check_visits, extreme, sum_actions
from rlparts.validation import (
    Array,
    as_array,
    as_floats,
    as_generator,
    check_count,
    check_number,
    check_shape,
    require,
)

_RESTART = "Visit only what next_action gives, starting from zero visits."
_BOUNDED = "finite numbers, at most 1e+100 in size"


@lru_cache(maxsize=256)
def _halving_schedule(candidates: int, simulations: int) -> Array:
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


@attrs.define(init=False, eq=False, repr=False, slots=False)
class GumbelRoot:
    """Steers one search, of one root or a batch. The tree and its statistics stay the user's.

    Each method takes the root's `visits` and mean `q_values`, `[A]` or `[B, A]`. Q and `value` are
    from the root player's side; Q is ignored at unvisited actions.

    Args:
        logits: The policy's logits, `[A]` or `[B, A]`.
        legal_mask: In the same shape.
        value: The network's value of the root: a number, or `[B]`.
        simulations: How many times `next_action` will be asked.
        max_considered: The most candidates to sample, without replacement.
        c_visit, c_scale: Q, rescaled to [0, 1], counts `(c_visit + most visits) * c_scale` logits.
        gumbel_scale: Multiplies the noise. 0 turns it off, for evaluation.
        gumbel: Noise to use, in the shape of `logits`, in place of a draw.
        seed: Pass one `Generator` to all searches; the same integer draws the same noise again.
    """

    _legal: LegalActions
    _logits: Array  # [L]
    _value: Array  # [B, 1]
    _rows: Any  # [B]: 0, 1, 2, ...
    _index: Array  # [B, M], into the flattened [B, A]. Illegal actions pad a root with too few.
    _priors: Array  # [B, M]
    _scores: Array  # [B, M]: noise plus logit, and -inf at padding.
    _schedule: Array  # [B, simulations]
    _c_visit: float
    _c_scale: float

    def __init__(
        self,
        logits: Any,
        legal_mask: Any,
        value: Any,
        *,
        simulations: int,
        max_considered: int = 16,
        c_visit: float = 50,
        c_scale: float = 0.1,
        gumbel_scale: float = 1,
        gumbel: Any = None,
        seed: Any = None,
    ) -> None:
        simulations = check_count("simulations", simulations, 1, 10**7)
        max_considered = check_count("max_considered", max_considered)
        gumbel_scale = check_number("gumbel_scale", gumbel_scale, 0, LARGE)
        self._c_visit = check_number("c_visit", c_visit, 0, LARGE)
        self._c_scale = check_number("c_scale", c_scale, 0, LARGE)
        self._legal = legal = LegalActions(legal_mask)
        self._logits = legal.center("logits", legal.gather("logits", logits))
        batch, width = legal.shape[:-1], legal.shape[-1]
        value = as_floats("value", value)
        if value.shape != (*batch, 1):  # As a value head gives it.
            value = check_shape("value", value, batch)[..., None]
        require("value", value[..., 0], abs(value[..., 0]) <= LARGE, _BOUNDED)
        self._value = value.copy()
        rng = as_generator("seed", seed)
        if gumbel is None:
            gumbel = rng.gumbel(size=len(legal.index))
        else:
            gumbel = legal.gather("gumbel", gumbel)
            legal.require("gumbel", gumbel, abs(gumbel) <= LARGE, _BOUNDED)

        scores = np.full(legal.shape, -math.inf)
        # The floor keeps a legal action with a logit of -inf ahead of the illegal ones.
        scores.put(legal.index, np.maximum(self._logits, -1e300) + gumbel_scale * gumbel)
        top = (-scores).argsort(kind="stable")[..., :max_considered]
        self._rows = np.arange(math.prod(batch)).reshape(batch)[()]
        self._index = np.sort(top) + self._rows[..., None] * width
        self._scores = scores.take(self._index)
        priors = legal.scatter(np.exp(self._logits)).take(self._index)
        self._priors = np.maximum(priors, 1e-300)  # So that the visited ones never sum to 0.
        counts = np.minimum(legal.counts, max_considered).ravel().tolist()
        schedules = [_halving_schedule(count, simulations) for count in counts]
        self._schedule = np.array(schedules).reshape(*batch, simulations)

    def next_action(self, visits: Any, q_values: Any) -> Any:
        """Give the root action to simulate next: an int, or `[B]`."""
        visits, gains = self._gains(visits, q_values)
        done, budget = visits.sum(-1), self._schedule.shape[-1]
        expected = f"fewer than simulations={budget} in all"
        self._legal.require_roots("visits", done < budget, expected, "the whole budget")
        return self._best(
            gains,
            visits == self._schedule.take(self._rows * budget + done.astype(np.intp))[..., None],
        )

    def move(self, visits: Any, q_values: Any) -> Any:
        """Give the action to play, the best of the most visited: an int, or `[B]`."""
        visits, gains = self._gains(visits, q_values)
        return self._best(gains, visits == visits.max(-1, keepdims=True))

    def improved_policy(self, visits: Any, q_values: Any) -> Array:
        """Give the training target, the softmax of logits plus scaled Q: `[A]` or `[B, A]`."""
        legal, gains = self._legal, np.zeros(self._legal.shape)
        gains.put(self._index, self._gains(visits, q_values)[1])
        return legal.scatter(legal.softmax("logits", self._logits + gains.take(legal.index)))

    def _best(self, gains: Array, eligible: Array) -> Any:
        scores = np.where(eligible, self._scores + gains, -math.inf)
        best = self._rows * scores.shape[-1] + scores.argmax(-1)
        found = scores.take(best) > -math.inf
        self._legal.require_roots("visits", found, "the halving schedule", "others", _RESTART)
        actions = self._index.take(best) % self._legal.shape[-1]
        return actions if actions.ndim else int(actions)

    def _gains(self, visits: Any, q_values: Any) -> tuple[Array, Array]:
        """Give `[B, M]` visits, and the logits that Q adds, with 0 for an unvisited action."""
        shape = self._legal.shape
        all_visits = check_shape("visits", as_array("visits", visits), shape)
        all_q = check_shape("q_values", as_array("q_values", q_values), shape)
        visits = all_visits.take(self._index).astype(np.float64)
        visited = (visits > 0) & (self._scores > -math.inf)
        q_values = np.where(visited, all_q.take(self._index).astype(np.float64), 0)
        strays = np.count_nonzero(all_visits != 0) - np.count_nonzero(visited)
        too_large = extreme(visits) > MAX_VISITS or extreme(abs(q_values)) > LARGE
        if strays or too_large or (all_visits.dtype.kind == "f" and (visits % 1).any()):
            self._refuse(as_floats("visits", all_visits), as_floats("q_values", all_q))

        # An unvisited action is given a mix of the root's value and the visited ones' mean Q.
        done = sum_actions(visits)
        weights = self._priors * visited
        weights /= np.maximum(sum_actions(weights), 1e-300)
        mixed = (self._value + done * sum_actions(weights * q_values)) / (done + 1)
        gains = (q_values - mixed) * visited
        span = gains.max(-1, keepdims=True), gains.min(-1, keepdims=True)
        if visits.shape != shape:  # Then an action that is no candidate has the gain 0.
            span = np.maximum(span[0], 0), np.minimum(span[1], 0)
        gains /= np.maximum(span[0] - span[1], 1e-8)
        return visits, gains * ((self._c_visit + visits.max(-1, keepdims=True)) * self._c_scale)

    def _refuse(self, visits: Array, q_values: Array) -> None:
        allowed = np.zeros(visits.shape, bool)
        allowed.put(self._index, self._scores > -math.inf)
        unvisited = check_visits(visits) == 0
        require("visits", visits, visits % 1 == 0, "whole numbers")
        require("visits", visits, unvisited | allowed, "0 outside the candidates", _RESTART)
        require("q_values", q_values, unvisited | (abs(q_values) <= LARGE), _BOUNDED)
