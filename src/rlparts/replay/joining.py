"""Drawing from several buffers as from one: joining their batches, and routing ids back.

Among n sources, the row with id i in source k goes by the id `i * n + k`. The -1 that marks padding
in `[B, T]` ids stays -1.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlparts.nest import Node, batch_kind, map_leaves, name_of
from rlparts.replay import fast_path, write_back
from rlparts.replay.buffer import Batch, ReplayBuffer
from rlparts.replay.fields import count_rows
from rlparts.replay.forms import Form, take_apart
from rlparts.replay.priorities import check_errors
from rlparts.replay.ring import PADDING
from rlparts.replay.samplers import BUILT_IN_DRAWS, Sampler, Uniform
from rlparts.validation import Array, as_array, as_integers, check_instance, invalid, require

_LARGE_BYTES = 2**17
_builder = functools.lru_cache(16)(fast_path.builder)


def rows_needed(sampler: Sampler, batch_size: int, capacity: int, sources: int = 1) -> int:
    """How many rows must be drawable before `sampler` can give a batch.

    Raises:
        ValidationError: That is more than `sources` buffers of this capacity can ever offer.
    """
    if not isinstance(sampler, Uniform) or sampler.replace:
        return 1
    if batch_size > (most := sources * min(capacity, sampler.window or capacity)):
        expected = f"at most the {most} rows that capacity and window allow"
        raise invalid("batch_size", expected, str(batch_size), "Or use Uniform(replace=True).")
    return batch_size


def draws_in_parts(buffer: ReplayBuffer[Any]) -> bool:
    """Whether a batch may be drawn in parts. It may not if a user's code would see it."""
    return (
        type(buffer.sampler).draw in BUILT_IN_DRAWS
        and type(buffer).sample_batch is ReplayBuffer.sample_batch
        and buffer._hook_() is None
    )


def joint_ids(ids: Array, source: int, sources: int) -> Array:
    """Give the ids by which these rows of one source go among all."""
    joint = ids * sources + source
    return joint if ids.ndim == 1 else np.where(ids == PADDING, PADDING, joint)


def check_joint_ids(ids: Any, issued: Sequence[int]) -> Array:
    """Accept `[B]` ids, or `[B, T]` ids with padding, as int64, below each source's next id."""
    array = as_array("ids", ids)
    over_time = array.ndim == 2
    array = (
        as_integers("ids", array.ravel()).reshape(array.shape)
        if over_time
        else as_integers("ids", array)
    )
    own, owners = np.divmod(array, len(issued))
    known = (array >= (PADDING if over_time else 0)) & (own < np.take(issued, owners))
    require("ids", array, known, "ids that were issued here")
    return array


def priority_update(ids: Array, errors: Any, samplers: Iterable[Sampler]) -> tuple[Array, Array]:
    """Check `errors` for those of `samplers` that take any. Gives flat copies, without padding."""
    real = np.flatnonzero(ids != PADDING)
    rules = [sampler.prioritization for sampler in samplers if sampler.prioritization]
    if not rules:
        raise invalid("sampler", "a Prioritized one", "one that keeps no priorities")
    checked = [check_errors("errors", errors, ids.shape, rule, real) for rule in rules]
    return ids.ravel()[real], checked[0]


def rehearse_update(buffer: ReplayBuffer[Any], ids: Array, values: Mapping[Any, Any]) -> None:
    """Raise what `buffer.update(ids, values)` would, but change no row."""
    with buffer._lock_:
        storage = buffer._contents_.storage
        layout = storage.layout
        try:
            write_back.plan(storage, storage.ring.select(ids), values)
        finally:
            storage.layout = layout  # The plan may have widened a field.


def route(ids: Array, sources: int) -> Iterator[tuple[int, Array, Array]]:
    """Give each source that `ids` names, the `[B]` mask of its rows, and their ids in it.

    A row of `[B, T]` ids that names two sources goes to both, with padding for the other's steps.
    """
    own, owners = np.divmod(ids, sources)
    for source in range(sources):
        mine = (owners == source) & (own >= 0)
        rows = mine if ids.ndim == 1 else mine.any(1)
        if np.count_nonzero(rows):
            yield source, rows, np.where(mine, own, PADDING)[rows]


def pick_rows(values: Mapping[Any, Any], rows: Array) -> Any:
    """Give the rows of each field of `values` that the `[B]` mask `rows` selects."""

    def pick(path: str, column: Any) -> Any:
        if (count := count_rows(path, column)) != len(rows):
            raise invalid(path, f"{len(rows)} rows, one for each id", str(count))
        if isinstance(column, list):
            return [column[row] for row in np.flatnonzero(rows)]
        return (column if isinstance(column, np.ndarray) else as_array(path, column))[rows]

    return map_leaves(pick, check_instance("values", values, Mapping))


def _shuffled(parts: Sequence[Array], order: Array) -> Array:
    """`np.concatenate(parts)[order]`. Large parts are copied once, straight to their places."""
    if parts[0].nbytes < _LARGE_BYTES:
        return np.concatenate(parts).take(order, 0)
    joined, places = np.empty((len(order), *parts[0].shape[1:]), parts[0].dtype), order.argsort()
    for part in parts:
        joined[places[: len(part)]], places = part, places[len(part) :]
    return joined


class Joiner:
    """Joins batches. A field has a dtype that holds every part's values, and never narrows again.

    Args:
        sources: What errors call the places that the parts come from, such as "shards".
    """

    def __init__(self, sources: str) -> None:
        self._sources = sources
        self._dtypes: dict[str, np.dtype[Any]] = {}
        # The structure of parts with these forms, which are known to need only concatenating.
        self._plain: dict[tuple[Form, ...], Node] = {}

    def join(self, parts: Sequence[Batch[Any]], rng: np.random.Generator) -> Batch[Any]:
        """Give one new batch that has the rows of all `parts`, in random order.

        Raises:
            ValidationError: The parts differ in their fields or shapes.
        """
        data, ids, weights = zip(*parts, strict=True)
        all_weights = np.concatenate(weights)
        order = rng.permutation(len(all_weights))
        pieces = [take_apart(nest, batch=True) or ((), []) for nest in data]
        forms, fields = zip(*pieces, strict=True)
        if root := self._plain.get(forms):
            columns = [_shuffled(field, order) for field in zip(*fields, strict=True)]
            joined = _builder(root)(*columns)
        else:
            root = Node.of(data[0], batch_kind)
            joined = root.map(functools.partial(self._join_field, order), *data)
            widest = [self._dtypes[path] for path in root.field_paths()]
            if len(set(forms)) == 1 and [field.dtype for field in fields[0]] == widest:
                self._plain[forms] = root
        if len({each.shape[1:] for each in ids}) > 1:
            raise invalid(f"ids across {self._sources}", "one shape", "several", "Use one view.")
        return Batch(joined, np.concatenate(ids).take(order, 0), all_weights.take(order))

    def _join_field(self, order: Array, path: str, *parts: Any) -> Array:
        name = f"{name_of(path)} across {self._sources}"
        arrays = [part if type(part) is np.ndarray else as_array(name, part) for part in parts]
        if (rows := sum(count_rows(name, array) for array in arrays)) != len(order):
            raise invalid(name, f"{len(order)} rows on its first axis", str(rows))
        return self._concatenate(path, name, arrays).take(order, 0)

    def _concatenate(self, path: str, name: str, fields: Sequence[Array]) -> Array:
        dtype, shape = self._dtypes.setdefault(path, fields[0].dtype), fields[0].shape[1:]
        if all(field.dtype == dtype and field.shape[1:] == shape for field in fields):
            return np.concatenate(fields)
        # A buffer knows how to hold all these values unchanged, or why nothing can.
        widest = np.result_type(dtype, *fields)
        rows = sum(map(len, fields))
        buffer: ReplayBuffer[Any] = ReplayBuffer(rows)
        for field in (np.zeros((1, *shape), widest), *fields):
            buffer.append_batch({name: field})
        if widest != dtype:
            self._dtypes[path], self._plain = widest, {}
        return np.asarray(buffer.get(np.arange(1, rows + 1))[name])
