"""A plain recursive search of one root, and random games for it to play."""

import math
from typing import NamedTuple

import numpy as np

from rlparts.root.gumbel import halving_schedule
from rlparts.search import PUCT, GumbelRule, Rule, SearchTree


class Game(NamedTuple):
    """An edge is a cell of `successors`, `rewards` and `discounts`, and a state a row of all."""

    priors: np.ndarray
    values: np.ndarray
    legal: np.ndarray | None
    successors: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    chance: np.ndarray | None = None
    players: np.ndarray | None = None

    def nodes(self, states):
        """Give the arguments that add these nodes, with junk at the illegal actions."""
        nodes = {"priors": self.priors[states], "values": self.values[states], "states": states}
        for name, rows in (
            ("legal_mask", self.legal),
            ("chance", self.chance),
            ("players", self.players),
        ):
            if rows is not None:
                nodes[name] = rows[states]
        if self.legal is not None:
            nodes["priors"][~self.legal[states]] = np.nan
        return nodes

    def answer(self, *edges):
        """Give the arguments of `expand`, with junk wherever an end lets it be ignored."""
        nodes, ends = self.nodes(self.successors[edges]), self.discounts[edges] == 0
        junk = {"priors": np.nan, "values": np.nan, "legal_mask": False, "players": -4}
        for name in junk.keys() & nodes.keys():
            nodes[name][ends] = junk[name]
        return nodes | {"rewards": self.rewards[edges], "discounts": self.discounts[edges]}

    def simulate(self, tree, rounds=math.inf, leaves=1):
        while tree.remaining and rounds:
            tree.expand(**self.answer(*tree.select(leaves)))
            rounds -= 1
        return tree


def random_game(
    seed, actions, legal_share=1.0, discounts=(1, -1, 0.9, -0.5, 0), states=40, chance=0, players=0
):
    rng, shape = np.random.default_rng(seed), (states, actions)
    legal = rng.random(shape) < legal_share * rng.uniform(0.2, 1.5, (states, 1))
    legal[np.arange(states), rng.integers(actions, size=states)] = True
    columns = (players,) if players else ()
    return Game(
        np.exp(rng.normal(size=shape)) * 10.0 ** rng.integers(-3, 4, (states, 1)),
        rng.uniform(-1, 1, (states, *columns)),
        None if legal_share == 1 else legal,
        rng.integers(states, size=shape),
        rng.normal(size=(*shape, *columns)),
        rng.choice(np.abs(discounts) if players else discounts, shape).astype(float),
        rng.random(states) < chance if chance else None,
        rng.integers(players, size=states) if players else None,
    )


GAME = random_game(0, 4, 0.8)
RICH_GAME = random_game(2, 4, 0.8, discounts=(1, 1, 1, 0.9, 0), chance=0.25, players=3)


def planted(game=GAME, roots=3, simulations=12, kind=SearchTree, **options):
    return kind(**game.nodes(np.arange(roots)) | {"seed": 0} | options, simulations=simulations)


class Curious(Rule):
    """Reads every field of `Nodes`, and prefers unlikely actions, unlike the built-in rules."""

    uses_bounds = True

    def __repr__(self):
        return "Curious()"

    def score(self, nodes):
        low, high = nodes.bounds
        scale = 1 + nodes.depth + high - low + abs(nodes.value - nodes.raw_value)
        taste = np.cos(9 * low[:, None] + 5 * nodes.priors) / 2
        return nodes.q_values + scale[:, None] * (2 + taste - nodes.priors) / (1 + nodes.visits)


RULES = {
    "default": PUCT(),
    "forced": PUCT(normalize="siblings", fpu=None, forced=2),
    "gumbel": GumbelRule(),
    "own": Curious(),
}


def mean(numbers):
    return sum(numbers) / len(numbers)


def hashed(key, action):
    """The tree's own random numbers, which an oracle can only borrow."""
    from rlparts.search.kernels import shuffled

    return shuffled.py_func(key, action)


class Node:
    """`returns` are its player's. `pending` counts the unanswered rows through each edge."""

    def __init__(self, game, state, last_player=0):
        self.state, self.is_chance = state, game.chance is not None and game.chance[state]
        has_mover = game.players is not None and not self.is_chance
        self.player = game.players[state] if has_mover else last_player
        self.values = np.atleast_1d(game.values[state])
        self.raw_value = self.values[self.player]
        self.returns = [self.raw_value]
        width = game.priors.shape[1]
        legal = [a for a in range(width) if game.legal is None or game.legal[state, a]]
        total = sum(game.priors[state, a] for a in legal)
        self.priors = {a: game.priors[state, a] / total for a in legal}
        self.edge_returns = {a: [] for a in legal}
        self.pending = dict.fromkeys(legal, 0)
        self.children, self.key, self.child_keys = {}, None, {}

    @property
    def value(self):
        return mean(self.returns)

    @property
    def visits(self):
        return {a: len(returns) for a, returns in self.edge_returns.items()}

    @property
    def q(self):
        return {a: mean(returns) for a, returns in self.edge_returns.items() if returns}

    def walk(self, path=()):
        yield path, self
        for action, child in self.children.items():
            yield from child.walk((*path, action))


class Search:
    """One search from `root`. `noise` is the mixer's `[A]` or None, and `gumbel` the rule's."""

    def __init__(self, game, root, rule, simulations, noise, epsilon, gumbel):
        self.game, self.root, self.rule, self.gumbel = game, root, rule, gumbel
        self.simulations = self.remaining = simulations
        self.kept, self.paths, self.seen_q = root.visits, [], {}
        for _, node in root.walk():
            self.seen_q.setdefault(node.player, []).extend(node.q.values())
        if noise is not None:
            share = epsilon / sum(noise[a] for a in root.priors)
            root.priors = {a: (1 - epsilon) * p + share * noise[a] for a, p in root.priors.items()}
        if isinstance(rule, GumbelRule):
            ranked = sorted(root.priors, key=lambda a: -self.noisy_logit(a))
            self.candidates = ranked[: rule.max_considered]
            self.schedule = list(halving_schedule(len(self.candidates), simulations))

    def select(self, leaves):
        """Give the state and action of each row."""
        while len(self.paths) < min(leaves, self.remaining) and not self.awaits_halving():
            path = self.descend(self.root, 0)
            if path is None:
                break
            self.paths.append(path)
            for node, action in path:
                node.pending[action] += 1
                node.child_keys.setdefault(action, hashed(node.key, action))
        return [(path[-1][0].state, path[-1][1]) for path in self.paths]

    def awaits_halving(self):
        if not isinstance(self.rule, GumbelRule) or self.root.is_chance or not self.paths:
            return False
        done = self.simulations - self.remaining + len(self.paths)
        count = len(self.candidates)
        left, phases = [], math.ceil(math.log2(max(count, 2)))  # The candidates left each time.
        while len(left) <= done:
            left += [count] * count * max(1, self.simulations // (phases * count))
            count = max(2, count // 2)
        return left[done] < left[done - 1]

    def descend(self, node, depth):
        """Give the nodes and actions down to a leaf, or None if no edge is eligible."""
        scores = self.scores(node, depth)
        taken = [a for a in scores if node.pending[a] and not node.edge_returns[a]]
        eligible = [a for a in scores if node.is_chance or a not in taken]
        action = max(sorted(eligible), key=scores.get, default=None)
        if action is None or action in taken:
            return None
        rest = self.descend(node.children[action], depth + 1) if action in node.children else []
        return None if rest is None else [(node, action), *rest]

    def drop_selection(self):
        for path in self.paths:
            for node, action in path:
                node.pending[action] = 0
        self.paths = []

    def expand(self, rewards):
        """Take one of the iterator's rewards for each row."""
        for path in self.paths:
            self.back_up(path, next(rewards))
            self.remaining -= 1
        self.drop_selection()

    def back_up(self, path, last_reward):
        (node, action), *rest = path
        edge = node.state, action
        reward, discount = self.game.rewards[edge], self.game.discounts[edge]
        if rest:
            results = reward + discount * self.back_up(rest, last_reward)
        elif discount:
            node.children[action] = Node(self.game, self.game.successors[edge], node.player)
            node.children[action].key = node.child_keys[action]
            results = reward + discount * node.children[action].values
        else:
            results = np.atleast_1d(last_reward)
        node.returns.append(results[node.player])
        node.edge_returns[action].append(results[node.player])
        self.seen_q.setdefault(node.player, []).append(node.q[action])
        return results

    def bounds(self, node):
        seen = self.seen_q.get(node.player) or [0]
        return min(seen), max(seen)

    def statistics(self, node):
        """Give the visits, with the pending rows, and Q, which on a new edge is then the least."""
        visits = {a: done + node.pending[a] for a, done in node.visits.items()}
        return visits, {a: self.bounds(node)[0] for a in visits if visits[a]} | node.q

    def scores(self, node, depth):
        (visits, q), priors, rule = self.statistics(node), node.priors, self.rule
        total = sum(visits.values())
        if node.is_chance:
            point = (hashed(node.key, -1) / 2**31 + total * (1 + math.sqrt(5)) / 2) % 1
            drawn = list(priors)[np.cumsum(list(priors.values())).searchsorted(point, "right")]
            return {a: a == drawn for a in priors}
        if isinstance(rule, PUCT):
            scaled, weight = self.scaled_q(node), math.sqrt(total + 1) * self.exploration(total)
            scores = {a: scaled[a] + weight * p / (1 + visits[a]) for a, p in priors.items()}
            owed = [a for a in priors if 0 < visits[a] < math.sqrt(rule.forced * priors[a] * total)]
            return scores | dict.fromkeys(owed if not depth else [], math.inf)
        if isinstance(rule, GumbelRule) and not depth:
            return self.candidate_scores(self.schedule[sum(self.new_visits().values())])
        if isinstance(rule, GumbelRule):
            return {a: p - visits[a] / (1 + total) for a, p in self.improved(node).items()}
        low, high = self.bounds(node)
        scale = 1 + depth + high - low + abs(node.value - node.raw_value)
        bonus = {a: 2 + math.cos(9 * low + 5 * p) / 2 - p for a, p in priors.items()}
        return {a: q.get(a, 0) + scale * bonus[a] / (1 + visits[a]) for a in priors}

    def exploration(self, visits):
        return self.rule.c + math.log((visits + 1 + self.rule.base + 1) / self.rule.base)

    def scaled_q(self, node):
        q, value, rule = self.statistics(node)[1], node.value, self.rule
        if rule.normalize:
            seen = [value, *q.values()] if rule.normalize == "siblings" else self.bounds(node)
            low, span = min(seen), max(max(seen) - min(seen), 1e-8)
            q = {a: (x - low) / span for a, x in q.items()}
            value = min(max((value - low) / span, 0), 1)
        mass = sum(node.priors[a] for a in q)
        unvisited = 0 if rule.fpu is None else value - rule.fpu * math.sqrt(mass)
        return {a: q.get(a, unvisited) for a in node.priors}

    def noisy_logit(self, action):
        return math.log(self.root.priors[action]) + self.rule.gumbel_scale * self.gumbel[action]

    def sigma(self, node):
        (visits, q), priors = self.statistics(node), node.priors
        total = sum(visits.values())
        weighted = sum(priors[a] * q[a] for a in q) / sum(priors[a] for a in q) if q else 0
        mixed = (node.raw_value + total * weighted) / (total + 1)
        completed = np.array([q.get(a, mixed) for a in range(self.game.priors.shape[1])])
        scale = (self.rule.c_visit + max(visits.values())) * self.rule.c_scale
        return scale * (completed - completed.min()) / max(np.ptp(completed), 1e-8)

    def improved(self, node):
        sigma = self.sigma(node)
        weights = {a: p * math.exp(sigma[a]) for a, p in node.priors.items()}
        return {a: weight / sum(weights.values()) for a, weight in weights.items()}

    def new_visits(self):
        visits = self.statistics(self.root)[0]
        return {a: visits[a] - self.kept[a] for a in self.candidates}

    def candidate_scores(self, due):
        sigma = self.sigma(self.root)
        return {a: self.noisy_logit(a) + sigma[a] for a, n in self.new_visits().items() if n == due}
