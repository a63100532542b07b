"""`ShardedReplay` on a real Ray, which starts only under `.ci/isolated`."""

import copy
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

from rlparts import (
    Bits,
    Column,
    Compressed,
    EpisodeBuffer,
    Frames,
    Hindsight,
    NStep,
    Prioritized,
    ReplayBuffer,
    RootNoiseMixer,
    Sampler,
    Sequences,
    Sparse,
    Step,
    Uniform,
    ValidationError,
    View,
)
from rlparts.nest import map_leaves
from tests.integrations.isolated_ray import REASON, ROOT, is_isolated, local_ray

ray = pytest.importorskip("ray")

from rlparts.integrations.ray import RowsLostWarning, ShardedReplay  # noqa: E402
from rlparts.integrations.ray.cluster import Cluster  # noqa: E402
from rlparts.integrations.ray.shard import Journal, Receipt  # noqa: E402

# Ray's workers get this module's classes by value, and so need not import pytest.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")  # Ray forks, and JAX may have threads.


@pytest.fixture(scope="module")
def cluster():
    if not is_isolated():
        pytest.skip(REASON)
    with local_ray():
        yield


@pytest.fixture
def make(cluster):
    """Build replays, and close them afterwards."""
    replays = []

    def make(make_buffer=None, **options):
        options = {"shards": 2, "prefetch": 0, "seed": 0} | options
        replays.append(ShardedReplay(make_buffer or partial(ReplayBuffer, 100), **options))
        return replays[-1]

    yield make
    for replay in replays:
        replay.close()


def prioritized(capacity=100, kind=ReplayBuffer, **options):
    return lambda: kind(capacity, sampler=Prioritized(alpha=1, beta=1, epsilon=0), **options)


def write(replay, number, values, **options):
    with replay.writer(number) as writer:
        writer.append_batch({"x": np.array(values)}, **options)


def draw(replay, batches, size):
    """Return `[batches, size]` values, ids and weights."""
    drawn = [replay.sample_batch(size) for _ in range(batches)]
    return map(np.array, zip(*((b.data["x"], b.ids, b.weights) for b in drawn), strict=True))


def by_value(replay, size=512):
    """Return `{value: id}` and `{value: priority over the lowest}`, where alpha and beta are 1."""
    data, ids, weights = replay.sample_batch(size)
    values = data["x"].tolist()
    priorities = (1 / weights.astype(float)).round(3).tolist()
    return dict(zip(values, ids.tolist(), strict=True)), dict(zip(values, priorities, strict=True))


def everything(replay):
    """All the rows, shard by shard, and in the order in which they were stored."""
    batch = replay.sample_batch(len(replay))
    order = np.lexsort(np.divmod(batch.ids, replay.shards))
    return map_leaves(lambda path, field: field[order], batch)


def assert_frequencies(values, probabilities):
    counts = np.bincount(values.ravel(), minlength=len(probabilities))
    expected = np.array(probabilities) * values.size
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all(), (counts, expected)


def inside(actor, function):
    """Run `function(instance)` in an actor's process, and return the reply's handle."""
    return actor.__ray_call__.remote(function)


def pid_of(actor):
    return ray.get(inside(actor, lambda _: os.getpid()))


def crash(replay, shard):
    actor = replay._cluster_.actors[shard]
    pid = pid_of(actor)
    os.kill(pid, signal.SIGKILL)
    while replay.checkpoint_dir and pid_of(actor) == pid:
        time.sleep(0.01)


def walk(start, stop):
    """Consecutive steps of an episode that goes on, each with reward 1."""
    obs, rows = np.arange(start, stop + 1.0), stop - start
    return Step(obs[:-1], np.zeros(rows, int), np.ones(rows), obs[1:], np.zeros(rows, bool))


def returns(replay):
    data = everything(replay).data
    return dict(zip(data.obs.tolist(), data.reward.tolist(), strict=True))


# Without Ray


def test_ray_is_never_started_by_the_library():
    program = """
import ray
ray.init = ray._private.worker.init = None  # Nothing can start, even if this test fails.
from rlparts import ReplayBuffer
from rlparts.integrations.ray import ShardedReplay
ShardedReplay(lambda: ReplayBuffer(1), shards=1)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RuntimeError: Ray is not initialised" in result.stderr


def test_a_missing_ray_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; import rlparts.integrations.ray"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "rlparts[ray]" in result.stderr


def test_the_settings_alone_do_not_count_as_isolation(monkeypatch):
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    assert not is_isolated()


@pytest.mark.parametrize(
    "bad",
    [
        {"make_buffer": ReplayBuffer(1)},
        {"shards": 0},
        {"prefetch": -1},
        {"max_pending": 0},
        {"min_rows": 0.5},
        {"samples_per_insert": 0},
        {"slack": True},
        {"timeout": float("inf")},
        {"checkpoint_dir": 3},
        {"classes": Step},
        {"actor_options": []},
        {"seed": "0"},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValidationError, match=f"^{next(iter(bad))}: "):
        ShardedReplay(**{"make_buffer": ReplayBuffer, "shards": 2} | bad)


def test_serials_stay_unique_when_the_machine_loses_what_was_not_synced(tmp_path):
    path = tmp_path / "journal"
    old = Journal(path, "run", 0, restarted=False)
    old.note(200_000)
    synced = path.read_bytes()
    old.note(201_000)
    old._file.close()
    path.write_bytes(synced)
    new = Journal(path, "run", 10, restarted=True)
    new.note(300_000)
    new._file.close()
    assert new.serials(np.arange(10)).tolist() == list(range(10))
    assert new.serials(np.array([10])) >= old.issued
    assert new.ids(np.array([9, 10, 200_999]))[1].tolist() == [True, False, False]


def test_a_restart_keeps_the_ratio_and_forgets_writes_that_the_checkpoint_lacks(tmp_path):
    old = Journal(tmp_path / "journal", "run", 0, restarted=False)
    old.writes["writer"] = [Receipt(0, 5), Receipt(1, 8)]
    old.commit()  # As a save does that then dies before its checkpoint is whole.
    old.sampled = 3
    old.note(8)
    new = Journal(tmp_path / "journal", "run", 5, restarted=True)
    for journal in old, new:
        journal._file.close()
    assert new.writes == {"writer": [(0, 5)]}
    assert (new.inserted, new.sampled, new.lost) == (8, 3, 3)


def test_the_journal_saves_where_an_open_file_cannot_be_replaced(tmp_path, monkeypatch):
    def replace_unless_open(source, target):
        if not journal._file.closed or disk_is_full:
            raise PermissionError(target)
        replace(source, target)

    path, replace = tmp_path / "journal", os.replace
    journal = Journal(path, "run", 0, restarted=False)
    monkeypatch.setattr(os, "replace", replace_unless_open)
    disk_is_full = True
    with pytest.raises(PermissionError):
        journal.commit()
    journal.note(3)
    disk_is_full = False
    journal.commit()
    journal.note(5)
    journal._file.close()
    restarted = Journal(path, "run", 0, restarted=True)
    restarted._file.close()
    assert restarted.lost == 5


# Draws

SPLITS = [range(3), range(0), range(3, 20)]  # Uneven, and one shard stays empty.


@pytest.mark.parametrize("replace", [False, True])
def test_uniform_draws_match_one_buffer(make, replace):
    replay = make(partial(ReplayBuffer, 100, sampler=Uniform(replace)), shards=3, prefetch=100)
    for number, values in enumerate(SPLITS):
        write(replay, number, values)
    values, ids, weights = draw(replay, 1500, 8)
    assert_frequencies(values, [1 / 20] * 20)
    assert ids.dtype == np.int64 and weights.dtype == np.float32 and (weights == 1).all()
    assert len(set(zip(values.flat, ids.flat, strict=True))) == len(set(ids.flat)) == 20
    assert any(len(set(batch)) < 8 for batch in values.tolist()) == replace
    # The joint law too: the rows that a batch takes from one shard vary as in one buffer.
    variance = 8 * 0.15 * 0.85 * (1 if replace else 12 / 19)
    assert (values < 3).sum(1).var() == pytest.approx(variance, rel=0.15)

    replay.sampler.window = 4  # Of each shard. It holds at once, whatever was prefetched.
    values, _, _ = draw(replay, 500, 5)
    assert_frequencies(values, [1 / 7] * 3 + [0] * 13 + [1 / 7] * 4)


def test_prioritized_frequencies_and_weights_match_one_buffer(make):
    def make_buffer():
        return ReplayBuffer(100, sampler=Prioritized(alpha=0.7, beta=0.5), seed=0)

    replay, local = make(make_buffer, shards=3, prefetch=100), make_buffer()
    errors = np.r_[40, -90, 3, np.linspace(0.2, 6, 17)]
    for number, values in enumerate(SPLITS):
        write(replay, number, values, priorities=errors[values])
    local.update_priorities(local.append_batch({"x": np.arange(20)}), errors)

    masses = (abs(errors) + 1e-6) ** 0.7
    values, _, weights = draw(replay, 1500, 8)
    for drawn in values, next(draw(local, 1500, 8)), next(draw(replay, 1000, 1)):
        assert_frequencies(drawn, masses / masses.sum())
    expected = (masses[values].min(1, keepdims=True) / masses[values]) ** 0.5
    np.testing.assert_allclose(weights, expected, rtol=1e-6)

    for beta in 0.5, 0.9:  # An assignment reaches the batches that are prefetched already.
        replay.sampler.beta = local.sampler.beta = beta
        ours, theirs = by_value(replay, 4096)[1], by_value(local, 4096)[1]
        assert len(ours) == 20 and ours == pytest.approx(theirs)


def test_priorities_and_updates_find_their_rows(make):
    replay = make(prioritized(3), prefetch=2)
    write(replay, 0, [0, 1, 2])
    write(replay, 1, [3, 4])
    ids, _ = by_value(replay, 500)
    write(replay, 0, [5])  # Drops row 0.
    chosen, errors = np.array([ids[x] for x in (0, 1, 4, 4)]), np.array([[9.0], [2], [3], [-7]])
    replay.update_priorities(chosen, errors)
    chosen[:], errors[:] = ids[2], 50
    replay.flush()
    write(replay, 0, [6])  # Drops row 1, and gets the highest priority of any shard.
    replay.prefetch = 0
    assert by_value(replay)[1] == {2: 1, 3: 1, 4: 7, 5: 1, 6: 7}

    assert replay.update([ids[4], ids[0], ids[2]], {"x": [40, 99, 20]}) == 2
    assert by_value(replay)[0].keys() == {20, 3, 40, 5, 6}
    for call, message in [
        (partial(replay.update_priorities, [ids[3]], [np.nan]), "errors: expected finite"),
        (partial(replay.update_priorities, [ids[3]], [1, 2]), "errors: expected shape"),
        (partial(replay.update_priorities, [ids[3], ids[4] + 2], [5, 5]), "issued.* at index 1"),
        (partial(replay.update_priorities, [-1], [5]), "ids: "),
        (partial(replay.update, [ids[3]], {"y": [1]}), "values: "),
        (partial(replay.update, [ids[3]], {"x": [1, 2]}), "x: expected 1 rows"),
        (partial(write, replay, 0, [7], priorities=[np.inf]), "priorities: expected finite"),
        (partial(write, replay, 0, [7], priorities=[1, 2]), "priorities: expected shape"),
        (partial(replay.sample_batch, 0), "batch_size: "),
        (replay.save, "checkpoint_dir: "),
    ]:
        with pytest.raises(ValidationError, match=message):
            call()
    assert by_value(replay)[1] == {20: 1, 3: 1, 40: 7, 5: 1, 6: 7}

    # A copy that never draws does not hold priorities back for long.
    other = copy.copy(replay)
    other.prefetch = 1
    other.update_priorities([ids[3]], [2])
    other.update_priorities([ids[3]], [3])
    assert by_value(replay)[1][3] == 3

    ids, _ = by_value(replay)
    replay.update_priorities(list(ids.values()), [0] * 5)
    with pytest.raises(ValidationError, match="every priority is 0"):
        replay.sample_batch(1)


def test_weights_follow_the_true_probabilities_when_a_write_races_the_draw(make, monkeypatch):
    replay = make(prioritized())
    write(replay, 0, [0])
    write(replay, 1, [1])
    share_out = ShardedReplay._share_out_

    def write_then_share_out(self, *arguments):
        write(self, 1, [2])
        return share_out(self, *arguments)

    monkeypatch.setattr(ShardedReplay, "_share_out_", write_then_share_out)
    assert by_value(replay)[1] == {0: 2, 1: 1, 2: 1}  # Shard 1 has half, now split between two.


class Newest(Sampler):
    """Draws the newest rows, less `skip`, and weighs them by rank."""

    skip = 0

    def draw(self, count, batch_size, rng, priorities):
        return count - self.skip - batch_size + np.arange(batch_size), np.arange(batch_size)

    def checkpoint_state(self):
        return {"skip": self.skip}

    def restore_state(self, state):
        self.skip = state["skip"]


def test_a_users_sampler_draws_whole_batches_from_shards_chosen_by_size(make):
    replay = make(partial(ReplayBuffer, 100, sampler=Newest()), prefetch=100)
    write(replay, 0, range(4))
    write(replay, 1, range(4, 16))
    values, _, weights = draw(replay, 800, 2)
    assert set(map(tuple, np.sort(values).tolist())) == {(2, 3), (14, 15)}
    assert (weights == values % 2).all()
    assert_frequencies(values[:, 0] // 14, [0.25, 0.75])
    for skip, size in (1, 1), (0, 3):
        replay.sampler.skip = skip
        assert set(next(draw(replay, 50, size)).max(1)) == {3 - skip, 15 - skip}


def test_a_users_sampler_keeps_its_own_state_in_each_shard(make, tmp_path):
    def make_buffer():
        sampler = Newest()
        try:
            (tmp_path / "first").mkdir()
        except FileExistsError:
            sampler.skip = 1
        return ReplayBuffer(100, sampler=sampler)

    replay = make(make_buffer, prefetch=50)
    for number in 0, 1:
        write(replay, number, [0, 1])
    assert set(next(draw(replay, 50, 1)).flat) == {0, 1}


def test_an_overridden_sample_batch_sees_whole_batches_and_keeps_its_weights(make):
    class Sized(ReplayBuffer):
        def sample_batch(self, batch_size, seed=None):
            batch = super().sample_batch(batch_size, seed)
            return batch._replace(weights=batch.weights * batch_size)

    replay = make(prioritized(kind=Sized))
    for number in 0, 1:
        write(replay, number, [number])
    assert replay.sample_batch(4).weights.tolist() == [4] * 4


class Mirrored(ReplayBuffer):
    """Stores no row for a 0, two for an odd value, and one otherwise."""

    def append(self, transition):
        x = transition["x"]
        if x > 0 and x % 2:
            self.append({"x": -x})
        return super().append(transition) if x else None


def test_every_row_that_a_subclass_stores_gets_the_priority_of_the_row_sent(make):
    replay = make(prioritized(kind=Mirrored), shards=1)
    write(replay, 0, [2, 0, 3, 4, 0], priorities=[1, 9, 2, 3, 9])
    assert by_value(replay)[1] == {2: 1, -3: 2, 3: 2, 4: 3}


def test_a_seed_repeats_the_draws_and_every_copy_has_a_stream_of_its_own(make):
    def draws(seed):
        replay = make(partial(ReplayBuffer, 100, seed=0), shards=1, prefetch=2)
        replay.seed = seed
        write(replay, 0, range(100))
        stored = ray.put(replay)  # One pickle for two copies.
        replays = [replay, copy.copy(replay), copy.copy(replay), ray.get(stored), ray.get(stored)]
        return [tuple(batch) for each in replays for batch in next(draw(each, 4, 10))]

    seeded, again, unseeded = draws(5), draws(5), draws(None)
    assert seeded == again and len({*seeded, *unseeded}) == 40


@pytest.mark.parametrize("sampler", [Uniform, Prioritized])
def test_any_slice_of_a_batch_is_a_fair_sample_and_windows_hold(make, sampler):
    replay = make(lambda: ReplayBuffer(100, sampler=sampler()), prefetch=100)
    write(replay, 0, range(6))
    write(replay, 1, range(6, 8))
    for place in next(draw(replay, 600, 4)).T:
        assert_frequencies(place, [1 / 8] * 8)
    replay.sampler.window = 3
    assert_frequencies(next(draw(replay, 300, 4)), [0] * 3 + [1 / 5] * 5)


class Halved(Column):
    def encode(self, values):
        return values / 2

    def decode(self, stored, shape, dtype):
        return (stored * 2).astype(dtype)


class Span(NamedTuple):
    start: Any
    steps: Any


class Spans(View):
    length = 3

    def read(self, window):
        return Span(window.first("obs"), window.lengths)


def test_columns_views_and_trusted_flags_work_and_outlast_a_crash(make, tmp_path):
    pytest.importorskip("zstandard")
    spec = {"action": Bits(), "reward": Halved(), "extras.a": Sparse(), "extras.b": Compressed()}
    make_buffer = partial(EpisodeBuffer, 100, view=Spans(), spec=spec, trust_flags=True)
    replay, local = make(make_buffer, checkpoint_dir=tmp_path), make_buffer()
    steps = walk(0, 4)._replace(next_obs=np.zeros(4), extras={"a": np.eye(4), "b": np.eye(4)})
    with replay.writer() as first, replay.writer() as second:
        for target in first, local:
            target.append_batch(steps, streams=0)
        row = Step(9.0, 1, 3.0, 9.0, False, extras={"a": np.ones(4), "b": np.ones(4)})
        second.append(row)
        second.extend([row, row._replace(terminated=True)])
        second.extend(local)
    replay.save()
    crash(replay, 1)
    data = everything(replay).data
    assert type(data) is Span and data.start.tolist() == [0, 1, 2, 3, 9, 9, 9, 0, 1, 2, 3]
    assert data.steps.tolist() == [3, 3, 2, 1, 3, 2, 1, 3, 3, 2, 1]
    with pytest.raises(
        ValidationError, match="action"
    ):  # Shard 1 refuses, so shard 0 keeps its own.
        replay.update([0, 1], {"action": [1, 2]})
    replay.save()
    saved = make_buffer()
    saved.restore(tmp_path / "shard-0-of-2.npz")
    np.testing.assert_equal(list(saved), list(local))


def test_on_sample_sees_each_batch_whole(make):
    def centre(data, rng):
        return {"x": data["x"] - data["x"].mean(), "noise": rng.random(len(data["x"]))}

    replay = make(partial(ReplayBuffer, 100, on_sample=centre, seed=0))
    for number in 0, 1:
        write(replay, number, 2.0 ** np.arange(8) + number)
    batches = [replay.sample_batch(4) for _ in range(30)]
    assert all(batch.data["x"].sum() == 0 and batch.data["x"].all() for batch in batches)
    assert len({batch.data["noise"][0] for batch in batches}) == 30
    assert {id_ % 2 for batch in batches for id_ in batch.ids} == {0, 1}


def test_sequences_with_every_option_and_ids_over_time(make, tmp_path):
    options = {"first_only": ["action"], "omit": ["next_obs"], "across_episodes": True}
    view = Sequences(2, before=1, pad=False, stride=2, step_ids=True, **options)
    replay = make(prioritized(kind=EpisodeBuffer, view=view), checkpoint_dir=tmp_path)
    crash(replay, 1)  # Its serials now differ from its ids.
    with replay.writer(0) as first, replay.writer(1) as second:
        first.append_batch(walk(0, 5), streams=0, priorities=[1, 9, 2, 9, 9])
        second.append_batch(walk(10, 13), streams=0, priorities=[4, 9, 9])

    def drawn():
        (steps, mask), ids, weights = replay.sample_batch(70)
        assert steps.next_obs is None and steps.action.shape == (70,)
        assert ((ids == -1) == ~mask).all() and (ids[mask] % 2 == steps.obs[mask] // 10).all()
        return steps, ids, dict(zip(steps.obs[:, 1], (1 / weights).round(3), strict=True))

    steps, ids, priorities = drawn()
    assert priorities == {0: 1, 2: 2, 10: 4}
    assert np.unique(steps.obs[:, 1], return_counts=True)[1].tolist() == [10, 20, 40]
    replay.update_priorities(ids, np.where(ids < 0, np.nan, steps.obs + 1))
    assert replay.update(ids, {"reward": steps.obs * 2}) == (ids >= 0).sum()
    steps, _, priorities = drawn()
    assert priorities == {0: 1, 2: 3, 10: 11} and (steps.reward == steps.obs * 2).all()


def test_writers_go_on_while_too_few_rows_can_be_drawn(make):
    make_buffer = partial(EpisodeBuffer, 100, view=Sequences(5, pad=False))
    replay = make(make_buffer, shards=1, samples_per_insert=1, slack=2)
    writer = replay.writer()
    thread = threading.Thread(
        target=lambda: [writer.append_batch(walk(k, k + 1)) for k in range(14)]
    )
    thread.start()
    assert sorted(replay.sample_batch(10).data.steps.obs[:, 0]) == list(range(10))
    thread.join()
    with pytest.raises(ValidationError, match="at most the 100 rows"):
        replay.sample_batch(101)
    with pytest.raises(AttributeError, match=r"replay\.sampler\.window"):
        replay.window = 5


def test_writers_whose_rows_are_gone_leave_nothing_in_the_shard(make):
    replay = make(partial(EpisodeBuffer, 4, view=NStep(3, 1), trust_flags=True), shards=1)
    for k in range(30):
        with replay.writer() as writer:
            writer.append_batch(walk(k, k + 1))

    def sizes(host):
        return len(host._shard.journal.writes), max(host._shard._receiver._free)

    assert max(ray.get(inside(replay._cluster_.actors[0], sizes))) <= 7
    assert returns(replay) == dict.fromkeys(range(26, 30), 1)

    slow = replay.writer()  # The shard forgets it between its writes, and it never flushes.
    for k in 0, 1:
        with replay.writer() as writer:
            writer.append_batch(walk(10, 19), streams=0)
        slow.append_batch(walk(k, k + 1))
        assert returns(replay)[k] == 1


def test_a_writer_in_a_forked_process_says_that_it_cannot_work(make):
    writer = make(shards=1).writer()
    writer.append(0)
    pid = os.fork()
    if not pid:
        try:
            writer.append(1)
        except RuntimeError as error:
            os._exit(7 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def test_data_is_copied_at_the_call_and_comes_back_as_the_callers_own(make):
    replay, big = make(), np.ones((2, 2**16))  # Large enough for Ray's shared memory.
    with replay.writer(0) as first, replay.writer(1) as second:
        first.append_batch({"x": np.array([1, 2]), "more": (big, ["a", None])})
        big[:] = 2
        second.append_batch({"more": (big, ["b", "c"]), "x": [0.5, 1.5]})
        big[:] = 3
    data, ids, weights = everything(replay)
    assert data["x"].tolist() == [1, 2, 0.5, 1.5] and type(data["more"]) is tuple
    assert data["more"][0].mean(1).tolist() == [1, 1, 2, 2]
    assert data["more"][1].tolist() == ["a", None, "b", "c"]
    data, ids, weights = replay.sample_batch(1)
    for array in data["x"], *data["more"], ids, weights:
        assert array.flags.writeable and array.flags.c_contiguous
    assert all(replay.sample_batch(1).data["x"].dtype == float for _ in range(20))


def test_tensors_travel_as_arrays(make):
    torch = pytest.importorskip("torch")
    replay, values = make(prioritized(), shards=1), torch.tensor([1.0, 2], requires_grad=True)
    with replay.writer(0) as writer:
        writer.append_batch({"x": values.bfloat16()}, priorities=values)
    ids, priorities = by_value(replay)
    assert priorities == {1: 1, 2: 2}
    assert replay.update(torch.tensor([ids[2]]), {"x": values[1:] * 2}) == 1
    assert by_value(replay)[1] == {1: 1, 4: 2}
    assert not ray.get(inside(replay._cluster_.actors[0], lambda _: "torch" in sys.modules))


# Episodes


def test_writers_have_streams_of_their_own(make):
    replay = make(partial(EpisodeBuffer, 100, view=NStep(3, 1)))
    first, third = replay.writer(0), replay.writer(1)
    second = copy.copy(first)
    for step in range(3):
        for writer, start in (first, 0), (second, 10), (third, 20):
            writer.append_batch(walk(start + step, start + step + 1))
            writer.flush()
    with first, third:
        first.end_episode()
        first.append_batch(walk(3, 5), streams=[0, 0])
        third.append_episode([30.0, 31, 32], [0, 0], [1, 1], terminated=True)
    episodes = {0: 3, 10: 3, 20: 3, 3: 2, 30: 2}
    assert returns(replay) == {at + i: n - i for at, n in episodes.items() for i in range(n)}


def test_frames_hindsight_and_sequences_read_as_from_one_buffer(make):
    def make_buffer():
        hindsight = Hindsight(lambda achieved, goal: (achieved == goal) * 1.0, "final", ratio=1)
        frames = Frames(2, key="pixels")
        return EpisodeBuffer(100, view=Sequences(3), frames=frames, hindsight=hindsight)

    replay, local = make(make_buffer), make_buffer()
    for number, at in enumerate([np.arange(5), np.arange(10, 13)]):
        pixels = (at[:, None, None] + np.arange(2)[:, None] + np.zeros(4)).astype(np.uint8)
        observations = {"pixels": pixels, "achieved_goal": at, "desired_goal": at * 0 - 1}
        with replay.writer(number) as writer:
            for target in writer, local:
                target.append_episode(observations, at[1:], at[1:] * 0.0, terminated=False)
    ours, theirs = everything(replay).data, local.sample_batch(len(local), seed=0).data
    assert type(ours) is type(theirs) and ours.steps.extras is None and ours.steps.reward.any()
    np.testing.assert_equal(ours, theirs)


# Writers


def test_errors_reach_the_caller_as_they_were_raised(make):
    with pytest.raises(ValidationError, match=r"make_buffer's result: expected .* ReplayBuffer"):
        make(list, shards=1)
    replay = make()
    writer = replay.writer(0)
    for columns in {"x": [1]}, {"y": [2]}, {"x": [3]}:
        writer.append_batch(columns)
    with pytest.raises(ValidationError, match=r"^x: expected this field.* write 2 before") as error:
        writer.flush()
    assert error.type is ValidationError
    writer.flush()
    assert everything(replay).data["x"].tolist() == [1, 3]
    with pytest.raises(ValidationError, match="EpisodeBuffer"):
        write(replay, 0, [4], streams=[0])
    with pytest.raises(ValidationError, match="Prioritized"):
        write(replay, 0, [4], priorities=[1])
    with pytest.raises(AttributeError):
        replay.view = NStep(3, 1)

    replay.writer(0).append_batch({"z": [5]})  # Its writer is gone, so the learner has to tell.
    with pytest.raises(ValidationError, match="a shard refused"):
        len(replay)
    with replay.writer(1) as writer:
        writer.append_batch({"y": [1]})
    with pytest.raises(ValidationError, match=r"fields across shards: .*\['x'\] and \['y'\]"):
        everything(replay)

    crash(replay, 0)  # With no checkpoint_dir, it cannot come back.
    with pytest.raises(RuntimeError, match="no checkpoint_dir"):
        len(replay)


def hold(actor, gate):
    """Keep an actor busy until the file `gate` exists."""

    def wait(_):
        while not Path(gate).exists():
            time.sleep(0.01)

    inside(actor, wait)


def test_pending_writes_are_bounded_and_prefetched_batches_need_no_shard(make, tmp_path):
    replay = make(shards=1, max_pending=3, prefetch=4)
    write(replay, 0, [0])
    replay.sample_batch(1)
    writer = replay.writer(0)
    hold(replay._cluster_.actors[0], tmp_path / "gate")
    assert next(draw(replay, 3, 1)).tolist() == [[0]] * 3
    writer.timeout = 0.2
    for x in 1, 2, 3:
        writer.append_batch({"x": [x]})
    for _ in range(2):
        with pytest.raises(TimeoutError, match="for a shard"):
            writer.append_batch({"x": [4]})
    (tmp_path / "gate").touch()
    writer.timeout = 60
    writer.flush()
    assert everything(replay).data["x"].tolist() == [0, 1, 2, 3]


def until_timeout(handle, call, message):
    """Count the calls that go through. A shard that is merely slow to answer does not end it."""
    handle.timeout = 0.3
    for calls in range(1000):
        while True:
            try:
                call()
                break
            except TimeoutError as error:
                if message in str(error):
                    handle.timeout = 60
                    return calls
    raise AssertionError("never made to wait")


def test_samples_per_insert_holds_each_side_to_the_other(make):
    replay = make(samples_per_insert=2, slack=20, min_rows=50)
    learn = partial(until_timeout, replay, partial(replay.sample_batch, 10), "rows for a batch")
    first, second = replay.writer(0), replay.writer(1)

    def act(writer):
        call = partial(writer.append_batch, {"x": np.arange(10)})
        return until_timeout(writer, call, "the learner to catch up")

    write(replay, 0, range(40))
    assert learn() == 0
    assert act(first) == 3  # From 40 rows to 20 beyond `min_rows`.
    assert act(second) == 0  # The ratio is over all shards.
    assert learn() == 5  # Those 20 earn 40 samples, and one batch is on credit.
    assert act(second) == 3
    second.flush()
    replay.prefetch = 4
    assert learn() == 6


def test_a_slow_warm_up_is_waited_for_and_a_timeout_counts_rows_and_writers(make):
    replay = make(shards=1, min_rows=40)
    writer = replay.writer()
    write(replay, 0, [0])
    writer.append({"x": 0})
    writer.flush()
    replay.timeout = 1
    with pytest.raises(TimeoutError, match="2 rows have come, and 1 writers are alive"):
        replay.sample_batch(1)

    def trickle():
        for x in range(38):
            time.sleep(0.05)
            writer.append({"x": x})

    thread = threading.Thread(target=trickle)
    thread.start()
    assert len(replay.sample_batch(40).ids) == 40
    thread.join()


def test_the_streams_of_a_task_that_has_ended_go_to_the_next(make):
    @ray.remote
    def play(writer):
        with writer:
            writer.append_batch(walk(0, 50), streams=0)

    view = Sequences(64, across_episodes=True, pad=False)
    replay = make(partial(EpisodeBuffer, 1000, view=view), shards=1)
    for _ in range(12):
        ray.get(play.remote(replay.writer()))
    assert len(replay.sample_batch(600 - 3 * 63).ids) == 411  # So they took three streams at most.


def test_the_last_priorities_of_a_task_are_applied_with_no_flush(make):
    @ray.remote
    def learn(replay):
        batch = replay.sample_batch(64)
        replay.update_priorities(batch.ids, batch.data["x"])

    replay = make(prioritized(), prefetch=8)
    write(replay, 0, [1, 2])
    write(replay, 1, [4])
    ray.get(learn.remote(replay))
    assert by_value(replay)[1] == {1: 1, 2: 2, 4: 4}


def test_subclasses_have_every_ordinary_private_name_to_themselves(make):
    assert [name for name in dir(make(shards=1)) if name[0] == "_" and name[-1] != "_"] == []


def test_a_seeded_mixer_gives_each_task_its_own_noise_and_the_same_on_the_next_run(cluster):
    @ray.remote
    def noise(mixer):
        return tuple(mixer.explore(np.full(5, 0.2), np.ones(5, bool)).tolist())

    def run():
        mixer = RootNoiseMixer(seed=0)
        return ray.get([noise.remote(mixer) for _ in range(4)])

    first = run()
    assert len(set(first)) == 4 and run() == first


class Flood:
    def run(self, writer, value):
        while True:  # Rows this large lie in this process's share of Ray's memory.
            writer.append_batch({"x": np.full(4, value), "bulk": np.full((4, 2**13), value)})


def test_a_killed_writer_blocks_nobody(make):
    replay = make(partial(ReplayBuffer, 40), samples_per_insert=1, slack=40, prefetch=2)
    floods = [ray.remote(Flood).remote() for _ in range(3)]
    pids = list(map(pid_of, floods))
    for value in 0, 1:
        floods[value].run.remote(replay.writer(value), value)

    def learn_until(values):
        for _ in range(100_000):
            data = replay.sample_batch(16).data
            assert (data["x"] == data["bulk"].T).all()
            if set(data["x"].tolist()) == values:
                return
        raise AssertionError(f"never drew {values}")

    learn_until({0, 1})
    os.kill(pids[0], signal.SIGKILL)
    floods[2].run.remote(replay.writer(0), 2)
    learn_until({1, 2})
    assert replay.lost_rows == 0


# Crashes


def test_a_retried_write_is_stored_once_even_across_a_crash(make, tmp_path, monkeypatch):
    replay, calls, call = make(shards=1, checkpoint_dir=tmp_path), [], Cluster.call
    writer = replay.writer(0)
    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "call", lambda *a, **k: calls.append(a) or call(*a, **k))
        for x in range(12):
            writer.append_batch({"x": [x]})
    writer.flush()
    for arguments in calls[::-1]:
        ray.get(call(*arguments))
    assert len(replay) == 12
    replay.save()
    crash(replay, 0)
    for arguments in calls:
        ray.get(call(*arguments))
    assert everything(replay).data["x"].tolist() == list(range(12))


def test_writes_keep_their_order_through_a_crash_and_a_deadly_one_is_given_up(make, tmp_path):
    class Fragile(EpisodeBuffer):
        def append(self, step, stream=0):
            if step.obs == 20 or (step.obs == 0 and not (tmp_path / "crashed").exists()):
                (tmp_path / "crashed").touch()
                while not (tmp_path / "gate").exists():
                    time.sleep(0.01)
                os._exit(1)
            return super().append(step, stream)

    make_buffer = partial(Fragile, 100, view=NStep(20, 1))
    replay = make(make_buffer, shards=1, checkpoint_dir=tmp_path, max_pending=12)
    with replay.writer() as writer:
        for k in range(12):
            writer.append_batch(walk(k, k + 1))
        (tmp_path / "gate").touch()
    assert list(returns(replay).items()) == [(k, 12 - k) for k in range(12)]

    replay.save()
    for k in range(20, 23):
        writer.append_batch(walk(k, k + 1))
    with pytest.raises(RuntimeError, match="died 3 times during this write"):
        writer.flush()
    writer.flush()
    assert list(returns(replay).items())[12:] == [(21, 2), (22, 1)]


def test_writes_that_come_before_their_turn_are_sent_again(make, tmp_path, monkeypatch):
    replay = make(shards=1)
    (actor,), writer = replay._cluster_.actors, replay.writer()
    hold(actor, tmp_path / "gate")
    with monkeypatch.context() as patch:  # The first write is held up, and the others overtake it.
        patch.setattr(Cluster, "call", lambda *a, **k: inside(actor, lambda _: False))
        writer.append({"x": 0})
    for x in 1, 2, 3:
        writer.append({"x": x})
    (tmp_path / "gate").touch()
    assert len(replay) == 0
    writer.flush()
    assert everything(replay).data["x"].tolist() == [0, 1, 2, 3]


def test_a_directory_from_the_first_release_opens(make, tmp_path):
    shutil.copytree(ROOT / "tests/saved/v1-ray", tmp_path, dirs_exist_ok=True)
    with pytest.warns(RowsLostWarning, match="^1 rows"):
        replay = make(prioritized(), checkpoint_dir=tmp_path)
    assert by_value(replay) == ({0: 0, 1: 2, 2: 1}, {0: 1, 1: 2, 2: 4})
    write(replay, 1, [4])
    assert replay.update([3], {"x": [9]}) == 0 and by_value(replay)[0][4] > 3


def test_old_ids_never_touch_newer_rows_after_crashes_or_in_a_new_run(make, tmp_path):
    replay = make(prioritized(), checkpoint_dir=tmp_path)
    write(replay, 0, [0])
    write(replay, 1, [1, 2])
    replay.update_priorities([by_value(replay)[0][2]], [2])
    replay.save()
    stale = []

    def assert_only_saved_and_new_rows(replay, new):
        write(replay, 1, new, priorities=[1] * len(new))
        replay.update_priorities(stale, [9] * len(stale))
        assert replay.update(stale, {"x": [-1] * len(stale)}) == 0
        ids, priorities = by_value(replay)
        assert priorities == {0: 1, 1: 1, 2: 2} | dict.fromkeys(new, 1)
        assert [ids[x] for x in range(3)] == [0, 1, 3] and not set(stale) & set(ids.values())
        assert replay.update([ids[x] for x in [*new, 2]], {"x": [*new, 2]}) == len(new) + 1
        stale.extend(ids[x] for x in new)

    assert_only_saved_and_new_rows(replay, [10, 11, 12])
    for lost, total, new in (3, 3, [20, 21]), (2, 5, [30, 31, 32, 33]):  # With no save between.
        crash(replay, 1)
        with pytest.warns(RowsLostWarning, match=f"^{lost} rows .* {total} in all"):
            assert replay.lost_rows == total
        assert_only_saved_and_new_rows(replay, new)

    with pytest.warns(RowsLostWarning, match="^4 rows .* 4 in all"):
        newer = make(prioritized(), checkpoint_dir=tmp_path)
    assert_only_saved_and_new_rows(newer, [40])
    with pytest.raises(RuntimeError, match="newer ShardedReplay"):
        replay.save()
    crash(replay, 0)
    with pytest.raises(RuntimeError, match="newer ShardedReplay"):
        len(replay)

    before = by_value(newer)
    newer.save()
    crash(newer, 1)
    assert by_value(newer) == before and max(before[0].values()) < 2**31
    with pytest.raises(ValidationError, match="shards: expected 2"):
        make(prioritized(), shards=1, checkpoint_dir=tmp_path)


def test_the_learner_carries_on_and_open_episodes_end_at_a_crash(make, tmp_path, monkeypatch):
    replay = make(partial(EpisodeBuffer, 100, view=NStep(9, 1)), checkpoint_dir=tmp_path)
    with replay.writer(1) as other:
        other.append_batch(walk(10, 12), [0, 0])
    writer = replay.writer(0)
    writer.append_batch(walk(0, 2), [0, 0])
    writer.flush()
    replay.save()
    writer.append_batch(walk(20, 40), [0] * 20)
    writer.flush()

    share_out = ShardedReplay._share_out_

    def crash_then_share_out(self, *arguments):
        monkeypatch.undo()
        crash(self, 0)
        return share_out(self, *arguments)

    monkeypatch.setattr(ShardedReplay, "_share_out_", crash_then_share_out)
    with pytest.warns(RowsLostWarning, match="^20 rows"):
        assert sorted(replay.sample_batch(4).data.obs) == [0, 1, 10, 11]
    writer.append_batch(walk(2, 4), [0, 0])  # It looks like the saved episode's next step.
    writer.flush()
    assert returns(replay) == {0: 2, 1: 1, 2: 2, 3: 1, 10: 2, 11: 1}


def test_writers_that_were_ahead_refill_a_replay_that_a_crash_emptied(make, tmp_path):
    replay = make(shards=1, checkpoint_dir=tmp_path, samples_per_insert=1, min_rows=10, slack=5)
    write(replay, 0, range(50))
    crash(replay, 0)
    with pytest.warns(RowsLostWarning, match="^50 rows"):
        assert len(replay) == 0
    write(replay, 0, range(10))
    assert everything(replay).data["x"].tolist() == list(range(10))


class Row(NamedTuple):
    x: Any
    note: Any


def test_a_new_run_needs_the_classes_and_takes_up_the_sampler_and_a_fresh_ratio(make, tmp_path):
    make = partial(make, prioritized(), shards=1, checkpoint_dir=tmp_path, allow_pickle=True)
    rows = Row(np.arange(50), [range(3)] * 50)
    with pytest.raises(ValidationError, match=r"classes: .*Row"), make().writer(0) as writer:
        writer.append_batch(rows)
    with make(classes=[Row]) as replay:
        assert replay.lost_rows == 0  # The refused write was never stored.
        with replay.writer(0) as writer:
            writer.append_batch(rows)
        replay.sampler.beta = 0.25
        replay.save()
    with pytest.raises(RuntimeError, match="closed"):
        len(replay)
    with pytest.raises(RuntimeError, match="closed"):
        while True:  # Ray kills in its own time.
            writer.append_batch(Row([], []))

    replay = make(classes=[Row], samples_per_insert=1, min_rows=10)
    assert replay.sampler.beta == 0.25
    data = replay.sample_batch(1).data
    assert type(data) is Row and data.note[0] == range(3)
    assert until_timeout(replay, partial(replay.sample_batch, 1), "rows for a batch") == 0


def test_a_new_run_needs_the_files_of_every_shard(make, tmp_path):
    with make(checkpoint_dir=tmp_path) as replay:
        replay.save()
    for path in tmp_path.glob("shard-1-*"):
        path.unlink()
    with pytest.raises(ValidationError, match="every shard"):
        make(checkpoint_dir=tmp_path)


def test_what_a_copy_does_is_kept(make, tmp_path):
    replay = make(prioritized(), shards=1, checkpoint_dir=tmp_path, prefetch=8)
    write(replay, 0, [0, 1])
    learner = copy.deepcopy(replay)
    learner.update_priorities([0, 1], [0, 1])
    assert replay.sample_batch(9).ids.tolist() == [1] * 9
    replay.flush()
    learner.sampler.beta = 0.25
    learner.sample_batch(1)
    replay.save()
    saved = prioritized()()
    saved.restore(tmp_path / "shard-0-of-1.npz")
    assert saved.sampler.beta == 0.25


def test_whole_batches_come_from_shards_that_have_enough_rows(make):
    class Own(ReplayBuffer):
        def append_batch(self, columns):
            return super().append_batch(columns)

        def sample_batch(self, batch_size, **options):
            return super().sample_batch(batch_size, **options)

    replay = make(partial(Own, 100))
    write(replay, 0, range(10))
    write(replay, 1, range(100, 109))
    assert all(sorted(replay.sample_batch(10).data["x"]) == list(range(10)) for _ in range(20))
    with pytest.raises(ValidationError, match="append_batch"):
        write(make(prioritized(kind=Own)), 0, [1], priorities=[1])


# The example and the manual


@pytest.mark.slow
def test_apex_learns_cartpole(cluster, monkeypatch):
    pytest.importorskip("gymnasium")
    pytest.importorskip("tqdm")
    import apex_cartpole

    monkeypatch.setattr(apex_cartpole, "BEST_RETURN", 75)  # A random policy scores about 22.
    _, curve = apex_cartpole.train(0, 40, apex_cartpole.actors_on_ray)
    assert curve[-1] >= 75


def test_the_manual_runs(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    scope = {"__name__": "manual"}
    exec("\n".join(blocks), scope)
    assert len(blocks) >= 2 and list(tmp_path.glob("*/shard-*.npz"))
