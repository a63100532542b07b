import re
import subprocess
import sys
from pathlib import Path

import pytest

# It stops at a return of 100, where a random policy scores about 22.
PROGRAM = """
import sys
sys.modules["ray"] = None
import apex_cartpole
apex_cartpole.BEST_RETURN = 100
apex_cartpole.main(["--rounds=40", "--plot", sys.argv[1]])
"""


@pytest.mark.slow
def test_apex_learns_cartpole_without_ray(tmp_path):
    for library in "gymnasium", "matplotlib", "tqdm":
        pytest.importorskip(library)
    command = [sys.executable, "-c", PROGRAM, tmp_path / "curve.png"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2] / "examples", capture_output=True
    )
    score = re.search(rb"new episodes: ([\d.]+)", result.stdout)
    assert score and float(score[1]) > 60, result.stderr
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_manual_s_first_example_runs_as_a_script(tmp_path):
    page = (Path(__file__).parents[2] / "docs/workers.md").read_text("utf-8")
    (script := tmp_path / "script.py").write_text(re.findall(r"```python\n(.*?)```", page, re.S)[0])
    subprocess.run([sys.executable, script], check=True)
