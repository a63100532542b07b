"""Whole searches, with a table as the network, beside LightZero's C++ trees and mctx on the CPU.

LightZero's trees import alone: `pip install --no-deps LightZero`.
"""

import importlib.machinery
import importlib.util
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlparts.search import PUCT, GumbelRule, SearchTree
from tests.benchmarks.harness import benchmark, compare, load

STATES, DISCOUNT = 4096, 0.997


class Table(NamedTuple):
    """A random model. A state is a row of each array."""

    successors: np.ndarray
    logits: np.ndarray
    priors: np.ndarray
    values: np.ndarray
    rewards: np.ndarray


def random_table(actions):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(STATES, actions)).astype(np.float32)
    priors = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    values, rewards = rng.uniform(-1, 1, (2, STATES)).astype(np.float32)
    successors = rng.integers(STATES, size=(STATES, actions), dtype=np.int32)
    return Table(successors, logits, priors, values, rewards / 10)


def ours(rule, table, roots, simulations):
    options = {"rule": PUCT() if rule == "PUCT" else GumbelRule(), "seed": np.random.default_rng(0)}
    discounts = np.full(roots, DISCOUNT, np.float32)

    def search():
        states = np.arange(roots, dtype=np.int32)
        priors, values = table.priors[states], table.values[states]
        tree = SearchTree(priors, values, simulations=simulations, states=states, **options)
        for _ in range(simulations):
            states, actions = tree.select()
            states = table.successors[states, actions]
            priors, values = table.priors.take(states, 0), table.values.take(states)
            rewards = table.rewards.take(states)
            tree.expand(priors, values, rewards=rewards, discounts=discounts, states=states)
        return tree.policy()

    return search


def lightzero_tree(folder, name):
    """Load one compiled tree without the framework around it."""
    package = importlib.util.find_spec("lzero")
    if package is None:
        raise ImportError("No module named 'lzero'")
    path = Path(package.origin).parent / "mcts" / "ctree" / folder
    spec = importlib.machinery.PathFinder.find_spec(name, [str(path)])
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def lightzero(rule, table, roots, simulations):
    """It takes and gives lists, so it converts a network's arrays as its own loop does."""
    gumbel, width = rule == "Gumbel", table.logits.shape[-1]
    folder, name = ("ctree_gumbel_muzero", "gmz_tree") if gumbel else ("ctree_muzero", "mz_tree")
    ctree = lightzero_tree(folder, name)
    legal, players = [list(range(width))] * roots, [-1] * roots

    def search():
        pool = np.empty((simulations + 1, roots), np.int32)
        pool[0] = states = np.arange(roots)
        trees, bounds = ctree.Roots(roots, legal), ctree.MinMaxStatsList(roots)
        values = [table.values[states].tolist()] if gumbel else []
        trees.prepare_no_noise([0.0] * roots, *values, table.logits[states].tolist(), players)
        bounds.set_delta(0.01)
        settings = (simulations, 16, DISCOUNT) if gumbel else (19652, 1.25, DISCOUNT, bounds)
        back_up = ctree.batch_back_propagate if gumbel else ctree.batch_backpropagate
        for node in range(1, simulations + 1):
            paths = ctree.ResultsWrapper(roots)
            parents, rows, actions, to_play = ctree.batch_traverse(trees, *settings, paths, players)
            pool[node] = states = table.successors[pool[parents, rows], actions]
            outputs = (table.rewards, table.values, table.logits)
            lists = [output.take(states, 0).tolist() for output in outputs]
            back_up(node, DISCOUNT, *lists, bounds, paths, to_play)
        return trees.get_policies(DISCOUNT, width) if gumbel else trees.get_distributions()

    return search


def mctx_jitted(rule, table, roots, simulations):
    import jax
    import mctx

    def step(table, key, actions, states):
        states = table.successors[states, actions]
        output = mctx.RecurrentFnOutput(
            reward=table.rewards[states],
            discount=jax.numpy.full(roots, DISCOUNT),
            prior_logits=table.logits[states],
            value=table.values[states],
        )
        return output, states

    puct = partial(mctx.muzero_policy, dirichlet_fraction=0.0)
    policy = puct if rule == "PUCT" else mctx.gumbel_muzero_policy

    @jax.jit
    def search(table, key, states):
        logits, values = table.logits[states], table.values[states]
        root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=states)
        return policy(table, key, root, step, simulations).action_weights

    inputs = jax.device_put(table), jax.random.key(0), jax.numpy.arange(roots)
    return lambda: search(*inputs).block_until_ready()


PEERS = {"LightZero": lightzero, "mctx": mctx_jitted}


def searches(rule, roots, actions, simulations):
    """Time whole searches, and give the time of one simulation of the batch."""
    settings = rule, random_table(actions), roots, simulations
    label = f"{rule} search, {roots} × {actions} actions, one of {simulations} simulations"
    row = compare(label, ours(*settings), load(PEERS, *settings), rounds=3)
    peers = {name: time / simulations for name, time in row.peers.items()}
    return row._replace(ours=row.ours / simulations, peers=peers)


@benchmark
def batches():
    for rule in "PUCT", "Gumbel":
        for roots, actions in (256, 7), (64, 82), (64, 362):
            for simulations in 50, 400:
                yield searches(rule, roots, actions, simulations)


@benchmark
def few_roots():
    for rule in "PUCT", "Gumbel":
        for roots in 1, 16:
            for actions in 7, 362:
                yield searches(rule, roots, actions, 50)
