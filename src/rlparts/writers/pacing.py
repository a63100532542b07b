"""How a learner and its writers wait for each other, and when they give up."""

import math
import time
from typing import NamedTuple

import attrs

from rlparts.subclassing import Subclassable
from rlparts.validation import check_count, check_positive, checked

POLL_SECONDS = 0.05  # The longest that a wait goes without looking for progress.


@attrs.define(slots=False, eq=False, repr=False, kw_only=True)
class Paced(Subclassable):
    """The options that `Inbox` and `ShardedReplay` share."""

    min_rows: int = attrs.field(default=1, **checked(check_count, "min_rows", fixed=True))
    samples_per_insert: float | None = attrs.field(
        default=None, **checked(check_positive, "samples_per_insert", optional=True, fixed=True)
    )
    slack: int = attrs.field(default=1000, **checked(check_count, "slack", fixed=True))
    timeout: float = attrs.field(default=60, **checked(check_positive, "timeout"))

    def _new_ratio_(self, stored: int, capacity: int) -> "Ratio":
        """Return the ratio for a run that starts with `stored` rows, and can hold `capacity`."""
        check_count("min_rows", self.min_rows, 1, capacity)
        return Ratio(self.min_rows, self.samples_per_insert, self.slack, self.min_rows - stored)


class Counts(NamedTuple):
    """How learner and writers stand.

    Attributes:
        stored: The rows that are stored now.
        inserted: The rows that writers have stored in this run.
        sampled: The rows that were drawn in this run.
        starved: Whether too few rows can be drawn for the batch that the learner last asked for.
        writers: The writers that have written, and have not left.
        from_elsewhere: The rows that came in this run by `restore` or by direct appends.
    """

    stored: int
    inserted: int
    sampled: int
    starved: bool
    writers: int
    from_elsewhere: int = 0


@attrs.define
class Deadline:
    """Ends one wait for what is `wanted`, after `seconds` without progress."""

    _seconds: float
    _wanted: str
    _progress: object = None
    _since: float = 0

    def check(self, progress: object, rows: int, writers: int, details: str = "") -> None:
        """Raise `TimeoutError` if `progress` has been the same for all that time."""
        if progress != self._progress:
            self._progress = progress
            self._since = time.monotonic()
        elif time.monotonic() - self._since >= self._seconds:
            raise TimeoutError(
                f"Waited {self._seconds} s for {self._wanted}, with no progress."
                f" {rows} rows have come, and {writers} writers are alive.{details}"
            )


class Ratio(NamedTuple):
    """Every row inserted after the first `warm_up` earns `samples_per_insert` sampled rows.

    The learner may draw one batch on credit, and writers may be `slack` rows ahead. Writers also go
    on while the learner has too few rows. So the two sides never wait at once.

    `warm_up` is `min_rows` less the rows that were stored at the start, and may be negative.
    """

    min_rows: int
    samples_per_insert: float | None
    slack: int
    warm_up: int

    def rows_allowed(self, counts: Counts) -> float:
        """How many rows a writer may send before it asks again. It waits unless this is above 0."""
        if self.samples_per_insert is None:
            return math.inf
        if counts.starved or counts.stored < self.min_rows:
            return self.slack
        return self.slack - max(0, self._samples_owed(counts) / self.samples_per_insert)

    def batches_allowed(self, counts: Counts, batch_size: int) -> float:
        """How many batches the learner may draw now. It waits unless this is above 0."""
        if counts.starved or counts.stored < self.min_rows:
            return 0
        if self.samples_per_insert is None:
            return math.inf
        return self._samples_owed(counts) // batch_size + 1

    def check_progress(self, deadline: Deadline, counts: Counts) -> None:
        """Raise `TimeoutError` if neither side has got on since the start of `deadline`."""
        # Rows that only replace others could come for ever, and give no batch.
        inserted = None if counts.starved else counts.inserted
        progress = counts.stored, counts.sampled, inserted
        details = (
            f" {counts.stored} rows are stored (min_rows={self.min_rows}), and"
            f" {counts.sampled} were sampled (samples_per_insert={self.samples_per_insert})."
        )
        deadline.check(progress, counts.inserted, counts.writers, details)

    def _samples_owed(self, counts: Counts) -> float:
        assert self.samples_per_insert
        warm_up = max(0, self.warm_up - counts.from_elsewhere)
        return (counts.inserted - warm_up) * self.samples_per_insert - counts.sampled
