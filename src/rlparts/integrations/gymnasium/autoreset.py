"""Finding out when a vector env resets its envs, and what they showed last."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlparts.integrations.gymnasium.copies import copy_value
from rlparts.integrations.gymnasium.recorder import wrappers_of
from rlparts.validation import Array, as_mask, check_choice, invalid


def autoreset_mode(env: Any) -> AutoresetMode:
    """Give the mode of a vector env, unless its wrappers make that mode unsafe to record."""
    # ALE writes its mode into the base class's metadata, where other envs would seem to have it.
    metadata = {} if env.metadata is gym.vector.VectorEnv.metadata else env.metadata
    mode = getattr(env.unwrapped, "autoreset_mode", metadata.get("autoreset_mode"))
    names = [known.value for known in AutoresetMode]
    mode = AutoresetMode(check_choice("env.autoreset_mode", getattr(mode, "value", mode), names))
    for wrapper in wrappers_of(env) if mode is AutoresetMode.SAME_STEP else ():
        if has_own_step(wrapper) or isinstance(wrapper, gym.vector.VectorObservationWrapper):
            got = f"{type(wrapper).__name__}, which may change observations but not `final_obs`"
            remedy = "Put it outside `record`, wrap each env instead, or use NEXT_STEP."
            raise invalid("env", "wrappers that keep observations in SAME_STEP mode", got, remedy)
    return mode


def has_own_step(wrapper: Any) -> bool:
    """Gymnasium's wrappers step their env once, and keep its flags. Another may do anything."""
    return not type(wrapper).step.__module__.startswith("gymnasium.")


def reset_mask(options: dict[str, Any] | None, count: int) -> Array:
    """The envs that a reset with these options is for. Read it first, as the env will pop it."""
    return as_mask("reset_mask", (options or {}).get("reset_mask", np.ones(count)), (count,)).copy()


def final_observations(mode: AutoresetMode, info: Any) -> Any:
    """For a step at which an env ended: its final observations, or None if `obs` holds them."""
    same_step = mode is AutoresetMode.SAME_STEP
    if ("final_obs" in info) != same_step:
        got = f"a {type(info).__name__} {'without' if same_step else 'with'} it in {mode.name}"
        remedy = "Either the env's autoreset_mode is wrong, or a wrapper changes it or `info`."
        raise invalid("info", "`final_obs` in SAME_STEP mode and in no other", got, remedy)
    return info["final_obs"] if same_step else None


class ResetWatch:
    """Follows a vector env's own resets, under wrappers whose flags may say something else.

    Attributes:
        pending: The envs that have ended, and have not been reset since.
        restarted: The envs that were reset during the last `watching` block.
    """

    def __init__(self, base: Any) -> None:
        self._base = base
        self.pending = np.zeros(base.num_envs, bool)
        self.restarted = np.zeros(base.num_envs, bool)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note each `step` and `reset` that reaches the vector env inside the block."""
        base, step, reset = self._base, self._base.step, self._base.reset

        def noted_step(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            self.restarted |= self.pending
            self.pending = as_mask("terminated", result[2]) | as_mask("truncated", result[3])
            return result

        def noted_reset(**kwargs: Any) -> Any:
            mask = reset_mask(kwargs.get("options"), base.num_envs)
            self.restarted |= mask
            self.pending &= ~mask
            return reset(**kwargs)

        own = {name: vars(base)[name] for name in ("step", "reset") if name in vars(base)}
        self.restarted[:] = False
        try:
            vars(base).update(step=noted_step, reset=noted_reset)
            yield
        finally:
            del base.step, base.reset
            vars(base).update(own)


class FinalObsCopier(gym.Wrapper[Any, Any, Any, Any]):
    """Stands in for an env of a `SyncVectorEnv`, which resets it without copying `final_obs`."""

    def step(self, action: Any) -> Any:
        """Step the env, and copy the observation if it is the episode's last."""
        return _step_and_copy(self.env.step, action)


def _step_and_copy(step: Callable[[Any], Any], action: Any) -> Any:
    result = step(action)
    return (copy_value(result[0]), *result[1:]) if result[2] or result[3] else result


def copy_final_obs_in_workers(envs: gym.vector.AsyncVectorEnv) -> None:
    """Make each worker copy its final observations. It resets its env before it sends them."""
    envs.set_attr("_copy_final_obs_", _copy_final_obs_in_this_worker)
    if not all(envs.call("_copy_final_obs_")):
        expected = "workers that call their env `env`, as Gymnasium's do, in SAME_STEP mode"
        raise invalid("env", expected, "another `worker`", "Rename it, or use NEXT_STEP.")


def _copy_final_obs_in_this_worker() -> bool:
    # A worker calls an attribute of its env, but has no command that passes it the env itself.
    env: Any = sys._getframe(1).f_locals.get("env")
    if env is None:
        return False
    env.step = functools.partial(_step_and_copy, env.step)
    return True
