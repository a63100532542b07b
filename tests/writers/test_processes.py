"""Writers in real processes, under every start method.

With RLPARTS_FULL=1 the tests of kills and of short-lived copies run at full size under every one.
"""

import itertools
import multiprocessing
import multiprocessing.pool
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import numpy as np
import pytest

from rlparts import EpisodeBuffer, NStep, ReplayBuffer, Sequences, ValidationError
from rlparts.writers import Inbox
from tests.writers import workers

FULL = bool(os.environ.get("RLPARTS_FULL"))
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")  # Of threads, by Python 3.12 and JAX.


SLOW_TO_START = [pytest.param(method, marks=pytest.mark.slow) for method in ("spawn", "forkserver")]


@pytest.fixture(params=["fork", *SLOW_TO_START])
def context(request):
    context = multiprocessing.get_context(request.param)
    if request.param == "forkserver":
        context.set_forkserver_preload(["rlparts.writers", "pytest"])
    return context


def run(context, function, *arguments):
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def through_processes(context, function, tasks):
    for process in [run(context, function, *task) for task in tasks]:
        process.join()


def through_a_pool(context, function, tasks):
    with context.Pool(2) as pool:  # Leaving the block kills the workers.
        return pool.starmap(function, tasks, chunksize=1)


def through_an_executor(context, function, tasks):
    with ProcessPoolExecutor(2, context) as pool:
        return list(pool.map(function, *zip(*tasks, strict=True)))


def walked(buffer, count):
    """Check that each worker's steps are whole, in order and one episode. Return how many."""
    buffer.view = None
    rows = buffer.get(ids := np.array(buffer.stored_ids()))
    tags = rows.action * 10**6 + rows.obs
    assert ids[0] == 0 and (rows.extras["payload"] == tags[:, None]).all()
    lengths = np.bincount(rows.action, minlength=count)
    assert rows.obs[rows.action.argsort(kind="stable")].tolist() == [
        at for length in lengths for at in range(length)
    ]
    buffer.view = NStep(3, 1)
    expected = np.minimum(3, lengths[rows.action] - rows.obs)
    assert (buffer.get(ids).reward == expected).all()
    return lengths


@pytest.mark.parametrize("through", [through_processes, through_a_pool, through_an_executor])
def test_every_copy_has_its_own_streams_and_the_ratio_holds(context, through):
    buffer, slack, batches = EpisodeBuffer(1000), 20, 0
    with Inbox(buffer, min_rows=10, samples_per_insert=2, slack=slack) as inbox:
        writer = inbox.writer()
        writer.append(workers.step(0, 0))  # A fork must not go on with this episode.
        tasks = [(writer, worker, 200) for worker in (1, 2)]
        with multiprocessing.pool.ThreadPool(1) as background:
            done = background.apply_async(through, (context, workers.walk, tasks))
            while batches * 8 <= (401 - 10) * 2:
                earned = (buffer.stored_ids().stop - 10) * 2
                assert earned - batches * 8 <= 2 * (2 * slack + 2)
                inbox.sample_batch(8)
                assert batches * 8 <= (buffer.stored_ids().stop - 10) * 2
                batches += 1
            done.get(60)
    assert walked(buffer, 3).tolist() == [1, 200, 200]


def kill_a_process(context, writer, worker, progress, seconds):
    process = run(context, workers.walk_until_killed, writer, worker, progress)
    while not np.fromfile(progress, np.int64)[worker]:
        time.sleep(0.001)
    time.sleep(seconds)
    process.kill()
    process.join()


def kill_a_pool(context, writer, worker, progress, seconds):
    with context.Pool(1) as pool:
        pool.apply_async(workers.walk_until_killed, (writer, worker, progress))
        while not np.fromfile(progress, np.int64)[worker]:
            time.sleep(0.001)
        time.sleep(seconds)


def kill_an_executor(context, writer, worker, progress, seconds):
    with ProcessPoolExecutor(1, context) as pool, pytest.raises(BrokenProcessPool):
        pool.submit(workers.walk_and_die, writer, worker, progress, seconds).result()


@pytest.mark.slow
def test_kills_lose_no_write_that_returned_tear_no_row_and_mix_no_episodes(context, tmp_path):
    kills = 200 if FULL else {"fork": 30}.get(context.get_start_method(), 3)
    buffer, rng = EpisodeBuffer(10**6), np.random.default_rng(0)
    np.zeros(kills, np.int64).tofile(progress := tmp_path / "progress")
    ways = itertools.cycle([kill_a_process, kill_a_pool, kill_an_executor])
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        walk = partial(workers.walk, writer, kills)  # An episode that stays open beside them.
        walk(1)
        for worker, kill in zip(range(kills), ways, strict=False):
            kill(context, writer, worker, progress, rng.uniform(0.001, 0.02))
            writer.append(workers.step(kills, worker + 1))
    *stored, beside = walked(buffer, kills + 1)
    returned = np.fromfile(progress, np.int64)
    one_more = returned + np.where(returned % 4, 3, 1)
    assert ((stored == returned) | (stored == one_more)).all() and beside == kills + 1
    assert returned.sum() > kills


def test_a_killed_writer_s_episode_ends_and_its_refused_write_is_seen(context):
    buffer = EpisodeBuffer(10, view=NStep(3, 1), trust_flags=True)
    with pytest.raises(ValidationError, match="extras"), Inbox(buffer) as inbox:
        last = workers.step(0, 3)._replace(extras=None)
        for rows in [workers.step(0, 0), workers.step(0, 1)], [workers.step(0, 2), last]:
            run(context, workers.write_and_die, inbox.writer(), rows).join()
    assert buffer.get([0, 1, 2]).reward.tolist() == [2, 1, 1]


@pytest.mark.parametrize("through", [through_a_pool, through_an_executor])
def test_short_lived_copies_leak_neither_descriptors_nor_streams(context, through):
    streams, copies = set(), 10_000 if FULL else 60

    class Watched(EpisodeBuffer):
        def end_episode(self, stream=0):
            streams.add(stream)
            super().end_episode(stream)

    with Inbox(Watched(copies)) as inbox:
        writer = inbox.writer()
        through(context, workers.one_step, [(writer, 0)])  # Starts multiprocessing's own helpers.
        inbox.flush()
        before = workers.open_descriptors()
        seen = through(context, workers.one_step, [(writer, k) for k in range(copies)])
        assert len(inbox) == copies and workers.open_descriptors() <= before
    for pid in dict(seen):
        counts = [count for other, count in seen if other == pid]
        assert max(counts) <= counts[0] + 4
    assert 1 <= len(streams) <= 8


def test_short_episodes_of_short_tasks_fill_windows_across_episodes(context):
    buffer = EpisodeBuffer(5000, view=Sequences(64, across_episodes=True, pad=False))
    with Inbox(buffer) as inbox:
        tasks = [(inbox.writer(), 0, length) for length in [50] * 40 + [100] * 2]
        through_a_pool(context, workers.walk, tasks)
    assert buffer.count_drawable() >= 2200 - 4 * 63  # The last 63 steps of a stream start none.


@pytest.mark.parametrize("end", [workers.write_and_raise, workers.write_and_exit])
def test_a_writer_that_raises_or_exits_loses_nothing(context, end):
    with Inbox(ReplayBuffer(100)) as inbox:
        process = run(context, end, inbox.writer(), range(50))
        process.join()
        assert process.exitcode == 1 and len(inbox) == 50


def test_closing_stores_exactly_the_writes_that_returned(context):
    buffer, (results, far) = ReplayBuffer(10), context.Pipe(duplex=False)
    with Inbox(buffer) as inbox:
        process = run(context, workers.write_until_refused, inbox.writer(), far)
        inbox.sample_batch(10)
    assert results.poll(30)
    count, message = results.recv()
    process.join()
    assert "closed" in message and buffer.stored_ids().stop == count == buffer[-1]["x"] + 1


@pytest.mark.slow
def test_writers_raise_and_tidy_up_if_the_learner_dies(context):
    results, far = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as directory:
        arguments = context, far, directory
        run(multiprocessing.get_context("spawn"), workers.learner_that_dies, *arguments).join()
        for _ in range(2):
            assert results.poll(30) and "its process has ended" in results.recv()[1]
        assert not [name for name in os.listdir(directory) if name.startswith("rlparts")]


def test_forks_do_not_disturb_a_buffer_in_files(tmp_path):
    buffer = EpisodeBuffer(500, scratch_dir=tmp_path)
    with Inbox(buffer) as inbox:
        workers.walk(inbox.writer(), 0, 5)
        inbox.flush()
        tasks = [(inbox.writer(), worker, 100) for worker in (1, 2)]
        through_processes(multiprocessing.get_context("fork"), workers.walk, tasks)
    assert walked(buffer, 3).tolist() == [5, 100, 100]


def test_a_forked_inbox_gives_writers_and_nothing_else():
    def child():
        with pytest.raises(RuntimeError, match="forked copy"):
            inbox.sample_batch(1)
        with inbox:
            inbox.writer().append(1)

    with Inbox(ReplayBuffer(10)) as inbox:
        process = run(multiprocessing.get_context("fork"), child)
        process.join()
        inbox.writer().append(2)
    assert process.exitcode == 0 and sorted(inbox.buffer) == [1, 2]


def test_record_takes_a_writer_in_each_worker(context):
    pytest.importorskip("gymnasium")
    with Inbox(EpisodeBuffer(500)) as inbox:
        games = through_a_pool(context, workers.play, [(inbox.writer(), k) for k in range(4)])
    assert sorted(e.data.obs.tolist() for e in inbox.buffer.episodes()) == sorted(games)


def test_record_works_inside_the_factories_of_an_async_vector_env(context):
    gym = pytest.importorskip("gymnasium")
    from rlparts.integrations.gymnasium import record

    oracle = EpisodeBuffer(500)
    with Inbox(EpisodeBuffer(500)) as inbox:
        writer = inbox.writer()
        factories = [lambda: workers.cartpole(writer)] * 2
        envs = gym.vector.AsyncVectorEnv(factories, context=context.get_start_method())
        envs = record(envs, oracle)
        envs.reset(seed=0)
        for _ in range(40):
            envs.step(np.array([0, 1]))
        envs.close()
    ours, theirs = (
        sorted(e.data.obs.tolist() for e in b.episodes()) for b in (inbox.buffer, oracle)
    )
    assert ours == theirs and len(ours) > 4


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.slow
def test_a_pool_task_for_each_step_is_an_error_unless_its_episodes_are_meant(context, ends):
    buffer = EpisodeBuffer(1000, view=NStep(3, gamma=1))
    with Inbox(buffer) as inbox, context.Pool(2) as pool:
        for at in range(100):
            pool.apply(workers.take_step, (inbox.writer(), at, ends))
    if ends:
        assert buffer.stats().episodes == len(buffer.sample(100)) == 100
    else:
        with pytest.raises(ValidationError, match="keep the writer"):
            buffer.sample_batch(8)
