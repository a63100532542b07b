"""`record` in the workers of a vector env, and into writers."""

import contextlib
import multiprocessing
from functools import partial

import numpy as np
import pytest

from rlparts import EpisodeBuffer, ValidationError

gym = pytest.importorskip("gymnasium")

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv  # noqa: E402
from gymnasium.vector import AutoresetMode as Mode  # noqa: E402

from rlparts.integrations.gymnasium import record  # noqa: E402
from rlparts.writers import Inbox  # noqa: E402
from tests.integrations.test_gymnasium import (  # noqa: E402
    Counter,
    Reusing,
    Still,
    counters,
    every_mode,
    play,
    play_vector,
    window_lengths,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
CONTEXTS = [  # Only a fork starts a worker without importing everything again.
    pytest.param(name, marks=() if name == "fork" else pytest.mark.slow)
    for name in multiprocessing.get_all_start_methods()
]
every_context = pytest.mark.parametrize("context", CONTEXTS)


def recorded(buffer):
    return record(Counter(3), buffer)


def recorded_still(writer):
    return record(Still(3), writer)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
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
