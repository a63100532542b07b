import importlib.util
import re
import sys
import types
from pathlib import Path

import pytest

import rlparts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {"rlparts.integrations.sb3": "stable_baselines3", "rlparts.integrations.torch": "torch"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


# The blocks of ray.md run with the Ray tests.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p.name != "ray.md"], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page))
    for module in re.findall(r"^(?:from|import) ([\w.]+)", code, re.M):
        library = NEEDS.get(module, module.partition(".")[0])
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    exec(compile(code, page.name, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_in_the_reference():
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name.startswith("reference"))
    assert [name for name in rlparts.__all__ if not re.search(rf"\b{name}\b", text)] == []
