"""One ordinary buffer as it runs inside a Ray actor, and what it remembers through a crash."""

import json
import os
import pickle
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rlparts.episodes.step import Step
from rlparts.nest import Node, attribute_names, batch_kind
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.contents import Batch
from rlparts.replay.joining import draws_in_parts, joint_ids, pick_rows, rehearse_update
from rlparts.replay.samplers import Sampler
from rlparts.replay.storage.ring import PADDING
from rlparts.saving.atomic_file import replacing
from rlparts.validation import MAX_COUNT, Array, check_instance, import_extra, invalid
from rlparts.writers.write import Write, WriteReceiver
from rlparts.writers.writer import BufferInfo

ray: Any = import_extra("ray", "ray")

_MAX_KILLS = 3  # A call is given up once the shard has died this often in the middle of it.
_RESERVE = 2**16  # Serials set aside on disk at a time, so that few writes wait for the disk.


class Plan(NamedTuple):
    """What one shard is built from. The first five are the options of `ShardedReplay`."""

    make_buffer: Callable[[], ReplayBuffer[Any]]
    shards: int
    checkpoint_dir: Path | None
    allow_pickle: bool
    classes: tuple[type, ...]
    run: str  # The same for all shards of one `ShardedReplay`.
    shard: int


class ShardInfo(NamedTuple):
    """What the learner must know of a shard's buffer."""

    sampler: Sampler
    buffer: BufferInfo
    capacity: int
    in_parts: bool  # Whether a batch can be put together from several shards.


class Status(NamedTuple):
    """How a shard stands."""

    rows: int
    drawable: int  # The rows that its sampler can choose from.
    needed: int  # The drawable rows that a learner last needed, of all shards.
    mass: float  # The sum of `priority ** alpha` over the drawable rows.
    highest: float  # The priority of a new row.
    starts: int  # How often it has started, in all runs on its directory.
    issued: int
    inserted: int
    sampled: int
    lost: int
    writers: int  # Those that have written, and are not known to have left.
    refusal: str  # Why it refused a write, if no caller has been told yet.


class Receipt(NamedTuple):
    """A write that was dealt with, and the buffer's next id after it."""

    number: int
    next_id: int


class Journal:
    """A restored buffer issues its lost ids again, so rows go by serials, which never repeat.

    Each start of the shard opens a range of serials, beyond all that were reserved before. The
    file is one line of counters, overwritten in place, and then the rest as JSON.

    Attributes:
        writes: Each writer's latest writes, with the writer that wrote last at the end.
        kills: By its token, how often a call was under way when the shard died.
    """

    def __init__(self, path: Path | None, run: str, next_id: int, restarted: bool) -> None:
        self.path = path
        self.run = run
        self.next_id = next_id
        self.inserted = self.sampled = self.lost = 0
        self.writes: dict[str, list[Receipt]] = {}
        self.kills: Counter[str] = Counter()
        self.ranges = np.zeros((1, 2), np.int64)  # `[first serial, first id]` of each range.
        self._call = 0  # The token of the call that is under way.
        self._file: IO[bytes] | None = None
        saved_run = self._read(path) if path and path.exists() else None
        if restarted and saved_run != run:
            raise RuntimeError(
                f"A shard restarted, but {path} is gone or belongs to a newer ShardedReplay."
                " Every node must see the same checkpoint_dir."
            )
        self.commit()

    def _read(self, path: Path) -> Any:
        """Take up the file's serials and, within one run, its counts. Return the file's run."""
        counters, state = map(json.loads, path.read_text().splitlines())
        self.lost = max(0, counters[0] - self.next_id)
        self.ranges = np.array(state["starts"]).clip(max=[MAX_COUNT, self.next_id])
        self.ranges = np.vstack([self.ranges, [max(state["reserved"], self.issued), self.next_id]])
        if state["run"] == self.run:
            self.lost += state["lost"]
            self.inserted, self.sampled, last_call = counters[1:]
            self.kills.update(state["kills"])
            self.kills[str(last_call)] += 1
            for writer, writes in state["writes"].items():
                saved = [Receipt(*write) for write in writes if write[1] <= self.next_id]
                if saved:
                    self.writes[writer] = saved
        return state["run"]

    @property
    def issued(self) -> int:
        """The next serial."""
        return int(self.ranges.item(-1, 0) + self.next_id - self.ranges.item(-1, 1))

    def serials(self, ids: Array) -> Array:
        """Return the serials of these ids of the buffer."""
        first_serials, first_ids = self.ranges.T
        which = first_ids[1:].searchsorted(ids, "right")
        return np.asarray(ids + (first_serials - first_ids)[which])

    def ids(self, serials: Array) -> tuple[Array, Array]:
        """Return the buffer's ids, and a mask of those that no crash took."""
        first_serials, first_ids = self.ranges.T
        which = first_serials[1:].searchsorted(serials, "right")
        ids = serials - (first_serials - first_ids)[which]
        return ids, ids < np.append(first_ids[1:], self.next_id)[which]

    def note(self, next_id: int, call: int = 0) -> None:
        """Record the counts, and which call is under way. No serial may leave before this."""
        self.inserted += next_id - self.next_id
        self.next_id = next_id
        self._call = call
        if self._file and self.issued > self._reserved:
            self.commit()
        elif self._file:
            self._file.seek(0)
            self._file.write(self._counters())

    def commit(self) -> None:
        """Put everything on disk, where it outlasts the machine too."""
        if self.path is None:
            return
        if self._file and not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
            raise RuntimeError(f"A newer ShardedReplay has taken over {self.path.parent}.")
        reserved = self.issued + _RESERVE
        state = {
            "run": self.run,
            "lost": self.lost,
            "writes": self.writes,
            "kills": self.kills,
            "starts": self.ranges.tolist(),
            "reserved": reserved,
        }
        if self._file:
            self._file.close()  # Windows replaces no open file.
        try:
            with replacing(str(self.path)) as file:
                file.write(self._counters() + json.dumps(state).encode())
            self._reserved = reserved
        finally:
            if self.path.exists():  # After an error, the old file still serves.
                self._file = self.path.open("r+b", buffering=0)

    def _counters(self) -> bytes:
        return b"[%20d,%20d,%20d,%20d]\n" % (self.next_id, self.inserted, self.sampled, self._call)


class Host:
    """Builds its shard on the first call, so that an error in doing so reaches the caller."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._shard: Shard | None = None

    def call(self, token: int, method: str, *arguments: Any) -> Any:
        """Run a method of the shard. `token` is the same each time that this call is sent."""
        shard = self._shard = self._shard or Shard(self._plan)
        if shard.journal.kills[str(token)] >= _MAX_KILLS:
            raise RuntimeError(
                f"Shard {self._plan.shard} died {_MAX_KILLS} times during this {method}, which is"
                " now given up. It may have run out of memory, or your buffer's code may crash."
            )
        shard.journal.note(shard.next_id, token)
        try:
            return getattr(shard, method)(*arguments)
        finally:
            shard.journal.note(shard.next_id)


class Shard:
    """Outside the shard a row goes by its serial, and `joining` adds the shard's index to that."""

    def __init__(self, plan: Plan) -> None:
        self._buffer = check_instance("make_buffer's result", plan.make_buffer(), ReplayBuffer)
        self._plan = plan
        self._path = journal_path = None
        if plan.checkpoint_dir:
            self._path = plan.checkpoint_dir / f"shard-{plan.shard}-of-{plan.shards}.npz"
            journal_path = self._path.with_suffix(".journal")
            self._restore(self._path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Ray's own, about its internals.
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self.journal = Journal(journal_path, plan.run, self.next_id, restarted)
        self._receiver = WriteReceiver(self._buffer, first_stream=1)  # Whole episodes take 0.
        view = getattr(self._buffer, "view", None)  # With no length, T differs between parts.
        self._in_parts = draws_in_parts(self._buffer) and (view is None or view.length is not None)
        self._refusals: dict[str, str] = {}  # By writer.
        self._writers: set[str] = set()
        self._copies: Counter[str] = Counter()
        self._sampler_state = b""
        self._needed = 0

    def _restore(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob("shard-*-of-*.npz"):
            saved = other.stem.rpartition("-")[2]
            if saved != str(self._plan.shards):
                raise invalid("shards", f"{saved}, as in {path.parent}", str(self._plan.shards))
            if not path.exists() and not path.with_suffix(".journal").exists():
                raise invalid("checkpoint_dir", "the files of every shard", f"no {path}")
        if path.exists():
            self._buffer.restore(path, allow_pickle=self._plan.allow_pickle)

    @property
    def next_id(self) -> int:
        """The id that the buffer will give its next row."""
        return self._buffer.stored_ids().stop

    def describe(self) -> ShardInfo:
        """Tell the learner what kind of buffer this is."""
        buffer = self._buffer
        return ShardInfo(buffer.sampler, BufferInfo(buffer), buffer.capacity, self._in_parts)

    def sync(
        self, sampler_state: bytes, needed: int = 0, updates: tuple[Array, Array] | None = None
    ) -> Status:
        """Take what a learner sends, if anything, and report. `updates` are serials and errors."""
        buffer, journal = self._buffer, self.journal
        self._set_sampler(sampler_state)
        self._needed = needed or self._needed
        if updates:
            serials, errors = updates
            ids, kept = journal.ids(serials)
            buffer.update_priorities(ids[kept], errors[kept])
        mass = highest = 0.0
        if buffer.priorities:
            mass = buffer.priorities.total()  # First, as it settles the priorities of new rows.
            highest = buffer.priorities.highest
        drawable = buffer.count_drawable()
        return Status(
            rows=len(buffer),
            drawable=min(drawable, getattr(buffer.sampler, "window", None) or drawable),
            needed=self._needed,
            mass=mass,
            highest=highest,
            starts=len(journal.ranges),
            issued=journal.issued,
            inserted=journal.inserted,
            sampled=journal.sampled,
            lost=journal.lost,
            writers=len(self._writers),
            refusal=next(iter(self._refusals.values()), ""),
        )

    def raise_highest(self, highest: float) -> None:
        """Give later rows at least this priority, which another shard has reported."""
        priorities: Any = self._buffer.priorities
        priorities.total()  # It settles the priorities of the rows so far.
        priorities.highest = max(priorities.highest, highest)

    def write(self, writer: str, number: int, oldest: int, payload: tuple[bytes, Any]) -> bool:
        """Store a pickled `Write` once. Return False if it came early, and must be sent again.

        Args:
            number: Counts this writer's writes.
            oldest: The number of the first write that it still waits for.
        """
        writes = self.journal.writes
        receipts = [receipt for receipt in writes.get(writer, []) if receipt.number >= oldest]
        turn = receipts[-1].number + 1 if receipts else oldest
        if number != turn:  # After a crash, Ray sends calls again in any order.
            return number < turn  # An earlier one is stored already.
        self._writers.add(writer)
        try:
            write: Write = pickle.loads(payload[0], buffers=payload[1])
            self._check_classes(write.example())
            self._receiver.store(writer, write)
        except Exception as error:
            self._receiver.note_refusal(writer)
            self._refusals.setdefault(writer, str(error))
            raise
        finally:
            writes.pop(writer, None)
            writes[writer] = [*receipts, Receipt(number, self.next_id)]
        # A writer that has no row left has no episode to continue, and may well be gone.
        while True:
            idle = next(iter(writes))
            if writes[idle][-1].next_id >= self._buffer.stored_ids().start:
                return True
            del writes[idle]
            self.release(idle)

    def release(self, writer: str) -> None:
        """Note that a writer has left, and give its streams to the next."""
        self._writers.discard(writer)
        self._receiver.release(writer)

    def forget_refusals(self, writer: str | None) -> None:
        """Note that this writer has raised its refusal, or with None that a learner has."""
        if writer is None:
            self._refusals.clear()
        else:
            self._refusals.pop(writer, None)

    def count_copy(self, name: str) -> int:
        """Count one more copy of the pickle `name`, and return how many there are."""
        self._copies[name] += 1
        return self._copies[name]

    def draw(self, sizes: list[int], seed: int, seen: Status, sampler_state: bytes) -> Any:
        """Return True, and then a batch of each size, or None for a size of 0.

        All of these are False if rows were lost since `seen`, which the sizes came from. Parts of a
        prioritized batch carry, for weights, masses in proportion to their probability.
        """
        now = self.sync(sampler_state)
        if now.starts != seen.starts or now.drawable < min(seen.drawable, max(sizes)):
            return [False] * (1 + len(sizes))
        rng = np.random.default_rng(seed)
        # The learner chose this shard by the mass it saw, whatever has been written since.
        scale = seen.mass / (now.mass or 1)
        batches = [self._draw_one(size, rng, scale) if size else None for size in sizes]
        self.journal.sampled += sum(sizes)
        return True, *batches

    def _draw_one(self, size: int, rng: np.random.Generator, scale: float) -> Batch[Any]:
        buffer: Any = self._buffer
        data, ids, weights = buffer.sample_batch(size, seed=rng)
        prioritization = buffer.sampler.prioritization
        if self._in_parts and prioritization:
            drawn = ids if ids.ndim == 1 else ids[:, buffer.view.before]
            weights = buffer.get_priorities(drawn) ** prioritization.alpha * scale
        ids = joint_ids(self.journal.serials(ids), self._plan.shard, self._plan.shards)
        return Batch(data, ids, weights)

    def update(self, serials: Array, values: Any, rehearse: bool) -> int:
        """The buffer's `update`. To `rehearse` it is to check `values`, and change nothing."""
        ids, kept = self.journal.ids(serials)
        if ids.ndim == 2:
            ids = np.where(kept, ids, PADDING)
        else:
            ids, values = ids[kept], pick_rows(values, kept)
        if not len(ids):
            return 0
        if rehearse:
            rehearse_update(self._buffer, ids, values)
            return 0
        return self._buffer.update(ids, values)

    def save(self, sampler_state: bytes) -> None:
        """Write the checkpoint."""
        assert self._path
        for row in self._buffer[:1]:  # A subclass may store classes of its own.
            self._check_classes(row)
        self._set_sampler(sampler_state)
        self.journal.commit()  # First, so that it lists every write that the checkpoint holds.
        self._buffer.save(self._path, allow_pickle=self._plan.allow_pickle)

    def _check_classes(self, nest: Any) -> None:
        """A checkpoint only names classes. Tell now, not after a crash, that one is unknown."""
        if self._path is None:
            return
        known = {kind.__name__ for kind in (Step, *self._plan.classes)}
        for node in Node.of(nest, batch_kind).walk():
            kind = node.kind
            if kind and attribute_names(kind) and kind.__name__ not in known:
                remedy = "A shard needs it to read its checkpoint."
                raise invalid("classes", f"the class {kind.__name__}", "no such class", remedy)

    def _set_sampler(self, state: bytes) -> None:
        if state and state != self._sampler_state:
            self._buffer.sampler.restore_state(pickle.loads(state))
            self._sampler_state = state
