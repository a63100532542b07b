"""The other libraries, filled, each as `{workload: call}` in its fastest documented way."""

from functools import partial

import numpy as np

from tests.benchmarks.data import columns, fill, transition

ROWS_A_BATCH = 64
APPEND, APPEND_BATCH = "`append`", f"`append_batch` of {ROWS_A_BATCH}"


def sample_name(size):
    return f"`sample_batch({size})`"


def cycle_name(size, appends):
    return f"prioritized {'4 appends + ' * bool(appends)}sample + update of {size}"


def uniform_calls(append, append_batch, sample, sizes):
    samples = {sample_name(size): partial(sample, size) for size in sizes}
    return {APPEND: append, APPEND_BATCH: append_batch, **samples}


def prioritized_calls(append, sample_and_update, sizes):
    def cycle(size, errors):
        append(), append(), append(), append()
        sample_and_update(size, errors)

    calls = {}  # No row for `append` alone, as rlparts leaves its tree to the next draw.
    for size in sizes:
        errors = np.random.default_rng(0).exponential(size=size).astype(np.float32)
        calls[cycle_name(size, False)] = partial(sample_and_update, size, errors)
        calls[cycle_name(size, True)] = partial(cycle, size, errors)
    return calls


def spread_priorities(update, capacity):
    update(np.arange(capacity), np.random.default_rng(1).exponential(size=capacity))


def cpprb_buffer(shape, capacity, kind="ReplayBuffer", dtype=np.float32, **options):
    import cpprb

    obs = {"shape": shape, "dtype": dtype}
    fields = {"obs": obs, "act": {"dtype": np.int64}, "rew": {}, "done": {"dtype": bool}}
    fields |= {} if "next_of" in options else {"next_obs": obs}
    return getattr(cpprb, kind)(capacity, fields, **options)


def cpprb_uniform(shape, capacity, sizes):
    buffer = cpprb_buffer(shape, capacity)
    fill(lambda chunk: buffer.add(**chunk), shape, capacity)
    one, many = transition(shape), columns(ROWS_A_BATCH, shape)
    return uniform_calls(
        partial(buffer.add, **one), partial(buffer.add, **many), buffer.sample, sizes
    )


def cpprb_prioritized(shape, capacity, sizes):
    buffer = cpprb_buffer(shape, capacity, "PrioritizedReplayBuffer")
    fill(lambda chunk: buffer.add(**chunk), shape, capacity)
    spread_priorities(buffer.update_priorities, capacity)

    def cycle(size, errors):
        buffer.update_priorities(buffer.sample(size)["indexes"], errors)

    return prioritized_calls(partial(buffer.add, **transition(shape)), cycle, sizes)


def sb3_buffer(shape, capacity, envs=1, kind="ReplayBuffer", dtype=np.float32, **options):
    from gymnasium import spaces
    from stable_baselines3.common import buffers

    space = spaces.Box(0, 255, shape, dtype)
    buffer = getattr(buffers, kind)(
        capacity,
        space,
        spaces.Discrete(2),
        "cpu",
        envs,
        handle_timeout_termination=False,
        **options,
    )
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        getattr(buffer, name).fill(0)
    buffer.dones[199::200] = 1
    buffer.full = True
    return buffer


def sb3_add(buffer):
    batch = columns(buffer.n_envs, buffer.obs_shape, buffer.observations.dtype)
    batch["rew"] = batch["rew"].astype(np.float32)  # As its own vector envs give it.
    values = [batch[name] for name in ("obs", "next_obs", "act", "rew", "done")]
    return partial(buffer.add, *values, [{}] * buffer.n_envs)


def sb3_uniform(shape, capacity, sizes):
    single, vector = sb3_buffer(shape, capacity), sb3_buffer(shape, capacity, ROWS_A_BATCH)
    return uniform_calls(sb3_add(single), sb3_add(vector), single.sample, sizes)


def tianshou_batch(fields):
    from tianshou.data import Batch

    names = {"obs": "obs", "act": "act", "rew": "rew", "obs_next": "next_obs"}
    names |= {"terminated": "done", "truncated": "done"}
    return Batch({theirs: fields[ours] for theirs, ours in names.items()})


def tianshou_filled(buffer, shape):
    """Its `add` is too slow to fill a million rows with."""
    buffer.add(tianshou_batch(transition(shape)))
    buffer.obs[:] = buffer.obs_next[:] = buffer.act[:] = buffer.rew[:] = 1
    buffer._size = buffer.maxsize
    return buffer


def tianshou_uniform(shape, capacity, sizes):
    from tianshou.data import ReplayBuffer, VectorReplayBuffer

    buffer = tianshou_filled(ReplayBuffer(capacity), shape)
    vector = VectorReplayBuffer(capacity, ROWS_A_BATCH)
    one, many = tianshou_batch(transition(shape)), tianshou_batch(columns(ROWS_A_BATCH, shape))
    return uniform_calls(partial(buffer.add, one), partial(vector.add, many), buffer.sample, sizes)


def tianshou_prioritized(shape, capacity, sizes):
    from tianshou.data import PrioritizedReplayBuffer

    buffer = tianshou_filled(PrioritizedReplayBuffer(capacity, 0.6, 0.4), shape)
    spread_priorities(buffer.update_weight, capacity)

    def cycle(size, errors):
        buffer.update_weight(buffer.sample(size)[1], errors)

    return prioritized_calls(partial(buffer.add, tianshou_batch(transition(shape))), cycle, sizes)


def tensordict_of(fields):
    import torch
    from tensordict import TensorDict

    tensors = {name: torch.as_tensor(value) for name, value in fields.items()}
    return TensorDict(tensors, tensors["done"].shape)


def torchrl_buffer(shape, capacity, **options):
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), **options)
    fill(lambda chunk: buffer.extend(tensordict_of(chunk)), shape, capacity)
    return buffer


def torchrl_uniform(shape, capacity, sizes):
    buffer = torchrl_buffer(shape, capacity)
    one, many = tensordict_of(transition(shape)), tensordict_of(columns(ROWS_A_BATCH, shape))
    return uniform_calls(
        partial(buffer.add, one), partial(buffer.extend, many), buffer.sample, sizes
    )


def torchrl_prioritized(shape, capacity, sizes):
    import torch
    from torchrl._torchrl import SumSegmentTreeFp32  # noqa: F401  Loads with one torch only.
    from torchrl.data import PrioritizedSampler

    buffer = torchrl_buffer(shape, capacity, sampler=PrioritizedSampler(capacity, 0.6, 0.4))
    spread_priorities(lambda *pair: buffer.update_priority(*map(torch.as_tensor, pair)), capacity)

    def cycle(size, errors):
        buffer.update_priority(buffer.sample(size, True)[1]["index"], torch.as_tensor(errors))

    return prioritized_calls(partial(buffer.add, tensordict_of(transition(shape))), cycle, sizes)


class Jitted:
    """Flashbax's state, with its functions jitted and the state donated."""

    def __init__(self, buffer, shape, next_obs=True):
        import jax

        self.jax, self.key = jax, jax.random.key(0)
        fields = {k: v for k, v in transition(shape).items() if next_obs or k != "next_obs"}
        state = buffer.init(jax.tree.map(jax.numpy.asarray, fields))
        ones = jax.jit(
            partial(jax.tree.map, lambda x: x | True if x.dtype == bool else x + 1),
            donate_argnums=0,
        )
        self.state = state.replace(experience=ones(state.experience), is_full=jax.numpy.array(True))

    def adder(self, buffer, fields):
        add, fields = (
            self.jax.jit(buffer.add, donate_argnums=0),
            self.jax.tree.map(self.jax.numpy.asarray, fields),
        )

        def call():
            self.state = add(self.state, fields)
            self.state.is_full.block_until_ready()

        return call

    def sampler(self, buffer):
        @self.jax.jit
        def sample(state, key):
            key, subkey = self.jax.random.split(key)
            return buffer.sample(state, subkey).experience, key

        def call():
            batch, self.key = sample(self.state, self.key)
            batch["obs"].block_until_ready()

        return call


def flashbax_uniform(shape, capacity, sizes):
    from flashbax import make_item_buffer

    make = partial(make_item_buffer, capacity, 1)
    state = Jitted(make(1), shape)
    return {
        APPEND: state.adder(make(1), transition(shape)),
        APPEND_BATCH: state.adder(make(1, add_batches=True), columns(ROWS_A_BATCH, shape)),
        **{sample_name(size): state.sampler(make(size)) for size in sizes},
    }


UNIFORM = {
    "cpprb": cpprb_uniform,
    "SB3": sb3_uniform,
    "Tianshou": tianshou_uniform,
    "TorchRL": torchrl_uniform,
    "Flashbax": flashbax_uniform,
}
PRIORITIZED = {
    "cpprb": cpprb_prioritized,
    "Tianshou": tianshou_prioritized,
    "TorchRL (prioritized)": torchrl_prioritized,
}
