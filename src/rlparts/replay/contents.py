"""All that a `ReplayBuffer` holds, and what its calls do with that once they have the lock."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rlparts.nest import Node
from rlparts.replay.priorities import Priorities, Prioritization
from rlparts.replay.samplers import BUILT_IN_DRAWS, IntegerSeed, Sampler, TooFewRows, checked_draw
from rlparts.replay.stats import Stats
from rlparts.replay.storage import codegen
from rlparts.replay.storage.fields import Misfit
from rlparts.replay.storage.layout import Layout, Leaves, count_batch
from rlparts.replay.storage.ring import NamedIds, Subset, assigning, at_once
from rlparts.replay.storage.storage import Storage
from rlparts.validation import Array, State, check_count, invalid, require

OnSample: TypeAlias = Callable[[Any, Generator], Any]
Ids: TypeAlias = NDArray[np.int64]

_LARGE_BATCH = 4096
_MAX_BATCH = 2**32

if TYPE_CHECKING:
    import typing_extensions  # Type checkers have it. The default spares users an annotation.

    T = typing_extensions.TypeVar("T", default=Any)

    class Batch(NamedTuple, Generic[T]):
        data: T
        ids: Ids
        weights: NDArray[np.float32]

else:
    T = TypeVar("T")

    class Batch(NamedTuple):  # Python 3.10 has no generic named tuples, but `Batch[T]` works.
        """The rows of one draw.

        Attributes:
            data: A transition with one `[B, ...]` array a field, or what the view makes of it.
            ids: `[B]` int64, for `update`, `update_priorities` and `get`.
            weights: `[B]` float32 importance weights, which are all 1 for a uniform draw.
        """

        data: Any
        ids: Ids
        weights: NDArray[np.float32]


@functools.lru_cache(4)
def shared_ones(size: int) -> NDArray[np.float32]:
    """Weights to copy, which takes a quarter of the time of `np.ones`."""
    return np.ones(size, np.float32)


class Transitions:
    """Rows, their priorities, and the count of draws. `restore` swaps this object whole.

    Attributes:
        reads_rows_as_stored: Whether a batch holds just the rows that were drawn, unchanged.
        reads_can_fail: Whether a user's view or function runs on what is read.
    """

    reads_rows_as_stored, reads_can_fail = True, False

    def __init__(self, layout: Layout, settings: Prioritization | None) -> None:
        self.storage = Storage(layout)
        self.ring = layout.ring
        self.draws = DrawCounter()
        self.priorities = None if settings is None else Priorities(self.ring, settings)

    # Writing. Many rows come with their `[N]` streams, if they are steps, and their priorities.

    def append_batch(self, columns: Any, streams: Array | None, priorities: Array | None) -> Ids:
        layout = self.storage.layout
        try:
            ids: Ids = layout.append_batch(columns, streams)
        except Misfit:
            return self.write(*layout.batch_leaves(columns), streams, priorities)
        if priorities is not None:
            self.prioritize(ids, priorities)
        return ids

    def write(
        self, root: Node | None, leaves: Leaves, streams: Array | None, priorities: Array | None
    ) -> Ids:
        """Store rows that were taken apart, and return their ids. If too many, the last stay."""
        storage, rows = self.storage, count_batch(leaves)
        ids = np.arange(self.ring.next_id, self.ring.next_id + rows, dtype=np.int64)
        if root is None or not rows:  # No rows say nothing about the fields.
            return ids
        if storage.layout.root not in (None, root):  # Another thread has set the structure since.
            root, leaves = storage.layout.stack(list(map(codegen.builder(root), *leaves.values())))
            return self.write(root, leaves, streams, priorities)
        with storage.attempt():
            leaves = storage.fit(root, leaves, rows)
            excess = max(0, rows - self.ring.capacity)
            if excess:
                for path, values in leaves.items():
                    storage.layout.fields[path].encode(values[:excess])  # Its column may refuse.
            kept = {path: values[excess:] for path, values in leaves.items()}
            kept_streams = None if streams is None else streams[excess:]
            encoded = storage.layout.encode(kept, kept_streams)
            if excess:
                self._skip(excess, leaves, streams)
            storage.write(encoded, kept_streams)
        self.prioritize(ids, priorities)
        return ids

    def _skip(self, count: int, leaves: Leaves, streams: Any) -> None:
        """Drop all rows, and use up the first `count` ids of a batch larger than the buffer.

        The skipped rows' leaves and streams are for `Steps`, which overrides this.
        """
        stop = self.ring.next_id + count
        vars(self.ring).update(first_id=stop, next_id=stop)

    def merge(self, source: Any, priorities: Array | None) -> Ids:
        """Store all rows of another buffer's contents."""
        ids = np.arange(self.ring.next_id, self.ring.next_id + source.ring.count, dtype=np.int64)
        with self.storage.attempt():
            self.storage.fit_rows_of(source.storage)
        size = min(4 * source.storage.layout.rows_per_chunk, self.ring.capacity)
        self._copy_chunks(source, source.ring.chunks(size))
        self.prioritize(ids, priorities)
        return ids

    def _copy_chunks(self, source: Any, chunks: Iterable[Array]) -> None:
        for slots in chunks:
            self.append_batch(source.storage.layout.read(slots), None, None)

    def update(self, ids: NamedIds, values: Mapping[Any, Any]) -> None:
        with self.storage.attempt():
            _, _, plan = self.storage.plan_update(ids, values)
        at_once(assigning(plan))

    def clear(self) -> None:
        self.storage.clear()

    def require_priorities(self) -> Priorities:
        if self.priorities is None:
            raise invalid("sampler", "a Prioritized one, for priorities", "one that keeps none")
        return self.priorities

    def first_priorities(self, errors: Any, rows: int) -> Array | None:
        """Check the `priorities=` of a write, which come as errors."""
        if errors is None:
            return None
        return self.require_priorities().from_errors("priorities", errors, (rows,))

    def merged_priorities(self, source: Transitions, errors: Any) -> Array | None:
        """Return merged rows' priorities: from `errors`, or the source's if both have some."""
        if errors is not None or not self.priorities or not source.priorities:
            return self.first_priorities(errors, source.ring.count)
        values = source.priorities.get(np.arange(source.ring.first_id, source.ring.next_id))
        limit = self.priorities.limit
        require("priorities", values, values <= limit, f"at most {limit:.3g}, under this alpha")
        return values

    def prioritize(self, ids: Ids, priorities: Array | None) -> None:
        """Set the priorities of ids that were just issued, some of which may be gone already."""
        if priorities is not None:
            stored = ids >= self.ring.first_id
            self.require_priorities().set(ids[stored], priorities[stored])

    # Drawing

    def draw(
        self,
        sampler: Sampler,
        size: int,
        rng: Generator,
        on_sample: OnSample | None,
        as_list: bool = False,
    ) -> Batch[Any]:
        """Draw `size` rows. With `as_list`, `Batch.data` is a list of them, by ascending id."""
        if type(size) is not int or not 0 < size <= _MAX_BATCH:
            size = check_count("batch_size", size, 1, _MAX_BATCH)
        ring, drawable = self.ring, self.update_drawable(check_links=True)
        count = ring.next_id - ring.first_id if drawable is None else len(drawable)
        built_in = type(sampler).draw in BUILT_IN_DRAWS
        # An error must leave `rng` as it was. After numbers were drawn, only users' code can fail,
        # or the memory for a large batch.
        can_fail = not built_in or on_sample or self.reads_can_fail or self.storage.layout.decodes
        random_state = rng.bit_generator.state if can_fail or size > _LARGE_BATCH else None
        try:
            if not count:
                raise TooFewRows(
                    "batch_size: expected at most the rows there are, got an empty buffer."
                )
            if built_in:
                indices, weights = sampler.draw(count, size, rng, self.priorities)
            else:
                indices, weights = checked_draw(sampler, count, size, rng, self.priorities)
            ids = ring.ids_of(indices) if drawable is None else drawable[indices]
            if as_list or type(rng) is IntegerSeed:
                order = ids.argsort(kind="stable")
                ids, weights = ids[order], None if weights is None else weights[order]
            return self.batch_of(ids, weights, rng, on_sample, as_list)
        except BaseException as error:
            if random_state is not None:
                rng.bit_generator.state = random_state
            if isinstance(error, MemoryError):
                raise invalid("batch_size", "a batch that fits in memory", str(size)) from error
            if isinstance(error, TooFewRows) and count < min(size, ring.count):
                expected = f"at most the {count} rows that can be drawn, of {ring.count} stored"
                raise invalid("batch_size", expected, str(size), self._why_not_all()) from None
            raise

    def batch_of(
        self,
        ids: Ids,
        weights: Any,
        rng: Generator,
        on_sample: OnSample | None,
        as_list: bool = False,
    ) -> Batch[Any]:
        """Make a batch of the rows that were chosen, and count them as drawn."""
        if as_list and on_sample is None and self.reads_rows_as_stored:
            data, shown_ids = self.storage.layout.rows(self.ring.slots(ids)), ids
        else:
            data, shown_ids = self.read(ids, rng)
            if on_sample is not None:
                data = on_sample(data, rng)
                if data is None:
                    expected = "a function that returns the batch"
                    raise invalid("on_sample", expected, "one that gave None")
            if as_list:
                data = self.storage.layout.rows_of_batch(data, len(ids))
        self.draws.note(ids, self.ring.next_id)
        return Batch(data, shown_ids, shared_ones(len(ids)).copy() if weights is None else weights)

    def read(self, ids: Ids, rng: Generator | None) -> tuple[Any, Ids]:
        """Return `Batch.data` and `Batch.ids`. `get` passes no `rng`."""
        return self.storage.layout.read(self.ring.slots(ids)), ids

    def update_drawable(self, check_links: bool = False) -> Subset | None:
        """Bring up to date which ids can be drawn. Returns them, or None if all can."""
        return None

    def drawable_ids(self, window: int | None) -> Ids:
        """Return the newest `window` of the ids that can be drawn, or all, in a new array."""
        drawable = self.update_drawable(check_links=True)
        count = self.ring.count if drawable is None else len(drawable)
        indices = np.arange(max(0, count - (window or count)), count, dtype=np.int64)
        return self.ring.ids_of(indices) if drawable is None else drawable[indices]

    def take_drawable(self, ids: Ids, size: int) -> tuple[Ids, Ids]:
        """Return the first `size` of `ids` that can be drawn, and the ids that come after them."""
        drawable = self.update_drawable()
        taken = ids[:0]
        while len(ids) and len(taken) < size:
            missing = size - len(taken)
            more, ids = ids[:missing], ids[missing:]
            more = more[(more >= self.ring.first_id) & (more < self.ring.next_id)]
            if drawable is not None:
                more = more[drawable.mask[self.ring.slots(more)]]
            taken = np.concatenate([taken, more])
        return taken, ids

    def _why_not_all(self) -> str:
        """Say why some rows cannot be drawn."""
        return ""

    # Counts and checkpoints

    def nbytes(self) -> int:
        rows = sum(self.storage.layout.nbytes_by_path().values())
        return rows + (self.priorities.nbytes if self.priorities else 0)

    def stats(self) -> Stats:
        ring = self.ring
        drawn, ages = self.draws.totals()
        ratio = drawn / (ring.next_id or 1)
        age = ages / (drawn or 1)
        return Stats(ring.count, ring.next_id, drawn, ratio, age, self.nbytes())

    def checkpoint_state(self) -> State:
        drawn, ages = self.draws.totals()
        return self.storage.checkpoint_state() | {
            "priorities": self.priorities and self.priorities.checkpoint_state(),
            "draws": {"drawn": drawn, "ages": ages},
        }

    @contextlib.contextmanager
    def restore_state(self, state: State) -> Iterator[None]:
        drawn = check_count("drawn", state["draws"]["drawn"], 0)
        self.draws.reset(drawn, check_count("ages", state["draws"]["ages"], 0, 2**128))
        with contextlib.ExitStack() as parts:
            parts.enter_context(self.storage.restore_state(state))
            if self.priorities:
                parts.enter_context(self.priorities.restore_state(state["priorities"]))
            yield


class DrawCounter:
    """Counts the drawn rows and their ages. Summing many batches at once keeps a draw quick."""

    def __init__(self) -> None:
        self._drawn = self._ages = 0
        self._recent: list[tuple[bytes, int]] = []  # A batch's ids, and the next id at that time.

    def note(self, ids: Array, next_id: int) -> None:
        self._recent.append((ids.tobytes(), next_id))
        if len(self._recent) * len(ids) > 8192:
            self.reset(*self.totals())

    def totals(self) -> tuple[int, int]:
        """Return how many rows were drawn, and the sum of their ages."""
        ids = np.frombuffer(b"".join([batch for batch, _ in self._recent]), np.int64)
        newest_ids = [len(batch) // 8 * (next_id - 1) for batch, next_id in self._recent]
        return self._drawn + len(ids), self._ages + sum(newest_ids) - int(ids.sum())

    def reset(self, drawn: int, ages: int) -> None:
        """Replace the totals. It is one statement, so that Ctrl-C cannot count a batch twice."""
        self._drawn, self._ages, self._recent = drawn, ages, []

    def mark(self) -> tuple[Any, ...]:
        """Return what `rewind` needs to forget all later draws, those of other threads too."""
        return self._drawn, self._ages, self._recent.copy()

    def rewind(self, mark: tuple[Any, ...]) -> None:
        self._drawn, self._ages, self._recent = mark
