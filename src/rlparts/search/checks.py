"""Checks of what a search is given. Each error names the root at fault."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rlparts.root.legal import BOUNDED, LARGE, Floats, LegalActions
from rlparts.validation import Array, as_array, as_mask, check_shape, invalid

T = TypeVar("T")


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


def one_per_root(name: str, value: ArrayLike, roots: int) -> Array:
    """Accept `[B]`, or `[B, 1]` as a value head gives it."""
    array = as_array(name, value)
    if array.shape == (roots, 1):
        return array[:, 0]
    return check_shape(name, array, (roots,), "Give one number for each root.")


def check_values(values: Array, name: str = "values") -> None:
    """Refuse `[B]` floats that are NaN, or so large that their sums could overflow."""
    require_roots(name, abs(values) <= LARGE, BOUNDED, values)


class Outcomes(NamedTuple):
    """What one simulation found in each tree, all `[B]`."""

    values: Floats  # 0 at an end.
    rewards: Floats
    discounts: Floats
    live: Array  # False at an end.


def check_outcomes(
    values: ArrayLike, rewards: ArrayLike | None, discounts: ArrayLike | None, unvisited: Array
) -> Outcomes:
    """Accept the numbers of `expand`. A leaf that is not `unvisited` is an end, found again."""
    roots = len(unvisited)
    numbers = np.empty((3, roots))
    numbers[0] = one_per_root("values", values, roots)
    for row, name, given, default in (1, "rewards", rewards, 0), (2, "discounts", discounts, 1):
        array = as_array(name, default if given is None else given)
        numbers[row] = one_per_root(name, array, roots) if array.ndim else array
    live = np.logical_and(unvisited, numbers[2])
    if np.count_nonzero(live) < roots:
        numbers[0][~live] = 0
    sizes = abs(numbers)
    if roots and not (sizes.item(sizes.argmax()) <= LARGE and sizes[2, sizes[2].argmax()] <= 1):
        require_roots("discounts", sizes[2] <= 1, "numbers from -1 to 1", numbers[2])
        check_values(numbers[0])
        check_values(numbers[1], "rewards")
    return Outcomes(numbers[0], numbers[1], numbers[2], live)


def legal_priors(
    priors: Array, legal_mask: ArrayLike | None, live: Array, zero_mass_ok: bool
) -> tuple[LegalEdges, Floats]:
    """Give the legal actions and their `[L]` probabilities. An end gets one action, unused."""
    mask = np.ones(priors.shape, bool) if legal_mask is None else as_array("legal_mask", legal_mask)
    check_shape("legal_mask", mask, priors.shape, "It must match priors.")
    ends = (~live).nonzero()[0]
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
