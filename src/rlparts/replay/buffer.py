"""`ReplayBuffer`: the public calls, and the lock around them."""

import copy
import copyreg
import functools
import html
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, SupportsIndex, TypeAlias, overload

import attrs
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rlparts import randomness
from rlparts.nest import name_of
from rlparts.randomness import to_generator
from rlparts.replay import forking
from rlparts.replay.columns import Spec, describe_entry, to_spec
from rlparts.replay.contents import Batch, Ids, OnSample, T, Transitions
from rlparts.replay.priorities import Priorities
from rlparts.replay.samplers import IntegerSeed, Prioritized, Sampler, Uniform
from rlparts.replay.stats import Stats, as_text
from rlparts.replay.storage.layout import Layout, count_batch
from rlparts.replay.storage.memory import Memory, to_scratch_dir
from rlparts.replay.storage.ring import Ring
from rlparts.saving import checkpoint, older_formats, pickling
from rlparts.saving.state import VERSION
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    State,
    check_count,
    check_flag,
    check_instance,
    checked,
    describe,
    invalid,
)

CallSeed: TypeAlias = int | np.integer[Any] | Generator | None

_FIXED = attrs.setters.frozen


def _to_capacity(capacity: float) -> int:
    return check_count("capacity", capacity)


def _to_sampler(sampler: Sampler | None) -> Sampler:
    return Uniform() if sampler is None else check_instance("sampler", sampler, Sampler)


def check_many(transitions: Iterable[Any]) -> Iterable[Any]:
    """Refuse what can be iterated, but not by transition: a dict, a named tuple, a data frame."""
    by_field = hasattr(transitions, "_fields") or hasattr(transitions, "columns")
    if by_field or isinstance(transitions, Mapping | str | bytes):
        remedy = "Use `append` for one transition, and `append_batch` for a dict of columns."
        raise invalid("transitions", "many transitions", describe(transitions), remedy)
    return check_instance("transitions", transitions, Iterable)


@attrs.define(slots=False, eq=False, repr=False)
class ReplayBuffer(Subclassable, Generic[T]):
    """Holds the newest `capacity` transitions, unchanged, and draws batches of them.

    A transition is any nest of dicts, lists, tuples, dataclasses and attrs instances, with numbers,
    arrays or objects for leaves. The first one sets the structure and the shapes. Index 0 is the
    oldest stored transition. Ids count arrivals from 0, and are never reused. `len`, indexing and
    slices work as on a list. Iteration gives the rows that were stored when it began, less any
    that are dropped meanwhile.

    Inputs are copied, outputs are the caller's own, a call that raises changes nothing, and threads
    can share a buffer. `ReplayBuffer[T]` tells a type checker the transitions' type.
    `capacity`, `sampler`, `spec` and `scratch_dir` cannot be assigned later.

    Args:
        capacity: How many transitions it holds.
        seed: An integer, `SeedSequence` or `Generator` for `rng`. Assigning either reseeds.
        sampler: Chooses the rows of a batch. The default is `Uniform()`.
        spec: A dtype or a `Column` for some paths, such as `{"obs.pixels": np.uint8}`.
        scratch_dir: A directory in which to keep the rows, in temporary files, instead of RAM.
        on_sample: `on_sample(data, rng) -> data`, which each drawn batch goes through.
    """

    capacity: int = attrs.field(converter=_to_capacity, on_setattr=_FIXED)
    rng: Generator = attrs.field(
        default=None, alias="seed", converter=to_generator, kw_only=True, repr=False
    )
    sampler: Sampler = attrs.field(
        default=None, converter=_to_sampler, kw_only=True, on_setattr=_FIXED
    )
    spec: Spec = attrs.field(default=None, converter=to_spec, kw_only=True, on_setattr=_FIXED)
    scratch_dir: str | None = attrs.field(
        default=None, converter=to_scratch_dir, kw_only=True, on_setattr=_FIXED
    )
    _on_sample_: OnSample | None = attrs.field(
        default=None,
        alias="on_sample",
        kw_only=True,
        repr=False,
        **checked(check_instance, "on_sample", Callable, optional=True),
    )

    # The fields that the contents are built from, and so travel ahead of them in a pickle.
    _FIELDS_: ClassVar[tuple[str, ...]] = ("capacity", "sampler", "spec", "scratch_dir")

    def _assemble_(self) -> None:
        self._lock_ = forking.new_lock(self)
        self._contents_ = self._new_contents_()

    def _new_contents_(self) -> Transitions:
        layout = Layout(Ring(self.capacity), Memory(self.scratch_dir), self.spec)
        return Transitions(layout, self.sampler.prioritization)

    # Writing

    def append(self, transition: T) -> int:
        """Store a copy of one transition.

        Returns:
            Its id.

        Raises:
            ValidationError: For another structure or shape than before, a value that its field
                cannot hold, or a capacity that cannot be allocated.
        """
        with self._lock_:
            return self._contents_.storage.append(transition)

    def extend(self, transitions: Iterable[T], *, priorities: Any = None) -> Ids:
        """Store all of `transitions` or, on an error, none.

        Args:
            transitions: Any iterable. Another buffer is merged, with its priorities if both have
                them.
            priorities: `[N]` errors, from which the rows get their first priorities.

        Returns:
            `[N]` int64 ids.

        Raises:
            ValidationError: As `append`, naming the row; for a dict, a named tuple or a data
                frame in place of many transitions; and for `priorities` as `update_priorities`.
        """
        if isinstance(transitions, ReplayBuffer):
            return self._merge_(transitions, priorities)
        return self._extend_(check_many(transitions), priorities, {})

    def append_batch(self, columns: T, *, priorities: Any = None) -> Ids:
        """Store B transitions that come as one, with a leading axis on every field.

        Args:
            columns: Each field is a `[B, ...]` array, or a list with one entry a row.
            priorities: `[B]` errors, from which the rows get their first priorities.

        Returns:
            `[B]` int64 ids.

        Raises:
            ValidationError: As `extend`, and for leading axes that differ.
        """
        if self._overrides_append_():
            return self._extend_(self._contents_.storage.layout.unbatch(columns), priorities, {})
        with self._lock_:
            contents = self._contents_
            if priorities is not None:
                rows = count_batch(contents.storage.layout.batch_leaves(columns)[1])
                priorities = contents.first_priorities(priorities, rows)
            return contents.append_batch(columns, None, priorities)

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """Overwrite some fields of the rows that are still stored. Of repeated ids the last wins.

        Args:
            ids: `[B]`, or `[B, T]` in which -1 is skipped.
            values: `[B, ...]` or `[B, T, ...]` arrays by path, such as `{"extras.value": v}`.

        Returns:
            How many of the ids were still stored.

        Raises:
            ValidationError: For an id that was never issued, an unknown path, or a value that
                lacks the leading axes of `ids` or that `append` would refuse.
        """
        with self._lock_:
            named = self._contents_.ring.check_ids(ids)
            self._contents_.update(named, values)
            return len(named.ids) if named.is_stored is None else int(named.is_stored.sum())

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Set priorities to `|error| + epsilon`, in the rows that are still stored.

        Of repeated ids the last wins.

        Args:
            ids: `[B]`, or `[B, T]` in which -1 is skipped.
            errors: In the shape of `ids`, with or without a last axis of 1. Tensors are fine.

        Returns:
            How many of the ids were still stored.

        Raises:
            ValidationError: For NaN, infinity, a priority or `priority ** alpha` above 1e280, or
                an id that was never issued, or if the sampler is not `Prioritized`.
        """
        with self._lock_:
            priorities = self._contents_.require_priorities()
            named = self._contents_.ring.check_ids(ids)
            ids = named.ids
            values = priorities.from_errors("errors", errors, named.shape, named.unpadded)
            if named.is_stored is not None:
                ids, values = ids[named.is_stored], values[named.is_stored]
            priorities.set(ids, values)
            return len(ids)

    def clear(self) -> None:
        """Drop every row. The fields stay, and ids go on from where they were."""
        with self._lock_:
            self._contents_.clear()

    def _overrides_append_(self) -> bool:
        return type(self).append is not ReplayBuffer.append

    def _extend_(self, rows: Iterable[Any], errors: Any, keywords: dict[str, Any]) -> Ids:
        """Store rows as `append(row, **keywords)` would."""
        priorities = None
        if errors is not None:
            if not isinstance(rows, list):  # A generator may reuse its arrays.
                rows = list(map(copy.deepcopy, rows))
            priorities = self._contents_.first_priorities(errors, len(rows))
        if self._overrides_append_():
            return self._append_each_(functools.partial(self.append, **keywords), rows, priorities)
        root, leaves = self._contents_.storage.layout.stack(rows)  # A slow iterator holds no lock.
        streams = np.full(count_batch(leaves), keywords["stream"]) if keywords else None
        with self._lock_:
            return self._contents_.write(root, leaves, streams, priorities)

    def _merge_(self, source: Any, errors: Any) -> Ids:
        source = copy.copy(source) if source is self else source
        one, other = sorted((self, source), key=id)  # One order, so that two merges cannot jam.
        with one._lock_, other._lock_:
            priorities = self._contents_.merged_priorities(source._contents_, errors)
            if self._overrides_append_():
                return self._merge_each_(source, priorities)
            return self._contents_.merge(source._contents_, priorities)

    def _merge_each_(self, source: Any, priorities: Array | None) -> Ids:
        """Merge through a subclass's `append`. `EpisodeBuffer` overrides it to keep episodes."""
        return self._append_each_(self.append, source, priorities)

    def _append_each_(
        self, append: Callable[[Any], int | None], rows: Iterable[Any], priorities: Array | None
    ) -> Ids:
        """Send rows through a subclass's `append`. What it stores for a row gets that priority."""
        # The stack is asked, since a mark of our own would outlive a Ctrl-C.
        code, frame = ReplayBuffer._append_each_.__code__, sys._getframe().f_back
        while frame:
            if frame.f_code is code and frame.f_locals["self"] is self:
                remedy = "Call `super().append` once for each transition."
                raise invalid("append", "an override that ends", "one that calls itself", remedy)
            frame = frame.f_back
        ids, contents = [], self._contents_
        for number, row in enumerate(rows):
            with self._lock_:
                first_id = contents.ring.next_id
                ids.append(append(row))
                if priorities is not None:
                    new = np.arange(first_id, contents.ring.next_id)
                    contents.prioritize(new, np.full(len(new), priorities[number]))
        return np.array([id_ for id_ in ids if id_ is not None], np.int64)

    # Drawing

    def sample(self, batch_size: int, seed: CallSeed = None) -> list[T]:
        """Draw a list of transitions, by ascending index.

        Args:
            batch_size: How many, from 1 to 2**32.
            seed: A `Generator` to use in place of `rng`, or an integer. With an integer, `Uniform`
                gives the rows at `sorted(RandomState(seed).choice(len(self), batch_size,
                replace=False))`, at a cost in proportion to the buffer.

        Raises:
            ValidationError: If there are too few rows to draw, the batch does not fit in memory,
                every priority is 0, or an integer `seed` is outside 0 to 2**32 - 1.
        """
        rng = self._generator_(seed)
        with self._lock_:
            batch = self._contents_.draw(
                self.sampler, batch_size, rng, self._on_sample_or_none_(), as_list=True
            )
        return batch.data  # type: ignore[no-any-return]

    def sample_batch(self, batch_size: int, seed: CallSeed = None) -> Batch[T]:
        """Draw the rows that `sample` would, as one `[B, ...]` array a field.

        The rows are in random order, so any slice of the batch is a fair sample. With an integer
        `seed` they are by ascending index.

        Returns:
            `Batch(data, ids, weights)`, with int64 `[B]` ids and float32 `[B]` weights, which are
            all 1 for a uniform draw.

        Raises:
            ValidationError: As `sample`.
        """
        rng = self.rng if seed is None else self._generator_(seed)
        with self._lock_:
            return self._contents_.draw(self.sampler, batch_size, rng, self._on_sample_or_none_())

    def epoch(
        self, batch_size: int, *, drop_last: bool = False, seed: CallSeed = None
    ) -> Iterator[Batch[T]]:
        """Go once through the rows that can be drawn now, shuffled, with weights of 1.

        Rows that are dropped before their turn are skipped. The sampler's `window` holds.

        Args:
            batch_size: The size of each batch but the last.
            drop_last: Whether to leave out a last batch that is smaller.
            seed: An integer or a `Generator` to use in place of `rng`.
        """
        size = check_count("batch_size", batch_size)
        least = size if check_flag("drop_last", drop_last) else 1
        rng = self._generator_(seed)
        with self._lock_:
            ids = self._contents_.drawable_ids(getattr(self.sampler, "window", None))
            rng.shuffle(ids)
        return self._batches_(ids, size, least, rng)

    def _batches_(self, left: Ids, size: int, least: int, rng: Generator) -> Iterator[Batch[T]]:
        """Yield those of `left` that can still be drawn, until fewer than `least` remain."""
        while True:
            with self._lock_:
                ids, left = self._contents_.take_drawable(left, size)
                if len(ids) < least:
                    return
                batch = self._contents_.batch_of(ids, None, rng, self._on_sample_or_none_())
            yield batch

    def on_sample(self, data: Any, rng: Generator) -> Any:
        """Change a drawn batch, for symmetries, augmentation or normalising. Override it freely.

        `sample`, `sample_batch` and `epoch` go through it, and `get` and indexing do not. This
        base calls the constructor's `on_sample`, if there is one.

        Args:
            data: What would be `Batch.data`. It is a copy, so it can be changed in place.
            rng: The generator of the draw, for any randomness.

        Returns:
            The new `Batch.data`, with the same B rows.
        """
        return self._on_sample_(data, rng) if self._on_sample_ else data

    def _generator_(self, seed: CallSeed) -> Generator:
        if seed is None:
            return self.rng
        return seed if isinstance(seed, Generator) else IntegerSeed(seed)

    def _on_sample_or_none_(self) -> OnSample | None:
        """`on_sample`, or None if it would do nothing."""
        method = self.on_sample
        return self._on_sample_ if getattr(method, "__func__", None) is _NO_OVERRIDE else method

    # Looking inside

    def get(self, ids: Any) -> T:
        """Read rows by id, as a `Batch.data`. It does not go through `on_sample`.

        Args:
            ids: `[B]`.

        Raises:
            ValidationError: For an id that is not stored.
        """
        with self._lock_:
            data: T = self._contents_.read(self._contents_.storage.check_stored(ids), None)[0]
            return data

    def get_priorities(self, ids: Any) -> NDArray[np.float64]:
        """Return the `[B]` priorities of `[B]` ids, before `alpha` is applied.

        Raises:
            ValidationError: For an id that is not stored, or if the sampler is not `Prioritized`.
        """
        with self._lock_:
            return self._contents_.require_priorities().get(self._contents_.ring.check_stored(ids))

    def stored_ids(self) -> range:
        """Return the ids that are stored, from the oldest to the newest."""
        with self._lock_:
            return self._contents_.ring.ids

    def count_drawable(self) -> int:
        """Count the rows that a sampler can choose among. Only a view makes it less than `len`.

        The sampler's `window` is not taken into account.
        """
        with self._lock_:
            drawable = self._contents_.update_drawable()
            return len(self) if drawable is None else len(drawable)

    @property
    def priorities(self) -> Priorities | None:
        """The priorities, as a sampler sees them. None unless the sampler is `Prioritized`."""
        with self._lock_:
            self._contents_.update_drawable()
            return self._contents_.priorities

    def stats(self) -> Stats:
        """Return the counts of stored, appended and drawn rows, and what follows from them."""
        with self._lock_:
            return self._contents_.stats()

    @property
    def nbytes(self) -> int:
        """The bytes of all `capacity` slots, and of the stored frames and rows of varying size.

        It includes priorities and links, and leaves out the objects in object fields.
        """
        with self._lock_:
            return self._contents_.nbytes()

    def describe(self) -> str:
        """Return a table of each field's path, shape, dtype and bytes, and the `stats`, as text."""
        table: list[tuple[str, ...]] = [("path", "shape", "dtype", "column", "bytes")]
        with self._lock_:
            layout = self._contents_.storage.layout
            for path, nbytes in layout.nbytes_by_path().items():
                field = layout.fields[path]
                name = name_of(path) if path.isprintable() else repr(path)
                column = type(field.column).__name__
                table.append((name, str(field.shape), field.dtype.name, column, f"{nbytes:,}"))
            return as_text(ReplayBuffer.__repr__(self)[1:-1], table, self._contents_.stats())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.describe())}</pre>"

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} of {self.capacity} rows, {self.sampler!r}>"

    def __len__(self) -> int:
        with self._lock_:
            return self._contents_.ring.count

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        with self._lock_:
            storage = self._contents_.storage
            ids = storage.ring.ids
            if isinstance(index, slice):
                return storage.layout.rows(storage.ring.slots_of(ids[index]))
            if not -len(ids) <= operator.index(index) < len(ids):
                raise IndexError(f"index {index} is out of range for {len(ids)} rows")
            return storage.layout.rows(np.array([ids[index] % self.capacity]))[0]

    def __iter__(self) -> Iterator[T]:
        """Yield the rows stored when iteration begins, less any dropped before their turn."""
        start, stop = 0, self._contents_.ring.next_id
        while True:
            with self._lock_:
                ring, layout = self._contents_.ring, self._contents_.storage.layout
                ids = range(max(start, ring.first_id), min(stop, ring.next_id))
                ids = ids[: min(1024, layout.rows_per_chunk)]
                rows = layout.rows(ring.slots_of(ids))
            if not rows:
                return
            yield from rows
            start = ids.stop

    # Checkpoints

    def save(self, path: checkpoint.Path, *, allow_pickle: bool = False) -> None:
        """Write one `.npz` file, which replaces the old one only once it is whole.

        Args:
            path: The file. Its folder must exist, and `~` is expanded.
            allow_pickle: Whether objects that are not plain data may be pickled into it.

        Raises:
            ValidationError: If an object needs pickle and that is not allowed, or the path names
                a FIFO, a socket or a device.
            OSError: If the file cannot be written. The old one then stays.
        """
        allow_pickle = check_flag("allow_pickle", allow_pickle)
        with checkpoint.writing(path, allow_pickle) as write, self._lock_:
            write(self._header_() | {"storage": self._contents_.checkpoint_state()})

    def restore(self, path: checkpoint.Path, *, allow_pickle: bool = False) -> None:
        """Become the saved buffer: its rows, ids, priorities and counts.

        The random state is the file's too if this buffer was built with the saved one's seed, or
        with a `Generator`. Any other buffer keeps its own.

        Args:
            path: A file from `save`, of this release or an earlier one.
            allow_pickle: Whether pickled objects in it may be loaded, which can run code.

        Raises:
            ValidationError: If the file is damaged, or this buffer has other settings or too small
                a capacity for the saved rows. The buffer then stays as it was.
            OSError: If the file cannot be opened.
        """
        with self._lock_:
            with checkpoint.reading(path, check_flag("allow_pickle", allow_pickle)) as state:
                state = older_formats.checkpoint_header(state, self)
                checkpoint.check_settings(state, self._settings_())
                version = state["version"]
                saved_contents = older_formats.contents(version, state["storage"], self)
                contents = self._new_contents_()
                with contents.restore_state(saved_contents):
                    pass  # A file's rows arrive at once.
                attributes = {"_contents_": contents, **self._saved_attributes_(state)}
                rng = randomness.from_state(state["rng"])
                sampler_state, own_state = state["sampler"], state["subclass"]
                if type(self.sampler) in (Uniform, Prioritized):  # Then an error is the file's.
                    copy.copy(self.sampler).restore_state(sampler_state)
            before = [(part, Subclassable.__getstate__(part)) for part in (self, self.sampler)]
            try:
                for name, value in attributes.items():
                    setattr(self, name, value)
                self.sampler.restore_state(sampler_state)
                self.restore_state(own_state)
                self.rng = randomness.restored(self.rng, rng, any_seed=version == 1)
            except BaseException:
                for part, old in before:
                    Subclassable.__setstate__(part, old)
                raise

    def checkpoint_state(self) -> State:
        """Override this and `restore_state` to save a subclass's own state, as plain data."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Take back what `checkpoint_state` gave. The rows are already in place."""
        if state and type(self).restore_state is ReplayBuffer.restore_state:
            remedy = "Restore it into the subclass that saved it, and give that a `restore_state`."
            raise invalid("checkpoint", "no state of a subclass", repr(state)[:200], remedy)

    def _settings_(self) -> State:
        """Return what must be equal for a checkpoint to be restored."""
        return {
            "kind": "ReplayBuffer",
            "spec": {path: describe_entry(entry) for path, entry in self.spec.items()},
            "sampler": {"class": type(self.sampler).__name__, **self.sampler.settings()},
        }

    def _header_(self) -> State:
        """Return all of a checkpoint but the contents."""
        return {
            "settings": self._settings_(),
            "rng": randomness.to_state(self.rng),
            "sampler": self.sampler.checkpoint_state(),
            "subclass": self.checkpoint_state(),
        }

    def _saved_attributes_(self, state: State) -> State:
        """Return the attributes that `restore` is to assign, besides the contents and `rng`."""
        return {}

    # Pickles and copies

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return copyreg.__newobj__, (type(self),), pickling.streamed_state(self)  # type: ignore[attr-defined]

    def __getstate__(self) -> State:
        state = super().__getstate__()
        return {k: v for k, v in state.items() if k not in ("_lock_", "_contents_", "scratch_dir")}

    def __setstate__(self, state: State) -> None:
        if hasattr(self, "_contents_"):
            super().__setstate__(state)
        else:  # Since format 2, the contents come before the attributes.
            attributes, contents = older_formats.pickled_buffer(state)
            with self._load_(1, attributes, contents):
                pass

    def __copy__(self) -> Any:
        return self._clone_(lambda value: value, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._clone_(lambda value: copy.deepcopy(value, memo), memo)

    def _clone_(self, copy_of: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = type(self).__new__(type(self))
        with self._lock_:
            fields, attributes = copy_of((self._fields_(), self.__getstate__()))
            with clone._load_(VERSION, fields, self._contents_.checkpoint_state()):
                pass
        clone.__setstate__(attributes)
        return clone

    def _fields_(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._FIELDS_}

    def _receive_(self, version: int, fields: State, outline: State) -> Any:
        """Start to fill an empty instance from a pickle. Pickles name this method."""
        return pickling.Receiver(outline, functools.partial(self._load_, version, fields))

    def _load_(self, version: int, fields: State, contents: State) -> AbstractContextManager[None]:
        scratch_dir = pickling.relocated(fields["scratch_dir"])
        Subclassable.__setstate__(self, fields | {"scratch_dir": scratch_dir})
        ReplayBuffer._assemble_(self)
        return self._contents_.restore_state(older_formats.contents(version, contents, self))


_NO_OVERRIDE = ReplayBuffer.on_sample
