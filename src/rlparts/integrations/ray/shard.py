"""One ordinary buffer, as it runs inside a Ray actor."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlparts.episodes.buffer import EpisodeBuffer
from rlparts.episodes.step import Step
from rlparts.integrations.ray.columns import select, structure
from rlparts.integrations.ray.journal import Journal
from rlparts.nest import Node, attribute_names
from rlparts.replay.buffer import Batch, ReplayBuffer
from rlparts.replay.samplers import BUILT_IN_DRAWS, Sampler
from rlparts.validation import Array, check_instance, import_extra, invalid

ray: Any = import_extra("ray", "ray")


class Unanswered(TimeoutError):
    """A call to a shard is still under way."""


class Status(NamedTuple):
    rows: int
    mass: float  # The sum of `priority ** alpha`.
    highest: float  # The mass of a new row.
    starts: int
    issued: int
    inserted: int
    sampled: int
    lost: int


class Host:
    """Builds its shard on the first call, so that an error in doing so reaches the caller."""

    def __init__(self, build: Callable[[], Shard]) -> None:
        self.build = build
        self.shard: Shard | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        self.shard = self.shard or self.build()
        return getattr(self.shard, method)(*arguments)


class Shard:
    """Outside the shard, a row's id is `serial * shards + index`."""

    def __init__(
        self,
        make_buffer: Callable[[], ReplayBuffer],
        index: int,
        shards: int,
        directory: Path | None,
        allow_pickle: bool,
        classes: tuple[type, ...],
        run: str,
    ) -> None:
        self.buffer = check_instance("make_buffer's result", make_buffer(), ReplayBuffer)
        self.index, self.shards, self.allow_pickle = index, shards, allow_pickle
        self.class_names = {kind.__name__ for kind in (Step, *classes)}
        self.path = directory and directory / f"shard-{index}-of-{shards}.npz"
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for other in self.path.parent.glob("shard-*-of-*.npz"):
                if (saved := other.stem.rpartition("-")[2]) != str(shards):
                    raise invalid("shards", f"{saved}, as in {directory}", str(shards))
                if not self.path.exists() and not self.path.with_suffix(".journal").exists():
                    raise invalid("checkpoint_dir", "the files of every shard", f"no {self.path}")
            if self.path.exists():
                self.buffer.restore(self.path, allow_pickle=allow_pickle)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Ray's own, about its internals.
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        journal_path = self.path and self.path.with_suffix(".journal")
        self.journal = Journal(journal_path, run, self.next_id, restarted)
        self.streams: dict[tuple[str, int], int] = {}
        self.sampler_state = b""

    @property
    def next_id(self) -> int:
        return self.buffer._storage.ring.next_id

    def describe(self) -> tuple[Sampler, bool]:
        """The sampler, and whether a batch can be drawn in parts. Users' code must see it whole."""
        sampler, plain = self.buffer.sampler, type(self.buffer).sample_batch
        return sampler, type(sampler).draw in BUILT_IN_DRAWS and plain is ReplayBuffer.sample_batch

    def status(self, updates: tuple[Array, Array] | None = None, highest: float = 0) -> Status:
        """Apply `(ids, errors)` and the other shards' highest mass, then report."""
        journal, priorities, mass = self.journal, self.buffer._storage.priorities, 0.0
        if updates:
            ids, kept = journal.ids(updates[0] // self.shards)
            self.buffer.update_priorities(ids[kept], updates[1][kept])
        if priorities:
            mass = priorities.total()  # First, as it settles the masses of the rows so far.
            highest = priorities.highest = max(priorities.highest, highest)
        counts = journal.issued, journal.inserted, journal.sampled, journal.lost
        return Status(len(self.buffer), mass, highest, len(journal.starts), *counts)

    def write(
        self,
        ticket: tuple[str, int, int],
        method: str,
        arguments: dict[str, Any],
        priorities: Array | None,
    ) -> None:
        """`ticket` is the writer, this write's number, and the oldest number it still waits on."""
        writer, number, oldest = ticket
        writes = self.journal.writes.setdefault(writer, [])
        if any(number == write[0] or number < write[2] for write in writes):
            return  # Ray sent it again.
        self._check_write(method, arguments, priorities)
        first_id = self.next_id
        try:
            ends = self._ends_of_rows(lambda: getattr(self, method)(writer, **arguments))
        finally:  # A subclass can fail halfway.
            self.journal.note(self.next_id)
        writes[:] = [write for write in writes if write[0] >= oldest]
        writes.append([number, self.next_id, oldest])
        if priorities is not None:
            errors = priorities.repeat(np.diff(ends, prepend=first_id)) if ends else priorities
            self.buffer.update_priorities(np.arange(first_id, self.next_id), errors)

    def _check_write(self, method: str, arguments: dict[str, Any], priorities: Any) -> None:
        if self.path:
            self._check_classes(structure(arguments))
        if priorities is None:
            return
        below = [kind for kind in type(self.buffer).__mro__ if kind not in EpisodeBuffer.__mro__]
        for name in (method, "append_batch", "extend"):
            if any(name in vars(kind) for kind in below):
                got = f"some, for a buffer whose own `{name}` could store any number of rows"
                raise invalid("priorities", "none", got, "Override `append` alone.")

    def _check_classes(self, root: Node) -> None:
        """A checkpoint only names classes. Tell now, not after a crash, that one is unknown."""
        for kind in filter(None, (node.kind for node in root.walk())):
            if attribute_names(kind) and kind.__name__ not in self.class_names:
                remedy = "A shard needs it to read its checkpoint."
                raise invalid("classes", f"the class {kind.__name__}", "no such class", remedy)

    def _ends_of_rows(self, store: Callable[[], None]) -> list[int]:
        """Give the next id after each call of a subclass's `append`, which stores 0 or more."""
        ends: list[int] = []
        buffer, attributes = self.buffer, vars(self.buffer)

        def append(*args: Any, **kwargs: Any) -> Any:
            del attributes["append"]  # Calls that it makes itself belong to the same row.
            id_ = buffer.append(*args, **kwargs)
            ends.append(self.next_id)
            attributes["append"] = append
            return id_

        attributes["append"] = append
        try:
            store()
        finally:
            attributes.pop("append", None)
        return ends

    def append_batch(self, writer: str, columns: Any, rows: int, streams: Array | None) -> None:
        if streams is None and not isinstance(self.buffer, EpisodeBuffer):
            self.buffer.append_batch(columns)
        else:
            names = range(rows) if streams is None else streams.tolist()
            streams = np.array([self._stream(writer, name) for name in names], np.int64)
            self._episodes().append_batch(columns, streams)

    def append_episode(self, writer: str, **episode: Any) -> None:
        self._episodes().append_episode(**episode)

    def end_episode(self, writer: str, stream: int) -> None:
        self._episodes().end_episode(self._stream(writer, stream))

    def _episodes(self) -> Any:
        return check_instance("make_buffer's result", self.buffer, EpisodeBuffer)

    def _stream(self, writer: str, name: int) -> int:
        """Give each writer streams of its own."""
        if (writer, name) not in self.streams:
            # An episode that was open in the checkpoint has lost its next steps.
            self._episodes().end_episode(len(self.streams))
            self.streams[writer, name] = len(self.streams)
        return self.streams[writer, name]

    def draw(
        self, sizes: list[int], seed: int, seen: Status, sampler_state: bytes, in_parts: bool
    ) -> Any:
        """Give a batch of each size, or Nones if `seen`, which the sizes came from, is void.

        Parts of a prioritized batch carry, for weights, masses in proportion to their probability.
        """
        if seen.starts != len(self.journal.starts):
            return _returns([None] * len(sizes))
        self._set_sampler(sampler_state)
        rng, storage, batches = np.random.default_rng(seed), self.buffer._storage, []
        # The learner chose this shard by the mass it saw, whatever has been written since.
        scale = seen.mass / (self.status().mass or 1)
        for size in sizes:
            data, ids, weights = self.buffer.sample_batch(size, seed=rng)
            if in_parts and storage.priorities:
                weights = storage.priorities.masses(ids - storage.ring.first_id) * scale
            batches.append(
                Batch(data, self.journal.serials(ids) * self.shards + self.index, weights)
            )
        self.journal.note(self.next_id, sum(sizes))
        return _returns(batches)

    def update(self, ids: Array, values: Any) -> int:
        own, kept = self.journal.ids(ids // self.shards)
        kept &= ids % self.shards == self.index
        return self.buffer.update(own[kept], select(values, kept)) if kept.any() else 0

    def save(self, sampler_state: bytes) -> None:
        assert self.path
        if root := self.buffer._storage.root:  # A subclass may store classes of its own.
            self._check_classes(root)
        self._set_sampler(sampler_state)
        self.journal.commit()  # First, so that it lists every write that the checkpoint holds.
        self.buffer.save(self.path, allow_pickle=self.allow_pickle)

    def _set_sampler(self, state: bytes) -> None:
        if state and state != self.sampler_state:
            self.buffer.sampler.restore_state(pickle.loads(state))
            self.sampler_state = state


def _returns(values: list[Any]) -> Any:
    """Ray unpacks a list only where it expects several results."""
    return values if len(values) > 1 else values[0]
