"""The rules that pick a tree's edges. The formulas of the built-in ones are in `kernels`."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.gumbel import LEAST_PRIOR, draw_candidates, q_gains, temper
from rlparts.root.legal import LARGE, SMALL, Floats, LegalActions
from rlparts.root.playouts import exploration, prune_visits
from rlparts.root.policy import visit_policy
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    as_floats,
    check_choice,
    check_count,
    check_number,
    check_shape,
    checked,
    import_extra,
    invalid,
)


@functools.cache
def load(module: str) -> Any:
    """Import a module of this package that needs Numba, or say which extra brings that."""
    import_extra("numba", "search")
    return importlib.import_module(f"rlparts.search.{module}")


@attrs.frozen(eq=False)
class Nodes:
    """What a `Rule` sees of N nodes, which are listed by ascending depth. All arrays are copies.

    Values and Q are from the side of the player who moves at the node.

    Attributes:
        priors: `[N, A]` probabilities, with the mixer's noise at a root, and 0 at illegal actions.
        legal_mask: `[N, A]` booleans.
        visits: `[N, A]`, each edge's count as a float. In `Rule.score`, a row that awaits `expand`
            counts as a visit. It leaves Q as it is, or on a new edge gives it the tree's least.
        q_values: `[N, A]`, each edge's mean return, and 0 if it is unvisited.
        value: `[N]`, the mean of `raw_value` and of each return through the node.
        raw_value: `[N]`, the value that the network gave the node.
        depth: `[N]`, 0 at a root.
        root: `[N]`, which of the B trees the node is in.
        bounds: `[2, N]`, the least and the greatest Q that any edge of that tree has had in this
            search, and zeros before there is one. See `Rule.uses_bounds`.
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
        """Whether nodes are also to be scored again when their `Nodes.bounds` move."""
        return False

    def start(self, roots: Nodes, simulations: Any, rng: np.random.Generator) -> Any:
        """Prepare a search, when a tree is built and at each `advance` and `replace`.

        Args:
            roots: The roots that begin a search, with any visits that `advance` kept.
            simulations: Their budget, or one for each if those differ.
            rng: The tree's generator.

        Returns:
            Anything. Until the next search, the other methods find it in `Nodes.plan`. If other
            roots go on meanwhile, it must be None or a nest of arrays with a row for each of these
            roots, and the tree keeps the rows by root.
        """
        return None

    def score(self, nodes: Nodes) -> ArrayLike:
        """Score the edges of N nodes.

        Returns:
            `[N, A]`. Each node takes its legal action with the greatest score, and in a tie the
            lowest, or a random one if they are unvisited and have equal priors. A legal
            action's score may be infinite, but not NaN.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score(nodes).")

    def policy(self, roots: Nodes) -> ArrayLike:
        """Return the `[B, A]` training target. By default it is in proportion to the visits."""
        return visit_policy(roots.visits)

    def move(self, roots: Nodes, temperature: ArrayLike, rng: np.random.Generator) -> ArrayLike:
        """Return the `[B]` actions to play. By default they are drawn from `policy ** (1 / T)`."""
        weights = np.where(roots.legal_mask, self.policy(roots), 0)
        return draw_actions(visit_policy(weights, temperature), rng)


def draw_actions(probabilities: Floats, rng: np.random.Generator) -> Array:
    """Draw one action from each row of `[B, A]`."""
    sums = probabilities.cumsum(1)
    actions: Array = (sums > rng.random((len(sums), 1)) * sums[:, -1:]).argmax(1)
    return actions


@attrs.define(slots=False, eq=False)
class PUCT(Rule):
    """Takes the edge with the greatest `Q' + sqrt(N) * C * P / (1 + n)`.

    P is the edge's prior and n its visits, N is 1 plus the visits of all of the node's edges, and
    `C = c + ln((N + base + 1) / base)`. mctx's rule is `PUCT(normalize="siblings", fpu=None)`.
    No option can be assigned later.

    Args:
        c: How much to explore.
        base: The number of visits at which C has grown by about 0.7.
        normalize: How Q' comes from Q. "tree" scales it to [0, 1] by the least and greatest Q that
            the whole tree has had in this search, as MuZero does. "siblings" scales it by the least
            and greatest of the node's value and its visited edges' Q. None leaves Q as it is, as
            AlphaZero does.
        fpu: An unvisited edge's Q' is the node's own value, scaled like Q, less
            `fpu * sqrt(the summed priors of the visited edges)`. With None, it is 0.
        forced: KataGo's k. Above 0, a root's edge goes first while it has fewer visits than
            `forced_playouts` owes it, and `policy` takes those back with `prune_visits`.

    Raises:
        ValidationError: An option is out of range.
    """

    c: float = attrs.field(default=1.25, **checked(check_number, "c", 0, LARGE, fixed=True))
    base: float = attrs.field(
        default=19652, **checked(check_number, "base", SMALL, LARGE, fixed=True)
    )
    normalize: str | None = attrs.field(
        default="tree",
        **checked(check_choice, "normalize", ("siblings", "tree"), fixed=True, optional=True),
    )
    fpu: float | None = attrs.field(
        default=0.1, **checked(check_number, "fpu", 0, LARGE, fixed=True, optional=True)
    )
    forced: float = attrs.field(default=0, **checked(check_number, "forced", 0, LARGE, fixed=True))

    @property
    def uses_bounds(self) -> bool:
        """Whether Q is scaled by the whole tree's bounds."""
        return self.normalize == "tree"

    def score(self, nodes: Nodes) -> Floats:
        """Return the `[N, A]` scores, with -inf at illegal actions."""
        if nodes.bounds is None and self.normalize == "tree":
            raise invalid("nodes.bounds", 'some, for normalize="tree"', "None")
        return _compiled_scores(self, nodes, np.zeros((0, 2, 0)), 0)

    def policy(self, roots: Nodes) -> Floats:
        """Return each action's `[B, A]` share of the visits, less those that were forced."""
        if not self.forced:
            return visit_policy(roots.visits)
        scaled_q = PUCT.score(self, attrs.evolve(roots, priors=np.zeros_like(roots.priors)))
        c = exploration(roots.visits.sum(1) + 1, self.c, self.base)
        return visit_policy(prune_visits(roots.visits, roots.priors, scaled_q, c_puct=c))

    def _options_(self) -> dict[str, Any]:
        """Return the fields of `kernels.Settings`."""
        kernels = load("kernels")
        scalings = {None: kernels.RAW_Q, "siblings": kernels.BY_SIBLINGS, "tree": kernels.BY_TREE}
        options = {"kind": kernels.PUCT, "c": self.c, "base": self.base, "forced": self.forced}
        fpu = math.nan if self.fpu is None else self.fpu
        return options | {"normalize": scalings[self.normalize], "fpu": fpu}


def _to_noise(name: str, noise: ArrayLike) -> Floats:
    return as_floats(name, noise).copy()


@attrs.define(slots=False, eq=False)
class GumbelRule(Rule):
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

    max_considered: int = attrs.field(
        default=16, **checked(check_count, "max_considered", fixed=True)
    )
    c_visit: float = attrs.field(
        default=50, **checked(check_number, "c_visit", 0, LARGE, fixed=True)
    )
    c_scale: float = attrs.field(
        default=0.1, **checked(check_number, "c_scale", 0, LARGE, fixed=True)
    )
    gumbel_scale: float = attrs.field(
        default=1, **checked(check_number, "gumbel_scale", 0, LARGE, fixed=True)
    )
    gumbel: Floats | None = attrs.field(
        default=None, repr=False, **checked(_to_noise, "gumbel", fixed=True, optional=True)
    )

    def start(self, roots: Nodes, simulations: Any, rng: np.random.Generator) -> dict[str, Array]:
        """Sample each root's candidates. Visits that `advance` kept inform Q, but not the halving.

        Returns:
            Each root's `simulations`, and as `halving` a `[B, 2, A]` array: the noise plus logit of
            the candidates, with -inf at the other actions, and the visits before this search.
        """
        legal, noise = LegalActions(roots.legal_mask), self.gumbel
        if noise is not None and len(noise) > len(roots.root):
            noise = noise[roots.root]  # Only some roots begin a search.
        logits = _log(roots.priors.take(legal.index))
        index, scores = draw_candidates(
            legal, logits, noise, rng, self.max_considered, self.gumbel_scale
        )
        dense = np.full(legal.shape, -np.inf)
        dense.ravel()[index] = scores
        halving = np.stack([dense, roots.visits], 1)
        return {"halving": halving, "simulations": np.full(len(halving), simulations)}

    def score(self, nodes: Nodes) -> Floats:
        """Return the `[N, A]` scores, with -inf at illegal actions and those that are not due."""
        simulations = nodes.plan["simulations"]
        halving = halving_of(nodes.plan, len(simulations), nodes.priors.shape[1])
        return _compiled_scores(self, nodes, halving, simulations[nodes.root])

    def policy(self, roots: Nodes) -> Floats:
        """Return π', the `[B, A]` softmax of the log priors plus scaled Q."""
        legal = LegalActions(roots.legal_mask)
        logits = _log(roots.priors.take(legal.index)) + self._gains_(roots, legal)
        return legal.scatter(legal.softmax("logits", logits))

    def move(self, roots: Nodes, temperature: ArrayLike, rng: np.random.Generator) -> Array:
        """Return the best of the most visited candidates, with their noise times `temperature`."""
        legal, halving = LegalActions(roots.legal_mask), roots.plan["halving"]
        scores = temper(halving[:, 0], _log(roots.priors), temperature)
        scores += legal.scatter(self._gains_(roots, legal))
        visits = roots.visits - halving[:, 1]
        moves: Array = np.where(visits == visits.max(1, keepdims=True), scores, -np.inf).argmax(1)
        return moves

    def _gains_(self, roots: Nodes, legal: LegalActions) -> Floats:
        priors = roots.priors.take(legal.index)
        visits, q_values = roots.visits.take(legal.index), roots.q_values.take(legal.index)
        options = legal.shape[1], self.c_visit, self.c_scale
        return q_gains(legal, priors + LEAST_PRIOR, visits, q_values, roots.raw_value, *options)

    def _options_(self) -> dict[str, Any]:
        """Return the fields of `kernels.Settings`."""
        return {"kind": load("kernels").GUMBEL, "c_visit": self.c_visit, "c_scale": self.c_scale}


def halving_of(plan: Any, roots: int, actions: int) -> Floats:
    """Return the array in a `GumbelRule`'s plan, which a subclass may have made, for a kernel."""
    halving = np.require(plan["halving"], np.float64, ["C", "W"])
    return check_shape("plan", halving, (roots, 2, actions))


def _compiled_scores(
    rule: PUCT | GumbelRule, nodes: Nodes, halving: Floats, simulations: Any
) -> Floats:
    """Score `nodes` with the functions that a descent calls."""
    kernels, legal = load("kernels"), np.array(nodes.legal_mask, bool, order="C")
    count, actions = legal.shape
    by_action, by_node = np.empty((3, count, actions)), np.zeros((6, count))
    by_action[0], by_action[1], by_action[2] = nodes.priors, nodes.visits, nodes.q_values
    by_node[0], by_node[1], by_node[5] = nodes.value, nodes.raw_value, simulations
    by_node[2:4] = 0 if nodes.bounds is None else nodes.bounds
    by_node[4] = np.where(nodes.depth == 0, nodes.root, kernels.NONE)
    settings = kernels.settings_record(actions, **rule._options_())
    arms = np.empty(actions, kernels.ARM_TYPE)
    kernels.score_nodes(settings, legal, by_action, by_node, halving, arms)
    scores: Floats = by_action[2]
    return scores


def _log(priors: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(priors)
