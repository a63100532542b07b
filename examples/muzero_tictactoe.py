"""MuZero learns tic-tac-toe by searching a model that it learns too, then meets a random player.

    pip install torch tqdm
    python examples/muzero_tictactoe.py --seed 0

A batch of boards is `[B, 9]`, as the player to move sees it: 1 is theirs, -1 the opponent's. The
search knows the legal moves at its roots alone. Below them, its states are latent tensors.
"""

import argparse

import numpy as np
import torch
from torch import nn
from tqdm import trange

from rlparts import (
    DirichletNoise,
    EpisodeBuffer,
    RootNoiseMixer,
    SearchTree,
    Sequences,
    Step,
    TwoHot,
    lambda_returns,
)

ROUNDS, GAMES_PER_ROUND, STEPS_PER_ROUND, BATCH_SIZE = 100, 256, 100, 128
SIMULATIONS, UNROLL, N_STEPS, REANALYSED, TEST_GAMES = 32, 3, 3, 512, 200
SCALAR = TwoHot(-1, 1, bins=11)

GRID = np.arange(9).reshape(3, 3)
LINES = np.array([*GRID, *GRID.T, GRID.diagonal(), GRID[::-1].diagonal()])


def play(boards, moves):
    """Mark a cell of each board. Gives the new boards, whether the move won, and if it ended."""
    boards = -boards
    boards[np.arange(len(boards)), moves] = -1
    won = (boards[:, LINES] == -1).all(2).any(1)
    return boards, won, won | boards.all(1)


def random_moves(boards, rng):
    return (rng.random(boards.shape) + (boards == 0)).argmax(1)


def two_layers(inputs, outputs, width=128):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class Model(nn.Module):
    """MuZero's three functions. Rewards and values are logits over the bins of `SCALAR`."""

    def __init__(self, size=64):
        super().__init__()
        self.representation = two_layers(18, size)
        self.dynamics = two_layers(size + 9, size + SCALAR.bins)
        self.prediction = two_layers(size, 9 + SCALAR.bins)
        self.norm = nn.LayerNorm(size)

    def represent(self, boards):
        marks = np.concatenate([boards == 1, boards == -1], 1)
        return self.norm(self.representation(torch.from_numpy(marks).float()))

    def imagine(self, latents, moves):
        """Give the latents after `moves`, and the rewards for them."""
        moves = nn.functional.one_hot(torch.as_tensor(moves), 9)
        output = self.dynamics(torch.cat([latents, moves], 1))
        return self.norm(latents + output[:, SCALAR.bins :]), output[:, : SCALAR.bins]

    def predict(self, latents):
        """Give the policy's logits, and the values."""
        return self.prediction(latents).split([9, SCALAR.bins], 1)


def decode(logits):
    return SCALAR.decode(logits.softmax(1))


@torch.inference_mode()
def search(model, boards, rng, mixer=None):
    def evaluate(latents):
        logits, values = model.predict(latents)
        return logits.double().softmax(1), decode(values)

    latents = model.represent(boards)
    options = {"legal_mask": boards == 0, "states": latents, "mixer": mixer, "seed": rng}
    tree = SearchTree(*evaluate(latents), simulations=SIMULATIONS, **options)
    for _ in range(SIMULATIONS):
        latents, rewards = model.imagine(*tree.select())
        tree.expand(*evaluate(latents), rewards=decode(rewards), discounts=-1, states=latents)
    return tree


def targets_of(tree):
    return {"policy": np.float32(tree.policy()), "value": np.float32(tree.value)}


def self_play(model, buffer, mixer, rng):
    """Play a round's games at once, each on a stream of its own."""
    boards, games = np.zeros((GAMES_PER_ROUND, 9), np.int8), np.arange(GAMES_PER_ROUND)
    while len(games):
        tree = search(model, boards, rng, mixer)
        # Some random moves show the model the positions that a careless opponent leads to.
        moves = np.where(rng.random(len(games)) < 0.2, random_moves(boards, rng), tree.move())
        after, won, ended = play(boards, moves)
        cut = np.zeros_like(ended)
        buffer.append_batch(
            Step(boards, moves, np.float32(won), after, ended, cut, targets_of(tree)), games
        )
        boards, games = after[~ended], games[~ended]


def reanalyse(model, buffer, mixer, rng):
    """Search stored positions again with today's model, and replace their targets."""
    (steps, mask), ids, _ = buffer.sample_batch(min(REANALYSED, len(buffer)))
    ids, first = np.unique(ids[mask], return_index=True)
    buffer.update(ids, {"extras": targets_of(search(model, steps.obs[mask][first], rng, mixer))})


def unrolled_loss(model, steps, mask, rng):
    """Past a game's end, any move leads to a reward and a value of 0, and there is no policy."""
    discounts = np.where(steps.terminated, 0, -1)
    next_values = np.roll(steps.extras["value"], -1, 1)  # The last is beyond every target's reach.
    returns = lambda_returns(steps.reward, discounts, next_values, n=N_STEPS, lam=0.5, mask=mask)
    moves = np.where(mask, steps.action, rng.integers(9, size=mask.shape))
    targets = steps.extras["policy"], SCALAR.encode(returns), SCALAR.encode(steps.reward)
    policies, values, rewards = map(torch.from_numpy, targets)

    cross_entropy = nn.functional.cross_entropy
    latents, loss = model.represent(steps.obs[:, 0]), 0
    for t in range(UNROLL + 1):
        if t:
            latents, reward_logits = model.imagine(latents, moves[:, t - 1])
            loss += cross_entropy(reward_logits, rewards[:, t - 1])
        logits, value_logits = model.predict(latents)
        loss += cross_entropy(logits, policies[:, t]) + cross_entropy(value_logits, values[:, t])
    return loss


def train(model, seed=0, rounds=ROUNDS):
    rng = np.random.default_rng(seed)
    mixer = RootNoiseMixer(0.25, noise=DirichletNoise(alpha=1), seed=rng)
    buffer = EpisodeBuffer(20_000, view=Sequences(UNROLL + N_STEPS + 1, step_ids=True), seed=rng)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, rounds)
    for _ in (progress := trange(rounds, unit="round")):
        self_play(model, buffer, mixer, rng)
        for _ in range(STEPS_PER_ROUND):
            loss = unrolled_loss(model, *buffer.sample_batch(BATCH_SIZE).data, rng)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        reanalyse(model, buffer, mixer, rng)
        schedule.step()
        progress.set_postfix(loss=loss.item())


def count_losses(model, seed=0):
    """Play a player that picks any legal move, half of the games from each side."""
    rng, losses = np.random.default_rng(seed), 0
    for our_turn in True, False:
        boards = np.zeros((TEST_GAMES // 2, 9), np.int8)
        while len(boards):
            moves = search(model, boards, rng).move(0) if our_turn else random_moves(boards, rng)
            boards, won, ended = play(boards, moves)
            losses += 0 if our_turn else int(won.sum())
            boards, our_turn = boards[~ended], not our_turn
    return losses


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help=f"of {GAMES_PER_ROUND} games")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    torch.manual_seed(options.seed)
    model = Model()
    untrained = count_losses(model, options.seed)
    train(model, options.seed, options.rounds)
    trained = count_losses(model, options.seed)
    print(f"Lost {untrained} of {TEST_GAMES} games untrained, and {trained} trained.")


if __name__ == "__main__":
    main()
