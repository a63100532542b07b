"""Mixes exploration noise into the priors at the root of a search."""

from __future__ import annotations

import copy
from typing import TypeVar

import attrs
import numpy as np
from numpy.typing import ArrayLike

from rlparts.randomness import to_generator
from rlparts.root.legal import Floats, LegalActions, mix_one_root
from rlparts.root.noise import DirichletNoise, Noise
from rlparts.subclassing import Subclassable, has_parameter
from rlparts.validation import (
    as_array,
    as_mask,
    check_choice,
    check_count,
    check_number,
    checked,
    describe,
    invalid,
)

Mixer = TypeVar("Mixer", bound="RootNoiseMixer")


def _check_noise(noise: Noise) -> Noise:
    if isinstance(noise, type) or not callable(getattr(noise, "sample", None)):
        raise invalid("noise", "an object with a method sample(legal_mask, rng)", describe(noise))
    return noise


@attrs.define(slots=False, eq=False)
class RootNoiseMixer(Subclassable):
    """Gives `(1 - epsilon) * priors + epsilon * noise`, each normalised over the legal actions.

    Every argument can also be assigned later, and assigning `seed` reseeds. A mixer that is forked
    or sent to another process draws noise of its own there, unless `seed` was a `Generator`.

    Args:
        epsilon: The noise's share, in [0, 1].
        noise: What `explore` draws from: any object with `sample(legal_mask, rng)`. If that has a
            parameter named `priors`, it gets them too. The default is `DirichletNoise(0.3)`.
        seed: An integer, `SeedSequence` or `Generator`, for the attribute `rng`.
        on_zero_mass: "error" refuses an input whose legal weights are all zero, unless its share
            is zero. "uniform" treats it as uniform over the legal actions.

    Raises:
        ValidationError: An argument is out of range.
    """

    epsilon: float = attrs.field(default=0.25, **checked(check_number, "epsilon", 0, 1))
    noise: Noise = attrs.field(default=DirichletNoise(0.3), converter=_check_noise, kw_only=True)
    rng: np.random.Generator = attrs.field(
        default=None, alias="seed", converter=to_generator, kw_only=True, repr=False
    )
    on_zero_mass: str = attrs.field(
        default="error", kw_only=True, **checked(check_choice, "on_zero_mass", ("error", "uniform"))
    )

    def apply(self, priors: ArrayLike, noise: ArrayLike, legal_mask: ArrayLike) -> Floats:
        """Mix `noise` into `priors`, drawing nothing.

        Args:
            priors: `[A]` or `[B, A]` weights, at any scale.
            noise: Weights in the same shape, at any scale.
            legal_mask: In the same shape, with a legal action at each root.

        Returns:
            New probabilities in that shape, exactly 0 at illegal actions whatever stood there.

        Raises:
            ValidationError: The shapes differ; a legal weight is negative or not finite; a root
                has no legal action, or no weight on one (see `on_zero_mass`).
        """
        priors, noise = as_array("priors", priors), as_array("noise", noise)
        legal_mask = as_mask("legal_mask", legal_mask)
        mixed = mix_one_root(priors, noise, legal_mask, self.epsilon)  # The same, but sooner.
        if mixed is not None:
            return mixed

        epsilon = check_number("epsilon", self.epsilon, 0, 1)  # A subclass may make it a property.
        legal, lenient = LegalActions(legal_mask), self.on_zero_mass == "uniform"
        priors = legal.normalize("priors", legal.gather("priors", priors), 1 - epsilon, lenient)
        noise = legal.normalize("noise", legal.gather("noise", noise), epsilon, lenient)
        return legal.scatter(priors + noise)

    def explore(self, priors: ArrayLike, legal_mask: ArrayLike) -> Floats:
        """Draw noise over the legal actions, and `apply` it.

        To search a root again, pass its own priors again, not the result of an earlier call.

        Args:
            priors: `[A]` or `[B, A]` weights, at any scale.
            legal_mask: In the same shape, with a legal action at each root.

        Returns:
            New probabilities in that shape, exactly 0 at illegal actions.

        Raises:
            ValidationError: As for `apply`. The random state is then as it was.
        """
        priors, legal_mask = as_array("priors", priors), as_mask("legal_mask", legal_mask)
        sample, rng = self.noise.sample, self.rng
        extra = {"priors": priors} if has_parameter(sample, "priors") else {}
        state = rng.bit_generator.state
        try:
            return self.apply(priors, sample(legal_mask, rng, **extra), legal_mask)
        except BaseException:
            rng.bit_generator.state = state
            raise

    def spawn(self: Mixer, n: int) -> list[Mixer]:
        """Return `n` deep copies whose noise is independent of each other's and of this mixer's.

        The copies of a seeded mixer are the same on every run. This mixer's own noise is unchanged.

        Raises:
            ValidationError: `n` is not a whole number from 0 to a million.
        """
        generators = self.rng.spawn(check_count("n", n, 0, 10**6))
        return [copy.deepcopy(self, memo={id(self.rng): rng}) for rng in generators]
