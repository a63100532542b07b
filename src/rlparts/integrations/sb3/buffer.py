"""`SB3ReplayBuffer`: an `EpisodeBuffer` behind the calls of Stable-Baselines3's replay buffers."""

from __future__ import annotations

import contextvars
import sys
from typing import Any

import attrs
import numpy as np
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rlparts import Batch, EpisodeBuffer, Frames, Uniform
from rlparts.integrations.sb3 import caller, settings
from rlparts.integrations.sb3.arrays import StockArrays
from rlparts.integrations.sb3.inputs import StepReader
from rlparts.integrations.sb3.view import NStepParts
from rlparts.randomness import restored, to_generator
from rlparts.saving.pickling import RELOCATORS
from rlparts.validation import (
    Array,
    as_integers,
    check_count,
    check_flag,
    check_instance,
    invalid,
)

_CPU = torch.device("cpu")


@attrs.define
class _Draw:
    """A drawn batch on its way through an overridden `_get_samples`."""

    replay: SB3ReplayBuffer
    positions: Array
    data: Any
    used: bool = False


_draw: contextvars.ContextVar[_Draw | None] = contextvars.ContextVar("draw", default=None)


class SB3ReplayBuffer(StockArrays):
    """Takes the place of the stock plain, dict and n-step buffers. Env i is stream i of `buffer`.

    The arguments up to `handle_timeout_termination` are the stock buffer's.

    Args:
        n_steps: The length of the returns. The default is the model's, or with no model 1.
        gamma: Their discount. The default is the model's.
        buffer_class: A subclass of `EpisodeBuffer` to use.
        **options: Keywords for that class, such as `sampler`, `frames`, `hindsight`,
            `scratch_dir` and `seed`.

    Attributes:
        buffer: The `EpisodeBuffer` that holds the steps.

    Raises:
        ValidationError: A setting is out of its range, or disagrees with the model's.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: settings.Space,
        action_space: settings.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
        buffer_class: type[EpisodeBuffer] = EpisodeBuffer,
        **options: Any,
    ) -> None:
        n_envs = check_count("n_envs", n_envs)
        rows = max(check_count("buffer_size", buffer_size) // n_envs, 1)
        # Skips the parent's `__init__`, which would allocate the stock arrays.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = check_flag("optimize_memory_usage", optimize_memory_usage)
        self.handle_timeout_termination = check_flag(
            "handle_timeout_termination", handle_timeout_termination
        )
        model = caller.model_in("_setup_model")
        view = settings.view_for(n_steps, gamma, model)
        settings.check_subclass("buffer_class", buffer_class, EpisodeBuffer)
        if self.optimize_memory_usage and options.get("frames") is None:
            options["frames"] = Frames(1)
        self.seeding = settings.Seeding(own=options.get("seed") is not None)
        action_dtype = self._maybe_cast_dtype(action_space.dtype)
        options = settings.buffer_options(options, observation_space, action_dtype, model)
        self.buffer = buffer_class(rows * n_envs, view=view, **options)
        self._reader_ = StepReader(observation_space, action_space, n_envs)
        # A model makes a new `_last_episode_starts` whenever it resets its env, and only then.
        self._episode_starts_: Array | None = None
        # Likewise, seeding a model gives its action space a new generator.
        self._space_rng_ = action_space.np_random

    @property
    def n_steps(self) -> int:
        """The most rewards in one return."""
        return view.n if (view := self._view_()) else 1

    @property
    def gamma(self) -> float | None:
        """None where samples carry no `discounts`, so that the model's own applies."""
        return getattr(self.buffer.view, "gamma", None)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Store one step of each env.

        Args:
            obs: `[n_envs, ...]`, or a dict of such arrays.
            next_obs: Likewise, and at an episode's end its final observation.
            action: `[n_envs, ...]`.
            reward: `[n_envs]`.
            done: `[n_envs]`, true at any end of an episode.
            infos: A list of dicts, or a dict of arrays. "TimeLimit.truncated" marks a time limit.

        Raises:
            ValidationError: A value does not fit its space, or a row is an automatic reset.
        """
        limits = self.handle_timeout_termination
        step = self._reader_.read(obs, next_obs, action, reward, done, infos, limits)
        model = caller.model_that_adds(sys._getframe(1))
        if model and model._last_episode_starts is not self._episode_starts_:
            caller.check_agreement(model, self._view_())
            self._end_episodes_()
            self._episode_starts_ = model._last_episode_starts
        if self.n_envs > 1:
            self.buffer.append_batch(step)
        else:
            self.buffer.append(step)
        # CleanRL's scripts pass no truncations, so only these masks show a time limit.
        if type(infos) is dict and ("_final_info" in infos or "_episode" in infos):
            ends = infos["_final_info"] if "_final_info" in infos else infos["_episode"]
            for stream in self._reader_.cut_short(ends, step.terminated):
                self.buffer.end_episode(stream)
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def _end_episodes_(self) -> None:
        for stream in range(self.n_envs):
            self.buffer.end_episode(stream)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw the stock buffer's named tuple of `[batch_size, ...]` tensors, in random order.

        Args:
            batch_size: How many transitions.
            env: Normalises the observations, and each reward before the n-step sum.

        Raises:
            ValidationError: The buffer is empty, or its sampler gives weights.
        """
        sampler = self.buffer.sampler
        if sampler.prioritization is None:
            self._follow_the_seed_()
            batch = self.buffer.sample_batch(batch_size)
            if type(sampler) is Uniform or (batch.weights == 1).all():
                return self._samples_of_(batch, env, same_rows=self.buffer.hindsight is not None)
        remedy = "`sample` would drop them: use PrioritizedDQN, or call `sample_batch` in `train`."
        raise invalid("sampler", "one that gives no weights", repr(sampler), remedy)

    def sample_batch(self, batch_size: int, env: VecNormalize | None = None) -> Batch[Any]:
        """Draw as `sample` does, for a `train` that uses priorities.

        Returns:
            The samples, their `[B]` ids for `buffer.update_priorities`, and a `[B, 1]` tensor of
            importance weights.
        """
        self._follow_the_seed_()
        batch = self.buffer.sample_batch(batch_size)
        samples = self._samples_of_(batch, env, same_rows=True)
        return Batch(samples, batch.ids, self._tensors_(batch.weights))

    def _follow_the_seed_(self) -> None:
        """Seed the draws again if the model was seeded since the last call."""
        if self.action_space.np_random is not self._space_rng_:
            self._space_rng_ = self.action_space.np_random
            if not self.seeding.own:
                self.buffer.rng = to_generator(settings.global_seed())

    def _samples_of_(self, batch: Batch[Any], env: VecNormalize | None, same_rows: bool) -> Any:
        """With `same_rows`, an override of `_get_samples` may not read other rows than those."""
        if type(self)._get_samples is SB3ReplayBuffer._get_samples:
            return self._convert_(batch.data, env)
        draw = _Draw(self, self._positions_of_(batch.ids), batch.data)
        token = _draw.set(draw)
        try:
            samples = self._get_samples(draw.positions.copy(), env=env)
        finally:
            _draw.reset(token)
        if same_rows and not draw.used:
            expected = "an override that passes its `batch_inds` to `super()._get_samples`"
            remedy = "Ids, weights and relabelled goals belong to those very rows."
            raise invalid("_get_samples", expected, "one that does not", remedy)
        return samples

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        """Give the samples at these `[B]` positions, each from a random env.

        A subclass can override this. The positions that it gets from `sample` give the very rows
        that were drawn.
        """
        positions, draw = as_integers("batch_inds", batch_inds), _draw.get()
        drawing = draw is not None and draw.replay is self
        if draw and drawing and not draw.used and np.array_equal(positions, draw.positions):
            draw.used = True
            return self._convert_(draw.data, env)
        rng = self.buffer.rng
        envs = rng.integers(self.n_envs, size=len(positions))
        data = self.buffer.get(self._stored_ids_at_(positions, envs))
        return self._convert_(self.buffer.on_sample(data, rng) if drawing else data, env)

    def _view_(self) -> NStepParts | None:
        view: Any = self.buffer.view
        return view and check_instance("buffer.view", view, NStepParts)  # type: ignore[no-any-return]

    def _convert_(self, data: Any, env: VecNormalize | None) -> Any:
        """Turn a batch of `Step`s or of `NStepPartsRow`s into the stock named tuple."""
        view, tensors, discounts = self._view_(), self._tensors_, None
        obs, action, reward, next_obs, terminated = data[:5]
        reward = self._normalize_reward(reward if view else reward[:, None], env)
        if view:  # Normalising may have moved the padding off 0.
            own = reward is data.rewards
            reward, discounts = view.sum(reward if own else reward * data.mask, data.mask)
        return (DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples)(
            tensors(self._normalize_obs(obs, env)),
            tensors(action if action.ndim < 3 else action.reshape(len(action), -1)),
            tensors(self._normalize_obs(next_obs, env)),
            tensors(terminated.astype(np.float32)),
            tensors(reward),
            None if discounts is None else tensors(discounts),
        )

    def _tensors_(self, value: Any) -> Any:
        """One number a row becomes a column."""
        if isinstance(value, dict):
            return {key: self._tensors_(part) for key, part in value.items()}
        array = value if value.ndim > 1 else value[:, None]
        if type(self).to_torch is not buffers.BaseBuffer.to_torch:
            return self.to_torch(array)
        tensor = torch.from_numpy(array)  # The array is fresh, so it needs no copy.
        return tensor if self.device == _CPU else tensor.to(self.device)

    def size(self) -> int:
        """Give the number of steps that are stored for each env, rounded up."""
        return -(-len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        """Drop every step."""
        super().reset()
        self.buffer.clear()
        self._reader_ = StepReader(self.observation_space, self.action_space, self.n_envs)

    def __getstate__(self) -> dict[str, Any]:
        remade = "_reader_", "_episode_starts_", "_space_rng_"
        return {name: value for name, value in vars(self).items() if name not in remade}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"seeding": settings.Seeding(own=False)} | state)
        self._episode_starts_ = None
        if model := caller.model_in("load_replay_buffer"):
            self._fit_into_(model, any_seed="seeding" not in state)  # Version 0.1 kept none.
        self._reader_ = StepReader(self.observation_space, self.action_space, self.n_envs)
        self._space_rng_ = self.action_space.np_random

    def _fit_into_(self, model: OffPolicyAlgorithm, any_seed: bool) -> None:
        """Become the buffer of the model that is loading this one."""
        caller.check_agreement(model, self._view_())
        if isinstance(own := model.replay_buffer, SB3ReplayBuffer):
            loaded, built = (
                {"n_steps": b.n_steps, **b.buffer.sampler.settings()} for b in (self, own)
            )
            if loaded != built:
                raise invalid("replay buffer", f"the model's settings, {built}", str(loaded))
            own._follow_the_seed_()
            self.buffer.rng = restored(own.buffer.rng, self.buffer.rng, any_seed)
            self.seeding = own.seeding
        if model.n_envs != self.n_envs:
            self._end_episodes_()
            self.n_envs = model.n_envs
            self.buffer_size = max(self.buffer.capacity // self.n_envs, 1)
            filled, self.pos = divmod(len(self.buffer) // self.n_envs, self.buffer_size)
            self.full = bool(filled)
        if model.action_space == self.action_space:
            self.action_space = model.action_space
        self._episode_starts_ = model._last_episode_starts


def _scratch_dir_of_the_loading_model(saved: str | None) -> str | None:
    own = getattr(caller.model_in("load_replay_buffer"), "replay_buffer", None)
    return (own.buffer.scratch_dir or saved) if isinstance(own, SB3ReplayBuffer) else saved


RELOCATORS.append(_scratch_dir_of_the_loading_model)
