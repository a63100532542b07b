import numpy as np
import pytest

pytest.importorskip("tqdm")

import blind_cliffwalk as cliffwalk


@pytest.mark.slow
def test_prioritized_replay_needs_several_times_fewer_updates():
    uniform, prioritized = (
        np.median([cliffwalk.count_updates(8, sampler, seed) for seed in range(5)])
        for sampler in cliffwalk.SAMPLERS.values()
    )
    assert uniform > 4 * prioritized > 0


def test_one_transition_pays_and_the_true_values_fit_them_all():
    memory, values = list(cliffwalk.transitions(5)), cliffwalk.true_values(5)
    assert len(memory) == 2**6 - 2
    assert [row[:3] for row in memory if row[2]] == [(4, 0, 1)]
    for state, action, reward, next_state, discount in memory:
        assert values[state, action] == pytest.approx(reward + discount * values[next_state].max())


def test_the_command_prints_medians_and_saves_its_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    path = tmp_path / "plot.png"
    cliffwalk.main(["--states", "3", "4", "--seed", "7", "--seeds", "1", "--plot", str(path)])
    slow, fast = (cliffwalk.count_updates(4, sampler, 7) for sampler in cliffwalk.SAMPLERS.values())
    assert f"| 4 | 30 | {slow} | {fast} |" in capsys.readouterr().out
    assert path.read_bytes()[1:4] == b"PNG"
