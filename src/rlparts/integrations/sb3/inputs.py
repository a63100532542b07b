"""From the arguments of the stock buffer's `add` to a `Step`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlparts import Step
from rlparts.integrations.sb3.settings import Space, parts_of
from rlparts.validation import (
    Array,
    as_array,
    as_mask,
    check_instance,
    check_shape,
    describe,
    invalid,
)

_TIME_LIMIT = "TimeLimit.truncated"
_BOOL = np.dtype(bool)


class StepReader:
    """Checks one call of `add` after another, for `n_envs` envs with these spaces."""

    def __init__(self, observation_space: Space, action_space: Space, n_envs: int) -> None:
        self._obs_space, self._action_space, self._n_envs = observation_space, action_space, n_envs
        shapes = {key: self._shape_for(part) for key, part in parts_of(observation_space).items()}
        obs, number = shapes.get(None, shapes), (n_envs,)
        # What `read` sees of arrays that need no reshaping, as a model's never do.
        self._ready = obs, obs, self._shape_for(action_space), number, number, _BOOL
        # The envs that ended at the last call with no sign of a reset, and that `next_obs`.
        self._unreset: tuple[Array, list[Array]] | None = None

    def read(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any, limits: bool
    ) -> Step:
        """Give a `Step` of `[n_envs, ...]` fields, or for one env the step itself.

        With `limits`, an end at a time limit is `truncated`. All other ends are `terminated`.
        """
        try:
            if isinstance(obs, dict):
                before, after = _shapes_in(obs), _shapes_in(next_obs)
            else:
                before, after = obs.shape, next_obs.shape
            ready = (
                before,
                after,
                action.shape,
                reward.shape,
                done.shape,
                done.dtype,
            ) == self._ready
        except AttributeError:
            ready = False
        if not ready:
            obs = self._per_env("obs", obs, self._obs_space)
            next_obs = self._per_env("next_obs", next_obs, self._obs_space)
            action = self._per_env("action", action, self._action_space)
            reward = self._per_env("reward", reward, None)
            done = as_mask("done", self._per_env("done", done, None))
        timeouts: Any = self._timeouts(infos) if limits else False
        if type(infos) is dict:
            self._refuse_reset_rows(obs, next_obs, reward, done, infos)
        if self._n_envs > 1:
            terminated = done if timeouts is False else done & ~timeouts
            return Step(obs, action, reward, next_obs, terminated, timeouts)
        if isinstance(obs, dict):
            obs, next_obs = _first_row_in(obs), _first_row_in(next_obs)
        else:
            obs, next_obs = obs[0], next_obs[0]
        truncated = timeouts is not False and timeouts.item()
        return Step(
            obs, action[0], reward.item(), next_obs, done.item() and not truncated, truncated
        )

    def _shape_for(self, space: Space | None) -> tuple[int, ...]:
        return (self._n_envs, *(getattr(space, "shape", None) or ()))

    def _per_env(self, name: str, value: Any, space: Space | None) -> Any:
        """Give `[n_envs, ...]` arrays in the shape of `space`, which is None for one number."""
        if isinstance(space, spaces.Dict):
            if check_instance(name, value, Mapping).keys() != space.keys():
                raise invalid(name, f"the keys {list(space)}", str(list(value)))
            return {key: self._per_env(f"{name}.{key}", value[key], space[key]) for key in space}
        array, shape = as_array(name, value), self._shape_for(space)
        if array.shape == shape:
            return array
        # Samples have discrete values as columns and actions flat; one env needs no axis.
        forms = shape, (self._n_envs, int(np.prod(shape[1:])))
        if array.shape in forms or (1, *array.shape) in forms:
            return array.reshape(shape)
        return check_shape(name, array, shape, f"The first axis is for the {self._n_envs} envs.")

    def _timeouts(self, infos: Any) -> Any:
        """A mask of the envs that reached their time limit, or False if none did."""
        if type(infos) is not list and isinstance(infos, Mapping):
            flags = infos.get(_TIME_LIMIT)
            return flags is not None and as_mask("infos", self._per_env("infos", flags, None))
        try:
            if len(infos) == self._n_envs:
                for info in infos:
                    if info.get(_TIME_LIMIT):
                        flags = [np.asarray(info.get(_TIME_LIMIT) or 0).item() for info in infos]
                        return as_mask("infos", flags)
                return False
        except (AttributeError, TypeError):
            pass
        raise invalid("infos", f"a dict, or a list of {self._n_envs} dicts", describe(infos))

    def _refuse_reset_rows(
        self, obs: Any, next_obs: Any, reward: Any, done: Any, infos: dict[str, Any]
    ) -> None:
        """In Gymnasium's default mode, an env's row after its end is a reset and no transition.

        Such a row leaves from the final observation to another, with no reward and no end.
        """
        if self._unreset:
            ended, final = self._unreset
            starts, stops = _arrays_in(obs), _arrays_in(next_obs)
            for env in ended.tolist():
                goes_on = _same_row(env, final, starts) and not _same_row(env, starts, stops)
                if goes_on and reward[env] == 0 and not done[env]:
                    got = f"the reset of env {env}, which Gymnasium gives as a row after an end"
                    remedy = 'Make the envs with autoreset_mode="SameStep", or use `record`.'
                    raise invalid("add", "a transition", got, remedy)
            self._unreset = None
        if "final_obs" in infos or "final_info" in infos:
            return
        # CleanRL passes no truncations, but its RecordEpisodeStatistics marks every end.
        ends = infos.get("_episode", done)
        if np.count_nonzero(ends):
            self._unreset = np.flatnonzero(ends), [part.copy() for part in _arrays_in(next_obs)]

    def cut_short(self, ends: Any, terminated: Any) -> list[int]:
        """The envs that are not terminated, although a mask in `infos` says that they ended."""
        if type(ends) is not np.ndarray or ends.shape != (self._n_envs,):
            return []
        flags = terminated.tolist() if self._n_envs > 1 else [terminated]
        if ends.tolist() == flags:  # The usual case, and several times quicker.
            return []
        envs: list[int] = np.flatnonzero(np.greater(ends, flags)).tolist()
        return envs


def _shapes_in(obs: dict[str, Any]) -> dict[str, Any]:
    return {key: part.shape for key, part in obs.items()}


def _first_row_in(obs: dict[str, Any]) -> dict[str, Any]:
    return {key: part[0] for key, part in obs.items()}


def _arrays_in(obs: Any) -> list[Array]:
    parts = [obs[key] for key in sorted(obs)] if isinstance(obs, dict) else [obs]
    return [as_array("obs", part) for part in parts]


def _same_row(env: int, these: list[Array], those: list[Array]) -> bool:
    return all(np.array_equal(a[env], b[env]) for a, b in zip(these, those, strict=True))
