"""Views of the user's own. The state machine runs the documented one with every other feature."""

import pickle

import numpy as np
import pytest

from rlparts import EpisodeBuffer, NStep, Sequences, Step, ValidationError, View
from tests.episodes.test_sequences import walk
from tests.helpers import assert_same, filled, snapshot
from tests.replay.documented import ReturnsToEnd


class Reading(View):
    """Reads by a function, with any attributes."""

    length = 3

    def __init__(self, function, **attributes):
        vars(self).update(attributes, read=function)

    def settings(self):
        return {}


def example(view):
    return filled(EpisodeBuffer(9, view=view, seed=0), walk(0, 3, terminated=True) + walk(10, 11))


def test_what_a_window_gives():
    def read(window):
        parts = window.first("obs"), window.last("obs"), window.over_time("next_obs")
        return *parts, window.mask, window.ids, window.lengths

    first, last, over_time, mask, ids, lengths = example(Reading(read, before=1)).get([1, 3])
    assert (first.tolist(), last.tolist(), lengths.tolist()) == ([1, 10], [2, 10], [2, 1])
    assert over_time.tolist() == [[1, 2, 3, 0], [0, 11, 0, 0]]
    assert ids.tolist() == [[0, 1, 2, -1], [-1, 3, -1, -1]] and (mask == (ids >= 0)).all()


def test_a_view_cannot_change_what_is_stored():
    def scribble(window):
        parts = window.first("obs"), window.last("obs"), window.over_time("obs"), window.mask
        for part in (*parts, window.ids, window.lengths):
            part[:] = 0
        return parts[0]

    buffer = example(Reading(scribble, step_ids=True))
    before = snapshot(buffer)
    assert buffer.sample_batch(4, seed=0).ids[0].tolist() == [0, 1, 2]
    assert snapshot(buffer) == before


def test_a_long_episode_is_read_to_its_end():
    buffer = EpisodeBuffer(80_000, view=ReturnsToEnd(1))
    buffer.append_episode(np.arange(70_001), np.zeros(70_000), np.ones(70_000), terminated=True)
    assert buffer.get([0, 69_999])["return"].tolist() == [70_000, 1]


def test_a_users_view_is_known_by_its_settings(tmp_path):
    buffer, path = example(ReturnsToEnd(0.5)), tmp_path / "buffer.npz"
    buffer.save(path)
    (restored := EpisodeBuffer(4, view=ReturnsToEnd(0.5))).restore(path)
    for copy in (restored, pickle.loads(pickle.dumps(buffer))):
        assert copy.get(range(4))["return"].tolist() == [1.75, 1.5, 1, 1]
        assert_same(copy.sample(4), buffer.sample(4, seed=0))
    for view in (ReturnsToEnd(0.9), ReturnsToEnd(np.float32(0.9)), Sequences(3), None):
        with pytest.raises(ValidationError, match=r"ReturnsToEnd\(gamma=0.5\)"):
            EpisodeBuffer(9, view=view).restore(path)


@pytest.mark.parametrize(
    "attributes",
    [
        {"length": 0},
        {"length": 2.5},
        {"before": -1},
        {"stride": 0},
        {"pad": "no"},
        {"across_episodes": "no"},
        {"step_ids": "no"},
        {"length": None, "pad": False},
        {"length": None, "across_episodes": True},
    ],
)
def test_attributes_that_make_no_sense_are_refused_when_the_view_is_set(attributes):
    buffer, view = example(None), Reading(None, **attributes)
    with pytest.raises(ValidationError, match=next(iter(attributes))):
        buffer.view = view
    assert buffer.view is None


@pytest.mark.parametrize("view", [ReturnsToEnd, lambda window: window, "sequences"])
def test_a_view_is_an_instance_of_view(view):
    with pytest.raises(ValidationError, match="view"):
        EpisodeBuffer(9, view=view)


WRONG_READS = {
    "an unknown path": lambda window: window.first("rewards"),
    "too few rows": lambda window: {"obs": window.first("obs")[:1]},
    "no batch axis": lambda window: {"total": window.over_time("reward").sum()},
}


@pytest.mark.parametrize("read", WRONG_READS.values(), ids=WRONG_READS)
def test_a_view_that_gives_the_wrong_thing_changes_nothing(read):
    buffer = example(Reading(read))
    before = snapshot(buffer), buffer.stats()
    with pytest.raises(ValidationError):
        buffer.sample(2)
    assert (snapshot(buffer), buffer.stats()) == before


@pytest.mark.parametrize("call", ["sample", "sample_batch"])
def test_a_view_that_forgets_to_return_is_told_so(call):
    with pytest.raises(ValidationError, match="read"):
        getattr(example(Reading(lambda window: None)), call)(2)


def test_a_views_own_error_reaches_the_caller_and_changes_nothing():
    buffer = example(Reading(lambda window: 1 / 0))
    before = snapshot(buffer), buffer.stats()
    for call in (buffer.sample_batch, lambda size: next(buffer.epoch(size, seed=0))):
        with pytest.raises(ZeroDivisionError):
            call(2)
    assert (snapshot(buffer), buffer.stats()) == before


def test_get_reads_through_another_view_and_leaves_the_buffers_own():
    buffer = EpisodeBuffer(9, view=NStep(2, 0.5))
    buffer.extend([Step(k, 0, 1, k + 1, False) for k in range(3)])
    assert buffer.get([1], view=Sequences(3)).steps.obs.tolist() == [[1, 2, 0]]
    assert buffer.get([1], view=View()).next_obs.tolist() == [2]
    assert buffer.get([1]).next_obs.tolist() == [3]
    with pytest.raises(ValidationError, match="view"):
        buffer.get([1], view=NStep)
