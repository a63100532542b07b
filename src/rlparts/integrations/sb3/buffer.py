"""`SB3ReplayBuffer`: an `EpisodeBuffer` behind the calls of Stable-Baselines3's replay buffers."""

import contextvars
import functools
import sys
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rlparts import Batch, EpisodeBuffer, Frames, NStep, Uniform, Window
from rlparts.integrations.sb3 import inputs
from rlparts.integrations.sb3.arrays import StockArrays
from rlparts.randomness import restored, to_generator
from rlparts.saving import older_formats, pickling
from rlparts.validation import (
    Array,
    State,
    as_integers,
    check_count,
    check_flag,
    check_instance,
    invalid,
    require,
)

_CPU = torch.device("cpu")


class NStepPartsRow(NamedTuple):
    """`rewards` and `mask` are `[B, n]`. `next_obs` and `terminated` are the last step's."""

    obs: Any
    action: Array
    rewards: Array
    next_obs: Any
    terminated: Array
    mask: Array


@attrs.frozen
class NStepParts(NStep):
    """Leaves the sum to the reader, since `VecNormalize` scales and clips each reward first."""

    def read(self, window: Window) -> NStepPartsRow:
        """Return the parts of each n-step transition."""
        return NStepPartsRow(
            obs=window.first("obs"),
            action=window.first("action"),
            rewards=window.over_time("reward"),
            next_obs=window.last("next_obs"),
            terminated=window.last("terminated"),
            mask=window.mask,
        )

    def sum(self, rewards: Array, mask: Array) -> tuple[Array, Array]:
        """Return `sum(gamma ** t * rewards[:, t])` over each row's k real steps, and `gamma ** k`.

        Args:
            rewards: `[B, n]`, with zeros at padding.
            mask: `[B, n]`, true at the real steps.

        Returns:
            Two float32 `[B]` arrays.
        """
        powers = _powers(self.gamma, self.n)
        discounts = powers.take(np.add.reduce(mask, 1))
        return rewards.dot(powers[:-1]).astype(np.float32), discounts.astype(np.float32)


@functools.lru_cache(16)
def _powers(gamma: float, n: int) -> Array:
    return gamma ** np.arange(n + 1.0)


class SB3ReplayBuffer(StockArrays):
    """Takes the place of the stock plain, dict and n-step buffers. Env i is stream i of `buffer`.

    The arguments up to `handle_timeout_termination` are the stock buffer's, and so are `pos` and
    `full`. With no model, `optimize_memory_usage` is the same as `frames=Frames(1)`.

    Without a `seed`, the buffer takes one draw from NumPy's global generator, which a model's
    `seed` has just set, and another after `set_random_seed`. Either way it counts as a seeded
    buffer in worker processes and in pickles.

    `observations` and the other stock arrays are read-only. One of more than 1 MiB is an object
    that reads only what is indexed. Indexing it, its methods and NumPy's functions give arrays.

    Args:
        n_steps: The length of the returns. The default is the model's, or with no model 1.
        gamma: Their discount. The default is the model's. With no model, `n_steps` above 1
            needs it.
        buffer_class: A subclass of `EpisodeBuffer` to use. An overridden `append` sees every step.
        **options: Keywords for that class, such as `sampler`, `frames`, `hindsight`,
            `scratch_dir` and `seed`. The default sampler is `Uniform(replace=True)`, and a field
            that `spec` does not name has the stock buffer's dtype.

    Attributes:
        buffer: The `EpisodeBuffer` that holds the steps.
        has_own_seed: Whether it was given a `seed`, and so does not follow the model's.

    Raises:
        ValidationError: A setting is out of its range, or disagrees with the model's, or `frames`
            lies along an image's height or width.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space[Any],
        action_space: Space[Any],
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
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = check_flag("optimize_memory_usage", optimize_memory_usage)
        self.handle_timeout_termination = check_flag(
            "handle_timeout_termination", handle_timeout_termination
        )
        inputs.check_subclass("buffer_class", buffer_class, EpisodeBuffer)
        model = inputs.model_in("_setup_model")
        view = _view_for(n_steps, gamma, model)
        if self.optimize_memory_usage and options.get("frames") is None:
            options["frames"] = Frames(1)
        self.has_own_seed = options.get("seed") is not None
        action_dtype = self._maybe_cast_dtype(action_space.dtype)
        inputs.complete_options(options, observation_space, action_dtype, model)
        self.buffer = buffer_class(rows * n_envs, view=view, **options)
        self._start_()

    def _start_(self) -> None:
        """Set the attributes that a pickle leaves out."""
        self._reader_ = inputs.StepReader(self.observation_space, self.action_space, self.n_envs)
        # A model makes a new `_last_episode_starts` whenever it resets its env, and only then.
        self._episode_starts_: Array | None = None
        # Likewise, seeding a model gives its action space a new generator.
        self._space_rng_ = self.action_space.np_random
        # While an override of `_get_samples` runs: the drawn rows that it has yet to ask for, by
        # the bytes of their positions.
        self._drawn_ = contextvars.ContextVar[dict[bytes, Any] | None]("drawn", default=None)

    @property
    def n_steps(self) -> int:
        """The most rewards in one return."""
        return getattr(self._view_(), "n", 1)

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
            ValidationError: A value does not fit its space's shape or dtype, such as 0.5 for a
                discrete action, or a row is an automatic reset.
        """
        step = self._reader_.read(
            obs, next_obs, action, reward, done, infos, self.handle_timeout_termination
        )
        model = inputs.model_that_adds(sys._getframe(1))
        if model and model._last_episode_starts is not self._episode_starts_:
            _check_agreement(model, self._view_())
            self._end_episodes_()
            self._episode_starts_ = model._last_episode_starts
        if self.n_envs > 1:
            self.buffer.append_batch(step)
        else:
            self.buffer.append(step)
        # CleanRL's scripts pass no truncations, so only these masks show a time limit.
        if type(infos) is dict and ("_final_info" in infos or "_episode" in infos):
            for stream in self._reader_.cut_short(infos, step.terminated):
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
            ValidationError: The buffer holds no step, whatever `pos` and `full` say, or its
                sampler gives weights.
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
            if not self.has_own_seed:
                self.buffer.rng = to_generator(inputs.global_seed())

    def _samples_of_(self, batch: Batch[Any], env: VecNormalize | None, same_rows: bool) -> Any:
        """Convert a drawn batch, by way of `_get_samples` if that is overridden.

        With `same_rows`, refuse an override that does not ask for the drawn rows.
        """
        if type(self)._get_samples is SB3ReplayBuffer._get_samples:
            return self._convert_(batch.data, env)
        positions = self._positions_of_(batch.ids)
        drawn = {positions.tobytes(): batch.data}
        token = self._drawn_.set(drawn)
        try:
            samples = self._get_samples(positions, env=env)
        finally:
            self._drawn_.reset(token)
        if same_rows and drawn:
            expected = "an override that passes its `batch_inds` to `super()._get_samples`"
            remedy = "Ids, weights and relabelled goals belong to those very rows."
            raise invalid("_get_samples", expected, "one that does not", remedy)
        return samples

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        """Return the samples at these `[B]` positions, each from a random env.

        A subclass can override this. The positions that it gets from `sample` give the very rows
        that were drawn.
        """
        positions, drawn = as_integers("batch_inds", batch_inds), self._drawn_.get()
        if drawn and positions.tobytes() in drawn:
            return self._convert_(drawn.popitem()[1], env)
        rng = self.buffer.rng
        ids = self._ids_at_(positions, rng.integers(self.n_envs, size=len(positions)))
        inside = (positions >= -self.buffer_size) & (positions < self.buffer_size)
        stored = inside & (ids >= self.buffer.stored_ids().start)
        require("batch_inds", positions, stored, "positions that hold a step")
        data = self.buffer.get(ids)
        return self._convert_(data if drawn is None else self.buffer.on_sample(data, rng), env)

    def _view_(self) -> NStepParts | None:
        view: Any = self.buffer.view
        return view and check_instance("buffer.view", view, NStepParts)  # type: ignore[no-any-return]

    def _convert_(self, data: Any, env: VecNormalize | None) -> Any:
        """Turn a batch of `Step`s or of `NStepPartsRow`s into the stock named tuple."""
        view, tensors, discounts = self._view_(), self._tensors_, None
        obs, action, reward, next_obs, terminated = data[:5]
        reward = self._normalize_reward(reward if view else reward[:, None], env)
        if view:
            if env is not None:  # Normalising may have moved the padding off 0.
                reward = reward * data.mask
            reward, discounts = view.sum(reward, data.mask)
        return (DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples)(
            tensors(self._normalize_obs(obs, env)),
            tensors(action if action.ndim < 3 else action.reshape(len(action), -1)),
            tensors(self._normalize_obs(next_obs, env)),
            tensors(terminated.astype(np.float32)),
            tensors(reward),
            None if discounts is None else tensors(discounts),
        )

    def _tensors_(self, value: Any) -> Any:
        """Return a tensor, or a dict of them. One number a row becomes a column.

        Unlike rlparts's `to_torch` it keeps float64, as the stock buffer does.
        """
        if isinstance(value, dict):
            return {key: self._tensors_(part) for key, part in value.items()}
        array = value if value.ndim > 1 else value[:, None]
        if type(self).to_torch is not BaseBuffer.to_torch:
            return self.to_torch(array)
        tensor = torch.from_numpy(array)  # The array is fresh, so it needs no copy.
        return tensor if self.device == _CPU else tensor.to(self.device)

    def size(self) -> int:
        """Return the number of steps that are stored for each env, rounded up."""
        return -(-len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        """Drop every step."""
        super().reset()
        self.buffer.clear()
        self._reader_.final_obs.clear()

    def __getstate__(self) -> State:
        remade = "_reader_", "_episode_starts_", "_space_rng_", "_drawn_"
        return {name: value for name, value in vars(self).items() if name not in remade}

    def __setstate__(self, state: State) -> None:
        state, any_seed = older_formats.sb3_buffer(state)
        vars(self).update(state)
        model = inputs.model_in("load_replay_buffer")
        if model:
            self._fit_into_(model, any_seed)
        self._start_()
        self._episode_starts_ = model._last_episode_starts if model else None

    def _settings_(self) -> State:
        return {"n_steps": self.n_steps, **self.buffer.sampler.settings()}

    def _fit_into_(self, model: OffPolicyAlgorithm, any_seed: bool) -> None:
        """Check this buffer against the model that is loading it, and take its seed and envs."""
        _check_agreement(model, self._view_())
        own = model.replay_buffer
        if isinstance(own, SB3ReplayBuffer):
            if self._settings_() != own._settings_():
                expected = f"the model's settings, {own._settings_()}"
                raise invalid("replay buffer", expected, str(self._settings_()))
            own._follow_the_seed_()
            self.buffer.rng = restored(own.buffer.rng, self.buffer.rng, any_seed)
            self.has_own_seed = own.has_own_seed
        if model.n_envs != self.n_envs:
            self._end_episodes_()
            self.n_envs = model.n_envs
            self.buffer_size = max(self.buffer.capacity // self.n_envs, 1)
            filled, self.pos = divmod(len(self.buffer) // self.n_envs, self.buffer_size)
            self.full = bool(filled)
        if model.action_space == self.action_space:
            self.action_space = model.action_space


def _view_for(n_steps: Any, gamma: Any, model: OffPolicyAlgorithm | None) -> NStepParts | None:
    """Fill in the model's `n_steps` and `gamma`. One step with no gamma needs no view."""
    n_steps = check_count("n_steps", getattr(model, "n_steps", 1) if n_steps is None else n_steps)
    view = None
    if gamma is not None or n_steps > 1:
        view = NStepParts(n_steps, model.gamma if model and gamma is None else gamma)
    if model and model.replay_buffer is None:  # A second buffer, as for demonstrations, may differ.
        _check_agreement(model, view)
    return view


def _check_agreement(model: OffPolicyAlgorithm, view: NStepParts | None) -> None:
    """Refuse a view whose returns or discounts would override the model's settings."""
    n_steps, remedy = view.n if view else 1, "Give the buffer and the model the same value."
    if model.n_steps not in (1, n_steps):
        raise invalid("n_steps", f"the model's {model.n_steps}", str(n_steps), remedy)
    if view and view.gamma != model.gamma:
        raise invalid("gamma", f"the model's {model.gamma}", str(view.gamma), remedy)
    if model.optimize_memory_usage:  # With it, a second `learn` writes into the stock arrays.
        remedy = "Pass `frames` in replay_buffer_kwargs: Frames(1) stores each observation once."
        raise invalid("optimize_memory_usage", "False", "True", remedy)


def _scratch_dir_of_the_loading_model(saved: str | None) -> str | None:
    own = getattr(inputs.model_in("load_replay_buffer"), "replay_buffer", None)
    return (own.buffer.scratch_dir or saved) if isinstance(own, SB3ReplayBuffer) else saved


pickling.RELOCATORS.append(_scratch_dir_of_the_loading_model)
