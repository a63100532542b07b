"""What a buffer tells about itself: counts, and a table of its fields."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from rlparts.validation import Array, check_count

_IDS_AT_ONCE = 8192


@attrs.frozen
class Stats:
    """A buffer's counts at one moment.

    Attributes:
        stored: The rows that it holds.
        appended: The rows that it was ever given.
        drawn: The rows that `sample`, `sample_batch` and `epoch` have given.
        replay_ratio: `drawn / appended`, or 0 before the first row.
        mean_age: How many newer rows a drawn row had when it was drawn, on average, or 0.
        nbytes: As the buffer's `nbytes`.
    """

    stored: int
    appended: int
    drawn: int
    replay_ratio: float
    mean_age: float
    nbytes: int


class Draws:
    """Counts the drawn rows and their ages. Summing many batches at once keeps a draw quick."""

    def __init__(self) -> None:
        self._drawn = self._ages = 0
        self._recent: list[tuple[bytes, int]] = []  # A batch's ids, and the next id at that time.

    def note(self, ids: Array, next_id: int) -> None:
        self._recent.append((ids.tobytes(), next_id))
        if len(self._recent) * len(ids) > _IDS_AT_ONCE:
            self._drawn, self._ages, self._recent = *self.totals(), []

    def totals(self) -> tuple[int, int]:
        """How many rows were drawn, and the sum of their ages."""
        ids = np.frombuffer(b"".join([batch for batch, _ in self._recent]), np.int64)
        newest = sum([len(batch) * (next_id - 1) for batch, next_id in self._recent]) // 8
        return self._drawn + len(ids), self._ages + newest - int(ids.sum())

    def to_state(self) -> dict[str, int]:
        return dict(zip(("drawn", "ages"), self.totals(), strict=True))

    def load(self, state: Mapping[str, Any]) -> None:
        self._drawn = check_count("drawn", state["drawn"], 0)
        self._ages = check_count("ages", state["ages"], 0, 2**128)


class FieldRow(NamedTuple):
    """One line of a `Description`."""

    path: str
    shape: str
    dtype: str
    column: str
    bytes: str


@attrs.frozen
class Description:
    """A buffer's title, fields and counts, ready to be shown."""

    title: str
    fields: list[FieldRow]
    stats: Stats

    def as_text(self) -> str:
        rows = [FieldRow._fields, *self.fields]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.title, *table, self._counts()])

    def as_html(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        rows = line("th", FieldRow._fields) + "".join(line("td", row) for row in self.fields)
        # The classes keep MathJax from reading a key with dollar signs as a formula.
        table = f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'
        return f"<div><b>{html.escape(self.title)}</b>{table}<p>{self._counts()}</p></div>"

    def _counts(self) -> str:
        values = attrs.asdict(self.stats).items()
        return ", ".join(f"{name} {round(value, 2):,}" for name, value in values)
