"""Root exploration, beside mctx and beside unchecked NumPy formulas that give the same result."""

from functools import partial

import numpy as np

import rlparts
from rlparts.root.gumbel import halving_schedule
from tests.benchmarks.harness import benchmark, compare, load

LEGAL = {2: 2, 7: 5, 362: 253, 4672: 30, 100_000: 70_000}
EPSILON, ALPHA, C_PUCT = 0.25, 0.3, 1.1


def roots(count, actions):
    """Give priors, noise and a mask, with no batch axis for one root."""
    rng = np.random.default_rng(0)
    shape = (actions,) if count == 1 else (count, actions)
    mask = rng.random(shape).argsort() < LEGAL[actions]
    return rng.random(shape), rng.random(shape), mask


def label(call, count, actions):
    return f"{call}, {count} × {actions:,} actions"


def plain_mix(priors, noise, mask):
    legal_priors, legal_noise = priors[mask], noise[mask]
    mixed = np.zeros(len(priors))
    mixed[mask] = (1 - EPSILON) * legal_priors / legal_priors.sum() + (
        EPSILON * legal_noise / legal_noise.sum()
    )
    return mixed


def plain_mix_loop(*inputs):
    return [plain_mix(*root) for root in zip(*inputs, strict=True)]


def plain_mix_lists(priors, noise, mask):
    return plain_mix(np.array(priors), np.array(noise), np.array(mask, bool))


def plain_mix_tensors(priors, noise, mask):
    return plain_mix(priors.detach().numpy(), noise.detach().numpy(), mask.numpy())


def tensors(inputs):
    import torch

    priors, noise, mask = map(torch.from_numpy, inputs)
    return priors.float().requires_grad_(), noise.float(), mask


@benchmark
def apply():
    mixer = rlparts.RootNoiseMixer(EPSILON)

    def row(workload, inputs, formula):
        ours, plain = partial(mixer.apply, *inputs), partial(formula, *inputs)
        np.testing.assert_allclose(ours(), plain(), rtol=1e-5)
        return compare(workload, ours, {"NumPy formula": plain})

    for actions in LEGAL:
        yield row(label("`apply`", 1, actions), roots(1, actions), plain_mix)
    for actions in (7, 362, 4672):
        yield row(label("`apply`", 256, actions), roots(256, actions), plain_mix_loop)
    priors, noise, mask = inputs = roots(1, 362)
    lists = priors.tolist(), noise.tolist(), mask.astype(int).tolist()
    yield row(label("`apply` on lists", 1, 362), lists, plain_mix_lists)
    for on_torch in load({"torch": tensors}, inputs).values():
        yield row(label("`apply` on torch tensors", 1, 362), on_torch, plain_mix_tensors)


def mctx_explore(priors):
    import jax
    from mctx._src.policies import _add_dirichlet_noise

    mix = jax.jit(partial(_add_dirichlet_noise, dirichlet_alpha=ALPHA, dirichlet_fraction=EPSILON))
    key, priors = jax.random.key(0), jax.numpy.atleast_2d(priors)
    return lambda: mix(key, priors).block_until_ready()


@benchmark
def explore():
    mixer = rlparts.RootNoiseMixer(EPSILON, noise=rlparts.DirichletNoise(ALPHA), seed=0)
    for count, actions in [(1, 2), (1, 362), (1, 4672), (1, 100_000), (256, 362), (256, 4672)]:
        priors, _, mask = roots(count, actions)
        yield compare(
            label("`explore`", count, actions),
            partial(mixer.explore, priors, mask),
            load({"mctx": mctx_explore}, priors),
            floor=partial(mixer.rng.standard_gamma, ALPHA, mask.sum()),
            rounds=5,
        )


def plain_softmax(logits, mask, temperature=1):
    logits = np.where(mask, logits / temperature, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def plain_small_softmax(logits):
    weights = np.exp(logits - np.max(logits))
    return weights / weights.sum()


@benchmark
def small_softmax():
    """A Python search calls it for each node that it expands."""
    for actions in 7, 30:
        logits = np.random.default_rng(0).normal(size=actions).astype(np.float32)
        ours, formula = (
            partial(rlparts.masked_softmax, logits),
            partial(plain_small_softmax, logits),
        )
        workload = label("`masked_softmax` with no mask", 1, actions)
        yield compare(workload, ours, {"NumPy formula": formula})


def plain_visit_policy(visits, temperature):
    weights = visits ** (1 / temperature)
    return weights / weights.sum(-1, keepdims=True)


def plain_forced(visits, priors):
    return np.sqrt(2 * priors * visits.sum(-1, keepdims=True)) * (visits > 0)


def plain_prune(visits, priors, q_values):
    bonus = C_PUCT * np.sqrt(visits.sum(-1, keepdims=True) + 0.01) * priors
    best = (visits + 2 * priors).argmax(-1, keepdims=True)
    gaps = np.take_along_axis(q_values + bonus / (1 + visits), best, -1) - q_values
    kept = np.where(gaps > 0, np.ceil(np.minimum(visits, np.maximum(0, bonus / gaps - 1))), visits)
    np.put_along_axis(kept, best, np.take_along_axis(visits, best, -1), -1)
    return kept


def plain_shaped(mask, rng, priors):
    counts = mask.sum(-1, keepdims=True)
    logs = np.log(np.minimum(priors, 0.01) + 1e-20) * mask
    above = np.maximum(logs - logs.sum(-1, keepdims=True) / counts, 0) * mask
    shares = 0.5 * (mask / counts + above / above.sum(-1, keepdims=True))
    gammas = rng.standard_gamma(10.83 * shares)
    return gammas / gammas.sum(-1, keepdims=True)


class PlainGumbel:
    def __init__(self, logits, mask, value, *, simulations, seed):
        self.logits, self.value = np.where(mask, logits, -np.inf), value[..., None]
        self.priors = plain_softmax(logits, mask)
        self.scores = self.logits + np.random.default_rng(seed).gumbel(size=mask.shape)
        self.schedule = halving_schedule(16, simulations)

    def scaled_q(self, visits, q_values):
        done, weights = visits.sum(-1, keepdims=True), self.priors * (visits > 0)
        mean = (weights * q_values).sum(-1, keepdims=True) / (
            weights.sum(-1, keepdims=True) + 1e-30
        )
        full = np.where(visits > 0, q_values, (self.value + done * mean) / (done + 1))
        full -= full.min(-1, keepdims=True)
        scale = (50 + visits.max(-1, keepdims=True)) * 0.1
        return full * (scale / np.maximum(full.max(-1, keepdims=True), 1e-8))

    def next_action(self, visits, q_values):
        due = visits == self.schedule[visits.sum(-1, keepdims=True)]
        return np.where(due, self.scores + self.scaled_q(visits, q_values), -np.inf).argmax(-1)

    def improved_policy(self, visits, q_values):
        return plain_softmax(self.logits + self.scaled_q(visits, q_values), True)


def gumbel_search(kind, logits, mask, q_values, rng):
    root = kind(logits, mask, np.zeros(mask.shape[:-1]), simulations=32, seed=rng)
    visits, rows = np.zeros(mask.shape, int), tuple(np.indices(mask.shape[:-1]))
    for _ in range(32):
        visits[(*rows, root.next_action(visits, q_values))] += 1
    return root.improved_policy(visits, q_values)


def function_calls(count, actions):
    """Give `{name: (ours, formula, arguments)}`, for roots searched 800 times each."""
    weights, q_values, mask = roots(count, actions)
    rng, logits = np.random.default_rng(0), np.log(weights)
    priors = plain_softmax(logits, mask)
    visits = rng.multinomial(800, priors * (1 - 1e-12))
    return {
        "`masked_softmax`": (rlparts.masked_softmax, plain_softmax, (logits, mask)),
        "`visit_policy` at T = 1": (rlparts.visit_policy, plain_visit_policy, (visits, 1)),
        "`visit_policy` at T = 0.8": (rlparts.visit_policy, plain_visit_policy, (visits, 0.8)),
        "`forced_playouts`": (rlparts.forced_playouts, plain_forced, (visits, priors)),
        "`prune_visits`": (
            partial(rlparts.prune_visits, c_puct=C_PUCT),
            plain_prune,
            (visits, priors, q_values),
        ),
        "shaped noise": (rlparts.ShapedDirichletNoise().sample, plain_shaped, (mask, rng, priors)),
        "`GumbelRoot`, 32 simulations": (
            partial(gumbel_search, rlparts.GumbelRoot),
            partial(gumbel_search, PlainGumbel),
            (logits, mask, q_values, rng),
        ),
    }


@benchmark
def functions(actions=362):
    for count in 1, 256:
        for name, (ours, formula, arguments) in function_calls(count, actions).items():
            ours, formula = partial(ours, *arguments), partial(formula, *arguments)
            if not any(isinstance(argument, np.random.Generator) for argument in arguments):
                np.testing.assert_allclose(ours(), formula())
            yield compare(label(name, count, actions), ours, {"NumPy formula": formula})
