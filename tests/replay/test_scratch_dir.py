import os
import sys

import numpy as np
import pytest

from rlparts import ReplayBuffer, ValidationError
from tests.helpers import filled


def test_columns_are_mapped_from_files_that_have_no_name(tmp_path):
    (tmp_path / "obs").write_text("mine")
    buffer = filled(ReplayBuffer(9, scratch_dir=tmp_path), [{"obs": 1}, {"obs": 0.5}])
    assert type(buffer._contents_.storage.layout.cells["obs"].array.base).__name__ == "mmap"
    assert type(buffer.get([0, 1])["obs"]) is np.ndarray and buffer[1] == {"obs": 0.5}
    assert os.listdir(tmp_path) == ["obs"] and (tmp_path / "obs").read_text() == "mine"


def test_too_little_disk_is_an_error_up_front(tmp_path):
    buffer = ReplayBuffer(10**13, scratch_dir=tmp_path)
    with pytest.raises(ValidationError, match=f"needs {8 * 10**15} bytes .* of disk"):
        buffer.append(np.zeros(100))
    assert not buffer


@pytest.mark.skipif(sys.platform != "linux", reason="cannot reserve disk here")
def test_disk_is_reserved_not_promised(tmp_path, monkeypatch):
    reserved = []
    monkeypatch.setattr(os, "posix_fallocate", lambda file, start, size: reserved.append(size))
    ReplayBuffer(1000, scratch_dir=tmp_path).append(1.0)
    assert reserved == [8000]


def test_the_directory_must_exist(tmp_path):
    with pytest.raises(ValidationError, match="scratch_dir"):
        ReplayBuffer(9, scratch_dir=tmp_path / "missing")
