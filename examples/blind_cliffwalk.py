"""Prioritized replay finds one reward among thousands of failures (Schaul et al. 2016).

    python examples/blind_cliffwalk.py --plot cliffwalk.png

In each state of a chain, one action leads on and the other ends the episode. Only the last step
pays. The buffer holds what every possible sequence of actions gives, so exploration plays no part:
all that differs is the order in which tabular Q-learning replays it.
"""

import argparse
import itertools

import numpy as np
from tqdm import tqdm

from rlparts import Prioritized, ReplayBuffer, Uniform

STEP_SIZE, TOLERANCE = 0.25, 1e-3
SAMPLERS = {"uniform": Uniform(), "prioritized": Prioritized(alpha=1)}


def transitions(states):
    """Yield `(state, action, reward, next_state, discount)` for every sequence of actions."""
    for actions in itertools.product((0, 1), repeat=states):
        for state, action in enumerate(actions):
            right = action == state % 2
            if not right or state == states - 1:
                yield state, action, float(right), state, 0.0
                break
            yield state, action, 0.0, state + 1, 1 - 1 / states


def true_values(states):
    values, chain = np.zeros((states, 2)), np.arange(states)
    values[chain, chain % 2] = (1 - 1 / states) ** chain[::-1]
    return values


def count_updates(states, sampler, seed):
    """Replay one transition at a time, until the mean squared error is below `TOLERANCE`."""
    memory, truth = list(transitions(states)), true_values(states)
    buffer = ReplayBuffer(len(memory), sampler=sampler, seed=seed)
    buffer.extend(memory)
    values = np.random.default_rng([seed, states]).normal(0, 0.1, truth.shape)
    for updates in itertools.count():
        misses = (values - truth).ravel()
        if misses @ misses < TOLERANCE * misses.size:
            return updates
        batch = buffer.sample_batch(1)
        state, action, reward, next_state, discount = (field.item() for field in batch.data)
        td_error = reward + discount * max(values[next_state]) - values[state, action]
        values[state, action] += STEP_SIZE * td_error
        if isinstance(sampler, Prioritized):
            buffer.update_priorities(batch.ids, [td_error])


def plot(sizes, counts, path):
    """Draw `{sampler: [sizes, seeds] counts}`: the median, and a band over the seeds' range."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 4), layout="constrained").subplots()
    for name, updates in counts.items():
        axes.loglog(sizes, np.median(updates, 1), marker="o", label=name)
        axes.fill_between(sizes, updates.min(1), updates.max(1), alpha=0.15)
    axes.set(title="Blind Cliffwalk", xlabel="transitions in the buffer", ylabel="updates to learn")
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--states", type=int, nargs="+", default=[4, 6, 8, 10, 12])
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=10, help="how many (default: 10)")
    parser.add_argument("--plot", metavar="PNG", help="save the comparison here")
    options = parser.parse_args(arguments)
    seeds = range(options.seed, options.seed + options.seeds)
    runs = list(itertools.product(options.states, SAMPLERS.values(), seeds))
    updates = np.reshape([count_updates(*run) for run in tqdm(runs)], (-1, 2, len(seeds)))
    sizes = [2 ** (states + 1) - 2 for states in options.states]
    print("| states | transitions | uniform | prioritized | ratio |\n|--:|--:|--:|--:|--:|")
    for states, size, (slow, fast) in zip(
        options.states, sizes, np.median(updates, 2), strict=True
    ):
        print(f"| {states} | {size:,} | {slow:,.0f} | {fast:,.0f} | {slow / fast:.1f}× |")
    if options.plot:
        plot(sizes, dict(zip(SAMPLERS, updates.swapaxes(0, 1), strict=True)), options.plot)


if __name__ == "__main__":
    main()
