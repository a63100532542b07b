"""Every ordinary private name is left to subclasses."""

import numpy as np
import pytest

from rlparts import (
    PUCT,
    DirichletNoise,
    GumbelRoot,
    GumbelRule,
    Mixture,
    ReplayBuffer,
    RootNoiseMixer,
    Rule,
    SearchTree,
    ShapedDirichletNoise,
)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Mixture([ReplayBuffer(1)], [1]),
        lambda: GumbelRoot([1, 2], [1, 1], 0, simulations=2),
        lambda: SearchTree(np.ones((1, 2)), [0], simulations=2),
        lambda: DirichletNoise(0.3),
        ShapedDirichletNoise,
        RootNoiseMixer,
        Rule,
        PUCT,
        GumbelRule,
    ],
    ids=lambda build: type(build()).__name__,
)
def test_our_private_names_end_with_an_underscore(build):
    assert [name for name in dir(build()) if name[0] == "_" and name[-1] != "_"] == []
