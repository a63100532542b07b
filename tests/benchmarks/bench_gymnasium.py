"""What `record` adds to a step, beside CleanRL's way of adding to Stable-Baselines3's buffer.

A timed call is a run of steps and then one 3-step draw of one row, so that the links that rlparts
puts off until a read are counted. The figures are for one step. SB3's rows cannot skip one env's
reset, so for it a vector env resets in the same step.
"""

import itertools

import numpy as np

from rlparts import EpisodeBuffer, NStep
from tests.benchmarks.harness import benchmark, compare, load

CAPACITY, RECORDED_STEPS, RUN = 100_000, 1000, 100


def replayed_cartpole(count, mode):
    """An env that replays real CartPole's results, so that the time is nearly all the recording's.

    It is a single env if `count` is None.
    """
    import gymnasium as gym

    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    real = gym.make_vec("CartPole-v1", count, **options) if count else gym.make("CartPole-v1")
    real.action_space.seed(0)
    starts, results = [real.reset(seed=0)], []
    for _ in range(RECORDED_STEPS):
        results.append(real.step(real.action_space.sample()))
        if not count and results[-1][2]:
            starts.append(real.reset())

    class Replayed(gym.vector.VectorEnv if count else gym.Env):
        single_observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
        single_action_space = gym.spaces.Discrete(2)
        num_envs, autoreset_mode = count or 1, gym.vector.AutoresetMode(mode)
        resets, steps = itertools.cycle(starts), itertools.cycle(results)

        def reset(self, *, seed=None, options=None):
            return next(self.resets)

        def step(self, action):
            return next(self.steps)

    return Replayed()


def runner(env, actions, then=lambda: None):
    env.reset()

    def run_single():
        for _ in range(RUN):
            if env.step(actions)[2]:
                env.reset()
        then()

    def run_vector():
        for _ in range(RUN):
            env.step(actions)
        then()

    return run_vector if np.ndim(actions) else run_single


def our_runner(count, mode, actions):
    from rlparts.integrations.gymnasium import record

    buffer = EpisodeBuffer(CAPACITY, view=NStep(3, 0.99), seed=0)
    env = record(replayed_cartpole(count, mode), buffer)
    return runner(env, actions, lambda: buffer.sample_batch(1))


def cleanrl_runner(count, actions):
    from stable_baselines3.common.buffers import NStepReplayBuffer

    env = replayed_cartpole(count, "SameStep")
    spaces = env.single_observation_space, env.single_action_space
    options = {"n_envs": env.num_envs, "handle_timeout_termination": False}
    buffer = NStepReplayBuffer(CAPACITY, *spaces, "cpu", **options)
    obs, column = env.reset()[0], np.asarray(actions)

    def run_single():
        nonlocal obs
        for _ in range(RUN):
            next_obs, reward, terminated, truncated, info = env.step(actions)
            buffer.add(obs, next_obs, column, reward, terminated, info)
            obs = env.reset()[0] if terminated or truncated else next_obs
        buffer.sample(1)

    def run_vector():
        nonlocal obs
        for _ in range(RUN):
            new_obs, rewards, terminated, truncated, info = env.step(actions)
            next_obs = new_obs.copy()
            if "final_obs" in info:
                for row in (terminated | truncated).nonzero()[0]:
                    next_obs[row] = info["final_obs"][row]
            buffer.add(obs, next_obs, actions, rewards, terminated, info)
            obs = new_obs
        buffer.sample(1)

    return run_vector if count else run_single


@benchmark
def record():
    cases = [(None, "SameStep", np.int64), (None, "SameStep", np.int32)]
    cases += [(count, mode, np.int64) for count in (8, 64) for mode in ("SameStep", "NextStep")]
    for count, mode, dtype in [*cases, (8, "SameStep", np.int32)]:
        actions = np.ones(count, dtype) if count else dtype(1)
        ours = our_runner(count, mode, actions)
        peers = load({"SB3, as in CleanRL": cleanrl_runner}, count, actions)
        for run in ours, *peers.values():
            for _ in range(CAPACITY // (count or 1) // RUN + 1):
                run()
        envs = f"{count} envs, {mode}" if count else "one env"
        workload = f"`record`, a step of CartPole, {envs}, {dtype.__name__} actions"
        row = compare(workload, ours, peers, floor=runner(replayed_cartpole(count, mode), actions))
        peers = {name: time / RUN for name, time in row.peers.items()}
        yield row._replace(ours=row.ours / RUN, peers=peers, floor=row.floor / RUN)
