"""Runs a stand-in for a signal handler before a chosen line of a call."""

import ast
import contextlib
import dis
import functools
import gc
import linecache
import mmap
import os
import sys
import threading
from typing import NamedTuple

import numpy as np

import rlparts

_TRACED = (os.path.dirname(rlparts.__file__), "<rlparts generated", contextlib.__file__)
_LOCK = type(threading.RLock())


class Line(NamedTuple):
    """The `visit`-th time that a call comes to a line, counted from 0.

    Attributes:
        after_change: Whether the buffer has changed since the line before, or there was none.
        is_new_to_clean_up: Whether no line since that change had this innermost `with` or `try`,
            with the lock as it is here.
    """

    file: str
    number: int
    visit: int
    after_change: bool
    is_new_to_clean_up: bool

    def __str__(self):
        text = linecache.getline(self.file, self.number).strip()
        return f"{os.path.basename(self.file)}:{self.number} (visit {self.visit}) `{text}`"


def _run_traced(call, is_traced, at_line, after_line=lambda code, number: None):
    """Call `at_line(frame)` before each line of a traced file at which a signal can be handled."""

    def enter(frame, event, argument):
        if not is_traced(frame.f_code.co_filename):
            return None
        previous = frame.f_lineno  # In a generator that resumes, that is its `yield`.

        def step(frame, event, argument):
            nonlocal previous
            after_line(frame.f_code, previous)
            if event == "line":
                if not _is_artefact(frame, previous):
                    at_line(frame)
                previous = frame.f_lineno
            return step

        return step

    outer = sys.gettrace()
    sys.settrace(enter)
    try:
        call()
    finally:
        sys.settrace(outer)


def _is_artefact(frame, previous):
    """Whether only a trace function can raise here.

    Python reports a `with` line again between the end of its block and the call of `__exit__`, and
    reports `try:`, which does nothing. An exception from there skips `__exit__` in any program, so
    the interpreter handles no signal there. The lines on both sides are interrupted, and
    real_signals.py covers what lies between lines.
    """
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "NOP":
        return True
    return previous in _blocks(frame.f_code.co_filename, ast.With).get(frame.f_lineno, ())


@functools.cache
def _blocks(file, statement):
    """The lines of each such statement in a file, by its first line."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    blocks = (node for node in nodes if isinstance(node, statement))
    return {block.lineno: range(block.lineno, block.end_lineno + 1) for block in blocks}


@functools.cache
def _block_at(file, number):
    blocks = _blocks(file, ast.With | ast.Try).items()
    return max((first for first, lines in blocks if number in lines[1:]), default=None)


def _innermost_block(frame):
    """The first `with` or `try` of rlparts that an exception from here comes to."""
    while frame and (file := frame.f_code.co_filename).startswith(_TRACED):
        if file != contextlib.__file__ and (first := _block_at(file, frame.f_lineno)):
            return file, first
        frame = frame.f_back


@functools.cache
def _storing_lines(code):
    """Those that assign to an attribute or an item, or make a call for its effect alone."""
    stores = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "POP_TOP")
    offsets = [
        op.offset
        for op in dis.get_instructions(code)
        if op.opname in stores or op.argval in ("pop", "run")
    ]
    lines = {n for start, end, n in code.co_lines() if any(start <= at < end for at in offsets)}
    return set() if code.co_name == "__init__" else lines


class _Watch:
    """Notices a change in anything that can be reached from a buffer."""

    def __init__(self, buffer):
        self._buffer = buffer
        self._start_over()

    def _start_over(self):
        self._holders, self._arrays, self._maps, self._locks = [], [], [], []
        lists = {np.ndarray: self._arrays, mmap.mmap: self._maps, _LOCK: self._locks}
        seen, left = set(), [self._buffer]
        for value in left:
            if id(value) not in seen:
                seen.add(id(value))
                if type(value) in lists:
                    lists[type(value)].append(value)
                elif _is_holder(type(value)) or value is self._buffer:
                    self._holders.append(value)
                    left += gc.get_referents(value)
        self._held = gc.get_referents(*self._holders)  # Kept, so that no id is used again.
        self._state = self._look()

    def _look(self):
        data = [*map(np.ndarray.tobytes, self._arrays), *map(bytes, self._maps)]
        return list(map(id, gc.get_referents(*self._holders))), data

    def has_changed(self):
        """Since the last call."""
        changed = self._look() != self._state
        if changed:
            self._start_over()
        return changed

    def locks(self):
        return repr(self._locks)


@functools.cache
def _is_holder(kind):
    """Whether this is a container, or a class of rlparts that is not frozen."""
    is_ours = kind.__module__.startswith("rlparts.") and "frozen" not in kind.__setattr__.__name__
    return is_ours or kind in (dict, list, set, tuple)


def lines_of(call, buffer):
    """Run `call`, and list the lines that it came to."""
    lines, visits, guards, stored, watch = [], {}, set(), False, _Watch(buffer)

    def note(frame):
        nonlocal stored
        place = frame.f_code.co_filename, frame.f_lineno
        visits[place] = visits.get(place, -1) + 1
        changed, stored = not lines or (stored and watch.has_changed()), False
        if changed:
            guards.clear()
        guard = _innermost_block(frame), watch.locks()
        lines.append(Line(*place, visits[place], changed, guard not in guards))
        guards.add(guard)

    def note_store(code, number):
        nonlocal stored
        stored = stored or number in _storing_lines(code)

    _run_traced(call, lambda file: file.startswith(_TRACED), note, note_store)
    return lines


def run_with_handler(call, line, handler):
    """Run `call`, and `handler` before that line."""
    visits = 0

    def count(frame):
        nonlocal visits
        if frame.f_lineno == line.number:
            visits += 1
            if visits == line.visit + 1:
                handler()

    _run_traced(call, line.file.__eq__, count)
