"""A setting that is assigned, or stated in a subclass, takes effect or is an error."""

import dataclasses

import attrs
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


@each_style
@both_buffers
def test_a_seed_in_a_class_body_takes_effect(kind, style):
    class Seeded(kind):
        seed = 3

    class Annotated(kind):
        seed: int = 3

    for seeded in style(Seeded), Annotated:
        assert drawn(seeded(100)) == drawn(kind(100, seed=3))
        assert drawn(seeded(100, seed=4)) == drawn(kind(100, seed=4))


@pytest.mark.parametrize("slots", [True, False])
@both_buffers
def test_attrs_refuses_a_seed_that_is_declared_as_a_field(kind, slots):
    class Annotated(kind):
        seed: int = 3

    with pytest.raises(SyntaxError, match="'seed'"):
        attrs.define(slots=slots)(Annotated)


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
            torch.nn.Module.__init__(self)
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

    class Encoding(kind, torch.nn.Module):
        def __init__(self, capacity):
            torch.nn.Module.__init__(self)
            super().__init__(capacity, sampler=Learned(), seed=3)
            self.layer = torch.nn.Linear(3, 1)

    buffer = Encoding(100)
    assert [p.numel() for p in buffer.sampler.parameters()] == [2, 1]
    assert {3, 1} <= {p.numel() for p in buffer.parameters()}
    assert sorted(drawn(buffer)) == sorted(drawn(kind(100, seed=3)))
