"""Refuses to follow links between steps that were appended in a way that cuts windows short."""

from __future__ import annotations

import numpy as np

from rlparts.episodes.links import NO_STEP, UNFLAGGED_RESET, Links
from rlparts.episodes.window import forward
from rlparts.validation import Array, State, check_count, invalid

RUN = 8  # This many episodes in a row are an error,
SHORT = 16  # if each ended with no flag, and has fewer steps than this.
_REMEDIES = (
    "If they really end there, set `truncated` or call `end_episode`. If several envs took turns,"
    " give each its own `stream` in `append`, or name their `streams` in `append_batch`. For"
    " `append_rollout`, time must be the first axis. If observations are normalised or augmented"
    " before they are appended, build the buffer with `trust_flags=True`. If they came through a"
    " `Writer`, keep the writer for the whole episode: a `Pool` makes a new copy for each task."
)


class Audit:
    """Raises while a stream holds `RUN` unflagged episodes in a row, each under `SHORT` steps.

    The verdict depends on the stored steps alone, and not on when they were last checked.

    Attributes:
        abandoned: The ids of the steps at which a writer left its episode open.
        widest_batch: The most rows in an `append_batch` without `streams` that was a vector env's.
        rollout_end: The last id of such a batch that held consecutive steps instead, or `NO_STEP`.
        due: No `check` can raise until the ring's `next_id` reaches this.
    """

    def __init__(self, links: Links) -> None:
        self._links = links
        self.abandoned: set[int] = set()
        self.widest_batch, self.rollout_end, self.due = 0, NO_STEP, 0
        self._suspects: list[int] = []  # The ids of unflagged ends that may complete a run.
        self._scanned = 0  # The resets before this id have been made suspects.
        self._longest_run = 0

    def _start_over(self) -> None:
        """Have the next check look at all steps again."""
        self.due, self._scanned, self._suspects = 0, 0, sorted(self.abandoned)

    def abandon(self, ids: list[int]) -> None:
        """Note that episodes end at these steps with no flag."""
        ring = self._links.ring
        if len(self.abandoned) > 2 * ring.count:
            self.abandoned = {id_ for id_ in self.abandoned if id_ >= ring.first_id}
            self._start_over()
        self.due = 0
        self._suspects += ids
        self.abandoned.update(ids)

    def note_cuts(self, cuts: Array) -> None:
        """Note that flags are about to end episodes at these slots, and so shorten what follows."""
        links, ring = self._links, self._links.ring
        self.abandoned -= set(ring.ids_at(cuts).tolist())
        if len(self._suspects) > ring.count:
            self._start_over()
        later = forward(links.next_on_stream, cuts[~links.is_last(cuts)], RUN * SHORT)
        self.due = 0
        self._suspects += set(ring.ids_at(later[links.is_last(later)]).tolist())

    def note_batch(self, rows: int) -> None:
        """Judge the newest `rows` steps, which came in an `append_batch` without `streams`."""
        links, ring = self._links, self._links.ring
        links.catch_up()
        slots = ring.slots_of(ring.ids[max(0, ring.count - rows) :])
        before = links.previous_on_stream[slots]
        continuing = (before != slots) & (links.next_in_episode[before] == slots)
        if 2 * np.count_nonzero(continuing) > rows:  # So the last such batch was no rollout either.
            self.widest_batch, self.rollout_end = rows, NO_STEP
        elif links.comparer.is_rollout(slots):
            self.due, self.rollout_end = 0, ring.next_id - 1
        else:
            self.widest_batch = max(self.widest_batch, rows)

    def check(self) -> None:
        """Raise if a stream holds a run of short, unflagged episodes, or a rollout is stored."""
        ring = self._links.ring
        if self.rollout_end >= ring.first_id:
            raise invalid(
                "streams",
                "one step of each env, in an `append_batch` without `streams`",
                "consecutive steps, so windows would be one step long",
                "Pass `streams=0` for the steps of one env, or the `streams` of several. If they"
                " really are as many envs, pass `streams=range(n)`.",
            )
        if self._links.linked > self._scanned:
            self._scan()
        spare = 0 if self._suspects else self._spare_steps()
        if spare <= 0:
            self._links.catch_up()
            self._scan()
            self._clear_suspects()
            spare = RUN - self._longest_run
        self.due = ring.next_id + spare

    def _spare_steps(self) -> int:
        """Return how many more steps it would take to complete a run, without linking any.

        Linking at each draw would slow a training loop by a third. But a run grows by at most one
        episode for each step on its stream, and not at all while the observations repeat.
        """
        ring, spare = self._links.ring, RUN - self._longest_run
        start, count = self._scanned % ring.capacity, ring.next_id - self._scanned
        if count > min(start, ring.capacity - start):
            return 0
        streams = self._links.streams[start : start + count]
        rounds = 1 + int(np.count_nonzero(streams[1:] <= streams[:-1]))  # Each has a stream once.
        if rounds < spare:
            return spare - rounds
        width, rest = divmod(count, rounds)
        in_turns = not rest and self._links.repeats_round(start, count, width)
        if in_turns and self._links.comparer.all_continue(start - width, start, count):
            self._scanned = ring.next_id
            return spare
        return 0

    def _scan(self) -> None:
        """Make a suspect of each short episode that a newly linked step ended with no flag."""
        links, ring = self._links, self._links.ring
        for span in ring.spans(max(self._scanned, ring.first_id), links.linked):
            (resets,) = (links.relations[span] == UNFLAGGED_RESET).nonzero()
            if len(resets):
                ends: Array = links.previous_on_stream[resets + span.start]
                self._suspects += ring.ids_at(ends[links.timesteps[ends] < SHORT - 1]).tolist()
        self._scanned = links.linked

    def _clear_suspects(self) -> None:
        while self._suspects:
            ends = self._run_up_to(self._suspects[-1])
            if len(ends) == RUN:
                raise self._error(ends)
            self._longest_run = max(self._longest_run, len(ends))
            self._suspects.pop()

    def _run_up_to(self, id_: int) -> list[int]:
        """Return the last ids of the short, unflagged episodes in a row that end at `id_`."""
        links, ring, ends = self._links, self._links.ring, list[int]()
        while len(ends) < RUN and id_ >= ring.first_id:
            length = links.timesteps.item(id_ % ring.capacity) + 1
            if length >= SHORT or not self.ends_unflagged(id_):
                break
            ends.append(id_)
            for _ in range(length):
                id_ = links.id_before(id_)
        return ends

    def ends_unflagged(self, id_: int) -> bool:
        """Whether an episode ends at this stored step with no flag."""
        links, slot = self._links, id_ % self._links.ring.capacity
        after = links.next_on_stream.item(slot)
        is_reset = after != slot and links.relations.item(after) == UNFLAGGED_RESET
        return is_reset or id_ in self.abandoned

    def merge(self, source: Audit) -> None:
        """Take over what is known of the newest steps, which are all of the source's."""
        theirs = source._links.ring
        offset = self._links.ring.next_id - theirs.next_id
        self.abandon([id_ + offset for id_ in source.abandoned if id_ >= theirs.first_id])
        if source.rollout_end >= theirs.first_id:
            self.rollout_end = source.rollout_end + offset

    def _error(self, ends: list[int]) -> Exception:
        stream = self._links.streams.item(ends[0] % self._links.ring.capacity)
        expected = f"episodes that end with a flag, or have {SHORT} steps or more"
        got = f"{RUN} in a row that do not, up to id {ends[0]} on stream {stream}"
        return invalid("steps", expected, got, _REMEDIES)

    def checkpoint_state(self) -> State:
        stored = sorted(id_ for id_ in self.abandoned if id_ >= self._links.ring.first_id)
        return {"widest_batch": self.widest_batch, "rollout": self.rollout_end, "abandoned": stored}

    def restore_state(self, state: State) -> None:
        newest = self._links.ring.next_id - 1
        self.widest_batch = check_count("widest_batch", state["widest_batch"], 0)
        self.rollout_end = check_count("rollout", state["rollout"], NO_STEP, newest)
        self.abandon([check_count("abandoned", i, 0, newest) for i in state["abandoned"]])
