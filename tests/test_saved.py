"""What each format version saved must open in every later release. Never rewrite these files."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rlparts import (
    PUCT,
    Bits,
    Compressed,
    DirichletNoise,
    EpisodeBuffer,
    Frames,
    GumbelRoot,
    GumbelRule,
    Hindsight,
    Mixture,
    NStep,
    Prioritized,
    ReplayBuffer,
    RootNoiseMixer,
    SearchTree,
    Sequences,
    ShapedDirichletNoise,
    Sparse,
    Step,
    ValidationError,
)
from rlparts.targets import TwoHot
from tests.helpers import assert_same, distance

SAVED = Path(__file__).parent / "saved"
VERSIONS = [1, 2, 3]
needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 2 pickled its arrays")


def row(k):
    return {
        "obs": (np.float32([k, 0.5]), k),
        "reward": k / 2,
        "note": f"step {k}",
        "moves": [k] * k,
    }


def step(k):
    stack = np.arange(k, k + 3, dtype=np.uint8).repeat(40).reshape(3, 40)
    return Step(stack[:2], k, 1.0, stack[1:], k == 2, False, {"value": k / 4})


def replay():
    return ReplayBuffer(4, seed=1, sampler=Prioritized(1, epsilon=0), spec={"moves": object})


def episodes(compress):
    return EpisodeBuffer(4, view=NStep(3, gamma=0.5), frames=Frames(2, compress=compress))


def compact_step(k):
    def obs(k):
        return {"left": np.full(3, k), "right": np.full(2, -k), "board": np.eye(8)[k]}

    extras = {"policy": np.float32([0, k, -0.0, 0]), "legal": np.arange(9) < k}
    return Step(obs(k), k, 1.0, obs(k + 1), k == 2, False, extras)


def compact():
    return EpisodeBuffer(
        5,
        view=Sequences(2, before=1, stride=2, across_episodes=True, step_ids=True),
        frames=[Frames(1, key="left"), Frames(1, key="right", compress=True)],
        spec={"obs.board": Compressed(), "extras.policy": Sparse(), "extras.legal": Bits()},
        sampler=Prioritized(window=9),
        seed=1,
    )


def opened(version, name, suffix, buffer):
    path = SAVED / f"v{version}-{name}.{suffix}"
    if suffix == "pickle":
        return pickle.loads(path.read_bytes())
    buffer.restore(path)
    return buffer


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize("version", VERSIONS)
def test_replay(version, suffix):
    """It holds rows 2 to 5 of 6, with priorities 1, 1, 0 and 6, beta 1, and an unused seed."""
    buffer = opened(version, "replay", suffix, replay())
    assert_same(list(buffer), [row(k) for k in range(2, 6)])
    assert buffer.rng.random() == np.random.default_rng(1).random()
    assert buffer.append(row(6)) == 6
    batch = buffer.sample_batch(13)
    assert sorted(batch.ids) == [3] + [5] * 6 + [6] * 6
    assert batch.weights[batch.ids.argsort()] == pytest.approx([1] + [1 / 6] * 12)


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize("name", ["frames", "compressed"])
@pytest.mark.parametrize("version", VERSIONS)
def test_episodes(version, name, suffix):
    """It holds steps 0 to 4 of one stream, less the first, and the last episode is open."""
    buffer = opened(version, name, suffix, episodes(name == "compressed"))
    assert_same(list(buffer), [step(k) for k in range(1, 5)])
    buffer.append(step(5))
    assert buffer.get([2, 3, 4, 5]).discount.tolist() == [0, 0.125, 0.25, 0.5]


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_compact_fields_and_places(version, suffix):
    """It holds steps 1 to 5 of 6, each with its number for an error, and 3 rows were drawn."""
    buffer = opened(version, "compact", suffix, compact())
    assert_same(list(buffer), [compact_step(k) for k in range(1, 6)])
    assert buffer.get_priorities([1, 5]) == pytest.approx([1, 5], abs=1e-5)
    assert (buffer.stats().drawn, buffer.stats().episodes) == (3, 2)
    buffer.append(compact_step(6))
    (batch,) = buffer.epoch(9)
    assert sorted(batch.ids.tolist()) == [[-1, 2, 3], [2, 3, 4], [4, 5, 6]]


def with_hindsight(compress):
    return EpisodeBuffer(
        10,
        seed=0,
        sampler=Prioritized(0.5, epsilon=0),
        spec={"reward": np.float32, "extras": object},
        view=NStep(3, gamma=0.5) if compress else Sequences(3),
        frames=Frames(2, axis=-1, key="pixels", compress=compress),
        hindsight=Hindsight(distance, "future" if compress else "episode"),
    )


def goal_step(stream, time):
    def observation(time):
        pixels = np.tile(np.uint8([time, time + 1]) + 50 * stream, (3, 1))
        return {"pixels": pixels, "achieved_goal": [stream, time], "desired_goal": [9, 9]}

    return Step(observation(time), time, 1, observation(time + 1), time == 3, False, {time: "text"})


@pytest.mark.parametrize("name", ["hindsight", "hindsight-compressed"])
def test_hindsight_and_two_streams(name):
    """It holds the last 5 of 6 steps of streams 0 and 2. Steps 4 and 5 have errors 0 and 9."""
    buffer = opened(1, name, "npz", with_hindsight("compressed" in name))
    assert_same(
        list(buffer), [goal_step(stream, time) for time in range(1, 6) for stream in (0, 2)]
    )
    assert buffer.get_priorities([3, 4, 5]) == pytest.approx([1, 0, 9])


def with_abandoned_episodes():
    """Seven writers in turn have left stream 0 after two steps, with their episodes open."""
    buffer = EpisodeBuffer(20, view=NStep(3, gamma=0.5), seed=1)
    for first in range(0, 14, 2):
        buffer.extend(Step(k, 0, 1.0, k + 1, False) for k in (first, first + 1))
        buffer._abandon_(0)
    return buffer


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_abandoned_episodes(suffix):
    """They still count as ends without a flag, so that an eighth is refused."""
    buffer = opened(3, "abandoned", suffix, EpisodeBuffer(20, view=NStep(3, gamma=0.5), seed=1))
    assert_same(list(buffer), list(with_abandoned_episodes()))
    buffer.append(Step(14, 0, 1.0, 15, False))
    assert buffer.get(range(15)).reward.tolist() == [1.5, 1] * 7 + [1]
    buffer.append(Step(0, 0, 1.0, 1, False))
    with pytest.raises(ValidationError, match="8 in a row"):
        buffer.get([0])


def unpickled(name, version=2):
    return opened(version, name, "pickle", None)


def doubled(data, rng):
    """The on-sample pickles name this function, so it must stay here."""
    return {"x": 2 * data["x"]}


def with_on_sample():
    buffer = ReplayBuffer(4, seed=1, on_sample=doubled)
    buffer.extend({"x": k} for k in range(6))
    buffer.sample_batch(2)
    return buffer


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_on_sample(version):
    buffer, twin = unpickled("on-sample", version), with_on_sample()
    assert_same(list(buffer), list(twin))
    assert buffer.append({"x": 6}) == twin.append({"x": 6})
    batch = buffer.sample_batch(4)
    assert_same(batch, twin.sample_batch(4))
    assert (batch.data["x"] == 2 * batch.ids).all()


def mixture():
    """One draw has widened `x`, and the next has taken rows from the float buffer alone."""
    buffers = [ReplayBuffer(4, seed=1), ReplayBuffer(4, seed=2, sampler=Prioritized())]
    buffers[0].extend({"x": k} for k in range(4))
    buffers[1].extend({"x": k + 0.5} for k in range(4))
    mixed = Mixture(buffers, [1, 1], seed=3)
    mixed.sample_batch(4)
    mixed.shares = [0, 1]
    mixed.sample_batch(3)
    return mixed


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_mixture(version):
    mixed, twin = unpickled("mixture", version), mixture()
    assert mixed.shares == (0, 1)
    assert [buffer.stats().drawn for buffer in mixed.buffers] == [2, 5]
    for shares in [0, 1], [1, 0], [1, 2]:
        mixed.shares = twin.shares = shares
        batch = mixed.sample_batch(3)
        assert_same(batch, twin.sample_batch(3))
        assert batch.data["x"].dtype == np.float64
    assert mixed.update_priorities(batch.ids, np.ones(3)) == 2


def root_parts():
    noises = DirichletNoise(0.3), DirichletNoise(total=3), ShapedDirichletNoise(5, 0.2)
    mixers = [RootNoiseMixer(0.5, noise=noise, seed=7, on_zero_mass="uniform") for noise in noises]
    for mixer in mixers:
        mixer.explore([1, 2, 3], [1, 1, 1])
    root = GumbelRoot([1, 2, 3], [1, 1, 0], 0.5, simulations=4, c_visit=9, c_scale=0.5, seed=7)
    return {"mixers": mixers, "root": root, "head": TwoHot(-3, 3, 7, "symlog")}


@needs_numpy_2
def test_root_parts():
    saved, twin = unpickled("root"), root_parts()
    for mixers in zip(saved["mixers"], twin["mixers"], strict=True):
        assert repr(mixers[0]) == repr(mixers[1])
        assert_same(*(mixer.explore([1, 2, 3], [1, 1, 1]) for mixer in mixers))
        assert_same(*(mixer.spawn(1)[0].explore([1, 2], [1, 1]) for mixer in mixers))
    for method in "next_action", "move", "improved_policy":
        calls = [getattr(parts["root"], method) for parts in (saved, twin)]
        assert_same(*(call([1, 1, 0], [0.2, 0.1, 0]) for call in calls))
    assert saved["head"] == twin["head"]
    assert saved["head"].decode(saved["head"].encode(2.5)) == pytest.approx(2.5)


# A game with three actions, whose states are numbers. These are their three forms.
AS_STATES = {
    "none": lambda numbers: None,
    "objects": lambda numbers: [SimpleNamespace(number=int(number)) for number in numbers],
    "arrays": lambda numbers: {"number": np.array(numbers), "board": np.eye(2)[np.mod(numbers, 2)]},
}
RULES = {
    "puct": PUCT(normalize="siblings", fpu=None),
    "puct-tree": PUCT(normalize="tree", fpu=0.1, forced=2),
    "gumbel": GumbelRule(max_considered=2),
}
MOMENTS = ["fresh", "searching", "selected", "advanced"]


def answer(tree, form, parents, actions):
    """Expand the selected edges. Action a leads from state n to state 3 * n + a + 1."""
    if form == "objects":
        numbers = np.array([parent.number for parent in parents])
    else:
        numbers = parents["number"] if form == "arrays" else np.arange(len(tree))
    numbers = 3 * numbers + actions + 1
    priors, states = 1 + (numbers[:, None] + np.arange(3)) % 4, AS_STATES[form](numbers)
    tree.expand(priors, np.sin(numbers), rewards=actions / 8, discounts=-1, states=states)


def finish(tree, form):
    while tree.remaining:
        answer(tree, form, *tree.select())


def report(tree):
    return {name: getattr(tree, name) for name in ("visits", "q_values", "value", "remaining")}


@needs_numpy_2
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("rule", RULES)
def test_trees(rule, moment):
    """Each has two roots, and is stored with what it reported then and at the end of its search.

    Every form of state occurs with every rule, and at every moment.
    """
    saved = unpickled("trees")[rule, moment]
    tree, form = saved["tree"], saved["form"]
    assert repr(tree.rule) == repr(RULES[rule])
    assert (tree.mixer is not None) is (rule == "puct-tree")
    assert_same(report(tree), saved["report"])
    np.testing.assert_equal(tree.states, AS_STATES[form](saved["roots"]))
    if moment == "selected":
        answer(tree, form, *saved["selected"])
    finish(tree, form)
    for name, value in report(tree).items():
        np.testing.assert_allclose(value, saved["finished"][name])
    tree.advance(tree.move(0))
    kept = tree.visits.sum(1)
    finish(tree, form)
    assert (tree.visits.sum(1) == kept + 6).all()


def rich_nodes(numbers):
    """Nodes of that game with three players, and with chance at every fourth state."""
    return {
        "priors": 1 + (numbers[:, None] + np.arange(3)) % 4,
        "values": np.sin(numbers[:, None] + np.arange(3)),
        "states": numbers,
        "chance": numbers % 4 == 3,
        "players": numbers % 3,
    }


def rich_answer(tree):
    parents, actions = tree.select(3)
    numbers = 3 * parents + actions + 1
    tree.expand(**rich_nodes(numbers), rewards=np.eye(3)[actions] / 8, discounts=numbers % 7 != 5)


def rich_tree(rule):
    """Of its three roots, one has advanced and one was replaced. Several leaves await an answer."""
    options = {"rule": RULES[rule], "mixer": RootNoiseMixer(seed=1), "seed": 2}
    tree = SearchTree(**rich_nodes(np.arange(3)), simulations=[9, 20, 12], **options)
    for _ in range(3):
        rich_answer(tree)
    tree.advance([tree.best_line()[0], -1, -1])
    tree.replace([2], **rich_nodes(np.array([3])), simulations=7)
    rich_answer(tree)
    tree.select(3)
    return tree


@needs_numpy_2
@pytest.mark.parametrize("rule", RULES)
def test_trees_with_leaves_chance_and_players(rule):
    """Each is a `rich_tree`, stored with what it reported then and at the end of its search."""
    saved = unpickled("trees", 3)[rule]
    tree = saved["tree"]
    assert repr(tree.rule) == repr(RULES[rule])
    assert_same(report(tree), saved["report"])
    assert_same((tree.selected, *tree.select()), saved["selected"])
    assert len(tree.selected) > len(tree)
    while tree.remaining:
        rich_answer(tree)
    for name, value in report(tree).items():
        np.testing.assert_allclose(value, saved["finished"][name])
