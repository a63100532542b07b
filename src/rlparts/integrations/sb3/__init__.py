"""A replay buffer and a prioritized DQN for Stable-Baselines3, SBX and CleanRL's scripts."""

from rlparts.saving import older_formats
from rlparts.validation import import_extra

import_extra("stable_baselines3", "sb3")
# ruff: noqa: E402
from rlparts.integrations.sb3.buffer import NStepParts, NStepPartsRow, SB3ReplayBuffer
from rlparts.integrations.sb3.dqn import PrioritizedDQN

__all__ = ["NStepParts", "NStepPartsRow", "PrioritizedDQN", "SB3ReplayBuffer"]

older_formats.map_moved_modules(__name__)
