"""Memory, damaged pickles, subclasses, and machines on which nothing can be written."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rlparts
from rlparts import RootNoiseMixer, ValidationError
from rlparts.search import PUCT, GumbelRule, SearchTree
from tests.search.oracle import GAME, RICH_GAME, RULES, planted, random_game


def peak_bytes(call):
    call()  # Or loading the kernels would count.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_budget_of_ten_million_costs_only_the_nodes_that_are_made(rule):
    def search():
        tree = RICH_GAME.simulate(planted(RICH_GAME, 2, 10**7, rule=rule), 60, leaves=16)
        assert tree.remaining == 10**7 - tree.visits.sum(1).min() < 10**7 - 59
        assert len(pickle.dumps(tree)) < 1e6

    assert peak_bytes(search) < 4e6


def test_tables_that_grow_lose_nothing():
    small, large = (planted(RICH_GAME, 1, budget) for budget in (1500, 10**7))
    assert RICH_GAME.simulate(small).visits.sum() == 1500
    assert small.describe(depth=50) == RICH_GAME.simulate(large, 1500).describe(depth=50)


def test_a_long_game_forgets_the_nodes_that_it_has_left():
    game = random_game(1, 4, discounts=[-1])

    def play():
        tree = planted(game, 4, 16, states=np.arange(4))
        for _ in range(150):
            tree.advance(game.simulate(tree, leaves=16).move())

    assert peak_bytes(play) < 150 * 4 * 16 * 60  # Each node takes well over 120 bytes.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux gives it")
def test_chess_sized_trees_fit_in_255_megabytes():
    """An eighth of 256 roots, with 800 simulations and up to 60 legal moves of 4,672."""
    program = """import re, numpy as np
from rlparts.search import SearchTree
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
rng = np.random.default_rng(0)
priors = rng.random((32, 4672))
legal = priors.argsort() < rng.integers(20, 61, (32, 1))
for simulations in 1, 800:
    before = peak()
    tree = SearchTree(priors, np.zeros(32), simulations=simulations, legal_mask=legal)
    while tree.remaining:
        tree.select()
        tree.expand(priors, rng.uniform(-1, 1, 32), discounts=-1, legal_mask=legal)
print(peak() - before)"""
    assert 0 < 8 * int(subprocess.check_output([sys.executable, "-c", program])) <= 255e6


def saved_state(rule=RULES["default"]):
    tree = RICH_GAME.simulate(planted(RICH_GAME, rule=rule), 6)
    tree.select(2)
    return copy.deepcopy(tree.__getstate__())


def opened(state):
    tree = SearchTree.__new__(SearchTree)
    tree.__setstate__(state)
    return tree


def holder_of(state, path):
    *tables, name = path.split(".")
    return state["_search_"][tables[0]] if tables else state["_search_"], name


INDICES = [
    *(f"nodes.{name}" for name in ("parent", "first_edge", "edge_count", "opened", "player")),
    *("edges.action", "edges.child", "roots.remaining", "selected"),
]


@pytest.mark.parametrize("number", [-2, 10**6])
@pytest.mark.parametrize("path", INDICES)
def test_a_pickle_with_an_index_out_of_range_is_refused(path, number):
    holder, name = holder_of(state := saved_state(), path)
    holder[name][..., 0] = number
    with pytest.raises(ValidationError, match=r"^tree: "):
        opened(state)


@pytest.mark.parametrize(
    "path", [*INDICES[:-1], "nodes.q", "edges.prior", "rewards", "bounds", "states"]
)
def test_a_pickle_with_a_short_table_is_refused(path):
    holder, name = holder_of(state := saved_state(), path)
    holder[name] = holder[name][:-1]
    with pytest.raises(ValidationError):
        opened(state)


@pytest.mark.parametrize("damage", ["twice", "no budget", "cycle", "plan", "version"])
def test_a_pickle_that_contradicts_itself_is_refused(damage):
    state = saved_state(GumbelRule())
    assert len(opened(copy.deepcopy(state)).selected) > 1
    search = state["_search_"]
    if damage == "twice":
        rows = search["selected"]
        search["selected"] = rows[:, [search["nodes"]["visits"][rows[1]].argmin()] * 2]
    elif damage == "no budget":
        search["roots"]["remaining"][:] = 0
    elif damage == "cycle":
        search["edges"]["child"][0] = 0
    elif damage == "plan":
        search["plan"]["halving"] = search["plan"]["halving"][:, :, :-1]
    else:
        search["version"] += 1
    with pytest.raises(ValidationError):
        opened(state)


NAMES = [
    "_search",
    "_lock",
    "_start",
    "_options",
    "_gains",
    "_indices",
    "_states",
    "_selection",
    "_root_node",
    "_plan",
]


class Hoarder:
    def hoard(self):
        for name in NAMES:
            setattr(self, name, name)
        return self


class OwnTree(SearchTree, Hoarder):
    def __init__(self, *arguments, **options):
        self.hoard()
        super().__init__(*arguments, **options)


class OwnPUCT(PUCT, Hoarder):
    pass


class OwnGumbel(GumbelRule, Hoarder):
    pass


@pytest.mark.parametrize(("own", "plain"), [(OwnPUCT, PUCT), (OwnGumbel, GumbelRule)])
def test_ordinary_private_names_are_a_subclasss_own(own, plain):
    def play(kind, rule):
        tree = GAME.simulate(planted(kind=kind, rule=rule, mixer=RootNoiseMixer(seed=0)))
        tree = pickle.loads(pickle.dumps(tree))
        tree.advance([-1] * 3, [True, True, False])
        tree.replace([1], **GAME.nodes(np.arange(1)))
        return GAME.simulate(tree, leaves=2)

    mine, theirs = play(OwnTree, own().hoard()), play(SearchTree, plain())
    assert mine.describe(1) == theirs.describe(1)
    assert_array_equal(mine.policy(), theirs.policy())
    for holder in mine, mine.rule:
        assert [getattr(holder, name) for name in NAMES] == NAMES


@pytest.mark.slow
def test_a_search_runs_where_no_cache_can_be_written(tmp_path):
    """A file stands where each folder should be, which stops the superuser too."""
    shutil.copytree(
        os.path.dirname(rlparts.__file__),
        tmp_path / "rlparts",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (blocked := tmp_path / "rlparts" / "search" / "__pycache__").touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    program = """import rlparts
tree = rlparts.SearchTree([[1, 3]], [0], simulations=1)
tree.select()
tree.expand([[1, 1]], [0])
print(rlparts.__file__, tree.visits.tolist())"""
    environment = os.environ | folders | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-W", "error", "-c", program]
    output = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    assert output.strip() == f"{tmp_path / 'rlparts' / '__init__.py'} [[0, 1]]"
    assert not list(tmp_path.rglob("*.nbi"))
