"""Batches of 256 through Ray, beside TorchRL's Ray buffer and an actor that only passes arrays."""

import contextlib
import logging
from collections import deque
from functools import partial

import numpy as np

from rlparts import Prioritized, ReplayBuffer
from tests.benchmarks.harness import benchmark, compare, load
from tests.integrations.isolated_ray import local_ray

BATCH = 256
# The observations' shape and dtype, the rows stored, and the batches in one timed call.
WORKLOADS = {
    "17 floats": ((17,), np.float32, 2**17, 32),
    "4×84×84 bytes": ((4, 84, 84), np.uint8, 2**12, 8),
}


def transitions(shape, dtype):
    rng = np.random.default_rng(0)
    obs, next_obs = rng.integers(256, size=(2, BATCH, *shape), dtype=np.uint8).astype(dtype)
    action, reward = rng.integers(4, size=BATCH), rng.random(BATCH, np.float32)
    return {
        "obs": obs,
        "action": action,
        "reward": reward,
        "next_obs": next_obs,
        "done": reward > 1,
    }


def ours(stack, columns, capacity, errors, shards=2):
    """Each contender gives `{operation: (one batch's work, what waits for all of it to end)}`."""
    from rlparts.integrations.ray import ShardedReplay

    def make_buffer():
        return ReplayBuffer(capacity // shards, sampler=Prioritized())

    replay = stack.enter_context(ShardedReplay(make_buffer, shards=shards))
    writers = deque(map(replay.writer, range(shards)))

    def write():
        writers.rotate()
        writers[0].append_batch(columns)

    def learn():
        replay.update_priorities(replay.sample_batch(BATCH).ids, errors)

    # `flush` queues behind the prefetch, so none of that spills into a peer's time.
    return {
        "write": (write, lambda: [writer.flush() for writer in writers]),
        "sample": (partial(replay.sample_batch, BATCH), replay.flush),
        "sample and update priorities": (learn, replay.flush),
    }


def torchrl(stack, columns, capacity, errors):
    """Its prioritized sampler needs a compiled extension, so it gets the lighter, uniform work."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, RayReplayBuffer

    logging.getLogger("torchrl").setLevel(logging.WARNING)  # It logs into the table.
    buffer = RayReplayBuffer(
        storage=partial(LazyTensorStorage, capacity),
        batch_size=BATCH,
        remote_config={"num_cpus": 0},
    )
    stack.callback(buffer.close)
    data = TensorDict({name: torch.from_numpy(array) for name, array in columns.items()}, [BATCH])
    priorities = torch.from_numpy(errors)

    def learn():
        buffer.update_priority(buffer.sample(return_info=True)[1]["index"], priorities)

    return {
        "write": (partial(buffer.extend, data), None),
        "sample": (partial(buffer.sample, return_info=True), None),
        "sample and update priorities": (learn, None),
    }


class Bare:
    """Stores nothing and draws nothing."""

    def __init__(self, columns):
        self.columns = columns

    def take(self, *arrays):
        pass

    def give(self):
        return self.columns


def bare(stack, columns, capacity, errors):
    import ray

    actor = ray.remote(Bare).remote(columns)
    stack.callback(ray.kill, actor)
    ids = np.arange(BATCH)

    def learn():
        ray.get(actor.give.remote())
        ray.get(actor.take.remote(ids, errors))

    return {
        "write": (lambda: ray.get(actor.take.remote(columns)), None),
        "sample": (lambda: ray.get(actor.give.remote()), None),
        "sample and update priorities": (learn, None),
    }


def repeat(batches, step, finish):
    for _ in range(batches):
        step()
    if finish:
        finish()


def rows_of(name, shape, dtype, capacity, batches):
    with contextlib.ExitStack() as stack:
        errors = np.random.default_rng(0).random(BATCH, np.float32)
        inputs = stack, transitions(shape, dtype), capacity, errors
        own, floor, peers = (
            ours(*inputs),
            bare(*inputs),
            load({"TorchRL (uniform)": torchrl}, *inputs),
        )
        for contender in (own, *peers.values()):
            repeat(capacity // BATCH, *contender["write"])
        for operation in own:
            row = compare(
                f"Ray, 2 prioritized shards, {operation}, {BATCH} × {name}",
                partial(repeat, batches, *own[operation]),
                {peer: partial(repeat, batches, *work[operation]) for peer, work in peers.items()},
                floor=partial(repeat, batches, *floor[operation]),
                rounds=5,
            )
            times = {peer: time / batches for peer, time in row.peers.items()}
            yield row._replace(ours=row.ours / batches, peers=times, floor=row.floor / batches)


@benchmark
def sharded_replay():
    with contextlib.ExitStack() as stack:
        # Else whoever is timed first pays for the first touch of the object store's pages.
        ray = local_ray(RAY_preallocate_plasma_memory="1")
        if load({"Ray": partial(stack.enter_context, ray)}):
            for name, workload in WORKLOADS.items():
                yield from rows_of(name, *workload)
