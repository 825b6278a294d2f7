"""Imports point down the table in docs/architecture.md."""

import ast

from support import ROOT

PACKAGE = ROOT / "torchvision_npu"
LAYERS = (
    ("__init__", "__main__", "cli", "testing"),
    ("patches",),
    ("ops", "video"),
    ("loader",),
    ("deferred",),
    ("engines",),
    ("cache",),
    ("sources",),
    ("records",),
    ("settings", "report", "summary", "memory", "reasons", "native", "_core"),
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports():
    """Each file's parts below the package, with the absolute name of each thing that it imports."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((parts[1:], alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [
                    *(parts[: -node.level] if node.level else ()),
                    *filter(None, (node.module or "").split(".")),
                ]
                yield from ((parts[1:], [*base, alias.name]) for alias in node.names)


def test_no_import_points_up():
    ours = [(file, name) for file, name in imports() if name[0] == PACKAGE.name]
    assert len(ours) > 100
    assert [(file, name) for file, name in ours if DEPTH.get([*name, ""][1], 0) < DEPTH[file[0]]] == []


def test_within_engines_only_the_selection_imports_a_device_engine():
    engines = {"dvpp", "cuda"}
    pairs = {
        (file[1], name[2]) for file, name in imports() if file[0] == "engines" and name[1:2] == ["engines"]
    }
    assert {
        (own, other) for own, other in pairs if other in engines and own not in (other, "selection")
    } == set()


def test_only_the_dvpp_engine_imports_torch_npu_and_nothing_knows_the_simulator():
    assert {file[:2] for file, name in imports() if name[0] == "torch_npu"} <= {("engines", "dvpp")}
    assert [path for path in PACKAGE.rglob("*.py") if "simulator" in path.read_text().lower()] == []
