"""Memory, compression, disk, checkpoints and import time."""

import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil

from rlparts import EpisodeBuffer, Frames, ReplayBuffer, Step
from tests.benchmarks import peers
from tests.benchmarks.bench_episodes import ATARI, ATARI_ROWS, atari_buffer
from tests.benchmarks.bench_replay import columns_of, filled
from tests.benchmarks.data import ROWS, atari_steps
from tests.benchmarks.harness import Row, benchmark, compare, load


def in_a_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def bytes_a_row(make, rows):
    """What `make(rows)` adds to resident memory, once a small one has loaded all that it needs."""
    make(200)
    before = anonymous_bytes()
    kept = make(rows)
    return (anonymous_bytes() - before) / rows, type(kept).__name__


def noise_buffer(rows, **frames):
    return atari_buffer(atari_steps, rows * 3 // 2, rows, **frames)


def cpprb_stacks(rows):
    """With its own ways of storing each frame once. They want the stack on the last axis."""
    options = {"next_of": "obs", "stack_compress": "obs"}
    buffer = peers.cpprb_buffer((84, 84, 4), rows, dtype=np.uint8, **options)
    for step in itertools.islice(atari_steps(), rows * 3 // 2):
        obs, next_obs = (stack.transpose(1, 2, 0) for stack in (step.obs, step.next_obs))
        buffer.add(obs=obs, next_obs=next_obs, act=1, rew=1.0, done=step.terminated)
        if step.terminated:
            buffer.on_episode_end()
    return buffer


@benchmark
def memory():
    def measure(make, rows):
        return in_a_fresh_process(bytes_a_row, make, rows)[0]

    for width in (4, 17, 376):
        used, payload = measure(partial(filled, (width,)), ROWS), 8 * width + 17
        yield Row(f"memory a row, {width} floats", used, {}, payload, "B")
    sb3 = partial(peers.sb3_buffer, ATARI, dtype=np.uint8)
    others = load({"SB3": measure}, sb3, ATARI_ROWS)
    others |= load({"cpprb (stack_compress)": measure}, cpprb_stacks, ATARI_ROWS)
    shared = measure(noise_buffer, ATARI_ROWS)
    yield Row("memory a step, Atari stacks with `Frames`", shared, others, 84 * 84, "B")
    packed = measure(partial(noise_buffer, compress=True), ATARI_ROWS)
    yield Row("memory a step, compressed noise", packed, {}, shared, "B")


def compressed_game(game, rows=ATARI_ROWS):
    """Random play in 8 envs. Gives bytes a step, and a row for the time of a batch."""
    import ale_py  # noqa: F401  Registers the games.
    import gymnasium as gym

    env = gym.make_vec(f"ALE/{game}-v5", num_envs=8)
    env.action_space.seed(0)
    obs, live = env.reset(seed=0)[0], np.ones(8, bool)
    checksums, stored = np.full((rows + 2008, 2), -1), 0
    for capacity in (1000, rows):  # The first buffer is there to load all that a buffer needs.
        before, stored = anonymous_bytes(), 0
        buffer = EpisodeBuffer(capacity, frames=Frames(4, compress=True))
        while stored < capacity + 2000:
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            step = Step(*(x[live] for x in (obs, action, reward, next_obs, terminated, truncated)))
            ids = buffer.append_batch(step, np.flatnonzero(live))
            checksums[ids] = np.array(
                [list(map(zlib.crc32, x)) for x in (step.obs, step.next_obs)]
            ).T
            obs, live, stored = next_obs, ~(terminated | truncated), stored + len(ids)
        buffer.sample_batch(32)
    used = (anonymous_bytes() - before) / rows
    for id_, step in enumerate(buffer, stored - rows):
        assert checksums[id_].tolist() == [zlib.crc32(step.obs), zlib.crc32(step.next_obs)]
    name, floor = f"compressed `sample_batch(32)`, {game}", bare_decompression(buffer)
    return used, compare(name, partial(buffer.sample_batch, 32), floor=floor)


def bare_decompression(buffer):
    """Unpack the distinct frames of a batch, with everything else prepared."""
    (store,), draws = buffer._contents_.storage.layout.frame_stores, []
    arrays = store.arrays
    pages, arena = store.pages, store.pages.arena
    for _ in range(100):
        slots = buffer.sample_batch(32).ids % buffer.capacity
        references = np.unique([array[slots] for array in arrays]).tolist()
        places = [divmod(reference, 1 << pages._size_bits) for reference in references]
        draws.append(
            [(pages._unpackers[at // arena.unit], arena.data[at : at + n]) for at, n in places]
        )
    turns = itertools.cycle(draws)
    return lambda: [unpack(frame) for unpack, frame in next(turns)]


@benchmark
def compression():
    for game in ("Pong", "Breakout", "Seaquest", "MsPacman"):
        used, row = in_a_fresh_process(compressed_game, game)
        yield Row(f"memory a step, compressed {game}", used, {}, None, "B")
        yield row


def on_disk():
    with tempfile.TemporaryDirectory() as folder:
        buffer = filled((512,), scratch_dir=folder)
        for _ in range(1000):
            buffer.sample_batch(256)
        rows = [
            Row(
                "anonymous memory, 4.1 GB in `scratch_dir`",
                anonymous_bytes() / 1e6,
                {},
                None,
                "MB",
            )
        ]
        in_ram = filled((512,))
        os.sync()  # Or the write-back would run beside the timing.
        for size in (32, 256):
            ours, floor = (partial(b.sample_batch, size) for b in (buffer, in_ram))
            name = f"`sample_batch({size})` from `scratch_dir` (floor: from RAM)"
            rows.append(compare(name, ours, floor=floor))
    return rows


@benchmark
def scratch_dir():
    yield from in_a_fresh_process(on_disk)


@benchmark
def checkpoints():
    buffer = filled((123,))
    arrays = columns_of(buffer)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = f"{folder}/ours.npz", f"{folder}/theirs.npz"

        def savez():
            with open(theirs, "wb") as file:
                np.savez(file, *arrays)
                file.flush()
                os.fsync(file.fileno())

        def numpy_load():
            with np.load(theirs) as file:
                return dict(file)

        for name, call, floor in (
            ("`save` of 1 GB (floor: `savez` and a sync)", partial(buffer.save, ours), savez),
            (
                "`restore` of 1 GB (floor: `load`)",
                lambda: ReplayBuffer(ROWS).restore(ours),
                numpy_load,
            ),
        ):
            row = compare(name, call, floor=floor, rounds=3)
            yield row._replace(ours=row.ours / 1e3, floor=row.floor / 1e3, unit="ms")
        tracemalloc.start()
        buffer.save(ours)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    yield Row("extra memory for that `save`", peak / 1e6, {}, None, "MB")


@benchmark
def import_time():
    """Parts load when they are named, so the later rows have the work that the first defers."""
    parts = "ReplayBuffer", "EpisodeBuffer", "SearchTree", "*"
    with tempfile.TemporaryDirectory() as cache:  # With bytecode, as in an installed package.
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for line in (f"from rlparts import {part}" for part in parts):
            program = f"import numpy, attrs, time; t = time.time(); {line}; print(time.time() - t)"
            command = [sys.executable, "-c", program]
            times = [float(subprocess.check_output(command, env=env)) for _ in range(9)]
            yield Row(
                f"`{line}`, after NumPy and attrs", statistics.median(times) * 1e3, {}, None, "ms"
            )
