"""Pickles stream the rows with no second copy, are whole, and always give the lock back."""

import io
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import rlparts
from rlparts import EpisodeBuffer, Frames, Prioritized, ReplayBuffer, Step, randomness
from rlparts.saving import state
from tests.safety import calls
from tests.safety.kinds import KINDS, lock_is_free
from tests.safety.test_workers import beside, filled, numbers, step

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
both_buffers = pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])


def check_copy(world, copy):
    """The copy goes on as the original does, and neither changes the other."""
    for buffer in (copy, world.buffer):
        calls.check(world.kind, buffer, world.history, calls.Call(None, world.history))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("pure", [False, True], ids=["C", "Python"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.rich], ids=str)
def test_every_protocol_and_both_picklers(kind, pure, protocol, tmp_path):
    world = calls.World(kind, tmp_path).fill()
    dumps, loads = (pickle._dumps, pickle._loads) if pure else (pickle.dumps, pickle.loads)
    check_copy(world, loads(dumps(world.buffer, protocol)))


def through_cloudpickle(buffer):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(buffer))


def through_torch(buffer):
    torch = pytest.importorskip("torch")
    torch.save({"buffer": buffer, "weights": torch.ones(2)}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)["buffer"]


def out_of_band(buffer):
    parts = []
    return pickle.loads(pickle.dumps(buffer, 5, buffer_callback=parts.append), buffers=parts)


def twice_in_one_pickle(buffer):
    one, other = pickle.loads(pickle.dumps([buffer, buffer]))
    assert one is other
    return one


WAYS = [through_cloudpickle, through_torch, out_of_band]


@pytest.mark.parametrize("clone", [*WAYS, twice_in_one_pickle])
@each_kind
def test_other_ways_to_pickle(kind, clone, tmp_path):
    world = calls.World(kind, tmp_path).fill()
    check_copy(world, clone(world.buffer))


@pytest.mark.parametrize("clone", WAYS)
def test_other_ways_to_pickle_rows_that_take_many_pieces(clone):
    rows = np.random.default_rng(0).random((100, 1000))
    (buffer := ReplayBuffer(100)).append_batch(rows)
    np.testing.assert_array_equal(clone(buffer).get(range(100)), rows)


@pytest.mark.parametrize("seed", [None, 0])
@each_kind
def test_a_pickle_names_only_public_classes_and_two_functions(kind, seed):
    """Any name in a pickle has to stay for as long as that pickle is to open."""
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            if module.partition(".")[0] == "rlparts":
                named.add(found)
            return found

    buffer = calls.World(kind, None).fill().buffer
    buffer.seed = seed
    Listing(io.BytesIO(pickle.dumps(buffer))).load()
    public = [getattr(rlparts, name) for name in rlparts.__all__]
    others = named - {each for each in public if isinstance(each, type)}
    assert type(buffer) in named
    assert others == {randomness.to_generator if seed is None else randomness.from_state}


def test_a_subclass_that_refers_to_itself():
    class Linked(ReplayBuffer):
        pass

    buffer = filled(Linked)
    buffer.callbacks = [buffer.append]
    copy = through_cloudpickle(buffer)
    assert copy.callbacks[0](step(64)) == 64
    assert (numbers(copy), numbers(buffer)) == (list(range(1, 65)), list(range(64)))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.rich], ids=str)
def test_a_pickle_loads_after_its_scratch_dir_has_gone(kind, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    data = pickle.dumps((world := calls.World(kind, folder).fill()).buffer)
    shutil.rmtree(folder)
    copy = pickle.loads(data)
    assert copy.scratch_dir is None
    calls.check_finished(kind, copy, calls.Call(None, world.history))


UNPICKLABLE = (lambda data, rng: data,)


class FullDisk:
    def __init__(self, room):
        self.room = room

    def write(self, data):
        self.room -= len(data)
        if self.room < 0:
            raise OSError("no space left")


@pytest.mark.parametrize("dump", [pickle.dump, pickle._dump], ids=["C", "Python"])
@pytest.mark.parametrize("cause", ["disk", "row", "option"])
@both_buffers
def test_a_failed_dump_leaves_the_lock_free_while_its_traceback_lives(
    kind, cause, dump, monkeypatch
):
    """A notebook keeps the last traceback, and so does `failure` here."""
    monkeypatch.setattr(state, "CHUNK_BYTES", 8)  # As many pieces as a large buffer has.
    on_sample = UNPICKLABLE[0] if cause == "option" else None
    buffer = filled(kind, capacity=400, on_sample=on_sample, spec={"action": object})
    buffer.update([0], {"action": [UNPICKLABLE[0] if cause == "row" else None]})
    with pytest.raises(OSError if cause == "disk" else pickle.PicklingError) as failure:
        dump(buffer, FullDisk(3000 if cause == "disk" else 10**7), 3)
    assert lock_is_free(buffer), failure.value


@pytest.mark.slow
@both_buffers
def test_a_pickle_made_beside_a_writing_thread_is_whole(kind, tmp_path):
    buffer = kind(64, sampler=Prioritized(1, epsilon=0))

    def write():
        number = buffer.stored_ids().stop
        row = Step(
            np.full(999, number), number, 1, np.full(999, number + 1), False, False, [number]
        )
        buffer.extend([row], priorities=[number + 1])

    write()
    interval, stops = sys.getswitchinterval(), set()
    sys.setswitchinterval(1e-5)
    try:
        with beside(write):
            while len(stops) < 10:
                with open(tmp_path / "buffer.pickle", "wb") as file:
                    pickle.dump(buffer, file, 5)
                copy = pickle.loads((tmp_path / "buffer.pickle").read_bytes())
                rows = copy.get(ids := np.array(copy.stored_ids()))
                for field in (rows.obs, rows.next_obs - 1, rows.extras, rows.action[:, None]):
                    assert (field == ids[:, None]).all()
                assert (copy.get_priorities(ids) == ids + 1).all()
                assert kind is ReplayBuffer or copy.stats().episodes == 1
                stops.add(ids[-1])
    finally:
        sys.setswitchinterval(interval)


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, frames", [(ReplayBuffer, None), (EpisodeBuffer, None), (EpisodeBuffer, Frames(1))]
)
def test_pickling_takes_no_copy_of_the_rows(kind, frames, tmp_path):
    film = np.arange(1001, dtype=np.int16).repeat(10_000).reshape(1001, 1, -1)
    buffer = kind(1000, **({"frames": frames} if frames else {}))
    buffer.extend([Step(film[k], k, 1.0, film[k + 1], False) for k in range(1000)])
    with open(tmp_path / "buffer.pickle", "w+b") as file:
        assert peak_of(lambda: pickle.dump(buffer, file, 5))[1] < 0.1 * buffer.nbytes
        file.seek(0)
        copy, peak = peak_of(lambda: pickle.load(file))
    # Frames lie in mapped memory, which tracemalloc does not count.
    assert peak < (0.1 if frames else 1.1) * buffer.nbytes
    np.testing.assert_array_equal(copy.get(range(1000)).next_obs, film[1:])


RESIDENT_GROWTH = """
import os, pickle, re, numpy as np, rlparts

def peak():
    with open("/proc/self/status") as status:
        return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1])

buffer, row = rlparts.ReplayBuffer(2000), np.ones((4, 84, 84), np.uint8)
for _ in range(2000):
    buffer.append(row)
before = peak()
with open(os.devnull, "wb") as file:
    pickle.dump(buffer, file, 5)
print((peak() - before) / buffer.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_room_of_written_pieces_is_used_again():
    """tracemalloc cannot see memory that is free but too fragmented to use."""
    assert float(subprocess.check_output([sys.executable, "-c", RESIDENT_GROWTH])) < 0.1
