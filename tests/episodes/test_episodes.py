import collections
import itertools
import types

import numpy as np
import pytest

from rlparts import EpisodeBuffer, NStep, Sequences, Step, ValidationError
from tests.helpers import assert_same, filled, snapshot


def step(obs, next_obs, reward=1, terminated=False, truncated=False):
    return Step(obs, 0, reward, next_obs, terminated, truncated)


def read_all(buffer):
    return buffer.sample_batch(len(buffer), seed=0).data


def n_step(n, steps=(), gamma=0.5, **options):
    return filled(EpisodeBuffer(9, view=NStep(n, gamma=gamma), **options), steps)


def lengths(buffer):
    buffer.view = Sequences(20)
    return read_all(buffer).mask.sum(1).tolist()


@pytest.mark.parametrize(("flags", "discount"), [((0, 1), 0.5), ((1, 0), 0), ((1, 1), 0)])
def test_only_termination_zeroes_the_bootstrap(flags, discount):
    assert read_all(n_step(3, [step(10, 11, 1, *flags)])).discount.tolist() == [discount]


def test_the_final_observation_is_kept():
    buffer = n_step(3, [step(10, 11, truncated=True), step(100, 101)])
    assert read_all(buffer).next_obs.tolist() == [11, 101]


def test_windows_shorten_towards_the_end():
    rows = read_all(n_step(3, [step(k, k + 1, truncated=k == 13) for k in range(10, 14)]))
    assert rows.reward.tolist() == [1.75, 1.75, 1.5, 1]
    assert rows.next_obs.tolist() == [13, 14, 14, 14]
    assert rows.discount.tolist() == [0.125, 0.125, 0.25, 0.5]
    assert rows.reward.dtype == rows.discount.dtype == np.float32 and rows.extras is None


def test_later_rewards_are_discounted_more():
    assert read_all(n_step(3, [step(k, k + 1, 2**k) for k in range(3)])).reward[0] == 3


def test_streams_in_one_batch_stay_apart():
    buffer = n_step(2, gamma=1)
    for k in range(2):
        buffer.append_batch(Step([k, k], [0, 0], [1, 100], [k + 1, k + 1], [False, False]))
    assert buffer.get([0, 1]).reward.tolist() == [2, 200]


def test_vector_and_infinite_rewards():
    buffer = n_step(3, [step(0, 1, [1, 2]), step(1, 2, [4, -np.inf])])
    assert read_all(buffer).reward.tolist() == [[3, -np.inf], [4, -np.inf]]


def test_sequences_never_cross_the_write_head():
    buffer = filled(EpisodeBuffer(5, view=Sequences(3)), [step(k, k + 1) for k in range(7)])
    steps, mask = read_all(buffer)
    assert steps.obs.tolist() == [[2, 3, 4], [3, 4, 5], [4, 5, 6], [5, 6, 0], [6, 0, 0]]
    assert mask[3].tolist() == [True, True, False]


def test_single_steps_and_one_batch_give_the_same_contents():
    steps = [step(0, 1), step(1, 2, terminated=True), step(2, 3), step(7, 8), step(8, 9)]
    singly, at_once = n_step(3, steps), n_step(3)
    at_once.append_batch(Step(*map(np.array, list(zip(*steps, strict=True))[:6])), [0] * 5)
    assert list(singly) == list(at_once) == steps
    assert lengths(singly) == lengths(at_once) == [2, 1, 1, 2, 1]


def test_a_reset_after_restore_starts_a_new_episode(tmp_path):
    n_step(3, [step(0, 1), step(1, 2)]).save(tmp_path / "b")
    for start, expected in ((50, [2, 1, 3, 2, 1]), (2, [5, 4, 3, 2, 1])):
        buffer = n_step(3)
        buffer.restore(tmp_path / "b")
        assert (
            lengths(filled(buffer, [step(k, k + 1) for k in range(start, start + 3)])) == expected
        )
    with pytest.raises(ValidationError, match=r"view: expected NStep\(n=3"):
        n_step(5).restore(tmp_path / "b")


def test_a_pin_on_obs_rounds_next_obs_too():
    buffer = n_step(3, [step(0.1, 0.2), step(0.2, 0.3)], spec={"obs": np.float32})
    assert lengths(buffer) == [2, 1]
    with pytest.raises(ValidationError, match="one dtype"):
        n_step(3, spec={"obs": np.float32, "next_obs": float})


FLIP = itertools.cycle([False, True])


class Opaque:
    pass


def cyclic(k):
    value = [k]
    value.insert(0, value)
    return value


def unpicklable(k, kind=type("Local", (), {})):  # noqa: B008
    value = kind()
    value.cells = np.arange(k)
    return value


@pytest.mark.parametrize(
    "make",
    [
        str,
        lambda k: np.arange(k),
        lambda k: {"k": np.full(2, k)},
        lambda k: [Opaque(), k],
        lambda k: dict(sorted({"a": np.ones(k), "b": np.nan}.items(), reverse=bool(next(FLIP)))),
        unpicklable,
        cyclic,
        lambda k: collections.deque([types.SimpleNamespace(x=np.full(k, np.nan), y=Opaque())]),
        lambda k: np.array([k, np.nan, "a"], object),
        lambda k: {Opaque(): k},
        lambda k: complex(k, 1),
        lambda k: {str(k): 0},
    ],
)
def test_object_observations_link_by_value(make):
    steps = [step(make(a), make(b)) for a, b in ((1, 2), (2, 3), (4, 5))]
    singly, at_once = (n_step(3, given, spec={"obs": object}) for given in (steps, []))
    at_once.extend(steps)
    assert lengths(singly) == lengths(at_once) == [2, 1, 1]


def test_every_field_of_the_observation_must_match():
    steps = [step((0, 0), (1, 1)), step((1, 1), (2, 2)), step((2, 9), (3, 3)), step((9, 3), (4, 4))]
    assert lengths(n_step(3, steps)) == [2, 1, 1, 1]


@pytest.mark.parametrize(
    "observations",
    [[{"x": k, "y": (k, "a")} for k in range(3)], {"x": np.arange(3), "y": ([0, 1, 2], ["a"] * 3)}],
)
def test_append_episode_leaves_open_episodes_open(observations):
    def obs(k):
        return {"x": k, "y": (k, "a")}

    buffer = n_step(3, [step(obs(9), obs(0))])
    assert buffer.append_episode(observations, [5, 6], np.ones(2), terminated=False).tolist() == [
        1,
        2,
    ]
    buffer.append(step(obs(0), obs(1)))
    assert_same(
        buffer[1:3], [Step(obs(0), 5, 1, obs(1), False), Step(obs(1), 6, 1, obs(2), False, True)]
    )
    assert lengths(buffer) == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda b: b.append((0, 0, 1, 1, False)), "step: expected a Step"),
        (lambda b: b.append(step(0, [1, 2])), "next_obs"),
        (lambda b: b.append(step(0, 1, reward="a")), "reward"),
        (lambda b: b.append(step(0, 1, terminated=0.5)), "terminated"),
        (lambda b: b.append(step(0, 1, truncated=[False])), "truncated"),
        (lambda b: b.append(step(0, 1), -1), "stream"),
        (lambda b: b.append(step(0, 1), 2**20), "stream"),
        (lambda b: b.append_batch(Step([0], [0], [0.5], [1], [0]), [0, 1]), "streams"),
        (lambda b: b.append_batch(Step([0], [0], [0.5], [1], [0]), [-1]), "streams"),
        (lambda b: b.append_batch(Step([0], [0], [0.5], [1], [0]), [2**20]), "streams"),
        (lambda b: b.append_episode((0, 1), [0], [1], terminated=True), "could be either"),
        (lambda b: b.append_batch(Step([0], [0], [0.5], [1], [0]), [True]), "streams"),
        (
            lambda b: b.append_episode([0, 1], [0, 0], [1, 1], terminated=True),
            "obs: expected 3 entries",
        ),
        (lambda b: b.append_episode([0, 1, 2], [0], [1, 1], terminated=True), "action"),
        (lambda b: b.extend([step(0, 1), (1, 2)]), "Step"),
        (lambda b: setattr(b, "view", 3), "view"),
    ],
)
def test_bad_input_changes_nothing(call, match):
    for buffer in (n_step(3), n_step(3, [step(0, 1)])):
        before = snapshot(buffer)
        with pytest.raises(ValidationError, match=match):
            call(buffer)
        assert snapshot(buffer) == before
    assert lengths(filled(buffer, [step(1, 2)])) == [2, 1]


def test_extras_are_there_always_or_never():
    buffer = n_step(3, [step(0, 1)])
    with pytest.raises(ValidationError, match="extras: expected None"):
        buffer.append(step(1, 2)._replace(extras={"v": 1}))


def test_writing_back_a_flag_ends_the_episode():
    buffer = n_step(3, [step(k, k + 1) for k in range(4)])
    buffer.update([1, 2, 3], {"truncated": [True, False, True]})
    assert lengths(filled(buffer, [step(4, 5)])) == [2, 1, 2, 1, 1]


@pytest.mark.parametrize("view", [None, NStep(2, gamma=1), Sequences(12)])
def test_batches_are_the_callers_own(view):
    buffer = filled(
        EpisodeBuffer(9, view=view), [step(np.full(2, k), np.full(2, k + 1)) for k in range(5)]
    )
    data = read_all(buffer)
    arrays = [*data.steps[:6], data.mask] if isinstance(view, Sequences) else data[:5]
    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)
    assert len((buffer.get([]).steps if isinstance(view, Sequences) else buffer.get([])).obs) == 0


def test_end_episode_ends_that_stream_alone():
    buffer = n_step(2)
    buffer.append_batch(Step(*np.zeros((5, 3))))
    buffer.end_episode(1)
    buffer.append_batch(Step(*np.zeros((5, 3))))
    assert lengths(buffer) == [2, 1, 2, 1, 1, 1]


def test_streams_in_lockstep_still_notice_a_reset():
    buffer = n_step(2)
    for obs in ([0, 10], [1, 11], [2, 50]):
        buffer.append_batch(Step(obs, [0, 0], [1, 1], np.add(obs, 1), [False, False]))
    assert lengths(buffer) == [3, 2, 2, 1, 1, 1]


def test_append_episode_keeps_time_apart_from_a_list_of_agents():
    def pair(k):
        return [np.array([k]), np.array([-k])]

    buffer = n_step(2)
    buffer.append_episode(
        np.arange(3), [pair(1), pair(2)], (1, 1), terminated=True, extras=[pair(3), pair(4)]
    )
    assert_same(
        [(step.action, step.extras) for step in buffer], [(pair(1), pair(3)), (pair(2), pair(4))]
    )


def test_ragged_tensors_link_by_value():
    torch = pytest.importorskip("torch")
    buffer = n_step(3, spec={"obs": object})
    buffer.append_episode([torch.arange(k) for k in range(4)], [0] * 3, [1] * 3, terminated=True)
    assert lengths(buffer) == [3, 2, 1]


def test_restore_brings_back_an_assigned_view(tmp_path):
    saved = n_step(5, [step(0, 1)])
    saved.view = Sequences(2)
    for _ in range(2):
        saved.save(tmp_path / "b")
        saved = n_step(5)
        saved.restore(tmp_path / "b")
        assert saved.view == Sequences(2)
    other = n_step(4, [step(7, 8)])
    with pytest.raises(ValidationError, match="view"):
        other.restore(tmp_path / "b")
    assert other[0].obs == 7 and other.view.n == 4


def test_observations_of_different_dtypes_link_by_value():
    steps = [step(np.float32([k]), np.float64([k + 1])) for k in (0, 1, 5)]
    assert lengths(n_step(3, steps)) == [2, 1, 1]
    assert lengths(n_step(3, [step([0, 0], [-0.0, 1.0]), step([-0.0, 1.0], [2, 2])])) == [2, 1]
