"""Turning the arguments of `append_episode` into steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlparts.episodes.step import Step
from rlparts.nest import Node
from rlparts.replay.fields import as_rows, count_rows
from rlparts.replay.storage import Storage
from rlparts.validation import check_flag, invalid


def steps_of_episode(
    storage: Storage, observations: Any, actions: Any, rewards: Any, terminated: bool, extras: Any
) -> Step | list[Step]:
    """Give a batch of steps or, if an argument is a list with one entry a step, a list of them."""
    length, terminated = count_rows("rewards", rewards), check_flag("terminated", terminated)
    rewards = list(rewards) if isinstance(rewards, tuple) else rewards
    last = np.arange(length) == length - 1
    obs, next_obs = (_entries(storage, "obs", observations, length + 1, s) for s in np.s_[:-1, 1:])
    actions = _entries(storage, "action", actions, length)
    extras = extras if extras is None else _entries(storage, "extras", extras, length)
    steps = Step(
        obs, actions, rewards, next_obs, last & terminated, last & (not terminated), extras
    )
    if list not in (type(obs), type(actions), type(extras)):
        return steps
    columns = [
        part if type(part) is list else storage.split(part, name) or [part] * length
        for name, part in steps._asdict().items()
    ]
    return list(map(Step, *columns))


def _entries(storage: Storage, path: str, value: Any, count: int, part: slice = slice(None)) -> Any:
    """Check that an argument has `count` entries, and slice them."""
    if type(value) is tuple and len(value) == count and not storage.is_container(path):
        got = f"a tuple of {count}, which could be either"
        raise invalid(path, "one entry a step, or one array a field", got, "Pass a list.")

    def sliced(leaf_path: str, leaf: Any) -> Any:
        if len(rows := as_rows(leaf_path, leaf)) != count:
            remedy = "Give T + 1 observations, and T of the rest, for T rewards."
            raise invalid(path, f"{count} entries", str(len(rows)), remedy)
        return rows[part]

    node = Node(path) if isinstance(value, list) else storage.structure(value, True, path)
    return node.map(sliced, value)
