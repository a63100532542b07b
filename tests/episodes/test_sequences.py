"""The options of `Sequences`: worked examples, errors, and how often each step is drawn."""

import pickle

import numpy as np
import pytest

from rlparts import (
    EpisodeBuffer,
    Hindsight,
    Inbox,
    Prioritized,
    Sequences,
    Step,
    Uniform,
    ValidationError,
    lambda_returns,
)
from tests.episodes.test_episodes import step
from tests.helpers import filled, snapshot
from tests.replay.test_sampling import assert_frequencies


def walk(start, stop, **last):
    """The steps from observation `start` to `stop`. The keywords go to the last one."""
    return [step(k, k + 1, **(last if k + 1 == stop else {})) for k in range(start, stop)]


def sequences(steps, length, capacity=9, sampler=None, **options):
    view = Sequences(length, **options)
    return filled(EpisodeBuffer(capacity, view=view, sampler=sampler, seed=0), steps)


def two_envs_in_turn(**options):
    buffer = sequences([], 2, **options)
    for first, second in zip(walk(0, 2), walk(10, 12), strict=True):
        buffer.append(first, 0)
        buffer.append(second, 1)
    return buffer


@pytest.mark.parametrize("sampler", [Uniform(replace=True), Prioritized()])
def test_without_padding_only_full_windows_are_drawn(sampler):
    steps = walk(0, 4, terminated=True) + walk(10, 14, terminated=True)
    buffer = sequences(steps, 3, capacity=6, sampler=sampler, pad=False)
    rows = buffer.sample_batch(100).data
    assert set(map(tuple, rows.steps.obs.tolist())) == {(10, 11, 12), (11, 12, 13)}
    assert rows.mask.all() and buffer.count_drawable() == 2
    assert buffer.get([2]).mask.tolist() == [[True, True, False]]


def test_a_window_follows_its_stream_through_a_reset():
    buffer = sequences(walk(0, 2, terminated=True) + walk(10, 12), 3, across_episodes=True)
    steps, mask = buffer.get([1])
    assert steps.obs.tolist() == [[1, 10, 11]] and mask.all()
    assert steps.terminated.tolist() == [[True, False, False]] and not steps.truncated.any()


def test_an_end_with_no_flag_reads_as_truncated_only_across_episodes():
    buffer = sequences(walk(0, 2) + walk(10, 11), 4, across_episodes=True)
    buffer.end_episode()
    buffer.append(step(11, 12))
    assert buffer.get([0]).steps.truncated.tolist() == [[False, True, True, False]]
    buffer.view = Sequences(4)
    assert not buffer.get(range(4)).steps.truncated.any()
    assert not any(stored.truncated for stored in buffer)


def test_whole_episodes_never_run_on_into_a_stream_of_the_callers():
    buffer = sequences([], 4, across_episodes=True)
    buffer.append_episode([1, 2], [0], [1], terminated=True)
    buffer.append_episode([5, 6], [0], [1], terminated=False)
    for stream in range(3):
        buffer.append(step(50, 51), stream)
    assert buffer.get([0]).steps.obs.tolist() == [[1, 5, 0, 0]]


def test_earlier_steps_are_masked_where_there_are_none():
    steps, mask = sequences(walk(0, 3), 2, before=1).get([0, 1])
    assert steps.obs.tolist() == [[0, 0, 1], [0, 1, 2]]
    assert steps.next_obs.tolist() == [[0, 1, 2], [1, 2, 3]]
    assert mask.tolist() == [[False, True, True], [True, True, True]]


def test_a_write_to_a_window_leaves_the_other_env_alone():
    buffer = two_envs_in_turn(step_ids=True)
    ids = buffer.sample_batch(4, seed=0).ids
    assert ids.tolist() == [[0, 2], [1, 3], [2, -1], [3, -1]]
    assert buffer.update(ids[:1], {"reward": [[7, 8]]}) == 2
    assert [stored.reward for stored in buffer] == [7, 1, 8, 1]


def test_what_lies_at_padding_is_neither_checked_nor_stored():
    buffer = two_envs_in_turn(sampler=Prioritized(1, epsilon=0))
    assert buffer.update([[3, -1]], {"reward": [[5, np.nan]]}) == 1
    assert buffer.update_priorities([[3, -1]], [[5, np.nan]]) == 1
    assert buffer.get([3]).steps.reward.dtype.kind == "i"
    assert buffer.get_priorities(range(4)).tolist() == [1, 1, 1, 5]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda b: b.update([0, -1], {"reward": [7, 8]}), "ids"),
        (lambda b: b.update([[0, -2]], {"reward": [[7, 8]]}), "ids"),
        (lambda b: b.update([[0, 4]], {"reward": [[7, 8]]}), "ids"),
        (lambda b: b.update([[[0, 2]]], {"reward": [[[7, 8]]]}), "ids"),
        (lambda b: b.update([[0, 2], [1, 3]], {"reward": [7, 8]}), "reward"),
        (lambda b: b.update([[0, 2], [1, 3]], {"reward": [5, 6, 7, 8]}), "reward"),
        (lambda b: b.update([[0, 2]], {"reward": [[7], [8]]}), "reward"),
        (lambda b: b.update([[0, 2]], {"reward": [[0.5, 8]], "truncated": [[1, 2]]}), "truncated"),
        (lambda b: b.update_priorities([0, -1], [7, 8]), "ids"),
        (lambda b: b.update_priorities([[0, 2], [1, 3]], [7, 8]), "errors"),
        (lambda b: b.update_priorities([[0, 2]], [[7, np.nan]]), "errors"),
        (lambda b: b.get([[0, -1]]), "ids"),
    ],
)
def test_a_bad_write_to_windows_changes_nothing(call, match):
    buffer = two_envs_in_turn(sampler=Prioritized())
    before = snapshot(buffer), buffer.stats()
    with pytest.raises(ValidationError, match=match):
        call(buffer)
    assert (snapshot(buffer), buffer.stats()) == before


def test_first_only_and_omit():
    steps = [s._replace(extras={"state": [k, k], "note": str(k)}) for k, s in enumerate(walk(0, 3))]
    options = {"before": 1, "first_only": ["extras.state"], "omit": "next_obs"}
    buffer = sequences(steps, 2, **options)
    rows = buffer.get([0, 2]).steps
    assert rows.next_obs is None and rows.extras["state"].tolist() == [[0, 0], [2, 2]]
    assert rows.extras["note"].tolist() == [[None, "0", "1"], ["1", "2", None]]
    assert [row.steps.next_obs for row in buffer.sample(3)] == [None] * 3


@pytest.mark.parametrize("option", ["first_only", "omit"])
def test_a_path_that_steps_do_not_have_is_named(option):
    buffer = sequences(walk(0, 3), 2, **{option: ["obs.pixles"]})
    before = snapshot(buffer), buffer.stats()
    with pytest.raises(ValidationError, match="pixles"):
        buffer.sample_batch(2)
    assert (snapshot(buffer), buffer.stats()) == before


@pytest.mark.parametrize(
    "options",
    [
        {"before": -1},
        {"before": 0.5},
        {"stride": 0},
        {"stride": None},
        {"pad": "no"},
        {"across_episodes": None},
        {"step_ids": "yes"},
        {"omit": ["obs"], "first_only": ["obs"]},
    ],
)
def test_options_are_checked(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        Sequences(3, **options)


@pytest.mark.parametrize(
    ("options", "sampler", "size", "match"),
    [
        ({"pad": False}, Uniform(), 3, "2 rows.*pad=False"),
        ({"stride": 2}, Uniform(), 3, "2 rows.*stride=2"),
        ({"pad": False, "length": 5}, Uniform(replace=True), 1, "pad=False"),
        ({"pad": False, "length": 5}, Prioritized(), 1, "pad=False"),
        ({"pad": False, "length": 5}, Prioritized(), 32, "pad=False"),
    ],
)
def test_too_few_steps_to_draw_is_an_error_that_says_why(options, sampler, size, match):
    buffer = sequences(walk(0, 4), sampler=sampler, **{"length": 3} | options)
    before = snapshot(buffer), buffer.stats()
    with pytest.raises(ValidationError, match=match):
        buffer.sample_batch(size)
    assert (snapshot(buffer), buffer.stats()) == before


def test_a_step_keeps_its_place_when_the_start_of_its_episode_is_dropped():
    buffer = sequences(walk(0, 11), 2, capacity=6, stride=3)
    assert buffer.sample_batch(2, seed=0).ids.tolist() == [6, 9]
    buffer.view = Sequences(2, stride=10**30)
    assert buffer.count_drawable() == 0 and list(buffer.epoch(4)) == []


def test_targets_from_a_window():
    buffer = sequences(walk(0, 3, terminated=True), 4)
    steps, mask = buffer.get([0])
    values, discounts = [[8, 16, np.nan, np.nan]], 0.5 * ~steps.terminated
    returns = lambda_returns(steps.reward, discounts, values, n=1, mask=mask)
    assert returns.tolist() == [[5, 9, 1, 0]]


def test_hindsight_keeps_an_action_cost_that_is_in_extras():
    def reward(achieved, desired, steps):
        return (achieved == desired) - 1.0 - steps.extras["cost"]

    obs, next_obs = ({"achieved_goal": k, "desired_goal": 9} for k in (3, 4))
    buffer = EpisodeBuffer(9, hindsight=Hindsight(reward, ratio=1))
    buffer.append(Step(obs, 0, -1.25, next_obs, False, extras={"cost": 0.25}))
    (row,) = buffer.sample(1)
    assert (row.reward, row.obs["desired_goal"]) == (-0.25, 4)


def long_run(view, sampler, lengths, capacity=40_000, envs=4):
    """A lap and a half of envs whose episodes have these lengths in turn, drawn from on the way.

    Gives the buffer and, by id, each step's place and how many steps of its episode are stored
    from it on.
    """
    times = 3 * capacity // 2 // envs
    places, left = np.zeros((2, times, envs), int)
    for env in range(envs):
        own = np.resize(np.roll(lengths, 37 * env), times)
        own = own[own.cumsum() - own < times]
        places[:, env] = (np.arange(own.sum()) - (own.cumsum() - own).repeat(own))[:times]
        left[:, env] = own.repeat(own)[:times] - places[:, env]
    ended, left = left == 1, np.minimum(left, np.arange(times, 0, -1)[:, None])
    buffer = EpisodeBuffer(capacity, view=view, sampler=sampler, seed=0)
    for rows in np.array_split(np.arange(times), 7):
        obs, zeros = places[rows].ravel(), np.zeros(len(rows) * envs)
        steps = Step(obs, zeros, zeros, obs + 1, ended[rows].ravel())
        buffer.append_batch(steps, np.tile(np.arange(envs), len(rows)))
        buffer.sample_batch(1)
    return buffer, places.ravel(), left.ravel()


# A view, the lengths of the episodes, and the most stored steps in 1,000 that can be drawn.
RARITIES = {
    "most are full": (Sequences(4, pad=False), [3, 40, 7, 100], 950),
    "full and strided": (Sequences(8, pad=False, stride=20, before=2), [5, 30, 90], 60),
    "few are full": (Sequences(10, pad=False), [9] * 110 + [10], 1),
    "starts of episodes": (Sequences(4, stride=10**9), [1000], 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 25])
@pytest.mark.parametrize("sampler", ["distinct", "replace", "prioritized"])
@pytest.mark.parametrize("case", RARITIES)
def test_draws_are_exact_over_the_steps_that_can_be_drawn(case, sampler, window):
    view, lengths, per_thousand = RARITIES[case]
    prioritized = Prioritized(0.7, 0.5, 0, window=window)
    sampler = prioritized if sampler == "prioritized" else Uniform(sampler == "replace", window)
    buffer, places, left = long_run(view, sampler, lengths)
    ids = np.array(buffer.stored_ids())
    can = (places[ids] % view.stride == 0) & (view.pad | (left[ids] >= view.length))
    assert buffer.count_drawable() == can.sum() <= per_thousand * len(ids) / 1000
    drawable = ids[can][-(window or 0) :]
    masses = np.ones(len(drawable))
    if sampler is prioritized:  # The steps that cannot be drawn have nearly all of the priority.
        buffer.update_priorities(ids, np.where(can, 1 + ids % 7, 1e9))
        masses = (1 + drawable % 7) ** 0.7
    batches = [buffer.sample_batch(size) for size in [1, 3] * 50 + [20] * 200]
    drawn = np.concatenate([batch.ids for batch in batches])
    assert np.isin(drawn, drawable).all()
    # Where there are many, steps are counted in groups: by age, and then by their priority.
    for groups in (np.arange(len(drawable)) * min(40, len(drawable)) // len(drawable), masses):
        groups = np.unique(groups, return_inverse=True)[1]
        if groups.any():
            counts = np.bincount(groups[drawable.searchsorted(drawn)], minlength=groups.max() + 1)
            assert_frequencies(counts, np.bincount(groups, masses) / masses.sum())
    weights = masses[drawable.searchsorted(batches[-1].ids)] ** -0.5
    assert batches[-1].weights == pytest.approx(weights / weights.max(), rel=1e-6)


def test_an_epoch_skips_windows_that_a_flag_has_cut_short():
    buffer = EpisodeBuffer(9, view=Sequences(3, pad=False))
    buffer.extend([Step(k, 0, 1, k + 1, False) for k in range(7)])
    batches = buffer.epoch(9)
    buffer.update([3], {"truncated": [True]})
    (batch,) = batches
    assert sorted(batch.ids) == [0, 1, 4] and batch.data.mask.all()


def counting(length, **options):
    """One open episode, whose observation and state are the timestep."""
    buffer, times = EpisodeBuffer(1000, **options), np.arange(length)
    steps = Step(times, times, times, times + 1, times < 0, extras={"state": times})
    buffer.append_batch(steps, streams=0)
    return buffer


def test_windows_that_can_grow_no_more_reach_every_final_reward():
    rng = np.random.default_rng(0)
    buffer = EpisodeBuffer(80_000, view=Sequences(80, stride=40, pad="ends"))
    for length in rng.integers(100, 400, 200):
        rewards = np.arange(length) == length - 1
        buffer.append_episode(np.arange(length + 1), np.zeros(length), rewards, terminated=True)
    buffer.extend(Step(k, 0, False, k + 1, False) for k in range(100))
    (((steps, mask), _, _),) = buffer.epoch(10_000)
    assert (mask.all(1) | steps.terminated.any(1)).all()
    assert np.count_nonzero((steps.reward.sum(1) == 1) & ~mask[:, 40:].any(1)) == 200


def test_a_window_is_finished_by_whatever_ends_its_episode():
    ends = [
        lambda buffer: buffer.end_episode(),
        lambda buffer: buffer.update([1], {"truncated": [True]}),
        lambda buffer: buffer.append(Step(9, 0, 0, 10, False, extras={"state": 0})),
    ]
    for end in ends:
        buffer = counting(2, view=Sequences(3, pad="ends"))
        with pytest.raises(ValidationError, match='pad="ends"'):
            buffer.sample(1)
        end(buffer)
        assert buffer.count_drawable() == 2


def test_padding_can_repeat_the_edge():
    buffer = EpisodeBuffer(9, view=Sequences(3, before=1, fill="edge"))
    buffer.append_episode([5, 6, 7], [0, 0], [0, 0], terminated=True)
    steps, mask = buffer.get([0])
    assert (steps.obs.tolist(), mask.tolist()) == ([[5, 5, 6, 6]], [[False, True, True, False]])


def test_a_path_is_read_at_its_times():
    at = {("extras", "state"): -40, "obs": range(-1, 1), "action": np.array([9, 0])}
    buffer = counting(85, view=Sequences(10, before=40, at=at))
    steps = pickle.loads(pickle.dumps(buffer)).get([80]).steps
    assert (steps.extras["state"].tolist(), steps.obs.tolist()) == ([40], [[79, 80]])
    assert steps.action.tolist() == [[0, 80]] and steps.reward.shape == (1, 50)
    assert {buffer.view: 1}[Sequences(10, before=40, at=at)] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"at": {"obs": 3}}, r"at\['obs'\]: expected -1 to 2"),
        ({"at": {"obs": [0, -2]}}, r"at\['obs'\]: expected -1 to 2"),
        ({"at": {"obs": 0.5}}, r"at\['obs'\]: expected whole"),
        ({"at": ["obs"]}, "at: "),
        ({"at": {"obs": 0}, "omit": "obs"}, "'obs' in two"),
        ({"at": {"obs": 0}, "first_only": "obs"}, "'obs' in two"),
        ({"pad": "end"}, "pad: expected one of 'ends'"),
        ({"fill": "wrap"}, "fill: "),
    ],
)
def test_bad_times_and_padding_are_refused_when_they_are_set(options, cause):
    with pytest.raises(ValidationError, match=cause):
        Sequences(3, before=1, **options)


@pytest.mark.parametrize(
    ("change", "streams", "cause"),
    [
        ({"terminated": np.zeros(6, bool)}, None, r"terminated: expected shape \(T, N\)"),
        ({"obs": np.zeros((2, 3))}, None, r"obs: expected the leading axes \(3, 2\)"),
        ({"action": [[0, 0], [0], [0, 0, 0]]}, None, "action: expected the leading axes"),
        ({"obs": [(np.ones(2), np.ones(2))] * 3}, None, "obs: .*tuple could be envs or parts"),
        ({}, [4, 4], "streams: expected a different one"),
        ({}, [4], "streams: expected shape"),
    ],
)
def test_a_bad_rollout_is_refused(change, streams, cause):
    buffer, zeros = EpisodeBuffer(9), np.zeros((3, 2))
    with pytest.raises(ValidationError, match=cause):
        buffer.append_rollout(Step(zeros, zeros, zeros, zeros, zeros)._replace(**change), streams)
    assert not len(buffer)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("through_a_writer", [False, True])
def test_a_rollout_links_each_env(library, through_a_writer):
    array, obs = pytest.importorskip(library).asarray, np.arange(8).reshape(4, 2)
    rollout = Step(*map(array, (obs, obs, obs, obs + 2, obs < 0)), extras=[["a", "b"]] * 4)
    buffer = EpisodeBuffer(9, view=Sequences(3))
    with Inbox(buffer) as inbox:
        (inbox.writer() if through_a_writer else buffer).append_rollout(rollout)
    steps = buffer.get([0, 3]).steps
    assert steps.obs.tolist() == [[0, 2, 4], [3, 5, 7]] and steps.extras[1].tolist() == ["b"] * 3


def test_a_flag_that_leaves_a_short_unflagged_episode_can_complete_a_run():
    buffer = EpisodeBuffer(1000, view=Sequences(2))
    for episode, length in enumerate([30, *[3] * 7, 1]):
        buffer.extend(Step(k, 0, 0, k + 1, False) for k in 100 * episode + np.arange(length))
    buffer.get([0])
    buffer.update([20], {"truncated": [True]})
    with pytest.raises(ValidationError, match="8 in a row"):
        buffer.get([0])
