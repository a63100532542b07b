"""`spec`: the dtypes that users pin, by path."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlparts.nest import join
from rlparts.validation import MAX_DEPTH, REAL_DTYPES, check_instance, describe, invalid

Spec = dict[str, np.dtype[Any]]


def check_spec(spec: Mapping[Any, Any] | None, path: str = "") -> Spec:
    """Give a flat `{dotted path: dtype}`."""
    pins: Spec = {}
    for key, value in check_instance("spec", {} if spec is None else spec, Mapping).items():
        here = join(path, key)
        if isinstance(value, Mapping) and here.count(".") < MAX_DEPTH:
            pins |= check_spec(value, here)
        else:
            pins[here] = _check_dtype(f"spec[{here!r}]", value)
    return pins


def _check_dtype(name: str, value: Any) -> np.dtype[Any]:
    error = invalid(name, "a real NumPy dtype, or object", describe(value))
    try:
        dtype: np.dtype[Any] = np.dtype(object if value is str else value)
    except (TypeError, ValueError, RecursionError):
        raise error from None
    if value is None or (dtype.kind != "O" and dtype not in REAL_DTYPES):
        raise error
    return dtype


def pin_of(spec: Spec, path: str) -> np.dtype[Any] | None:
    """The pin of this field, or else of the nearest container around it."""
    while path and path not in spec:
        path = path.rpartition(".")[0]
    return spec.get(path)
