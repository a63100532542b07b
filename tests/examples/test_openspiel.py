import numpy as np
import pytest

from rlparts import RootNoiseMixer

pyspiel = pytest.importorskip("pyspiel")
mcts = pytest.importorskip("open_spiel.python.algorithms.mcts")
example = pytest.importorskip("openspiel_connect_four")


class NoiseFrom:
    """Draws what the built-in bot draws, from the same stream."""

    def __init__(self, random_state):
        self.random_state = random_state

    def sample(self, legal_mask, rng):
        noise = np.zeros(legal_mask.shape)
        noise[legal_mask] = self.random_state.dirichlet([0.5] * legal_mask.sum())
        return noise


def visit_counts(moves, seed, *, mixer_epsilon=None):
    game, random_state = pyspiel.load_game("connect_four"), np.random.RandomState(seed)
    settings = game, 2, 150, mcts.RandomRolloutEvaluator(random_state=random_state)
    if mixer_epsilon is None:
        options = {"dirichlet_noise": (0.25, 0.5), "child_selection_fn": mcts.SearchNode.puct_value}
        bot = mcts.MCTSBot(*settings, random_state=random_state, **options)
    else:
        mixer = RootNoiseMixer(mixer_epsilon, noise=NoiseFrom(random_state))
        bot = example.MixerBot(*settings, mixer, random_state=random_state)
    state = game.new_initial_state()
    for move in moves:
        state.apply_action(move)
    return {child.action: child.explore_count for child in bot.mcts_search(state).children}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("moves", [[], [3] * 6], ids=["empty board", "one full column"])
def test_the_mixer_reproduces_the_built_in_visit_counts(moves, seed):
    built_in = visit_counts(moves, seed)
    assert visit_counts(moves, seed, mixer_epsilon=0.25) == built_in
    assert visit_counts(moves, seed, mixer_epsilon=0) != built_in


def test_the_example_plays_a_whole_game(capsys):
    example.main(["--simulations", "10"])
    assert "Returns: [" in capsys.readouterr().out
