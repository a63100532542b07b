"""Listing, merging and restoring the episodes of a buffer."""

import pickle

import numpy as np
import pytest

from rlparts import (
    Bits,
    EpisodeBuffer,
    Frames,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sequences,
    Step,
    ValidationError,
)
from tests.episodes.test_episodes import step
from tests.episodes.test_sequences import two_envs_in_turn, walk
from tests.episodes.test_state_machine import Overriding
from tests.helpers import filled, snapshot
from tests.test_saved import SAVED, episodes, opened
from tests.test_saved import step as saved_step

kinds = pytest.mark.parametrize("kind", [EpisodeBuffer, Overriding])


def episode_ids(buffer):
    return [episode.ids.tolist() for episode in buffer.episodes()]


@kinds
def test_a_merge_keeps_the_returns_of_its_source(kind):
    source, merged = two_envs_in_turn(), kind(9, view=NStep(2, gamma=0.5))
    source.view = merged.view
    ids = merged.extend(source)
    assert merged.get(ids).reward.tolist() == source.get(ids).reward.tolist() == [1.5, 1.5, 1, 1]


@kinds
def test_merged_episodes_and_open_ones_stay_apart(kind):
    merged = filled(kind(20, view=Sequences(5, across_episodes=True)), [step(-1, 0)])
    merged.extend(two_envs_in_turn())
    for stream, obs in enumerate([0, 2, 12]):  # Each would continue an episode that is there.
        merged.append(step(obs, 99), stream)
    assert episode_ids(merged) == [[0, 5], [1, 3], [2, 4], [6], [7]]
    assert merged.get([0, 1, 2]).mask.sum(1).tolist() == [2, 2, 2]


@kinds
def test_a_merge_keeps_whole_episodes_apart_from_the_streams_of_its_source(kind):
    source, merged = EpisodeBuffer(9), kind(9, view=Sequences(2, across_episodes=True))
    source.append_episode([1, 2], [0], [1], terminated=True)
    source.append(step(50, 51))
    merged.extend(source)
    assert merged.get([0]).steps.obs.tolist() == [[1, 0]]


@kinds
def test_a_buffer_merges_with_itself(kind):
    buffer = filled(kind(5), walk(0, 3))
    assert buffer.extend(buffer).tolist() == [3, 4, 5]
    assert episode_ids(buffer) == [[1, 2], [3, 4, 5]]


def test_episodes_that_are_dropped_before_their_turn_are_left_out():
    buffer = filled(EpisodeBuffer(6), walk(0, 2, terminated=True) * 3)
    listed = buffer.episodes()
    assert next(listed).data.obs.tolist() == [0, 1]
    filled(buffer, walk(10, 15))
    assert [episode.ids.tolist() for episode in listed] == [[5]]
    assert list(EpisodeBuffer(6).episodes()) == []


def wide_rewards():
    return filled(EpisodeBuffer(9), [step(0, 1, reward=0.5), step(1, 2, reward=2**30)])


def whole_episode(buffer, **options):
    return buffer.append_episode([0.5, 1, 2], [0, 0], [1, 1], terminated=True, **options)


def two_steps(buffer, **options):
    return buffer.append_batch(Step([0.5, 1], [0, 0], [1, 1], [1, 2], [0, 0]), **options)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda b: b.extend(filled(EpisodeBuffer(9), [step([0, 0], [1, 1])])), "obs"),
        (lambda b: b.extend(filled(ReplayBuffer(9), [{"obs": 0}])), "step"),
        (lambda b: b.extend(wide_rewards()), "reward"),
        (lambda b: b.extend(two_envs_in_turn(), priorities=[1]), "priorities"),
        (lambda b: b.extend(two_envs_in_turn(), stream=5), "stream"),
        (lambda b: b.extend(walk(2, 4), priorities=[1, np.inf]), "priorities"),
        (lambda b: whole_episode(b, priorities=[1, 2, 3]), "priorities"),
        (lambda b: two_steps(b, priorities=[1]), "priorities"),
        (lambda b: two_steps(b, streams=-1), "streams"),
        (lambda b: two_steps(b, streams=0.5), "streams"),
        (lambda b: two_steps(b, streams=2**20), "streams"),
    ],
)
def test_a_refused_write_changes_nothing(call, match):
    buffer = EpisodeBuffer(3, sampler=Prioritized(), spec={"reward": np.int8})
    filled(buffer, walk(0, 2))
    before = snapshot(buffer), buffer.stats()
    with pytest.raises(ValidationError, match=match):
        call(buffer)
    assert (snapshot(buffer), buffer.stats()) == before
    buffer.append(step(2, 3))
    assert episode_ids(buffer) == [[0, 1, 2]]


def test_a_merge_that_a_column_refuses_at_its_last_step_changes_nothing():
    buffer = filled(EpisodeBuffer(2, spec={"obs": Bits()}), [step(0, 1)])
    source = filled(EpisodeBuffer(9), [step(1, 0), step(0, 1)] * 3 + [step(1, 2)])
    before = snapshot(buffer)
    with pytest.raises(ValidationError, match="next_obs"):
        buffer.extend(source)
    assert snapshot(buffer) == before


def test_trust_flags_must_be_the_same_on_restore(tmp_path):
    filled(EpisodeBuffer(9, trust_flags=True), walk(0, 2)).save(tmp_path / "buffer.npz")
    with pytest.raises(ValidationError, match="trust_flags"):
        EpisodeBuffer(9).restore(tmp_path / "buffer.npz")


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize("name", ["frames", "compressed"])
def test_steps_of_format_1_count_their_place_and_have_no_next_episode(name, suffix):
    """The file has steps 1 and 2 of one episode, and steps 3 and 4, which began the next."""
    buffer = opened(1, name, suffix, episodes(name == "compressed"))
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert episode_ids(each) == [[1, 2], [3, 4]]
        each.view = Sequences(2, stride=2)
        assert each.count_drawable() == 2 and each.sample_batch(2, seed=0).ids.tolist() == [1, 3]
        each.view = Sequences(3, before=1, across_episodes=True, step_ids=True)
        ids = each.sample_batch(4, seed=0).ids.tolist()
        assert ids == [[-1, 1, 2, -1], [1, 2, -1, -1], [-1, 3, 4, -1], [3, 4, -1, -1]]
        each.append(saved_step(5))
        each.view = Sequences(1, stride=2)
        assert each.count_drawable() == 2 and each.sample_batch(2, seed=0).ids.tolist() == [3, 5]


def test_format_1_restores_into_a_larger_buffer_and_merges():
    buffer = EpisodeBuffer(9, view=NStep(3, gamma=0.5), frames=Frames(2))
    buffer.restore(SAVED / "v1-frames.npz")
    buffer.extend(buffer)
    assert episode_ids(buffer) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    stats = buffer.stats()
    assert (stats.appended, stats.drawn, stats.unflagged_resets) == (9, 0, 0)
