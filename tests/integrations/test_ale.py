"""`record` on ALE. The oracle is an env of one game with the same seed, stepped by hand."""

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Frames, Step, ValidationError

pytest.importorskip("ale_py")
import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode as Mode

from rlparts.integrations.gymnasium import record
from tests.integrations.test_gymnasium import ByStream, Logged, bits, play_single, scribble


def atari(game, count, **options):
    return AtariVectorEnv(game, count, num_threads=1, **options)


def assert_stream_replays(steps, game, seed, **options):
    """Give the same actions to an env of its own, whose resets show in its frame counter."""
    env = atari(game, 1, **options)
    obs, info = env.reset(seed=seed)
    pending = list(steps)
    while pending:
        frame = info["episode_frame_number"]
        next_obs, reward, terminated, truncated, info = env.step(np.array([pending[0].action]))
        if info["episode_frame_number"] > frame:
            step = Step(obs[0], pending[0].action, reward[0], next_obs[0], *terminated, *truncated)
            assert bits(pending.pop(0)) == bits(step)
        obs = next_obs


def test_pong_under_gymnasium_s_own_wrappers_stores_its_log():
    log, buffer = [], EpisodeBuffer(200, frames=Frames(4))
    env = gym.make("ALE/Pong-v5", obs_type="grayscale", max_episode_steps=40)
    env = Logged(gym.wrappers.FrameStackObservation(env, 4), log)
    play_single(record(env, buffer), 150)
    assert any(step.truncated for step in log)
    assert bits(list(buffer)) == bits(log)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [Mode.NEXT_STEP, Mode.SAME_STEP], ids=lambda mode: mode.name)
@pytest.mark.parametrize(
    ("game", "options", "batch_size"),
    [
        ("pong", {"max_num_frames_per_episode": 300}, 3),
        ("pong", {"max_num_frames_per_episode": 200}, 2),
        ("breakout", {"life_loss_info": True}, 3),
        ("breakout", {"episodic_life": True}, 2),
    ],
    ids=["pong", "pong in subsets", "life_loss_info", "episodic_life in subsets"],
)
def test_ale_s_vector_env_stores_what_each_game_gives_alone(mode, game, options, batch_size):
    buffer, rng = ByStream(1000, frames=Frames(4)), np.random.default_rng(0)
    base = atari(game, 3, batch_size=batch_size, autoreset_mode=mode, **options)
    envs, ends = record(base, buffer, first_stream=1), 0
    envs.reset(seed=0)
    for turn in range(170):
        actions = rng.integers(1, 4 if game == "pong" else 2, size=batch_size)
        obs, _, terminated, truncated, _ = (
            envs.step(actions) if turn % 2 else envs.send(actions) or envs.recv()
        )
        ends += (terminated | truncated).sum()
        scribble((obs, actions))
    assert sum(step.terminated or step.truncated for step in buffer) == ends >= 3
    assert len(buffer) >= 170 * batch_size - 1 - ends * (mode is Mode.NEXT_STEP)
    for env_id in range(3):
        assert_stream_replays(buffer.of(1 + env_id), game, env_id, **options)


def test_ale_s_partial_reset_leaves_the_other_game_s_reset_to_come():
    buffer, actions = ByStream(100), np.array([0, 0])
    envs = record(atari("pong", 2, max_num_frames_per_episode=12, noop_max=0), buffer)
    envs.reset(seed=0)
    while not envs.step(actions)[3].all():
        pass
    stored = len(buffer)
    obs, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(actions), envs.step(actions)
    assert buffer.streams[stored:] == [0, 0, 1]
    np.testing.assert_array_equal(buffer[stored].obs, obs[0])


def test_ale_s_calls_out_of_order_are_refused():
    whole = record(atari("pong", 1), EpisodeBuffer(10))
    subsets = record(atari("pong", 2, batch_size=1), EpisodeBuffer(10))
    for envs in whole, subsets:
        envs.reset()
        with pytest.raises(ValidationError, match="nothing sent"):
            envs.recv()
    whole.send(np.array([0]))
    with pytest.raises(ValidationError, match="not finished"):
        whole.send(np.array([0]))
    for envs in whole, subsets:
        with pytest.raises(ValidationError, match="in flight"):
            envs.reset()
    whole.recv(), whole.reset()


def test_ale_keeps_extras_until_their_rows_come_back():
    buffer = EpisodeBuffer(100)
    envs = record(atari("pong", 3, batch_size=2, max_num_frames_per_episode=60), buffer)
    obs, _ = envs.reset(seed=0)
    for _ in range(30):
        obs, *_ = envs.step(np.zeros(2, int), extras={"seen": obs})
    assert 40 < len(buffer) < 59
    assert all((step.extras["seen"] == step.obs).all() for step in buffer)
