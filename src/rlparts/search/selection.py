"""Keeps each node's choice of edge up to date, so that a descent is one look-up a level.

A simulation changes only the nodes on its path. They are all scored in one call to the rule,
before the next descent.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rlparts.root.groups import Groups
from rlparts.root.legal import Floats
from rlparts.search.checks import Outcomes
from rlparts.search.forest import Forest, Places
from rlparts.search.rule import EdgeRule, Edges, Nodes, Rule
from rlparts.validation import Array, as_floats, check_shape, invalid

_MOST_CELLS = 2**20  # In one `[N, A]` array that a rule is given.


class Selection:
    """One search of `forest` under `rule`. `everywhere` lists all of the forest's nodes."""

    def __init__(
        self,
        forest: Forest,
        everywhere: Places,
        rule: Rule,
        simulations: int,
        rng: np.random.Generator,
    ) -> None:
        self.forest, self.rule = forest, rule
        self._edge_rule = rule if isinstance(rule, EdgeRule) and rule.scores_edges else None
        self._stale = everywhere
        self.simulations = self.remaining = simulations
        self.path: Array | None = None  # [depth, B]: the simulation that is under way.
        self._bounds: Floats | None = None  # [2, B]
        if rule.uses_bounds:
            self._bounds = np.repeat([[np.inf], [-np.inf]], forest.roots, 1)
            groups, edges = forest.edges_of(forest.edges.child[everywhere.edges])
            visited = forest.edges.visits.take(edges) > 0
            self._widen_bounds(edges[visited], groups.spread(everywhere.levels)[visited])
        self._plan: Any = None
        self._plan = rule.start(self.roots(), simulations, rng)
        wanted = self._edge_rule.root_edges(self._plan) if self._edge_rule else None
        if wanted is None:
            forest.open_best(forest.root_ids)
        else:
            forest.open_only(wanted)

    def roots(self) -> Nodes:
        """Give the roots as a rule sees them."""
        return self._nodes(Places(self.forest.root_ids, self.forest.root_ids))

    def descend(self) -> Array:
        """Give the `[depth, B]` edges that the next simulation takes."""
        if self.path is not None:
            return self.path
        forest = self.forest
        self._choose(self._stale)
        path = forest.descend()
        while self._bounds is not None:
            # Bounds that move make a whole tree stale, but only the nodes on the path matter.
            edges, levels = forest.nodes_on(path)
            spans = forest.nodes.scored_span.take(forest.edges.child.take(edges))
            stale = spans != self._spans(levels)
            if not stale.any():
                break
            self._choose(Places(edges[stale], levels[stale]))
            path = forest.descend()
        self.path = path
        return path

    def record(self, path: Array, found: Outcomes) -> None:
        """Finish the simulation along `path`. The forest has its new nodes staged."""
        forest = self.forest
        forest.reserve(2 * forest.roots)  # First, as nothing after it can fail.
        self.path, self.remaining = None, self.remaining - 1
        edges, levels = self._stale = forest.back_up(path, found)
        new_edges = forest.attach(path[-1], found)
        if self._bounds is not None:
            self._widen_bounds(path[1:].ravel(), np.arange(path[1:].size))
        if self._edge_rule is None:  # It may prefer another first edge than the greatest prior.
            depths = np.count_nonzero(path != path[-1], axis=0)
            levels = np.append(levels, (depths * forest.roots + forest.root_ids)[found.live])
            order = levels.argsort()
            self._stale = Places(np.append(edges, new_edges)[order], levels[order])

    def _widen_bounds(self, edges: Array, levels: Array) -> None:
        assert self._bounds is not None
        roots, q_values = levels % self.forest.roots, self.forest.edges.q.take(edges)
        np.minimum.at(self._bounds[0], roots, q_values)
        np.maximum.at(self._bounds[1], roots, q_values)

    def _bounds_at(self, levels: Array) -> Floats | None:
        if self._bounds is None:
            return None
        known = np.where(self._bounds[0] <= self._bounds[1], self._bounds, 0)
        return known.take(levels % self.forest.roots, 1)

    def _spans(self, levels: Array) -> Floats:
        assert self._bounds is not None
        spans: Floats = (self._bounds[1] - self._bounds[0]).take(levels % self.forest.roots)
        return spans

    def _choose(self, places: Places) -> None:
        forest = self.forest
        if self._edge_rule is not None:
            forest.edges.choice[places.edges] = self._best_edges(self._edge_rule, places)
        else:
            step = max(1, _MOST_CELLS // forest.actions)
            for start in range(0, len(places.edges), step):
                part = Places(places.edges[start:][:step], places.levels[start:][:step])
                chosen = self._best_actions(part)  # This may move the edge table.
                forest.edges.choice[part.edges] = chosen
        if self._bounds is not None:
            nodes = forest.edges.child[places.edges]
            forest.nodes.scored_span[nodes] = self._spans(places.levels)

    def _best_edges(self, rule: EdgeRule, places: Places) -> Array:
        forest, table = self.forest, self.forest.edges
        nodes = table.child[places.edges]
        groups, edges = forest.edges_of(nodes)
        roots = places.levels[: places.levels.searchsorted(forest.roots)]
        node_visits = table.visits[places.edges]
        listed = Edges(
            groups,
            table.prior.take(edges),
            table.visits.take(edges),
            table.q.take(edges),
            node_visits,
            table.below[places.edges] / node_visits,
            forest.nodes.raw_value[nodes],
            forest.nodes.rest[nodes],
            roots,
            table.action.take(edges[: groups.owners.searchsorted(len(roots))]),
            forest.actions,
            self._bounds_at(places.levels),
            self._plan,
        )
        scores = rule.score_edges(listed)
        top = (scores == groups.spread(groups.greatest(scores))).nonzero()[0]
        best: Array = edges[top]
        if len(best) > len(nodes):
            tied, actions = Groups(groups.sizes, groups.owners[top]), table.action[best]
            best = best[actions == tied.spread(tied.least(actions.astype(np.float64)))]
        return best

    def _best_actions(self, places: Places) -> Array:
        """Choose by the rule's `[N, A]` scores, and open the chosen edges that are not open."""
        forest, seen = self.forest, self._nodes(places)
        name, legal = f"{type(self.rule).__name__}.score", seen.legal_mask.copy()
        scores = check_shape(name, as_floats(name, self.rule.score(seen)), legal.shape)
        scores = np.where(legal, scores, -np.inf)
        top = scores.max(1, keepdims=True)
        if np.isnan(top).any():
            depth, root = divmod(int(places.levels[top.argmax()]), forest.roots)
            raise invalid(name, "no NaN at a legal action", f"one at depth {depth} of root {root}")
        actions = (legal & (scores == top)).argmax(1)
        nodes = forest.edges.child[places.edges]
        edges = forest.find(nodes, actions)
        closed = edges < 0
        slots = (forest.slots.action[nodes[closed]] == actions[closed, None]).argmax(1)
        edges[closed] = forest.open(nodes[closed], slots)
        return edges

    def _nodes(self, places: Places) -> Nodes:
        forest = self.forest
        nodes = forest.edges.child[places.edges]
        priors, legal_mask = forest.priors_of(nodes)
        depth, root = np.divmod(places.levels, forest.roots)
        return Nodes(
            priors=priors,
            legal_mask=legal_mask,
            visits=forest.by_action(nodes, forest.edges.visits),
            q_values=forest.by_action(nodes, forest.edges.q),
            value=forest.edges.below[places.edges] / forest.edges.visits[places.edges],
            raw_value=forest.nodes.raw_value[nodes],
            depth=depth,
            root=root,
            bounds=self._bounds_at(places.levels),
            plan=self._plan,
        )
