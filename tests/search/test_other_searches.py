"""The tree against mctx on random models, and against perfect play."""

from functools import partial

import numpy as np
import pytest

from rlparts.search import PUCT, GumbelRule, SearchTree
from tests.search.oracle import Game, planted, random_game

ROOTS = 200


def run_mctx(policy, game, legal, simulations, **options):
    jax, mctx = pytest.importorskip("jax"), pytest.importorskip("mctx")
    table = jax.tree.map(jax.numpy.asarray, game._replace(priors=np.log(game.priors)))

    def step(params, key, actions, states):
        edge = states, actions
        states = table.successors[edge]
        output = mctx.RecurrentFnOutput(
            reward=table.rewards[edge],
            discount=table.discounts[edge],
            prior_logits=table.priors[states],
            value=table.values[states],
        )
        return output, states

    states = jax.numpy.arange(ROOTS)
    root = mctx.RootFnOutput(
        prior_logits=table.priors[states], value=table.values[states], embedding=states
    )
    run = partial(getattr(mctx, policy), recurrent_fn=step, num_simulations=simulations, **options)
    return jax.jit(run)(None, jax.random.key(0), root, invalid_actions=~legal)


def model(actions):
    """mctx has no ends, and masks actions at the root alone."""
    game = random_game(actions, actions, discounts=[1, -1, 0.9], states=1000)
    return game, random_game(1, actions, 0.8, states=ROOTS).legal


def run_ours(game, legal, simulations, rule):
    return game.simulate(planted(game, ROOTS, simulations, legal_mask=legal, rule=rule))


@pytest.mark.slow
@pytest.mark.parametrize(("actions", "simulations"), [(4, 100), (40, 50)])
def test_visits_equal_those_of_mctx(actions, simulations):
    game, legal = model(actions)
    theirs = run_mctx("muzero_policy", game, legal, simulations, dirichlet_fraction=0.0)
    summary = theirs.search_tree.summary()
    ours = run_ours(game, legal, simulations, PUCT(normalize="siblings", fpu=None))
    equal = (ours.visits == np.asarray(summary.visit_counts)).all(1)
    assert equal.mean() >= 0.98
    assert np.isclose(ours.value, summary.value, atol=1e-4).mean() >= 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("actions", "simulations"), [(4, 100), (40, 50)])
def test_the_gumbel_policy_equals_that_of_mctx(actions, simulations):
    game, legal = model(actions)
    theirs = run_mctx("gumbel_muzero_policy", game, legal, simulations)
    rule = GumbelRule(gumbel=theirs.search_tree.extra_data.root_gumbel)
    ours = run_ours(game, legal, simulations, rule)
    equal = np.isclose(ours.policy(), theirs.action_weights, atol=1e-4).all(1)
    assert (equal & (ours.move() == np.asarray(theirs.action))).mean() >= 0.98


@pytest.fixture(scope="module")
def tic_tac_toe():
    """Give every position as a `Game`, and each move's result under perfect play."""
    pytest.importorskip("tqdm")
    from alphazero_tictactoe import EMPTY, outcome, play, solve

    ids, boards = {EMPTY: 0}, [EMPTY]
    successors, rewards, discounts, exact = np.zeros((4, 4520, 9), int)
    for state, board in enumerate(boards):
        for move in np.flatnonzero(np.equal(board, 0)):
            after = play(board, move)
            exact[state, move] = -solve(after)[0]
            if outcome(after) is not None:
                rewards[state, move] = -outcome(after)
                continue
            if after not in ids:
                ids[after] = len(boards)
                boards.append(after)
            successors[state, move], discounts[state, move] = ids[after], -1
    legal = np.equal(boards, 0)
    game = Game(np.ones(legal.shape), np.zeros(len(legal)), legal, successors, rewards, discounts)
    return game, np.where(legal, exact, -2)


@pytest.mark.parametrize(
    ("rule", "stones", "simulations"),
    [
        (PUCT(normalize=None, fpu=None), [0, 1, 2], 1600),
        (PUCT(normalize=None, fpu=None), [3, 4, 5, 6, 7, 8], 400),
        (PUCT(fpu=None), [4, 5, 6, 7, 8], 400),
        (PUCT(), [4, 5, 6, 7, 8], 400),
        (PUCT(normalize="siblings", fpu=None), [5, 6, 7, 8], 400),
        (GumbelRule(), [5, 6, 7, 8], 400),
    ],
    ids=["raw-openings", "raw", "tree", "default", "siblings", "gumbel"],
)
def test_it_finds_the_minimax_move_in_tic_tac_toe(tic_tac_toe, rule, stones, simulations):
    """With no values but the ends', rules that rescale Q can settle too early in an opening."""
    game, exact = tic_tac_toe
    states = np.flatnonzero(np.isin((~game.legal).sum(1), stones))
    states = states[:: 1 + len(states) // 500]
    tree = SearchTree(**game.nodes(states), simulations=simulations, rule=rule, seed=0)
    moves = game.simulate(tree).move(0)
    assert exact[states, moves].tolist() == exact[states].max(1).tolist()


def rollout_values(game, states, rng):
    """Play random moves to the end. Gives the result for the player to move."""
    values, signs = np.zeros(len(states)), np.ones(len(states))
    while signs.any():
        edges = states, (rng.random((len(states), 9)) * game.legal[states]).argmax(1)
        values += signs * game.rewards[edges]
        states, signs = game.successors[edges], signs * game.discounts[edges]
    return values


@pytest.mark.slow
def test_the_default_rule_with_rollouts_seldom_errs_in_tic_tac_toe(tic_tac_toe):
    (game, exact), states, rng = tic_tac_toe, np.arange(4520), np.random.default_rng(0)
    roots = game.nodes(states) | {"values": rollout_values(game, states, rng)}
    tree = SearchTree(**roots, simulations=200, seed=0)
    while tree.remaining:
        answer = game.answer(*tree.select())
        tree.expand(**answer | {"values": rollout_values(game, answer["states"], rng)})
    wrong = np.count_nonzero(exact[states, tree.move(0)] < exact.max(1))
    print(f"{wrong} wrong moves")
    assert wrong <= 40
