"""`Mixture` against plain lists of the rows that each buffer holds."""

import copy
import pickle
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlparts import (
    Bits,
    EpisodeBuffer,
    Frames,
    Mixture,
    Prioritized,
    ReplayBuffer,
    Sampler,
    Sequences,
    Sparse,
    Uniform,
    ValidationError,
)
from tests.helpers import assert_same


def holding(values, capacity=1000, **options):
    buffer = ReplayBuffer(capacity, **options)
    buffer.append_batch({"x": np.array(values)})
    return buffer


def prioritized():
    return Prioritized(alpha=1, beta=1, epsilon=0)


SOURCES = st.lists(
    st.tuples(st.integers(1, 12), st.integers(0, 7), st.booleans()), min_size=1, max_size=4
)


@given(SOURCES.filter(lambda s: any(share for _, share, _ in s)), st.integers(1, 30), st.data())
def test_draws_and_updates_match_the_oracle(sources, size, data):
    buffers, oracle = [], {}  # By tag: the value and the priority, if the row is still stored.
    for index, (rows, _, has_priorities) in enumerate(sources):
        sampler = prioritized() if has_priorities else Uniform(replace=True)
        buffers.append(ReplayBuffer(8, sampler=sampler))
        buffers[-1].extend({"tag": 100 * index + id_, "x": 0.0} for id_ in range(rows))
        oracle |= {100 * index + id_: [0.0, 1.0] for id_ in range(max(0, rows - 8), rows)}
    shares = [share for _, share, _ in sources]
    mixture = Mixture(buffers, shares, seed=data.draw(st.integers(0, 99)))

    batch, ids, weights = mixture.sample_batch(size)
    tags = batch["tag"].tolist()
    assert len(tags) == size and set(tags) <= set(oracle) and (weights == 1).all()
    assert (ids.dtype, weights.dtype) == (np.int64, np.float32)
    assert ids.tolist() == [tag % 100 * len(buffers) + tag // 100 for tag in tags]
    counts = Counter(tag // 100 for tag in tags)
    for index, share in enumerate(shares):
        assert abs(counts[index] - Fraction(share * size, sum(shares))) < 1

    for index, buffer in enumerate(buffers):  # Some of the drawn rows are dropped.
        for _ in range(data.draw(st.integers(0, 4))):
            tag = 100 * index + buffer.stored_ids().stop
            buffer.append({"tag": tag, "x": 0.0})
            oracle[tag] = [0.0, 1.0]
            oracle.pop(tag - 8, None)
    values = np.arange(size) + 2.0
    for tag, value in zip(tags, values, strict=True):
        if tag in oracle:
            oracle[tag] = [value, value]
    assert mixture.update(ids, {"x": values}) == sum(tag in oracle for tag in tags)
    if any(buffer.priorities for buffer in buffers):
        found = sum(tag in oracle and sources[tag // 100][2] for tag in tags)
        assert mixture.update_priorities(ids, -values[:, None]) == found
    assert {r["tag"]: r["x"] for b in buffers for r in b} == {t: x for t, (x, _) in oracle.items()}
    for buffer in filter(lambda buffer: buffer.priorities, buffers):
        expected = [oracle[row["tag"]][1] for row in buffer]
        assert buffer.get_priorities(buffer.stored_ids()).tolist() == expected


def test_remainders_are_right_on_average_and_every_place_is_fair():
    buffers = [holding([index] * 9) for index in range(3)]
    mixture, shares = Mixture(buffers, [1, 1, 1], seed=0), np.array([0.1, 0.27, 0.63])
    mixture.shares = shares
    drawn = np.array([mixture.sample_batch(5).data["x"] for _ in range(3000)])
    frequencies = (drawn[..., None] == np.arange(3)).mean(0)  # By place in the batch, and buffer.
    assert (
        abs(frequencies - shares).max() < 0.035 and abs(frequencies.mean(0) - shares).max() < 0.01
    )


def test_shares_that_floats_cannot_hold_are_still_exact():
    mixture = Mixture([holding([index] * 7) for index in range(3)], [0.1, 0.2, 0.7], seed=0)
    for _ in range(50):
        assert np.bincount(mixture.sample_batch(10).data["x"]).tolist() == [1, 2, 7]


def test_each_buffer_draws_in_its_own_way_and_its_weights_stay_with_its_rows():
    online = holding([0, 1], sampler=prioritized())
    online.update_priorities([0, 1], [1, 3])
    demos = holding(range(10, 60), on_sample=lambda data, rng: {"x": -data["x"]})
    data, _, weights = Mixture([online, demos], [4, 5], seed=0).sample_batch(90)
    assert Counter(data["x"].tolist()) == {0: 10, 1: 30} | dict.fromkeys(range(-59, -9), 1)
    np.testing.assert_allclose(
        weights, np.select([data["x"] == 0, data["x"] == 1], [1, 1 / 3], 0.5), rtol=1e-6
    )


@pytest.mark.parametrize("shares", [[1, 1], [1, 3], [2, 1]])
def test_a_buffer_has_the_share_of_the_weight_that_it_has_of_the_rows(shares):
    spread = holding(range(500), sampler=prioritized())
    spread.update_priorities(range(500), np.geomspace(0.01, 100, 500))
    _, ids, weights = Mixture([holding(range(500)), spread], shares, seed=0).sample_batch(256)
    first = ids % 2 == 0
    assert weights[first].sum() / weights.sum() == pytest.approx(first.mean())
    assert weights.max() == 1 and weights.dtype == np.float32
    unbiased = weights[~first] * spread.get_priorities(ids[~first] // 2)
    np.testing.assert_allclose(unbiased, unbiased[0], rtol=1e-5)


@pytest.mark.parametrize(("weight", "expected"), [(0, 0), (1e-30, 1), (7, 1), (2e38, 1)])
def test_the_scale_of_a_samplers_weights_does_not_count_and_zeros_stay(weight, expected):
    class Constant(Sampler):
        def draw(self, count, batch_size, rng, priorities):
            return rng.integers(count, size=batch_size), np.full(batch_size, weight)

    mixture = Mixture([holding(range(9)), holding(range(9), sampler=Constant())], [1, 1])
    _, ids, weights = mixture.sample_batch(8)
    np.testing.assert_allclose(weights, np.where(ids % 2, expected, 1), rtol=1e-6)


def with_rows(row, **options):
    buffer = ReplayBuffer(9000, **options)
    buffer.extend([row] * 9000)
    return buffer


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 5, 8000])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"a": 0.5, "x": np.zeros(2)}, r"^x .* \(\) in buffers\[0\] and \(2,\) in buffers\[2\]"),
        ({"a": 0.5, "x": 0.5}, r"^x .* int64 in buffers\[0\] and float64 in buffers\[2\]"),
        ({"a": 0.5, "x": "text"}, r"^x .* int64 in buffers\[0\] and object in buffers\[2\]"),
        ({"a": 0.5, "y": 1}, r"\['x'\] in buffers\[0\] and \['y'\] in buffers\[2\]"),
        ({"a": 0.5, "x": (1,)}, r"\['x'\] in buffers\[0\] and .*'x: tuple'\] in buffers\[2\]"),
    ],
)
def test_unlike_batches_are_refused_by_name_and_change_nothing(row, message, size):
    first = with_rows({"a": 1, "x": 2**53 + 1})
    mixture = Mixture([first, ReplayBuffer(1), with_rows(row)], [1, 0, 0], seed=0)
    mixture.sample_batch(5000)
    before = copy.deepcopy(mixture)
    mixture.shares = [1, 0, 1]
    with pytest.raises(ValidationError, match=message) as refusal:
        mixture.sample_batch(size)
    assert "pin" not in str(refusal.value)
    assert [each.stats() for each in mixture.buffers] == [each.stats() for each in before.buffers]
    mixture.shares = before.shares
    assert_same(mixture.sample_batch(4), before.sample_batch(4))


def test_ids_of_unlike_shapes_are_refused_by_name():
    buffers = [EpisodeBuffer(9, view=Sequences(2, step_ids=each)) for each in (False, True)]
    for buffer in buffers:
        buffer.append_episode(np.arange(4), np.zeros(3), np.zeros(3), terminated=True)
    with pytest.raises(ValidationError, match=r"^ids .* in buffers\[0\] and .* in buffers\[1\]"):
        Mixture(buffers, [1, 1]).sample_batch(2)
    assert [buffer.stats().drawn for buffer in buffers] == [0, 0]


def test_an_error_in_a_later_buffer_undoes_the_earlier_draws():
    first, second = holding(range(9)), holding(range(9), on_sample=lambda data, rng: data["y"])
    mixture = Mixture([first, second], [1, 1], seed=0)
    with pytest.raises(KeyError):
        mixture.sample_batch(5)
    assert first.stats().drawn == 0
    assert mixture.rng.random() == np.random.default_rng(0).random()


def test_ids_over_time_keep_their_padding_and_write_back():
    view = Sequences(2, before=1, step_ids=True)
    buffers = [EpisodeBuffer(9, view=view, sampler=prioritized()) for _ in range(2)]
    for start, buffer in zip((10, 20), buffers, strict=True):
        buffer.append_episode(start + np.arange(4), np.zeros(3), np.zeros(3), terminated=True)
    mixture = Mixture(buffers, [1, 1], seed=0)
    (steps, mask), ids, _ = mixture.sample_batch(6)
    assert (ids == np.where(mask, steps.obs % 10 * 2 + steps.obs // 20, -1)).all()
    assert mixture.update(ids, {"reward": steps.obs * 2.0}) == mask.sum() == 14
    assert mixture.update_priorities(ids, np.where(mask, steps.obs, np.nan)) == 14
    for buffer in buffers:
        obs = [step.obs for step in buffer]
        assert (
            [step.reward / 2 for step in buffer] == obs == buffer.get_priorities([0, 1, 2]).tolist()
        )


def test_updates_reach_shared_frames_and_compact_fields():
    frames, spec = np.arange(60, dtype=np.uint8).reshape(30, 2), {"action": Sparse()}
    stacks = np.stack([frames[:-1], frames[1:]], 1)
    buffers = [EpisodeBuffer(20, frames=Frames(2), spec=spec) for _ in range(2)]
    for buffer in buffers:
        buffer.append_episode(stacks, np.eye(28), np.zeros(28), terminated=True)
    mixture = Mixture(buffers, [1, 1], seed=0)
    for turn in range(1, 30):
        steps, ids, _ = mixture.sample_batch(40)
        assert (steps.obs == stacks[ids // 2] + turn - 1).all()
        assert (steps.action == np.eye(28)[ids // 2] * turn).all()
        mixture.update(ids, {"obs": steps.obs + 1, "action": np.eye(28)[ids // 2] * (turn + 1)})


def test_fields_of_different_dtypes_join_unchanged_or_not_at_all():
    mixture = Mixture([holding([2**40 + 1]), holding(np.float32([0.5]))], [1, 1])
    assert sorted(mixture.sample_batch(2).data["x"]) == [0.5, 2**40 + 1]
    mixture.shares = [1, 0]
    assert mixture.sample_batch(1).data["x"].dtype == np.float64
    for other in [0.5], np.zeros((1, 2), int), ["a"]:
        with pytest.raises(ValidationError, match="x across buffers"):
            Mixture([holding([2**53 + 1]), holding(other)], [1, 1]).sample_batch(2)
    other = ReplayBuffer(1)
    other.append({"y": 0})
    with pytest.raises(ValidationError, match="fields across buffers"):
        Mixture([holding([0]), other], [1, 1]).sample_batch(2)


def test_text_of_different_lengths_joins_again_and_again():
    buffers = [
        holding([n], on_sample=lambda data, rng: np.array(["a" * data["x"][0]])) for n in (1, 2)
    ]
    mixture = Mixture(buffers, [1, 1])
    for _ in range(2):
        assert sorted(mixture.sample_batch(2).data) == ["a", "aa"]


def test_what_on_sample_gives_must_have_a_row_for_each_id():
    buffers = [holding([1, 2], on_sample=lambda data, rng: data["x"][None]) for _ in range(2)]
    with pytest.raises(ValidationError, match="4 rows on its first axis"):
        Mixture(buffers, [1, 1]).sample_batch(4)


def test_large_fields_stay_with_their_rows():
    buffers = [ReplayBuffer(9), ReplayBuffer(9), ReplayBuffer(9)]
    for k in range(27):
        buffers[k % 3].append({"k": k, "image": np.full(2**15, k)})
    mixture = Mixture(buffers, [3, 1, 2], seed=0)
    for size in 12, 12, 7, 7:
        data, ids, _ = mixture.sample_batch(size)
        assert (data["image"] == ids[:, None]).all() and (data["k"] == ids).all()


def test_nested_and_object_fields_stay_with_their_rows():
    buffers = [ReplayBuffer(9), ReplayBuffer(9)]
    for k in range(4):
        buffers[0].append({"k": k, "more": (f"{k}", np.full(2, k))})
        buffers[1].append({"more": (f"{-k}", np.full(2, -k)), "k": -k})
    mixture = Mixture(buffers, [1, 1])
    data, ids, _ = mixture.sample_batch(8)
    assert (
        data["more"][0].tolist() == list(map(str, data["k"]))
        and (data["k"] == data["more"][1].T).all()
    )
    mixture.update(ids, {"more.0": [f"was {k}" for k in data["k"]]})
    assert all(row["more"][0] == f"was {row['k']}" for buffer in buffers for row in buffer)


def test_a_seed_repeats_the_draws_through_copies_and_assignment():
    def build(seed):
        return Mixture([holding(range(99)), holding(range(99))], [1, 2], seed)

    mixture, other = build(3), build(None)
    other.seed = 3
    copies = [build(3), other, copy.deepcopy(mixture), pickle.loads(pickle.dumps(mixture))]
    first = mixture.sample_batch(20)
    for each in copies:
        assert_same(each.sample_batch(20), first)
    unseeded = build(None)
    assert (unseeded.sample_batch(20).ids != copy.deepcopy(unseeded).sample_batch(20).ids).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Mixture(m.buffers[0], [1]), "^buffers: "),
        (lambda m: Mixture([[]], [1]), "^buffers: "),
        (lambda m: Mixture(m.buffers, [1]), "^shares: expected 2"),
        (lambda m: setattr(m, "shares", [1, 1, 1]), "^shares: expected 2"),
        (lambda m: setattr(m, "shares", [0, 0]), "^shares: "),
        (lambda m: setattr(m, "shares", [2, -1]), "^shares: "),
        (lambda m: setattr(m, "shares", [np.nan, 1]), "^shares: "),
        (lambda m: setattr(m, "share", [1, 1]), "no such attribute"),
        (lambda m: m.sample_batch(0), "^batch_size: "),
        (lambda m: m.sample_batch(5), r"^buffers\[1\]: .* 3, got 2"),
        (lambda m: m.sample_batch(6), r"^buffers\[1\]: .* 3, got 2"),
        (lambda m: m.update([0, 5], {"x": [1, 1]}), "^ids: .* at index 1"),
        (lambda m: m.update([-1], {"x": [1]}), "^ids: "),
        (lambda m: m.update([0, 1], {"x": [1]}), "^x: expected 2 rows"),
        (lambda m: m.update([0, 1], {"y": [1, 1]}), "^values: "),
        (lambda m: m.update([0, 1], {"x": [1, 7]}), "x"),
        (lambda m: m.update([0, 1], {"x": [300, 1]}), "int8"),
        (lambda m: m.update_priorities([0, 1], [2, np.nan]), "^errors: "),
        (lambda m: m.update_priorities([0, 1], [2]), "^errors: "),
        (lambda m: Mixture(m.buffers[1:], [1]).update_priorities([0], [1]), "Prioritized"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, message):
    first = holding([0, 0], sampler=prioritized(), spec={"x": np.int8})
    mixture = Mixture([first, holding([0, 0], spec={"x": Bits()})], [1, 1], seed=0)
    before = pickle.loads(pickle.dumps(mixture))
    with pytest.raises(ValidationError, match=message):
        call(mixture)
    assert_same(mixture.sample_batch(4), before.sample_batch(4))
    assert first.get_priorities([0, 1]).tolist() == [1, 1]
