"""`EpisodeBuffer`: n-step returns, frame sharing, sequences and hindsight."""

import itertools
from functools import partial

import numpy as np

from rlparts import EpisodeBuffer, Frames, Hindsight, NStep, Sequences, Step
from tests.benchmarks import peers
from tests.benchmarks.bench_replay import bare_take, columns_of
from tests.benchmarks.data import ROWS, atari_steps, fill_episodes, transition
from tests.benchmarks.harness import benchmark, compare, load, per_call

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
            yield compare(name, ours, samplers(others, size), floor=floor)
        append = partial(buffer.append, step_of(transition(shape)))
        adds = load({"cpprb": cpprb_add}, shape, 20_000, Nstep=CPPRB_N_STEP)
        yield compare(f"n-step `append`, {width} floats", append, adds)
        adds = {name: peers.sb3_add(other) for name, other in others.items()}
        yield compare(f"n-step `append`, {width} floats, beside SB3", append, adds)
        del buffer, others, ours, floor, append, adds


def vector_steps(envs, shape, length=25):
    """The steps of envs that reset now and then, each at a time of its own."""
    rng, steps = np.random.default_rng(0), []
    observations = rng.random((40 * length, envs, *shape), np.float32)
    for time, obs in enumerate(observations):
        done = rng.random(envs) < 1 / length
        next_obs = observations[(time + 1) % len(observations)] + done[:, None]
        rewards, actions = np.ones(envs, np.float32), np.ones(envs, np.int64)
        steps.append(Step(obs, actions, rewards, next_obs, done, np.zeros(envs, bool)))
    return steps


@benchmark
def vector_envs():
    """Linking is deferred, so each call here is of many steps, and ends with all of them linked."""
    for envs in (4, 8, 24, 64):
        steps, infos = vector_steps(envs, (17,)), [{}] * envs
        buffer = fill_episodes(EpisodeBuffer(ROWS, view=THREE_STEPS), (17,), envs)
        others = load({"SB3": peers.sb3_buffer}, (17,), ROWS, envs, "NStepReplayBuffer")

        def ours(draw, buffer=buffer, steps=steps):
            for step in steps[: 100 if draw else None]:
                buffer.append_batch(step)
                if draw:
                    buffer.sample_batch(256)
            buffer.end_episode(envs)  # noqa: B023  A stream that is not in use: it only links.

        def theirs(draw, other, steps=steps, infos=infos):
            for step in steps[: 100 if draw else None]:
                other.add(step.obs, step.next_obs, step.action, step.reward, step.terminated, infos)
                if draw:
                    other.sample(256)

        for draw, name in enumerate(("", " + 3-step `sample_batch(256)`")):
            calls = {peer: partial(theirs, draw, other) for peer, other in others.items()}
            row = compare(f"a step of {envs} envs, linked{name}", partial(ours, draw), calls)
            yield per_call(row, 100 if draw else len(steps))


def atari_buffer(steps, count, capacity=ATARI_ROWS, streams=8, **frames):
    """Each of the streams replays `steps()`."""
    buffer = EpisodeBuffer(capacity, view=THREE_STEPS, frames=Frames(4, **frames))
    turns = itertools.cycle([(stream, steps()) for stream in range(streams)])
    for stream, source in itertools.islice(turns, count):
        buffer.append(next(source), stream)
    return buffer


def bare_frames(buffer, size):
    """Take the same frames, with their references looked up beforehand."""
    (store,), draws = buffer._contents_.storage.layout.frame_stores, []
    arrays = store.arrays
    buffer._contents_.links.catch_up()
    successor = buffer._contents_.links.next_in_episode
    for _ in range(8192 // size):
        slots = buffer.sample_batch(size).ids % buffer.capacity
        draws.append([arrays[0][slots], arrays[1][successor[successor[slots]]]])
    turns, frames = itertools.cycle(draws), store.pages.arena.units()
    return lambda: [frames.take(references, 0) for references in next(turns)]


@benchmark
def atari():
    buffer = atari_buffer(atari_steps, 60_000)
    others = load({"SB3": peers.sb3_buffer}, ATARI, ATARI_ROWS, 1, "NStepReplayBuffer", np.uint8)
    for size in (32, 256):
        ours, floor = partial(buffer.sample_batch, size), bare_frames(buffer, size)
        name = f"3-step `sample_batch({size})`, Atari stacks"
        yield compare(name, ours, samplers(others, size), floor=floor)
    # As from an env, each stack is in cache when it is appended.
    steps, name = atari_steps(length=200), "`append` with `Frames`, Atari stacks"
    theirs = {"next_of": "obs", "stack_compress": "obs"}
    cpprb = load({"cpprb": cpprb_add}, (84, 84, 4), 20_000, np.uint8, **theirs)
    yield compare(name, lambda: buffer.append(next(steps)), cpprb)
    action, zero = np.ones(1, int), np.zeros(1, np.float32)

    def add(other):
        step = next(steps)
        other.add(step.obs, step.next_obs, action, zero, zero, [{}])

    adds = {name: partial(add, other) for name, other in others.items()}
    yield compare(f"{name}, beside SB3", lambda: buffer.append(next(steps)), adds)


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
        yield compare(name, partial(ours.sample_batch, 256), samplers(others, 256))


@benchmark
def splitting():
    buffer = hindsight_buffer(300_000, 50)
    cuts, flags = itertools.count(7, 13), {"truncated": [True]}

    def split_and_draw():
        buffer.update([next(cuts) % 300_000], flags)
        buffer.sample_batch(256)

    name = "hindsight: an `update` that splits an episode + a draw (floor: the draw)"
    yield compare(name, split_and_draw, floor=partial(buffer.sample_batch, 256))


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
