"""`ReplayBuffer`: the public calls, and the lock around them."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeAlias, overload

import attrs
import numpy as np
from numpy.typing import NDArray

from rlparts.nest import name_of
from rlparts.randomness import to_generator
from rlparts.replay import bulk, drawing, forking, merging
from rlparts.replay.batch import Batch, Ids, T
from rlparts.replay.contents import Transitions
from rlparts.replay.drawing import OnSample
from rlparts.replay.fields import Misfit
from rlparts.replay.memory import Memory, to_scratch_dir
from rlparts.replay.persistent import Persistent
from rlparts.replay.priorities import Priorities
from rlparts.replay.ring import Ring
from rlparts.replay.samplers import IntegerSeed, Sampler, Uniform
from rlparts.replay.spec import Spec, to_spec
from rlparts.replay.stats import Description, FieldRow, Stats
from rlparts.replay.storage import Storage, count_in
from rlparts.validation import Array, check_count, check_flag, check_instance

__all__ = ["Batch", "ReplayBuffer"]

CallSeed: TypeAlias = int | np.integer[Any] | np.random.Generator | None

_FIXED = attrs.setters.frozen


def _to_capacity(capacity: float) -> int:
    return check_count("capacity", capacity)


def _to_sampler(sampler: Sampler | None) -> Sampler:
    return Uniform() if sampler is None else check_instance("sampler", sampler, Sampler)


def _to_on_sample(function: OnSample | None) -> OnSample | None:
    return None if function is None else check_instance("on_sample", function, Callable)


@attrs.define(slots=False, eq=False, repr=False)
class ReplayBuffer(Persistent, Generic[T]):
    """Holds the newest `capacity` transitions, unchanged, and draws batches of them.

    A transition is any nest of dicts, lists, tuples, dataclasses and attrs instances, with numbers,
    arrays or objects for leaves. The first one sets the structure and the shapes. Index 0 is the
    oldest stored transition. Ids count arrivals from 0, and are never reused.

    Inputs are copied, outputs are the caller's own, a call that raises changes nothing, and threads
    can share a buffer. `ReplayBuffer[T]` tells a type checker the transitions' type.

    Args:
        capacity: How many transitions it holds.
        seed: An integer, `SeedSequence` or `Generator` for `rng`. Assigning it reseeds.
        sampler: Chooses the rows of a batch. The default is `Uniform()`.
        spec: A dtype or a `Column` for some paths, such as `{"obs.pixels": np.uint8}`.
        scratch_dir: A directory in which to keep the rows, in temporary files, instead of RAM.
        on_sample: `on_sample(data, rng) -> data`, which each drawn batch goes through.
    """

    capacity: int = attrs.field(converter=_to_capacity, on_setattr=_FIXED)
    rng: np.random.Generator = attrs.field(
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
        default=None, alias="on_sample", converter=_to_on_sample, kw_only=True, repr=False
    )

    def _assemble_(self) -> None:
        self._lock_ = forking.new_lock(self)
        self._contents_: Transitions = self._new_contents_()

    def _new_contents_(self) -> Transitions:
        storage = Storage(Ring(self.capacity), self.spec, Memory(self.scratch_dir))
        return Transitions(storage, self.sampler.prioritization)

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
            # Straight to the generated writer, for speed. Priorities catch up at the next draw.
            storage = self._contents_.storage
            try:
                return storage.layout.append(transition, None)
            except Misfit:
                pass
            return storage.append_slowly(transition)

    def extend(self, transitions: Iterable[T], *, priorities: Any = None) -> Ids:
        """Store all of `transitions` or, on an error, none.

        Args:
            transitions: Any iterable. Another buffer is merged, with its priorities if both have
                them.
            priorities: `[N]` errors, from which the rows get their first priorities.

        Returns:
            `[N]` ids.

        Raises:
            ValidationError: As `append`, naming the row.
        """
        if isinstance(transitions, ReplayBuffer):
            return self._merge_(transitions, priorities)
        if type(self).append is not ReplayBuffer.append:
            rows, first = bulk.counted(self._contents_, bulk.check_many(transitions), priorities)
            return bulk.append_each(self._contents_, self._lock_, self.append, rows, first)
        stacked = self._contents_.storage.stack(bulk.check_many(transitions))
        with self._lock_, self._contents_.storage.trying():
            contents = self._contents_
            first = bulk.first_priorities(contents, priorities, stacked.rows)
            ids = contents.write(contents.storage.fit_stacked(stacked))
            return bulk.prioritize(contents, ids, first)

    def append_batch(self, columns: T, *, priorities: Any = None) -> Ids:
        """Store B transitions that come as one, with a leading axis on every field.

        Args:
            columns: Each field is a `[B, ...]` array, or a list with one entry a row.
            priorities: `[B]` errors, from which the rows get their first priorities.

        Returns:
            `[B]` ids.

        Raises:
            ValidationError: As `append`, and for leading axes that differ.
        """
        if type(self).append is not ReplayBuffer.append:
            return ReplayBuffer.extend(
                self, self._contents_.storage.split(columns), priorities=priorities
            )
        with self._lock_:
            contents = self._contents_
            try:
                if priorities is None:
                    return contents.storage.layout.append_batch(columns, None)
            except Misfit:
                pass
            with contents.storage.trying():
                leaves = contents.storage.fit_batch(columns)
                first = bulk.first_priorities(contents, priorities, count_in(leaves))
                return bulk.prioritize(contents, contents.write(leaves), first)

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """Overwrite some fields of the rows that are still stored. Of repeated ids the last wins.

        Args:
            ids: `[B]`, or `[B, T]` in which -1 is skipped.
            values: `[B, ...]` or `[B, T, ...]` arrays by path, such as `{"extras.value": v}`.

        Returns:
            How many of the ids were still stored.

        Raises:
            ValidationError: For an id that was never issued, an unknown path, or a value that
                `append` would refuse.
        """
        with self._lock_:
            selection = self._contents_.storage.ring.select(ids)
            self._contents_.update(selection, values)
            stored = selection.stored
            return len(selection.ids) if stored is None else int(np.count_nonzero(stored))

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Set priorities to `|error| + epsilon`, in the rows that are still stored.

        Args:
            ids: `[B]`, or `[B, T]` in which -1 is skipped.
            errors: In the shape of `ids`, with or without a last axis of 1. Tensors are fine.

        Returns:
            How many of the ids were still stored.

        Raises:
            ValidationError: For NaN or infinity, or if the sampler is not `Prioritized`.
        """
        with self._lock_:
            priorities = bulk.priorities_of(self._contents_)
            return priorities.update(self._contents_.storage.ring.select(ids), errors)

    def clear(self) -> None:
        """Drop every row. Ids go on from where they were."""
        with self._lock_:
            self._contents_.clear()

    def _merge_(self, source: ReplayBuffer[Any], errors: Any) -> Ids:
        source = copy.copy(source) if source is self else source
        one, other = sorted((self, source), key=id)  # One order, so that two merges cannot jam.
        with one._lock_, other._lock_:
            first = merging.priorities_for(self._contents_, source._contents_, errors)
            return self._take_rows_of_(source, first)

    def _take_rows_of_(self, source: ReplayBuffer[Any], priorities: Array | None) -> Ids:
        contents = self._contents_
        if type(self).append is not ReplayBuffer.append:
            return bulk.append_each(contents, self._lock_, self.append, source, priorities)
        storage = source._contents_.storage
        fit = contents.storage.fit_batch
        ids = merging.merge(contents.storage, storage, lambda data, _: contents.write(fit(data)))
        return bulk.prioritize(contents, ids, priorities)

    # Drawing

    def sample(self, batch_size: int, seed: CallSeed = None) -> list[T]:
        """Draw a list of transitions, by ascending index.

        Args:
            batch_size: How many.
            seed: A `Generator` to use in place of `rng`, or an integer. With an integer, `Uniform`
                gives the rows at `sorted(RandomState(seed).choice(len(self), batch_size,
                replace=False))`, at a cost in proportion to the buffer.

        Raises:
            ValidationError: If there are too few rows to draw, or every priority is 0.
        """
        rng = self._generator_(seed)
        with self._lock_:
            batch = drawing.draw(
                self._contents_, self.sampler, batch_size, rng, self._hook_(), as_list=True
            )
        rows: list[T] = batch.data
        return rows

    def sample_batch(self, batch_size: int, seed: CallSeed = None) -> Batch[T]:
        """Draw the rows that `sample` would, as one `[B, ...]` array a field.

        The rows are in random order, so any slice of the batch is a fair sample. With an integer
        `seed` they are by ascending index.

        Returns:
            `Batch(data, ids, weights)`.

        Raises:
            ValidationError: As `sample`.
        """
        rng = self.rng if seed is None else self._generator_(seed)
        with self._lock_:
            return drawing.draw(self._contents_, self.sampler, batch_size, rng, self._hook_())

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
        with self._lock_:
            rng = self._generator_(seed)
            epoch = drawing.Epoch(self._contents_, getattr(self.sampler, "window", None), rng)

        def next_batch() -> Batch[T] | None:
            with self._lock_:
                if len(ids := epoch.next_ids(self._contents_, size)) < least:
                    return None
                return drawing.read(self._contents_, ids, None, rng, self._hook_())

        return (batch for batch in iter(next_batch, None))

    def on_sample(self, data: Any, rng: np.random.Generator) -> Any:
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

    def _generator_(self, seed: CallSeed) -> np.random.Generator:
        if seed is None:
            return self.rng
        return seed if isinstance(seed, np.random.Generator) else IntegerSeed(seed)

    def _hook_(self) -> OnSample | None:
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
        """Give the `[B]` priorities of `[B]` ids, before `alpha` is applied.

        Raises:
            ValidationError: For an id that is not stored, or if the sampler is not `Prioritized`.
        """
        with self._lock_:
            priorities = bulk.priorities_of(self._contents_)
            return priorities.get(self._contents_.storage.ring.check_stored(ids))

    def stored_ids(self) -> range:
        """Give the ids that are stored, from the oldest to the newest."""
        with self._lock_:
            return self._contents_.storage.ring.ids

    def count_drawable(self) -> int:
        """Give how many rows a sampler can choose among. Only a view makes that less than `len`."""
        with self._lock_:
            drawable = self._contents_.drawable(audit=False)
            return len(self) if drawable is None else len(drawable)

    @property
    def priorities(self) -> Priorities | None:
        """The priorities, as a sampler sees them. None unless the sampler is `Prioritized`."""
        with self._lock_:
            self._contents_.drawable(audit=False)  # Which tells the priorities of them.
            return self._contents_.priorities

    def stats(self) -> Stats:
        """Give the counts of stored, appended and drawn rows, and what follows from them."""
        with self._lock_:
            return self._contents_.stats()

    @property
    def nbytes(self) -> int:
        """The bytes of all `capacity` slots, and of the stored frames and rows of varying size.

        It leaves out the objects in object fields.
        """
        with self._lock_:
            return self._contents_.nbytes

    def describe(self) -> str:
        """Give a table of each field's path, shape, dtype and bytes, and the `stats`, as text."""
        return self._description_().as_text()

    def _repr_html_(self) -> str:
        return self._description_().as_html()

    def _description_(self) -> Description:
        with self._lock_:
            sizes, rows = self._contents_.nbytes_by_path(), []
            for path, field in self._contents_.storage.layout.fields.items():
                name = name_of(path) if path.isprintable() else repr(path)
                about = str(field.shape), field.dtype.name, type(field.column).__name__
                rows.append(FieldRow(name, *about, f"{sizes[path]:,}"))
            return Description(ReplayBuffer.__repr__(self)[1:-1], rows, self._contents_.stats())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} of {self.capacity} rows, {self.sampler!r}>"

    def __len__(self) -> int:
        with self._lock_:
            return self._contents_.storage.ring.count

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
        """Yield the rows that are stored now, less any that are dropped before their turn."""
        start, stop = 0, self._contents_.storage.ring.next_id
        while True:
            with self._lock_:
                ring, layout = self._contents_.storage.ring, self._contents_.storage.layout
                ids = range(max(start, ring.first_id), min(stop, ring.next_id))
                ids = ids[: min(1024, layout.rows_per_chunk)]
                rows = layout.rows(ring.slots_of(ids))
            if not rows:
                return
            yield from rows
            start = ids.stop


_NO_OVERRIDE = ReplayBuffer.on_sample
