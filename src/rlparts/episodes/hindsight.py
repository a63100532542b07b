"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import array
import functools
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.random import Generator

from rlparts.episodes.links import NO_STEP, Links
from rlparts.episodes.step import ACHIEVED, DESIRED
from rlparts.episodes.views import View
from rlparts.replay.storage.layout import Layout
from rlparts.subclassing import has_parameter
from rlparts.validation import (
    Array,
    as_array,
    as_mask,
    check_choice,
    check_instance,
    check_number,
    check_shape,
    checked,
)

GoalFunction = Callable[..., Any]

_GOALS = DESIRED, f"next_{DESIRED}"


@attrs.frozen
class Hindsight:
    """Gives some of the drawn rows a goal that their episode achieved, and the outcome under it.

    Observations need the fields `achieved_goal` and `desired_goal`. Storage never changes. Rewards
    that were stored as integers are drawn as float64.

    Args:
        reward_fn: `reward_fn(achieved, desired)` takes `[N, ...]` goals and gives `[N]` rewards.
            If it has a parameter named `steps`, it also gets those N steps with their new goals.
        strategy: The goal comes from this or a later step (`"future"`), from the episode's last
            (`"final"`), or from any of its stored steps (`"episode"`).
        ratio: The share of rows that get a new goal.
        terminated_fn: Like `reward_fn`, for a task that ends at its goal: gives `[N]` flags.
    """

    reward_fn: GoalFunction = attrs.field(**checked(check_instance, "reward_fn", Callable))
    strategy: str = attrs.field(
        default="future", **checked(check_choice, "strategy", ("future", "final", "episode"))
    )
    ratio: float = attrs.field(default=0.8, **checked(check_number, "ratio", 0, 1))
    terminated_fn: GoalFunction | None = attrs.field(
        default=None, **checked(check_instance, "terminated_fn", Callable, optional=True)
    )


class Relabeler:
    """Applies a `Hindsight` to the windows of one buffer.

    It lists the ids of each episode's steps, to reach any of them in constant time. The lists are
    derived from the links when they are read, so `append` and checkpoints know nothing of them.
    """

    def __init__(self, hindsight: Hindsight, links: Links) -> None:
        self._hindsight, self._links = hindsight, links
        # By slot, an `array` of its episode's ids. Dropped ones may have been cut from the front.
        self._episodes = np.empty(links.ring.capacity, object)
        self._seen = 0

    def catch_up(self) -> None:
        """Take in the steps that were linked since the last call."""
        links, ring, episodes = self._links, self._links.ring, self._episodes
        for id_ in range(max(self._seen, ring.first_id), ring.next_id):
            slot, id_before = id_ % ring.capacity, links.id_before(id_)
            before = id_before % ring.capacity
            if id_before == NO_STEP or links.next_in_episode.item(before) != slot:
                episodes[slot] = array.array("q", [id_])
                continue
            episodes[slot] = ids = episodes[before]
            ids.append(id_)
            if ids[len(ids) // 2] < ring.first_id:  # One that never ends must not grow for ever.
                del ids[: len(ids) // 2]
        self._seen = ring.next_id

    def cut(self, cuts: Array) -> None:
        """Make what follows each of these ids an episode of its own."""
        capacity = self._links.ring.capacity
        for cut in sorted(cuts[cuts < self._seen].tolist(), reverse=True):
            ids = self._episodes[cut % capacity]
            at = bisect_right(ids, cut)
            tail = ids[at:]
            del ids[at:]
            for id_ in tail:
                self._episodes[id_ % capacity] = tail

    def relabel(
        self, layout: Layout, slots: Array, view: View, rng: Generator
    ) -> tuple[Array, dict[str, Array]]:
        """In each chosen window, give the drawn step's episode one new goal.

        Returns:
            The windows' slots, which may end sooner, and their new `[B, T, ...]` values by path.
        """
        hindsight, (batch_size, length) = self._hindsight, slots.shape
        drawn, flat = slots[:, view.before], slots.ravel()
        (rows,) = np.less(rng.random(batch_size), hindsight.ratio).nonzero()
        sources = self._choose_steps(drawn[rows], rng.random(len(rows)))
        goals = layout.cells[f"next_{ACHIEVED}"].take(sources % layout.ring.capacity)
        changed = rows  # Indices into `flat`, each with its goal.
        if length > 1:
            changed = (rows[:, None] * length + np.arange(length)).ravel()
            goals = goals.repeat(length, 0)
        if view.across_episodes:
            episodes = self._episodes[flat[changed]], self._episodes[drawn[rows].repeat(length)]
            own = np.fromiter(map(operator.is_, *episodes), bool, len(changed))
            changed, goals = changed[own], goals[own]
        values = _under_new_goals(hindsight, layout, flat, changed, goals)
        values = {path: v.reshape(*slots.shape, *v.shape[1:]) for path, v in values.items()}
        if "terminated" not in values or length == 1:
            return slots, values
        # A step in the middle of an episode may have become terminal, and the window stops there.
        stops = np.logical_and(values["terminated"], ~self._links.is_last(slots))
        kept = np.arange(batch_size)[:, None], _times_between(stops, view.before)
        return slots[kept], {path: v[kept] for path, v in values.items()}

    def _choose_steps(self, slots: Array, uniforms: Array) -> Array:
        """Return the id of a stored step in the episode of each slot, by a number in [0, 1)."""
        episodes, links = self._episodes.take(slots).tolist(), self._links
        choices: Any = 1  # How many of each episode's last steps there are to choose from.
        if self._hindsight.strategy == "future":
            lasts = np.fromiter(map(operator.itemgetter(-1), episodes), np.int64, len(slots))
            choices = (
                links.timesteps.take(links.ring.slots(lasts)) - links.timesteps.take(slots) + 1
            )
        elif self._hindsight.strategy == "episode":
            oldest = links.ring.first_id
            choices = [len(ids) - bisect_left(ids, oldest) for ids in episodes]
        from_the_end = (-1 - (uniforms * choices).astype(np.int64)).tolist()
        return np.fromiter(map(operator.getitem, episodes, from_the_end), np.int64, len(slots))


def _times_between(stops: Array, before: int) -> Array:
    """Clip each window's times to the run around time `before` that its `[B, T]` stops leave."""
    times = np.arange(stops.shape[1])
    stops[:, -1] = True
    first = np.where(stops[:, :before], times[:before] + 1, 0).max(1, initial=0, keepdims=True)
    last = before + stops[:, before:].argmax(1)[:, None]
    clipped: Array = np.minimum(np.maximum(times, first), last)
    return clipped


def _under_new_goals(
    hindsight: Hindsight, layout: Layout, slots: Array, changed: Array, goals: Array
) -> dict[str, Array]:
    """Return the fields that depend on the goal, for steps of which those at `changed` get one."""
    values = {path: layout.cells[path].take(slots) for path in ("reward", *_GOALS)}
    if values["reward"].dtype.kind != "f":  # A batch's dtypes must not depend on what was drawn.
        values["reward"] = values["reward"].astype(np.float64)
    for path in _GOALS:
        dtype = np.promote_types(values[path].dtype, goals.dtype)
        values[path] = values[path].astype(dtype, copy=False)
        values[path][changed] = goals
    if not len(changed):
        return values
    ask = functools.partial(_ask, layout, slots[changed])
    name, shape = "reward_fn's result", (len(changed), *values["reward"].shape[1:])
    rewards = as_array(name, ask(hindsight.reward_fn, goals))
    values["reward"][changed] = check_shape(name, rewards, shape)
    if hindsight.terminated_fn:
        name = "terminated_fn's result"
        at_old_goal = as_mask(name, ask(hindsight.terminated_fn, None), changed.shape)
        at_new_goal = as_mask(name, ask(hindsight.terminated_fn, goals), changed.shape)
        terminated = values["terminated"] = layout.cells["terminated"].take(slots)
        # An end that the old goal did not cause, such as a fall, is still an end.
        terminated[changed] = np.logical_and(terminated[changed], ~at_old_goal) | at_new_goal
    return values


def _ask(layout: Layout, slots: Array, function: GoalFunction, goals: Array | None) -> Any:
    """Call a user's function on these steps, under new goals or, with None, their own."""

    def read(path: str) -> Array:
        if goals is not None and path in _GOALS:
            return goals.copy()
        return layout.cells[path].take(slots)

    extra = {"steps": layout.nodes[""].build(read)} if has_parameter(function, "steps") else {}
    return function(read(f"next_{ACHIEVED}"), read(f"next_{DESIRED}"), **extra)
