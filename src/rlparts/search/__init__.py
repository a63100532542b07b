"""Monte Carlo tree search over a batch of games. The loop and the network are the user's."""

from rlparts.saving import older_formats
from rlparts.search.rules import PUCT, GumbelRule, Nodes, Rule
from rlparts.search.tree import SearchTree

__all__ = ["PUCT", "GumbelRule", "Nodes", "Rule", "SearchTree"]

older_formats.map_moved_modules(__name__)
