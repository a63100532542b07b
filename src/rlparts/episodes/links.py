"""Which step follows which, worked out for many steps at once when it is first needed."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from rlparts.episodes.arrangement import ByStream, InTurns, Slots
from rlparts.episodes.comparer import StepComparer
from rlparts.replay.storage.memory import Extent, Memory
from rlparts.replay.storage.ring import Assignment, assigning, at_once
from rlparts.replay.storage.storage import Storage
from rlparts.saving.state import Rows, check_range
from rlparts.validation import MAX_COUNT, Array, State

MAX_STREAMS = 2**20
NO_STEP = -1

# How a step stands to the one before it on its stream.
FIRST = 0  # There is none.
NEW_EPISODE = 1  # That one had a flag, or `end_episode` came between.
UNFLAGGED_RESET = 2  # That one had no flag, but its `next_obs` is not this step's `obs`.
CONTINUES = 3

_FEW = 8  # This many steps are linked sooner one by one than by the forty calls of a batch.


class GivenLinks(NamedTuple):
    """The relations and timesteps of some steps, as a checkpoint or another buffer has them."""

    ids: range
    relations: Array
    timesteps: Array


class Links:
    """The order of steps. An `append` writes only `streams`; `catch_up` derives the rest.

    Attributes:
        streams: By slot, the stream that the step came on.
        relations: By slot, one of the four constants above.
        timesteps: By slot, how many steps of its episode came before it.
        next_in_episode: By slot, the slot of its successor, or else its own.
        next_on_stream: By slot, the same, but also across the end of an episode.
        previous_on_stream: By slot, the slot of the step before, or else its own. That step may
            have been dropped since, which the other two never are, as they are younger.
        heads: By stream, the id of its newest step, or `NO_STEP`.
        next_timesteps: By stream, the timestep that a continuing step would get, or 0 after an end.
        given: Steps that are to be linked as they were elsewhere, without being compared, if any.
        linked: The steps from this id on are yet to be linked.
        settled: The steps before this id have the `next_in_episode` that they will keep.
        due: A write that takes the ring's `next_id` past this must call `catch_up_in_time` first.
    """

    def __init__(self, storage: Storage, streams: Array) -> None:
        self._storage, self.ring, self.streams = storage, storage.ring, streams
        small = np.int32 if len(streams) < 2**31 else np.int64
        dtypes = np.uint8, np.int64, np.intp, small, small
        arrays = Memory().zeros(*(Extent(streams.shape, dtype) for dtype in dtypes))
        self.relations, self.timesteps, self.next_in_episode = arrays[:3]
        self.next_on_stream, self.previous_on_stream = arrays[3:]
        self.nbytes = sum(array.nbytes for array in [streams, *arrays])
        self.heads, self.next_timesteps = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.given: GivenLinks | None = None
        self.linked = self.settled = self.due = 0

    @property
    def comparer(self) -> StepComparer:
        return self._storage.layout.comparer  # type: ignore[attr-defined, no-any-return]

    def make_room(self, stream: int) -> None:
        while stream >= len(self.heads):
            linked, own = self.linked, vars(self)
            heads = np.append(self.heads, np.full(stream + 1, NO_STEP))
            timesteps = np.append(self.next_timesteps, np.zeros(stream + 1, np.int64))
            grown = {"heads": heads, "next_timesteps": timesteps}
            # The copies are stale if a signal handler that saves has linked steps meanwhile. With
            # the test and the write in one expression, it cannot come between them.
            own.update(grown if self.linked == linked else ())

    def unused_streams(self, count: int) -> Array:
        """Streams that have no stored step and no open episode."""
        unused = np.flatnonzero((self.heads < self.ring.first_id) & (self.next_timesteps == 0))
        return np.append(unused[:count], np.arange(count - len(unused)) + len(self.heads))

    def forget(self, streams: Array | slice | int) -> None:
        """Make the next step on each of these streams a first one."""
        self.heads[streams], self.next_timesteps[streams] = NO_STEP, 0

    def catch_up(self, until: int | None = None) -> None:
        """Link the steps that were appended since the last call, or those before an id."""
        ring, given = self.ring, self.given
        stop = ring.next_id if until is None else until
        while self.linked < stop:
            first_id = self.linked
            count = min(stop - first_id, ring.capacity - first_id % ring.capacity)
            if given and first_id in given.ids:
                count = min(count, given.ids.stop - first_id)
                self._commit(first_id, count, self._plan(first_id, count, given))
            elif count <= _FEW:
                self._commit(first_id, 1, self._plan_one(first_id))
            else:
                count = min(count, 2 * self.comparer.steps_at_once + _FEW)
                self._commit(first_id, count, self._plan(first_id, count, None))

    def catch_up_in_time(self) -> None:
        """Catch up, and set when that is next due: before a step that linking needs is dropped."""
        self.catch_up()
        ring = self.ring
        awaiting = self.heads[(self.next_timesteps > 0) & (self.heads >= ring.first_id)]
        self.settled = awaiting.item(awaiting.argmin()) if len(awaiting) else ring.next_id
        self.due = min(self.settled + ring.capacity, ring.next_id + self.comparer.steps_at_once)

    def skip(self, streams: Array, ended: Array) -> None:
        """Skip the first rows of a batch that is larger than the buffer, and drop all steps.

        The episodes on those rows' streams advance, by the flags in `ended` alone.
        """
        ring, steps = self.ring, ByStream(streams, 0)
        self.make_room(steps.streams.item(-1))
        ended, carried = ended.take(steps.order), self.next_timesteps.take(steps.streams)
        timesteps = steps.timesteps(steps.before_each(~ended, carried > 0), carried)
        plan = self._new_heads(steps, ring.next_id, timesteps, ended)
        stop = ring.next_id + len(streams)
        plan += [(vars(ring), "first_id", stop), (vars(ring), "next_id", stop)]
        self._commit(self.linked, len(streams), plan)

    def _commit(self, first_id: int, count: int, plan: list[Assignment]) -> object:
        plan.append((vars(self), "linked", first_id + count))
        assignments = assigning(plan)
        # A signal handler that saves may have done this work meanwhile. With the test and the
        # writes in one expression, it cannot come between them.
        return self.linked == first_id and at_once(assignments)

    def _plan(self, first_id: int, count: int, given: GivenLinks | None) -> list[Assignment]:
        """Return the assignments that link `count` steps, which lie in consecutive slots."""
        start = first_id % self.ring.capacity
        steps, before, has_previous = self._arrange(first_id, start, count, in_turns=given is None)
        own = steps.slots
        ended = self.comparer.ended(own)
        if given is None:
            relations, continues = self._compare(steps, before, has_previous, ended)
            timesteps = steps.timesteps(continues, self.next_timesteps.take(steps.streams))
        else:
            assert isinstance(steps, ByStream)
            rows = steps.order + (first_id - given.ids.start)
            relations = given.relations.take(rows)
            follows = relations != FIRST
            has_previous = follows if has_previous is None else follows & has_previous
            continues = has_previous & (relations == CONTINUES)
            # A step that has none stored before it keeps the timestep that it had.
            offsets = np.where(continues, self.timesteps[before.picker] + 1, 0)
            offsets[~has_previous] = given.timesteps.take(rows[~has_previous])
            timesteps = steps.count_up(continues, offsets)
        all_slots = own if isinstance(steps, InTurns) else Slots.run(start, count)
        plan: list[Assignment] = [
            (self.relations, own.picker, relations),
            (self.timesteps, own.picker, timesteps),
            *self._new_heads(steps, first_id - start, timesteps, ended),
            (self.next_on_stream, all_slots.picker, all_slots.numbers),
            (self.next_in_episode, all_slots.picker, all_slots.numbers),
        ]
        if has_previous is not None:
            plan.append((self.previous_on_stream, all_slots.picker, all_slots.numbers))
            own = Slots.at(own.numbers[has_previous])
            before = Slots.at(before.numbers[has_previous])
            continues = continues[has_previous]
        successors, (ends,) = own.numbers.copy(), (~continues).nonzero()
        successors[ends] = before.numbers[ends]
        return [
            *plan,
            (self.previous_on_stream, own.picker, before.numbers),
            (self.next_on_stream, before.picker, own.numbers),
            (self.next_in_episode, before.picker, successors),
        ]

    def _compare(
        self, steps: ByStream | InTurns, before: Slots, has_previous: Array | None, ended: Array
    ) -> tuple[Array, Array]:
        """Return each step's relation to the one before it, and whether it continues that one."""
        continues = steps.before_each(~ended, self.next_timesteps.take(steps.streams) > 0)
        relations = np.full(len(ended), CONTINUES, np.uint8)
        relations[~continues] = NEW_EPISODE
        wanted = continues
        if has_previous is not None:
            newcomers = self.heads.take(steps.streams) == NO_STEP
            relations[steps.before_each(np.zeros_like(ended), newcomers)] = FIRST
            wanted = continues & has_previous  # Where the step before is gone, its flags decide.
        resets = self.comparer.resets(before, steps.slots, wanted)
        if len(resets):
            relations[resets], continues[resets] = UNFLAGGED_RESET, False
        return relations, continues

    def _arrange(
        self, first_id: int, start: int, count: int, in_turns: bool
    ) -> tuple[ByStream | InTurns, Slots, Array | None]:
        """Return the steps, the step before each, and which have one stored (None if all do)."""
        ring, streams = self.ring, self.streams[start : start + count]
        width = self._turn_width(first_id, start, count) if in_turns else 0
        if width:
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
        stream = self.streams.item(start)
        width = first_id - self.heads.item(stream) if stream < len(self.heads) else 0
        if not 0 < width <= min(start, first_id - self.ring.first_id) or count % width:
            return 0
        if not self.repeats_round(start, count, width):
            return 0
        newest = np.arange(first_id - width, first_id, dtype=np.int64)
        heads = self.heads.take(self.streams[start : start + width])
        return width if heads.tobytes() == newest.tobytes() else 0

    def repeats_round(self, start: int, count: int, width: int) -> bool:
        """Whether `count` steps from slot `start` on have the streams of those `width` earlier."""
        earlier = self.streams[start - width : start - width + count]
        return earlier.tobytes() == self.streams[start : start + count].tobytes()

    def _new_heads(
        self, steps: ByStream | InTurns, id_of_slot_0: int, timesteps: Array, ended: Array
    ) -> list[Assignment]:
        next_timesteps = np.where(ended[steps.lasts], 0, timesteps[steps.lasts] + 1)
        return [
            (self.heads, steps.streams, steps.slots.numbers[steps.lasts] + id_of_slot_0),
            (self.next_timesteps, steps.streams, next_timesteps),
        ]

    def _plan_one(self, id_: int) -> list[Assignment]:
        """`_plan` for one step, in a tenth of the time."""
        ring, comparer, plan = self.ring, self.comparer, list[Assignment]()
        slot = id_ % ring.capacity
        stream = self.streams.item(slot)
        self.make_room(stream)
        head, timestep, before = self.heads.item(stream), self.next_timesteps.item(stream), slot
        relation = FIRST if head == NO_STEP else NEW_EPISODE
        if timestep:
            relation = CONTINUES
        if head >= ring.first_id:
            before = head % ring.capacity
            plan.append((self.next_on_stream, before, slot))
            if timestep and comparer.continues_one(before, slot):
                plan.append((self.next_in_episode, before, slot))
            elif timestep:
                relation, timestep = UNFLAGGED_RESET, 0
        plan += (
            (self.relations, slot, relation),
            (self.timesteps, slot, timestep),
            (self.previous_on_stream, slot, before),
            (self.next_on_stream, slot, slot),
            (self.next_in_episode, slot, slot),
            (self.heads, stream, id_),
            (self.next_timesteps, stream, 0 if comparer.ended_one(slot) else timestep + 1),
        )
        return plan

    def id_before(self, id_: int) -> int:
        """Return the id of the stored step before this one on its stream, or else `NO_STEP`."""
        ring = self.ring
        gap = (id_ - self.previous_on_stream.item(id_ % ring.capacity)) % ring.capacity
        return id_ - gap if 0 < gap <= id_ - ring.first_id else NO_STEP

    def is_last(self, slots: Any) -> Any:
        """Which of these steps have no successor in their episode, or none yet."""
        return self.next_in_episode[slots] == slots

    def is_open_head(self, slots: Array) -> Array:
        """Which of these steps are the newest of an episode that may yet go on."""
        streams = self.streams[slots]
        heads, ring = self.heads[streams], self.ring
        found: Array = (heads == ring.ids_at(slots)) & (self.next_timesteps[streams] > 0)
        return found

    def plan_cuts(self, cuts: Array) -> tuple[list[Assignment], Array]:
        """Return the assignments that end episodes at these slots, and the slots that follow them.

        Those start a new episode, so their timesteps change.
        """
        cut_slots, tails, timesteps = set(cuts.tolist()), [], list[int]()
        for cut in cut_slots:
            slot = cut
            for timestep in itertools.count():
                after = self.next_in_episode.item(slot)
                if after == slot or (slot != cut and slot in cut_slots):
                    break
                slot = after
                tails.append(slot)
                timesteps.append(timestep)
        moved, new_timesteps = np.array(tails, np.intp), np.array(timesteps, np.int64)
        is_head, onward = self.is_open_head(moved), self.next_on_stream[cuts]
        return [
            (self.next_in_episode, cuts, cuts),
            (self.relations, onward[onward != cuts], NEW_EPISODE),
            (self.timesteps, moved, new_timesteps),
            (self.next_timesteps, self.streams[moved[is_head]], new_timesteps[is_head] + 1),
            (self.next_timesteps, self.streams[cuts[self.is_open_head(cuts)]], 0),
        ], moved

    def episodes(self) -> list[Array]:
        """The ids of each stored episode, by its oldest step."""
        self.catch_up()
        ring = self.ring
        ids = np.concatenate(ring.stored(self.streams)).argsort(kind="stable") + ring.first_id
        slots = ids % ring.capacity
        starts = np.flatnonzero(self.next_in_episode[slots[:-1]] != slots[1:]) + 1
        return sorted(np.split(ids, starts), key=lambda ids: ids.item(0)) if len(ids) else []

    def check_valid(self) -> None:
        """Assert what holds of all stored steps once they are linked."""
        self.catch_up()
        ring, newest = self.ring, {}
        for id_ in ring.ids:
            slot = id_ % ring.capacity
            after = self.next_on_stream[slot]
            goes_on = after != slot and self.relations[after] == CONTINUES
            assert self.next_in_episode[slot] == (after if goes_on else slot)
            assert after == slot or self.id_before(int(ring.ids_at(after))) == id_
            assert after == slot or self.streams[after] == self.streams[slot]
            assert not goes_on or self.timesteps[after] == self.timesteps[slot] + 1
            newest[self.streams[slot]] = id_
        for stream in np.flatnonzero(self.heads >= ring.first_id):
            head = self.heads[stream]
            assert head == newest[stream]
            assert self.next_timesteps[stream] in (0, self.timesteps[head % ring.capacity] + 1)

    def checkpoint_state(self) -> State:
        """Describe the links. The rest follows from each step's stream, relation and timestep.

        Files call a timestep a place.
        """
        self.catch_up()
        return {name: Rows.of(parts) for name, parts in self._saved_arrays().items()} | {
            "heads": Rows.of([self.heads]),
            "next_places": Rows.of([self.next_timesteps]),
        }

    def _saved_arrays(self) -> dict[str, list[Array]]:
        arrays = {"streams": self.streams, "relations": self.relations, "places": self.timesteps}
        return {name: self.ring.stored(array) for name, array in arrays.items()}

    @contextmanager
    def restore_state(self, state: State) -> Iterator[None]:
        """Fill new links."""
        ring, saved = self.ring, self._saved_arrays()
        for name, parts in saved.items():
            state[name].copy_into(parts)
        most = 4 * (MAX_STREAMS + ring.capacity)  # A merge may give each step a stream of its own.
        heads = state["heads"].to_vector(np.int64, most)
        next_timesteps = state["next_places"].to_vector(np.int64, most)
        yield
        check_range("a stream", saved["streams"], 0, len(heads) - 1)
        check_range("a relation", saved["relations"], FIRST, CONTINUES)
        check_range("a place", [*saved["places"], next_timesteps], 0, MAX_COUNT)
        check_range("a stream's newest id", [heads], NO_STEP, ring.next_id - 1)
        self.heads, self.next_timesteps = np.full_like(heads, NO_STEP), np.zeros_like(heads)
        self.linked = ring.first_id
        for slots in ring.chunks(2**14):
            ids = range(self.linked, self.linked + len(slots))
            self.given = GivenLinks(ids, self.relations[slots], self.timesteps[slots])
            self.catch_up(ids.stop)
        self.given, stored = None, heads >= ring.first_id
        if len(next_timesteps) != len(heads) or (heads != self.heads)[stored].any():
            raise ValueError("the streams' newest steps are not those that it names")
        is_open = stored & (next_timesteps > 0)
        next_timesteps[is_open] = self.timesteps[heads[is_open] % ring.capacity] + 1
        self.heads, self.next_timesteps = heads, np.where(heads == NO_STEP, 0, next_timesteps)
