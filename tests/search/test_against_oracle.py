"""Random programs of calls, made on a batch and on a plain tree for each of its roots."""

import pickle

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlparts import RootNoiseMixer, prune_visits, visit_policy
from rlparts.search import PUCT, GumbelRule, SearchTree
from tests.search.oracle import Curious, Node, Search, planted, random_game

PUCTS = {
    normalize: st.builds(
        PUCT,
        c=st.sampled_from([1.25, 0.3, 4]),
        base=st.sampled_from([19652, 5]),
        normalize=st.just(normalize),
        fpu=st.sampled_from([0.1, None, 0, 0.3]),
        forced=st.sampled_from([0, 0, 2.1]),
    )
    for normalize in ("siblings", "tree", None)
}
GUMBELS = st.builds(
    GumbelRule,
    max_considered=st.sampled_from([16, 1, 3, 4]),
    c_visit=st.sampled_from([50, 1]),
    c_scale=st.sampled_from([0.1, 0.5]),
    gumbel_scale=st.sampled_from([1, 0, 3]),
)
RULES = {**PUCTS, "gumbel": GUMBELS, "own": st.just(Curious())}
GAMES = st.builds(
    random_game,
    st.integers(0, 10**6),
    st.sampled_from([5, 1, 2, 3, 9, 30]),
    st.sampled_from([1.0, 0.7, 0.2]),
    st.sampled_from([(1, -1, 0.9, -0.5, 0), (1,), (-1, -1, -1, 0)]),
    chance=st.sampled_from([0.3, 0]),
    players=st.sampled_from([3, 0, 0, 1, 2]),
)
CALLS = ["simulate", "advance", "finish", "select", "replace", "pickle", "simulate", "advance"]
GUMBEL = np.random.default_rng(0).gumbel(size=(4, 30))
EPSILON = 0.25


class ByRow:
    """A mixer's noise, which is the same for the k-th row of every call."""

    def sample(self, legal_mask, rng):
        return np.exp(GUMBEL[: len(legal_mask), : legal_mask.shape[1]])


class KnownGumbel(GumbelRule):
    """Its noise goes by the place that a root has when its search begins."""

    def start(self, roots, simulations, rng):
        noise = GUMBEL[roots.root, : roots.priors.shape[1]]
        rule = GumbelRule(**attrs.asdict(self) | {"gumbel": noise})
        return rule.start(attrs.evolve(roots, root=np.arange(len(noise))), simulations, rng)


class PassThroughGumbel(KnownGumbel):
    def score(self, nodes):
        return super().score(nodes)


class PassThroughPUCT(PUCT):
    def score(self, nodes):
        return super().score(nodes)


def for_the_batch(rule, overridden):
    kinds = {PUCT: (PUCT, PassThroughPUCT), GumbelRule: (KnownGumbel, PassThroughGumbel)}
    return kinds[type(rule)][overridden](**attrs.asdict(rule)) if type(rule) in kinds else rule


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert (abs(np.subtract(actual, expected)) < 1e-6).all(), (actual, expected)


class Program:
    """Each method of `CALLS` draws its arguments, and calls both the batch and the oracles."""

    def __init__(self, game, rule, overridden, seed):
        self.game, self.rule, self.rng = game, rule, np.random.default_rng(seed)
        count, self.has_mixer = self.rng.integers(1, 5), self.rng.random() < 0.6
        options = self.draw_options(count) | {"simulations": self.rng.integers(1, 30, count)}
        mixer = RootNoiseMixer(EPSILON, noise=ByRow()) if self.has_mixer else None
        self.tree = planted(
            game, count, rule=for_the_batch(rule, overridden), mixer=mixer, **options
        )
        self.searches = [None] * count
        self.begin({row: (row, Node(game, row)) for row in range(count)}, options, count)

    def draw_options(self, count):
        """Each is left out, one for all, or one for each root."""
        choices = {
            "simulations": self.rng.integers(1, 25, count + 1),
            "explore": self.rng.random(count + 1) < 0.6,
        }
        return {
            name: values[1:] if self.rng.random() < 0.7 else values[0].item()
            for name, values in choices.items()
            if self.rng.random() < 0.7
        }

    def begin(self, roots, options, count):
        """`roots` has, by the index of a root, its row among `count` of `options`, and its node."""
        noises = iter(np.exp(GUMBEL))
        for root, (row, node) in sorted(roots.items()):
            budgets = options.get("simulations", getattr(self.searches[root], "simulations", 0))
            budget, explore = (
                np.broadcast_to(each, count)[row]
                for each in (budgets, options.get("explore", True))
            )
            noise = next(noises) if self.has_mixer and explore and not node.is_chance else None
            arguments = int(budget), noise, EPSILON, GUMBEL[root]
            node.key = int(self.tree._search_.at_roots("key")[root])
            self.searches[root] = Search(self.game, node, self.rule, *arguments)

    def select(self):
        if not self.tree.remaining:
            return None
        leaves = int(self.rng.choice([1, 1, 2, 3, 8, 50]))
        awaiting = any(search.paths for search in self.searches)
        expected = [
            (root, *edge)
            for root, search in enumerate(self.searches)
            for edge in search.select(0 if awaiting else leaves)
        ]
        edges = self.tree.select(leaves)
        assert list(zip(self.tree.selected, *edges, strict=True)) == expected
        return edges

    def simulate(self, rounds=3):
        while rounds and (edges := self.select()):
            answer = self.game.answer(*edges)
            ends = answer["discounts"] == 0  # These may pay something else each time.
            answer["rewards"][ends] += self.rng.normal(size=answer["rewards"][ends].shape) / 9
            self.tree.expand(**answer)
            rewards, rounds = iter(answer["rewards"]), rounds - 1
            for search in self.searches:
                search.expand(rewards)

    def finish(self):
        self.simulate(30)

    def advance(self):
        count, actions = len(self.searches), []
        for search in self.searches:
            search.drop_selection()
            visited = [a for a in search.root.children for _ in search.root.edge_returns[a]]
            actions.append(self.rng.choice(visited) if visited and self.rng.random() < 0.7 else -1)
        keep, options = self.rng.random(count) < 0.9, self.draw_options(count)
        keep[self.rng.integers(count)] = True
        self.tree.advance(actions, None if keep.all() else keep, **options)
        rows = np.flatnonzero(keep)
        self.searches = [self.searches[row] for row in rows]
        moved = {
            root: (row, self.searches[root].root.children[actions[row]])
            for root, row in enumerate(rows)
            if actions[row] != -1
        }
        self.begin(moved, options, count)

    def replace(self):
        count = len(self.searches)
        roots = given = self.rng.permutation(count)[: self.rng.integers(count + 1)]
        if self.rng.random() < 0.5:
            roots, given = np.sort(roots), np.isin(np.arange(count), roots)
        states, options = self.rng.integers(40, size=len(roots)), self.draw_options(len(roots))
        self.tree.replace(given, **self.game.nodes(states), **options)
        for search in self.searches if len(roots) else []:
            search.drop_selection()
        fresh = {root: (row, Node(self.game, states[row])) for row, root in enumerate(roots)}
        self.begin(fresh, options, len(roots))

    def pickle(self):
        self.tree = pickle.loads(pickle.dumps(self.tree))

    def dense(self, by_action):
        return [by_action.get(action, 0) for action in range(self.game.priors.shape[1])]

    def check_roots(self):
        tree, searches = self.tree, self.searches
        roots = [search.root for search in searches]
        assert tree.visits.tolist() == [self.dense(root.visits) for root in roots]
        assert_close(tree.q_values, [self.dense(root.q) for root in roots])
        assert_close(tree.priors, [self.dense(root.priors) for root in roots])
        assert_close(tree.value, [root.value for root in roots])
        assert tree.states.tolist() == [root.state for root in roots]
        assert tree.finished.tolist() == [not search.remaining for search in searches]
        assert tree.remaining == max(search.remaining for search in searches)
        assert tree.simulations == max(search.simulations for search in searches)
        assert tree.selected.tolist() == [k for k, each in enumerate(searches) for _ in each.paths]

    def check_nodes(self):
        for root, search in enumerate(self.searches):
            for path, node in list(search.root.walk())[::3]:
                seen = self.tree.node(root, path)
                expected = [*self.dense(node.visits), *self.dense(node.q), *self.dense(node.priors)]
                assert_close(np.ravel([seen.visits, seen.q_values, seen.priors]), expected)
                actual = np.ravel([seen.value, seen.raw_value, seen.depth, seen.root])
                assert_close(actual, [node.value, node.raw_value, len(path), root])
                assert np.flatnonzero(seen.legal_mask).tolist() == list(node.priors)
                if self.rule.uses_bounds:
                    assert_close(seen.bounds[:, 0], search.bounds(node))

    def check_results(self):
        rule, policies, moves = self.rule, self.tree.policy(), self.tree.move()
        for search, actual, move in zip(self.searches, policies, moves, strict=True):
            root = search.root
            visits, priors = self.dense(root.visits), self.dense(root.priors)
            if root.is_chance:
                policy = priors
            elif isinstance(rule, GumbelRule):
                policy = self.dense(search.improved(root))
                finalists = search.candidate_scores(max(search.new_visits().values()))
                assert move == max(finalists, key=finalists.get)
            elif getattr(rule, "forced", 0):
                q_values, c = self.dense(search.scaled_q(root)), search.exploration(sum(visits))
                policy = visit_policy(prune_visits(visits, priors, q_values, c_puct=c))
            else:
                policy = visit_policy(visits)
            assert_close(actual, policy)
            assert actual[move] > 0 and not np.delete(actual, list(root.priors)).any()


def run_program(game, rule, overridden, seed, calls):
    program = Program(game, rule, overridden, seed)
    for call in "simulate", *calls, "finish":
        getattr(program, call)()
        program.check_roots()
    program.check_nodes()
    program.check_results()


@pytest.mark.parametrize("examples", [12, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "overridden"),
    [(kind, flag) for kind in RULES for flag in (False, True) if (kind, flag) != ("own", False)],
)
def test_a_batch_plays_as_plain_trees_of_one_root(kind, overridden, examples):
    calls = st.lists(st.sampled_from(CALLS), min_size=6, max_size=14)

    @settings(max_examples=examples)
    @given(GAMES, RULES[kind], st.integers(0, 10**6), calls)
    def agrees(game, rule, seed, calls):
        run_program(game, rule, overridden, seed, calls)

    agrees()


@settings(max_examples=20)
@given(GAMES, st.one_of(*RULES.values()), st.booleans(), st.sampled_from([1, 4]))
def test_a_batch_equals_its_roots_alone_even_in_exact_ties(game, rule, flat, leaves):
    """Each root takes one number from the generator, for the order of its equal actions."""
    if isinstance(rule, GumbelRule):
        rule = attrs.evolve(rule, gumbel=None, gumbel_scale=0)
    if flat:
        game = game._replace(
            priors=game.priors**0, values=game.values * 0, rewards=game.rewards * 0
        )

    def search(states):
        rng = np.random.default_rng(0)
        rng.random(states[0])
        tree = SearchTree(**game.nodes(states), simulations=20, rule=rule, seed=rng)
        game.simulate(tree, leaves=leaves)
        return np.column_stack([tree.visits, tree.q_values, tree.value, tree.policy()])

    alone = [search(np.array([root]))[0] for root in range(3)]
    np.testing.assert_array_equal(search(np.arange(3)), alone)
