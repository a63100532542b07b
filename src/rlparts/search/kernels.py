"""The search itself, as plain loops that Numba compiles.

Python handles no signal inside a kernel, and every counter is in the arrays, so each call is made
whole or not at all. Kernels check no bounds and allocate nothing. All are in this one file, because
Numba's cache would miss a change in another.

A node holds the statistics of the edge that leads to it. It has one edge for each legal action.
Its first `opened` edges have a node. A built-in rule looks only at those, and at the unopened ones
that it could take next, which are moved up to follow them. So it is quick however many there are.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numba
import numpy as np

from rlparts.root import gumbel, playouts
from rlparts.root.legal import LARGE, SMALL
from rlparts.validation import Array, DType

Function = TypeVar("Function", bound=Callable[..., Any])

NONE = -1
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
PUCT, GUMBEL, CUSTOM = range(3)  # Kinds of rule. A custom one is scored in Python.
RAW_Q, BY_SIBLINGS, BY_TREE = range(3)  # How PUCT scales Q.

# `Trees.counts` has the node ids and the edges in use, the rows that are selected, the rows that
# `expand` must answer (0 until the selection is whole), and the most simulations left at a root.
NODES, EDGES, SELECTED, AWAITED, REMAINING = range(5)
ROOT, NODE, DEPTH = range(3)  # The rows of `Trees.queue`. `Trees.selection` has the first two,
STATE, ACTION = 2, 3  # and then the state above each selected edge, and its action.
DISCOUNT, CHANCE, PLAYER, VALUES = range(4)  # The rows of `numbers`: then P values, and P rewards.

# What `expand` can find wrong.
OK, BAD_DISCOUNT, WAS_AN_END, BAD_REWARD, BAD_VALUE, BAD_PLAYER = range(6)
BAD_PRIOR, NO_ACTION, NO_MASS = range(6, 9)


_njit: Any = functools.partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call. Without reference counts, calls are cheap."""
    return cast(Function, _njit(function, no_cpython_wrapper=True, forceinline=True))


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and keep the result on disk."""
    compiled = _njit(function)
    with contextlib.suppress(RuntimeError):  # If no folder can be written, not even the user's.
        compiled.enable_caching()
    return cast(Function, compiled)


# The cache cannot see a change in these, so change this file along with any of them.
exploration = helper(playouts.exploration)
squared_owed_visits = helper(playouts.squared_owed_visits)
halving_round, unvisited_q = helper(gumbel.halving_round), helper(gumbel.unvisited_q)
logits_per_q = helper(gumbel.logits_per_q)


class Node(Protocol):
    """A node, and the edge that leads to it. One with visits and no edges is a game's end."""

    visits: float  # Its own evaluation counts as the first.
    q: float  # The edge's mean return, for the player who takes it.
    pending: int  # The selected rows that go through it.
    first_edge: int
    edge_count: int
    opened: int
    listed: int  # How many edges a built-in rule looks at, or 0 until they are in order.
    value_sum: float  # Of the returns from here, for the player who moves here.
    discount: float
    raw_value: float
    rest: float  # The summed priors of the edges past the listed ones.
    scored_span: float  # Under a custom rule, the width of the bounds on Q when it last chose.
    parent: int  # It is set by each descent, so it is right wherever a row is pending.
    player: int
    is_chance: int
    is_stale: int  # Under a custom rule, whether it has changed since it last chose.
    choice: int  # Under a custom rule, the index of the edge to take next.
    state: int  # The row of its state.
    key: int  # A random number, which orders its actions of equal priors, or its outcomes.


class Edge(Protocol):
    prior: float
    action: int
    child: int


class Root(Protocol):
    node: int
    simulations: int
    remaining: int
    planned: int  # Under Gumbel, the simulations of its sequential halving,
    candidates: int  # and how many actions start it. Otherwise 0.


class Arm(Protocol):
    """An edge as a rule sees it. A pending row is a visit, which on a new edge has lost."""

    prior: float
    visits: float
    q: float
    score: float
    action: int
    is_blocked: int  # Whether it is new and selected already.


class Settings(Protocol):
    """The rule's options, and the tree's."""

    kind: int
    actions: int
    uses_bounds: int
    least_discount: int
    normalize: int
    c: float
    base: float
    fpu: float  # NaN for None.
    forced: float
    c_visit: float
    c_scale: float


def record_type(protocol: type) -> DType:
    fields = [(k, "i4" if kind is int else "f8") for k, kind in protocol.__annotations__.items()]
    return np.dtype(fields, align=True)


NODE_TYPE, EDGE_TYPE, ROOT_TYPE = record_type(Node), record_type(Edge), record_type(Root)
ARM_TYPE, SETTINGS_TYPE = record_type(Arm), record_type(Settings)


def settings_record(actions: int, **options: Any) -> Array:
    """Return an array of one `Settings`. The options that are left out are 0."""
    options["actions"] = actions
    values = tuple([options.get(name, 0) for name in Settings.__annotations__])
    return np.array([values], SETTINGS_TYPE)


Nodes = Sequence[Node]
Edges = Sequence[Edge]
Arms = Sequence[Arm]


class Trees(NamedTuple):
    """B trees, with P numbers in each return. They share the tables of nodes and edges."""

    nodes: Any
    edges: Any
    rewards: Array  # [nodes, P]
    roots: Any
    bounds: Array  # [B, P, 2]: the least and the greatest Q of each player in this search.
    halving: Array  # [B, 2, A] under Gumbel: the candidates' scores, and the visits that were kept.
    selection: Array  # [4, rows]
    counts: Array
    settings: Any  # One record.
    arms: Any  # Room for the arms of one node.


def new_trees(roots: int, players: int, settings: Array, nodes: int, edges: int) -> Trees:
    """Allocate empty tables. Their rows cost memory only once they are used."""
    return Trees(
        np.zeros(nodes, NODE_TYPE),
        np.empty(edges, EDGE_TYPE),
        np.zeros((nodes, players)),
        np.zeros(roots, ROOT_TYPE),
        np.zeros((roots, players, 2)),
        np.zeros((0, 2, 0)),
        np.zeros((4, roots), np.int64),
        np.zeros(5, np.int64),
        settings,
        np.empty(settings["actions"].item(), ARM_TYPE),
    )


def with_fixed_types(function: Any, *examples: Any) -> Any:
    """Return a kernel for trees and arguments just like these, which it then does not inspect.

    That saves a fifth of a simulation of one game. Any array must be contiguous.
    """
    examples = new_trees(0, 1, settings_record(1), 0, 0), *examples
    return function.compile(tuple(map(numba.typeof, examples)))


# Rules. Each writes the scores of a node's first `count` arms.


@helper
def score_puct(
    arms: Arms, count: int, value: float, low: float, high: float, at_root: bool, rule: Settings
) -> None:
    """PUCT, from Rosin 2011 as AlphaZero and MuZero have it. `low` and `high` are the tree's."""
    if rule.normalize == BY_SIBLINGS:
        low = high = value
    visits, visited_prior = 0.0, 0.0
    for i in range(count):
        arm = arms[i]
        if arm.visits:
            visits += arm.visits
            visited_prior += arm.prior
            if rule.normalize == BY_SIBLINGS:
                low, high = min(low, arm.q), max(high, arm.q)
    span = max(high - low, 1e-8)
    if rule.normalize == RAW_Q:
        low, span = 0.0, 1.0
    else:
        value = min(max((value - low) / span, 0.0), 1.0)
    urgency = 0.0 if math.isnan(rule.fpu) else value - rule.fpu * math.sqrt(visited_prior)
    weight = math.sqrt(visits + 1) * exploration(visits + 1, rule.c, rule.base)
    for i in range(count):
        arm = arms[i]
        q = (arm.q - low) / span if arm.visits else urgency
        arm.score = q + weight * arm.prior / (arm.visits + 1)
        if at_root and 0 < arm.visits**2 < squared_owed_visits(arm.prior, visits, rule.forced):
            arm.score = math.inf


@helper
def score_gains(arms: Arms, count: int, raw_value: float, rule: Settings) -> float:
    """Write the logits that Q adds, less those of an unvisited action. Returns the visits."""
    visits, most, prior_sum, q_sum, visited = 0.0, 0.0, 0.0, 0.0, 0
    low, high = math.inf, -math.inf
    for i in range(count):
        arm = arms[i]
        if arm.visits:
            visits += arm.visits
            visited += 1
            prior_sum += arm.prior + gumbel.LEAST_PRIOR
            q_sum += (arm.prior + gumbel.LEAST_PRIOR) * arm.q
            most, low, high = max(most, arm.visits), min(low, arm.q), max(high, arm.q)
    unvisited = unvisited_q(raw_value, q_sum, prior_sum, visits)
    if visited < rule.actions:
        low, high = min(low, unvisited), max(high, unvisited)
    scale = logits_per_q(high - low, most, rule.c_visit, rule.c_scale)
    for i in range(count):
        arms[i].score = (arms[i].q - unvisited) * scale if arms[i].visits else 0.0
    return visits


@helper
def score_gumbel(arms: Arms, count: int, raw_value: float, rest: float, rule: Settings) -> None:
    """Below a root, from Danihelka et al. 2022: the improved policy, less the share of visits."""
    visits, top = score_gains(arms, count, raw_value, rule), -math.inf
    for i in range(count):
        top = max(top, arms[i].score)
    total = rest * math.exp(-top) if rest else 0.0
    for i in range(count):
        arm = arms[i]
        arm.score = (arm.prior + gumbel.LEAST_PRIOR) * math.exp(arm.score - top)
        total += arm.score
    for i in range(count):
        arms[i].score = arms[i].score / total - arms[i].visits / (visits + 1)


@helper
def score_halving(
    arms: Arms, count: int, raw_value: float, plan: Array, simulations: int, rule: Settings
) -> None:
    """At a root, sequential halving: only candidates with the visits that are due can be taken."""
    done, candidates = score_gains(arms, count, raw_value, rule), 0
    for i in range(count):
        done -= plan[1, arms[i].action]
        if plan[0, arms[i].action] > -math.inf:
            candidates += 1
    due, _ = halving_round(max(candidates, 1), simulations, min(int(done), simulations - 1))
    for i in range(count):
        arm = arms[i]
        is_due = arm.visits - plan[1, arm.action] == due
        arm.score = arm.score + plan[0, arm.action] if is_due else -math.inf


@helper
def score_chance(arms: Arms, count: int, offset: float, rule: Settings) -> None:
    """Take the outcome that holds the next point of [0, 1), which they share in order of action.

    From a random offset, each point is a fair draw. Steps of the golden ratio spread them evenly.
    """
    visits = 0.0
    for i in range(count):
        visits += arms[i].visits
    low, high = 0, rule.actions - 1
    point = (offset + visits * GOLDEN_RATIO) % 1 * mass_up_to(arms, count, high)
    while low < high:
        middle = (low + high) // 2
        if mass_up_to(arms, count, middle) > point:
            high = middle
        else:
            low = middle + 1
    for i in range(count):
        arms[i].score = arms[i].action == low


@helper
def mass_up_to(arms: Arms, count: int, action: int) -> float:
    mass = 0.0
    for i in range(count):
        if arms[i].action <= action:
            mass += arms[i].prior
    return mass


# One node


@helper
def shuffled(key: int, action: int) -> int:
    """Hash a node's key and an action to 31 random bits. That is the key of the child, too."""
    bits = (key + (action + 1) * 0x9E3779B9) & 0xFFFFFFFF
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return (bits ^ (bits >> 16)) >> 1


@helper
def known_bounds(bounds: Array, root: int, player: int) -> tuple[float, float]:
    low, high = bounds[root, player, 0], bounds[root, player, 1]
    return (low, high) if low <= high else (0.0, 0.0)


@helper
def bounds_width(bounds: Array, root: int, player: int) -> float:
    """It is -inf before the first Q, so it grows whenever the bounds move."""
    return bounds[root, player, 1] - bounds[root, player, 0]  # type: ignore[no-any-return]


@helper
def widen_bounds(bounds: Array, root: int, player: int, q: float) -> None:
    bounds[root, player, 0] = min(bounds[root, player, 0], q)
    bounds[root, player, 1] = max(bounds[root, player, 1], q)


@helper
def list_arms(nodes: Nodes, edges: Edges, node: Node, count: int, loss: float, arms: Arms) -> None:
    """Write the arms of a node's first `count` edges. With a `loss` of NaN, none is pending."""
    for i in range(count):
        edge, arm = edges[node.first_edge + i], arms[i]
        arm.action, arm.prior = edge.action, edge.prior
        arm.visits, arm.q, arm.is_blocked = 0.0, 0.0, False
        if i < node.opened:
            child = nodes[edge.child]
            arm.visits, arm.q = child.visits, child.q
            if child.pending and not math.isnan(loss):
                arm.visits += child.pending
                if not child.visits:
                    arm.q, arm.is_blocked = loss, True


@helper
def best_arm(arms: Arms, count: int, node: Node) -> int:
    """Return the index of the arm to take, or `NONE` if the descent must wait for `expand`.

    A tie goes to the lowest action, but unvisited arms of equal priors come in a random order.
    """
    best, top, is_tied, any_blocked = NONE, -math.inf, False, False
    for i in range(count):
        arm = arms[i]
        if arm.is_blocked and not node.is_chance:
            any_blocked = True
        elif best == NONE or arm.score > top:
            best, top, is_tied = i, arm.score, False
        elif arm.score == top:
            is_tied = True
            if arm.action < arms[best].action:
                best = i
    if best == NONE or arms[best].is_blocked or (any_blocked and top == -math.inf):
        return NONE
    if not is_tied or arms[best].visits:
        return best
    for i in range(count):
        arm, rival = arms[i], arms[best]
        is_alike = not arm.visits and arm.score == top and arm.prior == rival.prior
        if is_alike and shuffled(node.key, arm.action) > shuffled(node.key, rival.action):
            best = i
    return best


@helper
def swap(edges: Edges, i: int, j: int) -> None:
    """Exchange two edges that have no node."""
    edges[i].prior, edges[j].prior = edges[j].prior, edges[i].prior
    edges[i].action, edges[j].action = edges[j].action, edges[i].action


@helper
def list_likeliest(edges: Edges, node: Node) -> None:
    """List the opened edges, and the unopened one that has the greatest prior."""
    node.listed, node.rest = min(node.opened + 1, node.edge_count), 0.0
    if node.opened == node.edge_count:
        return
    best = first = node.first_edge + node.opened
    top, top_key, rest = edges[first].prior, shuffled(node.key, edges[first].action), 0.0
    for i in range(first + 1, node.first_edge + node.edge_count):
        prior = edges[i].prior
        rest += min(prior, top)
        if prior >= top:
            key = shuffled(node.key, edges[i].action)
            if prior > top or key > top_key:
                best, top, top_key = i, prior, key
    node.rest = rest
    swap(edges, first, best)


@helper
def list_candidates(edges: Edges, node: Node, plan: Array) -> None:
    """List the opened edges of a root, and the candidates of its sequential halving."""
    node.listed = node.opened
    for i in range(node.first_edge + node.opened, node.first_edge + node.edge_count):
        if plan[0, edges[i].action] > -math.inf:
            swap(edges, node.first_edge + node.listed, i)
            node.listed += 1


@helper
def clear_node(node: Node, key: int) -> None:
    node.visits = node.q = node.value_sum = 0.0
    node.first_edge = node.edge_count = node.opened = node.listed = 0
    node.pending = node.state = node.player = 0
    node.parent, node.key = NONE, key


# One simulation


@helper
def choose(t: Trees, root: int, node: Node) -> int:
    """Return the index of the edge that the built-in rule, or chance, takes from a node."""
    rule, arms, at_root = t.settings[0], t.arms, node.parent == NONE
    is_halving = rule.kind == GUMBEL and at_root
    if node.is_chance:
        node.listed = node.edge_count
    elif not node.listed and is_halving:
        list_candidates(t.edges, node, t.halving[root])
    elif not node.listed:
        list_likeliest(t.edges, node)
    count = node.listed
    low, high = known_bounds(t.bounds, root, node.player)
    list_arms(t.nodes, t.edges, node, count, low, arms)
    if node.is_chance:
        score_chance(arms, count, shuffled(node.key, NONE) / 2**31, rule)
    elif is_halving:
        score_halving(arms, count, node.raw_value, t.halving[root], t.roots[root].planned, rule)
    elif rule.kind == GUMBEL:
        score_gumbel(arms, count, node.raw_value, node.rest, rule)
    else:
        score_puct(arms, count, node.value_sum / node.visits, low, high, at_root, rule)
    return best_arm(arms, count, node)


@helper
def add_pending(nodes: Nodes, at: int, rows: int) -> None:
    """Count `rows` more pending rows at a node and at all above it."""
    while at != NONE:
        nodes[at].pending += rows
        nodes[at].is_stale = True
        at = nodes[at].parent


@helper
def descend(t: Trees, root: int) -> bool:
    """Go down to a new edge or a game's end, and select it. Returns whether there was one."""
    nodes, edges, counts, at = t.nodes, t.edges, t.counts, t.roots[root].node
    action = NONE
    while nodes[at].edge_count:
        node = nodes[at]
        index = node.choice if t.settings[0].kind == CUSTOM else choose(t, root, node)
        if index == NONE:
            return False
        edge = edges[node.first_edge + min(index, node.opened)]
        if index >= node.opened:
            swap(edges, node.first_edge + index, node.first_edge + node.opened)
            edge.child = counts[NODES]
            clear_node(nodes[edge.child], shuffled(node.key, edge.action))
            node.opened += 1
            node.listed = 0
        nodes[edge.child].parent = at
        at, action = edge.child, edge.action
    add_pending(nodes, at, 1)
    row = counts[SELECTED]
    t.selection[ROOT, row], t.selection[NODE, row] = root, at
    t.selection[STATE, row], t.selection[ACTION, row] = nodes[nodes[at].parent].state, action
    counts[SELECTED] += 1
    counts[NODES] += 1  # Even an end that is found again takes an id, for the row of its state.
    return True


@helper
def awaits_halving(root: Root, node: Node) -> bool:
    """Whether a root is about to drop candidates, for which it needs all of their answers."""
    if not root.candidates or not node.pending or node.is_chance:
        return False
    done = root.simulations - root.remaining + node.pending
    _, left = halving_round(root.candidates, root.planned, done)
    return left < halving_round(root.candidates, root.planned, done - 1)[1]


@kernel
def select(t: Trees, leaves: int) -> int:
    """Select up to `leaves` more rows at each root, unless a selection is awaiting its answer."""
    if not t.counts[AWAITED]:
        for root in range(len(t.roots)):
            node = t.nodes[t.roots[root].node]
            for _ in range(min(leaves, t.roots[root].remaining - node.pending)):
                if awaits_halving(t.roots[root], node) or not descend(t, root):
                    break
        if t.settings[0].kind != CUSTOM:
            t.counts[AWAITED] = t.counts[SELECTED]
    return t.counts[SELECTED]  # type: ignore[no-any-return]


@kernel
def set_awaited(t: Trees, rows: int) -> None:
    """Take back the selection, and then select its first `rows` rows again."""
    for row in range(t.counts[SELECTED]):
        add_pending(t.nodes, t.selection[NODE, row], -1)
    for row in range(rows):
        add_pending(t.nodes, t.selection[NODE, row], 1)
    t.counts[SELECTED] = t.counts[AWAITED] = rows


@helper
def find_fault(leaf: Node, numbers: Array, row: int, least_discount: float) -> tuple[int, float]:
    """Check one row's numbers. Returns what is wrong, and the number at fault."""
    players, discount = (len(numbers) - VALUES) // 2, numbers[DISCOUNT, row]
    if not least_discount <= discount <= 1:
        return BAD_DISCOUNT, discount
    if discount and leaf.visits:
        return WAS_AN_END, discount
    for player in range(players):
        value, reward = numbers[VALUES + player, row], numbers[VALUES + players + player, row]
        if discount and not abs(value) <= LARGE:
            return BAD_VALUE, value
        if not abs(reward) <= LARGE:
            return BAD_REWARD, reward
    mover = numbers[PLAYER, row]
    if discount and not numbers[CHANCE, row] and not (0 <= mover < players and mover % 1 == 0):
        return BAD_PLAYER, mover
    return OK, 0.0


@helper
def normalize(edges: Edges, start: int, stop: int, total: float) -> None:
    """Scale priors that sum to `total` so that they sum to 1. Zeros alone become uniform."""
    if not SMALL < total < LARGE:
        top, total = 0.0, 0.0
        for i in range(start, stop):
            top = max(top, edges[i].prior)
        for i in range(start, stop):
            edges[i].prior = edges[i].prior / top if top else 1.0
            total += edges[i].prior
    for i in range(start, stop):
        edges[i].prior /= total


@helper
def back_up(t: Trees, root: int, at: int, returns: Array) -> None:
    """Count one simulation from a leaf up to its root. `returns` starts as the leaf's values."""
    while True:
        node = t.nodes[at]
        node.pending -= 1
        node.visits += 1
        node.value_sum += returns[node.player]
        node.is_stale = True
        if node.parent == NONE:
            return
        for player in range(len(returns)):
            returns[player] = t.rewards[at, player] + node.discount * returns[player]
        mover = t.nodes[node.parent].player
        node.q += (returns[mover] - node.q) / node.visits
        widen_bounds(t.bounds, root, mover, node.q)
        at = node.parent


@helper
def most_remaining(roots: Sequence[Root]) -> int:
    most = 0
    for root in range(len(roots)):
        most = max(most, roots[root].remaining)
    return most


@kernel
def expand(
    t: Trees, numbers: Array, weights: Array, cells: Array, lenient: bool
) -> tuple[int, int, int, float]:
    """Check the answers to all selected rows, and only then add their nodes and back them up.

    Args:
        numbers: `[3 + 2 * P, N]`. It is overwritten.
        weights: The priors of the legal actions, end to end.
        cells: Where those are in the flattened `[N, A]`. If it is empty, all actions are legal.
        lenient: Whether priors that are all zero count as uniform.

    Returns:
        `OK`, or else a fault with its row, its action and its number.
    """
    nodes, edges, counts, actions = t.nodes, t.edges, t.counts, t.settings[0].actions
    rows, players, free, cell = counts[AWAITED], t.rewards.shape[1], counts[EDGES], 0
    for row in range(rows):
        leaf, start, total = nodes[t.selection[NODE, row]], free, 0.0
        fault, number = find_fault(leaf, numbers, row, t.settings[0].least_discount)
        if fault != OK:
            return fault, row, NONE, number
        goes_on = numbers[DISCOUNT, row] != 0
        while cell < len(weights):
            action = (cells[cell] if len(cells) else cell) - row * actions
            if action >= actions:
                break
            if goes_on:
                if not 0 <= weights[cell] < math.inf:
                    return BAD_PRIOR, row, action, weights[cell]
                edge = edges[free]
                edge.prior, edge.action, edge.child = weights[cell], action, NONE
                total += weights[cell]
                free += 1
            cell += 1
        if goes_on and not total and (free == start or numbers[CHANCE, row] or not lenient):
            return NO_ACTION if free == start else NO_MASS, row, NONE, 0.0
        normalize(edges, start, free, total)
        leaf.choice = free - start  # Until all rows have passed, it must still look like a leaf.

    for row in range(rows):
        root, at = t.selection[ROOT, row], t.selection[NODE, row]
        leaf, returns = nodes[at], numbers[VALUES : VALUES + players, row]
        leaf.first_edge, leaf.edge_count = counts[EDGES], leaf.choice
        leaf.discount, leaf.is_chance = numbers[DISCOUNT, row], numbers[CHANCE, row]
        leaf.state = counts[NODES] - rows + row
        if leaf.discount and not leaf.is_chance:
            leaf.player = numbers[PLAYER, row]
        elif leaf.parent != NONE:
            leaf.player = nodes[leaf.parent].player
        for player in range(players):
            t.rewards[at, player] = numbers[VALUES + players + player, row]
            returns[player] = returns[player] if leaf.discount else 0.0
        leaf.raw_value = returns[leaf.player]
        back_up(t, root, at, returns)
        counts[EDGES] += leaf.edge_count
        t.roots[root].remaining -= 1
    counts[SELECTED] = counts[AWAITED] = 0
    counts[REMAINING] = most_remaining(t.roots)
    return OK, 0, NONE, 0.0


# Whole trees. A `queue` is `[3, nodes]`, and lists nodes by ascending depth.


@kernel
def select_roots(t: Trees, roots: Array) -> None:
    """Give these roots blank nodes, and select those, so that `expand` fills them."""
    for row in range(len(roots)):
        at = t.counts[NODES] + row
        clear_node(t.nodes[at], 0)
        t.nodes[at].pending = 1
        t.roots[roots[row]].node = t.selection[NODE, row] = at
        t.selection[ROOT, row] = roots[row]
    t.counts[NODES] += len(roots)
    t.counts[SELECTED] = t.counts[AWAITED] = len(roots)


@helper
def push(queue: Array, size: int, root: int, at: int, depth: int) -> int:
    queue[ROOT, size], queue[NODE, size], queue[DEPTH, size] = root, at, depth
    return size + 1


@helper
def list_subtrees(nodes: Nodes, edges: Edges, queue: Array, size: int) -> int:
    """Add all that is below the `size` nodes in the queue. Returns the new size."""
    head = 0
    while head < size:
        node = nodes[queue[NODE, head]]
        for i in range(node.first_edge, node.first_edge + node.opened):
            size = push(queue, size, queue[ROOT, head], edges[i].child, queue[DEPTH, head] + 1)
        head += 1
    return size


@helper
def copy_node(source: Trees, at: int, target: Trees) -> int:
    """Copy a node and its edges to the end of the target's tables. Returns the new id."""
    new, first = target.counts[NODES], target.counts[EDGES]
    node = source.nodes[at]
    target.nodes[new] = node
    for i in range(node.edge_count):
        target.edges[first + i] = source.edges[node.first_edge + i]
    for player in range(source.rewards.shape[1]):
        target.rewards[new, player] = source.rewards[at, player]
    target.nodes[new].first_edge = first
    target.counts[NODES] += 1
    target.counts[EDGES] += node.edge_count
    return new  # type: ignore[no-any-return]


@kernel
def start(t: Trees, roots: Array, keys: Array, priors: Array, queue: Array) -> None:
    """Begin a search at these roots, with new `[n, A]` priors unless that array is empty.

    Each gets a copy of its node, so that a search which has that node below a root stays whole.
    """
    for row in range(len(roots)):
        root = roots[row]
        t.roots[root].node = copy_node(t, t.roots[root].node, t)
        node = t.nodes[t.roots[root].node]
        node.parent, node.listed, node.key = NONE, 0, keys[row] * 2**31
        if len(priors):
            for i in range(node.first_edge, node.first_edge + node.edge_count):
                t.edges[i].prior = priors[row, t.edges[i].action]
        for player in range(t.bounds.shape[1]):
            t.bounds[root, player, 0], t.bounds[root, player, 1] = math.inf, -math.inf
        push(queue, row, root, t.roots[root].node, 0)
    t.counts[REMAINING] = most_remaining(t.roots)
    for entry in range(list_subtrees(t.nodes, t.edges, queue, len(roots))):
        node = t.nodes[queue[NODE, entry]]
        node.is_stale = True
        for i in range(node.first_edge, node.first_edge + node.opened):
            child = t.nodes[t.edges[i].child]
            if child.visits:
                widen_bounds(t.bounds, queue[ROOT, entry], node.player, child.q)


@kernel
def list_all(t: Trees, queue: Array) -> int:
    """List every node that a root leads to. Returns how many there are."""
    for root in range(len(t.roots)):
        push(queue, root, root, t.roots[root].node, 0)
    return list_subtrees(t.nodes, t.edges, queue, len(t.roots))


@kernel
def copy_all(source: Trees, ids: Array, target: Trees) -> None:
    """Copy the nodes that `list_all` gave into empty tables, with the ids 0, 1, 2, ..."""
    child = len(source.roots)
    for old in ids:
        node = target.nodes[copy_node(source, old, target)]
        for i in range(node.first_edge, node.first_edge + node.opened):
            target.edges[i].child = child
            child += 1
    for at in range(len(ids)):
        node = target.nodes[at]
        for i in range(node.first_edge, node.first_edge + node.opened):
            target.nodes[target.edges[i].child].parent = at


@kernel
def find_children(t: Trees, ids: Array, actions: Array, children: Array) -> None:
    """Write the visited node that each action leads to, or `NONE`."""
    for row in range(len(ids)):
        node, children[row] = t.nodes[ids[row]], NONE
        for i in range(node.first_edge, node.first_edge + node.opened):
            if t.edges[i].action == actions[row] and t.nodes[t.edges[i].child].visits:
                children[row] = t.edges[i].child


# Rules in Python, which see `[N, A]` arrays


@kernel
def read_nodes(
    t: Trees, entries: Array, with_pending: bool, legal: Array, by_action: Array, by_node: Array
) -> None:
    """Lay out the nodes of a queue.

    Args:
        legal: `[N, A]`, all false.
        by_action: `[3, N, A]` zeros, for the priors, the visits and Q.
        by_node: `[4, N]`, for the value, the raw value and the two bounds.
    """
    for row in range(entries.shape[1]):
        node = t.nodes[entries[NODE, row]]
        low, high = known_bounds(t.bounds, entries[ROOT, row], node.player)
        loss = low if with_pending else math.nan
        list_arms(t.nodes, t.edges, node, node.edge_count, loss, t.arms)
        for i in range(node.edge_count):
            arm = t.arms[i]
            legal[row, arm.action], by_action[0, row, arm.action] = True, arm.prior
            if arm.visits:
                by_action[1, row, arm.action], by_action[2, row, arm.action] = arm.visits, arm.q
        by_node[0, row], by_node[1, row] = node.value_sum / node.visits, node.raw_value
        by_node[2, row], by_node[3, row] = low, high


@kernel
def list_stale(t: Trees, queue: Array) -> int:
    """List the nodes that a custom rule has to score, and return how many there are.

    Those are the ones that have changed and, if the bounds have moved, those that the next descent
    would go through. Chance chooses here and now.
    """
    size, listed, head = 0, 0, 0
    for root in range(len(t.roots)):
        if t.roots[root].remaining:
            size = push(queue, size, root, t.roots[root].node, 0)
    while head < size:
        root, at, depth = queue[ROOT, head], queue[NODE, head], queue[DEPTH, head]
        node, head = t.nodes[at], head + 1
        span = bounds_width(t.bounds, root, node.player)
        if node.is_chance:
            node.choice = choose(t, root, node)
        elif node.is_stale or (t.settings[0].uses_bounds and node.scored_span != span):
            listed = push(queue, listed, root, at, depth)
        for index in range(node.opened):
            child = t.edges[node.first_edge + index].child
            if t.nodes[child].edge_count and (t.nodes[child].is_stale or index == node.choice):
                size = push(queue, size, root, child, depth + 1)
        node.is_stale = node.is_stale and not node.is_chance
    return listed


@kernel
def store_choices(t: Trees, entries: Array, scores: Array) -> int:
    """Choose by a rule's `[N, A]` scores. Returns the first row with a legal NaN, or `NONE`."""
    for row in range(entries.shape[1]):
        node = t.nodes[entries[NODE, row]]
        low, _ = known_bounds(t.bounds, entries[ROOT, row], node.player)
        list_arms(t.nodes, t.edges, node, node.edge_count, low, t.arms)
        for i in range(node.edge_count):
            t.arms[i].score = scores[row, t.arms[i].action]
            if math.isnan(t.arms[i].score):
                return row
        node.choice = best_arm(t.arms, node.edge_count, node)
        node.is_stale = False
        node.scored_span = bounds_width(t.bounds, entries[ROOT, row], node.player)
    return NONE


@kernel
def score_nodes(
    settings: Any, legal: Array, by_action: Array, by_node: Array, halving: Array, arms: Any
) -> None:
    """Run a built-in rule on arrays like those of `read_nodes`, and write the scores over Q.

    `by_node` has two more rows: the root if the node is one and else `NONE`, and its simulations.
    """
    rule = settings[0]
    for row in range(len(legal)):
        count, root, raw_value = 0, int(by_node[4, row]), by_node[1, row]
        for action in range(rule.actions):
            if legal[row, action]:
                arm = arms[count]
                arm.action, arm.prior = action, by_action[0, row, action]
                arm.visits, arm.q = by_action[1, row, action], by_action[2, row, action]
                count += 1
            by_action[2, row, action] = -math.inf
        if rule.kind == PUCT:
            value, low, high = by_node[0, row], by_node[2, row], by_node[3, row]
            score_puct(arms, count, value, low, high, root != NONE, rule)
        elif root == NONE:
            score_gumbel(arms, count, raw_value, 0.0, rule)
        else:
            score_halving(arms, count, raw_value, halving[root], int(by_node[5, row]), rule)
        for i in range(count):
            by_action[2, row, arms[i].action] = arms[i].score


quick_select = with_fixed_types(select, 0)
quick_expand = with_fixed_types(expand, np.zeros((0, 0)), np.zeros(0), np.zeros(0, np.intp), False)
