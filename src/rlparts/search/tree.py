"""The search as its caller sees it: the order of the calls, and the checks on each."""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlparts.randomness import Seed, to_generator
from rlparts.root.gumbel import MAX_SIMULATIONS
from rlparts.root.legal import Floats, LegalActions
from rlparts.root.mixer import RootNoiseMixer
from rlparts.search import saving
from rlparts.search.rules import PUCT, GumbelRule, Nodes, Rule, draw_actions, load
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    State,
    as_array,
    as_integers,
    as_mask,
    check_count,
    check_instance,
    check_shape,
    checked,
    describe,
    invalid,
)

if TYPE_CHECKING:
    from rlparts.search.search import Search

_DEFAULT: Any = attrs.NOTHING  # A setting that is left out takes its default from the class.
_NO_PRIORS = np.zeros((0, 0))
_BRANCHES = 5  # That `describe` shows of each node.


@attrs.define(init=False, slots=False, eq=False, repr=False)
class SearchTree(Subclassable):
    """A batch of B Monte Carlo search trees. The loop, the game and the network stay yours.

    Call `select` and `expand` in turn while `remaining`, and then read `policy` and `move`. An
    edge's return is `reward + discount * value`, and each value is from the side of the player to
    move. After an error or a Ctrl-C, a call has been made whole or not at all. It needs the extra
    `rlparts[search]`.

    Args:
        priors: `[B, A]` weights of the roots' actions, at any scale.
        values: `[B]` or `[B, 1]`, the network's value of each root. With `players`, `[B, P]`.
        simulations: The budget, from 1 to 10 million: one number, or `[B]`.
        legal_mask: `[B, A]`. If it is left out, every action is legal.
        states: What `select` should give back for the roots: a list of B objects, or any nest of
            `[B, ...]` arrays or tensors. Objects are never copied; tensors stay on their device.
        chance: `[B]`, the roots at which chance moves. Their priors are probabilities of outcomes,
            and with `players` their Q is player 0's.
        players: `[B]`, who moves at each root, as a column of `values`. Leave it out for one
            player, or for two whose returns sum to 0.
        explore: Whether the mixer's noise goes to the roots: one flag, or `[B]`.
        mixer: Its `explore` is applied once to each root's own priors. The default is None. It can
            be assigned, and then takes effect at the next `advance` or `replace`.
        rule: `PUCT()` by default, a `GumbelRule`, or your own `Rule`.
        seed: An integer, `SeedSequence` or `Generator`, for the attribute `rng`, which draws the
            moves, the order of equal actions and the rule's noise. Pass one `Generator` to all of
            the trees of a run: the same integer draws the same numbers again.

    Raises:
        ValidationError: A value is NaN or above 1e100 in size; a root has no legal action, or no
            weight on one; a legal prior is negative or not finite; shapes differ; the tree does not
            fit in memory. The message names the root.
        ImportError: Numba is missing.
    """

    mixer: RootNoiseMixer | None = attrs.field(
        default=None, **checked(check_instance, "mixer", RootNoiseMixer, optional=True)
    )
    rule: Rule = attrs.field(default=PUCT(), **checked(check_instance, "rule", Rule, fixed=True))
    rng: np.random.Generator = attrs.field(default=None, alias="seed", converter=to_generator)
    _search_: Search = attrs.field(init=False)

    def __init__(
        self,
        priors: ArrayLike,
        values: ArrayLike,
        *,
        simulations: ArrayLike,
        legal_mask: ArrayLike | None = None,
        states: Any = None,
        chance: ArrayLike | None = None,
        players: ArrayLike | None = None,
        explore: ArrayLike = True,
        mixer: RootNoiseMixer | None = _DEFAULT,
        rule: Rule = _DEFAULT,
        seed: Seed = _DEFAULT,
    ) -> None:
        settings: State = {"mixer": mixer, "rule": rule, "seed": seed}
        self.__attrs_init__(**{k: v for k, v in settings.items() if v is not _DEFAULT})
        priors, values = as_array("priors", priors), as_array("values", values)
        if priors.ndim != 2 or not priors.shape[1]:
            remedy = "For one root, add a leading axis."
            raise invalid("priors", "shape (B, A)", f"shape {priors.shape}", remedy)
        if players is not None and (values.ndim != 2 or not values.shape[1]):
            raise invalid("values", "shape (B, P), with `players`", f"shape {values.shape}")
        count, actions = priors.shape
        budgets = _budgets(simulations, count)
        columns = None if players is None else values.shape[1]
        edges = priors.size
        if legal_mask is not None:
            legal_mask = as_mask("legal_mask", legal_mask)
            edges = int(np.count_nonzero(legal_mask))
        blank = load("search").Search.blank
        self._search_ = blank(self.rule, actions, columns, states, budgets, edges)
        answers = priors, values, legal_mask, states, chance, players
        self._plant_(np.arange(count), budgets, explore, answers)

    def __len__(self) -> int:
        """Return B, the number of roots."""
        return len(self._search_.trees.roots)

    def __repr__(self) -> str:
        budget = f"{self.remaining} of {self.simulations} simulations left"
        return f"<{type(self).__name__} of {len(self)} roots, {budget}, {self.rule!r}>"

    def __copy__(self) -> SearchTree:
        raise TypeError("Two trees cannot share their nodes. Use copy.deepcopy.")

    # Simulations

    def select(self, leaves: int = 1) -> tuple[Any, NDArray[np.int64]]:
        """Go down each tree that has budget left, to an edge that is unvisited or ends the game.

        Until `expand`, another call gives the same again. `selected` has the root of each row.

        Args:
            leaves: The most rows for each root. Each is one simulation, and already counts as a
                visit for the later ones. No new edge comes twice, so a small tree may give fewer.
                So may `GumbelRule`, which waits for all answers before it drops candidates.

        Returns:
            For N rows, by ascending root: the states of the nodes that those edges leave, in the
            form in which they were given, and the `[N]` actions. Objects are the tree's own: clone
            one before you change it.

        Raises:
            ValidationError: Every budget is spent, or a rule gave NaN or a wrong shape.
        """
        if type(leaves) is not int or not 0 < leaves <= MAX_SIMULATIONS:
            leaves = check_count("leaves", leaves, 1, MAX_SIMULATIONS)
        search = self._search_
        if not search.has_room_for(leaves):
            if len(self) and not self.remaining:
                expected = f"at most simulations={self.simulations} calls"
                remedy = "Call advance, or build a new tree."
                raise invalid("select", expected, "a spent budget at every root", remedy)
            rows = int(np.minimum(search.trees.roots["remaining"], leaves).sum())
            search = self._search_ = search.with_room(rows)
        return search.select(leaves)

    def expand(
        self,
        priors: ArrayLike,
        values: ArrayLike,
        *,
        rewards: ArrayLike | None = None,
        discounts: ArrayLike | None = None,
        legal_mask: ArrayLike | None = None,
        states: Any = None,
        chance: ArrayLike | None = None,
        players: ArrayLike | None = None,
    ) -> None:
        """Add the nodes that the N selected edges lead to, and back their values up to the roots.

        At a game's end, only `rewards` and `states` are read. Such an edge stays an end, and its Q
        is the mean of the rewards given for it.

        Args:
            priors: `[N, A]` weights of the new nodes' actions, at any scale.
            values: `[N]` or `[N, 1]`, for the player to move at the new nodes, or `[N, P]`.
            rewards: `[N]` or a number, for the player who took the edge, or `[N, P]`. The default
                is 0.
            discounts: `[N]` or a number, from -1 to 1. It is 0 at the game's end and, without
                `players`, negative where the opponent moves next. The default is 1.
            legal_mask: `[N, A]`. If it is left out, every action is legal.
            states: The new nodes' states, in the form of the roots'.
            chance: `[N]`, the new nodes at which chance moves.
            players: `[N]`, who moves at each, if the roots had `players`. Where chance moves, it is
                ignored, and Q is for the player who moved last.

        Raises:
            ValidationError: No `select` came first; an edge that ended the game now goes on; the
                states cannot be stored exactly; the input is bad, as for the constructor.
        """
        answers = priors, values, legal_mask, states, chance, players, rewards, discounts
        self._search_.expand(self._is_lenient_(), *answers)

    # Results

    def policy(self) -> Floats:
        """Return the rule's training target: `[B, A]` probabilities, exactly 0 at illegal actions.

        Where chance moves, those are the probabilities of the outcomes.

        Raises:
            ValidationError: The rule goes by visits, and a root has none yet.
        """
        roots, outcomes = self._roots_to_play_()
        name, mask = f"{type(self.rule).__name__}.policy", roots.legal_mask.copy()
        policy: Any = self.rule.policy(roots)
        if type(self.rule).policy not in (PUCT.policy, GumbelRule.policy):
            legal = LegalActions(mask)
            policy = legal.scatter(legal.normalize(name, legal.gather(name, policy)))
        if outcomes is not None:
            policy = np.where(outcomes.any(1, keepdims=True), outcomes, policy)
        return policy  # type: ignore[no-any-return]

    def move(self, temperature: ArrayLike = 1) -> NDArray[np.int64]:
        """Draw the `[B]` actions to play. Where chance moves, it draws an outcome.

        Args:
            temperature: 0 or more: a number, or `[B]`. `PUCT` draws in proportion to
                `policy() ** (1 / temperature)`. `GumbelRule` drew its noise before the search,
                and multiplies it by this when it chooses among the finalists.

        Raises:
            ValidationError: A temperature is out of range, or as for `policy`.
        """
        roots, outcomes = self._roots_to_play_()
        name, legal = f"{type(self.rule).__name__}.move", roots.legal_mask.copy()
        moves = as_integers(name, self.rule.move(roots, temperature, self.rng))
        moves = check_shape(name, moves, (len(self),)).copy()
        if outcomes is not None:
            at_chance = outcomes.any(1)
            moves[at_chance] = draw_actions(outcomes[at_chance], self.rng)
        chosen = moves[:, None] == np.arange(legal.shape[1])
        _require_roots(name, (chosen & legal).any(1), "a legal action", moves)
        return moves

    def _roots_to_play_(self) -> tuple[Nodes, Floats | None]:
        """Return the roots and, if chance moves at any, its `[B, A]` probabilities, else 0."""
        roots, at_chance = self._search_.roots(), self._search_.at_roots("is_chance")
        if not np.count_nonzero(at_chance):
            return roots, None
        outcomes = np.where(at_chance[:, None], roots.priors, 0)
        roots.visits[:] += outcomes  # So that a rule finds visits there too.
        return roots, outcomes

    # New roots

    def advance(
        self,
        actions: ArrayLike,
        keep: ArrayLike | None = None,
        *,
        simulations: ArrayLike | None = None,
        explore: ArrayLike = True,
    ) -> None:
        """Play `actions`: their nodes become the roots, with their subtrees and a new budget.

        It drops a selection that has not been answered.

        Args:
            actions: `[B]`. A root whose action is -1 stays as it is, with its budget and its noise.
            keep: `[B]`, a mask of the games that go on. They stay in order, and B shrinks.
            simulations: The new budget: one number, or `[B]`. By default each root has its last.
            explore: Whether the mixer's noise goes to the new roots: one flag, or `[B]`.

        Raises:
            ValidationError: A kept game's action is unvisited, or ends the game.
        """
        search, count = self._search_, len(self)
        actions = check_shape("actions", as_integers("actions", actions), (count,))
        keep = np.ones(count, bool) if keep is None else as_mask("keep", keep, (count,))
        moved, explore = keep & (actions != -1), _flags("explore", explore, count)
        last = search.trees.roots["simulations"]
        budgets = _budgets(last if simulations is None else simulations, count, moved)
        children = search.children(search.trees.roots["node"], actions)
        remedy = "Use `replace` for a legal move that the search did not try."
        _require_roots("actions", (children >= 0) | ~moved, "a visited action", actions, remedy)
        goes_on = search.trees.nodes["edge_count"][children] > 0
        expected = "one that does not end the game"
        remedy = "Leave that game out of keep, or pass -1 and `replace` it."
        _require_roots("actions", goes_on | ~moved, expected, actions, remedy)

        def move_down(search: Search) -> None:
            search.trees.roots["node"][moved] = children[moved]
            if not keep.all():
                search.keep(keep, has_plan=(keep & ~moved).any())

        self._start_(move_down, np.flatnonzero(moved[keep]), budgets[moved], explore[moved])

    def replace(
        self,
        roots: ArrayLike,
        priors: ArrayLike,
        values: ArrayLike,
        *,
        simulations: ArrayLike | None = None,
        legal_mask: ArrayLike | None = None,
        states: Any = None,
        chance: ArrayLike | None = None,
        players: ArrayLike | None = None,
        explore: ArrayLike = True,
    ) -> None:
        """Start afresh at n of the roots: for a new game, or a move that was not searched.

        The other roots keep their trees. It drops a selection that has not been answered, unless n
        is 0. Each argument but the first is as in the constructor, with n rows.

        Args:
            roots: A `[B]` mask of booleans, or n different indices.
            simulations: By default each root has its last budget.

        Raises:
            ValidationError: An index is out of range or repeated, or as for the constructor.
        """
        roots = self._indices_(roots)
        if not len(roots):
            if as_array("priors", priors).size:
                raise invalid("priors", "no rows, as `roots` names none", "some")
            return
        last = self._search_.trees.roots["simulations"][roots]
        budgets = _budgets(last if simulations is None else simulations, len(roots))
        self._search_ = self._search_.with_room(2 * len(roots))
        answers = priors, values, legal_mask, states, chance, players
        self._plant_(roots, budgets, explore, answers)

    def _plant_(self, roots: Array, budgets: Array, explore: ArrayLike, answers: Any) -> None:
        def plant(search: Search) -> None:
            search.plant(roots, self._is_lenient_(), *answers)

        order, explore = roots.argsort(), _flags("explore", explore, len(roots))
        self._start_(plant, roots[order], budgets[order], explore[order])

    def _indices_(self, roots: ArrayLike) -> Array:
        array = as_array("roots", roots)
        if array.dtype == bool:
            return np.flatnonzero(check_shape("roots", array, (len(self),)))
        array = as_integers("roots", array).copy()
        if len(np.unique(array)) < len(array) or ((array < 0) | (array >= len(self))).any():
            expected = f"a mask of booleans, or different indices below {len(self)}"
            raise invalid("roots", expected, describe(array.tolist()))
        return array

    def _is_lenient_(self) -> bool:
        return self.mixer is not None and self.mixer.on_zero_mass == "uniform"

    def _start_(
        self, change: Callable[[Search], None], roots: Array, budgets: Array, explore: Array
    ) -> None:
        """Make `change` to a search that is set aside, begin it at these roots, and publish it."""
        old, awaited = self._search_, len(self.selected)
        generators = [self.rng] if self.mixer is None else [self.rng, self.mixer.rng]
        random_states = [rng.bit_generator.state for rng in generators]
        try:
            old.set_awaited(0)
            search = old.aside()
            change(search)
            search.start(roots, budgets, self._noisy_priors_(search, roots, explore), self.rng)
            self._search_ = search
        except BaseException:
            if self._search_ is old:
                old.set_awaited(awaited)
                for rng, state in zip(generators, random_states, strict=True):
                    rng.bit_generator.state = state
            raise

    def _noisy_priors_(self, search: Search, roots: Array, explore: Array) -> Floats:
        """Return the `[n, A]` priors to search these roots with, or none if they keep their own."""
        if self.mixer is None:
            return _NO_PRIORS
        nodes, name = search.roots(roots), "mixer.explore"
        noisy = explore & (search.at_roots("is_chance")[roots] == 0)
        mask = nodes.legal_mask[noisy]
        if len(mask):
            legal = LegalActions(mask)
            mixed = legal.gather(name, self.mixer.explore(nodes.priors[noisy], mask))
            nodes.priors[noisy] = legal.scatter(legal.normalize(name, mixed))
        return nodes.priors

    # Looking inside. Rows that await `expand` do not count here.

    @property
    def visits(self) -> NDArray[np.int64]:
        """`[B, A]`: how often each root's actions were taken, with those that `advance` kept."""
        return self._search_.roots().visits.astype(np.int64)

    @property
    def q_values(self) -> Floats:
        """`[B, A]`: each action's mean return for the root's player, and 0 if it is unvisited."""
        return self._search_.roots().q_values.copy()

    @property
    def value(self) -> Floats:
        """`[B]`: the mean of each root's own value and of the return of each simulation."""
        return self._search_.at_roots("value_sum") / self._search_.at_roots("visits")

    @property
    def priors(self) -> Floats:
        """`[B, A]`: the probabilities that the roots are searched with, noise included."""
        return self._search_.roots().priors.copy()

    @property
    def states(self) -> Any:
        """The states of the roots, in the form in which they were given."""
        return self._search_.states.read(self._search_.at_roots("state").astype(np.intp))

    @property
    def simulations(self) -> int:
        """The greatest budget of any root."""
        return int(self._search_.trees.roots["simulations"].max(initial=0))

    @property
    def remaining(self) -> int:
        """The most simulations that any root has left."""
        return self._search_.remaining

    @property
    def finished(self) -> NDArray[np.bool_]:
        """`[B]`: the roots whose budget is spent."""
        finished: NDArray[np.bool_] = self._search_.trees.roots["remaining"] == 0
        return finished

    @property
    def selected(self) -> NDArray[np.int64]:
        """`[N]`: the root of each row that awaits `expand`."""
        return self._search_.selected()

    def _root_node_(self, root: int) -> int:
        return int(self._search_.trees.roots["node"][check_count("root", root, 0, len(self) - 1)])

    def node(self, root: int = 0, path: Sequence[int] | Array = ()) -> Nodes:
        """Return, as `Nodes` of one row, the node that these actions lead to from a root.

        Raises:
            ValidationError: An action on the path is unvisited, or ends the game.
        """
        search = self._search_
        at, actions = np.array([self._root_node_(root)]), as_integers("path", path)
        for depth, action in enumerate(actions):
            at = search.children(at, action[None])
            if at[0] < 0 or not search.trees.nodes["edge_count"][at[0]]:
                expected = "visited actions that do not end the game"
                raise invalid("path", expected, f"{action} at depth {depth} of root {root}")
        return search.node(root, at.item(), len(actions))

    def best_line(self, root: int = 0) -> list[int]:
        """Return the most visited actions, from a root down. A tie goes to the greater Q."""
        at, line = self._root_node_(root), list[int]()
        while True:
            branches = self._search_.branches(at)
            if not branches:
                return line
            line.append(branches[0].action)
            at = branches[0].child

    def describe(
        self,
        root: int = 0,
        depth: int = 2,
        names: Sequence[str] | Mapping[int, str] | Callable[[int], str] | None = None,
    ) -> str:
        """Return a root's most visited branches as text: action, visits, Q and prior.

        Args:
            depth: How many levels to show, each with at most five actions of a node.
            names: What to call the actions: a list, a mapping or a function.
        """
        name_of: Any = str if names is None else getattr(names, "__getitem__", names)
        levels, rows = check_count("depth", depth, 1, 100), [("action", "visits", "Q", "prior")]

        def add_rows(at: int, level: int) -> None:
            for action, child, visits, q, prior in self._search_.branches(at)[:_BRANCHES]:
                name = f"{'  ' * level}{name_of(action)}"
                rows.append((name, f"{visits:,}", f"{q:.3f}", f"{prior:.3f}"))
                if level + 1 < levels:
                    add_rows(child, level + 1)

        add_rows(self._root_node_(root), 0)
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:{width}}  {n:>7}  {q:>7}  {prior:>6}" for name, n, q, prior in rows]
        return "\n".join([f"root {root}, value {self.value[int(root)]:.3f}", *lines])

    def _repr_html_(self) -> str:
        text = f"{self!r}\n{self.describe()}" if len(self) else repr(self)
        return f"<pre>{html.escape(text)}</pre>"

    # Pickles

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_search_": self._search_.checkpoint_state()}

    def __setstate__(self, state: State) -> None:
        state = saving.upgraded(state)
        super().__setstate__(state)
        self._search_ = load("search").Search.restored(self.rule, state["_search_"])


def _require_roots(name: str, ok: Array, expected: str, got: Array, remedy: str = "") -> None:
    """Refuse the `[B]` values `got`, unless each is `ok`."""
    if not ok.all():
        raise invalid(name, expected, f"{got[ok.argmin()]} at root {ok.argmin()}", remedy)


def _budgets(simulations: ArrayLike, count: int, needed: Array | None = None) -> Array:
    """Accept one budget, or `count` of them, of which only the `needed` ones are checked."""
    if not isinstance(simulations, list | tuple | range) and not getattr(simulations, "ndim", 0):
        return np.full(count, check_count("simulations", simulations, 1, MAX_SIMULATIONS))
    budgets = check_shape("simulations", as_integers("simulations", simulations), (count,))
    ok = (budgets >= 1) & (budgets <= MAX_SIMULATIONS)
    expected = f"whole numbers from 1 to {MAX_SIMULATIONS}"
    _require_roots("simulations", ok if needed is None else ok | ~needed, expected, budgets)
    return budgets


def _flags(name: str, flags: ArrayLike, count: int) -> Array:
    """Accept one flag, or `count` of them."""
    mask = as_mask(name, flags)
    return check_shape(name, mask, (count,)) if mask.ndim else np.full(count, mask)
