"""`spec`: the dtypes and columns that users choose, by path."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from rlparts.nest import join
from rlparts.replay.columns import Column, Dense, Objects
from rlparts.replay.columns.base import check_dtype
from rlparts.validation import MAX_DEPTH, check_instance

Spec: TypeAlias = dict[str, np.dtype[Any] | Column]


def to_spec(spec: Mapping[Any, Any] | None) -> Spec:
    """Give a flat `{dotted path: dtype or column}`."""
    return _flatten(check_instance("spec", {} if spec is None else spec, Mapping), "")


def _flatten(spec: Mapping[Any, Any], path: str) -> Spec:
    flat: Spec = {}
    for key, value in spec.items():
        here = join(path, key)
        if isinstance(value, Mapping) and here.count(".") < MAX_DEPTH:
            flat |= _flatten(value, here)
        elif isinstance(value, Column):
            if value.dtype is not None:
                check_dtype(f"spec[{here!r}].dtype", value.dtype, isinstance(value, Objects))
            flat[here] = value
        else:
            flat[here] = check_dtype(f"spec[{here!r}]", value, objects=True)
    return flat


def column_of(spec: Spec, path: str) -> Column | None:
    """The column that `spec` gives this field, or else the nearest container around it."""
    while path and path not in spec:
        path = path.rpartition(".")[0]
    entry = spec.get(path)
    if isinstance(entry, np.dtype):
        return Objects(entry) if entry.hasobject else Dense(entry)
    return entry


def describe_entry(entry: np.dtype[Any] | Column) -> Any:
    """An entry as plain data, which is equal for entries that store alike."""
    if isinstance(entry, np.dtype):
        return entry.name
    dtype = None if entry.dtype is None else np.dtype(entry.dtype).name
    return {**entry.settings(), "class": type(entry).__name__, "dtype": dtype}
