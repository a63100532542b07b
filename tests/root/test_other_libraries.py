"""The root parts inside mctx, and on arrays as torch, JAX, PettingZoo and OpenSpiel give them."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlparts import GumbelRoot, RootNoiseMixer, masked_softmax, visit_policy
from tests.root.strategies import assert_distribution
from tests.root.test_gumbel import search


def run_mctx(policy, logits, mask, value, rewards, **options):
    """Search a bandit: with a discount of 0, a root action's Q is its reward."""
    jax, mctx = pytest.importorskip("jax"), pytest.importorskip("mctx")
    rows, zeros = np.arange(len(mask)), jax.numpy.zeros(len(mask))

    def step(params, key, action, embedding):
        reward = jax.numpy.asarray(rewards)[rows, action]
        logits = jax.numpy.zeros(mask.shape)
        output = mctx.RecurrentFnOutput(
            reward=reward, discount=zeros, prior_logits=logits, value=zeros
        )
        return output, embedding

    root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=zeros)
    run = partial(getattr(mctx, policy), recurrent_fn=step, **options)
    return jax.jit(run)(None, jax.random.key(0), root, invalid_actions=~mask)


def random_roots(count, width):
    rng = np.random.default_rng(0)
    mask = rng.random((count, width)).argsort() <= np.arange(count)[:, None] % width
    logits, rewards = rng.normal(size=(2, count, width)).astype(np.float32)
    return logits, mask, rng.normal(size=count).astype(np.float32), rewards


def test_mctx_searches_with_the_mixed_priors():
    logits, mask, value, rewards = random_roots(12, 12)
    mixed = RootNoiseMixer(0.5, seed=0).explore(masked_softmax(logits, mask), mask)
    mixed_logits = np.log(np.maximum(mixed, 1e-30))
    options = {"num_simulations": 64, "dirichlet_fraction": 0.0}
    output = run_mctx("muzero_policy", mixed_logits, mask, value * 0, rewards * 0, **options)
    searched_logits = output.search_tree.children_prior_logits[:, 0]
    assert_allclose(masked_softmax(searched_logits, np.ones_like(mask)), mixed, atol=1e-6)
    visits = output.search_tree.summary().visit_counts
    assert_allclose(visit_policy(visits), output.action_weights, atol=1e-6)
    assert_allclose(visit_policy(visits), mixed, atol=0.08)  # With equal Q, visits follow priors.


@pytest.mark.parametrize(("simulations", "considered"), [(50, 16), (7, 5), (33, 24)])
def test_gumbel_root_matches_mctx(simulations, considered):
    logits, mask, value, rewards = random_roots(120, 20)
    options = {"num_simulations": simulations, "max_num_considered_actions": considered}
    output = run_mctx("gumbel_muzero_policy", logits, mask, value, rewards, **options)
    tree = output.search_tree
    options = {"simulations": simulations, "max_considered": considered}
    root = GumbelRoot(logits, mask, value, gumbel=tree.extra_data.root_gumbel, **options)
    actions, moves, policy = search(root, rewards, simulations)

    # Simulation i makes node i + 1, so its root action is the one above that node.
    parents, taken = np.array(tree.parents), np.array(tree.action_from_parent)
    rows = np.arange(len(mask))
    for node in range(1, simulations + 1):
        above = parents[:, node]
        taken[:, node] = np.where(above == 0, taken[:, node], taken[rows, above])
    assert_array_equal(actions, taken[:, 1:])
    assert_array_equal(moves, output.action)
    assert_allclose(policy, output.action_weights, atol=1e-5)


def test_torch_tensors_work_as_they_come():
    torch = pytest.importorskip("torch")
    priors = torch.tensor([2, 1, 0], dtype=torch.bfloat16, requires_grad=True)
    mixed = RootNoiseMixer().apply(priors, torch.tensor([0, 3, 4]), priors > 0)
    assert mixed.tolist() == [0.5, 0.5, 0]
    value = torch.ones((), requires_grad=True)
    root = GumbelRoot(priors, priors > 0, value, simulations=2, gumbel_scale=0)
    assert root.next_action(torch.tensor([1, 0, 0]), priors) == 1


def test_jax_arrays_work_as_they_come():
    jnp = pytest.importorskip("jax.numpy")
    priors = jnp.array([2, 1, 0], jnp.bfloat16)
    mixed = RootNoiseMixer().apply(priors, jnp.array([0, 3, 4]), priors > 0)
    assert mixed.tolist() == [0.5, 0.5, 0]


def assert_mask_works(mask, legal_actions):
    mixed = RootNoiseMixer(seed=0).explore(masked_softmax(np.zeros(len(mask)), mask), mask)
    assert_distribution(mixed, np.isin(np.arange(len(mask)), legal_actions))
    assert mixed[legal_actions].all()


def test_openspiel_masks_work_as_they_come():
    state = pytest.importorskip("pyspiel").load_game("chess").new_initial_state()
    assert_mask_works(state.legal_actions_mask(), state.legal_actions())


def test_pettingzoo_masks_work_as_they_come():
    pytest.importorskip("pettingzoo")
    pytest.importorskip("pygame")
    from pettingzoo.classic.tictactoe.tictactoe import env

    game = env()
    game.reset(seed=0)
    game.step(4)
    assert_mask_works(game.last()[0]["action_mask"], [0, 1, 2, 3, 5, 6, 7, 8])
