"""How much of a real training step the buffer takes."""

import time

from tests.benchmarks.harness import Row, benchmark


def share_of_learn(model, steps):
    """Give the microseconds of one env step of `learn`: in the buffer's calls, and in all."""
    spent, buffer = [0.0], model.replay_buffer

    def timed(call):
        def timed_call(*args, **kwargs):
            start = time.perf_counter()
            result = call(*args, **kwargs)
            spent[0] += time.perf_counter() - start
            return result

        return timed_call

    model.learn(model.learning_starts + 100)
    for name in ("add", "sample"):
        object.__setattr__(buffer, name, timed(getattr(buffer, name)))
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return spent[0] / steps * 1e6, (time.perf_counter() - start) / steps * 1e6


@benchmark
def share_of_a_step():
    import torch
    from stable_baselines3 import DQN, SAC

    from rlparts.integrations.sb3 import SB3ReplayBuffer

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for algorithm, env, steps in ((DQN, "CartPole-v1", 4000), (SAC, "Pendulum-v1", 300)):
        (ours, whole), (stock, _) = (
            share_of_learn(algorithm("MlpPolicy", env, replay_buffer_class=kind, seed=0), steps)
            for kind in (SB3ReplayBuffer, None)
        )
        name = f"the buffer in a step of SB3's {algorithm.__name__} (floor: the whole step)"
        yield Row(name, ours, {"SB3": stock}, whole)
    torch.set_num_threads(threads)
