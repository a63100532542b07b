"""Steps that were appended in the wrong way never quietly give windows of one step."""

import copy

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Hindsight, NStep, Sequences, Step, ValidationError
from tests.episodes.test_episodes import step
from tests.episodes.test_sequences import walk
from tests.episodes.test_state_machine import Overriding
from tests.helpers import assert_exact, filled, snapshot, stack
from tests.machines import pick
from tests.oracle import EpisodeOracle
from tests.replay.documented import ReturnsToEnd

THREE_STEPS = NStep(3, gamma=0.5)


def columns(obs, next_obs):
    return Step(obs, np.zeros(len(obs)), np.ones(len(obs)), next_obs, np.zeros(len(obs), bool))


def observed(buffer, value):
    """The observation, which under hindsight has to be a pair of goals."""
    return {"achieved_goal": value, "desired_goal": value * 0} if buffer.hindsight else value


def one_rollout_as_a_batch(buffer):
    steps = columns(np.arange(200), np.arange(1, 201))
    obs, next_obs = observed(buffer, steps.obs), observed(buffer, steps.next_obs)
    buffer.append_batch(steps._replace(obs=obs, next_obs=next_obs))


def append_each(buffer, moves):
    filled(buffer, [step(observed(buffer, a), observed(buffer, b)) for a, b in moves])


def two_envs_on_one_stream(buffer, times=100):
    append_each(buffer, [(start + k, start + k + 1) for k in range(times) for start in (0, 1000)])


def normalised_afresh(buffer):
    append_each(buffer, [(k / (k + 1), (k + 1) / (k + 1)) for k in range(200)])


MISTAKES = [
    (one_rollout_as_a_batch, "`streams"),
    (two_envs_on_one_stream, "`stream`"),
    (normalised_afresh, "trust_flags"),
]


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES)
@pytest.mark.parametrize(
    "view",
    [THREE_STEPS, Sequences(3), Sequences(3, pad=False), Sequences(1, before=1), ReturnsToEnd(1)],
)
def test_a_read_that_follows_links_names_the_likely_cause(mistake, cause, view):
    mistake(buffer := EpisodeBuffer(1000, view=view, seed=0))
    before = snapshot(buffer), buffer.stats()
    reads = [buffer.sample, buffer.sample_batch, lambda k: buffer.get([k]), buffer.epoch]
    for read in reads * 2:
        with pytest.raises(ValidationError, match=cause):
            list(read(2))
    assert (snapshot(buffer), buffer.stats()) == before


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES)
def test_the_mistake_matters_only_once_there_is_a_view_even_after_resume(mistake, cause, tmp_path):
    mistake(buffer := EpisodeBuffer(1000))
    assert len(buffer.sample(200)) == 200
    assert buffer.sample_batch(8).data.reward.tolist() == [1] * 8
    buffer.save(tmp_path / "buffer.npz")
    (restored := EpisodeBuffer(200)).restore(tmp_path / "buffer.npz")
    for each in (copy.deepcopy(buffer), restored, buffer):
        each.view = THREE_STEPS
        with pytest.raises(ValidationError, match=cause):
            each.sample(1)
        with pytest.raises(ValidationError, match=cause):
            each.get([0])


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES)
def test_a_checkpoint_with_a_view_does_not_hide_the_mistake(mistake, cause, tmp_path):
    buffer, restored = (EpisodeBuffer(1000, view=THREE_STEPS) for _ in range(2))
    mistake(buffer)
    buffer.save(tmp_path / "saved.npz")
    restored.restore(tmp_path / "saved.npz")
    with pytest.raises(ValidationError, match=cause):
        restored.sample_batch(8)


@pytest.mark.parametrize("rollouts", [1, 2, 3])
@pytest.mark.parametrize("capacity", [100, 200, 300, 1000])
def test_rollout_after_rollout_with_no_streams_is_an_error(capacity, rollouts):
    buffer = EpisodeBuffer(capacity, view=THREE_STEPS)
    for obs in np.arange(200 * rollouts).reshape(rollouts, 200):
        buffer.append_batch(columns(obs, obs + 1))
    with pytest.raises(ValidationError, match="streams"):
        buffer.sample_batch(8)


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES)
def test_a_draw_with_hindsight_names_the_likely_cause(mistake, cause):
    mistake(buffer := EpisodeBuffer(1000, hindsight=Hindsight(np.subtract)))
    for read in [buffer.sample, buffer.sample_batch, buffer.epoch] * 2:
        with pytest.raises(ValidationError, match=cause):
            list(read(8))


def test_hindsight_follows_links_too():
    goals = [{"achieved_goal": k, "desired_goal": 0} for k in range(40)]
    buffer = EpisodeBuffer(99, hindsight=Hindsight(np.subtract))
    buffer.extend(map(step, goals[::2], goals[1::2]))
    with pytest.raises(ValidationError, match="stream"):
        buffer.sample(1)


@pytest.mark.parametrize("clear", [False, True])
def test_a_mistake_that_starts_late_is_noticed(clear):
    buffer = EpisodeBuffer(2000, view=THREE_STEPS)
    buffer.append_batch(columns(np.arange(2000), np.arange(1, 2001)), streams=0)
    buffer.sample(1)
    if clear:
        buffer.clear()
    two_envs_on_one_stream(buffer, 10 if clear else 600)
    with pytest.raises(ValidationError, match="stream"):
        buffer.sample(1)


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("length", [1, 2, 15])
def test_it_takes_eight_ends_in_a_row_whatever_else_is_stored(length, reads, streams):
    buffer = EpisodeBuffer(9000, view=THREE_STEPS)
    buffer.append_batch(columns(np.arange(5000), np.arange(1, 5001)), streams=9)
    for time in range(8 * length):
        for stream in range(streams):
            place = time % length if stream == 0 else time
            buffer.append(step(place, place + 1), stream)
        if reads:
            buffer.get([0])
    assert buffer.get([0]).reward == 1.75  # The eighth episode is still open.
    buffer.append(step(0, 1))
    with pytest.raises(ValidationError, match=r"8 in a row.*stream 0.*`truncated`.*`end_episode`"):
        buffer.get([0])


@pytest.mark.parametrize("ending", ["flag", "end_episode", "long"])
def test_one_sound_episode_breaks_the_run(ending):
    buffer = EpisodeBuffer(1000, view=THREE_STEPS)
    for _ in range(3):
        buffer.extend(walk(0, 5) * 7 + walk(0, 16 if ending == "long" else 5))
        if ending == "flag":
            buffer.update(buffer.stored_ids()[-1:], {"truncated": [True]})
        elif ending == "end_episode":
            buffer.end_episode()
    assert buffer.get(range(5)).reward.tolist() == [1.75, 1.75, 1.75, 1.5, 1]


def test_the_refusal_lasts_until_the_run_is_dropped_or_flagged():
    buffer = filled(EpisodeBuffer(20, view=THREE_STEPS), walk(0, 2) * 8 + walk(0, 5))
    mended = copy.deepcopy(buffer)
    with pytest.raises(ValidationError, match="8 in a row"):
        buffer.get([10])
    buffer.append(step(5, 6))  # It drops the last step of the first episode.
    mended.update([9], {"truncated": [True]})
    assert buffer.get([10]).reward == mended.get([10]).reward == 1.5


@pytest.mark.parametrize("good", [0, 50_000])
def test_four_envs_that_take_turns_of_two_steps_on_one_stream(good):
    buffer, times = EpisodeBuffer(100_000, view=NStep(5, gamma=1)), np.arange(40_000)
    buffer.append_batch(columns(np.arange(good), np.arange(1, good + 1)), streams=0)
    obs = times // 2 % 4 * 10**6 + times // 8 * 2 + times % 2
    buffer.append_batch(columns(obs, obs + 1), streams=0)
    with pytest.raises(ValidationError, match="`stream`"):
        buffer.sample_batch(32)


def test_observations_that_are_often_one_ulp_off():
    rng, buffer = np.random.default_rng(0), EpisodeBuffer(1000, view=NStep(5, gamma=1))
    values = rng.random(1001)
    next_obs = np.where(rng.random(1000) < 0.45, np.nextafter(values[1:], 2), values[1:])
    buffer.append_batch(columns(values[:-1], next_obs), streams=0)
    with pytest.raises(ValidationError, match="trust_flags"):
        buffer.sample_batch(32)


@pytest.mark.parametrize("reads_first", [False, True])
def test_an_earlier_read_changes_no_verdict(reads_first):
    buffer = filled(EpisodeBuffer(5000, view=THREE_STEPS), walk(0, 1000))
    for times in [495, 25] if reads_first else [520]:
        two_envs_on_one_stream(buffer, times)
        with pytest.raises(ValidationError, match="`stream`"):
            buffer.sample(1)


@pytest.mark.parametrize("kind", [EpisodeBuffer, Overriding])
@pytest.mark.parametrize(("steps", "envs"), [(32, 8), (2, 8), (24, 500), (200, 1)])
def test_a_rollout_of_several_envs_that_is_flattened_time_first(kind, steps, envs):
    rng, buffer = np.random.default_rng(0), kind(20_000, view=THREE_STEPS)
    obs = rng.random((steps + 1, envs, 3))
    flat = columns(obs[:-1].reshape(-1, 3), obs[1:].reshape(-1, 3))
    buffer.append_batch(flat._replace(terminated=rng.random(steps * envs) < 0.05))
    merged = EpisodeBuffer(20_000, view=THREE_STEPS)
    merged.extend(buffer)
    for each in (buffer, merged):
        with pytest.raises(ValidationError, match="`streams`"):
            each.sample_batch(4)


def test_envs_that_only_look_like_a_rollout_are_cleared_by_their_next_step():
    buffer, obs = EpisodeBuffer(100, view=THREE_STEPS), np.arange(8)
    for time in range(3):
        buffer.append_batch(columns(obs + time, obs + time + 1))
    assert buffer.get(range(8)).reward.tolist() == [1.75] * 8


def test_1024_envs_in_a_small_grid_at_their_first_step_are_no_mistake():
    rng, buffer = np.random.default_rng(0), EpisodeBuffer(2000, view=THREE_STEPS)
    obs = rng.integers(16, size=1024)
    buffer.append_batch(columns(obs, (obs + rng.choice([-4, -1, 1, 4], 1024)) % 16))
    assert buffer.sample_batch(1024).data.reward.tolist() == [1] * 1024


def test_4096_envs_that_are_reset_by_hand_at_once_are_no_mistake():
    rng, buffer = np.random.default_rng(0), EpisodeBuffer(30_000, view=THREE_STEPS)
    for obs in rng.random((3, 3, 4096)):
        buffer.append_batch(columns(obs[0], obs[1]))
        buffer.append_batch(columns(obs[1], obs[2]))
    assert buffer.get([0, 4096]).reward.tolist() == [1.5, 1]


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize("narrow", [np.float16, np.float32])
def test_an_obs_continues_the_next_obs_that_it_was_rounded_from(count, narrow):
    values = np.random.default_rng(0).random((count + 1, 3))
    buffer = EpisodeBuffer(1000, view=THREE_STEPS)
    buffer.extend(map(step, values[:-1].astype(narrow), values[1:]))
    assert buffer.get(range(count)).reward.tolist() == [1.75] * (count - 2) + [1.5, 1]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("narrow, wide", [(np.float32, np.float64), (np.float16, np.float32)])
def test_a_rounded_obs_continues_in_a_batch_and_between_draws(narrow, wide, at_once):
    values = np.random.default_rng(0).normal(size=(21, 3)).astype(wide)
    steps = columns(values[:-1].astype(narrow), values[1:])
    buffer = EpisodeBuffer(100, view=THREE_STEPS)
    if at_once:
        buffer.append_batch(steps, streams=0)
    for row in () if at_once else zip(*steps[:5], strict=True):
        buffer.append(Step(*row))
        buffer.sample_batch(1)
    assert buffer.get(range(20)).reward.tolist() == [1.75] * 18 + [1.5, 1]


@pytest.mark.parametrize("count", [2, 200])
def test_an_obs_that_differs_in_the_sign_of_zero_starts_a_new_episode(count):
    buffer = filled(EpisodeBuffer(1000), [step(0.0, 0.0)] * count + [step(-0.0, 0.0)])
    assert [len(episode.ids) for episode in buffer.episodes()] == [count, 1]


def test_with_trust_flags_only_flags_and_end_episode_end_an_episode():
    normalised_afresh(buffer := EpisodeBuffer(1000, view=THREE_STEPS, trust_flags=True))
    assert buffer.get(range(200)).reward.tolist() == [1.75] * 198 + [1.5, 1]
    buffer.end_episode()
    filled(buffer, [step(0, 1), step(5, 6, truncated=True), step(6, 7)])
    assert buffer.get(range(203)).reward.tolist() == [1.75] * 198 + [1.5, 1, 1.5, 1, 1]


def test_one_number_puts_a_batch_on_one_stream():
    buffer = EpisodeBuffer(1000, view=THREE_STEPS)
    buffer.append_batch(columns(np.arange(200), np.arange(1, 201)), streams=7)
    buffer.append(step(200, 201), 7)
    assert buffer.get(range(201)).reward.tolist() == [1.75] * 199 + [1.5, 1]


@pytest.mark.parametrize(
    ("obs", "next_obs"),
    [np.random.default_rng(0).random((2, 1024, 4)), np.zeros((2, 8)), (np.zeros(8), np.ones(8))],
)
def test_one_step_of_each_env_is_no_mistake(obs, next_obs):
    buffer = EpisodeBuffer(2000, view=THREE_STEPS)
    buffer.append_batch(columns(obs, next_obs))
    assert buffer.sample_batch(len(obs)).data.reward.tolist() == [1] * len(obs)


@pytest.mark.parametrize("move", [0, 1])
def test_envs_that_all_start_at_one_observation_are_no_mistake(move):
    buffer, zeros = EpisodeBuffer(100, view=THREE_STEPS), np.zeros(8, int)
    for time, reward in enumerate([1, 1.5, 1.75]):
        buffer.append_batch(
            Step(zeros + time * move, zeros, zeros + 1, zeros + (time + 1) * move, zeros)
        )
        assert buffer.get(range(8)).reward.tolist() == [reward] * 8


@pytest.mark.parametrize("length", [16, 20])
def test_longer_episodes_with_no_flags_are_no_mistake(length):
    buffer = EpisodeBuffer(1000, view=THREE_STEPS)
    for each in walk(0, length) * 40:
        buffer.append(each)
        buffer.sample_batch(1)
    returns = [1.75] * (length - 2) + [1.5, 1]
    assert buffer.get(buffer.stored_ids()).reward.tolist() == returns * 40
    stats = buffer.stats()
    assert (stats.episodes, stats.mean_length, stats.unflagged_resets) == (40, length, 39)


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("view", [THREE_STEPS, Sequences(12), Sequences(3, before=2, stride=3)])
def test_reads_in_a_long_loop_see_every_step_so_far(width, view):
    """Linking waits for a read that needs it, and takes envs in lockstep many rounds at a time."""
    rng, buffer = np.random.default_rng(0), EpisodeBuffer(150, view=view)
    oracle, obs = EpisodeOracle(150, buffer.sampler, view, None, False), rng.random(width)
    for _ in range(100):
        for _ in range(pick(rng, [1, 1, 1, 2, 12])):
            next_obs, ended = rng.random(width), rng.random(width) < 0.08
            batch = Step(obs, obs, rng.integers(4, size=width), next_obs, ended, ended)
            buffer.append_batch(batch)
            oracle.write_steps([Step(*row) for row in zip(*batch[:6], strict=True)], range(width))
            obs = np.where(rng.random(width) < 0.02, rng.random(width), next_obs)
        id_ = pick(rng, oracle.ids[-pick(rng, [5, 30, 150]) :])
        assert_exact(buffer.get([id_]), stack([oracle.read(id_)[0]]))
        assert buffer.count_drawable() == len(oracle.drawable())
    oracle.check_stats(buffer)
