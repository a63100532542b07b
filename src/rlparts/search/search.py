"""The state of a batch of trees: its tables, their growth, and the calls of the kernels.

Only `select`, `set_awaited` and `expand` change what a `Search` shows. Anything else builds a
new one aside, past the rows of the tables that are in use, and one assignment then publishes it. So
an error or a Ctrl-C leaves the old one whole. Nodes that no root leads to stay until a table fills.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs
import numpy as np

from rlparts.nest import map_leaves
from rlparts.root.legal import Floats
from rlparts.saving.state import VERSION, check_version
from rlparts.search import kernels, saving
from rlparts.search.answers import fault_error, legal_priors, numbers_of
from rlparts.search.kernels import (
    ACTION,
    AWAITED,
    DEPTH,
    EDGES,
    NODE,
    NODES,
    NONE,
    REMAINING,
    ROOT,
    SELECTED,
    STATE,
    Trees,
)
from rlparts.search.rules import PUCT, GumbelRule, Nodes, Rule, halving_of
from rlparts.search.state_store import StateStore, store_of
from rlparts.validation import (
    Array,
    State,
    ValidationError,
    as_floats,
    check_shape,
    describe,
    invalid,
)

_NODES_A_ROOT = 2048  # The room that a larger budget starts with.
_MOST_CELLS = 2**20  # In one `[N, A]` array that a rule is given.
_MOST_SPARE_EDGES = 2**26  # A GiB. The table grows if they are needed.
_MOST_IDS = 2**31 - 1
_COMPILED = PUCT.score, GumbelRule.score  # A descent can do without calling these.


class Branch(NamedTuple):
    action: int
    child: int
    visits: int
    q: float
    prior: float


@attrs.define(eq=False)
class Search:
    """B trees.

    Attributes:
        states: The caller's, with as many rows as the table of nodes.
        columns: P, or None for a tree without `players`.
        plan: What the rule's `start` gave.
        queue: Room for the kernels to list nodes.
    """

    trees: Trees
    states: StateStore
    rule: Rule
    columns: int | None
    plan: Any
    queue: Array

    @classmethod
    def blank(
        cls, rule: Rule, actions: int, columns: int | None, states: Any, budgets: Array, edges: int
    ) -> Search:
        """Return a search whose roots have no nodes yet. Those will have `edges` edges in all."""
        count = len(budgets)
        nodes = 2 * count + int(np.minimum(budgets, _NODES_A_ROOT).sum())
        edges = _edges_for(nodes, edges, count, actions)
        trees = _new_trees(count, columns or 1, _settings(rule, actions, columns), nodes, edges)
        store = _resized(store_of(states, count), nodes, np.arange(0))
        return cls(trees, store, rule, columns, None, np.empty((3, nodes), np.int64))

    # Room

    def has_room_for(self, leaves: int) -> bool:
        """Whether some budget is left, and the tables could take `leaves` rows for every root."""
        trees = self.trees
        used, _, _, _, remaining = trees.counts.tolist()
        rows = leaves * len(trees.roots)
        return bool(
            remaining and used + rows <= len(trees.nodes) and rows <= trees.selection.shape[1]
        )

    def with_room(self, rows: int, edges: int = 0) -> Search:
        """Return this search, or a copy with room for `rows` more nodes and `edges` more edges."""
        search = self
        if self.trees.counts.item(NODES) + rows > len(self.trees.nodes):
            search = self.compacted(rows)
        trees = search.trees
        used = trees.counts.item(EDGES)
        if used + edges > len(trees.edges):
            grown = _new_trees(0, 1, trees.settings, 0, used + edges + used // 2).edges
            grown[:used] = trees.edges[:used]
            trees = trees._replace(edges=grown)
        if rows > trees.selection.shape[1]:
            more = np.zeros((4, rows), np.int64)
            trees = trees._replace(selection=np.concatenate([trees.selection, more], 1))
        return search if trees is search.trees else attrs.evolve(search, trees=trees)

    def compacted(self, spare: int | None) -> Search:
        """Return a copy of the nodes that roots lead to, with room for `spare` more.

        It also has room for some of the budgets or, with None, no room at all.
        """
        old, roots = self.trees, len(self.trees.roots)
        ids = self.queue[NODE, : kernels.list_all(old, self.queue)]
        edge_counts = old.nodes["edge_count"][ids]
        rows, edges = old.counts.item(SELECTED), int(edge_counts.sum())
        size = len(ids) + rows  # The states of the selected rows will need ids.
        if spare is not None:
            budgets = min(int(old.roots["remaining"].sum()), max(size, _NODES_A_ROOT * roots))
            size += spare + max(budgets, size // 4)
            edges = _edges_for(size, edges, int(np.count_nonzero(edge_counts)), len(old.arms))
        new = _new_trees(roots, old.rewards.shape[1], old.settings, size, edges)
        new = new._replace(halving=old.halving, selection=old.selection.copy())
        new.roots[:], new.bounds[:] = old.roots, old.bounds
        new.counts[SELECTED:] = old.counts[SELECTED:]
        nodes = new.nodes
        kernels.copy_all(old, ids, new)
        new.counts[NODES] += rows

        states = _resized(self.states, size, nodes["state"][: len(ids)].astype(np.intp))
        nodes["state"][: len(ids)] = np.arange(len(ids))
        new.roots["node"] = np.arange(roots)
        if rows:
            new_ids = np.zeros(len(old.nodes), np.int64)
            new_ids[ids] = np.arange(len(ids))
            new.selection[NODE, :rows] = new_ids[old.selection[NODE, :rows]]
            new.selection[STATE, :rows] = nodes["parent"][new.selection[NODE, :rows]]
        return attrs.evolve(self, trees=new, states=states, queue=np.empty((3, size), np.int64))

    def set_awaited(self, rows: int) -> None:
        """Take back the selection, or with the `rows` that it had, undo that."""
        if rows != self.trees.counts.item(SELECTED):
            kernels.set_awaited(self.trees, rows)

    def aside(self) -> Search:
        """Return a search that shares the tables, but whose roots can change by themselves."""
        t = self.trees
        own = t.roots.copy(), t.bounds.copy(), t.halving, t.selection.copy(), t.counts.copy()
        trees = Trees(t.nodes, t.edges, t.rewards, *own, t.settings, t.arms)
        return Search(trees, self.states, self.rule, self.columns, self.plan, self.queue)

    # Simulations

    def select(self, leaves: int) -> tuple[Any, Array]:
        """Select up to `leaves` rows a root, for which there must be room, unless some await."""
        trees = self.trees
        if type(self.rule).score not in _COMPILED and not trees.counts.item(AWAITED):
            self._select_by_custom_rule(leaves)
        rows = kernels.quick_select(trees, leaves)
        actions = trees.selection[ACTION, :rows].copy()
        return self.states.read(trees.selection[STATE, :rows]), actions

    def _select_by_custom_rule(self, leaves: int) -> None:
        """Take one row a root at a time. Between them, the rule scores the nodes that changed."""
        trees, rows = self.trees, 0
        self.set_awaited(0)  # An earlier call may have been interrupted.
        for _ in range(leaves):
            self._score_stale_nodes()
            before, rows = rows, kernels.quick_select(trees, 1)
            if rows == before:
                break
        if leaves > 1:
            selection = trees.selection[:, :rows]
            selection[:] = selection[:, selection[ROOT].argsort(kind="stable")]
        trees.counts[AWAITED] = rows

    def _score_stale_nodes(self) -> None:
        name = f"{type(self.rule).__name__}.score"
        step = max(1, _MOST_CELLS // len(self.trees.arms))
        while True:
            count = kernels.list_stale(self.trees, self.queue)
            if not count:
                return
            for start in range(0, count, step):
                entries = self.queue[:, start : min(start + step, count)].copy()
                scores = as_floats(name, self.rule.score(self.nodes(entries, with_pending=True)))
                check_shape(name, scores, (entries.shape[1], len(self.trees.arms)))
                row = kernels.store_choices(self.trees, entries, np.array(scores, order="C"))
                if row != NONE:
                    got = f"one at depth {entries[DEPTH, row]} of root {entries[ROOT, row]}"
                    raise invalid(name, "no NaN at a legal action", got)

    def expand(
        self,
        lenient: bool,
        priors: Any,
        values: Any,
        legal_mask: Any,
        states: Any,
        chance: Any,
        players: Any,
        rewards: Any = None,
        discounts: Any = None,
    ) -> None:
        """Answer the selected rows. The arguments are those of `SearchTree.expand`."""
        trees, old_states = self.trees, self.states
        nodes, edges, _, rows, _ = trees.counts.tolist()
        if not rows and len(trees.roots):
            raise invalid("expand", "a call to select first", "no selected edge at any root")
        numbers = numbers_of(rows, self.columns, values, rewards, discounts, chance, players)
        weights, cells = legal_priors(numbers, len(trees.arms), priors, legal_mask)
        if edges + len(weights) > len(trees.edges):
            self.trees = trees = self.with_room(0, len(weights)).trees
        self.states = old_states.written(nodes - rows, rows, states)
        fault, row, action, number = kernels.quick_expand(trees, numbers, weights, cells, lenient)
        if fault:
            self.states = old_states  # They may have widened.
            raise fault_error(fault, trees.selection[ROOT, row], action, number)

    # New roots. These change a search that was set `aside`.

    def plant(self, roots: Array, lenient: bool, *answers: Any) -> None:
        """Give these roots new nodes. The other arguments are those of `expand`."""
        kernels.select_roots(self.trees, roots)
        self.expand(lenient, *answers)

    def children(self, ids: Array, actions: Array) -> Array:
        """Return the visited node that each action leads to from each node, or `NONE`."""
        children = np.empty(len(ids), np.int64)
        kernels.find_children(self.trees, ids.astype(np.int64), actions.astype(np.int64), children)
        return children

    def keep(self, kept: Array, has_plan: bool) -> None:
        """Drop all roots but those of a mask. Unless it still `has_plan`, a new plan follows."""
        t = self.trees
        self.trees = t._replace(roots=t.roots[kept], bounds=t.bounds[kept])
        if has_plan:
            self.plan = self._map_plan(lambda path, rows: rows[kept], self.plan, len(kept))

    def start(self, roots: Array, budgets: Array, priors: Floats, rng: np.random.Generator) -> None:
        """Begin a search at these roots, with new `[n, A]` priors unless that array is empty."""
        t = self.trees
        t.roots["simulations"][roots] = t.roots["remaining"][roots] = budgets
        edges = len(roots) * len(t.arms)
        if t.counts.item(EDGES) + edges > len(t.edges):
            edges = int(t.nodes["edge_count"][t.roots["node"][roots]].sum())
        roomy = self.with_room(len(roots), edges)
        self.trees, self.states, self.queue = roomy.trees, roomy.states, roomy.queue
        if isinstance(self.rule, GumbelRule) and self.rule.gumbel is not None:
            check_shape("gumbel", self.rule.gumbel, (len(self.trees.roots), len(self.trees.arms)))
        kernels.start(self.trees, roots, rng.random(len(roots)), priors, self.queue)
        if type(self.rule).start is not Rule.start and (len(roots) or not len(t.roots)):
            most = int(budgets.max(initial=0))
            simulations = most if (budgets == most).all() else budgets.copy()
            self._keep_plan(roots, self.rule.start(self.roots(roots), simulations, rng))
        self._share_plan()

    def _share_plan(self) -> None:
        """Give the kernels the plan of a `GumbelRule`."""
        t = self.trees
        score = type(self.rule).score
        # A subclass that has its own `score` may have its own kind of plan too.
        has_halving = score is GumbelRule.score or (
            isinstance(self.rule, GumbelRule) and type(self.plan) is dict and "halving" in self.plan
        )
        if has_halving and len(t.roots):
            halving = halving_of(self.plan, len(t.roots), len(t.arms))
            t.roots["planned"] = self.plan["simulations"]
            t.roots["candidates"] = (halving[:, 0] > -np.inf).sum(1)
            self.trees = t._replace(halving=halving)

    def _keep_plan(self, roots: Array, plan: Any) -> None:
        def merged(path: str, new: Array, old: Array) -> Array:
            rows = old.astype(np.result_type(old, new))
            rows[roots] = new
            return rows

        if len(roots) == len(self.trees.roots):
            self.plan = plan
        else:
            # The old plan must have a row for each root too, before rows of it are replaced.
            self._map_plan(lambda path, rows: rows, self.plan, len(self.trees.roots))
            self.plan = self._map_plan(merged, plan, len(roots), self.plan)

    def _map_plan(self, function: Any, plan: Any, rows: int, *others: Any) -> Any:
        """`map_leaves`, for a plan that must have `rows` rows in each leaf."""

        def checked(path: str, leaf: Any, *rest: Any) -> Any:
            if not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (rows,):
                expected = "None or arrays with a row for each root, as some roots go on"
                raise invalid(f"{type(self.rule).__name__}.start", expected, describe(leaf))
            return function(path, leaf, *rest)

        return map_leaves(checked, plan, *others)

    # Reading

    def roots(self, roots: Array | None = None) -> Nodes:
        """Return these roots, or all, as a rule sees them."""
        ids = self.trees.roots["node"]
        entries = np.zeros((3, len(ids) if roots is None else len(roots)), np.int64)
        entries[ROOT] = np.arange(len(ids)) if roots is None else roots
        entries[NODE] = ids if roots is None else ids[roots]
        return self.nodes(entries)

    def nodes(self, entries: Array, with_pending: bool = False) -> Nodes:
        """Return the nodes that a queue lists."""
        shape = entries.shape[1], len(self.trees.arms)
        legal, by_action = np.zeros(shape, bool), np.zeros((3, *shape))
        by_node = np.empty((4, shape[0]))
        kernels.read_nodes(self.trees, entries, with_pending, legal, by_action, by_node)
        return Nodes(
            priors=by_action[0],
            legal_mask=legal,
            visits=by_action[1],
            q_values=by_action[2],
            value=by_node[0],
            raw_value=by_node[1],
            depth=entries[DEPTH].copy(),
            root=entries[ROOT].copy(),
            bounds=by_node[2:],
            plan=self.plan,
        )

    def node(self, root: int, at: int, depth: int) -> Nodes:
        return self.nodes(np.array([[root], [at], [depth]], np.int64))

    def branches(self, at: int) -> list[Branch]:
        """Return a node's visited edges, the most visited first, and then by Q."""
        nodes, node = self.trees.nodes, self.trees.nodes[at]
        edges = self.trees.edges[node["first_edge"] :][: node["opened"]].tolist()
        branches = [
            Branch(action, child, int(nodes["visits"][child]), nodes["q"][child], prior)
            for prior, action, child in edges
            if nodes["visits"][child]
        ]
        return sorted(branches, key=lambda each: (-each.visits, -each.q, each.action))

    @property
    def remaining(self) -> int:
        return self.trees.counts.item(REMAINING)  # type: ignore[no-any-return]

    def selected(self) -> Array:
        return self.trees.selection[ROOT, : self.trees.counts.item(AWAITED)].copy()

    def at_roots(self, field: str) -> Array:
        """Return one field of each root's node."""
        values: Array = self.trees.nodes[field][self.trees.roots["node"]]
        return values

    # Pickles

    def checkpoint_state(self) -> State:
        """Return the nodes that roots lead to, as plain data. Their ids go by ascending depth."""
        search = self.compacted(None)
        t = search.trees
        rows = t.counts.item(SELECTED)
        count = t.counts.item(NODES) - rows
        return {
            "version": VERSION,
            "actions": len(t.arms),
            "columns": self.columns,
            "nodes": _columns(t.nodes[:count]),
            "edges": _columns(t.edges),
            "roots": _columns(t.roots),
            "rewards": t.rewards[:count],
            "bounds": t.bounds,
            "selected": t.selection[:, : t.counts.item(AWAITED)],
            "states": search.states.read(np.arange(count)),
            "plan": self.plan,
        }

    @classmethod
    def restored(cls, rule: Rule, state: State) -> Search:
        """Return the search of a `checkpoint_state`, unless kernels could not run on that."""
        check_version(state["version"])
        saving.check_tables(state)
        count, rows = len(state["rewards"]), state["selected"].shape[1]
        size, settings = count + rows, _settings(rule, state["actions"], state["columns"])
        edges = len(state["edges"]["prior"])
        t = _new_trees(len(state["bounds"]), state["columns"] or 1, settings, size, edges)
        for table, name in ((t.nodes[:count], "nodes"), (t.edges, "edges"), (t.roots, "roots")):
            for field, values in state[name].items():
                table[field] = values
        t.rewards[:count], t.bounds[:] = state["rewards"], state["bounds"]
        t.nodes["pending"] = t.nodes["listed"] = 0
        t.nodes["is_stale"], t.nodes["state"] = True, np.arange(size)
        t.roots["node"], t.roots["candidates"] = np.arange(len(t.roots)), 0
        t.counts[:] = size, edges, 0, 0, t.roots["remaining"].max(initial=0)
        t = t._replace(selection=state["selected"].astype(np.int64, "C"))
        states = _resized(store_of(state["states"], count), size, np.arange(count))
        queue = np.empty((3, size), np.int64)
        search = cls(t, states, rule, state["columns"], state["plan"], queue)
        search.set_awaited(rows)
        search._share_plan()
        return search


def _settings(rule: Any, actions: int, columns: int | None) -> Array:
    options = rule._options_() if type(rule).score in _COMPILED else {"kind": kernels.CUSTOM}
    options |= {"uses_bounds": rule.uses_bounds, "least_discount": 0 if columns else -1}
    return kernels.settings_record(actions, **options)


def _columns(table: Array) -> dict[str, Array]:
    return {name: table[name].copy() for name in table.dtype.names or ()}


def _edges_for(nodes: int, edges: int, parents: int, actions: int) -> int:
    """Return the room for the edges of `nodes` nodes, if `parents` nodes have `edges` so far."""
    expected = nodes * edges * 9 // (8 * parents or 1)
    return max(edges, min(nodes * actions, expected, edges + _MOST_SPARE_EDGES))


def _new_trees(roots: int, players: int, settings: Array, nodes: int, edges: int) -> Trees:
    try:
        if max(nodes, edges) > _MOST_IDS:
            raise MemoryError
        return kernels.new_trees(roots, players, settings, nodes, edges)
    except MemoryError as error:
        raise _too_large(f"{nodes:,} nodes and {edges:,} edges in all roots") from error


def _resized(states: StateStore, count: int, kept: Array) -> StateStore:
    try:
        return states.resized(count, kept)
    except (MemoryError, ValueError, RuntimeError) as error:  # As NumPy, torch and JAX say it.
        raise _too_large(f"{count:,} nodes in all roots, whose states do not fit") from error


def _too_large(got: str) -> ValidationError:
    remedy = "Search fewer roots at once, or with fewer simulations."
    return invalid("simulations", "a tree that fits in memory", got, remedy)
