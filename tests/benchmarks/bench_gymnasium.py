"""What `record` adds to a step, beside a loop that appends by hand to Stable-Baselines3's buffer.

The envs only replay prepared results, so nearly all the time is the recording's. The floor is the
bare env. SB3's rows cannot skip one env's reset, so the vector env resets in the same step.
"""

import itertools
from functools import partial

import numpy as np

from rlparts import EpisodeBuffer
from tests.benchmarks.harness import benchmark, compare, load

CAPACITY, OBS_SIZE, EPISODE_STEPS = 100_000, 17, 200


def prepared_env(count):
    """A single env if `count` is None. The episodes of a vector env end at different steps."""
    import gymnasium as gym

    shape = (EPISODE_STEPS, count or 1, OBS_SIZE)
    observations = np.random.default_rng(0).random(shape, np.float32)
    ends = np.arange(EPISODE_STEPS)[:, None] == np.arange(count or 1) * 3 % EPISODE_STEPS
    results = [
        (obs, np.ones(count), ended, ended & False, {"final_obs": -obs} if ended.any() else {})
        if count
        else (obs[0], 1.0, bool(ended[0]), False, {})
        for obs, ended in zip(observations, ends, strict=True)
    ]

    class Prepared(gym.vector.VectorEnv if count else gym.Env):
        single_observation_space = gym.spaces.Box(-1, 1, (OBS_SIZE,))
        single_action_space = gym.spaces.Discrete(2)
        num_envs, autoreset_mode = count or 1, gym.vector.AutoresetMode.SAME_STEP
        upcoming = itertools.cycle(results)

        def reset(self, *, seed=None, options=None):
            return results[0][0], {}

        def step(self, action):
            return next(self.upcoming)

    return Prepared()


def stepper(env, count):
    env.reset()

    def step_single():
        if env.step(1)[2]:
            env.reset()

    return partial(env.step, np.ones(count, int)) if count else step_single


def sb3_stepper(count):
    from stable_baselines3.common.buffers import ReplayBuffer

    env = prepared_env(count)
    spaces = env.single_observation_space, env.single_action_space
    buffer = ReplayBuffer(CAPACITY, *spaces, device="cpu", n_envs=env.num_envs)
    obs, actions = env.reset()[0], np.ones(env.num_envs, int)

    def step_single():
        nonlocal obs
        next_obs, reward, terminated, truncated, _ = env.step(1)
        infos = [{"TimeLimit.truncated": truncated and not terminated}]
        buffer.add(obs, next_obs, actions, reward, terminated or truncated, infos)
        obs = env.reset()[0] if terminated or truncated else next_obs

    def step_vector():
        nonlocal obs
        new_obs, rewards, terminated, truncated, info = env.step(actions)
        next_obs, ended = new_obs, terminated | truncated
        if "final_obs" in info:
            next_obs = new_obs.copy()
            for row in np.flatnonzero(ended):
                next_obs[row] = info["final_obs"][row]
        infos = [{"TimeLimit.truncated": flag} for flag in (truncated & ~terminated).tolist()]
        buffer.add(obs, next_obs, actions, rewards, ended, infos)
        obs = new_obs

    return step_vector if count else step_single


@benchmark
def record():
    from rlparts.integrations.gymnasium import record

    for count in None, 8, 64:
        ours = stepper(record(prepared_env(count), EpisodeBuffer(CAPACITY)), count)
        peers = load({"SB3 by hand": sb3_stepper}, count)
        for step in ours, *peers.values():
            for _ in range(CAPACITY // (count or 1)):
                step()
        workload = f"`record`, a step of {f'{count} envs' if count else 'one env'}"
        floor = stepper(prepared_env(count), count)
        yield compare(f"{workload}, {OBS_SIZE} values", ours, peers, floor=floor)
