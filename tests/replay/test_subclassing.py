import copy
import pickle
import threading
import typing

import attrs
import numpy as np
import pytest

import rlparts
from rlparts import EpisodeBuffer, Prioritized, ReplayBuffer, Step, ValidationError
from tests.helpers import filled


class Counting(ReplayBuffer):
    def __init__(self, capacity, **options):
        super().__init__(capacity, **options)
        self.seen = 0

    def append(self, transition):
        self.seen += 1
        return super().append(transition)

    def checkpoint_state(self):
        return {"seen": self.seen}

    def restore_state(self, state):
        self.seen = state["seen"]


@attrs.define
class Scaling(ReplayBuffer):
    scale: float = 2

    def append(self, transition):
        if transition["x"] >= 0:
            return super().append({"x": transition["x"] * self.scale, "added": True})


@attrs.define
class Tagged(EpisodeBuffer):
    streams: list = attrs.Factory(list)

    def append(self, step, stream=0):
        self.streams.append(stream)
        return super().append(step, stream)


def test_every_way_in_goes_through_append():
    buffer = Scaling(9)
    assert buffer.extend(iter([{"x": 1}, {"x": -1}])).tolist() == [0]
    assert buffer.append_batch({"x": np.array([2, 3])}).tolist() == [1, 2]
    assert [row["x"] for row in buffer] == [2, 4, 6]


def test_every_way_into_episodes_goes_through_append():
    buffer = Tagged(9)
    buffer.append_batch(Step([0, 10], [0, 0], [1, 1], [1, 11], [False, False]))
    buffer.append_batch(Step([11], [0], [1], [12], [False]), streams=[1])
    buffer.extend([Step(20, 0, 1, 21, False)], stream=2)
    buffer.append_episode([5, 6], [0], [1], terminated=True)
    assert buffer.streams == [0, 1, 1, 2, 3] and len(buffer) == 5


def test_an_append_that_calls_itself_is_told_so():
    class Mirrored(ReplayBuffer):
        def append(self, transition):
            super().extend([transition, -transition])

    buffer = Mirrored(4)
    with pytest.raises(ValidationError, match=r"super\(\).append"):
        buffer.append(1)
    assert not buffer


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))]
)
@pytest.mark.parametrize("make", [lambda: Counting(3), lambda: Scaling(3, 5)])
def test_subclasses_keep_their_attributes(clone, make):
    buffer = filled(make(), [{"x": k} for k in range(4)])
    buffer.note = "kept"
    twin = clone(buffer)
    assert type(twin) is type(buffer) and twin.note == "kept"
    assert twin.append({"x": 7}) == 4 and list(twin) != list(buffer)
    buffer.append({"x": 7})
    assert list(twin) == list(buffer) and getattr(twin, "seen", 5) == 5


def test_a_pickle_holds_only_stored_rows():
    assert len(pickle.dumps(filled(ReplayBuffer(10**6), [np.zeros(8)]))) < 3000


def test_unknown_keywords_and_structural_changes_are_refused():
    buffer = filled(ReplayBuffer(2), [1])
    for call in (lambda: ReplayBuffer(2, sed=1), lambda: buffer.sample(1, sed=1)):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(AttributeError):
        buffer.capacity = 3


@pytest.mark.parametrize("slots", [True, False])
def test_redeclared_fields_keep_their_checks(slots):
    @attrs.define(slots=slots)
    class Sharp(Prioritized):
        alpha: float = 1.0
        epsilon: float = 0.01

    @attrs.define(slots=slots)
    class Small(EpisodeBuffer):
        capacity: int = 2.0
        sampler: object = attrs.Factory(Sharp)

        def __attrs_post_init__(self):
            self.note = "does not call super"

    buffer = copy.deepcopy(filled(Small(), [Step(k, 0, 0, k + 1, False) for k in range(3)]))
    assert len(buffer) == 2 and buffer.update_priorities([1], [5]) == 1
    for make in (lambda: Sharp(epsilon=-1), lambda: Small(0)):
        with pytest.raises(ValidationError):
            make()
    with pytest.raises(AttributeError):
        buffer.sampler.alpha = 0.5


def test_a_class_attribute_is_the_new_default():
    class Sharp(Prioritized):
        alpha = 1

    class Broken(Sharp):
        beta = 7

    assert (Sharp().alpha, Sharp(0.5).alpha, Sharp(alpha=0.25).alpha) == (1, 0.5, 0.25)
    assert Broken(beta=1).alpha == 1
    with pytest.raises(ValidationError, match="beta"):
        Broken()


def test_restore_asks_a_new_buffer_for_no_state(tmp_path):
    class Late(ReplayBuffer):
        def checkpoint_state(self):
            return {"mean": self.mean}

        def restore_state(self, state):
            self.mean = state["mean"]

    saved, restored = Late(2), Late(2)
    saved.mean = 3
    saved.save(tmp_path / "b")
    restored.restore(tmp_path / "b")
    assert restored.mean == 3


@pytest.mark.parametrize("kind", [Counting, Tagged])
def test_ordinary_private_names_belong_to_the_subclass(kind, tmp_path):
    buffer = kind(9, seed=0)
    ours = [name for name in dir(buffer) if name.startswith("_") and not name.endswith("__")]
    names = {name.rstrip("_") for name in ours} | {"_storage", "_generator"}
    vars(buffer).update(dict.fromkeys(names, "mine"))
    buffer.extend([Step(k, 0, 0, k + 1, False) for k in range(3)])
    buffer.save(tmp_path / "b")
    buffer.restore(tmp_path / "b")
    for each in (buffer, pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)):
        assert [step.obs for step in each.sample(3, seed=0)] == [0, 1, 2]
        assert {getattr(each, name) for name in names} == {"mine"}


def test_a_subclass_can_hold_its_own_lock_around_append():
    class Guarded(ReplayBuffer):
        def __init__(self, capacity):
            super().__init__(capacity)
            self._lock = threading.Lock()

        def append(self, transition):
            with self._lock:
                return super().append(transition)

    assert Guarded(4).extend([1, 2]).tolist() == [0, 1]


def test_every_private_name_of_a_class_to_subclass_ends_with_an_underscore():
    kinds = [kind for name in rlparts.__all__ if isinstance(kind := getattr(rlparts, name), type)]
    kinds = [kind for kind in kinds if not issubclass(kind, tuple) and kind is not rlparts.Window]
    names = {name for kind in kinds for name in dir(kind)} - set(dir(typing.Generic))
    names |= {field.name for kind in kinds if attrs.has(kind) for field in attrs.fields(kind)}
    assert [name for name in names if name.startswith("_") and not name.endswith("_")] == []


@pytest.mark.parametrize("style", [lambda cls: cls, attrs.define])
def test_a_default_in_a_subclass_leaves_its_bases_untouched(style):
    middle = attrs.define(type("Middle", (Prioritized,), {}))
    before = [dict(vars(base)) for base in middle.__mro__]
    assert style(type("Sharp", (middle,), {"alpha": 1}))().alpha == 1
    assert [dict(vars(base)) for base in middle.__mro__] == before
    assert middle().alpha == Prioritized().alpha == 0.6
