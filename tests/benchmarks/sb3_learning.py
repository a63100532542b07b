"""One training run with the stock buffer or the adapter, as described in docs/integrations.md.

python -m tests.benchmarks.sb3_learning cartpole stock|adapter|prioritized SEED
python -m tests.benchmarks.sb3_learning pendulum stock|adapter SEED
python -m tests.benchmarks.sb3_learning pong stock|frames|compressed SEED
"""

import gc
import sys

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from rlparts import Frames
from rlparts.integrations.sb3 import PrioritizedDQN, SB3ReplayBuffer

EVALUATIONS, EPISODES = 10, 10
PONG_CAPACITY = 20_000


class Evaluations(BaseCallback):
    def __init__(self, env_id, steps):
        super().__init__()
        self.env, self.interval = make_vec_env(env_id, EPISODES, seed=1000), steps // EVALUATIONS
        self.returns = []

    def _on_step(self):
        if self.num_timesteps % self.interval == 0:
            self.returns.append(evaluate_policy(self.model, self.env, EPISODES)[0])
        return True


def learning_curve(algorithm, env_id, side, steps, **settings):
    buffer_class = None if side == "stock" else SB3ReplayBuffer
    model = algorithm("MlpPolicy", env_id, replay_buffer_class=buffer_class, **settings)
    model.learn(steps, evaluations := Evaluations(env_id, steps))
    returns = np.array(evaluations.returns)
    return f"second half {returns[EVALUATIONS // 2 :].mean():.0f}, curve {returns.round()}"


def cartpole(side, seed):
    return learning_curve(
        {"stock": DQN, "adapter": DQN, "prioritized": PrioritizedDQN}[side],
        "CartPole-v1",
        side,
        steps=50_000,
        seed=seed,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [128, 128]},
    )


def pendulum(side, seed):
    settings = {"learning_rate": 2e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
    return learning_curve(SAC, "Pendulum-v1", side, steps=8000, seed=seed, **settings)


def stacked_pong(n_envs=1, **options):
    """Four 84×84 frames, channels last. They are resized by index, which needs no OpenCV."""
    import ale_py

    gym.register_envs(ale_py)
    pixels = np.ix_(np.arange(84) * 210 // 84, np.arange(84) * 160 // 84)

    def make():
        return gym.wrappers.TransformObservation(
            gym.make("ALE/Pong-v5", obs_type="grayscale", **options),
            lambda screen: screen[pixels][..., None],
            gym.spaces.Box(0, 255, (84, 84, 1), np.uint8),
        )

    return VecFrameStack(DummyVecEnv([make] * n_envs), 4)


def pong(side, seed):
    """The resident memory that the process gives back when its full buffer is dropped."""
    import psutil

    settings = {"buffer_size": PONG_CAPACITY, "learning_starts": PONG_CAPACITY, "train_freq": 16}
    if side != "stock":
        frames = Frames(4, compress={"frames": False, "compressed": True}[side])
        settings["replay_buffer_class"] = SB3ReplayBuffer
        settings["replay_buffer_kwargs"] = {"frames": frames}
    model = DQN("CnnPolicy", stacked_pong(), seed=seed, **settings).learn(PONG_CAPACITY + 4000)
    nbytes = "" if side == "stock" else f"nbytes {model.replay_buffer.buffer.nbytes / 1e6:.1f} MB, "
    gc.collect()
    with_buffer = psutil.Process().memory_info().rss
    model.replay_buffer = None
    gc.collect()
    held = with_buffer - psutil.Process().memory_info().rss
    loss = model.logger.name_to_value["train/loss"]
    report = f"{nbytes}given back {held / 1e6:.1f} MB, process {with_buffer / 1e6:.0f} MB"
    return f"{report}, {model._n_updates} updates, last loss {loss:.2g}"


if __name__ == "__main__":
    task, side, seed = sys.argv[1:]
    torch.set_num_threads(1)
    run = {"cartpole": cartpole, "pendulum": pendulum, "pong": pong}[task]
    print(f"{task} {side} {seed}: {run(side, int(seed))}")
