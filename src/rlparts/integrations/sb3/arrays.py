"""The stock buffer's `[buffer_size, n_envs, ...]` arrays, read from an `EpisodeBuffer`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike
from stable_baselines3.common.buffers import ReplayBuffer

from rlparts import EpisodeBuffer, View, Window
from rlparts.integrations.sb3.lazy_array import LazyArray
from rlparts.nest import join
from rlparts.validation import Array, require

_MAX_EAGER_BYTES = 2**20  # Up to this size, a whole array is made in about a millisecond.
_CHUNK_BYTES = 2**24


@attrs.frozen
class _Fields(View):
    """Reads these fields of the steps as they were stored, and no others."""

    paths: tuple[str, ...]

    def read(self, window: Window) -> list[Array]:
        return [window.first(path) for path in self.paths]


class StockArrays(ReplayBuffer):
    """Shows the steps of `buffer` where the stock buffer would hold them, and zeros elsewhere.

    A place is `position * n_envs + env`. The newest step is at the place before `pos`, and older
    ones go back from there by id.
    """

    buffer: EpisodeBuffer

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs, *obs_shape]`, or a dict of such arrays."""
        return self._observations_("obs")

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """Like `observations`, for the observation one step later."""
        return self._observations_("next_obs")

    @property
    def actions(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs, action_dim]`."""
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        return self._array_(("action",), (self.action_dim,), dtype)

    @property
    def rewards(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs]`, each the reward of one step."""
        return self._array_(("reward",), (), np.float32)

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs]`, 1 at every end of an episode."""
        return self._array_(("terminated", "truncated"), (), np.float32)

    @property
    def timeouts(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs]`, 1 where an episode reached its time limit."""
        return self._array_(("truncated",), (), np.float32)

    def _observations_(self, name: str) -> Any:
        space: Any = self.observation_space
        shapes: Any = self.obs_shape
        if not isinstance(shapes, dict):
            return self._array_((name,), shapes, space.dtype)
        return {k: self._array_((join(name, k),), shapes[k], space[k].dtype) for k in shapes}

    def _array_(
        self, paths: tuple[str, ...], row: tuple[int, ...], dtype: Any
    ) -> Array | LazyArray:
        read = partial(self._values_at_, paths, row, dtype)
        array = LazyArray((self.buffer_size, self.n_envs, *row), dtype, read)
        return np.asarray(array) if array.nbytes <= _MAX_EAGER_BYTES else array

    def _values_at_(
        self, paths: tuple[str, ...], row: tuple[int, ...], dtype: DTypeLike, places: Array
    ) -> Array:
        """Give the field at one path, or the union of the flags at two."""
        ids, values = self._ids_at_(places), np.zeros((len(places), *row), dtype)
        (stored,) = (ids >= self.buffer.stored_ids().start).nonzero()
        step = 1 + _CHUNK_BYTES // (1 + math.prod(row) * values.itemsize)
        for start in range(0, len(stored), step):
            rows = stored[start : start + step]
            field, *flags = EpisodeBuffer.get(self.buffer, ids[rows], view=_Fields(paths))
            values[rows] = (field | flags[0] if flags else field).reshape(len(rows), *row)
        return values

    def _ids_at_(self, places: Array) -> Array:
        """The id at each place. Where nothing is stored, it is below the stored ids."""
        behind = (self.pos * self.n_envs - 1 - places) % (self.buffer_size * self.n_envs)
        ids: Array = self.buffer.stored_ids().stop - 1 - behind
        return ids

    def _positions_of_(self, ids: Array) -> Array:
        places = ids - self.buffer.stored_ids().stop + self.pos * self.n_envs
        positions: Array = places // self.n_envs % self.buffer_size
        return positions

    def _stored_ids_at_(self, positions: Array, envs: Array) -> Array:
        ids = self._ids_at_(positions * self.n_envs + envs)
        inside = (positions >= -self.buffer_size) & (positions < self.buffer_size)
        stored = inside & (ids >= self.buffer.stored_ids().start)
        require("batch_inds", positions, stored, "positions that hold a step")
        return ids
