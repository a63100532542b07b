"""Steps that were appended in the wrong way never quietly give windows of one step."""

import copy

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Hindsight, NStep, Sequences, Step, ValidationError
from tests.episodes.oracle import EpisodeOracle, stack
from tests.episodes.test_episodes import step
from tests.episodes.test_sequences import walk
from tests.helpers import filled, snapshot
from tests.replay.documented import ReturnsToEnd
from tests.replay.oracle import assert_exact, pick

THREE_STEPS = NStep(3, gamma=0.5)


def columns(obs, next_obs):
    return Step(obs, np.zeros(len(obs)), np.ones(len(obs)), next_obs, np.zeros(len(obs), bool))


def one_rollout_as_a_batch(buffer):
    buffer.append_batch(columns(np.arange(200), np.arange(1, 201)))


def two_envs_on_one_stream(buffer, times=100):
    filled(buffer, [step(start + k, start + k + 1) for k in range(times) for start in (0, 1000)])


def normalised_afresh(buffer):
    filled(buffer, [step(k / (k + 1), (k + 1) / (k + 1)) for k in range(200)])


MISTAKES = [
    (one_rollout_as_a_batch, "`streams"),
    (two_envs_on_one_stream, "`stream`"),
    (normalised_afresh, "trust_flags"),
]


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES)
@pytest.mark.parametrize(
    "view", [THREE_STEPS, Sequences(3), Sequences(1, before=1), ReturnsToEnd(1)]
)
def test_a_read_that_follows_links_names_the_likely_cause(mistake, cause, view):
    mistake(buffer := EpisodeBuffer(1000, view=view, seed=0))
    before = snapshot(buffer), buffer.stats()
    reads = [buffer.sample, buffer.sample_batch, lambda k: buffer.get([k]), buffer.epoch]
    for read in reads:
        with pytest.raises(ValidationError, match=cause):
            list(read(2))
    assert (snapshot(buffer), buffer.stats()) == before


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES)
def test_the_mistake_matters_only_once_there_is_a_view_even_after_resume(mistake, cause, tmp_path):
    mistake(buffer := EpisodeBuffer(1000))
    assert len(buffer.sample(200)) == 200
    buffer.save(tmp_path / "buffer.npz")
    (restored := EpisodeBuffer(200)).restore(tmp_path / "buffer.npz")
    for each in (copy.deepcopy(buffer), restored, buffer):
        each.view = THREE_STEPS
        with pytest.raises(ValidationError, match=cause):
            each.sample(1)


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


@pytest.mark.parametrize(("resets", "continued", "refused"), [(7, 0, 0), (8, 7, 1), (8, 8, 0)])
def test_it_takes_eight_resets_and_a_majority(resets, continued, refused):
    steps = walk(0, continued + 1) + [step(100 * k, 0.5) for k in range(1, resets + 1)]
    buffer = filled(EpisodeBuffer(99, view=THREE_STEPS), steps)
    assert buffer.stats().unflagged_resets == resets
    if refused:
        with pytest.raises(ValidationError, match="8 of 15"):
            buffer.sample(1)
    else:
        assert buffer.get([len(steps) - 2]).reward == 1


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize("narrow", [np.float16, np.float32])
def test_an_obs_continues_the_next_obs_that_it_was_rounded_from(count, narrow):
    values = np.random.default_rng(0).random((count + 1, 3))
    buffer = EpisodeBuffer(1000, view=THREE_STEPS)
    buffer.extend(map(step, values[:-1].astype(narrow), values[1:]))
    assert buffer.get(range(count)).reward.tolist() == [1.75] * (count - 2) + [1.5, 1]


@pytest.mark.parametrize("count", [2, 200])
def test_an_obs_that_differs_in_the_sign_of_zero_starts_a_new_episode(count):
    buffer = filled(EpisodeBuffer(1000), [step(0.0, 0.0)] * count + [step(-0.0, 0.0)])
    assert [len(episode.ids) for episode in buffer.episodes()] == [count, 1]


def test_with_trust_flags_only_flags_and_end_episode_end_an_episode():
    normalised_afresh(buffer := EpisodeBuffer(1000, view=THREE_STEPS, trust_flags=True))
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


def test_episodes_with_no_flags_are_no_mistake():
    buffer = filled(EpisodeBuffer(1000, view=THREE_STEPS), walk(0, 5) * 40)
    assert buffer.get(range(200)).reward.tolist() == [1.75, 1.75, 1.75, 1.5, 1] * 40
    stats = buffer.stats()
    assert (stats.episodes, stats.mean_length, stats.unflagged_resets) == (40, 5, 39)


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
            obs = np.where(rng.random(width) < 0.03, rng.random(width), next_obs)
        id_ = pick(rng, oracle.ids[-pick(rng, [5, 30, 150]) :])
        assert_exact(buffer.get([id_]), stack([oracle.read(id_)[0]]))
        assert buffer.count_drawable() == len(oracle.drawable())
    oracle.check_stats(buffer)
