"""The ways in which a field can be kept."""

from rlparts.replay.columns.base import Column, Dense
from rlparts.replay.columns.compact import Bits, Compressed, Sparse
from rlparts.replay.columns.objects import Objects

__all__ = ["Bits", "Column", "Compressed", "Dense", "Objects", "Sparse"]
