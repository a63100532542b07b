"""Connect Four between a search of 16 leaves a call and one of 1 leaf, for docs/search.md.

python examples/alphazero_connect_four.py --save network.pt
python -m tests.benchmarks.leaves_match network.pt

Each opening is played from both sides, and each move has a new tree. For equal time, each side's
speed is measured on a single game. The games are then one batch, with budgets in that ratio.
"""

import argparse
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/alphazero_connect_four.py"
LEAVES, OPENING_PLIES, TIMED_POSITIONS = 16, 4, 40

example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def openings(count, rng):
    """Give `count` different boards, each a few random moves into a game."""
    boards = example.empty_boards(10 * count)
    for _ in range(OPENING_PLIES):
        boards = example.play(boards, rng.integers(example.COLUMNS, size=len(boards)))[0]
    return rng.choice(np.unique(boards, axis=0), count, replace=False)


def choose(network, boards, leaves, simulations, rng):
    tree = example.plant(network, boards, simulations, seed=rng)
    return example.search(tree, network, leaves).move(temperature=0)


def match(network, starts, budgets, rng):
    """Give the results of `LEAVES` leaves, `[2, openings]`, and every board that was searched."""
    results, seen = np.full((2, len(starts)), 0.5), []
    for side, order in enumerate([(LEAVES, 1), (1, LEAVES)]):
        boards, games, (leaves, waiting) = starts, np.arange(len(starts)), order
        while len(games):
            seen.extend(boards)
            moves = choose(network, boards, leaves, budgets[leaves], rng)
            boards, won, ended = example.play(boards, moves)
            results[side, games[won]] = leaves == LEAVES
            boards, games, leaves, waiting = boards[~ended], games[~ended], waiting, leaves
    return results, np.array(seen)


def speeds(network, boards, budgets, rng):
    """Give each side's simulations in a second of CPU time, searching one board at a time."""
    seconds = dict.fromkeys(budgets, 0.0)
    for board in boards:
        for leaves, budget in budgets.items():
            start = time.process_time()
            choose(network, board[None], leaves, budget, rng)
            seconds[leaves] += time.process_time() - start
    return {leaves: len(boards) * budgets[leaves] / seconds[leaves] for leaves in budgets}


def report(label, budgets, results):
    wins, draws, losses = ((results == result).sum() for result in (1, 0.5, 0))
    error = results.mean(0).std() / np.sqrt(results.shape[1])
    print(
        f"{label}, {budgets[LEAVES]} against {budgets[1]}: {LEAVES} leaves score "
        f"{results.mean():.1%} ± {error:.1%} ({wins} wins, {draws} draws, {losses} losses).",
        flush=True,
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", help="a file that the example saved")
    parser.add_argument("--games", type=int, default=400)
    parser.add_argument("--simulations", type=int, default=800, help="when both get as many")
    parser.add_argument("--base", type=int, default=200, help="1 leaf's budget at equal time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    network, rng = example.Network(), np.random.default_rng(options.seed)
    network.load_state_dict(torch.load(options.network, weights_only=True))
    starts = openings(options.games // 2, rng)

    budgets = dict.fromkeys((1, LEAVES), options.simulations)
    results, seen = match(network, starts, budgets, rng)
    report("Equal simulations", budgets, results)

    boards, budgets[1] = rng.choice(seen, TIMED_POSITIONS), options.base
    for _ in range(2):  # Speed depends on the budget, so the first round only finds that roughly.
        speed = speeds(network, boards, budgets, rng)
        budgets[LEAVES] = round(options.base * speed[LEAVES] / speed[1])
    print(f"Simulations a second in one game: {speed[LEAVES]:,.0f} against {speed[1]:,.0f}.")
    report("Equal time", budgets, match(network, starts, budgets, rng)[0])


if __name__ == "__main__":
    main()
