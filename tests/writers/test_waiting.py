"""What keeps a learner or a writer waiting, and what ends the wait."""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Inbox, ReplayBuffer, Sequences
from tests.writers.workers import step, walk

TIMEOUT, PAUSE, ROUNDS = 0.4, 0.02, 40  # The rounds take twice the timeout.


@contextlib.contextmanager
def steadily(call):
    """Repeat `call` in a thread until the block ends."""
    done = threading.Event()

    def repeat():
        while not done.wait(PAUSE):
            call()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_a_slow_warm_up_is_waited_for():
    with Inbox(ReplayBuffer(9000), min_rows=9000, timeout=TIMEOUT) as inbox:
        writer = inbox.writer()
        with steadily(lambda: writer.append_batch(np.zeros(9000 // ROUNDS))):
            inbox.sample_batch(1)
            assert len(inbox.buffer) == 9000


@pytest.mark.slow
def test_a_writer_waits_for_a_slow_learner():
    with Inbox(ReplayBuffer(100), samples_per_insert=1, slack=1, timeout=TIMEOUT) as inbox:
        writer = inbox.writer()
        writer.append_batch(np.zeros(ROUNDS))
        with steadily(lambda: inbox.sample_batch(1)):
            writer.append_batch(np.zeros(ROUNDS))
        assert len(inbox) == 2 * ROUNDS


@pytest.mark.parametrize("side", ["writer", "inbox"])
@pytest.mark.slow
def test_flush_waits_for_a_slow_buffer(side):
    class Slow(ReplayBuffer):
        def append(self, transition):
            time.sleep(PAUSE)
            return super().append(transition)

    with Inbox(Slow(100), timeout=TIMEOUT) as inbox:
        writer = inbox.writer()
        for x in range(ROUNDS):
            writer.append(x)
        {"writer": writer, "inbox": inbox}[side].flush()
        assert len(inbox.buffer) == ROUNDS


def test_a_timeout_counts_rows_and_writers():
    with Inbox(ReplayBuffer(100), samples_per_insert=1, slack=1) as inbox:
        first, second = inbox.writer(), inbox.writer()
        first.append_batch(np.zeros(1))
        second.append_batch(np.zeros(8))
        inbox.flush()
        inbox.timeout = first.timeout = 0.1
        with pytest.raises(TimeoutError, match="9 rows have come, and 2 writers are alive"):
            first.append_batch(np.zeros(1))
        del second
        first.timeout = 60
        first.flush()
        with pytest.raises(TimeoutError, match="9 rows have come, and 1 writers are alive"):
            inbox.sample_batch(50)


def test_rows_that_only_replace_others_and_give_no_batch_are_no_progress():
    with Inbox(EpisodeBuffer(3, view=Sequences(2, pad=False))) as inbox:
        writer, last = inbox.writer(), step(0, 0)._replace(terminated=True)
        inbox.timeout = 0.2
        with steadily(lambda: writer.append(last)), pytest.raises(TimeoutError, match="batch"):
            inbox.sample_batch(1)


@pytest.mark.parametrize("how", ["restore", "extend"])
def test_rows_that_come_after_opening_count_for_the_warm_up(how, tmp_path):
    saved, buffer = ReplayBuffer(100), ReplayBuffer(100)
    saved.append_batch(np.zeros(80))
    saved.save(tmp_path / "saved.npz")
    with Inbox(buffer, min_rows=50, samples_per_insert=2, slack=10, timeout=5) as inbox:
        getattr(buffer, how)({"restore": tmp_path / "saved.npz", "extend": saved}[how])
        inbox.sample_batch(10)
        inbox.writer().append_batch(np.zeros(10))
        for _ in range(2):
            inbox.sample_batch(10)
        inbox.timeout = 0.05
        with pytest.raises(TimeoutError, match="10 rows have come"):
            inbox.sample_batch(10)


def until_timeout(handle, call, message):
    """Count the calls that go through. A thread that is merely slow does not end it."""
    handle.timeout = 0.05
    for calls in range(1000):
        try:
            call()
        except TimeoutError as error:
            assert message in str(error)
            return calls
    raise AssertionError("never made to wait")


def test_samples_per_insert_holds_each_side_to_the_other():
    with Inbox(ReplayBuffer(500), samples_per_insert=2, slack=20, min_rows=50) as inbox:
        first, second = inbox.writer(), inbox.writer()

        def learn():
            inbox.timeout = 60
            inbox.flush()
            return until_timeout(inbox, lambda: inbox.sample_batch(10), "rows for a batch")

        def act(writer):
            def write():
                writer.timeout = 60
                writer.append_batch(np.zeros(0))  # Whatever else may keep it waiting, does so here.
                writer.flush()
                writer.timeout = 0.15
                writer.append_batch(np.arange(10))

            return until_timeout(writer, write, "the learner to catch up")

        first.append_batch(np.arange(40))
        assert learn() == 0
        assert act(first) == 3  # From 40 rows to 20 beyond `min_rows`.
        assert act(second) == 0  # The ratio is over all writers.
        assert learn() == 5  # Those 20 earn 40 samples, and one batch is on credit.
        assert act(second) == 3


def test_writers_go_on_while_the_learner_has_too_few_rows_for_its_batch():
    with Inbox(EpisodeBuffer(500), samples_per_insert=1, slack=5) as inbox:
        thread = threading.Thread(target=walk, args=(inbox.writer(), 0, 110))
        thread.start()
        assert len(inbox.sample_batch(100).ids) == 100
        inbox.sample_batch(100)
        thread.join()


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    yield
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("call", ["flush", "close"])
@pytest.mark.parametrize("through", ["inbox", "buffer"])
def test_a_handler_that_interrupts_a_draw_is_told_to_save_alone(call, through, tmp_path):
    def interrupt(data, rng):
        signal.raise_signal(signal.SIGUSR1)
        return data

    def handler():
        with pytest.raises(RuntimeError, match="save` alone"):
            getattr(inbox, call)()
        buffer.save(tmp_path / "saved.npz")

    buffer = ReplayBuffer(10, on_sample=interrupt)
    with Inbox(buffer) as inbox, handling(handler):
        inbox.writer().append(0)
        inbox.flush()
        {"inbox": inbox, "buffer": buffer}[through].sample_batch(1)
        inbox.writer().append(1)
    assert list(buffer) == [0, 1] and (tmp_path / "saved.npz").exists()


def test_a_handler_can_flush_and_close_between_calls():
    with Inbox(ReplayBuffer(10)) as inbox, handling(lambda: (inbox.flush(), inbox.close())):
        inbox.writer().append(0)
        signal.raise_signal(signal.SIGUSR1)
        assert len(inbox.buffer) == 1
        with pytest.raises(RuntimeError, match="closed"):
            inbox.writer()
