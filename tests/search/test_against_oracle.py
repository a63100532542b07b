import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import RootNoiseMixer, prune_visits, visit_policy
from rlparts.search import PUCT, GumbelRule, SearchTree
from tests.search.oracle import Curious, Node, Search, random_game

PUCTS = {
    normalize: st.builds(
        PUCT,
        c=st.sampled_from([1.25, 0.3, 4]),
        base=st.sampled_from([19652, 5]),
        normalize=st.just(normalize),
        fpu=st.sampled_from([None, 0, 0.3]),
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
)


class Given:
    """Noise that the test chooses, for the mixer and, as `GumbelRule(gumbel=)`, for the rule."""

    def sample(self, legal_mask, rng):
        return self.noise


def overriding(rule, source):
    """The same rule, with its noise from `source`, and then with `score` overridden too."""

    class Noisy(type(rule)):
        def start(self, roots, simulations, rng):
            own = attrs.evolve(rule, gumbel=source.noise) if type(rule) is GumbelRule else rule
            return own.start(roots, simulations, rng)

    class PassThrough(Noisy):
        def score(self, nodes):
            return super().score(nodes)

    options = attrs.asdict(rule) if attrs.has(type(rule)) else {}
    return Noisy(**options), PassThrough(**options)


def dense(by_action, width):
    return [by_action.get(action, 0) for action in range(width)]


def assert_matches(tree, row, search):
    root, rule, width = search.root, search.rule, tree.visits.shape[1]
    visits, priors = dense(root.visits, width), dense(search.root_priors, width)
    assert_array_equal(tree.visits[row], visits)
    assert_allclose(tree.q_values[row], dense(root.q, width), atol=1e-10)
    assert_allclose(tree.value[row], root.value, atol=1e-10)
    assert_allclose(tree.priors[row], priors)
    assert tree.states[row] == root.state
    if isinstance(rule, GumbelRule):
        policy = dense(search.improved(root), width)
        finalists = search.candidate_scores(max(search.new_visits().values()))
        assert tree.move()[row] == max(finalists, key=finalists.get)
    elif getattr(rule, "forced", 0):
        q_values, c = dense(search.scaled_q(root), width), search.exploration(root)
        policy = visit_policy(prune_visits(visits, priors, q_values, c_puct=c))
    else:
        policy = visit_policy(visits)
    assert_allclose(tree.policy()[row], policy, atol=1e-9)
    assert not np.delete(tree.policy()[row], list(root.priors)).any()


@pytest.mark.parametrize("kind", RULES, ids=str)
@settings(max_examples=25)
@given(GAMES, st.integers(1, 4), st.sampled_from([0, 0.25]), st.booleans(), st.data())
def test_a_batch_plays_as_plain_trees_of_one_root(kind, game, roots, epsilon, overridden, data):
    rule, source, width = data.draw(RULES[kind]), Given(), game.priors.shape[1]
    rng = np.random.default_rng(data.draw(st.integers(0, 100)))
    source.noise, budget = rng.random((roots, width)), int(rng.integers(1, 40))
    priors, values, legal = game.network(np.arange(roots))
    tree = SearchTree(
        priors,
        values,
        simulations=budget,
        legal_mask=legal,
        states=np.arange(roots),
        mixer=RootNoiseMixer(epsilon, noise=source) if epsilon else None,
        rule=overriding(rule, source)[overridden],
        seed=0,
    )
    nodes = [Node(game, state) for state in range(roots)]
    for _ in range(3):
        game.simulate(tree)
        for row, node in enumerate(nodes):
            assert_matches(tree, row, Search(game, node, rule, budget, source.noise[row], epsilon))
        moves = tree.move()
        children = [node.children.get(move) for node, move in zip(nodes, moves, strict=True)]
        keep = np.array([child is not None and rng.random() < 0.9 for child in children], bool)
        nodes = [child for child, kept in zip(children, keep, strict=True) if kept]
        source.noise, budget = rng.random((len(nodes), width)), int(rng.integers(1, 25))
        tree.advance(moves, keep, simulations=budget)
        assert (len(tree), tree.remaining) == (len(nodes), budget)


@settings(max_examples=20)
@given(GAMES, st.one_of(*RULES.values()), st.booleans())
def test_a_batch_equals_its_roots_alone_even_in_exact_ties(game, rule, flat):
    if isinstance(rule, GumbelRule):
        rule = attrs.evolve(rule, gumbel_scale=0)
    if flat:
        game = game._replace(
            priors=game.priors**0, values=game.values * 0, rewards=game.rewards * 0
        )

    def search(states):
        priors, values, legal = game.network(states)
        options = {"legal_mask": legal, "states": states, "rule": rule}
        tree = game.simulate(SearchTree(priors, values, simulations=20, **options))
        return np.column_stack([tree.visits, tree.q_values, tree.value, tree.policy()])

    assert_array_equal(search(np.arange(3)), [search(np.array([root]))[0] for root in range(3)])
