"""From the arguments that Stable-Baselines3 gives a buffer to those of an `EpisodeBuffer`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import preprocessing
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlparts import Frames, Uniform
from rlparts.integrations.sb3.caller import check_agreement, comes_from_a_file
from rlparts.integrations.sb3.view import NStepParts
from rlparts.nest import join, leaves
from rlparts.validation import check_count, check_instance, invalid

Space = spaces.Space[Any]


def parts_of(space: Space) -> Mapping[str | None, Space]:
    """The parts of a Dict space by key, or any other space under None."""
    parts: Any = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    return parts  # type: ignore[no-any-return]


def check_subclass(name: str, kind: object, base: type[Any]) -> None:
    """Accept `base` or a class derived from it."""
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise invalid(name, f"{base.__name__} or a subclass of it", repr(kind))


class Seeding(NamedTuple):
    """What a buffer's draws follow from. Pickles name this class.

    Attributes:
        own: Whether the buffer was given a seed of its own, and does not follow the model's.
        seed: Never read. Pickles of version 0.2 pass it.
    """

    own: bool
    seed: int | None = None


def global_seed() -> int:
    """A seed from NumPy's global generator, which is the one that a model's `seed` sets."""
    return int(np.random.randint(2**62, dtype=np.int64))


def view_for(
    n_steps: int | None, gamma: float | None, model: OffPolicyAlgorithm | None
) -> NStepParts | None:
    """Fill in the model's `n_steps` and `gamma`. One step with no gamma needs no view."""
    n_steps = check_count("n_steps", getattr(model, "n_steps", 1) if n_steps is None else n_steps)
    view = None
    if gamma is not None or n_steps > 1:
        view = NStepParts(n_steps, model.gamma if model and gamma is None else gamma)  # type: ignore[arg-type]
    if model and model.replay_buffer is None:  # A second buffer, as for demonstrations, may differ.
        check_agreement(model, view)
    return view


def buffer_options(
    given: Mapping[str, Any],
    observation_space: Space,
    action_dtype: Any,
    model: OffPolicyAlgorithm | None,
) -> dict[str, Any]:
    """Check the keywords for the `EpisodeBuffer`, and add the stock buffer's defaults."""
    options = {name: value for name, value in given.items() if value is not None}
    frames = options.get("frames", ())
    for stack in frames if isinstance(frames, (list, tuple)) else [frames]:
        _check_frames(stack, observation_space)
    # A saved model's directory may have been another machine's, or another job's.
    saved = model and "scratch_dir" in options and comes_from_a_file(model, "replay_buffer_kwargs")
    if saved and not os.path.isdir(os.path.expanduser(options["scratch_dir"])):
        del options["scratch_dir"]
    if "seed" not in options:
        options["seed"] = global_seed()
    options.setdefault("sampler", Uniform(replace=True))
    options["spec"] = _spec(options.get("spec", {}), observation_space, action_dtype)
    return dict(dict.fromkeys(given) | options)


def _spec(given: Mapping[Any, Any], observation_space: Space, action_dtype: Any) -> dict[str, Any]:
    """Pin the stock buffer's dtypes, wherever `given` does not say how a field is kept."""
    check_instance("spec", given, Mapping)
    own = leaves(given, lambda _, part: dict if isinstance(part, Mapping) else None)
    pins = {"action": action_dtype, "reward": np.dtype(np.float32)}
    for key, part in parts_of(observation_space).items():
        pins["obs" if key is None else join("obs", key)] = part.dtype
    taken = tuple(f"{path.removeprefix('next_')}." for path in own)
    return {path: pin for path, pin in pins.items() if not f"{path}.".startswith(taken)} | own


def _check_frames(frames: Frames, space: Space) -> None:
    """A wrong axis would store the right values, in many times the memory."""
    key, parts = check_instance("frames", frames, Frames).key, parts_of(space)
    if key not in parts:
        raise invalid("frames", f"a key among {list(parts)}", repr(key))
    if frames.stack > 1 and preprocessing.is_image_space(parts[key]):
        shape: Any = parts[key].shape
        channels, axis = min(shape), frames.axis or 0
        if (
            shape[axis % 3] > channels
            and shape.count(channels) == 1
            and not channels % frames.stack
        ):
            expected = f"axis={np.argmin(shape)}, as images arrive in shape {shape}"
            remedy = "Stable-Baselines3 moves an image's channels to the front."
            raise invalid("frames", expected, f"axis={axis}", remedy)
