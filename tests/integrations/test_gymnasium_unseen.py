"""`record`: extras, specs, workers, and envs whose flags or arrays hide what happened."""

import contextlib
import multiprocessing
from functools import partial

import numpy as np
import pytest

from rlparts import EpisodeBuffer, ValidationError

gym = pytest.importorskip("gymnasium")

from gymnasium.utils.env_checker import check_env  # noqa: E402
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper  # noqa: E402
from gymnasium.vector import AutoresetMode as Mode  # noqa: E402

from rlparts.integrations.gymnasium import record  # noqa: E402
from rlparts.writers import Inbox  # noqa: E402
from tests.integrations.test_gymnasium import (  # noqa: E402
    ByStream,
    Counter,
    Reusing,
    Still,
    atari,
    counters,
    every_mode,
    moves,
    play_vector,
    window_lengths,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
every_context = pytest.mark.parametrize("context", multiprocessing.get_all_start_methods())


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
        assert step.extras in (step.obs, {"seen": (step.obs,), "text": str(step.obs)})


@pytest.mark.parametrize("extras", [0.5, [1], {"value": np.zeros(3)}])
def test_extras_without_a_row_for_each_env_are_refused_before_the_step(extras):
    buffer = EpisodeBuffer(10)
    envs = record(counters(9, 9), buffer)
    envs.reset()
    with pytest.raises(ValidationError, match=r"^extras.*each of 2 envs"):
        envs.step([0, 0], extras=extras)
    envs.step([0, 0])
    assert moves(buffer) == [(0, 1), (0, 1)]


def test_extras_can_be_tensors_with_a_graph():
    torch = pytest.importorskip("torch")
    values, buffer = torch.tensor([1.0, 2.0], requires_grad=True) * 2, EpisodeBuffer(10)
    single, vector = record(Counter(9), buffer, first_stream=2), record(counters(1, 9), buffer)
    single.reset(), vector.reset()
    single.step(0, extras={"heads": (values[0],)})
    for _ in range(2):
        vector.step([0, 0], extras={"heads": (values,)})
    assert [step.extras["heads"][0] for step in buffer] == [2, 2, 4, 4]


def test_ale_keeps_extras_until_their_rows_come_back():
    pytest.importorskip("ale_py")
    buffer = EpisodeBuffer(100)
    envs = record(atari("pong", 3, batch_size=2, max_num_frames_per_episode=60), buffer)
    obs, _ = envs.reset(seed=0)
    for _ in range(30):
        obs, *_ = envs.step(np.zeros(2, int), extras={"seen": obs})
    assert 40 < len(buffer) < 59
    assert all((step.extras["seen"] == step.obs).all() for step in buffer)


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


# Workers


def recorded(buffer):
    return record(Counter(3), buffer)


def recorded_still(writer):
    return record(Still(3), writer)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_plain_buffer_is_refused_in_the_workers_of_a_vector_env(context):
    if context not in multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {context}")
    make = partial(recorded, EpisodeBuffer(10))
    with pytest.raises(ValidationError, match=r"own copy.*Inbox"):
        AsyncVectorEnv([make] * 2, context=context)
    with (
        contextlib.closing(AsyncVectorEnv([Counter, make], context=context)) as envs,
        pytest.warns(UserWarning),
        pytest.raises(ValidationError, match="own copy"),
    ):
        envs.reset()


@every_context
def test_each_worker_of_a_vector_env_records_through_its_own_copy_of_a_writer(context):
    buffer = EpisodeBuffer(100)
    with Inbox(buffer) as inbox:
        make = partial(recorded_still, inbox.writer())
        envs = AsyncVectorEnv([make] * 2, context=context)
        play(envs, 6)
    envs.close()
    assert sorted(window_lengths(buffer)) == sorted([3, 2, 1, 2, 1] * 2)
    assert [process.exitcode for process in envs.processes] == [0, 0]


@pytest.mark.parametrize("vector", [False, True])
def test_closing_ends_the_episodes_of_a_writer(vector):
    buffer = EpisodeBuffer(10)
    with Inbox(buffer) as inbox, inbox.writer() as writer:
        env = record(SyncVectorEnv([partial(Still, 9)]) if vector else Still(9), writer)
        env.reset(), env.step([0] if vector else 0), env.close()
        writer.append(buffer[0])
    assert window_lengths(buffer) == [1, 1]


@every_mode
def test_short_episodes_that_the_caller_resets_can_be_read(mode):
    buffer = EpisodeBuffer(100)
    envs = record(counters(9, 9, mode=mode), buffer)
    for _ in range(20):
        play(envs, 2)
    assert window_lengths(buffer) == [2, 2, 1, 1] * 20


@every_mode
def test_a_writer_gets_what_a_buffer_does(mode):
    direct, written = EpisodeBuffer(100), EpisodeBuffer(100)
    with Inbox(written) as inbox:
        for destination in direct, inbox.writer():
            envs = record(counters(1, 2, 5, mode=mode), destination, first_stream=1)
            play_vector(envs, 20, mode, resets=0.2)
            envs.close()
        assert list(written) == list(direct) and window_lengths(written) == window_lengths(direct)


def test_an_env_that_was_recorded_before_the_fork_is_refused_too():
    env = recorded(EpisodeBuffer(10))
    env.reset()
    with (
        contextlib.closing(AsyncVectorEnv([lambda: env])) as envs,
        pytest.warns(UserWarning),
        pytest.raises(ValidationError, match="own copy"),
    ):
        envs.reset()


@every_context
@pytest.mark.parametrize(("nested", "shared_memory"), [(False, True), (True, False)])
def test_a_worker_that_reuses_its_array_gives_true_final_obs(nested, shared_memory, context):
    def bare():
        return Reusing(nested)

    def wrapped():
        return gym.wrappers.TimeLimit(bare(), 3)

    buffer, options = EpisodeBuffer(20), {"shared_memory": shared_memory, "context": context}
    envs = AsyncVectorEnv([bare, wrapped], autoreset_mode=Mode.SAME_STEP, **options)
    with contextlib.closing(envs):
        play_vector(record(envs, buffer), 6, Mode.SAME_STEP)
    shown = [step.next_obs["x"] if nested else step.next_obs for step in buffer]
    assert [array[0] for array in shown] == np.repeat([1, 2, 3, 101, 102, 103], 2).tolist()


@every_context
def test_episodes_that_end_where_they_begin_need_no_spare_env(context, tmp_path):
    class Blank(Still):
        observation_space = gym.spaces.Box(0, 1, (2,))

        def __init__(self):
            super().__init__(2)
            with open(tmp_path / "built", "a") as log:
                log.write("x")

        def observe(self):
            return np.zeros(2, np.float32)

    buffer = EpisodeBuffer(10)
    envs = AsyncVectorEnv([Blank], autoreset_mode=Mode.SAME_STEP, context=context)
    with contextlib.closing(envs):
        built = (tmp_path / "built").read_text()
        play_vector(record(envs, buffer), 6, Mode.SAME_STEP)
    assert window_lengths(buffer) == [2, 1] * 3 and (tmp_path / "built").read_text() == built


def worker_with_other_names(index, make, pipe, *rest):
    game = make()
    for command, data in iter(pipe.recv, ("close", None)):
        if command == "_setattr":
            setattr(game, *data)
        pipe.send((getattr(game, data[0])() if command == "_call" else (True, True), True))
    pipe.send((None, True))


def test_a_worker_whose_env_cannot_be_found_is_refused():
    envs = AsyncVectorEnv([Counter], worker=worker_with_other_names, autoreset_mode=Mode.SAME_STEP)
    with contextlib.closing(envs), pytest.raises(ValidationError, match="another `worker`"):
        record(envs, EpisodeBuffer(10))


# Wrappers that change flags


class Flags(VectorWrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, actions):
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        terminated[:] = self.change(obs, terminated)
        return obs, rewards, terminated, truncated, info


def play(envs, steps):
    envs.reset()
    for _ in range(steps):
        envs.step([0] * envs.num_envs)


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
