"""Several assignments that neither Ctrl-C nor a signal handler can come between.

Python runs a handler only between its own instructions. `run(prepare(assignments))` makes all the
assignments inside one call into C.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import starmap
from operator import setitem
from typing import Any, TypeAlias

# `target[key] = value`. For an attribute, the target is `vars(owner)`.
Assignment: TypeAlias = tuple[Any, Any, Any]

prepare: Callable[[Iterable[Assignment]], Iterator[Any]] = partial(starmap, setitem)
run: Callable[[Iterator[Any]], Any] = deque(maxlen=0).extend
