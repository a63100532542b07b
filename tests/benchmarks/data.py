"""The transitions that every library is fed."""

import functools
import itertools

import numpy as np

from rlparts import Step

ROWS = 1_000_000


def columns(rows, obs_shape, dtype=np.float32):
    obs = np.ones((rows, *obs_shape), dtype)
    return {
        "obs": obs,
        "act": np.ones(rows, np.int64),
        "rew": np.ones(rows),  # float64, as Gymnasium gives it.
        "next_obs": obs.copy(),
        "done": np.zeros(rows, bool),
    }


def transition(obs_shape, dtype=np.float32):
    obs = np.ones(obs_shape, dtype)
    return {"obs": obs, "act": 1, "rew": 1.0, "next_obs": obs.copy(), "done": False}


def fill(append_batch, obs_shape, capacity=ROWS, dtype=np.float32):
    """Write every page, and wrap around."""
    chunk = columns(capacity // 100, obs_shape, dtype)
    for _ in range(137):
        append_batch(chunk)


def fill_episodes(buffer, obs_shape, streams=1, length=200):
    """Fill `buffer` and wrap it around, with streams that take turns."""
    chunk = columns(min(20_000, buffer.capacity) // streams * streams, obs_shape)
    rows = np.arange(len(chunk["done"]))
    for start in range(0, buffer.capacity * 137 // 100, len(rows)):
        done = (start + rows) // streams % length == length - 1
        steps = Step(chunk["obs"], chunk["act"], chunk["rew"], chunk["next_obs"], done)
        buffer.append_batch(steps, rows % streams)
    return buffer


@functools.cache
def noise_episode(length=200):
    """The `length + 1` stacks of an episode, each of 4 frames of 84 by 84, padded at first."""
    frames = np.random.default_rng(0).integers(0, 256, (length + 1, 84, 84), np.uint8)
    return frames[np.maximum(0, np.arange(length + 1)[:, None] + np.arange(-3, 1))]


def atari_steps(length=200):
    """That episode, over and over."""
    stacks = noise_episode(length)
    return itertools.cycle(
        [Step(stacks[t], 1, 1.0, stacks[t + 1], t == length - 1) for t in range(length)]
    )
