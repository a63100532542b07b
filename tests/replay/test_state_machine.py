"""`ReplayBuffer` against a plain list, over generated structures, samplers and storage."""

import collections
import copy
import dataclasses
import pickle
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import attrs
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rlparts import Bits, Compressed, ReplayBuffer, Sparse, ValidationError
from tests.helpers import assert_exact, snapshot
from tests.machines import SAMPLERS, Epoch, check_valid, pick, rounds, run_a_round, wrapped
from tests.oracle import Oracle, priorities_of
from tests.replay.documented import AsBytes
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

# The same classes, in a later version of the user's program.
GROWN = {
    "Pair": collections.namedtuple("Pair", "left right gained", defaults=[7]),
    "Data": dataclasses.make_dataclass("Data", ["left", "right", ("gained", int, 7)]),
    "Attrs": attrs.make_class(
        "Attrs", {"left": attrs.field(), "right": attrs.field(), "gained": attrs.field(default=7)}
    ),
}


class Numbers(NamedTuple):
    """A numeric field: which `values` it gets, and in what shape and form."""

    values: str
    shape: tuple
    python: bool


# The columns that can keep each kind of values.
COLUMNS = {
    "any": [None, None, Sparse(), Compressed()],
    "floats": [None, Sparse(), Compressed(), Sparse(np.float64)],
    "binary": [Bits(), Bits(), Sparse(np.uint8), None],
    "shades": [AsBytes(), AsBytes(), Compressed()],
}


def leaf(kind, rng):
    """A value for a field. Its dtype varies from call to call, so fields have to widen."""
    if kind == "text":
        return pick(rng, ["", "a", "longer é", None])
    if kind.values == "shades":
        array = rng.integers(256, size=kind.shape).astype(np.float32) / np.float32(255)
        return array.tolist() if kind.python else array[()]
    dtype = np.dtype(pick(rng, DTYPES[-3:] if kind.values == "floats" else DTYPES))
    options = [1]
    if kind.values != "binary":
        options += [200, 0.1, np.nan, -np.inf] if dtype.kind == "f" else [200]
    if kind.values == "floats":  # An integer field would take -0.0 as 0.
        options += [-0.0, -0.0, -np.nan]
    nonzero = rng.random(kind.shape) < pick(rng, [0, 0.3, 0.7, 1])
    array = np.where(nonzero, rng.choice(options, kind.shape), 0).astype(dtype)
    return array.tolist() if kind.python else array[()]


def any_spec(layout, rng, path=()):
    if layout == "text":
        return {}
    if isinstance(layout, Numbers):
        column = pick(rng, COLUMNS[layout.values])
        return {".".join(path): column} if column else {}
    left, right = keys_of(layout[0])
    return any_spec(layout[1], rng, (*path, left)) | any_spec(layout[2], rng, (*path, right))


def keys_of(container):
    if isinstance(container, type):
        return "left", "right"
    return "0", "b" if isinstance(container(0, 0), dict) else "1"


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
    left, right = value[:2] if isinstance(value, tuple | list) else (value.left, value.right)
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


shapes = st.sampled_from([(), (), (1,), (2, 3), (300,)])
numbers = st.builds(Numbers, st.sampled_from(list(COLUMNS)), shapes, st.booleans())
nested = st.recursive(
    numbers | numbers | st.just("text"),
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), inner, inner).map(list),
    max_leaves=3,
)
tops = st.sampled_from([*CONTAINERS, lambda a, b: [a, b]])
bare = st.builds(Numbers, st.sampled_from(list(COLUMNS)), st.just((2,)), st.just(False))
layouts = st.tuples(tops, nested, nested).map(list) | bare
seeds = st.integers(0, 2**32 - 1)


class Pairing:
    """A buffer with options drawn from `rng`, and its oracle. Each write goes to both."""

    def __init__(self, rng, layout, folder, capacity):
        self.rng, self.layout, self.sampler = rng, layout, pick(rng, SAMPLERS)
        self.kind = pick(rng, [ReplayBuffer, ReplayBuffer, Counting])
        is_list = isinstance(layout, list) and isinstance(layout[0](0, 0), list)
        self.options = {
            "spec": any_spec(layout, rng),
            "scratch_dir": pick(rng, [None, None, folder]),
            "on_sample": None if is_list else pick(rng, [None, wrapped]),  # It would become a leaf.
        }
        self.oracle = Oracle(capacity, self.sampler())
        self.buffer = self.new_buffer(seed=0)

    def new_buffer(self, seed):
        return self.kind(self.oracle.capacity, seed=seed, sampler=self.sampler(), **self.options)

    def transitions(self, count):
        return [build(self.layout, lambda kind: leaf(kind, self.rng)) for _ in range(count)]

    def errors(self, count):
        """What to pass as `priorities=`."""
        if self.oracle.prioritized and self.rng.random() < 0.5:
            return self.rng.integers(-20, 20, count).tolist()

    def expect(self, ids, rows, priorities):
        write, size = self.oracle.write, 1 if self.kind is Counting else max(1, len(rows))
        parts = [slice(k, k + size) for k in range(0, len(rows), size)]
        assert list(ids) == [i for k in parts for i in write(rows[k], priorities and priorities[k])]

    def add(self, count, way):
        rows, errors = self.transitions(count), self.errors(count) if way else None
        if way == 0:
            ids = [self.buffer.append(row) for row in rows]
        elif way < 3:
            ids = self.buffer.extend(rows if way == 1 else iter(rows), priorities=errors)
        else:
            columns = columns_of(self.layout, rows, way == 3 or not isinstance(self.layout, list))
            ids = self.buffer.append_batch(columns, priorities=errors)
        self.expect(ids, rows, priorities_of(errors))

    def merge(self, source):
        errors, rows = self.errors(len(source.buffer)), source.oracle.rows[source.oracle.first_id :]
        priorities = self.oracle.priorities_from(source.oracle, errors)
        self.expect(self.buffer.extend(source.buffer, priorities=errors), rows, priorities)


class Machine(RuleBasedStateMachine):
    @initialize(layout=layouts, capacity=st.integers(1, 9), seed=seeds)
    def start(self, layout, capacity, seed):
        self.folder, self.rng = tempfile.TemporaryDirectory(), np.random.default_rng(seed)
        self.pair = Pairing(self.rng, layout, self.folder.name, capacity)
        self.layout, self.oracle, self.epoch = layout, self.pair.oracle, None
        self.path = Path(self.folder.name) / "buffer.npz"
        self.pair.add(pick(self.rng, [0, 1, capacity]), way=1)

    @property
    def buffer(self):
        return self.pair.buffer

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def assert_rows(self, rows, ids):
        """A list at the top is a container, which only its leaves tell from an array."""
        expected = [self.oracle.rows[id_] for id_ in ids]
        for row, other in zip(rows, expected, strict=True):
            assert type(row) is type(other) or not isinstance(self.layout, list)
            assert_exact(*(tuple(x) if isinstance(x, list) else x for x in (row, other)))

    def unwrapped(self, data):
        return data["wrapped"] if self.pair.options["on_sample"] else data

    def assert_batch(self, batch):
        self.assert_rows(rows_of(self.layout, self.unwrapped(batch.data)), batch.ids)

    @rule(count=st.integers(1, 12), way=st.integers(0, 4))
    def add(self, count, way):
        self.pair.add(count, way)

    @rule(capacity=st.sampled_from([None, 2, 7]), count=st.integers(0, 9))
    def merge(self, capacity, count):
        source = self.pair
        if capacity:
            source = Pairing(self.rng, self.layout, self.folder.name, capacity)
            source.add(count, way=1)
        self.pair.merge(source)
        source.oracle.check_stats(source.buffer)

    @precondition(lambda self: self.oracle.rows and type(self.buffer) is ReplayBuffer)
    @rule(in_bulk=st.booleans())
    def fail(self, in_bulk):
        good, other = self.pair.transitions(2)
        bad = assemble(self.layout, [*leaves_of(self.layout, other)[:-1], np.ones((5, 5))])
        before = snapshot(self.buffer)
        with pytest.raises(ValidationError):
            self.buffer.extend([good, bad]) if in_bulk else self.buffer.append(bad)
        assert snapshot(self.buffer) == before

    @precondition(lambda self: self.oracle.rows and type(self.buffer) is ReplayBuffer)
    @rule(way=st.integers(0, 2))
    def have_a_column_refuse_a_row_that_widens_the_others(self, way):
        if not any(isinstance(c, Bits | AsBytes) for c in self.pair.options["spec"].values()):
            return
        bad = build(self.layout, lambda kind: "" if kind == "text" else np.full(kind.shape, 2.1))
        before, columns = snapshot(self.buffer), columns_of(self.layout, [bad], as_arrays=True)
        with pytest.raises(ValidationError):
            if way == 0:
                self.buffer.append(bad)
            elif way == 1:
                self.buffer.extend([*self.pair.transitions(2), bad])
            else:
                self.buffer.append_batch(columns)
        assert snapshot(self.buffer) == before

    @rule(seed=seeds, size=st.integers(1, 6))
    def sample(self, seed, size):
        buffer, oracle = self.buffer, self.oracle
        oracle.check_too_few(buffer)
        if not (size := min(size, len(oracle.in_window()))):
            return
        batch, (ids, weights) = buffer.sample_batch(size, seed), oracle.draw(size, seed)
        assert batch.ids.tolist() == ids and batch.weights == pytest.approx(weights)
        self.assert_batch(batch)
        self.assert_rows(map(self.unwrapped, buffer.sample(size, seed)), ids)
        self.assert_rows(rows_of(self.layout, buffer.get(ids)), ids)
        self.assert_batch(batch := buffer.sample_batch(size))
        oracle.check_unseeded(batch.ids.tolist(), batch.weights)
        oracle.count_as_drawn(ids * 2 + batch.ids.tolist())

    @rule(size=st.integers(1, 4), drop_last=st.booleans())
    def go_through_an_epoch(self, size, drop_last):
        self.epoch = self.epoch or Epoch(self.buffer, self.oracle, size, drop_last)
        for _ in range(3):
            if (batch := self.epoch.next_batch()) is None:
                self.epoch = None
                break
            self.assert_batch(batch)
            self.pair.add(pick(self.rng, [0, 1, 2]), way=1)

    @rule(window=st.sampled_from([None, 1, 3, 20]))
    def assign_a_window(self, window):
        self.buffer.sampler.window = self.oracle.window = window

    def some_ids(self):
        """Four of them: `[4]`, or `[2, 2]` with -1. Some repeat, and some were dropped."""
        ids = self.rng.integers(max(0, self.oracle.first_id - 2), len(self.oracle.rows), 4)
        padded = np.where(self.rng.random(4) < 0.3, -1, ids).reshape(2, 2)
        return pick(self.rng, [ids, padded])

    @precondition(lambda self: self.oracle.rows and self.oracle.prioritized)
    @rule(errors=st.lists(st.integers(-50, 50), min_size=4, max_size=4))
    def update_priorities(self, errors):
        ids = self.some_ids()
        count = self.buffer.update_priorities(ids, np.reshape(errors, ids.shape))
        assert count == np.isin(ids, self.oracle.ids).sum()
        self.oracle.prioritize(ids.ravel().tolist(), priorities_of(errors))

    @precondition(lambda self: self.oracle.rows and isinstance(self.layout, list))
    @rule()
    def update(self):
        container, left, _ = self.layout
        ids, rows = self.some_ids(), self.oracle.rows
        new = [build(left, lambda kind: leaf(kind, self.rng)) for _ in range(4)]
        columns = leaves_of(left, columns_of(left, new, as_arrays=True))
        if ids.ndim == 2:
            columns = [[column[:2], column[2:]] for column in columns]
        count = self.buffer.update(ids, {keys_of(container)[0]: assemble(left, columns)})
        assert count == np.isin(ids, self.oracle.ids).sum()
        for id_, value in zip(ids.ravel().tolist(), new, strict=True):
            if id_ in self.oracle.ids:
                kept = leaves_of(self.layout, rows[id_])[len(columns) :]
                rows[id_] = assemble(self.layout, leaves_of(left, value) + kept)

    @precondition(lambda self: len(self.oracle.rows) % 3 == 2)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.oracle.clear()

    @rule(way=st.integers(0, 3), spare=st.sampled_from([None, 0, 2]))
    def carry_on_in_a_copy(self, way, spare):
        old, self.epoch = self.buffer, None
        if way < 2:
            self.pair.buffer = copy.deepcopy(old) if way else pickle.loads(pickle.dumps(old))
        else:
            old.save(self.path)
            if spare is not None:
                self.oracle.capacity = max(1, len(old)) + spare
            self.pair.buffer = self.pair.new_buffer(seed=0)
            if way == 3:  # What a buffer held before `restore` leaves no trace.
                other = self.pair.transitions(3) if self.pair.options["spec"] else ["other"] * 3
                self.buffer.extend(other)
                self.buffer.sample(1)
            self.buffer.restore(self.path)
        assert snapshot(self.buffer) == snapshot(old)
        assert getattr(self.buffer, "seen", None) == getattr(old, "seen", None)
        if self.oracle.ids:
            batch = self.buffer.sample_batch(1)
            assert batch.ids == old.sample_batch(1).ids
            self.oracle.count_as_drawn(batch.ids.tolist())

    @precondition(lambda self: isinstance(self.layout, list) and self.layout[0] in CONTAINERS[2:])
    @rule()
    def restore_into_a_class_that_has_gained_a_field(self):
        self.buffer.save(self.path)
        later, name = self.pair.new_buffer(seed=1), self.layout[0].__name__
        with mock.patch.object(sys.modules[__name__], name, GROWN[name]):
            later.restore(self.path)
        self.oracle.check_ids_and_priorities(later)
        for row, id_ in zip(later, self.oracle.ids, strict=True):
            assert type(row) is GROWN[name] and row.gained == 7
            expected = leaves_of(self.layout, self.oracle.rows[id_])
            assert_exact(tuple(leaves_of(self.layout, row)), tuple(expected))

    @invariant()
    def holds_the_rows(self):
        check_valid(self.buffer)
        self.assert_rows(self.buffer, self.oracle.ids)
        if self.rng.random() < 0.5:  # Priorities wait for a read, so not after every call.
            self.oracle.check_ids_and_priorities(self.buffer)
            self.oracle.check_stats(self.buffer)


@rounds
def test_against_the_oracle(seed):
    run_a_round(Machine, seed, steps=20)
