"""A replay buffer and a prioritized DQN for Stable-Baselines3, and for CleanRL's scripts."""

from __future__ import annotations

import copy
import inspect
import traceback
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from rlparts import Batch, EpisodeBuffer, Frames, NStep, Prioritized, Step, Uniform
from rlparts.episodes.window import FIRST, LAST, Window
from rlparts.validation import (
    as_array,
    as_mask,
    check_count,
    check_flag,
    check_instance,
    check_number,
    check_shape,
    describe,
    import_extra,
    invalid,
)

import_extra("stable_baselines3", "sb3")
# ruff: noqa: E402
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers, preprocessing
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

_TIME_LIMIT = "TimeLimit.truncated"
_CPU = torch.device("cpu")


class NStepPartsRow(NamedTuple):
    """`rewards` and `mask` have a time axis. `next_obs` and `terminated` are the last step's."""

    obs: Any
    action: Any
    rewards: Any
    next_obs: Any
    terminated: Any
    mask: Any


@attrs.frozen
class NStepParts(NStep):
    """Leaves the sum to the reader, since `VecNormalize` scales and clips each reward first."""

    def read(self, window: Window) -> NStepPartsRow:
        obs, next_obs = window.read("obs", FIRST), window.read("next_obs", LAST)
        action, terminated = window.read("action", FIRST), window.read("terminated", LAST)
        rewards, mask = window.over_time("reward").T, window.mask().T
        return NStepPartsRow(obs, action, rewards, next_obs, terminated, mask)


class SB3ReplayBuffer(buffers.ReplayBuffer):
    """An `EpisodeBuffer`, held as `buffer`, behind Stable-Baselines3's calls. An env is a stream.

    `n_steps` and `gamma` default to the model's. Other keywords go to `buffer_class`: `sampler`,
    `frames`, `hindsight`, `scratch_dir`, `seed`, and whatever a subclass takes.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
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
        model = _model_that_is_calling()
        view = _view_for(n_steps, gamma, model)
        _check_agreement(model, view)
        _check_subclass("buffer_class", buffer_class, EpisodeBuffer)
        if options.get("frames") is not None:
            _check_frames(options["frames"], observation_space)
        elif self.optimize_memory_usage:
            options["frames"] = _check_frames(Frames(1), observation_space)
        if options.get("sampler") is None:
            options["sampler"] = Uniform(replace=True)
        if options.get("seed") is None:  # The caller has just seeded NumPy's global generator.
            options["seed"] = np.random.randint(2**62, dtype=np.int64)
        spec = {
            "obs": _over_space(observation_space, lambda space: space.dtype),
            "action": self._maybe_cast_dtype(action_space.dtype),
            "reward": np.dtype(np.float32),
        }
        self.buffer = buffer_class(rows * n_envs, view=view, spec=spec, **options)
        self._ready = self._ready_input()

    @property
    def n_steps(self) -> int:
        return self.buffer.view.length if self.buffer.view else 1

    @property
    def gamma(self) -> float | None:
        """None where samples carry no `discounts`, so that the model's own applies."""
        return getattr(self.buffer.view, "gamma", None)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Store one step of each env. `infos` is a list of dicts, or a dict of arrays."""
        try:
            if isinstance(obs, dict):
                shapes = _shapes_in(obs), _shapes_in(next_obs)
            else:
                shapes = obs.shape, next_obs.shape
            given = shapes, action.shape, reward.shape, done.shape, done.dtype
        except AttributeError:
            given = None
        if given != self._ready:
            obs = self._per_env("obs", obs, self.observation_space)
            next_obs = self._per_env("next_obs", next_obs, self.observation_space)
            action = self._per_env("action", action, self.action_space)
            reward = self._per_env("reward", reward, None)
            done = as_mask("done", self._per_env("done", done, None))
        timeouts: Any = self._timeouts(infos) if self.handle_timeout_termination else False
        if self.n_envs > 1:
            terminated = done if timeouts is False else done & ~timeouts
            self.buffer.append_batch(Step(obs, action, reward, next_obs, terminated, timeouts))
        else:
            if isinstance(obs, dict):
                obs, next_obs = _first_row_in(obs), _first_row_in(next_obs)
            else:
                obs, next_obs = obs[0], next_obs[0]
            truncated = timeouts is not False and timeouts.item()
            terminated = done.item() and not truncated
            fields = obs, action[0], reward.item(), next_obs, terminated, truncated, None
            self.buffer.append(tuple.__new__(Step, fields))  # Quicker than `Step(...)`.
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw the stock buffer's named tuple of tensors, with the oldest rows first."""
        buffer = self.buffer
        if type(buffer.sampler) is Uniform:
            return self._samples(buffer.sample_batch(batch_size).data, env)
        if not isinstance(buffer.sampler, Prioritized):
            data, _, weights = buffer.sample_batch(batch_size)
            if (weights == 1).all():
                return self._samples(data, env)
        remedy = "`sample` would drop them: use PrioritizedDQN, or call `sample_batch` in `train`."
        raise invalid("sampler", "one that gives no weights", repr(buffer.sampler), remedy)

    def sample_batch(self, batch_size: int, env: VecNormalize | None = None) -> Batch:
        """Draw what `sample` does, with ids for `buffer.update_priorities` and `[B, 1]` weights."""
        data, ids, weights = self.buffer.sample_batch(batch_size)
        return Batch(self._samples(data, env), ids, self._tensors(weights))

    def size(self) -> int:
        """The steps stored for each env, rounded up."""
        return -(-len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        super().reset()
        self.buffer.clear()

    def _ready_input(self) -> tuple[Any, ...]:
        """What `add` sees of arrays that need no reshaping."""
        obs, number = _over_space(self.observation_space, self._shape_for), self._shape_for(None)
        return (obs, obs), self._shape_for(self.action_space), number, number, np.dtype(bool)

    def _shape_for(self, space: spaces.Space[Any] | None) -> tuple[int, ...]:
        return (self.n_envs, *(getattr(space, "shape", None) or ()))

    def _per_env(self, name: str, value: Any, space: spaces.Space[Any] | None) -> Any:
        """Give `[n_envs, ...]` arrays in the shape of `space`, which is None for one number."""
        if isinstance(space, spaces.Dict):
            if check_instance(name, value, Mapping).keys() != space.keys():
                raise invalid(name, f"the keys {list(space)}", str(list(value)))
            return {key: self._per_env(f"{name}.{key}", value[key], space[key]) for key in space}
        array, shape = as_array(name, value), self._shape_for(space)
        if array.shape == shape:
            return array
        # Samples have discrete values as columns and actions flat; one env needs no axis.
        forms = shape, (self.n_envs, int(np.prod(shape[1:])))
        if array.shape in forms or (1, *array.shape) in forms:
            return array.reshape(shape)
        return check_shape(name, array, shape, f"The first axis is for the {self.n_envs} envs.")

    def _timeouts(self, infos: Any) -> Any:
        """A mask of the envs that reached their time limit, or False if none did."""
        if type(infos) is not list and isinstance(infos, Mapping):
            flags = infos.get(_TIME_LIMIT)
            return flags is not None and as_mask("infos", self._per_env("infos", flags, None))
        try:
            if len(infos) == self.n_envs:
                for info in infos:
                    if info.get(_TIME_LIMIT):
                        return as_mask("infos", [info.get(_TIME_LIMIT) or 0 for info in infos])
                return False
        except (AttributeError, TypeError):
            pass
        raise invalid("infos", f"a dict, or a list of {self.n_envs} dicts", describe(infos))

    def _samples(self, data: Any, env: VecNormalize | None) -> Any:
        if (view := self.buffer.view) is not None:
            check_instance("buffer.view", view, NStepParts)
        obs, action, reward, next_obs, terminated = data[:5]
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            reward = self._normalize_reward(reward, env)
        tensors, discounts = self._tensors, None
        if view is not None:
            reward, discounts = view.reduce(reward.T, data.mask.T)  # type: ignore[attr-defined]
            discounts = tensors(discounts)
        return (DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples)(
            tensors(obs),
            tensors(action if action.ndim < 3 else action.reshape(len(action), -1)),
            tensors(next_obs),
            tensors(terminated.astype(np.float32)),
            tensors(reward),
            discounts,
        )

    def _tensors(self, value: Any) -> Any:
        """The arrays are fresh, so they need no copy. One number a row becomes a column."""
        if isinstance(value, dict):
            return {key: self._tensors(part) for key, part in value.items()}
        tensor = torch.from_numpy(value if value.ndim > 1 else value[:, None])
        return tensor if self.device == _CPU else tensor.to(self.device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ready"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ready = self._ready_input()
        _check_agreement(model := _model_that_is_calling(), self.buffer.view)
        if isinstance(own := getattr(model, "replay_buffer", None), SB3ReplayBuffer):
            loaded, built = (
                {"n_steps": b.n_steps, **b.buffer.sampler.settings()} for b in (self, own)
            )
            if loaded != built:
                raise invalid("replay buffer", f"the model's settings, {built}", str(loaded))


class PrioritizedDQN(DQN):
    """DQN with prioritized replay (Schaul et al. 2016). It takes all of `DQN`'s arguments.

    Pass a `Prioritized` as `replay_buffer_kwargs["sampler"]` to change its settings. Beta goes in
    a straight line from that sampler's to `final_beta`, with the model's progress through `learn`.
    """

    def __init__(self, *args: Any, final_beta: float = 1.0, **kwargs: Any) -> None:
        self.final_beta = check_number("final_beta", final_beta, 0, 1)
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        self.replay_buffer_class = self.replay_buffer_class or SB3ReplayBuffer
        _check_subclass("replay_buffer_class", self.replay_buffer_class, SB3ReplayBuffer)
        given = self.replay_buffer_kwargs
        sampler = check_instance("sampler", given.get("sampler") or Prioritized(), Prioritized)
        self.initial_beta = sampler.beta
        # Beta is annealed on a copy, so that the caller's sampler can start another model.
        self.replay_buffer_kwargs = given | {"sampler": copy.deepcopy(sampler)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")  # Here it is not.
            super()._setup_model()
        self.replay_buffer_kwargs = given

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        # `load_replay_buffer` can put any buffer here.
        replay: Any = check_instance("replay_buffer", self.replay_buffer, SB3ReplayBuffer)
        sampler = check_instance("sampler", replay.buffer.sampler, Prioritized)
        progress = 1 - self._current_progress_remaining  # The last rollout can take it past 1.
        sampler.beta = np.interp(progress, (0, 1), (self.initial_beta, self.final_beta))
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses = [self._learn_from(replay, batch_size) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", sampler.beta)

    def _learn_from(self, replay: SB3ReplayBuffer, batch_size: int) -> float:
        """Take one gradient step on the weighted Huber loss, and give that loss."""
        batch = replay.sample_batch(batch_size, self._vec_normalize_env)
        errors = self._td_errors(batch.data)
        replay.buffer.update_priorities(batch.ids, errors)
        huber = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        loss: Any = (huber * batch.weights).mean()
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return float(loss.item())

    def _td_errors(self, rows: Any) -> Any:
        with torch.no_grad():
            bootstrap = self.q_net_target(rows.next_observations).amax(1, keepdim=True)
            bootstrap *= (1 - rows.dones) * (
                self.gamma if rows.discounts is None else rows.discounts
            )
        taken = self.q_net(rows.observations).gather(1, rows.actions.long())
        return taken - (rows.rewards + bootstrap)


def _model_that_is_calling() -> OffPolicyAlgorithm | None:
    """The model that is building or loading a buffer. It passes neither itself nor its gamma."""
    callers = OffPolicyAlgorithm._setup_model, OffPolicyAlgorithm.load_replay_buffer
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if any(frame.f_code is caller.__code__ for caller in callers):
            return frame.f_locals["self"]  # type: ignore[no-any-return]
    return None


def _view_for(n_steps: Any, gamma: Any, model: OffPolicyAlgorithm | None) -> NStepParts | None:
    n_steps = check_count("n_steps", getattr(model, "n_steps", 1) if n_steps is None else n_steps)
    if gamma is None and n_steps == 1:
        return None
    return NStepParts(n_steps, model.gamma if model and gamma is None else gamma)


def _check_agreement(model: OffPolicyAlgorithm | None, view: Any) -> None:
    """The buffer's returns and discounts would override the model's settings without a word."""
    if model is None:
        return
    n_steps, remedy = view.n if view else 1, "Give the buffer and the model the same value."
    if model.n_steps not in (1, n_steps):
        raise invalid("n_steps", f"the model's {model.n_steps}", str(n_steps), remedy)
    if view and view.gamma != model.gamma:
        raise invalid("gamma", f"the model's {model.gamma}", str(view.gamma), remedy)
    if model.optimize_memory_usage:  # With it, a second `learn` writes into the stock arrays.
        remedy = "Pass `frames` in replay_buffer_kwargs: Frames(1) stores each observation once."
        raise invalid("optimize_memory_usage", "False", "True", remedy)


def _check_subclass(name: str, kind: Any, base: type[Any]) -> None:
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise invalid(name, f"{base.__name__} or a subclass of it", repr(kind))


def _check_frames(frames: Frames, space: spaces.Space[Any]) -> Frames:
    """A wrong axis would store the right values, in many times the memory."""
    key = check_instance("frames", frames, Frames).key
    parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    if key not in parts:
        raise invalid("frames", f"a key among {list(parts)}", repr(key))
    if frames.stack > 1 and preprocessing.is_image_space(parts[key]):
        shape: Any = parts[key].shape
        if (
            shape[frames.axis % 3] > min(shape)
            and shape.count(min(shape)) == 1
            and not min(shape) % frames.stack
        ):
            expected = f"axis={np.argmin(shape)}, as images arrive in shape {shape}"
            remedy = "Stable-Baselines3 moves an image's channels to the front."
            raise invalid("frames", expected, f"axis={frames.axis}", remedy)
    return frames


def _over_space(space: spaces.Space[Any], read: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: read(part) for key, part in space.spaces.items()}
    return read(space)


def _shapes_in(obs: dict[str, Any]) -> dict[str, Any]:
    return {key: part.shape for key, part in obs.items()}


def _first_row_in(obs: dict[str, Any]) -> dict[str, Any]:
    return {key: part[0] for key, part in obs.items()}
