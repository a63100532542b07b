"""Real signals at random moments of every call: python -m tests.safety.real_signals [count] [seed]

A timer sends `count` signals to each of three handlers: Python's own for Ctrl-C, one that saves and
carries on, and one that saves and then raises. Only signals that land inside a call are counted.
After each, the buffer and the saved file are checked against the oracle.
"""

import collections
import functools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from rlparts.replay import priorities
from tests.safety import calls
from tests.safety.kinds import KINDS

HANDLERS = ("raises", "saves", "saves and raises")


def run_until_signal(call, handler, delay):
    """Run `call` under a timer, and give whether the signal landed inside it."""
    landed = False

    def handle(number, frame):
        nonlocal landed
        while frame and not frame.f_globals.get("__name__", "").startswith("rlparts."):
            frame = frame.f_back
        if frame:
            landed = True
            handler(number, frame)

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, delay)
    try:
        call.run()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return landed


@functools.cache
def duration_of(kind, prepare, folder):
    def once():
        call, start = prepare(calls.World(kind, folder).fill()), time.perf_counter()
        call.run()
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def trial(kind, prepare, handler_name, folder, rng):
    """Give whether the signal landed. Raises `AssertionError` for a fault."""
    delay = rng.uniform(1e-6, 1.2 * duration_of(kind, prepare, folder))
    call = prepare(world := calls.World(kind, folder).fill())
    saver = calls.Saver(world, then_raises=handler_name != "saves")
    handler = signal.default_int_handler if handler_name == "raises" else saver
    with calls.naming(f"{kind}, {prepare.__name__}, a handler that {handler_name}"):
        try:
            if not run_until_signal(call, handler, delay):
                return False
        except KeyboardInterrupt:
            calls.check(kind, world.buffer, world.history, call, rng.random() < 0.5, laps=1)
        else:
            calls.check_finished(kind, world.buffer, call, rng.random() < 0.5)
        saver.check_file(call)
    return True


def main(count=5000, seed=0):
    priorities._TOP_SIZE = 1  # So that a few priorities make a whole tree.
    os.fsync = lambda descriptor: None  # Or most signals in a save would land while it waits.
    rng, faults = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for handler_name in HANDLERS:
            landed = 0
            while landed < count:
                prepare = rng.choice(calls.calls_of(kind := rng.choice(KINDS)))
                try:
                    landed += trial(kind, prepare, handler_name, Path(folder), rng)
                except AssertionError as fault:
                    landed += 1
                    faults[handler_name] += 1
                    print(fault, flush=True)
            print(f"A handler that {handler_name}: {landed} signals, {faults[handler_name]} faults")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
