"""What a caller gives the buffer, in the terms of an `EpisodeBuffer`.

That is the arguments of its constructor, those of `add`, and the model itself. A model passes on
neither its gamma nor its resets, so it is looked up among the calling frames.
"""

import math
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from rlparts import Frames, Step, Uniform
from rlparts.episodes.frames import each_of, to_frames
from rlparts.nest import join, leaves
from rlparts.validation import (
    as_array,
    as_mask,
    check_instance,
    check_shape,
    describe,
    invalid,
)

_ARGUMENTS = "obs", "next_obs", "action", "reward", "done"
_BOOL = np.dtype(bool)
_TIME_LIMIT = "TimeLimit.truncated"


# The calling model


def _locals_in(function: str) -> Iterator[Mapping[str, Any]]:
    """Yield the variables of each call of this name that is under way, from the innermost out."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function:
            yield frame.f_locals


def model_in(method: str) -> OffPolicyAlgorithm | None:
    """Return the model whose method of this name is under way, whichever class defines it."""
    for names in _locals_in(method):
        if isinstance(names.get("self"), OffPolicyAlgorithm):
            return names["self"]  # type: ignore[no-any-return]
    return None


def model_that_adds(frame: FrameType | None) -> OffPolicyAlgorithm | None:
    """Return the model that called `add`, given that caller's frame. It is quick."""
    while frame and frame.f_code.co_name == "add":
        frame = frame.f_back
    if frame and frame.f_code.co_name == "_store_transition":
        model = frame.f_locals.get("self")
        return model if isinstance(model, OffPolicyAlgorithm) else None
    return None


def comes_from_a_file(model: OffPolicyAlgorithm, setting: str) -> bool:
    """Return whether `load` is building this model, and its caller did not replace this setting."""
    for names in _locals_in("load"):
        if names.get("model") is model:
            return setting not in {*names.get("kwargs", ()), *(names.get("custom_objects") or ())}
    return False


# The arguments of the constructor


def check_subclass(name: str, kind: object, base: type) -> None:
    """Accept `base` or a class derived from it."""
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise invalid(name, f"{base.__name__} or a subclass of it", repr(kind))


def global_seed() -> int:
    """Draw a seed from NumPy's global generator, which is the one that a model's `seed` sets."""
    return int(np.random.randint(2**62, dtype=np.int64))


def complete_options(
    options: dict[str, Any],
    obs_space: Space[Any],
    action_dtype: Any,
    model: OffPolicyAlgorithm | None,
) -> None:
    """Check the keywords for the `EpisodeBuffer`, and add the stock buffer's defaults to them."""
    parts: Any = obs_space.spaces if isinstance(obs_space, spaces.Dict) else {None: obs_space}
    for frames in each_of(to_frames(options.get("frames"))):
        _check_frames(frames, parts)
    # A saved model's directory may have been another machine's, or another job's.
    folder = options.get("scratch_dir")
    saved = model and comes_from_a_file(model, "replay_buffer_kwargs")
    if saved and folder and not os.path.isdir(os.path.expanduser(folder)):
        del options["scratch_dir"]
    if options.get("seed") is None:
        options["seed"] = global_seed()
    if options.get("sampler") is None:
        options["sampler"] = Uniform(replace=True)
    options["spec"] = _spec(options.get("spec"), parts, action_dtype)


def _spec(given: Any, parts: dict[Any, Space[Any]], action_dtype: Any) -> dict[str, Any]:
    """Pin the stock buffer's dtypes, wherever `given` does not say how a field is kept."""
    given = {} if given is None else check_instance("spec", given, Mapping)
    own = leaves(given, lambda _, part: dict if isinstance(part, Mapping) else None)
    pins = {"action": action_dtype, "reward": np.dtype(np.float32)}
    for key, part in parts.items():
        pins["obs" if key is None else join("obs", key)] = part.dtype
    taken = tuple(f"{path.removeprefix('next_')}." for path in own)
    return {path: pin for path, pin in pins.items() if not f"{path}.".startswith(taken)} | own


def _check_frames(frames: Frames, parts: dict[Any, Any]) -> None:
    """Refuse an image's height or width as the axis, which would take many times the memory."""
    if frames.key not in parts:
        raise invalid("frames", f"a key among {list(parts)}", repr(frames.key))
    space = parts[frames.key]
    if frames.stack > 1 and is_image_space(space):
        shape, axis = space.shape, frames.axis or 0
        channels = min(shape)
        channels_fit = shape.count(channels) == 1 and channels % frames.stack == 0
        if channels_fit and shape[axis % 3] > channels:
            expected = f"axis={np.argmin(shape)}, as images arrive in shape {shape}"
            remedy = "Stable-Baselines3 moves an image's channels to the front."
            raise invalid("frames", expected, f"axis={axis}", remedy)


# The arguments of `add`


class StepReader:
    """Checks one call of `add` after another, for `n_envs` envs with these spaces."""

    def __init__(self, obs_space: Space[Any], action_space: Space[Any], n_envs: int) -> None:
        self._n_envs = n_envs
        obs, each = self._shape_for(obs_space), (n_envs,)
        self._shapes = obs, obs, self._shape_for(action_space), each, each
        # By env, the last `next_obs` of those that ended at the last call with no sign of a reset.
        self.final_obs: dict[int, list[Any]] = {}

    def _shape_for(self, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._shape_for(part) for key, part in space.items()}
        return (self._n_envs, *space.shape)

    def read(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Any,
        handle_timeouts: bool,
    ) -> Step:
        """Return a `Step` of `[n_envs, ...]` fields, or for one env the step itself.

        With `handle_timeouts`, an end at a time limit is `truncated`. All others are `terminated`.
        It refuses a row that is an automatic reset, and keeps `final_obs` to tell the next one.
        """
        try:  # A model's arrays need no reshaping, and one comparison shows that.
            if isinstance(obs, dict):
                before, after = _shapes_in(obs), _shapes_in(next_obs)
            else:
                before, after = obs.shape, next_obs.shape
            shapes = before, after, action.shape, reward.shape, done.shape
            ready = shapes == self._shapes and done.dtype is _BOOL
        except AttributeError:
            ready = False
        if not ready:
            given = obs, next_obs, action, reward, done
            obs, next_obs, action, reward, done = map(_in_shape, _ARGUMENTS, given, self._shapes)
            done = as_mask("done", done)
        timeouts: Any = self._timeouts(infos) if handle_timeouts else False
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
        terminated = done.item() and not truncated
        return Step(obs, action[0], reward.item(), next_obs, terminated, truncated)

    def _timeouts(self, infos: Any) -> Any:
        """Return a mask of the envs that reached their time limit, or False if none did."""
        if type(infos) is not list and isinstance(infos, Mapping):
            flags = infos.get(_TIME_LIMIT)
            if flags is None:
                return False
            return as_mask("infos", _in_shape("infos", flags, (self._n_envs,)))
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
        if self.final_obs:
            for env, final in self.final_obs.items():
                is_blank = reward[env] == 0 and not done[env]
                if is_blank and _values(obs, env) == final and _values(next_obs, env) != final:
                    got = f"the reset of env {env}, which Gymnasium gives as a row after an end"
                    remedy = 'Make the envs with autoreset_mode="SameStep", or use `record`.'
                    raise invalid("add", "a transition", got, remedy)
            self.final_obs = {}
        if "final_obs" in infos or "final_info" in infos:
            return
        # CleanRL passes no truncations, but its RecordEpisodeStatistics marks every end.
        ends = infos.get("_episode", done)
        if np.count_nonzero(ends):
            self.final_obs = {env: _values(next_obs, env) for env in np.flatnonzero(ends).tolist()}

    def cut_short(self, infos: dict[str, Any], terminated: Any) -> Any:
        """Return the envs that are not terminated, although a mask in `infos` says they ended."""
        ends: Any = infos.get("_final_info", infos.get("_episode"))
        if getattr(ends, "shape", None) != (self._n_envs,):
            return []
        return np.logical_and(ends, np.logical_not(terminated)).nonzero()[0].tolist()


def _in_shape(name: str, value: Any, shape: Any) -> Any:
    """Return an array of this `[n_envs, ...]` shape, or a dict of them for a dict of shapes."""
    if isinstance(shape, dict):
        if check_instance(name, value, Mapping).keys() != shape.keys():
            raise invalid(name, f"the keys {list(shape)}", str(list(value)))
        return {key: _in_shape(f"{name}.{key}", value[key], shape[key]) for key in shape}
    array = as_array(name, value)
    # Samples have discrete values as columns and actions flat; one env needs no axis.
    forms = shape, (shape[0], math.prod(shape[1:]))
    if array.shape in forms or (1, *array.shape) in forms:
        return array.reshape(shape)
    return check_shape(name, array, shape, f"The first axis is for the {shape[0]} envs.")


def _shapes_in(obs: dict[str, Any]) -> dict[str, Any]:
    return {key: part.shape for key, part in obs.items()}


def _first_row_in(obs: dict[str, Any]) -> dict[str, Any]:
    return {key: part[0] for key, part in obs.items()}


def _values(obs: Any, env: int) -> Any:
    """Return a copy of one env's observation that `==` can compare."""
    if isinstance(obs, dict):
        return {key: part[env].tolist() for key, part in obs.items()}
    return obs[env].tolist()
