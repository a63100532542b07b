"""Full windows of 64 steps from a million, uniform and prioritized."""

from functools import partial

import numpy as np

from rlparts import EpisodeBuffer, Prioritized, Sequences
from tests.benchmarks import peers
from tests.benchmarks.bench_episodes import step_of
from tests.benchmarks.bench_replay import bare_take, columns_of
from tests.benchmarks.data import ROWS, columns, fill_episodes
from tests.benchmarks.harness import benchmark, compare, load

SHAPE, LENGTH = (17,), 64
FULL = Sequences(LENGTH, pad=False, omit=["next_obs"])


def torchrl_slices(size, next_obs):
    import torch
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    sampler = SliceSampler(slice_len=LENGTH, traj_key="episode", cache_values=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(ROWS), sampler=sampler)
    fields = columns(ROWS, SHAPE) | {"episode": torch.arange(ROWS) // 200}
    buffer.extend(peers.tensordict_of(fields).exclude(*["next_obs"] * (not next_obs)))
    return partial(buffer.sample, size * LENGTH)


def flashbax_trajectories(size, next_obs, streams=1):
    from flashbax import make_trajectory_buffer

    buffer = make_trajectory_buffer(
        streams, size, LENGTH, 1, LENGTH, max_length_time_axis=ROWS // streams
    )
    return peers.Jitted(buffer, SHAPE, next_obs).sampler(buffer)


def flashbax_prioritized(size, streams):
    import jax
    from flashbax import make_prioritised_trajectory_buffer

    buffer = make_prioritised_trajectory_buffer(
        streams, size, LENGTH, 1, LENGTH, max_length_time_axis=ROWS // streams
    )
    fields = columns(ROWS // streams // 10 * streams, SHAPE)
    del fields["next_obs"]
    state = buffer.init({name: jax.numpy.asarray(value[0]) for name, value in fields.items()})
    add = jax.jit(buffer.add, donate_argnums=0)
    for _ in range(11):
        state = add(state, {k: v.reshape(streams, -1, *v.shape[1:]) for k, v in fields.items()})
    held, errors = [state, jax.random.key(0)], jax.numpy.arange(1.0, size + 1)

    @jax.jit
    def sample(state, key):
        key, subkey = jax.random.split(key)
        return buffer.sample(state, subkey), key

    update = jax.jit(buffer.set_priorities, donate_argnums=0)

    def cycle():
        batch, held[1] = sample(*held)
        batch.experience["obs"].block_until_ready()
        held[0] = update(held[0], batch.indices, errors)
        held[0].is_full.block_until_ready()

    return cycle


@benchmark
def padded():
    others = load({"TorchRL": torchrl_slices, "Flashbax": flashbax_trajectories}, 32, True)
    for streams in (1, 8):
        buffer = fill_episodes(EpisodeBuffer(ROWS, view=Sequences(LENGTH)), SHAPE, streams)
        floor = bare_take(columns_of(buffer), 32, LENGTH, streams)
        name = f"`Sequences(64)`, batch of 32, {streams=}"
        yield compare(name, partial(buffer.sample_batch, 32), others, floor=floor)


@benchmark
def full():
    for streams in (1, 16):
        buffer = fill_episodes(EpisodeBuffer(ROWS, view=FULL), SHAPE, streams)
        arrays = columns_of(buffer)
        del arrays[3]  # `next_obs`.
        for size in (16, 64):
            flashbax = partial(flashbax_trajectories, streams=streams)
            others = load({"TorchRL": torchrl_slices, "Flashbax": flashbax}, size, False)
            name = f"full windows of 64, batch of {size}, {streams=}"
            floor = bare_take(arrays, size, LENGTH, streams)
            yield compare(name, partial(buffer.sample_batch, size), others, floor=floor)


@benchmark
def prioritized():
    for streams in (1, 16):
        buffer = fill_episodes(
            EpisodeBuffer(ROWS, view=FULL, sampler=Prioritized()), SHAPE, streams
        )
        for size in (16, 64):
            errors = np.arange(1.0, size + 1)

            def cycle(buffer=buffer, size=size, errors=errors):
                buffer.update_priorities(buffer.sample_batch(size).ids, errors)

            others = load({"Flashbax": flashbax_prioritized}, size, streams)
            yield compare(
                f"prioritized full windows + update, batch of {size}, {streams=}", cycle, others
            )


@benchmark
def appending_beside_draws():
    def cycle(capacity):
        buffer = fill_episodes(EpisodeBuffer(capacity, view=FULL, sampler=Prioritized()), (4,), 16)
        steps = step_of(columns(16, (4,)))
        return lambda: (buffer.append_batch(steps), buffer.sample_batch(16))

    name = "a step of 16 envs + 16 prioritized full windows, 10M rows (floor: 1M)"
    yield compare(name, cycle(10 * ROWS), floor=cycle(ROWS))
