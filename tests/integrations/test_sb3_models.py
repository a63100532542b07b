"""The adapter and `PrioritizedDQN` under real models."""

import copy

import numpy as np
import pytest

from rlparts import Frames, Prioritized, Uniform, ValidationError

pytest.importorskip("stable_baselines3")
import gymnasium as gym
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from rlparts.integrations.sb3 import PrioritizedDQN, SB3ReplayBuffer
from tests.benchmarks.sb3_learning import stacked_pong
from tests.integrations.test_sb3_buffer import THREE_STEPS, Blank, Counting

torch.set_num_threads(1)  # The networks are tiny, and on a busy machine threads wait on each other.

ALGORITHMS = [DQN, PrioritizedDQN, SAC, TD3]
# Stable-Baselines3 says this of every custom buffer class.
IGNORED_N_STEPS = pytest.mark.filterwarnings("ignore:`n_steps=")


def model_of(algorithm, env=None, options=None, **settings):
    defaults = {
        "replay_buffer_class": SB3ReplayBuffer,
        "replay_buffer_kwargs": options,
        "buffer_size": 5000,
        "learning_starts": 20,
        "batch_size": 16,
        "policy_kwargs": {"net_arch": [16]},
        "seed": 0,
        "device": "cpu",
    }
    env = env or ("CartPole-v1" if issubclass(algorithm, DQN) else "Pendulum-v1")
    return algorithm("MlpPolicy", env, **defaults | settings)


def drawn(model):
    return model.replay_buffer.sample_batch(32).ids.tolist()


def parameters(model):
    return model.policy.parameters_to_vector()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_same_seed_repeats(algorithm):
    runs = (model_of(algorithm, options={"n_steps": 3}, seed=seed).learn(40) for seed in (0, 0, 1))
    first, again, other = map(parameters, runs)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_a_second_learn_joins_no_episodes(n_envs):
    env = make_vec_env("Pendulum-v1", n_envs)
    model = model_of(SAC, env, {"n_steps": 3}, learning_starts=1000)
    model.learn(4 * n_envs).learn(2 * n_envs).learn(2 * n_envs, reset_num_timesteps=False)
    lengths = model.replay_buffer.buffer.get(np.arange(8 * n_envs)).mask.sum(1)
    assert lengths.reshape(8, n_envs).T.tolist() == [[3, 3, 2, 1, 3, 3, 2, 1]] * n_envs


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


@pytest.mark.parametrize("limits", [False, True])
def test_a_model_ends_short_episodes_however_it_handles_time_limits(limits):
    options = {"n_steps": 3, "handle_timeout_termination": limits}
    model = model_of(DQN, gym.wrappers.TimeLimit(Counting(), 2), options).learn(40)
    assert model.replay_buffer.buffer.get(np.arange(40)).mask.sum(1).tolist() == [2, 1] * 20


def test_seeding_a_model_later_seeds_its_draws_unless_the_buffer_has_its_own_seed():
    def after(model, seed):
        model.set_random_seed(seed)
        return drawn(model)

    model, own = (model_of(DQN, options=o, learning_starts=99).learn(40) for o in ({}, {"seed": 5}))
    assert after(model, 1) == after(model, 1) != after(model, 2) != drawn(model)
    twin = copy.deepcopy(own.replay_buffer)
    assert after(own, 1) == twin.sample_batch(32).ids.tolist()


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


@pytest.mark.slow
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


@IGNORED_N_STEPS
def test_n_steps_and_gamma_default_to_the_models():
    replay = model_of(SAC, n_steps=4, gamma=0.5).replay_buffer
    assert (replay.n_steps, replay.gamma) == (4, 0.5)


@IGNORED_N_STEPS
@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"n_steps": 3, "gamma": 0.99}, {"gamma": 0.9}, "gamma: expected the model's 0.9"),
        ({"n_steps": 3}, {"n_steps": 5}, "n_steps: expected the model's 5"),
        ({"n_steps": 1}, {"n_steps": 5}, "n_steps: expected the model's 5"),
        ({}, {"optimize_memory_usage": True}, "optimize_memory_usage.*frames"),
    ],
)
def test_settings_that_disagree_with_the_model_are_errors(options, settings, message):
    with pytest.raises(ValidationError, match=message):
        model_of(DQN, options=options, **settings)


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
def test_priorities_under_an_algorithm_that_ignores_them_are_an_error(algorithm):
    with pytest.raises(ValidationError, match="PrioritizedDQN"):
        model_of(algorithm, options={"sampler": Prioritized()}).learn(30)


def test_prioritized_dqn_refuses_a_buffer_without_priorities(tmp_path):
    with pytest.raises(ValidationError, match="sampler"):
        model_of(PrioritizedDQN, options={"sampler": Uniform()})
    with pytest.raises(ValidationError, match="replay_buffer_class"):
        model_of(PrioritizedDQN, replay_buffer_class=ReplayBuffer)
    with pytest.raises(ValidationError, match="final_beta"):
        model_of(PrioritizedDQN, final_beta=2)
    for kind, message in ((None, "SB3ReplayBuffer"), (SB3ReplayBuffer, "alpha")):
        model_of(DQN, replay_buffer_class=kind).save_replay_buffer(tmp_path / "replay")
        model = model_of(PrioritizedDQN)
        with (
            open(tmp_path / "replay.pkl", "rb") as file,
            pytest.raises(ValidationError, match=message),
        ):
            model.load_replay_buffer(file)
            model.learn(30)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_without_weights_a_prioritized_step_is_the_stock_step(n_steps):
    def trained(algorithm):
        env = VecNormalize(make_vec_env("CartPole-v1", 2))
        settings = {
            "learning_starts": 1000,
            "learning_rate": lambda left: 0.01 + left,
            "gamma": 0.8,
        }
        settings["policy_kwargs"] = {"net_arch": [16], "optimizer_class": torch.optim.SGD}
        options = {"n_steps": n_steps, "sampler": Prioritized(alpha=0)}
        model = model_of(PrioritizedDQN, env, options, max_grad_norm=0.5, **settings).learn(200)
        replay = model.replay_buffer
        replay.sample = lambda size, env: replay.sample_batch(size, env).data
        algorithm.train(model, 3, 32)
        return parameters(model), model._n_updates, model.logger.name_to_value["train/loss"]

    torch.testing.assert_close(trained(PrioritizedDQN), trained(DQN), rtol=1e-6, atol=1e-7)


def test_the_weights_scale_the_loss_and_the_errors_become_priorities():
    sampler = Prioritized(alpha=1, beta=1, epsilon=0)
    model = model_of(PrioritizedDQN, options={"sampler": sampler}, learning_starts=1000).learn(40)
    buffer, priorities = model.replay_buffer.buffer, np.arange(1.0, 41)
    buffer.update_priorities(np.arange(40), priorities)
    rows, ids, weights = copy.deepcopy(model.replay_buffer).sample_batch(16)
    with torch.no_grad():
        values = model.q_net(rows.observations)[range(16), rows.actions[:, 0]].numpy()
        best = model.q_net_target(rows.next_observations).numpy().max(1)
    errors = abs(1 + 0.99 * best * (rows.dones[:, 0] == 0).numpy() - values)
    huber = np.where(errors < 1, errors**2 / 2, errors - 0.5)
    model.train(1, 16)
    assert weights.min() < 0.5 and model.q_net.training
    loss = model.logger.name_to_value["train/loss"]
    assert loss == pytest.approx((huber * weights[:, 0].numpy()).mean(), rel=1e-5)
    priorities[ids] = errors
    _, drawn, weights = buffer.sample_batch(4000)
    assert np.isin(ids, drawn).any()
    np.testing.assert_allclose(weights, priorities[drawn].min() / priorities[drawn], rtol=1e-4)


def test_beta_is_annealed_on_a_copy_and_starts_again_after_loading(tmp_path):
    betas, sampler = [], Prioritized(beta=0.2)

    def note(local, _):
        betas.append(local["self"].replay_buffer.buffer.sampler.beta)
        return True

    model = model_of(PrioritizedDQN, options={"sampler": sampler}, final_beta=0.8, train_freq=15)
    model.learn(100, note)
    assert [betas[0], betas[30], betas[90]] == pytest.approx([0.2, 0.38, 0.74])
    assert (model.replay_buffer.buffer.sampler.beta, sampler.beta) == (0.8, 0.2)
    model.save(tmp_path / "model")
    loaded = PrioritizedDQN.load(tmp_path / "model")
    assert (loaded.initial_beta, loaded.final_beta) == (0.2, 0.8)


def test_prioritized_dqn_takes_n_steps_with_dict_observations_and_no_warning():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict(state=env.observation_space)
    env = gym.wrappers.TransformObservation(env, lambda obs: {"state": obs}, space)
    model = PrioritizedDQN("MultiInputPolicy", env, buffer_size=200, n_steps=3, seed=0).learn(120)
    assert model.replay_buffer.sample_batch(64).data.discounts.min() == pytest.approx(0.99**3)
    assert model._n_updates == 5


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, PrioritizedDQN])
def test_dqn_learns_cartpole(algorithm):
    settings = {"learning_rate": 3e-3, "batch_size": 64, "target_update_interval": 100}
    model = model_of(
        algorithm, None, {"n_steps": 5}, policy_kwargs={"net_arch": [64, 64]}, **settings
    )
    env, best = make_vec_env("CartPole-v1", 5, seed=0), 0
    while best < 100 and model.num_timesteps < 10_000:  # A random policy lasts about 22 steps.
        model.learn(1000, reset_num_timesteps=False)
        best = max(best, evaluate_policy(model, env, 5)[0])
    assert best >= 100


@pytest.mark.slow
def test_sac_learns_to_hold_the_pendulum_up():
    class NearTheTop(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed, options={"x_init": 0.2, "y_init": 0.2})

    settings = {
        "learning_rate": 5e-3,
        "batch_size": 64,
        "gamma": 0.9,
        "tau": 0.05,
        "ent_coef": 0.01,
    }
    making = {"wrapper_class": NearTheTop, "env_kwargs": {"max_episode_steps": 20}}
    env, test_env = (make_vec_env("Pendulum-v1", 4, seed=seed, **making) for seed in (0, 10))
    model = model_of(SAC, env, policy_kwargs={"net_arch": [32, 32]}, **settings)
    before = best = evaluate_policy(model, test_env, 8)[0]
    while best < -1 and model.num_timesteps < 8000:
        model.learn(400, reset_num_timesteps=False)
        best = max(best, evaluate_policy(model, test_env, 8)[0])
    assert before < -10 and best >= -1


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
def test_a_cnn_trains_on_pong_frames_in_a_seventh_of_the_memory(compress, tmp_path):
    pytest.importorskip("ale_py")
    pytest.importorskip("zstandard")

    class WithStockTwin(SB3ReplayBuffer):
        def add(self, *call):
            stock.add(*call)
            super().add(*call)

    options = {"frames": Frames(4, compress=compress), "scratch_dir": tmp_path}
    settings = {"replay_buffer_class": WithStockTwin, "replay_buffer_kwargs": options}
    env = stacked_pong(2, max_episode_steps=90)
    model = DQN("CnnPolicy", env, buffer_size=400, learning_starts=390, seed=0, **settings)
    stock = ReplayBuffer(400, model.observation_space, model.action_space, "cpu", 2)
    before = parameters(model)
    buffer = model.learn(400).replay_buffer.buffer
    assert not np.array_equal(parameters(model), before)
    steps = buffer.get(np.arange(400))
    assert steps.truncated.sum() == 4 and buffer.scratch_dir == str(tmp_path)
    assert np.array_equal(steps.obs, stock.observations.reshape(400, 4, 84, 84))
    assert np.array_equal(steps.next_obs, stock.next_observations.reshape(400, 4, 84, 84))
    assert buffer.nbytes * (30 if compress else 7) <= 2 * stock.observations.nbytes
