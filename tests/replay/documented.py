"""The column and the view that docs/subclassing.md shows, taken from that page unchanged."""

import ast
from pathlib import Path

from tests.test_docs import blocks

PAGE = Path(__file__).parents[2] / "docs" / "subclassing.md"


def documented(name):
    """Define the page's class of this name here, where pickles can find it."""
    statements = ast.parse("\n".join(blocks(PAGE))).body
    (definition,) = [node for node in statements if getattr(node, "name", None) == name]
    earlier = statements[: statements.index(definition)]
    imports = [node for node in earlier if isinstance(node, ast.Import | ast.ImportFrom)]
    scope = {"__name__": __name__}
    exec(compile(ast.Module([*imports, definition], []), PAGE.name, "exec"), scope)
    return scope[name]


AsBytes, ReturnsToEnd = documented("AsBytes"), documented("ReturnsToEnd")
