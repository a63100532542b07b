"""Replay that is spread over Ray actors, for many actor processes or machines."""

from rlparts.integrations.ray.replay import RowsLostWarning, ShardedReplay
from rlparts.integrations.ray.writer import Writer

__all__ = ["RowsLostWarning", "ShardedReplay", "Writer"]
