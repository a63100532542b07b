"""DQN with prioritized replay."""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

from rlparts import Frames, Prioritized
from rlparts.integrations.sb3.buffer import SB3ReplayBuffer
from rlparts.integrations.sb3.inputs import check_subclass, comes_from_a_file
from rlparts.validation import check_instance, check_number

_STOCK_BUFFERS = buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer


class PrioritizedDQN(DQN):
    """DQN with prioritized replay (Schaul et al. 2016). `load` also takes a stock DQN's file.

    Each gradient step minimises `mean(weight * huber(td_error))`, and sets the drawn rows'
    priorities from their TD errors.

    Args:
        *args: As for `DQN`.
        final_beta: Beta goes in a straight line from the sampler's to this, with the model's
            progress through `learn`. It is logged as `train/beta`.
        **kwargs: As for `DQN`. A `Prioritized` in `replay_buffer_kwargs["sampler"]` sets alpha and
            the first beta. The model works on a copy of it.

    Raises:
        ValidationError: The buffer is not an `SB3ReplayBuffer` with a `Prioritized` sampler.
    """

    def __init__(self, *args: Any, final_beta: float = 1.0, **kwargs: Any) -> None:
        self.final_beta = check_number("final_beta", final_beta, 0, 1)
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        stock = self.replay_buffer_class in _STOCK_BUFFERS
        if stock and comes_from_a_file(self, "replay_buffer_class"):
            self._leave_the_stock_buffer_()
        self.replay_buffer_class = self.replay_buffer_class or SB3ReplayBuffer
        check_subclass("replay_buffer_class", self.replay_buffer_class, SB3ReplayBuffer)
        given = self.replay_buffer_kwargs
        sampler = check_instance("sampler", given.get("sampler") or Prioritized(), Prioritized)
        self.initial_beta = sampler.beta
        # Beta is annealed on a copy, so that the caller's sampler can start another model.
        self.replay_buffer_kwargs = given | {"sampler": copy.deepcopy(sampler)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")  # Here it is not.
            super()._setup_model()
        self.replay_buffer_kwargs = given

    def _leave_the_stock_buffer_(self) -> None:
        """Turn the buffer settings of a stock DQN's file into those of an `SB3ReplayBuffer`."""
        options = dict(self.replay_buffer_kwargs)
        if self.n_steps > 1:  # The stock model copied these two from its own settings.
            options.pop("n_steps", None)
            options.pop("gamma", None)
        if self.optimize_memory_usage:
            options.setdefault("frames", Frames(1))
        self.replay_buffer_class, self.replay_buffer_kwargs = None, options
        self.optimize_memory_usage = False

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Anneal beta, and take `gradient_steps` steps on prioritized batches of `batch_size`."""
        # `load_replay_buffer` can put any buffer here.
        replay: Any = check_instance("replay_buffer", self.replay_buffer, SB3ReplayBuffer)
        sampler = check_instance("sampler", replay.buffer.sampler, Prioritized)
        progress = 1 - self._current_progress_remaining  # The last rollout can take it past 1.
        sampler.beta = np.interp(progress, (0, 1), (self.initial_beta, self.final_beta))
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses = [self._learn_from_(replay, batch_size) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", sampler.beta)

    def _learn_from_(self, replay: SB3ReplayBuffer, batch_size: int) -> float:
        """Take one gradient step on the weighted Huber loss, and return that loss."""
        rows, ids, weights = replay.sample_batch(batch_size, self._vec_normalize_env)
        discounts = self.gamma if rows.discounts is None else rows.discounts
        with torch.no_grad():
            bootstrap = self.q_net_target(rows.next_observations).amax(1, keepdim=True)
            bootstrap *= (1 - rows.dones) * discounts
        taken = self.q_net(rows.observations).gather(1, rows.actions.long())
        targets = rows.rewards + bootstrap
        replay.buffer.update_priorities(ids, taken - targets)

        huber = torch.nn.functional.huber_loss(taken, targets, reduction="none")
        loss: Any = (huber * weights).mean()
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return float(loss.item())
