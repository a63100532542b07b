"""Dirichlet noise over the legal actions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.legal import SMALL, Floats, LegalActions
from rlparts.validation import Array, check_instance, check_positive, checked, invalid


class Noise(Protocol):
    """What a `RootNoiseMixer` draws from."""

    @property
    def sample(self) -> Callable[..., ArrayLike]:
        """A method `sample(legal_mask, rng)`, or `sample(legal_mask, rng, priors)`.

        It gives weights in the shape of `legal_mask`, at any scale.
        """


@attrs.frozen
class DirichletNoise:
    """AlphaZero's noise: a draw from Dirichlet(α) over the legal actions.

    It is immutable. Any α above 0 gives finite noise.

    Args:
        alpha: α, the same at every root. A smaller one puts the noise on fewer actions.
        total: In place of `alpha`, for an α of `total / legal count` at each root.

    Raises:
        ValidationError: Both or neither are given, or the one given is not finite and above 0.
    """

    alpha: float | None = attrs.field(
        default=None, **checked(check_positive, "alpha", optional=True)
    )
    total: float | None = attrs.field(
        default=None, kw_only=True, **checked(check_positive, "total", optional=True)
    )

    def __attrs_post_init__(self) -> None:
        if (self.alpha is None) == (self.total is None):
            got = "neither" if self.total is None else "both"
            raise invalid("alpha and total", "exactly one", got)

    def sample(self, legal_mask: ArrayLike, rng: np.random.Generator) -> Floats:
        """Draw noise.

        Args:
            legal_mask: `[A]` or `[B, A]`.
            rng: The generator to draw from.

        Returns:
            Noise in that shape, which sums to 1 over each root's legal actions.

        Raises:
            ValidationError: A root has no legal action.
        """
        legal = LegalActions(legal_mask)
        if self.total is None:
            return _dirichlet(legal, _floored(self.alpha), rng)
        return _dirichlet(legal, legal.spread(_floored(self.total) / legal.counts), rng)


@attrs.frozen
class ShapedDirichletNoise:
    """KataGo's noise, which favours the actions that the priors do not rule out.

    It is a Dirichlet draw. Half of the concentration is spread evenly, and the other half in
    proportion to how far `ln(min(prior, cap) + 1e-20)` is above its mean over the legal actions,
    or evenly too if it never is. The object is immutable.

    Args:
        total: The sum of α over a root's legal actions.
        cap: Priors above this count as equal.

    Raises:
        ValidationError: An argument is not finite and above 0.
    """

    total: float = attrs.field(default=10.83, **checked(check_positive, "total"))
    cap: float = attrs.field(default=0.01, **checked(check_positive, "cap"))

    def sample(self, legal_mask: ArrayLike, rng: np.random.Generator, priors: ArrayLike) -> Floats:
        """Draw noise.

        Args:
            legal_mask: `[A]` or `[B, A]`.
            rng: The generator to draw from.
            priors: Weights in the same shape, at any scale.

        Returns:
            Noise in that shape, which sums to 1 over each root's legal actions.

        Raises:
            ValidationError: A root has no legal action, or a legal prior is negative or not finite.
        """
        legal = LegalActions(legal_mask)
        priors = legal.normalize("priors", legal.gather("priors", priors), zero_mass_ok=True)
        logs = np.log(np.minimum(priors, self.cap) + 1e-20)
        logs -= legal.spread(legal.reduce(np.add, logs) / legal.counts)
        shares = legal.normalize("priors", np.maximum(logs, 0), 0.5, zero_mass_ok=True)
        shares += legal.spread(0.5 / legal.counts)
        return _dirichlet(legal, _floored(self.total) * shares, rng)


def _floored(concentration: Any) -> Any:
    """Keep 1 / α finite. At the floor a draw is already one-hot, to float64's precision."""
    return max(concentration, SMALL)


def _dirichlet(legal: LegalActions, alpha: float | Floats, rng: np.random.Generator) -> Floats:
    # Gamma(α) is Gamma(α + 1) * exp(-Exp(1) / α). Drawn directly it underflows to 0 / 0 at a
    # small α; here each root's largest exponent is shifted to 0 first.
    check_instance("rng", rng, np.random.Generator)
    weights: Array = rng.standard_exponential(len(legal.index))
    weights /= -alpha
    weights -= legal.spread(legal.reduce(np.maximum, weights))
    np.exp(weights, out=weights)
    weights *= rng.standard_gamma(alpha + 1, len(weights))
    return legal.scatter(legal.normalize("noise", weights))
