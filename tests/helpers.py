import dataclasses
from collections.abc import Mapping

import attrs
import numpy as np


def plain(value):
    """A form in which `==` compares containers by class, numbers by value, and NaN as equal."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return (type(value), *map(plain, value))
    if dataclasses.is_dataclass(value):
        return type(value), plain(vars(value))
    if attrs.has(type(value)):
        return type(value), plain(attrs.asdict(value, recurse=False))
    return "nan" if value != value else value


def assert_same(actual, expected):
    assert plain(actual) == plain(expected)


def snapshot(buffer):
    """All that a failed call must leave as it was."""
    ids, fields = buffer.stored_ids(), buffer._contents_.storage.layout.fields
    priorities = buffer._contents_.priorities and buffer.get_priorities(ids).tolist()
    dtypes = {path: field.dtype for path, field in fields.items()}
    return plain(list(buffer)), ids.stop, priorities, dtypes, buffer.rng.bit_generator.state


def filled(buffer, transitions):
    for transition in transitions:
        buffer.append(transition)
    return buffer
