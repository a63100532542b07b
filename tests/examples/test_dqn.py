from unittest import mock

import numpy as np
import pytest

from rlparts import Batch, NStepRow, ValidationError

pytest.importorskip("gymnasium")
pytest.importorskip("tqdm")

import dqn_cartpole as dqn


@pytest.mark.slow
@pytest.mark.parametrize("prioritized", [False, True])
def test_a_short_run_learns_to_balance(prioritized):
    assert dqn.greedy_return(dqn.train(rounds=0), seed=1) < 100
    assert dqn.greedy_return(dqn.train(prioritized=prioritized), seed=1) >= 475


@pytest.mark.slow
@pytest.mark.parametrize("prioritized", [False, True])
def test_a_resumed_run_ends_with_the_same_weights(prioritized, tmp_path, monkeypatch):
    monkeypatch.setattr(dqn, "STEPS_PER_ROUND", 60)
    path = tmp_path / "run.npz"
    whole = dqn.train(0, 3, prioritized, rounds=4)
    half = dqn.train(0, 3, prioritized, rounds=2, checkpoint=path)
    with mock.patch.object(dqn, "play_round", wraps=dqn.play_round) as play_round:
        resumed = dqn.train(0, 3, prioritized, rounds=4, checkpoint=path)
    assert play_round.call_count == 2  # It did not start afresh.
    assert half.updates < whole.updates
    np.testing.assert_equal(vars(resumed), vars(whole))
    with pytest.raises(ValidationError, match="view"):
        dqn.train(0, 5, prioritized, checkpoint=path)


def test_a_row_of_weight_zero_teaches_nothing():
    agent, obs = dqn.Agent(np.random.default_rng(0)), np.ones((1, 4), np.float32)
    value = dqn.forward(agent.params, obs)[0][0, 1]
    row = NStepRow(obs, np.array([1]), np.array([2.0]), obs, np.array([0.0]), None)
    assert agent.learn(Batch(row, np.array([0]), np.zeros(1))) == pytest.approx(value - 2)
    assert agent.learn(Batch(row, np.array([0]), np.ones(1))) == pytest.approx(value - 2)
    assert abs(dqn.forward(agent.params, obs)[0][0, 1] - 2) < abs(value - 2)


def test_the_command_uses_its_options(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(dqn, "STEPS_PER_ROUND", 50)
    monkeypatch.chdir(tmp_path)
    dqn.main(["--rounds", "2", "--n-step", "2", "--prioritized", "--resume", "--plot", "curve.png"])
    assert "after 800 env steps" in capsys.readouterr().out
    assert (tmp_path / "curve.png").read_bytes()[1:4] == b"PNG"

    buffer = dqn.RunBuffer(100_000, view=dqn.NStep(2, dqn.GAMMA), sampler=dqn.Prioritized())
    buffer.agent = dqn.Agent(buffer.rng)
    buffer.restore("dqn_cartpole.npz")
    assert len(buffer.agent.curve) == 2
    assert len(set(buffer.sample_batch(64).weights)) > 10
