"""`ShardedReplay`: starts the shards, and draws from them as from one buffer."""

import os
import pickle
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rlparts.integrations.ray.cluster import (
    Cluster,
    ShardSender,
    Unanswered,
    connected,
    fetch,
    when_collected,
)
from rlparts.integrations.ray.shard import Host, Plan, ShardInfo, Status, ray
from rlparts.randomness import to_generator
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.contents import Batch
from rlparts.replay.joining import (
    Joiner,
    check_joint_ids,
    pick_rows,
    priority_update,
    route,
    rows_needed,
)
from rlparts.replay.samplers import Prioritized, Sampler, Uniform, importance_weights
from rlparts.validation import (
    Array,
    ValidationError,
    check_count,
    check_flag,
    check_instance,
    checked,
    invalid,
)
from rlparts.writers import Writer
from rlparts.writers.pacing import Deadline, Paced


class RowsLostWarning(RuntimeWarning):
    """A shard came back from its checkpoint, without the rows written since."""


def _option(default: Any, check: Callable[..., Any], name: str, *bounds: Any, **rules: bool) -> Any:
    return attrs.field(default=default, kw_only=True, **checked(check, name, *bounds, **rules))


def _check_directory(name: str, path: Any) -> Path:
    path = check_instance(name, Path(path) if type(path) is str else path, os.PathLike)
    return Path(path).expanduser().resolve()


class _CopyState:
    """What each copy of a `ShardedReplay` has to itself."""

    def __init__(self, pickled_as: str = "") -> None:
        self.pickled_as = pickled_as  # Names the pickle that it came from, until its first draw.
        self.lock = threading.RLock()
        self.joiner = Joiner("shards")
        self.issued: list[int] = []  # Each shard's next serial, at the last survey.
        self.updates: list[tuple[Array, Array]] = []  # The ids and errors that are yet to be sent.
        self.wanted: tuple[int, int | None] | None = None  # The batch size and window of these:
        self.requested: list[list[Any]] = []  # For each shard, its replies to a `draw`.
        self.ready: deque[list[Batch[Any]]] = deque()


def _send_updates(updates: list[tuple[Array, Array]], cluster: Cluster, timeout: float) -> None:
    if updates:
        cluster.survey(timeout, updates)


@attrs.define(slots=False, eq=False, repr=False)
class ShardedReplay(Paced):
    """Buffers in Ray actors, which writers fill and a learner draws from as from one.

    It can be sent to Ray tasks and actors, and shared by threads. As a context manager, it calls
    `close` at the end of the block. The shards also end with the process that made them.

    An id is the int64 `serial * shards + shard`. The serial counts a shard's rows, and skips up to
    65,536 at each restart. With `Sequences(step_ids=True)` the ids are `[B, T]`, with -1 for
    padding, and both updates take them.

    `prefetch`, `max_pending`, `timeout` and `seed` can be assigned. Writers keep the `max_pending`
    and `timeout` that they were made with.

    Args:
        make_buffer: Runs in each shard, and returns its `ReplayBuffer` or `EpisodeBuffer`. Its
            capacity is that of one shard, and its view holds for the whole run.
        shards: How many there are.
        checkpoint_dir: Where shards save and restart from. Every node must see it.
        allow_pickle: Passed to each buffer's `save` and `restore`.
        classes: Your own container classes in transitions, which a shard needs to restore them.
        prefetch: How many batches are fetched in one round. 0 draws at each call.
        max_pending: How many writes one writer may have under way before it waits.
        min_rows: Draws wait until the shards hold this many rows.
        samples_per_insert: If given, each row stored beyond `min_rows` earns this many sampled
            rows. The counts outlast a shard's crash, and start afresh in a new run.
        slack: Under `samples_per_insert`, writers wait while they are this many rows ahead.
        timeout: The longest wait without progress, and for a shard's answer, in seconds.
        seed: Governs all draws. The buffers' own generators are not used.
        actor_options: For Ray's `options`, such as `resources` or `memory`. By default, shards take
            no CPU slot and are spread over the nodes. `max_restarts`, `max_task_retries` and
            `max_concurrency` are the library's to set, and are ignored here.

    Attributes:
        sampler: A copy of the shards' sampler. What is assigned on it reaches them.

    Raises:
        RuntimeError: Ray is not initialised.
    """

    make_buffer: Callable[[], ReplayBuffer[Any]] = attrs.field(
        **checked(check_instance, "make_buffer", Callable, fixed=True)
    )
    shards: int = _option(attrs.NOTHING, check_count, "shards", fixed=True)
    checkpoint_dir: Any = attrs.field(
        default=None,
        kw_only=True,
        **checked(_check_directory, "checkpoint_dir", optional=True, fixed=True),
    )
    allow_pickle: bool = _option(False, check_flag, "allow_pickle", fixed=True)
    classes: Sequence[type] = _option((), check_instance, "classes", Sequence, fixed=True)
    prefetch: int = _option(8, check_count, "prefetch", 0)
    max_pending: int = _option(8, check_count, "max_pending")
    actor_options: Mapping[str, Any] | None = _option(
        None, check_instance, "actor_options", Mapping, optional=True, fixed=True
    )
    rng: np.random.Generator = attrs.field(
        default=None, alias="seed", kw_only=True, converter=to_generator
    )
    sampler: Sampler = attrs.field(init=False, on_setattr=attrs.setters.frozen)

    def _assemble_(self) -> None:
        self._local_ = _CopyState()
        self._lost_ = 0  # The lost rows that have been warned of.
        self._writers_ = 0
        options = {
            "num_cpus": 0,
            "scheduling_strategy": "SPREAD",
            **(self.actor_options or {}),
            "max_task_retries": -1,
            "max_concurrency": 1,
            "max_restarts": -1 if self.checkpoint_dir else 0,  # With no journal, ids would repeat.
        }
        host = connected().remote(Host).options(**options)
        classes = tuple(check_instance("classes", kind, type) for kind in self.classes)
        run = uuid.uuid4().hex
        shared = self.make_buffer, self.shards, self.checkpoint_dir, self.allow_pickle, classes, run
        actors = tuple(host.remote(Plan(*shared, shard)) for shard in range(self.shards))
        self._cluster_ = Cluster(actors)
        try:
            infos: list[ShardInfo] = self._ask_each_("describe")
            sampler, self._buffer_info_, _, in_parts = infos[0]
            self._capacities_ = [info.capacity for info in infos]
            object.__setattr__(self, "sampler", sampler)
            self._first_sampler_state_ = pickle.dumps(sampler.checkpoint_state())
            ratio = self._new_ratio_(len(self), sum(self._capacities_))
            self._cluster_ = Cluster(actors, in_parts, ratio)
            self._send_updates_when_collected_()
        except BaseException:
            self.close()
            raise

    @property
    def lost_rows(self) -> int:
        """How many rows were written but were not in the checkpoint that a shard started from."""
        return sum(status.lost for status in self._survey_())

    def __len__(self) -> int:
        return sum(status.rows for status in self._survey_())

    def writer(self, number: int | None = None) -> Writer:
        """Return a new writer to shard `number % shards`, or by default to each shard in turn."""
        if number is None:
            with self._local_.lock:
                number = self._writers_
                self._writers_ += 1
        shard = check_count("number", number, 0) % self.shards
        address = self._cluster_, shard, self.max_pending
        return Writer(self._buffer_info_, ShardSender, address, self.timeout)

    def sample_batch(self, batch_size: int) -> Batch[Any]:
        """Draw as one buffer with all the rows would, once there are enough of them.

        The rows are in random order. Where shards have widened a field differently, it has a dtype
        that holds every value, and never narrows again.

        Raises:
            ValidationError: A shard has refused a write that no writer has raised yet.
            TimeoutError: There was no progress for `timeout` seconds. The call can be made again.
        """
        batch_size = check_count("batch_size", batch_size)
        wanted = batch_size, getattr(self.sampler, "window", None)
        local = self._local_
        with local.lock:
            if local.wanted != wanted:
                local.requested = []
                local.ready.clear()
                local.wanted = wanted
            if local.pickled_as:  # One pickle, as from `ray.put`, can have become many copies.
                copies = self._cluster_.call(0, "count_copy", local.pickled_as)
                self.rng = self.rng.spawn(fetch(copies, self.timeout))[-1]
                local.pickled_as = ""
            while not local.ready:
                self._collect_(local.requested or self._request_(batch_size, wait=True))
                if self.prefetch:
                    local.requested = self._request_(batch_size, wait=False)
            batch = local.joiner.join(local.ready.popleft(), self.rng)
        if self._cluster_.in_parts and isinstance(self.sampler, Prioritized):
            # In place of weights, the shards have sent each row's mass.
            return batch._replace(weights=importance_weights(batch.weights, self.sampler.beta))
        return batch

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set priorities to `|error| + epsilon`. They go with the next fetch.

        Those that are left go when this object is collected, as at the end of a Ray task.

        Args:
            ids: `[B]` or `[B, T]` ids that `sample_batch` returned. Rows that are gone are skipped.
            errors: One for each id.
        """
        local = self._local_
        with local.lock:
            update = priority_update(self._check_ids_(ids), errors, [self.sampler])
            local.updates.append(update)
            # A copy that never draws has no next fetch to send them with.
            if len(local.updates) > self.prefetch or local.wanted is None:
                self._survey_()

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """Overwrite the fields that `values` names, in rows still stored.

        If one shard refuses the values, none changes.

        Args:
            ids: `[B]` or `[B, T]` ids that `sample_batch` returned.
            values: By path, `[B, ...]` or `[B, T, ...]` values.

        Returns:
            How many rows were found.
        """
        routes = route(self._check_ids_(ids), self.shards)
        updates = [(shard, "update", own, pick_rows(values, rows)) for shard, rows, own in routes]
        if len(updates) > 1:  # Rehearse first: no shard may take values that another refuses.
            fetch([self._cluster_.call(*update, True) for update in updates], self.timeout)
        return sum(fetch([self._cluster_.call(*update, False) for update in updates], self.timeout))

    def flush(self) -> None:
        """Wait until the shards have the priorities from `update_priorities`."""
        self._survey_()

    def save(self) -> None:
        """Have each shard write its checkpoint, with the writes that have reached it."""
        if self.checkpoint_dir is None:
            raise invalid("checkpoint_dir", "a directory to save to", "None")
        self._survey_()
        # If nothing was assigned here, the shards know better: another copy may be the learner.
        self._ask_each_("save", self._sampler_state_())

    def close(self) -> None:
        """Stop the shards, for every copy and writer. Nothing is saved."""
        if ray.is_initialized() and not self._cluster_.closed:
            replies = [reply for shard in self._local_.requested for reply in shard]
            if replies:
                ray.wait(replies, num_returns=len(replies), timeout=1)  # Else Ray logs a failure.
            for actor in self._cluster_.actors:
                connected().kill(actor)
        self._local_.updates.clear()
        self._local_ = _CopyState()
        self._cluster_ = self._cluster_._replace(closed=True)

    def __enter__(self) -> "ShardedReplay":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rng": self.rng.spawn(1)[0], "_local_": uuid.uuid4().hex}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_local_": _CopyState(state["_local_"])})
        self._send_updates_when_collected_()

    def _send_updates_when_collected_(self) -> None:
        when_collected(self, _send_updates, self._local_.updates, self._cluster_, self.timeout)

    def _request_(self, batch_size: int, wait: bool) -> list[list[Any]]:
        """Ask for the next batches. Without `wait`, that is none if rows or ratio fall short."""
        cluster = self._cluster_
        sources = self.shards if cluster.in_parts else 1
        needed = rows_needed(self.sampler, batch_size, max(self._capacities_), sources)
        state = self._sampler_state_(always=cluster.in_parts)  # The shares rest on this `window`.
        survey = partial(self._survey_, state, needed)
        deadline = Deadline(self.timeout, f"rows for a batch of {batch_size}")
        for statuses, counts in cluster.watch(survey, deadline):  # noqa: B007
            allowed = cluster.ratio.batches_allowed(counts, batch_size)
            if allowed > 0:
                break
            if not wait:
                return []
        batches = int(min(allowed, self.prefetch or 1))
        sizes = self._share_out_(statuses, batches, batch_size, needed)
        requested = []
        for shard, own in enumerate(sizes.T.tolist()):
            if any(own):
                seed = int(self.rng.integers(2**63))
                arguments = own, seed, statuses[shard], state
                # One result a batch: Ray sends small ones inline, far cheaper than by its store.
                requested.append(cluster.call(shard, "draw", *arguments, results=1 + batches))
        return requested

    def _share_out_(self, statuses: list[Status], batches: int, size: int, needed: int) -> Array:
        """Return how many rows of each batch come from each shard, as `[batch, shard]`."""
        rows, masses = np.array([[status.drawable, status.mass] for status in statuses]).T
        shares = masses if masses.any() else rows
        if not self._cluster_.in_parts:
            shares = np.where(rows >= needed, shares, 0)
            return np.asarray(self.rng.multinomial(1, shares / shares.sum(), batches) * size)
        if not isinstance(self.sampler, Uniform):
            # Stratified: each shard gets its share, rounded up or down at random.
            ends = shares.cumsum()
            cuts: Array = ends / ends[-1] * size + self.rng.random((batches, 1))
            return np.diff(cuts.astype(int).clip(max=size), prepend=0)
        ends = rows.cumsum()
        draw = Uniform(self.sampler.replace).draw  # With no window, which `rows` allows for.
        drawn = [draw(int(ends[-1]), size, self.rng, None)[0] for _ in range(batches)]
        owners = ends.searchsorted(drawn, "right")
        return np.array([np.bincount(batch, minlength=self.shards) for batch in owners])

    def _collect_(self, requested: list[list[Any]]) -> None:
        """Wait for the shards' draws, and add the parts of each batch to `ready`."""
        local = self._local_
        local.requested = []
        try:
            answers = [fetch(replies, self.timeout) for replies in requested]
        except Unanswered:
            local.requested = requested
            raise
        drawn, *batches = zip(*answers, strict=True)
        if all(drawn):  # Else a shard has lost rows, and the shares no longer hold.
            local.ready.extend(list(filter(None, parts)) for parts in batches)

    def _sampler_state_(self, always: bool = False) -> bytes:
        """Return the sampler's pickled state, or no bytes if the shards should keep their own.

        They should until the first assignment, since a user's sampler may keep state in each shard.
        """
        state = pickle.dumps(self.sampler.checkpoint_state())
        if state == self._first_sampler_state_:
            return state if always else b""
        self._first_sampler_state_ = b""  # A return to the first state must be sent too.
        return state

    def _check_ids_(self, ids: Any) -> Array:
        try:
            return check_joint_ids(ids, self._local_.issued or [0] * self.shards)
        except ValidationError:  # They may be newer than the last survey.
            return check_joint_ids(ids, [status.issued for status in self._survey_()])

    def _ask_each_(self, method: str, *arguments: Any) -> list[Any]:
        replies = [self._cluster_.call(shard, method, *arguments) for shard in range(self.shards)]
        return list(fetch(replies, self.timeout))

    def _survey_(self, sampler_state: bytes = b"", needed: int = 0) -> list[Status]:
        """Send the priorities that are waiting, and ask every shard how it stands."""
        local = self._local_
        with local.lock:
            statuses = self._cluster_.survey(self.timeout, local.updates, sampler_state, needed)
            highest = {status.highest for status in statuses}
            if len(highest) > 1:
                self._ask_each_("raise_highest", max(highest))
            local.issued = [status.issued for status in statuses]
            lost = sum(status.lost for status in statuses)
            if lost > self._lost_:
                news = lost - self._lost_
                self._lost_ = lost
                message = f"{news} rows written after the last checkpoint were lost, {lost} in all."
                warnings.warn(message, RowsLostWarning, stacklevel=3)
            refusals = [status.refusal for status in statuses if status.refusal]
            if refusals:
                self._ask_each_("forget_refusals", None)
                raise ValidationError(f"{refusals[0]} (In a write that a shard refused.)")
            return statuses
