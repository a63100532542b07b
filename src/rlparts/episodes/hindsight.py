"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from rlparts.episodes.step import ACHIEVED, DESIRED
from rlparts.episodes.window import Window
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

GoalFunction = Callable[[Array, Array], Any]


@attrs.frozen
class Hindsight:
    """Gives a share `ratio` of the drawn rows a goal that their episode achieved.

    Both functions take `[N, ...]` achieved and desired goals, and give one value a row.
    """

    reward_fn: GoalFunction = attrs.field(**checked(check_instance, "reward_fn", Callable))
    strategy: str = attrs.field(
        default="future",
        **checked(check_choice, "strategy", ("future", "final", "episode")),
    )
    ratio: float = attrs.field(default=0.8, **checked(check_number, "ratio", 0, 1))
    terminated_fn: GoalFunction | None = attrs.field(
        default=None,
        **checked(check_instance, "terminated_fn", Callable, optional=True),
    )

    def relabel(self, window: Window, rng: np.random.Generator) -> None:
        """Give all the steps of a chosen window one new goal, and the outcome under that goal."""
        storage, batch_size = window.storage, window.slots.shape[1]
        (rows,) = np.less(rng.random(batch_size), self.ratio).nonzero()
        achieved, desired = (storage.fields[f"next_{path}"] for path in (ACHIEVED, DESIRED))
        ids = storage.episodes.pick(window.slots[0, rows], self.strategy, rng.random(len(rows)))
        goals, rewards = achieved.take(storage.ring.slots(ids)), window.over_time("reward")
        # The dtypes of a batch must not depend on what was drawn.
        rewards = rewards if rewards.dtype.kind == "f" else rewards.astype(np.float64)
        window.goals, window.replaced["reward"] = (rows, goals), rewards
        if not len(rows):
            return
        slots, length = window.slots[:, rows].ravel(), len(window.slots)

        def under_new_goals(function: GoalFunction) -> Any:
            return function(achieved.take(slots), np.concatenate([goals] * length))

        new = as_array("reward_fn's result", under_new_goals(self.reward_fn))
        check_shape("reward_fn's result", new, (len(slots), *rewards.shape[2:]))
        rewards[:, rows] = new.reshape(length, len(rows), *new.shape[1:])
        if self.terminated_fn:
            name, before = "terminated_fn's result", (achieved.take(slots), desired.take(slots))
            at_old_goal = as_mask(name, self.terminated_fn(*before), slots.shape)
            at_new_goal = as_mask(name, under_new_goals(self.terminated_fn), slots.shape)
            terminated = window.replaced["terminated"] = window.over_time("terminated")
            # An end that the old goal did not cause, such as a fall, is still an end.
            failed = np.logical_and(terminated[:, rows].ravel(), ~at_old_goal)
            terminated[:, rows] = (failed | at_new_goal).reshape(length, len(rows))
            window.stop_at_termination()
