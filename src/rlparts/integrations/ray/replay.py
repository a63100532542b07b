"""`ShardedReplay`: starts the shards, and draws from them as from one buffer."""

from __future__ import annotations

import functools
import os
import pickle
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from rlparts.integrations.ray.columns import combine, join, portable, structure
from rlparts.integrations.ray.shard import Host, Shard, Status, Unanswered, ray
from rlparts.integrations.ray.writer import Writer
from rlparts.nest import Node
from rlparts.replay.buffer import Batch, ReplayBuffer
from rlparts.replay.samplers import Prioritized, Sampler, Uniform, importance_weights
from rlparts.validation import (
    Array,
    ValidationError,
    as_floats,
    as_generator,
    as_integers,
    as_vector,
    check_count,
    check_flag,
    check_instance,
    check_number,
    check_shape,
    checked,
    invalid,
    require,
)

T = TypeVar("T")


class RowsLostWarning(RuntimeWarning):
    """A shard came back from its checkpoint, without the rows written since."""


def _connected() -> Any:
    """Ray would start a cluster of its own on being used without one."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not initialised. Connect to your cluster with ray.init first.")
    return ray


def _option(default: Any, check: Callable[..., Any], name: str, *bounds: Any, **rules: bool) -> Any:
    return attrs.field(default=default, kw_only=True, **checked(check, name, *bounds, **rules))


def _check_directory(name: str, path: Any) -> Path:
    return Path(
        check_instance(name, Path(path) if type(path) is str else path, os.PathLike)
    ).resolve()


_positive = functools.partial(check_number, above=True)


@attrs.define(eq=False)
class _Local:
    """What each copy of a `ShardedReplay` has to itself."""

    rng: np.random.Generator = attrs.Factory(np.random.default_rng)
    lock: threading.RLock = attrs.Factory(threading.RLock)
    statuses: list[Status] = attrs.Factory(list)
    updates: list[tuple[Array, Array]] = attrs.Factory(list)
    wanted: tuple[int, int | None] | None = None  # The batch size and window of those below.
    requested: list[list[Any]] | None = None  # For each batch, the replies with its parts.
    ready: deque[list[Batch]] = attrs.Factory(deque)
    root: Node = attrs.field(init=False)
    dtypes: dict[str, np.dtype[Any]] = attrs.Factory(dict)


@attrs.define(eq=False, repr=False, getstate_setstate=False)
class ShardedReplay:
    """`shards` buffers from `make_buffer()`, each in a Ray actor, that are drawn from as one."""

    make_buffer: Callable[[], ReplayBuffer] = attrs.field(
        **checked(check_instance, "make_buffer", Callable, fixed=True)
    )
    shards: int = _option(attrs.NOTHING, check_count, "shards", fixed=True)
    checkpoint_dir: Path | None = attrs.field(
        default=None,
        kw_only=True,
        **checked(_check_directory, "checkpoint_dir", optional=True, fixed=True),
    )
    allow_pickle: bool = _option(False, check_flag, "allow_pickle", fixed=True)
    classes: tuple[type, ...] = _option((), check_instance, "classes", Sequence, fixed=True)
    prefetch: int = _option(8, check_count, "prefetch", 0)
    max_pending: int = _option(8, check_count, "max_pending")
    min_rows: int = _option(1, check_count, "min_rows", fixed=True)
    samples_per_insert: float | None = _option(
        None, _positive, "samples_per_insert", optional=True, fixed=True
    )
    slack: int = _option(1000, check_count, "slack", fixed=True)
    timeout: float = _option(60, _positive, "timeout")
    _seed: Any = attrs.field(default=None, kw_only=True)
    _actor_options: Mapping[str, Any] | None = _option(
        None, check_instance, "actor_options", Mapping, optional=True
    )
    _local: _Local = attrs.field(init=False)
    _actors: list[Any] = attrs.field(init=False)
    _probe: ReplayBuffer = attrs.field(init=False)  # Checks priorities before they are sent.
    _in_parts: bool = attrs.field(init=False)
    _unassigned: bytes = attrs.field(init=False, default=b"")
    _warm_up: int = attrs.field(init=False)  # Rows that earn no samples.
    _lost: int = attrs.field(init=False, default=0)

    def __attrs_post_init__(self) -> None:
        self._local = _Local(as_generator("seed", self._seed))
        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **(self._actor_options or {})}
        options |= {"max_task_retries": -1, "max_concurrency": 1}
        options["max_restarts"] = -1 if self.checkpoint_dir else 0  # No journal: ids would repeat.
        host = _connected().remote(Host).options(**options)
        classes = tuple(check_instance("classes", kind, type) for kind in self.classes)
        shared = self.shards, self.checkpoint_dir, self.allow_pickle, classes, uuid.uuid4().hex
        self._actors = [
            host.remote(functools.partial(Shard, self.make_buffer, index, *shared))
            for index in range(self.shards)
        ]
        try:
            sampler, self._in_parts = self._get(self._call(0, "describe"))
            self._probe = ReplayBuffer(1, sampler=sampler)
            self._probe.append(0)
            self._unassigned = self._sampler_state()
            self._warm_up = max(0, self.min_rows - len(self))
        except BaseException:
            self.close()
            raise

    @property
    def sampler(self) -> Sampler:
        """A copy of the shards' sampler. What is assigned on it, such as `beta`, reaches them."""
        return self._probe.sampler

    @property
    def lost_rows(self) -> int:
        """How many rows were written but were not in the checkpoint that a shard started from."""
        return sum(status.lost for status in self._survey())

    def __len__(self) -> int:
        return sum(status.rows for status in self._survey())

    def writer(self, number: int) -> Writer:
        """A new writer, to shard `number % shards`. Hand it to the process that will write."""
        return Writer(self, check_count("number", number, 0) % self.shards)

    def sample_batch(self, batch_size: int) -> Batch:
        """Draw as one buffer with all the rows would. Waits for enough rows, up to `timeout`."""
        batch_size, local = check_count("batch_size", batch_size), self._local
        with local.lock:
            if local.wanted != (wanted := (batch_size, getattr(self.sampler, "window", None))):
                local.wanted, local.requested, local.ready = wanted, None, deque()
            while not local.ready:
                local.requested = local.requested or self._wait(
                    lambda: self._request(batch_size), f"rows for a batch of {batch_size}"
                )
                self._collect(local.requested)
                local.requested = self._request(batch_size) if self.prefetch else None
            parts, ids, weights = zip(*local.ready.popleft(), strict=True)
            data = combine(local.root, functools.partial(join, local.dtypes), *parts)
        joined = np.concatenate(weights)
        if self._in_parts and isinstance(self.sampler, Prioritized):
            joined = importance_weights(joined, self.sampler.beta)
        return Batch(data, np.concatenate(ids), joined)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set priorities to `|error| + epsilon`. They are sent ahead of the next draw."""
        with self._local.lock:
            ids = self._check_ids(ids)
            self._local.updates.append((ids.copy(), self._check_errors("errors", errors, len(ids))))
            # A copy that never draws has no next fetch to send them with.
            if len(self._local.updates) > self.prefetch or self._local.wanted is None:
                self._survey()

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """Overwrite the fields that `values` names, in rows still stored. Gives how many were."""
        ids, values = self._check_ids(ids), portable(check_instance("values", values, Mapping))[0]
        shards = np.unique(ids % self.shards).tolist()
        return sum(self._get([self._call(shard, "update", ids, values) for shard in shards]))

    def flush(self) -> None:
        """Wait until the shards have the priorities from `update_priorities`."""
        self._survey()

    def save(self) -> None:
        """Have each shard write its checkpoint, with the writes that have reached it."""
        if self.checkpoint_dir is None:
            raise invalid("checkpoint_dir", "a directory to save to", "None")
        self._survey()
        # If nothing was assigned here, the shards know better: another copy may be the learner.
        state = self._sampler_state()
        self._get([self._call(shard, "save", state) for shard in range(self.shards)])

    def close(self) -> None:
        """Stop the shards, for every copy and writer. Nothing is saved."""
        if ray.is_initialized():
            if replies := [reply for batch in self._local.requested or () for reply in batch]:
                ray.wait(replies, num_returns=len(replies), timeout=1)  # Else Ray logs a failure.
            for actor in self._actors:
                ray.kill(actor)
        self._actors, self._local = [], _Local()

    def __enter__(self) -> ShardedReplay:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in attrs.fields(type(self))} | {"_local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in (state | {"_local": _Local()}).items():
            object.__setattr__(self, name, value)

    # Drawing

    def _request(self, batch_size: int) -> list[list[Any]] | None:
        """Ask for the next batches, unless rows are too few or `samples_per_insert` says no."""
        statuses, sampler, batches = self._survey(), self.sampler, max(1, self.prefetch)
        rows = np.array([status.rows for status in statuses])
        if self.samples_per_insert:  # One batch on credit, so that both sides never wait at once.
            owed = self._lead(statuses) * self.samples_per_insert
            batches = min(batches, int(owed // batch_size) + 1)
        if batches < 1 or rows.sum() < self.min_rows:
            return None
        if isinstance(sampler, Uniform):
            rows = rows.clip(max=sampler.window or rows.max())
            if not sampler.replace and not self._in_parts:
                rows[rows < batch_size] = 0  # A whole batch has to come from one shard.
            if rows.sum() < batch_size and not sampler.replace:
                return None
        sizes = self._share_out(rows, statuses, batches, batch_size)
        state = self._sampler_state(always=self._in_parts)  # The shares rest on this `window`.
        replies = {}
        for shard in np.flatnonzero(sizes.any(0)).tolist():
            own, seed = [*filter(None, sizes[:, shard].tolist())], self._local.rng.integers(2**63)
            arguments = own, int(seed), statuses[shard], state, self._in_parts
            # One result a batch: Ray sends small ones inline, which is far cheaper than its store.
            draw = self._actors[shard].call.options(num_returns=len(own)).remote("draw", *arguments)
            replies[shard] = iter(draw if len(own) > 1 else [draw])
        return [[next(replies[shard]) for shard in row.nonzero()[0].tolist()] for row in sizes]

    def _share_out(self, rows: Array, statuses: list[Status], batches: int, size: int) -> Array:
        """Give how many rows of each batch come from each shard, as `[batch, shard]`."""
        rng, sampler, masses = self._local.rng, self.sampler, [s.mass for s in statuses]
        ends = np.cumsum(masses if any(masses) else rows)
        if not self._in_parts:
            return rng.multinomial(1, np.diff(ends, prepend=0) / ends[-1], batches) * size
        if isinstance(sampler, Uniform):
            draw, count = Uniform(sampler.replace).draw, ends.item(-1)
            cuts = np.array(
                [draw(count, size, rng, None)[0].searchsorted(ends) for _ in range(batches)]
            )
        else:  # Stratified: each shard gets its share, rounded up or down at random.
            cuts = (ends / ends[-1] * size + rng.random((batches, 1))).astype(int).clip(max=size)
        return np.diff(cuts, prepend=0)

    def _collect(self, requested: list[list[Any]]) -> None:
        local = self._local
        local.requested = None
        try:
            parts = self._get([reply for batch in requested for reply in batch])
        except Unanswered:
            local.requested = requested
            raise
        if None not in parts:  # Else a shard restarted, and the shares no longer hold.
            local.root, rest = structure(parts[0].data), iter(parts)
            local.ready.extend([next(rest) for _ in batch] for batch in requested)

    def _sampler_state(self, always: bool = False) -> bytes:
        """Empty until an assignment, since a user's sampler may keep state in each shard."""
        state = pickle.dumps(self.sampler.checkpoint_state())
        if state == self._unassigned:
            return state if always else b""
        self._unassigned = b""
        return state

    def _lead(self, statuses: list[Status]) -> float:
        """By how many rows the writers are ahead of `samples_per_insert`."""
        assert self.samples_per_insert
        paid_for = sum(status.sampled for status in statuses) / self.samples_per_insert
        return sum(status.inserted for status in statuses) - self._warm_up - paid_for

    # Checks

    def _check_ids(self, ids: Any) -> Array:
        array = as_integers("ids", ids)
        serials, shards = np.divmod(array, self.shards)

        def issued() -> Array:
            ends = np.array([status.issued for status in self._local.statuses or self._survey()])
            return np.asarray((serials >= 0) & (serials < ends[shards]))

        if not issued().all():
            self._survey()  # They may be newer than the last one.
            require("ids", array, issued(), "ids that this replay issued")
        return array

    def _check_errors(self, name: str, errors: Any, rows: int) -> Array:
        array: Array = check_shape(name, as_floats(name, as_vector(name, errors)), (rows,)).copy()
        try:
            self._probe.update_priorities(np.zeros(rows, np.int64), array)
        except ValidationError as error:
            raise ValidationError(str(error).replace("errors:", f"{name}:")) from None
        return array

    # Calls

    def _survey(self) -> list[Status]:
        """Send the priorities that are waiting, and ask every shard how it stands."""
        local, shards = self._local, range(self.shards)
        with local.lock:
            updates: list[Any] = [None] * self.shards
            if local.updates:
                ids, errors = map(np.concatenate, zip(*local.updates, strict=True))
                masks = [ids % self.shards == shard for shard in shards]
                updates, local.updates = [(ids[mask], errors[mask]) for mask in masks], []
            statuses: list[Status] = self._get(
                [self._call(i, "status", updates[i]) for i in shards]
            )
            highest = max(status.highest for status in statuses)
            behind = [i for i in shards if statuses[i].highest < highest]
            if behind:
                self._get([self._call(shard, "status", None, highest) for shard in behind])
            local.statuses, lost = statuses, sum(status.lost for status in statuses)
            if lost > self._lost:
                news, self._lost = lost - self._lost, lost
                message = f"{news} rows written after the last checkpoint were lost, {lost} in all."
                warnings.warn(message, RowsLostWarning, stacklevel=3)
            return statuses

    def _wait(self, attempt: Callable[[], T | None], wanted: str) -> T:
        deadline, pause = time.monotonic() + self.timeout, 0.001
        while (result := attempt()) is None:
            if time.monotonic() > deadline:
                totals = Status(*map(sum, zip(*self._local.statuses, strict=True)))
                raise TimeoutError(
                    f"Waited {self.timeout} s for {wanted}. {totals.rows} rows are stored"
                    f" (min_rows={self.min_rows}); {totals.inserted} were inserted and"
                    f" {totals.sampled} sampled (samples_per_insert={self.samples_per_insert})."
                )
            time.sleep(pause := min(2 * pause, 0.05))
        return result

    def _call(self, shard: int, method: str, *arguments: Any) -> Any:
        _connected()
        if not self._actors:
            raise RuntimeError("This ShardedReplay is closed.")
        return self._actors[shard].call.remote(method, *arguments)

    def _get(self, replies: Any) -> Any:
        try:
            return _connected().get(replies, timeout=self.timeout)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.GetTimeoutError as error:
            raise Unanswered(f"Waited {self.timeout} s for a shard to answer.") from error
        except ray.exceptions.RayActorError as error:
            cause = "it was closed, its creator ended, or it died with no checkpoint_dir"
            raise RuntimeError(f"A shard is gone: {cause}.") from error
