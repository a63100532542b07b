"""What users count on: strength by default, fair ties, chance, players, leaves and budgets."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import RootNoiseMixer, ValidationError
from rlparts.search import PUCT, GumbelRule, Rule, SearchTree
from tests.search.oracle import GAME, RICH_GAME, RULES, Game, planted, random_game

each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


class InPython(PUCT):
    def score(self, nodes):
        return super().score(nodes)


def one_action_wins(scale):
    """Give the trees, and which of their 35 actions wins at once. Other values are faint noise."""
    rng, priors = np.random.default_rng(0), np.ones((100, 35))
    winners, values = rng.integers(35, size=100), rng.normal(0, 0.01 * scale, (201, 100))
    tree = SearchTree(priors, values[200], simulations=200, states=np.ones(100, bool), seed=0)
    for turn in range(200):
        at_root, actions = tree.select()
        wins = at_root & (actions == winners)
        edges = {"rewards": scale * wins, "discounts": wins - 1}
        tree.expand(priors, values[turn], states=np.zeros(100, bool), **edges)
    return tree, winners


def test_the_default_rule_finds_a_win_among_many_equal_actions():
    tree, winners = one_action_wins(1)
    assert (tree.move(0) == winners).mean() > 0.95


@pytest.mark.parametrize("scale", [1024, 1 / 1024])
def test_the_default_rule_ignores_the_scale_of_returns(scale):
    assert_array_equal(one_action_wins(scale)[0].visits, one_action_wins(1)[0].visits)


def test_the_default_rule_is_as_documented():
    assert repr(planted().rule) == repr(PUCT(1.25, 19652, "tree", 0.1, 0))


def flat(roots, actions, simulations, **options):
    shape = roots, actions
    game = Game(np.ones(shape), np.zeros(roots), None, *np.zeros((2, *shape), int), np.ones(shape))
    return game, planted(game, roots, simulations, **options)


@each_rule
def test_a_small_budget_can_play_any_of_many_equal_actions(rule):
    game, tree = flat(200, 20, 8, rule=rule)
    assert set(game.simulate(tree).move()) == set(range(20))


@pytest.mark.parametrize("rule", [PUCT(), InPython(), RULES["own"]], ids=["puct", "python", "own"])
def test_equal_actions_come_in_any_order_equally_often(rule):
    _, tree = flat(6000, 4, 2, rule=rule)
    first, second = tree.select(2)[1].reshape(-1, 2).T
    counts = np.bincount(4 * first + second, minlength=16).reshape(4, 4)
    assert_allclose(counts, 500 * (1 - np.eye(4)), rtol=0.16)


@pytest.mark.parametrize("rule", [PUCT(), GumbelRule(max_considered=1)], ids=["puct", "gumbel"])
def test_the_order_of_equal_actions_below_does_not_depend_on_the_action_above(rule):
    game, tree = flat(8000, 4, 2, rule=rule)
    above = tree.select()[1]
    game.simulate(tree, 1).advance(above) if type(rule) is PUCT else game.simulate(tree, 1)
    assert_allclose(np.bincount(4 * above + tree.select()[1]), 500, rtol=0.16)


def test_the_order_of_equal_actions_goes_by_the_seed():
    orders = [flat(1, 20, 20, seed=seed)[1].select(20)[1].tolist() for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2] and sorted(orders[2]) == list(range(20))


def test_a_default_mixer_of_a_subclass_can_be_turned_off():
    class Noisy(SearchTree):
        mixer = RootNoiseMixer(0.5)

    assert Noisy([[1, 3]], [0], simulations=1).priors.tolist() != [[0.25, 0.75]]
    assert Noisy([[1, 3]], [0], simulations=1, mixer=None).priors.tolist() == [[0.25, 0.75]]


# Chance and players

GAMBLE = Game(  # In state 0, take a sure 0.2, or go to state 1, which pays 1 or -1 by chance.
    priors=np.array([[1, 1], [0.4, 0.6]]),
    values=np.zeros(2),
    legal=None,
    successors=np.ones((2, 2), int),
    rewards=np.array([[0.2, 0], [1, -1]]),
    discounts=np.array([[0, 1], [0, 0]]),
    chance=np.array([False, True]),
)


@pytest.mark.parametrize("leaves", [1, 4])
@pytest.mark.parametrize(
    "rule", [PUCT(), InPython(), GumbelRule()], ids=["puct", "python", "gumbel"]
)
def test_a_bad_gamble_is_declined(rule, leaves):
    tree = SearchTree(**GAMBLE.nodes(np.zeros(100, int)), simulations=400, rule=rule, seed=0)
    assert not GAMBLE.simulate(tree, leaves=leaves).move(0).any()
    assert_allclose(tree.q_values, [[0.2, -0.2]] * 100, atol=0.1)


@each_rule
def test_at_a_root_of_chance_all_follows_the_probabilities(rule):
    nodes = GAMBLE.nodes(np.ones(2000, int))
    tree = SearchTree(**nodes, simulations=10, rule=rule, mixer=RootNoiseMixer(0.9), seed=0)
    for _ in range(2):  # Before any simulation, and after all.
        assert_allclose([tree.priors, tree.policy()], np.tile([0.4, 0.6], (2, 2000, 1)))
        assert tree.move(0).mean() == pytest.approx(0.6, abs=0.04)
        GAMBLE.simulate(tree)
    assert abs(tree.visits - [4, 6]).max() <= 1
    assert tree.visits.mean(0) == pytest.approx([4, 6], abs=0.05)


@each_rule
@pytest.mark.parametrize("mover", range(3))
def test_each_of_three_players_seeks_their_own_return(rule, mover):
    payoffs = np.roll([[0, 1, 0], [0.5, 0, 0]], mover, 1)
    tree = SearchTree([[1, 1]], [[0] * 3], simulations=50, players=[mover], rule=rule, seed=0)
    while tree.remaining:
        rewards = payoffs[tree.select()[1]]
        tree.expand([[1, 1]], [[0] * 3], rewards=rewards, discounts=0, players=[0])
    assert (tree.move(0).tolist(), tree.q_values.tolist()) == ([1], [[0, 0.5]])


def test_an_end_that_then_goes_on_is_an_error_that_names_chance():
    tree = SearchTree([[1]], [0], simulations=2)
    tree.select()
    tree.expand([[1]], [0], rewards=1, discounts=0)
    tree.select()
    with pytest.raises(ValidationError, match=r"^discounts: .*root 0.*`chance`"):
        tree.expand([[1]], [9], discounts=1)
    tree.expand([[1]], [9], rewards=3, discounts=0)
    assert (tree.visits.tolist(), tree.q_values.tolist()) == ([[2]], [[2]])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"players": None}, "players: expected who moves"),
        ({"players": [0, 3, 0]}, "players: .*got 3 at root 1"),
        ({"players": [0, 0, -1]}, "players: .*got -1 at root 2"),
        ({"players": [0.5, 0, 0]}, "players: .*got 0.5 at root 0"),
        ({"players": [0, 0]}, "players: expected shape"),
        ({"values": [0, 0, 0]}, "values: expected shape"),
        ({"values": np.diag([0, 0, np.nan])}, "values: .*nan at root 2"),
        ({"rewards": [0, 0, 0]}, "rewards: expected shape"),
        ({"discounts": [1, -1, 1]}, "discounts: .*-1.0 at root 1"),
        ({"chance": [0, 2, 0]}, "chance: expected booleans"),
        ({"chance": [0, 1]}, "chance: expected shape"),
    ],
)
def test_bad_players_or_chance_are_refused_and_change_nothing(fault, message):
    tree = planted(RICH_GAME)
    tree.select()
    good = {"priors": np.ones((3, 4)), "values": np.eye(3), "players": 0, "states": np.arange(3)}
    with pytest.raises(ValidationError, match=f"^{message}"):
        tree.expand(**good | fault)
    assert_array_equal(*(RICH_GAME.simulate(t).q_values for t in (tree, planted(RICH_GAME))))


def test_players_and_columns_of_values_come_together():
    with pytest.raises(ValidationError, match=r"^values: .*`players`"):
        SearchTree([[1]], [[0, 0, 0]], simulations=1)
    with pytest.raises(ValidationError, match=r"^values: .*`players`"):
        SearchTree([[1]], [0], simulations=1, players=[0])
    with pytest.raises(ValidationError, match=r"^players: "):
        planted().replace([0], **GAME.nodes(np.arange(1)), players=[0])


# Leaves, budgets and new roots


def test_selected_and_finished_follow_each_roots_budget():
    game, tree = flat(3, 3, [1, 9, 4])
    assert (tree.selected.tolist(), tree.simulations) == ([], 9)
    actions = tree.select(5)[1]
    assert tree.selected.tolist() == [0, 1, 1, 1, 2, 2, 2]
    assert sorted(actions[1:4]) == sorted(actions[4:]) == [0, 1, 2]
    assert not tree.visits.any() and not tree.finished.any() and tree.remaining == 9
    game.simulate(tree, 1)
    assert (tree.finished.tolist(), tree.remaining) == ([True, False, False], 6)
    tree.select(5)
    tree.selected[:], tree.finished[:] = 0, True
    assert tree.selected.tolist() == [1] * 5 + [2]
    assert game.simulate(tree).visits.sum(1).tolist() == [1, 9, 4] and tree.finished.all()


@pytest.mark.parametrize("leaves", [0, -1, 1.5, True, None, 10**8])
def test_bad_leaves_are_refused(leaves):
    with pytest.raises(ValidationError, match=r"^leaves: "):
        planted().select(leaves)


@pytest.mark.parametrize("budget", [[1, 2], [1, 0, 1], [1, 1, 10**7 + 1], [1.5] * 3, 10**7 + 1])
def test_bad_budgets_are_refused(budget):
    with pytest.raises(ValidationError, match=r"^simulations: "):
        planted(simulations=budget)


@pytest.mark.parametrize(
    ("roots", "fault", "message"),
    [
        ([0, 0], {}, "roots: "),
        ([0, 3], {}, "roots: "),
        ([-1, 0], {}, "roots: "),
        ([True, True], {}, "roots: expected shape"),
        ([0], {}, "values: expected shape"),
        ([], {}, "priors: expected no rows"),
        ([2, 1], {"values": [np.nan, 0]}, "values: .*nan at root 2"),
        ([2, 1], {"simulations": [1, 0]}, "simulations: "),
        ([2, 1], {"explore": [True] * 3}, "explore: expected shape"),
        ([2, 1], {"states": None}, "states: "),
    ],
)
@pytest.mark.parametrize("awaiting", [False, True])
def test_a_refused_replace_changes_nothing(roots, fault, message, awaiting):
    tree = GAME.simulate(planted(mixer=RootNoiseMixer(seed=1)), 4)
    if awaiting:
        tree.select(2)
    twin = copy.deepcopy(tree)
    with pytest.raises(ValidationError, match=f"^{message}"):
        tree.replace(roots, **GAME.nodes(np.arange(2)) | fault)
    assert_array_equal(tree.selected, twin.selected)
    assert_array_equal(GAME.simulate(tree).q_values, GAME.simulate(twin).q_values)
    assert (tree.rng.random(), tree.mixer.rng.random()) == (
        twin.rng.random(),
        twin.mixer.rng.random(),
    )


@each_rule
def test_self_play_keeps_the_batch_full(rule):
    game, rng, games = random_game(5, 3, discounts=(-1, -1, 0)), np.random.default_rng(0), 0
    tree = planted(game, 6, rng.integers(2, 12, 6), rule=rule, mixer=RootNoiseMixer(seed=0))
    while games < 30:
        while not tree.finished.any():
            tree.expand(**game.answer(*tree.select()))
            assert len(tree) == 6
        finished, states = tree.finished, tree.states
        moves, budgets = np.where(finished, tree.move(), -1), rng.integers(2, 12, 6)
        over = finished & (game.discounts[states, moves] == 0)
        tree.advance(np.where(over, -1, moves), simulations=budgets, explore=budgets > 6)
        tree.replace(over, **game.nodes(np.zeros(over.sum(), int)))
        expected = np.where(finished, game.successors[states, moves], states) * ~over
        assert tree.states.tolist() == expected.tolist() and not tree.finished.any()
        games += over.sum()


@pytest.mark.parametrize("roots", [[0], [2], [0, 1], [2, 0], [1, 2, 0]], ids=str)
def test_given_gumbel_noise_goes_by_root_when_some_are_replaced(roots):
    game, tree = flat(3, 3, 1, rule=GumbelRule(gumbel=np.eye(3)))
    tree.replace(roots, **game.nodes(np.array(roots)))
    assert tree.select()[1].tolist() == [0, 1, 2]


class Planned(Rule):
    """Takes the action that its plan names, which is the root's budget."""

    def start(self, roots, simulations, rng):
        return {"action": np.full(len(roots.root), simulations)}

    def score(self, nodes):
        return 1.0 * (nodes.plan["action"][nodes.root, None] == np.arange(6))


def test_a_plan_is_kept_by_root():
    game, tree = flat(3, 6, [1, 2, 3], rule=Planned())
    game.simulate(tree, 1).advance([1, -1, -1], [True, False, True], simulations=4)
    assert tree.select()[1].tolist() == [4, 3]
    tree.replace([1], **game.nodes(np.arange(1)), simulations=5)
    assert tree.select()[1].tolist() == [4, 5]


def test_a_plan_without_rows_serves_only_while_all_roots_begin_together():
    class Vague(PUCT):
        def start(self, roots, simulations, rng):
            return "a plan"

    game, tree = flat(2, 1, 3, rule=Vague())
    game.simulate(tree).advance([0, 0])
    with pytest.raises(ValidationError, match=r"^Vague.start: .*a row for each root"):
        tree.advance([0, -1])
    assert (tree.node().plan, tree.visits.tolist()) == ("a plan", [[2], [2]])


def test_a_rule_sees_a_players_first_bounds_although_they_have_no_width():
    class FollowsTheBounds(Rule):
        uses_bounds = True

        def score(self, nodes):
            below = np.where(nodes.bounds[0, :, None] == 0, [1.0, 0], [0, 1.0])
            return np.where(nodes.depth[:, None] == 0, [0, -0.5] - nodes.visits, below)

    nodes, actions = {"priors": [[2, 1]], "values": [[5, 5]]}, []
    tree = SearchTree(**nodes, simulations=4, players=[0], rule=FollowsTheBounds())
    for _ in range(4):
        actions += tree.select()[1].tolist()
        tree.expand(**nodes, players=[1])
    assert actions == [0, 1, 0, 1]
