"""N-step windows whose rewards are summed only after `VecNormalize` has seen each one."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import attrs
import numpy as np

from rlparts import NStep, Window
from rlparts.validation import Array


class NStepPartsRow(NamedTuple):
    """`rewards` and `mask` are `[B, n]`. `next_obs` and `terminated` are the last step's."""

    obs: Any
    action: Array
    rewards: Array
    next_obs: Any
    terminated: Array
    mask: Array


@attrs.frozen
class NStepParts(NStep):
    """Leaves the sum to the reader, since `VecNormalize` scales and clips each reward first."""

    def read(self, window: Window) -> NStepPartsRow:
        """Give the parts of each n-step transition."""
        return NStepPartsRow(
            obs=window.first("obs"),
            action=window.first("action"),
            rewards=window.over_time("reward"),
            next_obs=window.last("next_obs"),
            terminated=window.last("terminated"),
            mask=window.mask,
        )

    def sum(self, rewards: Array, mask: Array) -> tuple[Array, Array]:
        """Give `sum(gamma ** t * rewards[:, t])` over each row's k real steps, and `gamma ** k`.

        Args:
            rewards: `[B, n]`, with zeros at padding.
            mask: `[B, n]`, true at the real steps.

        Returns:
            Two float32 `[B]` arrays.
        """
        powers = _powers(self.gamma, self.n)
        discounts = powers.take(np.add.reduce(mask, 1))
        return rewards.dot(powers[:-1]).astype(np.float32), discounts.astype(np.float32)


@functools.lru_cache(16)
def _powers(gamma: float, n: int) -> Array:
    return gamma ** np.arange(n + 1.0)
