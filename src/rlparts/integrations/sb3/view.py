"""N-step windows whose rewards are summed only after `VecNormalize` has seen each one."""

from __future__ import annotations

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
            rewards: `[B, n]`, with any finite numbers at padding.
            mask: `[B, n]`, true at the real steps.

        Returns:
            Two float32 `[B]` arrays.
        """
        powers = self.gamma ** np.arange(self.n + 1.0)
        returns = (rewards * mask).dot(powers[:-1])
        discounts = powers.take(np.add.reduce(mask, 1))
        return returns.astype(np.float32), discounts.astype(np.float32)
