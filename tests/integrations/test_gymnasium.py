"""`record` on single and vector envs. The oracle is a log that each env keeps for itself."""

import contextlib
import copy
import importlib
import sys
from functools import partial

import numpy as np
import pytest

from rlparts import EpisodeBuffer, NStep, Sequences, Step, ValidationError

gym = pytest.importorskip("gymnasium")

from gymnasium.utils.env_checker import check_env  # noqa: E402
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper  # noqa: E402
from gymnasium.vector import AutoresetMode as Mode  # noqa: E402

from rlparts.integrations.gymnasium import record  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
every_mode = pytest.mark.parametrize("mode", list(Mode), ids=lambda mode: mode.name)


class Counter(gym.Env):
    """Episode e shows 100e, 100e + 1, ... and terminates after `length` steps."""

    observation_space = gym.spaces.Discrete(10**6)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=1):
        self.length, self.count = length, -100

    def reset(self, *, seed=None, options=None):
        self.count += 100 - self.count % 100
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 1, self.count % 100 == self.length, False, {}

    def observe(self):
        return self.count


class Reusing(Counter):
    """Gives the same arrays every time, and writes into the action."""

    action_space = gym.spaces.Box(0, 1, (2,))

    def __init__(self, nested):
        super().__init__(length=3)
        box, self.array = gym.spaces.Box(0, 1e6, (2,)), np.zeros(2, np.float32)
        self.observation_space = gym.spaces.Dict(x=box) if nested else box
        self.obs = {"x": self.array} if nested else self.array

    def step(self, action):
        action[:] = -1
        return super().step(action)

    def observe(self):
        self.array[:] = self.count
        return self.obs


class Nested(Counter):
    """Has text, a tuple and a dict in its observations, and in its actions."""

    text = gym.spaces.Text(8)
    observation_space = gym.spaces.Dict(
        name=text, pair=gym.spaces.Tuple([Counter.observation_space, gym.spaces.Box(0, 1e6, (2,))])
    )
    action_space = gym.spaces.Tuple([text, gym.spaces.Dict(move=Counter.action_space)])

    def observe(self):
        return {"name": f"n{self.count}", "pair": (self.count, np.full(2, self.count, np.float32))}


class Textual(Counter):
    observation_space = Nested.text

    def observe(self):
        return str(self.count)


class Still(Counter):
    """Its observations never show where an episode ends."""

    def observe(self):
        return 0


class Logged(gym.Wrapper):
    """The independent log. It sits under the vector env, and so knows nothing of autoreset."""

    def __init__(self, env, log):
        super().__init__(env)
        self.log = log

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.obs = copy.deepcopy(obs)
        return obs, info

    def step(self, action):
        kept_action = copy.deepcopy(action)
        result = self.env.step(action)
        obs, self.obs = self.obs, copy.deepcopy(result[0])
        self.log.append(Step(obs, kept_action, result[1], self.obs, *result[2:4]))
        return result


class ByStream(EpisodeBuffer):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.streams = []

    def append(self, step, stream=0):
        self.streams.append(stream)
        return super().append(step, stream)

    def of(self, stream):
        return [step for step, own in zip(self, self.streams, strict=True) if own == stream]


def bits(value):
    """Arrays by dtype, shape and bytes. Scalars by value, since vector envs turn them to NumPy."""
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [bits(part) for part in value]
    return (value.dtype, value.shape, value.tobytes()) if np.ndim(value) else value


def moves(buffer):
    return [(step.obs, step.next_obs) for step in buffer]


def window_lengths(buffer):
    buffer.view = Sequences(10)
    return buffer.get(np.arange(len(buffer))).mask.sum(1).tolist()


def counters(*lengths, mode=Mode.NEXT_STEP, kind=SyncVectorEnv, **options):
    return kind([partial(Counter, length) for length in lengths], autoreset_mode=mode, **options)


def scribble(value):
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            scribble(part)
    elif isinstance(value, np.ndarray):
        value[...] = 0


def play_single(env, steps, autoreset=False):
    rng = np.random.default_rng(0)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(steps):
        action = env.action_space.sample()
        obs, _, terminated, truncated, _ = env.step(action)
        scribble((obs, action))
        if ((terminated or truncated) and not autoreset) or rng.random() < 0.03:
            scribble(env.reset()[0])


def play_vector(envs, steps, mode, resets=0.0):
    """Act at random, write over what the env gives, and with chance `resets` reset some envs."""
    rng = np.random.default_rng(0)
    envs.action_space.seed(0)
    envs.reset(seed=0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        obs, _, terminated, truncated, _ = envs.step(actions)
        mask = (terminated | truncated) & (mode is Mode.DISABLED)
        scribble((obs, actions, terminated, truncated))
        if rng.random() < resets:
            mask |= rng.random(envs.num_envs) < 0.5
        if mask.any():
            scribble(envs.reset(options=None if mask.all() else {"reset_mask": mask})[0])


def play(envs, steps):
    envs.reset()
    for _ in range(steps):
        envs.step([0] * envs.num_envs)


ENVS = {
    "CartPole": partial(gym.make, "CartPole-v1", max_episode_steps=15),
    "FrozenLake": partial(gym.make, "FrozenLake-v1", max_episode_steps=6),
    "Blackjack": partial(gym.make, "Blackjack-v1"),
    "Pendulum": partial(gym.make, "Pendulum-v1", max_episode_steps=9),
    "reused array": partial(Reusing, nested=False),
    "reused dict": partial(Reusing, nested=True),
    "reused array, truncated": lambda: gym.wrappers.TimeLimit(Reusing(nested=False), 2),
    "nested": partial(Nested, 4),
    "text": partial(Textual, 2),
}
every_env = pytest.mark.parametrize("make", ENVS.values(), ids=list(ENVS))


@every_env
@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_env_stores_its_log(make, autoreset):
    log, buffer = [], EpisodeBuffer(1000)
    env = Logged(make(), log)
    play_single(record(gym.wrappers.Autoreset(env) if autoreset else env, buffer), 600, autoreset)
    assert sum(step.terminated or step.truncated for step in log) > 20
    assert bits(list(buffer)) == bits(log)


@every_env
@every_mode
@pytest.mark.parametrize("copies", [True, False])
def test_a_vector_env_stores_its_log(make, mode, copies):
    log, buffer = [], EpisodeBuffer(1000)
    envs = SyncVectorEnv([lambda: Logged(make(), log)] * 3, copy=copies, autoreset_mode=mode)
    play_vector(record(envs, buffer), 120, mode, resets=0.1)
    assert sum(step.terminated or step.truncated for step in log) > 10
    assert bits(list(buffer)) == bits(log)
    assert all(type(env) is Logged for env in envs.envs)


@every_mode
def test_an_async_vector_env_stores_what_a_sync_one_does(mode):
    log, buffer, make = [], EpisodeBuffer(1000), ENVS["CartPole"]
    twin = SyncVectorEnv([lambda: Logged(make(), log)] * 2, autoreset_mode=mode)
    play_vector(twin, 100, mode, resets=0.1)
    with contextlib.closing(AsyncVectorEnv([make] * 2, autoreset_mode=mode)) as envs:
        play_vector(record(envs, buffer), 100, mode, resets=0.1)
    assert bits(list(buffer)) == bits(log)


def test_the_native_vector_cartpole_stores_real_steps_only():
    buffer, physics = EpisodeBuffer(1000), gym.make("CartPole-v1").unwrapped
    envs = record(gym.make_vec("CartPole-v1", 4), buffer)
    play_vector(envs, 200, Mode.NEXT_STEP)
    ends = sum(step.terminated for step in buffer)
    assert ends > 20 and len(buffer) == 800 - ends + envs.unwrapped.prev_done.sum()
    for step in buffer:
        physics.reset()
        physics.state = step.obs
        next_obs, reward, terminated, _, _ = physics.step(int(step.action))
        np.testing.assert_allclose(step.next_obs, next_obs, atol=1e-5)
        assert (step.reward, step.terminated) == (reward, terminated)


@every_mode
def test_the_reset_between_two_episodes_is_no_row(mode):
    buffer = EpisodeBuffer(10)
    play_vector(record(counters(1, mode=mode), buffer), 3 if mode is Mode.NEXT_STEP else 2, mode)
    assert list(buffer) == [
        Step(0, buffer[0].action, 1, 1, True),
        Step(100, buffer[1].action, 1, 101, True),
    ]


def test_results_pass_through_unchanged():
    plain, recorded = (counters(1, 2, mode=Mode.SAME_STEP) for _ in range(2))
    recorded = record(recorded, EpisodeBuffer(10))
    np.testing.assert_equal(recorded.reset(), plain.reset())
    for _ in range(3):
        np.testing.assert_equal(recorded.step([0, 1]), plain.step([0, 1]))


def test_a_reset_ends_the_episode_even_where_observations_do_not_show_it():
    buffer = EpisodeBuffer(10)
    env = record(Still(50), buffer, first_stream=3)
    for _ in range(2):
        env.reset(), env.step(0), env.step(0)
    assert window_lengths(buffer) == [2, 1, 2, 1]


def test_a_partial_reset_ends_only_the_episodes_that_it_resets():
    buffer = EpisodeBuffer(10)
    envs = record(SyncVectorEnv([partial(Still, 50)] * 2), buffer)
    envs.reset(), envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])}), envs.step([0, 0])
    assert window_lengths(buffer) == [1, 2, 1, 1]


@every_mode
def test_ragged_observations_are_stored_in_a_field_pinned_to_object(mode):
    class Ragged(Counter):
        observation_space = gym.spaces.Sequence(Counter.observation_space, stack=True)

        def observe(self):
            return np.full(1 + self.count % 100, self.count)

    log, buffer = [], EpisodeBuffer(100, spec={"obs": object})
    makers = [partial(Logged, Ragged(length), log) for length in (2, 3)]
    play_vector(record(SyncVectorEnv(makers, autoreset_mode=mode), buffer), 12, mode)
    assert bits(list(buffer)) == bits(log)


@pytest.mark.slow
def test_actions_and_observations_can_be_tensors():
    torch = pytest.importorskip("torch")

    class Tensors(Counter):
        observation_space = action_space = gym.spaces.Box(0, 1e6, (1,))

        tensor = torch.zeros(1)

        def observe(self):
            return self.tensor.fill_(self.count)

    action = torch.ones(1, requires_grad=True) / 2
    for env, actions in (Tensors(5), action), (SyncVectorEnv([Tensors]), action[None]):
        buffer = EpisodeBuffer(10)
        env = record(env, buffer)
        env.reset(), env.step(actions)
        assert bits(buffer[0][:4:3]) == bits([np.float32([0]), np.float32([1])])
        assert bits(buffer[0].action) == bits(np.float32([0.5]))


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 3, 7])
def test_n_step_rows_agree_with_stable_baselines3(n):
    sb3 = pytest.importorskip("stable_baselines3.common.buffers")
    rng, logs, buffer = (
        np.random.default_rng(0),
        [[], [], []],
        EpisodeBuffer(999, view=NStep(n, 0.9)),
    )

    def make(log):
        return Logged(gym.wrappers.TransformReward(ENVS["CartPole"](), lambda _: rng.random()), log)

    envs = SyncVectorEnv([partial(make, log) for log in logs], autoreset_mode=Mode.SAME_STEP)
    play_vector(record(envs, buffer), 200, Mode.SAME_STEP)
    for stream, log in enumerate(logs):
        spaces = envs.single_observation_space, envs.single_action_space
        peer = sb3.NStepReplayBuffer(999, *spaces, device="cpu", n_steps=n, gamma=0.9)
        for obs, action, reward, next_obs, terminated, truncated, _ in log:
            info = {"TimeLimit.truncated": truncated and not terminated}
            peer.add(obs, next_obs, action, reward, terminated or truncated, [info])
        theirs, ours = peer._get_samples(np.arange(200)), buffer.get(np.arange(stream, 600, 3))
        np.testing.assert_array_equal(ours.obs, theirs.observations.numpy())
        np.testing.assert_array_equal(ours.action, theirs.actions.numpy()[:, 0])
        np.testing.assert_array_equal(ours.next_obs, theirs.next_observations.numpy())
        np.testing.assert_allclose(ours.reward, theirs.rewards.numpy()[:, 0], rtol=1e-6)
        discounts = (theirs.discounts * (1 - theirs.dones)).numpy()[:, 0]
        np.testing.assert_allclose(ours.discount, discounts, rtol=1e-6)
        assert 0 in discounts and any(step.truncated and not step.terminated for step in log)


# Streams and subclasses


@pytest.mark.parametrize("kind", [EpisodeBuffer, ByStream])
def test_envs_with_their_own_streams_share_a_buffer(kind):
    buffer = kind(100)
    first, second = record(counters(9, 9), buffer), record(counters(9), buffer, first_stream=2)
    third = record(Counter(9), buffer, first_stream=3)
    first.reset(), second.reset(), third.reset()
    for _ in range(2):
        first.step([0, 0]), second.step([0]), third.step(0)
    assert window_lengths(buffer) == [2] * 4 + [1] * 4
    if kind is ByStream:
        assert buffer.streams == [0, 1, 2, 3] * 2


@every_mode
def test_an_overridden_append_sees_each_step_on_its_stream(mode):
    logs, buffer = [[], []], ByStream(100)
    makers = [
        partial(Logged, Nested(length), log) for length, log in zip((2, 3), logs, strict=True)
    ]
    envs = record(SyncVectorEnv(makers, autoreset_mode=mode), buffer, first_stream=5)
    play_vector(envs, 20, mode)
    assert bits([buffer.of(5), buffer.of(6)]) == bits(logs)


def test_two_envs_can_take_turns_on_a_stream_but_not_mix():
    buffer = EpisodeBuffer(10)
    vector, single = record(counters(9, 9), buffer), record(Counter(9), buffer, first_stream=1)
    elsewhere = record(Counter(9), EpisodeBuffer(10), first_stream=1)
    vector.reset(), single.reset(), elsewhere.reset(), single.step(0)
    with pytest.raises(ValidationError, match=r"took stream 1.*first_stream"):
        vector.step([0, 0])
    vector.reset(), vector.step([0, 0])
    assert moves(buffer) == [(0, 1), (100, 101), (100, 101)]


def test_a_step_that_the_buffer_refuses_leaves_the_next_one_right():
    class Picky(EpisodeBuffer):
        def append(self, step, stream=0):
            if step.obs == 0:
                raise ValidationError("not this one")
            return super().append(step, stream)

    for env, action in (Counter(9), 0), (counters(9), [0]):
        buffer = Picky(10)
        env = record(env, buffer)
        env.reset()
        with pytest.raises(ValidationError, match="not this one"):
            env.step(action)
        env.step(action)
        assert moves(buffer) == [(1, 2)]


def test_a_deep_copy_records_into_its_own_buffer():
    buffer = EpisodeBuffer(10)
    env = record(counters(9), buffer)
    env.reset(), env.step([0])
    env_copy, buffer_copy = copy.deepcopy((env, buffer))
    env_copy.step([0])
    assert (window_lengths(buffer), window_lengths(buffer_copy)) == ([1], [2, 1])


# What cannot be recorded


@pytest.mark.parametrize(
    ("env", "buffer", "first_stream", "cause"),
    [
        ("CartPole-v1", EpisodeBuffer(1), 0, "env: .*Env"),
        (Counter(), [], 0, "buffer: .*EpisodeBuffer"),
        (Counter(), EpisodeBuffer(1), -1, "first_stream"),
    ],
)
def test_bad_arguments_are_named(env, buffer, first_stream, cause):
    with pytest.raises(ValidationError, match=cause):
        record(env, buffer, first_stream=first_stream)


def test_a_missing_gymnasium_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    monkeypatch.delitem(sys.modules, record.__module__)
    with pytest.raises(ModuleNotFoundError, match=r"rlparts\[gymnasium\]"):
        importlib.import_module(record.__module__)


@pytest.mark.parametrize(
    ("make", "action", "cause"),
    [
        (Counter, 0, "episode ended"),
        (partial(counters, 9, 1, mode=Mode.DISABLED), [0, 0], r"ended envs \[1\].*reset_mask"),
        (lambda: gym.wrappers.TimeLimit(gym.wrappers.Autoreset(Counter(9)), 1), 0, "episode ended"),
    ],
)
def test_a_step_outside_an_episode_is_refused(make, action, cause):
    buffer = EpisodeBuffer(10)
    env = record(make(), buffer)
    with pytest.raises(ValidationError, match="before the first `reset`"):
        env.step(action)
    env.reset(), env.step(action)
    with pytest.raises(ValidationError, match=cause):
        env.step(action)
    assert set(moves(buffer)) == {(0, 1)}


@pytest.mark.parametrize("failing", ["step", "reset"])
def test_after_an_env_fails_half_way_only_a_full_reset_goes_on(failing, monkeypatch):
    buffer, base = EpisodeBuffer(10), counters(9, 9, mode=Mode.SAME_STEP)
    envs = record(base, buffer)
    envs.reset()
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(base.envs[1], failing, None)
        envs.step([0, 0]) if failing == "step" else envs.reset()
    for call in partial(envs.step, [0, 0]), partial(envs.reset, options={"reset_mask": [0, 1]}):
        with pytest.raises(ValidationError, match="not finished"):
            call()
    envs.reset(), envs.step([0, 0])
    assert [next_obs - obs for obs, next_obs in moves(buffer)] == [1, 1]
    assert all(type(env) is Counter for env in base.envs)


class Doubled(VectorWrapper):
    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return 2 * obs, info

    def step(self, actions):
        obs, *rest = self.env.step(actions)
        return 2 * obs, *rest


def test_a_wrapper_that_may_miss_final_obs_is_refused_in_same_step_mode_alone():
    buffer = EpisodeBuffer(10)
    hidden = gym.wrappers.vector.ClipReward(Doubled(counters(1, mode=Mode.SAME_STEP)), 0, 1)
    with pytest.raises(ValidationError, match=r"Doubled.*final_obs"):
        record(hidden, buffer)
    play_vector(record(Doubled(counters(1)), buffer), 3, Mode.NEXT_STEP)
    assert moves(buffer) == [(0, 2), (200, 202)]


def test_an_observation_wrapper_is_refused_even_if_metadata_let_it_in():
    base = counters(1, mode=Mode.SAME_STEP)
    base.metadata = {"autoreset_mode": Mode.NEXT_STEP}
    with pytest.raises(ValidationError, match=r"TransformObservation.*final_obs"):
        record(gym.wrappers.vector.TransformObservation(base, np.negative), EpisodeBuffer(10))


def test_wrappers_that_keep_observations_work_in_same_step_mode():
    buffer, wrappers = EpisodeBuffer(10), gym.wrappers.vector
    envs = wrappers.RecordEpisodeStatistics(counters(1, mode=Mode.SAME_STEP))
    play_vector(record(wrappers.TransformReward(envs, np.negative), buffer), 2, Mode.SAME_STEP)
    assert [(s.obs, s.reward, s.next_obs) for s in buffer] == [(0, -1, 1), (100, -1, 101)]


def test_final_obs_must_match_the_mode():
    class ResetsItself(Counter):
        def step(self, action):
            obs, *outcome, _ = super().step(action)
            return self.reset()[0], *outcome, {"final_obs": obs}

    listed = gym.wrappers.vector.DictInfoToList(counters(1, mode=Mode.SAME_STEP))
    for envs, cause in (listed, "list without it"), (SyncVectorEnv([ResetsItself]), "dict with it"):
        buffer = EpisodeBuffer(10)
        with pytest.raises(ValidationError, match=f"final_obs.*{cause}"):
            play_vector(record(envs, buffer), 1, None)
        assert not len(buffer)


def test_a_mode_that_another_env_left_in_shared_metadata_does_not_count(monkeypatch):
    monkeypatch.setitem(gym.vector.VectorEnv.metadata, "autoreset_mode", Mode.NEXT_STEP)
    with pytest.raises(ValidationError, match=r"autoreset_mode.*got None"):
        record(gym.vector.VectorEnv(), EpisodeBuffer(10))


def test_a_reset_that_an_async_env_would_repeat_is_refused():
    with contextlib.closing(counters(1, kind=AsyncVectorEnv, shared_memory=False)) as base:
        envs = record(base, EpisodeBuffer(10))
        envs.reset(), envs.reset(), envs.step([0])
        with pytest.raises(ValidationError, match="shared_memory=False"):
            envs.reset()


def test_an_async_env_without_shared_memory_can_be_reset_if_it_does_not_reset_itself():
    buffer, options = EpisodeBuffer(10), {"kind": AsyncVectorEnv, "shared_memory": False}
    with contextlib.closing(counters(1, mode=Mode.DISABLED, **options)) as base:
        play_vector(record(base, buffer), 2, Mode.DISABLED)
    assert moves(buffer) == [(0, 1), (100, 101)]


def test_a_mask_that_a_native_env_may_ignore_is_refused_where_that_matters():
    buffer = EpisodeBuffer(10)
    envs = record(gym.make_vec("CartPole-v1", 2, max_episode_steps=2), buffer)
    envs.reset(seed=0), envs.step(np.array([0, 0]))
    envs.reset(options={"reset_mask": np.array([True, False])})  # It resets both.
    envs.step(np.array([0, 0])), envs.step(np.array([0, 0]))
    assert window_lengths(buffer) == [1, 1, 2, 2, 1, 1]
    with pytest.raises(ValidationError, match="CartPoleVectorEnv may ignore the mask"):
        envs.reset(options={"reset_mask": np.array([True, False])})


# Extras


def test_extras_are_those_of_before_the_step():
    buffer = EpisodeBuffer(10)
    env = record(gym.wrappers.Autoreset(Reusing(nested=False)), buffer)
    obs, _ = env.reset()
    for turn in range(5):
        obs, *_ = env.step(np.zeros(2), extras={"seen": (obs,), "turn": turn})
    assert [step.extras["turn"] for step in buffer] == [0, 1, 2, 4]
    assert all((step.extras["seen"][0] == step.obs).all() for step in buffer)


@every_mode
@pytest.mark.parametrize("first_stream", [0, 3])
@pytest.mark.parametrize(
    "form",
    [lambda obs: obs, list, lambda obs: {"seen": (obs,), "text": list(map(str, obs))}],
    ids=["array", "list", "nest"],
)
def test_extras_stay_with_their_rows(mode, first_stream, form):
    buffer = EpisodeBuffer(100)
    envs = counters(1, 2, 3, mode=mode, copy=False)
    envs = record(envs, buffer, first_stream=first_stream)
    obs, _ = envs.reset()
    for _ in range(8):
        obs, _, ended, _, _ = envs.step([0, 0, 0], extras=form(obs))
        if mode is Mode.DISABLED and ended.any():
            obs, _ = envs.reset(options={"reset_mask": ended})
    assert len(buffer) == (16 if mode is Mode.NEXT_STEP else 24)
    for step in buffer:
        nested = {"seen": (step.obs,), "text": str(step.obs)}
        assert step.extras == (nested if isinstance(form(obs), dict) else step.obs)


@pytest.mark.parametrize("extras", [0.5, [1], {"value": np.zeros(3)}])
def test_extras_without_a_row_for_each_env_are_refused_before_the_step(extras):
    buffer = EpisodeBuffer(10)
    envs = record(counters(9, 9), buffer)
    envs.reset()
    with pytest.raises(ValidationError, match=r"^extras.*each of 2 envs"):
        envs.step([0, 0], extras=extras)
    envs.step([0, 0])
    assert moves(buffer) == [(0, 1), (0, 1)]


@pytest.mark.slow
def test_extras_can_be_tensors_with_a_graph():
    torch = pytest.importorskip("torch")
    values, buffer = torch.tensor([1.0, 2.0], requires_grad=True) * 2, EpisodeBuffer(10)
    single, vector = record(Counter(9), buffer, first_stream=2), record(counters(1, 9), buffer)
    single.reset(), vector.reset()
    single.step(0, extras={"heads": (values[0],)})
    for _ in range(2):
        vector.step([0, 0], extras={"heads": (values,)})
    assert [step.extras["heads"][0] for step in buffer] == [2, 2, 4, 4]


# Specs


@pytest.mark.filterwarnings("ignore:.*(unwrapped version|Box observation space)")
def test_the_checker_passes_and_an_env_made_from_the_spec_records_nothing():
    buffer = EpisodeBuffer(100)
    env = record(gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1")), buffer)
    check_env(env, skip_render_check=True)
    outer, stored = gym.wrappers.ClipReward(env, 0, 0.5), len(buffer)
    env.reset()
    twin = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert twin.reset()[0].shape == (5,)
    twin = gym.make(outer.spec)
    twin.reset()
    assert twin.step(0)[1] == 0.5 and len(buffer) == stored > 0
    env.step(0)
    assert len(buffer) == stored + 1


# Wrappers that change flags


class Flags(VectorWrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, actions):
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        terminated[:] = self.change(obs, terminated)
        return obs, rewards, terminated, truncated, info


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_flag_that_a_wrapper_sets_loses_no_row(kind):
    buffer = EpisodeBuffer(10)
    with contextlib.closing(counters(3, kind=kind)) as base:
        play(record(Flags(base, lambda obs, ended: ended | (obs == 1)), buffer), 5)
    assert moves(buffer) == [(0, 1), (1, 2), (2, 3), (100, 101)]
    assert window_lengths(buffer) == [1, 2, 1, 1] and "step" not in vars(base)


def test_a_flag_that_a_wrapper_clears_makes_no_row_of_the_reset():
    buffer = EpisodeBuffer(10)
    play(record(Flags(SyncVectorEnv([partial(Still, 2)]), lambda *_: False), buffer), 5)
    assert window_lengths(buffer) == [2, 1, 2, 1] and not any(s.terminated for s in buffer)


def test_a_flag_that_a_single_wrapper_clears_makes_no_row_of_the_reset():
    class Endless(gym.Wrapper):
        def step(self, action):
            obs, reward, *_ = self.env.step(action)
            return obs, reward, False, False, {}

    buffer = EpisodeBuffer(10)
    env = record(Endless(gym.wrappers.Autoreset(Still(2))), buffer)
    env.reset()
    for _ in range(5):
        env.step(0)
    assert window_lengths(buffer) == [2, 1, 2, 1]


@pytest.mark.parametrize("mode", [Mode.NEXT_STEP, Mode.DISABLED])
def test_the_caller_can_reset_after_a_wrappers_time_limit(mode):
    buffer = EpisodeBuffer(10)
    envs = record(Flags(counters(9, mode=mode), lambda obs, _: obs % 100 == 2), buffer)
    play(envs, 2)
    if mode is Mode.DISABLED:
        with pytest.raises(ValidationError, match="ended envs"):
            envs.step([0])
    play(envs, 1)
    assert moves(buffer) == [(0, 1), (1, 2), (100, 101)]


class Limit(VectorWrapper):
    """Truncates at 2 steps, and does the reset itself: at once, or in the next step."""

    def __init__(self, env, at_once):
        super().__init__(env)
        self.at_once, self.over = at_once, np.zeros(env.num_envs, bool)

    def step(self, actions):
        obs, rewards, terminated, _, info = self.env.step(actions)
        truncated = obs % 100 == 2
        if (mask := truncated if self.at_once else self.over).any():
            obs, _ = self.env.reset(options={"reset_mask": mask})
        self.over = truncated
        return obs, rewards, terminated, truncated, info


class Twice(VectorWrapper):
    def step(self, actions):
        self.env.step(actions)
        return self.env.step(actions)


def test_a_wrapper_can_reset_in_the_step_after_its_flag():
    buffer = ByStream(10)
    play(record(Limit(counters(9), at_once=False), buffer), 4)
    assert moves(buffer) == [(0, 1), (1, 2), (100, 101)]


@pytest.mark.parametrize("wrap", [partial(Limit, at_once=True), Twice])
def test_a_reset_inside_a_step_is_refused(wrap):
    buffer = EpisodeBuffer(10)
    with pytest.raises(ValidationError, match=r"reset envs \[0\] within a step"):
        play(record(wrap(counters(3)), buffer), 2)
    assert len(buffer) == 1


def test_nothing_links_across_a_step_that_the_buffer_refused():
    class Picky(EpisodeBuffer):
        def append(self, step, stream=0):
            if step.action == 1:
                raise ValidationError("not this one")
            return super().append(step, stream)

    for env, form in (Still(9), int), (SyncVectorEnv([partial(Still, 9)]), lambda a: [a]):
        buffer = Picky(10)
        env = record(env, buffer)
        env.reset(), env.step(form(0))
        with pytest.raises(ValidationError, match="not this one"):
            env.step(form(1))
        env.step(form(0))
        assert window_lengths(buffer) == [1, 1]
