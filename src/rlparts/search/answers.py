"""What a caller says of new nodes, as the arrays that `kernels.expand` checks and takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlparts.root.legal import BOUNDED
from rlparts.search import kernels
from rlparts.search.kernels import CHANCE, DISCOUNT, PLAYER, VALUES
from rlparts.validation import Array, ValidationError, as_array, as_mask, check_shape, invalid

_ALL_LEGAL = np.zeros(0, np.intp)
_FAULTS = {  # The argument to blame, what it should be, what it is, and a remedy.
    kernels.BAD_DISCOUNT: ("discounts", "numbers from -1 to 1, or from 0 with `players`", "{}", ""),
    kernels.WAS_AN_END: (
        "discounts",
        "0 again for an edge that has ended the game",
        "{}",
        "If an action has several outcomes, lead it to a node with `chance`.",
    ),
    kernels.BAD_REWARD: ("rewards", BOUNDED, "{}", ""),
    kernels.BAD_VALUE: ("values", BOUNDED, "{}", ""),
    kernels.BAD_PLAYER: ("players", "the number of a column of `values`", "{:g}", ""),
    kernels.BAD_PRIOR: ("priors", "finite numbers, none negative", "{} for action {}", ""),
    kernels.NO_ACTION: ("legal_mask", "at least one legal action", "none", ""),
    kernels.NO_MASS: (
        "priors",
        "weight on a legal action",
        "only zeros",
        'A RootNoiseMixer with on_zero_mass="uniform" treats that as uniform.',
    ),
}


def fault_error(fault: int, root: int, action: int, number: float) -> ValidationError:
    name, expected, got, remedy = _FAULTS[fault]
    return invalid(name, expected, f"{got.format(number, action)} at root {root}", remedy)


def numbers_of(
    rows: int,
    columns: int | None,
    values: Any,
    rewards: Any,
    discounts: Any,
    chance: Any,
    players: Any,
) -> Array:
    """Return the `[3 + 2 * P, N]` numbers. `columns` is P, or None for a tree without `players`."""
    numbers = np.zeros((VALUES + 2 * (columns or 1), rows))
    numbers[DISCOUNT] = 1 if discounts is None else _per_row("discounts", discounts, rows, True)
    if chance is not None:
        numbers[CHANCE] = as_mask("chance", _per_row("chance", chance, rows, True))
    if columns is None:
        if players is not None:
            raise invalid("players", "none, as at the roots", "some", "Build the tree with them.")
        numbers[VALUES] = _per_row("values", values, rows)
        if rewards is not None:
            numbers[VALUES + 1] = _per_row("rewards", rewards, rows, True)
        return numbers
    if players is None:
        raise invalid("players", "who moves at each node, as at the roots", "None")
    numbers[PLAYER] = _per_row("players", players, rows, True)
    numbers[VALUES:-columns] = check_shape("values", as_array("values", values), (rows, columns)).T
    if rewards is not None:
        rewards = as_array("rewards", rewards)
        if rewards.ndim:
            check_shape("rewards", rewards, (rows, columns))
        numbers[-columns:] = rewards.T
    return numbers


def legal_priors(numbers: Array, actions: int, priors: Any, legal_mask: Any) -> tuple[Array, Array]:
    """Return the legal actions' weights, and their indices in `[N, A]` unless all are legal."""
    priors = check_shape("priors", as_array("priors", priors), (numbers.shape[1], actions))
    if legal_mask is None:
        return priors.astype(np.float64, "C").ravel(), _ALL_LEGAL
    try:
        mask = as_mask("legal_mask", legal_mask)
    except ValidationError:  # It may hold anything at a game's end.
        mask = check_shape("legal_mask", as_array("legal_mask", legal_mask), priors.shape)
        mask = as_mask("legal_mask", np.where(numbers[DISCOUNT, :, None] == 0, 0, mask))
    check_shape("legal_mask", mask, priors.shape, "It must match priors.")
    (cells,) = mask.ravel().nonzero()
    return priors.take(cells).astype(np.float64, copy=False), cells


def _per_row(name: str, value: Any, rows: int, or_one: bool = False) -> Array | float:
    """Accept `[N]`, `[N, 1]` as a value head gives it, and if `or_one` also one number."""
    if or_one and type(value) is float:
        return value
    array = as_array(name, value)
    if array.shape == (rows,) or (or_one and not array.ndim):
        return array
    if array.shape != (rows, 1):
        remedy = "With a column for each player, pass `players`." if array.ndim == 2 else ""
        expected = f"shape ({rows},), one number for each root or selected row"
        raise invalid(name, expected, f"shape {array.shape}", remedy)
    return array[:, 0]
