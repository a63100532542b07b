"""Pickled recorders. Each in tests/saved/ has made two steps, into a 3-step buffer."""

import pickle
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("gymnasium")

from tests.integrations.test_gymnasium import moves
from tests.test_saved import needs_numpy_2

pytestmark = needs_numpy_2
SAVED = Path(__file__).parent.parent / "saved"
every_version = pytest.mark.parametrize("version", [1, 2])


def opened(version, name):
    env = pickle.loads((SAVED / f"v{version}-recorders.pickle").read_bytes())[name]
    return env, env._buffer


def returns(buffer):
    return buffer.get(np.arange(len(buffer))).reward.tolist()


@every_version
def test_a_single_env_goes_on_with_its_episode_on_its_stream(version):
    """It is a `Counter(3)` on stream 1."""
    env, buffer = opened(version, "single")
    env.step(0), env.reset(), env.step(0), env.close()
    assert moves(buffer) == [(0, 1), (1, 2), (2, 3), (100, 101)]
    assert returns(buffer) == [1.75, 1.5, 1, 1]


@every_version
@pytest.mark.parametrize(
    ("mode", "later", "expected"),
    [
        ("NextStep", [(2, 3), (100, 101)], [1.5, 1.75, 1, 1.5, 1, 1]),
        (
            "SameStep",
            [(100, 101), (2, 3), (101, 102), (100, 101)],
            [1.5, 1.75, 1, 1.5, 1.5, 1, 1, 1],
        ),
    ],
)
def test_a_vector_env_goes_on_from_an_end_and_from_an_open_episode(version, mode, later, expected):
    """It holds a `Counter(2)`, which has just ended, and a `Counter(3)`."""
    envs, buffer = opened(version, mode)
    envs.step([0, 0]), envs.step([0, 0]), envs.reset(), envs.close()
    assert moves(buffer) == [(0, 1), (0, 1), (1, 2), (1, 2), *later]
    assert returns(buffer) == expected


@every_version
@pytest.mark.parametrize("name", ["single", "NextStep", "SameStep"])
def test_a_new_pickle_names_no_helper_class(version, name):
    env, _ = opened(version, name)
    env.step(0 if name == "single" else [0, 0])
    data = pickle.dumps(env)
    assert b"Copier" not in data and b"Namespace" not in data and b"older_formats" not in data
    assert moves(pickle.loads(data)._buffer) == moves(env._buffer)
