"""`lambda_returns` beside Stable-Baselines3's GAE and jitted rlax, and `TwoHot` beside rlax.

Every side starts from NumPy arrays and ends with one, as a loop around a buffer does.
"""

from functools import partial

import numpy as np

from rlparts.targets import TwoHot, lambda_returns
from tests.benchmarks.harness import benchmark, compare, load

GAMMA, LAM = np.float32(0.99), 0.95


def rollout(steps, envs):
    rng = np.random.default_rng(0)
    rewards, values = (
        rng.random((steps, envs), np.float32),
        rng.random((steps + 1, envs), np.float32),
    )
    return rewards, values, rng.random((steps, envs)) < 0.01


def our_gae(rewards, values, dones):
    return lambda_returns(rewards, GAMMA * ~dones, values[1:], lam=LAM, axis=0) - values[:-1]


def sb3_gae(rewards, values, dones):
    import torch
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    steps, envs = rewards.shape
    buffer = RolloutBuffer(steps, Discrete(2), Discrete(2), "cpu", LAM, float(GAMMA), envs)
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = (
        rewards,
        values[:-1],
        dones[:-1],
    )
    return partial(buffer.compute_returns_and_advantage, torch.tensor(values[-1]), dones[-1])


def jitted(function, *arrays):
    import jax

    compiled = jax.jit(function)
    return lambda: np.asarray(compiled(*arrays))


def rlax_gae(*arrays):
    import jax
    import rlax

    def one_env(rewards, values, dones):
        return rlax.truncated_generalized_advantage_estimation(rewards, GAMMA * ~dones, LAM, values)

    return jitted(jax.vmap(one_env, 1, 1), *arrays)


def rlax_n_step(*arrays):
    import jax
    import rlax

    return jitted(jax.vmap(partial(rlax.n_step_bootstrapped_returns, n=10)), *arrays)


def rlax_two_hot(values):
    import rlax

    def encode(values):
        return rlax.transform_to_2hot(rlax.signed_hyperbolic(values), -300, 300, 601)

    return jitted(encode, values)


@benchmark
def returns():
    for steps, envs in (2048, 8), (24, 4096):
        arrays = rollout(steps, envs)
        peers = load({"SB3": sb3_gae, "rlax, jitted": rlax_gae}, *arrays)
        workload = f"`lambda_returns`, GAE of {steps:,} steps × {envs:,} envs"
        yield compare(workload, partial(our_gae, *arrays), peers)
    rewards, values, dones = rollout(256, 16)
    arrays = rewards, GAMMA * ~dones, values[1:]
    peers = load({"rlax, jitted": rlax_n_step}, *arrays)
    ours = partial(lambda_returns, *arrays, n=10)
    yield compare("`lambda_returns`, n = 10, 256 windows of 16", ours, peers)


@benchmark
def two_hot():
    values = np.random.default_rng(0).normal(0, 100, (256, 6)).astype(np.float32)
    ours = partial(TwoHot(-300, 300, 601, "muzero").encode, values)
    peers = load({"rlax, jitted": rlax_two_hot}, values)
    yield compare("`TwoHot.encode`, 256 × 6 values into 601 bins", ours, peers)
