"""What a buffer tells about itself: counts, and a table of its fields."""

import html

import attrs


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


def as_text(title: str, table: list[tuple[str, ...]], stats: Stats) -> str:
    """Lay out a title, a table whose first row names its columns, and the counts."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([title, *lines, _counts(stats)])


def as_html(title: str, table: list[tuple[str, ...]], stats: Stats) -> str:
    """As `as_text`, for a notebook."""

    def line(tag: str, cells: tuple[str, ...]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = line("th", table[0]) + "".join(line("td", row) for row in table[1:])
    # The classes keep MathJax from reading a key with dollar signs as a formula.
    rows = f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'
    return f"<div><b>{html.escape(title)}</b>{rows}<p>{_counts(stats)}</p></div>"


def _counts(stats: Stats) -> str:
    return ", ".join(f"{name} {round(value, 2):,}" for name, value in attrs.asdict(stats).items())
