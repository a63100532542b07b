"""Every call that changes a buffer, and the check of what it may leave when it is interrupted.

Each function in `CALLS` gets a `World` ready, and gives the call and the history after it.
"""

import contextlib
import copy
import functools
import io
import pickle
import traceback
from collections.abc import Callable
from typing import NamedTuple

from tests.safety.kinds import CAPACITY, History, fingerprint, lock_is_free, stacked


class Call(NamedTuple):
    run: Callable[[], object]
    after: History
    appends: bool = False


class World:
    """A buffer, and the history of what it holds."""

    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self.buffer, self.history = kind.new(folder), History()

    def do(self, call):
        call.run()
        self.history = call.after

    def fill(self):
        """Wrap around once, and leave some rows that no read has caught up with."""
        self.do(append(self))
        self.do(append_batch(self, [1, 0] * 4, priority=2.0))
        self.do(draw(self, 0))
        self.do(append_batch(self, [1, 0, 1, 0]))
        return self


def _options(world, entries, priority, **streams):
    options = streams if world.kind.episodes else {}
    return options if priority is None else options | {"priorities": [priority] * len(entries)}


def _appending(world, run, entries, priority=None):
    history = world.history
    if priority is not None:
        entries = [entry._replace(priority=priority) for entry in entries]
        history = history._replace(highest=max(history.highest, priority))
    return Call(run, history.plus(entries), appends=True)


def append(world, stream=0, **fields):
    entries = world.history.next_entries([stream], **fields)
    row, options = world.kind.row(entries[0]), _options(world, entries, None, stream=stream)
    return _appending(world, functools.partial(world.buffer.append, row, **options), entries)


def append_batch(world, streams=(0, 1), priority=None, **fields):
    entries = world.history.next_entries(streams, **fields)
    batch, options = world.kind.batch(entries), _options(world, entries, priority, streams=streams)
    run = functools.partial(world.buffer.append_batch, batch, **options)
    return _appending(world, run, entries, priority)


def extend(world, priority=0.5):
    entries = world.history.next_entries([0, 0])
    rows, options = map(world.kind.row, entries), _options(world, entries, priority)
    run = functools.partial(world.buffer.extend, list(rows), **options)
    return _appending(world, run, entries, priority)


def wrap_around(world):
    room = -len(world.history.entries) % CAPACITY
    if room != 1:
        world.do(append_batch(world, ([0, 1] * CAPACITY)[: (room - 1) % CAPACITY]))
    return append_batch(world, [0, 1, 0])


def oversize(world):
    return append_batch(world, [0] * (CAPACITY - 2) + [2] * 4, priority=0.5)


def widen(world):
    return append(world, value=0.5)


def first_append(world):
    world.buffer, world.history = world.kind.new(world.folder), History()
    return append(world)


def first_batch(world):
    world.buffer, world.history = world.kind.new(world.folder), History()
    return append_batch(world)


def _through_an_override(write):
    def call(world):
        world.buffer = world.kind.new(world.folder, overridden=True)
        world.history = History()
        return write(world.fill())

    call.__name__ = f"{write.__name__}_through_an_override"
    return call


def append_when_sweeps_are_due(world):
    world.do(append_batch(world, [0, 1] * 5))
    return append(world)


def append_into_gaps(world):
    world.do(append_when_sweeps_are_due(world))
    return append(world, 1)


def append_episode(world):
    kind, entries = world.kind, world.history.next_entries([len(world.history.entries) + 9] * 2)
    entries = [entries[0], entries[1]._replace(flagged=True)]
    observations = stacked([kind.observation(entries[0].episode, time) for time in range(3)])
    steps = kind.batch(entries)
    run = functools.partial(
        world.buffer.append_episode,
        *(observations, steps.action, steps.reward),
        terminated=True,
        extras=steps.extras,
        priorities=[0.5, 0.5],
    )
    return _appending(world, run, entries, 0.5)


def append_another_episode(world):
    world.do(append_episode(world))
    return append_episode(world)


@functools.cache
def _other(kind):
    """A buffer with other rows, in which only `end_episode` parts two of the steps."""
    world = World(kind, None)
    world.do(append(world, serial=500, episode=500))
    world.do(append_batch(world, [1, 0], priority=0.25))
    if kind.episodes:
        world.do(end_episode(world))
    world.do(append_batch(world, [0, 0], priority=0.75))
    return world


def merge(world):
    source, unused = _other(world.kind), len(world.history.entries)
    entries = [entry._replace(stream=(unused, entry.stream)) for entry in source.history.entries]
    return _appending(world, functools.partial(world.buffer.extend, source.buffer), entries)


def restore(world):
    source, path = _other(world.kind), world.folder / f"{world.kind}.npz"
    if not path.exists():
        source.buffer.save(path)
    return Call(functools.partial(world.buffer.restore, path), source.history)


def update(world):
    """Change every kind of column, widen two, and end an episode in its middle."""
    kind, ids = world.kind, world.history.ids[-6:-4]
    after = world.history.changed(ids, revised=True, value=0.25)
    after = after.changed(ids[:1], flagged=True)
    values = batch = kind.batch([after.entries[id_] for id_ in ids])
    if kind.episodes:
        values = {"obs": batch.obs, "terminated": batch.terminated, "extras": batch.extras}
    return Call(functools.partial(world.buffer.update, ids, values), after)


def update_priorities(world):
    ids, history = world.history.ids[::3], world.history
    after = history.changed(ids, priority=3.0)._replace(highest=max(history.highest, 3.0))
    return Call(functools.partial(world.buffer.update_priorities, ids, [3.0] * len(ids)), after)


def clear(world):
    history = world.history
    after = history.changed(range(len(history.entries)), closed=True)._replace(
        start=history.ids.stop
    )
    return Call(world.buffer.clear, after)


def end_episode(world):
    return Call(
        world.buffer.end_episode, world.history.changed([world.history.newest(0)], closed=True)
    )


def draw(world, more=0):
    """A read does what appends put off: links, starts, priorities and hindsight's index."""
    if more:
        world.do(append_batch(world, [0, 1] * more))
    return Call(functools.partial(world.buffer.sample_batch, 2), world.history)


def draw_after_many(world):
    world.do(append_batch(world, [0] * (-len(world.history.entries) % CAPACITY or CAPACITY)))
    return draw(world, 5)


def draw_after_turns(world):
    """Streams that take turns are linked by code of their own."""
    world.do(append_batch(world, [0] * (-len(world.history.entries) % CAPACITY) + [0, 1]))
    world.do(draw(world))
    world.do(stats(world))
    return draw(world, 5)


def draw_after_a_new_stream(world):
    world.do(append_batch(world, [2, 2, 0]))
    return Call(functools.partial(world.buffer.get, world.history.ids), world.history)


def stats(world):
    return Call(world.buffer.stats, world.history)


def save(world):
    return Call(functools.partial(world.buffer.save, world.folder / "saved.npz"), world.history)


def dump(world):
    return Call(functools.partial(pickle.dump, world.buffer, io.BytesIO(), 5), world.history)


def deepcopy(world):
    return Call(functools.partial(copy.deepcopy, world.buffer), world.history)


_OVERRIDDEN = list(map(_through_an_override, [extend, append_batch, merge]))
CALLS = [
    append,
    append_when_sweeps_are_due,
    append_into_gaps,
    widen,
    extend,
    append_batch,
    wrap_around,
    oversize,
    append_episode,
    append_another_episode,
    merge,
    update,
    update_priorities,
    clear,
    end_episode,
    draw,
    draw_after_many,
    draw_after_turns,
    draw_after_a_new_stream,
    stats,
    restore,
    save,
    dump,
    deepcopy,
    first_append,
    first_batch,
    *_OVERRIDDEN,
]


# Calls that are here for the lines that they add to plainer ones, and those plainer ones.
VARIANTS = {
    append_when_sweeps_are_due: [append],
    append_into_gaps: [append],
    widen: [append],
    first_append: [widen],
    first_batch: [append_batch, first_append],
    extend: [append_batch],
    wrap_around: [append_batch],
    oversize: [extend],
    append_episode: [extend],
    append_another_episode: [append_episode],
    merge: [extend],
    draw_after_many: [draw],
    draw_after_turns: [draw],
    draw_after_a_new_stream: [draw],
    **{call: [append, update_priorities] for call in _OVERRIDDEN},
}


def calls_of(kind):
    return [call for call in CALLS if kind.episodes or "episode" not in call.__name__]


def outcomes(before, call, ids):
    """The histories with these ids that an interrupted call may leave.

    A call happens wholly or not at all, but for one that appends. That may have dropped rows that
    it was to replace, and stored some of its own, the last of which may lack their `priorities=`.
    """
    after, known = call.after, len(before.entries)
    if not call.appends:
        return [history for history in (before, after) if history.ids == ids]
    if not (before.start <= ids.start <= after.start and known <= ids.stop <= after.ids.stop):
        return []
    stored = before._replace(entries=after.entries[: ids.stop], start=ids.start)
    histories = [stored._replace(highest=after.highest)]
    for first in range(known, ids.stop + 1):
        histories.append(stored.changed(range(first, ids.stop), priority=before.highest))
    return histories


def check(kind, buffer, before, call, look_first=True, laps=0):
    """Check that `buffer` is one of the outcomes, and stays so under writes. Give its history.

    Args:
        look_first: Whether reads catch up before those writes. Either may hide a fault.
        laps: How many times to overwrite all rows, so that freed room is used again.
    """
    assert lock_is_free(buffer), "the lock is still held"
    ids, rows = buffer.stored_ids(), tuple(map(fingerprint, buffer))
    histories = outcomes(before, call, ids)
    assert histories, f"it holds {ids}, between {before.ids} and {call.after.ids}"
    histories = [history for history in histories if kind.expect(history).rows == rows]
    assert histories, "a row is torn, or under another's id"
    if look_first:
        histories = _matching(kind, buffer, histories)
    later = [append, functools.partial(append_batch, streams=[1, 0, 1], priority=0.25)]
    histories = _matching(kind, buffer, _after_writes(kind, buffer, histories, later))
    for _ in range(laps * CAPACITY // 4):
        histories = _matching(kind, buffer, _after_writes(kind, buffer, histories, later))
    return histories[0]


def check_finished(kind, buffer, call, look_first=True):
    """As `check`, for a call that ran to its end."""
    return check(kind, buffer, call.after, Call(call.run, call.after), look_first)


class Saver:
    """A signal handler that saves a world's buffer."""

    def __init__(self, world, then_raises):
        self.world, self.then_raises, self.has_saved = world, then_raises, False
        self.before, self.path = world.history, world.folder / "saved.npz"

    def __call__(self, *signal_and_frame):
        self.world.buffer.save(self.path)
        self.has_saved = True
        if self.then_raises:
            raise KeyboardInterrupt

    def check_file(self, call):
        """It must hold what Ctrl-C at that point might have left."""
        if self.has_saved:
            with naming("the handler's file"):
                (restored := self.world.kind.new()).restore(self.path)
                check(self.world.kind, restored, self.before, call, look_first=False)


@contextlib.contextmanager
def naming(place):
    try:
        yield
    except Exception as error:
        # Not chained, since pytest cannot show a traceback that began in a trace function.
        origin = (
            "" if type(error) is AssertionError else traceback.format_tb(error.__traceback__)[-1]
        )
        raise AssertionError(f"{place}: {error!r}\n{origin}") from None


class _Standing(NamedTuple):
    """Enough of a `World` to make a call."""

    kind: object
    buffer: object
    history: History


def _after_writes(kind, buffer, histories, writes):
    for write in writes:
        calls = [write(_Standing(kind, buffer, history)) for history in histories]
        calls[0].run()
        histories = [call.after for call in calls]
    return histories


def _matching(kind, buffer, histories):
    sight = kind.look(buffer)
    if found := [history for history in histories if kind.expect(history) == sight]:
        return found
    parts = (zip(sight._fields, sight, kind.expect(history), strict=True) for history in histories)
    differences = ([f"{name}: {a}, not {b}" for name, a, b in each if a != b] for each in parts)
    raise AssertionError("; ".join(min(differences, key=len)))
