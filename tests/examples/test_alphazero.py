import numpy as np
import pytest

pytest.importorskip("tqdm")

import alphazero_tictactoe as alphazero


@pytest.mark.slow
def test_a_short_run_stops_losing_to_a_perfect_player():
    _, curve = alphazero.train("dirichlet", seed=9, rounds=14)
    assert curve[0, 1] > 20
    assert curve[-1, 1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("exploration", ["shaped", "gumbel", "none"])
def test_every_exploration_teaches_the_network(exploration, monkeypatch):
    count_losses = alphazero.count_losses

    def only_without_search(network, seed, simulations=None):
        return count_losses(network, seed, 0) if simulations == 0 else 0

    monkeypatch.setattr(alphazero, "count_losses", only_without_search)  # The other is not read.
    _, curve = alphazero.train(exploration, seed=0, rounds=4)
    assert curve[-1, 2] < curve[0, 2] / 2


def test_the_opponent_is_perfect_and_varied():
    assert alphazero.solve(alphazero.EMPTY) == (0, list(range(9)))
    assert alphazero.solve(alphazero.play(alphazero.EMPTY, 0)) == (0, [4])
    assert alphazero.solve((1, 1, 0, -1, -1, 0, 0, 0, 0)) == (1, [2])


def test_self_play_credits_the_result_to_the_player_to_move():
    def first_free_cell(root, rng):
        return root.legal.index(True), None

    rng = np.random.default_rng(0)
    game = alphazero.self_play(alphazero.Network(rng), first_free_cell, rng)
    results = {np.count_nonzero(board): result for board, _, result in game}
    assert results == {0: 1, 1: -1, 2: 1, 3: -1, 4: 1, 5: -1, 6: 1}


def test_the_buffer_turns_board_and_policy_together():
    buffer = alphazero.SymmetricBuffer(100)
    buffer.extend([(np.arange(9), np.arange(9) / 36, 1)])
    assert len({tuple(board) for board, _, _ in buffer}) == len(buffer) == 8
    for board, policy, result in buffer:
        assert (board[4], result) == (4, 1)
        np.testing.assert_array_equal(policy, board / 36)


@pytest.mark.slow
def test_the_commands_save_their_plots(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    import compare_exploration

    monkeypatch.setattr(alphazero, "GAMES_PER_ROUND", 5)
    monkeypatch.setattr(alphazero, "STEPS_PER_ROUND", 5)
    monkeypatch.setattr(alphazero, "TEST_GAMES", 10)
    alphazero.main(["--rounds", "1", "--plot", str(tmp_path / "one.png")])
    compare_exploration.main(["--rounds", "1", "--seeds", "2", "--plot", str(tmp_path / "all.png")])
    output = capsys.readouterr().out
    assert "of 10 games untrained" in output and "| gumbel |" in output
    assert [path.read_bytes()[1:4] for path in tmp_path.iterdir()] == [b"PNG"] * 2
