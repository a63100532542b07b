"""Ctrl-C, and a signal handler that saves, in the middle of every call that changes a buffer.

Each case traces its own call, and watches the buffer meanwhile. Both handlers come after each line
that has changed the buffer. Ctrl-C also comes in each `with` and `try` that the call then reaches.
At the lines in between, a handler would find the same buffer, and the same clean-up would follow.
A variant of a plainer call takes one in six of the lines that both have. With `RLPARTS_THOROUGH=1`,
both handlers come at every line of every call, which takes about half an hour.
"""

import contextlib
import functools
import gc
import os
import zipfile

import numpy as np
import pytest

from rlparts.replay import priorities
from tests.safety import calls, tracing
from tests.safety.kinds import KINDS, Kind

THOROUGH = bool(os.environ.get("RLPARTS_THOROUGH"))

QUICK = {  # The other cases are marked as slow.
    Kind(episodes=False, rich=False): (calls.append, calls.update_priorities, calls.draw),
    Kind(episodes=True, rich=True): (calls.append,),
}

# Ctrl-C just after a file is opened leaves its closing to the collector, which may grumble.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore:Exception ignored.*ZipFile.__del__"
)
each_call = pytest.mark.parametrize(
    "kind, prepare",
    [
        pytest.param(
            kind,
            prepare,
            id=f"{kind}-{prepare.__name__}",
            marks=() if prepare in QUICK.get(kind, ()) else pytest.mark.slow,
        )
        for kind in KINDS
        for prepare in calls.calls_of(kind)
    ],
)


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(priorities, "_TOP_SIZE", 1)  # So that a few priorities make a whole tree.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="module", autouse=True)
def keep_the_grumbling_from_other_tests():
    yield
    gc.collect()


@pytest.fixture(scope="module")
def lines_of(tmp_path_factory):
    """Gives the lines of a call. They are traced once, for both handlers."""

    @functools.cache
    def trace(kind, prepare):
        folder = tmp_path_factory.mktemp("traced")
        ready(kind, prepare, folder)[
            1
        ].run()  # Fills the caches, so every later run takes one path.
        world, call = ready(kind, prepare, folder)
        return tracing.lines_of(call.run, world.buffer)

    return trace


def ready(kind, prepare, folder):
    world = calls.World(kind, folder).fill()
    return world, prepare(world)


def chosen(lines_of, kind, prepare, matters):
    """The last visit that matters to each line. If THOROUGH, the first and the last to all."""

    def last_visits(lines):
        return {(line.file, line.number): line for line in lines}

    lines = lines_of(kind, prepare)
    if THOROUGH:
        return sorted({*last_visits(lines).values(), *last_visits(lines[::-1]).values()})
    due = last_visits(filter(matters, lines))
    plainer = [line for call in calls.VARIANTS.get(prepare, ()) for line in lines_of(kind, call)]
    shared = last_visits(filter(matters, plainer))
    own = [line for place, line in due.items() if place not in shared]
    return own + [line for place, line in due.items() if place in shared][::-6]


def press_ctrl_c():
    raise KeyboardInterrupt


@each_call
def test_ctrl_c(kind, prepare, lines_of, tmp_path, record_property):
    lines = chosen(lines_of, kind, prepare, lambda line: line.is_new_to_clean_up)
    trials = 0
    for line in lines:
        world, call = ready(kind, prepare, tmp_path)
        try:
            tracing.run_with_handler(call.run, line, press_ctrl_c)
        except KeyboardInterrupt:  # Checked in here, as a traceback keeps the call's frames alive.
            trials += 1
            with calls.naming(line):
                calls.check(kind, world.buffer, world.history, call, look_first=trials % 2)
        else:
            pytest.fail(f"no Ctrl-C came from {line}")
    record_property("trials", trials)
    assert trials


@each_call
def test_a_handler_that_saves(kind, prepare, lines_of, tmp_path, record_property):
    trials = 0
    for line in chosen(lines_of, kind, prepare, lambda line: line.after_change):
        world, call = ready(kind, prepare, tmp_path)
        handler = calls.Saver(world, then_raises=trials % 3 == 2)
        with calls.naming(line):
            try:
                tracing.run_with_handler(call.run, line, handler)
            except KeyboardInterrupt:
                calls.check(kind, world.buffer, world.history, call, look_first=trials % 2)
            else:
                calls.check_finished(kind, world.buffer, call, look_first=trials % 2)
            assert handler.has_saved
            handler.check_file(call)
        trials += 1
    record_property("trials", trials)
    assert trials


@pytest.mark.parametrize(
    "kind, prepare",
    [
        (Kind(episodes=True, rich=True), calls.append_when_sweeps_are_due),
        (Kind(episodes=True, rich=True), calls.draw_after_a_new_stream),
        (Kind(episodes=True, rich=False), calls.draw_after_a_new_stream),
    ],
)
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
    assert handler.has_saved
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
