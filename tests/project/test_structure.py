"""The rules of the package's layout."""

import ast
import graphlib
import re

from tests import helpers as h

PACKAGE = h.ROOT / "retroopt"
TREES = {
    ".".join(file.relative_to(h.ROOT).with_suffix("").parts): ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_files_import_each_other():
    graph = {name: TREES.keys() & set(imports(tree)) for name, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == TREES.keys()


def test_the_graph_shares_nothing_with_the_wrappers():
    used = {used for name in TREES if "._graph." in name for used in imports(TREES[name])}
    assert [name for name in used if re.search("_terms|_sources|_replay|_wrappers", name)] == []


def test_private_names_of_torch_stand_in_one_module():
    nodes = {
        name: list(ast.walk(tree)) for name, tree in TREES.items() if "_torch_internals" not in name
    }
    everywhere = [node for found in nodes.values() for node in found]
    ours = {node.name for node in everywhere if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in everywhere if isinstance(node, ast.Attribute)]
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    private = {node.attr for node in attributes if re.fullmatch("_[^_].*", node.attr)}
    assert private - ours - {"_replace", "_asdict", "_exit"} == set()  # Python's own.
    imported = (used for name in nodes for used in imports(TREES[name]))
    assert [used for used in imported if re.match(r"torch.*\._", used)] == []
