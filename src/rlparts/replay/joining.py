"""Drawing from several buffers as from one: joining their batches, and routing ids back.

Among n sources, the row with id i in source k goes by the id `i * n + k`. The -1 that marks padding
in `[B, T]` ids stays -1.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from rlparts.nest import Node, batch_kind, map_leaves, name_of
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.contents import Batch
from rlparts.replay.priorities import check_errors
from rlparts.replay.samplers import BUILT_IN_DRAWS, Sampler, Uniform
from rlparts.replay.storage import codegen
from rlparts.replay.storage.fields import count_rows
from rlparts.replay.storage.ring import PADDING, as_ids
from rlparts.validation import (
    Array,
    DType,
    ValidationError,
    as_array,
    check_instance,
    invalid,
    require,
)

_LARGE_BYTES = 2**17


def rows_needed(sampler: Sampler, batch_size: int, capacity: int, sources: int = 1) -> int:
    """How many rows must be drawable before `sampler` can give a batch.

    Raises:
        ValidationError: That is more than `sources` buffers of this capacity can ever offer.
    """
    if not isinstance(sampler, Uniform) or sampler.replace:
        return 1
    most = sources * min(capacity, sampler.window or capacity)
    if batch_size > most:
        expected = f"at most the {most} rows that capacity and window allow"
        raise invalid("batch_size", expected, str(batch_size), "Or use Uniform(replace=True).")
    return batch_size


def draws_in_parts(buffer: ReplayBuffer) -> bool:
    """Whether a batch may be drawn in parts. It may not if a user's code would see it."""
    return (
        type(buffer.sampler).draw in BUILT_IN_DRAWS
        and type(buffer).sample_batch is ReplayBuffer.sample_batch
        and buffer._on_sample_or_none_() is None
    )


def joint_ids(ids: Array, source: int, sources: int) -> Array:
    """Return the ids by which these rows of one source go among all."""
    joint = ids * sources + source
    return joint if ids.ndim == 1 else np.where(ids == PADDING, PADDING, joint)


def check_joint_ids(ids: Any, issued: Sequence[int]) -> Array:
    """Accept `[B]` ids, or `[B, T]` ids with padding, as int64, below each source's next id."""
    array = as_ids(ids)
    own, owners = np.divmod(array, len(issued))
    known = (array >= (PADDING if array.ndim == 2 else 0)) & (own < np.take(issued, owners))
    require("ids", array, known, "ids that were issued here")
    return array


def priority_update(ids: Array, errors: Any, samplers: Iterable[Sampler]) -> tuple[Array, Array]:
    """Check `errors` for those of `samplers` that take any. Returns them flat, without padding."""
    unpadded = np.flatnonzero(ids != PADDING)
    all_settings = [sampler.prioritization for sampler in samplers if sampler.prioritization]
    if not all_settings:
        raise invalid("sampler", "a Prioritized one", "one that keeps no priorities")
    checked = [check_errors("errors", errors, ids.shape, each, unpadded) for each in all_settings]
    return ids.ravel()[unpadded], checked[0]


def rehearse_update(buffer: ReplayBuffer, ids: Array, values: Mapping[Any, Any]) -> None:
    """Raise what `buffer.update(ids, values)` would, but change no row."""
    with buffer._lock_:
        storage = buffer._contents_.storage
        layout = storage.layout
        try:
            storage.plan_update(storage.ring.check_ids(ids), values)
        finally:
            storage.layout = layout  # The plan may have widened a field.


def route(ids: Array, sources: int) -> Iterator[tuple[int, Array, Array]]:
    """Return each source that `ids` names, the `[B]` mask of its rows, and their ids in it.

    A row of `[B, T]` ids that names two sources goes to both, with padding for the other's steps.
    """
    own, owners = np.divmod(ids, sources)
    for source in range(sources):
        mine = (owners == source) & (own >= 0)
        rows = mine if ids.ndim == 1 else mine.any(1)
        if np.count_nonzero(rows):
            yield source, rows, np.where(mine, own, PADDING)[rows]


def pick_rows(values: Mapping[Any, Any], rows: Array) -> Any:
    """Return the rows of each field of `values` that the `[B]` mask `rows` selects."""

    def pick(path: str, column: Any) -> Any:
        count = count_rows(path, column)
        if count != len(rows):
            raise invalid(path, f"{len(rows)} rows, one for each id", str(count))
        if isinstance(column, list):
            return [column[row] for row in np.flatnonzero(rows)]
        return (column if isinstance(column, np.ndarray) else as_array(path, column))[rows]

    return map_leaves(pick, check_instance("values", values, Mapping))


def _shuffled(parts: Sequence[Array], order: Array) -> Array:
    """`np.concatenate(parts)[order]`. Large parts are copied once, straight to their rows."""
    if parts[0].nbytes < _LARGE_BYTES or len({part.shape[1:] for part in parts}) > 1:
        return np.concatenate(parts).take(order, 0)
    joined, rows = np.empty((len(order), *parts[0].shape[1:]), parts[0].dtype), order.argsort()
    for part in parts:
        joined[rows[: len(part)]] = part
        rows = rows[len(part) :]
    return joined


def _outline(root: Node) -> set[str]:
    """Return the path of each field of a batch, and the path and class of each container."""
    return {
        name_of(node.path) if node.kind is None else f"{name_of(node.path)}: {node.kind.__name__}"
        for node in root.walk()
    }


class Joiner:
    """Joins batches. A field has a dtype that holds every part's values, and never narrows again.

    Args:
        sources: What errors call the things that the parts come from, such as "shards".
        dtypes: By path, the widest dtype that each field has come in so far.
    """

    def __init__(self, sources: str, dtypes: Mapping[str, DType] | None = None) -> None:
        self._sources, self.dtypes = sources, dict(dtypes or {})
        self._expect(Node(""))

    def _expect(self, root: Node) -> None:
        """Write the code for batches of this structure. One statement assigns it, for Ctrl-C."""
        unpack, build = codegen.unpacker(root, batch=True), codegen.builder(root)
        self._paths, self._unpack, self._build = root.field_paths(), unpack, build

    def join(
        self,
        parts: Sequence[tuple[Any, Array, Array]],
        rng: Generator,
        indices: Sequence[int] = (),
    ) -> Batch[Any]:
        """Return one new batch that has the rows of all `parts`, in random order.

        Args:
            parts: The `data`, `ids` and `weights` of each batch.
            indices: The source of each part, for errors to name.

        Raises:
            ValidationError: The parts differ in their fields or shapes.
        """
        data, ids, weights = zip(*parts, strict=True)
        try:
            all_ids = np.concatenate(ids)
        except ValueError:
            shapes = [each.shape[1:] for each in ids]
            raise self._unlike("ids", "rows of one shape", shapes, indices) from None
        order = rng.permutation(len(all_ids))
        joined = self._join_like_the_last(data, order) or self._join_any(data, order, indices)
        all_weights = np.concatenate(weights)
        return Batch(self._build(*joined), all_ids.take(order, 0), all_weights.take(order))

    def _join_like_the_last(self, data: Sequence[Any], order: Array) -> list[Array] | None:
        """Return the shuffled fields, or None unless the parts are arrays like the last ones."""
        try:
            fields = list(zip(*map(self._unpack, data), strict=True))
            if self._are_ready(fields, len(order)):
                return [_shuffled(field, order) for field in fields]
        except ValueError:
            pass
        return None

    def _join_any(self, data: Sequence[Any], order: Array, indices: Sequence[int]) -> list[Array]:
        """Check the parts, return the shuffled fields, and expect such parts from now on."""
        roots = [Node.of(nest, batch_kind) for nest in data]
        outlines = list(map(_outline, roots))
        common = set.intersection(*outlines)
        if any(outline != common for outline in outlines):
            own = [sorted(outline - common) for outline in outlines]
            raise self._unlike("fields", "the same ones", own, indices)
        self._expect(roots[0])
        dtypes, joined = {}, []
        for path, *field in zip(self._paths, *map(self._unpack, data), strict=True):
            column, dtypes[path] = self._concatenate(path, field, len(order), indices)
            joined.append(column.take(order, 0))
        self.dtypes |= dtypes  # Only a join that succeeds may widen a field.
        return joined

    def _are_ready(self, fields: list[tuple[Any, ...]], rows: int) -> bool:
        """Whether each field's parts are arrays of its dtype, with `rows` rows in all."""
        for path, parts in zip(self._paths, fields, strict=True):
            dtype, missing = self.dtypes.get(path), rows
            for part in parts:
                if type(part) is not np.ndarray or part.dtype is not dtype or not part.ndim:
                    return False
                missing -= len(part)
            if missing:
                return False
        return True

    def _concatenate(
        self, path: str, parts: Sequence[Any], rows: int, indices: Sequence[int]
    ) -> tuple[Array, DType]:
        """Return one field of all parts, and the widest dtype that it has come in."""
        name = f"{name_of(path)} across {self._sources}"
        fields = [part if type(part) is np.ndarray else as_array(name, part) for part in parts]
        count = sum(count_rows(name, field) for field in fields)
        if count != rows:
            raise invalid(name, f"{rows} rows on its first axis", str(count))
        shapes = [field.shape[1:] for field in fields]
        if len(set(shapes)) > 1:
            raise self._unlike(path, "rows of one shape", shapes, indices)
        dtype, dtypes = self.dtypes.get(path, fields[0].dtype), [field.dtype for field in fields]
        if set(dtypes) == {dtype}:
            return np.concatenate(fields), dtype
        # A buffer knows how to hold all these values unchanged, or that nothing can.
        buffer: ReplayBuffer = ReplayBuffer(rows)
        try:
            widest = np.zeros((1, *shapes[0]), np.result_type(dtype, *dtypes))
            for field in (widest, *fields):
                buffer.append_batch({name: field})
        except (TypeError, ValidationError):
            raise self._unlike(path, "values that one dtype holds", dtypes, indices) from None
        return np.asarray(buffer.get(np.arange(1, rows + 1))[name]), widest.dtype

    def _unlike(
        self, path: str, expected: str, found: Sequence[Any], indices: Sequence[int]
    ) -> ValidationError:
        labels = [f" in {self._sources}[{index}]" for index in indices] or [""] * len(found)
        got = " and ".join(f"{each}{label}" for each, label in zip(found, labels, strict=True))
        remedy = "Give them one view, or an `on_sample` that makes their batches alike."
        return invalid(f"{name_of(path)} across {self._sources}", expected, got, remedy)
