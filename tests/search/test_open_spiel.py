"""The default rule in OpenSpiel's games. With `-s`, each test prints its figures."""

import numpy as np
import pytest

from rlparts.search import PUCT, GumbelRule, SearchTree
from tests.search.oracle import Game

pyspiel = pytest.importorskip("pyspiel")

PIECES = {"p": 1, "n": 3, "b": 3, "r": 5, "q": 9}


def mates(state):
    return [a for a in state.legal_actions() if state.action_to_string(a).endswith("#")]


def positions_with_a_mate_in_one(count):
    """The first such position of each random game that has one."""
    game, rng, positions = pyspiel.load_game("chess"), np.random.default_rng(0), []
    while len(positions) < count:
        state = game.new_initial_state()
        while not state.is_terminal() and not mates(state):
            state.apply_action(rng.choice(state.legal_actions()))
        if not state.is_terminal():
            positions.append(game.new_initial_state(str(state)))
    return positions


def chess_nodes(states):
    """Equal priors, and the material of the player to move for a value."""
    legal, values = np.zeros((len(states), states[0].num_distinct_actions()), bool), []
    for row, state in enumerate(states):
        legal[row, state.legal_actions()] = True
        board, side = str(state).split()[:2]
        lead = sum(n * (board.count(p.upper()) - board.count(p)) for p, n in PIECES.items())
        values.append(np.tanh((lead if side == "w" else -lead) / 10))
    return {"priors": legal, "values": values, "legal_mask": legal, "states": states}


@pytest.mark.slow
def test_the_default_rule_plays_a_mate_in_one():
    roots = positions_with_a_mate_in_one(40)
    tree = SearchTree(**chess_nodes(roots), simulations=800, seed=0)
    while tree.remaining:
        parents, actions = tree.select()
        states = [parent.child(action) for parent, action in zip(parents, actions, strict=True)]
        rewards = [abs(state.returns()[0]) for state in states]
        discounts = [state.is_terminal() - 1 for state in states]
        tree.expand(**chess_nodes(states), rewards=rewards, discounts=discounts)
    found = sum(move in mates(root) for root, move in zip(roots, tree.move(0), strict=True))
    print(f"{found} of 40 mates")
    assert found >= 36


def solved(name):
    """Give a game as tables with no values, and the exact `[states, A]` Q of the player to move."""
    game, ids, rows = pyspiel.load_game(name), {}, []
    width, players = (
        max(game.num_distinct_actions(), game.max_chance_outcomes()),
        game.num_players(),
    )

    def visit(state):
        key = str(state), state.current_player(), state.move_number(), turns(state)
        if key not in ids:
            priors, successors, discounts = np.zeros(width), *np.zeros((2, width), int)
            rewards, q = np.zeros((2, width, players))
            by_chance, mover = state.is_chance_node(), max(state.current_player(), 0)
            odds = dict(state.chance_outcomes()) if by_chance else {}
            for action in state.legal_actions():
                child, priors[action] = state.child(action), odds.get(action, 1)
                if child.is_terminal():
                    q[action] = rewards[action] = child.returns()
                else:
                    successors[action], q[action] = visit(child)
                    discounts[action] = 1
            own = np.where(priors > 0, q[:, mover], -np.inf)
            ids[key] = len(rows), priors @ q if by_chance else q[own == own.max()].mean(0)
            tables = priors, np.zeros(players), priors > 0, successors, rewards, discounts
            rows.append((*tables, by_chance, mover, own))
        return ids[key]

    visit(game.new_initial_state())
    *tables, exact = map(np.array, zip(*rows, strict=True))
    return Game(*tables), exact


def turns(state):
    """The number of decisions so far, which pig's horizon limits."""
    return sum(step.player >= 0 for step in state.full_history())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "leaves"),
    [(PUCT(), 1), (PUCT(), 8), (GumbelRule(), 1)],
    ids=["default", "leaves", "gumbel"],
)
@pytest.mark.parametrize(
    "name",
    [
        "pig(winscore=6,horizon=6,diceoutcomes=4)",
        "pig(winscore=4,horizon=7,diceoutcomes=3,players=3)",
    ],
    ids=["dice", "three-players"],
)
def test_the_move_and_q_converge_to_an_exact_solvers(name, rule, leaves):
    game, exact = solved(name)
    has_a_choice = ~game.chance & (game.legal.sum(1) > 1)
    states = np.flatnonzero(has_a_choice & (exact.max(1) > exact[:, :2].min(1)))[::-1]
    states = states[:: 1 + len(states) // 24]
    errors = []
    for simulations in 50, 500, 20000:
        tree = SearchTree(**game.nodes(states), simulations=simulations, rule=rule, seed=0)
        moves = game.simulate(tree, leaves=leaves).move(0)
        regret = exact[states].max(1) - exact[states, moves]
        errors.append(abs(tree.q_values[range(len(states)), moves] - exact[states, moves]).max())
        print(
            f"{simulations}: {(regret > 0).sum()} of {len(states)} wrong, Q off by {errors[-1]:.4f}"
        )
    assert len(states) >= 12 and not regret.any()
    assert errors[2] < 0.02 and errors[2] < errors[1] < errors[0]
