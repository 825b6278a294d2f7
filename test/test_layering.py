"""The structure is what docs/architecture.md says."""

import ast
import graphlib
import re
from collections import defaultdict

from support import ROOT

from torchvision_npu.native import core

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
    ("pool",),
    ("settings", "report", "summary", "machine", "modes", "reasons", "native", "originals", "_core"),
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


def test_no_imports_form_a_circle():
    """Those under `TYPE_CHECKING` and inside functions count too. A package may import its own files."""
    files = {path.relative_to(PACKAGE).with_suffix("").parts for path in PACKAGE.rglob("*.py")}
    graph = defaultdict(set)
    for file, (package, *name) in imports():
        if package == PACKAGE.name:
            graph[file] |= files & {tuple(name), tuple(name[:-1])}
    assert len(graph[("deferred", "pixels")]) > 5
    graphlib.TopologicalSorter(graph).prepare()


def files_with(pattern, folder=PACKAGE):
    paths = [path for path in folder.rglob("*.py") if re.search(pattern, path.read_text())]
    return {path.relative_to(PACKAGE).as_posix() for path in paths}


def test_one_file_has_the_core_compute_pixels():
    """Apart from the whole decode that checks a PNG or a WebP."""
    computes_none = """borrow check_jpeg check_scan digest_blocks find_png_stream lent_memory png_room
        resize_weights use_vectors Picture"""
    callables = {name for name, value in vars(core).items() if callable(value)}
    assert callables - set(computes_none.split()) == {
        "run",
        "decode_png",
        "decode_png_in_place",
        "decode_webp",
    }
    assert files_with(r"\bcore\.run\b") == {"engines/host/run.py"}
    assert files_with(r"\bcore\.decode_") == {"sources/png.py", "sources/webp.py"}
    assert files_with(r"import torchvision_npu\._core|\._core import|import _core") == {"native.py"}


def test_one_file_turns_bytes_into_sources():
    assert files_with(r"\bcore\.check_jpeg\(|\bMark\(|\.with_core\(") == {
        "engines/host/opening.py",
        "engines/host/selfcheck.py",
    }


def test_only_the_policy_runs_a_deferred_record():
    """`loading.py` runs the file that `default_loader` gives as a tensor, which is never deferred."""
    running = r"(?<!stock\.)\brun\(|\brun_alone\(|\bsamples\.\w+\("
    assert files_with(running, PACKAGE / "deferred") == {"deferred/policy.py", "deferred/loading.py"}
