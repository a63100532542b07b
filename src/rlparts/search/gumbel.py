"""The rule of Gumbel MuZero, from Danihelka et al. 2022. Its formulas are in root/gumbel.py."""

from __future__ import annotations

from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.gumbel import LEAST_PRIOR, draw_candidates, q_gains, temper
from rlparts.root.legal import LARGE, Floats
from rlparts.root.policy import masked_softmax
from rlparts.search.checks import LegalEdges
from rlparts.search.rule import EdgeRule, Edges, Nodes, per_action
from rlparts.validation import Array, as_floats, check_count, check_number


class Halving(NamedTuple):
    """The plan of one search. Visits that `advance` kept inform Q, but are not on the schedule."""

    scores: Floats  # [B, A]: noise plus logit, and -inf at all but the candidates.
    kept: Floats  # [B, A]: the visits before this search.
    kept_totals: Floats  # [B]
    schedule: Array  # [B, simulations]


@attrs.frozen(slots=False, eq=False)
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

    max_considered: int = 16
    c_visit: float = 50
    c_scale: float = 0.1
    gumbel_scale: float = 1
    gumbel: ArrayLike | None = attrs.field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        count = check_count("max_considered", self.max_considered)
        object.__setattr__(self, "max_considered", count)
        for name in "c_visit", "c_scale", "gumbel_scale":
            object.__setattr__(self, name, check_number(name, getattr(self, name), 0, LARGE))
        if self.gumbel is not None:
            object.__setattr__(self, "gumbel", as_floats("gumbel", self.gumbel).copy())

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
        return Halving(scores, roots.visits, roots.visits.sum(1), candidates.schedule)

    def root_edges(self, plan: Halving) -> Array:
        """Give the `[B, A]` mask of the candidates."""
        return plan.scores > -np.inf

    def score_edges(self, edges: Edges) -> Floats:
        """Give the `[E]` scores of these edges."""
        groups, plan, cells = edges.groups, edges.plan, edges.root_cells
        priors = np.maximum(edges.priors, LEAST_PRIOR)
        gains = self._gains(edges, priors)

        # The actions that are not listed have a gain of 0, and count in the softmax's total. Where
        # there are any, `top` is not negative.
        top = groups.greatest(gains)
        scores: Floats = np.exp(gains - groups.spread(top))
        scores *= priors
        scores /= groups.spread(groups.total(scores) + edges.rest * np.exp(-abs(top)))
        scores -= edges.visits / groups.spread(edges.node_visits)

        at_root, roots = slice(len(cells)), cells // edges.actions
        done = edges.node_visits.take(groups.owners[at_root]) - 1 - plan.kept_totals.take(roots)
        turn = np.minimum(done.astype(np.intp), plan.schedule.shape[1] - 1)
        due = plan.schedule.take(roots * plan.schedule.shape[1] + turn) + plan.kept.take(cells)
        on_schedule = edges.visits[at_root] == due
        scores[at_root] = np.where(on_schedule, plan.scores.take(cells) + gains[at_root], -np.inf)
        return scores

    def policy(self, roots: Nodes) -> Floats:
        """Give π', the `[B, A]` softmax of the log priors plus scaled Q."""
        return masked_softmax(_log(roots.priors) + self._root_gains(roots), roots.legal_mask)

    def move(self, roots: Nodes, temperature: ArrayLike, rng: np.random.Generator) -> Array:
        """Give the best of the most visited candidates, with their noise times `temperature`."""
        scores = temper(roots.plan.scores, _log(roots.priors), temperature)
        visits = roots.visits - roots.plan.kept
        finalists = visits == visits.max(1, keepdims=True)
        moves: Array = np.where(finalists, scores + self._root_gains(roots), -np.inf).argmax(1)
        return moves

    def _root_gains(self, roots: Nodes) -> Floats:
        edges = Edges.of(roots)
        return per_action(roots, self._gains(edges, np.maximum(edges.priors, LEAST_PRIOR)))

    def _gains(self, edges: Edges, priors: Floats) -> Floats:
        return q_gains(
            edges.groups,
            priors,
            edges.visits,
            edges.q_values,
            edges.raw_value,
            actions=edges.actions,
            c_visit=self.c_visit,
            c_scale=self.c_scale,
        )


def _log(priors: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(priors)
