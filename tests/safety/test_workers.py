"""Buffers in other processes and threads: random streams, locks and shared files."""

import ast
import contextlib
import copy
import multiprocessing
import os
import pickle
import threading
from operator import methodcaller

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Prioritized, ReplayBuffer, Step, ValidationError
from tests.safety import calls
from tests.safety.kinds import KINDS, fingerprint
from tests.test_saved import SAVED, with_hindsight

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")  # Some of these fork beside a thread.
METHODS = multiprocessing.get_all_start_methods()
needs_fork = pytest.mark.skipif("fork" not in METHODS, reason="needs fork")
both_buffers = pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])

SEEDS = {
    "none": lambda: None,
    "integer": lambda: 0,
    "sequence": lambda: np.random.SeedSequence(0),
    "generator": lambda: np.random.default_rng(0),
}
each_seed = pytest.mark.parametrize("seed", SEEDS)


def step(number):
    return Step(number, number, 1.0, number + 1, False)


def filled(kind, seed="none", capacity=64, **options):
    buffer = kind(capacity, seed=SEEDS[seed](), **options)
    buffer.extend([step(number) for number in range(capacity)])
    return buffer


def draw(buffer):
    return tuple(buffer.sample_batch(8).ids.tolist())


def numbers(buffer):
    return [row.obs for row in buffer]


@contextlib.contextmanager
def forked(work):
    """Fork now, and give a function that has the child do its work: its result or its error."""
    ours, theirs = multiprocessing.Pipe()

    def child():
        theirs.recv()
        try:
            theirs.send(work())
        except Exception as error:
            theirs.send(error)

    def result():
        ours.send("go")
        assert ours.poll(20), "the child hangs"
        return ours.recv()

    process = multiprocessing.get_context("fork").Process(target=child)
    with ours, theirs:
        process.start()
        try:
            yield result
        finally:
            process.kill()
            process.join()


def in_fork(work):
    with forked(work) as result:
        return result()


@pytest.fixture(
    scope="module",
    params=[pytest.param(m, marks=() if m == METHODS[0] else pytest.mark.slow) for m in METHODS],
)
def pool(request):
    with multiprocessing.get_context(request.param).Pool(2) as pool:
        yield pool


def check_workers(seed, first_run, second_run, parent):
    """The first column of the table of random streams."""
    if seed == "generator":
        assert {*first_run, *second_run} == {parent}
    else:
        assert len({*first_run, parent}) == len(first_run) + 1
        assert first_run == second_run if seed != "none" else not {*first_run} & {*second_run}


@each_seed
@both_buffers
def test_copies_sent_to_a_pool(pool, kind, seed):
    buffers = filled(kind, seed), filled(kind, seed)
    runs = [pool.map(methodcaller("sample_batch", 8), [buffer] * 16, 1) for buffer in buffers]
    runs = [[tuple(batch.ids.tolist()) for batch in run] for run in runs]
    check_workers(seed, *runs, parent := draw(buffers[0]))
    assert (parent == draw(filled(kind, seed))) is (seed != "none")


@both_buffers
def test_tasks_that_share_a_chunk_of_a_pool_differ_too(pool, kind):
    batches = pool.map(filled(kind, "integer").sample_batch, [8] * 16)
    assert len({tuple(batch.ids) for batch in batches}) == 16


@needs_fork
@each_seed
@both_buffers
def test_forked_children(kind, seed):
    def run(buffer):
        return [in_fork(lambda: draw(buffer)) for _ in range(2)]

    first_run = run(buffer := filled(kind, seed))
    check_workers(seed, first_run, run(filled(kind, seed)), parent := draw(buffer))
    assert (parent == draw(filled(kind, seed))) is (seed != "none")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
@each_seed
@both_buffers
def test_a_copy_is_exact_unless_there_was_no_seed(kind, seed, clone):
    draw(buffer := filled(kind, seed))
    assert (draw(clone(buffer)) == draw(buffer)) is (seed != "none")


@pytest.mark.parametrize("own_seed", SEEDS)
@each_seed
@both_buffers
def test_a_checkpoint_is_exact_with_its_own_seed_or_a_generator(kind, seed, own_seed, tmp_path):
    draw(buffer := filled(kind, seed))
    buffer.save(tmp_path / "saved.npz")
    restored = kind(64, seed=SEEDS[own_seed]())
    rng = restored.rng
    expected = rng.bit_generator.state
    if own_seed == "generator" or {seed, own_seed} <= {"integer", "sequence"}:
        expected = buffer.rng.bit_generator.state
    restored.restore(tmp_path / "saved.npz")
    assert restored.rng is rng and rng.bit_generator.state == expected


def restore_and_draw(buffer, path):
    buffer.restore(path)
    return draw(buffer)


def build_restore_and_draw(kind, seed, path):
    return restore_and_draw(kind(64, seed=seed), path)


@pytest.mark.parametrize(
    "seeds",
    [[None] * 4, [1, 2, 3, 4], np.random.SeedSequence(0).spawn(4)],
    ids=lambda s: str(s)[:6],
)
@each_seed
@both_buffers
def test_workers_that_restore_one_checkpoint_differ(pool, kind, seed, seeds, tmp_path):
    filled(kind, seed).save(path := tmp_path / "saved.npz")
    assert len(set(pool.starmap(build_restore_and_draw, [(kind, s, path) for s in seeds]))) == 4


@both_buffers
def test_a_worker_goes_on_exactly_with_the_seed_that_saved(pool, kind, tmp_path):
    draw(buffer := filled(kind, "integer"))
    buffer.save(path := tmp_path / "saved.npz")
    assert pool.apply(build_restore_and_draw, (kind, 0, path)) == draw(buffer)


@both_buffers
def test_copies_that_restore_their_parents_checkpoint_still_differ(pool, kind, tmp_path):
    buffer = filled(kind, "integer")
    buffer.save(path := tmp_path / "saved.npz")
    assert len({*pool.starmap(restore_and_draw, [(buffer, path)] * 4, 1), draw(buffer)}) == 5


def test_a_resumed_run_gives_its_workers_the_streams_that_were_next(pool, tmp_path):
    buffer = filled(ReplayBuffer, "integer")
    earlier = pool.apply(draw, [buffer])
    buffer.save(tmp_path / "saved.npz")
    resumed = ReplayBuffer(64, seed=0)
    resumed.restore(tmp_path / "saved.npz")
    assert pool.apply(draw, [resumed]) == pool.apply(draw, [buffer]) != earlier


@pytest.mark.parametrize("seed", [None, 0, 7, np.random.default_rng(7)])
def test_any_seed_takes_the_state_of_a_format_1_file(seed):
    buffer = with_hindsight(compress=False)  # The file is from such a buffer, before any draw.
    saved = buffer.rng.bit_generator.state
    buffer.seed = seed
    buffer.rng.random()
    own = buffer.rng.bit_generator.state
    buffer.restore(SAVED / "v1-hindsight.npz")
    assert buffer.rng.bit_generator.state == (own if seed is None else saved)


@each_seed
@both_buffers
def test_copies_sent_by_cloudpickle(kind, seed):
    cloudpickle = pytest.importorskip("cloudpickle")
    buffers = filled(kind, seed), filled(kind, seed)
    runs = [[draw(pickle.loads(cloudpickle.dumps(each))) for _ in range(4)] for each in buffers]
    check_workers(seed, *runs, parent := draw(buffers[0]))
    assert (parent == draw(filled(kind, seed))) is (seed != "none")


@pytest.mark.slow
@needs_fork
@pytest.mark.parametrize("own_seed", ["none", "integer"])
@each_seed
def test_the_children_of_a_restored_buffer_differ(seed, own_seed, tmp_path):
    filled(ReplayBuffer, seed).save(tmp_path / "saved.npz")
    (restored := ReplayBuffer(64, seed=SEEDS[own_seed]())).restore(tmp_path / "saved.npz")
    assert in_fork(lambda: draw(restored)) != in_fork(lambda: draw(restored))


class Batches:
    """A data set whose items are draws."""

    def __init__(self, *buffers):
        self.buffers = buffers

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return repr([draw(buffer) for buffer in self.buffers])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_two_workers_of_a_data_loader_give_four_batches_in_two_epochs(method):
    data = pytest.importorskip("torch.utils.data")
    buffers = [
        filled(kind, s) for kind in (ReplayBuffer, EpisodeBuffer) for s in ("none", "integer")
    ]
    loader = data.DataLoader(Batches(*buffers), None, num_workers=2, multiprocessing_context=method)
    items = [ast.literal_eval(item) for _ in range(2) for item in loader]
    assert [len(set(batches)) for batches in zip(*items, strict=True)] == [4] * len(buffers)


@contextlib.contextmanager
def beside(work):
    """Do `work` again and again in another thread."""
    stop, errors = threading.Event(), []

    def loop():
        try:
            while not stop.is_set():
                work()
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not errors


@pytest.mark.slow
@needs_fork
@pytest.mark.parametrize("work", ["samples", "appends"])
@both_buffers
def test_a_child_can_use_the_buffer_whatever_another_thread_was_doing(kind, work):
    buffer = filled(kind, sampler=Prioritized())

    def busy():
        return draw(buffer) if work == "samples" else buffer.append(step(buffer.stored_ids().stop))

    def use():
        buffer.append(step(buffer.stored_ids().stop))
        batch = buffer.sample_batch(64)
        return numbers(buffer) == list(buffer.stored_ids()), batch.data.obs.tolist() == list(
            batch.ids
        )

    with beside(busy):
        assert [in_fork(use) for _ in range(3)] == [(True, True)] * 3


@needs_fork
@both_buffers
def test_a_child_never_reads_what_its_parent_wrote_to_scratch_files_later(kind, tmp_path):
    buffer = filled(kind, capacity=4, scratch_dir=tmp_path)
    reads = [
        numbers,
        lambda buffer: [buffer[k].obs for k in range(4)],
        lambda buffer: buffer.get(range(4)).obs.tolist(),
        lambda buffer: [row.obs for row in buffer.sample(4)],
        lambda buffer: sorted(next(buffer.epoch(4)).data.obs),
        lambda buffer: numbers(copy.deepcopy(buffer)),
        lambda buffer: numbers(pickle.loads(pickle.dumps(buffer))),
        lambda buffer: kind(4).extend(buffer),
        lambda buffer: buffer.save(tmp_path / "child.npz"),
    ]

    def read_every_way():
        results = []
        for read in reads:
            try:
                results.append(read(buffer))
            except ValidationError as error:
                results.append(str(error).partition(":")[0])
        return results

    with forked(read_every_way) as result:
        buffer.append(step(50))
        assert result() == ["scratch_dir"] * len(reads)
    assert numbers(buffer) == [1, 2, 3, 50]
    assert not os.listdir(tmp_path)


@needs_fork
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.rich], ids=str)
def test_nothing_that_a_child_does_changes_its_parents_scratch_files(kind, tmp_path):
    world = calls.World(kind, tmp_path).fill()
    writes = [calls.append, calls.widen, calls.extend, calls.append_batch, calls.oversize]
    writes += [calls.update, calls.update_priorities, calls.merge, calls.clear, calls.append]

    def write_every_way():
        allowed = []
        for write in writes:
            try:
                write(world).run()
                allowed.append(write)
            except ValidationError as error:
                assert "scratch_dir" in str(error)
        return allowed

    assert in_fork(write_every_way) == [calls.update_priorities, calls.clear]  # They write no row.
    assert kind.look(world.buffer) == kind.expect(world.history)


@needs_fork
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.rich], ids=str)
def test_children_read_scratch_files_that_nobody_writes_to(kind, tmp_path):
    world = calls.World(kind, tmp_path).fill()
    with forked(lambda: kind.look(world.buffer)) as later:
        assert in_fork(lambda: kind.look(world.buffer)) == kind.expect(world.history)
        assert kind.look(world.buffer) == later() == kind.expect(world.history)


@needs_fork
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_in_ram_each_side_of_a_fork_keeps_its_own_rows(kind):
    world = calls.World(kind, None).fill()

    def write_and_look():
        world.do(calls.update(world))
        return kind.look(world.buffer) == kind.expect(world.history)

    with forked(write_and_look) as result:
        world.do(calls.oversize(world))
        rows = list(map(fingerprint, world.buffer))
        assert result() is True
    assert list(map(fingerprint, world.buffer)) == rows
    assert kind.look(world.buffer) == kind.expect(world.history)


@both_buffers
def test_two_threads_make_the_first_extend_at_once(kind):
    buffer, meeting = kind(8), threading.Barrier(2, timeout=20)

    def rows(keys):
        for number in range(2):
            yield step(number)._replace(extras={key: f"{key}{number}" for key in keys})
            meeting.wait()  # Both have taken a row apart before either stores one.

    threads = [threading.Thread(target=buffer.extend, args=[rows(k)]) for k in ("ab", "ba")]
    for action in ("start", "join"):
        list(map(methodcaller(action), threads))
    assert [row.extras for row in buffer] == [{"a": f"a{k}", "b": f"b{k}"} for k in (0, 1, 0, 1)]
