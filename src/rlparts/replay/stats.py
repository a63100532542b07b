"""What a buffer tells about itself: counts, and a table of its fields."""

import attrs


@attrs.frozen
class Stats:
    """A buffer's counts at one moment.

    Attributes:
        stored: The rows that it holds.
        appended: The rows that it was ever given. `clear` keeps this and the counts of draws.
        drawn: The rows that `sample`, `sample_batch` and `epoch` have given. A sequence is one row.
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


def as_text(title: str, table: list[tuple[str, ...]], stats: Stats) -> str:
    """Lay out a title, a table whose first row names its columns, and the counts."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    counts = [f"{name} {round(value, 2):,}" for name, value in attrs.asdict(stats).items()]
    return "\n".join([title, *lines, ", ".join(counts)])
