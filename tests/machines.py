"""What the state machines share."""

import copy
import os

import hypothesis
import numpy as np
import pytest
from hypothesis.stateful import run_state_machine_as_test

from rlparts import EpisodeBuffer, Prioritized, Uniform
from tests.oracle import ALPHA, EPSILON

SAMPLERS = [
    Uniform,
    lambda: Uniform(replace=True, window=5),
    lambda: Prioritized(ALPHA, 1, EPSILON),
    lambda: Prioritized(ALPHA, 1, EPSILON, window=4),
]


# Past ten examples hypothesis mostly varies earlier ones, so short rounds try far more options.
# Set RLPARTS_ROUNDS to a few hundred for a long search.
_ROUNDS = int(os.environ.get("RLPARTS_ROUNDS", "10"))
rounds = pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, _ROUNDS))]
)


def run_a_round(machine, seed, steps):
    settings = hypothesis.settings(max_examples=10, stateful_step_count=steps)
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: machine()), settings=settings)


def pick(rng, options):
    return options[rng.integers(len(options))]


def wrapped(data, rng):
    """An `on_sample` whose work shows in every row, whatever the structure."""
    assert isinstance(rng, np.random.Generator)
    return {"wrapped": data}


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


def _copied(value, copies):
    """A deep copy of arrays, containers and rlparts' objects, in which views stay views."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is np.ndarray and type(value.base) is np.ndarray and value.size:
        base, offset = _copied(value.base, copies), value.ctypes.data - value.base.ctypes.data
        new = np.ndarray(value.shape, value.dtype, base, offset, value.strides)
    elif type(value) in (np.ndarray, set):
        new = copy.copy(value)
    elif type(value) in (list, tuple):
        new = type(value)(_copied(item, copies) for item in value)
    elif type(value).__module__.startswith("rlparts.") and hasattr(value, "__dict__"):
        new = copies[id(value)] = copy.copy(value)
        vars(new).update({name: _copied(item, copies) for name, item in vars(value).items()})
    else:
        return value
    copies[id(value)] = new
    return new


def check_valid(buffer):
    """Have the buffer's parts check their invariants, and leave its lazy work undone.

    Links and priorities catch up first, which would hide faults of lazy work, so they check a copy.
    `deepcopy(buffer)` would not do, since that catches the original up too.
    """
    storage = buffer._contents_.storage
    layout, ring, has_steps = storage.layout, storage.layout.ring, isinstance(buffer, EpisodeBuffer)
    contents = _copied(buffer._contents_, {id(part): part for part in (storage, layout, ring)})
    if has_steps:
        contents.links.check_valid()
    if contents.priorities:
        contents.update_drawable()
        contents.priorities.check_valid()

    def stored(cells):
        return np.concatenate([part for each in cells for part in ring.stored(each.array)])

    if layout.arena and ring.count:
        layout.arena.check_valid(*stored(each for each in layout.cells.values() if each.arena).T)
    for store in layout.frame_stores if has_steps and ring.count else ():
        pages = np.unique(store.pages.page_of(stored(layout.cells[path] for path in store.paths)))
        store.pages.arena.check_valid(pages, pages + 1)
