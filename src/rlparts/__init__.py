"""Replay buffers and root exploration for your own DQN and MCTS loops."""

from rlparts.validation import ValidationError

__all__ = [
    "ValidationError",
]
