"""One call of a writer, as it travels to the buffer."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlparts.replay.buffer import ReplayBuffer
from rlparts.validation import Array, as_array, invalid
from rlparts.writers.forms import is_tensor


class Write(NamedTuple):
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

    def apply(self, buffer: ReplayBuffer[Any]) -> None:
        """Make the call on `buffer`."""
        call = getattr(buffer, self.method)
        keywords = {} if self.priorities is None else {"priorities": self.priorities}
        streams = () if self.streams is None else (self.streams,)
        if self.method == "append_episode":
            call(**self.data, **keywords)
        elif self.method == "end_episode":
            call(*streams)
        elif self.method == "append" and streams:
            call(self.data, stream=self.streams)  # As the buffer itself calls an override.
        else:
            call(self.data, *streams, **keywords)


class Portable(pickle.Pickler):
    """Pickles tensors as arrays, since the buffer's process may lack their library or device."""

    def reducer_override(self, value: Any) -> Any:
        """Give pickle the recipe for a tensor, and leave all else to it."""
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
