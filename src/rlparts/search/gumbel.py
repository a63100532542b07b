"""The rule of Gumbel MuZero, from Danihelka et al. 2022. Its formulas are in root/gumbel.py."""

from __future__ import annotations

from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.groups import Groups
from rlparts.root.gumbel import LEAST_PRIOR, Gains, draw_candidates, q_gains, temper
from rlparts.root.legal import LARGE, Floats
from rlparts.root.policy import masked_softmax
from rlparts.search.checks import LegalEdges
from rlparts.search.rule import FIXED, EdgeRule, Edges, Nodes, per_action
from rlparts.validation import Array, as_floats, check_count, check_number


def _check_considered(count: int) -> int:
    return check_count("max_considered", count)


def _check_c_visit(c_visit: float) -> float:
    return check_number("c_visit", c_visit, 0, LARGE)


def _check_c_scale(c_scale: float) -> float:
    return check_number("c_scale", c_scale, 0, LARGE)


def _check_gumbel_scale(gumbel_scale: float) -> float:
    return check_number("gumbel_scale", gumbel_scale, 0, LARGE)


def _check_gumbel(noise: ArrayLike | None) -> Floats | None:
    return None if noise is None else as_floats("gumbel", noise).copy()


class Halving(NamedTuple):
    """The plan of one search. Visits that `advance` kept inform Q, but are not on the schedule."""

    scores: Floats  # [B, A]: noise plus logit, and -inf at all but the candidates.
    kept: Floats  # [B, A]: the visits before this search.
    kept_totals: Floats  # [B]
    schedule: Floats  # [simulations, B]


@attrs.define(slots=False, eq=False)
class GumbelRule(EdgeRule):
    """Searches as mctx's `gumbel_muzero_policy` does, which suits small budgets.

    A root samples candidates with Gumbel noise and spends the budget on them by sequential
    halving, as `GumbelRoot` does. Every other node takes the edge with the greatest
    `π' - n / (1 + the visits of all of its edges)`, where n is the edge's visits and π' the
    softmax of the log priors plus scaled Q. At a root, π' is the training target.

    Args:
        max_considered: The most candidates to sample, without replacement.
        c_visit, c_scale: Q, rescaled to [0, 1], counts `(c_visit + most visits) * c_scale` logits.
        gumbel_scale: Multiplies the noise. 0 turns it off, for evaluation.
        gumbel: `[B, A]` noise for every search to use, in place of a draw from the tree's `rng`.

    Raises:
        ValidationError: An option is out of range.
    """

    max_considered: int = attrs.field(default=16, converter=_check_considered, on_setattr=FIXED)
    c_visit: float = attrs.field(default=50, converter=_check_c_visit, on_setattr=FIXED)
    c_scale: float = attrs.field(default=0.1, converter=_check_c_scale, on_setattr=FIXED)
    gumbel_scale: float = attrs.field(default=1, converter=_check_gumbel_scale, on_setattr=FIXED)
    gumbel: Floats | None = attrs.field(
        default=None, converter=_check_gumbel, on_setattr=FIXED, repr=False
    )

    def start(self, roots: Nodes, simulations: int, rng: np.random.Generator) -> Halving:
        """Sample each root's candidates, and lay out their schedule."""
        legal = LegalEdges(roots.legal_mask)
        candidates = draw_candidates(
            legal,
            _log(roots.priors.take(legal.index)),
            self.gumbel,
            rng,
            simulations=simulations,
            max_considered=self.max_considered,
            gumbel_scale=self.gumbel_scale,
        )
        scores = np.full(legal.shape, -np.inf)
        scores.ravel()[candidates.places] = candidates.scores
        schedule = candidates.schedule.T.astype(np.float64, order="C")
        return Halving(scores, roots.visits, roots.visits.sum(1), schedule)

    def root_edges(self, plan: Halving) -> Array:
        """Give the `[B, A]` mask of the candidates."""
        return plan.scores > -np.inf

    def score_edges(self, edges: Edges) -> Floats:
        """Give the `[E]` scores of these edges."""
        priors = edges.priors + LEAST_PRIOR
        gains, top = self._gains_(edges, priors)
        nodes, split = len(edges.roots), len(edges.root_actions)
        at_roots = self._score_roots_(edges, gains[:split]) if nodes else gains[:0]

        # The actions that are not listed have a gain of 0, and count in the softmax's total. Where
        # there are any, `top` is not negative.
        groups = Groups(edges.groups.sizes[nodes:], edges.groups.owners[split:] - nodes)
        top, rest = top[nodes:], edges.rest[nodes:]
        below = np.exp(gains[split:] - groups.spread(top))
        below *= priors[split:]
        below /= groups.spread(groups.total(below) + rest * np.exp(-abs(top)))
        below -= edges.visits[split:] / groups.spread(edges.node_visits[nodes:])
        return np.concatenate([at_roots, below])

    def _score_roots_(self, edges: Edges, gains: Floats) -> Floats:
        plan: Halving = edges.plan
        done = int(edges.node_visits[0] - 1 - plan.kept_totals[edges.roots[0]])  # In every tree.
        roots = edges.roots.take(edges.groups.owners[: len(gains)])
        cells = roots * edges.actions + edges.root_actions
        due = plan.schedule[min(done, len(plan.schedule) - 1)][roots] + plan.kept.take(cells)
        return np.where(edges.visits[: len(gains)] == due, plan.scores.take(cells) + gains, -np.inf)

    def policy(self, roots: Nodes) -> Floats:
        """Give π', the `[B, A]` softmax of the log priors plus scaled Q."""
        return masked_softmax(_log(roots.priors) + self._root_gains_(roots), roots.legal_mask)

    def move(self, roots: Nodes, temperature: ArrayLike, rng: np.random.Generator) -> Array:
        """Give the best of the most visited candidates, with their noise times `temperature`."""
        scores = temper(roots.plan.scores, _log(roots.priors), temperature)
        visits = roots.visits - roots.plan.kept
        finalists = visits == visits.max(1, keepdims=True)
        moves: Array = np.where(finalists, scores + self._root_gains_(roots), -np.inf).argmax(1)
        return moves

    def _root_gains_(self, roots: Nodes) -> Floats:
        listed = roots.visits > 0
        listed[:, 0] = True  # So that a root with no visits has an edge too.
        edges = Edges.of(roots, listed)
        return per_action(listed, self._gains_(edges, edges.priors + LEAST_PRIOR).per_action)

    def _gains_(self, edges: Edges, priors: Floats) -> Gains:
        return q_gains(
            edges.groups,
            priors,
            edges.visits,
            edges.q_values,
            edges.raw_value,
            edges.node_visits,
            actions=edges.actions,
            c_visit=self.c_visit,
            c_scale=self.c_scale,
        )


def _log(priors: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(priors)
