"""Double DQN learns to balance CartPole, from a vector env that `record` feeds into a buffer.

    python examples/dqn_cartpole.py --n-step 5 --prioritized --resume run.npz --plot curve.png

Training goes in rounds, and stops at the first one whose greedy policy never drops the pole.
"""

import argparse
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rlparts import EpisodeBuffer, NStep, Prioritized
from rlparts.integrations.gymnasium import record

ENVS, STEPS_PER_ROUND, MAX_ROUNDS = 8, 500, 50
GAMMA, BATCH_SIZE, LEARNING_RATE, TARGET_RATE = 0.99, 128, 1e-3, 0.05
TEST_EPISODES, BEST_RETURN = 20, 500
OBS_SCALE = np.array([1, 1, 10, 1], np.float32)  # The pole's angle is small beside the rest.


def forward(params, obs):
    """Give the value of each action, and the input of each layer."""
    w1, b1, w2, b2, w3, b3 = params
    scaled = obs * OBS_SCALE
    first = np.maximum(scaled @ w1 + b1, 0)
    second = np.maximum(first @ w2 + b2, 0)
    return second @ w3 + b3, (scaled, first, second)


class Agent:
    """A network of two hidden layers, a target network that trails it, and Adam's state."""

    def __init__(self, rng, width=64):
        self.params = []
        for inputs, outputs in (4, width), (width, width), (width, 2):
            weights = rng.standard_normal((inputs, outputs), np.float32) * inputs**-0.5
            self.params += [weights, np.zeros(outputs, np.float32)]
        self.target = [param.copy() for param in self.params]
        self.moments = [np.zeros((2, *param.shape)) for param in self.params]
        self.updates = 0
        self.curve = []  # The mean greedy return after each round.

    def act(self, obs):
        return forward(self.params, obs)[0].argmax(1)

    def learn(self, batch):
        """Take one step on the weighted squared error. Gives the TD errors."""
        data, rows = batch.data, np.arange(len(batch.ids))
        next_values = forward(self.target, data.next_obs)[0][rows, self.act(data.next_obs)]
        values, layer_inputs = forward(self.params, data.obs)
        td_errors = values[rows, data.action] - (data.reward + data.discount * next_values)

        error, gradients = np.zeros_like(values), []
        error[rows, data.action] = td_errors * batch.weights / len(rows)
        for inputs, weights in zip(layer_inputs[::-1], self.params[-2::-2], strict=True):
            gradients[:0] = inputs.T @ error, error.sum(0)
            error = error @ weights.T * (inputs > 0)

        self.updates += 1
        rate = LEARNING_RATE * math.sqrt(1 - 0.999**self.updates) / (1 - 0.9**self.updates)
        for param, target, gradient, (mean, square) in zip(
            self.params, self.target, gradients, self.moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            param -= rate * mean / (np.sqrt(square) + 1e-8)
            target += TARGET_RATE * (param - target)
        return td_errors


class RunBuffer(EpisodeBuffer):
    """Saves the agent too, so that one atomic file holds the whole run."""

    agent: Agent

    def checkpoint_state(self):
        return vars(self.agent)

    def restore_state(self, state):
        vars(self.agent).update(state)


def greedy_return(agent, seed):
    """The mean return of `TEST_EPISODES` episodes without exploration."""
    envs = gym.make_vec("CartPole-v1", TEST_EPISODES)
    obs, _ = envs.reset(seed=seed)
    total, playing = 0.0, np.ones(TEST_EPISODES, bool)
    while playing.any():
        obs, rewards, terminated, truncated, _ = envs.step(agent.act(obs))
        total += float(rewards[playing].sum())
        playing &= ~(terminated | truncated)
    return total / TEST_EPISODES


def play_round(envs, agent, buffer):
    """A round starts with a seeded reset, so a checkpoint needs nothing of the envs."""
    rng = buffer.rng  # The checkpoint holds its state, so all randomness comes from it.
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    for _ in range(STEPS_PER_ROUND):
        epsilon = max(0.05, 1 - agent.updates / 1500)
        explore = rng.random(ENVS) < epsilon
        obs, *_ = envs.step(np.where(explore, rng.integers(2, size=ENVS), agent.act(obs)))
        if len(buffer) >= BATCH_SIZE:
            batch = buffer.sample_batch(BATCH_SIZE)
            td_errors = agent.learn(batch)
            if isinstance(buffer.sampler, Prioritized):
                buffer.update_priorities(batch.ids, td_errors)
    agent.curve.append(greedy_return(agent, int(rng.integers(2**31))))


def train(seed=0, n_step=3, prioritized=False, rounds=MAX_ROUNDS, checkpoint=None):
    sampler = Prioritized() if prioritized else None
    buffer = RunBuffer(100_000, view=NStep(n_step, GAMMA), sampler=sampler, seed=seed)
    agent = buffer.agent = Agent(buffer.rng)
    if checkpoint and Path(checkpoint).exists():
        buffer.restore(checkpoint)
    envs = record(gym.make_vec("CartPole-v1", ENVS), buffer)
    with tqdm(initial=len(agent.curve), total=rounds, unit="round") as progress:
        while len(agent.curve) < rounds and BEST_RETURN not in agent.curve:
            play_round(envs, agent, buffer)
            if checkpoint:
                buffer.save(checkpoint)
            progress.set_postfix_str(f"greedy return {agent.curve[-1]:.0f}", refresh=False)
            progress.update()
        progress.total = progress.n  # Stopping early is success: show a full bar.
    return agent


def plot(curve, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 4), layout="constrained").subplots()
    axes.plot(np.arange(1, len(curve) + 1) * ENVS * STEPS_PER_ROUND, curve, marker=".")
    axes.set(title="DQN on CartPole-v1", xlabel="env steps", ylabel="mean greedy return")
    axes.figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--n-step", type=int, default=3, help="rewards in a target (default: 3)")
    parser.add_argument("--prioritized", action="store_true", help="replay surprises more often")
    parser.add_argument("--rounds", type=int, default=MAX_ROUNDS, help="stop after so many in all")
    parser.add_argument(
        "--resume",
        metavar="NPZ",
        nargs="?",
        const="dqn_cartpole.npz",
        help="save the run here after each round, and go on from it if it is there",
    )
    parser.add_argument("--plot", metavar="PNG", help="save the learning curve here")
    options = parser.parse_args(arguments)
    agent = train(options.seed, options.n_step, options.prioritized, options.rounds, options.resume)
    # New episodes, since those of the curve chose when to stop.
    score, steps = greedy_return(agent, options.seed), len(agent.curve) * ENVS * STEPS_PER_ROUND
    print(
        f"Mean greedy return over {TEST_EPISODES} new episodes: {score:.1f} of {BEST_RETURN},"
        f" after {steps:,} env steps."
    )
    if options.plot:
        plot(agent.curve, options.plot)


if __name__ == "__main__":
    main()
