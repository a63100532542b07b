"""`ReplayBuffer` at a million rows, uniform and prioritized."""

import itertools
from functools import partial

import numpy as np

from rlparts import Prioritized, ReplayBuffer
from tests.benchmarks import peers
from tests.benchmarks.data import ROWS, columns, fill, transition
from tests.benchmarks.harness import against_each, benchmark, compare, named


def filled(shape, capacity=ROWS, **options):
    buffer = ReplayBuffer(capacity, seed=0, **options)
    fill(buffer.append_batch, shape, capacity)
    return buffer


def bare_take(arrays, size, length=None, stride=1):
    """Gather fresh rows that were drawn beforehand. `length` makes each a run of rows."""
    count = max(8, 2**20 // size // (length or 1))
    starts = np.random.default_rng(0).integers(
        0, len(arrays[0]) - (length or 0) * stride, (count, size)
    )
    draws = itertools.cycle(
        list(starts[..., None] + np.arange(length) * stride if length else starts)
    )

    def call():
        rows = next(draws)
        return [array.take(rows, 0) for array in arrays]

    return call


def bare_write(arrays, values, rows=None):
    """Assign to the next slots, unchecked."""
    pairs, step = list(zip(arrays, values, strict=True)), rows or 1
    starts = range(0, len(arrays[0]) - step + 1, step)
    slots = itertools.cycle([slice(start, start + rows) for start in starts] if rows else starts)

    def call():
        slot = next(slots)
        for array, value in pairs:
            array[slot] = value

    return call


def columns_of(buffer):
    return [cells.array for cells in buffer._contents_.storage.layout.cells.values()]


def uniform_rows(shape, capacity, sizes):
    buffer, one, many = filled(shape, capacity), transition(shape), columns(64, shape)
    append, append_batch = partial(buffer.append, one), partial(buffer.append_batch, many)
    arrays = columns_of(buffer)
    floors = {peers.APPEND: bare_write(arrays, one.values())}
    floors[peers.APPEND_BATCH] = bare_write(arrays, many.values(), 64)
    floors |= {peers.sample_name(size): bare_take(arrays, size) for size in sizes}
    ours = peers.uniform_calls(append, append_batch, buffer.sample_batch, sizes)
    return against_each(peers.UNIFORM, ours, shape, capacity, sizes, floors=floors)


@benchmark
def uniform_small():
    yield from named(uniform_rows((4,), ROWS, (32, 256, 4096)), "4 floats")


@benchmark
def uniform_large():
    for width in (17, 376):
        yield from named(uniform_rows((width,), ROWS, (32, 256, 4096)), f"{width} floats")


@benchmark
def integer_seed():
    for rows in (1000, ROWS):
        buffer, as_list = filled((4,), rows), [transition((4,))] * rows

        def formula(as_list=as_list):
            indices = np.random.RandomState(7).choice(len(as_list), 32, replace=False)
            return [as_list[index] for index in sorted(indices)]

        ours = partial(buffer.sample, 32, seed=7)
        yield compare(f"`sample(32, seed=7)`, {rows:,} rows", ours, {"formula": formula})


def prioritized_rows(shape, capacity, sizes):
    buffer = filled(shape, capacity, sampler=Prioritized())
    first = buffer.append(transition(shape)) + 1 - capacity
    peers.spread_priorities(lambda rows, e: buffer.update_priorities(rows + first, e), capacity)

    def cycle(size, errors):
        buffer.update_priorities(buffer.sample_batch(size).ids, errors)

    ours = peers.prioritized_calls(partial(buffer.append, transition(shape)), cycle, sizes)
    return against_each(peers.PRIORITIZED, ours, shape, capacity, sizes)


@benchmark
def prioritized():
    yield from named(prioritized_rows((4,), ROWS, (32, 256, 1024)), "4 floats")
    yield from named(prioritized_rows((4,), 100_000, (32,)), "100,000 rows")
