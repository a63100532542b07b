"""What the tests run in other processes. It is apart from them so that those start quickly."""

import itertools
import os
import signal
import sys
import tempfile
import time

import numpy as np

from rlparts import ReplayBuffer, Step
from rlparts.writers import Inbox

PAYLOAD = 300


def step(worker, at):
    """Step `at` of a worker. All workers show the same observations, so only streams part them."""
    payload = np.full(PAYLOAD, worker * 10**6 + at)
    return Step(float(at), worker, 1.0, at + 1.0, False, False, {"payload": payload})


def steps(worker, start, stop):
    rows = [step(worker, at) for at in range(start, stop)]
    fields = [np.array(field) for field in zip(*rows, strict=True)][:-1]
    return Step(*fields, {"payload": np.array([row.extras["payload"] for row in rows])})


def walk(writer, worker, length):
    for at in range(length):
        writer.append(step(worker, at))


def walk_until_killed(writer, worker, progress):
    """Write one step and then three at once, for ever. Notes how many writes have returned."""
    returned = np.memmap(progress, np.int64, "r+")
    for at in itertools.count(0, 4):
        writer.append(step(worker, at))
        returned[worker] = at + 1
        if worker % 2:
            writer.extend([step(worker, at + k) for k in (1, 2, 3)])
        else:
            writer.append_batch(steps(worker, at + 1, at + 4), streams=0)
        returned[worker] = at + 4


def walk_and_die(writer, worker, progress, seconds):
    """Be killed by the timer's signal, which has no handler."""
    writer.end_episode()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    walk_until_killed(writer, worker, progress)


def write_and_die(writer, transitions):
    for transition in transitions:
        writer.append(transition)
    os.kill(os.getpid(), signal.SIGKILL)


def write_and_raise(writer, transitions):
    for transition in transitions:
        writer.append(transition)
    raise ZeroDivisionError


def write_and_exit(writer, transitions):
    for transition in transitions:
        writer.append(transition)
    sys.exit(1)


def write_until_refused(writer, results, pause=0.0):
    count = 0
    try:
        while True:
            writer.append({"x": count})
            count += 1
            time.sleep(pause)
    except RuntimeError as error:
        results.send((count, str(error)))


def open_descriptors():
    return len(os.listdir("/dev/fd"))


def one_step(writer, worker):
    writer.append(step(worker, 0))
    return os.getpid(), open_descriptors()


def learner_that_dies(context, results, directory):
    tempfile.tempdir = directory
    with Inbox(ReplayBuffer(10**5)) as inbox:
        for _ in range(2):
            arguments = inbox.writer(), results, 0.001
            context.Process(target=write_until_refused, args=arguments).start()
        while sum(row["x"] == 0 for row in inbox.buffer) < 2:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)


def cartpole(writer):
    import gymnasium as gym

    from rlparts.integrations.gymnasium import record

    return record(gym.make("CartPole-v1"), writer)


def play(writer, seed):
    env, played = cartpole(writer), []
    obs, _ = env.reset(seed=seed)
    while True:
        played.append(obs.tolist())
        obs, _, terminated, truncated, _ = env.step(0)
        if terminated or truncated:
            return played


def take_step(writer, at, ends):
    writer.append(step(0, at))
    if ends:
        writer.end_episode()
