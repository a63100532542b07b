"""Pickled trees: checking their tables, and turning those of format 2 into today's."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlparts.saving.state import VERSION
from rlparts.search.rules import PUCT, GumbelRule, Nodes, Rule  # noqa: F401
from rlparts.validation import Array, State, invalid


def check_tables(state: State) -> None:
    """Refuse a `Search.checkpoint_state` on which a kernel could go out of bounds, or loop."""
    nodes, edges, roots = state["nodes"], state["edges"], state["roots"]
    their_roots, leaves, their_states, _ = state["selected"]
    counts, opened, parents = nodes["edge_count"], nodes["opened"], nodes["parent"]
    ids, tops, players = np.arange(len(counts)), len(state["bounds"]), state["columns"] or 1
    for table, rows in (nodes, len(ids)), (edges, len(edges["action"])), (roots, tops):
        _require(all(column.shape == (rows,) for column in table.values()))
    _require(state["rewards"].shape == (len(ids), players))
    firsts = counts.cumsum() - counts
    _require(_within(counts, 0, state["actions"]) and counts.sum() == len(edges["action"]))
    _require(_within(opened, 0, counts) and np.array_equal(nodes["first_edge"], firsts))
    _require(_within(edges["action"], 0, state["actions"] - 1))
    _require(_within(nodes["player"], 0, players - 1) and counts[:tops].all())
    # The children are all the nodes but the roots, in order, and each comes after its parent.
    is_opened = np.arange(counts.sum()) < (firsts + opened).repeat(counts)
    _require(np.array_equal(edges["child"][is_opened], ids[tops:]))
    _require(np.array_equal(parents, np.append(np.full(tops, -1), ids.repeat(opened))))
    _require(_within(parents, -1, ids - 1) and _within(leaves, tops, len(ids) - 1))
    _require(_within(their_roots, 0, tops - 1) and np.array_equal(their_states, parents[leaves]))
    _require(not counts[leaves].any() and _within(roots["remaining"], 0, roots["simulations"]))
    # A new edge is selected once, and each row has a simulation to spend.
    new = leaves[nodes["visits"][leaves] == 0]
    _require(len(set(new.tolist())) == len(new))
    _require(_within(np.bincount(their_roots, minlength=tops), 0, roots["remaining"]))


def _within(values: Array, low: int, high: Any) -> bool:
    return bool(((values >= low) & (values <= high)).all())


def _require(ok: Any) -> None:
    if not ok:
        raise invalid("tree", "a pickle of a whole search", "one whose tables do not fit together")


class _Saved:
    """Stands in for a private class of format 2: it has its attributes, or a tuple's `items`."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> Any:
        saved = super().__new__(cls)
        saved.items = items
        return saved


class _ObjectPool(_Saved):
    """The states that were a list of objects."""


# Pickles of format 2 name these and the rules, in modules that `older_formats` maps to this one.
Selection = Forest = EdgeTable = NodeTable = SlotTable = Places = Halving = States = _Saved
_Pool = _TorchPool = _JaxPool = _Saved


def upgraded(state: State) -> State:
    """Return the attributes of a pickled `SearchTree` as today's format has them."""
    if "_search_" in state:
        return state
    state = dict(state)
    old, states = state.pop("_selection"), state.pop("_states")
    tables, order, node_ids = _tables_of_format_2(old.forest)
    roots = old.forest.roots
    new_ids = np.zeros(old.forest.edge_count, np.int64)
    new_ids[order] = np.arange(len(order))

    def read_states(path: str) -> Any:
        pool = states._pools[path]
        rows = pool.rows[np.maximum(node_ids, 0)]
        return rows.tolist() if isinstance(pool, _ObjectPool) else rows

    plan = old._plan
    if isinstance(plan, _Saved):
        plan = {
            "halving": np.stack(plan.items[:2], 1),
            "simulations": np.full(roots, old.simulations),
        }
    leaves = new_ids[:0] if old.path is None or not roots else new_ids[old.path[-1]]
    actions = old.forest.edges.items[1][order][leaves]
    selected = [np.arange(len(leaves)), leaves, tables["nodes"]["parent"][leaves], actions]
    bounds = np.tile([np.inf, -np.inf], (roots, 1)) if old._bounds is None else old._bounds.T
    state["_search_"] = tables | {
        "version": VERSION,
        "actions": old.forest.actions,
        "columns": None,
        "roots": {
            "simulations": np.full(roots, old.simulations),
            "remaining": np.full(roots, old.remaining),
        },
        "bounds": bounds[:, None],
        "selected": np.array(selected),
        "states": states._form.build(read_states),
        "plan": plan,
    }
    return state


def _tables_of_format_2(forest: Any) -> tuple[State, list[int], Array]:
    """Format 2 kept edges and nodes apart, and the unopened actions of a node in a row of slots.

    Returns:
        The tables, and for each of their nodes the old id of its edge and that of its node, or -1.
    """
    _, action, child, _, prior, visits, q, below, reward, discount = forest.edges.items
    _, opened, raw_value, total, _, _ = forest.nodes.items
    slot_weight, slot_action, slot_edges = forest.slots.items
    order, nodes, edges = list(range(forest.roots)), [], list[tuple[float, int, int]]()
    for edge in order:
        at, first = child[edge], len(edges)
        if at < 0:
            nodes.append((first, 0, 0))
            continue
        for each in slot_edges[at, : opened[at]].tolist():
            edges.append((prior[each], action[each], len(order)))
            order.append(each)
        unopened = slot_weight[at] >= 0
        rest = slot_weight[at, unopened] / total[at]
        edges += [(*pair, -1) for pair in zip(rest, slot_action[at, unopened], strict=True)]
        nodes.append((first, len(edges) - first, opened[at]))

    def columns(rows: list[Any], **dtypes: type) -> dict[str, Array]:
        table = np.array(rows, list(dtypes.items()))
        return {name: table[name] for name in dtypes}

    new = columns(nodes, first_edge=int, edge_count=int, opened=int)
    parents = np.arange(len(order)).repeat(new["opened"])
    new["parent"] = np.append(np.full(forest.roots, -1), parents)
    new |= {"visits": visits[order], "q": q[order], "value_sum": below[order]}
    new |= {"discount": discount[order], "raw_value": raw_value[child[order]]}
    new["player"] = np.zeros(len(order), int)
    edge_table = columns(edges, prior=float, action=int, child=int)
    return {"nodes": new, "edges": edge_table, "rewards": reward[order, None]}, order, child[order]
