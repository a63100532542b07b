"""Times callables side by side. A benchmark is a generator of `Row`s, marked with `@benchmark`."""

import gc
import re
import statistics
import sys
import time
from typing import NamedTuple

ROUNDS = 9
ROUND_SECONDS = 0.02

BENCHMARKS = {}
NOT_RUN = {}


class Row(NamedTuple):
    """One line of the table. Smaller is better in every unit."""

    workload: str
    ours: float
    peers: dict
    floor: float | None = None
    unit: str = "µs"


def benchmark(function):
    BENCHMARKS[f"{function.__module__.rpartition('.')[2]}.{function.__name__}"] = function
    return function


def load(factories, *args, **kwargs):
    """Build each peer of `{name: factory}`. One that does not load is listed as not run."""
    peers = {}
    for name, factory in factories.items():
        try:
            peers[name] = factory(*args, **kwargs)
        except (ImportError, OSError, RuntimeError) as error:
            reason = re.sub(r"/\S*/|: _Z\w+", "", str(error).splitlines()[0])  # Paths and symbols.
            NOT_RUN[name] = f"{type(error).__name__}: {reason}"
            print(f"{name} not run: {NOT_RUN[name]}", file=sys.stderr)
    return peers


def seconds_per_call(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def compare(workload, ours, peers=None, *, floor=None, rounds=ROUNDS):
    """Time `ours`, each of `{name: call}` and the floor in alternating rounds. Gives medians."""
    calls = {"ours": ours, **(peers or {}), **({"floor": floor} if floor else {})}
    repeats = {}
    for name, call in calls.items():
        call()  # Compiles, where the callable is jitted.
        once = seconds_per_call(call, 1)
        if once < ROUND_SECONDS / 10:
            once = seconds_per_call(call, 10)
        repeats[name] = max(1, int(ROUND_SECONDS / once))
    times = {name: [] for name in calls}
    gc.disable()
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(seconds_per_call(call, repeats[name]) * 1e6)
    gc.enable()
    medians = {name: statistics.median(values) for name, values in times.items()}
    ours_time, floor_time = medians.pop("ours"), medians.pop("floor", None)
    return Row(workload, ours_time, medians, floor_time)


def against_each(factories, ours, *args, floors=None):
    """Compare `{workload: call}` with one peer at a time, as all would not fit in memory at once.

    A factory gives the peer's own `{workload: call}`. Each row keeps our time and the floor from
    the rounds against the peer that came closest.
    """
    rows = {workload: [] for workload in ours}
    for name, factory in factories.items():
        theirs = load({name: factory}, *args).get(name, {})
        for workload in [workload for workload in ours if workload in theirs]:
            floor, peers = (floors or {}).get(workload), {name: theirs[workload]}
            rows[workload].append(compare(workload, ours[workload], peers, floor=floor))
        theirs = peers = None
        gc.collect()
    for workload, found in rows.items():
        found = found or [compare(workload, ours[workload])]
        closest = min(found, key=lambda row: min(row.peers.values(), default=0) / row.ours)
        peers = {name: time for row in found for name, time in row.peers.items()}
        yield closest._replace(peers=peers)


def named(rows, suffix):
    return (row._replace(workload=f"{row.workload}, {suffix}") for row in rows)


def per_call(row, calls):
    """The figures of one call, from a row that timed so many at once."""
    peers = {name: time / calls for name, time in row.peers.items()}
    return row._replace(ours=row.ours / calls, peers=peers, floor=row.floor and row.floor / calls)
