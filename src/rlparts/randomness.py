"""Random generators that no two workers repeat by accident.

| built with  | sent to a worker                      | `pickle`, `deepcopy` | `restore`         |
|-------------|---------------------------------------|----------------------|-------------------|
| no seed     | fresh entropy                         | fresh entropy        | left alone        |
| a seed      | its own numbers, the same on each run | exact                | exact if the same |
| a generator | left alone, as it is the caller's     | exact                | exact             |

A fork, `multiprocessing`, joblib and cloudpickle all count as sending.
"""

from __future__ import annotations

import inspect
import os
import re
import weakref
from typing import Any, TypeAlias

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence

from rlparts.validation import State, check_count

Seed: TypeAlias = int | np.integer[Any] | SeedSequence | Generator | None

# Keeps our children apart from those that the caller spawns from the same `SeedSequence`.
_OUR_BRANCH = 0x726C7061
# The modules whose picklers send to workers. Libraries bring their own copies of cloudpickle.
_SENDERS = re.compile(r"\b(cloudpickle|multiprocessing\.reduction|joblib\.pool)\b")
_alive: weakref.WeakSet[OwnGenerator] = weakref.WeakSet()


class OwnGenerator(Generator):
    """A generator that a component made for itself, and that parts from its copies in workers.

    Args:
        origin: The seed, or None for fresh entropy.
    """

    def __init__(self, origin: SeedSequence | None = None) -> None:
        super().__init__(PCG64(origin))
        self.origin = origin
        self.children = 0  # How many generators have been derived from this one.
        _alive.add(self)

    def next_child(self) -> SeedSequence | None:
        """Return the seed of the next derived generator. It draws nothing from this one."""
        if self.origin is None:
            return None
        self.children += 1
        key = (*self.origin.spawn_key, _OUR_BRANCH, self.children)
        return SeedSequence(self.origin.entropy, spawn_key=key)

    def spawn(self, n_children: int) -> list[Generator]:
        """As `Generator.spawn`, which could not build a subclass."""
        return [OwnGenerator(self.next_child()) for _ in range(n_children)]

    def __reduce__(self) -> Any:
        """Go on exactly, or become the next child if sent to a worker. That counts one child."""
        # A pickler does not say who it is, but the module that runs it does.
        caller = getattr(inspect.currentframe(), "f_back", None)  # None under `atexit`.
        module = caller.f_globals.get("__name__", "") if caller else ""
        if self.origin is None or _SENDERS.search(module):
            return to_generator, (self.next_child(),)
        return from_state, (to_state(self),)


Stream = OwnGenerator  # As pickles of format 2 name it.


def to_generator(seed: Seed) -> Generator:
    """Accept None (fresh entropy), a count, a `SeedSequence`, or a `Generator` to use as it is."""
    if isinstance(seed, Generator):
        return seed
    if seed is None or isinstance(seed, SeedSequence):
        return OwnGenerator(seed)
    return OwnGenerator(SeedSequence(check_count("seed", seed, 0, 2**128)))


def to_state(rng: Generator) -> State:
    """Return what a checkpoint keeps of a generator, as plain data."""
    state = dict(rng.bit_generator.state)
    if isinstance(rng, OwnGenerator) and rng.origin is not None:
        entropy = np.array(rng.origin.entropy, object).ravel()
        state["lineage"] = {
            "entropy": [int(word) for word in entropy],
            "key": [int(word) for word in rng.origin.spawn_key],
            "children": rng.children,
        }
    return state


def from_state(state: State) -> Generator:
    """Return a new generator that goes on from `to_state`. Pickles name this and `to_generator`."""
    bits_state = {key: value for key, value in state.items() if key != "lineage"}
    lineage = state.get("lineage")
    if lineage:
        rng = OwnGenerator(SeedSequence(lineage["entropy"], spawn_key=lineage["key"]))
        rng.bit_generator.state = bits_state
        rng.children = check_count("children", lineage["children"], 0)
        return rng
    kinds: dict[str, Any] = {k.__name__: k for k in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    bits.state = bits_state
    return Generator(bits)


def restored(rng: Generator, saved: Generator, any_seed: bool) -> Generator:
    """Return the generator that a component goes on with after it has restored a checkpoint.

    That is `rng` itself if possible, since the caller may hold it too.

    Args:
        any_seed: Whether the file is too old to name its seed, so that every seed matches it.
    """
    if isinstance(rng, OwnGenerator):
        if rng.origin is None or not (any_seed or _seed_of(rng) == _seed_of(saved)):
            return rng
        rng.children = getattr(saved, "children", rng.children)
    if type(rng.bit_generator) is not type(saved.bit_generator):
        return saved
    rng.bit_generator.state = saved.bit_generator.state
    return rng


def _seed_of(rng: Generator) -> tuple[Any, Any]:
    lineage = to_state(rng).get("lineage", {})
    return lineage.get("entropy"), lineage.get("key")


def _count_the_child() -> None:
    """After a fork, skip the seeds that the child has taken."""
    for generator in list(_alive):
        generator.next_child()


def _become_the_child() -> None:
    for generator in list(_alive):
        # In place, for all who refer to it.
        OwnGenerator.__init__(generator, generator.next_child())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_the_child, after_in_child=_become_the_child)
