"""Replay buffers and root exploration for your own DQN and MCTS loops."""

from rlparts.episodes.buffer import EpisodeBuffer
from rlparts.episodes.frames import Frames
from rlparts.episodes.hindsight import Hindsight
from rlparts.episodes.step import Step
from rlparts.episodes.views import NStep, NStepRow, SequenceRow, Sequences
from rlparts.replay.buffer import Batch, ReplayBuffer
from rlparts.replay.samplers import Prioritized, Sampler, Uniform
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
    "Batch",
    "DirichletNoise",
    "EpisodeBuffer",
    "Frames",
    "GumbelRoot",
    "Hindsight",
    "NStep",
    "NStepRow",
    "Prioritized",
    "ReplayBuffer",
    "RootNoiseMixer",
    "Sampler",
    "SequenceRow",
    "Sequences",
    "ShapedDirichletNoise",
    "Step",
    "Uniform",
    "ValidationError",
    "forced_playouts",
    "masked_softmax",
    "prune_visits",
    "visit_policy",
]
