"""Which step follows which, worked out for many steps at once when it is first needed."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from rlparts.episodes.arrangement import Arrangement, ByStream, InTurns, Slots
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

_FEW = 8  # So many steps are linked sooner one by one than by the forty calls of a batch.


class Evidence(Protocol):
    """What linking reads from the stored steps."""

    @property
    def steps_at_once(self) -> int: ...
    def ended(self, steps: Slots) -> Array: ...
    def ended_one(self, slot: int) -> bool: ...
    def resets(self, before: Slots, after: Slots, wanted: Array) -> Array: ...
    def continues_one(self, before: int, after: int) -> bool: ...


class Known(NamedTuple):
    """The relations and places of some steps, as a checkpoint or another buffer has them."""

    ids: range
    relations: Array
    places: Array


NOTHING_KNOWN = Known(range(0), np.zeros(0), np.zeros(0))


class Links:
    """The order of steps. An `append` writes only `streams`; `catch_up` derives the rest.

    Attributes:
        streams: By slot, the stream that the step came on.
        relations: By slot, one of the four constants above.
        places: By slot, how many steps of its episode came before it.
        next_in_episode: By slot, the slot of its successor, or else its own.
        next_on_stream: By slot, the same, but also across the end of an episode.
        previous_on_stream: By slot, the slot of the step before, or else its own. That step may
            have been dropped since, which the other two never are, as they are younger.
        heads: By stream, the id of its newest step, or `NO_STEP`.
        next_places: By stream, the place that a continuing step would get, or 0 after an end.
        known: Steps that are to be linked as they were elsewhere, without being compared.
        linked: The steps from this id on are yet to be linked.
        settled: The steps before this id have the `next_in_episode` that they will keep.
        due: A write that takes the ring's `next_id` past this must call `catch_up_in_time` first.
    """

    def __init__(self, ring: Ring) -> None:
        self.ring, small = ring, np.int32 if ring.capacity < 2**31 else np.int64
        dtypes = np.int32, np.uint8, np.int64, np.intp, small, small
        arrays = Memory().zeros(*(Extent((ring.capacity,), dtype) for dtype in dtypes))
        self.streams, self.relations, self.places = arrays[:3]
        self.next_in_episode, self.next_on_stream, self.previous_on_stream = arrays[3:]
        self.nbytes = sum(array.nbytes for array in arrays)
        self.heads, self.next_places = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.known = NOTHING_KNOWN
        self.linked = self.settled = self.due = 0

    def make_room(self, stream: int) -> None:
        while stream >= len(self.heads):
            linked, own = self.linked, vars(self)
            heads = np.append(self.heads, np.full(stream + 1, NO_STEP))
            places = np.append(self.next_places, np.zeros(stream + 1, np.int64))
            grown = {"heads": heads, "next_places": places}
            # The copies are stale if a signal handler that saves has linked steps meanwhile.
            own.update(grown if self.linked == linked else ())

    def unused_streams(self, count: int) -> Array:
        """Streams that have no stored step and no open episode."""
        unused = np.flatnonzero((self.heads < self.ring.first_id) & (self.next_places == 0))
        return np.append(unused[:count], np.arange(count - len(unused)) + len(self.heads))

    def forget(self, streams: Array | slice | int) -> None:
        """Make the next step on each of these streams a first one."""
        self.heads[streams], self.next_places[streams] = NO_STEP, 0

    def catch_up(self, evidence: Evidence, until: int | None = None) -> None:
        """Link the steps that were appended since the last call, or those before an id."""
        ring = self.ring
        while (first_id := self.linked) < (stop := ring.next_id if until is None else until):
            count = min(stop - first_id, ring.capacity - first_id % ring.capacity)
            if first_id in (known := self.known).ids:
                count = min(count, known.ids.stop - first_id)
                rows = slice(first_id - known.ids.start, first_id - known.ids.start + count)
                part = Known(known.ids[rows], known.relations[rows], known.places[rows])
                self._commit(first_id, count, self._plan(first_id, count, evidence, part))
            elif count <= _FEW:
                self._commit(first_id, 1, self._plan_one(first_id, evidence))
            else:
                count = min(count, 2 * evidence.steps_at_once + _FEW)
                self._commit(first_id, count, self._plan(first_id, count, evidence, None))

    def catch_up_in_time(self, evidence: Evidence) -> None:
        """Catch up, and say when that is next due: before a step that linking needs is dropped."""
        self.catch_up(evidence)
        ring = self.ring
        awaiting = self.heads[(self.next_places > 0) & (self.heads >= ring.first_id)]
        self.settled = oldest = awaiting.item(awaiting.argmin()) if len(awaiting) else ring.next_id
        self.due = min(oldest + ring.capacity, ring.next_id + evidence.steps_at_once)

    def skip(self, streams: Array, ended: Array) -> None:
        """Drop all steps, and count these, for which a batch has no room, by their flags alone."""
        ring, steps = self.ring, ByStream(streams, 0)
        self.make_room(steps.streams.item(-1))
        ended, carried = ended.take(steps.order), self.next_places.take(steps.streams)
        places = steps.places(steps.before_each(~ended, carried > 0), carried)
        plan = self._new_heads(steps, ring.next_id, places, ended)
        stop = ring.next_id + len(streams)
        plan += [(vars(ring), "first_id", stop), (vars(ring), "next_id", stop)]
        self._commit(self.linked, len(streams), plan)

    def _commit(self, first_id: int, count: int, plan: list[Assignment]) -> object:
        plan.append((vars(self), "linked", first_id + count))
        assignments = at_once.prepare(plan)
        # A signal handler that saves may have done this work meanwhile. With the test and the
        # writes in one expression, it cannot come between them.
        return self.linked == first_id and at_once.run(assignments)

    def _plan(
        self, first_id: int, count: int, evidence: Evidence, known: Known | None
    ) -> list[Assignment]:
        """How to link `count` steps that lie in consecutive slots."""
        start = first_id % self.ring.capacity
        steps, before, joined = self._arrange(first_id, start, count, in_turns=known is None)
        own, carried = steps.slots, self.next_places.take(steps.streams)
        ended = evidence.ended(own)
        if known is None:
            # Where the step before is gone, there is nothing to compare, and its flags decide.
            continues = steps.before_each(~ended, carried > 0)
            relations = np.full(count, CONTINUES, np.uint8)
            relations[~continues] = NEW_EPISODE
            if joined is not None:
                newcomers = self.heads.take(steps.streams) == NO_STEP
                relations[steps.before_each(np.zeros(count, bool), newcomers)] = FIRST
            wanted = continues if joined is None else continues & joined
            if len(resets := evidence.resets(before, own, wanted)):
                relations[resets], continues[resets] = UNFLAGGED_RESET, False
            places = steps.places(continues, carried)
        else:
            assert isinstance(steps, ByStream)
            relations = known.relations.take(steps.order)
            joined = (relations != FIRST) & (True if joined is None else joined)
            continues = joined & (relations == CONTINUES)
            # A step that has none stored before it keeps the place that it had.
            offsets = (self.places[before.picker] + 1) * continues
            offsets[~joined] = known.places.take(steps.order[~joined])
            places = steps.count_up(continues, offsets)
        everyone = own if isinstance(steps, InTurns) else Slots.run(start, count)
        plan: list[Assignment] = [
            (self.relations, own.picker, relations),
            (self.places, own.picker, places),
            *self._new_heads(steps, first_id - start, places, ended),
            (self.next_on_stream, everyone.picker, everyone.numbers),
            (self.next_in_episode, everyone.picker, everyone.numbers),
        ]
        if joined is not None:
            plan.append((self.previous_on_stream, everyone.picker, everyone.numbers))
            own, before = Slots.at(own.numbers[joined]), Slots.at(before.numbers[joined])
            continues = continues[joined]
        successors, (ends,) = own.numbers.copy(), (~continues).nonzero()
        successors[ends] = before.numbers[ends]
        return [
            *plan,
            (self.previous_on_stream, own.picker, before.numbers),
            (self.next_on_stream, before.picker, own.numbers),
            (self.next_in_episode, before.picker, successors),
        ]

    def _arrange(
        self, first_id: int, start: int, count: int, in_turns: bool
    ) -> tuple[Arrangement, Slots, Array | None]:
        """Give the steps, the step before each, and which have one stored (None if all do)."""
        ring, streams = self.ring, self.streams[start : start + count]
        if in_turns and (width := self._turn_width(first_id, start, count)):
            turns = InTurns(streams, start, width)
            earlier = slice(start - width, start - width + count)
            return turns, Slots(turns.slots.numbers - width, earlier), None
        steps = ByStream(streams, start)
        self.make_room(steps.streams.item(-1))
        heads = self.heads.take(steps.streams)
        before = Slots.at(steps.before_each(steps.slots.numbers, heads % ring.capacity))
        if heads.item(heads.argmin()) >= ring.first_id:
            return steps, before, None
        return steps, before, steps.before_each(np.ones(count, bool), heads >= ring.first_id)

    def _turn_width(self, first_id: int, start: int, count: int) -> int:
        """How many streams take turns through these steps and the round before them, or else 0."""
        stream, streams = self.streams.item(start), self.streams
        width = first_id - self.heads.item(stream) if stream < len(self.heads) else 0
        if not 0 < width <= min(start, first_id - self.ring.first_id) or count % width:
            return 0
        earlier = streams[start - width : start - width + count]
        if earlier.tobytes() != streams[start : start + count].tobytes():
            return 0
        newest = np.arange(first_id - width, first_id, dtype=np.int64)
        return width * (self.heads.take(earlier[:width]).tobytes() == newest.tobytes())

    def _new_heads(
        self, steps: Arrangement, id_of_slot_0: int, places: Array, ended: Array
    ) -> list[Assignment]:
        return [
            (self.heads, steps.streams, steps.slots.numbers[steps.lasts] + id_of_slot_0),
            (self.next_places, steps.streams, (places[steps.lasts] + 1) * ~ended[steps.lasts]),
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
            plan.append((self.next_on_stream, before, slot))
            if place and evidence.continues_one(before, slot):
                plan.append((self.next_in_episode, before, slot))
            elif place:
                relation, place = UNFLAGGED_RESET, 0
        plan += (
            (self.relations, slot, relation),
            (self.places, slot, place),
            (self.previous_on_stream, slot, before),
            (self.next_on_stream, slot, slot),
            (self.next_in_episode, slot, slot),
            (self.heads, stream, id_),
            (self.next_places, stream, 0 if evidence.ended_one(slot) else place + 1),
        )
        return plan

    def id_before(self, id_: int) -> int:
        """Return the id of the stored step before this one on its stream, or else `NO_STEP`."""
        ring = self.ring
        gap = (id_ - self.previous_on_stream.item(id_ % ring.capacity)) % ring.capacity
        return id_ - gap if 0 < gap <= id_ - ring.first_id else NO_STEP

    def is_open_head(self, slots: Array) -> Array:
        """Which of these steps are the newest of an episode that may yet go on."""
        streams = self.streams[slots]
        heads, ring = self.heads[streams], self.ring
        found: Array = (heads == ring.ids_at(slots)) & (self.next_places[streams] > 0)
        return found

    def plan_cuts(self, cuts: Array) -> list[Assignment]:
        """How to end episodes at the steps in these slots. What follows becomes a new episode."""
        stops, tails, places = set(cuts.tolist()), [], []
        for slot in cuts[self.next_in_episode[cuts] != cuts].tolist():
            place = 0
            while (
                not (place and slot in stops) and (after := self.next_in_episode.item(slot)) != slot
            ):
                tails.append(slot := after)
                places.append(place)
                place += 1
        moved, new_places = np.array(tails, np.intp), np.array(places, np.int64)
        heads, onward = self.is_open_head(moved), self.next_on_stream[cuts]
        return [
            (self.next_in_episode, cuts, cuts),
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
        starts = np.flatnonzero(self.next_in_episode[slots[:-1]] != slots[1:]) + 1
        return sorted(np.split(ids, starts), key=lambda ids: ids.item(0)) if len(ids) else []
