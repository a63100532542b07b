"""Short forms of the two examples that are built on `SearchTree`."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tqdm")

import alphazero_connect_four as connect_four  # noqa: E402
import muzero_tictactoe as muzero  # noqa: E402


@pytest.fixture(autouse=True)
def one_seeded_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def test_connect_four_follows_openspiels_rules():
    game, rng = pytest.importorskip("pyspiel").load_game("connect_four"), np.random.default_rng(0)
    draws = 0
    for _ in range(100):
        state, board = game.new_initial_state(), connect_four.empty_boards(1)
        while not state.is_terminal():
            legal, mover = state.legal_actions(), state.current_player()
            assert np.flatnonzero(connect_four.legal_moves(board)).tolist() == legal
            slow = [move for move in legal if not state.child(move).is_terminal()]
            move = rng.choice(slow if slow and rng.random() < 0.8 else legal)
            state.apply_action(move)
            board, won, ended = connect_four.play(board, [move])
            assert (won[0], ended[0]) == (state.returns()[mover] == 1, state.is_terminal())
        cells = np.array([list(row) for row in str(state).split()])[::-1]
        assert (connect_four.planes(board)[0, 1] == (cells == "xo"[mover])).all()
        draws += not won[0]
    assert draws


def test_mirroring_turns_board_and_policy_together():
    planes, policy = np.zeros((50, 2, 6, 7), np.uint8), np.zeros((50, 7))
    planes[:, 0, 0, 1] = policy[:, 1] = 1
    batch = connect_four.Position(planes, policy, np.zeros(50))
    batch = connect_four.mirror(batch, np.random.default_rng(0))
    assert set(batch.policy.argmax(1)) == {1, 5}
    assert (batch.planes[:, 0, 0] == batch.policy).all()


@pytest.mark.slow
def test_a_short_run_of_connect_four_beats_the_untrained_network(monkeypatch):
    monkeypatch.setattr(connect_four, "GAMES_PER_ROUND", 128)
    monkeypatch.setattr(connect_four, "SIMULATIONS", 16)
    monkeypatch.setattr(connect_four, "TEST_SIMULATIONS", 4)
    trained, untrained, rng = (
        connect_four.Network(),
        connect_four.Network(),
        np.random.default_rng(0),
    )
    monkeypatch.setattr(connect_four, "STEPS_PER_ROUND", 80)
    connect_four.train(trained, rounds=4)
    wins = {trained: 0, untrained: 0}
    for players in (trained, untrained), (untrained, trained):
        boards, turns = connect_four.empty_boards(100), itertools.cycle(players)
        for _ in range(4):
            boards = connect_four.play(boards, rng.integers(7, size=100))[0]
        while len(boards):
            moves = connect_four.best_moves(player := next(turns), boards, rng)
            boards, won, ended = connect_four.play(boards, moves)
            wins[player] += won.sum()
            boards = boards[~ended]
    assert wins[trained] > 2 * wins[untrained]


def test_the_connect_four_command_tests_saves_and_plays(tmp_path, monkeypatch, capsys):
    pytest.importorskip("pyspiel")
    sizes = {"GAMES_PER_ROUND": 32, "STEPS_PER_ROUND": 2, "SIMULATIONS": 4, "TEST_SIMULATIONS": 8}
    for name, size in sizes.items():
        monkeypatch.setattr(connect_four, name, size)
    path = str(tmp_path / "network.pt")
    connect_four.main(["--rounds", "1", "--games", "2", "--save", path])
    assert capsys.readouterr().out.count("in 2 games against OpenSpiel") == 2
    answers = itertools.chain(["x", "9"], itertools.cycle("1234567"))
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    connect_four.main(["--load", path, "--play", "--second"])
    lines = capsys.readouterr().out.splitlines()
    assert (
        lines[0].startswith("The network plays") and "Choose one of 1, 2, 3, 4, 5, 6, 7." in lines
    )
    assert lines[-1] in ("You win.", "The network wins.", "A draw.")


@pytest.mark.slow
def test_a_short_run_of_muzero_loses_half_as_often(capsys):
    muzero.main(["--rounds", "10"])
    untrained, _, trained = (
        int(word) for word in capsys.readouterr().out.split() if word.isdigit()
    )
    assert trained < untrained / 2
