"""Epochs, first priorities, merging, `on_sample`, and what a buffer tells about itself."""

import collections
import dataclasses
import html.parser
import sys

import attrs
import numpy as np
import pytest

from rlparts import (
    Bits,
    EpisodeBuffer,
    Frames,
    Prioritized,
    ReplayBuffer,
    Sparse,
    Step,
    Uniform,
    ValidationError,
)
from tests.helpers import assert_same, filled, snapshot
from tests.replay.test_sampling import assert_frequencies
from tests.replay.test_subclassing import Counting, Scaling


def numbers(count, capacity=5, kind=ReplayBuffer, **options):
    return filled(kind(capacity, seed=0, **options), [{"x": k} for k in range(count)])


def test_an_epoch_gives_each_row_once():
    batches = list(numbers(5).epoch(2))
    assert [len(batch.ids) for batch in batches] == [2, 2, 1]
    assert sorted(np.concatenate([batch.data["x"] for batch in batches])) == [0, 1, 2, 3, 4]
    assert [len(batch.ids) for batch in numbers(5).epoch(2, drop_last=True)] == [2, 2]
    assert list(numbers(0).epoch(2)) == list(numbers(1).epoch(2, drop_last=True)) == []


def test_every_order_of_an_epoch_is_equally_likely_whatever_the_priorities():
    buffer = numbers(7, capacity=3, sampler=Prioritized())
    buffer.update_priorities([4, 5, 6], [0, 1, 1000])
    orders = [tuple(batch.ids.item() for batch in buffer.epoch(1)) for _ in range(900)]
    assert_frequencies(np.array(list(collections.Counter(orders).values())), np.full(6, 1 / 6))


def test_an_epoch_with_a_seed_repeats_and_leaves_rng_alone():
    buffer = numbers(50, capacity=50)
    before = snapshot(buffer)
    first, again, other = (next(buffer.epoch(50, seed=seed)).ids.tolist() for seed in (1, 1, 2))
    assert sorted(first) != first == again != other and snapshot(buffer) == before


@pytest.mark.parametrize("kind", [ReplayBuffer, Counting])
@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda b: b.epoch(0), "batch_size"),
        (lambda b: b.epoch(2.5), "batch_size"),
        (lambda b: b.epoch(2, drop_last="no"), "drop_last"),
        (lambda b: b.epoch(2, seed=-1), "seed"),
        (lambda b: b.get_priorities([1]), "ids"),
        (lambda b: b.get_priorities([7]), "ids"),
        (lambda b: b.get_priorities([-1]), "ids"),
        (lambda b: b.get_priorities([2.5]), "ids"),
        (lambda b: b.extend([{"x": 0.5}] * 2, priorities=[9]), "priorities"),
        (lambda b: b.extend(iter([{"x": 0.5}] * 2), priorities=[9, 9, 9]), "priorities"),
        (lambda b: b.extend([{"x": 0.5}] * 2, priorities=[9, np.nan]), "priorities"),
        (lambda b: b.extend([{"x": 0.5}] * 2, priorities=["9", "9"]), "priorities"),
        (lambda b: b.extend([{"y": 0.5}], priorities=[9]), "y|x"),
        (lambda b: b.append_batch({"x": np.full(2, 0.5)}, priorities=9), "priorities"),
        (lambda b: b.append_batch({"x": np.full(2, 0.5)}, priorities=np.eye(2)), "priorities"),
        (lambda b: b.append_batch({"x": np.ones((2, 3))}, priorities=[9, 9]), "x"),
        (lambda b: b.extend(numbers(3), priorities=[9]), "priorities"),
        (lambda b: b.extend(filled(ReplayBuffer(3), [{"y": 0.5}])), "y|x"),
        (lambda b: b.extend(filled(ReplayBuffer(3), [{"x": "text"}])), "x"),
        (lambda b: setattr(b.sampler, "window", 0), "window"),
    ],
)
def test_a_refused_call_changes_nothing(call, match, kind):
    buffer = numbers(7, kind=kind, sampler=Prioritized())
    before = snapshot(buffer), buffer.stats(), buffer.priorities.highest
    with pytest.raises(ValidationError, match=match):
        call(buffer)
    assert (snapshot(buffer), buffer.stats(), buffer.priorities.highest) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda b: b.get_priorities([0]),
        lambda b: b.extend([{"x": 0.5}], priorities=[1]),
        lambda b: b.append_batch({"x": [0.5]}, priorities=[1]),
        lambda b: b.extend(numbers(1), priorities=[1]),
    ],
)
def test_priorities_need_a_prioritized_sampler(call):
    before = snapshot(buffer := numbers(3))
    with pytest.raises(ValidationError, match="Prioritized"):
        call(buffer)
    assert snapshot(buffer) == before


def test_first_priorities_follow_the_rows_that_an_append_keeps():
    buffer = Scaling(9, sampler=Prioritized(epsilon=0.5))
    ids = buffer.extend([{"x": 1}, {"x": -1}, {"x": 2}], priorities=[[-3], [100], [5]])
    assert buffer.get_priorities(ids).tolist() == [3.5, 5.5]


def test_a_merge_keeps_priorities_under_another_alpha_and_epsilon():
    source = numbers(3, sampler=Prioritized(alpha=0, epsilon=0))
    source.update_priorities([0, 1, 2], [0, 1, 3])
    merged = numbers(0, sampler=Prioritized(alpha=1, epsilon=7))
    assert merged.get_priorities(merged.extend(source)).tolist() == [0, 1, 3]
    assert np.bincount(merged.sample_batch(400).ids).tolist() == [0, 100, 300]


def test_a_merge_takes_rows_as_stored_and_draws_nothing():
    source = numbers(7, sampler=Uniform(window=1), on_sample=lambda data, rng: 1 / 0)
    before = snapshot(source), source.stats()
    (merged := numbers(0)).extend(source)
    assert list(merged) == list(source) and (snapshot(source), source.stats()) == before


class Noisy(ReplayBuffer):
    def on_sample(self, data, rng):
        return add_noise(data, rng)


def add_noise(data, rng):
    data["x"] += rng.integers(1, 1000, len(data["x"])) * 100
    return data


@pytest.mark.parametrize("options", [{"on_sample": add_noise}, {"kind": Noisy}])
def test_on_sample_changes_draws_and_nothing_else(options):
    buffer = numbers(5, **options)
    batches = [buffer.sample_batch(5), buffer.sample_batch(5, seed=3), *buffer.epoch(2)]
    for data, ids, _ in batches:
        assert (data["x"] % 100 == ids).all() and (data["x"] >= 100).all()
    assert [row["x"] for row in buffer.sample(5, seed=3)] == batches[1].data["x"].tolist()
    assert [row["x"] for row in buffer] == buffer.get(range(5))["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("on_sample", "error"),
    [
        (lambda data, rng: None, ValidationError),
        (lambda data, rng: {"x": data["x"][:1]}, ValidationError),
        (lambda data, rng: rng.random() / 0, ZeroDivisionError),
    ],
)
def test_an_on_sample_that_fails_changes_nothing(on_sample, error):
    buffer = numbers(5, on_sample=on_sample)
    before = snapshot(buffer), buffer.stats()
    with pytest.raises(error):
        buffer.sample(2)
    assert (snapshot(buffer), buffer.stats()) == before
    with pytest.raises(ValidationError, match="on_sample"):
        ReplayBuffer(5, on_sample="flip")


def test_stats():
    buffer = numbers(0)
    assert attrs.astuple(buffer.stats()) == (0, 0, 0, 0, 0, 0)
    filled(buffer, [{"x": k} for k in range(10)])
    buffer.get([5])
    for _ in range(2000):  # More rows than are summed at once.
        buffer.sample_batch(5)
    stats = buffer.stats()
    assert attrs.astuple(stats) == (5, 10, 10_000, 1000, 2, 40)
    with pytest.raises(AttributeError):
        stats.drawn = 0


def define(monkeypatch, name, *fields):
    """Define a dataclass here, in place of any earlier one of that name."""
    kind = dataclasses.make_dataclass(name, fields, namespace={"__module__": __name__})
    monkeypatch.setattr(sys.modules[__name__], name, kind, raising=False)
    return kind


def test_a_class_can_gain_fields_of_any_kind_and_the_run_goes_on(tmp_path, monkeypatch):
    old, path = define(monkeypatch, "Gaining", "x"), tmp_path / "buffer.npz"
    filled(ReplayBuffer(2), map(old, range(3))).save(path)
    policy = dataclasses.field(default_factory=lambda: {"visits": np.zeros(3)})
    fields = ("value", float, 0), ("note", str, None), ("search", dict, policy)
    new = define(monkeypatch, "Gaining", "x", *fields)
    (buffer := ReplayBuffer(3, spec={"search.visits": Sparse()})).restore(path)
    buffer.append(row := new(3, 0.5, "text", {"visits": np.ones(3)}))
    assert_same(list(buffer), [new(1), new(2), row])


def test_observations_can_gain_a_field_and_their_episode_goes_on(tmp_path, monkeypatch):
    old, path = define(monkeypatch, "Seen", "x"), tmp_path / "buffer.npz"
    filled(EpisodeBuffer(4), [Step(old(0), 0, 1, old(1), False)]).save(path)
    new = define(monkeypatch, "Seen", "x", ("lives", int, 3))
    (buffer := EpisodeBuffer(4)).restore(path)
    buffer.append(Step(new(1), 0, 1, new(2, 2), False))
    (episode,) = buffer.episodes()
    assert episode.data.next_obs.lives.tolist() == [3, 2]


class Table(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_a_description_has_each_field_and_the_stats():
    row = {"obs": {"pixels": np.zeros((3, 50), np.uint8), "legal": np.ones(16, bool)}, "note": "a"}
    buffer = filled(ReplayBuffer(10, spec={"obs.legal": Bits()}), [row] * 4)
    buffer.sample(2)
    before = snapshot(buffer), buffer.stats()
    for text in (buffer.describe(), " ".join(Table(buffer._repr_html_()).texts)):
        text = " ".join(text.split())
        assert "obs.pixels (3, 50) uint8 Dense 1,500" in text
        assert "obs.legal (16,) bool Bits 20" in text and "note () object" in text
        assert "stored 4, appended 4, drawn 2, replay_ratio 0.5" in text
    assert (snapshot(buffer), buffer.stats()) == before


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_an_empty_buffer_describes_itself(kind):
    assert "stored 0" in kind(5).describe() and "stored 0" in kind(5)._repr_html_()


def test_a_description_counts_shared_frames_once():
    frames = np.random.default_rng(0).integers(256, size=(12, 1000), dtype=np.uint8)
    steps = [Step(frames[k : k + 2], 0, 0, frames[k + 1 : k + 3], False) for k in range(10)]
    lines = filled(EpisodeBuffer(10, frames=Frames(2)), steps).describe().splitlines()
    sizes = [int(line.split()[-1].replace(",", "")) for line in lines if "obs " in line]
    assert frames.nbytes <= sum(sizes) < 1.1 * frames.nbytes and "episodes 1" in lines[-1]


@pytest.mark.parametrize(
    "key", ["<b>speed</b>", "a < b & c", "&amp;", "</table><i>", 'é "q" {0} %s']
)
def test_keys_stay_text(key):
    buffer = filled(ReplayBuffer(1), [{key: 1}])
    table, plain = Table(buffer._repr_html_()), Table(numbers(1)._repr_html_())
    assert key in "".join(table.texts) and table.tags == plain.tags and key in buffer.describe()


def test_a_key_cannot_break_a_line_of_the_text():
    text = filled(ReplayBuffer(1), [{"two\nlines\t": 1}]).describe()
    assert len(text.splitlines()) == len(numbers(1).describe().splitlines())
    assert r"two\nlines\t" in text
