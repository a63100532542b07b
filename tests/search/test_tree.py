import copy
import math
import multiprocessing
import pickle

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import RootNoiseMixer, ValidationError
from rlparts.search import PUCT, GumbelRule, Rule, SearchTree
from tests.search.oracle import GAME, RULES, Curious, planted, random_game

NAN, INF = np.nan, np.inf
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def results(tree):
    return tree.visits, tree.q_values, tree.value, tree.policy(), tree.move(), tree.remaining


def test_worked_example():
    tree = SearchTree([[3, 1]], [0.5], simulations=3, rule=PUCT(normalize=None, fpu=None))
    actions = []
    for value, reward, discount in (1, 0, -1), (NAN, 2, 0), (NAN, 4, 0):
        states, (action,) = tree.select()
        tree.expand([[1, 1]], [[value]], rewards=reward, discounts=discount)
        actions.append(action)
    assert (states, actions, tree.visits.tolist()) == (None, [0, 1, 1], [[1, 2]])
    assert (tree.q_values.tolist(), tree.value.tolist()) == ([[-1, 3]], [5.5 / 4])
    assert repr(tree).startswith("<SearchTree of 1 roots, 0 of 3 simulations left, PUCT(c=1.25")


def test_an_end_stays_an_end():
    tree = SearchTree([[1]], [0], simulations=3, states=["root"])
    for reward in 1, 2, 6:
        assert tree.select()[0] == ["root"]
        tree.expand([[1]], [9], rewards=reward, discounts=0, states=["below"])
    assert tree.q_values.tolist() == [[3]]


def test_ties_go_to_the_lowest_action():
    rule = PUCT(normalize="siblings", fpu=None)
    tree, actions = SearchTree([[1, 2, 0]] * 20, [0] * 20, simulations=3, rule=rule), []
    for _ in range(3):
        actions.append(tree.select()[1].tolist())
        tree.expand([[0] * 3] * 20, [0] * 20, discounts=0)
    assert actions == [[1] * 20, [0] * 20, [1] * 20]


@each_rule
@pytest.mark.parametrize("scale", [1e-305, 1e300])
def test_priors_come_at_any_scale(rule, scale):
    game = random_game(1, 4)
    scaled = game._replace(priors=game.priors * scale)
    ordinary, extreme = (g.simulate(planted(g, rule=rule)) for g in (game, scaled))
    assert_array_equal(ordinary.visits, extreme.visits)


@pytest.mark.parametrize("rule", [*RULES.values(), GumbelRule(c_scale=1e4)], ids=[*RULES, "sharp"])
def test_a_legal_action_with_no_prior_is_never_mistaken_for_an_illegal_one(rule):
    priors, legal = [[5, 0, 1, 0]], [[0, 1, 1, 1]]
    tree = SearchTree(priors, [0], simulations=30, legal_mask=legal, rule=rule)
    for turn in range(30):
        assert tree.select()[1] != 0
        tree.expand(priors, [math.sin(turn)], legal_mask=legal)
    assert tree.policy()[0, 0] == 0 and tree.policy().sum() == pytest.approx(1)


def test_masks_can_come_and_go_and_widen():
    def search(masks):
        tree = SearchTree([np.arange(1, 41)], [0], simulations=40, legal_mask=[np.arange(40) < 2])
        for turn in range(40):
            tree.select()
            tree.expand([np.arange(40, 0, -1)], [math.cos(turn)], legal_mask=masks(turn))
        return results(tree)[:4]

    explicit = search(lambda turn: [np.arange(40) < 1 + 4 * turn])
    np.testing.assert_allclose(
        np.column_stack(explicit),
        np.column_stack(search(lambda turn: [np.arange(40) < 1 + 4 * turn] if turn < 10 else None)),
    )


def with_row(good, bad):
    return [good, bad, good]


FAULTS = [
    ({"values": [0, NAN, 0]}, "values: .*nan at root 1"),
    ({"values": [0, 0, -INF]}, "values: .*inf at root 2"),
    ({"values": [0, 0]}, "values: expected shape"),
    ({"values": 0}, "values: expected shape"),
    ({"priors": with_row([1] * 4, [0] * 4)}, "priors: .*only zeros at root 1"),
    ({"priors": with_row([1] * 4, [1, 1, -1, 1])}, "priors: .*-1.0 for action 2 at root 1"),
    ({"priors": with_row([1] * 4, [NAN, 1, 1, 1])}, "priors: .*nan for action 0 at root 1"),
    ({"priors": with_row([1] * 4, [1, 1, 1, INF])}, "priors: .*inf for action 3 at root 1"),
    ({"priors": [1] * 4}, "priors: expected shape"),
    ({"priors": np.eye(3, 4), "legal_mask": [[1, 1, 0, 1]] * 3}, "priors: .*zeros at root 2"),
    ({"legal_mask": with_row([1] * 4, [0] * 4)}, "legal_mask: .*none at root 1"),
    ({"legal_mask": [1] * 4}, "legal_mask: expected shape"),
    ({"legal_mask": [[2] * 4] * 3}, "legal_mask: expected booleans"),
    ({"states": np.arange(2)}, "states: expected"),
]
GOOD = {"priors": np.ones((3, 4)), "values": np.zeros(3), "states": np.arange(3)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        *FAULTS,
        ({"simulations": 0}, "simulations"),
        ({"rule": PUCT}, "rule"),
        ({"mixer": 0.25}, "mixer"),
        ({"states": (1, 2, 3)}, "states.0: expected a list of objects"),
        ({"rule": GumbelRule(gumbel=[[0] * 4])}, "gumbel: expected shape"),
        ({"rule": GumbelRule(gumbel=[[0] * 4] * 4)}, "gumbel: expected shape"),
    ],
)
def test_a_refused_tree_names_the_cause_and_draws_nothing(fault, message):
    rng = np.random.default_rng(0)
    with pytest.raises(ValidationError, match=f"^{message}"):
        SearchTree(**GOOD | {"simulations": 4, "mixer": RootNoiseMixer(seed=rng)} | fault, seed=rng)
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        *FAULTS,
        ({"rewards": [0, NAN, 0]}, "rewards: .*nan at root 1"),
        ({"rewards": [0, NAN, 0], "discounts": 0}, "rewards: .*nan at root 1"),
        ({"discounts": [1, 1, 1.5]}, "discounts: .*1.5 at root 2"),
        ({"discounts": [NAN, 1, 1]}, "discounts: .*nan at root 0"),
        ({"discounts": [1, 1]}, "discounts: expected shape"),
        ({"states": None}, "states: expected a NumPy array"),
        ({"states": [0, 1, 2]}, "states: expected a NumPy array"),
    ],
)
def test_a_refused_expand_names_the_cause_and_changes_nothing(fault, message):
    game = random_game(0, 4, 0.6, discounts=[1, -1])
    tree = game.simulate(planted(game), 5)
    tree.select()
    with pytest.raises(ValidationError, match=f"^{message}"):
        tree.expand(**GOOD | fault)
    np.testing.assert_equal(results(game.simulate(tree)), results(game.simulate(planted(game))))


def test_calls_out_of_order_are_refused():
    tree = planted(simulations=1)
    with pytest.raises(ValidationError, match=r"^expand: .*select first"):
        tree.expand(**GOOD)
    with pytest.raises(ValidationError, match="visited action"):
        tree.policy()
    np.testing.assert_equal(tree.select(), tree.select())
    tree.expand(**GOOD)
    with pytest.raises(ValidationError, match=r"^expand: "):
        tree.expand(**GOOD)
    with pytest.raises(ValidationError, match=r"^select: .*spent budget"):
        tree.select()
    assert tree.visits.sum(1).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [1, 0]), None),
        (([1, 0], [1, 0]), "actions: expected a visited action, got 1 at root 0"),
        (([-2, 0], [1, 0]), "actions: expected a visited action, got -2 at root 0"),
        (([0, 9],), "actions: expected a visited action, got 9 at root 1"),
        (([0, 0],), "actions: .*end the game, got 0 at root 1.*keep"),
        (([0],), "actions: expected shape"),
        (([0, 0], [0]), "keep: expected shape"),
    ],
)
def test_advance_takes_only_visited_actions_of_games_that_go_on(arguments, message):
    tree = SearchTree([[2, 1]] * 2, [0, 0], simulations=1)
    tree.select()
    tree.expand([[1, 3]] * 2, [0.5, 0], discounts=[1, 0])
    if message:
        with pytest.raises(ValidationError, match=f"^{message}"):
            tree.advance(*arguments)
        assert (tree.visits.tolist(), tree.remaining) == ([[1, 0]] * 2, 0)
    else:
        tree.advance(*arguments)
        assert (tree.priors.tolist(), tree.value.tolist()) == ([[0.25, 0.75]], [0.5])


def test_a_kept_root_gets_one_share_of_noise():
    class OnTheLast:
        def sample(self, legal_mask, rng):
            return [[0, 1]]

    tree = SearchTree([[1, 0]], [0], simulations=9, mixer=RootNoiseMixer(0.25, noise=OnTheLast()))
    for _ in range(3):
        assert tree.priors.tolist() == [[0.75, 0.25]]
        while tree.remaining:
            tree.select()
            tree.expand([[1, 0]], [0])
        tree.advance([0])
    tree.mixer = None
    tree.advance([0])
    assert tree.priors.tolist() == [[1, 0]]


def test_a_lenient_mixer_makes_priors_without_weight_uniform_at_every_node():
    tree = SearchTree([[0, 0]], [0], simulations=1, mixer=RootNoiseMixer(0, on_zero_mass="uniform"))
    tree.select()
    tree.expand([[0, 0]], [0])
    tree.advance(tree.move())
    assert tree.priors.tolist() == [[0.5, 0.5]]


@each_rule
def test_a_tree_with_no_roots_left_still_works(rule):
    tree = GAME.simulate(planted(rule=rule, mixer=RootNoiseMixer()))
    tree.advance([-1] * 3, keep=[False] * 3)
    assert GAME.simulate(tree).policy().shape == (0, 4) and tree.move().shape == (0,)


def test_moves_follow_the_policy_at_each_roots_temperature():
    tree = SearchTree(np.tile([1, 0, 3], (6000, 1)), np.zeros(6000), simulations=4, seed=0)
    for _ in range(4):
        tree.select()
        tree.expand(np.ones((6000, 3)), np.zeros(6000), discounts=0)
    moves = tree.move(np.repeat([1, 0.5, 0], 2000)).reshape(3, -1)
    assert not (moves == 1).any()
    assert_allclose((moves == 0).mean(1), [0.25, 0.1, 0], atol=0.025)
    with pytest.raises(ValidationError, match="temperature"):
        tree.move(-1)


def test_a_gumbel_move_has_its_noise_times_the_temperature():
    rule = GumbelRule(gumbel=[[0, 2]] * 3)
    tree = SearchTree([[math.e, 1]] * 3, [0] * 3, simulations=2, rule=rule)
    assert tree.move([0, 0.4, 1]).tolist() == [0, 0, 1]


@pytest.mark.parametrize("c_scale", [0, 0.1])
def test_before_any_simulation_the_gumbel_policy_is_the_prior(c_scale):
    rule = GumbelRule(c_scale=c_scale)
    tree = SearchTree([[9, 1, 3]], [1], simulations=1, legal_mask=[[0, 1, 1]], rule=rule)
    assert_allclose(tree.policy(), [[0, 0.25, 0.75]])


def test_a_faulty_rule_is_named_and_the_search_can_go_on():
    class Faulty(PUCT):
        fault = None

        def score(self, nodes):
            return Faulty.fault(nodes) if Faulty.fault else super().score(nodes)

        def move(self, roots, temperature, rng):
            return [0, 0, 4]

    tree = GAME.simulate(planted(rule=Faulty()), 5)
    for Faulty.fault, message in [
        (lambda nodes: nodes.value, "Faulty.score: expected shape"),
        (lambda nodes: np.where(nodes.root[:, None] == 2, NAN, nodes.priors), "depth 0 of root 2"),
    ]:
        with pytest.raises(ValidationError, match=message):
            tree.select()
    Faulty.fault = None
    assert_array_equal(GAME.simulate(tree).visits, GAME.simulate(planted()).visits)
    with pytest.raises(ValidationError, match=r"Faulty.move: expected a legal action"):
        tree.move()
    with pytest.raises(NotImplementedError, match="score"):
        planted(rule=Rule()).select()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (PUCT, "c", -1),
        (PUCT, "base", 0),
        (PUCT, "normalize", "none"),
        (PUCT, "fpu", NAN),
        (PUCT, "forced", True),
        (GumbelRule, "max_considered", 0),
        (GumbelRule, "c_scale", INF),
        (GumbelRule, "gumbel", "noise"),
    ],
)
def test_bad_options_are_refused(kind, name, value):
    with pytest.raises(ValidationError, match=f"^{name}: "):
        kind(**{name: value})
    with pytest.raises(attrs.exceptions.FrozenError):
        setattr(kind(), name, value)


def test_a_value_in_a_rules_class_body_takes_effect():
    class Greedy(PUCT):
        c = 0.5

    @attrs.define
    class Declared(GumbelRule):
        max_considered: int = 4

    assert (Greedy().c, Greedy(c=2).c, Declared().max_considered) == (0.5, 2, 4)


def test_a_value_in_a_trees_class_body_takes_effect():
    class Mine(SearchTree):
        rule, seed = GumbelRule(), 3

    mine, plain = (
        kind(**GOOD, simulations=1, **options)
        for kind, options in [(Mine, {}), (SearchTree, {"seed": 3, "rule": Mine.rule})]
    )
    assert mine.rule is Mine.rule and mine.rng.random() == plain.rng.random()


def test_assignments_take_effect_or_are_refused():
    tree, twin = (GAME.simulate(planted(roots=30, seed=None)) for _ in range(2))
    tree.seed, twin.rng = 3, np.random.default_rng(3)
    assert_array_equal(tree.move(), twin.move())
    for name, remedy in ("c", r"tree\.rule\.c"), ("temperature", "no such attribute"):
        with pytest.raises(ValidationError, match=remedy):
            setattr(tree, name, 1)
    for name in "rule", "simulations", "visits":
        with pytest.raises(AttributeError):
            setattr(tree, name, 1)


@each_rule
@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_goes_on_exactly_and_alone(rule, clone):
    tree = GAME.simulate(planted(rule=rule, mixer=RootNoiseMixer(seed=1)), 5)
    tree.select()
    twin = clone(tree)
    np.testing.assert_equal(results(GAME.simulate(twin)), results(GAME.simulate(tree)))
    with pytest.raises(TypeError, match="deepcopy"):
        copy.copy(tree)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", [None, 0])
def test_trees_sent_to_workers_draw_different_moves(seed):
    tree = GAME.simulate(planted(roots=40, seed=seed, rule=Curious()))
    with multiprocessing.Pool(2) as pool:
        moves = pool.map(SearchTree.move, [tree] * 4, chunksize=1)
    assert len(np.unique([*moves, tree.move()], axis=0)) == 5


def test_inputs_and_outputs_are_the_callers_own():
    class Scribbling(PUCT):
        def score(self, nodes):
            scores = super().score(nodes)
            for array in attrs.astuple(nodes, recurse=False)[:8]:
                array[...] = 0
            return scores

    inputs = {name: array.copy() for name, array in GOOD.items()}
    tree = GAME.simulate(SearchTree(**inputs, simulations=9, rule=Scribbling(), seed=0), 4)
    states, actions = tree.select()
    for array in *inputs.values(), states, actions, *results(tree)[:4], tree.states, tree.priors:
        array[...] = 0
    plain = SearchTree(**GOOD, simulations=9, seed=0)
    plain.seed = tree.seed = 0
    np.testing.assert_equal(results(GAME.simulate(tree)), results(GAME.simulate(plain)))


def test_states_too_large_are_refused_at_once():
    states = np.broadcast_to(np.zeros(1), (1, 10**12))
    with pytest.raises(ValidationError, match="states do not fit"):
        SearchTree([[1]], [0], simulations=1000, states=states)


def test_the_work_of_a_simulation_goes_by_its_depth():
    scored = []

    class Counting(PUCT):
        def score(self, nodes):
            scored.append((len(nodes.depth), nodes.depth.max() + 1))
            return super().score(nodes)

    GAME.simulate(planted(roots=1, simulations=200, rule=Counting(normalize="siblings")))
    assert len(scored) == 200 and all(nodes == levels for nodes, levels in scored)


@pytest.mark.parametrize("rule", [PUCT(), GumbelRule(), Curious()], ids=["puct", "gumbel", "own"])
def test_a_refused_replace_keeps_the_selection(rule):
    def search(refuses):
        tree = SearchTree([[3, 2, 1]] * 2, [0, 0], simulations=9, rule=rule, seed=0)
        while tree.remaining:
            _, actions = tree.select(2)
            if refuses:
                with pytest.raises(ValidationError, match="values"):
                    tree.replace([1], [[1, 1, 1]], [NAN])
            tree.expand([[1, 2, 3]] * len(actions), np.sin(actions + tree.remaining))
        return tree.visits, tree.q_values, tree.move()

    np.testing.assert_equal(search(True), search(False))


@pytest.mark.parametrize(
    ("priors", "rewards"), [([1] * 6, np.arange(6) - 2.5), ([0.9, 0.1], [1, -9]), ([0, 1], [9, 0])]
)
@pytest.mark.parametrize("simulations", [1, 2, 30])
def test_chance_is_fair_from_the_first_visit(priors, rewards, simulations):
    """Each roll is worth 0, and leads to another."""
    roots = 4000
    nodes = {"priors": [priors] * roots, "values": np.zeros(roots), "chance": np.ones(roots)}
    tree = SearchTree(**nodes, simulations=simulations, seed=0)
    while tree.remaining:
        tree.expand(**nodes, rewards=np.take(rewards, tree.select()[1]))
    assert abs(tree.value.mean()) <= 4 * tree.value.std() / roots**0.5


def visits_under(rule, simulations, leaves=1):
    priors, sizes = np.array([0.5, 0.3, 0.1, 0.1]) - np.arange(4) / 100, []
    tree = SearchTree([priors], [0], simulations=simulations, rule=rule, seed=0)
    while tree.remaining:
        actions = tree.select(leaves)[1]
        tree.expand([priors] * len(actions), actions / 10)
        sizes.append(len(actions))
    return tree.visits[0].tolist(), sizes


def test_a_rule_can_hand_its_nodes_to_the_default_one():
    class Delegating(Rule):
        def score(self, nodes):
            return PUCT().score(nodes)

    assert_allclose(visits_under(Delegating(), 40)[0], visits_under(PUCT(), 40)[0], atol=3)


def test_gumbel_halves_by_the_budget_that_start_was_given():
    class Hasty(GumbelRule):
        def start(self, roots, simulations, rng):
            return super().start(roots, simulations - 8, rng)

    class Scored(Hasty):
        def score(self, nodes):
            return super().score(nodes)

    assert visits_under(Hasty(), 24) == visits_under(Scored(), 24) != visits_under(GumbelRule(), 24)


def test_gumbel_waits_for_its_answers_before_it_drops_candidates():
    assert visits_under(GumbelRule(), 16, leaves=16)[1] == [4, 4, 8]


def test_a_budget_for_the_clock_reserves_little_however_many_actions_there_are():
    tree = SearchTree(np.ones((8, 150_000)), np.zeros(8), simulations=10**7)
    assert len(tree.select()[1]) == 8
