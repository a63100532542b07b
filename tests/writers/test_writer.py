"""Writers in the inbox's own process, against a buffer that gets the same calls directly."""

import copy
import dataclasses
import gc
import os
import pickle
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlparts import (
    Bits,
    Column,
    EpisodeBuffer,
    Frames,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sequences,
    Sparse,
    Step,
    Uniform,
    ValidationError,
)
from rlparts.writers import Inbox, Writer, connection
from rlparts.writers.write import WritePickler
from tests.helpers import assert_same
from tests.writers.workers import open_descriptors, step, steps, walk


class Pair(NamedTuple):
    a: Any
    b: Any


@dataclasses.dataclass
class Box:
    content: Any


def assert_same_rows(actual, expected):
    """Also of the same types, down to whether a number is Python's."""
    assert repr(list(actual)) == repr(list(expected))


def lengths(buffer):
    """For each stored step, how many steps its episode has from there on."""
    buffer.view = Sequences(len(buffer))
    return buffer.get(buffer.stored_ids()).mask.sum(1).tolist()


ROWS = {
    "dict": lambda x: {"obs": np.full((2, 3), x, np.float32).T, "action": x, "done": x > 1},
    "int or float": lambda x: [x if x % 2 else x + 0.5, np.int8(x)],
    "bare": lambda x: x,
    "bare array": lambda x: np.full((), x),
    "nested": lambda x: Pair({"k": (x, 1.0), 3: {}}, Box(np.zeros(0))),
    "lists": lambda x: {"floats": [x / 2, 1.0], "ints": [x, 1], "both": [[x], [0.5]]},
    "list of floats": lambda x: {"floats": [x / 2, 1.0]},
    "key order": lambda x: {"a": x, "b": -x} if x % 2 else {"b": -x, "a": x},
    "text": lambda x: {"x": x, "note": "odd" if x % 2 else None},
    "none": lambda x: {"x": x, "nothing": None},
    "huge": lambda x: {"x": 2**63 + x},
    "other byte order": lambda x: {"x": np.full(2, x, ">i4")},
    "step": lambda x: Step(x, 0, 1.0, x + 1, False),
}


@pytest.mark.parametrize("name", ROWS)
def test_every_kind_of_row_is_stored_as_if_it_were_appended_directly(name):
    buffer, oracle = ReplayBuffer(50), ReplayBuffer(50)
    rows = [ROWS[name](x) for x in range(12)]
    with Inbox(buffer) as inbox:
        for target in inbox.writer(), oracle:
            for row in rows:
                target.append(row)
            for part in rows[:4], rows[4:10:2], rows[1:2], [], rows[::2]:
                target.extend(part)
    assert_same_rows(buffer, oracle)


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])
def test_only_the_first_write_of_each_form_is_pickled(kind, monkeypatch):
    pickled, dumps = [], WritePickler.dumps
    monkeypatch.setattr(WritePickler, "dumps", lambda x: pickled.append(x[0].method) or dumps(x))
    row = step(0, 0) if kind is EpisodeBuffer else step(0, 0)._asdict()
    batch = steps(0, 0, 2) if kind is EpisodeBuffer else steps(0, 0, 2)._asdict()
    with Inbox(kind(50)) as inbox:
        writer = inbox.writer()
        for _ in range(3):
            with pytest.raises(ValidationError):
                writer.append_batch({"ragged": np.ones(2), "other": np.ones(3)})
            writer.append(row)
            writer.extend([row, row])
            writer.append_batch(batch)
    assert pickled == ["append", "extend", "append_batch"] and len(inbox) == 15


def test_fields_that_are_pinned_to_object_keep_their_objects():
    spec = {"moves": object, "pair": object}
    buffer, oracle = ReplayBuffer(50, spec=spec), ReplayBuffer(50, spec=spec)
    with Inbox(buffer) as inbox:
        for target in inbox.writer(), oracle:
            for x in range(4):
                target.append({"pair": (x, 1), "moves": np.arange(x)})
            target.append_batch({"pair": ((1, 2), (3, 4), (5, 6)), "moves": [[1], [2, 3], None]})
    assert_same_rows(buffer, oracle)


CALLS = st.tuples(
    st.integers(0, 2),
    st.sampled_from(["append", "extend", "append_batch", "append_episode", "end_episode", "flush"]),
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([False] * 4 + [True])), max_size=4),
    st.booleans(),
    st.integers(1, 3),
)


def make_call(target, method, rows, priorities, tag, offset):
    """Every observation is 0, so that nothing but streams and flags tells episodes apart."""
    streams, ended = [offset + stream for stream, _ in rows], [end for _, end in rows]
    items = [Step(0, tag + k, 0.5, 0, end) for k, end in enumerate(ended)]
    options = {"priorities": np.arange(len(rows)) + 0.5} if priorities else {}
    if method == "append":
        for item, stream in zip(items, streams, strict=True):
            target.append(item, stream)
    elif method == "extend":
        target.extend(items, offset, **options)
    elif method == "append_batch":
        zeros, actions = np.zeros(len(rows), int), tag + np.arange(len(rows))
        batch = Step(zeros, actions, zeros + 0.5, zeros, np.array(ended, bool))
        target.append_batch(batch, np.array(streams, int), **options)
    elif method == "append_episode" and rows:
        actions, rewards = [item.action for item in items], [0.5] * len(rows)
        target.append_episode([0] * (len(rows) + 1), actions, rewards, terminated=True, **options)
    elif method == "end_episode":
        target.end_episode(offset)
    elif method == "flush" and isinstance(target, Writer):
        target.flush()


@settings(max_examples=60)
@given(st.lists(CALLS, max_size=25), st.sampled_from([512, 2**22]))
def test_any_calls_of_three_writers_match_the_oracle(calls, page_bytes):
    buffer, oracle = (EpisodeBuffer(40, view=Sequences(5), sampler=Prioritized()) for _ in "ab")
    with pytest.MonkeyPatch.context() as patch, Inbox(buffer) as inbox:
        patch.setattr(connection, "PAGE_BYTES", page_bytes)
        first = inbox.writer()
        writers, last = [first, copy.copy(first), pickle.loads(pickle.dumps(first))], 0
        for tag, (who, method, rows, priorities, repeats) in enumerate(calls):
            if who != last:  # Writers keep no order among themselves.
                inbox.flush()
            for _ in range(repeats):
                make_call(writers[last := who], method, rows, priorities, 10 * tag, 0)
                make_call(oracle, method, rows, priorities, 10 * tag, 10 * who + 10)
    assert buffer.stored_ids() == oracle.stored_ids()
    if ids := oracle.stored_ids():
        assert_same(buffer.get(ids), oracle.get(ids))
        assert_same(buffer.get_priorities(ids), oracle.get_priorities(ids))


def test_data_is_copied_at_the_call():
    buffer, array = ReplayBuffer(20), np.zeros(2)

    def reused():
        for array[:] in 4, 5:
            yield array

    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        for array[:] in 0, 1:
            writer.append(array)
        for array[:] in 2, 3:
            writer.append_batch(array[None])
        writer.extend(reused())
        array[:] = 9
    assert [row[0] for row in buffer] == [0, 1, 2, 3, 4, 5]


@pytest.mark.slow
def test_tensors_travel_as_arrays():
    torch = pytest.importorskip("torch")
    buffer, values = ReplayBuffer(20, sampler=Prioritized()), torch.ones(2, requires_grad=True)
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        for k in range(3):
            writer.append({"x": (values * k).bfloat16()})
            writer.append_batch({"x": torch.stack([values * k])}, priorities=values[:1])
        writer.extend({"x": [values[0] * 7, values[1]]} for _ in range(1))
    assert [row["x"][0] for row in buffer] == [0, 0, 1, 1, 2, 2, 7]


def test_writes_larger_and_smaller_than_a_page(monkeypatch):
    monkeypatch.setattr(connection, "PAGE_BYTES", 1024)
    buffer, sizes = (
        ReplayBuffer(10**5),
        [1, 3, 5000, 1, 120, 126, 127, 128, 30000, 30000, *[2] * 900],
    )
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        for part in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
            writer.append_batch({"x": part})
    assert buffer.get(buffer.stored_ids())["x"].tolist() == list(range(sum(sizes)))


def test_a_subclass_gets_the_calls_and_objects_that_the_writer_got():
    class Tuples(EpisodeBuffer):
        def append(self, step, stream=0):
            seen.append(type(step.obs))
            super().append(step._replace(action=-step.action), stream + 2**17)
            return super().append(step, stream)

    buffer, seen = Tuples(20, sampler=Prioritized(epsilon=0)), []
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        walk(writer, 1, 3)
        writer.extend([step(1, 3)], priorities=[5])
    assert seen == [float] * 4 and lengths(buffer) == [4, 4, 3, 3, 2, 2, 1, 1]
    assert buffer.get_priorities([6, 7]).tolist() == [5, 5]


def test_a_subclass_may_take_what_a_plain_buffer_would_not():
    class Longest(ReplayBuffer):
        def append(self, transition):
            return super().append(np.stack([max(transition, key=len)]))

    with pytest.raises(ValidationError, match="shape"), Inbox(Longest(5)) as inbox:
        writer = inbox.writer()
        writer.append([np.ones(2)])
        writer.append([np.ones(3)])
        with pytest.raises(ValidationError, match="shape"):
            writer.append([np.ones(2)])
        for _ in range(2):
            writer.append([np.ma.masked_all(1), np.zeros(2), np.zeros(1, complex)])
    assert len(inbox) == 3


def test_the_learner_can_append_too_and_two_inboxes_can_share_a_buffer():
    buffer = EpisodeBuffer(20)
    with Inbox(buffer) as first, Inbox(buffer) as second:
        writers = first.writer(), second.writer()
        for at in range(3):
            buffer.append(step(0, at))
            for worker, writer in enumerate(writers, 1):
                writer.append(step(worker, at))
                writer.flush()
    assert lengths(buffer) == [3, 3, 3, 2, 2, 2, 1, 1, 1]


def test_an_episode_that_was_open_in_a_checkpoint_is_not_continued(tmp_path):
    buffer = EpisodeBuffer(20)
    with Inbox(buffer) as inbox, inbox.writer() as writer:
        walk(writer, 0, 2)
        inbox.flush()
        buffer.save(tmp_path / "saved.npz")
    buffer.restore(tmp_path / "saved.npz")
    with Inbox(buffer) as inbox:
        inbox.writer().append(step(1, 2))
    assert lengths(buffer) == [2, 1, 1]


def test_to_a_window_across_episodes_the_next_writer_is_one_more_reset():
    buffer = EpisodeBuffer(6, view=Sequences(4, across_episodes=True))
    for workers in range(3), range(3, 9):
        with Inbox(buffer) as inbox:
            for worker in workers:
                walk(inbox.writer(), worker, 2)
                inbox.flush()
        assert buffer.get(buffer.stored_ids()).mask.sum(1).tolist() == [4, 4, 4, 3, 2, 1]
        assert [len(episode.ids) for episode in buffer.episodes()] == [2, 2, 2]


@pytest.mark.slow
def test_writers_with_many_streams_use_none_up_and_later_ones_keep_to_the_lowest():
    buffer, zeros = EpisodeBuffer(2**21, view=Sequences(2, across_episodes=True)), np.zeros(4096)
    with Inbox(buffer) as inbox:
        for _ in range(260):  # With new streams for each, they would be more than a buffer has.
            inbox.writer().append_batch(Step(zeros, zeros, zeros, zeros + 1, zeros == 0))
        for _ in range(3):
            inbox.writer().append(Step(0.0, 0.0, 0.0, 1.0, True))
        assert len(inbox) == 260 * 4096 + 3
    assert buffer.get(buffer.stored_ids()[-3:]).mask.sum(1).tolist() == [2, 2, 1]


def test_subclasses_have_every_ordinary_private_name_to_themselves():
    with Inbox(ReplayBuffer(5)) as inbox:
        for instance in inbox, inbox.writer():
            names = set(dir(instance)) - set(dir(Generic))
            assert [name for name in names if name[0] == "_" and name[-1] != "_"] == []


def test_a_rollout_that_is_taken_for_as_many_envs_is_refused_if_the_view_follows_links():
    with Inbox(EpisodeBuffer(500)) as plain, Inbox(EpisodeBuffer(500, view=NStep(3, 1))) as inbox:
        plain.writer().append_batch(steps(0, 0, 100))
        writer = inbox.writer()
        with pytest.raises(ValidationError, match="streams=0"):
            writer.append_batch(steps(0, 0, 100))
        writer.append_batch(steps(0, 0, 200), streams=0)
        writer.append_batch(steps(0, 0, 8)._replace(obs=np.zeros(8)))  # Envs that start alike.
    assert (len(plain), len(inbox)) == (100, 208)
    assert inbox.buffer.get([0, 199]).reward.tolist() == [3, 1]


def test_a_writer_refuses_a_rollout_of_many_envs_without_streams():
    obs = np.arange(1500.0)
    steps = Step(obs[:-500], obs[500:], obs[500:], obs[500:], np.zeros(1000, bool))
    with Inbox(EpisodeBuffer(2000, view=NStep(3, gamma=1))) as inbox:
        with pytest.raises(ValidationError, match="`streams`"):
            inbox.writer().append_batch(steps)
        assert len(inbox) == 0


class Halved(Column):
    def encode(self, values):
        return values / 2

    def decode(self, stored, shape, dtype):
        return (stored * 2).astype(dtype)


def test_columns_frames_scratch_files_on_sample_and_merges(tmp_path):
    def make_buffer():
        spec = {"action": Bits(), "reward": Halved(), "extras": Sparse()}
        options = {"frames": Frames(2), "spec": spec, "scratch_dir": tmp_path, "seed": 0}
        view, sampler = Sequences(3, before=1, pad=False, step_ids=True), Prioritized(window=9)
        return EpisodeBuffer(
            40, view=view, sampler=sampler, on_sample=lambda d, _: d.steps, **options
        )

    frames, source = np.arange(200, dtype=np.uint8).reshape(50, 4), EpisodeBuffer(9)
    rows = [
        Step(frames[t : t + 2], t % 2, 1.0, frames[t + 1 : t + 3], t == 9, False, np.eye(3)[t % 3])
        for t in range(30)
    ]
    for t, row in enumerate(rows[:6]):
        source.append(row, t // 3)
    buffer, oracle = make_buffer(), make_buffer()
    with Inbox(buffer) as inbox:
        for target in inbox.writer(), oracle:
            for row in rows:
                target.append(row)
            target.extend(source)
        inbox.flush()
        assert_same(inbox.sample_batch(20), oracle.sample_batch(20))
    assert_same(list(buffer.episodes()), list(oracle.episodes()))


def test_a_plain_buffer_of_steps_is_no_merge_and_goes_on_the_writer_s_stream():
    buffer, source = EpisodeBuffer(20), ReplayBuffer(5)
    source.extend([step(1, 1), step(1, 2)])
    buffer.append(step(0, 0))
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        writer.extend(source)
        writer.extend(source, stream=1)
    assert lengths(buffer) == [1, 2, 1, 2, 1]


def test_threads_can_share_a_writer():
    buffer = EpisodeBuffer(2000, view=NStep(500, 1))
    with Inbox(buffer) as inbox, ThreadPoolExecutor(4) as pool:
        writer = inbox.writer()
        list(pool.map(lambda k: [writer.append(step(k, at), k) for at in range(500)], range(4)))
    rows = buffer.get(range(2000))
    assert (rows.reward == 500 - rows.obs).all()


# Errors

GOOD = Step(np.zeros(2), 0, 1.0, np.zeros(2), False)
BATCH = Step(np.zeros((2, 2)), np.zeros(2, int), np.ones(2), np.zeros((2, 2)), np.zeros(2, bool))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.append(tuple(GOOD)), "step: expected a Step"),
        (lambda w: w.append(GOOD._replace(next_obs=np.zeros(3))), "next_obs: "),
        (lambda w: w.append(GOOD._replace(terminated=2)), "terminated: "),
        (lambda w: w.append(GOOD._replace(reward="one")), "reward: "),
        (lambda w: w.append(GOOD._replace(extras=lambda: 0)), "can be pickled"),
        (lambda w: w.append(GOOD, -1), "stream: "),
        (lambda w: w.extend(GOOD), "many transitions"),
        (lambda w: w.extend([GOOD, GOOD._replace(obs=np.zeros(3))]), "obs"),
        (lambda w: w.extend([GOOD], priorities=[np.nan]), "priorities: expected finite"),
        (lambda w: w.append_batch(BATCH._replace(reward=np.ones(3))), "rows"),
        (lambda w: w.append_batch(BATCH._replace(reward=np.ones(()))), "reward"),
        (lambda w: w.append_batch(BATCH, [0]), "streams: expected shape"),
        (lambda w: w.append_batch(BATCH, [0, -1]), "streams: "),
        (lambda w: w.append_batch(BATCH, priorities=[1]), "priorities: expected shape"),
        (lambda w: w.append_episode([0, 1], [0, 0], [1, 1], terminated=True), "3 entries"),
        (lambda w: w.end_episode(0.5), "stream: "),
    ],
)
def test_what_is_bad_in_itself_raises_at_the_call(call, message):
    buffer = EpisodeBuffer(20, sampler=Prioritized())
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        for _ in range(2):  # Also once the writer knows the forms of good writes.
            with pytest.raises(ValidationError, match=message):
                call(writer)
            writer.append(GOOD)
            writer.append(GOOD._replace(terminated=0))
            writer.append_batch(BATCH)
    assert len(buffer) == 8


def test_calls_that_the_buffer_lacks_are_refused_by_name():
    class Own(ReplayBuffer):
        def append_batch(self, columns):
            return super().append_batch(columns)

    with Inbox(ReplayBuffer(5)) as inbox, Inbox(Own(5, sampler=Prioritized())) as own:
        writer = inbox.writer()
        for call, message in [
            (writer.end_episode, "end_episode: .*EpisodeBuffer"),
            (lambda: writer.append(0, 1), "stream: .*EpisodeBuffer"),
            (lambda: writer.append_batch(np.ones(1), [0]), "streams: .*EpisodeBuffer"),
            (lambda: writer.append_episode([0, 1], [0], [1], terminated=True), "append_episode: "),
            (lambda: writer.append_batch(np.ones(1), priorities=[1]), "Prioritized"),
            (lambda: writer.append_batch({}), "at least one field"),
            (lambda: own.writer().append_batch(np.ones(1), priorities=[1]), "append_batch"),
        ]:
            with pytest.raises(ValidationError, match=message):
                call()


def test_what_only_the_buffer_can_refuse_raises_from_the_next_call_and_from_the_inbox():
    buffer = ReplayBuffer(20)
    buffer.append({"x": 0})
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        writer.append({"y": 1})
        with pytest.raises(ValidationError, match=r"^x: expected this field.*earlier write"):
            writer.append({"x": 2})
        writer.append({"x": 3})
        with pytest.raises(ValidationError, match=r"^x: expected this field"):
            inbox.sample_batch(1)
        inbox.sample_batch(1)
    assert [row["x"] for row in buffer] == [0, 3]


class Gated(Uniform):
    """A draw holds the buffer until `gate` is set, as a slow learner would."""

    def __init__(self):
        super().__init__()
        self.entered, self.gate = threading.Event(), threading.Event()

    def draw(self, *arguments):
        self.entered.set()
        self.gate.wait(30)
        return super().draw(*arguments)


def hold(buffer):
    threading.Thread(target=buffer.sample, args=(1,)).start()
    buffer.sampler.entered.wait(30)


def test_one_refused_row_among_many_costs_that_row_alone_and_ends_its_episode():
    buffer = EpisodeBuffer(20, spec={"action": np.int8}, sampler=Gated(), trust_flags=True)
    with pytest.raises(ValidationError, match="int8"), Inbox(buffer) as inbox:
        writer = inbox.writer()
        walk(writer, 0, 2)
        writer.flush()
        hold(buffer)
        for at, action in enumerate([0, 0, 300, 0, 0], 2):
            writer.append(step(action, at))
        buffer.sampler.gate.set()
        with pytest.raises(ValidationError, match="int8"):
            writer.flush()
    assert lengths(buffer) == [4, 3, 2, 1, 2, 1]


def test_a_subclass_s_own_error_reaches_both_sides_but_hides_no_other():
    class Fussy(ReplayBuffer):
        def append(self, transition):
            raise KeyError(transition)

    with pytest.raises(KeyError, match="7"), Inbox(Fussy(5)) as inbox:
        (writer := inbox.writer()).append(7)
        with pytest.raises(RuntimeError, match=r"KeyError\(7\)"):
            writer.flush()
    with pytest.raises(ZeroDivisionError), Inbox(Fussy(5)) as inbox:
        inbox.writer().append(7)
        raise ZeroDivisionError


@pytest.mark.parametrize("size", [1, 10**4], ids=["the pipe fills", "the page fills"])
def test_a_slow_learner_holds_writers_back(size):
    buffer = ReplayBuffer(500, sampler=Gated())
    with Inbox(buffer) as inbox:
        writer, count = inbox.writer(), 1
        writer.append(np.zeros(size))
        writer.flush()
        hold(buffer)
        writer.timeout = 0.05
        with pytest.raises(TimeoutError, match="for the inbox"):
            while count * size < 10**6:
                writer.append(np.full(size, float(count)))
                count += 1
        buffer.sampler.gate.set()
        writer.timeout = 60
        writer.append(np.full(size, float(count)))
    assert buffer.stored_ids().stop == count + 1
    assert [row[-1] for row in buffer] == list(buffer.stored_ids())


def test_ctrl_c_at_any_line_of_a_write_stores_it_whole_or_not_at_all(monkeypatch):
    monkeypatch.setattr(connection, "PAGE_BYTES", 128)
    buffer, returned, interrupts = ReplayBuffer(10**5), [], 0

    def tracer(frame, event, argument):
        nonlocal lines
        if event == "line" and frame.f_code.co_filename == connection.__file__:
            # Not at a `with`: Python runs no handler between a block's end and its `__exit__`.
            lines -= "with " not in source[frame.f_lineno - 1]
            if lines == 0:
                raise KeyboardInterrupt
        return tracer

    with open(connection.__file__) as file:
        source = file.readlines()
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        writer.append_batch(np.zeros(1, int))
        for x in range(1, 1200):
            lines = x // 2 % 101 + 1 if x % 2 else -1
            sys.settrace(tracer)
            try:
                writer.append_batch(np.full(200 if x % 7 == 0 else 3, x))
                returned.append(x)
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
    stored = np.array(list(buffer))[1:]
    values, counts = np.unique(stored, return_counts=True)
    assert interrupts > 100 and set(returned) <= set(values) and (np.diff(stored) >= 0).all()
    assert (counts == np.where(values % 7, 3, 200)).all()


def test_options_and_batches_that_can_never_be_met_are_refused_at_once():
    buffer = ReplayBuffer(10)
    for bad in {"min_rows": 11}, {"samples_per_insert": 0}, {"slack": 0}, {"timeout": -1}:
        with pytest.raises(ValidationError, match=f"^{next(iter(bad))}: "):
            Inbox(buffer, **bad)
    with pytest.raises(ValidationError, match=r"^buffer: "):
        Inbox([])
    with Inbox(ReplayBuffer(10, sampler=Uniform(window=5))) as inbox:
        with pytest.raises(ValidationError, match="at most the 5 rows"):
            inbox.sample_batch(6)
        with pytest.raises(AttributeError, match=r"inbox\.sampler\.window"):
            inbox.window = 6
        with pytest.raises(AttributeError):
            inbox.min_rows = 2
        with pytest.raises(TypeError, match="writer"):
            pickle.dumps(inbox)


def test_a_class_that_the_inbox_cannot_load_is_refused_each_time(monkeypatch):
    buffer = ReplayBuffer(5, sampler=Gated())
    buffer.append(Pair(0, 0))
    with pytest.raises(AttributeError, match="Pair"), Inbox(buffer) as inbox:
        writer = inbox.writer()
        writer.append(Pair(0, 0))
        for _ in range(2):
            writer.flush()
            hold(buffer)
            writer.append(Pair(0.5, 0))
            with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Pair"):
                patch.delattr(sys.modules[__name__], "Pair")
                buffer.sampler.gate.set()
                writer.flush()
            buffer.sampler.gate.clear()
            buffer.sampler.entered.clear()
    assert len(buffer) == 2


def test_a_long_temporary_directory_does_no_harm(tmp_path, monkeypatch):
    (directory := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    with Inbox(ReplayBuffer(5)) as inbox:
        inbox.writer().append(0)
    assert len(inbox) == 1


def test_nothing_is_left_behind(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:  # pytest's paths are too long for a socket.
        monkeypatch.setattr(tempfile, "tempdir", directory)
        gc.collect()  # Or what earlier tests left could be closed in between.
        before = open_descriptors(), threading.active_count()
        with Inbox(EpisodeBuffer(10)) as inbox:
            writer = inbox.writer()
            writer.append_batch(steps(0, 0, 2))
            (own,) = os.scandir(directory)
            assert own.stat().st_mode & 0o777 == 0o700
        assert (open_descriptors(), threading.active_count()) == before
        assert not os.listdir(directory)
    for call in inbox.writer, lambda: inbox.sample_batch(1), lambda: walk(writer, 0, 1):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert len(inbox) == 2 and open_descriptors() <= before[0]
