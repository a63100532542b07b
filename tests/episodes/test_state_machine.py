"""Every pairing of `EpisodeBuffer`'s features, against a naive oracle."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rlparts import (
    Bits,
    Compressed,
    EpisodeBuffer,
    Frames,
    Hindsight,
    NStep,
    Sequences,
    Sparse,
    Step,
    ValidationError,
)
from tests.helpers import assert_exact, at_path, exact, stack, tree_map
from tests.machines import SAMPLERS, Epoch, check_valid, pick, rounds, run_a_round, wrapped
from tests.oracle import WHOLE_EPISODES, EpisodeOracle, priorities_of
from tests.replay.documented import AsBytes, ReturnsToEnd

# How three frames make a stack, the shape of a frame, and the axis that `Frames` is told.
STACKINGS = [
    (lambda frames: np.stack(frames), (8, 5), 0),
    (lambda frames: np.stack(frames, -1), (8, 5), -1),
    (lambda frames: np.concatenate(frames, -1), (4, 3, 3), 2),
    (lambda frames: np.concatenate(frames), (3, 4, 3), 0),
]
COLUMNS = [None, Sparse(), Compressed()]
STREAMS = [0, 0, 0, 1, 1, 5]
ENDINGS = ["terminated", "truncated", "flag only", "reset", "nudge"]

seeds = st.integers(0, 2**32 - 1)


def goal_reward(achieved, desired):
    return (achieved - 2 * desired)[..., 0] / 4


def goal_reward_less_cost(achieved, desired, steps):
    assert (steps.obs["desired_goal"] == desired).all()
    assert (steps.next_obs["desired_goal"] == desired).all()
    return goal_reward(achieved, desired) - steps.action / 8


def goal_ends(achieved, desired):
    return (achieved - desired)[..., 0] % 3 == 0


def goal_ends_by_steps(achieved, desired, steps):
    return (steps.obs["achieved_goal"] - steps.obs["desired_goal"])[..., 0] % 4 == 0


class Overriding(EpisodeBuffer):
    def append(self, step, stream=0):
        return super().append(step, stream)


class FinishedReturns(ReturnsToEnd):
    pad = "ends"


def any_view(rng):
    if rng.random() < 0.35:
        n_step = [NStep(1, 0.5), NStep(3, 0.5), NStep(10, 0.5)]
        to_the_end = [ReturnsToEnd(0.5), ReturnsToEnd(1), FinishedReturns(0.5)]
        return pick(rng, [None, *n_step, *to_the_end])
    length, before = pick(rng, [1, 2, 3, 3, 10]), pick(rng, [0, 0, 1, 3])
    times = rng.integers(-before, length, 4).tolist()
    at = {
        "obs.achieved_goal": times[0],
        "terminated": times[1:],
        "next_obs.desired_goal": times[2:],
    }
    return Sequences(
        length,
        before=before,
        pad=pick(rng, [True, False, "ends"]),
        fill=pick(rng, ["zeros", "edge"]),
        at=pick(rng, [None, at, {key: times for key in at if key.startswith("obs")}]),
        stride=pick(rng, [1, 1, 1, 2, 3, 10**9]),
        across_episodes=pick(rng, [True, False]),
        step_ids=pick(rng, [True, False]),
        first_only=pick(rng, [(), (), ["obs"], ["obs.board", "reward", "truncated"]]),
        omit=pick(rng, [(), (), ["next_obs"], ["next_obs.board", "action"]]),
    )


class Envs:
    """Makes steps on any stream. Their numbers are awkward, and `board` keeps widening."""

    def __init__(self, rng):
        self.rng, self.states, self.count = rng, {}, 0
        self.join, self.frame_shape, self.axis = pick(rng, STACKINGS)
        self.padding = pick(rng, ["zeros", "first", "any"])
        self.has_extras = pick(rng, [True, False])
        optional = [key for key in ("pixels", "wrist", "shades", "legal") if rng.random() < 0.6]
        self.keys = ["board", *optional * pick(rng, [0, 1, 1])]  # Besides the goals.
        self.chance_of_an_end = pick(rng, [0.05, 0.2, 0.2, 0.5])

    def frame(self):
        """Often the same as others, sometimes NaN or -0.0, sometimes incompressible."""
        if self.rng.random() < 0.3:
            return self.rng.random(self.frame_shape, np.float32)
        return np.full(self.frame_shape, pick(self.rng, [0, -0.0, 1, 2, np.nan]), np.float32)

    def board(self):
        """All zero, fully dense or in between, in a dtype that grows as the run goes on."""
        rng = self.rng
        dtype = [np.float16, np.float32, np.float64][min(rng.integers(1 + self.count // 8), 2)]
        values = np.where(rng.random(6) < 0.3, pick(rng, [-0.0, np.nan, -np.inf]), rng.random(6))
        return np.where(rng.random(6) < pick(rng, [0, 0.3, 1]), values, 0).astype(dtype)

    def observe(self, frames):
        self.count += 1
        makers = {
            "pixels": lambda: self.join(frames),
            "wrist": lambda: np.stack(frames[1:])[:, :2].view(np.uint8),
            "board": self.board,
            "shades": lambda: self.rng.integers(256, size=3).astype(np.float32) / np.float32(255),
            "legal": lambda: self.rng.random(11) < 0.5,
        }
        goals = {"achieved_goal": np.array([self.count]), "desired_goal": np.array([-1])}
        return frames, {key: makers[key]() for key in self.keys} | goals

    def reset(self):
        first = self.frame()
        pads = {
            "zeros": [np.zeros_like(first)] * 2,
            "first": [first] * 2,
            "any": [self.frame(), self.frame()],
        }
        return self.observe([*pads[self.padding], first])

    def step(self, stream, ending="any"):
        rng = self.rng
        if ending == "any":
            ending = pick(rng, ENDINGS) if rng.random() < self.chance_of_an_end else None
        frames, obs = self.states.get(stream) or self.reset()
        frames, next_obs = self.states[stream] = self.observe([*frames[1:], self.frame()])
        if ending == "nudge":  # The next step starts where this one went, but for one number.
            key = pick(rng, self.keys)
            values = next_obs[key].copy()
            values.flat[-1] = values.flat[-1] != 1
            self.states[stream] = frames, next_obs | {key: values}
        elif ending not in (None, "flag only"):
            del self.states[stream]
        flags = ending in ("terminated", "flag only"), ending == "truncated"
        extras = {"policy": self.board(), "value": self.count} if self.has_extras else None
        return Step(obs, self.count, pick(rng, [0, 1, 0.5]), next_obs, *flags, extras)


def any_storage(rng, envs, folder):
    """Options that change how steps are kept, and nothing that can be read."""
    special = {"legal": [None, Bits(), Bits(), Sparse()], "shades": [None, AsBytes(), AsBytes()]}
    spec = {f"obs.{key}": pick(rng, special.get(key, COLUMNS)) for key in envs.keys}
    spec |= {path: pick(rng, [None] * 4 + COLUMNS) for path in ("reward", "obs.achieved_goal")}
    spec["extras.policy"] = pick(rng, COLUMNS) if envs.has_extras else None
    frames = [
        Frames(size, axis, key, compress=pick(rng, [True, False]))
        for size, axis, key in ((3, envs.axis, "pixels"), (2, 0, "wrist"))
        if key in envs.keys and rng.random() < 0.75
    ]
    shared = {f"obs.{each.key}" for each in frames}
    return {
        "spec": {path: column for path, column in spec.items() if column and path not in shared},
        "frames": frames[0] if len(frames) == 1 else frames or None,
        "scratch_dir": pick(rng, [None, None, folder]),
    }


class Pair:
    """A buffer with options drawn from `rng`, and its oracle. Each write goes to both."""

    def __init__(self, rng, envs, folder, capacity):
        self.envs, self.sampler = envs, pick(rng, SAMPLERS)
        self.kind = pick(rng, [EpisodeBuffer] * 3 + [Overriding])
        hindsight = Hindsight(
            pick(rng, [goal_reward, goal_reward_less_cost]),
            pick(rng, ["future", "final", "episode"]),
            pick(rng, [0.7, 1]),
            pick(rng, [None, goal_ends, goal_ends_by_steps]),
        )
        behaviour = {
            "view": any_view(rng),
            "hindsight": pick(rng, [None, hindsight]),
            "trust_flags": pick(rng, [False, False, False, True]),
        }
        self.oracle = EpisodeOracle(capacity, self.sampler(), **behaviour)
        self.options = behaviour | any_storage(rng, envs, folder)
        self.options["on_sample"] = pick(rng, [None, None, wrapped])
        self.seed = capacity
        self.buffer = self.new_buffer()
        # Streams that take turns, as in most loops, are linked and followed in ways of their own.
        self.regularity, self.width = pick(rng, [0, 0, 0.9]), pick(rng, [1, 2, 3])

    def new_buffer(self):
        capacity = self.oracle.capacity
        return self.kind(capacity, sampler=self.sampler(), seed=self.seed, **self.options)

    def errors(self, rng, count):
        """What to pass as `priorities=`."""
        if self.oracle.prioritized and rng.random() < 0.4:
            return rng.integers(-20, 20, count).tolist()

    def expect(self, ids, steps, streams, errors=None):
        priorities, write = priorities_of(errors), self.oracle.write_steps
        if self.kind is Overriding:
            each = [slice(k, k + 1) for k in range(len(steps))]
            expected = [write(steps[k], streams[k], priorities and priorities[k])[0] for k in each]
        else:
            expected = write(steps, streams, priorities)
        assert list(ids) == expected

    def append(self, rng, count):
        for _ in range(count):
            step = self.envs.step(stream := pick(rng, STREAMS))
            self.expect([self.buffer.append(step, stream)], [step], [stream])

    def append_batch(self, rng, count):
        streams = [pick(rng, STREAMS) for _ in range(count)]
        steps, errors = list(map(self.envs.step, streams)), self.errors(rng, count)
        ids = self.buffer.append_batch(stack(steps), streams, priorities=errors)
        self.expect(ids, steps, streams, errors)

    def step_a_vector_env(self, rng, count):
        streams = list(range(self.width))
        for _ in range(1 + count // 2):
            steps = list(map(self.envs.step, streams))
            self.expect(self.buffer.append_batch(stack(steps)), steps, streams)

    def append_rollout(self, rng, count):
        named = pick(rng, [None, [5, 0], [1]])
        times, streams = 1 + count // 3, named or list(range(self.width))
        steps = list(map(self.envs.step, streams * times))
        errors = self.errors(rng, len(steps))
        by_time = pick(rng, [lambda array: array, list])
        rollout = tree_map(lambda x: by_time(x.reshape(times, -1, *x.shape[1:])), stack(steps))
        priorities = errors and np.reshape(errors, (times, -1))
        ids = self.buffer.append_rollout(rollout, named, priorities=priorities)
        self.expect(ids, steps, streams * times, errors)

    def extend(self, rng, count):
        stream, errors, way = pick(rng, STREAMS), self.errors(rng, count), rng.integers(3)
        steps = [self.envs.step(stream) for _ in range(count)]
        if way:
            ids = self.buffer.extend(steps if way == 1 else iter(steps), stream, priorities=errors)
        else:
            ids = self.buffer.append_batch(stack(steps), streams=stream, priorities=errors)
        self.expect(ids, steps, [stream] * count, errors)

    def append_episode(self, rng, count):
        endings = [None] * (count - 1) + [pick(rng, ["terminated", "truncated"])]
        steps = [self.envs.step(WHOLE_EPISODES, ending) for ending in endings]
        observations, columns = [steps[0].obs, *(step.next_obs for step in steps)], stack(steps)
        ids = self.buffer.append_episode(
            observations if rng.random() < 0.5 else stack(observations),
            columns.action,
            columns.reward,
            terminated=steps[-1].terminated,
            extras=columns.extras,
            priorities=(errors := self.errors(rng, count)),
        )
        self.expect(ids, steps, [WHOLE_EPISODES] * count, errors)
        if self.oracle.may_have_changed_stream(ids[0]) and not self.has_a_step_before(ids[0]):
            self.oracle.detach(ids[0])

    def has_a_step_before(self, id_):
        view, self.buffer.view = self.buffer.view, Sequences(1, before=1, across_episodes=True)
        assume(not self.oracle.has_a_run())
        found, self.buffer.view = self.buffer.get([id_]).mask[0, 0], view
        return found

    def end_episode(self, rng, count):
        self.buffer.end_episode(stream := pick(rng, STREAMS))
        self.oracle.end_episode(stream)

    def abandon(self, rng, count):
        self.buffer._abandon_(stream := pick(rng, STREAMS))
        self.oracle.abandon(stream)

    def write_anyhow(self, rng, count):
        ways = [self.append, self.append_batch, self.step_a_vector_env, self.extend] * 2
        way = pick(
            rng, [*ways, self.append_rollout, self.append_episode, self.end_episode, self.abandon]
        )
        (self.step_a_vector_env if rng.random() < self.regularity else way)(rng, count)

    def merge(self, rng, source):
        errors, oracle = self.errors(rng, len(source.buffer)), self.oracle
        merge = oracle.merge_step_by_step if self.kind is Overriding else oracle.merge
        expected = merge(source.oracle, oracle.priorities_from(source.oracle, errors))
        assert self.buffer.extend(source.buffer, priorities=errors).tolist() == expected


class Machine(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([8, 1, 2, 3, 5, 12, 20, 40]), seed=seeds)
    def start(self, capacity, seed):
        self.folder, self.rng = tempfile.TemporaryDirectory(), np.random.default_rng(seed)
        self.envs, self.epoch = Envs(self.rng), None
        self.pair = Pair(self.rng, self.envs, self.folder.name, capacity)
        self.oracle = self.pair.oracle
        # Links, starts and priorities wait for a read, so reading after every call hides faults.
        self.chance_of_a_read = pick(self.rng, [0.2, 0.5, 1])
        self.pair.write_anyhow(self.rng, pick(self.rng, [1, capacity]))

    @property
    def buffer(self):
        return self.pair.buffer

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    # Writing

    @rule(counts=st.lists(st.integers(1, 4), min_size=1, max_size=3))
    def write_a_few(self, counts):
        for count in counts:
            self.pair.write_anyhow(self.rng, count)

    @rule(counts=st.lists(st.integers(5, 24), min_size=1, max_size=2))
    def write_many(self, counts):
        for count in counts:
            self.pair.write_anyhow(self.rng, count)

    @rule(count=st.integers(1, 3))
    def write_and_draw_in_turn(self, count):
        for _ in range(3):
            self.pair.write_anyhow(self.rng, count)
            self.check_draws()

    @rule(count=st.integers(1, 3))
    def write_and_read_one_step_in_turn(self, count):
        """A read that stays clear of the newest steps may leave them unlinked."""
        for _ in range(5):
            self.pair.write_anyhow(self.rng, count)
            if ids := self.oracle.ids:
                self.check_get([pick(self.rng, ids)])

    @rule(capacity=st.sampled_from([None, 3, 10]))
    def merge(self, capacity):
        source = self.pair
        if capacity:
            envs = copy.copy(self.envs)
            envs.states = {}
            source = Pair(self.rng, envs, self.folder.name, capacity)
            for count in self.rng.integers(1, 8, self.rng.integers(4)).tolist():
                source.write_anyhow(self.rng, count)
        self.pair.merge(self.rng, source)
        source.oracle.check_stats(source.buffer)

    def some_ids(self):
        """`[B]` ids, or `[B, T]` with -1. They can repeat, and be of steps that were dropped."""
        rng, ids = self.rng, self.oracle.ids
        shape = pick(rng, [(1,), (3,), (2, 3), (3, 2)])
        chosen = rng.integers(max(0, ids.start - 2), ids.stop, shape)
        return np.where(rng.random(shape) < 0.3, -1, chosen) if len(shape) == 2 else chosen

    def write_back(self, ids, values):
        shaped = {path: v.reshape(*ids.shape, *v.shape[1:]) for path, v in values.items()}
        ids_in_a_row = ids.ravel().tolist()
        assert self.buffer.update(ids, shaped) == sum(i in self.oracle.ids for i in ids_in_a_row)
        self.oracle.update(ids_in_a_row, values)

    @precondition(lambda self: self.oracle.rows)
    @rule()
    def update_values(self):
        paths = [f"{name}.{key}" for name in ("obs", "next_obs") for key in self.envs.keys]
        paths += ["reward", *["extras.policy"] * self.envs.has_extras]
        ids = self.some_ids()
        new = stack([self.envs.step("elsewhere") for _ in range(ids.size)])
        self.write_back(ids, {p: at_path(new, p) for p in paths if self.rng.random() < 0.4})

    @precondition(lambda self: self.oracle.rows)
    @rule(flags=st.sampled_from([["terminated"], ["truncated"], ["terminated", "truncated"]]))
    def update_flags(self, flags):
        ids = self.some_ids()
        self.write_back(ids, {flag: self.rng.random(ids.size) < 0.5 for flag in flags})

    @precondition(lambda self: self.oracle.rows and self.oracle.prioritized)
    @rule()
    def update_priorities(self):
        ids = self.some_ids()
        errors = np.where(ids < 0, np.nan, self.rng.integers(-50, 50, ids.shape))
        ids_in_a_row = ids.ravel().tolist()
        count = self.buffer.update_priorities(ids, errors)
        assert count == sum(id_ in self.oracle.ids for id_ in ids_in_a_row)
        self.oracle.prioritize(ids_in_a_row, priorities_of(errors.ravel().tolist()))

    @precondition(lambda self: self.oracle.rows)
    @rule(way=st.integers(0, 4))
    def fail(self, way):
        good, stream = self.envs.step("elsewhere"), pick(self.rng, STREAMS)
        bad, id_ = good._replace(truncated=2), len(self.oracle.rows) - 1
        with pytest.raises(ValidationError):
            if way == 0:
                self.buffer.update([id_], {"terminated": [True], "obs.board": np.ones((1, 7))})
            elif way == 1:
                self.buffer.extend([good], stream, priorities=[np.nan])
            elif way == 3:
                parts = [good.obs, good.next_obs], [0], [[1, 2]]
                self.buffer.append_episode(*parts, terminated=True, extras=stack([good]).extras)
            elif way == 2 and self.pair.kind is EpisodeBuffer:
                self.buffer.append_batch(stack([good, bad]), stream)
            else:
                self.buffer.append(bad, stream)

    @precondition(
        lambda self: self.oracle.ids and self.pair.options["spec"].get("obs.legal") == Bits()
    )
    @rule(way=st.integers(0, 2))
    def have_a_column_refuse_a_step_that_widens_the_others(self, way):
        step = self.envs.step("elsewhere")
        obs = step.obs | {"board": np.full(6, 0.1), "legal": np.full(11, 2)}
        bad, stream = step._replace(obs=obs, reward=0.1), pick(self.rng, STREAMS)
        with pytest.raises(ValidationError, match="legal"):
            if way == 0:
                self.buffer.append(bad, stream)
            elif way == 1:
                self.buffer.append_batch(stack([bad] * 3), stream)
            else:
                self.buffer.update(self.oracle.ids[-1:], {"obs": stack([obs]), "truncated": [True]})

    @precondition(lambda self: len(self.oracle.rows) % 5 == 4)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.oracle.clear()

    @rule(window=st.sampled_from([None, 1, 3, 9]))
    def assign_a_view_or_a_window(self, window):
        if self.rng.random() < 0.6:
            self.buffer.view = self.oracle.view = any_view(self.rng)
        else:
            self.buffer.sampler.window = self.oracle.window = window

    @rule(way=st.integers(0, 3), spare=st.sampled_from([None, 0, 3]))
    def carry_on_in_a_copy(self, way, spare):
        old, path, self.epoch = self.buffer, Path(self.folder.name) / "buffer.npz", None
        if way < 2:
            self.pair.buffer = copy.deepcopy(old) if way else pickle.loads(pickle.dumps(old))
        else:
            old.save(path)
            if spare is not None:
                self.oracle.capacity = max(1, len(old)) + spare
            self.pair.buffer = self.pair.new_buffer()
            self.buffer.restore(path)
        if self.oracle.in_window() and not self.oracle.refuses(True) and self.rng.random() < 0.5:
            batch = self.buffer.sample_batch(1)
            assert_exact(batch, old.sample_batch(1))
            self.oracle.count_as_drawn(self.drawn_ids(batch))

    # Reading

    def check_refusal(self, draws=True):
        """Tell whether the oracle refuses this kind of read, and see that the buffer does too."""
        if not self.oracle.refuses(draws):
            return False
        with pytest.raises(ValidationError, match="8 in a row"):
            self.buffer.sample_batch(1) if draws else self.buffer.get(self.oracle.ids[:1])
        return True

    def drawn_ids(self, batch):
        view = self.oracle.view
        return (batch.ids[:, view.before] if view and view.step_ids else batch.ids).tolist()

    def check_rows(self, batch):
        data = batch.data["wrapped"] if self.pair.options["on_sample"] else batch.data
        for k, id_ in enumerate(self.drawn_ids(batch)):
            row = tree_map(lambda leaf, k=k: leaf[k], data), batch.ids[k]
            allowed = (self.oracle.read(id_, goal) for goal in self.oracle.goals(id_))
            if exact(row) not in map(exact, allowed):
                assert_exact(row, self.oracle.read(id_))
                pytest.fail(f"step {id_} was not relabelled")

    def check_draws(self):
        buffer, oracle = self.buffer, self.oracle
        oracle.check_ids_and_priorities(buffer)
        if self.check_refusal():
            return
        oracle.check_too_few(buffer)
        if not (size := min(3, len(oracle.in_window()))):
            return
        batch = buffer.sample_batch(size, seed := int(self.rng.integers(2**32)))
        ids, weights = oracle.draw(size, seed)
        assert self.drawn_ids(batch) == ids
        np.testing.assert_allclose(batch.weights, weights, 1e-6)
        assert_exact(stack(buffer.sample(size, seed)), batch.data)
        unseeded = buffer.sample_batch(size)
        oracle.check_unseeded(self.drawn_ids(unseeded), unseeded.weights)
        oracle.count_as_drawn(ids * 2 + self.drawn_ids(unseeded))
        self.check_rows(pick(self.rng, [batch, unseeded]))

    @rule(size=st.integers(1, 4), drop_last=st.booleans())
    def go_through_an_epoch(self, size, drop_last):
        for _ in range(3):
            if self.check_refusal():
                self.epoch = None
                break
            self.epoch = self.epoch or Epoch(self.buffer, self.oracle, size, drop_last)
            if (batch := self.epoch.next_batch(self.drawn_ids)) is None:
                self.epoch = None
                break
            self.check_rows(batch)
            if self.rng.random() < 0.5:
                self.pair.write_anyhow(self.rng, 1)

    def check_episodes(self):
        batches, episodes = list(self.buffer.episodes()), self.oracle.episodes()
        assert [batch.ids.tolist() for batch in batches] == episodes
        for batch, ids in zip(batches, episodes, strict=True):
            assert_exact(batch.data, stack([self.oracle.rows[id_] for id_ in ids]))
            assert batch.weights.tolist() == [1] * len(ids)

    def check_get(self, ids=None):
        if (ids := ids or self.oracle.ids) and not self.check_refusal(draws=False):
            assert_exact(self.buffer.get(ids), stack([self.oracle.read(id_)[0] for id_ in ids]))

    def check_indexing(self):
        assert_exact(tuple(self.buffer), tuple(self.oracle.rows[self.oracle.first_id :]))

    def check_stats(self):
        self.oracle.check_stats(self.buffer)

    @invariant()
    def reads_as_the_oracle_says(self):
        check_valid(self.buffer)
        assert self.buffer.stored_ids() == self.oracle.ids
        if self.rng.random() < self.chance_of_a_read:
            checks = [self.check_draws, self.check_get, self.check_stats]
            checks.append(pick(self.rng, [self.check_episodes, self.check_indexing]))
            for k in self.rng.permutation(4)[:3]:  # Any of them may be the first to link.
                checks[k]()


@rounds
def test_against_the_oracle(seed, monkeypatch):
    monkeypatch.setattr("rlparts.replay.storage.ring._BLOCK", 4)  # So that there are several.
    run_a_round(Machine, seed, steps=15)
