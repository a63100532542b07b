"""Compact fields, on real positions of chess and Go."""

import functools
import itertools
import re
from functools import partial
from pathlib import Path

import numpy as np

from rlparts import Bits, Compressed, EpisodeBuffer, Frames, ReplayBuffer, Sparse, Step
from tests.benchmarks.bench_scale import anonymous_bytes, in_a_fresh_process
from tests.benchmarks.harness import Row, benchmark, compare

POSITIONS, ROWS = 4000, 200_000
SPECS = {
    "chess": {"obs": Compressed(), "policy": Sparse(), "legal": Sparse()},
    "go": {"obs": Bits(), "policy": Sparse(), "legal": Bits()},
}


@functools.cache
def positions(name):
    """From random games. The policy covers all legal moves in chess, and 32 of them in Go."""
    import pyspiel

    game, rng, rows = pyspiel.load_game(name), np.random.default_rng(0), []
    state = game.new_initial_state()
    while len(rows) < POSITIONS:
        legal, policy = state.legal_actions(), np.zeros(game.num_distinct_actions(), np.float32)
        visited = legal if name == "chess" else rng.permutation(legal)[:32]
        policy[visited] = rng.dirichlet(np.ones(len(visited)))
        obs = np.float32(state.observation_tensor()).reshape(game.observation_tensor_shape())
        mask = np.array(state.legal_actions_mask(), bool)
        rows.append({"obs": obs, "policy": policy, "legal": mask, "value": np.float32(1)})
        state.apply_action(rng.choice(legal))
        if state.is_terminal() or state.move_number() > (160 if name == "chess" else 250):
            state = game.new_initial_state()
    return rows


def fill(buffer, rows, count):
    for row in itertools.islice(itertools.cycle(rows), count):
        buffer.append(row)
    return buffer


def bytes_a_position(name):
    rows = positions(name)
    fill(ReplayBuffer(100, spec=SPECS[name]), rows, 300).sample_batch(32)
    before = anonymous_bytes()
    buffer = fill(ReplayBuffer(ROWS, spec=SPECS[name]), rows, 3 * ROWS)
    used = (anonymous_bytes() - before) / len(buffer)
    return used, sum(field.nbytes for field in rows[0].values())


def bytes_of_three_cameras(rows=20_000):
    frames = np.random.default_rng(0).integers(0, 256, (3, 201, 64, 64, 3), np.uint8)
    views = [dict(zip("abc", frames[:, time], strict=True)) for time in range(201)]
    steps = [Step(views[time], 0, 0.0, views[time + 1], time == 199) for time in range(200)]
    before = anonymous_bytes()
    buffer = fill(EpisodeBuffer(rows, frames=[Frames(1, key=k) for k in "abc"]), steps, 3 * rows)
    return (anonymous_bytes() - before) / len(buffer), frames[:, 0].nbytes


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def laps_with_write_back(rows=100_000):
    """MB after two laps and after ten, and at the peak. As many rows are overwritten as added."""
    rng = np.random.default_rng(0)
    policies = np.float32(rng.random((1000, 362)) < rng.random((1000, 1)) / 2)
    before, sizes = anonymous_bytes(), []
    start = peak_bytes()
    buffer = ReplayBuffer(rows, spec={"policy": Sparse()}, seed=0)
    for _ in range(10):
        for _ in range(rows // 250):
            buffer.append_batch({"policy": policies[rng.integers(1000, size=250)]})
            ids = rng.integers(buffer.stored_ids().start, buffer.stored_ids().stop, 250)
            buffer.update(ids, {"policy": policies[rng.integers(1000, size=250)]})
        sizes.append((anonymous_bytes() - before) / 1e6)
    return sizes[1], sizes[-1], (peak_bytes() - start) / 1e6


@benchmark
def memory():
    for name, title in (("chess", "chess"), ("go", "19×19 Go")):
        used, dense = in_a_fresh_process(bytes_a_position, name)
        yield Row(f"memory a position, {title}, compact", used, {"dense": dense}, None, "B")
    used, raw = in_a_fresh_process(bytes_of_three_cameras)
    yield Row("memory a step, three cameras with `Frames`", used, {}, raw, "B")
    second, tenth, peak = in_a_fresh_process(laps_with_write_back)
    yield Row("memory after ten laps with write-back (floor: after two)", tenth, {}, second, "MB")
    yield Row("peak memory in those laps", peak, {}, None, "MB")


def one_field(name, field, column):
    rows = [{field: row[field]} for row in positions(name)]
    return fill(ReplayBuffer(30_000, spec=column and {field: column}), rows, 30_000)


@benchmark
def reads():
    import zstandard

    for name, spec in SPECS.items():
        for field, column in [*spec.items(), *[("legal", Bits())] * (name == "chess")]:
            ours, dense = (
                partial(one_field(name, field, c).sample_batch, 256) for c in (column, None)
            )
            floor, title = dense, "dense"
            if isinstance(column, Compressed):
                rows = [zstandard.compress(row[field].tobytes()) for row in positions(name)[::15]]
                unpack, title = zstandard.ZstdDecompressor().decompress, "dense + bare zstd"

                def floor(dense=dense, unpack=unpack, rows=rows[:256]):
                    return dense(), list(map(unpack, rows))

            workload = (
                f"batch of 256 from `{type(column).__name__}`, {name} {field} (floor: {title})"
            )
            yield compare(workload, ours, floor=floor)


@benchmark
def appends():
    def appender(spec):
        buffer = fill(ReplayBuffer(30_000, spec=spec), positions("chess"), 40_000)
        rows = itertools.cycle(positions("chess")[::100])  # In cache, as from a search.
        return lambda: buffer.append(next(rows))

    dense = appender(None)
    for title, spec in (
        ("`Sparse` policy and mask", {"policy": Sparse(), "legal": Sparse()}),
        ("`Compressed` board too", SPECS["chess"]),
    ):
        yield compare(
            f"`append` of a chess position, {title} (floor: dense)", appender(spec), floor=dense
        )
