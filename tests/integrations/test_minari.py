"""Real Minari, on data sets that the tests record."""

import dataclasses
import os
from functools import partial

import numpy as np
import pytest

from rlparts import EpisodeBuffer, Frames, NStep, Step, ValidationError
from tests.helpers import plain

minari = pytest.importorskip("minari")

import gymnasium as gym  # noqa: E402

from rlparts.integrations.gymnasium import record  # noqa: E402
from rlparts.integrations.minari import export, load  # noqa: E402
from tests.integrations.test_gymnasium import (  # noqa: E402
    Counter,
    Mode,
    Nested,
    Textual,
    bits,
    play_single,
    play_vector,
)

ID = "test/steps-v0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


class Pictures(Counter):
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (32, 32), np.uint8), count=Counter.observation_space
    )

    def observe(self):
        image = np.random.default_rng(self.count).integers(0, 256, (32, 32), np.uint8)
        return {"image": image, "count": self.count}


ENVS = {
    "CartPole": partial(gym.make, "CartPole-v1", max_episode_steps=12),
    "Pendulum": partial(gym.make, "Pendulum-v1", max_episode_steps=9),
    "Blackjack": partial(gym.make, "Blackjack-v1"),
    "both flags": lambda: gym.wrappers.TimeLimit(Counter(2), 2),
    "images": partial(Pictures, 5),
    "nested": partial(Nested, 2),
    "text": partial(Textual, 3),
}


def by_episode(buffer):
    """Each step, and its 3-step row, one episode after another."""
    buffer.view, first = NStep(3, gamma=0.9), buffer.stored_ids().start
    episodes = [episode.ids for episode in buffer.episodes()]
    steps = [[buffer[id_ - first] for id_ in ids.tolist()] for ids in episodes]
    return bits(steps), [plain(buffer.get(ids)) for ids in episodes]


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("name", ENVS)
def test_record_export_and_load_give_the_same_steps_and_returns(name, vector):
    source, loaded = EpisodeBuffer(50, view=NStep(2, 0.5)), EpisodeBuffer(50)
    if vector:
        env = record(gym.vector.SyncVectorEnv([ENVS[name]] * 3), source)
        play_vector(env, 40, Mode.NEXT_STEP, resets=0.1)
    else:
        play_single(env := record(ENVS[name](), source), 70)
    dataset = export(source, ID, env)
    assert all(e.terminations[-1] or e.truncations[-1] for e in dataset)
    assert load(ID, loaded) == dataset.total_steps == 50
    assert by_episode(loaded) == by_episode(source)


def test_extras_frames_and_the_env_come_back():
    @dataclasses.dataclass
    class Search:
        visits: np.ndarray

    make = lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)  # noqa: E731
    source, loaded = (EpisodeBuffer(10, frames=Frames(2)) for _ in range(2))
    env = record(make(), source)
    env.reset(seed=0)
    for k in range(3):
        env.step(0, extras={"pair": (k, f"é{k}"), "search": Search(np.float32([k, 1]))})
    dataset = export(source, ID, env, author="a test")
    load(dataset, loaded)
    assert bits([step[:6] for step in loaded]) == bits([step[:6] for step in source])
    expected = [{"pair": (k, f"é{k}"), "search": {"visits": np.float32([k, 1])}} for k in range(3)]
    assert bits([step.extras for step in loaded]) == bits(expected)
    assert dataset.recover_environment().observation_space == env.observation_space
    assert dataset.storage.metadata["author"] == {"a test"}


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore::ResourceWarning")
def test_a_data_set_of_minaris_own_collector_holds_what_record_stores():
    pytest.importorskip("jax")
    recorded = EpisodeBuffer(100)
    collector = minari.DataCollector(gym.make("FrozenLake-v1"), record_infos=True)
    env = record(collector, recorded)
    for seed in range(6):
        env.reset(seed=seed)
        while not any(env.step(seed % 2 + 1)[2:4]):
            pass
    dataset = collector.create_dataset(ID)
    collector.close()
    load(dataset, loaded := EpisodeBuffer(100))
    assert list(loaded) == list(recorded)
    load(dataset.filter_episodes(lambda e: e.id == 2), one := EpisodeBuffer(100), infos=True)
    assert [step.extras["prob"] for step in one] == dataset[2].infos["prob"][1:].tolist()


@pytest.mark.filterwarnings("ignore:.*is (set to )?None")
def test_a_flag_inside_an_episode_ends_it_and_open_episodes_stay_open():
    flags = {"terminations": [False, True, False], "truncations": [False] * 3}
    episode = minari.data_collector.EpisodeBuffer(
        observations=[0, 1, 2, 3], actions=[0] * 3, rewards=[1] * 3, **flags
    )
    buffer = EpisodeBuffer(10, view=NStep(3, gamma=0.5))
    buffer.append(Step(7, 0, 1, 8, False))
    load(minari.create_dataset_from_buffers(ID, [episode], Counter()), buffer)
    buffer.append(Step(8, 0, 1, 9, False))
    rows = buffer.get(np.arange(5))
    assert rows.next_obs.tolist() == [9, 2, 2, 3, 9]
    assert rows.discount.tolist() == [0.25, 0, 0, 0.5, 0.5]


def counting(length=3, **options):
    buffer = EpisodeBuffer(length, **options)
    buffer.append_episode(
        np.arange(length + 1), np.zeros(length, int), np.ones(length), terminated=True
    )
    return buffer


def test_what_cannot_be_exported_is_named_and_leaves_nothing(folder):
    trusting, objects = EpisodeBuffer(9, trust_flags=True), EpisodeBuffer(9)
    trusting.extend([Step(0, 0, 1, 1, False), Step(5, 0, 1, 6, False)])
    objects.append(Step(0, 0, 1, 1, True, extras={"moves": {1, 2}}))
    for buffer, dataset_id, env, cause in [
        (EpisodeBuffer(1), "a-v0", Counter(), "buffer.*empty"),
        (counting(), "../a-v0", Counter(), "dataset_id"),
        (counting(), "a", Counter(), "dataset_id"),
        (counting(), "a-v0", None, "env"),
        (counting(), "a-v0", "CartPole-v1", "obs: expected shape"),
        (counting(), "a-v0", Pictures(), "obs: expected the parts"),
        (trusting, "a-v0", Counter(), "obs: .*trust_flags"),
        (objects, "a-v0", Counter(), r"extras\.moves"),
    ]:
        with pytest.raises(ValidationError, match=f"^{cause}"):
            export(buffer, dataset_id, env)
        assert not os.listdir(folder)


def test_a_taken_id_and_a_small_buffer_are_refused():
    export(counting(3), ID, Counter())
    with pytest.raises(ValidationError, match="a new one"):
        export(counting(1), ID, Counter())
    with pytest.raises(ValidationError, match=r"capacity.*3 steps"):
        load(ID, small := EpisodeBuffer(2))
    assert not len(small)
    with pytest.raises(FileNotFoundError):
        load("other-v0", small)


@pytest.mark.parametrize(
    ("length", "progress", "shown"),
    [(3, None, False), (3, True, True), (100_000, None, True), (100_000, False, False)],
)
def test_a_large_data_set_has_a_progress_bar(length, progress, shown, capsys):
    export(counting(length), ID, Counter(), progress=progress)
    assert (f"{length}/{length}" in capsys.readouterr().err) == shown
    load(ID, EpisodeBuffer(length), progress=progress)
    assert (f"{length}/{length}" in capsys.readouterr().err) == shown
