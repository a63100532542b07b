"""A setting takes effect or is an error, and so is input that could be misread."""

import dataclasses
import pickle

import attrs
import numpy as np
import pytest

from rlparts import (
    EpisodeBuffer,
    Frames,
    NStep,
    Prioritized,
    ReplayBuffer,
    Step,
    Uniform,
    ValidationError,
)

both_buffers = pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer])


def filled(buffer):
    buffer.extend([Step(k, k, 1.0, k + 1, False) for k in range(100)])
    return buffer


def drawn(buffer):
    return filled(buffer).sample_batch(16).ids.tolist()


@both_buffers
@pytest.mark.parametrize("name", ["beta", "alpha", "epsilon", "window"])
def test_a_samplers_setting_on_the_buffer_names_the_right_attribute(kind, name):
    buffer = kind(8, sampler=Prioritized())
    with pytest.raises(ValidationError, match=f"buffer.sampler.{name}"):
        setattr(buffer, name, 1)
    assert not hasattr(buffer, name)


@pytest.mark.parametrize("name", ["gamma", "n"])
def test_a_views_setting_on_the_buffer_names_the_right_attribute(name):
    with pytest.raises(ValidationError, match=f"buffer.view.{name}"):
        setattr(EpisodeBuffer(8, view=NStep(3, 0.5)), name, 1)


@pytest.mark.parametrize(
    "part, name",
    [
        (Uniform(), "beta"),
        (Uniform(), "replace"),
        (Prioritized(), "betta"),
        (Prioritized(), "alpha"),
        (Prioritized(), "seed"),
        (ReplayBuffer(8), "view"),
        (ReplayBuffer(8), "capacity"),
        (ReplayBuffer(8), "sampler"),
        (ReplayBuffer(8), "priorities"),
        (EpisodeBuffer(8), "trust_flags"),
        (EpisodeBuffer(8), "frames"),
        (NStep(3, 0.5), "gamma"),
        (NStep(3, 0.5), "stride"),
        (Frames(4), "axis"),
    ],
)
def test_an_assignment_that_would_do_nothing_is_an_error(part, name):
    with pytest.raises(AttributeError):
        setattr(part, name, 1)


@both_buffers
def test_assigning_seed_reseeds(kind):
    buffer = kind(100, seed=0)
    buffer.seed = 3
    assert drawn(buffer) == drawn(kind(100, seed=3)) != drawn(kind(100, seed=0))


@both_buffers
def test_assigning_on_sample_takes_effect(kind):
    buffer = filled(kind(100))
    buffer.on_sample = lambda data, rng: data._replace(reward=data.reward * 2)
    assert buffer.sample_batch(2).data.reward.tolist() == [2, 2]


def plain(cls):
    return cls


each_style = pytest.mark.parametrize("style", [plain, attrs.define, attrs.define(slots=False)])


@pytest.mark.parametrize("annotations", [{}, {"seed": int}])
@each_style
@both_buffers
def test_a_seed_in_a_class_body_takes_effect_or_is_an_error(kind, style, annotations):
    try:
        seeded = style(type("Seeded", (kind,), {"seed": 3, "__annotations__": dict(annotations)}))
    except SyntaxError as error:  # attrs itself refuses a second parameter of that name.
        assert annotations and style is not plain and "'seed'" in str(error)
    else:
        assert drawn(seeded(100)) == drawn(kind(100, seed=3))
        assert drawn(seeded(100, seed=4)) == drawn(kind(100, seed=4))


@each_style
def test_other_settings_in_a_class_body_take_effect(style):
    @style
    class Exact(Prioritized):
        epsilon = 0.0
        alpha: float = 1

    @style
    class TwoStep(EpisodeBuffer):
        view = NStep(2, gamma=0.5)
        sampler = Exact()

    buffer = filled(TwoStep(100))
    buffer.update_priorities(range(100), [4] + [0] * 99)
    assert buffer.priorities.total() == 4
    assert buffer.sample_batch(3).data.reward.tolist() == [1.5] * 3


@each_style
@both_buffers
def test_a_subclass_can_set_attributes_of_its_own(kind, style):
    buffer = style(type("Own", (kind,), {}))(8)
    buffer.beta = 1
    assert buffer.beta == 1


@pytest.mark.parametrize("kind", [ReplayBuffer, EpisodeBuffer, Uniform, Prioritized])
def test_a_dataclass_subclass_is_a_clear_error_when_it_is_built(kind):
    @dataclasses.dataclass
    class Own(kind):
        games: int = 0

    with pytest.raises(ValidationError, match=r"dataclass.*attrs\.define"):
        Own()


@both_buffers
def test_a_dataclass_subclass_that_starts_its_base_works(kind):
    @dataclasses.dataclass
    class Own(kind):
        size: int

        def __post_init__(self):
            super().__init__(self.size, seed=3)

    assert drawn(Own(100)) == drawn(kind(100, seed=3))


@both_buffers
def test_a_buffer_and_a_sampler_can_be_torch_modules(kind):
    torch = pytest.importorskip("torch")

    class Learned(Uniform, torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

    class Encoding(kind, torch.nn.Module):
        def __init__(self, capacity):
            super().__init__(capacity, sampler=Learned(), seed=3)
            self.layer = torch.nn.Linear(3, 1)

    buffer = Encoding(100)
    assert [p.numel() for p in buffer.sampler.parameters()] == [2, 1]
    assert {3, 1} <= {p.numel() for p in buffer.parameters()}
    assert sorted(drawn(buffer)) == sorted(drawn(kind(100, seed=3)))


@both_buffers
@pytest.mark.parametrize("base", [Uniform, Prioritized])
def test_a_draw_that_only_calls_super_gives_the_rows_of_its_base(kind, base):
    class Passing(base):
        def draw(self, *arguments):
            return super().draw(*arguments)

    ours, theirs = (filled(kind(100, sampler=s(), seed=7)) for s in (base, Passing))
    for seed in (7, None, None):
        assert ours.sample(5, seed) == theirs.sample(5, seed)
    if base is Uniform:
        expected = sorted(np.random.RandomState(7).choice(100, 5, replace=False))
        assert [step.obs for step in theirs.sample(5, seed=7)] == expected


def test_channel_last_stacks_need_an_axis_and_are_then_stored_once():
    film = np.random.default_rng(0).integers(0, 256, (84, 84, 24), np.uint8)
    steps = [Step(film[..., k : k + 4], 0, 0, film[..., k + 1 : k + 5], False) for k in range(20)]
    with pytest.raises(ValidationError, match="axis"):
        EpisodeBuffer(20, frames=Frames(4)).append(steps[0])
    buffer = EpisodeBuffer(20, frames=Frames(4, axis=-1))
    buffer.extend(steps)
    assert film.nbytes <= buffer.nbytes < 1.05 * film.nbytes
    np.testing.assert_array_equal(buffer[7].obs, steps[7].obs)


@both_buffers
@pytest.mark.parametrize("write", ["append", "extend", "append_batch", "update"])
def test_one_float_frame_does_not_widen_a_large_field(kind, write):
    """The 350 MB are only reserved. As float64 they would be 2.8 GB."""
    buffer, frame = kind(50_000), np.ones((84, 84), np.uint8)
    buffer.append(Step(0, 0, 0, 1, False, False, {"frame": frame}))
    stray = Step(1, 0, 0, 2, False, False, {"frame": frame / 3})
    batch = Step([1], [0], [0], [2], [False], [False], {"frame": [frame / 3]})
    arguments = {
        "append": [stray],
        "extend": [[stray]],
        "append_batch": [batch],
        "update": [[0], {"extras": batch.extras}],
    }
    with pytest.raises(ValidationError, match=r"extras\.frame.*`spec`"):
        getattr(buffer, write)(*arguments[write])
    assert len(buffer) == 1
    assert buffer[0].extras["frame"].dtype == np.uint8


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_pandas_row_is_stored_by_label_or_refused(nested, reopened):
    pandas = pytest.importorskip("pandas")
    buffer = EpisodeBuffer(4) if nested else ReplayBuffer(4)

    def append(row):
        buffer.append(Step(0, 0, 0, 1, False, False, row) if nested else row)

    try:
        append(pandas.Series({"a": 1.0, "b": 2.0}))
        buffer = pickle.loads(pickle.dumps(buffer)) if reopened else buffer
        append(pandas.Series({"b": 4.0, "a": 3.0}))
    except ValidationError as error:
        assert "Series" in str(error) or "label" in str(error)
    else:
        rows = [row.extras if nested else row for row in buffer]
        assert [(row["a"], row["b"]) for row in rows] == [(1, 2), (3, 4)]


@both_buffers
def test_extend_refuses_a_data_frame_whose_iteration_would_give_its_labels(kind):
    pandas = pytest.importorskip("pandas")
    with pytest.raises(ValidationError, match="append_batch"):
        kind(4).extend(pandas.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}))
