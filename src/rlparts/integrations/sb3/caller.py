"""Finding the model that calls a buffer. It passes on neither its gamma nor its resets."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlparts.integrations.sb3.view import NStepParts
from rlparts.validation import invalid


def _frames_named(name: str) -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return (frame for frame in frames if frame.f_code.co_name == name)


def model_in(method: str) -> OffPolicyAlgorithm | None:
    """The model whose method of this name is under way, whichever class defines that method."""
    for frame in _frames_named(method):
        if isinstance(model := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return model
    return None


def model_that_adds(frame: FrameType | None) -> OffPolicyAlgorithm | None:
    """The model that called `add`, given the frame of that call. It is quick enough for each."""
    while frame and frame.f_code.co_name == "add":
        frame = frame.f_back
    if frame and frame.f_code.co_name == "_store_transition":
        model = frame.f_locals.get("self")
        return model if isinstance(model, OffPolicyAlgorithm) else None
    return None


def comes_from_a_file(model: OffPolicyAlgorithm, setting: str) -> bool:
    """Whether `load` is building this model, and its caller did not replace this setting."""
    for frame in _frames_named("load"):
        names = frame.f_locals
        if names.get("model") is model:
            return setting not in {*names.get("kwargs", ()), *(names.get("custom_objects") or ())}
    return False


def check_agreement(model: OffPolicyAlgorithm, view: NStepParts | None) -> None:
    """The buffer's returns and discounts would override the model's settings without a word."""
    n_steps, remedy = view.n if view else 1, "Give the buffer and the model the same value."
    if model.n_steps not in (1, n_steps):
        raise invalid("n_steps", f"the model's {model.n_steps}", str(n_steps), remedy)
    if view and view.gamma != model.gamma:
        raise invalid("gamma", f"the model's {model.gamma}", str(view.gamma), remedy)
    if model.optimize_memory_usage:  # With it, a second `learn` writes into the stock arrays.
        remedy = "Pass `frames` in replay_buffer_kwargs: Frames(1) stores each observation once."
        raise invalid("optimize_memory_usage", "False", "True", remedy)
