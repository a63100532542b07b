"""States come back from `select` in the form in which they were given."""

import copy
import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rlparts import ValidationError
from rlparts.search import SearchTree
from tests.search.oracle import random_game

GAME = random_game(3, 3, discounts=[1, -1])


class Pair(NamedTuple):
    ids: Any
    rest: Any


@dataclasses.dataclass
class Box:
    content: Any

    def __deepcopy__(self, memo):
        raise AssertionError("The tree copied an object.")


def play(wrap, unwrap):
    """Search twice, with the game's states in another form. Gives the last visits."""
    tree = SearchTree(GAME.priors[:3], GAME.values[:3], simulations=10, states=wrap(np.arange(3)))
    for keep in None, [True, False, True]:
        if keep:
            tree.advance(tree.visits.argmax(1), keep)
        for _ in range(10):
            states, actions = tree.select()
            states = GAME.successors[np.asarray(unwrap(states)), actions]
            tree.expand(GAME.priors[states], GAME.values[states], states=wrap(states))
    return tree.visits


def assert_plays_alike(wrap, unwrap):
    assert_array_equal(play(wrap, unwrap), play(np.array, np.array))


def test_objects_are_kept_as_they_are():
    boxes = [Box(state) for state in range(40)]

    def unwrap(states):
        assert type(states) is list and all(box is boxes[box.content] for box in states)
        return [box.content for box in states]

    assert_plays_alike(lambda states: [boxes[state] for state in states], unwrap)


@pytest.mark.parametrize("form", [lambda state: (state, state), lambda state: np.array([state])])
def test_a_list_of_sequences_is_a_list_of_objects(form):
    assert_plays_alike(lambda states: list(map(form, states)), lambda rows: [r[0] for r in rows])


def test_a_nest_keeps_its_containers():
    def wrap(states):
        rest = {"board": np.ones((len(states), 2, 2), np.int8), "names": list(map(str, states))}
        return Box(Pair(states, (rest, None)))

    def unwrap(box):
        rest, nothing = box.content.rest
        assert rest["names"] == list(map(str, box.content.ids)) and nothing is None
        assert (rest["board"].dtype, rest["board"].shape[1:]) == (np.int8, (2, 2))
        return box.content.ids

    assert_plays_alike(wrap, unwrap)


def below_the_root(first, second):
    tree = SearchTree([[1]], [0], simulations=2, states=first)
    tree.select()
    tree.expand([[1]], [0], states=second)
    return tree.select()[0]


@pytest.mark.parametrize(
    "library",
    ["numpy", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "jax.numpy"))],
)
def test_a_wider_dtype_loses_nothing(library):
    array = pytest.importorskip(library).asarray
    assert below_the_root(array(np.int8([0])), array([300])).tolist() == [300]
    assert below_the_root(array(np.float16([0])), array([2049.0])).tolist() == [2049]
    if library == "numpy":
        assert below_the_root(array([0]), array([0.5])).tolist() == [0.5]
        assert below_the_root(array(["a"]), array(["abc"])).tolist() == ["abc"]
    else:  # These would round the integers to the floats' precision.
        with pytest.raises(ValidationError, match="states: expected dtype"):
            below_the_root(array([2049]), array(np.float16([0])))


@pytest.mark.parametrize("library", ["numpy", pytest.param("jax.numpy", marks=pytest.mark.slow)])
def test_a_state_comes_back_exactly_or_is_refused(library):
    array = pytest.importorskip(library).asarray
    if library == "numpy":
        assert below_the_root(np.int32([0]), np.array([2**40 + 5])).tolist() == [2**40 + 5]
    else:
        with pytest.raises(ValidationError, match="states: expected dtype int32"):
            below_the_root(array(np.int32([0])), np.array([2**40 + 5]))
    tree = SearchTree([[1]], [0], simulations=1, states=np.array([2**60 + 1]))
    tree.select()
    with pytest.raises(ValidationError, match="states: expected dtype int64"):
        tree.expand([[1]], [0], states=array(np.float32([0.5])))
    assert tree.states.tolist() == [2**60 + 1]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (None, ["a"], r"states: expected what the roots have \(None\)"),
        ({"a": [1]}, {"b": [1]}, r"states: expected what the roots have \(states.a\)"),
        ({"a": np.ones((1, 2))}, {"a": np.ones((1, 1))}, r"states.a: expected shape \(1, 2\)"),
        (["a"], ["b", "c"], "states: expected shape"),
        (np.int64([0]), np.uint64([2**63 + 1]), "states: expected dtype int64"),
        (np.int64([0]), np.array(["a"]), "states: expected dtype int64"),
        (["a"], np.ones(1), "states: expected a list"),
    ],
)
def test_states_of_another_form_are_refused(first, second, message):
    with pytest.raises(ValidationError, match=message):
        below_the_root(first, second)


@pytest.mark.slow
def test_torch_tensors_stay_tensors_and_keep_no_graph():
    torch = pytest.importorskip("torch")
    weight = torch.ones((), requires_grad=True)

    def unwrap(states):
        assert states.dtype == torch.bfloat16 and not states.requires_grad
        return states.long()

    assert_plays_alike(lambda states: (torch.tensor(states) * weight).bfloat16(), unwrap)
    on_device = torch.empty((1, 2), device="meta")
    assert below_the_root(on_device, on_device).device.type == "meta"
    with torch.inference_mode():
        tree = SearchTree([[1]], [0], simulations=1, states=torch.ones(1))
    tree.select()
    tree.expand(torch.ones(1, 1) * weight, weight[None, None], states=torch.ones(1))
    assert tree.value.tolist() == [0.5]


@pytest.mark.slow
def test_jax_arrays_stay_jax_arrays():
    jax = pytest.importorskip("jax")

    def unwrap(states):
        assert isinstance(states[0], jax.Array) and jax.random.key_data(states[1]).ndim == 2
        return states[0]

    keys = jax.random.split(jax.random.key(0), 3)
    assert_plays_alike(lambda states: (jax.numpy.array(states), keys[: len(states)]), unwrap)
    ones = jax.numpy.ones(1)
    for first, second in (np.zeros(1), ones), (ones * 0, np.ones(1)):
        state = below_the_root(first, second)
        assert (type(state), state.tolist()) == (type(first), [1])
    tree = SearchTree([[1]], [0], simulations=1, states=ones)
    twin = copy.deepcopy(tree)
    tree.select()
    tree.expand([[1]], [0], states=ones)
    assert twin.states.tolist() == ones.tolist() == [1]
