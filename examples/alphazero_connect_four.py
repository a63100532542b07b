"""AlphaZero learns Connect Four by self-play, then meets OpenSpiel's MCTS bot, or you.

    pip install "rlparts[search]" torch open-spiel tqdm
    python examples/alphazero_connect_four.py --save network.pt
    python examples/alphazero_connect_four.py --load network.pt --play

A batch of boards is `[B, 2]` integers: the stones of the player to move, then the opponent's.
Bit `7 * column + row` is a cell, and each column's seventh bit stays empty.
"""

import argparse
import itertools
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from tqdm import trange

from rlparts import PUCT, Bits, DirichletNoise, ReplayBuffer, RootNoiseMixer, SearchTree, Sparse

ROUNDS, GAMES_PER_ROUND, STEPS_PER_ROUND, BATCH_SIZE = 50, 512, 200, 256
SIMULATIONS, TEST_SIMULATIONS, TEST_GAMES = 32, 200, 100
LEAVES = 16  # For each call of the network, when it plays a single game.
RULE = PUCT(c=1.5, normalize=None, fpu=0.2)

ROWS, COLUMNS = 6, 7
BOTTOMS = 1 << 7 * np.arange(COLUMNS)
TOPS = BOTTOMS << ROWS - 1
CELLS = 7 * np.arange(COLUMNS) + np.arange(ROWS)[:, None]
DIRECTIONS = np.array([[1], [6], [7], [8]])  # From a cell's bit to its neighbours' bits.


def empty_boards(count):
    return np.zeros((count, 2), np.int64)


def legal_moves(boards):
    return (boards[:, :1] | boards[:, 1:]) & TOPS == 0


def play(boards, columns):
    """Drop a stone on each board. Gives the new boards, whether it won, and whether it ended."""
    mine, theirs = boards.T
    taken = mine | theirs
    mine = mine | (taken + BOTTOMS[columns]) & ~taken
    pairs = mine & mine >> DIRECTIONS
    won = (pairs & pairs >> 2 * DIRECTIONS).any(0)
    full = (mine | theirs) & TOPS.sum() == TOPS.sum()
    return np.stack([theirs, mine], 1), won, won | full


def planes(boards):
    """Give `[B, 2, ROWS, COLUMNS]` zeros and ones, with the bottom row first."""
    bits = np.unpackbits(boards.astype("<i8").view(np.uint8), bitorder="little")
    return bits.reshape(-1, 2, 64).take(CELLS, 2)


class Network(nn.Sequential):
    """Each filter of the first layer sees a square of four by four, which holds any line."""

    def __init__(self, filters=64, width=128):
        super().__init__(
            nn.Conv2d(2, filters, 4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(filters * (ROWS - 3) * (COLUMNS - 3), width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, COLUMNS + 1),
        )

    def forward(self, planes):
        output = super().forward(torch.from_numpy(planes).float())
        return output[:, :COLUMNS], output[:, COLUMNS].tanh()

    @torch.inference_mode()
    def predict(self, boards):
        logits, values = self(planes(boards))
        return logits.double().softmax(1), values


def evaluate(network, boards):
    """Give what a tree needs to know of new nodes."""
    priors, values = network.predict(boards)
    return {"priors": priors, "values": values, "legal_mask": legal_moves(boards), "states": boards}


def plant(network, boards, simulations, **options):
    return SearchTree(**evaluate(network, boards), simulations=simulations, rule=RULE, **options)


def simulate(tree, network, leaves=1):
    boards, won, ended = play(*tree.select(leaves))
    tree.expand(**evaluate(network, boards), rewards=won, discounts=np.where(ended, 0, -1))


def search(tree, network, leaves=1):
    while tree.remaining:
        simulate(tree, network, leaves)
    return tree


class Position(NamedTuple):
    planes: np.ndarray
    policy: np.ndarray
    value: np.ndarray


def mirror(batch, rng):
    """Flip half of a drawn batch from left to right, boards and policies together."""
    flipped = rng.random(len(batch.value)) < 0.5
    for field in batch.planes, batch.policy:
        field[flipped] = field[flipped, ..., ::-1]
    return batch


def positions_of(history, won):
    """A position's target blends its search's value with the target of the next position."""
    boards, policies, values = map(np.array, zip(*history, strict=True))
    result = float(won)
    for ply in reversed(range(len(values))):
        values[ply] = 0.2 * values[ply] + 0.8 * result
        result = -values[ply]
    return Position(planes(boards), np.float32(policies), np.float32(values))


def self_play(network, games, mixer, rng):
    """Yield the positions of each game that ends. A new one takes its place among the `games`."""
    tree = plant(network, empty_boards(games), SIMULATIONS, mixer=mixer, seed=rng)
    histories = [[] for _ in range(games)]
    while True:
        search(tree, network)
        moves = tree.move(temperature=[1 if len(history) < 16 else 0.3 for history in histories])
        for history, *ply in zip(histories, tree.states, tree.policy(), tree.value, strict=True):
            history.append(ply)
        _, won, ended = play(tree.states, moves)
        tree.advance(np.where(ended, -1, moves))
        tree.replace(ended, **evaluate(network, empty_boards(ended.sum())))
        for game in np.flatnonzero(ended):
            yield positions_of(histories[game], won[game])
            histories[game].clear()


def train(network, seed=0, rounds=ROUNDS):
    rng = np.random.default_rng(seed)
    mixer = RootNoiseMixer(0.25, noise=DirichletNoise(alpha=1), seed=rng)
    spec = {"planes": Bits(), "policy": Sparse()}
    buffer = ReplayBuffer(100_000, spec=spec, on_sample=mirror, seed=rng)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, rounds)
    games = self_play(network, GAMES_PER_ROUND, mixer, rng)
    for _ in (progress := trange(rounds, unit="round")):
        for positions in itertools.islice(games, GAMES_PER_ROUND):
            buffer.append_batch(positions)
        for _ in range(STEPS_PER_ROUND):
            batch = buffer.sample_batch(BATCH_SIZE).data
            logits, values = network(batch.planes)
            loss = nn.functional.cross_entropy(logits, torch.from_numpy(batch.policy))
            loss += nn.functional.mse_loss(values, torch.from_numpy(batch.value))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        progress.set_postfix(loss=loss.item())


def best_moves(network, boards, seed=None):
    return search(plant(network, boards, TEST_SIMULATIONS, seed=seed), network).move(temperature=0)


def score_against_openspiel(network, games=TEST_GAMES, seed=0):
    """Play the bot that searches with random rollouts, half from each side. A draw scores 0.5."""
    import pyspiel

    game, rollouts = pyspiel.load_game("connect_four"), pyspiel.RandomRolloutEvaluator(1, seed)
    bot = pyspiel.MCTSBot(game, rollouts, 2, TEST_SIMULATIONS, 1000, True, seed, False)
    states, boards = [game.new_initial_state() for _ in range(games)], empty_boards(games)
    sides, going, rng = np.arange(games) % 2, np.ones(games, bool), np.random.default_rng(seed)
    for ply in range(ROWS * COLUMNS):
        moves, ours = np.zeros(games, int), going & (sides == ply % 2)
        if ours.any():
            moves[ours] = best_moves(network, boards[ours], rng)
        for index in np.flatnonzero(going):
            if not ours[index]:
                moves[index] = bot.step(states[index])
            states[index].apply_action(moves[index])
        boards[going], _, ended = play(boards[going], moves[going])
        going[going] = ~ended
    returns = [state.returns()[side] for state, side in zip(states, sides, strict=True)]
    return (np.mean(returns) + 1) / 2


def show(board, marks):
    mine, theirs = planes(board)[0, :, ::-1]
    for row in np.where(mine, marks[0], np.where(theirs, marks[1], ".")):
        print(*row)
    print(*range(1, COLUMNS + 1))


def ask(board):
    show(board, "XO")
    choices = [str(column + 1) for column in np.flatnonzero(legal_moves(board))]
    while (answer := input("You are X. Your column: ").strip()) not in choices:
        print(f"Choose one of {', '.join(choices)}.")
    return int(answer) - 1


def think(tree, network, seconds):
    kept, deadline = tree.visits.sum(), time.monotonic() + seconds
    while tree.remaining:
        simulate(tree, network, LEAVES)
        if time.monotonic() >= deadline:
            break
    line = tree.best_line()
    print(f"The network plays {line[0] + 1}. Its best line:", *np.add(line, 1))
    print(f"Value {tree.value[0]:+.2f}, from {tree.visits.sum():,} simulations ({kept:,} kept).")
    return line[0]


def play_a_person(network, seconds, persons_turn=True):
    tree = plant(network, empty_boards(1), simulations=10_000_000)
    while True:
        move = ask(tree.states) if persons_turn else think(tree, network, seconds)
        board, won, ended = play(tree.states, [move])
        if ended[0]:
            show(board, "OX" if persons_turn else "XO")
            print("A draw." if not won[0] else "You win." if persons_turn else "The network wins.")
            return
        if tree.visits[0, move]:
            tree.advance([move])
        else:
            tree.replace([0], **evaluate(network, board))
        persons_turn = not persons_turn


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help=f"of {GAMES_PER_ROUND} games")
    parser.add_argument("--games", type=int, default=TEST_GAMES, help="against OpenSpiel's bot")
    parser.add_argument("--save", metavar="PATH", help="save the trained network here")
    parser.add_argument("--load", metavar="PATH", help="load a network in place of training one")
    parser.add_argument("--play", action="store_true", help="play against the network yourself")
    parser.add_argument("--second", action="store_true", help="with --play, let it move first")
    parser.add_argument("--seconds", type=float, default=1, help="with --play, its time for a move")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # The network is too small to gain from more.
    torch.manual_seed(options.seed)
    network = Network()

    def report(label):
        if not options.play:
            score = score_against_openspiel(network, options.games, options.seed)
            print(f"{label}, it scores {score:.1%} in {options.games} games against OpenSpiel.")

    if options.load:
        network.load_state_dict(torch.load(options.load, weights_only=True))
    else:
        report("Untrained")
        train(network, options.seed, options.rounds)
    if options.save:
        torch.save(network.state_dict(), options.save)
    report("Trained")
    if options.play:
        try:
            play_a_person(network, options.seconds, not options.second)
        except (EOFError, KeyboardInterrupt):
            print()


if __name__ == "__main__":
    main()
