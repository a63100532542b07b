"""Replay buffers, targets and tree search for your own DQN and MCTS loops."""

from rlparts.episodes.buffer import EpisodeBuffer
from rlparts.episodes.contents import EpisodeStats
from rlparts.episodes.frames import Frames
from rlparts.episodes.hindsight import Hindsight
from rlparts.episodes.step import Step
from rlparts.episodes.views import NStep, NStepRow, SequenceRow, Sequences, View
from rlparts.episodes.window import Window
from rlparts.replay.batch import Batch
from rlparts.replay.buffer import ReplayBuffer
from rlparts.replay.columns import Bits, Column, Compressed, Sparse
from rlparts.replay.mixture import Mixture
from rlparts.replay.samplers import Prioritized, Sampler, Uniform
from rlparts.replay.stats import Stats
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
from rlparts.search import PUCT, GumbelRule, Nodes, Rule, SearchTree
from rlparts.targets import TwoHot, lambda_returns
from rlparts.validation import ValidationError
from rlparts.writers import Inbox, Writer

__all__ = [
    "PUCT",
    "Batch",
    "Bits",
    "Column",
    "Compressed",
    "DirichletNoise",
    "EpisodeBuffer",
    "EpisodeStats",
    "Frames",
    "GumbelRoot",
    "GumbelRule",
    "Hindsight",
    "Inbox",
    "Mixture",
    "NStep",
    "NStepRow",
    "Nodes",
    "Prioritized",
    "ReplayBuffer",
    "RootNoiseMixer",
    "Rule",
    "Sampler",
    "SearchTree",
    "SequenceRow",
    "Sequences",
    "ShapedDirichletNoise",
    "Sparse",
    "Stats",
    "Step",
    "TwoHot",
    "Uniform",
    "ValidationError",
    "View",
    "Window",
    "Writer",
    "forced_playouts",
    "lambda_returns",
    "masked_softmax",
    "prune_visits",
    "visit_policy",
]
