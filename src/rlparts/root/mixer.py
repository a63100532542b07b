"""Mixes exploration noise into the priors at the root of a search."""

from __future__ import annotations

import inspect
from functools import lru_cache
from typing import Any

import attrs
import numpy as np

from rlparts.root.legal import LegalActions, mix_one_root
from rlparts.root.noise import DirichletNoise
from rlparts.subclassing import Subclassable
from rlparts.validation import (
    Array,
    as_array,
    as_generator,
    as_mask,
    check_choice,
    check_number,
    checked,
    describe,
    invalid,
)


def _check_noise(noise: Any) -> Any:
    if isinstance(noise, type) or not callable(getattr(noise, "sample", None)):
        raise invalid("noise", "an object with a method sample(legal_mask, rng)", describe(noise))
    return noise


@lru_cache(maxsize=32)
def _takes_priors(sample: Any) -> bool:
    return "priors" in inspect.signature(sample).parameters


@attrs.define(slots=False, eq=False)
class RootNoiseMixer(Subclassable):
    """Gives `(1 - epsilon) * priors + epsilon * noise`, each normalised over the legal actions.

    Args:
        epsilon: The noise's share, in [0, 1].
        noise: What `explore` draws from: any object with `sample(legal_mask, rng)`. If that has a
            parameter named `priors`, it gets them too.
        seed: An integer, `SeedSequence` or `Generator`, for the attribute `rng`.
        on_zero_mass: "error" refuses an input whose legal weights are all zero, unless its share
            is zero. "uniform" treats it as uniform over the legal actions.
    """

    epsilon: float = attrs.field(default=0.25, **checked(check_number, "epsilon", 0, 1))
    noise: Any = attrs.field(default=DirichletNoise(0.3), converter=_check_noise, kw_only=True)
    rng: np.random.Generator = attrs.field(
        default=None, alias="seed", kw_only=True, repr=False, **checked(as_generator, "seed")
    )
    on_zero_mass: str = attrs.field(
        default="error", kw_only=True, **checked(check_choice, "on_zero_mass", ("error", "uniform"))
    )

    def apply(self, priors: Any, noise: Any, legal_mask: Any) -> Array:
        """Mix `noise` into `priors`, drawing nothing. All are `[A]` or `[B, A]`, at any scale.

        Returns new float64 probabilities, exactly 0 at illegal actions whatever stood there.
        """
        priors, noise = as_array("priors", priors), as_array("noise", noise)
        legal_mask, epsilon = as_mask("legal_mask", legal_mask), self.epsilon
        if (mixed := mix_one_root(priors, noise, legal_mask, epsilon)) is not None:
            return mixed
        epsilon = check_number("epsilon", epsilon, 0, 1)  # A subclass may compute it in a property.
        legal, lenient = LegalActions(legal_mask), self.on_zero_mass == "uniform"
        mixed = legal.normalize("priors", legal.gather("priors", priors), 1 - epsilon, lenient)
        mixed += legal.normalize("noise", legal.gather("noise", noise), epsilon, lenient)
        return legal.scatter(mixed)

    def explore(self, priors: Any, legal_mask: Any) -> Array:
        """Draw noise over the legal actions, then `apply` it. Shapes are `[A]` or `[B, A]`."""
        priors, legal_mask = as_array("priors", priors), as_mask("legal_mask", legal_mask)
        sample, rng = self.noise.sample, self.rng
        extra = {"priors": priors} if _takes_priors(getattr(sample, "__func__", sample)) else {}
        state = rng.bit_generator.state
        try:
            return self.apply(priors, sample(legal_mask, rng, **extra), legal_mask)
        except BaseException:
            rng.bit_generator.state = state
            raise
