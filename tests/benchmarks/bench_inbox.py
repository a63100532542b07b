"""Two writer processes fill one buffer: `Inbox` beside cpprb's shared buffers and a `Queue`.

A figure is the time from the writers' start until every row is stored, over the number of writes.
The writers are forked, and have filled the buffer before. A learner that samples does so flat out.
"""

import contextlib
import math
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlparts import Prioritized, ReplayBuffer, Uniform
from rlparts.writers import Inbox
from tests.benchmarks.harness import Row, benchmark, load

FORK = multiprocessing.get_context("fork")
WRITERS, ROUNDS, ROUND_SECONDS = 2, 5, 0.1


class Workload(NamedTuple):
    name: str
    shape: tuple
    dtype: type
    batch: tuple  # The leading axis of a write, if it has one.
    capacity: int
    draw: int

    def transition(self):
        rng = np.random.default_rng(0)
        obs, next_obs = rng.integers(256, size=(2, *self.batch, *self.shape)).astype(self.dtype)
        rest = {"action": 1, "reward": np.float32(0.5), "done": False}
        rest = {name: np.full(self.batch, x) if self.batch else x for name, x in rest.items()}
        return {"obs": obs, "next_obs": next_obs, **rest}


WORKLOADS = [
    Workload("append, 17 floats", (17,), np.float32, (), 2**16, 256),
    Workload("append_batch, 256 × 17 floats", (17,), np.float32, (256,), 2**16, 256),
    Workload("append, 4×84×84 bytes", (4, 84, 84), np.uint8, (), 2**12, 32),
]


class Contender(NamedTuple):
    write: Callable  # In a writer: one write.
    finish: Callable  # In a writer: returns once all its writes are stored.
    sample: Callable


def filled(workload, prioritized):
    buffer = ReplayBuffer(workload.capacity, sampler=Prioritized() if prioritized else Uniform())
    rows = workload._replace(batch=(256,)).transition()
    for _ in range(workload.capacity // 256):
        buffer.append_batch(rows)
    return buffer


def inbox(stack, workload, prioritized):
    inbox = stack.enter_context(Inbox(filled(workload, prioritized)))
    writer, row = inbox.writer(), workload.transition()
    write = writer.append_batch if workload.batch else writer.append
    return Contender(lambda: write(row), writer.flush, lambda: inbox.sample_batch(workload.draw))


def queue(stack, workload, prioritized):
    """What people write by hand: a bounded queue, and a thread that empties it into the buffer."""
    buffer, rows, row = filled(workload, prioritized), FORK.Queue(1000), workload.transition()
    store, stored = buffer.append_batch if workload.batch else buffer.append, FORK.Semaphore(0)

    def ingest():
        for item in iter(rows.get, None):
            stored.release() if item == "last" else store(item)

    def finish():
        rows.put("last")
        stored.acquire()

    (thread := threading.Thread(target=ingest)).start()
    stack.callback(thread.join)
    stack.callback(rows.put, None)
    return Contender(lambda: rows.put(row), finish, lambda: buffer.sample_batch(workload.draw))


def cpprb(stack, workload, prioritized):
    import cpprb

    rows, row = workload._replace(batch=(256,)).transition(), workload.transition()
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in rows.items()}
    kind = cpprb.MPPrioritizedReplayBuffer if prioritized else cpprb.MPReplayBuffer
    buffer = kind(workload.capacity, fields, ctx=FORK)
    for _ in range(workload.capacity // 256):
        buffer.add(**rows)
    return Contender(lambda: buffer.add(**row), lambda: None, lambda: buffer.sample(workload.draw))


def act(contender, orders):
    """Write for a round at each order, and say how often."""
    while orders.recv():
        deadline, writes = time.perf_counter() + ROUND_SECONDS, 0
        while time.perf_counter() < deadline:
            for _ in range(8):
                contender.write()
            writes += 8
        contender.finish()
        orders.send(writes)


def start_writers(stack, contender):
    pipes = []
    for _ in range(WRITERS):
        near, far = FORK.Pipe()
        (process := FORK.Process(target=act, args=(contender, far))).start()
        stack.callback(process.join)
        stack.callback(near.send, False)
        pipes.append(near)
    return pipes


def one_round(contender, pipes, sampling):
    """Return the microseconds for one write and for one draw, and the number of writes."""
    start, draws = time.perf_counter(), 0
    for pipe in pipes:
        pipe.send(True)
    while sampling and not all(pipe.poll() for pipe in pipes):
        for _ in range(4):
            contender.sample()
        draws += 4
    writes = sum(pipe.recv() for pipe in pipes)
    spent = (time.perf_counter() - start) * 1e6
    return spent / writes, spent / max(draws, 1), writes


def rows_of(workload, prioritized):
    with contextlib.ExitStack() as stack:
        factories = {"rlparts": inbox, "cpprb": cpprb, "Queue": queue}
        contenders = load(factories, stack, workload, prioritized)
        pipes = {name: start_writers(stack, each) for name, each in contenders.items()}
        label = f"Inbox, 2 writers, {'prioritized, ' * prioritized}{workload.name}"
        for name, contender in contenders.items():  # A fork makes the next write to a page slow.
            rows = 0
            while rows < workload.capacity:
                rows += one_round(contender, pipes[name], False)[2] * math.prod(workload.batch)
        for sampling in False, True:
            rounds = {name: [] for name in contenders}
            for _ in range(ROUNDS):
                for name, contender in contenders.items():
                    rounds[name].append(one_round(contender, pipes[name], sampling))
            suffixes = [", learner sampling", f": a draw of {workload.draw} meanwhile"]
            for place, suffix in enumerate(suffixes if sampling else [""]):
                times = {n: statistics.median(r[place] for r in rounds[n]) for n in rounds}
                yield Row(label + suffix, times.pop("rlparts"), times)


@benchmark
def single_rows():
    for prioritized in False, True:
        yield from rows_of(WORKLOADS[0], prioritized)


@benchmark
def batches():
    for prioritized in False, True:
        yield from rows_of(WORKLOADS[1], prioritized)


@benchmark
def atari_stacks():
    for prioritized in False, True:
        yield from rows_of(WORKLOADS[2], prioritized)
