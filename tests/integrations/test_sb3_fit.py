"""What subclasses, callbacks, SBX and saved files expect of a stock buffer."""

import copy
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rlparts import Bits, EpisodeBuffer, Frames, Hindsight, Prioritized, ValidationError

pytest.importorskip("stable_baselines3")
import gymnasium as gym
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env

from rlparts.integrations import sb3
from rlparts.integrations.sb3 import PrioritizedDQN, SB3ReplayBuffer
from rlparts.integrations.sb3.lazy_array import LazyArray
from tests.integrations.test_sb3_buffer import (
    BOX,
    DICT,
    SPACES,
    THREE_STEPS,
    assert_same,
    every_row,
    filled,
    rollout,
)
from tests.integrations.test_sb3_models import model_of, parameters

SAVED = Path(__file__).parent.parent / "saved"
ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"


# The stock arrays


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("name", SPACES)
def test_the_arrays_are_the_stock_ones(name, n_envs, lazy, monkeypatch):
    if lazy:
        monkeypatch.setattr(sb3.arrays, "_MAX_EAGER_BYTES", 0)
        monkeypatch.setattr(sb3.arrays, "_CHUNK_BYTES", 100)
    calls, _ = rollout(*SPACES[name], n_envs)
    kind = buffers.DictReplayBuffer if name == "dict" else buffers.ReplayBuffer
    ours = SB3ReplayBuffer(30 * n_envs, *SPACES[name], "cpu", n_envs, **THREE_STEPS)
    for count in 0, 45, 7:  # After a `reset`, ids go on while positions start again.
        ours.reset()
        stock = kind(30 * n_envs, *SPACES[name], "cpu", n_envs)
        for call in copy.deepcopy(calls[:count]):
            ours.add(*call), stock.add(*call)
        for field in ARRAYS:
            got, expected = getattr(ours, field), getattr(stock, field)
            for key in expected if isinstance(expected, dict) else [None]:
                a, b = (got, expected) if key is None else (got[key], expected[key])
                assert isinstance(a, LazyArray if lazy else np.ndarray)
                np.testing.assert_array_equal(np.asarray(a), b, strict=True)
                with pytest.raises(ValueError, match=r"read.only"):
                    a[0] = 1
                with pytest.raises(ValueError, match=r"read.only"):
                    a[0][0] = 1
    assert ours.n_steps == 3


@pytest.mark.parametrize(("name", "options"), [("dict", {}), ("discrete", THREE_STEPS)])
def test_an_empty_buffer_that_is_declared_full_gives_no_rows(name, options):
    replay = SB3ReplayBuffer(9, *SPACES[name], "cpu", **options)
    replay.full = True
    with pytest.raises(ValidationError, match="empty"):
        replay.sample(4)


WHOLE = np.arange(5 * 3 * 2 * 2.0).reshape(5, 3, 2, 2)


def lazy_array(reads=None):
    def read(places):
        (reads if reads is not None else []).extend(places.tolist())
        return WHOLE.reshape(15, 2, 2)[places]

    return LazyArray(WHOLE.shape, WHOLE.dtype, read)


@settings(max_examples=300)
@given(
    arrays.basic_indices(WHOLE.shape, allow_newaxis=True)
    | arrays.integer_array_indices(WHOLE.shape[:2])
    | arrays.arrays(bool, st.sampled_from([(5,), (5, 3), ()]))
    | st.tuples(
        st.sampled_from([-1, [0, -2], [True, False, True, False, False], np.s_[1::2], [[1], [1]]]),
        st.sampled_from([0, np.s_[:], [2, 1], None]),
        st.sampled_from([1, [0, 1], ...]),
    )
)
def test_a_lazy_array_is_indexed_as_numpy_does(index):
    np.testing.assert_array_equal(lazy_array()[index], WHOLE[index], strict=True)


def test_a_lazy_array_reads_only_the_indexed_positions_and_acts_as_an_array():
    array = lazy_array(reads := [])
    assert array[-1, 0, 0, 0] == 48 and reads == [12, 13, 14]
    assert array.mean() == np.mean(array) == WHOLE.mean() and (2 * array - array == WHOLE).all()
    assert np.array_equal(list(array), pickle.loads(pickle.dumps(array))) and not array[[]].size
    assert np.array(array).flags.writeable and not array.flags.writeable
    with pytest.raises(IndexError):
        array[5]
    with pytest.raises(ValueError, match="read-only"):
        array += 1


def test_a_callback_reads_one_stack_of_a_large_buffer_in_little_memory():
    pair = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(2)
    calls, _ = rollout(*pair, 1, steps=3)
    replay = SB3ReplayBuffer(10_000, *pair, frames=Frames(4))
    for call in calls:
        replay.add(*call)
    tracemalloc.start()
    newest, total = replay.observations[replay.pos - 1], replay.rewards.sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (newest == calls[-1][0]).all() and peak < 1e6
    assert total == pytest.approx(sum(call[3] for call in calls))


def test_reading_an_array_assigns_no_view_and_passes_an_overridden_get_by():
    class Watchful(EpisodeBuffer):
        def get(self, ids):
            raise AssertionError("the arrays show what is stored")

        def __setattr__(self, name, value):
            assigned.append(name)
            super().__setattr__(name, value)

    assigned, (calls, _) = [], rollout(*SPACES["box"], 1)
    replay = filled(calls, buffer_class=Watchful, **THREE_STEPS)
    assigned.clear()
    assert replay.rewards.any() and assigned == []


# Overrides


@pytest.mark.parametrize("options", [{}, THREE_STEPS])
def test_get_samples_reads_the_stock_positions(options):
    calls, normalizer = rollout(*SPACES["box"], 1)
    kind = buffers.NStepReplayBuffer if options else buffers.ReplayBuffer
    ours, stock = filled(calls, **options), filled(calls, kind=kind, **options)
    positions = np.arange(30)[::-1]
    assert_same(*(side._get_samples(positions, normalizer) for side in (ours, stock)), 1e-5)
    for bad in [3], [30], [-1]:
        with pytest.raises(ValidationError, match="batch_inds"):
            filled(calls[:3])._get_samples(np.array(bad))


def test_get_samples_draws_the_envs():
    calls, _ = rollout(*SPACES["box"], 4)
    rewards = filled(calls, seed=0)._get_samples(np.full(100, 2)).rewards
    assert set(rewards.ravel().tolist()) == set(calls[32][3].tolist())


class Doubles(SB3ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        assert (self.rewards[batch_inds] == samples.rewards.numpy()).any(1).all()
        return samples._replace(rewards=2 * samples.rewards)

    def to_torch(self, array, copy=True):
        return super().to_torch(array, copy).double()


class Oldest(SB3ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        batch_inds[:] = self.pos
        return super()._get_samples(batch_inds, env)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_overrides_get_the_rows_that_were_drawn(n_envs):
    calls, _ = rollout(DICT, BOX, n_envs)
    plain, own = (filled(calls, (DICT, BOX), kind, seed=0) for kind in (SB3ReplayBuffer, Doubles))
    for draw in (lambda replay: replay.sample(64), lambda replay: replay.sample_batch(64).data):
        expected, samples = draw(plain), draw(own)
        assert torch.equal(samples.rewards, 2 * expected.rewards.double())
        assert samples.observations["image"].dtype is samples.dones.dtype is torch.float64


def test_an_override_can_choose_other_rows_unless_ids_or_goals_go_with_them():
    calls, _ = rollout(*SPACES["box"], 1)
    replay = filled(
        calls, kind=Oldest, on_sample=lambda steps, _: steps._replace(reward=-steps.reward)
    )
    assert (replay.sample(8).rewards == -calls[15][3].item()).all()
    with pytest.raises(ValidationError, match=r"^_get_samples"):
        replay.sample_batch(8)
    pair = spaces.Dict(achieved_goal=BOX, desired_goal=BOX), BOX
    hindsight = Hindsight(lambda achieved, desired: -abs(achieved - desired).sum(-1))
    with pytest.raises(ValidationError, match=r"^_get_samples"):
        filled(rollout(*pair, 1)[0], pair, Oldest, hindsight=hindsight).sample(8)


@pytest.mark.parametrize("algorithm", [DQN, PrioritizedDQN])
def test_ordinary_private_names_are_left_to_subclasses(algorithm):
    def private_names(instance):
        return {name for name in dir(instance) if name[0] == "_" and name[-1] != "_"}

    ours, stock = model_of(algorithm).learn(24), model_of(DQN, replay_buffer_class=None).learn(24)
    assert private_names(ours) <= private_names(stock)
    assert private_names(ours.replay_buffer) <= private_names(stock.replay_buffer)


class Private(SB3ReplayBuffer):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._reader, self._view, self._tensors = "reader", "view", "tensors"


def test_a_subclass_trains_and_is_pickled_with_its_own_private_attributes():
    model = model_of(PrioritizedDQN, replay_buffer_class=Private, n_steps=3).learn(24)
    loaded = pickle.loads(pickle.dumps(model.replay_buffer))
    assert (loaded._reader, loaded._view, loaded._tensors) == ("reader", "view", "tensors")
    assert model._n_updates and drawn(model) == loaded.sample_batch(32).ids.tolist()


def test_a_spec_changes_how_a_field_is_kept_and_not_its_values():
    calls, _ = rollout(DICT, BOX, 4)
    for spec in {"obs.bits": Bits()}, {"obs": {"bits": Bits()}}:
        assert_same(every_row(calls, (DICT, BOX), spec=spec), every_row(calls, (DICT, BOX)))


# Order, resets and seeds


def test_each_part_of_a_batch_has_old_and_new_rows():
    replay = SB3ReplayBuffer(1000, spaces.Discrete(1001), spaces.Discrete(2), "cpu", seed=0)
    for k in range(1000):
        replay.add(k, k + 1, 0, 0, False, [{}])
    assert (abs(replay.sample(1024).observations.reshape(4, -1).float().mean(1) - 500) < 80).all()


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


class OwnAdd(SB3ReplayBuffer):
    def add(self, *call):
        super().add(*call)


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("kind", [SB3ReplayBuffer, OwnAdd])
def test_a_reset_by_learn_ends_episodes_even_where_observations_do_not_show_it(kind, n_envs):
    def model():
        env = make_vec_env(Blank, n_envs)
        return model_of(DQN, env, {"n_steps": 3}, replay_buffer_class=kind, train_freq=1)

    first, second = model(), model()
    first.learn(2 * n_envs).learn(n_envs).learn(2 * n_envs, reset_num_timesteps=False)
    second.replay_buffer = first.replay_buffer
    lengths = second.learn(n_envs).replay_buffer.buffer.get(np.arange(6 * n_envs)).mask.sum(1)
    assert lengths.reshape(6, n_envs).T.tolist() == [[2, 1, 3, 2, 1, 1]] * n_envs


def test_a_buffer_that_was_assigned_to_a_model_is_checked_too():
    model = model_of(DQN, gamma=0.5)
    model.replay_buffer = SB3ReplayBuffer(
        9, model.observation_space, model.action_space, **THREE_STEPS
    )
    with pytest.raises(ValidationError, match="gamma"):
        model.learn(1)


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


@pytest.mark.parametrize("limits", [False, True])
def test_a_model_ends_short_episodes_however_it_handles_time_limits(limits):
    options = {"n_steps": 3, "handle_timeout_termination": limits}
    model = model_of(DQN, gym.wrappers.TimeLimit(Counting(), 2), options).learn(40)
    assert model.replay_buffer.buffer.get(np.arange(40)).mask.sum(1).tolist() == [2, 1] * 20


def drawn(model):
    return model.replay_buffer.sample_batch(32).ids.tolist()


def test_seeding_a_model_later_seeds_its_draws_unless_the_buffer_has_its_own_seed():
    def after(model, seed):
        model.set_random_seed(seed)
        return drawn(model)

    model, own = (model_of(DQN, options=o, learning_starts=99).learn(40) for o in ({}, {"seed": 5}))
    assert after(model, 1) == after(model, 1) != after(model, 2) != drawn(model)
    twin = copy.deepcopy(own.replay_buffer)
    assert after(own, 1) == twin.sample_batch(32).ids.tolist()


# Saved files


def test_one_saved_buffer_draws_differently_under_each_seed(tmp_path):
    source = model_of(DQN, learning_starts=99).learn(40)
    source.save_replay_buffer(tmp_path / "replay")

    def loaded(seed):
        (model := model_of(DQN, seed=seed)).load_replay_buffer(tmp_path / "replay")
        return drawn(model)

    assert drawn(source) == loaded(0) != loaded(1) == loaded(1) != loaded(2)


@pytest.mark.parametrize(
    "seeding",
    [
        lambda _: {"seed": None},
        lambda rank: {"options": {"seed": rank}},
        lambda rank: {"options": {"seed": np.random.SeedSequence(rank)}},
    ],
    ids=["none", "integer", "sequence"],
)
def test_models_that_load_one_buffer_draw_their_own_batches(seeding, tmp_path):
    source, *models = (model_of(DQN, learning_starts=99, **seeding(rank)) for rank in range(3))
    drawn(source.learn(40))
    source.save_replay_buffer(tmp_path / "replay")
    expected = drawn(source)
    for model in source, *models:
        model.load_replay_buffer(tmp_path / "replay")
    assert drawn(source) == expected
    assert len({tuple(expected), *(tuple(drawn(model)) for model in models)}) == 3


def test_a_saved_model_goes_on_exactly_unless_it_is_seeded_again(tmp_path):
    source = model_of(DQN).learn(40)
    source.save(tmp_path / "model"), source.save_replay_buffer(tmp_path / "replay")

    def resumed(*seeds):
        model = DQN.load(tmp_path / "model")
        for seed in seeds:
            model.set_random_seed(seed)
        model.load_replay_buffer(tmp_path / "replay")
        return drawn(model)

    assert drawn(source) == resumed() != resumed(1) == resumed(1) != resumed(2)


def test_saving_a_model_changes_none_of_its_draws(tmp_path):
    saved = model_of(DQN).learn(24)
    saved.save(tmp_path / "model", include=["replay_buffer"])
    assert drawn(saved) == drawn(model_of(DQN).learn(24))
    assert drawn(DQN.load(tmp_path / "model")) == drawn(DQN.load(tmp_path / "model"))


@pytest.mark.parametrize(
    ("saved", "own", "steps"), [(1, 2, 33), (1, 3, 70), (4, 1, 32), (2, 3, 70)]
)
def test_training_goes_on_with_another_number_of_envs(saved, own, steps, tmp_path):
    def model(n_envs):
        env = make_vec_env("CartPole-v1", n_envs, seed=n_envs)
        return model_of(DQN, env, {"n_steps": 3}, buffer_size=50, train_freq=1)

    source, loaded = model(saved).learn(steps), model(own)
    source.save_replay_buffer(tmp_path / "replay")
    loaded.load_replay_buffer(tmp_path / "replay")
    replay, before = loaded.replay_buffer, parameters(loaded)
    assert replay._get_samples(np.arange(replay.buffer_size if replay.full else replay.pos))
    loaded.learning_starts = 0
    loaded.learn(2 * own)
    assert not np.array_equal(parameters(loaded), before)
    ids = np.arange(steps - 10, steps)
    np.testing.assert_equal(replay.buffer.get(ids), source.replay_buffer.buffer.get(ids))
    newest = [step.obs for step in replay.buffer[-own:]]
    np.testing.assert_array_equal(replay.observations[replay.pos - 1], newest)


def test_a_scratch_dir_that_is_gone(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir(), new.mkdir()
    source = model_of(DQN, options={"scratch_dir": old}).learn(24)
    source.save(tmp_path / "model"), source.save_replay_buffer(tmp_path / "replay")
    shutil.rmtree(old)
    for changes, place in ({}, None), ({"replay_buffer_kwargs": {"scratch_dir": new}}, str(new)):
        model = DQN.load(tmp_path / "model", source.get_env(), **changes)
        model.load_replay_buffer(tmp_path / "replay")
        assert model.replay_buffer.buffer.scratch_dir == place
        np.testing.assert_array_equal(
            model.replay_buffer.observations, source.replay_buffer.observations
        )
        assert model.learn(8).replay_buffer.size() == 32
    with pytest.raises(ValidationError, match="scratch_dir"):
        DQN.load(tmp_path / "model", replay_buffer_kwargs={"scratch_dir": old})
    with pytest.raises(ValidationError, match="scratch_dir"):
        model_of(DQN, options={"scratch_dir": old})


def test_saving_and_loading_hold_no_second_copy(tmp_path):
    class Wide(Blank):
        observation_space = spaces.Box(0, 1, (5000,))

    model = model_of(DQN, Wide(), buffer_size=2000)
    for k in range(2000):
        model.replay_buffer.add(*np.full((2, 1, 5000), k, np.float32), 0, 1, True, [{}])
    tracemalloc.start()
    model.save_replay_buffer(tmp_path / "replay")
    saving = tracemalloc.get_traced_memory()[1]
    model.load_replay_buffer(tmp_path / "replay")
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 8e6 < 80e6 < os.path.getsize(tmp_path / "replay.pkl") < loading < 88e6
    assert (model.replay_buffer.observations[:, 0, -1] == np.arange(2000)).all()


@pytest.mark.parametrize(
    "stock",
    [
        {},
        {"n_steps": 3},
        {"optimize_memory_usage": True, "options": {"handle_timeout_termination": False}},
    ],
)
def test_prioritized_dqn_loads_a_stock_dqn(stock, tmp_path):
    source = model_of(DQN, replay_buffer_class=None, **stock).learn(30)
    source.save(tmp_path / "model")
    model = PrioritizedDQN.load(tmp_path / "model", source.get_env(), gamma=0.9)
    assert np.array_equal(parameters(model), parameters(source))
    replay = model.learn(30).learn(30).replay_buffer
    assert (replay.n_steps, replay.gamma) == ((3, 0.9) if "n_steps" in stock else (1, None))
    assert len(set(replay.buffer.get_priorities(np.arange(60)))) > 10


def test_a_buffer_that_version_1_saved_goes_on():
    """It holds steps 2 to 9 of 10, of which 4 is terminated and 9 has priority 4."""
    options = {"sampler": Prioritized(1, epsilon=0)}
    model = model_of(PrioritizedDQN, options=options, n_steps=3, gamma=0.5)
    model.load_replay_buffer(SAVED / "v1-sb3-replay.pkl")
    replay = model.replay_buffer
    assert replay.observations[:, 0, 0].tolist() == [8, 9, 2, 3, 4, 5, 6, 7]
    assert replay.buffer.get_priorities([8, 9]).tolist() == [1, 4]
    replay.add(np.full(4, 10), np.full(4, 11), 0, 1, False, [{}])
    samples = replay._get_samples(np.array([3, 0]))
    assert samples.rewards.tolist() == [[1.5], [1.75]] and samples.dones.tolist() == [[1], [0]]
    assert model.learn(30)._n_updates
    assert pickle.loads(b"crlparts.integrations.sb3\nPrioritizedDQN\n.") is PrioritizedDQN


@pytest.mark.parametrize(
    ("name", "next_ids", "rewards"),
    [
        ("replay", [4, 3, 9, 3, 2, 3, 2, 2], [[1], [1]]),
        ("prioritized", [6, 4, 9, 3, 7, 3, 8, 9], [[1.5], [1.75]]),
    ],
)
def test_a_buffer_that_version_2_saved_goes_on(name, next_ids, rewards):
    """Its steps are those of version 1's. `next_ids` are what the saved model drew next."""
    if name == "prioritized":
        options = {"sampler": Prioritized(1, epsilon=0)}
        model = model_of(PrioritizedDQN, options=options, n_steps=3, gamma=0.5)
    else:
        model = model_of(DQN)
    model.load_replay_buffer(SAVED / f"v2-sb3-{name}.pkl")
    replay = model.replay_buffer
    assert replay.observations[:, 0, 0].tolist() == [8, 9, 2, 3, 4, 5, 6, 7]
    assert replay.actions.ravel().tolist() == [0, 1] * 4 and (replay.pos, replay.full) == (2, True)
    assert replay.sample_batch(8).ids.tolist() == next_ids
    replay.add(np.full(4, 10), np.full(4, 11), 0, 1, False, [{}])
    assert replay._get_samples(np.array([3, 0])).rewards.tolist() == rewards
    assert model.learn(30)._n_updates


# SBX


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_sbx_models_are_recognised(tmp_path):
    sbx = pytest.importorskip("sbx")

    def model(algorithm=sbx.DQN, task="CartPole-v1", **changes):
        options = {"replay_buffer_class": SB3ReplayBuffer, "learning_starts": 20, "seed": 0}
        return algorithm("MlpPolicy", task, **options | {"buffer_size": 99} | changes)

    trained = model(n_steps=3, gamma=0.5, gradient_steps=2).learn(32)
    assert trained._n_updates and trained.replay_buffer.sample(64).discounts.min() == 0.125
    trained.save_replay_buffer(tmp_path / "replay")
    trained.load_replay_buffer(tmp_path / "replay")
    assert trained.replay_buffer.size() == 32
    with pytest.raises(ValidationError, match="gamma"):
        model(sbx.SAC, "Pendulum-v1", gamma=0.5, replay_buffer_kwargs=dict(THREE_STEPS))


def test_a_second_buffer_of_a_model_can_have_its_own_settings():
    class WithDemonstrations(SAC):
        def _setup_model(self):
            super()._setup_model()
            self.demonstrations = SB3ReplayBuffer(
                9, self.observation_space, self.action_space, n_steps=1
            )

    assert (
        model_of(WithDemonstrations, replay_buffer_class=None, n_steps=3).demonstrations.n_steps
        == 1
    )
