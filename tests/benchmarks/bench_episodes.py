"""`EpisodeBuffer`: n-step returns, frame sharing, sequences and hindsight."""

import itertools
from functools import partial

import numpy as np

from rlparts import EpisodeBuffer, Frames, Hindsight, NStep, Sequences, Step
from tests.benchmarks import peers
from tests.benchmarks.bench_replay import bare_take, columns_of
from tests.benchmarks.data import ROWS, atari_steps, columns, fill_episodes, transition
from tests.benchmarks.harness import benchmark, compare, load

ATARI_ROWS, ATARI = 50_000, (4, 84, 84)
THREE_STEPS = NStep(3, gamma=0.99)
CPPRB_N_STEP = {"size": 3, "gamma": 0.99, "rew": "rew", "next": "next_obs"}


def samplers(buffers, size):
    return {name: partial(buffer.sample, size) for name, buffer in buffers.items()}


def cpprb_add(shape, capacity, dtype=np.float32, **options):
    buffer = peers.cpprb_buffer(shape, capacity, dtype=dtype, **options)
    add = partial(buffer.add, **transition(shape, dtype))
    for _ in range(min(capacity, 20_000)):
        add()
    return add


def step_of(fields):
    return Step(*fields.values(), fields["done"])


@benchmark
def n_step():
    for width in (4, 376):
        shape = (width,)
        buffer = fill_episodes(EpisodeBuffer(ROWS, view=THREE_STEPS), shape)
        others = load({"SB3": peers.sb3_buffer}, shape, ROWS, kind="NStepReplayBuffer")
        for size in (32, 256):
            ours, floor = partial(buffer.sample_batch, size), bare_take(columns_of(buffer), size)
            name = f"3-step `sample_batch({size})`, {width} floats"
            yield compare(name, ours, samplers(others, size), floor=floor, goal="2×")
        append = partial(buffer.append, step_of(transition(shape)))
        adds = load({"cpprb": cpprb_add}, shape, 20_000, Nstep=CPPRB_N_STEP)
        yield compare(f"n-step `append`, {width} floats", append, adds, goal="5×")
        adds = {name: peers.sb3_add(other) for name, other in others.items()}
        yield compare(f"n-step `append`, {width} floats, beside SB3", append, adds)
        if width == 4:
            batch = partial(buffer.append_batch, step_of(columns(64, shape)))
            eight = {"8 appends": lambda append=append: [append() for _ in range(8)]}
            yield compare("`append_batch` of 64 streams, 4 floats", batch, eight, goal="1×")
        del buffer, others, ours, floor, append, adds


def atari_buffer(steps, count, capacity=ATARI_ROWS, streams=8, **frames):
    """Each of the streams replays `steps()`."""
    buffer = EpisodeBuffer(capacity, view=THREE_STEPS, frames=Frames(4, **frames))
    turns = itertools.cycle([(stream, steps()) for stream in range(streams)])
    for stream, source in itertools.islice(turns, count):
        buffer.append(next(source), stream)
    return buffer


def bare_frames(buffer, size):
    """Take the same frames, with their references looked up beforehand."""
    storage, draws = buffer._storage, []
    for _ in range(8192 // size):
        slots = storage.links.follow(storage.ring.slots(buffer.sample_batch(size).ids), 3)
        draws.append([c[s] for c, s in zip(storage._store.columns, slots[[0, -1]], strict=True)])
    turns, frames = itertools.cycle(draws), storage._store.pool._pages
    return lambda: [frames.take(references, 0) for references in next(turns)]


@benchmark
def atari():
    buffer = atari_buffer(atari_steps, 60_000)
    others = load({"SB3": peers.sb3_buffer}, ATARI, ATARI_ROWS, 1, "NStepReplayBuffer", np.uint8)
    for size in (32, 256):
        ours, floor = partial(buffer.sample_batch, size), bare_frames(buffer, size)
        name = f"3-step `sample_batch({size})`, Atari stacks"
        yield compare(name, ours, samplers(others, size), floor=floor, goal="2×; 1.25× floor")
    # As from an env, each stack is in cache when it is appended.
    steps, name = atari_steps(length=200), "`append` with `Frames`, Atari stacks"
    theirs = {"next_of": "obs", "stack_compress": "obs"}
    cpprb = load({"cpprb": cpprb_add}, (84, 84, 4), 20_000, np.uint8, **theirs)
    yield compare(name, lambda: buffer.append(next(steps)), cpprb, goal="5×")
    action, zero = np.ones(1, int), np.zeros(1, np.float32)

    def add(other):
        step = next(steps)
        other.add(step.obs, step.next_obs, action, zero, zero, [{}])

    adds = {name: partial(add, other) for name, other in others.items()}
    yield compare(f"{name}, beside SB3", lambda: buffer.append(next(steps)), adds, goal="1×")


def torchrl_slices(shape):
    import torch
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    sampler = SliceSampler(slice_len=64, traj_key="episode", cache_values=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(ROWS), sampler=sampler)
    buffer.extend(
        peers.tensordict_of(columns(ROWS, shape) | {"episode": torch.arange(ROWS) // 200})
    )
    return partial(buffer.sample, 32 * 64)


def flashbax_trajectories(shape):
    from flashbax import make_trajectory_buffer

    buffer = make_trajectory_buffer(1, 32, 64, 1, 64, max_length_time_axis=ROWS)
    return peers.Jitted(buffer, shape).sampler(buffer)


@benchmark
def sequences():
    others = load({"TorchRL": torchrl_slices, "Flashbax": flashbax_trajectories}, (17,))
    for streams in (1, 8):
        buffer = fill_episodes(EpisodeBuffer(ROWS, view=Sequences(64)), (17,), streams)
        name, floor = (
            f"`Sequences(64)`, batch of 32, {streams=}",
            bare_take(columns_of(buffer), 32, 64, streams),
        )
        yield compare(name, partial(buffer.sample_batch, 32), others, floor=floor, goal="2×")


def goal_reward(achieved, desired, info=None):
    return -(abs(achieved - desired).sum(-1) > 0.05).astype(np.float32)


def sb3_hindsight(rows, length):
    import gymnasium as gym
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Goals(gym.Env):
        observation_space = gym.spaces.Dict(
            {key: gym.spaces.Box(0, 1, value.shape[1:]) for key, value in goal_obs(1).items()}
        )
        action_space, compute_reward = gym.spaces.Discrete(2), staticmethod(goal_reward)

    buffer = HerReplayBuffer(
        rows, Goals.observation_space, Goals.action_space, DummyVecEnv([Goals]), "cpu"
    )
    for array in (*buffer.observations.values(), *buffer.next_observations.values()):
        array.fill(1)
    buffer.ep_start[:, 0], buffer.ep_length[:] = np.arange(rows) // length * length, length
    buffer.full = True
    return buffer


def goal_obs(rows):
    widths = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
    return {key: np.ones((rows, width), np.float32) for key, width in widths.items()}


def hindsight_buffer(rows, length, **options):
    buffer, ones = (
        EpisodeBuffer(rows, hindsight=Hindsight(goal_reward), **options),
        np.ones(rows, np.float32),
    )
    done = np.arange(rows) % length == length - 1
    buffer.append_batch(Step(goal_obs(rows), ones, ones, goal_obs(rows), done), np.zeros(rows, int))
    return buffer


@benchmark
def hindsight():
    for rows in (10_000, ROWS):
        ours, others = hindsight_buffer(rows, 50), load({"SB3": sb3_hindsight}, rows, 50)
        name = f"hindsight `sample_batch(256)`, {rows:,} rows"
        yield compare(name, partial(ours.sample_batch, 256), samplers(others, 256), goal="2×")


@benchmark
def episode_length():
    """Reads with episodes of 100,000 steps, beside the same reads with episodes of 100."""
    long, short = (hindsight_buffer(200_000, length) for length in (100_000, 100))
    for view in (THREE_STEPS, Sequences(64)):
        long.view = short.view = view
        name = f"hindsight and `{type(view).__name__}`, batch of 32, episodes of 100,000"
        yield compare(
            name,
            partial(long.sample_batch, 32),
            {"episodes of 100": partial(short.sample_batch, 32)},
        )
