"""`to_torch`, tensors as input, and batches under `jax.jit`."""

import dataclasses
from collections import OrderedDict

import numpy as np
import pytest

from rlparts import (
    Batch,
    EpisodeBuffer,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sequences,
    Step,
    ValidationError,
)

torch = pytest.importorskip("torch")

from rlparts.integrations.torch import to_torch  # noqa: E402

VIEWS = [None, NStep(3, gamma=0.5), Sequences(4)]


def batch_through(view):
    buffer = EpisodeBuffer(20, view=view, seed=0, sampler=Prioritized())
    observations = [{"x": np.full(2, t, np.float32), "y": (t, t / 4)} for t in range(11)]
    for t in range(10):
        buffer.append(Step(observations[t], t % 3, t / 2, observations[t + 1], t == 6))
    return buffer.sample_batch(8)


def paired_leaves(before, after):
    if isinstance(before, dict | tuple) or before is None:
        assert type(after) is type(before)
        assert len(after or ()) == len(before or ())
        for key in before if isinstance(before, dict) else range(len(before or ())):
            yield from paired_leaves(before[key], after[key])
    else:
        yield before, after


@pytest.mark.parametrize("view", VIEWS)
def test_every_view_keeps_its_structure_and_shares_memory_where_the_dtype_stays(view):
    batch = batch_through(view)
    pairs = list(paired_leaves(batch, to_torch(batch, device="cpu")))
    assert len(pairs) >= 11
    for array, tensor in pairs:
        wide = array.dtype == np.float64
        expected = array.astype(np.float32) if wide else array
        np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)
        assert np.shares_memory(tensor.numpy(), array) != wide


@pytest.mark.parametrize("view", VIEWS)
def test_a_batch_passes_through_jax_jit_as_it_is(view):
    jax = pytest.importorskip("jax")
    batch = batch_through(view)
    for array, result in paired_leaves(batch, jax.jit(lambda given: given)(batch)):
        assert isinstance(result, jax.Array)
        np.testing.assert_array_equal(result, array)


def test_keep_float64_keeps_it_without_a_copy():
    array = np.array([0.1, 1e300])
    assert np.shares_memory(to_torch(array, keep_float64=True).numpy(), array)
    assert to_torch(torch.from_numpy(array), keep_float64=True).dtype is torch.float64
    assert to_torch(array.astype(np.longdouble), keep_float64=True).tolist() == array.tolist()
    with pytest.raises(ValidationError, match="keep_float64"):
        to_torch(array, keep_float64="no")


def test_overflow_names_the_field_and_infinity_stays():
    with pytest.raises(ValidationError, match=r"batch\.data\.reward.*keep_float64"):
        to_torch(Batch({"reward": np.array([1e300])}, np.arange(1), np.ones(1)))
    assert to_torch(np.array([-np.inf])).item() == -np.inf


def test_every_field_goes_to_the_device():
    batch = batch_through(None)
    assert {tensor.device.type for _, tensor in paired_leaves(batch, to_torch(batch, "meta"))} == {
        "meta"
    }
    assert to_torch(torch.ones(2), "meta").device.type == "meta"


def test_other_containers_numbers_and_objects():
    @dataclasses.dataclass(frozen=True)
    class Row:
        board: list
        parts: OrderedDict

    names = np.array(["a", None], object)
    parts = OrderedDict(names=names, text="e4", reward=0.5, pair=[np.ones(1), np.ones(2)], none=[])
    (row,) = to_torch([Row([[1, 2], [3, 4]], parts)])
    assert type(row) is Row and type(row.parts) is OrderedDict
    assert row.board.tolist() == [[1, 2], [3, 4]]
    assert row.parts["names"] is names and row.parts["text"] == "e4" and row.parts["none"] == []
    assert row.parts["reward"].dtype is torch.float32 and row.parts["reward"].item() == 0.5
    assert [tensor.shape for tensor in row.parts["pair"]] == [(1,), (2,)]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4)[::-1],
        np.arange(1)[::-1],
        np.frombuffer(bytes(range(4)), np.uint8),
        np.arange(4, dtype=">i4"),
        np.arange(4, dtype=np.longdouble),
        np.array([(1, 2), (3, 4)], "i4, i1")["f0"],
    ],
)
def test_arrays_that_torch_cannot_share_are_copied(array):
    tensor = to_torch(array)
    assert tensor.tolist() == array.tolist()
    assert not np.shares_memory(tensor.numpy(), array)


def test_a_strided_float16_array_is_shared():
    array = np.ones((3, 4), np.float16).T[::2]
    assert np.shares_memory(to_torch(array).numpy(), array)


def test_tensors_keep_their_graph_and_narrow_dtypes():
    wide, half = torch.ones(2, dtype=torch.float64, requires_grad=True), torch.ones(2).bfloat16()
    result = to_torch((wide, half))
    assert result[0].dtype is torch.float32 and result[0].requires_grad
    assert result[1] is half


@pytest.mark.parametrize("options", [{"requires_grad": True}, {"dtype": torch.bfloat16}])
def test_lists_of_tensors_are_input_like_arrays(options):
    rows = [torch.tensor([t, t + 0.5], **options) for t in range(3)]
    buffer = ReplayBuffer(4, sampler=Prioritized(alpha=1, beta=1, epsilon=0), seed=0)
    ids = buffer.append_batch({"obs": rows, "value": [row[1] for row in rows]})
    assert buffer.get(ids)["obs"].tolist() == [[0, 0.5], [1, 1.5], [2, 2.5]]
    buffer.update_priorities(to_torch(ids), [row[1] for row in rows])
    batch = to_torch(buffer.sample_batch(32))
    torch.testing.assert_close(batch.weights, 0.5 / batch.data["value"])
