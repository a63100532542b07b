"""Pickling a buffer without holding a second copy of its rows, on either side.

A pickler keeps every object that it has seen, and so does an unpickler. So the rows travel as small
`bytearray`s, and each is emptied as soon as it has been written or has reached its place. They are
the items of a list-like object, since that is the one thing that a pickler takes from an iterator,
and the iterator holds the buffer's lock for as long as it runs.

Pickles name `Arrival`, `Place`, `deliver` and `finish`, so those must stay here.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from rlparts.replay import checkpoint
from rlparts.replay.contents import Finish
from rlparts.replay.encoding import Filler, Rows
from rlparts.validation import Array

# Each is given the `scratch_dir` of a buffer that is being unpickled, and gives the one to use.
RELOCATORS: list[Callable[[str | None], str | None]] = []


class Snapshot(NamedTuple):
    """A buffer's fields, its contents' state, and what its `__getstate__` gives."""

    fields: dict[str, Any]
    contents: dict[str, Any]
    attributes: Any


class Picklable(Protocol):
    _lock_: Any

    def _snapshot_(self) -> Snapshot: ...
    def _start_loading_(self, fields: dict[str, Any], contents: dict[str, Any]) -> Finish: ...


def relocated(scratch_dir: str | None) -> str | None:
    """Where an unpickled buffer keeps its rows: in RAM, if its directory is gone."""
    for relocate in RELOCATORS:
        scratch_dir = relocate(scratch_dir)
    return scratch_dir if scratch_dir and os.path.isdir(scratch_dir) else None


def streamed_state(buffer: Picklable) -> Any:
    """An object that unpickles as the buffer's attributes, and fills the buffer as it does."""
    return _Call(finish, _Departure(buffer))


class _Call:
    """Unpickles as `function(*arguments)`. Once it is being pickled, `written` can be emptied."""

    def __init__(self, function: Any, *arguments: Any, written: Any = None) -> None:
        self._function, self._arguments, self._written = function, arguments, written
        self.is_pickled = False

    def __reduce__(self) -> tuple[Any, ...]:
        self.is_pickled = True
        if type(self._written) is bytearray:
            _empty(self._written)
        return self._function, self._arguments


class _Departure:
    def __init__(self, buffer: Picklable) -> None:
        self._buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrival, (self._buffer,), None, self._items()

    def _items(self) -> Iterator[_Call]:
        with self._buffer._lock_:
            calls = self._calls()
            yield (first := next(calls))
            yield next(calls)
            # The pickler in C looks one item ahead. The one in Python takes a thousand at a time,
            # and would leave the lock held if it then failed, so it gets a copy of everything.
            if first.is_pickled:
                yield from calls
            rest = list(calls)
        yield from rest

    def _calls(self) -> Iterator[_Call]:
        fields, contents, attributes = self._buffer._snapshot_()
        sources: list[Rows] = []
        outline = _map_rows(contents, lambda rows: _numbered(rows, sources))
        yield _Call(Arrival.start, self, checkpoint.VERSION, fields, outline, attributes)
        last = None
        for number, rows in enumerate(sources):
            for piece in rows.pieces():
                data = piece.tolist() if piece.dtype.hasobject else bytearray(_bytes_of(piece))
                yield _Call(deliver, self, number, len(piece), data, written=last)
                last = data
        yield _Call(tuple, written=last)


class Arrival:
    """The unpickling side: it builds the contents from the outline, and then fills them."""

    def __init__(self, buffer: Picklable) -> None:
        self._buffer = buffer
        self.awaited: dict[int, _Awaited] = {}
        self.attributes: Any = None
        self.finish: Finish | None = None

    def start(self, version: int, fields: Any, outline: Any, attributes: Any) -> None:
        checkpoint.check_version(version)

        def awaited(place: Place) -> _Awaited:
            rows = _Awaited(place.shape, np.dtype(place.dtype), list)
            return self.awaited.setdefault(place.number, rows)

        self.finish = self._buffer._start_loading_(fields, _map_rows(outline, awaited))
        self.attributes = attributes

    def append(self, item: object) -> None:
        """The items have done their work by the time that they are added."""

    def extend(self, items: Iterable[object]) -> None:
        """As `append`."""


class Place(NamedTuple):
    """Stands for `Rows` in the outline."""

    number: int
    shape: tuple[int, ...]
    dtype: str


@attrs.frozen
class _Awaited(Rows):
    """Rows that have yet to arrive, and so only note where they are to go."""

    fillers: list[Filler] = attrs.Factory(list)

    def copy_into(self, parts: list[Array]) -> None:
        self.fillers.append(Filler(self, parts))


def deliver(arrival: Arrival, number: int, rows: int, data: Any) -> None:
    """Put one piece in its place."""
    awaited = arrival.awaited[number]
    if awaited.dtype.hasobject:
        awaited.fillers[0].put(np.fromiter(data, object, rows))
    else:
        awaited.fillers[0].put(np.ndarray((rows, *awaited.shape[1:]), awaited.dtype, bytes(data)))
        _empty(data)


def finish(arrival: Arrival) -> Any:
    """Check the rows, and give the attributes for `__setstate__`."""
    for awaited in arrival.awaited.values():
        awaited.fillers.pop().check_full()
    assert arrival.finish
    arrival.finish()
    return arrival.attributes


def _empty(data: bytearray) -> None:
    del data[:1]  # Or `clear` would shrink the block in place, and its head would pin the heap.
    data.clear()


def _numbered(rows: Rows, sources: list[Rows]) -> Place:
    sources.append(rows)
    return Place(len(sources) - 1, rows.shape, rows.dtype.str)


def _map_rows(state: Any, function: Callable[[Any], Any]) -> Any:
    if type(state) is dict:
        return {key: _map_rows(value, function) for key, value in state.items()}
    return function(state) if isinstance(state, Rows | Place) else state


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
