"""Imports point down the list of layers, never up or in a circle; only public names show."""

import ast
import graphlib
import sys
from pathlib import Path

import jattn

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"__main__", "_check", "convert", "plot", "compat", "parallel"},
    {"linen", "nnx"},
    {"_linear"},
    {"_layer"},
    {"cache"},
    {"_dispatch"},
    {"_backends"},
    {"_engine"},
    {"masks", "scores", "rope", "positions", "functional"},
    {"_core"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("jattn", "train")
    for path in (ROOT / package).rglob("*.py")
}


def imports(path):
    """The project's modules that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for each in node.names:
                module = f"{node.module}.{each.name}"
                if module in FILES or node.module in FILES:
                    yield module if module in FILES else node.module


GRAPH = {module: set(imports(path)) for module, path in FILES.items()}


def depth(module):
    """`import jattn` brings in both Flax layers, so only what stands above them may say it."""
    return 0.5 if module == "jattn" else DEPTH[module.split(".")[1]]


def test_no_import_runs_upward():
    upward = [
        (module, imported)
        for module, names in GRAPH.items()
        for imported in names
        if module.startswith("jattn.")
        and (imported.startswith("train") or depth(imported) < depth(module))
    ]
    assert not upward


def packages_run_first(module, path):
    """The packages whose `__init__` a file depends on, though it names only their submodules."""
    for imported in imports(path):
        parts = imported.split(".")
        above = (".".join(parts[:end]) for end in range(1, len(parts)))
        yield from (name for name in above if not f"{module}.".startswith(f"{name}."))
    # `from package import sibling` goes back through the file's own package. That is harmless
    # only if its `__init__` is a mere list of names.
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module != module and has_code(node.module):
            yield node.module


def has_code(module):
    body = ast.parse(FILES[module].read_text()).body if module in FILES else []
    return any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in body)


def test_no_import_runs_in_a_circle():
    graph = {name: GRAPH[name] | {*packages_run_first(name, path)} for name, path in FILES.items()}
    # The package names its lazy modules for type checkers only.
    graph["jattn"] -= {f"jattn.{name}" for name in jattn._ON_FIRST_USE}
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that lists the circle


def test_train_uses_only_public_modules():
    used = {each for module in GRAPH if module.startswith("train") for each in GRAPH[module]}
    assert not [each for each in used if each.startswith("jattn") and "._" in each]


def test_only_what_is_public_shows():
    listed = {path.stem for path in (ROOT / "jattn").iterdir() if path.name[0] not in "_."}
    modules = {"cache", "compat", "convert", "functional", "linen", "masks", "nnx", "parallel"}
    assert listed == modules | {"plot", "positions", "py", "rope", "scores"}
    loaded = {name for name in ("nnx", "plot") if f"jattn.{name}" in sys.modules}
    assert set(dir(jattn)) == {*jattn.__all__, "compat", "convert", *loaded}
