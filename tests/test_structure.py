"""The layout that docs/architecture.md describes, as far as import-linter does not check it."""

import ast
import importlib.util
from collections import Counter
from pathlib import Path

import networkx
import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ROOT.glob("[!.]*/perdure*")
    for path in package.rglob("*.py")
}


def folder_of(module):
    return module if SOURCES[module].name == "__init__.py" else module.rpartition(".")[0]


@pytest.fixture(scope="module")
def trees():
    return {module: ast.parse(path.read_text("utf-8")) for module, path in SOURCES.items()}


@pytest.fixture(scope="module")
def imports(trees):
    """Each (importer, module, name), including those that are only for types or are inside functions."""
    found = []
    for importer, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), folder_of(importer))
                found += [(importer, module, alias.name) for alias in node.names if module in SOURCES]
    assert len(found) > 1000
    return found


def declared_by(module, tree):
    """The names in `__all__`, and the `x as x` with which a public folder offers more to the rest of Perdure."""
    aliases = (alias for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names)
    listed = getattr(importlib.import_module(module), "__all__", ())
    return {*listed, *(alias.name for alias in aliases if alias.asname == alias.name)}


def test_no_folder_has_more_than_20_modules():
    assert {folder: count for folder, count in Counter(map(folder_of, SOURCES)).items() if count > 20} == {}


def test_no_import_cycle_has_more_than_5_modules_or_crosses_a_folder(imports):
    graph = networkx.DiGraph(
        (importer, f"{module}.{name}" if f"{module}.{name}" in SOURCES else module)
        for importer, module, name in imports
    )
    cycles = networkx.strongly_connected_components(graph)
    assert [cycle for cycle in cycles if len(cycle) > 5 or len({*map(folder_of, cycle)}) > 1] == []


def test_only_what_a_folder_declares_is_imported_from_outside_it(trees, imports):
    declared = {module: declared_by(module, trees[module]) for module in {module for _, module, _ in imports}}

    def is_allowed(importer, module, name):
        if f"{importer}.".startswith(f"{folder_of(module)}."):  # from its own folder, or from one around it
            return not name.startswith("_")
        is_a_door = module == folder_of(module) or module.count(".") == 1
        return is_a_door and name in declared[module]

    assert [each for each in imports if not is_allowed(*each)] == []
