"""One ordinary buffer, as it runs inside a Ray actor."""

from __future__ import annotations

import pickle
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlparts.episodes.step import Step
from rlparts.integrations.ray.journal import Journal, Receipt
from rlparts.nest import Node, attribute_names, batch_kind
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.contents import Batch
from rlparts.replay.joining import draws_in_parts, joint_ids, pick_rows, rehearse_update
from rlparts.replay.samplers import Sampler
from rlparts.replay.storage.ring import PADDING
from rlparts.validation import Array, check_instance, import_extra, invalid
from rlparts.writers.receiver import Receiver
from rlparts.writers.terms import Terms

ray: Any = import_extra("ray", "ray")

MAX_KILLS = 3  # A call is given up once the shard has died so often in the middle of it.


class Plan(NamedTuple):
    """What all the shards of one run are built from. The names are those of `ShardedReplay`."""

    make_buffer: Callable[[], ReplayBuffer[Any]]
    shards: int
    checkpoint_dir: Path | None
    allow_pickle: bool
    classes: tuple[type, ...]
    run: str


class Description(NamedTuple):
    """What the learner must know of a shard's buffer."""

    sampler: Sampler
    terms: Terms
    capacity: int
    in_parts: bool  # Whether a batch can be put together from several shards.


class Status(NamedTuple):
    """How a shard stands."""

    rows: int
    drawable: int  # The rows that its sampler can choose from.
    wanted: int  # The drawable rows that a learner last needed, of all shards.
    mass: float  # The sum of `priority ** alpha` over the drawable rows.
    highest: float  # The priority of a new row.
    starts: int
    issued: int
    inserted: int
    sampled: int
    lost: int
    writers: int  # Those that have written, and are not known to have left.
    refusal: str  # Why it refused a write, if no caller has been told yet.


class Ticket(NamedTuple):
    """Names a write. `oldest` is the number of the first that its writer still waits on."""

    writer: str
    number: int
    oldest: int


class Host:
    """Builds its shard on the first call, so that an error in doing so reaches the caller."""

    def __init__(self, plan: Plan, index: int) -> None:
        self._plan, self._index = plan, index
        self._shard: Shard | None = None

    def call(self, token: int, method: str, *arguments: Any) -> Any:
        """Run a method of the shard. `token` is the same each time that this call is sent."""
        shard = self._shard = self._shard or Shard(self._plan, self._index)
        if shard.journal.kills[str(token)] >= MAX_KILLS:
            raise RuntimeError(
                f"Shard {self._index} died {MAX_KILLS} times during this {method}, which is now"
                " given up. It may have run out of memory, or your buffer's code may crash."
            )
        shard.journal.note(shard.next_id, token)
        try:
            return getattr(shard, method)(*arguments)
        finally:
            shard.journal.note(shard.next_id)


class Shard:
    """Outside the shard a row goes by its serial, and `joining` adds the shard's index to that."""

    def __init__(self, plan: Plan, index: int) -> None:
        self._buffer = check_instance("make_buffer's result", plan.make_buffer(), ReplayBuffer)
        self._plan, self._index, directory = plan, index, plan.checkpoint_dir
        self._path = directory and directory / f"shard-{index}-of-{plan.shards}.npz"
        if self._path:
            self._restore(self._path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Ray's own, about its internals.
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        journal_path = self._path and self._path.with_suffix(".journal")
        self.journal = Journal(journal_path, plan.run, self.next_id, restarted)
        self._receiver = Receiver(self._buffer, first_stream=1)  # Whole episodes take 0.
        view = getattr(self._buffer, "view", None)  # With no length, T differs between parts.
        self._in_parts = draws_in_parts(self._buffer) and (view is None or view.length is not None)
        self._refusals: dict[str, str] = {}  # By writer.
        self._writers: set[str] = set()
        self._copies: Counter[str] = Counter()
        self._sampler_state, self._wanted = b"", 0

    def _restore(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob("shard-*-of-*.npz"):
            if (saved := other.stem.rpartition("-")[2]) != str(self._plan.shards):
                raise invalid("shards", f"{saved}, as in {path.parent}", str(self._plan.shards))
            if not path.exists() and not path.with_suffix(".journal").exists():
                raise invalid("checkpoint_dir", "the files of every shard", f"no {path}")
        if path.exists():
            self._buffer.restore(path, allow_pickle=self._plan.allow_pickle)

    @property
    def next_id(self) -> int:
        """The id that the buffer will give its next row."""
        return self._buffer.stored_ids().stop

    def describe(self) -> Description:
        """Tell the learner what kind of buffer this is."""
        buffer = self._buffer
        return Description(buffer.sampler, Terms.of(buffer), buffer.capacity, self._in_parts)

    def status(
        self,
        updates: tuple[Array, Array] | None = None,
        highest: float = 0,
        sampler_state: bytes = b"",
        wanted: int = 0,
    ) -> Status:
        """Take what a learner sends, if anything, and report. `updates` are serials and errors."""
        buffer, journal, mass = self._buffer, self.journal, 0.0
        self._set_sampler(sampler_state)
        self._wanted = wanted or self._wanted
        if updates:
            ids, kept = journal.ids(updates[0])
            buffer.update_priorities(ids[kept], updates[1][kept])
        if buffer.priorities:
            mass = buffer.priorities.total()  # First, as it settles the priorities of new rows.
            highest = buffer.priorities.highest = max(buffer.priorities.highest, highest)
        sizes = len(buffer), self._count_drawable(), self._wanted
        counts = len(journal.starts), journal.issued, journal.inserted, journal.sampled
        refusal = next(iter(self._refusals.values()), "")
        return Status(*sizes, mass, highest, *counts, journal.lost, len(self._writers), refusal)

    def write(self, ticket: Ticket, payload: tuple[bytes, list[Any]]) -> bool:
        """Store a pickled `Write` once. Gives False if it came before its turn, and must return."""
        writer, writes = ticket.writer, self.journal.writes
        receipts = writes.get(writer, [])
        turn = max(ticket.oldest, receipts[-1].number + 1 if receipts else 0)
        if ticket.number != turn:  # After a crash, Ray sends calls again in any order.
            return ticket.number < turn
        self._writers.add(writer)
        try:
            write = pickle.loads(payload[0], buffers=payload[1])
            self._check_classes(
                write.data[0] if write.method == "extend" and write.rows else write.data
            )
            self._receiver.store(writer, write)
        except Exception as error:
            self._receiver.note_refusal(writer)
            self._refusals.setdefault(writer, str(error))
            raise
        finally:
            writes.pop(writer, None)
            recent = [receipt for receipt in receipts if receipt.number >= ticket.oldest]
            writes[writer] = [*recent, Receipt(ticket.number, self.next_id)]
        # A writer that has no row left has no episode to continue, and may well be gone.
        while writes[idle := next(iter(writes))][-1].next_id < self._buffer.stored_ids().start:
            del writes[idle]
            self.release(idle)
        return True

    def release(self, writer: str) -> None:
        """Note that a writer has left, and give its streams to the next."""
        self._writers.discard(writer)
        self._receiver.release(writer)

    def forget_refusals(self, writer: str | None) -> None:
        """Note that this writer has raised its refusal, or with None that a learner has."""
        self._refusals = {w: text for w, text in self._refusals.items() if writer not in (w, None)}

    def count_copy(self, name: str) -> int:
        """Give 0 to the first copy of the pickle `name`, 1 to the next, and so on."""
        self._copies[name] += 1
        return self._copies[name] - 1

    def draw(self, sizes: list[int], seed: int, seen: Status, sampler_state: bytes) -> Any:
        """Give a batch of each size, or Nones if `seen`, which the sizes came from, is void.

        Parts of a prioritized batch carry, for weights, masses in proportion to their probability.
        """
        now, rng = self.status(None, 0, sampler_state), np.random.default_rng(seed)
        batches: list[Any] = [None] * len(sizes)
        if seen.starts == now.starts and now.drawable >= min(seen.drawable, max(sizes)):
            # The learner chose this shard by the mass it saw, whatever has been written since.
            batches = [self._draw_one(size, rng, seen.mass / (now.mass or 1)) for size in sizes]
            self.journal.sampled += sum(sizes)
        return batches if len(sizes) > 1 else batches[0]  # Ray unpacks only several results.

    def _draw_one(self, size: int, rng: np.random.Generator, scale: float) -> Batch[Any]:
        buffer: Any = self._buffer
        data, ids, weights = buffer.sample_batch(size, seed=rng)
        if self._in_parts and (prioritization := buffer.sampler.prioritization):
            drawn = ids if ids.ndim == 1 else ids[:, buffer.view.before]
            weights = buffer.get_priorities(drawn) ** prioritization.alpha * scale
        ids = joint_ids(self.journal.serials(ids), self._index, self._plan.shards)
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

    def _count_drawable(self) -> int:
        count = self._buffer.count_drawable()
        return min(count, getattr(self._buffer.sampler, "window", None) or count)

    def _check_classes(self, nest: Any) -> None:
        """A checkpoint only names classes. Tell now, not after a crash, that one is unknown."""
        if self._path is None:
            return
        known = {kind.__name__ for kind in (Step, *self._plan.classes)}
        for kind in filter(None, (node.kind for node in Node.of(nest, batch_kind).walk())):
            if attribute_names(kind) and kind.__name__ not in known:
                remedy = "A shard needs it to read its checkpoint."
                raise invalid("classes", f"the class {kind.__name__}", "no such class", remedy)

    def _set_sampler(self, state: bytes) -> None:
        if state and state != self._sampler_state:
            self._buffer.sampler.restore_state(pickle.loads(state))
            self._sampler_state = state
