"""The transition that an `EpisodeBuffer` holds, and what its fields must be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlparts.replay.fields import Field
from rlparts.replay.spec import Spec
from rlparts.validation import describe, invalid

FLAGS = ("terminated", "truncated")
ACHIEVED, DESIRED = "obs.achieved_goal", "obs.desired_goal"


class Step(NamedTuple):
    """One call of `env.step`. Observations, actions and `extras` can be nested freely."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any = False
    extras: Any = None


def check_step(name: str, value: Any) -> Step:
    if not isinstance(value, Step):
        raise invalid(name, "a Step", describe(value))
    return value if type(value) is Step else Step(*value)


def in_observation(path: str) -> bool:
    return path.partition(".")[0] in ("obs", "next_obs")


def step_spec(spec: Spec) -> Spec:
    """Pin the flags, and pin both observations alike: rounding only one would end every episode."""
    pins: Spec = dict.fromkeys(FLAGS, np.dtype(bool)) | spec
    for path in filter(in_observation, spec):
        twin = f"next_{path}" if path.startswith("obs") else path.removeprefix("next_")
        if pins.setdefault(twin, spec[path]) != spec[path]:
            raise invalid("spec", f"one dtype for {path} and {twin}", f"{spec[path]}, {spec[twin]}")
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
