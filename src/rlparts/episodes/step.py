"""The transition that an `EpisodeBuffer` holds, and what its fields must be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlparts.replay.columns import Column
from rlparts.replay.fields import Field
from rlparts.replay.spec import Spec, describe_entry
from rlparts.validation import describe, invalid

FLAGS = ("terminated", "truncated")
ACHIEVED, DESIRED = "obs.achieved_goal", "obs.desired_goal"


class Step(NamedTuple):
    """One call of `env.step`. Observations, actions and `extras` can be nested freely.

    Attributes:
        obs: What the agent saw.
        action: What it did.
        reward: A number, or an array of them.
        next_obs: What it saw next. At an episode's end, that is the final observation.
        terminated: Whether the episode ended for good, so that nothing is bootstrapped.
        truncated: Whether it was cut short, as by a time limit.
        extras: Anything else, such as a search policy. Give it in every step or in none.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any = False
    extras: Any = None


def check_step(name: str, value: Any) -> Step:
    """Accept a `Step`, or an instance of a subclass as a plain one."""
    if not isinstance(value, Step):
        raise invalid(name, "a Step", describe(value))
    return value if type(value) is Step else Step(*value)


def in_observation(path: str) -> bool:
    return path.partition(".")[0] in ("obs", "next_obs")


def step_spec(spec: Spec) -> Spec:
    """Pin the flags, and pin both observations alike: rounding only one would end every episode."""
    pins: Spec = dict.fromkeys(FLAGS, np.dtype(bool)) | spec
    for path in ("", *FLAGS):
        if isinstance(spec.get(path), Column):
            raise invalid("spec", "a dtype for the flags", f"a column at {path!r}")
    for path in filter(in_observation, spec):
        twin = f"next_{path}" if path.startswith("obs") else path.removeprefix("next_")
        if describe_entry(pins.setdefault(twin, spec[path])) != describe_entry(spec[path]):
            expected = f"one dtype or column for {path} and {twin}"
            raise invalid("spec", expected, f"{spec[path]}, {spec[twin]}")
    return pins


def check_fields(fields: Mapping[str, Field], needed: Iterable[str]) -> None:
    """Check the fields of a first step. Those in `needed` must be there, and be numbers."""
    shapes = {path: "object" if f.dtype.hasobject else f.shape for path, f in fields.items()}
    for path in filter(in_observation, shapes):
        own = path.removeprefix("next_")
        if shapes.get(own) != shapes.get(f"next_{own}"):
            expected = f"the shape of {own}, {shapes.get(own, 'which is missing')}"
            raise invalid(f"next_{own}", expected, str(shapes.get(f"next_{own}", "no such field")))
    for path in ("reward", *FLAGS, *needed):
        if shapes.get(path, "object") == "object":
            raise invalid(path, "a number or an array", f"a step with the fields {shapes}")
    for path in FLAGS:
        if shapes[path]:
            raise invalid(path, "one flag a step", f"shape {shapes[path]}")
    if DESIRED in needed and shapes[DESIRED] != shapes[ACHIEVED]:
        raise invalid(DESIRED, f"the shape of {ACHIEVED}, {shapes[ACHIEVED]}", str(shapes[DESIRED]))
