"""Keeps the caller's state of each node, in the form and on the device in which it came.

torch and JAX are used only on their own arrays, so the caller has already imported them.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from rlparts.nest import Node, batch_kind
from rlparts.validation import Array, ValidationError, describe, invalid

_FORMS = "a list of objects, or arrays or tensors in any nest of tuples, dicts and classes"


class StateStore:
    """One leaf of the states, with a row for each. This base holds NumPy arrays."""

    kind = "a NumPy array"

    def __init__(self, path: str, rows: Any) -> None:
        self.path, self.rows, self._row_shape = path, rows, tuple(rows.shape[1:])

    def read(self, rows: Array) -> Any:
        """Return these rows, in the form in which they came."""
        return self.rows.take(rows, 0)

    def resized(self, count: int, kept: Array) -> StateStore:
        """Return a store of `count` rows that starts with the rows `kept`."""
        rows = np.zeros((count, *self._row_shape), self.rows.dtype)
        rows[: len(kept)] = self.rows[kept]
        return type(self)(self.path, rows)

    def written(self, start: int, count: int, given: Any) -> StateStore:
        """Write `count` rows from `start` on. Returns this store, or a copy with a wider dtype."""
        leaf, store = self._accept(given), self
        if leaf is None:
            raise invalid(self.path, f"{self.kind}, as at the roots", describe(given))
        if leaf.shape != (count, *self._row_shape):
            expected = f"shape {(count, *self._row_shape)}"
            raise invalid(self.path, expected, f"shape {tuple(leaf.shape)}")
        if leaf.dtype != self.rows.dtype:
            rows = self._widened(leaf)
            if rows is None:
                expected = f"dtype {self.rows.dtype} as at the roots, or one that joins it exactly"
                raise invalid(self.path, expected, str(leaf.dtype))
            store = self if rows is self.rows else type(self)(self.path, rows)
        store._write(start, leaf)
        return store

    def _accept(self, leaf: Any) -> Any:
        """Return `leaf` in the form that `_write` takes, or None if it is of another kind."""
        if type(leaf) is np.ndarray:
            return leaf
        return np.asarray(leaf) if isinstance(leaf, np.ndarray) or _is_jax(leaf) else None

    def _widened(self, leaf: Any) -> Any:
        """Return the rows in a dtype that holds both them and `leaf` exactly, or else None."""
        kinds = {self.rows.dtype.kind, leaf.dtype.kind}
        if not (kinds <= set("biufc") or kinds in ({"U"}, {"S"})):
            return None
        dtype = np.result_type(self.rows, leaf)
        is_exact = _holds(dtype, leaf) and _holds(dtype, self.rows)
        if not is_exact or (kinds == {"i", "u"} and dtype.kind == "f"):
            return None
        return self.rows.astype(dtype, copy=False)

    def _write(self, start: int, leaf: Any) -> None:
        self.rows[start : start + len(leaf)] = leaf


class _ObjectStore(StateStore):
    kind = "a list"

    def read(self, rows: Array) -> Any:
        return self.rows.take(rows).tolist()

    def _accept(self, leaf: Any) -> Any:
        return np.fromiter(leaf, object, len(leaf)) if isinstance(leaf, list) else None


class _TorchStore(StateStore):
    kind = "a torch tensor"

    def read(self, rows: Array) -> Any:
        return self.rows[rows]

    def resized(self, count: int, kept: Array) -> StateStore:
        with sys.modules["torch"].inference_mode(False):  # Or only that mode could write to it.
            rows = self.rows.new_empty((count, *self._row_shape))
        rows[: len(kept)] = self.read(kept)
        return _TorchStore(self.path, rows)

    def _accept(self, leaf: Any) -> Any:
        return leaf.detach() if _is_torch(leaf) else None

    def _widened(self, leaf: Any) -> Any:
        torch = sys.modules["torch"]
        if leaf.is_floating_point() != self.rows.is_floating_point():
            return None
        with torch.inference_mode(False):
            return self.rows.to(torch.promote_types(self.rows.dtype, leaf.dtype))


class _JaxStore(StateStore):
    kind = "a JAX array"

    def read(self, rows: Array) -> Any:
        return _jitted()[1](self.rows, rows.copy())  # JAX may read them after the call returns.

    def resized(self, count: int, kept: Array) -> StateStore:
        # Each new shape costs a compilation, so sizes are rounded up to powers of two.
        rows = np.zeros(1 << max(count - 1, 0).bit_length() if count else 0, np.intp)
        rows[: len(kept)] = kept
        return _JaxStore(self.path, self.read(rows))

    def _accept(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        return leaf if _is_jax(leaf) else None

    def _widened(self, leaf: Any) -> Any:
        jax, dtypes = sys.modules["jax"], (self.rows.dtype, leaf.dtype)
        families = jax.numpy.floating, jax.numpy.signedinteger, jax.numpy.unsignedinteger
        if not any(all(jax.numpy.issubdtype(each, kind) for each in dtypes) for kind in families):
            return None
        # Unless it is told otherwise, JAX narrows 64 bits to 32 without a word.
        dtype = jax.dtypes.canonicalize_dtype(jax.numpy.promote_types(*dtypes))
        if isinstance(leaf, np.ndarray) and not _holds(dtype, leaf):
            return None
        return self.rows if dtype == self.rows.dtype else self.rows.astype(dtype)

    def _write(self, start: int, leaf: Any) -> None:
        # The write uses up the old array. In one call into C, Ctrl-C cannot lose the new one.
        new_rows = map(_jitted()[0], [self.rows], [leaf], [start])
        vars(self).update(zip(["rows"], new_rows, strict=True))


class _NestStore(StateStore):
    """States that are containers, or None: a store for each leaf of `form`."""

    def __init__(self, form: Node, stores: dict[str, StateStore]) -> None:
        self._form, self._stores = form, stores

    def read(self, rows: Array) -> Any:
        return self._form.build(lambda path: self._stores[path].read(rows))

    def resized(self, count: int, kept: Array) -> StateStore:
        return _NestStore(self._form, {p: s.resized(count, kept) for p, s in self._stores.items()})

    def written(self, start: int, count: int, given: Any) -> StateStore:
        if given is None and not self._stores:
            return self
        try:
            leaves = zip(self._stores.items(), self._form.flatten(given, batch=True), strict=True)
        except ValidationError:
            expected = f"what the roots have ({', '.join(self._stores) or None})"
            raise invalid("states", expected, describe(given)) from None
        stores = {path: store.written(start, count, leaf) for (path, store), leaf in leaves}
        return self if stores == self._stores else _NestStore(self._form, stores)


def store_of(states: Any, count: int) -> StateStore:
    """Return a store that holds just these `count` states, without copying them."""
    if isinstance(states, np.ndarray):
        return _leaf_store("states", states, count)
    form = Node.of(states, batch_kind, "states")
    stores = {path: _leaf_store(path, leaf, count) for path, leaf in form.leaves(states).items()}
    return _NestStore(form, stores) if form.kind else stores["states"]


def _leaf_store(path: str, leaf: Any, count: int) -> StateStore:
    if isinstance(leaf, np.ndarray):
        store = StateStore(path, np.asarray(leaf))
    elif isinstance(leaf, list):
        store = _ObjectStore(path, np.fromiter(leaf, object, len(leaf)))
    elif _is_torch(leaf):
        store = _TorchStore(path, leaf.detach())
    elif _is_jax(leaf):
        store = _JaxStore(path, leaf)
    else:
        raise invalid(path, _FORMS, describe(leaf))
    if tuple(store.rows.shape[:1]) != (count,):
        got = f"shape {tuple(store.rows.shape)}"
        raise invalid(path, f"one state for each of {count} roots", got)
    return store


def _holds(dtype: Any, values: Array) -> bool:
    """Whether a cast to `dtype` changes none of these values."""
    if values.dtype == dtype:
        return True
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        back = (cast if values.dtype.kind == "c" else cast.real).astype(values.dtype)
    return bool(((back == values) | (values != values)).all())


@functools.cache
def _jitted() -> tuple[Any, Any]:
    """Return a write and a read. JAX writes in place only under `jit`, into a donated array."""
    jax = sys.modules["jax"]

    def write(rows: Any, leaf: Any, start: Any) -> Any:
        return jax.lax.dynamic_update_slice_in_dim(rows, leaf.astype(rows.dtype), start, 0)

    return jax.jit(write, donate_argnums=0), jax.jit(lambda rows, indices: rows[indices])


def _is_torch(leaf: Any) -> bool:
    return hasattr(leaf, "detach") and hasattr(leaf, "new_empty")


def _is_jax(leaf: Any) -> bool:
    return hasattr(leaf, "sharding") and hasattr(leaf, "at")
