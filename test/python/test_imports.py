"""The modules of the package import each other in one direction only."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "python/kiln"


def get_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {get_name(path): path for path in PACKAGE.rglob("*.py*") if path.suffix != ".pyc"}


def find_imports(path):
    """Those inside functions, and those for type checking alone, count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_there_is_no_cycle():
    graph = {name: set(find_imports(path)) & set(MODULES) for name, path in MODULES.items()}
    assert "kiln._torch.tensors" in graph["kiln._model"]
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)
