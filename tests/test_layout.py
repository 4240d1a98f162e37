"""Imports are layered: a module may import only from its own layer or an earlier one."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_ROOTS = {"lgmf_core": ROOT, "lgmf_client": ROOT / "client", "lgmf_server": ROOT / "server"}
LAYERS = {
    "lgmf_core": "support stats cohort regions study models privacy privacy_mode features "
    "migrations trained scoring protocol transport",
    "lgmf_client": "dataset batches trainer handlers site_page site_results enforcement client_app "
    "prediction extraction transport commands cli",
    "lgmf_server": "aggregation training strategy analyses outcome progress console report "
    "server_app simulation transport commands cli",
}
MODULES = {
    ".".join(path.relative_to(source_root).with_suffix("").parts).removesuffix(".__init__"): path
    for package, source_root in SOURCE_ROOTS.items()
    for path in (source_root / package).rglob("*.py")
}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


IMPORTS = {module: set(list_imports(path)) for module, path in MODULES.items()}


def is_import_allowed(module, imported):
    (package, layer), (other_package, other_layer) = (
        [*name.split("."), ""][:2] for name in (module, imported)
    )
    if other_package not in LAYERS or not other_layer:
        return True
    if other_package == package:
        order = ["", *LAYERS[package].split()]
        return order.index(other_layer) <= order.index(layer)
    return other_package == "lgmf_core" or (package, layer) == ("lgmf_server", "simulation")


def test_imports_follow_the_layers():
    assert [
        (module, imported)
        for module in MODULES
        for imported in IMPORTS[module]
        if not is_import_allowed(module, imported)
    ] == []


def test_import_graph_is_acyclic():
    graph = {module: imported & MODULES.keys() for module, imported in IMPORTS.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


@pytest.mark.parametrize("library", ["flwr", "safetensors", "yaml", "pandas"])
def test_models_import_no_transport_or_file_library(library):
    imported = [IMPORTS[module] for module in MODULES if module.startswith("lgmf_core.models")]
    assert library not in {name.split(".")[0] for name in set().union(*imported)}


def test_class_names_are_unique():
    names = [
        node.name
        for path in MODULES.values()
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef)
    ]
    assert sorted({name for name in names if names.count(name) > 1}) == []
