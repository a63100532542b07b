import importlib.util
import itertools
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import rlparts
from tests import reference
from tests.benchmarks import report

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {
    "rlparts.integrations.gymnasium": "gymnasium",
    "rlparts.integrations.minari": "minari",
    "rlparts.integrations.sb3": "stable_baselines3",
    "rlparts.integrations.torch": "torch",
}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def missing_library(code):
    modules = re.findall(r"^(?:from|import) ([\w.]+)", code, re.M)
    libraries = [NEEDS.get(module, module.partition(".")[0]) for module in modules]
    libraries += ["zstandard"] * bool(re.search(r"Compressed\(|compress=True", code))
    return next((name for name in libraries if not importlib.util.find_spec(name)), None)


def run_as_script(code):
    """Workers must be able to import the page, and should not be forked from pytest."""
    Path("page.py").write_text(code, "utf-8")
    few_cores = "ignore:This DataLoader will create"
    command = [sys.executable, "-W", "error", "-W", few_cores, "page.py"]
    subprocess.run(command, check=True, timeout=120)


# The blocks of ray.md run with the Ray tests.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p.name != "ray.md"], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """A page is one program. It runs as far as the first block that needs a missing library."""
    code = "\n".join(itertools.takewhile(lambda block: not missing_library(block), blocks(page)))
    monkeypatch.chdir(tmp_path)
    if '__name__ == "__main__"' in code:
        run_as_script(code)
    else:
        monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
        exec(compile(code, page.name, "exec"), vars(module))
    if library := missing_library("\n".join(blocks(page))):
        pytest.skip(f"the rest of the page needs {library}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_in_the_reference():
    text = reference.PAGE.read_text("utf-8")
    assert [name for name in rlparts.__all__ if not re.search(rf"\*\*`{name}\b", text)] == []


def test_the_reference_is_what_the_docstrings_say():
    for library in "ray", "stable_baselines3", "minari":
        pytest.importorskip(library)
    assert reference.PAGE.read_text("utf-8") == reference.text(), "Run python -m tests.reference."


def test_the_table_of_figures_is_what_the_data_says():
    assert report.table() in report.PAGE.read_text("utf-8")
    assert len(list(report.shown_rows())) == sum(map(len, report.SHOWN.values()))


def test_the_index_lists_every_page():
    index = (ROOT / "docs/index.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.name}" not in index] == ["index.md"]
