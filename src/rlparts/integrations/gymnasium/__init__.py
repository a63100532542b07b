"""`record`: wrap a Gymnasium env so that its transitions go into an `EpisodeBuffer`."""

from typing import Any, overload

from rlparts.saving import older_formats
from rlparts.validation import check_instance, import_extra

import_extra("gymnasium", "gymnasium")
# ruff: noqa: E402
import gymnasium as gym

from rlparts.integrations.gymnasium import vector
from rlparts.integrations.gymnasium.recorder import Destination, SingleRecorder

__all__ = ["record"]

older_formats.map_moved_modules(__name__)
_SingleRecorder, _VectorRecorder = SingleRecorder, vector.VectorRecorder  # As format 1 names them.


@overload
def record(
    env: vector.VectorEnv, buffer: Destination, *, first_stream: int = 0
) -> vector.BatchRecorder: ...
@overload
def record(
    env: gym.Env[Any, Any], buffer: Destination, *, first_stream: int = 0
) -> SingleRecorder: ...
def record(env: Any, buffer: Destination, *, first_stream: int = 0) -> Any:
    """Wrap an env, so that stepping it appends each real transition to `buffer` as a `Step`.

    Each step has its true final observation, and resets never become rows. The wrapper's `step`
    also takes `extras=`, which is stored with that step.

    Args:
        env: A single or a vector env, those of ALE and envpool included.
        buffer: An `EpisodeBuffer`, or a writer that feeds one from another process. An overridden
            `append(step, stream)` sees every step.
        first_stream: The stream of a single env. Env i of a vector env uses `first_stream + i`.

    Returns:
        A `gymnasium.Wrapper` or `VectorWrapper`, whose calls return what `env` returns.

    Raises:
        ValidationError: An argument is of the wrong kind, the env's resets cannot be told from its
            transitions, or the rows would go into a worker's own copy of `buffer`.
    """
    if not isinstance(env, gym.vector.VectorEnv):
        return SingleRecorder(check_instance("env", env, gym.Env), buffer, first_stream)
    if hasattr(env.unwrapped, "ale"):
        return vector.AtariRecorder(env, buffer, first_stream)
    if hasattr(env.unwrapped, "all_env_ids"):
        return vector.EnvpoolRecorder(env, buffer, first_stream)
    return vector.VectorRecorder(env, buffer, first_stream)
