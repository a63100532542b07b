"""What a writer knows of its buffer, and the checks that this lets it make at the call."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import attrs

from rlparts.episodes.buffer import EpisodeBuffer
from rlparts.episodes.step import Step
from rlparts.episodes.views import NStep, View
from rlparts.nest import batch_kind, leaves
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.priorities import check_errors
from rlparts.replay.storage.fields import count_rows
from rlparts.validation import Array, ValidationError, describe, invalid
from rlparts.writers.write import Write

_BULK_CALLS = "extend", "append_batch", "append_episode"


class _Prioritization(NamedTuple):
    """Stands in for the sampler, which may be a user's that cannot be pickled."""

    alpha: float
    epsilon: float
    window: int | None = None


@attrs.frozen
class Terms:
    """The little of a buffer that travels with its writers.

    Attributes:
        episodes: Whether it is an `EpisodeBuffer`.
        follows_links: Whether its view or its hindsight reads beyond one step.
        object_paths: The paths that its `spec` pins to `object`.
        overridden: Whether a subclass has its own way to write, which may take any input.
        without_priorities: The overridden calls that have no parameter for priorities.
        prioritization: That of its sampler, or None.
    """

    episodes: bool
    follows_links: bool
    object_paths: tuple[str, ...]
    overridden: bool
    without_priorities: tuple[str, ...]
    prioritization: _Prioritization | None

    @classmethod
    def of(cls, buffer: ReplayBuffer[Any]) -> Terms:
        """Read the terms off a buffer."""
        base = EpisodeBuffer if isinstance(buffer, EpisodeBuffer) else ReplayBuffer
        own = [
            name
            for name in ("append", *_BULK_CALLS)
            if hasattr(base, name) and getattr(type(buffer), name) is not getattr(base, name)
        ]
        rule = buffer.sampler.prioritization
        return cls(
            base is EpisodeBuffer,
            isinstance(buffer, EpisodeBuffer) and _follows_links(buffer),
            tuple(path for path, pin in buffer.spec.items() if getattr(pin, "hasobject", False)),
            bool(own),
            tuple(name for name in own if not _takes_priorities(getattr(buffer, name))),
            None if rule is None else _Prioritization(rule.alpha, rule.epsilon),
        )

    def require_episodes(self, name: str) -> None:
        """Refuse the call or argument `name`, unless the buffer has episodes."""
        if not self.episodes:
            raise invalid(name, "a writer to an EpisodeBuffer", "one to a ReplayBuffer")

    def count_rows(self, columns: Any) -> int:
        """Count the rows of a batch, by its first field."""

        def kind_of(path: str, part: Any) -> type[Any] | None:
            return None if path in self.object_paths else batch_kind(path, part)

        for path, column in leaves(columns, kind_of).items():
            return count_rows(path, column)
        raise invalid("columns", "at least one field", describe(columns))

    def check_priorities(self, method: str, priorities: Any, rows: int) -> Array | None:
        """Check the `priorities` argument of a call of `method`. Gives `[rows]`, or None."""
        if priorities is None:
            return None
        if self.prioritization is None:
            raise invalid("priorities", "none", "some, for a sampler that is not Prioritized")
        if method in self.without_priorities:
            got = f"some, for a buffer whose own `{method}` has no such parameter"
            raise invalid("priorities", "none", got, "Add it, or override `append` alone.")
        return check_errors("priorities", priorities, (rows,), self.prioritization)


def _follows_links(buffer: EpisodeBuffer) -> bool:
    view = buffer.view or View()
    return buffer.hindsight is not None or (view.before, view.length) != (0, 1)


def _takes_priorities(method: Any) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(p.name == "priorities" or p.kind is p.VAR_KEYWORD for p in parameters)


class Rehearsal:
    """Tries writes on a buffer of one row, so that a bad one raises the buffer's own error."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._buffer: ReplayBuffer[Any] | None = None
        self._spec = dict.fromkeys(terms.object_paths, object)
        self._most_envs, self._useful = 1, True

    def check(self, write: Write) -> bool:
        """Tell whether `write` is unlike those before it, so that the real buffer may refuse it.

        Raises:
            ValidationError: Not even an empty buffer would take it, and no subclass has a say.
        """
        if not self._useful or not write.rows or isinstance(write.data, ReplayBuffer):
            return False
        write = write._replace(priorities=None, streams=None if write.streams is None else 0)
        if self._buffer is not None:
            try:
                write.apply(self._buffer)
                return False
            except ValidationError:
                pass  # The earlier writes may have been the wrong ones.
        kind = EpisodeBuffer if self._terms.episodes else ReplayBuffer
        empty = kind(1, spec=self._spec)
        try:
            write.apply(empty)
        except ValidationError:
            if not self._terms.overridden:
                raise
            self._useful = False  # The subclass may take input that no plain buffer would.
        self._buffer = empty
        return True

    def check_one_step_an_env(self, steps: Step, rows: int) -> None:
        """Refuse consecutive steps that came without `streams`, as a buffer's next read would.

        The real buffer cannot tell, since it is given the streams of every write.
        """
        if rows > self._most_envs and self._terms.follows_links:
            buffer = EpisodeBuffer(rows, view=NStep(2, 1), spec=self._spec)
            try:
                ids = buffer.append_batch(steps)
            except ValidationError:
                return  # That is for `check` or a subclass to judge.
            buffer.get(ids[-1:])
            self._most_envs = rows
