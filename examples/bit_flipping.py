"""Hindsight lets DQN learn from a reward that it almost never gets (Andrychowicz et al. 2017).

    python examples/bit_flipping.py --bits 20 --plot curves.png

An action flips one bit, and the task is to match a random goal in as many steps as there are bits.
Each step that misses the goal pays -1. The same agent is trained with and without `Hindsight`.
"""

import argparse
import math

import gymnasium as gym
import numpy as np
from tqdm import trange

from rlparts import EpisodeBuffer, Hindsight, NStep
from rlparts.integrations.gymnasium import record

ENVS, ROUNDS, STEPS_PER_ROUND, TEST_EPISODES = 16, 10, 500, 200
GAMMA, EPSILON, BATCH_SIZE, LEARNING_RATE, TARGET_RATE = 0.9, 0.2, 128, 1e-3, 0.02


def reached(achieved, desired):
    return (achieved == desired).all(-1)


def reward(achieved, desired):
    return reached(achieved, desired) - 1.0


class BitFlipping(gym.Env):
    def __init__(self, bits):
        self.bits, self.action_space = bits, gym.spaces.Discrete(bits)
        self.observation_space = gym.spaces.Dict(
            achieved_goal=gym.spaces.MultiBinary(bits), desired_goal=gym.spaces.MultiBinary(bits)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.reset() if reached(self.state, self.goal) else (self.observe(), {})

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        pair = self.state, self.goal
        return self.observe(), reward(*pair), reached(*pair), self.steps == self.bits, {}

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


def make_envs(count, bits):
    return gym.vector.SyncVectorEnv([lambda: BitFlipping(bits)] * count)


def forward(params, obs):
    """Give the value of each action, and the input of each layer."""
    w1, b1, w2, b2 = params
    signs = np.hstack([obs["achieved_goal"], obs["desired_goal"]], dtype=np.float32) * 2 - 1
    hidden = np.maximum(signs @ w1 + b1, 0)
    return hidden @ w2 + b2, (signs, hidden)


class Agent:
    """A network of one hidden layer, a target network that trails it, and Adam's state."""

    def __init__(self, bits, rng, width=256):
        self.params = []
        for inputs, outputs in (2 * bits, width), (width, bits):
            weights = rng.standard_normal((inputs, outputs), np.float32) * 0.3 * inputs**-0.5
            self.params += [weights, np.zeros(outputs, np.float32)]
        self.target = [param.copy() for param in self.params]
        self.moments = [np.zeros((2, *param.shape), np.float32) for param in self.params]
        self.updates = 0

    def act(self, obs):
        return forward(self.params, obs)[0].argmax(1)

    def learn(self, data):
        """Take one step on the squared TD error. No return is above 0, so no target is."""
        next_values = np.minimum(forward(self.target, data.next_obs)[0].max(1), 0)
        values, (signs, hidden) = forward(self.params, data.obs)
        error, taken = np.zeros_like(values), (np.arange(len(values)), data.action)
        error[taken] = (values[taken] - data.reward - data.discount * next_values) / len(values)
        hidden_error = error @ self.params[2].T * (hidden > 0)
        gradients = signs.T @ hidden_error, hidden_error.sum(0), hidden.T @ error, error.sum(0)

        self.updates += 1
        rate = LEARNING_RATE * math.sqrt(1 - 0.999**self.updates) / (1 - 0.9**self.updates)
        for param, target, gradient, (mean, square) in zip(
            self.params, self.target, gradients, self.moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            param -= rate * mean / (np.sqrt(square) + 1e-8)
            target += TARGET_RATE * (param - target)


def success_rate(agent, bits, seed):
    """The share of `TEST_EPISODES` new tasks that the greedy policy solves."""
    envs = make_envs(TEST_EPISODES, bits)
    obs, _ = envs.reset(seed=seed)
    solved = np.zeros(TEST_EPISODES, bool)
    for _ in range(bits):
        obs, _, terminated, _, _ = envs.step(agent.act(obs))
        solved |= terminated
    return solved.mean()


def train(bits=20, hindsight=True, seed=0, rounds=ROUNDS):
    """Give the success rate after each round."""
    rng = np.random.default_rng(seed)
    relabelling = Hindsight(reward, terminated_fn=reached) if hindsight else None
    buffer = EpisodeBuffer(200_000, view=NStep(1, GAMMA), hindsight=relabelling, seed=rng)
    agent, envs, curve = Agent(bits, rng), record(make_envs(ENVS, bits), buffer), []
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    progress = trange(rounds, desc=f"with{'' if hindsight else 'out'} hindsight", unit="round")
    for _ in progress:
        for _ in range(STEPS_PER_ROUND):
            explore = rng.random(ENVS) < EPSILON
            obs, *_ = envs.step(np.where(explore, rng.integers(bits, size=ENVS), agent.act(obs)))
            if len(buffer) >= BATCH_SIZE:
                agent.learn(buffer.sample_batch(BATCH_SIZE).data)
        curve.append(success_rate(agent, bits, int(rng.integers(2**31))))
        progress.set_postfix_str(f"success {curve[-1]:.0%}")
    return curve


def plot(curves, bits, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 4), layout="constrained").subplots()
    for label, curve in curves.items():
        axes.plot(np.arange(1, len(curve) + 1) * ENVS * STEPS_PER_ROUND, curve, label=label)
    axes.set(title=f"Flipping {bits} bits", xlabel="env steps", ylabel="success rate")
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="more bits need more of them")
    parser.add_argument("--plot", metavar="PNG", help="save the learning curves here")
    options = parser.parse_args(arguments)
    curves = {
        label: train(options.bits, hindsight, options.seed, options.rounds)
        for label, hindsight in (("with hindsight", True), ("without", False))
    }
    results = ", ".join(f"{curve[-1]:.1%} {label}" for label, curve in curves.items())
    print(f"Success on {TEST_EPISODES} new tasks of {options.bits} bits: {results}.")
    if options.plot:
        plot(curves, options.bits, options.plot)


if __name__ == "__main__":
    main()
