"""`Bits`, `Sparse`, `Compressed` and users' columns. The state machines do the rest."""

import itertools
import mmap
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlparts import Bits, Column, Compressed, ReplayBuffer, Sparse, ValidationError
from tests.helpers import filled, snapshot
from tests.replay.documented import AsBytes

DTYPES = [bool, np.int8, np.uint16, np.int64, np.uint64, np.float16, np.float32, np.float64]
SHAPES = [(), (0,), (1,), (7,), (3, 0, 2), (2, 128), (257,), (65_537,)]
pooled = pytest.mark.parametrize("column", [Sparse(), Compressed()], ids=repr)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@settings(max_examples=120)
@given(
    st.sampled_from([Bits(), Sparse(), Compressed()]),
    st.sampled_from(DTYPES),
    st.sampled_from(SHAPES),
    st.sampled_from([np.ascontiguousarray, np.asfortranarray, lambda x: x.repeat(2, -1)[..., ::2]]),
)
def test_any_bits_come_back_in_the_dtype_that_came_in(column, dtype, shape, arrange):
    """That includes the payload of a NaN, and the last place of a row, at each width of place."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    rows = np.zeros((4, *shape), dtype)
    if column == Bits() or dtype.kind == "b":
        rows[1], rows[2] = 1, rng.integers(2, size=shape)
    else:
        rows[1:3] = np.frombuffer(rng.bytes(rows[1:3].nbytes), dtype).reshape(2, *shape)
    rows[3:].reshape(-1)[-1:] = 1
    buffer, given_rows = ReplayBuffer(8, spec={"x": column}), arrange(rows)
    filled(buffer, [{"x": row} for row in given_rows]).append_batch({"x": given_rows})
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert_identical(each.get(range(8))["x"], np.concatenate([rows, rows]))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [*itertools.product([bool, np.uint8, np.float32], [2, -1, 0.5, np.nan, 256]), (float, -0.0)],
)
def test_bits_refuses_anything_but_0_and_1(dtype, value):
    buffer = filled(ReplayBuffer(2, spec={"mask": Bits()}), [{"mask": np.ones(2, dtype)}] * 2)
    before, bad = snapshot(buffer), np.array([1, value])
    calls = [
        lambda: buffer.append({"mask": bad}),
        lambda: buffer.extend([{"mask": np.ones(2)}, {"mask": bad}]),
        lambda: buffer.append_batch({"mask": np.stack([np.ones(2), bad])}),
        lambda: buffer.append_batch({"mask": np.stack([bad, *np.ones((5, 2))])}),
        lambda: buffer.update([0], {"mask": [bad]}),
    ]
    for call in calls:
        with pytest.raises(ValidationError, match=r"mask.*0 and 1"):
            call()
        assert snapshot(buffer) == before


def test_a_dtype_pins_a_sparse_field():
    buffer = filled(ReplayBuffer(2, spec={"": Sparse(np.float16)}), [np.array([0, 0.1, 1e-30])])
    assert_identical(buffer[0], np.float16([0, 0.1, 0]))
    with pytest.raises(ValidationError, match="float16"):
        buffer.append(np.array([0, 0, 1e30]))
    with pytest.raises(ValidationError, match="dtype"):
        Sparse(object)


@pytest.mark.parametrize("column", [Bits(), Sparse(), Compressed(), AsBytes()])
def test_a_numeric_column_refuses_text(column):
    buffer = ReplayBuffer(2, spec={"note": column})
    with pytest.raises(ValidationError, match="note"):
        buffer.append({"note": "text"})
    assert buffer.append({"note": 1}) == 0


@pytest.mark.parametrize("column", [Bits, Sparse, AsBytes, "sparse"])
def test_spec_takes_an_instance(column):
    with pytest.raises(ValidationError, match="Column"):
        ReplayBuffer(2, spec={"x": column})


@pytest.mark.parametrize("column", [Bits(), Sparse(), Compressed()], ids=repr)
def test_compact_fields_are_compact_in_memory_in_files_and_in_pickles(column, tmp_path):
    rows = (np.random.default_rng(0).random((200, 4000)) < 0.005).astype(np.float32)
    buffer = ReplayBuffer(200, spec={"x": column})
    buffer.append_batch({"x": rows})
    buffer.save(path := tmp_path / "buffer.npz")
    assert max(buffer.nbytes, path.stat().st_size, len(pickle.dumps(buffer))) < rows.nbytes / 25


@pooled
def test_a_refused_write_that_would_widen_a_pooled_field_loses_no_row(column):
    rows = np.random.default_rng(0).integers(1, 100, (1500, 20))
    buffer, flags = ReplayBuffer(1500, spec={"a": column, "b": Bits()}), np.ones((1500, 2))
    buffer.append_batch({"a": rows[:999], "b": flags[:999]})
    with pytest.raises(ValidationError, match="b"):
        buffer.append({"a": np.full(20, 0.5), "b": np.full(2, 2)})
    buffer.append_batch({"a": rows[999:], "b": flags[999:]})
    assert_identical(buffer.get(range(1500))["a"], rows)


@pytest.mark.slow
@pooled
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_pool_stays_flat_over_ten_laps_with_write_back(column, on_disk, tmp_path):
    rng, capacity, size = np.random.default_rng(0), 1000, 20
    options = {"spec": {"policy": column}, "scratch_dir": tmp_path if on_disk else None}
    buffer, expected = ReplayBuffer(capacity, **options), np.zeros((capacity, 100), np.float32)

    def policies():
        return rng.random((size, 100), np.float32) * (
            rng.random((size, 100)) < rng.random((size, 1))
        )

    peaks = np.zeros(10)
    for lap in np.arange(10).repeat(capacity // size):
        ids = buffer.append_batch({"policy": (rows := policies())})
        expected[ids % capacity] = rows
        ids = buffer.sample_batch(size, rng).ids
        buffer.update(ids, {"policy": (rows := policies())})
        expected[ids % capacity] = rows
        peaks[lap] = max(peaks[lap], buffer._contents_.storage.layout.arena.used)
    ids = np.array(buffer.stored_ids())
    assert_identical(buffer.get(ids)["policy"], expected[ids % capacity])
    assert peaks[5:].max() < 1.05 * peaks[1:5].max()
    assert peaks.max() < 1.25 * sum(map(len, column.encode(expected)))


@pooled
def test_write_back_alone_does_not_grow_the_pool(column):
    rng, buffer = np.random.default_rng(0), ReplayBuffer(200, spec={"x": column})
    buffer.append_batch({"x": rng.random((200, 100))})
    full = buffer._contents_.storage.layout.arena.used
    for _ in range(400):
        buffer.update(rng.integers(200, size=5), {"x": rng.random((5, 100))})
    assert buffer._contents_.storage.layout.arena.used < 1.25 * full


class Scaled(Column):
    def __init__(self, scale):
        self.scale = scale

    def encode(self, values):
        return values / self.scale

    def decode(self, stored, shape, dtype):
        return stored * self.scale


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (Sparse(), None),
        (None, Bits()),
        (Sparse(), Compressed()),
        (Sparse(np.float32), Sparse(np.float64)),
        (AsBytes(), np.float32),
        (Scaled(2), Scaled(4)),
        (Scaled(np.float32(2)), Scaled(np.float32(4))),
        (Scaled(np.array([2, 2])), Scaled(np.array([2, 4]))),
    ],
)
def test_restore_needs_the_same_column(saved, other, tmp_path):
    def make(column):
        return ReplayBuffer(2, spec={} if column is None else {"x": column})

    filled(make(saved), [{"x": np.float32([0, 1])}]).save(path := tmp_path / "buffer.npz")
    with pytest.raises(ValidationError, match="spec"):
        make(other).restore(path)
    (same := make(saved)).restore(path)
    assert same[0]["x"].tolist() == [0, 1]


def test_the_documented_column_rounds_and_refuses():
    buffer = filled(ReplayBuffer(100, spec={"x": AsBytes()}), [{"x": [0.0, 0.5, 1.0]}])
    assert_identical(buffer.get([0])["x"], np.float32([[0, 128, 255]]) / 255)
    with pytest.raises(ValidationError, match="x: expected values from 0 to 1"):
        buffer.append({"x": [0, 0, 1.5]})
    assert len(buffer) == 1 and buffer.nbytes == 300


class Faulty(Column):
    """Keeps values as an array or as bytes, and passes its results through `faults`."""

    def __init__(self, as_bytes):
        self.as_bytes, self.faults = as_bytes, {}

    def encode(self, values):
        encoded = [row.tobytes() for row in values] if self.as_bytes else values.copy()
        return self.faults.get("encode", lambda result: result)(encoded)

    def decode(self, stored, shape, dtype):
        if self.as_bytes:
            stored = np.frombuffer(b"".join(stored), dtype).reshape(-1, *shape)
        return self.faults.get("decode", lambda result: result)(stored)


def faulty(as_bytes, rows=3):
    buffer = ReplayBuffer(3, spec={"x": (column := Faulty(as_bytes))}, seed=0)
    return filled(buffer, [{"a": k, "x": np.full(2, k + 0.5)} for k in range(rows)]), column


BAD_ENCODINGS = {
    "nothing": lambda rows: None,
    "no rows": lambda rows: rows[:0],
    "text": lambda rows: ["text"] * len(rows),
    "objects": lambda rows: np.full((len(rows), 2), None),
    "bytes for all rows at once": lambda rows: b"12345678",
}
CHANGED_ENCODINGS = {
    "another shape": lambda rows: np.ones((len(rows), 1)),
    "another dtype": lambda rows: np.ones((len(rows), 2), np.int8),
    "the other form": lambda rows: (
        np.ones((len(rows), 2)) if type(rows) is list else [b"1"] * len(rows)
    ),
}


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize(
    ("fault", "rows"),
    [(fault, 0) for fault in BAD_ENCODINGS]
    + [(fault, 3) for fault in BAD_ENCODINGS | CHANGED_ENCODINGS],
)
def test_an_encode_that_gives_the_wrong_thing_changes_nothing(fault, rows, as_bytes):
    buffer, column = faulty(as_bytes, rows)
    before, column.faults["encode"] = snapshot(buffer), (BAD_ENCODINGS | CHANGED_ENCODINGS)[fault]
    calls = [
        lambda: buffer.append({"a": 9, "x": np.ones(2)}),
        lambda: buffer.append_batch({"a": np.full(2, 9), "x": np.ones((2, 2))}),
        lambda: buffer.update([0, 1], {"a": [9, 9], "x": np.ones((2, 2))}),
    ]
    for call in calls[: 3 if rows else 2]:
        with pytest.raises(ValidationError, match=r"x.*Faulty.encode"):
            call()
        assert snapshot(buffer) == before


@pytest.mark.parametrize(
    "fault",
    [lambda rows: None, lambda rows: rows[:1], np.ravel, lambda rows: 1 / 0],
    ids=["nothing", "too few", "flat", "an error"],
)
def test_a_decode_that_gives_the_wrong_thing_changes_nothing(fault):
    buffer, column = faulty(as_bytes=False)
    before, column.faults["decode"] = (snapshot(buffer), buffer.stats()), fault
    for call in (buffer.sample, buffer.sample_batch, lambda size: buffer.get(range(size))):
        with pytest.raises(ValidationError, match="x"):
            call(2)
    column.faults.clear()
    assert (snapshot(buffer), buffer.stats()) == before


def test_a_batch_is_the_callers_own_whatever_decode_gives():
    buffer, _ = faulty(as_bytes=True)  # Its arrays are read-only.
    buffer.get([0, 1])["x"][:] = 0
    assert buffer.get([0, 1])["x"].tolist() == [[0.5, 0.5], [1.5, 1.5]]


def test_a_column_without_its_methods_says_so():
    buffer = ReplayBuffer(2, spec={"x": Column()})
    with pytest.raises(NotImplementedError):
        buffer.append({"x": 1})
    assert buffer.stored_ids() == range(0)


class Fragile(Column):
    def encode(self, values):
        if (values < 0).any():
            raise RuntimeError("out of order")
        return values

    def decode(self, stored, shape, dtype):
        return stored


@pytest.mark.parametrize("write", ["append", "extend", "append_batch", "update"])
def test_any_error_of_a_column_takes_back_the_widening_of_the_others(write):
    buffer = filled(ReplayBuffer(4, spec={"x": Fragile()}), [{"x": 1, "y": 1}])
    before, row, batch = snapshot(buffer), {"x": -1, "y": 0.5}, {"x": [-1], "y": [0.5]}
    arguments = {
        "append": [row],
        "extend": [[row]],
        "append_batch": [batch],
        "update": [[0], batch],
    }
    with pytest.raises(RuntimeError, match="out of order"):
        getattr(buffer, write)(*arguments[write])
    assert snapshot(buffer) == before and type(buffer[0]["y"]) is int


def test_a_pool_grows_where_a_mapping_cannot_be_resized(monkeypatch):
    class Fixed(mmap.mmap):
        @property
        def resize(self):
            raise AttributeError("resize")

    monkeypatch.setattr(mmap, "mmap", Fixed)
    rows = np.random.default_rng(0).random((50, 300))
    buffer = filled(ReplayBuffer(50, spec={"": Sparse()}), rows)
    np.testing.assert_array_equal(buffer.get(range(50)), rows)


def test_a_batch_too_large_to_decode_blames_its_size():
    class Huge(Bits):
        def decode(self, stored, shape, dtype):
            raise MemoryError

    buffer = ReplayBuffer(4, spec={"mask": Huge()})
    buffer.append({"mask": np.ones(3, bool)})
    with pytest.raises(ValidationError, match="batch_size: expected a batch that fits in memory"):
        buffer.sample_batch(1)
