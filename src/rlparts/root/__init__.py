"""What a tree search needs at its root. It serves `SearchTree`, or a search of your own."""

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
