"""Buffers with every option, and the history of what was written to them.

A row follows from a few numbers, so a torn one, or one under the wrong id, equals no expected row.
"""

import functools
import itertools
import threading
from typing import NamedTuple

import numpy as np

from rlparts import (
    Bits,
    Compressed,
    EpisodeBuffer,
    Frames,
    Hindsight,
    Prioritized,
    ReplayBuffer,
    Sequences,
    Sparse,
    Step,
)
from tests.helpers import distance
from tests.oracle import EpisodeOracle, Oracle

CAPACITY, WINDOW, LENGTH = 12, 7, 2
_NOISE = np.random.default_rng(0).integers(0, 256, 2**14, np.uint8)


class Entry(NamedTuple):
    """One row that was written. The fields from `stream` on matter only for steps."""

    serial: int
    priority: float
    value: float = 7
    revised: bool = False
    stream: object = 0
    episode: int = 0
    time: int = 0
    flagged: bool = False
    closed: bool = False


class History(NamedTuple):
    """Every row that was ever written, by id. Those from `start` on are stored."""

    entries: tuple = ()
    start: int = 0
    highest: float = 1.0

    @property
    def ids(self):
        return range(self.start, len(self.entries))

    def plus(self, entries):
        entries = (*self.entries, *entries)
        return self._replace(entries=entries, start=max(self.start, len(entries) - CAPACITY))

    def changed(self, ids, **fields):
        entries = (e._replace(**fields) if i in ids else e for i, e in enumerate(self.entries))
        return self._replace(entries=tuple(entries))

    def newest(self, stream):
        return max((i for i, e in enumerate(self.entries) if e.stream == stream), default=None)

    def next_entries(self, streams, **fields):
        """A step for each of `streams`. Episodes have five; every other one ends with no flag."""
        history = self
        for stream in streams:
            serial, newest = max((e.serial for e in history.entries), default=0) + 1, None
            if (id_ := history.newest(stream)) is not None:
                newest = history.entries[id_]
            goes_on = newest and newest.time < 4
            episode, time = (newest.episode, newest.time + 1) if goes_on else (serial, 0)
            flagged = time == 4 and stream != 1
            entry = Entry(serial, self.highest, 7, False, stream, episode, time, flagged)
            history = history.plus([entry._replace(**fields)])
        return history.entries[len(self.entries) :]


class Sight(NamedTuple):
    """What a buffer shows through its public calls."""

    ids: range
    rows: tuple
    priorities: tuple
    highest: float
    masses: tuple
    total: float
    episodes: tuple = ()
    windows: tuple = ()
    goals: tuple = ()


def _noise(key, size):
    return _NOISE[key * 131 % (len(_NOISE) - size) :][:size].copy()


class Kind(NamedTuple):
    """A buffer to test. One that is not `rich` has dense fields in RAM, as fast paths need."""

    episodes: bool
    rich: bool

    def __str__(self):
        return f"{'rich' if self.rich else 'dense'}-{'episodes' if self.episodes else 'replay'}"

    @property
    def prefix(self):
        return "extras." * self.episodes

    def new(self, scratch_dir=None, overridden=False):
        classes = (
            (EpisodeBuffer, PassingEpisodes) if self.episodes else (ReplayBuffer, PassingReplay)
        )
        return classes[overridden](CAPACITY, **self.options(scratch_dir))

    def options(self, scratch_dir=None):
        sampler = Prioritized(1, epsilon=0, window=WINDOW if self.rich else None)
        options = {"sampler": sampler, "seed": 0}
        if self.rich:
            columns = {"bits": Bits(), "sparse": Sparse(), "packed": Compressed(), "note": object}
            options["spec"] = {self.prefix + key: column for key, column in columns.items()}
            options["scratch_dir"] = scratch_dir
        if not self.episodes:
            return options
        options["view"] = Sequences(LENGTH, before=1, pad=not self.rich, stride=1 + self.rich)
        if self.rich:
            options["frames"] = [Frames(2, key="plain"), Frames(2, key="zipped", compress=True)]
            options["hindsight"] = Hindsight(distance, "final", ratio=1)
        return options

    def observation(self, episode, time, revised=False):
        goals = {"achieved_goal": np.array([episode, time]), "desired_goal": np.array([-1, -1])}
        if not self.rich:
            return goals
        keys = [episode * 7 + time + age + 50 * revised for age in range(2)]
        stack = np.array([_noise(key, 4) for key in keys])
        return goals | {"plain": stack, "zipped": stack + 1}

    def row(self, entry):
        return _row(self, entry._replace(priority=0, stream=0, closed=False))

    def batch(self, entries):
        return stacked([self.row(entry) for entry in entries])

    def look(self, buffer):
        ids, priorities = buffer.stored_ids(), buffer.priorities
        masses = priorities.masses(np.arange(buffer.count_drawable())).tolist()
        values = tuple(buffer.get_priorities(ids).tolist())
        rows = tuple(map(fingerprint, buffer))
        sight = Sight(ids, rows, values, priorities.highest, tuple(masses), priorities.total())
        if not self.episodes or not ids:
            return sight
        episodes = tuple(tuple(episode.ids.tolist()) for episode in buffer.episodes())
        windows = tuple(map(tuple, buffer.get(ids).steps.action.tolist()))
        goals = ()
        if sight.total:  # A row for each unit of mass, so a stratified draw has them all.
            batch = buffer.sample_batch(round(sight.total * 4))
            drawn = map(tuple, batch.data.steps.obs["desired_goal"][:, 1].tolist())
            goals = tuple(sorted(zip(batch.ids.tolist(), drawn, strict=True)))
        return sight._replace(episodes=episodes, windows=windows, goals=goals)

    def oracle(self, history):
        """Tell an oracle all that was written, and only then which rows were dropped."""
        options, room = self.options(), len(history.entries)
        if self.episodes:
            oracle = EpisodeOracle(
                room, options["sampler"], options["view"], options.get("hindsight"), False
            )
        else:
            oracle = Oracle(room, options["sampler"])
        for entry in history.entries:
            row = self.row(entry._replace(revised=False))  # Steps link as they were appended.
            if self.episodes:
                oracle.write_steps([row], [entry.stream], [entry.priority])
                if entry.closed:
                    oracle.end_episode(entry.stream)
            else:
                oracle.write([row], [entry.priority])
        oracle.rows, oracle.first_id = list(map(self.row, history.entries)), history.start
        return oracle

    @functools.lru_cache(256)  # noqa: B019
    def expect(self, history):
        """What `look` must see."""
        oracle = self.oracle(history)
        ids, counted = oracle.ids, oracle.in_window()
        masses = tuple(oracle.priorities[id_] * (id_ in counted) for id_ in oracle.drawable())
        rows = tuple(fingerprint(oracle.rows[id_]) for id_ in ids)
        priorities = tuple(oracle.priorities[id_] for id_ in ids)
        sight = Sight(ids, rows, priorities, history.highest, masses, sum(masses))
        if not self.episodes:
            return sight

        def window(id_):
            before, after = oracle.earlier(id_)[-1:], oracle.onwards(id_)[1:2]
            return tuple(oracle.rows[i[0]].action if i else 0 for i in (before, [id_], after))

        def goals(id_):
            goal = tuple(oracle.goals(id_)[0].tolist()) if self.rich else (-1, -1)
            return [(id_, goal)] * round(oracle.priorities[id_] * 4)

        return sight._replace(
            episodes=tuple(map(tuple, oracle.episodes())),
            windows=tuple(map(window, ids)),
            goals=tuple(pair for id_ in counted for pair in goals(id_)),
        )


KINDS = [Kind(*flags) for flags in itertools.product((False, True), repeat=2)]


class PassingReplay(ReplayBuffer):
    def append(self, transition):
        return super().append(transition)


class PassingEpisodes(EpisodeBuffer):
    def append(self, step, stream=0):
        return super().append(step, stream)


@functools.lru_cache(4096)
def _row(kind, entry):
    key = entry.serial + 1000 * entry.revised
    row = {"value": entry.value, "list": [float(key), entry.serial + 0.5]}
    if kind.rich:
        sparse = np.where(_noise(key, 6) > 128, entry.value, 0)
        bits, packed = _noise(key, 9) > 128, _noise(key, 500)
        row |= {"bits": bits, "sparse": sparse, "packed": packed, "note": f"row {key}"}
    if not kind.episodes:
        return row
    obs = kind.observation(entry.episode, entry.time, entry.revised)
    next_obs = kind.observation(entry.episode, entry.time + 1)
    return Step(obs, entry.serial, 1.0, next_obs, entry.flagged, False, row)


def stacked(rows):
    """Rows as a batch."""
    if isinstance(rows[0], Step):
        return Step(*map(stacked, zip(*rows, strict=True)))
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return list(rows) if isinstance(rows[0], str) else np.array(rows)


def fingerprint(value):
    """A form for `==`, in which a field that has widened still has its values."""
    if type(value) is np.ndarray:
        return value.tobytes() if value.dtype == np.uint8 else value.tolist()
    if type(value) is dict:
        return [fingerprint(item) for item in value.values()]
    return [fingerprint(item) for item in value] if type(value) is Step else value


def lock_is_free(buffer):
    """Whether another thread can use the buffer."""
    thread = threading.Thread(target=len, args=(buffer,), daemon=True)
    thread.start()
    thread.join(2)
    return not thread.is_alive()
