"""Saving and loading buffers and models, those of earlier releases included."""

import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from rlparts import Prioritized, ValidationError

pytest.importorskip("stable_baselines3")
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from rlparts.integrations.sb3 import PrioritizedDQN
from tests.integrations.test_sb3_models import ALGORITHMS, Blank, drawn, model_of, parameters

SAVED = Path(__file__).parent.parent / "saved"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_saved_model_and_buffer_go_on_training(algorithm, tmp_path):
    model = model_of(algorithm, options={"n_steps": 2}, gamma=0.9).learn(32)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = algorithm.load(tmp_path / "model", model.get_env(), device="cpu")
    assert (loaded.replay_buffer.n_steps, loaded.replay_buffer.gamma) == (2, 0.9)
    loaded.load_replay_buffer(tmp_path / "replay")
    expected, batch = (side.replay_buffer.sample_batch(32) for side in (model, loaded))
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    loaded.learn(8, reset_num_timesteps=False)
    assert loaded.replay_buffer.size() == 40
    assert not np.array_equal(parameters(loaded), parameters(model))


def test_a_buffer_saved_with_another_gamma_is_not_loaded(tmp_path):
    model_of(DQN, options={"n_steps": 3}, gamma=0.9).learn(8).save_replay_buffer(tmp_path / "r")
    model = model_of(DQN, gamma=0.99)
    with open(tmp_path / "r.pkl", "rb") as file, pytest.raises(ValidationError, match="gamma"):
        model.load_replay_buffer(file)
    assert model.replay_buffer.size() == 0


def test_a_buffer_saved_with_other_n_steps_is_not_loaded(tmp_path):
    model_of(DQN).save_replay_buffer(tmp_path / "r")
    model = model_of(DQN, options={"n_steps": 3})
    with open(tmp_path / "r.pkl", "rb") as file, pytest.raises(ValidationError, match="n_steps"):
        model.load_replay_buffer(file)
    assert model.replay_buffer.n_steps == 3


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


@pytest.mark.slow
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
