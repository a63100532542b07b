"""What a shard must remember through a crash, beyond its checkpoint."""

from __future__ import annotations

import json
import os
from collections import Counter
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from rlparts.saving.atomic_file import replacing
from rlparts.validation import Array

_RESERVE = 2**16  # Serials set aside on disk at a time, so that few writes wait for the disk.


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
        self.path, self.run, self.next_id = path, run, next_id
        self.inserted = self.sampled = self.lost = 0
        self.writes: dict[str, list[Receipt]] = {}
        self.kills: Counter[str] = Counter()
        self._call = 0  # The token of the call that is under way.
        self.starts = np.zeros((1, 2), np.int64)  # `[first serial, first id]` of each range.
        self._file: IO[bytes] | None = None
        same_run = False
        if path and path.exists():
            counters, state = map(json.loads, path.read_text().splitlines())
            self.lost = max(0, counters[0] - next_id)
            self.starts = np.array([[serial, min(id_, next_id)] for serial, id_ in state["starts"]])
            self.starts = np.vstack([self.starts, [max(state["reserved"], self.issued), next_id]])
            if same_run := state["run"] == run:
                self.lost += state["lost"]
                self.inserted, self.sampled, last_call = counters[1:]
                self.kills = Counter(state["kills"]) + Counter([str(last_call)])
                for writer, writes in state["writes"].items():
                    if saved := [Receipt(*write) for write in writes if write[1] <= next_id]:
                        self.writes[writer] = saved
        if restarted and not same_run:
            raise RuntimeError(
                f"A shard restarted, but {path} is gone or belongs to a newer ShardedReplay."
                " Every node must see the same checkpoint_dir."
            )
        self.commit()

    @property
    def issued(self) -> int:
        """The next serial."""
        return int(self.starts.item(-1, 0) + self.next_id - self.starts.item(-1, 1))

    def serials(self, ids: Array) -> Array:
        """Give the serials of these ids of the buffer."""
        first_serials, first_ids = self.starts.T
        return np.asarray(
            ids + (first_serials - first_ids)[first_ids[1:].searchsorted(ids, "right")]
        )

    def ids(self, serials: Array) -> tuple[Array, Array]:
        """Give the buffer's ids, and a mask of those that no crash took."""
        first_serials, first_ids = self.starts.T
        ranges = first_serials[1:].searchsorted(serials, "right")
        ids = serials - (first_serials - first_ids)[ranges]
        return ids, ids < np.append(first_ids[1:], self.next_id)[ranges]

    def note(self, next_id: int, call: int = 0) -> None:
        """Record the counts, and which call is under way. No serial may leave before this."""
        self.inserted += next_id - self.next_id
        self.next_id, self._call = next_id, call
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
        state = {"run": self.run, "lost": self.lost, "writes": self.writes, "kills": self.kills}
        state |= {"starts": self.starts.tolist(), "reserved": reserved}
        if self._file:
            self._file.close()  # Windows replaces no open file.
        try:
            with replacing(str(self.path)) as file:
                file.write(self._counters() + json.dumps(state).encode())
            self._reserved = reserved
        except BaseException:
            if self._file:
                self._file = self.path.open("r+b", buffering=0)  # The old file still serves.
            raise
        self._file = self.path.open("r+b", buffering=0)

    def _counters(self) -> bytes:
        return b"[%20d,%20d,%20d,%20d]\n" % (self.next_id, self.inserted, self.sampled, self._call)
