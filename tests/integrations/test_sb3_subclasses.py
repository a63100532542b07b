"""What a subclass of `SB3ReplayBuffer` can override and name."""

import pickle

import numpy as np
import pytest

from rlparts import Hindsight, ValidationError

pytest.importorskip("stable_baselines3")
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

from rlparts.integrations.sb3 import PrioritizedDQN, SB3ReplayBuffer
from tests.integrations.test_sb3_buffer import (
    BOX,
    DICT,
    SPACES,
    THREE_STEPS,
    assert_same,
    filled,
    rollout,
)
from tests.integrations.test_sb3_models import drawn, model_of


@pytest.mark.parametrize("options", [{}, THREE_STEPS])
def test_get_samples_reads_the_stock_positions(options):
    calls, normalizer = rollout(*SPACES["box"], 1)
    kind = buffers.NStepReplayBuffer if options else buffers.ReplayBuffer
    ours, stock = filled(calls, **options), filled(calls, kind=kind, **options)
    positions = np.arange(30)[::-1]
    assert_same(*(side._get_samples(positions, normalizer) for side in (ours, stock)), 1e-5)
    for bad in [3], [30], [-1]:
        with pytest.raises(ValidationError, match="batch_inds"):
            filled(calls[:3])._get_samples(np.array(bad))


def test_get_samples_draws_the_envs():
    calls, _ = rollout(*SPACES["box"], 4)
    rewards = filled(calls, seed=0)._get_samples(np.full(100, 2)).rewards
    assert set(rewards.ravel().tolist()) == set(calls[32][3].tolist())


class Doubles(SB3ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        assert (self.rewards[batch_inds] == samples.rewards.numpy()).any(1).all()
        return samples._replace(rewards=2 * samples.rewards)

    def to_torch(self, array, copy=True):
        return super().to_torch(array, copy).double()


class Oldest(SB3ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        batch_inds[:] = self.pos
        return super()._get_samples(batch_inds, env)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_overrides_get_the_rows_that_were_drawn(n_envs):
    calls, _ = rollout(DICT, BOX, n_envs)
    plain, own = (filled(calls, (DICT, BOX), kind, seed=0) for kind in (SB3ReplayBuffer, Doubles))
    for draw in (lambda replay: replay.sample(64), lambda replay: replay.sample_batch(64).data):
        expected, samples = draw(plain), draw(own)
        assert torch.equal(samples.rewards, 2 * expected.rewards.double())
        assert samples.observations["image"].dtype is samples.dones.dtype is torch.float64


def test_an_override_can_choose_other_rows_unless_ids_or_goals_go_with_them():
    calls, _ = rollout(*SPACES["box"], 1)
    replay = filled(
        calls, kind=Oldest, on_sample=lambda steps, _: steps._replace(reward=-steps.reward)
    )
    assert (replay.sample(8).rewards == -calls[15][3].item()).all()
    with pytest.raises(ValidationError, match=r"^_get_samples"):
        replay.sample_batch(8)
    pair = spaces.Dict(achieved_goal=BOX, desired_goal=BOX), BOX
    hindsight = Hindsight(lambda achieved, desired: -abs(achieved - desired).sum(-1))
    with pytest.raises(ValidationError, match=r"^_get_samples"):
        filled(rollout(*pair, 1)[0], pair, Oldest, hindsight=hindsight).sample(8)


@pytest.mark.parametrize("algorithm", [DQN, PrioritizedDQN])
def test_ordinary_private_names_are_left_to_subclasses(algorithm):
    def private_names(instance):
        return {name for name in dir(instance) if name[0] == "_" and name[-1] != "_"}

    ours, stock = model_of(algorithm).learn(24), model_of(DQN, replay_buffer_class=None).learn(24)
    assert private_names(ours) <= private_names(stock)
    assert private_names(ours.replay_buffer) <= private_names(stock.replay_buffer)


class Private(SB3ReplayBuffer):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._reader, self._view, self._tensors = "reader", "view", "tensors"


def test_a_subclass_trains_and_is_pickled_with_its_own_private_attributes():
    model = model_of(PrioritizedDQN, replay_buffer_class=Private, n_steps=3).learn(24)
    loaded = pickle.loads(pickle.dumps(model.replay_buffer))
    assert (loaded._reader, loaded._view, loaded._tensors) == ("reader", "view", "tensors")
    assert model._n_updates and drawn(model) == loaded.sample_batch(32).ids.tolist()
