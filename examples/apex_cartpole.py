"""Ape-X learns CartPole: two actor processes write to replay, and one learner draws from it.

    python examples/apex_cartpole.py --plot curve.png
    python examples/apex_cartpole.py --address auto

By default the actors are plain processes that write to an `Inbox`. With `--address` they run on Ray
and write to a `ShardedReplay`. `auto` joins the Ray cluster that you already run, and `local`
starts one here. A local Ray listens on the outward network interface and queries cloud metadata
addresses, even with usage statistics off; on Linux, put `.ci/isolated` first to prevent both.
"""

import argparse
import contextlib
import math
import multiprocessing
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Else NumPy's idle threads crowd out the actors.

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rlparts import EpisodeBuffer, Inbox, NStep, Prioritized, Step

EPSILONS = 0.4, 0.05  # One for each actor. They differ, so none needs a schedule.
ENVS, STEPS_PER_WRITE = 8, 32
GAMMA, BATCH_SIZE, LEARNING_RATE, TARGET_RATE = 0.99, 256, 1e-3, 0.02
CAPACITY, PACE = 100_000, {"min_rows": 2000, "samples_per_insert": 16}
LAYER_SHAPES = (5, 64), (65, 64), (65, 2)  # The last row of each is its bias.
UPDATES_PER_PUBLISH, UPDATES_PER_ROUND, MAX_ROUNDS = 25, 250, 120
TEST_EPISODES, BEST_RETURN = 20, 500
OBS_SCALE = np.array([1, 1, 10, 1], np.float32)  # The pole's angle is small beside the rest.


def split(vector):
    """Return views of a vector of parameters, as the weights and the bias of each layer."""
    blocks = np.split(vector, np.cumsum([math.prod(shape) for shape in LAYER_SHAPES])[:-1])
    return [(block[:-1], block[-1]) for block in map(np.reshape, blocks, LAYER_SHAPES)]


def activations(layers, obs):
    """Return the input of each layer, and then the value of each action."""
    outputs = [obs * OBS_SCALE]
    for weights, bias in layers[:-1]:
        outputs.append(np.maximum(outputs[-1] @ weights + bias, 0))
    return [*outputs, outputs[-1] @ layers[-1][0] + layers[-1][1]]


def q_values(layers, obs):
    return activations(layers, obs)[-1]


class Learner:
    """Double DQN with Adam. All parameters lie in one vector, of which the layers are views."""

    def __init__(self, rng):
        blocks = [rng.normal(0, shape[0] ** -0.5, shape).ravel() for shape in LAYER_SHAPES]
        self.params = np.concatenate(blocks).astype(np.float32)
        self.target = self.params.copy()
        self.gradient, self.mean, self.square = np.zeros((3, len(self.params)), np.float32)
        self.layers, self.target_layers = split(self.params), split(self.target)
        self.gradient_layers, self.updates = split(self.gradient), 0

    def learn(self, batch):
        """Take one step on the weighted Huber loss. Returns the TD errors."""
        data, rows = batch.data, np.arange(len(batch.ids))
        best = q_values(self.layers, data.next_obs).argmax(1)
        later = q_values(self.target_layers, data.next_obs)[rows, best]
        *inputs, values = activations(self.layers, data.obs)
        td_errors = values[rows, data.action] - (data.reward + data.discount * later)

        error = np.zeros_like(values)
        error[rows, data.action] = td_errors.clip(-1, 1) * batch.weights / len(rows)
        for depth in reversed(range(len(inputs))):
            weights, bias = self.gradient_layers[depth]
            weights[:], bias[:] = inputs[depth].T @ error, error.sum(0)
            error = error @ self.layers[depth][0].T * (inputs[depth] > 0)

        self.updates += 1
        rate = LEARNING_RATE * math.sqrt(1 - 0.999**self.updates) / (1 - 0.9**self.updates)
        self.mean += 0.1 * (self.gradient - self.mean)
        self.square += 0.001 * (self.gradient**2 - self.square)
        self.params -= rate * self.mean / (np.sqrt(self.square) + 1e-8)
        self.target += TARGET_RATE * (self.params - self.target)
        return td_errors


def act(writer, board, epsilon, seed):
    """Play until killed. `samples_per_insert` makes the writer wait for the learner."""
    rng, envs = np.random.default_rng(seed), gym.make_vec("CartPole-v1", ENVS)
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    ended = np.zeros(ENVS, bool)
    while True:
        layers, played = split(board.get()), []
        for _ in range(STEPS_PER_WRITE):
            greedy = q_values(layers, obs).argmax(1)
            action = np.where(rng.random(ENVS) < epsilon, rng.integers(2, size=ENVS), greedy)
            next_obs, reward, terminated, truncated, _ = envs.step(action)
            live = np.flatnonzero(~ended)  # After an end, an env's next row is only its reset.
            fields = obs, action, reward, next_obs, terminated, truncated
            played.append([live, *(field[live] for field in fields)])
            obs, ended = next_obs, terminated | truncated
        streams, *fields = map(np.concatenate, zip(*played, strict=True))
        steps = Step(*fields)
        writer.append_batch(steps, streams, priorities=one_step_errors(layers, steps))


def one_step_errors(layers, steps):
    values = q_values(layers, steps.obs)[np.arange(len(steps.action)), steps.action]
    later = q_values(layers, steps.next_obs).max(1) * ~steps.terminated
    return values - (steps.reward + GAMMA * later)


def greedy_return(layers, seed):
    """The mean return of `TEST_EPISODES` episodes without exploration."""
    envs = gym.make_vec("CartPole-v1", TEST_EPISODES)
    obs, _ = envs.reset(seed=seed)
    total, playing = 0.0, np.ones(TEST_EPISODES, bool)
    while playing.any():
        obs, rewards, terminated, truncated, _ = envs.step(q_values(layers, obs).argmax(1))
        total += float(rewards[playing].sum())
        playing &= ~(terminated | truncated)
    return total / TEST_EPISODES


def make_buffer(capacity, seed=None):
    return EpisodeBuffer(capacity, view=NStep(3, GAMMA), sampler=Prioritized(), seed=seed)


class SharedBoard:
    """Where the learner puts its newest parameters for the actors: in shared memory."""

    def __init__(self, context, params):
        self.array = context.Array("f", params)

    def put(self, params):
        with self.array.get_lock():
            np.frombuffer(self.array.get_obj(), np.float32)[:] = params

    def get(self):
        with self.array.get_lock():
            return np.frombuffer(self.array.get_obj(), np.float32).copy()


@contextlib.contextmanager
def actors_on_this_machine(params, seed):
    """Run the actors. Returns what the learner draws from, and how it publishes its parameters."""
    context = multiprocessing.get_context("spawn")
    board = SharedBoard(context, params)
    with Inbox(make_buffer(CAPACITY, seed), **PACE) as replay, contextlib.ExitStack() as stack:
        for number, epsilon in enumerate(EPSILONS):
            arguments = replay.writer(), board, epsilon, [seed, number]
            (actor := context.Process(target=act, args=arguments)).start()
            stack.callback(actor.join)
            stack.callback(actor.kill)
        yield replay, board.put


@contextlib.contextmanager
def actors_on_ray(params, seed):
    """The same with a shard for each actor, and the parameters in a Ray actor."""
    import ray

    from rlparts.integrations.ray import ShardedReplay

    @ray.remote
    class Keeper:
        def put(self, params):
            self.params = params

        def get(self):
            return self.params

    class RayBoard:
        def get(self):
            return ray.get(keeper.get.remote())

    @ray.remote
    class Actor:
        def run(self, *arguments):
            act(*arguments)

    shards, keeper = len(EPSILONS), Keeper.remote()
    ray.get(keeper.put.remote(params))
    replay = ShardedReplay(
        lambda: make_buffer(CAPACITY // shards), shards=shards, seed=seed, **PACE
    )
    with replay, contextlib.ExitStack() as stack:
        stack.callback(ray.kill, keeper)
        for number, epsilon in enumerate(EPSILONS):
            stack.callback(ray.kill, actor := Actor.remote())
            actor.run.remote(replay.writer(), RayBoard(), epsilon, [seed, number])
        yield replay, keeper.put.remote


def train(seed=0, rounds=MAX_ROUNDS, actors=actors_on_this_machine):
    """Stop after the first round whose greedy policy never drops the pole."""
    rng, curve = np.random.default_rng(seed), []
    learner = Learner(rng)
    with actors(learner.params, seed) as (replay, publish), tqdm(total=rounds, unit="round") as bar:
        while len(curve) < rounds and max(curve, default=0) < BEST_RETURN:
            for _ in range(UPDATES_PER_ROUND):
                batch = replay.sample_batch(BATCH_SIZE)
                replay.update_priorities(batch.ids, learner.learn(batch))
                if learner.updates % UPDATES_PER_PUBLISH == 0:
                    publish(learner.params)
            curve.append(greedy_return(learner.layers, int(rng.integers(2**31))))
            bar.set_postfix_str(f"greedy return {curve[-1]:.0f}", refresh=False)
            bar.update()
        bar.total = bar.n  # Stopping early is success: show a full bar.
    return learner, curve


def plot(curve, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 4), layout="constrained").subplots()
    axes.plot(np.arange(1, len(curve) + 1) * UPDATES_PER_ROUND, curve, marker=".")
    axes.set(title="Ape-X on CartPole-v1", xlabel="updates", ylabel="mean greedy return")
    axes.figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--address", help="run on Ray: auto, host:port, or local to start one")
    parser.add_argument("--seed", type=int, default=0, help="timing still makes runs differ")
    parser.add_argument("--rounds", type=int, default=MAX_ROUNDS, help="stop after this many")
    parser.add_argument("--plot", metavar="PNG", help="save the learning curve here")
    options = parser.parse_args(arguments)
    if options.address is None:
        learner, curve = train(options.seed, options.rounds)
    else:
        import ray

        with ray.init(address=options.address, include_dashboard=False):
            learner, curve = train(options.seed, options.rounds, actors_on_ray)
    score = greedy_return(learner.layers, options.seed)  # The curve's episodes chose when to stop.
    print(
        f"Mean greedy return over {TEST_EPISODES} new episodes: {score:.1f} of {BEST_RETURN},"
        f" after {learner.updates:,} updates."
    )
    if options.plot:
        plot(curve, options.plot)


if __name__ == "__main__":
    main()
