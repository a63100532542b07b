"""Links wait for a read, but when a buffer is read changes no result and no refusal."""

import pickle

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rlparts import EpisodeBuffer, NStep, Sequences, Step, Uniform, ValidationError
from tests.helpers import exact, stack
from tests.machines import check_valid, pick, rounds, run_a_round
from tests.oracle import EpisodeOracle

VIEWS = [
    NStep(3, 0.5),
    NStep(3, 0.5),
    Sequences(4, pad="ends"),
    Sequences(3, pad=False),
    Sequences(2, before=1, stride=2),
]
CHANCES_OF_A_READ = [0, 0.1, 0.5, 1]


def outcome(read, *arguments):
    try:
        return exact(read(*arguments))
    except ValidationError as error:
        return "refused" if "8 in a row" in str(error) else str(error)


class Machine(RuleBasedStateMachine):
    """Four buffers get the same calls. Between two calls, each is read with its own chance."""

    @initialize(capacity=st.sampled_from([9, 30, 100, 400]), seed=st.integers(0, 2**32 - 1))
    def start(self, capacity, seed):
        self.rng, self.count, self.last = np.random.default_rng(seed), 0, {}
        view = pick(self.rng, VIEWS)
        self.buffers = [EpisodeBuffer(capacity, view=view) for _ in CHANCES_OF_A_READ]
        self.oracle = EpisodeOracle(capacity, Uniform(), view, None, False)

    def step(self, stream, chance_of_a_reset):
        resets = stream not in self.last or self.rng.random() < chance_of_a_reset
        self.count += 1
        obs, self.last[stream] = -self.count if resets else self.last[stream], self.count
        return Step(obs, 0, 1.0, self.count, self.rng.random() < 0.02)

    def call(self, method, *arguments):
        ids = self.oracle.ids
        for buffer, chance in zip(self.buffers, CHANCES_OF_A_READ, strict=True):
            getattr(buffer, method)(*arguments)
            if ids and self.rng.random() < chance:
                refused = outcome(buffer.get, ids[:1]) == "refused"
                assert refused == self.oracle.has_a_run()

    @rule(
        calls=st.integers(1, 20),
        width=st.integers(1, 3),
        chance_of_a_reset=st.sampled_from([0, 0.07, 0.5, 1]),
        way=st.sampled_from(["append", "vector", "any streams", "leave"]),
    )
    def write(self, calls, width, chance_of_a_reset, way):
        for time in range(calls):
            streams = {
                "vector": list(range(width)),
                "any streams": self.rng.integers(width, size=5).tolist(),
            }.get(way, [time % width])
            steps = [self.step(stream, chance_of_a_reset) for stream in streams]
            self.oracle.write_steps(steps, streams)
            if len(steps) == 1:
                self.call("append", steps[0], streams[0])
            else:
                self.call("append_batch", stack(steps), None if way == "vector" else streams)
            if way == "leave":
                self.oracle.abandon(streams[0])
                self.call("_abandon_", streams[0])
        self.compare()

    @rule(stream=st.integers(0, 2))
    def end_episode(self, stream):
        self.oracle.end_episode(stream)
        self.call("end_episode", stream)

    @rule()
    def write_a_flag(self):
        if self.oracle.ids:
            arguments = [pick(self.rng, self.oracle.ids)], {"truncated": [True]}
            self.oracle.update(*arguments)
            self.call("update", *arguments)
            self.compare()

    @rule()
    def carry_on_in_a_copy(self):
        self.buffers[2] = pickle.loads(pickle.dumps(self.buffers[2]))

    @invariant()
    def is_valid(self):
        for buffer in self.buffers:
            check_valid(buffer)

    def compare(self):
        if self.rng.random() < 0.5:
            return
        ids, seed = self.oracle.ids, int(self.rng.integers(2**32))
        expected = exact(stack([self.oracle.read(id_)[0] for id_ in ids]))
        draws = [outcome(buffer.sample_batch, 2, seed) for buffer in self.buffers]
        assert draws == draws[:1] * 4
        for buffer in self.buffers:
            assert outcome(buffer.get, ids) == ("refused" if self.oracle.has_a_run() else expected)


@rounds
def test_buffers_that_are_read_at_different_times_agree(seed):
    run_a_round(Machine, seed, steps=10)
