"""What the docs promise of ids, priorities, draws and counts, kept in plain dicts and lists."""

import dataclasses
import os

import attrs
import hypothesis
import numpy as np
import pytest
from hypothesis.stateful import run_state_machine_as_test

from rlparts import Prioritized, Uniform, ValidationError

ALPHA, EPSILON = 0.5, 0.25
SAMPLERS = [
    Uniform,
    lambda: Uniform(replace=True, window=5),
    lambda: Prioritized(ALPHA, 1, EPSILON),
    lambda: Prioritized(ALPHA, 1, EPSILON, window=4),
]


# Past ten examples hypothesis mostly varies earlier ones, so short rounds try far more options.
# Set RLPARTS_ROUNDS to a few hundred for a long search.
rounds = pytest.mark.parametrize("seed", range(int(os.environ.get("RLPARTS_ROUNDS", "10"))))


def run_a_round(machine, seed, steps):
    settings = hypothesis.settings(max_examples=10, stateful_step_count=steps)
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: machine()), settings=settings)


def pick(rng, options):
    return options[rng.integers(len(options))]


def exact(value):
    """A form in which `==` compares containers by class, and numbers bit for bit as float64."""
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return (type(value), *map(exact, value))
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return array.tolist()
        return array.shape, array.astype(np.float64).tobytes()
    if dataclasses.is_dataclass(value):
        return type(value), exact(vars(value))
    if attrs.has(type(value)):
        return type(value), exact(attrs.asdict(value, recurse=False))
    if isinstance(value, list):
        return exact(np.array(value, np.float64))
    return value


def assert_exact(actual, expected):
    if exact(actual) != exact(expected):
        pytest.fail("\n".join(differences(actual, expected, "")))


def differences(actual, expected, path):
    if isinstance(actual, dict) and isinstance(expected, dict) and set(actual) == set(expected):
        for key in actual:
            yield from differences(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(actual, tuple) and type(actual) is type(expected):
        for key, pair in enumerate(zip(actual, expected, strict=True)):
            name = actual._fields[key] if hasattr(actual, "_fields") else key
            yield from differences(*pair, f"{path}.{name}")
    elif exact(actual) != exact(expected):
        yield f"{path}: {actual!r:.200} is not {expected!r:.200}"


def wrapped(data, rng):
    """An `on_sample` whose work shows in every row, whatever the structure."""
    assert isinstance(rng, np.random.Generator)
    return {"wrapped": data}


class Oracle:
    """Stands beside one buffer. `rows` has every row that it was ever given, by id."""

    def __init__(self, capacity, sampler):
        self.capacity, self.window = capacity, sampler.window
        self.prioritized = isinstance(sampler, Prioritized)
        self.replace = self.prioritized or sampler.replace
        self.rows, self.first_id = [], 0
        self.priorities, self.highest = {}, 1.0
        self.ages = []  # Of every row that was drawn.

    @property
    def ids(self):
        return range(self.first_id, len(self.rows))

    def write(self, rows, priorities=None):
        """One write, which is over before any of its rows can be read. Gives the ids."""
        ids = list(range(len(self.rows), len(self.rows) + len(rows)))
        self.rows += rows
        self.first_id = max(self.first_id, len(self.rows) - self.capacity)
        self.prioritize(ids, [self.highest] * len(ids) if priorities is None else priorities)
        return ids

    def prioritize(self, ids, priorities):
        for id_, priority in zip(ids, priorities, strict=True):
            if id_ in self.ids:
                self.priorities[id_], self.highest = priority, max(self.highest, priority)

    def priorities_from(self, source, errors):
        """Those that the rows of `source` get in a merge."""
        if errors is None and self.prioritized and source.prioritized:
            return [source.priorities[id_] for id_ in source.ids]
        return priorities_of(errors)

    def clear(self):
        self.first_id = len(self.rows)

    def drawable(self):
        return list(self.ids)

    def in_window(self):
        return self.drawable()[-(self.window or 0) :]

    def count_as_drawn(self, ids):
        self.ages += [len(self.rows) - 1 - id_ for id_ in ids]

    def draw(self, size, seed):
        """The ids and weights for an integer seed."""
        ids = np.array(self.in_window())
        if not self.prioritized:
            indices = np.random.RandomState(seed).choice(len(ids), size, self.replace)
            return sorted(ids[indices].tolist()), np.ones(size)
        masses = np.array([self.priorities[id_] for id_ in ids]) ** ALPHA
        targets = (np.random.default_rng(seed).random(size) + np.arange(size)) / size
        indices = masses.cumsum().searchsorted(targets * masses.sum())
        return ids[indices].tolist(), masses[indices].min() / masses[indices]

    def check_unseeded(self, ids, weights):
        assert set(ids) <= set(self.in_window())
        assert self.replace or len(set(ids)) == len(ids)
        masses = np.array([self.priorities[id_] for id_ in ids]) ** (ALPHA * self.prioritized)
        np.testing.assert_allclose(weights, masses.min() / masses, 1e-6)

    def check_ids_and_priorities(self, buffer):
        assert buffer.stored_ids() == self.ids and len(buffer) == len(self.ids)
        assert buffer.stored_ids().stop == len(self.rows)
        assert buffer.count_drawable() == len(self.drawable())
        if self.prioritized:
            expected = [self.priorities[id_] for id_ in self.ids]
            assert buffer.get_priorities(self.ids).tolist() == expected
            total = sum(self.priorities[id_] ** ALPHA for id_ in self.in_window())
            assert buffer.priorities.total() == pytest.approx(total, 1e-12)
            assert buffer.priorities.highest == self.highest

    def stats(self):
        drawn = len(self.ages)
        return {
            "stored": len(self.ids),
            "appended": len(self.rows),
            "drawn": drawn,
            "replay_ratio": drawn / max(len(self.rows), 1),
            "mean_age": sum(self.ages) / max(drawn, 1),
        }

    def check_stats(self, buffer):
        assert attrs.asdict(buffer.stats()) == self.stats() | {"nbytes": buffer.nbytes}

    def check_too_few(self, buffer):
        """A draw of one row more than can be drawn is refused."""
        if not (count := len(self.in_window())) or not self.replace:
            with pytest.raises(ValidationError, match="batch_size"):
                buffer.sample_batch(count + 1)


def priorities_of(errors):
    return None if errors is None else [abs(error) + EPSILON for error in errors]


class Epoch:
    """Follows one `epoch`, between whose batches anything may happen to the buffer."""

    def __init__(self, buffer, oracle, size, drop_last):
        self.batches = buffer.epoch(size, drop_last=drop_last)
        self.oracle, self.size, self.least = oracle, size, size if drop_last else 1
        self.left = set(oracle.in_window())

    def next_batch(self, drawn_ids=lambda batch: batch.ids.tolist()):
        """Give the next batch, or None at the end."""
        self.left &= set(self.oracle.drawable())
        batch = next(self.batches, None)
        assert (batch is None) == (len(self.left) < self.least)
        if batch is not None:
            ids = drawn_ids(batch)
            assert len(ids) == len(set(ids)) == min(self.size, len(self.left))
            assert set(ids) <= self.left and batch.weights.tolist() == [1] * len(ids)
            self.left -= set(ids)
            self.oracle.count_as_drawn(ids)
        return batch
