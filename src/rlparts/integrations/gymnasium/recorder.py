"""The recorder of a single env, and what it shares with those of vector envs."""

import contextlib
import copy
import inspect
import os
import traceback
import weakref
from collections.abc import Container, Iterable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rlparts import EpisodeBuffer, Step, nest
from rlparts.saving import older_formats
from rlparts.validation import State, as_array, check_count, describe, invalid
from rlparts.writers import Writer

Destination = EpisodeBuffer | Writer
Info = dict[str, Any]

UNFINISHED = "one after a call that has not finished"
_ENDED = "one after the episode ended"
_IMMUTABLE = int, float, str, np.number, np.bool_
_WORKER_MODULES = (
    "gymnasium.vector.async_vector_env",
    "stable_baselines3.common.vec_env.subproc_vec_env",
)
# By (id of a buffer, stream): the recorder that was last reset onto that stream.
_OWNERS = weakref.WeakValueDictionary[tuple[int, int], "Recorder"]()


class Recorder:
    """Owns an env's streams. It goes before a Gymnasium wrapper among a class's bases.

    `_fault` is empty while the observation that the next action answers is known, and otherwise
    says why it is not.
    """

    def __init__(self, env: Any, buffer: Destination, first_stream: int) -> None:
        super().__init__(env)  # type: ignore[call-arg]  # Gymnasium's wrapper comes next.
        if not isinstance(buffer, Destination):
            raise invalid("buffer", "an EpisodeBuffer, or a writer to one", describe(buffer))
        self._buffer = buffer
        self._first_stream = check_count("first_stream", first_stream, 0)
        self._fault = "one before the first `reset` of this wrapper"
        self._process = 0  # The id of the process that last called `reset`.
        self._set_up(env)
        # A vector env first builds one env in the caller's process, where an error shows best.
        # From a worker's constructor it would show as a broken pipe, so there it waits for `reset`.
        if _vector_env_caller() == "__init__":
            self._refuse_a_copied_buffer()

    def _set_up(self, env: Any) -> None:
        """Check `env`, and set the attributes that this kind of recorder adds."""

    def _refuse_a_copied_buffer(self) -> None:
        if isinstance(self._buffer, EpisodeBuffer):
            got = "an EpisodeBuffer, of which each worker would fill its own copy"
            remedy = "Record the vector env, or pass a writer of an Inbox."
            raise invalid("buffer", "a writer, in a worker of a vector env", got, remedy)

    def _begin_reset(self, env_ids: Iterable[int], flagged: Container[int] = ()) -> None:
        """End the episodes of these envs, and take their streams from any other recorder.

        The last stored step of each `flagged` env has ended its episode already.
        """
        if self._process != os.getpid() and _vector_env_caller():
            self._refuse_a_copied_buffer()
        self._process = os.getpid()
        self._fault = UNFINISHED
        stores_flags = type(self._buffer).append is EpisodeBuffer.append
        for env_id in env_ids:
            stream = self._first_stream + env_id
            # `end_episode` makes the buffer link its steps now, and not in bulk at the next read.
            if not (stores_flags and env_id in flagged):
                self._buffer.end_episode(stream)
            key = id(self._buffer), stream
            owner = _OWNERS.setdefault(key, self)
            if owner is not self:
                owner._fault = f"one after another env took stream {stream} (see `first_stream`)"
                _OWNERS[key] = self

    def _end_episodes(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            self._buffer.end_episode(self._first_stream + env_id)

    def _no_episode(self, call: str) -> Exception:
        return invalid(call, "a call in an open episode", self._fault, "Call `reset` first.")

    def close(self, **options: Any) -> None:
        """Close the env. End a writer's episodes and flush it, as only its own process can."""
        super().close(**options)  # type: ignore[misc]
        if isinstance(self._buffer, Writer) and self._process == os.getpid():
            with contextlib.suppress(RuntimeError):  # The buffer was closed first.
                for (_, stream), owner in list(_OWNERS.items()):
                    if owner is self:
                        self._buffer.end_episode(stream)
                self._buffer.flush()

    def __setstate__(self, state: State) -> None:
        state, is_whole = older_formats.recorder(state)
        if not is_whole:
            Recorder.__init__(self, state["env"], state["_buffer"], state["_first_stream"])
        vars(self).update(state)


class SingleRecorder(Recorder, gym.Wrapper[Any, Any, Any, Any]):
    """What `record` returns for a single env."""

    def _set_up(self, env: Any) -> None:
        self._resetters = [w for w in wrappers_of(env) if isinstance(w, gym.wrappers.Autoreset)]

    @property
    def spec(self) -> gym.envs.registration.EnvSpec | None:  # type: ignore[override]
        """The wrapped env's. An env made from it, as for evaluation, records nothing."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the env, and end its open episode with no flag."""
        self._begin_reset([0], flagged=[0] if self._fault == _ENDED else ())
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = copy_value(obs)
        self._restarting = False  # Whether the next step will be an automatic reset.
        self._fault = ""
        return obs, info

    def step(
        self, action: Any, *, extras: Any = None
    ) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        """Step the env, and store that step unless it was an automatic reset.

        Args:
            action: As the env takes it.
            extras: Anything to store with this step, such as a log-probability.

        Returns:
            What the env returns.

        Raises:
            ValidationError: No episode is open, or the buffer refuses the step.
        """
        if self._fault:
            raise self._no_episode("step")
        kept_action = action if type(action) is int else copy_value(action)
        if extras is not None:
            extras = copy_value(extras)
        self._fault = UNFINISHED
        result = self.env.step(action)
        next_obs, reward, terminated, truncated, _ = result
        next_obs = copy_value(next_obs)
        step = Step(self._obs, kept_action, reward, next_obs, terminated, truncated, extras)
        self._obs = next_obs
        restarted = self._restarting
        if self._resetters:
            self._restarting = any(wrapper.autoreset for wrapper in self._resetters)
        try:
            if restarted:
                self._end_episodes([0])
            else:
                self._buffer.append(step, stream=self._first_stream)
        except BaseException:  # Nothing may link across the gap.
            self._end_episodes([0])
            raise
        finally:
            self._fault = _ENDED if (terminated or truncated) and not self._restarting else ""
        return result


def copy_value(value: Any) -> Any:
    """Copy what an env takes or returns, since envs and callers both write into their arrays."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    if hasattr(value, "detach"):  # `deepcopy` refuses a tensor that has a graph.
        return as_array("tensor", value).copy()
    if type(value) is dict:  # The usual container, several times quicker than below.
        return {key: copy_value(part) for key, part in value.items()}
    if isinstance(value, (dict, list, tuple)) and nest.container_kind(value) is type(value):
        keys = nest.keys_of(value)
        return nest.pack(type(value), keys, list(map(copy_value, nest.values_of(value, keys))))
    return copy.deepcopy(value)


def wrappers_of(env: Any) -> list[Any]:
    """Return the wrappers of a single or a vector env, from the outermost in."""
    return [env, *wrappers_of(env.env)] if env is not env.unwrapped and hasattr(env, "env") else []


def _vector_env_caller() -> str | None:
    """Return the nearest calling function of a vector env that has worker processes, if any."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in _WORKER_MODULES:
            return frame.f_code.co_name
    return None
