"""Whole searches, with a table as the network, beside LightZero's C++ trees and mctx on the CPU.

LightZero's trees import alone: `pip install --no-deps LightZero`.
"""

import gc
import importlib.machinery
import importlib.util
import itertools
import math
import runpy
import time
import tracemalloc
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlparts import PUCT, GumbelRule, RootNoiseMixer, SearchTree
from tests.benchmarks.harness import Row, benchmark, compare, load, per_call, seconds_per_call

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


def ours(rule, table, roots, simulations, leaves=1):
    options = {"rule": PUCT() if rule == "PUCT" else GumbelRule(), "seed": np.random.default_rng(0)}

    def search():
        states = np.arange(roots, dtype=np.int32)
        priors, values = table.priors[states], table.values[states]
        tree = SearchTree(priors, values, simulations=simulations, states=states, **options)
        while tree.remaining:
            states, actions = tree.select(leaves)
            states = table.successors[states, actions]
            priors, values = table.priors.take(states, 0), table.values.take(states)
            rewards = table.rewards.take(states)
            tree.expand(priors, values, rewards=rewards, discounts=DISCOUNT, states=states)
        return tree.policy()

    return search


def python_dicts(table, simulations):
    """The tree that people write for one game: MuZero's rule, on a dict for each node."""

    def new_node(state):
        priors = table.priors[state].tolist()
        edges = [{"prior": prior, "visits": 0, "q": 0.0, "child": None} for prior in priors]
        return {"state": state, "visits": 1, "edges": edges, "reward": table.rewards.item(state)}

    def search():
        root, low, high = new_node(0), math.inf, -math.inf
        for _ in range(simulations):
            node, path, span = root, [], max(high - low, 1e-8)
            while node:
                visits, best = node["visits"], -math.inf
                weight = math.sqrt(visits) * (1.25 + math.log((visits + 19653) / 19652))
                for each, edge in enumerate(node["edges"]):
                    q = (edge["q"] - low) / span if edge["visits"] else 0
                    score = q + weight * edge["prior"] / (1 + edge["visits"])
                    if score > best:
                        best, action = score, each
                parent, edge = node, node["edges"][action]
                path.append((node, edge))
                node = edge["child"]
            state = table.successors.item(parent["state"], action)
            edge["child"], value = new_node(state), table.values.item(state)
            for node, edge in reversed(path):
                value = edge["child"]["reward"] + DISCOUNT * value
                node["visits"] += 1
                edge["visits"] += 1
                edge["q"] += (value - edge["q"]) / edge["visits"]
                low, high = min(low, edge["q"]), max(high, edge["q"])
        return [edge["visits"] for edge in root["edges"]]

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
    compiled = search.lower(*inputs).compile()
    return lambda: compiled(*inputs).block_until_ready()


PEERS = {"LightZero": lightzero, "mctx": mctx_jitted}
LONG_SEARCH = 1e6  # A peer that takes more µs than this is timed only once.


def searches(rule, roots, actions, simulations, leaves=1):
    """Time whole searches, and give the time of one simulation of the batch."""
    settings = rule, random_table(actions), roots, simulations
    label = f"{rule} search, {roots} × {actions} actions, one of {simulations} simulations"
    label += f", {leaves} leaves a call" if leaves > 1 else ""
    calls = load(PEERS, *settings)
    gc.disable()
    once = {name: seconds_per_call(call, 1) * 1e6 for name, call in calls.items()}
    gc.enable()
    quick = {name: call for name, call in calls.items() if once[name] < LONG_SEARCH}
    row = compare(label, ours(*settings, leaves), quick, rounds=5)
    return per_call(row._replace(peers=once | row.peers), simulations)


@benchmark
def puct():
    for simulations in 50, 400:
        yield searches("PUCT", 1, 7, simulations, leaves=16)
        for roots, actions in (1, 7), (1, 362), (16, 7), (256, 7), (64, 82):
            yield searches("PUCT", roots, actions, simulations)
    yield searches("PUCT", 64, 362, 50)


@benchmark
def gumbel():
    for simulations in 50, 400:
        for roots, actions in (1, 7), (16, 7), (256, 7), (64, 82):
            yield searches("Gumbel", roots, actions, simulations)


@benchmark
def one_game(simulations=400):
    for actions, leaves in (7, 1), (7, 16), (35, 1):
        table = random_table(actions)
        label = f"one game of {actions} actions, one of {simulations} simulations, leaves={leaves}"
        peers = {"Python dicts": python_dicts(table, simulations)}
        row = compare(label, ours("PUCT", table, 1, simulations, leaves), peers)
        yield per_call(row, simulations)


@benchmark
def chess_memory(roots=256, simulations=800):
    """Count every byte that is allocated, with 20 to 60 legal moves of 4,672 at each node."""
    rng = np.random.default_rng(0)
    priors = rng.random((roots, 4672), np.float32)
    legal = priors.argsort() < rng.integers(20, 61, (roots, 1))
    SearchTree([[1]], [0], simulations=1)  # Loads Numba, which is not the tree's memory.
    tracemalloc.start()
    tree = SearchTree(priors, np.zeros(roots), simulations=simulations, legal_mask=legal)
    for _ in range(simulations):
        tree.select()
        tree.expand(priors, rng.uniform(-1, 1, roots), discounts=-1, legal_mask=legal)
    tree.policy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Row(
        f"peak memory, {roots} chess roots of {simulations} simulations", peak / 1e6, {}, unit="MB"
    )


def self_players():
    """Give the Connect Four example's self-play, and OpenSpiel's Python bot on the same network.

    Each call plays whole games, and gives how many positions it searched.
    """
    import pyspiel
    import torch
    from open_spiel.python.algorithms import mcts

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/alphazero_connect_four.py"))
    torch.manual_seed(0)
    network, rng = example["Network"](), np.random.default_rng(0)

    class Evaluator(mcts.Evaluator):
        """Runs the network once for each position, as OpenSpiel's own AlphaZero evaluator does."""

        def __init__(self):
            self.cache = {}

        def infer(self, state):
            if (key := str(state)) not in self.cache:
                planes = np.float32(state.observation_tensor()).reshape(1, 3, 6, 7)[:, :2]
                with torch.inference_mode():
                    logits, value = network(planes)
                self.cache[key] = logits[0].softmax(0).tolist(), value.item()
            return self.cache[key]

        def evaluate(self, state):
            value = self.infer(state)[1] * (1 - 2 * state.current_player())
            return np.array([value, -value])

        def prior(self, state):
            priors = self.infer(state)[0]
            return [(action, priors[action]) for action in state.legal_actions()]

    games = example["self_play"](network, example["GAMES_PER_ROUND"], RootNoiseMixer(), rng)

    def with_tree():
        return sum(len(game.value) for game in itertools.islice(games, example["GAMES_PER_ROUND"]))

    with_tree()  # From now on, as many positions are under way at the start as at the end.

    def with_bot(games=10):
        game, positions = pyspiel.load_game("connect_four"), 0
        options = {"dirichlet_noise": (0.25, 1), "child_selection_fn": mcts.SearchNode.puct_value}
        bot = mcts.MCTSBot(game, 1.5, example["SIMULATIONS"], Evaluator(), solve=False, **options)
        for state in (game.new_initial_state() for _ in range(games)):
            while not state.is_terminal():
                state.apply_action(bot.step(state))
                positions += 1
        return positions

    return torch, with_tree, with_bot


@benchmark
def self_play():
    for torch, *players in load({"OpenSpiel and torch": self_players}).values():
        threads, costs = torch.get_num_threads(), []
        torch.set_num_threads(1)
        for play in players * 3:
            start = time.perf_counter()
            costs.append(1e6 / play() * (time.perf_counter() - start))
        torch.set_num_threads(threads)
        with_tree, with_bot = np.median(np.reshape(costs, (3, 2)), 0)
        workload = "Connect Four self-play with a torch network, one position"
        yield Row(workload, with_tree, {"OpenSpiel MCTSBot": with_bot})
