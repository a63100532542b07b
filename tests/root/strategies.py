"""Generated roots, and naive oracles that work on one root at a time."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

JUNK = st.sampled_from([np.nan, np.inf, -np.inf, -1.0, 1e308, 0.0, 3.0])
ANY_WEIGHT = st.floats(0, 1.7e308) | st.floats(0, 1) | st.floats(0, 1e-308) | st.just(-0.0)
EPSILON = st.floats(0, 1) | st.sampled_from([0, 1, 0.25, 5e-324])


@st.composite
def masks(draw):
    """`[A]`, `[B, A]` or `[B, C, A]`, with a legal action at every root."""
    batch = draw(st.sampled_from([(), (), (1,), (3,), (2, 2)]))
    width = draw(st.integers(1, 12))
    mask = draw(arrays(bool, (*batch, width), fill=st.nothing()))
    mask[..., draw(st.integers(0, width - 1))] |= ~mask.any(-1)
    return mask


def values(draw, mask, elements, illegal=JUNK):
    legal = draw(arrays(float, mask.shape, elements=elements, fill=st.nothing()))
    return np.where(mask, legal, draw(illegal))


def weights(draw, mask, elements=ANY_WEIGHT, illegal=JUNK):
    """Like `values`, with some legal weight at every root."""
    drawn = values(draw, mask, elements, illegal)
    massless = ~(mask & (drawn > 0)).any(-1, keepdims=True)
    return np.where(mask & massless, 1.0, drawn)


def by_row(function, *inputs):
    rows = [function(*(x[row] for x in inputs)) for row in np.ndindex(inputs[0].shape[:-1])]
    return np.array(rows, float).reshape(inputs[0].shape)


def exact_shares(row, mask):
    exact = [Fraction(weight) if legal else 0 for weight, legal in zip(row, mask, strict=True)]
    return np.array(exact, object) / sum(exact)


def assert_distribution(result, mask):
    assert result.dtype == np.float64
    assert result.shape == mask.shape
    assert result.flags.c_contiguous and result.flags.writeable
    assert (result >= 0).all()
    assert not result[~mask].any()
    np.testing.assert_allclose(result.sum(-1), 1, rtol=1e-12)
