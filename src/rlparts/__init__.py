"""Replay buffers and root exploration for your own DQN and MCTS loops."""

from rlparts.root import (
    DirichletNoise,
    GumbelRoot,
    RootNoiseMixer,
    ShapedDirichletNoise,
    forced_playouts,
    masked_softmax,
    prune_visits,
    visit_policy,
)
from rlparts.validation import ValidationError

__all__ = [
    "DirichletNoise",
    "GumbelRoot",
    "RootNoiseMixer",
    "ShapedDirichletNoise",
    "ValidationError",
    "forced_playouts",
    "masked_softmax",
    "prune_visits",
    "visit_policy",
]
