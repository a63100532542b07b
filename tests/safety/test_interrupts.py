"""Ctrl-C, and a signal handler that saves, before every line of every call that changes a buffer.

With `RLPARTS_THOROUGH=1`, both come at every line in every call and kind of buffer, which takes
about half an hour. By default each line gets its turn once, in the first call that comes to it.
Lines at which the buffer is the same as at their neighbours are then passed over: those of the
`STATELESS` files and, for a handler that saves and for `COPYING`, those with no store before them.
"""

import contextlib
import gc
import os
import zipfile

import numpy as np
import pytest

from rlparts.replay import priorities
from tests.safety import calls, tracing
from tests.safety.oracle import KINDS

THOROUGH = bool(os.environ.get("RLPARTS_THOROUGH"))

STATELESS = (
    *("nest.py", "validation.py", "fields.py", "fast_path.py", "spec.py", "step.py", "window.py"),
    *("equality.py", "trails.py", "arrangement.py", "encoding.py", "atomic_file.py"),
)
COPYING = (calls.restore, calls.save, calls.dump, calls.deepcopy)

# Ctrl-C just after a file is opened leaves its closing to the collector, which may grumble.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore:Exception ignored.*ZipFile.__del__"
)
each_call = pytest.mark.parametrize(
    "kind, prepare",
    [(kind, prepare) for kind in KINDS for prepare in calls.calls_of(kind)],
    ids=lambda value: getattr(value, "__name__", str(value)),
)


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(priorities, "_TOP_SIZE", 1)  # So that a few priorities make a whole tree.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class Turns:
    """Knows the lines of each call, and which of them have had their turn."""

    def __init__(self):
        self.lines, self.done = {}, set()

    def trials(self, kind, prepare, folder, handler, only_after_stores):
        """Yield each line that is due, with a fresh world and its call."""

        def ready():
            world = calls.World(kind, folder).fill()
            return world, prepare(world)

        if (kind, prepare) not in self.lines:
            ready()[1].run()  # Fills the caches, so that every later run takes one path.
            self.lines[kind, prepare] = tracing.lines_of(
                ready()[1].run, () if THOROUGH else STATELESS
            )
        lines = self.lines[kind, prepare]

        def turn(line):
            """Each kind shows other parts of what a write changes, so its steps recur in each."""
            is_step = line.after_store and line.file.endswith("contents.py")
            return handler, line[:2], is_step and prepare not in COPYING and kind

        if THOROUGH:  # The first visit to each line, and the last.
            due = {*_last_visits(lines), *_last_visits(lines[::-1])}
        else:
            wanted = [line for line in lines if line.after_store or not only_after_stores]
            due = {line for line in _last_visits(wanted) if turn(line) not in self.done}
        self.done.update(map(turn, due))
        return ((line, *ready()) for line in sorted(due))


def _last_visits(lines):
    return {line[:2]: line for line in lines}.values()


@pytest.fixture(scope="module")
def turns():
    yield Turns()
    gc.collect()  # So that no other test hears the grumbling.


def press_ctrl_c():
    raise KeyboardInterrupt


@each_call
def test_ctrl_c(kind, prepare, tmp_path, turns):
    found = turns.trials(kind, prepare, tmp_path, "raises", only_after_stores=prepare in COPYING)
    for number, (line, world, call) in enumerate(found):
        try:
            tracing.run_with_handler(call.run, line, press_ctrl_c)
        except KeyboardInterrupt:  # Checked in here, as a traceback keeps the call's frames alive.
            with calls.naming(line):
                calls.check(kind, world.buffer, world.model, call, look_first=number % 2)
        else:
            assert line.visit, f"no Ctrl-C came from {line}"  # A late visit may not recur.


@each_call
def test_a_handler_that_saves(kind, prepare, tmp_path, turns):
    found = turns.trials(kind, prepare, tmp_path, "saves", only_after_stores=True)
    for number, (line, world, call) in enumerate(found):
        handler = calls.Saver(world, then_raises=number % 3 == 2)
        with calls.naming(line):
            try:
                tracing.run_with_handler(call.run, line, handler)
            except KeyboardInterrupt:
                calls.check(kind, world.buffer, world.model, call, look_first=number % 2)
            else:
                calls.check_finished(kind, world.buffer, call, look_first=number % 2)
            assert handler.has_saved or line.visit
            handler.check_file(call)


@pytest.mark.parametrize(
    "prepare", [calls.append_when_sweeps_are_due, calls.draw_after_a_new_stream]
)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.episodes], ids=str)
def test_a_handler_that_saves_in_the_middle_of_a_line(kind, prepare, tmp_path, monkeypatch):
    """A table has been copied to grow, and the copy is yet to take its place."""
    call = prepare(world := calls.World(kind, tmp_path).fill())
    handler, grow = calls.Saver(world, then_raises=False), np.append

    def grow_and_handle(*arguments):
        monkeypatch.setattr(np, "append", grow)
        grown = grow(*arguments)
        handler()
        monkeypatch.setattr(np, "append", grow_and_handle)
        return grown

    monkeypatch.setattr(np, "append", grow_and_handle)
    call.run()
    monkeypatch.setattr(np, "append", grow)
    calls.check_finished(kind, world.buffer, call)
    handler.check_file(call)


def test_ctrl_c_in_a_save_is_not_turned_into_another_error(tmp_path, monkeypatch):
    """It comes when a member of the archive is open, and no `with` block has it yet."""
    world, members, open_member = calls.World(KINDS[0], None).fill(), [], zipfile.ZipFile.open

    def open_and_press_ctrl_c(*arguments, **options):
        members.append(open_member(*arguments, **options))
        press_ctrl_c()

    monkeypatch.setattr(zipfile.ZipFile, "open", open_and_press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        world.buffer.save(tmp_path / "saved.npz")
    with contextlib.suppress(Exception):  # Its archive is gone.
        members.pop().close()
    assert not os.listdir(tmp_path)
