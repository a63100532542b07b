"""`Writer`: a buffer's calls for writing, and the checks that it can make without the buffer."""

from __future__ import annotations

import inspect
import os
import pickle
import threading
import weakref
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.buffer import EpisodeBuffer, check_streams, flatten_rollout
from rlparts.episodes.step import Step, check_step
from rlparts.episodes.views import NStep, follows_links
from rlparts.nest import Node, batch_kind, leaves
from rlparts.replay.buffer import ReplayBuffer, check_many
from rlparts.replay.priorities import check_errors
from rlparts.replay.samplers import Prioritized
from rlparts.replay.storage import codegen
from rlparts.replay.storage.fields import count_rows
from rlparts.validation import (
    MAX_COUNT,
    REAL_DTYPES,
    Array,
    ValidationError,
    as_array,
    check_count,
    check_flag,
    check_positive,
    checked,
    describe,
    invalid,
)
from rlparts.writers.write import Form, Write, WritePickler, is_tensor

_MAX_FORMS = 64  # Writes of ever new forms are pickled, and take no more memory.
_AS_NUMPY = {bool: np.bool_, int: np.int64, float: np.float64}
_NUMPY_SCALARS = {dtype.type for dtype in REAL_DTYPES}

_alive: weakref.WeakSet[Writer] = weakref.WeakSet()
_inherited: list[object] = []  # Kept, since freeing Ray's objects in a forked child can hang.


class BufferInfo:
    """What a writer knows of its buffer.

    Attributes:
        episodes: Whether it is an `EpisodeBuffer`.
        follows_links: Whether its view or its hindsight reads beyond one step.
        object_spec: The part of its `spec` that pins paths to `object`.
        overrides: For each call for writing that a subclass overrides, whether it takes priorities.
        prioritization: That of its sampler, or None.
    """

    def __init__(self, buffer: ReplayBuffer[Any]) -> None:
        self.episodes = isinstance(buffer, EpisodeBuffer)
        self.follows_links = False
        if isinstance(buffer, EpisodeBuffer):
            self.follows_links = follows_links(buffer.view, buffer.hindsight)
        self.object_spec = {
            path: object for path, pin in buffer.spec.items() if getattr(pin, "hasobject", False)
        }
        base = EpisodeBuffer if self.episodes else ReplayBuffer
        self.overrides = {
            name: _takes_priorities(getattr(buffer, name))
            for name in ("append", "extend", "append_batch", "append_episode")
            if hasattr(base, name) and getattr(type(buffer), name) is not getattr(base, name)
        }
        own = buffer.sampler.prioritization
        # Not the sampler itself, which may be a user's that cannot be pickled.
        self.prioritization = own and Prioritized(alpha=own.alpha, epsilon=own.epsilon)


def _takes_priorities(method: Any) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(p.name == "priorities" or p.kind is p.VAR_KEYWORD for p in parameters)


class Sender:
    """Carries the writes of one copy of a writer to the buffer, in order.

    It is built at the first write, and tells the buffer that the writer has left when collected.
    """

    pickler = WritePickler

    def __init__(self, address: Any, timeout: float) -> None:
        raise NotImplementedError

    def send(
        self, write: Write, is_new: bool, form: Form | None, fields: list[Array], timeout: float
    ) -> None:
        """Send a copy of `write`, or raise and send nothing. See `WriteChecker.check`."""
        raise NotImplementedError

    def flush(self, timeout: float) -> None:
        """Wait until every write so far is stored, and raise what the buffer has refused."""
        raise NotImplementedError


@attrs.define(eq=False, repr=False)
class Writer:
    """Writes to a buffer in another process. Get one from an `Inbox` or a `ShardedReplay`.

    Its calls are the buffer's own, but they copy the data and return before it is stored, with no
    ids. Every copy of a writer, whether pickled or forked, has streams of its own. Threads can
    share one. As a context manager, it calls `flush` at the end of the block.

    When a copy is collected or its process ends, its open episodes end with no flag, and its
    streams go to the next writer. To a view that reads `across_episodes`, that is one more reset.

    Every call can raise the errors below, and has then written nothing.

    Attributes:
        timeout: The longest wait without progress, in seconds. It can be assigned.

    Raises:
        ValidationError: The input is bad in itself, or the buffer refused an earlier write.
        TimeoutError: The buffer, or the learner under `samples_per_insert`, made no progress.
        RuntimeError: The buffer is gone, or its process has no descriptor left for this writer.
        OSError: This process has no descriptor left. The call can be made again.
    """

    _info_: BufferInfo
    _transport_: type[Sender]
    _address_: Any
    timeout: float = attrs.field(**checked(check_positive, "timeout"))
    _lock_: threading.RLock = attrs.field(init=False)
    _checker_: WriteChecker = attrs.field(init=False)
    _sender_: Sender | None = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        """Start with nothing written. A forked child does so again."""
        self._lock_ = threading.RLock()
        self._checker_ = WriteChecker(self._info_)
        self._sender_ = None
        _alive.add(self)

    def append(self, transition: Any, stream: int = 0) -> None:
        """Write one transition. To an `EpisodeBuffer`, it is the next `Step` on `stream`."""
        if self._info_.episodes and type(transition) is not Step:
            transition = check_step("step", transition)
        self._send_(Write("append", transition, 1, self._check_stream_(stream)))

    def extend(
        self, transitions: Iterable[Any], stream: int = 0, *, priorities: Any = None
    ) -> None:
        """Write all of `transitions` or none of them.

        Args:
            transitions: Consecutive transitions, or a buffer to be merged into the other.
            stream: Their stream, in an `EpisodeBuffer`.
            priorities: `[B]` initial priorities, taken like `update_priorities`' errors.
        """
        streams = self._check_stream_(stream)
        rows: Any = check_many(transitions)
        if isinstance(rows, EpisodeBuffer if self._info_.episodes else ReplayBuffer):
            if streams:
                raise invalid("stream", "none for a merge, which keeps its episodes", str(streams))
            streams = None
        else:
            if not isinstance(rows, list | tuple):  # A generator may reuse its arrays.
                rows = [pickle.loads(self._transport_.pickler.dumps(row)) for row in rows]
            if self._info_.episodes:
                rows = [check_step("step", step) for step in rows]
        self._send_(Write("extend", rows, len(rows), streams, priorities))

    def append_batch(self, columns: Any, streams: Any = None, *, priorities: Any = None) -> None:
        """Write a transition whose every field has a leading axis, as B rows.

        Args:
            columns: The fields, each `[B, ...]`.
            streams: In an `EpisodeBuffer`, the `[B]` streams of the rows, or one for them all.
                By default row i goes on stream i.
            priorities: `[B]` initial priorities, taken like `update_priorities`' errors.
        """
        if streams is not None:
            self._require_episodes_("streams")
        if self._info_.episodes:
            columns = check_step("steps", columns)
            rows = count_rows("terminated", columns.terminated)
            if columns.truncated is False:
                columns = columns._replace(truncated=np.zeros(rows, bool))
            if streams is None:
                self._checker_.check_one_step_an_env(columns, rows)
                streams = np.arange(rows)
            else:
                streams = check_streams(streams, rows, MAX_COUNT)
        else:
            rows = self._checker_.count_rows(columns)
        self._send_(Write("append_batch", columns, rows, streams, priorities))

    def append_rollout(self, steps: Step, streams: Any = None, *, priorities: Any = None) -> None:
        """Write T steps of each of N envs, as `append_batch` would one time after another.

        It needs an `EpisodeBuffer`, and arrives there as one `append_batch`.

        Args:
            steps: Each field is a `[T, N, ...]` array, or a list with one `[N, ...]` entry a time.
            streams: `[N]` different streams. By default env i goes on stream i.
            priorities: `[T, N]` errors, from which the steps get their first priorities.
        """
        steps, streams, options = flatten_rollout(steps, streams, priorities)
        self.append_batch(steps, streams, **options)

    def append_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        *,
        terminated: bool,
        extras: Any = None,
        priorities: Any = None,
    ) -> None:
        """Write a whole episode to an `EpisodeBuffer`. Open episodes stay open.

        Args:
            observations: T + 1 of them, as a list or with a leading axis on every field.
            actions: T of them, likewise.
            rewards: T of them.
            terminated: Whether the last step is terminated. If not, it is truncated.
            extras: T of them, or None.
            priorities: `[T]` initial priorities, taken like `update_priorities`' errors.
        """
        self._require_episodes_("append_episode")
        rows = count_rows("rewards", rewards)
        episode = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "terminated": check_flag("terminated", terminated),
            "extras": extras,
        }
        self._send_(Write("append_episode", episode, rows, None, priorities))

    def end_episode(self, stream: int = 0) -> None:
        """Make the next step on `stream` the first of a new episode."""
        self._require_episodes_("end_episode")
        self._send_(Write("end_episode", None, 0, self._check_stream_(stream)))

    def flush(self) -> None:
        """Wait until every write so far is stored."""
        with self._lock_:
            sender = self._sender_  # `disconnect` takes no lock.
            if sender:
                sender.flush(self.timeout)

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._info_, self._transport_, self._address_, self.timeout)

    def _require_episodes_(self, name: str) -> None:
        if not self._info_.episodes:
            raise invalid(name, "a writer to an EpisodeBuffer", "one to a ReplayBuffer")

    def _check_stream_(self, stream: int) -> int | None:
        if type(stream) is not int or stream:
            stream = check_count("stream", stream, 0)
        if self._info_.episodes:
            return stream
        if stream:
            self._require_episodes_("stream")
        return None

    def _check_priorities_(self, write: Write) -> Array:
        settings = self._info_.prioritization
        if settings is None:
            raise invalid("priorities", "none", "some, for a sampler that is not Prioritized")
        if not self._info_.overrides.get(write.method, True):
            got = f"some, for a buffer whose own `{write.method}` has no such parameter"
            raise invalid("priorities", "none", got, "Add it, or override `append` alone.")
        return check_errors("priorities", write.priorities, (write.rows,), settings)

    def _send_(self, write: Write) -> None:
        if write.priorities is not None:
            write.priorities = self._check_priorities_(write)
        with self._lock_:
            is_new, form, fields = self._checker_.check(write)
            sender = self._sender_
            if sender is None:
                sender = self._sender_ = self._transport_(self._address_, self.timeout)
            sender.send(write, is_new, form, fields, self.timeout)


@attrs.define
class WriteChecker:
    """Tries writes on a buffer of one row, so that a bad one raises the buffer's own error.

    Of the writes that hold only numbers, it tries just the first of each form.
    """

    _info: BufferInfo
    _trial_buffer: ReplayBuffer[Any] | None = None
    _makes_trials: bool = True
    _most_envs: int = 1  # The rows of the largest batch that has passed `check_one_step_an_env`.
    _root: Node | None = None  # The structure of the transitions, once it is known.
    _unpack: Any = None  # Returns the fields of a nest that has that structure.
    _forms: dict[Hashable, Form] = attrs.Factory(dict)

    def check(self, write: Write) -> tuple[bool, Form | None, list[Array]]:
        """Check `write`.

        Returns:
            Whether it is unlike those before it, so that the buffer may well refuse it. Then its
            form and its fields, if it can travel as bare bytes.

        Raises:
            ValidationError: Not even an empty buffer would take it, and no subclass has a say.
        """
        key, fields = self._take_apart(write)
        form = self._forms.get(key)
        if form or not write.rows or isinstance(write.data, ReplayBuffer):
            return False, form, fields
        is_new = self._makes_trials and self._is_unlike_earlier_writes(write)
        if self._info.overrides or self._info.object_spec or write.method == "append_episode":
            return is_new, None, []  # The buffer may want the very objects, not their numbers.
        if self._root is None:
            self._root = Node.of(write.example(), batch_kind)
            self._unpack = codegen.unpacker(self._root, batch=False)
            key, fields = self._take_apart(write)
        if key and len(self._forms) < _MAX_FORMS:
            form = self._new_form(self._root, write, fields)
        if form:
            self._forms[key] = form
        return is_new, form, fields

    def count_rows(self, columns: Any) -> int:
        """Count the rows of a batch, by its first field."""
        if self._root:
            try:
                first = self._unpack(columns)[0]
                if type(first) is np.ndarray:
                    return len(first)
            except (ValidationError, TypeError):
                pass

        def kind_of(path: str, part: Any) -> type | None:
            return None if path in self._info.object_spec else batch_kind(path, part)

        for path, column in leaves(columns, kind_of).items():
            return count_rows(path, column)
        raise invalid("columns", "at least one field", describe(columns))

    def check_one_step_an_env(self, steps: Step, rows: int) -> None:
        """Refuse consecutive steps that came without `streams`, as a buffer's next read would.

        The real buffer cannot tell, since it is given the streams of every write.
        """
        if rows > self._most_envs and self._info.follows_links:
            buffer = EpisodeBuffer(rows, view=NStep(2, 1), spec=self._info.object_spec)
            try:
                ids = buffer.append_batch(steps)
            except ValidationError:
                return  # That is for `check` or a subclass to judge.
            buffer.get(ids[-1:])
            self._most_envs = rows

    def _is_unlike_earlier_writes(self, write: Write) -> bool:
        """Whether the trial buffer refuses `write`. If so, start again with an empty one."""
        streams = None if write.streams is None else 0
        if self._trial_buffer is not None:
            with suppress(ValidationError):  # The earlier writes may have been the wrong ones.
                write.apply(self._trial_buffer, streams, None)
                return False
        kind = EpisodeBuffer if self._info.episodes else ReplayBuffer
        empty = kind(1, spec=self._info.object_spec)
        try:
            write.apply(empty, streams, None)
        except ValidationError:
            if not self._info.overrides:
                raise
            self._makes_trials = False  # The subclass takes input that no plain buffer would.
        self._forms.clear()
        self._root = None
        self._trial_buffer = empty
        return True

    def _take_apart(self, write: Write) -> tuple[Hashable, list[Array]]:
        """Return a key for the form of `write`, and its fields. The key is None if it has none."""
        if self._root is None or not write.rows:
            return None, []
        try:
            if write.method == "append":
                return self._key_and_fields(write, write.data, 0)
            if write.method == "append_batch":
                key, fields = self._key_and_fields(write, write.data, 1)
                if set(map(len, fields)) == {write.rows}:
                    return key, fields
            elif isinstance(write.data, list | tuple):
                parts = [self._key_and_fields(write, row, 0) for row in write.data]
                keys, rows = zip(*parts, strict=True)
                if keys.count(keys[0]) == write.rows:
                    # All the rows of the first field, then those of the next.
                    return keys[0], list(chain(*zip(*rows, strict=True)))
        except (ValidationError, TypeError, OverflowError):
            pass
        return None, []

    def _key_and_fields(
        self, write: Write, nest: Any, row_axes: int
    ) -> tuple[Hashable, list[Array]]:
        """Return a key of the call, types and shapes, and the fields of `nest` as NumPy's."""
        key: list[Any] = [write.method, write.priorities is None]
        fields = []
        for value in self._unpack(nest):
            kind = type(value)
            key.append(kind)
            if kind in _AS_NUMPY:
                value = _AS_NUMPY[kind](value)
            elif kind not in _NUMPY_SCALARS:
                value = np.asarray(value if kind is np.ndarray else _to_array(value), order="C")
                key += value.dtype, value.shape[row_axes:]
            fields.append(value)
        return tuple(key), fields

    def _new_form(self, root: Node, write: Write, fields: list[Array]) -> Form | None:
        """Return None if some value needs a check or a conversion that a form does not show."""
        if write.method == "append_batch":
            columns = [(field.dtype, field.shape[1:]) for field in fields]
        else:  # The first row of each field.
            columns = [(field.dtype, field.shape) for field in fields[:: write.rows]]
        dtypes = {path: each[0] for path, each in zip(root.field_paths(), columns, strict=True)}
        nones = {node.path for node in root.walk() if node.kind is NoneType}
        if self._info.episodes:
            nones.discard("extras")  # Any other None is a field of objects.
            if dtypes["terminated"].kind != "b" or dtypes["truncated"].kind != "b":
                return None
        if nones or not REAL_DTYPES.issuperset(dtypes.values()):
            return None
        return Form(root, columns, write)


def _to_array(value: Any) -> Array:
    """Convert a tensor or a list of one kind of Python number. Raise `TypeError` for all else."""
    is_plain_list = type(value) is list and set(map(type, value)) in ({bool}, {int}, {float})
    if is_plain_list or is_tensor(value):
        return as_array("transition", value)
    raise TypeError("not numbers")


def disconnect(address: str) -> None:
    """Free the descriptors that writers in this process hold for an inbox that has closed."""
    for writer in list(_alive):
        if writer._address_ == address:
            writer._sender_ = None


def _start_afresh_in_child() -> None:
    for writer in list(_alive):
        _inherited.append(writer._sender_)
        writer.__attrs_post_init__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_child)
