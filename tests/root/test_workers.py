"""A mixer's random stream in other processes and in copies, and settings that must take effect."""

import contextlib
import copy
import dataclasses
import multiprocessing
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import attrs
import numpy as np
import pytest

from rlparts import DirichletNoise, GumbelRoot, RootNoiseMixer, ValidationError

# Other tests may have started threads, and these children only draw numbers.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
METHODS = multiprocessing.get_all_start_methods()


def draw(mixer):
    return tuple(mixer.explore([1, 2, 3], [1, 1, 1]))


@pytest.mark.parametrize("method", METHODS)
def test_each_game_of_a_pool_gets_its_own_noise(method):
    seeded, next_run = RootNoiseMixer(seed=0), RootNoiseMixer(seed=0)
    with multiprocessing.get_context(method).Pool(2) as pool:
        unseeded, first, second = (
            pool.map(partial(RootNoiseMixer.explore, mixer, [1, 2, 3]), [[1, 1, 1]] * 16)
            for mixer in (RootNoiseMixer(), seeded, next_run)
        )
    assert len(np.unique([*unseeded, *first], axis=0)) == 32
    np.testing.assert_array_equal(first, second)
    assert draw(seeded) == draw(RootNoiseMixer(seed=0))


def check_sent(send):
    """`send(mixer)` gives the noise that each of four workers drew from its copy."""
    mixer = RootNoiseMixer(seed=0)
    noises = send(mixer)
    assert send(RootNoiseMixer(seed=0)) == noises
    assert len({*noises, *send(mixer), draw(mixer)}) == 9


@pytest.mark.parametrize("backend", ["loky", *METHODS])
def test_each_joblib_task_gets_its_own_noise(backend):
    joblib = pytest.importorskip("joblib")
    backend = backend if backend == "loky" else multiprocessing.get_context(backend)
    with joblib.Parallel(2, backend=backend, batch_size=1) as parallel:
        check_sent(lambda mixer: parallel(joblib.delayed(draw)(mixer) for _ in range(4)))


@pytest.mark.parametrize("method", [method for method in METHODS if method != "spawn"])
def test_each_env_of_a_vector_env_gets_its_own_noise(method):
    gym = pytest.importorskip("gymnasium")

    def send(mixer):
        def make_env():
            env = gym.make("CartPole-v1")
            env.noise = lambda: draw(mixer)
            return env

        with contextlib.closing(gym.vector.AsyncVectorEnv([make_env] * 4, context=method)) as envs:
            return envs.call("noise")

    check_sent(send)


def test_joblib_saves_and_hashes_a_mixer_as_it_is(tmp_path):
    joblib, mixer = pytest.importorskip("joblib"), RootNoiseMixer(seed=0)
    assert joblib.hash(mixer) == joblib.hash(mixer)
    joblib.dump(mixer, tmp_path / "mixer")
    assert draw(joblib.load(tmp_path / "mixer")) == draw(mixer)


def test_pickle_is_exact_in_a_module_whose_name_is_like_a_senders():
    mixer = RootNoiseMixer(seed=0)
    module = {"__name__": "no_cloudpickle", "pickle": pickle, "mixer": mixer}
    assert draw(pickle.loads(eval("pickle.dumps(mixer)", module))) == draw(mixer)


def test_pickle_is_exact_when_no_python_function_calls_it():
    program = """import atexit, pickle, sys, rlparts
atexit.register(pickle.dump, rlparts.RootNoiseMixer(seed=0), sys.stdout.buffer)"""
    saved = subprocess.check_output([sys.executable, "-c", program])
    assert draw(pickle.loads(saved)) == draw(RootNoiseMixer(seed=0))


def in_forks(mixer, count):
    context, results = multiprocessing.get_context("fork"), []
    for _ in range(count):
        queue = context.SimpleQueue()
        child = context.Process(target=lambda queue=queue: queue.put(draw(mixer)))
        child.start()
        results.append(queue.get())
        child.join()
        queue.close()
    return results


@pytest.mark.skipif("fork" not in METHODS, reason="needs fork")
def test_a_fork_parts_from_its_parent_unless_the_generator_is_the_callers():
    for mixer in RootNoiseMixer(), RootNoiseMixer(seed=0):
        assert len({*in_forks(mixer, 2), draw(mixer)}) == 3
    assert in_forks(RootNoiseMixer(seed=0), 2) == in_forks(RootNoiseMixer(seed=0), 2)
    mixer = RootNoiseMixer(seed=np.random.default_rng(0))
    assert in_forks(mixer, 1) == [draw(mixer)]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda mixer: pickle.loads(pickle.dumps(mixer))])
@pytest.mark.parametrize("seed", [None, 0, np.random.SeedSequence(0), np.random.default_rng(0)])
def test_a_copy_is_exact_unless_there_was_no_seed(seed, clone):
    mixer = RootNoiseMixer(seed=seed)
    draw(mixer)
    assert (draw(clone(mixer)) == draw(mixer)) is (seed is not None)


class Counting(RootNoiseMixer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []


@pytest.mark.parametrize("seed", [lambda: None, lambda: 0, lambda: np.random.default_rng(0)])
def test_spawn_gives_independent_copies(seed):
    mixer = Counting(epsilon=0.5, seed=seed())
    copies = mixer.spawn(3) + mixer.spawn(2)
    assert all(type(c) is Counting and c.epsilon == 0.5 for c in copies)
    assert copies[0].seen is not mixer.seen
    noises = [draw(each) for each in (mixer, *copies)]
    assert len(set(noises)) == 6
    again = Counting(epsilon=0.5, seed=seed())
    repeated = [draw(again), *map(draw, again.spawn(3))]
    assert (repeated == noises[:4]) is (seed() is not None)
    with pytest.raises(ValidationError, match=r"^n: "):
        mixer.spawn(-1)


def test_assigning_a_seed_reseeds():
    mixer = RootNoiseMixer()
    mixer.seed = 3
    assert draw(mixer) == draw(RootNoiseMixer(seed=3))


def test_an_unknown_attribute_is_refused_with_the_right_name():
    with pytest.raises(ValidationError, match=r"noise.*alpha"):
        RootNoiseMixer().alpha = 0.03


def test_values_in_a_class_body_take_effect():
    @attrs.define
    class Quiet(RootNoiseMixer):
        epsilon = 0.0

    @attrs.define
    class Seeded(RootNoiseMixer):
        seed = 3

    class Annotated(RootNoiseMixer):
        seed: int = 3

    assert Quiet().explore([1, 3], [1, 1]).tolist() == [0.25, 0.75]
    assert draw(Seeded()) == draw(Annotated()) == draw(RootNoiseMixer(seed=3))


def test_attrs_refuses_a_seed_that_is_declared_as_a_field():
    class Seeded(RootNoiseMixer):
        seed: int = 3

    with pytest.raises(SyntaxError, match="'seed'"):
        attrs.define(Seeded)


def test_a_dataclass_subclass_is_a_clear_error():
    @dataclasses.dataclass
    class Labelled(RootNoiseMixer):
        label: str = "a"

    with pytest.raises(ValidationError, match="dataclass"):
        Labelled()


def test_a_mixer_that_is_a_torch_module_has_its_layers_parameters():
    torch = pytest.importorskip("torch")

    class Learned(RootNoiseMixer, torch.nn.Module):
        def __init__(self):
            torch.nn.Module.__init__(self)
            super().__init__(seed=0)
            self.layer = torch.nn.Linear(2, 2)

    mixer = Learned()
    assert list(map(id, mixer.parameters())) == [id(mixer.layer.weight), id(mixer.layer.bias)]
    assert draw(mixer) == draw(RootNoiseMixer(seed=0))


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot read NumPy 2's pickles")
def test_what_the_first_release_pickled_still_works():
    saved = Path(__file__).parent.parent / "saved" / "v1-root.pickle"
    mixer, root = pickle.loads(saved.read_bytes())
    twin = RootNoiseMixer(0.5, noise=DirichletNoise(total=3), seed=7, on_zero_mass="uniform")
    assert repr(mixer) == repr(twin)
    assert draw(mixer) == draw(twin)
    assert len({draw(child) for child in mixer.spawn(2)}) == 2
    fresh = GumbelRoot([1, 2, 3], [1, 1, 0], 0.5, simulations=4, seed=7)
    for method in "next_action", "move", "improved_policy":
        results = [getattr(each, method)([1, 1, 0], [0.2, 0.1, 0]) for each in (root, fresh)]
        np.testing.assert_array_equal(*results)
