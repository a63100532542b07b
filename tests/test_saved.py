"""What each format version saved must open in every later release. Never rewrite these files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from rlparts import (
    Bits,
    Compressed,
    EpisodeBuffer,
    Frames,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sequences,
    Sparse,
    Step,
)
from tests.helpers import assert_same

SAVED = Path(__file__).parent / "saved"
VERSIONS = [1, 2]


def row(k):
    return {
        "obs": (np.float32([k, 0.5]), k),
        "reward": k / 2,
        "note": f"step {k}",
        "moves": [k] * k,
    }


def step(k):
    stack = np.arange(k, k + 3, dtype=np.uint8).repeat(40).reshape(3, 40)
    return Step(stack[:2], k, 1.0, stack[1:], k == 2, False, {"value": k / 4})


def replay():
    return ReplayBuffer(4, seed=1, sampler=Prioritized(1, epsilon=0), spec={"moves": object})


def episodes(compress):
    return EpisodeBuffer(4, view=NStep(3, gamma=0.5), frames=Frames(2, compress=compress))


def compact_step(k):
    def obs(k):
        return {"left": np.full(3, k), "right": np.full(2, -k), "board": np.eye(8)[k]}

    extras = {"policy": np.float32([0, k, -0.0, 0]), "legal": np.arange(9) < k}
    return Step(obs(k), k, 1.0, obs(k + 1), k == 2, False, extras)


def compact():
    return EpisodeBuffer(
        5,
        view=Sequences(2, before=1, stride=2, across_episodes=True, step_ids=True),
        frames=[Frames(1, key="left"), Frames(1, key="right", compress=True)],
        spec={"obs.board": Compressed(), "extras.policy": Sparse(), "extras.legal": Bits()},
        sampler=Prioritized(window=9),
        seed=1,
    )


def opened(version, name, suffix, buffer):
    path = SAVED / f"v{version}-{name}.{suffix}"
    if suffix == "pickle":
        return pickle.loads(path.read_bytes())
    buffer.restore(path)
    return buffer


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize("version", VERSIONS)
def test_replay(version, suffix):
    """It holds rows 2 to 5 of 6, with priorities 1, 1, 0 and 6, beta 1, and an unused seed."""
    buffer = opened(version, "replay", suffix, replay())
    assert_same(list(buffer), [row(k) for k in range(2, 6)])
    assert buffer.rng.random() == np.random.default_rng(1).random()
    assert buffer.append(row(6)) == 6
    batch = buffer.sample_batch(13)
    assert sorted(batch.ids) == [3] + [5] * 6 + [6] * 6
    assert batch.weights[batch.ids.argsort()] == pytest.approx([1] + [1 / 6] * 12)


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize("name", ["frames", "compressed"])
@pytest.mark.parametrize("version", VERSIONS)
def test_episodes(version, name, suffix):
    """It holds steps 0 to 4 of one stream, less the first, and the last episode is open."""
    buffer = opened(version, name, suffix, episodes(name == "compressed"))
    assert_same(list(buffer), [step(k) for k in range(1, 5)])
    buffer.append(step(5))
    assert buffer.get([2, 3, 4, 5]).discount.tolist() == [0, 0.125, 0.25, 0.5]


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_compact_fields_and_places(version, suffix):
    """It holds steps 1 to 5 of 6, each with its number for an error, and 3 rows were drawn."""
    buffer = opened(version, "compact", suffix, compact())
    assert_same(list(buffer), [compact_step(k) for k in range(1, 6)])
    assert buffer.get_priorities([1, 5]) == pytest.approx([1, 5], abs=1e-5)
    assert (buffer.stats().drawn, buffer.stats().episodes) == (3, 2)
    buffer.append(compact_step(6))
    (batch,) = buffer.epoch(9)
    assert sorted(batch.ids.tolist()) == [[-1, 2, 3], [2, 3, 4], [4, 5, 6]]
