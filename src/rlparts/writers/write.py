"""One call of a writer: how it travels, and how it is made on the buffer."""

import heapq
import io
import math
import pickle
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import numpy as np

from rlparts.nest import Node
from rlparts.replay.buffer import ReplayBuffer
from rlparts.validation import Array, DType, Shape, as_array, invalid

# By the `id` of a buffer, which several inboxes may feed: a heap of the streams that no writer has.
# Every stream above its largest is free too.
_free_streams: dict[int, list[int]] = {}


@attrs.define
class Write:
    """A call of one of the buffer's methods, with its arguments.

    Attributes:
        method: The method's name.
        data: Its first argument, or for `append_episode` all of them by name.
        rows: How many transitions `data` holds.
        streams: The stream or the `[rows]` streams, if the call takes any.
        priorities: `[rows]` initial priorities, if any were given.
    """

    method: str
    data: Any
    rows: int
    streams: int | Array | None = None
    priorities: Array | None = None

    def example(self) -> Any:
        """Return the first transition of an `extend`, or else `data`."""
        return self.data[0] if self.method == "extend" and self.rows else self.data

    def apply(self, buffer: ReplayBuffer[Any], streams: Any, priorities: Array | None) -> None:
        """Make the call on `buffer`, with these streams and priorities in place of its own."""
        call = getattr(buffer, self.method)
        keywords = {} if priorities is None else {"priorities": priorities}
        if self.method == "append_episode":
            call(**self.data, **keywords)
        elif self.method == "end_episode":
            call(streams)
        elif streams is None:
            call(self.data, **keywords)
        elif self.method == "append":
            call(self.data, stream=streams)  # As the buffer itself calls an override.
        else:
            call(self.data, streams, **keywords)


class Form:
    """What writes of numbers share if they differ only in their values and their number of rows.

    Such a write can travel as bare bytes: all the rows of one column, then the next. The fields
    come first, then the streams and the priorities if there are any.

    Args:
        root: The structure of a transition.
        columns: The dtype of each field, and its shape in one row.
        write: Any write of this form.
    """

    def __init__(self, root: Node, columns: list[tuple[DType, Shape]], write: Write) -> None:
        self._root = root
        self._columns = list(columns)
        self._has_streams = write.streams is not None
        self._has_priorities = write.priorities is not None
        if self._has_streams:
            self._columns.append((np.dtype(np.int64), ()))
        if self._has_priorities:
            self._columns.append((np.dtype(np.float64), ()))
        self._sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in self._columns]
        self.row_bytes = sum(self._sizes)

    def pack(self, write: Write, fields: list[Array]) -> list[Any]:
        """Add the streams and priorities of `write` to its `fields`, and return them."""
        if write.method == "extend" and self._has_streams:
            fields.append(np.full(write.rows, write.streams, np.int64))
        elif self._has_streams:
            fields.append(np.asarray(write.streams, np.int64, "C"))
        if self._has_priorities:
            fields.append(np.asarray(write.priorities, np.float64, "C"))
        return fields

    def unpack(self, memory: Array, rows: int) -> Write:
        """Return, as one batch, the writes of `rows` rows each that are the rows of `memory`."""
        total = len(memory) * rows
        arrays = []
        for (dtype, shape), size in zip(self._columns, self._sizes, strict=True):
            arrays.append(memory[:, : rows * size].view(dtype).reshape(total, *shape))
            memory = memory[:, rows * size :]
        priorities = arrays.pop() if self._has_priorities else None
        streams = arrays.pop() if self._has_streams else None
        batch = self._root.build(lambda path: arrays.pop(0))
        return Write("append_batch", batch, total, streams, priorities)


def is_tensor(value: Any) -> bool:
    """Whether this is an array of another library than NumPy."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)


class WritePickler(pickle.Pickler):
    """Pickles tensors as arrays, since the buffer's process may lack their library or device."""

    def reducer_override(self, value: Any) -> Any:
        """Return the recipe for a tensor, and leave all else to pickle."""
        if is_tensor(value):
            return np.asarray, (as_array("transition", value),)
        return NotImplemented

    @classmethod
    def dumps(cls, value: Any, keep_apart: Callable[[Any], Any] | None = None) -> bytes:
        """Pickle `value`. If given, `keep_apart` gets the memory of its arrays, uncopied.

        Raises:
            ValidationError: Some part of `value` cannot be pickled.
        """
        file = io.BytesIO()
        try:
            cls(file, protocol=5, buffer_callback=keep_apart).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise invalid("transition", "values that can be pickled", str(error)) from error
        return file.getvalue()


class WriteReceiver:
    """Stores the writes of many writers in one buffer, each on streams of its own."""

    def __init__(self, buffer: ReplayBuffer[Any], first_stream: int) -> None:
        self._buffer: Any = buffer
        self._free = _free_streams.setdefault(id(buffer), [first_stream])
        weakref.finalize(buffer, _free_streams.pop, id(buffer), None)
        self._streams: dict[Hashable, dict[int, int]] = {}  # By writer, then by its own number.

    def store(self, writer: Hashable, write: Write) -> None:
        """Apply `write`, which came from `writer`. Raises whatever the buffer raises."""
        streams = write.streams
        if streams is not None:
            numbers = np.ravel(streams).tolist()
            own = self._streams.setdefault(writer, {})
            for number in sorted(set(numbers).difference(own)):
                own[number] = self._take_lowest_stream()
            lent = [own[number] for number in numbers]
            streams = np.array(lent, np.int64) if write.method == "append_batch" else lent[0]
        write.apply(self._buffer, streams, write.priorities)

    def note_refusal(self, writer: Hashable) -> None:
        """End the episodes of a writer that has lost a write, so that none runs across the gap."""
        for stream in self._streams.get(writer, {}).values():
            self._buffer.end_episode(stream)
        self.release(writer)  # The write may have been refused for taking too many streams.

    def release(self, writer: Hashable) -> None:
        """Take back the streams of a writer that has left, and end its open episodes."""
        for stream in self._streams.pop(writer, {}).values():
            with self._buffer._lock_:
                self._buffer._abandon_(stream)
                heapq.heappush(self._free, stream)

    def _take_lowest_stream(self) -> int:
        with self._buffer._lock_:
            stream = heapq.heappop(self._free)
            if not self._free:
                self._free.append(stream + 1)
        self._buffer.end_episode(stream)  # A checkpoint may have left it open.
        return stream
