import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlparts import Prioritized, ReplayBuffer, ValidationError
from tests.helpers import filled, snapshot
from tests.replay.test_sampling import assert_frequencies


def prioritized(capacity, priorities, alpha=1, epsilon=0, beta=0.4, skip=0):
    buffer = ReplayBuffer(capacity, seed=0, sampler=Prioritized(alpha, beta, epsilon))
    buffer.append_batch(np.zeros(skip, int))
    buffer.clear()
    buffer.update_priorities(buffer.append_batch(np.arange(len(priorities))), priorities)
    return buffer


def shares(buffer, draws=6000):
    return np.bincount(buffer.sample_batch(draws).data) / draws


def test_a_huge_priority_leaves_no_trace():
    buffer = prioritized(4, [1, 1e20, 1])
    buffer.sample(9)
    buffer.update_priorities([1], [1])
    assert shares(buffer) == pytest.approx([1 / 3] * 3, abs=1e-3)


@pytest.mark.parametrize("capacity", [3, 4, 5, 5000])
def test_probabilities_do_not_depend_on_capacity(capacity):
    assert shares(prioritized(capacity, [1, 1, 8])) == pytest.approx([0.1, 0.1, 0.8], abs=1e-3)


def test_a_late_update_does_not_reach_the_newer_row():
    buffer = prioritized(2, [1, 1])
    buffer.append(2)
    assert buffer.update_priorities([0], [100]) == 0
    buffer.append(3)
    assert shares(buffer) == pytest.approx([0, 0, 0.5, 0.5], abs=1e-3)


@pytest.mark.parametrize(
    ("ids", "errors"),
    [
        ([0, 1], [2, np.nan]),
        ([0, 1], [2, -np.inf]),
        ([0, 1], [2, 1e300]),
        ([0, 2], [2, 2]),
        ([0, 1], [2]),
    ],
)
def test_a_bad_update_changes_nothing(ids, errors):
    buffer = prioritized(4, [1, 1])
    before = snapshot(buffer)
    with pytest.raises(ValidationError, match=r"errors|ids"):
        buffer.update_priorities(ids, errors)
    assert snapshot(buffer) == before


def test_all_zero_priorities_are_an_error():
    with pytest.raises(ValidationError, match="every priority is 0"):
        prioritized(4, [0, 0]).sample(1)


def test_a_new_row_gets_the_highest_priority_so_far():
    buffer = prioritized(4, [16], alpha=0.5)
    buffer.update_priorities([0], [1])
    buffer.append(1)
    assert shares(buffer) == pytest.approx([0.2, 0.8], abs=1e-3)


def test_update_priorities_needs_a_prioritized_sampler():
    with pytest.raises(ValidationError, match="Prioritized"):
        filled(ReplayBuffer(2), [0]).update_priorities([0], [1])


def test_frequencies_and_weights_follow_the_paper():
    errors = np.random.default_rng(0).normal(size=40)
    buffer = prioritized(9000, errors, alpha=0.6, epsilon=0.01, skip=8980)
    masses = (abs(errors) + 0.01) ** 0.6
    probabilities = masses / masses.sum()
    rows = np.concatenate([buffer.sample_batch(2).data for _ in range(5000)])
    assert_frequencies(np.bincount(rows), probabilities)
    for buffer.sampler.beta in (0, 0.4, 1):
        batch = buffer.sample_batch(8)
        weights = (40 * probabilities[batch.data]) ** -buffer.sampler.beta
        assert batch.weights.dtype == np.float32
        assert batch.weights == pytest.approx(weights / weights.max(), rel=1e-6)


@given(
    st.sampled_from([7, 512, 513, 4097, 70_001]),
    st.floats(0, 1),
    st.floats(0, 1),
    st.sampled_from([1, 32, 2500]),
)
def test_the_draw_is_a_search_of_the_running_sum(capacity, fill, start, size):
    rng = np.random.default_rng(1)
    masses = rng.exponential(size=1 + int(fill * (capacity - 1))) ** 3
    masses[1:][rng.random(len(masses) - 1) < 0.3] = 0
    buffer = prioritized(capacity, masses, skip=int(start * capacity))
    targets = (np.random.default_rng(5).random(size) + np.arange(size)) * masses.sum() / size
    assert buffer.sample(size, seed=5) == masses.cumsum().searchsorted(targets, "right").tolist()


def test_a_million_updates_leave_no_drift():
    rng, count = np.random.default_rng(0), 9001
    buffer, priorities = prioritized(20_000, np.ones(count)), np.ones(count)
    for _ in range(1000):
        ids = rng.choice(count, 1000, replace=False)
        priorities[ids] = 10 ** rng.uniform(-12, 12, 1000) * (rng.random(1000) < 0.9)
        buffer.update_priorities(ids, priorities[ids])
    for _ in range(2):
        assert buffer.priorities.total() == pytest.approx(math.fsum(priorities), rel=1e-13, abs=0)
        assert (priorities[buffer.sample_batch(50_000).ids] > 0).all()
        large = np.flatnonzero(priorities > 1e-11)
        priorities[large] = 0
        buffer.update_priorities(large, priorities[large])


def test_rounding_never_draws_an_empty_row():
    class AtTheEdge(np.random.Generator):
        edges = iter([1.0])

        def random(self, size):
            return np.full(size, next(self.edges, 0.5))

    assert prioritized(4, [1, 0]).sample(1, AtTheEdge(np.random.PCG64(0))) == [0]


def test_errors_as_they_come_from_torch_and_jax():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    errors = torch.tensor([[1.0], [-3.0]], requires_grad=True) * 1
    for ids, values in (
        (torch.tensor([0, 1]), errors),
        ([[0], [1]], errors.bfloat16()),
        (jnp.arange(2), jnp.array([1, 3], jnp.bfloat16)),
    ):
        buffer = prioritized(2, [1, 1])
        assert buffer.update_priorities(ids, values) == 2
        assert shares(buffer) == pytest.approx([0.25, 0.75], abs=1e-3)


def test_one_sampler_serves_two_buffers():
    sampler = Prioritized(alpha=1, epsilon=0)
    small, large = (filled(ReplayBuffer(n, sampler=sampler), range(n)) for n in (2, 4))
    small.update_priorities([0, 1], [0, 50])
    large.append(4)
    assert small.sample(4) == [1] * 4 and large.sample(4) == [1, 2, 3, 4]


def test_settings_are_checked():
    for settings in ({"alpha": -1}, {"beta": 1.5}, {"epsilon": np.nan}):
        with pytest.raises(ValidationError, match=next(iter(settings))):
            Prioritized(**settings)
    with pytest.raises(AttributeError):
        Prioritized().alpha = 1
