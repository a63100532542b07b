"""A storage of `Step`s that links each one to the next, and can share their frames."""

from __future__ import annotations

from collections.abc import Mapping
from types import NoneType
from typing import Any

import numpy as np

from rlparts.episodes.episode_index import EpisodeIndex
from rlparts.episodes.equality import same_rows
from rlparts.episodes.frames import FrameField, Frames, FrameStore
from rlparts.episodes.links import NO_STEP, Links
from rlparts.episodes.step import ACHIEVED, DESIRED, FLAGS, check_fields, step_spec
from rlparts.nest import Node
from rlparts.replay import fast_path
from rlparts.replay.fields import Field
from rlparts.replay.memory import Memory
from rlparts.replay.spec import Spec
from rlparts.replay.storage import Leaves, Storage
from rlparts.validation import Array


class StepStorage(Storage):
    """If it `relabels`, observations must have the fields that hindsight needs."""

    def __init__(
        self, capacity: int, spec: Spec, memory: Memory, frames: Frames | None, relabels: bool
    ) -> None:
        super().__init__(capacity, step_spec(spec), memory)
        self.links = Links(self.ring, memory)
        self.episodes = EpisodeIndex(self.links)
        self._frames, self.relabels = frames, relabels
        self._stack_paths = [frames.path_in("obs"), frames.path_in("next_obs")] if frames else []
        self._store: FrameStore | None = None

    @property
    def nbytes(self) -> int:
        frames = self._store.pool.nbytes if self._store else 0
        return super().nbytes + self.links.gaps.nbytes + frames

    def add(self, leaves: list[Any], stream: int) -> int:
        """Write the checked leaves of one step."""
        links, id_, capacity = self.links, self.ring.next_id, self.ring.capacity
        if stream >= len(links.heads):
            links.make_room(stream)
        previous, slot = links.heads.item(stream), id_ % capacity
        if store := self._store:
            store.prepare(1)
            i, j = self._stacks
            leaves[i], leaves[j], previous = store.share(
                leaves[i], leaves[j], stream, previous, id_
            )
        links.gaps[slot] = 0
        self.one.write(leaves)
        if previous > id_ - capacity:
            before = previous % capacity
            for obs, next_obs, a, b, size in self._twins:
                i, j = slot * size, before * size
                if size and a[i : i + size].tobytes().startswith(b[j : j + size]):
                    continue
                if not same_rows(obs[slot : slot + 1], next_obs[before : before + 1]):
                    break
            else:
                links.gaps[before] = id_ - previous
        links.heads[stream] = NO_STEP if leaves[self._flags] or leaves[self._flags + 1] else id_
        return id_

    def add_batch(self, leaves: list[Array], streams: Array | None) -> Array:
        """Write checked leaves. Row i goes on stream i, if `streams` is None."""
        ring, links, rows = self.ring, self.links, len(leaves[0]) if leaves else 0
        ids = np.arange(ring.next_id, ring.next_id + rows, dtype=np.int64)
        if rows == 1:
            self.add([leaf[0] for leaf in leaves], 0 if streams is None else streams.item())
        if rows < 2:
            return ids
        ended = np.logical_or(leaves[self._flags], leaves[self._flags + 1])
        previous, changed, heads = links.plan(streams, ids, ended)
        if self._store:
            (i, j), names = self._stacks, np.arange(rows) if streams is None else streams
            shared = self._store.share_batch(leaves[i], leaves[j], names, previous)
            leaves[i], leaves[j], previous = shared
        for span in ring.spans(ring.next_id, min(rows, ring.capacity)):
            links.gaps[span] = 0
        self.many.write(leaves)
        before, after, gaps = links.pairs(previous, ids)
        for obs, next_obs, *_ in self._twins:
            if (same := same_rows(_rows(obs, after), _rows(next_obs, before))) is not True:
                gaps = gaps * same
        links.gaps[before] = gaps
        links.heads[changed] = heads
        return ids

    def update(self, ids: Array, stored: Array | None, values: Mapping[Any, Any]) -> list[str]:
        if self._store:
            self._store.prepare(len(ids))
        paths = super().update(ids, stored, values)
        if self._store and not set(self._stack_paths).isdisjoint(paths):
            self._store.forget()
        if not set(FLAGS).isdisjoint(paths):
            ids = ids if stored is None else ids[stored]
            flags = [self.fields[flag].take(self.ring.slots(ids)) for flag in FLAGS]
            if self.links.cut(ids[np.logical_or(*flags)]):
                self.episodes = EpisodeIndex(self.links)
        return paths

    def clear(self) -> None:
        super().clear()
        self.links.heads.fill(NO_STEP)
        if self._store:
            self._store.sweep()

    def _kind_of(self, path: str, part: Any, batch: bool) -> type[Any] | None:
        if path == "extras" and part is None and path not in self.spec:
            return NoneType  # Not a field: it costs nothing, and is None in a batch too.
        return super()._kind_of(path, part, batch)

    def _design(self, root: Node, first: Leaves) -> dict[str, Field]:
        fields = super()._design(root, first)
        check_fields(fields, self._stack_paths + [ACHIEVED, DESIRED] * self.relabels)
        return fields

    def _install(self, root: Node, fields: dict[str, Field]) -> None:
        store = self._store
        if self._frames and not store:
            obs, next_obs = (fields[path] for path in self._stack_paths)
            obs.dtype = next_obs.dtype = np.promote_types(obs.dtype, next_obs.dtype)  # One pool.
            store = FrameStore(self._frames, obs, self.ring, self.memory)
            for f in (obs, next_obs):
                fields[f.path] = FrameField(f.path, f.shape, f.dtype, f.pinned, f.python, store)
        super()._install(root, fields)
        if store:
            self._store, store.columns = store, [fields[path].column for path in self._stack_paths]
        self._stacks = [list(fields).index(path) for path in self._stack_paths]
        self._flags = list(fields).index("terminated")
        self.nodes = dict(zip(root.keys, root.children, strict=True))
        self.paths = {name: node.field_paths() for name, node in self.nodes.items()}
        self.readers = {name: fast_path.reader(node, fields) for name, node in self.nodes.items()}
        self.builders = {name: fast_path.builder(node) for name, node in self.nodes.items()}
        # What must repeat for a step to link. The frame store compares the stacks itself.
        paths = [path for path in self.paths["obs"] if path not in self._stack_paths]
        self._twins = [_twin(fields[p].column, fields[f"next_{p}"].column) for p in paths]

    def to_state(self) -> dict[str, Any]:
        frames = self._store and self._store.pool.to_state(self._store.pages_in_use())
        return super().to_state() | {"links": self.links.to_state(), "frames": frames}

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        self.links.load(state["links"])
        if self._store:
            self._store.pool.load(state["frames"])


def _rows(column: Array, slots: Array | slice) -> Array:
    return column[slots] if isinstance(slots, slice) else column.take(slots, 0)


def _twin(obs: Array, next_obs: Array) -> tuple[Any, ...]:
    """Two columns; then their bytes and the size of a row, if those can be compared as they are."""
    if obs.dtype != next_obs.dtype or obs.dtype.hasobject or not obs.size:
        return obs, next_obs, None, None, 0
    return obs, next_obs, *(c.ravel().view(np.uint8).data for c in (obs, next_obs)), obs[0].nbytes
