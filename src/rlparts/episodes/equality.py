"""Whether a step's `obs` is the `next_obs` of the step before."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

import numpy as np

from rlparts.replay.fields import is_numeric
from rlparts.replay.structure import container_kind, keys_of, values_of
from rlparts.validation import Array, as_array


def same_rows(a: Array, b: Array) -> Any:
    """Which rows are equal, or True if all are. Numbers go by their bits, so NaN equals NaN."""
    if a.dtype.hasobject:
        return np.fromiter(map(_same_object, a, b), bool)
    if a.dtype != b.dtype:
        a, b = (part.astype(np.promote_types(a.dtype, b.dtype)) for part in (a, b))
    if a.tobytes().startswith(b.data):
        return True
    row = f"V{a.nbytes // len(a)}"
    return a.reshape(-1).view(row) == b.reshape(-1).view(row)


def _same_object(a: Any, b: Any) -> bool:
    """The step is written by now, so nothing that a user's object does may raise from here."""
    with contextlib.suppress(Exception):
        return _same_value(a, b)
    with contextlib.suppress(Exception):  # Cycles, and whatever `==` gives no truth for.
        return pickle.dumps(a) == pickle.dumps(b)
    return False


def _same_value(a: Any, b: Any) -> bool:
    """`==` alone fails on arrays, on NaN, and on copies of objects that do not define it."""
    if a is b or (isinstance(a, int) and isinstance(b, int)):
        return a is b or a == b
    if is_numeric(a) and is_numeric(b):
        a, b = as_array("obs", a), as_array("obs", b)
        return a.shape == b.shape and bool(same_rows(a.ravel()[None], b.ravel()[None]))
    if container_kind(a) and container_kind(b):
        keys = keys_of(a)
        if set(keys) != set(keys_of(b)):
            return False
        return all(map(_same_value, values_of(a, keys), values_of(b, keys)))
    if type(a) is type(b) and a.__eq__(b) is NotImplemented:
        return _same_value(a.__reduce_ex__(4), b.__reduce_ex__(4))
    return bool(np.all(a == b))
