import dataclasses
from collections.abc import Mapping

import attrs
import numpy as np
import pytest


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


def exact(value):
    """A form in which `==` compares containers by class, and numbers bit for bit as float64."""
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return (type(value), *map(exact, value))
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return array.tolist()
        return array.shape, array.astype(np.float64).tobytes()
    if dataclasses.is_dataclass(value):
        return type(value), exact(vars(value))
    if attrs.has(type(value)):
        return type(value), exact(attrs.asdict(value, recurse=False))
    if isinstance(value, list):
        return exact(np.array(value, np.float64))
    return value


def assert_exact(actual, expected):
    if exact(actual) != exact(expected):
        pytest.fail("\n".join(differences(actual, expected, "")))


def differences(actual, expected, path):
    if isinstance(actual, dict) and isinstance(expected, dict) and set(actual) == set(expected):
        for key in actual:
            yield from differences(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(actual, tuple) and type(actual) is type(expected):
        for key, pair in enumerate(zip(actual, expected, strict=True)):
            name = actual._fields[key] if hasattr(actual, "_fields") else key
            yield from differences(*pair, f"{path}.{name}")
    elif exact(actual) != exact(expected):
        yield f"{path}: {actual!r:.200} is not {expected!r:.200}"


def tree_map(function, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return type(trees[0])(*(tree_map(function, *parts) for parts in zip(*trees, strict=True)))
    return None if trees[0] is None else function(*trees)


def stack(rows):
    return tree_map(lambda *leaves: np.array(leaves), *rows)


def at_path(tree, path):
    for key in path.split("."):
        tree = tree[key] if isinstance(tree, dict) else getattr(tree, key)
    return tree


def replaced(tree, path, value):
    """A copy of a step with `value` at `path`."""
    key, _, rest = path.partition(".")
    value = replaced(at_path(tree, key), rest, value) if rest else value
    return tree | {key: value} if isinstance(tree, dict) else tree._replace(**{key: value})


def distance(achieved, desired):
    return -np.abs(achieved - desired).sum(-1)
