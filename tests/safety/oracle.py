"""Buffers with every option, and a naive model of what they hold.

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


class Model(NamedTuple):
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
        model = self
        for stream in streams:
            serial, newest = max((e.serial for e in model.entries), default=0) + 1, None
            if (id_ := model.newest(stream)) is not None:
                newest = model.entries[id_]
            goes_on = newest and newest.time < 4
            episode, time = (newest.episode, newest.time + 1) if goes_on else (serial, 0)
            flagged = time == 4 and stream != 1
            entry = Entry(serial, self.highest, 7, False, stream, episode, time, flagged)
            model = model.plus([entry._replace(**fields)])
        return model.entries[len(self.entries) :]

    def links(self):
        """Each id's predecessor in its episode or None, and its place in that episode."""
        before, places, newest = [], [], {}
        for id_, entry in enumerate(self.entries):
            last = self.entries[newest[entry.stream]] if entry.stream in newest else None
            is_open = last and not (last.flagged or last.closed)
            goes_on = is_open and (last.episode, last.time + 1) == (entry.episode, entry.time)
            before.append(newest[entry.stream] if goes_on else None)
            places.append(places[before[-1]] + 1 if goes_on else 0 if last else entry.time)
            newest[entry.stream] = id_
        return before, places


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


def distance(achieved, desired):
    return -np.abs(achieved - desired).sum(-1)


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
        sampler = Prioritized(1, epsilon=0, window=WINDOW if self.rich else None)
        options = {"sampler": sampler, "seed": 0}
        if self.rich:
            columns = {"bits": Bits(), "sparse": Sparse(), "packed": Compressed(), "note": object}
            options["spec"] = {self.prefix + key: column for key, column in columns.items()}
            options["scratch_dir"] = scratch_dir
        if not self.episodes:
            return (PassingReplay if overridden else ReplayBuffer)(CAPACITY, **options)
        options["view"] = Sequences(LENGTH, before=1, pad=not self.rich, stride=1 + self.rich)
        if self.rich:
            options["frames"] = [Frames(2, key="plain"), Frames(2, key="zipped", compress=True)]
            options["hindsight"] = Hindsight(distance, "final", ratio=1)
        return (PassingEpisodes if overridden else EpisodeBuffer)(CAPACITY, **options)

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

    @functools.lru_cache(256)  # noqa: B019
    def expect(self, model):
        ids, entries, (before, places) = model.ids, model.entries, model.links()
        after = {earlier: id_ for id_, earlier in enumerate(before)}
        drawable = ids
        if self.episodes and self.rich:
            drawable = [id_ for id_ in ids if id_ in after and places[id_] % 2 == 0]
        counted = drawable[-WINDOW:] if self.rich else drawable
        masses = tuple(entries[id_].priority * (id_ in counted) for id_ in drawable)
        rows = tuple(fingerprint(self.row(entries[id_])) for id_ in ids)
        priorities = tuple(entries[id_].priority for id_ in ids)
        sight = Sight(ids, rows, priorities, model.highest, masses, sum(masses))
        if not self.episodes:
            return sight

        def onward(id_):
            return (id_, *onward(after[id_])) if id_ in after else (id_,)

        def goal(id_):
            last = entries[onward(id_)[-1]]
            return (last.episode, last.time + 1) if self.rich else (-1, -1)

        serials = {id_: entries[id_].serial for id_ in ids}
        return sight._replace(
            episodes=tuple(onward(id_) for id_ in ids if before[id_] not in serials),
            windows=tuple(
                tuple(serials.get(i, 0) for i in (before[id_], id_, after.get(id_))) for id_ in ids
            ),
            goals=tuple(
                (id_, goal(id_)) for id_ in counted for _ in range(round(entries[id_].priority * 4))
            ),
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
