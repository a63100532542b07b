"""The stock `[buffer_size, n_envs, ...]` arrays, as callbacks read them."""

import copy
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rlparts import EpisodeBuffer, Frames, ValidationError

pytest.importorskip("stable_baselines3")
from gymnasium import spaces
from stable_baselines3.common import buffers

from rlparts.integrations import sb3
from rlparts.integrations.sb3 import SB3ReplayBuffer
from rlparts.integrations.sb3.arrays import LazyArray
from tests.integrations.test_sb3_buffer import (
    SPACES,
    THREE_STEPS,
    filled,
    rollout,
)

ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("name", SPACES)
def test_the_arrays_are_the_stock_ones(name, n_envs, lazy, monkeypatch):
    if lazy:
        monkeypatch.setattr(sb3.arrays, "_MAX_EAGER_BYTES", 0)
    calls, _ = rollout(*SPACES[name], n_envs)
    kind = buffers.DictReplayBuffer if name == "dict" else buffers.ReplayBuffer
    ours = SB3ReplayBuffer(30 * n_envs, *SPACES[name], "cpu", n_envs, **THREE_STEPS)
    for count in 0, 45, 7:  # After a `reset`, ids go on while positions start again.
        ours.reset()
        stock = kind(30 * n_envs, *SPACES[name], "cpu", n_envs)
        for call in copy.deepcopy(calls[:count]):
            ours.add(*call), stock.add(*call)
        for field in ARRAYS:
            got, expected = getattr(ours, field), getattr(stock, field)
            for key in expected if isinstance(expected, dict) else [None]:
                a, b = (got, expected) if key is None else (got[key], expected[key])
                assert isinstance(a, LazyArray if lazy else np.ndarray)
                np.testing.assert_array_equal(np.asarray(a), b, strict=True)
                with pytest.raises(ValueError, match=r"read.only"):
                    a[0] = 1
                with pytest.raises(ValueError, match=r"read.only"):
                    a[0][0] = 1
    assert ours.n_steps == 3


@pytest.mark.parametrize(("name", "options"), [("dict", {}), ("discrete", THREE_STEPS)])
def test_an_empty_buffer_that_is_declared_full_gives_no_rows(name, options):
    replay = SB3ReplayBuffer(9, *SPACES[name], "cpu", **options)
    replay.full = True
    with pytest.raises(ValidationError, match="empty"):
        replay.sample(4)


WHOLE = np.arange(5 * 3 * 2 * 2.0).reshape(5, 3, 2, 2)


@pytest.fixture(scope="module")
def array():
    replay = SB3ReplayBuffer(15, spaces.Box(0, 99, (2, 2), float), spaces.Discrete(2), "cpu", 3)
    for obs in WHOLE:
        replay.add(obs, obs, [0] * 3, [0] * 3, [True] * 3, [{}] * 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sb3.arrays, "_MAX_EAGER_BYTES", 0)
        return replay.observations


@settings(max_examples=300)
@given(
    arrays.basic_indices(WHOLE.shape, allow_newaxis=True)
    | arrays.integer_array_indices(WHOLE.shape[:2])
    | arrays.arrays(bool, st.sampled_from([(5,), (5, 3), ()]))
    | st.tuples(
        st.sampled_from([-1, [0, -2], [True, False, True, False, False], np.s_[1::2], [[1], [1]]]),
        st.sampled_from([0, np.s_[:], [2, 1], None]),
        st.sampled_from([1, [0, 1], ...]),
    )
)
def test_a_lazy_array_is_indexed_as_numpy_does(array, index):
    np.testing.assert_array_equal(array[index], WHOLE[index], strict=True)


def test_a_lazy_array_reads_only_the_indexed_positions_and_acts_as_an_array(array):
    with mock.patch.object(EpisodeBuffer, "get", side_effect=EpisodeBuffer.get) as get:
        assert array[-1, 0, 0, 0] == 48
    assert [call.args[1].tolist() for call in get.call_args_list] == [[12, 13, 14]]
    assert array.mean() == np.mean(array) == WHOLE.mean() and (2 * array - array == WHOLE).all()
    assert np.array_equal(list(array), pickle.loads(pickle.dumps(array))) and not array[[]].size
    assert np.array(array).flags.writeable and not array.flags.writeable
    with pytest.raises(IndexError):
        array[5]
    with pytest.raises(TypeError):
        array += 1


def test_a_callback_reads_one_stack_of_a_large_buffer_in_little_memory():
    pair = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(2)
    calls, _ = rollout(*pair, 1, steps=3)
    replay = SB3ReplayBuffer(10_000, *pair, frames=Frames(4))
    for call in calls:
        replay.add(*call)
    tracemalloc.start()
    newest, total = replay.observations[replay.pos - 1], replay.rewards.sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (newest == calls[-1][0]).all() and peak < 1e6
    assert total == pytest.approx(sum(call[3] for call in calls))


def test_reading_an_array_assigns_no_view_and_passes_an_overridden_get_by():
    class Watchful(EpisodeBuffer):
        def get(self, ids):
            raise AssertionError("the arrays show what is stored")

        def __setattr__(self, name, value):
            assigned.append(name)
            super().__setattr__(name, value)

    assigned, (calls, _) = [], rollout(*SPACES["box"], 1)
    replay = filled(calls, buffer_class=Watchful, **THREE_STEPS)
    assigned.clear()
    assert replay.rewards.any() and assigned == []
