"""Real Minari, on data sets that the tests record."""

import dataclasses
import os
from functools import partial
from pathlib import Path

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
SAVED = Path(__file__).parent.parent / "saved"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


@pytest.fixture(params=["hdf5", "arrow", "parquet"])
def data_format(request):
    pytest.importorskip("h5py" if request.param == "hdf5" else "pyarrow")
    return request.param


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


@pytest.mark.slow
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


def test_a_data_set_that_appears_during_an_export_is_kept(folder, monkeypatch):
    create = minari.create_dataset_from_buffers

    def after_another_process(*arguments, **options):
        (folder / "a-v0").mkdir()
        return create(*arguments, **options)

    monkeypatch.setattr(minari, "create_dataset_from_buffers", after_another_process)
    with pytest.raises(ValueError, match="already exists"):
        export(counting(), "a-v0", Counter())
    assert (folder / "a-v0").exists()


def nested_extras(k):
    return {
        "value": np.float32(k / 3),
        "one": np.int16([k]),
        "pair": (k == 1, "é" * k),
        "policy": {"visits": np.full((2, 2), k)},
    }


@pytest.mark.parametrize("extras", [nested_extras, float], ids=["nested", "scalar"])
def test_each_format_loads_back_whole_also_when_combined(extras, data_format):
    source = EpisodeBuffer(3)
    source.extend([Step(k, 0, 1.0, k + 1, k == 1, False, extras(k)) for k in range(3)])
    parts = [export(source, f"{name}-v0", Counter(), data_format=data_format) for name in "ab"]
    for dataset, copies in (parts[0], 1), (minari.combine_datasets(parts, "both-v0"), 2):
        load(dataset.id, loaded := EpisodeBuffer(6))
        assert bits(list(loaded)) == bits(list(source)) * copies
        assert [len(episode.ids) for episode in loaded.episodes()] == [2, 1] * copies


def test_short_episodes_with_no_flag_can_be_read_after_a_load():
    source, loaded = EpisodeBuffer(20), EpisodeBuffer(20, view=NStep(3, gamma=1))
    for _ in range(10):
        source.extend([Step(0, 0, 1.0, 1, False), Step(1, 0, 1.0, 2, False)])
        source.end_episode()
    load(export(source, ID, Counter()), loaded)
    assert loaded.get(np.arange(20)).reward.tolist() == [2, 1] * 10


@pytest.mark.filterwarnings("ignore:.*is (set to )?None")
def test_an_info_named_extras_is_no_extra_in_a_data_set_of_others():
    flags = {"terminations": [True], "truncations": [False], "infos": {"extras": [5, 6]}}
    episode = minari.data_collector.EpisodeBuffer(
        observations=[0, 1], actions=[0], rewards=[1], **flags
    )
    load(minari.create_dataset_from_buffers(ID, [episode], Counter()), loaded := EpisodeBuffer(1))
    assert loaded[0].extras is None


def test_a_data_set_that_version_2_exported():
    load(minari.MinariDataset(SAVED / "v2-minari"), loaded := EpisodeBuffer(3))
    expected = [Step(k, 0, 1.0, k + 1, k == 1, False, {"value": k / 4}) for k in range(3)]
    assert list(loaded) == expected


def one_step(space, obs, extras=None):
    """A buffer with one step from `obs` to `obs`, and an env with that space."""
    buffer, env = EpisodeBuffer(1), Counter()
    buffer.append(Step(obs, 0, 1.0, obs, True, False, extras))
    env.observation_space = space
    return buffer, env


def test_a_key_with_a_slash_needs_another_format_than_hdf5(folder):
    pytest.importorskip("pyarrow")
    space = gym.spaces.Dict({"time": Counter.action_space, "walker/pos": Counter.action_space})
    source, env = one_step(space, {"time": 0, "walker/pos": 1}, {"walker/speed": 2})
    with pytest.raises(ValidationError, match=r"^obs\.walker/pos: .*data_format"):
        export(source, ID, env)
    assert not os.listdir(folder)
    load(export(source, ID, env, data_format="arrow"), loaded := EpisodeBuffer(1))
    assert list(loaded) == list(source)


@pytest.mark.parametrize(
    ("obs", "extras", "data_format", "cause"),
    [
        (np.float32([1]), {"walker/pos": 1}, "hdf5", "extras.walker/pos"),
        (np.float32([1]), {"a": {".": 1}}, "hdf5", r"extras\.a\.\."),
        (np.float32([1]), {"a": 1, "b": None}, "hdf5", "extras.b"),
        (np.float32([1]), {"_index_0": 1}, "hdf5", "extras: .*reserved"),
        (np.float32([1]), {"a": 1j}, "parquet", "extras.a"),
        (np.float64([0.1]), None, "arrow", "obs: .*dtype"),
        (np.float32([1]), None, "csv", "data_format"),
    ],
)
def test_a_field_that_would_not_load_back_is_named(obs, extras, data_format, cause, folder):
    pytest.importorskip("pyarrow")
    source, env = one_step(gym.spaces.Box(0, 1, (1,)), obs, extras)
    with pytest.raises(ValidationError, match=f"^{cause}"):
        export(source, ID, env, data_format=data_format)
    assert not os.listdir(folder)


def test_a_space_like_minigrids_mission_is_named_and_can_be_exported_as_text(data_format, folder):
    space = gym.spaces.Dict(mission=gym.spaces.Space(dtype=str))
    source, env = one_step(space, {"mission": "get to the goal"})
    with pytest.raises(ValidationError, match=r"^obs\.mission: .*`observation_space`.*Text"):
        export(source, ID, env, data_format=data_format)
    assert not os.listdir(folder)
    text = gym.spaces.Dict(mission=gym.spaces.Text(99))
    dataset = export(source, ID, env, data_format=data_format, observation_space=text)
    load(dataset, loaded := EpisodeBuffer(1))
    assert list(loaded) == list(source)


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
    [
        (3, None, False),
        (3, True, True),
        pytest.param(100_000, None, True, marks=pytest.mark.slow),
        pytest.param(100_000, False, False, marks=pytest.mark.slow),
    ],
)
def test_a_large_data_set_has_a_progress_bar(length, progress, shown, capsys):
    export(counting(length), ID, Counter(), progress=progress)
    assert (f"{length}/{length}" in capsys.readouterr().err) == shown
    load(ID, EpisodeBuffer(length), progress=progress)
    assert (f"{length}/{length}" in capsys.readouterr().err) == shown
