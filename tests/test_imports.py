import ast
import graphlib
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import rlparts
from rlparts.validation import import_extra

SOURCE = Path(rlparts.__file__).parent
BASE = {"validation", "subclassing", "randomness", "nest", "saving"}
FOR_TYPING = {"typing_extensions"}  # Never at run time, as the test after this one shows.
MAY_IMPORT = {
    "validation": set(),
    "subclassing": {"validation", "randomness", "saving"},
    "saving": {"validation", "randomness", "nest", "saving"},
    "randomness": {"validation"},
    "nest": {"validation"},
    "targets": BASE,
    "search": BASE | {"root", "search"},
    "writers": BASE | {"replay", "episodes", "writers"},
    "root": BASE | {"root"},
    "replay": BASE | {"replay"},
    "episodes": BASE | {"replay", "episodes"},
    "integrations": BASE | {"replay", "episodes", "writers", "integrations", *rlparts.__all__},
    "__init__": BASE | {"replay", "episodes", "root", "search", "targets", "writers"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCE.rglob("*.py"):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for top, *rest in (name.split(".") for name in imports_of(path)):
            if top == "rlparts":
                assert rest[0] in MAY_IMPORT[layer], path
            elif layer != "integrations" and (top, path.name) != ("numba", "kernels.py"):
                assert top in {*sys.stdlib_module_names, "numpy", "attrs", *FOR_TYPING}, path


def module_of(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_files_import_each_other():
    paths = {module_of(path): path for path in SOURCE.rglob("*.py")}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        for module, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises on a cycle.
    assert set(paths) <= set(order)


def test_no_private_name_is_imported():
    for path in SOURCE.rglob("*.py"):
        assert not [
            name for name in imports_of(path) if name.startswith("rlparts") and "._" in name
        ]


@pytest.mark.parametrize("name", rlparts.__all__)
def test_public_names_have_docstrings(name):
    public = getattr(rlparts, name)
    assert public.__doc__
    for member_name, member in inspect.getmembers(public) if inspect.isclass(public) else ():
        function = member.fget if isinstance(member, property) else member
        ours = getattr(function, "__module__", None) or ""
        if member_name[0] != "_" and inspect.isfunction(function) and ours.startswith("rlparts"):
            assert function.__doc__, member_name


def test_importing_rlparts_loads_no_other_library():
    # `multiprocessing` gives the main module a second name, which is no library's.
    program = """import sys, multiprocessing, numpy.random, attrs
before = set(sys.modules)
from rlparts import *
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    # The last is the standard library's own in Python 3.15, though it is not in its list of names.
    assert set(loaded) <= {"rlparts", "numpy", "_missing_stdlib_info"}


@pytest.mark.parametrize(
    ("extra", "libraries"),
    [
        ("gymnasium", ["gymnasium"]),
        ("torch", ["torch"]),
        ("ray", ["ray"]),
        ("sb3", ["stable_baselines3", "torch", "gymnasium"]),
    ],
)
def test_a_missing_library_names_its_extra(extra, libraries, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("rlparts.integrations.")]:
        monkeypatch.delitem(sys.modules, name)
    for library in libraries:
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=rf"rlparts\[{extra}\].*pip install"):
        importlib.import_module(f"rlparts.integrations.{extra}")


def test_a_library_that_lacks_a_module_of_its_own_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "installed_library.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_missing_dependency"):
        import_extra("installed_library", "extra")


def test_without_numba_all_imports_but_a_tree_names_its_extra():
    program = """import sys
sys.modules["numba"] = None
from rlparts import *
PUCT(), GumbelRule()
SearchTree([[1]], [0], simulations=1)"""
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ModuleNotFoundError: This needs the extra rlparts[search]" in error


def test_compression_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ModuleNotFoundError, match=r"rlparts\[compress\]"):
        rlparts.Frames(4, compress=True)


def test_a_part_is_loaded_when_it_is_named_or_a_checkpoint_needs_it(tmp_path):
    buffer = rlparts.ReplayBuffer(2)
    buffer.append(rlparts.Step(0, 0, 1, 1, False))
    buffer.save(tmp_path / "steps")
    program = f"""import sys
from rlparts import RootNoiseMixer
assert "rlparts.replay" not in sys.modules
from rlparts import ReplayBuffer
buffer = ReplayBuffer(2)
buffer.restore({str(tmp_path / "steps")!r})
print(type(buffer[0]).__name__)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Step\n"
    assert set(rlparts.__all__) <= set(dir(rlparts)) and not hasattr(rlparts, "Buffer")
