"""Train the tic-tac-toe AlphaZero with each way to explore, over several seeds, and plot them.

python examples/compare_exploration.py --plot docs/images/exploration.png
"""

import argparse

import numpy as np
from alphazero_tictactoe import EXPLORATIONS, ROUNDS, plot, train


def summarize(curves):
    """Give a Markdown table of `{exploration: a curve for each seed}`."""
    lines = [
        "| exploration | untrained | trained | trained, network alone | last loss at game |",
        "|---|---|---|---|---|",
    ]
    for exploration, runs in curves.items():
        runs = np.array(runs)
        last_loss = (runs[..., 0] * (runs[..., 1] > 0)).max(1)
        columns = runs[:, 0, 1], runs[:, -1, 1], runs[:, -1, 2], last_loss
        cells = [", ".join(map(str, column)) for column in columns]
        lines.append(f"| {exploration} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5, help="how many, counting from 0")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--plot", metavar="PNG", default="exploration.png")
    options = parser.parse_args(arguments)
    curves = {
        exploration: [train(exploration, seed, options.rounds)[1] for seed in range(options.seeds)]
        for exploration in EXPLORATIONS
    }
    print(summarize(curves))
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
