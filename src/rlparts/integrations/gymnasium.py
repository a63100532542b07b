"""`record`: wrap a Gymnasium env so that its transitions go into an `EpisodeBuffer`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from rlparts import EpisodeBuffer, Step
from rlparts.validation import (
    Array,
    as_array,
    as_mask,
    check_choice,
    check_count,
    check_instance,
    import_extra,
    invalid,
)

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = import_extra("gymnasium", "gymnasium")

EnvT = TypeVar("EnvT", bound="gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any]")
Mode = gym.vector.AutoresetMode

_UNFINISHED = "one after a call that has not finished"
# By (id of a buffer, stream): the recorder that was last reset onto that stream.
_WRITERS: weakref.WeakValueDictionary[tuple[int, int], _Recorder] = weakref.WeakValueDictionary()


def record(env: EnvT, buffer: EpisodeBuffer, *, first_stream: int = 0) -> EnvT:
    """Wrap a single or a vector env, so that stepping it appends each real transition to `buffer`.

    Env i of a vector env goes on stream `first_stream + i`.
    """
    kind: type[_Recorder] = _SingleRecorder
    if isinstance(env, gym.vector.VectorEnv):
        kind = _AtariRecorder if hasattr(env.unwrapped, "ale") else _VectorRecorder
    else:
        check_instance("env", env, gym.Env)
    check_instance("buffer", buffer, EpisodeBuffer)
    return cast(EnvT, kind(env, buffer, check_count("first_stream", first_stream, 0)))


class _Recorder:
    """`_obs` is a copy of what the next action answers. While it is not, `_fault` says why."""

    def __init__(self, env: Any, buffer: EpisodeBuffer, first_stream: int) -> None:
        super().__init__(env)  # type: ignore[call-arg]  # Gymnasium's wrapper comes next.
        self._buffer, self._first_stream = buffer, first_stream
        self._fault = "one before the first `reset` of this wrapper"

    def _begin_reset(self, env_ids: list[int]) -> None:
        for stream in (self._first_stream + env_id for env_id in env_ids):
            self._buffer.end_episode(stream)
            if (writer := _WRITERS.get((id(self._buffer), stream), self)) is not self:
                writer._fault = f"one after another env took stream {stream} (see `first_stream`)"
            _WRITERS[id(self._buffer), stream] = self
        self._fault = _UNFINISHED

    def _begin_step(self) -> None:
        if self._fault:
            raise invalid("step", "a call in an open episode", self._fault, "Call `reset` first.")
        self._fault = _UNFINISHED


class _SingleRecorder(_Recorder, gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._begin_reset([0])
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._fault, self._restarting = _copy(obs), "", False
        return obs, info

    def step(self, action: Any) -> Any:
        kept_action = _copy(action)
        self._begin_step()
        next_obs, reward, terminated, truncated, _ = result = self.env.step(action)
        obs, self._obs, self._fault = self._obs, _copy(next_obs), ""
        real, self._restarting = not self._restarting, False
        if terminated or truncated:
            resetters = (w for w in _wrappers(self.env) if isinstance(w, gym.wrappers.Autoreset))
            self._restarting = any(wrapper.autoreset for wrapper in resetters)
            self._fault = "" if self._restarting else "one after the episode ended"
        if real:
            step = Step(obs, kept_action, reward, self._obs, terminated, truncated)
            self._buffer.append(step, stream=self._first_stream)
        return result


class _VectorRecorder(_Recorder, gym.vector.VectorWrapper):
    """`_ended` marks the envs whose episode is over and that have not been reset since."""

    def __init__(self, env: Any, buffer: EpisodeBuffer, first_stream: int) -> None:
        super().__init__(env, buffer, first_stream)
        self._base, self._mode = env.unwrapped, _autoreset_mode(env)
        self._one_obs, self._one_action = env.single_observation_space, env.single_action_space
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs))  # The env will pop it.
        mask = as_mask("reset_mask", mask, (self.num_envs,))
        self._check_reset(mask)
        self._begin_reset(np.flatnonzero(mask).tolist())
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._fault = _columns("obs", self._one_obs, obs), ""
        self._ended &= ~mask
        return obs, info

    def _check_reset(self, mask: Array) -> None:
        """Refuse a reset that leaves it unknown whether an env's next row is a transition."""
        base, pending = self._base, self._ended & (self._mode is Mode.NEXT_STEP)
        if self._fault and not mask.all():
            raise invalid("reset", "a reset of all envs", f"a partial {self._fault}")
        if not getattr(base, "shared_memory", True) and (pending & mask).any():
            remedy = "With shared_memory=False it would reset again. Use another autoreset mode."
            raise invalid("reset", "envs in open episodes", "one that just ended", remedy)
        if not hasattr(base, "env_fns") and (pending & ~mask).any():
            remedy = f"{type(base).__name__} may ignore the mask, and reset them too."
            raise invalid("reset_mask", "every env that just ended", str(mask), remedy)

    def step(self, actions: Any) -> Any:
        kept_actions = _columns("actions", self._one_action, actions)
        real = (~self._ended).nonzero()[0] if 1 in self._ended.tobytes() else None
        if real is not None and self._mode is Mode.DISABLED:
            got, remedy = f"ended envs {np.flatnonzero(self._ended)}", "Reset them by `reset_mask`."
            raise invalid("step", "open episodes, as autoreset is disabled", got, remedy)
        self._begin_step()
        next_obs, reward, terminated, truncated, info = result = self._step_env(actions)
        next_obs = current_obs = _columns("obs", self._one_obs, next_obs)
        flags = as_mask("terminated", terminated), as_mask("truncated", truncated)
        ended = flags[0] | flags[1]
        if 1 in ended.tobytes() and (final_obs := _final_obs(self._mode, info)) is not None:
            next_obs = _map_fields(np.copy, current_obs)
            for row in np.flatnonzero(ended).tolist():
                _map_fields(partial(_set_row, row), next_obs, final_obs[row])
            ended[:] = False
        steps = self._obs, kept_actions, as_array("reward", reward), next_obs, *flags
        self._obs, self._ended, self._fault = current_obs, ended, ""
        if real is None and not self._first_stream:
            self._buffer.append_batch(Step(*steps))
        elif len(rows := np.arange(len(ended)) if real is None else real):
            steps = _map_fields(lambda field: field.take(rows, 0), steps)
            self._buffer.append_batch(Step(*steps), rows + self._first_stream)
        return result

    def _step_env(self, actions: Any) -> Any:
        base = self._base
        if self._mode is not Mode.SAME_STEP or not isinstance(base, gym.vector.SyncVectorEnv):
            return self.env.step(actions)
        # It does not copy `final_obs`, which an env that reuses its array overwrites at `reset`.
        envs, base.envs = base.envs, list(map(_CopiesFinalObs, base.envs))
        try:
            return self.env.step(actions)
        finally:
            base.envs = envs


class _AtariRecorder(_VectorRecorder):
    """ALE's native env answers for `info["env_id"]` alone, and can terminate with no reset.

    So a reset is told by a change in `start`, the frame at which an env's game began.
    """

    _in_flight = False

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self._in_flight:
            remedy = "ALE would give their results as the reset's. Call `recv`, or make a new env."
            raise invalid("reset", "no steps in flight", "some (`send` or `batch_size`)", remedy)
        obs, info = super().reset(seed=seed, options=options)
        self._asked: dict[int, tuple[Array, int, Array]] = {}  # By env id: obs, start and action.
        self._show(obs, info)
        return obs, info

    def step(self, actions: Any) -> Any:
        return self._receive(self._send(self.env.step, actions))

    def send(self, actions: Any) -> None:
        self._send(self.env.send, actions)  # type: ignore[attr-defined]

    def recv(self) -> Any:
        if self._fault is not _UNFINISHED or not self._in_flight:
            raise invalid("recv", "a call after `send`", self._fault or "one with nothing sent")
        return self._receive(self.env.recv())  # type: ignore[attr-defined]

    def _send(self, call: Callable[[Any], Any], actions: Any) -> Any:
        kept_actions = _columns("actions", self._one_action, actions)
        self._begin_step()
        result, self._in_flight = call(actions), True
        for (env_id, obs, start), action in zip(self._shown, kept_actions, strict=True):
            self._asked[env_id] = obs, start, action
        return result

    def _show(self, obs: Any, info: Any) -> None:
        env_ids = check_instance("info", info, dict)["env_id"].tolist()
        starts = (info["frame_number"] - info["episode_frame_number"]).tolist()
        self._shown = list(zip(env_ids, as_array("obs", obs).copy(), starts, strict=True))
        self._fault, self._in_flight = "", len(env_ids) < self.num_envs

    def _receive(self, result: Any) -> Any:
        next_obs, rewards, terminated, truncated, info = result
        self._show(next_obs, info)
        for row, (env_id, next_obs, next_start) in enumerate(self._shown):
            obs, start, action = self._asked.pop(env_id, (None, None, None))
            # At a lost life `final_obs` is there too, but holds whatever was in memory.
            if start != next_start:
                if start is None or self._mode is Mode.NEXT_STEP:
                    continue
                next_obs = info["final_obs"][row]
            step = Step(obs, action, rewards[row], next_obs, terminated[row], truncated[row])
            self._buffer.append(step, stream=self._first_stream + env_id)
        return result


class _CopiesFinalObs(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (_copy(result[0]), *result[1:]) if result[2] or result[3] else result


def _wrappers(env: Any) -> list[Any]:
    return [] if env is env.unwrapped else [env, *_wrappers(env.env)]


def _autoreset_mode(env: Any) -> Any:
    # ALE writes its mode into the base class's metadata, where other envs would seem to have it.
    metadata = {} if env.metadata is gym.vector.VectorEnv.metadata else env.metadata
    mode = getattr(env.unwrapped, "autoreset_mode", metadata.get("autoreset_mode"))
    names = [known.value for known in Mode]
    mode = Mode(check_choice("env.autoreset_mode", getattr(mode, "value", mode), names))
    for wrapper in _wrappers(env) if mode is Mode.SAME_STEP else ():
        foreign = not type(wrapper).step.__module__.startswith("gymnasium.")
        if foreign or isinstance(wrapper, gym.vector.VectorObservationWrapper):
            got = f"{type(wrapper).__name__}, which may change observations but not `final_obs`"
            remedy = "Put it outside `record`, wrap each env instead, or use NEXT_STEP."
            raise invalid("env", "wrappers that keep observations in SAME_STEP mode", got, remedy)
    return mode


def _final_obs(mode: Any, info: Any) -> Any:
    """For a step at which an env ended: its final observations, or None if `obs` holds them."""
    if ("final_obs" in info) != (mode is Mode.SAME_STEP):
        got = f"a {type(info).__name__} with{'out' * (mode is Mode.SAME_STEP)} it in {mode.name}"
        remedy = "Either the env's autoreset_mode is wrong, or a wrapper changes it or `info`."
        raise invalid("info", "`final_obs` in SAME_STEP mode and in no other", got, remedy)
    return info["final_obs"] if mode is Mode.SAME_STEP else None


def _copy(value: Any) -> Any:
    """Envs and callers both write into arrays that they have handed over."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, int | np.number):
        return value
    return as_array("tensor", value).copy() if hasattr(value, "detach") else copy.deepcopy(value)


def _columns(name: str, space: Any, batch: Any) -> Any:
    """Copy a batch into one array a field. Only `space` tells a tuple of rows from a `Tuple`."""
    if space.shape is not None:
        return as_array(name, batch).copy()
    if isinstance(space, gym.spaces.Dict):
        return {key: _columns(f"{name}.{key}", space[key], part) for key, part in batch.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_columns(name, *pair) for pair in zip(space, batch, strict=True))
    return np.fromiter(copy.deepcopy(batch), object)  # Text, and all that Gymnasium cannot stack.


def _map_fields(function: Callable[..., Any], columns: Any, *others: Any) -> Any:
    if type(columns) is dict:
        return {k: _map_fields(function, v, *(o[k] for o in others)) for k, v in columns.items()}
    if type(columns) is tuple:
        return tuple(_map_fields(function, *parts) for parts in zip(columns, *others, strict=True))
    return function(columns, *others)


def _set_row(row: int, field: Array, value: Any) -> None:
    field[row] = value
