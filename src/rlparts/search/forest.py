"""The arrays that hold a batch of trees, and the few ways in which they change.

A node keeps the priors of its legal actions in a row of W slots. An action becomes an edge, with
statistics of its own, only when it is opened. A node always has its best unvisited action open,
so a rule that tries actions in the order of their priors never looks at the others.

Nodes and edges have separate ids. Root b is node b, and a made-up edge b leads to it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rlparts.root.groups import Groups
from rlparts.root.legal import LARGE, SMALL, Floats, LegalActions, largest_or_inf
from rlparts.search.checks import Outcomes, allocate
from rlparts.validation import Array

NO_NODE = -1
_TAKEN = -1.0  # The weight of a slot that is open already, or that holds no action.


class EdgeTable(NamedTuple):
    """One entry for each edge. An edge with visits and no child leads to the game's end."""

    parent: Array
    action: Array
    child: Array
    choice: Array  # The edge to take next from the child, or this edge if there is no child.
    prior: Floats
    visits: Floats
    q: Floats
    below: Floats  # The child's raw value plus each return through it: `visits` terms in all.
    reward: Floats  # 0 while there is no child.
    discount: Floats  # 1 while there is no child.

    @classmethod
    def blank(cls, count: int) -> EdgeTable:
        """Give `count` edges that are unvisited, and belong to no node yet."""
        table = cls(*np.zeros((4, count), np.intp), *np.zeros((6, count)))
        table.child[:], table.choice[:], table.discount[:] = NO_NODE, np.arange(count), 1
        return table


class NodeTable(NamedTuple):
    """One entry for each node."""

    limit: Array  # How many edges `open_best` may give it: usually its legal actions.
    opened: Array
    raw_value: Floats
    total: Floats  # A slot's weight, divided by this, is a prior.
    rest: Floats  # The summed priors of the actions that are not open. Not kept at roots.
    scored_span: Floats  # The width of the tree's bounds on Q when the node last chose.

    @classmethod
    def zeros(cls, count: int) -> NodeTable:
        """Make room for `count` nodes."""
        return cls(*np.zeros((2, count), np.intp), *np.zeros((4, count)))


class SlotTable(NamedTuple):
    """A row of W slots for each node, where W is enough for the most legal actions seen."""

    weight: Floats
    action: Array  # Ascending. A slot that holds none has the number of actions.
    edges: Array  # The node's edges, in the order in which they were opened.

    @classmethod
    def zeros(cls, count: int, width: int, actions: int) -> SlotTable:
        """Make room for `count` nodes."""
        shape, id_type = (count, width), np.int32 if count * (width + 1) < 2**31 else np.intp
        action_type = np.min_scalar_type(actions)
        return cls(np.zeros(shape), np.zeros(shape, action_type), np.zeros(shape, id_type))


class Places(NamedTuple):
    """Some nodes, by ascending depth."""

    edges: Array  # [N]: the edge that leads to each.
    levels: Array  # [N]: `depth * B + root`.


class Forest:
    """B trees, with room for `nodes` nodes in all, and for `edges` until more are needed."""

    def __init__(self, roots: int, actions: int, width: int, nodes: int, edges: int) -> None:
        self.roots, self.actions = roots, actions
        self.root_ids = np.arange(roots)
        self.edges, self.nodes, self.slots = _tables(nodes, edges, width, actions)
        self.node_count, self.edge_count = 0, roots

    def stage_all_legal(self, priors: Array, ends: Array) -> bool:
        """Like `stage`, for ordinary `[B, A]` weights with no mask. Says whether they were."""
        self._widen(self.actions)
        new = slice(self.node_count, self.node_count + self.roots)
        weights = self.slots.weight[new]
        weights[:] = priors
        if len(ends):
            weights[ends] = 1
        if not largest_or_inf(weights) < LARGE:
            return False
        totals = np.add.reduceat(weights.ravel(), np.arange(0, weights.size, self.actions))
        self.nodes.total[new], self.nodes.limit[new] = totals, self.actions
        self.slots.action[new] = np.arange(self.actions, dtype=self.slots.action.dtype)
        return not self.roots or totals.item(totals.argmin()) > SMALL

    def stage(self, legal: LegalActions, priors: Floats) -> None:
        """Write the `[L]` priors of B new nodes past the last one, where nothing reads them yet."""
        self._widen(int(legal.counts.max(initial=1)))
        new = slice(self.node_count, self.node_count + self.roots)
        weights, actions = self.slots.weight[new], self.slots.action[new]
        cells = legal.spread(self.root_ids * weights.shape[1] - legal.starts)
        cells += np.arange(len(cells))
        weights.fill(_TAKEN)
        weights.ravel()[cells] = priors
        actions.fill(self.actions)
        actions.ravel()[cells] = legal.index - legal.spread(self.root_ids * self.actions)
        self.nodes.total[new], self.nodes.limit[new] = 1, legal.counts

    def add_staged(self, values: Floats) -> Array:
        """Make the staged nodes part of the forest, and give their ids."""
        first, self.node_count = self.node_count, self.node_count + self.roots
        new = slice(first, self.node_count)
        self.nodes.raw_value[new], self.nodes.rest[new] = values, 1
        return np.arange(first, self.node_count)

    def add_roots(self, values: Floats) -> Places:
        """Make the first staged nodes the roots."""
        self.edges.child[: self.roots] = self.add_staged(values)
        self.edges.visits[: self.roots], self.edges.below[: self.roots] = 1, values
        return Places(self.root_ids, self.root_ids)

    def open(self, nodes: Array, slots: Array, ranks: Array | None = None) -> Array:
        """Make an edge of one slot of each node. A node that repeats has `ranks` 0, 1, 2, ..."""
        new = slice(self.edge_count, self.edge_count + len(nodes))
        self.reserve(len(nodes))
        edges, table, ids = self.edges, self.nodes, np.arange(new.start, new.stop)
        rows = nodes * self.slots.weight.shape[1]
        cells = rows + slots
        edges.prior[new] = priors = self.slots.weight.take(cells) / table.total[nodes]
        edges.action[new], edges.parent[new] = self.slots.action.take(cells), nodes
        self.slots.weight.ravel()[cells] = _TAKEN
        opened = table.opened[nodes] if ranks is None else table.opened[nodes] + ranks
        self.slots.edges.ravel()[rows + opened] = ids
        opened += 1
        table.opened[nodes] = opened
        # No prior that is left is above this one. That bound keeps rounding out of a tiny rest.
        most = priors * (table.limit[nodes] - opened)
        table.rest[nodes] = np.minimum(abs(table.rest[nodes] - priors), most)
        self.edge_count = new.stop
        return ids

    def open_best(self, nodes: Array) -> Array:
        """Open the action with the greatest prior at each node that has one left."""
        nodes = nodes[self.nodes.opened[nodes] < self.nodes.limit[nodes]]
        return self.open(nodes, self.slots.weight.take(nodes, 0).argmax(1))

    def open_only(self, wanted: Array) -> None:
        """Open the `[B, A]` actions of the roots, and stop `open_best` from opening others."""
        pending = self._in_root_slots(wanted) & (self.slots.weight[: self.roots] != _TAKEN)
        roots, slots = pending.nonzero()
        self.open(roots, slots, np.arange(len(roots)) - roots.searchsorted(roots))
        self.nodes.limit[: self.roots] = 0

    def set_root_priors(self, priors: Floats) -> None:
        """Replace the priors of the roots with `[B, A]` probabilities of the same legal actions."""
        weights = self.slots.weight[: self.roots]
        np.copyto(weights, self._in_root_slots(priors), where=weights != _TAKEN)
        self.nodes.total[: self.roots] = 1
        groups, edges = self.edges_of(self.root_ids)
        self.edges.prior[edges] = priors[groups.owners, self.edges.action[edges]]

    def _in_root_slots(self, by_action: Array) -> Array:
        actions = np.minimum(self.slots.action[: self.roots], self.actions - 1)
        return by_action.take(actions + self.root_ids[:, None] * self.actions)

    def edges_of(self, nodes: Array) -> tuple[Groups, Array]:
        """List the open edges of `nodes`, end to end."""
        sizes = self.nodes.opened[nodes]
        groups = Groups.of(sizes)
        cells = groups.spread(nodes * self.slots.edges.shape[1] + sizes - sizes.cumsum())
        cells += np.arange(len(cells))
        return groups, self.slots.edges.take(cells).astype(np.intp)

    def by_action(self, nodes: Array, column: Floats) -> Floats:
        """Lay a column of the edge table out as `[N, A]`, with 0 where no edge is open."""
        groups, edges = self.edges_of(nodes)
        dense = np.zeros((len(nodes), self.actions))
        dense[groups.owners, self.edges.action.take(edges)] = column.take(edges)
        return dense

    def priors_of(self, nodes: Array) -> tuple[Floats, Array]:
        """Give the `[N, A]` priors and legal mask of `nodes`."""
        width = self.actions + 1  # The last column takes the slots that hold no action.
        priors = np.full((len(nodes), width), _TAKEN)
        cells = self.slots.action.take(nodes, 0) + np.arange(0, priors.size, width)[:, None]
        priors.ravel()[cells] = self.slots.weight.take(nodes, 0) / self.nodes.total[nodes, None]
        groups, edges = self.edges_of(nodes)
        priors[groups.owners, self.edges.action.take(edges)] = self.edges.prior.take(edges)
        legal = priors[:, :-1] >= 0
        return np.where(legal, priors[:, :-1], 0), legal

    def find(self, nodes: Array, actions: Array) -> Array:
        """Give the edge of each node's action, or -1 where it is not open."""
        groups, edges = self.edges_of(nodes)
        match = self.edges.action.take(edges) == groups.spread(actions)
        found = np.full(len(nodes), -1)
        found[groups.owners[match]] = edges[match]
        return found

    def descend(self) -> Array:
        """Follow the choices down. Gives `[depth, B]` edges; a short path repeats its last."""
        choice, path = self.edges.choice, [self.root_ids.tobytes()]
        level = choice[: self.roots]
        while (ids := level.tobytes()) != path[-1]:  # As bytes, levels compare and join quickest.
            path.append(ids)
            level = choice[level]
        return np.frombuffer(b"".join(path), np.intp).reshape(len(path), self.roots)

    def nodes_on(self, path: Array) -> Places:
        """Give the nodes that a path from `descend` goes through."""
        levels = (path != path[-1]).ravel().nonzero()[0]
        return Places(path.take(levels), levels)

    def back_up(self, path: Array, found: Outcomes) -> Places:
        """Count one simulation along `path`, and give the nodes that it went through."""
        edges = self.edges
        # A leaf has a reward of 0 and a discount of 1 here, so its repeats pass its return on.
        returns, discounts = edges.reward.take(path[1:]), edges.discount.take(path[1:-1])
        returns[-1:] = below = found.rewards + found.discounts * found.values
        for depth in reversed(range(len(discounts))):
            level = returns[depth]
            level += discounts[depth] * below
            below = level

        above, levels = places = self.nodes_on(path)
        taken, returns = path[1:].take(levels), returns.take(levels)
        edges.visits[taken] = visits = edges.visits[taken] + 1
        edges.visits[: self.roots] += 1
        q = edges.q[taken]
        edges.q[taken] = q + (returns - q) / visits
        edges.below[above] = edges.below[above] + returns
        return places

    def attach(self, leaves: Array, found: Outcomes) -> Array:
        """Hang the staged nodes below the `[B]` leaves. Gives the leaves that are not ends."""
        parents, live = self.edges.parent[leaves[found.new]], found.live
        leaves, nodes = leaves[live], self.add_staged(found.values)[live]
        first_edges = self.open_best(np.concatenate([nodes, parents]))[: len(nodes)]
        edges = self.edges
        edges.child[leaves], edges.choice[leaves] = nodes, first_edges
        edges.reward[leaves], edges.discount[leaves] = found.rewards[live], found.discounts[live]
        edges.below[leaves] = found.values[live]
        return leaves

    def subtrees(self, tops: Array, simulations: int) -> tuple[Forest, Places, Array]:
        """Copy what hangs below the edges `tops`, with room for so many more simulations.

        Gives the new forest, all of its nodes, and the ids that those have in this one.
        """
        old_edges: list[Array] = []
        levels: list[Array] = []
        level_edges, roots = tops, np.arange(len(tops))
        while not levels or len(level_edges):
            levels.append(roots + len(levels) * len(tops))
            old_edges.append(level_edges)
            nodes = self.edges.child[level_edges]
            groups, level_edges = self.edges_of(nodes[nodes != NO_NODE])
            roots = groups.spread(roots[nodes != NO_NODE])
        kept = np.concatenate(old_edges)
        inner = (self.edges.child[kept] != NO_NODE).nonzero()[0]
        old_nodes = self.edges.child[kept[inner]]

        width, room = self.slots.weight.shape[1], len(tops) * simulations
        new = Forest(
            len(tops), self.actions, width, len(inner) + room, len(kept) + 2 * (room + len(tops))
        )
        new.edge_count, new.node_count = len(kept), len(inner)
        _copy_rows(self.edges, kept, new.edges)
        _copy_rows(self.nodes, old_nodes, new.nodes)
        _copy_rows(self.slots, old_nodes, new.slots)

        edge_ids, node_ids = np.zeros(self.edge_count, np.intp), np.zeros(self.node_count, np.intp)
        edge_ids[kept], node_ids[old_nodes] = np.arange(len(kept)), np.arange(len(old_nodes))
        new.edges.child[inner] = np.arange(len(inner))
        new.edges.parent[: len(kept)] = node_ids[self.edges.parent[kept]]
        new.edges.choice[: len(kept)] = edge_ids[self.edges.choice[kept]]
        new.slots.edges[: len(inner)] = edge_ids.take(new.slots.edges[: len(inner)])
        return new, Places(inner, np.concatenate(levels).take(inner)), old_nodes

    def reserve(self, count: int) -> None:
        """Make sure that `count` more edges can be opened."""
        if self.edge_count + count > len(self.edges.prior):
            size = (self.edge_count + count) * 3 // 2
            grown = allocate(lambda: EdgeTable.blank(size), f"{size:,} edges")
            for old, new in zip(self.edges, grown, strict=True):
                new[: self.edge_count] = old[: self.edge_count]
            self.edges = grown

    def _widen(self, width: int) -> None:
        (capacity, old_width), used = self.slots.weight.shape, self.node_count
        if width > old_width:
            width = min(self.actions, width + width // 4)  # Spare slots make this rare.
            slots = _tables(capacity, 0, width, self.actions)[2]
            slots.weight[:used], slots.action[:used] = _TAKEN, self.actions
            for old, new in zip(self.slots, slots, strict=True):
                new[:used, :old_width] = old[:used]
            self.slots = slots


def _tables(
    nodes: int, edges: int, width: int, actions: int
) -> tuple[EdgeTable, NodeTable, SlotTable]:
    size = (
        8 * (edges * len(EdgeTable._fields) + nodes * len(NodeTable._fields)) + 14 * nodes * width
    )

    def build() -> tuple[EdgeTable, NodeTable, SlotTable]:
        np.empty(size, np.uint8)  # The system may grant in parts what it would refuse as a whole.
        slots = SlotTable.zeros(nodes, width, actions)
        return EdgeTable.blank(edges), NodeTable.zeros(nodes), slots

    return allocate(build, f"{nodes:,} nodes in all roots, which need {size / 1e9:,.1f} GB")


def _copy_rows(source: tuple[Array, ...], rows: Array, target: tuple[Array, ...]) -> None:
    for old, new in zip(source, target, strict=True):
        new[: len(rows)] = old.take(rows, 0)
