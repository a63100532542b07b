"""The Stable-Baselines3 adapter beside the stock buffers, both full, and `to_torch`."""

import itertools
from functools import partial

import numpy as np

import rlparts
from tests.benchmarks.harness import benchmark, compare, load

ROWS = 1_000_000
EPISODE = 250


def rollout(floats, n_envs, steps):
    """Give `[steps, n_envs, ...]` arguments of `add`. The last step leads to the first."""
    rng = np.random.default_rng(0)
    obs = np.tile(rng.random((EPISODE, n_envs, floats), np.float32), (steps // EPISODE, 1, 1))
    action = rng.integers(2, size=(steps, n_envs))
    reward = rng.random((steps, n_envs), np.float32)
    done = np.zeros((steps, n_envs), bool)
    for env in range(n_envs):  # The envs end at different steps.
        done[env * 7 % EPISODE :: EPISODE, env] = True
    return obs, np.roll(obs, -1, 0), action, reward, done


def build(kind, floats, n_envs, options):
    from gymnasium import spaces

    return kind(ROWS, spaces.Box(0, 1, (floats,)), spaces.Discrete(2), "cpu", n_envs, **options)


def full_adapter(floats, n_envs, **options):
    from rlparts.integrations.sb3 import SB3ReplayBuffer

    replay = build(SB3ReplayBuffer, floats, n_envs, options)
    columns = rollout(floats, n_envs, 1000)
    obs, next_obs, action, reward, done = (c.reshape(-1, *c.shape[2:]) for c in columns)
    steps, streams = rlparts.Step(obs, action, reward, next_obs, done), np.arange(len(obs)) % n_envs
    for _ in range(ROWS // len(obs) + 1):
        replay.buffer.append_batch(steps, streams)
    return replay


def full_stock(floats, n_envs, **options):
    from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

    stock = build(NStepReplayBuffer if options else ReplayBuffer, floats, n_envs, options)
    arrays = stock.observations, stock.next_observations, stock.actions, stock.rewards, stock.dones
    for array, column in zip(arrays, rollout(floats, n_envs, 1000), strict=True):
        array[:] = np.resize(column, array.shape)
    stock.timeouts[:] = 0  # Untouched pages would all be one cached page of zeros.
    stock.full = True
    return stock


def calls(floats, n_envs):
    infos = [{"TimeLimit.truncated": False} for _ in range(n_envs)]
    steps = zip(*rollout(floats, n_envs, EPISODE), strict=True)
    return itertools.cycle([(*step, infos) for step in steps])


def sampling(batch_size, replay, arguments):
    return partial(replay.sample, batch_size)


def adding(replay, arguments):
    """The draw makes the adapter do the linking that it has put off."""

    def run():
        for _ in range(100):
            replay.add(*next(arguments))
        replay.sample(1)

    return run


def dqn_step(replay, arguments):
    def step():
        for _ in range(4):
            replay.add(*next(arguments))
        replay.sample(32)

    return step


def beside_stock(workloads, floats, n_envs=1, **options):
    """`workloads` holds names, and functions that make the timed call."""
    sides = load({"SB3ReplayBuffer": full_adapter, "SB3": full_stock}, floats, n_envs, **options)
    for name, make_call in workloads if len(sides) == 2 else ():
        ours, stock = (make_call(side, calls(floats, n_envs)) for side in sides.values())
        envs = f", {n_envs} envs" if n_envs > 1 else ""
        label = f"SB3 adapter: {name}, {floats} floats{envs}"
        yield compare(label, ours, {"SB3": stock})


@benchmark
def adapter():
    samples = [(f"`sample({size})`", partial(sampling, size)) for size in (32, 256)]
    step, add = ("4 `add` and `sample(32)`", dqn_step), ("100 `add` and `sample(1)`", adding)
    yield from beside_stock([*samples, step, add], 4)
    yield from beside_stock([*samples, step], 17)
    yield from beside_stock([*samples, step], 376)
    for n_envs in 4, 8, 24:
        yield from beside_stock([add, step], 17, n_envs=n_envs)
    three_steps = "3-step `sample(256)`", partial(sampling, 256)
    yield from beside_stock([three_steps], 17, n_steps=3, gamma=0.99)
    yield from beside_stock([(f"3-step, {add[0]}", adding)], 17, n_envs=8, n_steps=3, gamma=0.99)


def conversions(batch):
    import torch

    from rlparts.integrations.torch import to_torch

    def by_hand():
        data = {
            key: torch.as_tensor(value, dtype=torch.float32 if value.dtype == float else None)
            for key, value in batch.data.items()
        }
        return rlparts.Batch(data, torch.as_tensor(batch.ids), torch.as_tensor(batch.weights))

    return partial(to_torch, batch), by_hand


@benchmark
def tensors():
    obs, next_obs, action, reward, done = (column[:, 0] for column in rollout(17, 1, 1000))
    buffer = rlparts.ReplayBuffer(1000, seed=0)
    columns = {"obs": obs, "action": action, "next_obs": next_obs, "done": done}
    buffer.append_batch(columns | {"reward": reward.astype(float)})
    for ours, by_hand in load({"torch": conversions}, buffer.sample_batch(256)).values():
        yield compare("`to_torch`, 256 rows of 5 fields", ours, {"`torch.as_tensor`": by_hand})
