"""A ring of transitions, as one preallocated column a field."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rlparts.nest import Node, container_kind, join, list_shape
from rlparts.replay import fast_path
from rlparts.replay.encoding import Rows
from rlparts.replay.fast_path import Writers
from rlparts.replay.fields import (
    Field,
    Misfit,
    ObjectField,
    as_rows,
    copy_of,
    count_rows,
    field_for,
)
from rlparts.replay.memory import Memory
from rlparts.replay.priorities import Priorities
from rlparts.replay.ring import Ring
from rlparts.replay.spec import Spec, pin_of
from rlparts.validation import Array, ValidationError, check_count, check_instance, invalid

Leaves = dict[str, Any]  # A value for each field, by path.


class Storage:
    """Has no fields until the first transition. Not thread-safe: the buffer holds the lock.

    Every change checks all of its input, then allocates whatever must widen, and only then
    writes, so an error leaves no trace.
    """

    def __init__(self, capacity: int, spec: Spec, memory: Memory) -> None:
        self.ring, self.spec, self.memory = Ring(capacity), spec, memory
        self.root: Node | None = None
        self.fields: dict[str, Field] = {}
        self.relabels = False  # Whether a draw runs a user's functions on what it reads.
        self.appending_threads: set[int] = set()  # Those inside a subclass's `append`.
        self._nodes: dict[str, Node] = {}
        self.priorities: Priorities | None = None
        self.one, self.many = self._writers(batch=False), self._writers(batch=True)

    @property
    def nbytes(self) -> int:
        nbytes = sum(field.column.nbytes for field in self.fields.values())
        return nbytes + (self.priorities.nbytes if self.priorities else 0)

    def rows(self, slots: Array) -> list[Any]:
        """These slots as a list of transitions."""
        columns = [field.split(field.take(slots)) for field in self.fields.values()]
        return list(map(self._build, *columns)) if columns else []

    def structure(self, value: Any, batch: bool, path: str = "") -> Node:
        """Tell the containers of a transition, or of a batch, from its fields."""
        root = Node.of(value, lambda here, part: self._kind_of(here, part, batch), path)
        if not path and not root.field_paths():
            raise invalid("transition", "at least one field", "none")
        return root

    def is_container(self, path: str) -> bool:
        return path in self._nodes and path not in self.fields

    def _kind_of(self, path: str, part: Any, batch: bool) -> type[Any] | None:
        pin = pin_of(self.spec, path)
        if pin is not None and pin.hasobject:
            return None
        if path and isinstance(part, list) and not self.is_container(path):
            return None if batch or list_shape(path, part) else list
        return container_kind(part)

    def stack(self, transitions: Iterable[Any]) -> tuple[Node | None, list[Any]]:
        """Take transitions apart. It changes nothing, so a slow iterator need not hold the lock."""
        rows: list[list[Any]] = []
        root = known = self.root
        for transition in transitions:
            try:
                root = root or self.structure(transition, batch=False)
                leaves = self.one.unpack(transition) if known else root.flatten(transition)
                if not isinstance(transitions, (list, tuple)):  # A generator may reuse its arrays.
                    leaves = [copy_of("transition", leaf) for leaf in leaves]
            except ValidationError as error:
                raise ValidationError(f"In row {len(rows)}, {error}") from None
            rows.append(leaves)
        return root, list(zip(*rows, strict=True))

    def check_stacked(self, root: Node | None, columns: list[Any]) -> list[Array]:
        """Turn what `stack` gave into the checked leaves of one batch; none if it has no rows."""
        if root is None or not columns:
            return []
        if self.root and self.root is not root:  # Another thread has set the structure meanwhile.
            root, columns = self.root, self.many.unpack(fast_path.builder(root)(*columns))
        return self._fit(root, dict(zip(root.field_paths(), columns, strict=True)), len(columns[0]))

    def write_batch(self, leaves: list[Array]) -> Array:
        return self.many.write(leaves) if leaves else _no_ids(leaves)

    def split(self, columns: Any, path: str = "") -> list[Any]:
        """Turn a batch into transitions. It need not have the structure of the stored ones."""
        with contextlib.suppress(ValidationError):
            arrays = self.many.unpack(columns) if self.root and not path else [None]
            if all(type(array) is np.ndarray for array in arrays):  # So it does have it.
                return _split(self._build, dict(zip(self.fields, arrays, strict=True)))
        root = self.structure(columns, batch=True, path=path)
        leaves = dict(zip(root.field_paths(), root.flatten(columns), strict=True))
        return _split(fast_path.builder(root), leaves)

    def update(self, ids: Array, stored: Array | None, values: Mapping[Any, Any]) -> list[str]:
        """Overwrite fields of those `ids` that the mask `stored` selects. Gives their paths."""
        if self.root is None:
            return []
        leaves = dict(_named_leaves(self._nodes, "", check_instance("values", values, Mapping)))
        fitted = self._fit(self.root, leaves, len(ids))
        keep: Any = slice(None) if stored is None else stored
        if 0 in (ids[1:] > ids[:-1]).tobytes():
            # Of repeated ids the last wins, which NumPy's assignment does not promise.
            keep = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
            keep = keep if stored is None else keep[stored[keep]]
        fields, slots = [self.fields[path] for path in leaves], self.ring.slots(ids[keep])
        encoded = [field.encode(value[keep]) for field, value in zip(fields, fitted, strict=True)]
        for field, value in zip(fields, encoded, strict=True):
            field.column[slots] = value
        return list(leaves)

    def clear(self) -> None:
        self.ring.floor = self.ring.next_id
        if self.priorities:
            self.priorities.clear()
        for field in self.fields.values():
            if field.dtype.hasobject:
                field.column.fill(None)

    def _fit(self, root: Node, leaves: Leaves, rows: int | None) -> list[Any]:
        if self.fields:
            with contextlib.suppress(Misfit):
                return [self.fields[path].fit(value, rows) for path, value in leaves.items()]
        self._adapt(root, leaves, rows)
        return self._fit(root, leaves, rows)

    def _adapt(self, root: Node, leaves: Leaves, rows: int | None) -> None:
        """Create or widen the fields so that these leaves fit."""
        fields = dict(self.fields) or self._design(
            root,
            {
                path: value if rows is None else as_rows(path, value)[0]
                for path, value in leaves.items()
            },
        )
        for path, value in leaves.items():
            stored = self.ring.stored(fields[path].column) if self.fields else []
            fields[path] = fields[path].adapted(value, rows, stored)
        self._install(root, fields)

    def _design(self, root: Node, first: Leaves) -> dict[str, Field]:
        """Choose the fields, from the first transition's values."""
        unknown = self.spec.keys() - {node.path for node in root.walk()}
        if unknown:
            raise invalid("spec", f"paths among {list(first)}", repr(min(unknown)))
        return {path: field_for(path, v, pin_of(self.spec, path)) for path, v in first.items()}

    def _install(self, root: Node, fields: dict[str, Field]) -> None:
        """Give each field a column that holds the stored rows, and write the fast paths."""
        new = []
        for path, field in fields.items():
            if path in self.fields and self.fields[path].dtype == field.dtype:
                field.column = self.fields[path].column
            else:
                new.append(field)
        columns = self.memory.zeros(*(field.layout(self.ring.capacity) for field in new))
        for field, column in zip(new, columns, strict=True):
            field.column = column
            if self.fields:
                for span in self.ring.spans(self.ring.first_id, self.ring.count):
                    column[span] = self.fields[field.path].column[span]
        self.root, self.fields = root, fields
        self._nodes = {node.path: node for node in root.walk()}
        self.read, self._build = fast_path.reader(root, fields), fast_path.builder(root)
        self.one, self.many = self._writers(batch=False), self._writers(batch=True)

    def _writers(self, batch: bool) -> Writers:
        owner = weakref.proxy(self)  # A cycle would keep gigabytes until the next collection.

        def adapt(value: Any) -> Writers:
            return owner._writers_that_fit(value, batch)  # type: ignore[no-any-return]

        if self.root is None:
            return Writers(list, lambda x: adapt(x).check(x), _no_ids, lambda x: adapt(x).append(x))
        return fast_path.writers(self.root, self.fields, self.ring, adapt, batch=batch)

    def _writers_that_fit(self, value: Any, batch: bool) -> Writers:
        root = self.root or self.structure(value, batch)
        leaves = dict(zip(root.field_paths(), root.flatten(value, batch), strict=True))
        rows = _count_rows(leaves) if batch else None
        if rows == 0:  # An empty batch says nothing about the fields.
            return Writers(list, lambda x: [], _no_ids, _no_ids)
        self._adapt(root, leaves, rows)
        return self.many if batch else self.one

    def to_state(self) -> dict[str, Any]:
        return {
            "next_id": self.ring.next_id,
            "count": self.ring.count,
            "structure": self.root and self.root.to_state(),
            "fields": {
                path: {
                    "shape": list(field.shape),
                    "dtype": field.dtype.name,
                    "python": field.python,
                }
                for path, field in self.fields.items()
            },
            "priorities": self.priorities and self.priorities.to_state(),
            "data": {path: Rows.of(self.ring.stored(f.column)) for path, f in self.fields.items()},
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Fill a new storage from `to_state`."""
        self.ring.next_id = check_count("next_id", state["next_id"], 0)
        count = check_count("count", state["count"], 0, self.ring.next_id)
        self.ring.floor = self.ring.next_id - count
        if state["fields"]:
            root, fields = Node.from_state(state["structure"]), {}
            for path in root.field_paths():
                saved = state["fields"][path]
                dtype, pinned = np.dtype(saved["dtype"]), pin_of(self.spec, path) is not None
                kind = ObjectField if dtype.hasobject else Field
                fields[path] = kind(path, tuple(saved["shape"]), dtype, pinned, saved["python"])
            self._install(root, fields)
            for path, field in self.fields.items():
                state["data"][path].copy_into(self.ring.stored(field.column))
        if self.priorities:
            self.priorities.load(state["priorities"])


def _count_rows(leaves: Leaves) -> int:
    (leader, rows), *others = ((path, count_rows(path, value)) for path, value in leaves.items())
    for path, count in others:
        if count != rows:
            raise invalid(path, f"{rows} rows, as in {leader}", str(count))
    return rows


def _split(build: fast_path.Function, leaves: Leaves) -> list[Any]:
    if not leaves:
        return []
    _count_rows(leaves)
    return list(map(build, *map(as_rows, leaves, leaves.values())))


def _no_ids(values: Any) -> Array:
    return np.zeros(0, np.int64)


def _named_leaves(nodes: Mapping[str, Node], path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Resolve `{"extras": {"value": v}}` and `{"extras.value": v}` alike."""
    if isinstance(value, Mapping) and (not path or nodes[path].children):
        for key, part in value.items():
            if (child := join(path, key)) not in nodes or (child == path and nodes[path].kind):
                raise invalid("values", f"paths among {nodes[''].field_paths()}", repr(child))
            yield from _named_leaves(nodes, child, part)
    else:
        yield from zip(nodes[path].field_paths(), nodes[path].flatten(value, True), strict=True)
