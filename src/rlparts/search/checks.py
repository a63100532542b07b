"""Checks of what a search is given. Each error names the root at fault."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.legal import BOUNDED, LARGE, Floats, LegalActions
from rlparts.validation import Array, as_array, as_mask, check_shape, invalid

T = TypeVar("T")
_ALL = slice(None)


def require_roots(name: str, ok: Array, expected: str, got: Array | str, remedy: str = "") -> None:
    """Refuse unless `[B]` is `ok` everywhere. `got` is the `[B]` values, or words for the fault."""
    if not ok.all():
        root = int(ok.argmin())
        fault = got if isinstance(got, str) else got[root]
        raise invalid(name, expected, f"{fault} at root {root}", remedy)


class LegalEdges(LegalActions):
    """The legal actions of one node of each tree."""

    def require(self, name: str, values: Array, ok: Array, expected: str) -> None:
        """Refuse `[L]` unless it is `ok` everywhere."""
        if not ok.all():
            root, action = divmod(int(self.index[ok.argmin()]), self.shape[-1])
            got = f"{values[ok.argmin()]} for action {action} at root {root}"
            raise invalid(name, expected, got)

    def require_roots(self, name: str, ok: Any, expected: str, got: str, remedy: str = "") -> None:
        """Refuse unless every root is `ok`."""
        require_roots(name, ok, expected, got, remedy)


def one_per_root(name: str, value: ArrayLike, roots: int, or_one: bool = False) -> Array:
    """Accept `[B]`, `[B, 1]` as a value head gives it, and if `or_one` also one number."""
    array = as_array(name, value)
    if array.shape == (roots,) or (or_one and not array.ndim):
        return array
    if array.shape != (roots, 1):
        raise invalid(name, f"shape ({roots},), one number for each root", f"shape {array.shape}")
    return array[:, 0]


def check_values(values: Array, name: str = "values") -> None:
    """Refuse `[B]` floats that are NaN, or so large that their sums could overflow."""
    require_roots(name, abs(values) <= LARGE, BOUNDED, values)


class Outcomes(NamedTuple):
    """What one simulation found in each tree."""

    values: Floats  # [B], and 0 at an end.
    rewards: Floats  # [B]
    discounts: Floats  # [B]
    new: Array  # [B]: whether the edge was unvisited.
    live: Array | slice  # Picks the trees that did not reach an end.
    ends: Array  # The others' numbers.


def check_outcomes(
    values: ArrayLike, rewards: ArrayLike | None, discounts: ArrayLike | None, unvisited: Array
) -> Outcomes:
    """Accept the numbers of `expand`. A leaf that is not `unvisited` is an end, found again."""
    roots = len(unvisited)
    numbers = np.empty((3, roots))
    numbers[0] = one_per_root("values", values, roots)
    numbers[1] = 0 if rewards is None else one_per_root("rewards", rewards, roots, True)
    numbers[2] = 1 if discounts is None else one_per_root("discounts", discounts, roots, True)
    live = np.logical_and(unvisited, numbers[2])
    ends = (~live).nonzero()[0]
    if len(ends):
        numbers[0, ends] = 0
    sizes = abs(numbers)
    if roots and not (sizes.item(sizes.argmax()) <= LARGE and sizes[2, sizes[2].argmax()] <= 1):
        require_roots("discounts", sizes[2] <= 1, "numbers from -1 to 1", numbers[2])
        check_values(numbers[0])
        check_values(numbers[1], "rewards")
    return Outcomes(
        numbers[0], numbers[1], numbers[2], unvisited, live if len(ends) else _ALL, ends
    )


def legal_priors(
    priors: Array, legal_mask: ArrayLike | None, ends: Array, zero_mass_ok: bool
) -> tuple[LegalEdges, Floats]:
    """Give the legal actions and their `[L]` probabilities. An end gets one action, unused."""
    mask = np.ones(priors.shape, bool) if legal_mask is None else as_array("legal_mask", legal_mask)
    check_shape("legal_mask", mask, priors.shape, "It must match priors.")
    if len(ends):
        mask = mask.copy()
        mask[ends] = 0
        mask[ends, 0] = 1
    legal = LegalEdges(as_mask("legal_mask", mask))
    weights = legal.gather("priors", priors)
    weights[legal.starts[ends]] = 1
    return legal, legal.normalize("priors", weights, zero_mass_ok=zero_mass_ok)


def allocate(build: Callable[[], T], what: str) -> T:
    """Call `build`, and turn a failure to get its memory into an error that says what to do."""
    try:
        return build()
    except (MemoryError, ValueError, RuntimeError) as error:
        remedy = "Search fewer roots at once, or with fewer simulations."
        raise invalid("simulations", "a tree that fits in memory", what, remedy) from error
