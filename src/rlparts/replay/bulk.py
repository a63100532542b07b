"""What the calls that store many rows have in common."""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rlparts.replay.batch import Ids
from rlparts.replay.contents import Contents
from rlparts.replay.priorities import Priorities
from rlparts.validation import Array, check_instance, describe, invalid


def check_many(transitions: Iterable[Any]) -> Iterable[Any]:
    """Refuse what can be iterated, but not by transition: a dict, a named tuple, a data frame."""
    by_field = hasattr(transitions, "_fields") or hasattr(transitions, "columns")
    if by_field or isinstance(transitions, Mapping | str | bytes):
        remedy = "Use `append` for one transition, and `append_batch` for a dict of columns."
        raise invalid("transitions", "many transitions", describe(transitions), remedy)
    return check_instance("transitions", transitions, Iterable)


def priorities_of(contents: Contents) -> Priorities:
    if contents.priorities is None:
        raise invalid("sampler", "a Prioritized one, for priorities", "one that keeps none")
    return contents.priorities


def first_priorities(contents: Contents, errors: Any, rows: int) -> Array | None:
    """Check the `priorities=` of a write, which come as errors."""
    return (
        None if errors is None else priorities_of(contents).from_errors("priorities", errors, rows)
    )


def prioritize(contents: Contents, ids: Ids, priorities: Array | None) -> Ids:
    if priorities is not None:
        priorities_of(contents).set_new(ids, priorities)
    return ids


def counted(contents: Contents, rows: Iterable[Any], errors: Any) -> tuple[Any, Array | None]:
    """Give the rows and their first priorities. Checking those needs the number of rows."""
    if errors is not None and not isinstance(rows, list):
        rows = list(map(copy.deepcopy, rows))  # A generator may reuse its arrays.
    return rows, None if errors is None else first_priorities(contents, errors, len(rows))  # type: ignore[arg-type]


def append_each(
    contents: Contents,
    lock: Any,
    append: Callable[[Any], int | None],
    rows: Iterable[Any],
    priorities: Array | None,
) -> Ids:
    """Send rows through a subclass's `append`. What it stores for a row gets that priority."""
    # The stack is asked, since a mark of our own would outlive a Ctrl-C.
    callers = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]
    if any(f.f_code is append_each.__code__ and f.f_locals["lock"] is lock for f in callers):
        remedy = "Call `super().append` once for each transition."
        raise invalid("append", "an override that ends", "one that calls itself", remedy)
    ids, ring = [], contents.storage.ring
    for number, row in enumerate(rows):
        with lock:
            first_id = ring.next_id
            ids.append(append(row))
            if priorities is not None:
                new = np.arange(first_id, ring.next_id)
                prioritize(contents, new, np.full(len(new), priorities[number]))
    return np.array([id_ for id_ in ids if id_ is not None], np.int64)
