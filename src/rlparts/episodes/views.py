"""Views say what a row of a batch holds: a step, an n-step return, a sequence, or your own."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import numpy as np

from rlparts.episodes.step import Step
from rlparts.episodes.window import FILLS, Window, columns_at
from rlparts.nest import defaults_of, join
from rlparts.saving.state import family_tree
from rlparts.subclassing import settings_of
from rlparts.validation import (
    Array,
    State,
    as_array,
    check_choice,
    check_count,
    check_flag,
    check_instance,
    check_number,
    checked,
    invalid,
)

MAX_LENGTH = 2**16
Pad: TypeAlias = bool | Literal["ends"]
SavedView: TypeAlias = State | None  # A class name and its settings.


class NStepRow(NamedTuple):
    """What `NStep` gives. The target is `reward + discount * V(next_obs)`.

    Attributes:
        obs, action, extras: Those of the drawn step.
        reward: float32, the discounted sum over the k steps that there are.
        next_obs: The observation after those k steps.
        discount: float32, `gamma ** k`, or 0 if the episode terminated.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any
    extras: Any


class SequenceRow(NamedTuple):
    """What `Sequences` gives.

    Attributes:
        steps: A `Step` of `[B, T, ...]` arrays, which are padding where `mask` is false.
        mask: `[B, T]`, true for the steps that are really there.
    """

    steps: Step
    mask: Any


class View:
    """Says what a row of an `EpisodeBuffer`'s batch holds. Set `length`, and override `read`.

    This base gives the drawn step itself. The attributes can be set on the class or the instance.

    Attributes:
        length: The most steps in a window from the drawn one on. None reaches the episode's end.
        before: How many earlier steps come first. T is `before + length`.
        pad: If false, only steps with all `length` steps stored are drawn. With "ends", so are
            those whose window stops at the end of its episode.
        stride: Only steps whose timestep in their episode is a multiple of this are drawn.
        across_episodes: Whether a window follows its stream through resets.
        step_ids: Whether `Batch.ids` is `[B, T]`, with -1 at padding.
    """

    length: int | None = 1
    before: int = 0
    pad: Pad = True
    stride: int = 1
    across_episodes: bool = False
    step_ids: bool = False

    def read(self, window: Window) -> Any:
        """Make `Batch.data` from B windows.

        Returns:
            Any nest of `[B, ...]` arrays. `sample` cuts it into rows along that first axis.
        """
        return window.first()

    def settings(self) -> State:
        """Return the constructor's arguments, as plain data, by which a checkpoint knows this view.

        By default, those are the attributes that are named as the constructor's parameters.
        """
        return settings_of(self)


def _check_pad(name: str, pad: Any) -> Any:
    return check_choice(name, pad, ["ends"]) if isinstance(pad, str) else check_flag(name, pad)


def check_view(view: View) -> View:
    """Accept a view whose attributes make sense."""
    check_instance("view", view, View)
    _check_pad("view.pad", view.pad)
    for name in ("across_episodes", "step_ids"):
        check_flag(f"view.{name}", getattr(view, name))
    if isinstance(view, NStep) and (view.before or view.across_episodes):
        raise invalid("view", "an NStep within one episode", "`before` or `across_episodes`")
    if view.length is None:
        if not view.pad or view.across_episodes:
            raise invalid("view.length", "a number, with pad=False or across_episodes", "None")
    else:
        check_instance("view.length", view.length, int)
        check_count("view.length", view.length, 1, MAX_LENGTH)
    check_count("view.before", check_instance("view.before", view.before, int), 0, MAX_LENGTH)
    check_count("view.stride", check_instance("view.stride", view.stride, int))
    return view


def follows_links(view: View | None, hindsight: object) -> bool:
    """Whether a read with these looks beyond the drawn step."""
    return hindsight is not None or (view is not None and (view.length != 1 or view.before > 0))


@attrs.frozen
class NStep(View):
    """Sums the rewards of up to `n` steps, and stops where the episode does. Gives `NStepRow`s.

    With k steps there, `reward = sum(gamma ** t * r[t] for t in range(k))`, and `discount` is
    `gamma ** k`, or 0 if the last of them terminated.

    Args:
        n: From 1 to 65,536.
        gamma: In [0, 1].
    """

    n: int = attrs.field(**checked(check_count, "n", 1, MAX_LENGTH))
    gamma: float = attrs.field(**checked(check_number, "gamma", 0, 1))

    @property
    def length(self) -> int:  # type: ignore[override]
        """The same as `n`."""
        return self.n

    def read(self, window: Window) -> Any:
        """Return an `NStepRow` of `[B, ...]` arrays."""
        powers, discounts = _powers(self.gamma, self.n)
        rewards = window.over_time("reward")
        reward = rewards.dot(powers) if rewards.ndim == 2 else np.tensordot(powers, rewards, (0, 1))
        discount = discounts.take(window.lengths)
        np.putmask(discount, window.last("terminated"), 0)
        obs, next_obs = window.first("obs"), window.last("next_obs")
        action, extras = window.first("action"), window.first("extras")
        return NStepRow(obs, action, reward.astype(np.float32), next_obs, discount, extras)


def _to_paths(paths: str | Iterable[Any]) -> tuple[str, ...]:
    paths = [paths] if isinstance(paths, str) else check_instance("paths", paths, Iterable)
    return tuple(sorted({join("", path) for path in paths}))


def _to_times(name: str, at: Any) -> dict[Any, Any]:
    pairs = check_instance(name, at, Mapping).items()
    return {path: as_array(f"at[{path!r}]", times).tolist() for path, times in pairs}


def _to_stride(stride: float) -> int:
    return min(check_count("stride", stride, 1, 10**100), 2**62)  # Any huge one means the same.


@attrs.frozen(slots=False)
class Sequences(View):
    """Gives consecutive steps, from the drawn one on. A row is a `SequenceRow(steps, mask)`.

    Args:
        length: The most steps from the drawn one on, from 1 to 65,536.
        before: This many earlier steps come first. The drawn step is at time `before`, and T is
            `before + length`.
        pad: If false, only steps with all `length` steps stored are drawn. With "ends", so are
            those whose window stops at the end of its episode.
        stride: Only steps whose timestep in their episode is a multiple of this are drawn. A huge
            one draws the starts of episodes.
        across_episodes: Whether the window follows its stream through resets. An end that had no
            flag then reads as `truncated`.
        step_ids: Whether `Batch.ids` is `[B, T]`, with -1 where the mask is false.
        fill: Padding is "zeros", or None for objects. With "edge" it repeats the nearest real step.
        at: For some paths, the only times to read, counted from the drawn step and inside the
            window. A list gives `[B, len(times), ...]`, and one number `[B, ...]`.
        first_only: Paths that are read at time 0 alone.
        omit: Paths that are not read, and are None.
    """

    length: int = attrs.field(**checked(check_count, "length", 1, MAX_LENGTH))
    before: int = attrs.field(
        default=0, kw_only=True, **checked(check_count, "before", 0, MAX_LENGTH)
    )
    pad: Pad = attrs.field(default=True, kw_only=True, **checked(_check_pad, "pad"))
    stride: int = attrs.field(default=1, kw_only=True, converter=_to_stride)
    across_episodes: bool = attrs.field(
        default=False, kw_only=True, **checked(check_flag, "across_episodes")
    )
    step_ids: bool = attrs.field(default=False, kw_only=True, **checked(check_flag, "step_ids"))
    first_only: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_to_paths)
    omit: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_to_paths)
    fill: str = attrs.field(default="zeros", kw_only=True, **checked(check_choice, "fill", FILLS))
    at: Mapping[Any, Any] | None = attrs.field(
        default=None, kw_only=True, hash=False, **checked(_to_times, "at", optional=True)
    )

    def __attrs_post_init__(self) -> None:
        paths = [*columns_at(self.at or {}, self.before, self.length), *self.first_only, *self.omit]
        if len(set(paths)) < len(paths):
            twice = f"{max(paths, key=paths.count)!r} in two of them"
            raise invalid("at, first_only and omit", "different paths", twice)

    def read(self, window: Window) -> Any:
        """Return a `SequenceRow` of `[B, T, ...]` arrays."""
        steps = window.over_time(
            at=self.at, first_only=self.first_only, omit=self.omit, fill=self.fill
        )
        return SequenceRow(steps, window.mask.copy())

    def __setstate__(self, state: State) -> None:
        vars(self).update(defaults_of(Sequences) | state)  # Older pickles lack the newer options.


@functools.lru_cache(16)
def _powers(gamma: float, n: int) -> tuple[Array, Array]:
    powers = gamma ** np.arange(n + 1.0)
    return powers[:n], powers.astype(np.float32)


def describe_view(view: View | None) -> SavedView:
    """Plain data that is equal for views that read alike."""
    return None if view is None else {"class": type(view).__name__, "settings": view.settings()}


def restored_view(own: View | None, first: SavedView, last: SavedView) -> View | None:
    """The view that a buffer gets from a checkpoint: the last one that the saved buffer had."""
    if _is_described(own, last):
        return own
    if not _is_described(own, first):
        remedy = "Build the buffer with that view, and assign another after `restore`."
        raise invalid("view", f"{_as_call(first)}, as in the checkpoint", repr(own), remedy)
    if last is None:
        return None
    try:
        kinds: list[type[View]] = [k for k in family_tree(View) if k.__name__ == last["class"]]
        return kinds[-1](**last["settings"])
    except (LookupError, TypeError) as error:
        expected = f"{_as_call(last)}, which the saved buffer had last"
        raise invalid("view", expected, repr(own), "Build the buffer with that view.") from error


def _is_described(view: View | None, saved: SavedView) -> bool:
    """Options that the view's class has gained since must be at their defaults."""
    if view is None or saved is None:
        return view is None and saved is None
    own, parameters = view.settings(), inspect.signature(type(view)).parameters
    defaults = {name: parameters[name].default for name in own.keys() & parameters.keys()}
    return saved["class"] == type(view).__name__ and bool(own == defaults | saved["settings"])


def _as_call(saved: SavedView) -> str:
    if saved is None:
        return "None"
    return f"{saved['class']}({', '.join(f'{k}={v!r}' for k, v in saved['settings'].items())})"
