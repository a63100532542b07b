"""Dirichlet noise over the legal actions."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from rlparts.root.legal import SMALL, LegalActions
from rlparts.validation import Array, as_generator, check_number, invalid


@attrs.frozen
class DirichletNoise:
    """AlphaZero's noise. Give either `alpha`, or `total` for an α of `total / legal count`."""

    alpha: float | None = None
    total: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if (self.alpha is None) == (self.total is None):
            raise invalid(
                "alpha and total", "exactly one", "neither" if self.total is None else "both"
            )
        _check_positive(self, "alpha" if self.total is None else "total")

    def sample(self, legal_mask: Any, rng: np.random.Generator) -> Array:
        """Draw `[B, A]` noise that sums to 1 over each root's legal actions."""
        legal = LegalActions(legal_mask)
        if self.total is None:
            return _dirichlet(legal, _floored(self.alpha), rng)
        return _dirichlet(legal, legal.spread(_floored(self.total) / legal.counts), rng)


@attrs.frozen
class ShapedDirichletNoise:
    """KataGo's noise, which favours the actions that the priors do not rule out.

    Half of the concentration `total` is even. The other half goes by how far an action's log
    prior, with the prior capped at `cap`, is above the mean.
    """

    total: float = 10.83
    cap: float = 0.01

    def __attrs_post_init__(self) -> None:
        _check_positive(self, "total")
        _check_positive(self, "cap")

    def sample(self, legal_mask: Any, rng: np.random.Generator, priors: Any) -> Array:
        """Draw `[B, A]` noise that sums to 1 over each root's legal actions."""
        legal = LegalActions(legal_mask)
        priors = legal.normalize("priors", legal.gather("priors", priors), zero_mass_ok=True)
        logs = np.log(np.minimum(priors, self.cap) + 1e-20)
        logs -= legal.spread(legal.reduce(np.add, logs) / legal.counts)
        shares = legal.normalize("priors", np.maximum(logs, 0), 0.5, zero_mass_ok=True)
        shares += legal.spread(0.5 / legal.counts)
        return _dirichlet(legal, _floored(self.total) * shares, rng)


def _check_positive(noise: object, name: str) -> None:
    object.__setattr__(noise, name, check_number(name, getattr(noise, name), above=True))


def _floored(concentration: Any) -> Any:
    """Keep 1 / α finite. At the floor a draw is already one-hot, to float64's precision."""
    return max(concentration, SMALL)


def _dirichlet(legal: LegalActions, alpha: Any, rng: Any) -> Array:
    # Gamma(α) is Gamma(α + 1) * exp(-Exp(1) / α). Drawn directly it underflows to 0 / 0 at a
    # small α; here each root's largest exponent is shifted to 0 first.
    rng = as_generator("rng", rng)
    weights: Array = rng.standard_exponential(len(legal.index))
    weights /= -alpha
    weights -= legal.spread(legal.reduce(np.maximum, weights))
    np.exp(weights, out=weights)
    weights *= rng.standard_gamma(alpha + 1, len(weights))
    return legal.scatter(legal.normalize("noise", weights))
