"""The contract between a tree and the rule that picks its edges."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.groups import Groups
from rlparts.root.legal import Floats
from rlparts.root.policy import visit_policy
from rlparts.subclassing import Subclassable
from rlparts.validation import Array

FIXED = attrs.setters.frozen  # Nodes remember their choices, so a new option would not reach them.


@attrs.frozen(eq=False)
class Nodes:
    """What a `Rule` sees of N nodes, which are listed by ascending depth. All arrays are copies.

    Values and Q are from the side of the player who moves at the node.

    Attributes:
        priors: `[N, A]` probabilities, with the mixer's noise at a root, and 0 at illegal actions.
        legal_mask: `[N, A]` booleans.
        visits: `[N, A]`, each edge's count as a float.
        q_values: `[N, A]`, each edge's mean return, and 0 if it is unvisited.
        value: `[N]`, the mean of `raw_value` and of each return through the node.
        raw_value: `[N]`, the value that the network gave the node.
        depth: `[N]`, 0 at a root.
        root: `[N]`, which of the B trees the node is in.
        bounds: `[2, N]`, the least and the greatest Q that any edge of that tree has had in this
            search, and zeros before there is one. None unless the rule's `uses_bounds` is true.
        plan: What the rule's `start` gave for this search.
    """

    priors: Floats
    legal_mask: Array
    visits: Floats
    q_values: Floats
    value: Floats
    raw_value: Floats
    depth: Array
    root: Array
    bounds: Floats | None = None
    plan: Any = None


class Rule(Subclassable):
    """Decides which edge a simulation takes at each node. A subclass must define `score`.

    The tree scores a node again only after a simulation has gone through it, and remembers the
    choice until then. So a score should depend on that node's own row of `Nodes` alone. A rule
    may serve many trees at once: what belongs to one search is returned from `start`.
    """

    @property
    def uses_bounds(self) -> bool:
        """Whether `score` reads `Nodes.bounds`. Nodes then also choose again when those move."""
        return False

    def start(self, roots: Nodes, simulations: int, rng: np.random.Generator) -> Any:
        """Prepare a search, when a tree is built and at each `advance`.

        Args:
            roots: The B roots, with any visits that `advance` kept.
            simulations: The budget of this search.
            rng: The tree's generator.

        Returns:
            Anything. Until the next search, the other methods find it in `Nodes.plan`.
        """
        return None

    def score(self, nodes: Nodes) -> ArrayLike:
        """Score the edges of N nodes.

        Returns:
            `[N, A]`. Each node takes its legal action with the greatest score, and in a tie the
            lowest. A legal action's score may be infinite, but not NaN.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score(nodes).")

    def policy(self, roots: Nodes) -> ArrayLike:
        """Give the `[B, A]` training target. By default it is in proportion to the visits."""
        return visit_policy(roots.visits)

    def move(self, roots: Nodes, temperature: ArrayLike, rng: np.random.Generator) -> ArrayLike:
        """Give the `[B]` actions to play. By default they are drawn from `policy ** (1 / T)`."""
        weights = np.where(roots.legal_mask, self.policy(roots), 0)
        sums = visit_policy(weights, temperature).cumsum(1)
        moves: Array = (sums > rng.random((len(sums), 1)) * sums[:, -1:]).argmax(1)
        return moves


class Edges(NamedTuple):
    """E edges of N nodes, end to end: every visited edge, and at least the best unvisited one."""

    groups: Groups
    priors: Floats  # [E]
    visits: Floats  # [E]
    q_values: Floats  # [E]
    node_visits: Floats  # [N]: 1 plus the visits of its edges.
    value: Floats  # [N]
    raw_value: Floats  # [N]
    rest: Floats  # [N]: the summed priors of the actions that are not listed.
    roots: Array  # [R]: the first R nodes are the roots of these trees.
    root_actions: Array  # The actions of their edges.
    actions: int
    bounds: Floats | None
    plan: Any

    @classmethod
    def of(cls, nodes: Nodes, listed: Array) -> Edges:
        """List the edges of `nodes` where the `[N, A]` mask is true, as if there were no others."""
        cells, at_root = np.flatnonzero(listed), nodes.depth == 0
        owners, actions = np.divmod(cells, listed.shape[1])
        return cls(
            groups=Groups(np.bincount(owners, minlength=len(listed)), owners),
            priors=nodes.priors.take(cells),
            visits=nodes.visits.take(cells),
            q_values=nodes.q_values.take(cells),
            node_visits=nodes.visits.sum(1) + 1,
            value=nodes.value,
            raw_value=nodes.raw_value,
            rest=np.zeros(len(listed)),
            roots=nodes.root[at_root],
            root_actions=actions[at_root[owners]],
            actions=listed.shape[1],
            bounds=nodes.bounds,
            plan=nodes.plan,
        )


def per_action(listed: Array, per_edge: Floats, fill: float = 0) -> Floats:
    """Lay out as `[N, A]` one number for each edge of `Edges.of(nodes, listed)`."""
    dense = np.full(listed.shape, fill, np.float64)
    dense[listed] = per_edge
    return dense


class EdgeRule(Rule):
    """A rule that tries a node's unvisited actions in the order of their priors.

    It needs to score only a few edges of a node, however many actions there are.
    """

    @property
    def scores_edges(self) -> bool:
        """Whether `score_edges` can stand in for `score`, which a subclass may have changed."""
        return type(self).score is EdgeRule.score

    def root_edges(self, plan: Any) -> Array | None:
        """Give the `[B, A]` actions to try at the roots, if they do not go by their priors."""
        return None

    def score_edges(self, edges: Edges) -> Floats:
        """Give the `[E]` scores of these edges."""
        raise NotImplementedError

    def score(self, nodes: Nodes) -> Floats:
        """Give the `[N, A]` scores, with -inf at illegal actions."""
        legal = nodes.legal_mask
        return per_action(legal, self.score_edges(Edges.of(nodes, legal)), -np.inf)
