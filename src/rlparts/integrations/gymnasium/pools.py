"""Recording the native vector envs of ALE and envpool, which answer for some envs at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlparts.episodes.step import Step
from rlparts.integrations.gymnasium.autoreset import reset_mask
from rlparts.integrations.gymnasium.copies import copy_rows, take_rows
from rlparts.integrations.gymnasium.recorder import UNFINISHED, Destination
from rlparts.integrations.gymnasium.vector import BatchRecorder, Result, VectorEnv
from rlparts.nest import Node, batch_kind
from rlparts.validation import Array, as_array, as_integers, check_instance, describe, invalid


class _RowsByEnv:
    """Keeps the latest row of a nested batch for each env."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = name, count
        self._root: Node | None = None
        self._fields: dict[str, Array] = {}

    def put(self, env_ids: Array, batch: Any) -> None:
        root = self._root or Node.of(batch, batch_kind, self._name)
        if batch is not None or root.kind is not NoneType:
            root.map(partial(self._put_field, env_ids), batch)
        self._root = root

    def _put_field(self, env_ids: Array, path: str, rows: Any) -> None:
        rows = np.fromiter(rows, object) if isinstance(rows, list) else rows
        field = self._fields.get(path)
        if field is None:
            field = np.zeros((self._count, *rows.shape[1:]), rows.dtype)
        elif field.shape[1:] != rows.shape[1:]:
            raise invalid(path, f"rows of shape {field.shape[1:]}, as before", describe(rows))
        elif field.dtype != rows.dtype:
            field = field.astype(np.promote_types(field.dtype, rows.dtype), copy=False)
        field[env_ids] = rows
        self._fields[path] = field

    def take(self, env_ids: Array) -> Any:
        if not self._fields:
            return None

        def take_field(path: str) -> Any:
            rows = self._fields[path].take(env_ids, 0)
            return list(rows) if rows.dtype.hasobject else rows

        return self._root and self._root.build(take_field)


class PoolRecorder(BatchRecorder):
    """A pool says in `info["env_id"]` whose rows it gives, and tells resets by a clock.

    An env is busy from a `send` or a reset until its row comes back.
    """

    def __init__(self, env: VectorEnv, buffer: Destination, first_stream: int) -> None:
        super().__init__(env, buffer, first_stream)
        count = env.num_envs
        self._obs, self._actions, self._extras = (
            _RowsByEnv(name, count) for name in ("obs", "actions", "extras")
        )
        self._clocks = np.zeros(count, np.int64)
        self._busy, self._acted = np.zeros(count, bool), np.zeros(count, bool)

    def _clock(self, info: dict[str, Any]) -> Array:
        """Give a number for each row, from which `_sort_rows` can tell a reset."""
        raise NotImplementedError

    def _sort_rows(self, before: Array, now: Array, obs: Any, info: Any) -> tuple[Array, Any]:
        """Give a mask of the rows that are transitions, and every row's `next_obs`."""
        raise NotImplementedError

    def _begin_pool_reset(self, env_ids: Array) -> None:
        if self._busy.any():
            remedy = "Their results would pass for the reset's. Call `recv`, or make a new env."
            raise invalid("reset", "no steps in flight", "some (`send` or `batch_size`)", remedy)
        if self._fault and len(env_ids) < self.num_envs:
            raise invalid("reset", "a reset of all envs", f"a partial {self._fault}")
        self._begin_reset(env_ids.tolist())
        self._acted[:] = False

    def _finish_reset(self, env_ids: Array, obs: Any, info: Any) -> None:
        self._busy[env_ids] = True
        self._note_rows(_env_ids_in(info), obs, self._clock(info))
        self._fault = ""

    def _note_rows(self, env_ids: Array, obs: Any, clocks: Array) -> None:
        self._obs.put(env_ids, _as_arrays(obs))
        self._clocks[env_ids] = clocks
        self._busy[env_ids] = self._acted[env_ids] = False

    def _send(self, call: Callable[[], Any], env_ids: Array, actions: Any, extras: Any) -> Any:
        if self._fault:
            raise self._no_episode()
        if np.count_nonzero(self._busy[env_ids]):
            raise invalid("step", "envs that wait for an action", UNFINISHED, "Call `recv` first.")
        self._actions.put(env_ids, copy_rows("actions", actions, len(env_ids)))
        self._extras.put(env_ids, copy_rows("extras", extras, len(env_ids)))
        self._fault = UNFINISHED
        result = call()
        self._busy[env_ids] = self._acted[env_ids] = True
        self._fault = ""
        return result

    def recv(self) -> Result:
        """Give the next rows that are ready, and store those that are transitions.

        Raises:
            ValidationError: Too few envs are at work, so that the call would never return.
        """
        if self._fault:
            raise self._no_episode("recv")
        self._check_recv(int(np.count_nonzero(self._busy)))
        self._fault = UNFINISHED
        return self._receive(self.env.recv())  # type: ignore[attr-defined]

    def _check_recv(self, busy: int) -> None:
        raise NotImplementedError

    def _receive(self, result: Result) -> Result:
        self._fault = UNFINISHED
        obs, rewards, terminated, truncated, info = result
        env_ids, clocks = _env_ids_in(info), self._clock(info)
        real, next_obs = self._sort_rows(self._clocks[env_ids], clocks, obs, info)
        real &= self._acted[env_ids]
        outcome, stepped = [rewards, next_obs, terminated, truncated], env_ids
        (rows,) = real.nonzero()
        if len(rows) < len(real):
            outcome, stepped = (
                [take_rows(_as_arrays(part), rows) for part in outcome],
                env_ids[rows],
            )
            if self._flags_may_differ:
                self._end_episodes(env_ids[~real].tolist())
        asked = self._obs.take(stepped), self._actions.take(stepped)
        steps = Step._make([*asked, *outcome, self._extras.take(stepped)])
        self._note_rows(env_ids, obs, clocks)
        self._store(steps, stepped)
        return result


class AtariRecorder(PoolRecorder):
    """ALE can terminate with no reset, so its clock is the frame at which a game began.

    Actions go to the envs of the last answer.
    """

    def __init__(self, env: VectorEnv, buffer: Destination, first_stream: int) -> None:
        super().__init__(env, buffer, first_stream)
        self._shown: Array = np.arange(0)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those of `options["reset_mask"]`, and end their open episodes."""
        env_ids = np.flatnonzero(reset_mask(options, self.num_envs))
        self._begin_pool_reset(env_ids)
        obs, info = self.env.reset(seed=seed, options=options)
        self._finish_reset(env_ids, obs, info)
        return obs, info

    def step(self, actions: Any, *, extras: Any = None) -> Result:
        """`send`, then `recv`."""
        call = partial(self.env.step, actions)
        return self._receive(self._send(call, self._shown, actions, extras))

    def send(self, actions: Any, *, extras: Any = None) -> None:
        """Start a step of the envs of the last answer. `extras` has one row for each action."""
        call = partial(self.env.send, actions)  # type: ignore[attr-defined]
        self._send(call, self._shown, actions, extras)

    def _note_rows(self, env_ids: Array, obs: Any, clocks: Array) -> None:
        super()._note_rows(env_ids, obs, clocks)
        self._shown = env_ids

    def _check_recv(self, busy: int) -> None:
        if not self._busy[self._shown].any():
            raise invalid("recv", "a call after `send`", "one with nothing sent")

    def _clock(self, info: dict[str, Any]) -> Array:
        return as_array("info", info["frame_number"] - info["episode_frame_number"])

    def _sort_rows(self, before: Array, now: Array, obs: Any, info: Any) -> tuple[Array, Any]:
        restarted = now != before
        if self._mode is AutoresetMode.NEXT_STEP:
            return ~restarted, obs
        # At a lost life `final_obs` is there too, but holds whatever was in memory.
        if restarted.any() and "final_obs" in info:
            obs = as_array("obs", obs).copy()
            obs[restarted] = as_array("final_obs", info["final_obs"])[restarted]
        return np.ones(len(now), bool), obs


class EnvpoolRecorder(PoolRecorder):
    """envpool's clock is `elapsed_step`, which no reset advances, even that after a lost life."""

    def __init__(self, env: VectorEnv, buffer: Destination, first_stream: int) -> None:
        super().__init__(env, buffer, first_stream)
        config = self._base.config
        if config["max_num_players"] > 1:
            raise invalid(
                "env", "one player an env", f"max_num_players={config['max_num_players']}"
            )
        self._all_ids = np.arange(env.num_envs)
        # The rows in each answer, or None if each answer is to the last call.
        self._batch_size = config["batch_size"] if self._base.is_async else None

    def reset(
        self, env_id: Any = None, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those of `env_id` or of `options["reset_mask"]`."""
        masked = np.flatnonzero(reset_mask(options, self.num_envs))
        env_ids = masked if env_id is None else self._check_ids(env_id)
        self._check_recv(len(env_ids))
        self._begin_pool_reset(env_ids)
        which = () if env_id is None else (env_ids.astype(np.int32),)
        obs, info = self.env.reset(*which, seed=seed, options=options)
        self._finish_reset(env_ids, obs, info)
        return obs, info

    def async_reset(self) -> None:
        """Start a reset of all envs. `recv` gives their first observations."""
        call = self.env.async_reset  # type: ignore[attr-defined]
        self._begin_pool_reset(self._all_ids)
        call()
        self._busy[:] = True
        self._fault = ""

    def step(self, actions: Any, env_id: Any = None, *, extras: Any = None) -> Result:
        """`send`, then `recv`."""
        return self._receive(self._send_to(self.env.step, actions, env_id, extras, waits=True))

    def send(self, actions: Any, env_id: Any = None, *, extras: Any = None) -> None:
        """Start a step of the envs of `env_id`, or of all. `extras` has one row for each action.

        Raises:
            ValidationError: One of the envs is still at work, or `env_id` is missing although
                `batch_size` is less than `num_envs`.
        """
        self._send_to(self.env.send, actions, env_id, extras, waits=False)  # type: ignore[attr-defined]

    def _send_to(
        self, call: Callable[..., Any], actions: Any, env_id: Any, extras: Any, waits: bool
    ) -> Any:
        given = actions
        if isinstance(actions, Mapping) and "env_id" in actions:
            env_id = actions["env_id"] if env_id is None else env_id
            actions = {key: part for key, part in actions.items() if key != "env_id"}
        if env_id is None and self._batch_size and self._busy.any():
            raise invalid("env_id", "the ids of the last answer", "None", "Pass info['env_id'].")
        env_ids = self._all_ids if env_id is None else self._check_ids(env_id)
        busy = int(np.count_nonzero(self._busy))
        if busy and not self._batch_size:  # The two answers would overwrite each other.
            raise invalid("step", "no steps in flight", UNFINISHED, "Call `recv` first.")
        if waits:
            self._check_recv(busy + len(env_ids))
        which = () if env_id is None else (env_ids,)
        return self._send(partial(call, given, *which), env_ids, actions, extras)

    def _check_ids(self, env_id: Any) -> Array:
        env_ids = as_integers("env_id", env_id)
        ids = env_ids.tolist()
        if not ids or len(set(ids)) < len(ids) or min(ids) < 0 or max(ids) >= self.num_envs:
            raise invalid("env_id", f"different ids from 0 to {self.num_envs - 1}", str(env_ids))
        return env_ids

    def _check_recv(self, busy: int) -> None:
        if busy < (needed := self._batch_size or 1):
            got = str(busy) if busy else "a call with nothing sent"
            raise invalid("recv", f"at least {needed} envs at work", got, "It would wait for ever.")

    def _clock(self, info: dict[str, Any]) -> Array:
        return as_array("info", info["elapsed_step"])

    def _sort_rows(self, before: Array, now: Array, obs: Any, info: Any) -> tuple[Array, Any]:
        return now > before, obs


def _env_ids_in(info: Any) -> Array:
    return as_array("env_id", check_instance("info", info, dict)["env_id"]).astype(np.int64)


def _as_arrays(batch: Any) -> Any:
    """A wrapper may have turned a pool's arrays into tensors."""
    if type(batch) is np.ndarray:
        return batch
    return Node.of(batch, batch_kind).map(as_array, batch)
