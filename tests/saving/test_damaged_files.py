"""Checkpoints whose checksums are right and whose content is not.

Each is refused with a `ValidationError`, or gives a buffer that can be used. Neither may take much
memory or time. `RLPARTS_THOROUGH=1` tries a hundred times as many.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlparts import EpisodeBuffer, Sequences, ValidationError
from tests import test_saved
from tests.helpers import plain
from tests.safety import calls
from tests.safety.kinds import KINDS

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")

EXAMPLES = 4000 if os.environ.get("RLPARTS_THOROUGH") else 40
SPARE_BYTES, CPU_SECONDS = 100 * 2**20, 5

OLDER = {
    "v1-replay": test_saved.replay,
    "v1-frames": lambda: test_saved.episodes(False),
    "v1-compressed": lambda: test_saved.episodes(True),
    "v1-hindsight": lambda: test_saved.with_hindsight(False),
    "v1-hindsight-compressed": lambda: test_saved.with_hindsight(True),
    "v2-compact": test_saved.compact,
}
CURRENT = {str(kind): kind for kind in KINDS}


class Checkpoint:
    """A file's members, with the JSON in them parsed, to be changed and written again."""

    def __init__(self, name, folder):
        self.path = folder / "damaged.npz"
        if name in OLDER:
            source, self.new_buffer = test_saved.SAVED / f"{name}.npz", OLDER[name]
        else:
            source, self.new_buffer = folder / f"{name}.npz", CURRENT[name].new
            if not source.exists():
                calls.World(CURRENT[name], None).fill().buffer.save(source)
        self.source = source
        with np.load(source) as file:
            self.arrays = dict(file)
        texts = [name for name, array in self.arrays.items() if array.dtype.kind == "S"]
        self.texts = {name: json.loads(self.arrays.pop(name).item()) for name in texts}
        self.storage = self.texts["state"]["storage"]

    def replace(self, name, array, tell_state=True):
        self.arrays[name] = array
        for owner, key in places_in(self.texts) if tell_state else ():
            if key == "$rows" and type(owner[key]) is list and owner[key][2:] == [[name]]:
                owner[key] = [array.dtype.name, list(array.shape), [name]]

    def write(self, save=np.savez):
        texts = {name: np.array(json.dumps(text).encode()) for name, text in self.texts.items()}
        save(self.path, **self.arrays, **texts)
        return self.path


def places_in(value):
    """Each container in some JSON, with each of its keys."""
    keys = value if type(value) is dict else range(len(value)) if type(value) is list else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@contextlib.contextmanager
def capped():
    def give_up(*_):
        pytest.fail("it does not end")  # No `Exception`, so nothing takes it for damage.

    limits = resource.getrlimit(resource.RLIMIT_AS)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    handler = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    resource.setrlimit(resource.RLIMIT_AS, (size + SPARE_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def use(buffer, path):
    """Make every kind of call. Values may be senseless, and a call may refuse them."""

    def read_through(view):
        buffer.view = view
        buffer.sample_batch(4)

    uses = [
        lambda: list(buffer),
        lambda: buffer.sample_batch(4),
        lambda: buffer.sample(2),
        lambda: list(buffer.epoch(5)),
        lambda: buffer.get(buffer.stored_ids()),
        buffer.describe,
        lambda: [buffer.append(row) for row in buffer[-2:]],
        lambda: buffer.update_priorities(buffer.stored_ids(), np.ones(len(buffer))),
        lambda: buffer.save(path),
        lambda: buffer.extend(buffer[:]),
        lambda: buffer.sample_batch(4),
    ]
    if isinstance(buffer, EpisodeBuffer):
        uses[6:6] = [lambda: list(buffer.episodes())]
        uses += [lambda: read_through(Sequences(3, before=2, across_episodes=True))]
    for call in uses:
        with contextlib.suppress(ValidationError), np.errstate(all="ignore"):
            call()


def refused_or_usable(checkpoint):
    buffer, path = checkpoint.new_buffer(), checkpoint.write()
    with capped():
        try:
            buffer.restore(path)
        except ValidationError:
            assert not buffer.stored_ids().stop
            return "refused"
        use(buffer, path)
        return "used"


INTEGERS = [-1, 0, 1, 2, 3, 5, 13, 255, -(2**31), 2**20, 3 * 10**7, 2**31, 2**53, 2**62, 2**63 - 1]
NUMBERS = [*INTEGERS, -(2**63), 0.5, -0.5, 1e300, 5e-324, float("inf"), float("nan")]
DTYPES = ["bool", "uint8", "int32", "int64", "uint64", "float16", "float64", ">i8", "complex64"]
VALUES = [*NUMBERS, 10**30, None, True, False, "", "object", "U9", *DTYPES, [], {}, [0], [10**9]]


def damage_text(checkpoint, choose):
    # Most places are names of settings and fields, where nearly any change is refused at once.
    state = checkpoint.texts.get("state")
    parts = [checkpoint.texts, state, checkpoint.storage, checkpoint.storage.get("fields")]
    places = places_in(choose(parts)) or places_in(checkpoint.texts)
    shallow = [(owner, key) for owner, key in places if type(owner[key]) not in (list, dict, str)]
    owner, key = choose(choose([places, shallow or places]))
    how = choose(["replace", "replace", "nudge", "borrow", "drop"])
    if how == "drop":
        del owner[key]
    elif how == "nudge" and type(owner[key]) in (int, float, bool):
        owner[key] = not owner[key] if type(owner[key]) is bool else owner[key] + choose([-1, 1])
    else:
        other, other_key = choose(places)
        owner[key] = json.loads(json.dumps(other[other_key] if how == "borrow" else choose(VALUES)))


def damage_values(checkpoint, choose):
    names = sorted(checkpoint.arrays)
    # Plain data can hold any value, so favour what refers to something.
    name = choose(choose([names, [name for name in names if not name.startswith("data/")]]))
    flat = checkpoint.arrays[name].flatten()
    if len(flat):
        at, other = choose(range(len(flat))), flat[choose(range(len(flat)))]
        value = choose([np.array(choose(NUMBERS)), np.array(other), np.add(flat[at], 1)])
        flat[choose([at, at, slice(at, None)])] = value.astype(flat.dtype)
        checkpoint.arrays[name] = flat.reshape(checkpoint.arrays[name].shape)


def damage_form(checkpoint, choose):
    array = checkpoint.arrays[name := choose(sorted(checkpoint.arrays))]
    array = np.atleast_1d(array).real
    forms = [array[1:], array[:0], array[::-1], array[..., :1], array[..., None], array.ravel()]
    forms += [array.repeat(2, 0), array.repeat(2, -1), array.sum(), np.asfortranarray(array)]
    forms += [array.astype(choose(DTYPES)), checkpoint.arrays[choose(sorted(checkpoint.arrays))]]
    checkpoint.replace(name, np.asarray(choose(forms), order="A"), choose([True, True, False]))


def damage_field(checkpoint, choose):
    """Give a field another dtype or shape, everywhere that the file states it."""
    with contextlib.suppress(LookupError, TypeError):  # Earlier damage may be in the way.
        path = choose(sorted(checkpoint.storage["fields"]) or [""])
        field, array = checkpoint.storage["fields"][path], checkpoint.arrays[f"data/{path}"]
        if choose([True, False]):
            field["dtype"] = choose(DTYPES[:-2])
            array = array.real.astype(field["dtype"])
        else:
            field["shape"] = choose([[], [0], [1], [2, 3], [2, 10**8], [4, 4], [10**9]])
            array = np.zeros(
                (len(array), *field["shape"]) if sum(field["shape"]) < 9 else 0, array.dtype
            )
        if choose([True, False]):
            checkpoint.replace(f"data/{path}", array)


DAMAGES = [damage_values, damage_text, damage_form, damage_field]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OLDER, *CURRENT])
@settings(max_examples=EXAMPLES)
@given(random=st.randoms(use_true_random=True), count=st.sampled_from([1, 1, 2, 3]))
def test_inconsistent_content_is_refused_or_can_be_used(name, folder, random, count):
    refused_or_usable(damaged(name, folder, random, count))


def damaged(name, folder, random, count):
    checkpoint = Checkpoint(name, folder)
    with np.errstate(all="ignore"):
        for _ in range(count):
            random.choice(DAMAGES)(checkpoint, random.choice)
    return checkpoint


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("name", [*OLDER, *CURRENT])
def test_a_file_that_was_only_repacked_opens(name, folder, save):
    checkpoint = Checkpoint(name, folder)
    original, repacked = checkpoint.new_buffer(), checkpoint.new_buffer()
    original.restore(checkpoint.source)
    with capped():
        repacked.restore(checkpoint.write(save))
    assert len(original) == checkpoint.storage["count"]
    assert plain(list(repacked)) == plain(list(original))
    assert plain(repacked.sample_batch(4, 0)) == plain(original.sample_batch(4, 0))


def with_last(value):
    return lambda array: np.append(array[:-1], np.full_like(array[-1:], value), 0)


@pytest.mark.parametrize(
    "name, member, change",
    [
        ("v1-frames", "links/gaps", with_last(-1)),
        ("rich-episodes", "links/streams", with_last(-1)),
        ("rich-episodes", "links/places", with_last(-1)),
        ("rich-episodes", "links/heads", with_last(-2)),
        ("v1-frames", "data/obs", lambda array: array[:, :1]),
        ("v1-replay", "data/obs.0", lambda array: array[:, :1]),
        ("dense-replay", "data/list", lambda array: array[:, :1]),
        ("dense-replay", "data/list", lambda array: array.astype(np.float32)),
        ("rich-replay", "data/bits", lambda array: array[:, :1]),
        ("v1-frames", "frames/pages", lambda array: array[:, :1]),
        ("v1-frames", "data/obs", np.asfortranarray),
        ("dense-replay", "data/list", np.asfortranarray),
        ("v1-replay", "priorities/masses", with_last(-1)),
        ("v1-hindsight", "priorities/masses", with_last(-1)),
        ("dense-replay", "priorities/values", with_last(-1)),
        ("v1-frames", "frames/numbers", with_last(3e7)),
        ("v1-compressed", "frames/numbers", with_last(3e7)),
        ("rich-episodes", "frames/obs.plain/numbers", with_last(3e7)),
        ("rich-episodes", "data/obs.plain", with_last(3e7)),
    ],
)
@pytest.mark.parametrize("tell_state", [False, True])
def test_an_impossible_member_is_refused(name, member, change, tell_state, folder):
    checkpoint = Checkpoint(name, folder)
    checkpoint.replace(member, change(checkpoint.arrays[member]), tell_state)
    assert refused_or_usable(checkpoint) == "refused"


@pytest.mark.parametrize("part", ["sampler", "view", "rng", "settings"])
@pytest.mark.parametrize("value", [1, {}])
@pytest.mark.parametrize("name", ["v1-frames", "dense-episodes"])
def test_a_senseless_part_of_the_state_is_refused(name, value, part, folder):
    checkpoint = Checkpoint(name, folder)
    checkpoint.texts["state"][part] = value
    assert refused_or_usable(checkpoint) == "refused"


def test_a_row_too_large_to_decode_is_refused(folder):
    checkpoint = Checkpoint("rich-replay", folder)
    checkpoint.storage["fields"]["bits"]["shape"] = [10**9]
    assert refused_or_usable(checkpoint) == "refused"


@pytest.mark.parametrize("count", [13, 10**9])
@pytest.mark.parametrize("name", ["v1-replay", "v1-frames", *CURRENT])
def test_a_count_above_the_capacity_is_refused(name, count, folder):
    checkpoint = Checkpoint(name, folder)
    checkpoint.storage.update(count=count, next_id=count)
    assert refused_or_usable(checkpoint) == "refused"
