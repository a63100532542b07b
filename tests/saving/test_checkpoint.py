import collections
import errno
import fractions
import io
import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
import typing
import zipfile

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Prioritized, ReplayBuffer, Step, Uniform, ValidationError
from rlparts.saving.atomic_file import replacing
from tests.helpers import assert_same, filled, snapshot
from tests.replay.test_subclassing import Counting

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.npz"


def example(capacity=4, **options):
    buffer = ReplayBuffer(capacity, seed=0, **{"sampler": Prioritized(), **options})
    return filled(buffer, [{"x": np.full(2, k), "name": str(k)} for k in range(6)])


def assert_refused(path, match, buffer=None):
    buffer = example() if buffer is None else buffer
    before = snapshot(buffer)
    with pytest.raises(ValidationError, match=match):
        buffer.restore(path)
    assert snapshot(buffer) == before


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, change(data) if member == name else data)


def test_a_new_process_draws_the_same_next_batch(path):
    buffer = filled(ReplayBuffer(2, seed=5, sampler=Prioritized(1, epsilon=0)), "ab")
    buffer.sample_batch(3)
    buffer.update_priorities([0, 1], [1, 3])
    buffer.sampler.beta = 0.9
    buffer.save(path)
    program = f"""from rlparts import *
buffer = ReplayBuffer(2, seed=5, sampler=Prioritized(1, epsilon=0))
buffer.restore({str(path)!r})
print([buffer.sample_batch(3) for _ in range(20)])"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.strip() == str([buffer.sample_batch(3) for _ in range(20)])


def test_numpy_can_inspect_it_and_it_holds_only_stored_rows(path):
    example(10**6).save(path)
    with np.load(path) as file:
        assert json.loads(file["header"].item()) == {"format": "rlparts checkpoint", "version": 3}
        assert file["data/x"][:, 0].tolist() == list(range(6))
        assert all(file[name].dtype != object for name in file.files)
    assert path.stat().st_size < 5000 and os.listdir(path.parent) == [path.name]


def test_plain_objects_need_no_pickle(path):
    values = [
        "\0é\ud800",
        None,
        b"\0",
        (1, [2.5]),
        {1: {"$x": 2}},
        {3},
        10**30,
        np.float32(np.nan),
        np.eye(2),
    ]
    values += ["long" * 50_000] * 3
    rows = [{"a/b\0": value, "a/b?": 1, "$rows": 2, (1, 2): 3} for value in values]
    filled(ReplayBuffer(20, spec={"a/b\0": object}), rows).save(path)
    restored = ReplayBuffer(20, spec={"a/b\0": object})
    restored.restore(path)
    assert_same(list(restored), rows)
    assert [type(row["a/b\0"]) for row in restored] == list(map(type, values))


def test_other_objects_need_allow_pickle_on_both_sides(path):
    buffer = filled(ReplayBuffer(2), [{"x": fractions.Fraction(1, 3)}])
    with pytest.raises(ValidationError, match=r"x: .*allow_pickle"):
        buffer.save(path)
    assert os.listdir(path.parent) == []
    buffer.save(path, allow_pickle=True)
    restored = ReplayBuffer(2)
    assert_refused(path, "allow_pickle", restored)
    restored.restore(path, allow_pickle=True)
    assert list(restored) == list(buffer)


def test_container_classes_are_found_but_never_imported(path):
    local = collections.namedtuple("OnlyHere", "a b")
    filled(ReplayBuffer(2), [local(1, 2)]).save(path)
    restored = ReplayBuffer(2)
    restored.restore(path)
    assert type(restored[0]) is local
    rewrite(path, "state.npy", lambda data: data.replace(b"OnlyHere", b"NotThere"))
    assert_refused(path, "Define or import", restored)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox, np.random.SFC64])
def test_any_generator_and_the_window_are_kept(path, bits):
    buffer = filled(
        ReplayBuffer(99, seed=np.random.Generator(bits(1)), sampler=Uniform()), range(99)
    )
    buffer.sampler.window = 50
    buffer.save(path)
    restored = ReplayBuffer(99, seed=np.random.default_rng())
    restored.restore(path)
    assert restored.sample(9) == buffer.sample(9)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: example(3), "capacity: expected at least 4"),
        (lambda: example(sampler=Uniform()), "sampler"),
        (lambda: example(sampler=Prioritized(alpha=1)), "alpha"),
        (lambda: example(spec={"x": np.uint8}), "spec"),
        (lambda: EpisodeBuffer(4, sampler=Prioritized()), "kind"),
    ],
)
def test_other_settings_are_refused(path, make, match):
    example().save(path)
    assert_refused(path, match, make())


def test_subclass_state_is_neither_dropped_nor_half_restored(path):
    filled(Counting(4), [1, 2]).save(path)
    assert_refused(path, "subclass", filled(ReplayBuffer(4), [7]))
    filled(ReplayBuffer(4, sampler=Uniform(window=1)), [1]).save(path)
    buffer = filled(Counting(4), [7, 8])
    with pytest.raises(KeyError):
        buffer.restore(path)
    assert (list(buffer), buffer.seen, buffer.sampler.window) == ([7, 8], 2, None)


def test_foreign_and_newer_files_are_refused(path):
    np.savez(path, x=np.ones(3))
    assert_refused(path, "not an rlparts checkpoint")
    example().save(path)
    rewrite(path, "header.npy", lambda data: data.replace(b'"version": 3', b'"version": 4'))
    assert_refused(path, "version 4, from a newer rlparts")


def test_absurd_sizes_are_refused(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<i8", "fortran_order": False, "shape": (4, 10**15)}
    )
    example().save(path)
    rewrite(path, "data/x.npy", lambda data: header.getvalue() + data[128:])
    assert_refused(path, "claims a size")

    def claim(old, new):
        def change(data):
            output = io.BytesIO()
            np.save(output, np.array(np.load(io.BytesIO(data)).item().replace(old, new)))
            return output.getvalue()

        example().save(path)
        rewrite(path, "state.npy", change)

    claim(b'"shape": [2]', b'"shape": [1000000000000000]')
    assert_refused(path, "damaged")
    claim(b'"count": 4', b'"count": 4000000000000')
    assert_refused(path, "count")


def test_truncation_is_refused(path):
    example().save(path)
    data = path.read_bytes()
    for size in range(0, len(data), 97):
        path.write_bytes(data[:size])
        assert_refused(path, "truncated")


@pytest.mark.slow
def test_no_flipped_bit_gives_a_wrong_buffer(path):
    example().save(path)
    data, refused = path.read_bytes(), 0
    for at in range(0, len(data), 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        buffer = ReplayBuffer(4, seed=0, sampler=Prioritized())
        try:
            buffer.restore(path)
        except ValidationError:
            refused += 1
            assert not buffer
        else:  # The bit was in something that carries no data, such as a time stamp.
            assert snapshot(buffer) == snapshot(example())
    assert refused > len(data) / 3 * 0.8


@pytest.mark.slow
@posix_only
def test_killing_save_leaves_a_whole_checkpoint(path):
    program = f"""import os, signal, sys, time, numpy as np, rlparts
buffer = rlparts.ReplayBuffer(2000)
for delay in sys.stdin:
    if not (child := os.fork()):
        while True:
            buffer.append_batch(np.full((2000, 200), time.time()))
            buffer.save({str(path)!r})
    time.sleep(float(delay))
    os.kill(child, signal.SIGKILL)
    print(os.waitpid(child, 0)[1], flush=True)"""
    buffer, seen, interrupted = ReplayBuffer(2000), set(), 0
    buffer.append_batch(np.zeros((2000, 200)))
    start = time.perf_counter()
    buffer.save(path)
    longest = 0.01 + 3 * (time.perf_counter() - start)
    command, pipe = [sys.executable, "-W", "ignore", "-c", program], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as killer:
        for delay in np.random.default_rng(0).uniform(0, longest, 2000):
            print(delay, file=killer.stdin, flush=True)
            assert int(killer.stdout.readline()) == signal.SIGKILL
            buffer.restore(path)
            rows = np.array(buffer[:])
            assert rows.shape == (2000, 200) and rows.min() == rows.max()
            seen.add(rows.max())
            partials = set(os.listdir(path.parent)) - {path.name}
            assert len(partials) <= 1
            interrupted += len(partials - seen)
            seen |= partials
            if interrupted == 50:
                break
    assert interrupted == 50
    buffer.save(path)
    assert os.listdir(path.parent) == [path.name]


@posix_only
def test_a_write_that_runs_out_of_room_leaves_the_old_checkpoint(path):
    import resource

    example().save(path)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            filled(ReplayBuffer(2), [np.zeros(10**5)]).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]


def test_the_file_is_synced_before_it_replaces_the_old_one(path, monkeypatch):
    def full_disk(descriptor):
        (partial,) = path.parent.glob("*.partial")
        assert zipfile.is_zipfile(partial)  # Nothing is left in Python's own buffer.
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        example().save(path)
    assert path.read_text() == "old" and os.listdir(path.parent) == [path.name]


@posix_only
def test_save_keeps_links_and_permissions(path):
    link = path.with_name("link")
    path.touch(0o600)
    link.symlink_to(path)
    example().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and path.stat().st_size


def test_save_is_streamed(path):
    buffer = ReplayBuffer(5000)
    buffer.append_batch((np.ones((7000, 1000)), [f"{k:1000}" for k in range(7000)]))
    tracemalloc.start()
    buffer.save(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6 < 40e6 < path.stat().st_size
    restored = ReplayBuffer(6000)
    restored.restore(path)
    assert_same(restored[::499], buffer[::499])


def test_classes_of_one_name_are_told_apart(path):
    class First:
        class Row(typing.NamedTuple):
            x: int

    class Second:
        class Row(typing.NamedTuple):
            x: int

    for kind in (First.Row, Second.Row):
        filled(ReplayBuffer(1), [kind(1)]).save(path)
        restored = ReplayBuffer(1)
        restored.restore(path)
        assert type(restored[0]) is kind


def test_a_save_leaves_one_that_is_under_way_alone(path):
    with replacing(str(path)) as slower:
        example().save(path)
        slower.write(b"last")
    assert path.read_bytes() == b"last"


@posix_only
def test_save_and_restore_leave_no_file_open(path):
    buffer, before = example(), len(os.listdir("/dev/fd"))
    buffer.save(path)
    buffer.restore(path)
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_restore_takes_any_capacity_that_holds_the_rows(kind, path):
    steps = [Step(k, k, 1.0, k + 1, False) for k in range(3)]
    filled(kind(8), steps).save(path)
    for capacity in (3, 4):
        (buffer := kind(capacity)).restore(path)
        assert list(buffer) == steps
    for small in kind(2), filled(kind(2), steps[:1]):
        before = snapshot(small)
        with pytest.raises(ValidationError, match=r"capacity.*3"):
            small.restore(path)
        assert snapshot(small) == before
