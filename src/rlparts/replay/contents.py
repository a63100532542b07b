"""All that a buffer holds, as one object that `restore` swaps whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from rlparts.replay import at_once, stored_rows, write_back
from rlparts.replay.batch import Ids
from rlparts.replay.priorities import Priorities, Prioritization
from rlparts.replay.ring import Selection
from rlparts.replay.stats import Draws, Stats
from rlparts.replay.storage import Leaves, Storage
from rlparts.validation import Array

Finish = Callable[[], None]


class Contents(Protocol):
    """What a buffer needs of the thing that holds its rows. The buffer holds the lock."""

    storage: Storage
    priorities: Priorities | None
    draws: Draws

    @property
    def reads_rows_as_stored(self) -> bool: ...
    @property
    def reads_can_fail(self) -> bool:
        """Whether a user's view or function runs on what is read."""

    def drawable(self, audit: bool = True) -> Ids | None:
        """The ids that can be drawn, ascending, or None if all can. With `audit` it may refuse."""

    def why_not_all(self) -> str:
        """Say why some rows cannot be drawn."""

    def read(self, ids: Ids, rng: np.random.Generator | None) -> tuple[Any, Ids]:
        """Give `Batch.data` and `Batch.ids`. `get` passes no `rng`."""

    def update(self, selection: Selection, values: Mapping[Any, Any]) -> None: ...
    def clear(self) -> None: ...
    def stats(self) -> Stats: ...
    def nbytes_by_path(self) -> dict[str, int]: ...
    @property
    def nbytes(self) -> int: ...
    def to_state(self) -> dict[str, Any]: ...

    def load(self, state: Mapping[str, Any]) -> Finish:
        """Fill new contents from `to_state`. Call the result once all `Rows` have arrived."""

    def upgraded(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Turn the state of format 1 into today's."""


class Transitions:
    """The contents of a `ReplayBuffer`: rows, their priorities, and the count of draws."""

    reads_rows_as_stored, reads_can_fail = True, False

    def __init__(self, storage: Storage, rule: Prioritization | None) -> None:
        self.storage, self.draws, self._rule = storage, Draws(), rule
        self.priorities = None if rule is None else Priorities(storage.ring, rule)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes + (self.priorities.nbytes if self.priorities else 0)

    def nbytes_by_path(self) -> dict[str, int]:
        ring = self.storage.ring
        return {path: cells.nbytes(ring) for path, cells in self.storage.layout.cells.items()}

    def drawable(self, audit: bool = True) -> Ids | None:
        return None

    def why_not_all(self) -> str:
        return ""

    def read(self, ids: Ids, rng: np.random.Generator | None) -> tuple[Any, Ids]:
        return self.storage.layout.read(self.storage.ring.slots(ids)), ids

    def write(self, leaves: Leaves) -> Array:
        """Store a checked batch, and give its ids. Of more rows than fit, the last stay."""
        storage, ring = self.storage, self.storage.ring
        ids, excess = storage.next_ids(leaves)
        if len(ids):
            encoded = storage.encode(leaves, excess)
            if excess:
                vars(ring).update(first_id=ids.item(excess), next_id=ids.item(excess))
            storage.write(encoded)
        return ids

    def update(self, selection: Selection, values: Mapping[Any, Any]) -> None:
        with self.storage.trying():
            plan = write_back.plan(self.storage, selection, values)
        at_once.run(at_once.prepare(plan.assignments))

    def clear(self) -> None:
        self.storage.clear()

    def stats(self) -> Stats:
        ring, (drawn, ages) = self.storage.ring, self.draws.totals()
        ratio, age = drawn / (ring.next_id or 1), ages / (drawn or 1)
        return Stats(ring.count, ring.next_id, drawn, ratio, age, self.nbytes)

    def to_state(self) -> dict[str, Any]:
        priorities = self.priorities and self.priorities.to_state()
        rows = stored_rows.to_state(self.storage)
        return rows | {"priorities": priorities, "draws": self.draws.to_state()}

    def load(self, state: Mapping[str, Any], then: Finish | None = None) -> Finish:
        """See `Contents.load`. `then` readies columns that have data of their own."""
        stored_rows.start_loading(self.storage, state)
        self.draws.load(state["draws"])
        if self.priorities:
            self.priorities.start_loading(state["priorities"])

        def finish() -> None:
            stored_rows.finish_loading(self.storage, state)
            if then:
                then()
            stored_rows.check_extents(self.storage)
            stored_rows.add_gained_fields(self.storage)
            if self.priorities:
                self.priorities.finish_loading()

        return finish

    def upgraded(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Format 1 kept masses for priorities, no count of draws, and no rows of varying size."""
        priorities = None
        if self._rule:
            root = 1 / self._rule.alpha if self._rule.alpha else 1

            def to_priorities(masses: Array) -> Array:
                with np.errstate(all="ignore"):  # The result is checked like any other.
                    return np.where(masses < 0, -1, masses**root)

            highest = to_priorities(np.array([state["priorities"]["highest"]], float)).item()
            values = state["priorities"]["masses"].map(to_priorities)
            priorities = {"highest": highest, "values": values}
        return {**state, "priorities": priorities, "sizes": {}, "draws": Draws().to_state()}
