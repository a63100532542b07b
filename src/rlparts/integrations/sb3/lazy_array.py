"""An array that is read from a buffer only where it is indexed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from rlparts.validation import Array, invalid


class LazyArray(NDArrayOperatorsMixin):
    """A read-only `[length, n_envs, ...]` array that reads the indexed rows as they are just then.

    Indexing, NumPy's functions and an array's methods all give NumPy arrays.

    Args:
        shape: `[length, n_envs, ...]`.
        dtype: That of the values.
        read: Gives the `[B, ...]` values at `[B]` places, each `position * n_envs + env`.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, read: Callable[[Array], Array]
    ) -> None:
        self.shape, self.dtype, self.ndim = shape, np.dtype(dtype), len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self._read = read

    def _at(self, times: Array) -> Array:
        places = times[:, None] * self.shape[1] + np.arange(self.shape[1])
        values = self._read(places.ravel()).reshape(len(times), *self.shape[1:])
        values.flags.writeable = False  # A write into a slice would be lost without a word.
        return values

    def __getitem__(self, index: Any) -> Any:
        first, *rest = (index or (...,)) if isinstance(index, tuple) else (index,)
        if isinstance(first, slice):
            times, first = np.arange(*first.indices(len(self))), slice(None)
        elif first is None or first is ... or (np.ndim(first) != 1 and _is_mask(first)):
            times = np.arange(len(self))
        else:  # Read the positions that it names, and then index those in the same way.
            np.broadcast_to(0, len(self))[first]  # NumPy's own error, if it is no index.
            named = np.flatnonzero(first) if _is_mask(first) else np.asarray(first, int) % len(self)
            times, first = np.ravel(named), np.arange(named.size).reshape(named.shape)[()]
        return self._at(times)[(first, *rest)]

    def __setitem__(self, index: Any, value: Any) -> None:
        remedy = "Use `add`, or `buffer.update`."
        raise invalid("replay buffer", "its arrays to be read only", "an assignment", remedy)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        values = self._at(np.arange(len(self)))
        return values.astype(self.dtype if dtype is None else dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def whole(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(np.asarray(v) if isinstance(v, LazyArray) else v for v in values)

        if "out" in options:  # As it is read-only, NumPy then refuses it.
            options["out"] = whole(options["out"])
        return getattr(ufunc, method)(*whole(inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __reduce__(self) -> Any:
        return np.array(self).__reduce__()

    def __repr__(self) -> str:
        return f"<LazyArray of shape {self.shape} and dtype {self.dtype}>"


def _is_mask(index: Any) -> bool:
    return bool(np.asarray(index).dtype == bool)
