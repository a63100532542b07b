"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.episode_index import EpisodeIndex
from rlparts.episodes.links import Links
from rlparts.episodes.step import ACHIEVED, DESIRED
from rlparts.episodes.window import Trail
from rlparts.replay.layout import Layout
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

    Observations need the fields `achieved_goal` and `desired_goal`. Storage never changes.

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


def relabel(
    hindsight: Hindsight,
    layout: Layout,
    links: Links,
    index: EpisodeIndex,
    trail: Trail,
    across_episodes: bool,
    rng: np.random.Generator,
) -> Trail:
    """Give the drawn step's episode, in each chosen window, one new goal."""
    (batch_size, length), slots = trail.slots.shape, trail.slots.ravel()
    drawn = trail.slots[:, trail.before]
    (rows,) = np.less(rng.random(batch_size), hindsight.ratio).nonzero()
    sources = index.pick(drawn[rows], hindsight.strategy, rng.random(len(rows)))
    goals = layout.cells[f"next_{ACHIEVED}"].take(sources % links.ring.capacity)
    changed = rows  # Places in `slots`, each with its goal.
    if length > 1:
        changed, goals = (
            (rows[:, None] * length + np.arange(length)).ravel(),
            goals.repeat(length, 0),
        )
    if across_episodes:
        own = index.in_one_episode(slots[changed], drawn[rows].repeat(length))
        changed, goals = changed[own], goals[own]

    # The dtypes of a batch must not depend on what was drawn.
    tables = {path: layout.cells[path].take(slots) for path in ("reward", *_GOALS)}
    if tables["reward"].dtype.kind != "f":
        tables["reward"] = tables["reward"].astype(np.float64)
    for path in _GOALS:
        tables[path] = tables[path].astype(
            np.promote_types(tables[path].dtype, goals.dtype), copy=False
        )
        tables[path][changed] = goals
    ask = functools.partial(_ask, layout, slots[changed])
    if len(changed):
        name, shape = "reward_fn's result", (len(changed), *tables["reward"].shape[1:])
        rewards = as_array(name, ask(hindsight.reward_fn, goals))
        tables["reward"][changed] = check_shape(name, rewards, shape)
    if len(changed) and hindsight.terminated_fn:
        at_old_goal, at_new_goal = (
            as_mask("terminated_fn's result", ask(hindsight.terminated_fn, new), changed.shape)
            for new in (None, goals)
        )
        terminated = tables["terminated"] = layout.cells["terminated"].take(slots)
        # An end that the old goal did not cause, such as a fall, is still an end.
        terminated[changed] = np.logical_and(terminated[changed], ~at_old_goal) | at_new_goal
    shaped = {path: t.reshape(batch_size, length, *t.shape[1:]) for path, t in tables.items()}
    trail = Trail(trail.slots, trail.before, shaped)
    return _stopped_at_new_ends(trail, links) if "terminated" in shaped and length > 1 else trail


def _ask(layout: Layout, slots: Array, function: GoalFunction, goals: Array | None) -> Any:
    """Call a user's function on these steps, under new goals or, with None, their own."""

    def read(path: str) -> Array:
        return (
            goals.copy() if goals is not None and path in _GOALS else layout.cells[path].take(slots)
        )

    extra = {"steps": layout.node("").build(read)} if _takes_steps(function) else {}
    return function(read(f"next_{ACHIEVED}"), read(f"next_{DESIRED}"), **extra)


def _takes_steps(function: GoalFunction) -> bool:
    if inspect.isfunction(function) and not hasattr(function, "__wrapped__"):
        code = function.__code__  # `signature` would take a fifth of a whole draw.
        return "steps" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    try:
        return (
            not isinstance(function, np.ufunc) and "steps" in inspect.signature(function).parameters
        )
    except ValueError:
        return False


def _stopped_at_new_ends(trail: Trail, links: Links) -> Trail:
    """Cut each window where a step in the middle of an episode has become terminal."""
    slots, before = trail.slots, trail.before
    stops = np.logical_and(trail.replaced["terminated"], links.next_in_episode.take(slots) != slots)
    stops[:, -1] = True
    times = np.arange(slots.shape[1])
    first = (stops[:, :before] * (times[:before] + 1)).max(1, initial=0, keepdims=True)
    last = before + stops[:, before:].argmax(1)[:, None]
    kept = np.arange(len(slots))[:, None], np.minimum(np.maximum(times, first), last)
    return Trail(slots[kept], before, {path: t[kept] for path, t in trail.replaced.items()})
