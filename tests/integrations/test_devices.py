"""Tensors through every way in, on the CPU and on a GPU where there is one."""

import numpy as np
import pytest

from rlparts import (
    Bits,
    EpisodeBuffer,
    Inbox,
    Prioritized,
    ReplayBuffer,
    RootNoiseMixer,
    SearchTree,
    Sequences,
    Sparse,
    Step,
    TwoHot,
    lambda_returns,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


def test_buffers_take_and_give_tensors(device):
    from rlparts.integrations.torch import to_torch

    rows = torch.eye(4, device=device, requires_grad=True)
    buffer = ReplayBuffer(16, sampler=Prioritized(epsilon=0), spec={"a": Sparse(), "b": Bits()})
    buffer.append({"a": rows[0].bfloat16(), "b": rows[0] > 0})
    buffer.extend([{"a": row, "b": row > 0} for row in rows[1:2]])
    buffer.append_batch({"a": rows[2:], "b": rows[2:] > 0}, priorities=rows[2:].sum(1) * 3)
    assert buffer.get_priorities(torch.arange(4, device=device)).tolist() == [1, 1, 3, 3]
    data, ids, weights = to_torch(buffer.sample_batch(8), device)
    assert {part.device.type for part in (*data.values(), ids, weights)} == {device}
    assert torch.equal(data["a"], rows[ids]) and torch.equal(data["b"], rows[ids] > 0)
    buffer.update_priorities(ids, (rows[ids] * 5).sum(1, keepdim=True))
    assert set(buffer.get_priorities(ids)) == {5}


def test_windows_are_written_back_from_tensors(device):
    buffer = EpisodeBuffer(9, view=Sequences(3, step_ids=True))
    values = torch.arange(3.0, device=device)
    buffer.append_episode(values, values[:2], values[:2], terminated=True)
    ids = torch.as_tensor(buffer.sample_batch(1, seed=1).ids, device=device)
    assert ids.tolist() == [[0, 1, -1]]
    buffer.update(ids, {"reward": values[None] + 7})
    assert [step.reward for step in buffer] == [7, 8]


def test_a_writer_takes_tensors(device):
    buffer, values = EpisodeBuffer(9), torch.arange(3.0, device=device)
    with Inbox(buffer) as inbox:
        inbox.writer().append(Step(values[:2], values[0], values[1], values[1:], values[0] > 0))
    assert buffer[0].next_obs.tolist() == [1, 2]


def test_targets_take_tensors(device):
    ones = torch.ones(3, device=device, requires_grad=True)
    assert lambda_returns(ones, ones / 2, ones * 0).tolist() == [1.75, 1.5, 1]
    assert TwoHot(0, 2, 3).encode(ones / 2)[0].tolist() == [0.5, 0.5, 0]


def test_a_search_keeps_its_states_on_their_device(device):
    priors, values = torch.ones(2, 3, device=device), torch.zeros(2, device=device)
    roots = {"path": torch.zeros(2, 1, device=device)}
    tree = SearchTree(priors, values, simulations=30, states=roots, mixer=RootNoiseMixer(seed=0))
    for _ in range(30):
        states, actions = tree.select()
        assert states["path"].device.type == device
        actions = torch.as_tensor(actions, device=device)
        rewards = ((states["path"][:, 0] == 0) & (actions == 1)).float()
        states = {"path": states["path"] + 1}
        tree.expand(priors, values, rewards=rewards, legal_mask=priors > 0, states=states)
    assert tree.move(temperature=0).tolist() == [1, 1]
    tree.advance(np.ones(2, int))
    assert (tree.select()[0]["path"] >= 1).all()
