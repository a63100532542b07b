import collections
import math
import random

import numpy as np
import pytest

from rlparts import Prioritized, ReplayBuffer, Sampler, Uniform, ValidationError
from tests.helpers import filled, snapshot

ROWS = [[0, 0, 1, 1, 0], [1, 1, 0.5, 2, 0], [2, 0, -1, 3, 1], [3, 1, 2, 4, 0], [4, 0, 0, 0, 1]]


def assert_frequencies(counts, probabilities):
    """Pearson's statistic, within five of its standard deviations."""
    expected = np.asarray(probabilities) * np.sum(counts)
    freedom = len(expected) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 5 * math.sqrt(2 * freedom)


def test_worked_examples():
    buffer = filled(ReplayBuffer(5), ROWS)
    assert buffer.sample(3, seed=42) == [[1, 1, 0.5, 2, 0], [2, 0, -1, 3, 1], [4, 0, 0, 0, 1]]
    assert buffer.sample(1, seed=7) == [[0, 0, 1, 1, 0]]


def test_all_rows_come_in_order_and_one_more_is_an_error():
    buffer = filled(ReplayBuffer(9, seed=0), ROWS)
    assert buffer.sample(5) == ROWS
    before = snapshot(buffer)
    for size, seed in ((6, None), (6, 0), (0, None), (True, None), (1, -1), (1, 2**32), (1, "a")):
        with pytest.raises(ValidationError, match=r"batch_size|seed"):
            buffer.sample(size, seed)
    assert snapshot(buffer) == before


@pytest.mark.parametrize("sampler", [Uniform(), Uniform(replace=True), Prioritized()])
def test_an_empty_buffer_cannot_be_sampled(sampler):
    with pytest.raises(ValidationError, match="empty"):
        ReplayBuffer(3, sampler=sampler).sample_batch(1)


@pytest.mark.parametrize("sampler", [Uniform(), Uniform(replace=True), Prioritized()])
def test_seeds_repeat_and_touch_no_other_generator(sampler):
    buffer = filled(ReplayBuffer(100, sampler=sampler), range(130))
    before = snapshot(buffer), np.random.get_state()[1].tolist(), random.getstate()
    first = buffer.sample(5, seed=3), buffer.sample(5, np.random.default_rng(3))
    assert (snapshot(buffer), np.random.get_state()[1].tolist(), random.getstate()) == before
    buffer.sample(5), buffer.sample(5, seed=4), np.random.random()
    assert (buffer.sample(5, seed=3), buffer.sample(5, np.random.default_rng(3))) == first
    assert filled(ReplayBuffer(100, seed=3, sampler=sampler), range(30, 130)).sample(5) == first[1]


@pytest.mark.parametrize(
    ("count", "size", "draws"), [(6, 3, 4000), (33, 2, 30_000)], ids=["dense", "sparse"]
)
def test_every_ordered_subset_is_equally_likely(count, size, draws):
    buffer = filled(ReplayBuffer(count, seed=1), range(count + 2))
    seen = collections.Counter(tuple(buffer.sample_batch(size).ids) for _ in range(draws))
    assert len(seen) == math.perm(count, size)
    assert_frequencies(list(seen.values()), [1 / len(seen)] * len(seen))


def test_large_sparse_draws_are_distinct_and_even():
    buffer = ReplayBuffer(20_000, seed=0)
    buffer.append_batch(np.arange(20_000))
    ids = np.array([buffer.sample_batch(1000).ids for _ in range(200)])
    assert (np.diff(np.sort(ids)) > 0).all() and ids.dtype == np.int64
    assert_frequencies(np.bincount(ids.ravel() // 100), [1 / 200] * 200)
    assert buffer.sample_batch(5000).weights.tolist() == [1] * 5000


def test_window_limits_draws_to_the_newest_rows():
    buffer = filled(ReplayBuffer(9, seed=0, sampler=Uniform(window=3)), range(12))
    assert buffer.sample(3) == buffer.sample(3, seed=1) == [9, 10, 11]
    with pytest.raises(ValidationError, match="window"):
        buffer.sample(4)
    buffer.sampler.window = 100
    assert buffer.sample(9) == list(range(3, 12))
    with pytest.raises(ValidationError, match="window"):
        buffer.sampler.window = 0


def test_with_replacement():
    buffer = filled(ReplayBuffer(3, seed=0, sampler=Uniform(replace=True)), range(3))
    assert_frequencies(np.bincount(buffer.sample(3000)), [1 / 3] * 3)


class Fixed(Sampler):
    def __init__(self, result):
        self.result = result

    def draw(self, count, batch_size, rng, priorities):
        rng.random()
        return self.result


def test_a_users_sampler_is_reordered_along_with_its_weights():
    batch = filled(ReplayBuffer(3, sampler=Fixed(([2, 0], [0.5, 0]))), range(4)).sample_batch(2, 0)
    assert (batch.ids.tolist(), batch.weights.tolist()) == ([1, 3], [0, 0.5])


@pytest.mark.parametrize(
    "result",
    [
        [0, 1],
        ([0, 2], None),
        ([-1, 0], None),
        ([0], None),
        ([0, 1], [1]),
        ([0, 1], [1, np.nan]),
        ([0, 1], [1, -1]),
    ],
)
def test_a_users_sampler_is_checked(result):
    buffer = filled(ReplayBuffer(3, sampler=Fixed(result)), range(2))
    before = snapshot(buffer)
    with pytest.raises(ValidationError, match=r"sampler\.draw"):
        buffer.sample(2)
    assert snapshot(buffer) == before


@pytest.mark.parametrize("sampler", [Uniform(replace=True), Prioritized()])
@pytest.mark.parametrize("size", [10**12, 2**62, 10**7])
def test_a_batch_that_no_memory_holds_is_refused(sampler, size):
    buffer = filled(ReplayBuffer(1, sampler=sampler, seed=0), [np.zeros(10**7)])
    state = buffer.rng.bit_generator.state
    with pytest.raises(ValidationError, match="batch_size"):
        buffer.sample_batch(size)
    assert buffer.rng.bit_generator.state == state and buffer.stats().drawn == 0
