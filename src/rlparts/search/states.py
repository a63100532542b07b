"""Keeps the caller's state of each node, in the form and on the device in which it came.

torch and JAX are used only on their own arrays, so the caller has already imported them.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from rlparts.nest import Node, batch_kind
from rlparts.search.checks import allocate
from rlparts.validation import Array, ValidationError, describe, invalid

_FORMS = "a list of objects, or arrays or tensors in any nest of tuples, dicts and classes"


class _Pool:
    """One leaf of the states of all nodes, with a row for each. This base holds NumPy arrays."""

    kind = "a NumPy array"

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def accept(self, leaf: Any) -> Any:
        """Give `leaf` in the form that `write` takes, or None if it is of another kind."""
        return np.asarray(leaf) if isinstance(leaf, np.ndarray) or _is_jax(leaf) else None

    def can_widen(self, leaf: Any) -> bool:
        """Say whether some dtype holds both the stored values and those of `leaf` as they are."""
        kinds = {self.rows.dtype.kind, leaf.dtype.kind}
        if kinds == {"i", "u"}:  # With uint64, NumPy would make floats of both.
            return np.result_type(self.rows, leaf).kind == "i"
        return kinds <= set("biufc") or kinds in ({"U"}, {"S"})

    def resized(self, count: int, kept: Array) -> _Pool:
        """Give a pool of `count` rows that starts with the rows `kept`."""
        rows = np.zeros((count, *self.rows.shape[1:]), self.rows.dtype)
        rows[: len(kept)] = self.rows[kept]
        return type(self)(rows)

    def write(self, start: int, leaf: Any) -> None:
        if leaf.dtype != self.rows.dtype:
            self.rows = self.rows.astype(np.result_type(self.rows, leaf), copy=False)
        self.rows[start : start + len(leaf)] = leaf

    def read(self, nodes: Array) -> Any:
        return self.rows.take(nodes, 0)


class _ObjectPool(_Pool):
    kind = "a list"

    def accept(self, leaf: Any) -> Any:
        return np.fromiter(leaf, object, len(leaf)) if isinstance(leaf, list) else None

    def read(self, nodes: Array) -> Any:
        return self.rows.take(nodes).tolist()


class _TorchPool(_Pool):
    kind = "a torch tensor"

    def accept(self, leaf: Any) -> Any:
        return leaf.detach() if _is_torch(leaf) else None

    def can_widen(self, leaf: Any) -> bool:
        return bool(leaf.is_floating_point() == self.rows.is_floating_point())

    def resized(self, count: int, kept: Array) -> _Pool:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):  # Or it could be written in inference mode alone.
            rows = self.rows.new_empty((count, *self.rows.shape[1:]))
        rows[: len(kept)] = self.read(kept)
        return _TorchPool(rows)

    def write(self, start: int, leaf: Any) -> None:
        if leaf.dtype != self.rows.dtype:
            torch = sys.modules["torch"]
            with torch.inference_mode(False):
                self.rows = self.rows.to(torch.promote_types(self.rows.dtype, leaf.dtype))
        self.rows[start : start + len(leaf)] = leaf

    def read(self, nodes: Array) -> Any:
        return self.rows[nodes]


class _JaxPool(_Pool):
    kind = "a JAX array"

    def accept(self, leaf: Any) -> Any:
        return leaf if isinstance(leaf, np.ndarray) or _is_jax(leaf) else None

    def can_widen(self, leaf: Any) -> bool:
        jnp = sys.modules["jax"].numpy
        families = jnp.floating, jnp.signedinteger, jnp.unsignedinteger
        dtypes = self.rows.dtype, leaf.dtype
        return any(all(jnp.issubdtype(dtype, family) for dtype in dtypes) for family in families)

    def resized(self, count: int, kept: Array) -> _Pool:
        # Each new shape costs a compilation, so sizes are rounded up to powers of two.
        nodes = np.zeros(1 << max(count - 1, 0).bit_length() if count else 0, np.intp)
        nodes[: len(kept)] = kept
        return _JaxPool(self.read(nodes))

    def write(self, start: int, leaf: Any) -> None:
        self.rows = _jitted()[0](self.rows, leaf, start)

    def read(self, nodes: Array) -> Any:
        return _jitted()[1](self.rows, nodes)


@functools.cache
def _jitted() -> tuple[Any, Any]:
    """JAX writes in place only under `jit`, into an array that is donated."""
    jax = sys.modules["jax"]

    def write(rows: Any, leaf: Any, start: Any) -> Any:
        if leaf.dtype != rows.dtype:
            dtype = jax.numpy.promote_types(rows.dtype, leaf.dtype)
            rows, leaf = rows.astype(dtype), leaf.astype(dtype)
        return jax.lax.dynamic_update_slice_in_dim(rows, leaf, start, 0)

    return jax.jit(write, donate_argnums=0), jax.jit(lambda rows, nodes: rows[nodes])


def _is_torch(leaf: Any) -> bool:
    return hasattr(leaf, "detach") and hasattr(leaf, "new_empty")


def _is_jax(leaf: Any) -> bool:
    return hasattr(leaf, "sharding") and hasattr(leaf, "at")


def _first_pool(path: str, leaf: Any, roots: int) -> _Pool:
    """Give a pool that holds just the roots' `leaf`, without copying it."""
    is_array = isinstance(leaf, np.ndarray)
    forms = (isinstance(leaf, list), is_array, _is_torch(leaf), _is_jax(leaf))
    if not any(forms):
        raise invalid(path, _FORMS, describe(leaf))
    pool = (_ObjectPool, _Pool, _TorchPool, _JaxPool)[forms.index(True)](None)
    pool.rows = pool.accept(leaf)
    if tuple(pool.rows.shape[:1]) != (roots,):
        got = f"shape {tuple(pool.rows.shape)}"
        raise invalid(path, f"one state for each of {roots} roots", got)
    return pool


class States:
    """The state of each node, by the node's id: a pool for each leaf of the nest `form`."""

    def __init__(self, form: Node, pools: dict[str, _Pool]) -> None:
        self._form, self._pools = form, pools

    @classmethod
    def of_roots(cls, states: Any, roots: int, capacity: int) -> States:
        """Keep the states of the roots, with room for `capacity` nodes in all."""
        form = Node.of(states, batch_kind, "states")
        leaves = zip(form.field_paths(), form.flatten(states), strict=True)
        pools = {path: _first_pool(path, leaf, roots) for path, leaf in leaves}
        return cls(form, pools).resized(capacity, np.arange(roots))

    def resized(self, capacity: int, kept: Array) -> States:
        """Give the states of the nodes `kept`, as nodes 0, 1, 2, ..., with room for `capacity`."""
        pools = allocate(
            lambda: {path: pool.resized(capacity, kept) for path, pool in self._pools.items()},
            f"{capacity:,} nodes in all roots, whose states do not fit",
        )
        return States(self._form, pools)

    def write(self, start: int, roots: int, states: Any) -> None:
        """Store the states of `roots` nodes from the id `start`, or refuse them all."""
        try:
            leaves = self._form.flatten(states, batch=True)
        except ValidationError:
            expected = f"what the roots have ({', '.join(self._pools) or None})"
            raise invalid("states", expected, describe(states)) from None
        accepted = []
        for (path, pool), given in zip(self._pools.items(), leaves, strict=True):
            leaf, shape = pool.accept(given), (roots, *pool.rows.shape[1:])
            if leaf is None:
                raise invalid(path, f"{pool.kind}, as at the roots", describe(given))
            if leaf.shape != shape:
                raise invalid(path, f"shape {shape}", f"shape {tuple(leaf.shape)}")
            if leaf.dtype != pool.rows.dtype and not pool.can_widen(leaf):
                raise invalid(path, f"dtype {pool.rows.dtype}, as at the roots", str(leaf.dtype))
            accepted.append((pool, leaf))
        for pool, leaf in accepted:
            pool.write(start, leaf)

    def read(self, nodes: Array) -> Any:
        """Give the states of `nodes`, in the form in which they came."""
        return self._form.build(lambda path: self._pools[path].read(nodes))
