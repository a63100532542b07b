import numpy as np
import pytest

from rlparts import EpisodeBuffer, Hindsight, NStep, Step, Uniform, ValidationError
from tests.helpers import filled, snapshot
from tests.replay.test_sampling import assert_frequencies


def reward(achieved, desired):
    return np.where(achieved == desired, 0.5, -1)


def walk(start, stop, goal=99, ended=False):
    def obs(k):
        return {"achieved_goal": k, "desired_goal": goal}

    return [Step(obs(k), 0, -1, obs(k + 1), ended and k + 1 == stop) for k in range(start, stop)]


def hindsight(steps, strategy="future", ratio=1, terminated_fn=None, capacity=9, view=None):
    options = {"hindsight": Hindsight(reward, strategy, ratio, terminated_fn), "view": view}
    return filled(EpisodeBuffer(capacity, seed=0, sampler=Uniform(replace=True), **options), steps)


def test_final_takes_the_last_achieved_goal():
    rows = hindsight(walk(3, 5), "final").sample(20)
    assert {(row.obs["desired_goal"], row.next_obs["desired_goal"]) for row in rows} == {(5, 5)}
    assert {(row.obs["achieved_goal"], row.reward) for row in rows} == {(3, -1), (4, 0.5)}


def test_reaching_the_new_goal_ends_the_task_and_the_window():
    (row,) = hindsight(walk(3, 4), terminated_fn=np.equal).sample(1)
    assert (row.reward, row.terminated) == (0.5, True)
    rows = hindsight(walk(3, 6), terminated_fn=np.equal, view=NStep(3, gamma=0.5)).sample(200)
    first = {
        (r.next_obs["achieved_goal"], r.reward, r.discount)
        for r in rows
        if r.obs["achieved_goal"] == 3
    }
    assert first == {(4, 0.5, 0), (5, -0.75, 0), (6, -1.375, 0)}


@pytest.mark.parametrize(("old_goal", "still_ends"), [(5, False), (99, True)])
def test_only_an_end_that_the_old_goal_caused_is_undone(old_goal, still_ends):
    rows = hindsight(walk(3, 5, old_goal, ended=True), "episode", terminated_fn=np.equal).sample(99)
    ends = {r.terminated for r in rows if (r.obs["achieved_goal"], r.obs["desired_goal"]) == (4, 4)}
    assert ends == {still_ends}


@pytest.mark.parametrize(("strategy", "lowest"), [("future", 98), ("episode", 95)])
def test_goals_are_uniform_over_the_stored_steps(strategy, lowest):
    buffer = hindsight([], strategy, ratio=0.8, capacity=6)
    for one in walk(0, 100, goal=0):
        buffer.append(one)
        buffer.sample(1)
    obs = buffer.sample_batch(30_000).data.obs
    counts = np.bincount(obs["desired_goal"][obs["achieved_goal"] == 97])
    assert np.flatnonzero(counts).tolist() == [0, *range(lowest, 101)]
    assert_frequencies(counts[counts > 0], [0.2] + [0.8 / (101 - lowest)] * (101 - lowest))
    assert len(buffer._contents_._relabeler._episodes[0]) < 20  # Evicted ids do not pile up.


def test_get_gives_the_stored_goals():
    assert hindsight(walk(3, 5)).get([0, 1]).obs["desired_goal"].tolist() == [99, 99]


@pytest.mark.parametrize(
    "options",
    [
        {"reward_fn": lambda a, d: 0.0},
        {"reward_fn": lambda a, d: reward(a, d)[:, None]},
        {"reward_fn": reward, "terminated_fn": reward},
    ],
)
def test_functions_that_give_the_wrong_thing_change_nothing(options):
    buffer = filled(EpisodeBuffer(9, hindsight=Hindsight(ratio=1, **options)), walk(0, 3))
    before = snapshot(buffer)
    with pytest.raises(ValidationError, match="_fn's result"):
        buffer.sample(2)
    assert snapshot(buffer) == before


def test_observations_need_both_goals():
    for obs in ({"achieved_goal": 1}, {"achieved_goal": 1, "desired_goal": [1, 2]}):
        with pytest.raises(ValidationError, match=r"obs\.desired_goal"):
            hindsight([Step(obs, 0, 0, obs, False)])
    with pytest.raises(ValidationError, match="strategy"):
        Hindsight(reward, "next")


def test_dtypes_do_not_depend_on_the_draw():
    buffer = hindsight(walk(3, 5, goal=np.int8(9)), ratio=0.5)
    batches = [buffer.sample_batch(1).data for _ in range(20)]
    assert len({(data.reward.dtype, data.obs["desired_goal"].dtype) for data in batches}) == 1


def test_a_flag_written_back_splits_the_episode_for_goals_too():
    buffer = hindsight(walk(3, 6), "final")
    buffer.sample(1)
    buffer.update([0], {"truncated": [True]})
    goals = {(row.obs["achieved_goal"], row.obs["desired_goal"]) for row in buffer.sample(50)}
    assert goals == {(3, 4), (4, 6), (5, 6)}
