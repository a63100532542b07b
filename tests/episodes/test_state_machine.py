"""Every pairing of `EpisodeBuffer`'s features, against a naive list of episodes."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rlparts import (
    EpisodeBuffer,
    Frames,
    Hindsight,
    NStep,
    NStepRow,
    Prioritized,
    SequenceRow,
    Sequences,
    Step,
    Uniform,
    ValidationError,
)
from tests.helpers import assert_same, plain

# How three frames make a stack, the shape of a frame, and the axis that `Frames` is told.
STACKINGS = [
    (lambda frames: np.stack(frames), (8, 5), 0),
    (lambda frames: np.stack(frames, -1), (8, 5), -1),
    (lambda frames: np.concatenate(frames, -1), (4, 3, 3), 2),
    (lambda frames: np.concatenate(frames), (3, 4, 3), 0),
]
SAMPLERS = [Uniform, lambda: Uniform(replace=True, window=5), Prioritized]
views = st.sampled_from(
    [None, NStep(1, 0.5), NStep(3, 0.5), NStep(10, 0.5), Sequences(3), Sequences(10)]
)
streams = st.sampled_from([0, 0, 0, 1, 1, 5])
endings = st.sampled_from([None] * 8 + ["terminated", "truncated", "reset", "flag only"])


def goal_reward(achieved, desired):
    return (achieved - 2 * desired)[..., 0] / 4


def goal_ends(achieved, desired):
    return (achieved - desired)[..., 0] % 3 == 0


def tree_map(function, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return type(trees[0])(*(tree_map(function, *parts) for parts in zip(*trees, strict=True)))
    return None if trees[0] is None else function(*trees)


def stack(rows):
    return tree_map(lambda *leaves: np.array(leaves), *rows)


def relabelled(window, goal, terminated_fn):
    steps = []
    for step in window:
        achieved, terminated = step.next_obs["achieved_goal"], step.terminated
        if terminated_fn:
            fell = terminated and not terminated_fn(achieved, step.next_obs["desired_goal"])
            terminated = bool(fell or terminated_fn(achieved, goal))
        obs, next_obs = step.obs | {"desired_goal": goal}, step.next_obs | {"desired_goal": goal}
        reward = goal_reward(achieved, goal)
        steps.append(
            step._replace(obs=obs, next_obs=next_obs, reward=reward, terminated=terminated)
        )
        if terminated:
            break
    return steps


def viewed(view, steps):
    if view is None:
        return steps[0]
    steps = steps[: view.length]
    if isinstance(view, Sequences):
        padding = [tree_map(np.zeros_like, steps[0])] * (view.length - len(steps))
        return SequenceRow(stack(steps + padding), np.arange(view.length) < len(steps))
    reward = np.float32(sum(0.5**k * step.reward for k, step in enumerate(steps)))
    discount = 0 if steps[-1].terminated else 0.5 ** len(steps)
    first = steps[0]
    return NStepRow(first.obs, first.action, reward, steps[-1].next_obs, discount, first.extras)


class Machine(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([1, 2, 3, 5, 8, 30]),
        sampler=st.sampled_from(SAMPLERS),
        view=views,
        stacking=st.sampled_from(STACKINGS),
        frames=st.sampled_from([None, "shared", "compressed"]),
        padding=st.sampled_from(["zeros", "first", "any"]),
        strategy=st.sampled_from([None, "future", "final", "episode"]),
        terminated_fn=st.sampled_from([None, goal_ends]),
        on_disk=st.booleans(),
        extras=st.booleans(),
    )
    def start(
        self,
        capacity,
        sampler,
        view,
        stacking,
        frames,
        padding,
        strategy,
        terminated_fn,
        on_disk,
        extras,
    ):
        self.folder = tempfile.TemporaryDirectory()
        self.join, self.frame_shape, axis = stacking
        self.hindsight = strategy and Hindsight(goal_reward, strategy, 0.7, terminated_fn)
        options = {
            "frames": frames and Frames(3, axis, "pixels", compress=frames == "compressed"),
            "hindsight": self.hindsight,
            "scratch_dir": self.folder.name if on_disk else None,
        }
        self.make = lambda size, view: EpisodeBuffer(
            size, view=view, sampler=sampler(), seed=size, **options
        )
        self.buffer, self.capacity = self.make(capacity, view), capacity
        self.padding, self.extras, self.rng = padding, extras, np.random.default_rng(0)
        self.envs, self.open = {}, {}  # By stream: the frames and observation; the open episode.
        self.steps, self.episodes, self.first_id = [], [], 0  # By id: the step; its episode's ids.
        self.achieved = 0

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def frame(self):
        """Often the same as others, sometimes NaN or -0.0, sometimes incompressible."""
        frame = np.full(self.frame_shape, self.rng.choice([0, -0.0, 1, 2, np.nan]), np.float32)
        return self.rng.random(self.frame_shape, np.float32) if self.rng.random() < 0.3 else frame

    def observe(self, frames):
        self.achieved += 1
        goals = {"achieved_goal": np.array([self.achieved]), "desired_goal": np.array([-1])}
        return frames, {"pixels": self.join(frames), **goals}

    def reset(self):
        first = self.frame()
        pads = {
            "zeros": [np.zeros_like(first)] * 2,
            "first": [first] * 2,
            "any": [self.frame(), self.frame()],
        }
        return self.observe([*pads[self.padding], first])

    def play(self, stream, ending):
        """Step an env, and note in the oracle what the buffer is about to be given."""
        frames, obs = self.envs.get(stream) or self.reset()
        self.envs[stream] = self.observe([*frames[1:], self.frame()])
        flags = ending in ("terminated", "flag only"), ending == "truncated"
        reward = [0, 1, 0.5][self.rng.integers(3)]
        extras = {"value": len(self.steps)} if self.extras else None
        step = Step(obs, len(self.steps), reward, self.envs[stream][1], *flags, extras)
        self.episodes.append(self.open.setdefault(stream, []))
        self.episodes[-1].append(len(self.steps))
        self.steps.append(step)
        self.first_id = max(self.first_id, len(self.steps) - self.capacity)
        if ending:
            del self.open[stream]
            if ending != "flag only":
                del self.envs[stream]
        return step

    @rule(
        moves=st.lists(st.tuples(streams, endings), min_size=1, max_size=12), batched=st.booleans()
    )
    def append(self, moves, batched):
        ids = list(range(len(self.steps), len(self.steps) + len(moves)))
        steps, names = [self.play(*move) for move in moves], [stream for stream, _ in moves]
        if batched:
            assert self.buffer.append_batch(stack(steps), names).tolist() == ids
        else:
            assert list(map(self.buffer.append, steps, names)) == ids

    @rule(endings=st.lists(st.tuples(endings, endings), min_size=1, max_size=12))
    def step_a_vector_env(self, endings):
        for pair in endings:
            self.buffer.append_batch(stack([self.play(*move) for move in enumerate(pair)]))

    @rule(stream=streams, endings=st.lists(endings, max_size=12))
    def extend(self, stream, endings):
        self.buffer.extend((self.play(stream, ending) for ending in endings), stream)

    @rule(length=st.integers(1, 4), ending=st.sampled_from(["terminated", "truncated"]))
    def append_episode(self, length, ending):
        steps = [self.play("own", ending if k == length - 1 else None) for k in range(length)]
        observations, columns = [steps[0].obs, *(step.next_obs for step in steps)], stack(steps)
        self.buffer.append_episode(
            observations,
            columns.action,
            columns.reward,
            terminated=ending == "terminated",
            extras=columns.extras,
        )

    @rule(stream=streams)
    def end_episode(self, stream):
        self.buffer.end_episode(stream)
        self.open.pop(stream, None)

    @precondition(lambda self: self.steps)
    @rule(stream=streams)
    def fail(self, stream):
        with pytest.raises(ValidationError):
            self.buffer.append(self.steps[-1]._replace(truncated=2), stream)

    @rule(view=views)
    def assign_view(self, view):
        self.buffer.view = view

    @precondition(lambda self: len(self.steps) % 5 == 4)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.first_id = len(self.steps)

    @precondition(lambda self: self.steps)
    @rule(back=st.integers(1, 8))
    def write_back(self, back):
        id_, pixels = max(0, len(self.steps) - back), self.reset()[1]["pixels"]
        count = self.buffer.update([id_], {"reward": [0.25], "obs.pixels": pixels[None]})
        assert count == (id_ >= self.first_id)
        step = self.steps[id_]
        self.steps[id_] = step._replace(reward=0.25, obs=step.obs | {"pixels": pixels})

    @rule(way=st.integers(0, 3), growth=st.sampled_from([0, 0, 3]))
    def carry_on_in_a_copy(self, way, growth):
        old = self.buffer
        if way < 2:
            self.buffer = copy.deepcopy(old) if way else pickle.loads(pickle.dumps(old))
        else:
            old.save(Path(self.folder.name) / "b")
            self.capacity += growth
            self.buffer = self.make(self.capacity, old.view)
            self.buffer.restore(Path(self.folder.name) / "b")
        for _ in range(3 * bool(old)):
            assert_same(self.buffer.sample_batch(1), old.sample_batch(1))

    def window(self, id_):
        return [self.steps[later] for later in self.episodes[id_] if later >= id_]

    def allowed_rows(self, id_):
        yield viewed(self.buffer.view, self.window(id_))
        if self.hindsight:
            episode = self.episodes[id_]
            lowest = {"future": id_, "final": episode[-1], "episode": self.first_id}
            for source in [i for i in episode if i >= lowest[self.hindsight.strategy]]:
                goal = self.steps[source].next_obs["achieved_goal"]
                steps = relabelled(self.window(id_), goal, self.hindsight.terminated_fn)
                yield viewed(self.buffer.view, steps)

    @invariant()
    def reads_as_the_episodes_say(self):
        ids = range(self.first_id, len(self.steps))
        if ids:
            expected = stack([viewed(self.buffer.view, self.window(id_)) for id_ in ids])
            assert_same(self.buffer.get(ids), expected)
            size, seed = min(3, len(ids)), len(self.steps)
            batch, rows = self.buffer.sample_batch(size, seed), self.buffer.sample(size, seed)
            assert_same(stack(rows), batch.data)
            for id_, row in zip(batch.ids, rows, strict=True):
                assert plain(row) in map(plain, self.allowed_rows(id_))
            if isinstance(self.buffer.sampler, Prioritized):
                self.buffer.update_priorities(batch.ids, batch.ids % 7)
        assert len(self.buffer) == len(ids)
        for stored, step in zip(self.buffer, self.steps[self.first_id :], strict=True):
            assert stored.obs["pixels"].tobytes() == step.obs["pixels"].tobytes()
            assert_same(stored, step)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=120, stateful_step_count=15)
