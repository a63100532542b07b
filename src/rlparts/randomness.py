"""Random streams that no two workers repeat by accident.

| built with   | a fork, or a copy sent by `multiprocessing` | `pickle`, `deepcopy` |
|--------------|---------------------------------------------|----------------------|
| no seed      | fresh entropy                               | fresh entropy        |
| a seed       | a stream of its own, the same on every run  | exact                |
| a generator  | left alone, as it is the caller's           | exact                |
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence

from rlparts.validation import check_count

Seed: TypeAlias = int | np.integer[Any] | SeedSequence | Generator | None

# Keeps our children apart from those that the caller spawns from the same `SeedSequence`.
_OUR_BRANCH = 0x726C7061
_alive: weakref.WeakSet[Stream] = weakref.WeakSet()


class Stream(Generator):
    """A generator that a component made for itself, and that parts from its copies in workers.

    Args:
        origin: The seed, or None for fresh entropy.
    """

    def __init__(self, origin: SeedSequence | None = None) -> None:
        super().__init__(PCG64(origin))
        self.origin = origin
        self.children = 0  # How many streams have been derived from this one.
        _alive.add(self)
        if origin is not None:
            _tell_multiprocessing()

    def next_child(self) -> SeedSequence | None:
        """The seed of the next derived stream. It draws nothing from this one."""
        if self.origin is None:
            return None
        self.children += 1
        key = (*self.origin.spawn_key, _OUR_BRANCH, self.children)
        return SeedSequence(self.origin.entropy, spawn_key=key)

    def spawn(self, n_children: int) -> list[Generator]:
        """As `Generator.spawn`, which could not build a subclass."""
        return [Stream(self.next_child()) for _ in range(n_children)]

    def __reduce__(self) -> Any:
        if self.origin is None:
            return Stream, ()
        return from_state, (to_state(self),)


def resumed(origin: SeedSequence, state: Mapping[str, Any], children: int = 0) -> Stream:
    """The stream that started from `origin`, and has come to `state`."""
    stream = Stream(origin)
    stream.bit_generator.state, stream.children = state, children
    return stream


def to_generator(seed: Seed) -> Generator:
    """Accept None (fresh entropy), a count, a `SeedSequence`, or a `Generator` to use as it is."""
    if isinstance(seed, Generator):
        return seed
    if seed is None or isinstance(seed, SeedSequence):
        return Stream(seed)
    return Stream(SeedSequence(check_count("seed", seed, 0, 2**128)))


def spawn(rng: Generator, count: int) -> list[Generator]:
    """Give `count` streams that are independent of `rng`, of each other and of earlier ones."""
    return list(rng.spawn(count))


def to_state(rng: Generator) -> dict[str, Any]:
    """What a checkpoint keeps of a generator, as plain data."""
    state = dict(rng.bit_generator.state)
    if isinstance(rng, Stream) and rng.origin is not None:
        entropy = np.array(rng.origin.entropy, object).ravel()
        state["lineage"] = {
            "entropy": [int(word) for word in entropy],
            "key": [int(word) for word in rng.origin.spawn_key],
            "children": rng.children,
        }
    return state


def from_state(state: Mapping[str, Any]) -> Generator:
    """A new generator that goes on from `to_state`. Pickles name this, and `Stream`."""
    bits_state = {key: value for key, value in state.items() if key != "lineage"}
    if lineage := state.get("lineage"):
        origin = SeedSequence(lineage["entropy"], spawn_key=lineage["key"])
        return resumed(origin, bits_state, check_count("children", lineage["children"], 0))
    kinds: dict[str, Any] = {k.__name__: k for k in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    bits.state = bits_state
    return Generator(bits)


def continue_as(rng: Generator, saved: Generator) -> Generator:
    """Go on from `saved`: in `rng` itself if possible, since the caller may hold that too."""
    if type(rng.bit_generator) is not type(saved.bit_generator):
        return saved
    rng.bit_generator.state = saved.bit_generator.state
    if isinstance(rng, Stream) and isinstance(saved, Stream):
        _tell_multiprocessing()
        rng.origin, rng.children = saved.origin, saved.children
    return rng


@functools.cache
def _tell_multiprocessing() -> None:
    from multiprocessing.reduction import ForkingPickler  # Slow to import, so not at the top.

    ForkingPickler.register(Stream, lambda stream: (Stream, (stream.next_child(),)))


def _count_the_child() -> None:
    for stream in list(_alive):
        stream.next_child()


def _become_the_child() -> None:
    for stream in list(_alive):
        Stream.__init__(stream, stream.next_child())  # In place, for all who refer to it.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_the_child, after_in_child=_become_the_child)
