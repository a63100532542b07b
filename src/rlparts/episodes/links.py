"""Which step follows which, worked out for many steps at once when it is first needed."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from rlparts.replay import at_once
from rlparts.replay.at_once import Assignment
from rlparts.replay.memory import Extent, Memory
from rlparts.replay.ring import Ring
from rlparts.validation import Array

MAX_STREAMS = 2**20
NO_STEP = -1

# How a step stands to the one before it on its stream.
FIRST = 0  # There is none.
NEW_EPISODE = 1  # That one had a flag, or `end_episode` came between.
UNFLAGGED_RESET = 2  # That one had no flag, but its `next_obs` is not this step's `obs`.
CONTINUES = 3

_FEW = 8  # So many steps are linked sooner one by one than by the thirty calls of a batch.


class Evidence(Protocol):
    """What linking reads from the stored steps."""

    @property
    def steps_at_once(self) -> int: ...
    def ended(self, slots: Array) -> Array: ...
    def ended_one(self, slot: int) -> bool: ...
    def continue_from(self, before: Array, after: Array) -> Array: ...
    def continues_one(self, before: int, after: int) -> bool: ...


class Known(NamedTuple):
    """The relations and places of some steps, as a checkpoint or another buffer has them."""

    relations: Array
    places: Array


class _ByStream(NamedTuple):
    """Consecutive steps, sorted by stream and then by age."""

    order: Array
    streams: Array  # Each one once.
    firsts: Array  # Where each stream's steps begin,
    lasts: Array  # and where they end.

    @classmethod
    def of(cls, streams: Array) -> _ByStream:
        order = streams.argsort(kind="stable")
        streams = streams.take(order)
        edges = np.ones(len(order) + 1, bool)
        np.not_equal(streams[1:], streams[:-1], edges[1:-1])
        (at,) = edges.nonzero()
        return cls(order, streams.take(at[:-1]).astype(np.intp), at[:-1], at[1:] - 1)

    def before_each(self, values: Array, carried: Array) -> Array:
        """For each step, the value of the one before it. `carried` has those of earlier steps."""
        shifted = np.empty_like(values)
        shifted[1:] = values[:-1]
        shifted[self.firsts] = carried
        return shifted

    def places(self, continues: Array, offsets: Array) -> Array:
        """Count up from `offsets`, at each step that does not continue one of these."""
        counter = np.arange(len(continues))
        anchors = np.where(continues, 0, counter)
        anchors[self.firsts] = self.firsts
        anchors = np.maximum.accumulate(anchors)
        places: Array = counter - anchors + offsets.take(anchors)
        return places


class Links:
    """The order of steps. An `append` writes only `streams`; `catch_up` derives the rest.

    Attributes:
        streams: By slot, the stream that the step came on.
        relations: By slot, one of the four constants above.
        places: By slot, how many steps of its episode came before it.
        successor: By slot, the slot of the next step of the episode, or else its own.
        onward: By slot, the slot of the next step on the stream, or else its own.
        previous: By slot, the slot of the step before on the stream, or else its own. That step may
            have been dropped since, which the other two never are, as they are younger.
        heads: By stream, the id of its newest step, or `NO_STEP`.
        next_places: By stream, the place that a continuing step would get, or 0 after an end.
        linked: The steps from this id on are yet to be linked.
        due: A write that takes the ring's `next_id` past this must call `catch_up_in_time` first.
    """

    def __init__(self, ring: Ring) -> None:
        self.ring, small = ring, np.int32 if ring.capacity < 2**31 else np.int64
        dtypes = np.int32, np.uint8, np.int64, np.intp, small, small
        arrays = Memory().zeros(*(Extent((ring.capacity,), dtype) for dtype in dtypes))
        self.streams, self.relations, self.places = arrays[:3]
        self.successor, self.onward, self.previous = arrays[3:]
        self.nbytes = sum(array.nbytes for array in arrays)
        self.heads, self.next_places = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.linked = self.due = 0

    def make_room(self, stream: int) -> None:
        if stream >= len(self.heads):
            heads = np.append(self.heads, np.full(stream + 1, NO_STEP))
            places = np.append(self.next_places, np.zeros(stream + 1, np.int64))
            self.heads, self.next_places = heads, places

    def unused_streams(self, count: int) -> Array:
        """Streams that have no stored step and no open episode."""
        unused = np.flatnonzero((self.heads < self.ring.first_id) & (self.next_places == 0))
        return np.append(unused[:count], np.arange(count - len(unused)) + len(self.heads))

    def forget(self, streams: Array | slice) -> None:
        """Make the next step on each of these streams a first one."""
        self.heads[streams], self.next_places[streams] = NO_STEP, 0

    def catch_up(self, evidence: Evidence) -> None:
        """Link the steps that were appended since the last call."""
        ring = self.ring
        while (first_id := self.linked) < ring.next_id:
            room = ring.capacity - first_id % ring.capacity
            count = min(ring.next_id - first_id, room, evidence.steps_at_once)
            if count <= _FEW:
                self._commit(first_id, 1, self._plan_one(first_id, evidence))
            else:
                self._commit(first_id, count, self._plan(first_id, count, evidence, None))

    def catch_up_in_time(self, evidence: Evidence) -> None:
        """Catch up, and say when that is next due: before a step that linking needs is dropped."""
        self.catch_up(evidence)
        ring = self.ring
        awaiting = self.heads[(self.next_places > 0) & (self.heads >= ring.first_id)]
        oldest = int(awaiting.min(initial=ring.next_id))
        self.due = min(oldest + ring.capacity, ring.next_id + evidence.steps_at_once)

    def link_as(self, known: Known, evidence: Evidence) -> None:
        """Link the next steps as they were linked elsewhere, without comparing them."""
        done = 0
        for span in self.ring.spans(self.linked, self.linked + len(known.places)):
            rows = slice(done, done := done + span.stop - span.start)
            part, count = Known(known.relations[rows], known.places[rows]), rows.stop - rows.start
            self._commit(self.linked, count, self._plan(self.linked, count, evidence, part))

    def skip(self, streams: Array, ended: Array) -> None:
        """Drop all steps, and count these, for which a batch has no room, by their flags alone."""
        ring, steps = self.ring, _ByStream.of(streams)
        self.make_room(steps.streams.item(-1))
        ended, offsets = ended.take(steps.order), np.zeros(len(streams), np.int64)
        offsets[steps.firsts] = carried = self.next_places.take(steps.streams)
        places = steps.places(steps.before_each(~ended, carried > 0), offsets)
        plan = self._new_heads(steps, steps.order + ring.next_id, places, ended)
        stop = ring.next_id + len(streams)
        plan += [(vars(ring), "first_id", stop), (vars(ring), "next_id", stop)]
        self._commit(self.linked, len(streams), plan)

    def _commit(self, first_id: int, count: int, plan: list[Assignment]) -> object:
        plan.append((vars(self), "linked", first_id + count))
        assignments = at_once.prepare(plan)
        # A signal handler that saves may have done this work meanwhile.
        return self.linked == first_id and at_once.run(assignments)

    def _plan(
        self, first_id: int, count: int, evidence: Evidence, known: Known | None
    ) -> list[Assignment]:
        """How to link `count` steps that lie in consecutive slots."""
        ring, start = self.ring, first_id % self.ring.capacity
        steps = _ByStream.of(self.streams[start : start + count])
        self.make_room(steps.streams.item(-1))
        ids, slots = steps.order + first_id, steps.order + start
        ended, carried = evidence.ended(slots), self.next_places.take(steps.streams)
        previous = steps.before_each(ids, self.heads.take(steps.streams))
        joined, before = previous >= ring.first_id, previous % ring.capacity
        if known is None:
            # Where the step before is gone, there is nothing to compare, and its flags decide.
            continues = steps.before_each(~ended, carried > 0)
            relations = np.where(continues, CONTINUES, previous != NO_STEP)
            (pairs,) = (continues & joined).nonzero()
            if len(resets := pairs[~evidence.continue_from(before[pairs], slots[pairs])]):
                relations[resets], continues[resets] = UNFLAGGED_RESET, False
            offsets = np.zeros(count, np.int64)
            offsets[steps.firsts] = carried * continues[steps.firsts]
        else:
            relations = known.relations.take(steps.order)
            joined &= relations != FIRST
            continues = joined & (relations == CONTINUES)
            offsets = known.places.take(steps.order)
            offsets = np.where(joined, (self.places.take(before) + 1) * continues, offsets)
        places, span = steps.places(continues, offsets), slice(start, start + count)
        own, in_episode = np.arange(start, start + count), continues & joined
        return [
            (self.relations, slots, relations),
            (self.places, slots, places),
            (self.previous, slots, np.where(joined, before, slots)),
            (self.onward, span, own),
            (self.onward, before[joined], slots[joined]),
            (self.successor, span, own),
            (self.successor, before[in_episode], slots[in_episode]),
            *self._new_heads(steps, ids, places, ended),
        ]

    def _new_heads(
        self, steps: _ByStream, ids: Array, places: Array, ended: Array
    ) -> list[Assignment]:
        next_places = np.where(ended[steps.lasts], 0, places[steps.lasts] + 1)
        return [
            (self.heads, steps.streams, ids[steps.lasts]),
            (self.next_places, steps.streams, next_places),
        ]

    def _plan_one(self, id_: int, evidence: Evidence) -> list[Assignment]:
        """`_plan` for one step, in a tenth of the time."""
        ring, plan = self.ring, list[Assignment]()
        stream = self.streams.item(slot := id_ % ring.capacity)
        self.make_room(stream)
        head, place, before = self.heads.item(stream), self.next_places.item(stream), slot
        relation = CONTINUES if place else FIRST if head == NO_STEP else NEW_EPISODE
        if head >= ring.first_id:
            before = head % ring.capacity
            plan.append((self.onward, before, slot))
            if place and evidence.continues_one(before, slot):
                plan.append((self.successor, before, slot))
            elif place:
                relation, place = UNFLAGGED_RESET, 0
        plan += (
            (self.relations, slot, relation),
            (self.places, slot, place),
            (self.previous, slot, before),
            (self.onward, slot, slot),
            (self.successor, slot, slot),
            (self.heads, stream, id_),
            (self.next_places, stream, 0 if evidence.ended_one(slot) else place + 1),
        )
        return plan

    def is_open_head(self, slots: Array) -> Array:
        """Which of these steps are the newest of an episode that may yet go on."""
        streams = self.streams[slots]
        heads, ring = self.heads[streams], self.ring
        found: Array = (heads == ring.indices(slots) + ring.first_id) & (
            self.next_places[streams] > 0
        )
        return found

    def plan_cuts(self, cuts: Array) -> list[Assignment]:
        """How to end episodes at the steps in these slots. What follows becomes a new episode."""
        stops, tails, places = set(cuts.tolist()), [], []
        for slot in cuts[self.successor[cuts] != cuts].tolist():
            place = 0
            while not (place and slot in stops) and (after := self.successor.item(slot)) != slot:
                tails.append(slot := after)
                places.append(place)
                place += 1
        moved, new_places = np.array(tails, np.intp), np.array(places, np.int64)
        heads, onward = self.is_open_head(moved), self.onward[cuts]
        return [
            (self.successor, cuts, cuts),
            (self.relations, onward[onward != cuts], NEW_EPISODE),
            (self.places, moved, new_places),
            (self.next_places, self.streams[moved[heads]], new_places[heads] + 1),
            (self.next_places, self.streams[cuts[self.is_open_head(cuts)]], 0),
        ]

    def episodes(self) -> list[Array]:
        """The ids of each stored episode, by its oldest step."""
        ring = self.ring
        ids = np.concatenate(ring.stored(self.streams)).argsort(kind="stable") + ring.first_id
        slots = ids % ring.capacity
        starts = np.flatnonzero(self.successor[slots[:-1]] != slots[1:]) + 1
        return sorted(np.split(ids, starts), key=lambda ids: ids.item(0)) if len(ids) else []
