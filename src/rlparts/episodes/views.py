"""Views say what a row of a batch holds: a step, an n-step return, or a sequence."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import attrs
import numpy as np

from rlparts.episodes.step import Step
from rlparts.episodes.window import ALL, FIRST, LAST, Window
from rlparts.validation import Array, check_count, check_number, checked

MAX_LENGTH = 2**16


class NStepRow(NamedTuple):
    """The target is `reward + discount * V(next_obs)`. `extras` are those of the first step."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any
    extras: Any


class SequenceRow(NamedTuple):
    """`steps` has a time axis, and is zero where `mask` is false."""

    steps: Step
    mask: Any


class View:
    """Reads windows of `length` steps. This base gives the drawn step itself."""

    __slots__ = ()

    @property
    def length(self) -> int:
        return 1

    def read(self, window: Window) -> Any:
        return Step(*[window.read(name, FIRST) for name in Step._fields])


@attrs.frozen
class NStep(View):
    """Sums the discounted rewards of up to `n` steps, stopping where the episode does."""

    n: int = attrs.field(**checked(check_count, "n", 1, MAX_LENGTH))
    gamma: float = attrs.field(**checked(check_number, "gamma", 0, 1))

    @property
    def length(self) -> int:
        return self.n

    def read(self, window: Window) -> Any:
        reward, discount = self.reduce(window.over_time("reward"), window.mask())
        discount[window.read("terminated", LAST).nonzero()] = 0
        obs, next_obs = window.read("obs", FIRST), window.read("next_obs", LAST)
        action, extras = window.read("action", FIRST), window.read("extras", FIRST)
        return NStepRow(obs, action, reward, next_obs, discount, extras)

    def reduce(self, rewards: Array, mask: Array) -> tuple[Array, Array]:
        """Give the discounted sum of the k real `[T, B, ...]` rewards, and `gamma ** k`."""
        powers, discounts = _powers(self.gamma, self.n)
        rewards[~mask] = 0
        total = powers.dot(rewards.reshape(self.n, -1)).reshape(rewards.shape[1:])
        return total.astype(np.float32), discounts.take(np.add.reduce(mask, 0))


@attrs.frozen
class Sequences(View):
    """Gives up to `length` consecutive steps of one episode, from the drawn one on."""

    length: int = attrs.field(**checked(check_count, "length", 1, MAX_LENGTH))

    def read(self, window: Window) -> Any:
        steps = Step(*[window.read(name, ALL) for name in Step._fields])
        mask = window.mask().T.copy()
        (padding,) = (~mask).ravel().nonzero()
        if len(padding):
            for leaf in window.storage.many.unpack(steps):
                rows = leaf.reshape(mask.size, *leaf.shape[2:])
                rows[padding] = None if leaf.dtype.hasobject else 0
        return SequenceRow(steps, mask)


@functools.lru_cache(16)
def _powers(gamma: float, n: int) -> tuple[Array, Array]:
    powers = gamma ** np.arange(n + 1.0)
    return powers[:n], powers.astype(np.float32)
