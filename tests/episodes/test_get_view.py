import pytest

from rlparts import EpisodeBuffer, NStep, Sequences, Step, ValidationError, View


def test_get_reads_through_another_view_and_leaves_the_buffers_own():
    buffer = EpisodeBuffer(9, view=NStep(2, 0.5))
    buffer.extend([Step(k, 0, 1, k + 1, False) for k in range(3)])
    assert buffer.get([1], view=Sequences(3)).steps.obs.tolist() == [[1, 2, 0]]
    assert buffer.get([1], view=View()).next_obs.tolist() == [2]
    assert buffer.get([1]).next_obs.tolist() == [3]
    with pytest.raises(ValidationError, match="view"):
        buffer.get([1], view=NStep)
