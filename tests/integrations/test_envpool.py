"""`record` on envpool. The oracle is a pool of one env with the same seed, stepped by hand."""

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Step, ValidationError

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
envpool = pytest.importorskip("envpool")

from rlparts.integrations.gymnasium import record  # noqa: E402
from tests.integrations.test_gymnasium import ByStream, bits, scribble, window_lengths  # noqa: E402

TASKS = {
    "CartPole-v1": {"max_episode_steps": 14},
    "Breakout-v5": {"episodic_life": True},
    "MiniGrid-Empty-5x5-v0": {"max_episode_steps": 9},
}


def pool(task="CartPole-v1", count=4, seed=0, **options):
    return envpool.make_gymnasium(
        task, num_envs=count, num_threads=1, seed=seed, **TASKS[task] | options
    )


def first(batch):
    return {key: part[0] for key, part in batch.items()} if isinstance(batch, dict) else batch[0]


def assert_replays(steps, task, seed):
    env = pool(task, 1, seed)
    obs, _ = env.reset()
    for step in steps:
        next_obs, reward, terminated, truncated, _ = env.step(np.array([step.action]))
        expected = Step(
            first(obs), step.action, *map(first, (reward, next_obs, terminated, truncated))
        )
        assert bits(step[:6]) == bits(expected[:6]) and step.extras["action"] == step.action
        obs = env.step(np.zeros(1, int))[0] if terminated or truncated else next_obs


@pytest.mark.parametrize(
    "task",
    ["CartPole-v1", pytest.param("Breakout-v5", marks=pytest.mark.slow), "MiniGrid-Empty-5x5-v0"],
)
@pytest.mark.parametrize("way", ["step", "subsets", "async step", "send and recv"])
def test_each_stream_holds_what_its_env_gives_alone(task, way):
    buffer, rng = ByStream(1000), np.random.default_rng(0)
    in_turns = way in ("async step", "send and recv")
    envs = record(pool(task, 3, batch_size=2 if in_turns else 3), buffer, first_stream=2)
    if way == "send and recv":
        envs.async_reset()
    info = envs.recv()[-1] if way == "send and recv" else envs.reset()[1]
    rows = ends = 0
    for _ in range(80):
        ids = rng.permutation(3)[:2] if way == "subsets" else info["env_id"]
        actions = rng.integers(2, size=len(ids)).astype(rng.choice([np.int32, np.int64]))
        extras = {"action": actions, "note": ["text"] * len(ids)}
        if way == "send and recv":
            envs.send(actions, ids, extras=extras)
            scribble(actions)
            result = envs.recv()
        else:
            result = envs.step(actions, None if way == "step" else ids, extras=extras)
        obs, _, terminated, truncated, info = result
        rows, ends = rows + len(ids), ends + (terminated | truncated).sum()
        scribble(obs)
    assert sum(step.terminated or step.truncated for step in buffer) == ends >= 3
    assert len(buffer) >= rows - ends - 1
    for env_id in range(3):
        assert_replays(buffer.of(2 + env_id), task, env_id)


@pytest.mark.parametrize(
    "which", [{"env_id": [1]}, {"options": {"reset_mask": np.array([False, True])}}]
)
def test_a_partial_reset_ends_only_those_episodes(which):
    buffer = EpisodeBuffer(10)
    envs = record(pool(count=2), buffer)
    envs.reset(), envs.step(np.zeros(2, int))
    obs, _ = envs.reset(**which)
    envs.step(np.zeros(2, int))
    assert (buffer[3].obs == obs[0]).all() and window_lengths(buffer) == [2, 1, 1, 1]


def test_calls_that_would_abort_or_hang_are_refused():
    buffer, actions = EpisodeBuffer(10), np.zeros(2, int)
    envs = record(pool(batch_size=2), buffer)
    with pytest.raises(ValidationError, match="first `reset`"):
        envs.step(actions, [0, 1])
    ids = envs.reset()[1]["env_id"]
    busy = np.setdiff1d(np.arange(4), ids)
    for arguments, cause in [
        ((actions,), "env_id.*None"),
        ((actions, [0, 0]), "different ids"),
        ((actions, [0, 4]), "different ids"),
        ((actions, busy), "wait for an action"),
        ((actions[:1], ids), "actions.*each of 2"),
    ]:
        with pytest.raises(ValidationError, match=cause):
            envs.step(*arguments)
    with pytest.raises(ValidationError, match="in flight"):
        envs.reset()
    envs.recv()
    with pytest.raises(ValidationError, match="for ever"):
        envs.recv()
    with pytest.raises(ValidationError, match="for ever"):
        envs.step(actions[:1], ids[:1])
    envs.step(actions, ids)
    assert len(buffer) == 2


def test_a_pool_that_answers_for_all_takes_one_send_at_a_time():
    envs = record(pool(count=2), EpisodeBuffer(10))
    envs.reset(), envs.send(np.zeros(1, int), [0])
    with pytest.raises(ValidationError, match="in flight"):
        envs.send(np.zeros(1, int), [1])
    assert envs.recv()[-1]["env_id"].tolist() == [0]


def test_actions_can_name_their_envs_and_must_keep_their_form():
    buffer = EpisodeBuffer(10)
    envs = record(pool(count=2), buffer)
    envs.reset()
    envs.step({"action": np.int32([1]), "env_id": np.int32([1])}, extras=np.zeros((1, 2)))
    assert len(buffer) == 1 and buffer[0].action == {"action": 1}
    for extras in None, np.zeros((1, 1)):
        with pytest.raises(ValidationError, match=r"^extras"):
            envs.step({"action": np.int32([1])}, [0], extras=extras)
