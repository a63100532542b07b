"""A plain recursive search of one root, and random games for it to play."""

import math
from typing import NamedTuple

import numpy as np

from rlparts.root.gumbel import halving_schedule
from rlparts.search import PUCT, GumbelRule, Rule


class Game(NamedTuple):
    """A state is a row of the first three arrays, and an edge a cell of the last three."""

    priors: np.ndarray
    values: np.ndarray
    legal: np.ndarray | None
    successors: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray

    def network(self, states):
        """Give priors, values and the mask, with junk at the illegal actions."""
        if self.legal is None:
            return self.priors[states], self.values[states], None
        legal = self.legal[states]
        return np.where(legal, self.priors[states], np.nan), self.values[states], legal

    def simulate(self, tree, count=None):
        """Run the tree's budget, with junk wherever an end lets it be ignored."""
        for _ in range(tree.remaining if count is None else count):
            edge = tree.select()
            states, discounts = self.successors[edge], self.discounts[edge]
            priors, values, legal = self.network(states)
            priors[discounts == 0] = values[discounts == 0] = np.nan
            if legal is not None:
                legal[discounts == 0] = False
            outcome = {"rewards": self.rewards[edge], "discounts": discounts, "states": states}
            tree.expand(priors, values, legal_mask=legal, **outcome)
        return tree


def random_game(seed, actions, legal_share=1.0, discounts=(1, -1, 0.9, -0.5, 0), states=40):
    rng, shape = np.random.default_rng(seed), (states, actions)
    legal = rng.random(shape) < legal_share * rng.uniform(0.2, 1.5, (states, 1))
    legal[np.arange(states), rng.integers(actions, size=states)] = True
    return Game(
        np.exp(rng.normal(size=shape)) * 10.0 ** rng.integers(-3, 4, (states, 1)),
        rng.uniform(-1, 1, states),
        None if legal_share == 1 else legal,
        rng.integers(states, size=shape),
        rng.normal(size=shape),
        rng.choice(np.array(discounts, float), shape),
    )


class Curious(Rule):
    """Reads every field of `Nodes`, and prefers unlikely actions, unlike the built-in rules."""

    uses_bounds = True

    def score(self, nodes):
        low, high = nodes.bounds
        scale = 1 + nodes.depth + high - low + abs(nodes.value - nodes.raw_value)
        return nodes.q_values + scale[:, None] * (2 - nodes.priors) / (1 + nodes.visits)


class Node:
    def __init__(self, game, state):
        self.state, self.raw_value = state, game.values[state]
        self.returns = [self.raw_value]
        width = game.priors.shape[1]
        legal = [a for a in range(width) if game.legal is None or game.legal[state, a]]
        total = sum(game.priors[state, a] for a in legal)
        self.priors = {a: game.priors[state, a] / total for a in legal}
        self.edge_returns = {a: [] for a in legal}
        self.children = {}

    @property
    def value(self):
        return sum(self.returns) / len(self.returns)

    @property
    def visits(self):
        return {a: len(returns) for a, returns in self.edge_returns.items()}

    @property
    def q(self):
        return {
            a: sum(returns) / len(returns) for a, returns in self.edge_returns.items() if returns
        }

    def all_q(self):
        return [*self.q.values(), *(q for child in self.children.values() for q in child.all_q())]


class Search:
    """One search from `root`. `noise` is an `[A]` array, both for a mixer and for Gumbel."""

    def __init__(self, game, root, rule, simulations, noise, epsilon):
        self.game, self.root, self.rule, self.noise = game, root, rule, noise
        self.seen_q, self.kept = root.all_q(), root.visits
        share = epsilon / sum(noise[a] for a in root.priors)
        self.root_priors = {a: (1 - epsilon) * p + share * noise[a] for a, p in root.priors.items()}
        if isinstance(rule, GumbelRule):
            ranked = sorted(root.priors, key=lambda a: -self.noisy_logit(a))
            self.candidates = ranked[: rule.max_considered]
            self.schedule = list(halving_schedule(len(self.candidates), simulations))
        for _ in range(simulations):
            self.simulate(root, 0)

    def simulate(self, node, depth):
        scores = self.scores(node, depth)
        action = max(sorted(scores), key=scores.get)
        edge = node.state, action
        if not self.game.discounts[edge]:
            below = 0
        elif action in node.children:
            below = self.simulate(node.children[action], depth + 1)
        else:
            node.children[action] = Node(self.game, self.game.successors[edge])
            below = node.children[action].raw_value
        result = self.game.rewards[edge] + self.game.discounts[edge] * below
        node.returns.append(result)
        node.edge_returns[action].append(result)
        self.seen_q.append(node.q[action])
        return result

    def priors(self, node):
        return self.root_priors if node is self.root else node.priors

    def scores(self, node, depth):
        priors, visits, rule = self.priors(node), node.visits, self.rule
        total = sum(visits.values())
        if isinstance(rule, PUCT):
            scaled, weight = self.scaled_q(node), math.sqrt(total + 1) * self.exploration(node)
            scores = {a: scaled[a] + weight * p / (1 + visits[a]) for a, p in priors.items()}
            owed = [a for a in priors if 0 < visits[a] < math.sqrt(rule.forced * priors[a] * total)]
            return scores | dict.fromkeys(owed if not depth else [], math.inf)
        if isinstance(rule, GumbelRule) and not depth:
            return self.candidate_scores(self.schedule.pop(0))
        if isinstance(rule, GumbelRule):
            return {a: p - visits[a] / (1 + total) for a, p in self.improved(node).items()}
        span = max(self.seen_q, default=0) - min(self.seen_q, default=0)
        scale = 1 + depth + span + abs(node.value - node.raw_value)
        return {a: node.q.get(a, 0) + scale * (2 - p) / (1 + visits[a]) for a, p in priors.items()}

    def exploration(self, node):
        return self.rule.c + math.log((len(node.returns) + self.rule.base + 1) / self.rule.base)

    def scaled_q(self, node):
        q, value, rule = node.q, node.value, self.rule
        if rule.normalize:
            seen = [value, *q.values()] if rule.normalize == "siblings" else self.seen_q or [0]
            low, span = min(seen), max(max(seen) - min(seen), 1e-8)
            q = {a: (x - low) / span for a, x in q.items()}
            value = min(max((value - low) / span, 0), 1)
        mass = sum(self.priors(node)[a] for a in q)
        unvisited = 0 if rule.fpu is None else value - rule.fpu * math.sqrt(mass)
        return {a: q.get(a, unvisited) for a in node.priors}

    def noisy_logit(self, action):
        return math.log(self.root_priors[action]) + self.rule.gumbel_scale * self.noise[action]

    def sigma(self, node):
        q, priors, total = node.q, self.priors(node), sum(node.visits.values())
        mean = sum(priors[a] * q[a] for a in q) / sum(priors[a] for a in q) if q else 0
        mixed = (node.raw_value + total * mean) / (total + 1)
        completed = np.array([q.get(a, mixed) for a in range(self.game.priors.shape[1])])
        scale = (self.rule.c_visit + max(node.visits.values())) * self.rule.c_scale
        return scale * (completed - completed.min()) / max(np.ptp(completed), 1e-8)

    def improved(self, node):
        sigma = self.sigma(node)
        weights = {a: p * math.exp(sigma[a]) for a, p in self.priors(node).items()}
        return {a: weight / sum(weights.values()) for a, weight in weights.items()}

    def new_visits(self):
        return {a: self.root.visits[a] - self.kept[a] for a in self.candidates}

    def candidate_scores(self, due):
        sigma = self.sigma(self.root)
        return {a: self.noisy_logit(a) + sigma[a] for a, n in self.new_visits().items() if n == due}
