"""The recorders of vector envs.

In Gymnasium's vector envs, all envs step together. Those of ALE and envpool are pools, which answer
for some of their envs at a time.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import attrs
import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlparts import Step
from rlparts.integrations.gymnasium.recorder import (
    UNFINISHED,
    Info,
    Recorder,
    copy_value,
    wrappers_of,
)
from rlparts.nest import Node, batch_kind, map_leaves
from rlparts.validation import (
    Array,
    State,
    as_array,
    as_integers,
    as_mask,
    check_choice,
    check_instance,
    describe,
    invalid,
)

VectorEnv = gym.vector.VectorEnv[Any, Any, Any]
Start = tuple[Any, Info]  # What `reset` returns.
Result = tuple[Any, Any, Any, Any, Info]


class BatchRecorder(Recorder, gym.vector.VectorWrapper):
    """What `record` returns for any vector env."""

    def _set_up(self, env: Any) -> None:
        self._base = env.unwrapped
        self._mode = _autoreset_mode(env)
        self._flags_may_differ = any(map(_has_own_step, wrappers_of(env)))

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

    def _reset_mask(self, options: Info | None) -> Array:
        """Return the envs that a reset with these options is for. The env will pop the key."""
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs))
        return as_mask("reset_mask", mask, (self.num_envs,)).copy()

    def _check_partial_reset(self, count: int) -> None:
        if self._fault and count < self.num_envs:
            raise invalid("reset", "a reset of all envs", f"a partial {self._fault}")

    def _store(self, fields: Any, env_ids: Array | None) -> None:
        """Append a `Step` of these fields, with a row for each of `env_ids`, or for each env."""
        first = self._first_stream
        try:
            if env_ids is None:
                self._buffer.append_batch(Step._make(fields))
            elif len(env_ids):
                self._buffer.append_batch(Step._make(fields), env_ids + first if first else env_ids)
        except BaseException:  # Nothing may link across the gap.
            self._end_episodes(range(self.num_envs) if env_ids is None else env_ids.tolist())
            raise
        finally:
            self._fault = ""


class VectorRecorder(BatchRecorder):
    """Records envs that all step together.

    `_waiting` marks the envs that have ended and await a reset, and is None if none does. Under
    wrappers that may change flags, `_pending` marks those that the innermost vector env has yet to
    reset, and `_flagged` those whose last row had a flag.
    """

    def _set_up(self, env: Any) -> None:
        super()._set_up(env)
        self._one_obs, self._one_action = env.single_observation_space, env.single_action_space
        self._all_ids = np.arange(env.num_envs) if self._first_stream else None
        self._waiting: Array | None = None
        self._pending, self._flagged = np.zeros((2, env.num_envs), bool)
        same_step = self._mode is AutoresetMode.SAME_STEP
        self._needs_copiers = same_step and isinstance(self._base, gym.vector.SyncVectorEnv)
        self._copiers: list[_FinalObsCopier] = []
        if same_step and isinstance(self._base, gym.vector.AsyncVectorEnv):
            _copy_final_obs_in_workers(self._base)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> Start:
        """Reset all envs, or those of `options["reset_mask"]`, and end their open episodes."""
        mask, waiting = self._reset_mask(options), self._waiting_mask()
        self._check_partial_reset(mask.sum())
        if self._mode is AutoresetMode.NEXT_STEP:
            self._check_pending_resets(waiting, mask)
        flagged = () if self._fault or self._flags_may_differ else set(_ids_in(waiting))
        self._begin_reset(_ids_in(mask), flagged)
        with self._watching() if self._flags_may_differ else contextlib.nullcontext():
            obs, info = self.env.reset(seed=seed, options=options)
        self._obs = _copy_batch("obs", self._one_obs, obs)
        self._waiting = _unless_empty(waiting & ~mask)
        self._flagged &= ~mask
        self._fault = ""
        return obs, info

    def _waiting_mask(self) -> Array:
        return np.zeros(self.num_envs, bool) if self._waiting is None else self._waiting

    def _check_pending_resets(self, waiting: Array, mask: Array) -> None:
        """Refuse a reset that leaves it unknown whether an env's next row is a transition."""
        if not getattr(self._base, "shared_memory", True) and (waiting & mask).any():
            remedy = "With shared_memory=False it would reset again. Use another autoreset mode."
            raise invalid("reset", "envs in open episodes", "one that just ended", remedy)
        if not hasattr(self._base, "env_fns") and (waiting & ~mask).any():
            remedy = f"{type(self._base).__name__} may ignore the mask, and reset them too."
            raise invalid("reset_mask", "every env that just ended", str(mask), remedy)

    def step(self, actions: Any, *, extras: Any = None) -> Result:
        """See `BatchRecorder.step`."""
        if self._fault:
            raise self._no_episode("step")
        kept_actions = _copy_batch("actions", self._one_action, actions)
        if extras is not None:
            extras = _map_fields(partial(_copy_rows, self.num_envs), "extras", extras)
        restarted = self._waiting
        if restarted is not None and self._mode is AutoresetMode.DISABLED:
            got, remedy = f"ended envs {_ids_in(restarted)}", "Reset them by `reset_mask`."
            raise invalid("step", "open episodes, as autoreset is disabled", got, remedy)

        self._fault = UNFINISHED
        if self._flags_may_differ:
            with self._watching() as restarted:
                result = self.env.step(actions)
        elif self._needs_copiers:
            result = self._step_with_copiers(actions)
        else:
            result = self.env.step(actions)
        obs, reward, terminated, truncated, info = result
        next_obs = obs = _copy_batch("obs", self._one_obs, obs)
        reward = as_array("reward", reward)
        terminated = as_mask("terminated", terminated)
        truncated = as_mask("truncated", truncated)

        ended = terminated | truncated
        waiting = None
        (ended_ids,) = ended.nonzero()
        if len(ended_ids):
            if self._has_final_obs(info):
                next_obs = _with_rows(obs, info["final_obs"], ended_ids)
            else:
                waiting = ended
        if self._flags_may_differ:
            waiting = self._follow_resets(restarted, ended)
        fields: Any = self._obs, kept_actions, reward, next_obs, terminated, truncated, extras
        self._obs, self._waiting = obs, waiting
        env_ids = self._all_ids
        if restarted is not None:
            (env_ids,) = (~restarted).nonzero()
            fields = _take_rows(fields, env_ids)
        self._store(fields, env_ids)
        return result

    def _has_final_obs(self, info: Any) -> bool:
        """For a step at which an env ended, return whether `info` holds its last observation."""
        same_step = self._mode is AutoresetMode.SAME_STEP
        if ("final_obs" in info) != same_step:
            got = f"a {type(info).__name__} {'without' if same_step else 'with'} it in {self._mode}"
            remedy = "Either the env's autoreset_mode is wrong, or a wrapper changes it or `info`."
            raise invalid("info", "`final_obs` in SAME_STEP mode and in no other", got, remedy)
        return same_step

    def _step_with_copiers(self, actions: Any) -> Result:
        """Step a `SyncVectorEnv` with each of its envs in a `_FinalObsCopier`."""
        envs = self._base.envs
        if envs != [copier.env for copier in self._copiers]:
            self._copiers = list(map(_FinalObsCopier, envs))
        try:
            self._base.envs = self._copiers
            return self.env.step(actions)
        finally:
            self._base.envs = envs

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Array]:
        """Yield a mask that comes to mark the envs that the innermost vector env resets."""
        base, restarted = self._base, np.zeros(self.num_envs, bool)
        step, reset = base.step, base.reset

        def noted_step(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            restarted[self._pending] = True
            self._pending = as_mask("terminated", result[2]) | as_mask("truncated", result[3])
            return result

        def noted_reset(**kwargs: Any) -> Any:
            mask = self._reset_mask(kwargs.get("options"))
            restarted[mask] = True
            self._pending[mask] = False
            return reset(**kwargs)

        own = {name: vars(base)[name] for name in ("step", "reset") if name in vars(base)}
        try:
            vars(base).update(step=noted_step, reset=noted_reset)
            yield restarted
        finally:
            del base.step, base.reset
            vars(base).update(own)

    def _follow_resets(self, restarted: Any, flagged: Array) -> Array | None:
        """End the episodes of the envs that were truly reset, and return those that now wait."""
        hidden = restarted & ~(self._waiting_mask() | self._flagged)
        if hidden.any():
            got = f"one that reset envs {_ids_in(hidden)} within a step of theirs"
            remedy = "Their final observations are lost. Wrap each env instead."
            raise invalid("env", "vector wrappers that reset only after an end", got, remedy)
        self._end_episodes(_ids_in(restarted))
        self._flagged = flagged
        disabled = self._mode is AutoresetMode.DISABLED
        return _unless_empty(self._pending | flagged if disabled else self._pending)

    def __getstate__(self) -> State:
        return vars(self) | {"_copiers": []}


class PoolRecorder(BatchRecorder):
    """Records a pool, which says in `info["env_id"]` whose rows it returns.

    An env is busy from a `send` or a reset until its row comes back. `recv` needs `_min_busy` such
    envs. `_acted` marks those that are busy with an action.
    """

    env: Any

    def _set_up(self, env: Any) -> None:
        super()._set_up(env)
        count = env.num_envs
        self._obs = _RowsByEnv("obs", count)
        self._actions = _RowsByEnv("actions", count)
        self._extras = _RowsByEnv("extras", count)
        self._min_busy = count
        self._clocks = np.zeros(count, np.int64)
        self._busy, self._acted = np.zeros((2, count), bool)
        self._answered: Array = np.arange(0)  # The envs of the last answer.

    def _clock(self, info: Info) -> Array:
        """Return a number for each row, from which `_transitions` can tell a reset."""
        raise NotImplementedError

    def _transitions(self, before: Array, now: Array, obs: Any, info: Info) -> tuple[Array, Any]:
        """Return a mask of the rows that are transitions, and every row's `next_obs`."""
        raise NotImplementedError

    def _reset(self, env_ids: Array, call: Callable[[], Start]) -> Start:
        """Reset these envs by `call`, which returns `(obs, info)`, or None if it does not wait."""
        if self._busy.any():
            remedy = "Their results would pass for the reset's. Call `recv`, or make a new env."
            raise invalid("reset", "no steps in flight", "some (`send` or `batch_size`)", remedy)
        self._check_partial_reset(len(env_ids))
        self._begin_reset(env_ids.tolist())
        result = call()
        self._busy[env_ids] = True
        if result:
            obs, info = result
            self._note_answer(_env_ids(info), obs, self._clock(info))
        self._fault = ""
        return result

    def _send(self, env_ids: Array, call: Callable[[], Any], actions: Any, extras: Any) -> Any:
        """Keep the actions and extras of these envs, and return what `call` does."""
        if self._fault:
            raise self._no_episode("step")
        if np.count_nonzero(self._busy[env_ids]):
            raise invalid("step", "envs that wait for an action", UNFINISHED, "Call `recv` first.")
        self._actions.put(env_ids, actions)
        self._extras.put(env_ids, extras)
        self._fault = UNFINISHED
        result = call()
        self._busy[env_ids] = self._acted[env_ids] = True
        self._fault = ""
        return result

    def recv(self) -> Result:
        """Return the next rows that are ready, and store those that are transitions.

        Raises:
            ValidationError: Too few envs are at work, so that the call would never return.
        """
        if self._fault:
            raise self._no_episode("recv")
        self._check_recv(np.count_nonzero(self._busy))
        self._fault = UNFINISHED
        return self._store_answer(self.env.recv())

    def _check_recv(self, busy: Any) -> None:
        if busy < self._min_busy:
            remedy = "It would wait for ever, for envs that have had nothing sent."
            raise invalid("recv", f"at least {self._min_busy} envs at work", str(busy), remedy)

    def _store_answer(self, result: Result) -> Result:
        self._fault = UNFINISHED
        obs, reward, terminated, truncated, info = result
        env_ids, clocks = _env_ids(info), self._clock(info)
        real, next_obs = self._transitions(self._clocks[env_ids], clocks, obs, info)
        real &= self._acted[env_ids]
        outcome, stepped = [reward, next_obs, terminated, truncated], env_ids
        (rows,) = real.nonzero()
        if len(rows) < len(real):
            outcome, stepped = _take_rows(outcome, rows), env_ids[rows]
            if self._flags_may_differ:
                self._end_episodes(env_ids[~real].tolist())
        before = self._obs.take(stepped), self._actions.take(stepped)
        self._note_answer(env_ids, obs, clocks)
        self._store([*before, *outcome, self._extras.take(stepped)], stepped)
        return result

    def _note_answer(self, env_ids: Array, obs: Any, clocks: Array) -> None:
        self._obs.put(env_ids, obs)
        self._clocks[env_ids] = clocks
        self._busy[env_ids] = self._acted[env_ids] = False
        self._answered = env_ids


class AtariRecorder(PoolRecorder):
    """ALE can terminate with no reset, so its clock is the frame at which a game began.

    Actions go to the envs of the last answer.
    """

    def reset(self, *, seed: Any = None, options: Info | None = None) -> Start:
        """Reset all envs, or those of `options["reset_mask"]`, and end their open episodes."""
        env_ids = np.flatnonzero(self._reset_mask(options))
        return self._reset(env_ids, partial(self.env.reset, seed=seed, options=options))

    def step(self, actions: Any, *, extras: Any = None) -> Result:
        """`send`, then `recv`."""
        call = partial(self.env.step, actions)
        return self._store_answer(self._send(self._answered, call, actions, extras))

    def send(self, actions: Any, *, extras: Any = None) -> None:
        """Start a step of the envs of the last answer. `extras` has one row for each action."""
        self._send(self._answered, partial(self.env.send, actions), actions, extras)

    def _clock(self, info: Info) -> Array:
        return as_array("info", info["frame_number"] - info["episode_frame_number"])

    def _transitions(self, before: Array, now: Array, obs: Any, info: Info) -> tuple[Array, Any]:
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

    def _set_up(self, env: Any) -> None:
        super()._set_up(env)
        players = self._base.config["max_num_players"]
        if players > 1:
            raise invalid("env", "one player an env", f"max_num_players={players}")
        self._all_ids = np.arange(env.num_envs)
        self._is_async = self._base.is_async  # If it is not, each answer is to the last call.
        self._min_busy = self._base.config["batch_size"] if self._is_async else 1

    def reset(self, env_id: Any = None, *, seed: Any = None, options: Info | None = None) -> Start:
        """Reset all envs, or those of `env_id` or of `options["reset_mask"]`."""
        env_ids = np.flatnonzero(self._reset_mask(options))
        call = partial(self.env.reset, seed=seed, options=options)
        if env_id is not None:
            env_ids = self._check_ids(env_id)
            call = partial(call, env_ids.astype(np.int32))
        self._check_recv(len(env_ids))
        return self._reset(env_ids, call)

    def async_reset(self) -> None:
        """Start a reset of all envs. `recv` returns their first observations."""
        self._reset(self._all_ids, self.env.async_reset)

    def step(self, actions: Any, env_id: Any = None, *, extras: Any = None) -> Result:
        """`send`, then `recv`."""
        return self._store_answer(self._send_to(env_id, actions, extras, waits=True))

    def send(self, actions: Any, env_id: Any = None, *, extras: Any = None) -> None:
        """Start a step of the envs of `env_id`, or of all. `extras` has one row for each action.

        Raises:
            ValidationError: One of the envs is still at work, or `env_id` is missing although
                `batch_size` is less than `num_envs`.
        """
        self._send_to(env_id, actions, extras, waits=False)

    def _send_to(self, env_id: Any, actions: Any, extras: Any, waits: bool) -> Any:
        """Check which envs the actions are for. Call the pool's `step` if `waits`, else `send`."""
        call = partial(self.env.step if waits else self.env.send, actions)
        if isinstance(actions, Mapping) and "env_id" in actions:
            env_id = actions["env_id"] if env_id is None else env_id
            actions = {key: part for key, part in actions.items() if key != "env_id"}
        env_ids, busy = self._all_ids, np.count_nonzero(self._busy)
        if busy and not self._is_async:  # The two answers would overwrite each other.
            raise invalid("step", "no steps in flight", UNFINISHED, "Call `recv` first.")
        if env_id is not None:
            env_ids = self._check_ids(env_id)
            call = partial(call, env_ids)
        elif busy:
            raise invalid("env_id", "the ids of the last answer", "None", "Pass info['env_id'].")
        if waits:
            self._check_recv(busy + len(env_ids))
        return self._send(env_ids, call, actions, extras)

    def _check_ids(self, env_id: Any) -> Array:
        env_ids = as_integers("env_id", env_id)
        ids = env_ids.tolist()
        if not ids or len(set(ids)) < len(ids) or min(ids) < 0 or max(ids) >= self.num_envs:
            raise invalid("env_id", f"different ids from 0 to {self.num_envs - 1}", str(ids))
        return env_ids

    def _clock(self, info: Info) -> Array:
        return as_array("info", info["elapsed_step"])

    def _transitions(self, before: Array, now: Array, obs: Any, info: Info) -> tuple[Array, Any]:
        return now > before, obs


@attrs.define
class _RowsByEnv:
    """Keeps a copy of the latest row of a nested batch for each of `count` envs."""

    _name: str
    _count: int
    _root: Any = None
    _fields: dict[str, Array] = attrs.Factory(dict)

    def put(self, env_ids: Array, batch: Any) -> None:
        root = self._root or Node.of(batch, batch_kind, self._name)
        if batch is not None or self._fields:
            root.map(partial(self._put_field, env_ids), batch)
        self._root = root

    def _put_field(self, env_ids: Array, path: str, rows: Any) -> None:
        if type(rows) is not np.ndarray or rows.dtype.hasobject or rows.shape[:1] != env_ids.shape:
            rows = _copy_rows(len(env_ids), path, rows)
        if isinstance(rows, list):
            rows = np.fromiter(rows, object)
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
        return self._root.build(partial(self._take_field, env_ids)) if self._fields else None

    def _take_field(self, env_ids: Array, path: str) -> Any:
        rows = self._fields[path].take(env_ids, 0)
        return list(rows) if rows.dtype.hasobject else rows


def _env_ids(info: Any) -> Array:
    return as_array("env_id", check_instance("info", info, dict)["env_id"]).astype(np.int64)


# Autoreset


def _autoreset_mode(env: Any) -> AutoresetMode:
    """Return the mode of a vector env, unless its wrappers make that mode unsafe to record."""
    # ALE writes its mode into the base class's metadata, where other envs would seem to have it.
    metadata = {} if env.metadata is gym.vector.VectorEnv.metadata else env.metadata
    mode = getattr(env.unwrapped, "autoreset_mode", metadata.get("autoreset_mode"))
    names = [known.value for known in AutoresetMode]
    mode = AutoresetMode(check_choice("env.autoreset_mode", getattr(mode, "value", mode), names))
    if mode is not AutoresetMode.SAME_STEP:
        return mode
    for wrapper in wrappers_of(env):
        if _has_own_step(wrapper) or isinstance(wrapper, gym.vector.VectorObservationWrapper):
            got = f"{type(wrapper).__name__}, which may change observations but not `final_obs`"
            remedy = "Put it outside `record`, wrap each env instead, or use NEXT_STEP."
            raise invalid("env", "wrappers that keep observations in SAME_STEP mode", got, remedy)
    return mode


def _has_own_step(wrapper: Any) -> bool:
    """Gymnasium's wrappers step their env once, and keep its flags. Another may do anything."""
    return not type(wrapper).step.__module__.startswith("gymnasium.")


class _FinalObsCopier(gym.Wrapper[Any, Any, Any, Any]):
    """Stands in for an env of a `SyncVectorEnv`, which resets it without copying `final_obs`."""

    def step(self, action: Any) -> Any:
        return _step_and_copy(self.env.step, action)


def _step_and_copy(step: Callable[[Any], Any], action: Any) -> Any:
    """Call an env's `step`, and copy the observation if it is the episode's last."""
    result = step(action)
    return (copy_value(result[0]), *result[1:]) if result[2] or result[3] else result


def _copy_final_obs_in_workers(envs: gym.vector.AsyncVectorEnv) -> None:
    """Make each worker copy its final observations. It resets its env before it sends them."""
    envs.set_attr("_copy_final_obs_", _copy_final_obs_in_this_worker)
    if not all(envs.call("_copy_final_obs_")):
        expected = "workers that call their env `env`, as Gymnasium's do, in SAME_STEP mode"
        raise invalid("env", expected, "another `worker`", "Rename it, or use NEXT_STEP.")


def _copy_final_obs_in_this_worker() -> bool:
    # A worker calls an attribute of its env, but has no command that passes it the env itself.
    env = sys._getframe(1).f_locals.get("env")
    if env is None:
        return False
    env.step = partial(_step_and_copy, env.step)
    return True


# Batches


def _copy_batch(name: str, space: Any, batch: Any) -> Any:
    """Copy a batch into one array a field. Only `space` tells a tuple of rows from a `Tuple`."""
    if space.shape is not None:
        return as_array(name, batch).copy()
    if isinstance(space, gym.spaces.Dict):
        return {key: _copy_batch(f"{name}.{key}", space[key], part) for key, part in batch.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_copy_batch(name, *pair) for pair in zip(space, batch, strict=True))
    return np.fromiter(copy.deepcopy(batch), object)  # Text, and all that Gymnasium cannot stack.


def _copy_rows(count: int, path: str, rows: Any) -> Any:
    """Copy a field that no space describes. It must be an array or a list of `count` rows."""
    if isinstance(rows, list) and len(rows) == count:
        return copy_value(rows)
    if getattr(rows, "shape", ())[:1] != (count,):
        raise invalid(path, f"one row for each of {count} envs", describe(rows))
    return copy_value(rows if hasattr(rows, "detach") else np.asarray(rows))


def _map_fields(function: Callable[..., Any], name: str, batch: Any) -> Any:
    """Return `batch` with `function(path, field)` for each field. A list is one field."""
    if batch is None:
        return None
    if type(batch) is np.ndarray:  # Needs no walk.
        return function(name, batch)
    return Node.of(batch, batch_kind, name).map(function, batch)


def _take_rows(batches: Any, rows: Array) -> list[Any]:
    """Return these rows of each batch."""

    def take(path: str, field: Any) -> Any:
        return [field[row] for row in rows] if isinstance(field, list) else field[rows]

    return [
        batch.take(rows, 0) if type(batch) is np.ndarray else _map_fields(take, "step", batch)
        for batch in batches
    ]


def _with_rows(obs: Any, final_obs: Any, rows: Array) -> Any:
    """Return a copy of `obs` that has `final_obs[row]` in each of these rows."""
    obs = copy_value(obs)
    for row in rows.tolist():
        if type(obs) is np.ndarray:
            obs[row] = final_obs[row]
        else:
            map_leaves(partial(_set_row, row), obs, final_obs[row])
    return obs


def _set_row(row: int, path: str, field: Array, value: Any) -> None:
    field[row] = value


def _ids_in(mask: Array) -> Any:
    return np.flatnonzero(mask).tolist()


def _unless_empty(mask: Array) -> Array | None:
    return mask if mask.any() else None
