"""Learners that end badly, each a program: `python -m tests.writers.learners name start_method`."""

import contextlib
import copy
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from rlparts import Inbox, ReplayBuffer


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def act(writer):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    write_until_gone(writer)


def write_until_gone(writer):
    count = 0
    try:
        while True:
            writer.append(count)
            count += 1
            time.sleep(0.001)
    except RuntimeError as error:
        say("returned", count, error)


class Reporting(Inbox):
    def close(self):
        super().close()
        say("stored", len(self.buffer))


def with_an_actor(context):
    inbox = Reporting(ReplayBuffer(10**5))
    context.Process(target=act, args=(inbox.writer(),)).start()
    inbox.sample_batch(5)


def raises(context):
    with_an_actor(context)
    raise ZeroDivisionError


def exits(context):
    with_an_actor(context)
    sys.exit(3)


def raises_in_a_child(context):
    learner = context.Process(target=raises, args=(context,))
    learner.start()
    learner.join()


def raises_beside_an_executor(context):
    inbox, pool = Reporting(ReplayBuffer(10**5)), ProcessPoolExecutor(1, context)
    pool.submit(act, inbox.writer())
    inbox.sample_batch(5)
    raise ZeroDivisionError


def raises_beside_a_thread(context):
    inbox = Reporting(ReplayBuffer(10**5))
    threading.Thread(target=write_until_gone, args=(inbox.writer(),)).start()
    inbox.sample_batch(5)
    raise ZeroDivisionError


def run_a_command_and_die(line):
    inbox = Inbox(ReplayBuffer(10))
    line.send(inbox.writer())
    inbox.sample_batch(3)
    os.system("sleep 2 >/dev/null 2>&1 &")
    line.recv()
    os.kill(os.getpid(), signal.SIGKILL)


def is_killed_after_a_command(context):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    near, far = context.Pipe()
    learner = context.Process(target=run_a_command_and_die, args=(far,))
    learner.start()
    writer = near.recv()
    for x in range(3):
        writer.append(x)
    near.send("die")
    learner.join()
    write_until_gone(writer)


def come_in_numbers(original, line):
    line.recv()
    writers = [copy.copy(original) for _ in range(40)]
    admitted, causes = [], set()
    for writer in writers:
        try:
            writer.append(0)
            admitted.append(writer)
        except RuntimeError as error:
            causes.add(str(error))
    for writer in admitted:
        writer.append(1)
    returned, late = 2 * len(admitted) + 1, writers[-1]
    del writers, admitted[1:], writer
    admitted[0].flush()
    late.append(2)
    line.send((returned, causes))


def runs_out_of_descriptors(context):
    with Inbox(ReplayBuffer(1000)) as inbox:
        inbox.buffer.append(0)
        for room in 20, 21, 22:  # Each of a writer's descriptors is the one too many in turn.
            near, far = context.Pipe()
            process = context.Process(target=come_in_numbers, args=(inbox.writer(), far))
            process.start()
            before = len(inbox)
            with only_this_many_descriptors(room):
                near.send("go")
                returned, causes = near.recv()
            process.join()
            say(returned, len(inbox) - before, *causes)


@contextlib.contextmanager
def only_this_many_descriptors(room):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(1))
    for _ in range(room):
        os.close(taken.pop())
    yield
    for descriptor in taken:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def write_without_descriptors(writer):
    for room in range(4):
        with only_this_many_descriptors(room):
            try:
                writer.append(np.zeros(2))
            except OSError as error:
                say(error.strerror)
    writer.append(np.ones(2))
    with only_this_many_descriptors(0):
        writer.append(np.ones(2))


def has_a_writer_without_descriptors(context):
    with Inbox(ReplayBuffer(10)) as inbox:
        process = context.Process(target=write_without_descriptors, args=(inbox.writer(),))
        process.start()
        process.join()
    say(np.sum(list(inbox.buffer), 1).tolist())


if __name__ == "__main__":
    globals()[sys.argv[1]](multiprocessing.get_context(sys.argv[2]))
