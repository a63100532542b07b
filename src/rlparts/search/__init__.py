"""Monte Carlo tree search over a batch of games. The loop and the network are the user's."""

from rlparts.search.gumbel import GumbelRule
from rlparts.search.puct import PUCT
from rlparts.search.rule import Nodes, Rule
from rlparts.search.tree import SearchTree

__all__ = ["PUCT", "GumbelRule", "Nodes", "Rule", "SearchTree"]
