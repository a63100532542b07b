"""However a learner or a writer ends, nobody hangs and no write that returned is lost."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("method", ["fork", "forkserver"])]


def run(learner, method):
    """Returns the exit code and the output, once every process of the program has ended."""
    command = [sys.executable, "-m", "tests.writers.learners", learner, method]
    options = {"cwd": Path(__file__).parents[2], "text": True, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as program:
        try:
            output = program.communicate(timeout=40)[0]
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)
            raise
    return program.returncode, output


@pytest.mark.parametrize(
    ("learner", "expected_code"),
    [
        ("raises", 1),
        ("exits", 3),
        ("raises_in_a_child", 0),
        ("raises_beside_an_executor", 1),
        ("raises_beside_a_thread", 1),
    ],
)
def test_all_exit_with_a_learner_that_never_closed_its_inbox(learner, expected_code, method):
    code, output = run(learner, method)
    assert code == expected_code
    (returned,) = re.findall(r"returned (\d+) The inbox is gone", output)
    assert re.findall(r"stored (\d+)", output) == [returned]


def test_the_next_write_raises_though_a_command_outlives_the_learner(method):
    code, output = run("is_killed_after_a_command", method)
    assert code == 0 and output.startswith("returned 0 The inbox is gone")


def test_a_learner_out_of_descriptors_refuses_only_newcomers(method):
    code, output = run("runs_out_of_descriptors", method)
    assert code == 0 and len(output.splitlines()) == 3
    for line in output.splitlines():
        returned, stored, cause = line.split(maxsplit=2)
        assert int(returned) == int(stored) > 10
        assert "Too many open files" in cause and "ulimit -n" in cause


def test_a_writer_out_of_descriptors_raises_and_can_go_on(method):
    code, output = run("has_a_writer_without_descriptors", method)
    assert code == 0 and output.splitlines() == ["Too many open files"] * 4 + ["[2.0, 2.0]"]
