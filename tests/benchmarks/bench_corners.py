"""Calls whose cost must follow what has changed, each beside the plain case as its floor."""

import itertools
from functools import partial

import numpy as np

from rlparts import EpisodeBuffer, Prioritized, ReplayBuffer, Sequences, Step
from tests.benchmarks.harness import benchmark, compare


def vector_steps(envs, episode=1000):
    """Endless steps of `envs` envs, whose episodes end at different times."""
    ones, phases = np.ones(envs, np.float32), np.arange(envs) * 7
    obs, never = np.zeros((envs, 4), np.float32), np.zeros(envs, bool)
    ends = [(time + phases) % episode == 0 for time in range(episode)]
    return itertools.cycle([Step(obs, ones, ones, obs, end, never) for end in ends])


def write_and_draw(view, envs, finished=0, **options):
    buffer, steps = EpisodeBuffer(1_000_000, view=view, seed=0, **options), vector_steps(envs)
    others = vector_steps(finished)
    for _ in range(70 if finished else 0):
        buffer.append_batch(next(others), envs + np.arange(finished))
    for _ in range(300):
        buffer.append_batch(next(steps))
    return lambda: (buffer.append_batch(next(steps)), buffer.sample_batch(32))


@benchmark
def unpadded():
    cases = {
        "16 streams": {"envs": 16},
        "4,096 streams": {"envs": 4096},
        "4,096 streams, prioritized": {"envs": 4096, "sampler": Prioritized()},
        "1 stream and 10,000 finished": {"envs": 1, "finished": 10_000},
    }
    for (name, options), pad in itertools.product(cases.items(), (False, "ends")):
        ours, floor = (write_and_draw(Sequences(64, pad=p), **options) for p in (pad, True))
        yield compare(f"a write and 32 windows of 64, pad={pad}, {name}", ours, floor=floor)


@benchmark
def flag_in_mid_episode(envs=100):
    for rows in 100_000, 10_000_000:
        buffer = EpisodeBuffer(rows, view=Sequences(16, pad=False), seed=0)
        steps, rng = vector_steps(envs, episode=200), np.random.default_rng(0)
        for _ in range(rows // envs):
            buffer.append_batch(next(steps))

        def step(buffer=buffer, steps=steps):
            buffer.append_batch(next(steps))
            return buffer.sample_batch(32)

        def cut(buffer=buffer, rng=rng, step=step):
            ids = buffer.stored_ids()
            buffer.update([rng.integers(ids.start, ids.stop)], {"truncated": [True]})
            return step()

        yield compare(f"a flag in mid-episode, a write and a draw, {rows:,} rows", cut, floor=step)


@benchmark
def lists_as_objects():
    def draws(form):
        buffer, rng = ReplayBuffer(1000, spec={"tokens": object}, seed=0), np.random.default_rng(0)
        for size in rng.integers(200, 400, 1000):
            buffer.append({"tokens": form(rng.integers(50_000, size=size))})
        return lambda: buffer.sample_batch(32)

    workload = "`sample_batch(32)`, lists of 300 ints as objects"
    yield compare(workload, draws(np.ndarray.tolist), floor=draws(np.array))


@benchmark
def action_chunks(rows=5000):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(rows + 1, 96, 96, 3), dtype=np.uint8)
    actions = rng.random((rows, 7), np.float32)
    view = Sequences(15, before=1, fill="edge", at={"obs": [-1, 0]}, omit=["next_obs"])
    buffer = EpisodeBuffer(rows, view=view, seed=0)
    for start in range(0, rows, 250):
        parts = images[start : start + 251], actions[start : start + 250], np.zeros(250)
        buffer.append_episode(*parts, terminated=True)

    def two_gathers(batch):
        drawn = rng.integers(1, rows - 15, (batch, 1))
        return images.take(drawn + np.arange(-1, 1), 0), actions.take(drawn + np.arange(-1, 15), 0)

    for batch in 64, 256:
        ours, floor = partial(buffer.sample_batch, batch), partial(two_gathers, batch)
        yield compare(f"{batch} rows of 2 images and 16 actions", ours, floor=floor)
