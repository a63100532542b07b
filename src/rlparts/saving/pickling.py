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

_ATTRIBUTES_ITEM = 1  # Their index among `_items`.

# Each is given the `scratch_dir` of a buffer that is being unpickled, and returns the one to use.
RELOCATORS: list[Callable[[str | None], str | None]] = []


def relocated(scratch_dir: str | None) -> str | None:
    """Return where an unpickled buffer keeps its rows: in RAM, if its directory is gone."""
    for relocate in RELOCATORS:
        scratch_dir = relocate(scratch_dir)
    return scratch_dir if scratch_dir and os.path.isdir(scratch_dir) else None


def streamed_state(buffer: Any) -> Any:
    """Return an object that unpickles as the buffer's attributes, and fills the buffer first."""
    return _Call(operator.getitem, (_Items(buffer), _ATTRIBUTES_ITEM))


@attrs.define(eq=False)
class _Call:
    """Unpickles as `function(*arguments)`.

    Attributes:
        previous_piece: The data of the call before. It is emptied once this one is being pickled.
        is_pickled: Whether a pickler has reached this call.
    """

    function: Any
    arguments: tuple[Any, ...]
    previous_piece: Any = None
    is_pickled: bool = False

    def __call__(self) -> None:
        """A pickler takes only a callable for the function of another `_Call`."""

    def __reduce__(self) -> tuple[Any, ...]:
        self.is_pickled = True
        _empty(self.previous_piece)
        return self.function, self.arguments


@attrs.frozen(eq=False)
class _Items:
    """Unpickles as a list, whose second item is the buffer's attributes."""

    buffer: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, _items(self.buffer)


def _items(buffer: Any) -> Iterator[Any]:
    """Yield the call of `_receive_`, then the attributes, then the calls that deliver the rows."""
    sources: list[Rows] = []

    def numbered(rows: Rows) -> tuple[int, Shape, str]:
        sources.append(rows)
        return len(sources) - 1, rows.shape, rows.dtype.str

    with buffer._lock_:
        outline = _map_rows(buffer._contents_.checkpoint_state(), numbered)
        method = _Call(getattr, (buffer, "_receive_"))
        receive = _Call(method, (VERSION, buffer._fields_(), outline))
        yield receive
        yield buffer.__getstate__()
        calls = _deliveries(receive, sources)
        # The pickler in C looks one item ahead, so it has reached `receive` by now. The one in
        # Python takes a thousand items at a time, and would leave the lock held if it then failed.
        # So that one gets a copy of everything, once the lock is free.
        if receive.is_pickled:
            yield from calls
        rest = list(calls)
    yield from rest


def _deliveries(receive: _Call, sources: list[Rows]) -> Iterator[_Call]:
    """Yield a call for each piece of each `Rows`, and a last one that has no arguments."""
    previous = None
    for number, rows in enumerate(sources):
        for piece in rows.pieces():
            data = piece.tolist() if piece.dtype.hasobject else bytearray(piece.tobytes())
            yield _Call(receive, (number, len(piece), data), previous)
            previous = data
    yield _Call(receive, (), previous)


class Receiver:
    """The unpickling side. It enters `load(state)` at once, and leaves it after the last piece."""

    def __init__(
        self, outline: State, load: Callable[[State], AbstractContextManager[None]]
    ) -> None:
        self._awaited: dict[int, _AwaitedRows] = {}
        self._loading = load(_map_rows(outline, self._await))
        self._loading.__enter__()

    def _await(self, stand_in: tuple[int, Shape, str]) -> Rows:
        number, shape, dtype = stand_in
        return self._awaited.setdefault(number, _AwaitedRows(shape, np.dtype(dtype)))

    def __call__(self, number: int | None = None, count: int = 0, data: Any = None) -> None:
        if number is None:
            for rows in self._awaited.values():
                rows.fillers.pop().check_full()
            self._loading.__exit__(None, None, None)
            return
        rows = self._awaited[number]
        if rows.dtype.hasobject:
            piece = np.fromiter(data, object, count)
        else:
            piece = np.ndarray((count, *rows.shape[1:]), rows.dtype, bytes(data))
        rows.fillers[0].put(piece)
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
    """Put `function(rows)` in place of each `Rows`, or of the tuple that stands in for one."""
    if type(state) is dict:
        return {key: _map_rows(value, function) for key, value in state.items()}
    return function(state) if isinstance(state, Rows | tuple) else state
