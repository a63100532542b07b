"""`ReplayBuffer` against a plain list, over generated structures, samplers and storage."""

import collections
import copy
import dataclasses
import pickle
import tempfile
from pathlib import Path

import attrs
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rlparts import Prioritized, ReplayBuffer, Uniform, ValidationError
from tests.helpers import assert_same, snapshot
from tests.replay.test_subclassing import Counting

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Data:
    left: object
    right: object


@attrs.frozen
class Attrs:
    left: object
    right: object


CONTAINERS = [lambda a, b: {"b": b, 0: a}, lambda a, b: (a, b), Pair, Data, Attrs]
DTYPES = [bool, np.uint8, np.int32, np.int64, np.float16, np.float32, np.float64]


def leaf(kind, rng):
    """A value for a field. Its dtype varies from call to call, so fields have to widen."""
    if kind == "text":
        return ["", "a", "longer é", None][rng.integers(4)]
    shape, python = kind
    dtype = np.dtype(DTYPES[rng.integers(len(DTYPES))])
    values = rng.choice(
        [0, 1, 0.1, 200, np.nan, -np.inf] if dtype.kind == "f" else [0, 1, 200], shape
    )
    array = np.asarray(values).astype(dtype)
    return array.tolist() if python else array[()]


def build(layout, make):
    if isinstance(layout, list):
        container, left, right = layout
        return container(build(left, make), build(right, make))
    return make(layout)


def leaves_of(layout, value):
    if not isinstance(layout, list):
        return [value]
    if isinstance(value, dict):
        value = value[0], value["b"]
    left, right = value if isinstance(value, tuple | list) else (value.left, value.right)
    return leaves_of(layout[1], left) + leaves_of(layout[2], right)


def assemble(layout, leaves):
    remaining = iter(leaves)
    return build(layout, lambda _: next(remaining))


def rows_of(layout, data):
    rows = zip(*leaves_of(layout, data), strict=True)
    return [assemble(layout, row) for row in rows]


def columns_of(layout, rows, as_arrays):
    columns = iter(zip(*(leaves_of(layout, row) for row in rows), strict=True))
    return build(
        layout, lambda kind: (np.array if as_arrays and kind != "text" else list)(next(columns))
    )


kinds = st.just("text") | st.tuples(st.sampled_from([(), (), (1,), (2, 3)]), st.booleans())
nested = st.recursive(
    kinds,
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), inner, inner).map(list),
    max_leaves=3,
)
tops = st.sampled_from([*CONTAINERS, lambda a, b: [a, b]])
layouts = st.tuples(tops, nested, nested).map(list) | st.just(((2,), False))
seeds = st.integers(0, 2**32 - 1)


class Machine(RuleBasedStateMachine):
    @initialize(
        layout=layouts,
        capacity=st.integers(1, 6),
        sampler=st.sampled_from([Uniform, lambda: Prioritized(0.5, 1, 0.25)]),
        kind=st.sampled_from([ReplayBuffer, ReplayBuffer, Counting]),
        on_disk=st.booleans(),
    )
    def start(self, layout, capacity, sampler, kind, on_disk):
        self.folder = tempfile.TemporaryDirectory()
        scratch_dir = self.folder.name if on_disk else None
        self.make = lambda size, seed: kind(
            size, seed=seed, sampler=sampler(), scratch_dir=scratch_dir
        )
        self.buffer, self.layout, self.capacity = self.make(capacity, 0), layout, capacity
        self.rows, self.priorities, self.next_id, self.highest = {}, {}, 0, 1.0
        self.prioritized = isinstance(self.buffer.sampler, Prioritized)

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def transitions(self, seed, count):
        rng = np.random.default_rng(seed)
        return [build(self.layout, lambda kind: leaf(kind, rng)) for _ in range(count)]

    @rule(seed=seeds, count=st.integers(1, 8), way=st.integers(0, 4))
    def add(self, seed, count, way):
        rows = self.transitions(seed, count)
        if way == 0:
            ids = [self.buffer.append(row) for row in rows]
        elif way < 3:
            ids = self.buffer.extend(rows if way == 1 else iter(rows)).tolist()
        else:
            as_arrays = way == 3 or not isinstance(self.layout, list)
            ids = self.buffer.append_batch(columns_of(self.layout, rows, as_arrays)).tolist()
        assert ids == list(range(self.next_id, self.next_id + count))
        self.next_id += count
        self.rows = dict([*self.rows.items(), *zip(ids, rows, strict=True)][-self.capacity :])
        self.priorities |= dict.fromkeys(ids, self.highest)

    @precondition(lambda self: self.next_id and type(self.buffer) is ReplayBuffer)
    @rule(seed=seeds, in_bulk=st.booleans())
    def fail(self, seed, in_bulk):
        good, other = self.transitions(seed, 2)
        bad = assemble(self.layout, [*leaves_of(self.layout, other)[:-1], np.ones((5, 5))])
        before = snapshot(self.buffer)
        with pytest.raises(ValidationError):
            self.buffer.extend([good, bad]) if in_bulk else self.buffer.append(bad)
        assert snapshot(self.buffer) == before

    @precondition(lambda self: self.rows)
    @rule(seed=seeds, size=st.integers(1, 6))
    def sample(self, seed, size):
        ids, size = np.array(list(self.rows)), min(size, len(self.rows))
        batch = self.buffer.sample_batch(size, seed)
        if self.prioritized:
            masses = np.sqrt([self.priorities[id_] for id_ in ids])
            targets = (np.random.default_rng(seed).random(size) + np.arange(size)) / size
            indices = masses.cumsum().searchsorted(targets * masses.sum())
            assert batch.weights == pytest.approx(masses[indices].min() / masses[indices])
        else:
            indices = sorted(np.random.RandomState(seed).choice(len(ids), size, replace=False))
        expected = [self.rows[id_] for id_ in ids[indices]]
        assert batch.ids.tolist() == ids[indices].tolist()
        assert_same(self.buffer.sample(size, seed), expected)
        assert_same(rows_of(self.layout, batch.data), expected)
        assert_same(self.buffer.get(batch.ids), batch.data)
        assert set(self.buffer.sample_batch(size).ids) <= set(ids)

    def some_ids(self, seed):
        return (
            np.random.default_rng(seed).integers(max(0, self.next_id - 8), self.next_id, 3).tolist()
        )

    @precondition(lambda self: self.next_id and self.prioritized)
    @rule(seed=seeds, errors=st.lists(st.integers(-50, 50), min_size=3, max_size=3))
    def update_priorities(self, seed, errors):
        ids = self.some_ids(seed)
        assert self.buffer.update_priorities(ids, errors) == sum(id_ in self.rows for id_ in ids)
        for id_, error in zip(ids, errors, strict=True):
            if id_ in self.rows:
                self.priorities[id_] = abs(error) + 0.25
                self.highest = max(self.highest, self.priorities[id_])

    @precondition(lambda self: self.next_id and isinstance(self.layout, list))
    @rule(seed=seeds)
    def update(self, seed):
        ids, new = self.some_ids(seed), self.transitions(seed, 3)
        size = len(leaves_of(self.layout[1], build(self.layout[1], lambda _: 0)))
        lefts = [assemble(self.layout[1], leaves_of(self.layout, row)) for row in new]
        key = "left" if self.layout[0] in (Pair, Data, Attrs) else 0
        count = self.buffer.update(ids, {key: columns_of(self.layout[1], lefts, True)})
        assert count == sum(id_ in self.rows for id_ in ids)
        for id_, row in zip(ids, new, strict=True):
            if id_ in self.rows:
                old = leaves_of(self.layout, self.rows[id_])
                self.rows[id_] = assemble(
                    self.layout, leaves_of(self.layout, row)[:size] + old[size:]
                )

    @rule()
    def clear(self):
        self.buffer.clear()
        self.rows = {}

    @rule(way=st.integers(0, 3), growth=st.integers(0, 2))
    def carry_on_in_a_copy(self, way, growth):
        old = self.buffer
        if way < 2:
            self.buffer = copy.deepcopy(old) if way else pickle.loads(pickle.dumps(old))
        else:
            path = Path(self.folder.name) / "buffer.npz"
            old.save(path)
            self.capacity += growth
            self.buffer = filled_with_other_rows(self.make(self.capacity, 1), way == 3)
            self.buffer.restore(path)
        assert snapshot(self.buffer) == snapshot(old)
        assert getattr(self.buffer, "seen", None) == getattr(old, "seen", None)
        if self.rows:
            assert_same(self.buffer.sample_batch(1), old.sample_batch(1))

    @invariant()
    def holds_the_rows(self):
        assert len(self.buffer) == len(self.rows)
        assert_same(list(self.buffer), list(self.rows.values()))


def filled_with_other_rows(buffer, really):
    buffer.extend(["other"] * 3 * really)
    return buffer


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=150, stateful_step_count=20)
