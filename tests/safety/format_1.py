"""The buffers that the files in saved/ came from. Run under the first release, it writes them."""

from pathlib import Path

import numpy as np

from rlparts import EpisodeBuffer, Frames, Hindsight, NStep, Prioritized, Sequences, Step

FOLDER = Path(__file__).parent / "saved"


def distance(achieved, desired):
    return -np.abs(achieved - desired).sum(-1)


def new(compress):
    return EpisodeBuffer(
        10,
        seed=0,
        sampler=Prioritized(0.5, epsilon=0),
        spec={"reward": np.float32, "extras": object},
        view=NStep(3, gamma=0.5) if compress else Sequences(3),
        frames=Frames(2, axis=-1, key="pixels", compress=compress),
        hindsight=Hindsight(distance, "future" if compress else "episode"),
    )


def step(stream, time):
    def observation(time):
        pixels = np.tile(np.uint8([time, time + 1]) + 50 * stream, (3, 1))
        return {"pixels": pixels, "achieved_goal": [stream, time], "desired_goal": [9, 9]}

    return Step(observation(time), time, 1, observation(time + 1), time == 3, False, {time: "text"})


if __name__ == "__main__":
    for name, compress in (("plain", False), ("compressed", True)):
        buffer = new(compress)
        for time in range(6):
            buffer.append(step(0, time), 0)
            buffer.append(step(2, time), 2)
        buffer.update_priorities([4, 5], [0, 9])
        buffer.save(FOLDER / f"v1-{name}.npz")
