import numpy as np
import pytest

from rlparts import EpisodeBuffer, Frames, Sequences, Sparse, Step, ValidationError
from tests.episodes.test_episodes import lengths, read_all, step
from tests.helpers import filled, snapshot

both = pytest.mark.parametrize("compress", [False, True])


def play(buffer, steps, length, frame, streams=1, axis=0):
    rng = np.random.default_rng(0)
    stacks = [[frame(rng)] * 4 for _ in range(streams)]
    for time in range(steps // streams):
        for stream, before in enumerate(stacks):
            after, ended = [*before[1:], frame(rng)], time % length == length - 1
            buffer.append(
                Step(np.stack(before, axis), 0, 0.0, np.stack(after, axis), ended), stream
            )
            stacks[stream] = [frame(rng)] * 4 if ended else after
    return buffer


def noise(rng):
    return rng.integers(0, 256, (84, 84), np.uint8)


@both
def test_no_stack_or_window_joins_two_episodes(compress):
    steps = [step([5, 5], [5, 6], truncated=True), step([70, 70], [70, 71])]
    buffer = filled(EpisodeBuffer(9, frames=Frames(2, compress=compress), view=Sequences(2)), steps)
    assert read_all(buffer).steps.next_obs.tolist() == [[[5, 6], [0, 0]], [[70, 71], [0, 0]]]


@both
def test_any_stacks_read_back_unchanged(compress):
    steps = [
        step([1, 2, 3], [2, 3, 4]),
        step([2, 3, 4], [3, 4, 5], terminated=True),
        step([9, 9, 9], [7, 9, 7]),
    ]
    assert list(filled(EpisodeBuffer(9, frames=Frames(3, compress=compress)), steps)) == steps


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
def test_a_step_takes_about_one_frame(axis):
    buffer = play(EpisodeBuffer(6000, frames=Frames(4, axis)), 8000, 200, noise, 8, axis)
    assert buffer.nbytes / 6000 < 7400


def test_one_step_episodes_still_fill_the_capacity():
    shared, whole = (play(EpisodeBuffer(100, frames=f), 250, 1, noise) for f in (Frames(4), None))
    assert len(shared) == 100 and shared.nbytes < 100 * 2.3 * 84 * 84
    assert all(map(np.array_equal, read_all(shared)[:6], read_all(whole)[:6]))


@pytest.mark.slow
def test_compression_costs_little_on_noise_and_saves_much_on_sprites():
    background = noise(np.random.default_rng(1))

    def sprite(rng):
        frame = background.copy()
        frame[rng.integers(80) :][:4, :4] = rng.integers(255)
        return frame

    for frame, share in ((noise, 1.05), (sprite, 0.1)):
        packed, plain = (
            play(EpisodeBuffer(8000, frames=Frames(4, compress=c)), 10_000, 200, frame)
            for c in (True, False)
        )
        assert packed.nbytes < share * plain.nbytes
        ids = range(2000, 10_000, 7)
        assert all(map(np.array_equal, packed.get(ids)[:6], plain.get(ids)[:6]))


@both
def test_an_idle_stream_outlives_its_frames(compress):
    buffer = EpisodeBuffer(3, frames=Frames(2, compress=compress))
    buffer.append(step([-1, -2], [-2, -3]), stream=1)
    filled(buffer, [step([k, k + 1], [k + 1, k + 2]) for k in range(200)])
    buffer.append(late := step([-2, -3], [-3, -4]), stream=1)
    assert buffer[-1] == late and lengths(buffer) == [2, 1, 1]


def test_a_checkpoint_holds_no_dropped_frames(tmp_path):
    buffer = play(EpisodeBuffer(200, frames=Frames(4)), 200, 50, noise)
    buffer.clear()
    play(buffer, 2, 50, noise).save(tmp_path / "b")
    assert np.load(tmp_path / "b")["frames/obs/pages"].shape == (3, 84 * 84)


@pytest.mark.parametrize(
    ("frames", "obs", "match"),
    [
        (Frames(4), np.zeros((3, 2)), "4 frames along axis 0"),
        (Frames(2, axis=2), np.zeros((2, 2)), "along axis 2"),
        (Frames(2), {"pixels": np.zeros(2)}, "obs: expected a number or an array"),
        (Frames(2, key="image"), {"pixels": np.zeros(2)}, "obs.image"),
    ],
)
def test_observations_must_be_the_stacks_that_frames_describes(frames, obs, match):
    buffer = EpisodeBuffer(3, frames=frames)
    with pytest.raises(ValidationError, match=match):
        buffer.append(step(obs, obs))
    assert buffer.nbytes == EpisodeBuffer(3).nbytes


def test_frames_never_round():
    buffer = filled(EpisodeBuffer(3, frames=Frames(2)), [step([1, 2], [2, 3])])
    before = snapshot(buffer)
    with pytest.raises(ValidationError, match="pin their dtype"):
        buffer.append(step([2, 3], [3, 0.5]))
    assert snapshot(buffer) == before
    first = step([0, 0], [0, 0.5])
    assert filled(EpisodeBuffer(3, frames=Frames(2)), [first])[0] == first


@both
def test_write_back_alone_frees_the_frames_that_it_replaces(compress):
    buffer = play(EpisodeBuffer(4, frames=Frames(4, compress=compress)), 4, 9, noise)
    rng = np.random.default_rng(1)
    for _ in range(200):
        buffer.update([2], {"obs": [stack := np.stack([noise(rng) for _ in range(4)])]})
    assert (buffer[2].obs == stack).all() and buffer.nbytes < 200 * 84 * 84


def test_a_reused_page_keeps_nothing_of_dropped_frames(tmp_path):
    buffer = play(EpisodeBuffer(50, frames=Frames(4, compress=True)), 50, 50, noise)
    buffer.clear()
    play(buffer, 1, 9, lambda rng: np.zeros((84, 84), np.uint8)).save(tmp_path / "b")
    assert not np.load(tmp_path / "b")["frames/obs/pages"][0, 2 * 84 * 84 :].any()


@pytest.mark.parametrize("first", [np.int64, np.float32])
def test_a_first_batch_that_widens_one_stack_widens_both(first):
    steps = [
        step(np.zeros(2, first), np.array([0, 1], first)),
        step(np.array([0, 1], first), np.array([1, 0.1])),
    ]
    buffer = EpisodeBuffer(3, frames=Frames(2))
    buffer.extend(steps)
    assert read_all(buffer).next_obs.tolist() == [[0, 1], [1, 0.1]] and lengths(buffer) == [2, 1]


def test_a_batch_beyond_the_capacity_stores_no_frames_for_what_it_drops():
    buffer = EpisodeBuffer(3, frames=Frames(2))
    buffer.extend([step([k, k + 1], [k + 1, k + 2]) for k in range(1000)])
    assert buffer.nbytes < 500 and buffer[0].obs == [997, 998] and lengths(buffer) == [3, 2, 1]


@pytest.mark.parametrize(("cameras", "stack", "most"), [(2, 1, 1.05), (3, 4, 1.15)])
def test_each_camera_is_stored_once(cameras, stack, most):
    frames = np.random.default_rng(0).integers(0, 256, (cameras, 100 + stack, 1000), np.uint8)
    observations = [dict(enumerate(frames[:, t : t + stack])) for t in range(101)]
    buffer = EpisodeBuffer(100, frames=[Frames(stack, key=key) for key in range(cameras)])
    filled(buffer, map(step, observations, observations[1:]))
    assert frames.nbytes < buffer.nbytes < most * frames.nbytes
    assert all((buffer[7].next_obs[key] == observations[8][key]).all() for key in range(cameras))


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"frames": [Frames(2, key="a"), Frames(1, key="a")]}, "frames"),
        ({"frames": [Frames(2, key="a"), "b"]}, "frames"),
        ({"frames": [Frames(2, key="a"), Frames(2, key="c")]}, "obs.c"),
        ({"frames": [Frames(2, key="a"), Frames(3, key="b")]}, "obs.b"),
        ({"frames": Frames(2, key="a"), "spec": {"obs.a": Sparse()}}, "obs.a"),
        ({"frames": Frames(2, key="a"), "spec": {"obs": Sparse()}}, "obs.a"),
    ],
)
def test_several_frames_are_each_checked(options, match):
    obs = {"a": np.zeros((2, 5)), "b": np.zeros((2, 5))}
    with pytest.raises(ValidationError, match=match):
        EpisodeBuffer(9, **options).append(step(obs, obs))


def test_channel_last_stacks_need_an_axis_and_are_then_stored_once():
    film = np.random.default_rng(0).integers(0, 256, (84, 84, 24), np.uint8)
    steps = [Step(film[..., k : k + 4], 0, 0, film[..., k + 1 : k + 5], False) for k in range(20)]
    with pytest.raises(ValidationError, match="axis"):
        EpisodeBuffer(20, frames=Frames(4)).append(steps[0])
    buffer = EpisodeBuffer(20, frames=Frames(4, axis=-1))
    buffer.extend(steps)
    assert film.nbytes <= buffer.nbytes < 1.05 * film.nbytes
    np.testing.assert_array_equal(buffer[7].obs, steps[7].obs)
