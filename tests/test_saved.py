"""What each format version saved must open in every later release. Never rewrite these files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Frames, NStep, Prioritized, ReplayBuffer, Step
from tests.helpers import assert_same

SAVED = Path(__file__).parent / "saved"
VERSIONS = [1]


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
