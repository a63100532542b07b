"""Recording a vector env whose envs all step together."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlparts.episodes.step import Step
from rlparts.integrations.gymnasium import autoreset
from rlparts.integrations.gymnasium.copies import copy_batch, copy_rows, copy_value, take_rows
from rlparts.integrations.gymnasium.recorder import UNFINISHED, Destination, Recorder, wrappers_of
from rlparts.nest import map_leaves
from rlparts.validation import Array, as_array, as_mask, invalid

VectorEnv = gym.vector.VectorEnv[Any, Any, Any]
Result = tuple[Any, Any, Any, Any, dict[str, Any]]


class BatchRecorder(Recorder, gym.vector.VectorWrapper):
    """What `record` gives for any vector env."""

    def __init__(self, env: VectorEnv, buffer: Destination, first_stream: int) -> None:
        super().__init__(env, buffer, first_stream)
        self._base: Any = env.unwrapped
        self._mode = autoreset.autoreset_mode(env)
        self._flags_may_differ = any(map(autoreset.has_own_step, wrappers_of(env)))

    def step(self, actions: Any, *, extras: Any = None) -> Result:
        """Step the envs, and store each row that is not an automatic reset.

        Args:
            actions: As the env takes them.
            extras: Anything to store with these steps. Each field has one row for each action.

        Returns:
            What the env returns.

        Raises:
            ValidationError: An episode is not open, a row's true next observation is not known, or
                the buffer refuses the steps.
        """
        raise NotImplementedError

    def _store(self, steps: Step, env_ids: Array | None) -> None:
        """Append one step for each of `env_ids`, or for each env in order."""
        try:
            if env_ids is None:
                self._buffer.append_batch(steps)
            elif len(env_ids):
                first = self._first_stream
                self._buffer.append_batch(steps, env_ids + first if first else env_ids)
        except BaseException:  # Nothing may link across the gap.
            self._end_episodes(range(self.num_envs) if env_ids is None else env_ids.tolist())
            raise
        finally:
            self._fault = ""


class VectorRecorder(BatchRecorder):
    """`_waiting` marks the envs that have ended and await a reset. It is None if none does."""

    def __init__(self, env: VectorEnv, buffer: Destination, first_stream: int) -> None:
        super().__init__(env, buffer, first_stream)
        self._one_obs, self._one_action = env.single_observation_space, env.single_action_space
        self._obs: Any = None
        self._waiting: Array | None = None
        self._all_ids = np.arange(env.num_envs) if first_stream else None
        self._watch = autoreset.ResetWatch(self._base) if self._flags_may_differ else None
        self._flagged = np.zeros(env.num_envs, bool)  # By the wrappers, at the last watched step.
        same_step = self._mode is AutoresetMode.SAME_STEP
        is_sync = isinstance(self._base, gym.vector.SyncVectorEnv)
        self._looks_inside = self._flags_may_differ or (same_step and is_sync)
        self._copiers: tuple[list[Any], list[autoreset.FinalObsCopier]] = [], []
        if same_step and isinstance(self._base, gym.vector.AsyncVectorEnv):
            autoreset.copy_final_obs_in_workers(self._base)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those of `options["reset_mask"]`, and end their open episodes."""
        mask = autoreset.reset_mask(options, self.num_envs)
        self._check_reset(mask)
        sure = not (self._fault or self._flags_may_differ)
        flagged = np.flatnonzero(self._waiting_mask() & sure).tolist()
        self._begin_reset(np.flatnonzero(mask).tolist(), set(flagged))
        with self._watch.watching() if self._watch else contextlib.nullcontext():
            obs, info = self.env.reset(seed=seed, options=options)
        self._obs = copy_batch("obs", self._one_obs, obs)
        self._waiting = _unless_empty(self._waiting_mask() & ~mask)
        self._flagged &= ~mask
        self._fault = ""
        return obs, info

    def _waiting_mask(self) -> Array:
        return np.zeros(self.num_envs, bool) if self._waiting is None else self._waiting

    def _check_reset(self, mask: Array) -> None:
        """Refuse a reset that leaves it unknown whether an env's next row is a transition."""
        base, pending = self._base, self._waiting_mask() & (self._mode is AutoresetMode.NEXT_STEP)
        if self._fault and not mask.all():
            raise invalid("reset", "a reset of all envs", f"a partial {self._fault}")
        if not getattr(base, "shared_memory", True) and (pending & mask).any():
            remedy = "With shared_memory=False it would reset again. Use another autoreset mode."
            raise invalid("reset", "envs in open episodes", "one that just ended", remedy)
        if not hasattr(base, "env_fns") and (pending & ~mask).any():
            remedy = f"{type(base).__name__} may ignore the mask, and reset them too."
            raise invalid("reset_mask", "every env that just ended", str(mask), remedy)

    def step(self, actions: Any, *, extras: Any = None) -> Result:
        """See `BatchRecorder.step`."""
        if self._fault:
            raise self._no_episode()
        kept_actions = copy_batch("actions", self._one_action, actions)
        if extras is not None:
            extras = copy_rows("extras", extras, self.num_envs)
        restarted = self._waiting
        if restarted is not None and self._mode is AutoresetMode.DISABLED:
            got, remedy = f"ended envs {np.flatnonzero(restarted)}", "Reset them by `reset_mask`."
            raise invalid("step", "open episodes, as autoreset is disabled", got, remedy)

        self._fault = UNFINISHED
        result = self._step_env(actions) if self._looks_inside else self.env.step(actions)
        obs, reward, terminated, truncated, info = result
        next_obs = obs = copy_batch("obs", self._one_obs, obs)
        if not (type(reward) is type(terminated) is type(truncated) is np.ndarray):
            reward = as_array("reward", reward)
            terminated, truncated = (
                as_mask("terminated", terminated),
                as_mask("truncated", truncated),
            )
        ended, waiting = np.logical_or(terminated, truncated), None
        (ended_ids,) = ended.nonzero()
        if len(ended_ids):
            final_obs = autoreset.final_observations(self._mode, info)
            if final_obs is None:
                waiting = ended
            else:
                next_obs = self._with_final_obs(obs, final_obs, ended_ids.tolist())
        if self._watch:
            restarted, waiting = self._true_resets(self._watch, ended)

        fields = self._obs, kept_actions, reward, next_obs, terminated, truncated, extras
        self._obs, self._waiting = obs, waiting
        if restarted is None:
            self._store(Step._make(fields), self._all_ids)
        else:
            (rows,) = (~restarted).nonzero()
            taken = [
                f.take(rows, 0) if type(f) is np.ndarray else take_rows(f, rows) for f in fields
            ]
            self._store(Step._make(taken), rows)
        return result

    def _step_env(self, actions: Any) -> Result:
        """Step with a watch on the resets, or else with copies of the final observations."""
        if self._watch:
            with self._watch.watching():
                return self.env.step(actions)
        envs = self._base.envs
        if envs != self._copiers[0]:
            self._copiers = list(envs), list(map(autoreset.FinalObsCopier, envs))
        try:
            self._base.envs = self._copiers[1]
            return self.env.step(actions)
        finally:
            self._base.envs = envs

    def _with_final_obs(self, obs: Any, final_obs: Any, ended_ids: list[int]) -> Any:
        """Give a copy of `obs` in which the ended envs show their last observation."""
        next_obs = copy_value(obs)
        for row in ended_ids:
            if type(next_obs) is np.ndarray:
                next_obs[row] = final_obs[row]
            else:
                map_leaves(
                    lambda _, f, value, at=row: f.__setitem__(at, value), next_obs, final_obs[row]
                )
        return next_obs

    def _true_resets(
        self, watch: autoreset.ResetWatch, flagged: Array
    ) -> tuple[Array, Array | None]:
        """Give the rows that are resets, and the envs that have ended, whatever the flags say."""
        expected = self._waiting_mask() | self._flagged
        if (hidden := watch.restarted & ~expected).any():
            got = f"one that reset envs {np.flatnonzero(hidden)} within a step of theirs"
            remedy = "Their final observations are lost. Wrap each env instead."
            raise invalid("env", "vector wrappers that reset only after an end", got, remedy)
        self._end_episodes(np.flatnonzero(watch.restarted).tolist())
        self._flagged = flagged
        waits = flagged & (self._mode is AutoresetMode.DISABLED)
        return watch.restarted, _unless_empty(watch.pending | waits)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_ended" in state:  # As version 0.1 kept it.
            state["_waiting"] = _unless_empty(state.pop("_ended"))
        super().__setstate__(state)


def _unless_empty(mask: Array) -> Array | None:
    return mask if mask.any() else None
