import html

import numpy as np
import pytest

from rlparts import ValidationError
from rlparts.search import PUCT, Rule, SearchTree
from tests.search.oracle import GAME, planted


class ByPriors(Rule):
    def score(self, nodes):
        return nodes.priors / (1 + nodes.visits)


@pytest.fixture
def tree():
    """Root 1 has tried the paths 1, 1-0 (an end), 0 and 1-0 again. Root 0 has tried only 0."""
    tree = SearchTree([[3, 1], [3, 7]], [0, 0.5], simulations=[1, 4], rule=ByPriors())
    tree.select()
    tree.expand([[4, 1]] * 2, [0, 0.25], discounts=-1)
    for reward, discount in (1, 0), (0, -1), (1, 0):
        tree.select()
        tree.expand([[1, 1]], [-0.5], rewards=reward, discounts=discount)
    return tree


def test_node(tree):
    root, child = tree.node(1), tree.node(1, np.array([1]))
    assert (root.visits.tolist(), root.q_values.tolist()) == ([[1, 3]], [[0.5, -0.75]])
    assert (child.visits.tolist(), child.q_values.tolist()) == ([[2, 0]], [[1, 0]])
    assert (child.priors.tolist(), child.legal_mask.tolist()) == ([[0.8, 0.2]], [[True, True]])
    assert [*child.value, *child.raw_value, *child.depth, *child.root] == [0.75, 0.25, 1, 1]
    child.visits[:] = 9
    assert tree.node(1, [1]).visits.tolist() == [[2, 0]] and tree.node().root.tolist() == [0]


@pytest.mark.parametrize(
    "path", [[1, 0], [1, 1], [2], [-1], [2**32 + 1], [0, 0, 0], [0.5]], ids=str
)
def test_a_path_must_lead_to_a_node(tree, path):
    with pytest.raises(ValidationError, match=r"^path: "):
        tree.node(1, path)


@pytest.mark.parametrize("root", [2, -1, 0.5, None])
@pytest.mark.parametrize("method", ["node", "best_line", "describe"])
def test_a_root_must_be_one_of_the_batch(tree, method, root):
    with pytest.raises(ValidationError, match=r"^root: "):
        getattr(tree, method)(root)


def test_best_line(tree):
    assert (tree.best_line(), tree.best_line(1), planted().best_line()) == ([0], [1, 0], [])


def test_a_tie_in_the_best_line_goes_to_the_greater_q():
    tree = SearchTree([[1, 1, 1]], [0], simulations=3)
    rewards = np.array([0, 2, 1])[tree.select(3)[1]]
    tree.expand(np.ones((3, 3)), np.zeros(3), rewards=rewards)
    assert tree.best_line() == [1]


def test_describe(tree):
    assert [line.split() for line in tree.describe(1).splitlines()] == [
        ["root", "1,", "value", "-0.250"],
        ["action", "visits", "Q", "prior"],
        ["1", "3", "-0.750", "0.700"],
        ["0", "2", "1.000", "0.800"],
        ["0", "1", "0.500", "0.300"],
    ]
    assert len(tree.describe(1, depth=1).splitlines()) == 4
    with pytest.raises(ValidationError, match=r"^depth: "):
        tree.describe(depth=0)


@pytest.mark.parametrize(
    "names",
    [["<a>", "{b}"], {0: "<a>", 1: "{b}"}, np.array(["<a>", "{b}"]), lambda a: ["<a>", "{b}"][a]],
    ids=["list", "mapping", "array", "function"],
)
def test_actions_can_be_named(tree, names):
    lines = tree.describe(1, names=names).splitlines()[2:]
    assert [line[:5].rstrip() for line in lines] == ["{b}", "  <a>", "<a>"]


def test_at_most_five_branches_of_a_node_are_described():
    tree = SearchTree([range(1, 9)], [0], simulations=8)
    rewards = tree.select(8)[1]
    tree.expand(np.ones((8, 8)), np.zeros(8), rewards=rewards)
    assert [line[0] for line in tree.describe().splitlines()[2:]] == list("76543")


def test_rows_that_await_an_answer_are_not_shown():
    tree = GAME.simulate(planted(simulations=30), 6)

    def look():
        return tree.describe(depth=9), tree.best_line(), tree.node().visits.tolist(), repr(tree)

    before = look()
    assert len(tree.select(8)[1]) > 8 and look() == before


def test_a_notebook_shows_a_users_text_as_text():
    class Marked(PUCT):
        def __repr__(self):
            return "</pre><b>R&D</b>"

    tree = GAME.simulate(planted(rule=Marked()))
    for roots in 3, 0:
        text = tree._repr_html_().removeprefix("<pre>").removesuffix("</pre>")
        assert "<" not in text and "</pre><b>R&D</b>" in html.unescape(text)
        assert tree.describe() in html.unescape(text) if roots else "0 roots" in text
        tree.advance([-1] * roots, keep=[False] * roots)
