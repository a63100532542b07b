"""The calls of a training loop again, on shapes and inputs far from the usual ones."""

import collections
import dataclasses
import random
from functools import partial

import numpy as np

from rlparts import EpisodeBuffer, ReplayBuffer
from tests.benchmarks import peers
from tests.benchmarks.bench_episodes import CPPRB_N_STEP, THREE_STEPS, samplers, step_of
from tests.benchmarks.bench_replay import (
    bare_take,
    columns_of,
    filled,
    prioritized_rows,
    uniform_rows,
)
from tests.benchmarks.data import columns, fill_episodes, transition
from tests.benchmarks.harness import benchmark, compare, load, named

SHAPE, ROWS = (11,), 100_000


@benchmark
def capacities():
    for capacity, sizes in ((100, (1, 100)), (10_000_000, (1, 100_000))):
        yield from named(uniform_rows((3,), capacity, sizes), f"capacity {capacity:,}")
    for capacity in (100, 10_000_000):
        rows = named(prioritized_rows((3,), capacity, (1, 64)), f"capacity {capacity:,}")
        yield from (row for row in rows if "append" not in row.workload)


@benchmark
def whole_buffer():
    buffer = filled(SHAPE, ROWS)
    others = load({"cpprb": peers.cpprb_uniform}, SHAPE, ROWS, (ROWS,))
    calls = {name: other[peers.sample_name(ROWS)] for name, other in others.items()}
    ours, floor = partial(buffer.sample_batch, ROWS), bare_take(columns_of(buffer), ROWS)
    yield compare("`sample_batch` of all 100,000 rows", ours, calls, floor=floor)


def cpprb_fields(fields):
    import cpprb

    buffer = cpprb.ReplayBuffer(ROWS, {name: {"shape": 5} for name in fields})
    buffer.add(**{name: np.ones((ROWS, 5), np.float32) for name in fields})
    return buffer


@benchmark
def nested_fields():
    flat = {f"{a}{b}": np.ones(5, np.float32) for a in "abcde" for b in "uvwxyz"}
    nested = {a: {b: flat[a + b] for b in "uvwxyz"} for a in "abcde"}
    buffer, others = ReplayBuffer(ROWS), load({"cpprb": cpprb_fields}, flat)
    buffer.extend([nested] * ROWS)
    adds = {name: partial(other.add, **flat) for name, other in others.items()}
    yield compare("`append`, 30 nested fields", partial(buffer.append, nested), adds)
    ours, floor = partial(buffer.sample_batch, 64), bare_take(columns_of(buffer), 64)
    yield compare("`sample_batch(64)`, 30 nested fields", ours, samplers(others, 64), floor=floor)


@dataclasses.dataclass
class Transition:
    obs: object
    act: object
    rew: object
    next_obs: object
    done: object


class Counting(ReplayBuffer):
    count = 0

    def append(self, transition):
        self.count += 1
        return super().append(transition)


def appends(name, one, buffer=None, as_given=None):
    """Time `append(one)` beside peers that are given the same observations."""
    buffer, fields = ReplayBuffer(ROWS) if buffer is None else buffer, as_given or one
    buffer.extend([one] * ROWS)
    cpprb, sb3 = (
        load({"cpprb": peers.cpprb_buffer}, SHAPE, ROWS),
        load({"SB3": peers.sb3_buffer}, SHAPE, ROWS),
    )
    rest = np.ones(1, int), np.ones(1, np.float32), np.zeros(1, bool), [{}]
    calls = {name: partial(other.add, **fields) for name, other in cpprb.items()}
    calls |= {
        name: partial(other.add, fields["obs"], fields["next_obs"], *rest)
        for name, other in sb3.items()
    }
    return compare(f"`append`, {name}", partial(buffer.append, one), calls)


def wide_lists(shape=(376,)):
    others = load({"cpprb": peers.cpprb_buffer}, shape, ROWS)
    for call, fields in (("append", transition(shape)), ("append_batch", columns(64, shape))):
        fields |= {name: (fields[name] / 3).tolist() for name in ("obs", "next_obs")}
        buffer = ReplayBuffer(ROWS, spec={"obs": np.float32, "next_obs": np.float32})
        adds = {name: partial(other.add, **fields) for name, other in others.items()}
        name = f"`{call}`, lists of 376 into pinned float32"
        yield compare(name, partial(getattr(buffer, call), fields), adds)


@benchmark
def inputs():
    import torch

    one = transition(SHAPE)

    def observed(convert):
        return one | {"obs": convert(one["obs"]), "next_obs": convert(one["obs"])}

    yield appends("Python lists", observed(np.ndarray.tolist))
    yield appends("a dataclass", Transition(**one), as_given=one)
    yield appends("torch tensors", observed(torch.tensor))
    pinned = ReplayBuffer(ROWS, spec={"obs": np.float32, "next_obs": np.float32})
    yield appends("float64 into pinned float32", observed(np.float64), pinned)
    pinned = ReplayBuffer(ROWS, spec={"obs": np.float32, "next_obs": np.float32})
    yield appends("Python lists into pinned float32", observed(np.ndarray.tolist), pinned)
    yield from wide_lists()
    yield appends("with text", one | {"mission": "go to the red door"}, as_given=one)
    yield appends("through a subclass", one, Counting(ROWS))


@benchmark
def in_bulk():
    buffer, rows, batch = filled(SHAPE, ROWS), [transition(SHAPE)] * 1000, columns(64, SHAPE)
    one_by_one = {"`append` in a loop": lambda: [buffer.append(row) for row in rows]}
    yield compare("`extend` of 1,000", partial(buffer.extend, rows), one_by_one)
    counting = Counting(ROWS)
    others = load({"cpprb": peers.cpprb_buffer}, SHAPE, ROWS)
    adds = {name: partial(other.add, **batch) for name, other in others.items()}
    name, floor = (
        "`append_batch` of 64 through a subclass",
        lambda: [counting.append(row) for row in rows[:64]],
    )
    yield compare(name, partial(counting.append_batch, batch), adds, floor=floor)
    deque = collections.deque([transition(SHAPE) for _ in range(ROWS)], ROWS)
    yield compare(
        "`sample(64)` as a list",
        partial(buffer.sample, 64),
        {"a deque": partial(random.sample, deque, 64)},
    )
    arrays, names = columns_of(buffer), list(batch)

    def bare_rows():
        for row in zip(*arrays, strict=True):
            dict(zip(names, row, strict=True))

    yield compare(
        "iterating 100,000 rows", lambda: collections.deque(buffer, 0), floor=bare_rows, rounds=3
    )
    ids, values = buffer.sample_batch(256).ids, {"rew": np.ones(256)}
    floor = partial(arrays[2].put, ids % ROWS, values["rew"])
    yield compare("`update` of 256", partial(buffer.update, ids, values), floor=floor)
    yield compare(
        "`get` of 256",
        partial(buffer.get, ids),
        floor=lambda: [a.take(ids, 0, mode="wrap") for a in arrays],
    )
    yield compare(
        "`buffer[i]`", partial(buffer.__getitem__, 5), floor=lambda: [a[5].copy() for a in arrays]
    )


@benchmark
def streams():
    for count, length in ((1, 1), (1024, 200), (1, 100_000)):
        buffer = fill_episodes(EpisodeBuffer(2 * ROWS, view=THREE_STEPS), SHAPE, count, length)
        others = load({"SB3": peers.sb3_buffer}, SHAPE, 2 * ROWS, count, "NStepReplayBuffer")
        suffix = f"streams={count:,}, episodes of {length:,}"
        yield compare(
            f"3-step `sample_batch(64)`, {suffix}",
            partial(buffer.sample_batch, 64),
            samplers(others, 64),
        )
        if length < ROWS:
            steps = step_of(columns(count, SHAPE) | {"done": np.full(count, length == 1)})
            adds = {name: peers.sb3_add(other) for name, other in others.items()}
            yield compare(f"`append_batch`, {suffix}", partial(buffer.append_batch, steps), adds)
    episode = columns(1000, SHAPE)
    others = load({"cpprb": peers.cpprb_buffer}, SHAPE, ROWS, Nstep=CPPRB_N_STEP)
    observations = np.ones((1001, *SHAPE), np.float32)
    ours = partial(
        buffer.append_episode, observations, episode["act"], episode["rew"], terminated=True
    )
    yield compare(
        "`append_episode` of 1,000",
        ours,
        {name: partial(o.add, **episode) for name, o in others.items()},
    )
