"""Replay that is spread over Ray actors, for actors on many machines."""

from rlparts.integrations.ray.replay import RowsLostWarning, ShardedReplay
from rlparts.writers import Writer

__all__ = ["RowsLostWarning", "ShardedReplay", "Writer"]
