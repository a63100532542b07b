"""The stock buffer's `[buffer_size, n_envs, ...]` arrays, read from an `EpisodeBuffer`."""

import functools
from typing import Any

import attrs
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from stable_baselines3.common.buffers import ReplayBuffer

from rlparts import EpisodeBuffer, View, Window
from rlparts.nest import join
from rlparts.validation import Array, Shape, invalid

_MAX_EAGER_BYTES = 2**20  # Up to this size, a whole array is made in about a millisecond.
_CHUNK_BYTES = 2**24  # Read at once, so that an array of many GB is not held twice.
_positions = functools.lru_cache(1)(np.arange)  # A million take a millisecond to make.


class StockArrays(ReplayBuffer):
    """Shows the steps of `buffer` where the stock buffer would hold them, and zeros elsewhere.

    The newest step is the last env's at the position before `pos`. Older ones go back from there.
    """

    buffer: EpisodeBuffer

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs, *obs_shape]`, or a dict of such arrays."""
        return self._observations_("obs", self.obs_shape, self.observation_space)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """Like `observations`, for the observation one step later."""
        return self._observations_("next_obs", self.obs_shape, self.observation_space)

    @property
    def actions(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs, action_dim]`."""
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        return self._array_("action", row=(self.action_dim,), dtype=dtype)

    @property
    def rewards(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs]`, each the reward of one step."""
        return self._array_("reward")

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs]`, 1 at every end of an episode."""
        return self._array_("terminated", "truncated")

    @property
    def timeouts(self) -> Any:  # type: ignore[override]
        """Read-only `[buffer_size, n_envs]`, 1 where an episode reached its time limit."""
        return self._array_("truncated")

    def _observations_(self, path: str, row: Any, space: Any) -> Any:
        if isinstance(row, dict):
            return {key: self._observations_(join(path, key), row[key], space[key]) for key in row}
        return self._array_(path, row=row, dtype=space.dtype)

    def _array_(self, *paths: str, row: Shape = (), dtype: Any = np.float32) -> Any:
        shape = self.buffer_size, self.n_envs, *row
        array = LazyArray(self, _Field(paths), shape, np.dtype(dtype))  # type: ignore[abstract]
        return np.asarray(array) if array.nbytes <= _MAX_EAGER_BYTES else array

    def _ids_at_(self, positions: Array, envs: Array) -> Array:
        """Return the id of each env's step at each position. An empty one's is below all ids."""
        later_steps: Array = (self.pos - positions) * self.n_envs - envs - 1
        later_steps %= self.buffer_size * self.n_envs
        return self.buffer.stored_ids().stop - 1 - later_steps

    def _positions_of_(self, ids: Array) -> Array:
        offsets = (ids - self.buffer.stored_ids().stop) // self.n_envs
        positions: Array = (self.pos + offsets) % self.buffer_size
        return positions


@attrs.frozen
class _Field(View):
    """Reads the stored field at one path, or the union of the flags at two, and nothing else."""

    paths: tuple[str, ...]

    def read(self, window: Window) -> Any:
        return functools.reduce(np.logical_or, map(window.first, self.paths))


@attrs.frozen(eq=False, slots=False)
class LazyArray(NDArrayOperatorsMixin):
    """A read-only array that reads the indexed positions from its buffer as they are just then.

    Indexing, NumPy's functions and an array's methods all return NumPy arrays.
    """

    _replay: StockArrays = attrs.field(repr=False)
    _field: _Field
    shape: Shape
    dtype: np.dtype[Any]

    def _read(self, positions: Array) -> Array:
        """Return `[len(positions), n_envs, ...]` values."""
        buffer = self._replay.buffer
        _, n_envs, *row = self.shape
        ids = self._replay._ids_at_(positions[:, None], np.arange(n_envs)).ravel()
        values = np.zeros((len(ids), *row), self.dtype)
        stored = np.flatnonzero(ids >= buffer.stored_ids().start)
        for chunk in filter(len, np.array_split(stored, 1 + values.nbytes // _CHUNK_BYTES)):
            found = EpisodeBuffer.get(buffer, ids[chunk], view=self._field)
            values[chunk] = found.reshape(-1, *row)
        values.flags.writeable = False  # A write into a slice would be lost without a word.
        return values.reshape(-1, n_envs, *row)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = np.index_exp[index] or (...,)
        is_mask = np.asarray(first).dtype == bool
        if first is None or first is ... or (is_mask and np.ndim(first) != 1):
            return np.asarray(self)[index]
        positions = _positions(len(self))[first]
        # `first` becomes an index of the same kind into the positions that are read.
        if isinstance(first, slice):
            first = slice(None)
        else:
            first = np.arange(positions.size).reshape(positions.shape)[()]
        return self._read(positions.ravel())[(first, *rest)]

    def __setitem__(self, index: Any, value: Any) -> None:
        remedy = "Use `add`, or `buffer.update`."
        raise invalid("replay buffer", "its arrays to be read only", "an assignment", remedy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or self.dtype, copy=bool(copy))  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name in ("ndim", "size", "nbytes"):  # These need no values.
            return getattr(np.broadcast_to(self.dtype.type(), self.shape), name)
        return getattr(np.asarray(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> Any:
        return np.array(self).__reduce__()
