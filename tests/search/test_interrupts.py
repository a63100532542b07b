"""After a Ctrl-C or a timer's error at any moment, a call has been made whole or not at all."""

import copy
import pickle
import random
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from rlparts import RootNoiseMixer
from tests.safety.real_signals import run_until_signal
from tests.safety.tracing import lines_of, run_with_handler
from tests.search.oracle import RICH_GAME as GAME
from tests.search.oracle import RULES, planted

KINDS = ["default", "gumbel", "own"]


def select(tree):
    return lambda: tree.select(3)


def expand(tree):
    answer = GAME.answer(*tree.select(3))
    return lambda: tree.expand(**answer)


def advance(tree):
    actions = [next(iter(going_on(tree, 0))), -1, -1]
    return lambda: tree.advance(actions, [True, False, True], simulations=7)


def replace(tree):
    return lambda: tree.replace([2, 0], **GAME.nodes(np.array([8, 9])), simulations=[3, 5])


def save(tree):
    tree.select(2)
    return lambda: pickle.dumps(tree)


CALLS = [select, expand, advance, replace, save]


def going_on(tree, root):
    return np.flatnonzero(tree.visits[root] * GAME.discounts[tree.states[root]])


def searching(kind):
    """A copy has no room to spare, so each call on it must also grow its tables."""
    tree = planted(GAME, simulations=9, rule=RULES[kind], mixer=RootNoiseMixer(seed=1))
    return GAME.simulate(tree, 4)


def future(tree):
    """All that a tree shows now, what it shows at its budget's end, and its next random numbers."""
    seen = [tree.visits, tree.selected, tree.states, tree.priors, tree.remaining]
    GAME.simulate(tree, leaves=2)
    seen += [tree.visits, tree.q_values, tree.value, tree.rng.random(), tree.mixer.rng.random()]
    return [np.asarray(each).tolist() for each in seen]


def allowed_futures(start, prepare):
    untouched, done = copy.deepcopy(start), copy.deepcopy(start)
    prepare(untouched)
    prepare(done)()
    return future(untouched), future(done)


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("prepare", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_before_any_line(kind, prepare, stride):
    start = searching(kind)
    allowed, saved = allowed_futures(start, prepare), pickle.dumps(start)
    lines = lines_of(prepare(pickle.loads(saved)), object())
    lines = [line for line in lines if line.visit == 0 or "search" in line.file][::stride]
    assert len(lines) * stride >= 30
    for line in lines:
        tree = pickle.loads(saved)
        with pytest.raises(KeyboardInterrupt):
            run_with_handler(prepare(tree), line, ctrl_c)
        assert future(tree) in allowed, str(line)


def time_out(number, frame):
    raise TimeoutError


@pytest.fixture
def alarm():
    if not hasattr(signal, "setitimer"):
        pytest.skip("needs a timer's signal")
    handler = signal.getsignal(signal.SIGALRM)
    yield
    signal.signal(signal.SIGALRM, handler)


@pytest.mark.usefixtures("alarm")
@pytest.mark.parametrize(
    ("handler", "error"),
    [(time_out, TimeoutError), (signal.default_int_handler, KeyboardInterrupt)],
    ids=["timeout", "ctrl-c"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_real_signal_at_any_moment(kind, handler, error):
    start, rng = searching(kind), random.Random(0)
    saved = pickle.dumps(start)
    for prepare in CALLS[:4]:
        allowed, landed = allowed_futures(start, prepare), 0
        call, began = prepare(pickle.loads(saved)), time.perf_counter()
        call()
        longest = time.perf_counter() - began
        for _ in range(1000):
            tree = pickle.loads(saved)
            call = SimpleNamespace(run=prepare(tree))
            try:
                swallowed = run_until_signal(call, handler, rng.uniform(1e-6, longest))
            except error:
                landed += 1
                assert future(tree) in allowed, prepare.__name__
            else:
                assert not swallowed, prepare.__name__
                longest *= 0.95  # The machine may have been busy when the call was measured.
            if landed == 12:
                break
        assert landed == 12, prepare.__name__
