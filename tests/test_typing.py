"""What a user's type checker makes of rlparts. One run of mypy serves all of these tests."""

import re
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, blocks

TOPICS = """tutorial replay episodes sequences storage datasets workers ray integrations subclassing
root-noise search"""
PAGES = [ROOT / "README.md", *(ROOT / f"docs/{topic}.md" for topic in TOPICS.split())]

# The defaults, but that the blocks of a page may reuse a name. The heavy libraries are not read.
CONFIG = f"""
[mypy]
mypy_path = {ROOT / "src"}
follow_imports = silent
allow_redefinition = True
[mypy-torch.*,jax.*,pyspiel.*,open_spiel.*,mctx.*,zstandard.*,gymnasium.*,stable_baselines3.*,ray.*]
follow_imports = skip
ignore_missing_imports = True
"""

UNANNOTATED = """
import numpy as np
from rlparts import EpisodeBuffer, Prioritized, ReplayBuffer, RootNoiseMixer

plain = ReplayBuffer(10)
plain.append({"obs": 1})
buffer = ReplayBuffer(10, seed=0, sampler=Prioritized(), spec={"obs": np.uint8})
buffer.sampler.beta = 0.5
buffer.sampler.window = 5
buffer.seed = 3
EpisodeBuffer(10, seed=np.random.default_rng())
RootNoiseMixer(seed=0).epsilon = 0.5
"""

# Each line that mypy must refuse ends in the code of its error.
MISTAKES = """
from typing import NamedTuple
import numpy as np
from rlparts import Batch, EpisodeBuffer, ReplayBuffer

class Transition(NamedTuple):
    obs: np.ndarray
    reward: np.ndarray

buffer = ReplayBuffer[Transition](10)
batch: Batch[Transition] = buffer.sample_batch(2)
batch.data.reward
batch.data.rewrad  # attr-defined
buffer.sample_batch(2).data.rewrad  # attr-defined
buffer.sample(2)[0].rewrad  # attr-defined
buffer.get([0]).rewrad  # attr-defined
next(buffer.epoch(2)).data.rewrad  # attr-defined
next(EpisodeBuffer(10).episodes()).data.rewrad  # attr-defined
buffer.append({"obs": 1})  # arg-type
buffer.beta = 0.5  # attr-defined
ReplayBuffer(10, seed="0")  # arg-type
"""


def file_of(page):
    return f"page_{page.stem.replace('-', '_')}.py"


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The lines of mypy's report, for each file."""
    pytest.importorskip("mypy")
    folder = tmp_path_factory.mktemp("typing")
    programs = {file_of(page): "\n".join(blocks(page)) for page in PAGES}
    programs |= {"unannotated.py": UNANNOTATED, "mistakes.py": MISTAKES}
    for name, text in (programs | {"mypy.ini": CONFIG}).items():
        (folder / name).write_text(text, "utf-8")
    command = [sys.executable, "-m", "mypy", "--config-file=mypy.ini", *programs]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert f"checked {len(programs)} source files" in result.stdout, result.stdout + result.stderr
    lines = [line for line in result.stdout.splitlines() if ": error:" in line]
    return {name: [line for line in lines if line.startswith(name)] for name in programs}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_passes(errors, page):
    assert not errors[file_of(page)], "\n".join(errors[file_of(page)])


def test_code_without_annotations_passes(errors):
    assert not errors["unannotated.py"]


def test_mistakes_with_a_typed_buffer_are_caught(errors):
    lines = enumerate(MISTAKES.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "#" in line]
    found = [re.search(r":(\d+):.*\[(.+)\]$", line).groups() for line in errors["mistakes.py"]]
    assert found == expected
