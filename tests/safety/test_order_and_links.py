"""Batches come shuffled, and a read that follows links is never quietly one step long."""

import numpy as np
import pytest

from rlparts import (
    EpisodeBuffer,
    Hindsight,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sampler,
    Sequences,
    Step,
    Uniform,
    ValidationError,
)
from tests.safety.kinds import distance


class Sorted(Sampler):
    def draw(self, count, batch_size, rng, priorities):
        return np.arange(batch_size) * (count // batch_size), None


SAMPLERS = [Uniform(), Uniform(replace=True), Uniform(window=99_000), Prioritized(), Sorted()]


def rollout(observations):
    """Consecutive steps as one batch, with a reward of 1 each."""
    count = len(observations) - 1
    flags = np.zeros(count, bool)
    return Step(observations[:-1], np.arange(count), np.ones(count), observations[1:], flags, flags)


def numbered(kind, count, sampler):
    buffer = kind(count, sampler=sampler, seed=0)
    options = {"streams": 0} if kind is EpisodeBuffer else {}
    buffer.append_batch(rollout(np.arange(count + 1))._replace(extras=np.ones(count)), **options)
    return buffer


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_each_quarter_of_a_batch_has_old_and_new_rows_alike(kind, sampler):
    batch = numbered(kind, 100_000, sampler).sample_batch(1024)
    assert batch.data.obs.tolist() == batch.ids.tolist()
    assert batch.ids.reshape(4, -1).mean(1) == pytest.approx([50_000] * 4, abs=7000)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_a_batch_has_the_rows_of_sample_and_ascends_only_under_an_integer_seed(kind, sampler):
    one, other = numbered(kind, 500, sampler), numbered(kind, 500, sampler)
    for _ in range(3):
        ids = one.sample_batch(32).ids.tolist()
        assert ids != sorted(ids) == [step.obs for step in other.sample(32)]
    ids = one.sample_batch(32, seed=7).ids.tolist()
    assert ids == sorted(ids) == [step.obs for step in other.sample(32, seed=7)]


def test_weights_are_shuffled_with_their_rows():
    buffer = ReplayBuffer(50, sampler=Prioritized(1, beta=1, epsilon=0), seed=0)
    buffer.extend(range(50), priorities=np.arange(50) + 1)
    _, ids, weights = buffer.sample_batch(64)
    assert weights == pytest.approx((ids.min() + 1) / (ids + 1))


READERS = {
    "n-step": {"view": NStep(3, gamma=0.5)},
    "sequences": {"view": Sequences(3)},
    "whole sequences": {"view": Sequences(3, pad=False)},
    "hindsight": {"hindsight": Hindsight(distance)},
}
each_reader = pytest.mark.parametrize("options", READERS.values(), ids=READERS)


def goal(place):
    place = np.asarray(place, float)[..., None]
    return {"achieved_goal": place, "desired_goal": place * 0 - 1}


def flat_data_set(buffer):
    steps = rollout(np.arange(201))
    buffer.append_batch(steps._replace(obs=goal(steps.obs), next_obs=goal(steps.next_obs)))


def two_envs_on_one_stream(buffer):
    for time in range(50):
        for start in (0, 1000):
            buffer.append(Step(goal(start + time), 0, 1.0, goal(start + time + 1), False))


def normalised_afresh(buffer):
    for time in range(50):
        scale = 1 + time / 100
        buffer.append(Step(goal(time / scale), 0, 1.0, goal((time + 1) / scale), False))


MISTAKES = {
    flat_data_set: "streams",
    two_envs_on_one_stream: "`stream`",
    normalised_afresh: "trust_flags",
}


@each_reader
@pytest.mark.parametrize("fill", MISTAKES)
def test_steps_that_do_not_link_are_an_error_that_names_the_cause(fill, options):
    fill(buffer := EpisodeBuffer(1000, **options))
    for read in (buffer.sample_batch, buffer.sample, lambda size: next(buffer.epoch(size))) * 2:
        with pytest.raises(ValidationError, match=MISTAKES[fill]):
            read(8)


@pytest.mark.parametrize("fill", MISTAKES)
def test_with_no_view_the_same_steps_are_fine_until_one_is_assigned(fill):
    fill(buffer := EpisodeBuffer(1000))
    assert buffer.sample_batch(8).data.reward.tolist() == [1] * 8
    buffer.view = NStep(3, gamma=0.5)
    with pytest.raises(ValidationError, match=MISTAKES[fill]):
        buffer.get([0])


@pytest.mark.parametrize("fill", MISTAKES)
def test_a_checkpoint_does_not_hide_the_mistake(fill, tmp_path):
    buffer, restored = (EpisodeBuffer(1000, view=NStep(3, gamma=0.5)) for _ in range(2))
    fill(buffer)
    buffer.save(tmp_path / "saved.npz")
    restored.restore(tmp_path / "saved.npz")
    with pytest.raises(ValidationError, match=MISTAKES[fill]):
        restored.sample_batch(8)


@pytest.mark.parametrize("rollouts", [1, 2, 3])
@pytest.mark.parametrize("capacity", [100, 200, 300, 1000])
def test_rollout_after_rollout_with_no_streams_is_an_error(capacity, rollouts):
    buffer = EpisodeBuffer(capacity, view=NStep(3, gamma=0.5))
    for start in range(0, 200 * rollouts, 200):
        buffer.append_batch(rollout(np.arange(start, start + 201)))
    with pytest.raises(ValidationError, match="streams"):
        buffer.sample_batch(8)


def test_trust_flags_links_observations_that_were_normalised_afresh():
    normalised_afresh(buffer := EpisodeBuffer(100, view=NStep(3, gamma=0.5), trust_flags=True))
    assert buffer.get(range(50)).reward.tolist() == [1.75] * 48 + [1.5, 1]
    buffer.end_episode()
    normalised_afresh(buffer)
    assert buffer.get([48, 49, 50]).reward.tolist() == [1.5, 1, 1.75]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("narrow, wide", [(np.float32, np.float64), (np.float16, np.float32)])
def test_obs_continues_a_next_obs_that_it_rounds(narrow, wide, at_once):
    steps = rollout(np.random.default_rng(0).normal(size=(21, 3)).astype(wide))
    steps = steps._replace(obs=steps.obs.astype(narrow))
    buffer = EpisodeBuffer(100, view=NStep(3, gamma=0.5))
    if at_once:
        buffer.append_batch(steps, streams=0)
    for row in () if at_once else zip(*steps[:5], strict=True):
        buffer.append(Step(*row))
        buffer.sample_batch(1)
    assert buffer.get(range(20)).reward.tolist() == [1.75] * 18 + [1.5, 1]


def test_1024_envs_of_one_step_each_are_fine():
    obs, next_obs = np.random.default_rng(0).normal(size=(2, 1024, 4))
    buffer = EpisodeBuffer(5000, view=NStep(3, gamma=0.5))
    buffer.append_batch(Step(obs, np.zeros(1024), np.ones(1024), next_obs, np.zeros(1024, bool)))
    assert set(buffer.sample_batch(1024).data.reward) == {1}


@pytest.mark.parametrize("move", [0, 1])
def test_envs_that_all_start_at_one_observation_are_fine(move):
    buffer, zeros = EpisodeBuffer(100, view=NStep(3, gamma=0.5)), np.zeros(8, int)
    for time, reward in enumerate([1, 1.5, 1.75]):
        buffer.append_batch(
            Step(zeros + time * move, zeros, zeros + 1, zeros + (time + 1) * move, zeros)
        )
        assert buffer.get(range(8)).reward.tolist() == [reward] * 8


def test_a_merge_keeps_the_returns_of_its_source():
    source, merged = (EpisodeBuffer(10, view=NStep(2, gamma=0.5)) for _ in range(2))
    for obs in np.array([[0, 10], [1, 11]]):
        source.append_batch(Step(obs, obs, [1, 1], obs + 1, [False, False]))
    ids = merged.extend(source)
    assert merged.get(ids).reward.tolist() == source.get(ids).reward.tolist() == [1.5, 1.5, 1, 1]
