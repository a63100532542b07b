"""The rule of AlphaZero and MuZero."""

from __future__ import annotations

import attrs
import numpy as np

from rlparts.root.legal import LARGE, SMALL, Floats
from rlparts.root.playouts import owed_visits, prune_visits
from rlparts.root.policy import visit_policy
from rlparts.search.rule import FIXED, EdgeRule, Edges, Nodes, per_action
from rlparts.validation import check_choice, check_number

_LEAST_SPAN = 1e-8


def _check_c(c: float) -> float:
    return check_number("c", c, 0, LARGE)


def _check_base(base: float) -> float:
    return check_number("base", base, SMALL, LARGE)


def _check_forced(forced: float) -> float:
    return check_number("forced", forced, 0, LARGE)


def _check_normalize(choice: str | None) -> str | None:
    return None if choice is None else check_choice("normalize", choice, ("siblings", "tree"))


def _check_fpu(fpu: float | None) -> float | None:
    return None if fpu is None else check_number("fpu", fpu, 0, LARGE)


@attrs.define(slots=False, eq=False)
class PUCT(EdgeRule):
    """Takes the edge with the greatest `Q' + sqrt(N) * C * P / (1 + n)`.

    P is the edge's prior and n its visits, N is 1 plus the visits of all of the node's edges, and
    `C = c + ln((N + base + 1) / base)`. The defaults are those of mctx's `muzero_policy`.

    Args:
        c: How much to explore.
        base: The number of visits at which C has grown by about 0.7.
        normalize: How Q' comes from Q. "siblings" scales it to [0, 1] by the least and greatest
            of the node's value and its visited edges' Q. "tree" scales it by the least and
            greatest Q that the whole tree has seen, as MuZero does. None leaves Q as it is, as
            AlphaZero does. In each case an unvisited edge has a Q' of 0.
        fpu: If given, an unvisited edge's Q' is instead the node's own value, scaled like Q, less
            `fpu * sqrt(the summed priors of the visited edges)`.
        forced: KataGo's k. Above 0, a root's edge goes first while it has fewer visits than
            `forced_playouts` owes it, and `policy` takes those back with `prune_visits`.

    Raises:
        ValidationError: An option is out of range.
    """

    c: float = attrs.field(default=1.25, converter=_check_c, on_setattr=FIXED)
    base: float = attrs.field(default=19652, converter=_check_base, on_setattr=FIXED)
    normalize: str | None = attrs.field(
        default="siblings", converter=_check_normalize, on_setattr=FIXED
    )
    fpu: float | None = attrs.field(default=None, converter=_check_fpu, on_setattr=FIXED)
    forced: float = attrs.field(default=0, converter=_check_forced, on_setattr=FIXED)

    @property
    def uses_bounds(self) -> bool:
        """Whether Q is scaled by the whole tree's bounds."""
        return self.normalize == "tree"

    def score_edges(self, edges: Edges) -> Floats:
        """Give the `[E]` scores of these edges."""
        groups, node_visits = edges.groups, edges.node_visits
        scores: Floats = groups.spread(np.sqrt(node_visits) * self._exploration_(node_visits))
        scores *= edges.priors
        scores /= edges.visits + 1
        scores += self._scaled_q_(edges)
        if self.forced:
            at_root = slice(len(edges.root_actions))
            visits, totals = edges.visits[at_root], node_visits[groups.owners[at_root]] - 1
            owed = owed_visits(visits, edges.priors[at_root], totals, self.forced)
            scores[at_root][visits < owed] = np.inf
        return scores

    def policy(self, roots: Nodes) -> Floats:
        """Give each action's `[B, A]` share of the visits, less those that were forced."""
        policy = visit_policy(roots.visits)
        if not self.forced:
            return policy
        edges = Edges.of(roots, roots.legal_mask)
        q_values, c = (
            per_action(roots.legal_mask, self._scaled_q_(edges)),
            self._exploration_(edges.node_visits),
        )
        return visit_policy(prune_visits(roots.visits, roots.priors, q_values, c_puct=c))

    def _exploration_(self, node_visits: Floats) -> Floats:
        return self.c + np.log((node_visits + (self.base + 1)) / self.base)

    def _scaled_q_(self, edges: Edges) -> Floats:
        groups, scaled, value = edges.groups, edges.q_values, edges.value
        visited = np.sign(edges.visits)
        if self.normalize is not None:
            if self.normalize == "tree":
                assert edges.bounds is not None
                low, high = edges.bounds
                scaled, value = scaled - groups.spread(low), value - low
            else:  # Measured from the node's value, an unvisited edge's 0 widens no bound.
                scaled = scaled - groups.spread(value)
                scaled *= visited
                low, high = groups.least(scaled, 0), groups.greatest(scaled, 0)
                scaled -= groups.spread(low)
                value = -low
            span = np.maximum(high - low, _LEAST_SPAN)
            scaled *= visited
            scaled /= groups.spread(span)
            if self.fpu is not None:
                value = np.clip(value / span, 0, 1)
        if self.fpu is None:
            return scaled
        urgency = value - self.fpu * np.sqrt(groups.total(edges.priors * visited))
        return np.where(visited, scaled, groups.spread(urgency))
