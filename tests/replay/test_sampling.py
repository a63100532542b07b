import collections
import math
import random

import numpy as np
import pytest

from rlparts import (
    EpisodeBuffer,
    Prioritized,
    ReplayBuffer,
    Sampler,
    Step,
    Uniform,
    ValidationError,
)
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


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [Uniform(replace=True), Prioritized()])
@pytest.mark.parametrize("size", [10**12, 2**62, 10**7])
def test_a_batch_that_no_memory_holds_is_refused(sampler, size):
    buffer = filled(ReplayBuffer(1, sampler=sampler, seed=0), [np.zeros(10**7)])
    state = buffer.rng.bit_generator.state
    with pytest.raises(ValidationError, match="batch_size"):
        buffer.sample_batch(size)
    assert buffer.rng.bit_generator.state == state and buffer.stats().drawn == 0


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
@pytest.mark.parametrize("base", [Uniform, Prioritized])
def test_a_draw_that_only_calls_super_gives_the_rows_of_its_base(kind, base):
    class Passing(base):
        def draw(self, *arguments):
            return super().draw(*arguments)

    ours, theirs = (numbered(kind, 100, s(), seed=7) for s in (base, Passing))
    for seed in (7, None, None):
        assert ours.sample(5, seed) == theirs.sample(5, seed)
    if base is Uniform:
        expected = sorted(np.random.RandomState(7).choice(100, 5, replace=False))
        assert [step.obs for step in theirs.sample(5, seed=7)] == expected


class Sorted(Sampler):
    def draw(self, count, batch_size, rng, priorities):
        return np.arange(batch_size) * (count // batch_size), None


SAMPLERS = [Uniform(), Uniform(replace=True), Uniform(window=99_000), Prioritized(), Sorted()]


def numbered(kind, count, sampler, seed=0):
    """Steps of one episode, whose `obs` is their id."""
    buffer, obs, flags = (
        kind(count, sampler=sampler, seed=seed),
        np.arange(count),
        np.zeros(count, bool),
    )
    options = {"streams": 0} if kind is EpisodeBuffer else {}
    buffer.append_batch(Step(obs, obs, np.ones(count), obs + 1, flags, flags, obs), **options)
    return buffer


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_each_quarter_of_a_batch_has_old_and_new_rows_alike(kind, sampler):
    batch = numbered(kind, 100_000, sampler).sample_batch(1024)
    assert batch.data.obs.tolist() == batch.ids.tolist()
    assert batch.ids.reshape(4, -1).mean(1) == pytest.approx([50_000] * 4, abs=7000)
    for quarter in batch.ids.reshape(4, -1):
        assert_frequencies(np.bincount(quarter // 25_000, minlength=4), np.full(4, 0.25))


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_a_batch_has_the_rows_of_sample_and_ascends_only_under_an_integer_seed(kind, sampler):
    one, other = numbered(kind, 500, sampler), numbered(kind, 500, sampler)
    for _ in range(3):
        ids = one.sample_batch(32).ids.tolist()
        assert ids != sorted(ids) == [step.obs for step in other.sample(32)]
    ids = one.sample_batch(32, seed=7).ids.tolist()
    assert ids == sorted(ids) == [step.obs for step in other.sample(32, seed=7)]


def test_weights_are_shuffled_with_their_rows():
    buffer = ReplayBuffer(50, sampler=Prioritized(1, beta=1, epsilon=0), seed=0)
    buffer.extend(range(50), priorities=np.arange(50) + 1)
    _, ids, weights = buffer.sample_batch(64)
    assert weights == pytest.approx((ids.min() + 1) / (ids + 1))
