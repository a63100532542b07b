import collections
import dataclasses
import gc
import itertools
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from rlparts import EpisodeBuffer, ReplayBuffer, Step, ValidationError
from tests.helpers import assert_same, filled, plain, snapshot
from tests.replay.test_subclassing import Counting


def refused(buffer, call, *args, match):
    before = snapshot(buffer)
    with pytest.raises(ValidationError, match=match):
        call(*args)
    assert snapshot(buffer) == before


def test_an_int_field_widens_for_a_fraction():
    assert list(filled(ReplayBuffer(4), [{"r": 0}, {"r": 0.75}])) == [{"r": 0}, {"r": 0.75}]


def test_a_field_widens_only_when_a_value_needs_it():
    buffer = filled(ReplayBuffer(4), [np.float32(1), 0.5, 3])
    assert buffer.get([0]).dtype == np.float32
    buffer.append(0.1)
    assert list(buffer) == [1, 0.5, 3, 0.1]


@pytest.mark.parametrize(("first", "second"), [(2**53 + 1, 0.5), (0.5, 2**53 + 1), (-1, 2**63 + 1)])
def test_values_that_no_dtype_holds_together_are_refused(first, second):
    buffer = filled(ReplayBuffer(4), [first])
    refused(buffer, buffer.append, second, match="one dtype holds exactly")


def test_large_integers_find_the_dtype_that_holds_them():
    assert list(filled(ReplayBuffer(4), [1, 2**64 - 1])) == [1, 2**64 - 1]
    assert list(filled(ReplayBuffer(4), [1.0, 2**63 - 1])) == [1, 2**63 - 1]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(np.uint8, 300), (np.uint8, -1), (int, 0.75), (int, np.nan), (bool, 2), (np.float32, 1e39)],
)
def test_a_pinned_field_refuses_what_it_cannot_hold(dtype, value):
    buffer = ReplayBuffer(2, spec={"x": dtype})
    for _ in range(2):  # As the first transition, and as a later one.
        refused(buffer, buffer.append, {"x": value}, match="x: .*pinned")
        refused(buffer, buffer.append_batch, {"x": np.array([1, value])}, match="at index 1")
        buffer.append({"x": 1})


def test_a_pinned_float_rounds():
    buffer = filled(ReplayBuffer(4, spec={1: np.float32}), [(0, 0.1), (0, np.inf), (0, 1e-60)])
    assert buffer.get([0, 1, 2])[1].tolist() == [np.float32(0.1), np.inf, 0]


@pytest.mark.parametrize(
    "spec", [{"obs.a": "f2"}, {("obs", "a"): "f2"}, {"obs": {"a": "f2"}}, {"obs": "f2"}]
)
def test_spec_paths(spec):
    data = filled(ReplayBuffer(1, spec=spec), [{"obs": {"a": 1}, "obs2": 1}]).get([0])
    assert (data["obs"]["a"].dtype, data["obs2"].dtype) == (np.float16, np.int64)


def test_bad_specs():
    for spec in ({"x": "nonsense"}, {"x": None}, {"x": complex}, ["x"]):
        with pytest.raises(ValidationError, match="spec"):
            ReplayBuffer(1, spec=spec)
    buffer = ReplayBuffer(1, spec={"rewrad": float})
    refused(buffer, buffer.append, {"reward": 1}, match="rewrad")


@pytest.mark.slow
@given(
    hnp.from_dtype(np.dtype(float))
    | st.floats(width=32)
    | st.floats(width=16)
    | st.integers(-(2**65), 2**65)
    | st.integers(-2100, 2100)
    | st.booleans()
)
def test_the_fast_path_agrees_with_the_general_one(value):
    for dtype, pinned in itertools.product(map(np.dtype, "?bBqQefd"), (False, True)):
        quick, general = (ReplayBuffer(2, spec={"": dtype} if pinned else None) for _ in "ab")
        outcomes = []
        for buffer, add in ((quick, quick.append), (general, lambda v: general.extend([v]))):  # noqa: B023
            buffer.extend([dtype.type(0), False]) if pinned else filled(
                buffer, [dtype.type(0), False]
            )
            try:
                add(value)
            except ValidationError:
                outcomes.append(None)
            else:
                outcomes.append((plain(buffer[-1]), buffer.get([2]).dtype))
                assert (pinned and dtype.kind == "f") or plain(buffer[-1]) == plain(value)
        assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    ("bad", "match"),
    [
        (
            {"obs": {"pixels": np.ones(1)}, "r": 0.5},
            r"obs.pixels: expected shape \(3,\), got shape \(1,\)",
        ),
        ({"obs": {"pixels": np.ones((3, 1))}, "r": 0.5}, "obs.pixels: expected shape"),
        ({"obs": {"pixels": 1.0}, "r": 0.5}, "obs.pixels: expected shape"),
        ({"obs": {"pixels": np.full(3, 0.1)}}, "r: expected this field"),
        ({"obs": {"pixels": np.ones(3)}, "rr": 1}, "r: expected this field"),
        ({"obs": {"pixels": np.ones(3)}, "r": 1, "x": 1}, "x: expected no such field"),
        ({"obs": {"pixels": np.full(3, 0.1)}, "r": None}, "r: .*pin it to object"),
        ({"obs": {"pixels": np.ones(3)}, "r": "1"}, "r: expected real numbers"),
        ({"obs": np.ones(3), "r": 1}, "obs: expected a dict"),
        ((1, 2), "transition: expected a dict"),
    ],
)
def test_a_bad_row_leaves_a_full_buffer_intact(bad, match):
    good = {"obs": {"pixels": np.zeros(3, np.float32)}, "r": 0}
    buffer = filled(ReplayBuffer(2), [good, good])
    refused(buffer, buffer.append, bad, match=match)
    refused(buffer, buffer.extend, [good, bad], match="row 1")


def test_batches_must_agree_on_their_length():
    buffer = ReplayBuffer(9)
    for _ in range(2):
        refused(buffer, buffer.append_batch, (np.ones(2), np.ones(1)), match="1: expected")
        refused(
            buffer, buffer.append_batch, (np.ones(2), np.ones((2, 1)), 1.0), match="2: expected"
        )
        refused(buffer, buffer.append_batch, (1.0, np.ones(2)), match="0: .*one entry a row")
        buffer.append((1.0, 1.0))
    refused(buffer, buffer.append_batch, (np.ones(2), np.ones((2, 1))), match="1: expected shape")


def test_empty_input_stores_nothing():
    buffer = ReplayBuffer(2)
    for _ in range(2):
        assert buffer.extend([]).tolist() == buffer.append_batch({"x": []}).tolist() == []
        buffer.append({"x": 1})
    assert list(buffer) == [{"x": 1}] * 2


def test_extend_refuses_a_single_transition():
    buffer = ReplayBuffer(2)
    for one in ({"x": 1}, "text", 3):
        refused(buffer, buffer.extend, one, match="transitions")


def test_inputs_are_copied_and_outputs_are_the_callers():
    array, numbers, moves = np.zeros(2), [1, 2], [[4]]
    buffer = filled(ReplayBuffer(1, spec={2: object}), [(array, numbers, moves)])
    array[0], numbers[0], moves[0][0] = 9, 9, 9
    for row in (buffer[0], buffer.sample(1)[0], [part[0] for part in buffer.get([0])]):
        row[0][0], row[1][0], row[2][0][0] = 8, 8, 8
    assert_same(buffer[0], ([0, 0], [1, 2], [[4]]))


def test_extend_copes_with_a_generator_that_reuses_its_array():
    def rows(array):
        for array[0] in range(3):
            yield {"x": array}

    buffer = ReplayBuffer(3)
    buffer.extend(rows(np.zeros(1)))
    assert buffer.get([0, 1, 2])["x"].tolist() == [[0], [1], [2]]


def test_a_kept_batch_never_changes():
    buffer = filled(ReplayBuffer(3, seed=0), [(np.full(2, k), k) for k in range(3)])
    kept = buffer.sample_batch(2)
    before = plain(kept)
    buffer.extend([(np.full(2, k), k) for k in range(3, 9)])
    buffer.sample_batch(2).weights.fill(7)
    assert plain(kept) == before and buffer.sample_batch(2).weights.tolist() == [1, 1]
    for array in (*kept.data, kept.ids, kept.weights):
        assert array.flags.writeable and array.flags.c_contiguous
    assert (kept.ids.dtype, kept.weights.dtype) == (np.int64, np.float32)


def test_a_vector_and_a_scalar_are_one_transition():
    assert len(filled(ReplayBuffer(9), [(np.zeros(3), 1.0)])) == 1


@pytest.mark.parametrize("value", [[1, 2], [1, [2]], [1, np.array([2])], ([1], 2)])
def test_a_list_in_an_object_field_shares_nothing_that_can_change(value):
    buffer = filled(ReplayBuffer(1, spec={"x": object}), [{"x": value}])
    all_three = [value, buffer[0]["x"], buffer[0]["x"]]
    for copies in [all_three, *zip(*all_three, strict=True)]:
        assert type(copies[0]) is int or len(set(map(id, copies))) == 3


def test_ragged_moves_in_an_object_field():
    rows = [{"moves": moves} for moves in ([4], [1, 7, 9], [])]
    assert list(filled(ReplayBuffer(3, spec={"moves": object}), rows)) == rows
    buffer = filled(ReplayBuffer(3), rows[:1])
    refused(buffer, buffer.append, rows[1], match="pin it to object")


def test_a_sometimes_none_field_is_refused_in_either_order():
    for first, second in itertools.permutations([None, np.ones(2)]):
        buffer = filled(ReplayBuffer(3), [{"x": first}])
        refused(buffer, buffer.append, {"x": second}, match="pin it to object")


def test_text_is_never_cut_short():
    buffer = filled(ReplayBuffer(9), [("a",), ("a longer one",), (None,)])
    buffer.append_batch((np.array(["b", "cd"]),))
    assert list(buffer) == [("a",), ("a longer one",), (None,), ("b",), ("cd",)]
    refused(buffer, buffer.append_batch, ("ab",), match="one entry a row")
    refused(buffer, buffer.append, (threading.Lock(),), match="can be copied")


def test_python_numbers_come_back_as_python_numbers():
    buffer = filled(ReplayBuffer(2), [(np.int64(1), 1.5, True, [1]), (2, 2.5, False, [2])])
    assert [type(value) for value in buffer[1]] == [int, float, bool, list]


def test_containers_are_rebuilt_without_their_init():
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        reward: float

        def __post_init__(self):
            object.__setattr__(self, "reward", float(self.reward) * 2)

    buffer = filled(ReplayBuffer(2), [Scaled(1), Scaled(2)])
    assert list(buffer) == [Scaled(1), Scaled(2)] and buffer.get([0, 1]).reward.tolist() == [2, 4]


def test_a_dataclass_field_that_was_never_set_is_named():
    @dataclasses.dataclass
    class Late:
        value: float = dataclasses.field(init=False)

    buffer = ReplayBuffer(2)
    refused(buffer, buffer.append, Late(), match="Late: .*value")


def test_key_order_and_kind_of_dict_are_irrelevant():
    rows = [{"a": 1, "b": 2}, {"b": 4, "a": 3}, collections.OrderedDict(b=6, a=5)]
    buffer = filled(ReplayBuffer(3), rows)
    assert list(buffer) == rows
    refused(buffer, buffer.append, collections.defaultdict(int, a=1, c=2), match="b: expected")


def test_named_tuples_with_other_fields_are_refused():
    buffer = filled(ReplayBuffer(3), [collections.namedtuple("T", "a b")(1, 2)])
    refused(buffer, buffer.append, collections.namedtuple("T", "b a")(1, 2), match="expected a T")
    refused(buffer, buffer.append, (1, 2), match="expected a T")


def test_limits_on_structure():
    cycle, deep, wide = {}, 1, 1
    cycle["x"] = cycle
    numbers = []
    numbers += [numbers, numbers]
    for _ in range(30):
        deep, wide = {"x": deep}, (wide, wide)
    buffer = ReplayBuffer(1)
    for bad in (cycle, {"x": numbers}, [[[deep]]]):
        refused(buffer, buffer.append, bad, match="depth of at most 32")
    refused(buffer, buffer.append, wide, match="at most 4096 fields")
    refused(buffer, buffer.append, {}, match="at least one field")
    refused(buffer, buffer.append, {"a.b": 1, "a": {"b": 2}}, match="a.b: expected one field")
    assert filled(buffer, [[[deep]]])[0] == [[deep]]


@pytest.mark.parametrize("capacity", [10**13, 2**62])
def test_a_capacity_that_cannot_be_allocated_names_the_bytes(capacity):
    buffer = ReplayBuffer(capacity)
    refused(buffer, buffer.append, (np.zeros(100), "a"), match=f"needs {capacity * 808} bytes")


def test_nbytes_is_the_payload():
    assert filled(ReplayBuffer(1000), [(np.zeros(4, np.float32), True)]).nbytes == 17_000


def test_sequence_behaviour():
    buffer = filled(ReplayBuffer(2000), range(2500))
    expected = list(range(500, 2500))
    assert list(buffer) == expected and buffer[-1] == 2499 and buffer[np.int8(1)] == 501
    assert buffer[::-300] == expected[::-300] and 700 in buffer
    assert "2000 of 2000" in repr(buffer)
    for index in (2000, -2001):
        with pytest.raises(IndexError):
            buffer[index]
    buffer.clear()
    assert not buffer and buffer[:] == [] and buffer.append(7) == 2500 and list(buffer) == [7]


def test_get_refuses_ids_that_are_not_stored():
    buffer = filled(ReplayBuffer(2), range(3))
    assert buffer.get([2, 1, 2]).tolist() == [2, 1, 2] and buffer.get([]).shape == (0,)
    for ids, match in (([0], "still stored"), ([3], "issued"), ([-1], "issued")):
        refused(buffer, buffer.get, ids, match=match)


def test_update_writes_named_fields_of_stored_rows():
    buffer = filled(ReplayBuffer(2), [{"x": k, "e": {"v": 0, "w": 0}} for k in range(3)])
    assert buffer.update([0, 2, 2], {"e": {"v": [9, 1, 0.5]}}) == 2
    assert buffer.update([1], {"e.w": np.array([3])}) == 1
    assert list(buffer) == [{"x": 1, "e": {"v": 0, "w": 3}}, {"x": 2, "e": {"v": 0.5, "w": 0}}]
    refused(buffer, buffer.update, [1], {"x": [0.5], "y": [1]}, match="paths among")
    refused(buffer, buffer.update, [1, 2], {"x": [0.5, 1], "e.v": [1]}, match="e.v: expected shape")
    refused(buffer, buffer.update, [3], {"x": [1]}, match="issued")


def test_torch_and_jax_values():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    tensor = torch.tensor([0.5, 2], requires_grad=True) * 1
    rows = [{"x": x} for x in (tensor, tensor.bfloat16(), jnp.array([0.5, 2], jnp.bfloat16))]
    for order in itertools.permutations(rows):
        buffer = filled(ReplayBuffer(9), order)
        buffer.extend(order)
        buffer.extend(iter(order))
        assert buffer.get(range(9))["x"].tolist() == [[0.5, 2]] * 9


def test_a_sampled_row_is_never_half_written():
    buffer = filled(ReplayBuffer(4), [(np.zeros(999), [0] * 9)] * 4)
    writer = threading.Thread(
        target=filled, args=(buffer, ((np.full(999, k), [k] * 9) for k in range(3000)))
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    writer.start()
    while writer.is_alive():
        first, second = buffer.sample_batch(4).data
        assert (first == second[:, :1]).all()
    sys.setswitchinterval(interval)
    assert buffer[-1][1][0] == 2999


def test_columns_are_freed_without_the_cycle_collector():
    gc.disable()
    try:
        buffer = filled(ReplayBuffer(4), [0])
        narrow = weakref.ref(buffer._contents_.storage.layout.cells[""].array)
        buffer.append(0.5)
        wide = weakref.ref(buffer._contents_.storage.layout.cells[""].array)
        del buffer
        assert narrow() is None and wide() is None
    finally:
        gc.enable()


def test_a_number_is_not_broadcast_over_a_batch():
    buffer = filled(ReplayBuffer(9), [(1.0, 1.0)])
    refused(buffer, buffer.append_batch, (np.ones(2), 1.0), match=r"1: expected shape \(2,\)")


def test_unsigned_hashes_go_in_together():
    buffer = ReplayBuffer(9)
    buffer.extend([2**63 + 1, 5])
    assert list(buffer) == [2**63 + 1, 5]
    buffer = ReplayBuffer(9)
    buffer.extend([-1.0, 2**60 + 1])
    assert list(buffer) == [-1, 2**60 + 1]


def test_an_error_in_rounding_leaves_no_half_written_row():
    buffer = filled(ReplayBuffer(1, spec={1: np.float32}), [(1, np.ones(2))])
    refused(buffer, buffer.append, (2, np.array([1e39, 5])), match="pinned")
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        buffer.append((2, np.array([1e-60, 5])))
    assert plain(buffer[0]) == plain((1, [1, 1]))


class Labelled:
    """Like a pandas frame: an array to NumPy, but indexed and iterated by label."""

    shape = (3, 2)

    def __array__(self, dtype=None, copy=None):
        return np.arange(6).reshape(3, 2)

    def __getitem__(self, label):
        return {0: "first", 1: "second"}[label]


def test_labelled_tables_are_read_by_row():
    for buffer in (ReplayBuffer(9), Counting(9)):
        buffer.append_batch({"x": Labelled()})
        assert_same(list(buffer), [{"x": [0, 1]}, {"x": [2, 3]}, {"x": [4, 5]}])


@pytest.mark.parametrize("kind", [ReplayBuffer, Counting])
def test_other_threads_go_on_while_extend_waits_for_its_iterator(kind):
    def rows():
        yield {"a": 1, "b": 2}
        other = threading.Thread(target=buffer.append, args=({"b": 4, "a": 3},))
        other.start()
        other.join(20)
        assert not other.is_alive()

    buffer = kind(9)
    buffer.extend(rows())
    assert sorted((row["a"], row["b"]) for row in buffer) == [(1, 2), (3, 4)]


def test_short_lists_are_checked_like_arrays():
    buffer = filled(ReplayBuffer(2), [{"x": [0.5, 1.5]}] * 2)
    for bad in ([0.5], [0.5, "1"], [0.5, None], [0.5, 2**53 + 1], [[0.5], [1.5]]):
        refused(buffer, buffer.append, {"x": bad}, match="x: expected")


def test_a_dataclass_that_is_also_a_mapping_comes_back_as_its_class(tmp_path):
    chex = pytest.importorskip("chex")

    @chex.dataclass(frozen=True)
    class Transition:
        obs: object
        reward: float

    buffer, restored = ReplayBuffer(9), ReplayBuffer(9)
    buffer.append(Transition(obs=Transition(obs=1, reward=2.0), reward=0.5))
    buffer.append_batch(buffer.get([0]))
    buffer.update([1], {"reward": [7]})
    buffer.save(tmp_path / "b")
    restored.restore(tmp_path / "b")
    for each in (buffer, restored):
        data = each.get([0, 1])
        assert type(data) is type(data.obs) is type(each[0]) is Transition
        assert data.reward.tolist() == [0.5, 7] and data.obs.obs.tolist() == [1, 1]

    dicts = filled(ReplayBuffer(9), [{"obs": 1, "reward": 0.5}, Transition(obs=2, reward=1.5)])
    assert dicts[1] == {"obs": 2, "reward": 1.5}


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
@pytest.mark.parametrize("write", ["append", "extend", "append_batch", "update"])
def test_one_float_frame_does_not_widen_a_large_field(kind, write):
    """The 350 MB are only reserved. As float64 they would be 2.8 GB."""
    buffer, frame = kind(50_000), np.ones((84, 84), np.uint8)
    buffer.append(Step(0, 0, 0, 1, False, False, {"frame": frame}))
    stray = Step(1, 0, 0, 2, False, False, {"frame": frame / 3})
    batch = Step([1], [0], [0], [2], [False], [False], {"frame": [frame / 3]})
    arguments = {
        "append": [stray],
        "extend": [[stray]],
        "append_batch": [batch],
        "update": [[0], {"extras": batch.extras}],
    }
    with pytest.raises(ValidationError, match=r"extras\.frame.*`spec`"):
        getattr(buffer, write)(*arguments[write])
    assert len(buffer) == 1
    assert buffer[0].extras["frame"].dtype == np.uint8


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_extend_refuses_a_data_frame_whose_iteration_would_give_its_labels(kind):
    pandas = pytest.importorskip("pandas")
    with pytest.raises(ValidationError, match="append_batch"):
        kind(4).extend(pandas.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}))


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_a_pandas_row_is_refused_and_its_dict_is_stored_by_label(kind):
    pandas, buffer = pytest.importorskip("pandas"), kind(4)

    def append(row):
        buffer.append(Step(0, 0, 0, 1, False, False, row) if kind is EpisodeBuffer else row)

    rows = pandas.Series({"a": 1.0, "b": 2.0}), pandas.Series({"b": 4.0, "a": 3.0})
    refused(buffer, append, rows[0], match="Series with the labels")
    for row in rows:
        append(dict(row))
        buffer = pickle.loads(pickle.dumps(buffer))
    stored = [row.extras if kind is EpisodeBuffer else row for row in buffer]
    assert stored == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint64])
def test_an_int64_goes_into_another_integer_dtype_only_if_that_holds_it(dtype):
    buffer, limits = ReplayBuffer(20, spec={"a": dtype}), np.iinfo(dtype)
    buffer.append({"a": dtype(0)})
    for value in (-(2**63), -129, -128, -1, 127, 128, 255, 256, 2**31, 2**63 - 1):
        for append, field in ((buffer.append, np.int64(value)), (buffer.append_batch, [value])):
            if limits.min <= value <= limits.max:
                append({"a": field})
                assert buffer[-1]["a"] == value
            else:
                with pytest.raises(ValidationError, match="pinned"):
                    append({"a": field})
