"""Runs a stand-in for a signal handler before a chosen line of a call."""

import ast
import contextlib
import dis
import functools
import linecache
import os
import sys
from typing import NamedTuple

import rlparts

_TRACED = (os.path.dirname(rlparts.__file__), "<rlparts generated", contextlib.__file__)


class Line(NamedTuple):
    """The `visit`-th time that a call comes to a line, counted from 0.

    Attributes:
        after_store: Whether any object may have changed since the line before.
    """

    file: str
    number: int
    visit: int
    after_store: bool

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
    return previous in _with_blocks(frame.f_code.co_filename).get(frame.f_lineno, ())


@functools.cache
def _with_blocks(file):
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    blocks = (node for node in nodes if isinstance(node, ast.With))
    return {block.lineno: range(block.lineno, block.end_lineno + 1) for block in blocks}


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


def lines_of(call, skipped=()):
    """Run `call`, and list the lines that it came to, but for files with `skipped` names."""
    lines, visits, stored = [], {}, True

    def note(frame):
        nonlocal stored
        place = frame.f_code.co_filename, frame.f_lineno
        visits[place] = visits.get(place, -1) + 1
        lines.append(Line(*place, visits[place], stored))
        stored = False

    def note_store(code, number):
        nonlocal stored
        stored = stored or number in _storing_lines(code)

    def is_traced(file):
        return file.startswith(_TRACED) and not file.endswith(skipped)

    _run_traced(call, is_traced, note, note_store)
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
