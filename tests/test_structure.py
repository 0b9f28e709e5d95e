"""Rules for the source that neither ruff nor import-linter's contracts can state. `make lint` runs these too."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "kronos_rt", ROOT / "kernels" / "kronos_kernels", ROOT / "export" / "kronos_export"]


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for file in (file for package in PACKAGES for file in package.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert "Runtime" in places
    assert not [f"{name}: {', '.join(found)}" for name, found in places.items() if len(found) > 1]


def test_no_import_circle_passes_through_an_init_file():
    """import-linter compares a package's modules with one another, but not with the package's own __init__.py."""
    graph = grimp.build_graph(*(package.name for package in PACKAGES), cache_dir=None)
    graph.remove_import(importer="kronos_rt.runtime", imported="kronos_rt.research.walk")  # the one exception
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" -> ".join(reversed(error.args[1])))
