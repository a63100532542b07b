"""Plug `RootNoiseMixer` into OpenSpiel's Python `MCTSBot`, and play a game of Connect Four.

pip install open-spiel && python examples/openspiel_connect_four.py
"""

import argparse

import numpy as np
import pyspiel
from open_spiel.python.algorithms import mcts

from rlparts import DirichletNoise, RootNoiseMixer


class NoisyRootEvaluator(mcts.Evaluator):
    """Wraps an evaluator, and mixes noise into its priors at the position `root_history`."""

    def __init__(self, evaluator, mixer):
        self.evaluator, self.mixer, self.root_history = evaluator, mixer, None

    def evaluate(self, state):
        return self.evaluator.evaluate(state)

    def prior(self, state):
        pairs = self.evaluator.prior(state)
        if state.history() != self.root_history or state.is_chance_node():
            return pairs
        priors = np.zeros(state.num_distinct_actions())
        for action, prior in pairs:
            priors[action] = prior
        mixed = self.mixer.explore(priors, state.legal_actions_mask())
        return [(action, mixed[action]) for action, _ in pairs]


class MixerBot(mcts.MCTSBot):
    """An `MCTSBot` whose root noise comes from `mixer`."""

    def __init__(self, game, uct_c, max_simulations, evaluator, mixer, **options):
        super().__init__(
            game,
            uct_c,
            max_simulations,
            NoisyRootEvaluator(evaluator, mixer),
            child_selection_fn=mcts.SearchNode.puct_value,  # The default rule ignores priors.
            dirichlet_noise=None,
            **options,
        )

    def mcts_search(self, state):
        self.evaluator.root_history = state.history()
        return super().mcts_search(state)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--simulations", type=int, default=200)
    options = parser.parse_args(arguments)
    game, random_state = pyspiel.load_game("connect_four"), np.random.RandomState(options.seed)
    evaluator = mcts.RandomRolloutEvaluator(random_state=random_state)
    mixer = RootNoiseMixer(0.25, noise=DirichletNoise(alpha=1), seed=options.seed)
    bot = MixerBot(game, 2, options.simulations, evaluator, mixer, random_state=random_state)
    state = game.new_initial_state()
    while not state.is_terminal():
        state.apply_action(bot.step(state))
    print(f"{state}Returns: {state.returns()}")


if __name__ == "__main__":
    main()
