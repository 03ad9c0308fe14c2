import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in (ROOT / "train").rglob("*.py")
}


def names_used(tree):
    """Every dotted name that the module imports or spells out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


USED = {module: set(names_used(tree)) for module, tree in TREES.items()}


def test_imports_point_one_way():
    graph = {module: names & TREES.keys() for module, names in USED.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
    managing = {module for module in graph if module.startswith("train.manage.")}
    assert {module for module in graph.keys() - managing if graph[module] & managing} == {
        "train.cli"
    }


def test_only_public_names_of_jattn_are_used():
    names = {name for used in USED.values() for name in used if name.startswith("jattn.")}
    assert names and not [name for name in names if "._" in name]
