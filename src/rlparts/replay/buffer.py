"""`ReplayBuffer`: the public face of storage, samplers and checkpoints."""

from __future__ import annotations

import copy
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import attrs
import numpy as np

from rlparts.replay import checkpoint
from rlparts.replay.memory import Memory, check_scratch_dir
from rlparts.replay.priorities import Priorities
from rlparts.replay.samplers import (
    BUILT_IN_DRAWS,
    Prioritized,
    Sampler,
    Uniform,
    check_draw,
    generator_for,
)
from rlparts.replay.spec import Spec, check_spec
from rlparts.replay.storage import Storage
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    as_generator,
    check_count,
    check_flag,
    check_instance,
    checked,
    describe,
    invalid,
    require,
)

T = TypeVar("T")
Seed: TypeAlias = "int | np.random.Generator | None"

_ITERATION_BYTES = 2**18
_FROZEN = attrs.setters.frozen


class Batch(NamedTuple):
    """`data` is a transition with one `[B, ...]` array a field; `ids` and `weights` are `[B]`."""

    data: Any
    ids: Array
    weights: Array


@functools.lru_cache(4)
def _ones(size: int) -> Array:
    """Copying these is quicker than `np.ones`."""
    return np.ones(size, np.float32)


def _check_sampler(sampler: Sampler | None) -> Sampler:
    return Uniform() if sampler is None else check_instance("sampler", sampler, Sampler)


@attrs.define(slots=False, eq=False, repr=False)
class ReplayBuffer(Subclassable):
    """Holds the newest `capacity` transitions, unchanged, and draws batches of them.

    Index 0 is the oldest transition. Ids count arrivals, and are never reused. `spec` pins dtypes
    by path. With `scratch_dir`, the columns live in temporary files there.
    """

    capacity: int = attrs.field(**checked(check_count, "capacity", fixed=True))
    rng: np.random.Generator = attrs.field(
        default=None, alias="seed", kw_only=True, repr=False, **checked(as_generator, "seed")
    )
    sampler: Sampler = attrs.field(
        default=None, converter=_check_sampler, kw_only=True, on_setattr=_FROZEN
    )
    spec: Spec = attrs.field(default=None, converter=check_spec, kw_only=True, on_setattr=_FROZEN)
    scratch_dir: str | None = attrs.field(
        default=None, converter=check_scratch_dir, kw_only=True, on_setattr=_FROZEN
    )
    _lock: threading.RLock = attrs.field(init=False, repr=False, factory=threading.RLock)

    def __attrs_post_init__(self) -> None:
        self._storage = self._new_storage()

    @functools.cached_property
    def _storage(self) -> Storage:
        """For a subclass whose own `__attrs_post_init__` does not call ours."""
        return self._new_storage()

    # Writing

    def append(self, transition: Any) -> int:
        """Store a copy of `transition`, and give its id."""
        self._lock.acquire()  # A `with` block would take a tenth of this call's time.
        try:
            return self._storage.one.append(transition)  # type: ignore[no-any-return]
        finally:
            self._lock.release()

    def extend(self, transitions: Iterable[Any]) -> Array:
        """Store all of `transitions` or, on an error, none. Gives their ids."""
        if type(self).append is not ReplayBuffer.append:
            return self._append_each((item, {}) for item in self._iterate(transitions))
        stacked = self._storage.stack(self._iterate(transitions))
        with self._lock:
            return self._storage.write_batch(self._storage.check_stacked(*stacked))

    def append_batch(self, columns: Any) -> Array:
        """Store a transition whose every field has a leading axis, as rows. Gives their ids."""
        if type(self).append is not ReplayBuffer.append:
            return self._append_each((item, {}) for item in self._storage.split(columns))
        self._lock.acquire()
        try:
            return self._storage.many.append(columns)  # type: ignore[no-any-return]
        finally:
            self._lock.release()

    def update(self, ids: Any, values: Mapping[Any, Any]) -> int:
        """Overwrite the fields that `values` names, in rows still stored. Gives how many were."""
        with self._lock:
            ids, stored = self._storage.ring.check_ids(ids)
            self._storage.update(ids, stored, values)
            return len(ids) if stored is None else int(stored.sum())

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Set priorities to `|error| + epsilon`, in rows still stored. Gives how many were."""
        with self._lock:
            if self._storage.priorities is None:
                raise invalid("sampler", "a Prioritized one", repr(self.sampler))
            return self._storage.priorities.update(ids, errors)

    def clear(self) -> None:
        """Drop every row. Ids go on from where they were."""
        with self._lock:
            self._storage.clear()

    @staticmethod
    def _iterate(transitions: Iterable[Any]) -> Iterable[Any]:
        if isinstance(transitions, Mapping | str | bytes) or hasattr(transitions, "_fields"):
            remedy = "Use `append` for one transition, and `append_batch` for columns."
            raise invalid("transitions", "many transitions", describe(transitions), remedy)
        return check_instance("transitions", transitions, Iterable)

    def _append_each(self, rows: Iterable[tuple[Any, dict[str, Any]]]) -> Array:
        """Send `(transition, keywords)` pairs through a subclass's `append`."""
        ids: list[Any] = []
        thread, busy = threading.get_ident(), self._storage.appending_threads
        if thread in busy:
            remedy = "Call `super().append` once for each transition."
            raise invalid("append", "an override that ends", "one that calls itself", remedy)
        for row, keywords in rows:
            with self._lock:
                busy.add(thread)
                try:
                    ids.append(self.append(row, **keywords))
                finally:
                    busy.discard(thread)
        return np.array([id_ for id_ in ids if id_ is not None], np.int64)

    # Reading

    def sample(self, batch_size: int, seed: Seed = None) -> list[Any]:
        """Draw a list of transitions, by ascending index."""
        return self._draw(batch_size, seed, self._read_rows)[0]

    def sample_batch(self, batch_size: int, seed: Seed = None) -> Batch:
        """Make the same draw as `sample`, with one array a field."""
        data, ids, weights = self._draw(batch_size, seed, self._read)
        weights = _ones(len(ids)).copy() if weights is None else weights
        return tuple.__new__(Batch, (data, ids, weights))

    def get(self, ids: Any) -> Any:
        """Read these rows, as `Batch.data`."""
        with self._lock:
            ids, stored = self._storage.ring.check_ids(ids)
            if stored is not None:
                require("ids", ids, stored, "ids that are still stored")
            if self._storage.root is None:
                raise invalid("ids", "ids that are stored", "a buffer that never held a row")
            return self._read(ids, None)

    def _draw(
        self, batch_size: int, seed: Seed, read: Callable[[Array, Any], T]
    ) -> tuple[T, Array, Array | None]:
        if type(batch_size) is not int or batch_size < 1:
            batch_size = check_count("batch_size", batch_size)
        before = None
        self._lock.acquire()
        try:
            storage, sampler = self._storage, self.sampler
            count = storage.ring.count
            rng = self.rng if seed is None else generator_for(sampler, seed)
            if not count:
                raise invalid("batch_size", "at most the rows stored", "an empty buffer")
            built_in = type(sampler).draw in BUILT_IN_DRAWS
            # Only users' code can fail after random numbers were drawn.
            if (storage.relabels or not built_in) and isinstance(rng, np.random.Generator):
                before = rng.bit_generator.state
            draw = sampler.draw(count, batch_size, rng, storage.priorities)
            indices, weights = draw if built_in else check_draw(draw, count, batch_size)
            ids = storage.ring.ids(indices)
            return read(ids, rng), ids, weights
        except BaseException:
            if before is not None:
                rng.bit_generator.state = before
            raise
        finally:
            self._lock.release()

    def _read(self, ids: Array, rng: np.random.Generator | None) -> Any:
        storage = self._storage
        return storage.read(storage.ring.slots(ids))

    def _read_rows(self, ids: Array, rng: np.random.Generator | None) -> list[Any]:
        return self._storage.rows(self._storage.ring.slots(ids))

    # As a sequence

    def __len__(self) -> int:
        with self._lock:
            return self._storage.ring.count

    def __getitem__(self, index: int | slice) -> Any:
        with self._lock:
            ring = self._storage.ring
            ids = range(ring.first_id, ring.next_id)
            if isinstance(index, slice):
                ids = ids[index]
                return self._storage.rows(ring.slots(np.arange(ids.start, ids.stop, ids.step)))
            if not -len(ids) <= operator.index(index) < len(ids):
                raise IndexError(f"index {index} is out of range for {len(ids)} rows")
            return self._storage.rows(np.array([ids[index] % ring.capacity]))[0]

    def __iter__(self) -> Iterator[Any]:
        """Yield the rows that are stored now, less any that are dropped before their turn."""
        start, stop = 0, self._storage.ring.next_id
        while True:
            with self._lock:
                ring = self._storage.ring
                step = 1 + min(1024, _ITERATION_BYTES * ring.capacity // (self.nbytes + 1))
                start = max(start, ring.first_id)
                ids = np.arange(start, min(start + step, stop, ring.next_id))
                rows = self._storage.rows(ring.slots(ids))
            if not rows:
                return
            yield from rows
            start += step

    @property
    def nbytes(self) -> int:
        """The bytes allocated for all `capacity` rows, less those of objects in object fields."""
        return self._storage.nbytes

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} of {self.capacity} rows, {self.sampler!r}>"

    # Checkpoints

    def save(self, path: checkpoint.Path, *, allow_pickle: bool = False) -> None:
        """Write one `.npz` file, which replaces the old one only once it is whole."""
        with self._lock:
            state = {
                "settings": self._settings(),
                "rng": self.rng.bit_generator.state,
                **self._small_state(),
                "storage": self._storage.to_state(),
            }
            checkpoint.write(path, state, check_flag("allow_pickle", allow_pickle))

    def restore(self, path: checkpoint.Path, *, allow_pickle: bool = False) -> None:
        """Become the saved buffer. This one needs its settings, and at least its capacity."""
        with self._lock:
            with checkpoint.read(path, check_flag("allow_pickle", allow_pickle)) as state:
                checkpoint.check_settings(state["settings"], self._settings())
                storage, rng = self._new_storage(), checkpoint.generator(state["rng"])
                storage.load(state["storage"])
            before = [(part, Subclassable.__getstate__(part)) for part in (self, self.sampler)]
            try:
                self._become(storage, state)
            except BaseException:
                for part, attributes in before:
                    Subclassable.__setstate__(part, attributes)
                raise
            # In place if it can be, since the caller may hold the generator too.
            if type(rng.bit_generator) is type(self.rng.bit_generator):
                self.rng.bit_generator.state = rng.bit_generator.state
            else:
                self.rng = rng

    def checkpoint_state(self) -> dict[str, Any]:
        """Override this and `restore_state` to save a subclass's own state, as plain data."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Take back what `checkpoint_state` gave. The rows are already in place."""
        if state and type(self).restore_state is ReplayBuffer.restore_state:
            remedy = "Restore it into the subclass that saved it."
            raise invalid("checkpoint", "no state of a subclass", f"{list(state)}", remedy)

    def _small_state(self) -> dict[str, Any]:
        return {"sampler": self.sampler.checkpoint_state(), "subclass": self.checkpoint_state()}

    def _become(self, storage: Any, small_state: Mapping[str, Any]) -> None:
        self._storage = storage
        self.sampler.restore_state(small_state["sampler"])
        self.restore_state(small_state["subclass"])

    def _settings(self) -> dict[str, Any]:
        return {
            "kind": "ReplayBuffer",
            "capacity": self.capacity,
            "spec": {path: dtype.name for path, dtype in self.spec.items()},
            "sampler": {"class": type(self.sampler).__name__, **self.sampler.settings()},
        }

    def _new_storage(self) -> Storage:
        storage = self._empty_storage(Memory(self.scratch_dir))
        if isinstance(self.sampler, Prioritized):
            alpha, epsilon = self.sampler.alpha, self.sampler.epsilon
            storage.priorities = Priorities(storage.ring, alpha, epsilon, storage.memory)
        return storage

    def _empty_storage(self, memory: Memory) -> Storage:
        return Storage(self.capacity, self.spec, memory)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # The copy is made under the lock, and of the stored rows alone.
            rows = copy.deepcopy(self._storage.to_state())
            return super().__getstate__() | {"_lock": None, "_storage": (checkpoint.VERSION, rows)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, storage = state["_storage"]
        checkpoint.check_version(version)
        check_scratch_dir(state["scratch_dir"])
        super().__setstate__(state | {"_lock": threading.RLock()})
        self._storage = self._new_storage()
        self._storage.load(storage)
