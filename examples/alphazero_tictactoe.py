"""AlphaZero learns tic-tac-toe by self-play, then meets a perfect player.

    python examples/alphazero_tictactoe.py --exploration gumbel --plot curve.png

A board is a tuple of nine cells, as the player to move sees it: 1 is theirs, -1 the opponent's.
"""

import argparse
import math
from functools import cache

import numpy as np
from tqdm import trange

from rlparts import (
    DirichletNoise,
    GumbelRoot,
    ReplayBuffer,
    RootNoiseMixer,
    ShapedDirichletNoise,
    forced_playouts,
    masked_softmax,
    prune_visits,
    visit_policy,
)

SIMULATIONS = 32
C_PUCT = 3
ROUNDS, GAMES_PER_ROUND, STEPS_PER_ROUND = 50, 40, 100
TEST_GAMES = 200

EMPTY = (0,) * 9
GRID = np.arange(9).reshape(3, 3)
LINES = [line.tolist() for line in (*GRID, *GRID.T, GRID.diagonal(), GRID[::-1].diagonal())]
SYMMETRIES = [np.rot90(grid, turns).ravel() for grid in (GRID, GRID.T) for turns in range(4)]


@cache
def play(board, move):
    return tuple(-1 if cell == move else -mark for cell, mark in enumerate(board))


@cache
def outcome(board):
    """Give -1 if the player to move has lost, 0 for a draw, and None while the game goes on."""
    if any(all(board[cell] == -1 for cell in line) for line in LINES):
        return -1
    return None if 0 in board else 0


@cache
def solve(board):
    """Give the result of perfect play, and every move that keeps it."""
    if outcome(board) is not None:
        return outcome(board), []
    results = {move: -solve(play(board, move))[0] for move in range(9) if not board[move]}
    best = max(results.values())
    return best, [move for move, result in results.items() if result == best]


class SymmetricBuffer(ReplayBuffer):
    """Stores each position in all eight of its rotations and reflections."""

    def append(self, transition):
        board, policy, result = transition
        for cells in SYMMETRIES:
            last_id = super().append((board[cells], policy[cells], result))
        return last_id


class Network:
    """Two hidden layers give nine logits and a value. Trained with Adam."""

    def __init__(self, rng, width=128):
        self.params = []
        for inputs, outputs in (27, width), (width, width), (width, 10):
            self.params += [rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)]
        self.moments = [np.zeros((2, *param.shape)) for param in self.params]
        self.steps = 0
        self.predictions = {}

    def forward(self, boards):
        w1, b1, w2, b2, w3, b3 = self.params
        planes = np.concatenate([boards == -1, boards == 0, boards == 1], -1).astype(float)
        first = np.maximum(planes @ w1 + b1, 0)
        second = np.maximum(first @ w2 + b2, 0)
        output = second @ w3 + b3
        return output[..., :9], np.tanh(output[..., 9]), (planes, first, second)

    def predict(self, board):
        """Give a board's logits, priors and value, remembered until the weights change."""
        if board not in self.predictions:
            cells = np.array(board)
            logits, value, _ = self.forward(cells)
            self.predictions[board] = (
                logits,
                masked_softmax(logits, cells == 0).tolist(),
                float(value),
            )
        return self.predictions[board]

    def learn(self, boards, policies, results, rate=2e-3):
        """Take one step on the policy's cross-entropy plus the value's squared error."""
        logits, values, layer_inputs = self.forward(boards)
        policy_error = masked_softmax(logits, boards == 0) - policies
        error = np.column_stack([policy_error, (values - results) * (1 - values**2)]) / len(boards)
        gradients = []
        for inputs, weights in zip(layer_inputs[::-1], self.params[-2::-2], strict=True):
            gradients[:0] = inputs.T @ error, error.sum(0)
            error = error @ weights.T * (inputs > 0)
        self.steps += 1
        rate *= math.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
        for param, gradient, (mean, square) in zip(
            self.params, gradients, self.moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            param -= rate * mean / (np.sqrt(square) + 1e-8)
        self.predictions.clear()


class Node:
    """A position in the search tree. Values are from the side of the player to move."""

    def __init__(self, board, network):
        self.board, self.network, self.children = board, network, {}
        self.logits, self.priors, self.value = network.predict(board)
        self.legal = [not mark for mark in board]
        self.visits, self.q = [0] * 9, [0.0] * 9

    def puct_move(self):
        scale = C_PUCT * math.sqrt(sum(self.visits) + 0.01)
        return max(
            (move for move in range(9) if self.legal[move]),
            key=lambda move: self.q[move] + scale * self.priors[move] / (1 + self.visits[move]),
        )

    def simulate(self, move=None):
        """Follow `move`, then PUCT, down to one new position, and back its value up."""
        move = self.puct_move() if move is None else move
        board = play(self.board, move)
        if outcome(board) is not None:
            value = -outcome(board)
        elif move in self.children:
            value = -self.children[move].simulate()
        else:
            self.children[move] = Node(board, self.network)
            value = -self.children[move].value
        self.visits[move] += 1
        self.q[move] += (value - self.q[move]) / self.visits[move]
        return value


# Each way to explore searches a root, and gives the move to play and the policy to learn.


def search_plainly(root, rng):
    for _ in range(SIMULATIONS):
        root.simulate()
    policy = visit_policy(root.visits)
    return rng.choice(9, p=policy), policy


def search_with_dirichlet(root, rng):
    mixer = RootNoiseMixer(0.25, noise=DirichletNoise(alpha=1), seed=rng)
    root.priors = mixer.explore(root.priors, root.legal).tolist()
    return search_plainly(root, rng)


def search_with_shaped(root, rng):
    mixer = RootNoiseMixer(0.25, noise=ShapedDirichletNoise(), seed=rng)
    root.priors = mixer.explore(root.priors, root.legal).tolist()
    for _ in range(SIMULATIONS):
        owed = root.visits < forced_playouts(root.visits, root.priors)
        root.simulate(int(owed.argmax()) if owed.any() else None)
    policy = visit_policy(prune_visits(root.visits, root.priors, root.q, c_puct=C_PUCT))
    return rng.choice(9, p=policy), policy


def search_with_gumbel(root, rng):
    gumbel = GumbelRoot(root.logits, root.legal, root.value, simulations=SIMULATIONS, seed=rng)
    for _ in range(SIMULATIONS):
        root.simulate(gumbel.next_action(root.visits, root.q))
    return gumbel.move(root.visits, root.q), gumbel.improved_policy(root.visits, root.q)


EXPLORATIONS = {
    "dirichlet": search_with_dirichlet,
    "shaped": search_with_shaped,
    "gumbel": search_with_gumbel,
    "none": search_plainly,
}


def self_play(network, search, rng):
    """Play one game, and give `(board, policy, result)` for each of its positions."""
    board, history = EMPTY, []
    while outcome(board) is None:
        move, policy = search(Node(board, network), rng)
        history.append((np.array(board), policy))
        board = play(board, int(move))
    return [
        (cells, policy, outcome(board) * (-1) ** plies_left)
        for plies_left, (cells, policy) in enumerate(reversed(history), 1)
    ]


def count_losses(network, seed, simulations=SIMULATIONS):
    """Play a perfect player that picks at random among its best moves, half from each side."""
    rng = np.random.default_rng(seed)

    @cache
    def our_move(board):
        root = Node(board, network)
        for _ in range(simulations):
            root.simulate()
        return max(range(9), key=lambda move: (root.visits[move], root.priors[move]))

    losses = 0
    for game in range(TEST_GAMES):
        board, our_turn = EMPTY, game % 2 == 0
        while outcome(board) is None:
            board = play(board, our_move(board) if our_turn else int(rng.choice(solve(board)[1])))
            our_turn = not our_turn
        losses += our_turn and outcome(board) == -1
    return losses


def train(exploration="dirichlet", seed=0, rounds=ROUNDS):
    """Give the network, and rows of games played, losses with search, and losses without."""
    rng = np.random.default_rng(seed)
    network, buffer = Network(rng), SymmetricBuffer(20_000, seed=seed)
    curve = [(0, count_losses(network, seed), count_losses(network, seed, 0))]
    progress = trange(1, rounds + 1, desc=f"{exploration}, seed {seed}", unit="round")
    for done in progress:
        for _ in range(GAMES_PER_ROUND):
            buffer.extend(self_play(network, EXPLORATIONS[exploration], rng))
        for _ in range(STEPS_PER_ROUND):
            network.learn(*buffer.sample_batch(128).data)
        losses = count_losses(network, seed), count_losses(network, seed, 0)
        curve.append((done * GAMES_PER_ROUND, *losses))
        progress.set_postfix(losses=losses[0])
    return network, np.array(curve)


def plot(curves, path):
    """Draw `{label: curves of one or more seeds}`: the mean, and a band over the seeds' range."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    titles = f"With {SIMULATIONS} simulations a move", "The network alone"
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True), 1):
        for label, runs in curves.items():
            games, losses = runs[0][:, 0], np.array(runs)[..., column]
            axes.plot(games, losses.mean(0), label=label)
            axes.fill_between(games, losses.min(0), losses.max(0), alpha=0.12)
        axes.set_yscale("symlog", linthresh=1, linscale=0.5)
        axes.set_yticks([0, 1, 3, 10, 30, 100], ["0", "1", "3", "10", "30", "100"])
        axes.set(title=title, xlabel="self-play games", ylim=(-0.1, TEST_GAMES))
        axes.set_ylabel(f"losses in {TEST_GAMES} games against perfect play")
        axes.legend()
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--exploration", choices=EXPLORATIONS, default="dirichlet")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--rounds", type=int, default=ROUNDS, help=f"of {GAMES_PER_ROUND} games each"
    )
    parser.add_argument("--plot", metavar="PNG", help="save the learning curve here")
    options = parser.parse_args(arguments)
    _, curve = train(options.exploration, options.seed, options.rounds)
    print(f"Lost {curve[0, 1]} of {TEST_GAMES} games untrained, and {curve[-1, 1]} trained.")
    if options.plot:
        plot({options.exploration: [curve]}, options.plot)


if __name__ == "__main__":
    main()
