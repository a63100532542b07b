"""What a tree search needs at its root. It serves `SearchTree`, or a search of your own.

These rules hold for everything here:

- An array is `[A]` for one root with A actions, or has leading axes, as in `[B, A]`. It can be a
  list, or a NumPy, torch or JAX array. Nothing is broadcast.
- Results are new NumPy arrays, and probabilities are float64.
- A `legal_mask` holds booleans, or only 0 and 1, with at least one legal action at each root.
  Whatever an input holds at an illegal action is ignored, and a result holds exactly 0 there.
- A `temperature` is 0 or more. It is one number, or one for each root.
- A `seed` is None, an integer, a `SeedSequence`, or a `Generator` to share.
- A bad mask, unequal shapes or an option out of range raises `ValidationError`, and changes
  nothing, not even the random state.
"""

from rlparts.root.gumbel import GumbelRoot
from rlparts.root.mixer import RootNoiseMixer
from rlparts.root.noise import DirichletNoise, ShapedDirichletNoise
from rlparts.root.playouts import forced_playouts, prune_visits
from rlparts.root.policy import masked_softmax, visit_policy

__all__ = [
    "DirichletNoise",
    "GumbelRoot",
    "RootNoiseMixer",
    "ShapedDirichletNoise",
    "forced_playouts",
    "masked_softmax",
    "prune_visits",
    "visit_policy",
]
