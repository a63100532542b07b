"""`SB3ReplayBuffer` by itself, with Stable-Baselines3's own buffers as the oracle."""

import copy
import pickle
from collections import OrderedDict

import attrs
import numpy as np
import pytest

from rlparts import (
    Bits,
    EpisodeBuffer,
    Frames,
    Hindsight,
    Prioritized,
    Sampler,
    Sequences,
    ValidationError,
)
from rlparts.nest import map_leaves

pytest.importorskip("stable_baselines3")
import gymnasium as gym
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rlparts.integrations.sb3 import SB3ReplayBuffer

BOX, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (2, 5, 5), np.uint8)
DICT = spaces.Dict(box=BOX, image=IMAGE, choice=spaces.Discrete(4), bits=spaces.MultiBinary(2))
SPACES = {
    "box": (BOX, spaces.Discrete(3)),
    "float64": (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
    "discrete": (spaces.Discrete(3), BOX),
    "multidiscrete": (spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([2, 5])),
    "multibinary": (spaces.MultiBinary([2, 3]), spaces.MultiBinary(3)),
    "image": (IMAGE, spaces.Discrete(3)),
    "dict": (DICT, BOX),
}
THREE_STEPS = {"n_steps": 3, "gamma": 0.9}


class Blank(gym.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, False, {}


class Counting(Blank):
    """It shows 0 after a reset, and 1 after a step."""

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}


class RandomEnv(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, ends = self.np_random.normal() * 5, self.np_random.random(2) < 0.15
        return self.observation_space.sample(), reward, *ends.tolist(), {}


def rollout(observation_space, action_space, n_envs, steps=45):
    """The calls of `add` that a model makes, and a `VecNormalize` that has seen them."""
    env = DummyVecEnv([lambda: RandomEnv(observation_space, action_space)] * n_envs)
    is_dict = isinstance(observation_space, spaces.Dict)
    norm_obs = is_dict or (isinstance(observation_space, spaces.Box) and observation_space != IMAGE)
    keys = [k for k in observation_space if observation_space[k] == BOX] if is_dict else None
    normalizer = VecNormalize(env, norm_obs=norm_obs, norm_obs_keys=keys, clip_reward=0.5)
    env.seed(0)
    env.action_space.seed(0)
    normalizer.reset()
    for _ in range(20):
        normalizer.step(np.zeros(n_envs))
    calls, obs = [], env.reset()
    for _ in range(steps):
        action = np.array([env.action_space.sample() for _ in range(n_envs)])
        new_obs, reward, done, infos = env.step(action)
        next_obs = copy.deepcopy(new_obs)
        for i in done.nonzero()[0]:
            last = infos[i]["terminal_observation"]
            for part, value in (
                ((next_obs[k], last[k]) for k in last) if is_dict else [(next_obs, last)]
            ):
                part[i] = value
        calls.append((obs, next_obs, action, reward, done, infos))
        obs = new_obs
    return calls, normalizer


class EveryRow(Sampler):
    def draw(self, count, batch_size, rng, priorities):
        return np.arange(count), None


def filled(calls, pair=SPACES["box"], kind=SB3ReplayBuffer, **options):
    n_envs = len(calls[0][3])
    replay = kind(30 * n_envs + n_envs // 2, *pair, "cpu", n_envs, **options)
    for call in copy.deepcopy(calls):
        replay.add(*call)
    return replay


def oldest_first(replay, env=None):
    samples, ids, _ = replay.sample_batch(len(replay.buffer), env)
    return map_leaves(lambda _, tensor: tensor[ids.argsort()], samples)


def every_row(calls, pair=SPACES["box"], env=None, **options):
    return oldest_first(filled(calls, pair, sampler=EveryRow(), **options), env)


def every_stock_row(stock, env, monkeypatch):
    times = np.repeat((stock.pos + np.arange(stock.buffer_size)) % stock.buffer_size, stock.n_envs)
    with monkeypatch.context() as patch:  # The stock buffer draws the envs apart from the times.
        patch.setattr(np.random, "randint", lambda *a, **k: np.arange(len(times)) % stock.n_envs)
        return stock._get_samples(times, env)


def assert_same(ours, expected, tolerance=0.0):
    assert type(ours) is type(expected)
    torch.testing.assert_close(ours._asdict(), expected._asdict(), rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def calls():
    return rollout(*SPACES["box"], 1)[0]


@pytest.mark.parametrize("time_limits", [True, False])
@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("name", SPACES)
def test_same_rows_shapes_and_dtypes_as_the_stock_buffers(name, n_envs, time_limits, monkeypatch):
    calls, normalizer = rollout(*SPACES[name], n_envs)
    assert any(info["TimeLimit.truncated"] for call in calls[15:] for info in call[5])
    kinds = [(buffers.DictReplayBuffer if name == "dict" else buffers.ReplayBuffer, {})]
    if name != "dict":
        kinds += [(buffers.NStepReplayBuffer, {"n_steps": n, "gamma": 0.9}) for n in (1, 3, 10)]
    for kind, options in kinds:
        options = options | {"handle_timeout_termination": time_limits}
        stock = filled(calls, SPACES[name], kind, **options)
        for env in (None, normalizer):
            ours = every_row(calls, SPACES[name], env, **options)
            assert_same(
                ours, every_stock_row(stock, env, monkeypatch), 1e-5 if len(options) > 1 else 0
            )


def test_n_step_with_dict_observations_matches_the_stock_buffer_on_one_key(monkeypatch):
    calls, _ = rollout(DICT, BOX, 4)
    boxes = [(obs["box"], next_obs["box"], *rest) for obs, next_obs, *rest in calls]
    stock = filled(boxes, (BOX, BOX), buffers.NStepReplayBuffer, **THREE_STEPS)
    ours = every_row(calls, (DICT, BOX), **THREE_STEPS)
    ours = buffers.ReplayBufferSamples(ours[0]["box"], ours[1], ours[2]["box"], *ours[3:])
    assert_same(ours, every_stock_row(stock, None, monkeypatch), 1e-5)


@pytest.mark.parametrize("steps", [7, 30, 45])
def test_counters_follow_the_stock_buffer(steps):
    calls, _ = rollout(*SPACES["box"], 4, steps)
    ours, stock = filled(calls), filled(calls, kind=buffers.ReplayBuffer)
    for _ in range(2):
        assert (ours.size(), ours.pos, ours.full) == (stock.size(), stock.pos, stock.full)
        ours.reset()
        stock.reset()


def test_the_draw_is_with_replacement_and_follows_numpys_global_seed(calls):
    def rewards(global_seed, **options):
        np.random.seed(global_seed)
        return filled(calls, **options).sample(64).rewards

    assert torch.equal(rewards(0), rewards(0))
    assert not torch.equal(rewards(0), rewards(1))
    assert torch.equal(rewards(0, seed=0), rewards(1, seed=0))


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.tolist(),
        lambda array: array.astype(np.float64),
        lambda array: torch.tensor(array, dtype=torch.float32, requires_grad=True),
        lambda array: array.reshape(len(array), -1),
        lambda array: array[0] if len(array) == 1 else array,
    ],
    ids=["lists", "float64", "tensors", "columns", "no axis for one env"],
)
def test_other_forms_of_input_give_the_same_rows(change, n_envs):
    calls, _ = rollout(*SPACES["box"], n_envs)
    replay = SB3ReplayBuffer(30 * n_envs, *SPACES["box"], "cpu", n_envs, sampler=EveryRow())
    for *arrays, infos in calls:
        replay.add(*map(change, arrays), tuple(infos))
    assert_same(oldest_first(replay), every_row(calls))


@pytest.mark.parametrize("n_envs", [1, 4])
def test_a_dict_of_infos_with_and_without_time_limits(n_envs):
    calls, _ = rollout(*SPACES["box"], n_envs)
    flagged, cleanrl, key = [], [], "TimeLimit.truncated"
    for *arrays, done, infos in calls:
        timeouts = np.array([info[key] for info in infos])
        flagged.append((*arrays, done, {key: timeouts}))
        cleanrl.append((*arrays, done & ~timeouts, {"lives": timeouts}))
    expected = every_row(calls, **THREE_STEPS)
    assert_same(every_row(flagged, **THREE_STEPS), expected)
    for handle in (True, False):
        assert_same(every_row(cleanrl, handle_timeout_termination=handle, **THREE_STEPS), expected)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_a_time_limit_ends_the_window_even_if_the_reset_looks_the_same(n_envs):
    zeros, ones = np.zeros(n_envs, int), np.ones(n_envs)
    call = zeros, zeros, zeros, ones, ones, [{"TimeLimit.truncated": True}] * n_envs
    rows = every_row([call] * 3, [spaces.Discrete(2)] * 2, **THREE_STEPS)
    assert (rows.rewards == 1).all() and not rows.dones.any()


def test_optimize_memory_usage_stores_each_observation_once():
    pair = spaces.Box(0, 255, (4, 20, 20), np.uint8), spaces.Discrete(2)
    calls, _ = rollout(*pair, 1)
    assert_same(every_row(calls, pair, optimize_memory_usage=True), every_row(calls, pair))
    assert filled(calls, pair, optimize_memory_usage=True).buffer.frames == Frames(1)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, np.zeros((2, 3), np.float32), r"obs: expected shape \(1, 3\)"),
        (1, np.zeros((3, 1), np.float32), r"next_obs: expected shape \(1, 3\)"),
        (2, np.zeros(2, int), "action: expected shape"),
        (2, np.array([0.5]), "action"),
        (3, np.zeros(2), "reward: expected shape"),
        (4, np.array([0.5]), "done: expected booleans"),
        (5, None, "infos"),
        (5, [{}, {}], "infos"),
        (5, ["text"], "infos"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(calls, position, value, message):
    replay, call = filled(calls[:2]), list(calls[2])
    call[position] = value
    with pytest.raises(ValidationError, match=message):
        replay.add(*call)
    assert replay.size() == replay.pos == 2


@pytest.mark.parametrize("n_envs", [1, 4])
def test_the_class_and_key_order_of_a_dict_observation_do_not_matter(n_envs):
    calls, _ = rollout(DICT, BOX, n_envs)
    ordered = [(OrderedDict(reversed(obs.items())), *rest) for obs, *rest in calls]
    assert_same(every_row(ordered, (DICT, BOX)), every_row(calls, (DICT, BOX)))


def test_a_dict_observation_must_have_the_keys_of_its_space():
    (call,), _ = rollout(DICT, BOX, 1, steps=1)
    with pytest.raises(ValidationError, match="obs: expected the keys"):
        filled([({"box": call[0]["box"]}, *call[1:])], (DICT, BOX))
    with pytest.raises(ValidationError, match="obs: expected an instance of Mapping"):
        filled([(np.zeros(1), np.zeros(1), *call[2:])], (DICT, BOX))


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (BOX, {"n_steps": 3}, "gamma"),
        (BOX, {"n_steps": 0}, "n_steps"),
        (BOX, {"buffer_class": dict}, "buffer_class"),
        (BOX, {"frames": 4}, "frames"),
        (DICT, {"frames": Frames(2)}, "frames: expected a key among"),
        (DICT, {"optimize_memory_usage": True}, "frames: expected a key among"),
        (spaces.Box(0, 255, (4, 8, 8), np.uint8), {"frames": Frames(4, -1)}, "expected axis=0"),
    ],
)
def test_bad_settings_are_named(space, options, message):
    with pytest.raises(ValidationError, match=message):
        SB3ReplayBuffer(10, space, BOX, **options)


def test_frames_may_lie_along_a_side_where_the_channels_cannot_hold_them():
    side_by_side, frames = spaces.Box(0, 255, (3, 8, 32), np.uint8), Frames(4, axis=2)
    assert SB3ReplayBuffer(10, side_by_side, BOX, frames=frames).buffer.frames == frames


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="nsteps"):
        SB3ReplayBuffer(10, BOX, BOX, nsteps=3)


def test_sample_refuses_to_drop_weights_or_to_read_another_view(calls):
    class Weighted(Sampler):
        def draw(self, count, batch_size, rng, priorities):
            return np.arange(2), [1, 0.5]

    for sampler in (Prioritized(), Weighted()):
        with pytest.raises(ValidationError, match="PrioritizedDQN"):
            filled(calls, sampler=sampler).sample(2)
    replay = filled(calls)
    replay.buffer.view = Sequences(2)
    with pytest.raises(ValidationError, match=r"buffer\.view"):
        replay.sample(2)


def test_sample_batch_gives_the_rows_of_its_ids_and_a_column_of_weights(calls):
    replay = filled(calls, sampler=Prioritized(alpha=1, beta=1, epsilon=0), seed=0)
    replay.buffer.update_priorities(np.arange(15, 45), np.arange(15, 45))
    rows, ids, weights = replay.sample_batch(16)
    assert rows.rewards.tolist() == [calls[i][3].tolist() for i in ids]
    torch.testing.assert_close(weights, torch.tensor(ids.min() / ids).float()[:, None])


def test_tensors_go_to_the_device_that_is_assigned():
    replay = filled(rollout(DICT, BOX, 1, 5)[0], (DICT, BOX), **THREE_STEPS)
    replay.device = torch.device("meta")
    (obs, action, next_obs, *rest), _, weights = replay.sample_batch(2)
    assert all(t.is_meta for t in [*obs.values(), action, *next_obs.values(), *rest, weights])


@attrs.define
class ScaledRewards(EpisodeBuffer):
    scale: float = 1.0

    def append(self, step, stream=0):
        return super().append(step._replace(reward=step.reward * self.scale), stream)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_every_step_goes_through_a_subclass_append(n_envs):
    calls, _ = rollout(*SPACES["box"], n_envs)
    plain = every_row(calls, **THREE_STEPS)
    scaled = every_row(calls, buffer_class=ScaledRewards, scale=2, **THREE_STEPS)
    assert_same(scaled, plain._replace(rewards=plain.rewards * 2))


def test_hindsight_passes_through():
    pair = spaces.Dict(achieved_goal=BOX, desired_goal=BOX), BOX
    hindsight = Hindsight(lambda achieved, desired: -abs(achieved - desired).sum(-1), ratio=1)
    rows = every_row(rollout(*pair, 4)[0], pair, hindsight=hindsight)
    misses = rows.next_observations["achieved_goal"] - rows.observations["desired_goal"]
    torch.testing.assert_close(rows.rewards, -misses.abs().sum(1, keepdim=True))


def test_a_pickle_holds_public_state_alone_and_goes_on_where_it_stopped(calls):
    replay = filled(calls[:20], seed=0, **THREE_STEPS)
    assert not [name for name in replay.__getstate__() if name.startswith("_")]
    loaded = pickle.loads(pickle.dumps(replay))
    for call in calls[20:]:
        loaded.add(*call)
    assert (loaded.n_steps, loaded.gamma) == (3, 0.9)
    assert_same(loaded.sample(64), filled(calls, seed=0, **THREE_STEPS).sample(64))


def test_a_spec_changes_how_a_field_is_kept_and_not_its_values():
    calls, _ = rollout(DICT, BOX, 4)
    for spec in {"obs.bits": Bits()}, {"obs": {"bits": Bits()}}:
        assert_same(every_row(calls, (DICT, BOX), spec=spec), every_row(calls, (DICT, BOX)))


def test_each_part_of_a_batch_has_old_and_new_rows():
    replay = SB3ReplayBuffer(1000, spaces.Discrete(1001), spaces.Discrete(2), "cpu", seed=0)
    for k in range(1000):
        replay.add(k, k + 1, 0, 0, False, [{}])
    assert (abs(replay.sample(1024).observations.reshape(4, -1).float().mean(1) - 500) < 80).all()


# Scripts with no model


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_cleanrl_script_cannot_store_resets_as_transitions(task, mode):
    def script():
        wrappers, options = [gym.wrappers.RecordEpisodeStatistics], {"autoreset_mode": mode}
        envs = gym.make_vec(task, 2, "sync", options, wrappers, max_episode_steps=30)
        replay = SB3ReplayBuffer(
            999, envs.single_observation_space, envs.single_action_space, n_envs=2
        )
        obs, _ = envs.reset(seed=0)
        for _ in range(100):
            actions = envs.action_space.sample()
            next_obs, rewards, terminated, _, infos = envs.step(actions)
            replay.add(obs, next_obs, actions, rewards, terminated, infos)
            obs = next_obs
        return replay.size()

    if mode == "SameStep":
        assert script() == 100
    else:
        with pytest.raises(ValidationError, match=r"the reset of env.*SameStep"):
            script()


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
@pytest.mark.parametrize("make", [Blank, Counting])
def test_a_script_that_passes_no_truncations_still_ends_its_short_episodes(make, mode, n_envs):
    def limited():
        env = gym.wrappers.TimeLimit(make(), 2)
        return gym.wrappers.RecordEpisodeStatistics(env) if mode == "Disabled" else env

    envs = gym.vector.SyncVectorEnv([limited] * n_envs, autoreset_mode=mode)
    pair = envs.single_observation_space, envs.single_action_space
    replay = SB3ReplayBuffer(
        99, *pair, n_envs=n_envs, handle_timeout_termination=False, **THREE_STEPS
    )
    obs, _ = envs.reset(seed=0)
    for _ in range(40):
        actions = envs.action_space.sample()
        next_obs, rewards, terminated, truncated, infos = envs.step(actions)
        final = np.stack(infos.get("final_obs", next_obs))
        replay.add(obs, final, actions, rewards, terminated, infos)
        obs = envs.reset()[0] if mode == "Disabled" and truncated.any() else next_obs
    lengths = replay.buffer.get(np.arange(40 * n_envs)).mask.sum(1)
    assert lengths.reshape(40, n_envs).T.tolist() == [[2, 1] * 20] * n_envs
    assert not replay.sample(64).dones.any() and not replay.dones.any()
