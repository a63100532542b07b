"""Replay buffers, targets and tree search for your own DQN and MCTS loops.

Each part is loaded when it is first named, so a worker that only searches loads no buffer.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlparts.episodes.buffer import EpisodeBuffer
    from rlparts.episodes.contents import EpisodeStats
    from rlparts.episodes.frames import Frames
    from rlparts.episodes.hindsight import Hindsight
    from rlparts.episodes.step import Step
    from rlparts.episodes.views import NStep, NStepRow, SequenceRow, Sequences, View
    from rlparts.episodes.window import Window
    from rlparts.replay.buffer import ReplayBuffer
    from rlparts.replay.columns import Bits, Column, Compressed, Sparse
    from rlparts.replay.contents import Batch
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

_NAMES_BY_MODULE = {
    "episodes.buffer": "EpisodeBuffer",
    "episodes.contents": "EpisodeStats",
    "episodes.frames": "Frames",
    "episodes.hindsight": "Hindsight",
    "episodes.step": "Step",
    "episodes.views": "NStep NStepRow SequenceRow Sequences View",
    "episodes.window": "Window",
    "replay.contents": "Batch",
    "replay.buffer": "ReplayBuffer",
    "replay.columns": "Bits Column Compressed Sparse",
    "replay.mixture": "Mixture",
    "replay.samplers": "Prioritized Sampler Uniform",
    "replay.stats": "Stats",
    "root": (
        "DirichletNoise GumbelRoot RootNoiseMixer ShapedDirichletNoise "
        "forced_playouts masked_softmax prune_visits visit_policy"
    ),
    "search": "PUCT GumbelRule Nodes Rule SearchTree",
    "targets": "TwoHot lambda_returns",
    "validation": "ValidationError",
    "writers": "Inbox Writer",
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name):
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"rlparts.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'rlparts' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
