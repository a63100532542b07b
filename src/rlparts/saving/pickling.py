"""Pickling a buffer without holding a second copy of its rows, on either side.

A pickler keeps every object that it has seen, and so does an unpickler. So the rows travel as small
`bytearray`s, and each is emptied as soon as it has been written or has been copied to its place.
They are the items of a list, since that is the one thing that a pickler takes from an iterator,
and the iterator holds the buffer's lock for as long as it runs. The pickle amounts to:

    receive = buffer._receive_(version, fields, outline)
    receive(number, count, data)  # For each piece of each `Rows`.
    receive()
    buffer.__setstate__(attributes)

The outline is the contents' state, with `(number, shape, dtype)` in place of each `Rows`.
"""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import attrs
import numpy as np

from rlparts.saving.state import VERSION, Filler, Rows
from rlparts.validation import Array, Shape, State

Loader = Callable[[State], AbstractContextManager[None]]

# Each is given the `scratch_dir` of a buffer that is being unpickled, and returns the one to use.
RELOCATORS: list[Callable[[str | None], str | None]] = []


def relocated(scratch_dir: str | None) -> str | None:
    """Return where an unpickled buffer keeps its rows: in RAM, if its directory is gone."""
    for relocate in RELOCATORS:
        scratch_dir = relocate(scratch_dir)
    return scratch_dir if scratch_dir and os.path.isdir(scratch_dir) else None


def streamed_state(buffer: Any) -> Any:
    """Return an object that unpickles as the buffer's attributes, and fills the buffer first."""
    return _Call(operator.getitem, _Items(buffer), 1)


class _Call:
    """Unpickles as `function(*arguments)`. Once it is being pickled, `written` can be emptied."""

    def __init__(self, function: Any, *arguments: Any, written: Any = None) -> None:
        self._function, self._arguments, self._written = function, arguments, written
        self.is_pickled = False

    def __call__(self) -> None:
        """A pickler takes only a callable for the function of another `_Call`."""

    def __reduce__(self) -> tuple[Any, ...]:
        self.is_pickled = True
        _empty(self._written)
        return self._function, self._arguments


class _Items:
    """Unpickles as a list, whose second item is the buffer's attributes."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self._items()

    def _items(self) -> Iterator[Any]:
        buffer, sources = self._buffer, list[Rows]()

        def numbered(rows: Rows) -> tuple[int, Shape, str]:
            sources.append(rows)
            return len(sources) - 1, rows.shape, rows.dtype.str

        with buffer._lock_:
            outline = _map_rows(buffer._contents_.checkpoint_state(), numbered)
            receive = _Call(
                _Call(getattr, buffer, "_receive_"), VERSION, buffer._fields_(), outline
            )
            yield receive
            yield buffer.__getstate__()
            calls = _deliveries(receive, sources)
            # The pickler in C looks one item ahead. The one in Python takes a thousand at a time,
            # and would leave the lock held if it then failed, so it gets a copy of everything.
            if receive.is_pickled:
                yield from calls
            rest = list(calls)
        yield from rest


def _deliveries(receive: _Call, sources: list[Rows]) -> Iterator[_Call]:
    last = None
    for number, rows in enumerate(sources):
        for piece in rows.pieces():
            data = piece.tolist() if piece.dtype.hasobject else bytearray(piece.tobytes())
            yield _Call(receive, number, len(piece), data, written=last)
            last = data
    yield _Call(receive, written=last)


class Receiver:
    """The unpickling side. It enters `load(state)` at once, and leaves it after the last piece."""

    def __init__(self, outline: State, load: Loader) -> None:
        self._awaited: dict[int, _AwaitedRows] = {}
        self._loading = load(_map_rows(outline, self._await))
        self._loading.__enter__()

    def _await(self, stand_in: tuple[int, Shape, str]) -> Rows:
        number, shape, dtype = stand_in
        return self._awaited.setdefault(number, _AwaitedRows(shape, np.dtype(dtype), list))

    def __call__(self, number: int | None = None, count: int = 0, data: Any = None) -> None:
        if number is None:
            for rows in self._awaited.values():
                rows.fillers.pop().check_full()
            self._loading.__exit__(None, None, None)
            return
        rows = self._awaited[number]
        if rows.dtype.hasobject:
            rows.fillers[0].put(np.fromiter(data, object, count))
        else:
            rows.fillers[0].put(np.ndarray((count, *rows.shape[1:]), rows.dtype, bytes(data)))
        _empty(data)


@attrs.frozen
class _AwaitedRows(Rows):
    """Rows that have yet to arrive, and so only note where they are to go."""

    fillers: list[Filler] = attrs.Factory(list)

    def copy_into(self, parts: list[Array]) -> None:
        self.fillers.append(Filler(self, parts))


def _empty(data: Any) -> None:
    if type(data) is bytearray:
        del data[:1]  # Or `clear` would shrink the block in place, and its head would pin the heap.
        data.clear()


def _map_rows(state: Any, function: Callable[[Any], Any]) -> Any:
    if type(state) is dict:
        return {key: _map_rows(value, function) for key, value in state.items()}
    return function(state) if isinstance(state, Rows | tuple) else state
