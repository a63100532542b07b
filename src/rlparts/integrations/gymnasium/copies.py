"""Copies of observations, actions and extras. Envs and callers both write into their arrays."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from rlparts.nest import Node, batch_kind, container_kind, keys_of, pack, values_of
from rlparts.validation import Array, as_array, describe, invalid

_IMMUTABLE = (int, float, str, np.number, np.bool_)


def copy_value(value: Any) -> Any:
    """Copy what one env takes or gives."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    if hasattr(value, "detach"):  # `deepcopy` refuses a tensor that has a graph.
        return as_array("tensor", value).copy()
    if type(value) is dict:  # The usual container, several times quicker than below.
        return {key: copy_value(part) for key, part in value.items()}
    if isinstance(value, (dict, list, tuple)) and container_kind(value) is type(value):
        keys = keys_of(value)
        return pack(type(value), keys, list(map(copy_value, values_of(value, keys))))
    return copy.deepcopy(value)


def copy_batch(name: str, space: Any, batch: Any) -> Any:
    """Copy a batch into one array a field. Only `space` tells a tuple of rows from a `Tuple`."""
    if space.shape is not None:
        return as_array(name, batch).copy()
    if isinstance(space, gym.spaces.Dict):
        return {key: copy_batch(f"{name}.{key}", space[key], part) for key, part in batch.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(copy_batch(name, *pair) for pair in zip(space, batch, strict=True))
    return np.fromiter(copy.deepcopy(batch), object)  # Text, and all that Gymnasium cannot stack.


def copy_rows(name: str, batch: Any, count: int) -> Any:
    """Copy a batch that no space describes. Each field is an array or a list of `count` rows."""
    if batch is None:
        return None
    if type(batch) is np.ndarray and batch.shape[:1] == (count,):  # Needs no walk.
        return copy_value(batch)

    def copy_field(path: str, rows: Any) -> Any:
        shape = (len(rows),) if isinstance(rows, list) else tuple(getattr(rows, "shape", ()))
        if shape[:1] != (count,):
            raise invalid(path, f"one row for each of {count} envs", describe(rows))
        is_array = not isinstance(rows, list) and not hasattr(rows, "detach")
        return copy_value(np.asarray(rows) if is_array else rows)

    return Node.of(batch, batch_kind, name).map(copy_field, batch)


def take_rows(batch: Any, rows: Array) -> Any:
    """Give these rows of each field of a copied batch."""
    if type(batch) is np.ndarray:
        return batch.take(rows, 0)
    if batch is None:
        return None
    if type(batch) is list:
        return [batch[row] for row in rows.tolist()]
    return Node.of(batch, batch_kind).map(lambda _, field: take_rows(field, rows), batch)
