"""Epochs, loading and merging, at a million rows."""

import collections
from functools import partial

from rlparts import EpisodeBuffer, NStep, Step
from tests.benchmarks import peers
from tests.benchmarks.bench_replay import filled
from tests.benchmarks.data import ROWS, columns, fill_episodes
from tests.benchmarks.harness import benchmark, compare, load, per_call

SHAPE = (17,)


def in_milliseconds(row):
    return per_call(row, 1000)._replace(unit="ms")


def torchrl_epoch():
    from torchrl.data import SamplerWithoutReplacement

    buffer = peers.torchrl_buffer(SHAPE, ROWS, sampler=SamplerWithoutReplacement(), batch_size=256)
    return partial(collections.deque, buffer, 0)


@benchmark
def epoch():
    buffer, others = filled(SHAPE), load({"TorchRL": torchrl_epoch})
    name = "`epoch(256)` over 1,000,000 rows"
    row = compare(name, lambda: collections.deque(buffer.epoch(256), 0), others, rounds=3)
    yield in_milliseconds(row)


@benchmark
def loading():
    """Each call ends with a read, which links the steps."""
    fields = columns(ROWS, SHAPE)
    fields["done"][199::200] = True
    source = fill_episodes(EpisodeBuffer(ROWS), SHAPE, 16)

    def into_a_new_buffer(write):
        write(buffer := EpisodeBuffer(ROWS, view=NStep(3, 0.99)))
        buffer.sample_batch(1)

    def bare_copy():
        return [array.copy() for array in fields.values()]

    for name, write in (
        ("loading", lambda buffer: buffer.append_batch(Step(*fields.values()), streams=0)),
        ("merging", lambda buffer: buffer.extend(source)),
    ):
        row = compare(
            f"{name} 1,000,000 steps", partial(into_a_new_buffer, write), floor=bare_copy, rounds=3
        )
        yield in_milliseconds(row)


@benchmark
def counters():
    buffer = filled((4,))
    ids, note = buffer.sample_batch(32).ids, filled((4,), 100)._contents_.draws.note
    name = "counting a draw of 32 for `stats` (floor: the whole draw)"
    yield compare(name, partial(note, ids, ROWS), floor=partial(buffer.sample_batch, 32))
