import numpy as np
import pytest

from rlparts import SearchTree, ValidationError
from rlparts.search.forest import Forest


@pytest.mark.parametrize("during", ["descend", "attach"])
def test_a_half_counted_simulation_is_never_read(during, monkeypatch):
    def ctrl_c(*arguments):
        raise KeyboardInterrupt

    priors, values = np.ones((2, 3)), np.zeros(2)
    tree = SearchTree(priors, values, simulations=5)
    monkeypatch.setattr(Forest, during, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        tree.select()
        tree.expand(priors, values)
    monkeypatch.undo()
    for call in (tree.select, tree.policy, tree.move, lambda: tree.visits):
        with pytest.raises(ValidationError, match="Ctrl-C"):
            call()
    assert "interrupted" in repr(tree)
