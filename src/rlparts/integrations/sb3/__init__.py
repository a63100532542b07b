"""A replay buffer and a prioritized DQN for Stable-Baselines3, SBX and CleanRL's scripts."""

from rlparts.validation import import_extra

import_extra("stable_baselines3", "sb3")
# ruff: noqa: E402
from rlparts.integrations.sb3.buffer import SB3ReplayBuffer
from rlparts.integrations.sb3.dqn import PrioritizedDQN
from rlparts.integrations.sb3.view import NStepParts, NStepPartsRow

__all__ = ["NStepParts", "NStepPartsRow", "PrioritizedDQN", "SB3ReplayBuffer"]
