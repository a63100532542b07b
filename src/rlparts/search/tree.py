"""The search as its caller sees it: the order of the calls, and the checks on each."""

from __future__ import annotations

from typing import Any, NoReturn

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlparts.randomness import Seed, to_generator
from rlparts.root.gumbel import MAX_SIMULATIONS
from rlparts.root.legal import Floats
from rlparts.root.mixer import RootNoiseMixer
from rlparts.search.checks import (
    LegalEdges,
    check_outcomes,
    check_values,
    legal_priors,
    one_per_root,
    require_roots,
)
from rlparts.search.forest import NO_NODE, Forest, Places
from rlparts.search.puct import PUCT
from rlparts.search.rule import FIXED, Rule
from rlparts.search.selection import Selection
from rlparts.search.states import States
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    as_array,
    as_integers,
    as_mask,
    check_count,
    check_instance,
    check_shape,
    invalid,
)

_DEFAULT_RULE = PUCT()


class _Interrupted:
    """Stands in for a search that Ctrl-C left with half a simulation counted."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise invalid("tree", "a whole search", "one that Ctrl-C interrupted", "Build a new tree.")


_INTERRUPTED: Any = _Interrupted()


def _check_mixer(mixer: RootNoiseMixer | None) -> RootNoiseMixer | None:
    return None if mixer is None else check_instance("mixer", mixer, RootNoiseMixer)


def _check_rule(rule: Rule) -> Rule:
    return check_instance("rule", rule, Rule)


@attrs.define(init=False, slots=False, eq=False, repr=False)
class SearchTree(Subclassable):
    """A batch of B Monte Carlo search trees. The loop, the game and the network stay yours.

    Call `select` and `expand` in turn, `simulations` times, and then read `policy` and `move`.
    An edge's return is `reward + discount * value`, and each value is from the side of the player
    to move. A call that raises leaves the search as it was.

    Args:
        priors: `[B, A]` weights of the roots' actions, at any scale.
        values: `[B]` or `[B, 1]`, the network's value of each root.
        simulations: The budget of each search.
        legal_mask: `[B, A]`. If it is left out, every action is legal.
        states: What `select` should give back for the roots: a list of B objects, or any nest of
            `[B, ...]` arrays or tensors. Objects are never copied; tensors stay on their device.
        mixer: Its `explore` is applied once to each root's own priors. It can be assigned, and
            then takes effect at the next `advance`.
        rule: `PUCT`, `GumbelRule`, or your own `Rule`.
        seed: An integer, `SeedSequence` or `Generator`, for the attribute `rng`, which draws the
            moves and the rule's noise. Pass one `Generator` to all of the trees of a run: the
            same integer draws the same numbers again.

    Raises:
        ValidationError: A value is NaN or infinite; a root has no legal action, or no weight on
            one; a legal prior is negative or not finite; shapes differ; the tree does not fit in
            memory. The message names the root.
    """

    mixer: RootNoiseMixer | None = attrs.field(default=None, converter=_check_mixer)
    rule: Rule = attrs.field(default=_DEFAULT_RULE, converter=_check_rule, on_setattr=FIXED)
    rng: np.random.Generator = attrs.field(default=None, alias="seed", converter=to_generator)
    _selection_: Selection = attrs.field(init=False)
    _states_: States = attrs.field(init=False)

    def __init__(
        self,
        priors: ArrayLike,
        values: ArrayLike,
        *,
        simulations: int,
        legal_mask: ArrayLike | None = None,
        states: Any = None,
        mixer: RootNoiseMixer | None = None,
        rule: Rule = _DEFAULT_RULE,
        seed: Seed = None,
    ) -> None:
        # A setting that is left out takes its default from the class, which may be a subclass.
        given: dict[str, Any] = {"mixer": mixer, "rule": rule, "seed": seed}
        chosen = {k: v for k, v in given.items() if v is not None and v is not _DEFAULT_RULE}
        self.__attrs_init__(**chosen)
        simulations = check_count("simulations", simulations, 1, MAX_SIMULATIONS)
        priors = as_array("priors", priors)
        if priors.ndim != 2 or not priors.shape[1]:
            remedy = "For one root, add a leading axis."
            raise invalid("priors", "shape (B, A)", f"shape {priors.shape}", remedy)
        roots, actions = priors.shape
        values = one_per_root("values", values, roots).astype(np.float64)
        check_values(values)
        legal, shares = legal_priors(priors, legal_mask, np.arange(0), self._lenient_())

        capacity, width = roots * (simulations + 1), int(legal.counts.max(initial=1))
        forest = Forest(roots, actions, width, nodes=capacity, edges=2 * (capacity + roots))
        forest.stage(legal, shares)
        self._states_ = States.of_roots(states, roots, capacity)
        self._selection_ = self._start_(forest, forest.add_roots(values), simulations)

    def __len__(self) -> int:
        """Give B, the number of roots."""
        return self._selection_.forest.roots

    def __repr__(self) -> str:
        if isinstance(self._selection_, _Interrupted):
            return f"<{type(self).__name__}, interrupted>"
        budget = f"{self.remaining} of {self.simulations} simulations left"
        return f"<{type(self).__name__} of {len(self)} roots, {budget}, {self.rule!r}>"

    def __copy__(self) -> SearchTree:
        raise TypeError("Two trees cannot share their nodes. Use copy.deepcopy.")

    def select(self) -> tuple[Any, NDArray[np.intp]]:
        """Go down each tree to an edge that is unvisited, or that leads to the game's end.

        Returns:
            The states of the nodes that those edges leave, in the form in which they were given,
            and the `[B]` actions. Objects are the tree's own: clone one before you change it.
            Until `expand`, another call gives the same again.

        Raises:
            ValidationError: The budget is spent, or a rule gave NaN or a wrong shape.
        """
        selection = self._selection_
        if not selection.remaining:
            expected = f"at most simulations={selection.simulations} calls"
            remedy = "Call advance, or build a new tree."
            raise invalid("select", expected, "a spent budget at every root", remedy)
        try:
            leaves, edges = selection.descend()[-1], selection.forest.edges
        except KeyboardInterrupt:
            self._selection_ = _INTERRUPTED
            raise
        return self._states_.read(edges.parent[leaves]), edges.action[leaves]

    def expand(
        self,
        priors: ArrayLike,
        values: ArrayLike,
        *,
        rewards: ArrayLike | None = None,
        discounts: ArrayLike | None = None,
        legal_mask: ArrayLike | None = None,
        states: Any = None,
    ) -> None:
        """Add the nodes that the selected edges lead to, and back their values up to the roots.

        At a game's end, `priors`, `values` and `legal_mask` are ignored. An edge that once had a
        discount of 0 stays an end, and its Q is the mean of the rewards given for it.

        Args:
            priors: `[B, A]` weights of the new nodes' actions, at any scale.
            values: `[B]` or `[B, 1]`, for the player to move at the new nodes.
            rewards: `[B]` or a number, for the player who took the edge. The default is 0.
            discounts: `[B]` or a number, from -1 to 1. It is negative where the opponent moves
                next, and 0 at the game's end. The default is 1.
            legal_mask: `[B, A]`. If it is left out, every action is legal.
            states: The new nodes' states, in the form of the roots'.

        Raises:
            ValidationError: No `select` came first; the input is bad, as for the constructor.
        """
        path, forest = self._selection_.path, self._selection_.forest
        if path is None:
            raise invalid("expand", "a call to select first", "no selected edge at any root")
        priors = check_shape("priors", as_array("priors", priors), (forest.roots, forest.actions))
        found = check_outcomes(values, rewards, discounts, forest.edges.visits[path[-1]] == 0)
        if legal_mask is not None or not forest.stage_all_legal(priors, found.ends):
            forest.stage(*legal_priors(priors, legal_mask, found.ends, self._lenient_()))
        self._states_.write(forest.node_count, forest.roots, states)
        try:
            self._selection_.record(path, found)
        except KeyboardInterrupt:
            self._selection_ = _INTERRUPTED
            raise

    def policy(self) -> Floats:
        """Give the rule's training target: `[B, A]` probabilities, exactly 0 at illegal actions.

        Raises:
            ValidationError: The rule goes by visits, and there are none yet.
        """
        roots, name = self._selection_.roots(), f"{type(self.rule).__name__}.policy"
        legal = LegalEdges(roots.legal_mask)
        return legal.scatter(legal.normalize(name, legal.gather(name, self.rule.policy(roots))))

    def move(self, temperature: ArrayLike = 1) -> NDArray[np.int64]:
        """Draw the `[B]` actions to play.

        Args:
            temperature: 0 or more: a number, or `[B]`. `PUCT` draws in proportion to
                `policy() ** (1 / temperature)`. `GumbelRule` drew its noise before the search,
                and multiplies it by this when it chooses among the finalists.

        Raises:
            ValidationError: A temperature is out of range, or as for `policy`.
        """
        roots, name = self._selection_.roots(), f"{type(self.rule).__name__}.move"
        legal = roots.legal_mask.copy()
        moves = as_integers(name, self.rule.move(roots, temperature, self.rng))
        check_shape(name, moves, (len(self),))
        chosen = moves[:, None] == np.arange(legal.shape[1])
        require_roots(name, (chosen & legal).any(1), "a legal action", moves)
        return moves

    def advance(
        self, actions: ArrayLike, keep: ArrayLike | None = None, *, simulations: int | None = None
    ) -> None:
        """Play `actions`: their nodes become the roots, with their subtrees and fresh noise.

        Args:
            actions: `[B]`. Those of the games that are not kept are ignored.
            keep: `[B]`, a mask of the games that go on. They stay in order, and B shrinks.
            simulations: The new budget, if it should differ from the last.

        Raises:
            ValidationError: A kept game's action is unvisited, or ends the game.
        """
        old, roots = self._selection_.forest, len(self)
        budget = self.simulations if simulations is None else simulations
        budget = check_count("simulations", budget, 1, MAX_SIMULATIONS)
        actions = check_shape("actions", as_integers("actions", actions), (roots,))
        keep = np.ones(roots, bool) if keep is None else as_mask("keep", keep, (roots,))
        tops = old.find(old.root_ids, actions)
        visited = (tops >= 0) & (old.edges.visits[tops] > 0)
        remedy = "Build a new tree for a move that the search did not try."
        require_roots("actions", visited | ~keep, "a visited action", actions, remedy)
        goes_on, remedy = old.edges.child[tops] != NO_NODE, "Leave that game out of keep."
        require_roots("actions", goes_on | ~keep, "one that does not end the game", actions, remedy)

        forest, everywhere, old_nodes = old.subtrees(tops[keep], budget)
        states = self._states_.resized(len(forest.nodes.opened), old_nodes)
        self._selection_, self._states_ = self._start_(forest, everywhere, budget), states

    @property
    def visits(self) -> NDArray[np.int64]:
        """`[B, A]`: how often each root's actions were taken, with those that `advance` kept."""
        forest = self._selection_.forest
        return forest.by_action(forest.root_ids, forest.edges.visits).astype(np.int64)

    @property
    def q_values(self) -> Floats:
        """`[B, A]`: each action's mean return for the root's player, and 0 if it is unvisited."""
        forest = self._selection_.forest
        return forest.by_action(forest.root_ids, forest.edges.q)

    @property
    def value(self) -> Floats:
        """`[B]`: the mean of each root's own value and of the return of each simulation."""
        edges = self._selection_.forest.edges
        return edges.below[: len(self)] / edges.visits[: len(self)]

    @property
    def priors(self) -> Floats:
        """`[B, A]`: the probabilities that the roots are searched with, noise included."""
        forest = self._selection_.forest
        return forest.priors_of(forest.root_ids)[0]

    @property
    def states(self) -> Any:
        """The states of the roots, in the form in which they were given."""
        return self._states_.read(self._selection_.forest.root_ids)

    @property
    def simulations(self) -> int:
        """The budget of this search."""
        return self._selection_.simulations

    @property
    def remaining(self) -> int:
        """How many simulations of the budget are left."""
        return self._selection_.remaining

    def _lenient_(self) -> bool:
        return self.mixer is not None and self.mixer.on_zero_mass == "uniform"

    def _start_(self, forest: Forest, everywhere: Places, budget: int) -> Selection:
        """Mix noise into the roots of a forest that is not in use yet, and begin its search."""
        generators = [self.rng] if self.mixer is None else [self.rng, self.mixer.rng]
        before = [rng.bit_generator.state for rng in generators]
        try:
            if self.mixer is not None and forest.roots:
                priors, mask = forest.priors_of(forest.root_ids)
                legal, name = LegalEdges(mask), "mixer.explore"
                mixed = legal.gather(name, self.mixer.explore(priors, mask))
                forest.set_root_priors(legal.scatter(legal.normalize(name, mixed)))
            return Selection(forest, everywhere, self.rule, budget, self.rng)
        except BaseException:
            for rng, state in zip(generators, before, strict=True):
                rng.bit_generator.state = state
            raise
