import pytest

pytest.importorskip("gymnasium")
pytest.importorskip("tqdm")

import bit_flipping


@pytest.mark.slow
def test_a_short_run_learns_with_hindsight_and_not_without():
    assert bit_flipping.train(15, hindsight=True, rounds=3)[-1] >= 0.9
    assert bit_flipping.train(15, hindsight=False, rounds=3)[-1] < 0.1


def test_only_the_last_right_flip_ends_the_task():
    env = bit_flipping.BitFlipping(20)
    obs, _ = env.reset(seed=0)
    (wrong,) = (obs["achieved_goal"] != obs["desired_goal"]).nonzero()
    outcomes = [env.step(bit)[1:3] for bit in wrong]
    assert outcomes == [(-1, False)] * (len(wrong) - 1) + [(0, True)]


def test_a_task_is_truncated_after_one_step_a_bit():
    env = bit_flipping.BitFlipping(20)
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(20)] == [False] * 19 + [True]


def test_the_command_saves_its_plot(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(bit_flipping, "STEPS_PER_ROUND", 20)
    bit_flipping.main(["--bits", "4", "--rounds", "1", "--plot", str(tmp_path / "curves.png")])
    assert "200 new tasks of 4 bits" in capsys.readouterr().out
    assert (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"
