"""What a draw gives."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]

if TYPE_CHECKING:
    import typing_extensions  # Type checkers have it. The default spares users an annotation.

    T = typing_extensions.TypeVar("T", default=Any)

    class Batch(NamedTuple, Generic[T]):
        data: T
        ids: Ids
        weights: NDArray[np.float32]

else:
    T = TypeVar("T")

    class Batch(NamedTuple):  # Python 3.10 has no generic named tuples, but `Batch[T]` works.
        """The rows of one draw.

        Attributes:
            data: A transition with one `[B, ...]` array a field, or what the view makes of it.
            ids: `[B]` int64, for `update`, `update_priorities` and `get`.
            weights: `[B]` float32 importance weights, which are all 1 for a uniform draw.
        """

        data: Any
        ids: Ids
        weights: NDArray[np.float32]


@functools.lru_cache(4)
def shared_ones(size: int) -> NDArray[np.float32]:
    """Weights to copy, which takes a quarter of the time of `np.ones`."""
    return np.ones(size, np.float32)
