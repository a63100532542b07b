"""Short forms of the examples that are built on `SearchTree`."""

import importlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tqdm")

import alphazero_connect_four as connect_four  # noqa: E402
import muzero_tictactoe as muzero  # noqa: E402

from tests.benchmarks import leaves_match  # noqa: E402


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


def test_self_play_keeps_its_batch_full_and_gives_whole_games(monkeypatch):
    monkeypatch.setattr(connect_four, "SIMULATIONS", 4)
    sizes, simulate = set(), connect_four.simulate

    def counted(tree, *arguments):
        sizes.add(int((~tree.finished).sum()))
        simulate(tree, *arguments)

    monkeypatch.setattr(connect_four, "simulate", counted)
    games = connect_four.self_play(connect_four.Network(), 8, None, np.random.default_rng(0))
    for planes, policy, value in itertools.islice(games, 30):
        assert planes.sum((1, 2, 3)).tolist() == list(range(len(value)))
        assert np.allclose(policy.sum(1), 1)
        assert len(value) == 42 or (value[-1] > 0.6 and value[-2] < -0.2)
    assert sizes == {8}


@pytest.mark.parametrize("seconds", [0, 0.02])
def test_play_keeps_the_subtree_of_a_reply_that_it_has_tried(seconds, monkeypatch):
    trees, kept, think = [], [], connect_four.think

    def watched(tree, *arguments):
        trees.append(tree)
        kept.append(tree.visits.sum())
        return think(tree, *arguments)

    def ask(board):
        legal = connect_four.legal_moves(board)[0]
        return int((trees[0].visits[0] + legal).argmax())

    monkeypatch.setattr(connect_four, "think", watched)
    monkeypatch.setattr(connect_four, "ask", ask)
    if seconds:  # A clock that each call of the network moves, whatever the machine.
        clock = SimpleNamespace(monotonic=itertools.count(0, 0.001).__next__)
        monkeypatch.setattr(connect_four, "time", clock)
    connect_four.play_a_person(connect_four.Network(), seconds, persons_turn=False)
    assert kept[0] == 0 and (kept[1] > 0) == (seconds > 0)


def test_the_leaves_match_counts_every_game(tmp_path, capsys):
    torch.save(connect_four.Network().state_dict(), path := tmp_path / "network.pt")
    leaves_match.main([str(path), "--games", "4", "--simulations", "8", "--base", "4"])
    first, _, last = capsys.readouterr().out.splitlines()
    for line in first, last:
        assert sum(int(word) for word in line.partition("(")[2].split()[::2]) == 4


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
    connect_four.main(["--load", path, "--play", "--second", "--seconds", "0.01"])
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


@pytest.fixture
def any_game():
    pytest.importorskip("pyspiel")
    return importlib.import_module("openspiel_any_game")


@pytest.mark.parametrize(
    ("name", "players"),
    [("backgammon", 2), ("2048", 1), ("pig(players=3,winscore=20)", 3), ("tic_tac_toe", 2)],
)
def test_any_game_is_played_to_its_end(any_game, name, players, monkeypatch, capsys):
    monkeypatch.setattr(any_game, "ROLLOUT_STEPS", 10)
    any_game.main([name, "--simulations", "6"])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("The search gets") and last.count("gets") == players


@pytest.mark.parametrize(
    ("name", "history", "best"),
    [
        ("tic_tac_toe", [0, 3, 1, 4, 8], 5),  # The second player completes a row.
        ("pig(players=3,winscore=6)", [1, 1, 0, 5], 1),  # The third banks a winning six.
    ],
)
def test_any_game_takes_a_win_for_whoever_moves(any_game, name, history, best):
    state = any_game.load_game(name).new_initial_state()
    for action in history:
        state.apply_action(action)
    tree = any_game.search(state, 200, np.random.default_rng(0))
    assert tree.move(0)[0] == best and tree.q_values[0, best] == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kuhn_poker", "hidden information"),
        ("goofspiel", "do not take turns"),
        ("stones_and_gems", "outcomes of chance"),
        ("tic_tac", "has no game"),
        ("pig(sides=3)", "Unknown parameter"),
    ],
)
def test_other_games_are_refused(any_game, name, message, capsys):
    with pytest.raises(SystemExit):
        any_game.main([name])
    assert message in capsys.readouterr().err
