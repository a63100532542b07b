"""The search plays any sequential OpenSpiel game of perfect information, against random players.

    pip install "rlparts[search]" open-spiel
    python examples/openspiel_any_game.py backgammon
    python examples/openspiel_any_game.py "pig(players=3,winscore=30)"

The tree's states are OpenSpiel's own. Uniform priors and random rollouts stand in for a network.
"""

import argparse

import numpy as np
import pyspiel

from rlparts import SearchTree

ROLLOUT_STEPS = 1000  # Some games need never end.


def load_game(name):
    if name.partition("(")[0] not in pyspiel.registered_names():
        raise ValueError(f"OpenSpiel has no game {name!r}. See pyspiel.registered_names().")
    game = pyspiel.load_game(name)
    kind = game.get_type()
    if kind.dynamics != kind.Dynamics.SEQUENTIAL:
        raise ValueError(f"The players of {name} do not take turns.")
    if kind.information != kind.Information.PERFECT_INFORMATION:
        raise ValueError(f"The players of {name} have hidden information.")
    if kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC:
        raise ValueError(f"{name} does not list the outcomes of chance.")
    return game


def random_action(state, rng):
    if state.is_chance_node():
        return pyspiel.sample_action(state.chance_outcomes(), rng.random())[0]
    actions = state.legal_actions()
    return actions[int(rng.random() * len(actions))]


def rollout(state, rng):
    """Give what each player gains from here on, in one game of random moves."""
    end = state.clone()
    for _ in range(ROLLOUT_STEPS):
        if end.is_terminal():
            break
        end.apply_action(random_action(end, rng))
    return np.subtract(end.returns(), state.returns())


def evaluate(states, rng):
    """Give what a tree needs to know of new nodes. A network's priors and values would go here."""
    game = states[0].get_game()
    priors = np.zeros((len(states), max(game.num_distinct_actions(), game.max_chance_outcomes())))
    for row, state in zip(priors, states, strict=True):
        if state.is_chance_node():
            outcomes, probabilities = zip(*state.chance_outcomes(), strict=True)
            row[list(outcomes)] = probabilities
        else:
            row[state.legal_actions()] = 1
    return {
        "priors": priors,
        "values": [rollout(state, rng) for state in states],
        "legal_mask": priors > 0,
        "states": states,
        "chance": [state.is_chance_node() for state in states],
        "players": [state.current_player() for state in states],
    }


def search(state, simulations, rng):
    tree = SearchTree(**evaluate([state], rng), simulations=simulations, seed=rng)
    while tree.remaining:
        parents, actions = tree.select()
        states = [parent.child(action) for parent, action in zip(parents, actions, strict=True)]
        rewards = np.subtract([s.returns() for s in states], [s.returns() for s in parents])
        discounts = [0 if state.is_terminal() else 1 for state in states]
        tree.expand(**evaluate(states, rng), rewards=rewards, discounts=discounts)
    return tree


def play(game, simulations, rng):
    """Play one game, in which player 0 searches. Gives each player's return."""
    state = game.new_initial_state()
    while not state.is_terminal():
        if state.current_player() == 0:
            tree = search(state, simulations, rng)
            action = tree.move(temperature=0)[0]
            print(f"{state.action_to_string(action)}, with Q {tree.q_values[0, action]:.2f}")
        else:
            action = random_action(state, rng)
        state.apply_action(action)
    print(state)
    return state.returns()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("game", help='a name, with any parameters: "pig(players=3)"')
    parser.add_argument("--simulations", type=int, default=100, help="for each move")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    try:
        game = load_game(options.game)
    except (ValueError, pyspiel.SpielError) as error:
        parser.error(str(error))
    ours, *others = play(game, options.simulations, np.random.default_rng(options.seed))
    print(f"The search gets {ours:g}.", *(f"A random player gets {other:g}." for other in others))


if __name__ == "__main__":
    main()
