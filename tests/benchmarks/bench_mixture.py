"""A `Mixture` of two buffers. Its floor is the buffers' own two draws, not joined."""

from functools import partial

import numpy as np

from rlparts import EpisodeBuffer, Mixture, NStep, Prioritized, ReplayBuffer, Step
from tests.benchmarks.harness import benchmark, compare

ROWS, BATCH = 2**19, 256
BUFFERS = {
    "uniform": partial(ReplayBuffer, ROWS),
    "prioritized": partial(ReplayBuffer, ROWS, sampler=Prioritized()),
    "3-step returns": partial(EpisodeBuffer, ROWS, view=NStep(3, 0.99)),
}


def filled(buffer):
    rng = np.random.default_rng(0)
    obs, ended = rng.random((ROWS + 1, 17), np.float32), np.arange(ROWS) % 1000 == 999
    steps = Step(obs[:-1], rng.random((ROWS, 6), np.float32), obs[1:, 0], obs[1:], ended)
    if isinstance(buffer, EpisodeBuffer):
        buffer.append_batch(steps, streams=0)
    else:
        buffer.append_batch(dict(zip(Step._fields[:5], steps, strict=False)))
    return buffer


def own_draws(buffers):
    return [buffer.sample_batch(BATCH // 2) for buffer in buffers]


def by_hand(buffers, rng):
    """What RLPD's users write: concatenate each field, and shuffle."""
    parts, order = [batch.data for batch in own_draws(buffers)], rng.permutation(BATCH)
    fields = zip(
        *(part.values() if type(part) is dict else part[:5] for part in parts), strict=True
    )
    return [np.concatenate(field)[order] for field in fields]


@benchmark
def mixture():
    for name, make_buffer in BUFFERS.items():
        buffers = [filled(make_buffer()) for _ in range(2)]
        yield compare(
            f"Mixture, half from each of 2 buffers, {name}, {BATCH} × 17 floats",
            partial(Mixture(buffers, [1, 1], seed=0).sample_batch, BATCH),
            {"NumPy by hand, without ids": partial(by_hand, buffers, np.random.default_rng(0))},
            floor=partial(own_draws, buffers),
        )
