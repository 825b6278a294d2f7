"""The manual agrees with the code."""

import argparse
import re
import textwrap
from importlib import import_module

import pytest
from support import ROOT

import torchvision_npu
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.frameworks import FRAMEWORKS
from torchvision_npu import cli

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
HEADLINES = (
    "qwen2vl-large",
    "detr-in-collate",
    "timm-train",
    "hf-datasets",
    "webdataset",
    "image-folder",
    "diffusion-jpeg",
    "diffusion-png",
)
PACKAGE = ROOT / "torchvision_npu"


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_both_readmes_lead_to_every_page_and_give_the_same_figures():
    english, chinese = ROOT / "README.md", ROOT / "README.zh-CN.md"
    for readme in english, chinese:
        assert {ROOT / name for name, _ in links(readme)} | {readme} >= set(PAGES)
    figures = re.findall(r"(\d+\.\d)x", english.read_text())
    assert figures and re.findall(r"(\d+\.\d) 倍", chinese.read_text()) == figures


def test_the_readme_rounds_the_figures_of_the_page_by_library():
    page = (ROOT / "docs" / "libraries.md").read_text()
    rows = [re.search(rf"`{name}` \| ([\d.]+)x.*? \| ([\d.]+)x", page) for name in HEADLINES]
    rows.append(re.search(r"PyAV loop \| ([\d.]+)x", (ROOT / "docs" / "video.md").read_text()))
    rounded = [f"{float(figure):.1f}" for row in rows for figure in row.groups()]
    assert re.findall(r"(\d+\.\d)x", (ROOT / "README.md").read_text()) == rounded


def test_the_reference_has_every_public_name_and_variable():
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    names = {*torchvision_npu.__all__, *re.findall(r"TORCHVISION_NPU_[A-Z_]+", source)}
    for module in "ops", "testing":
        names |= {f"{module}.{name}" for name in getattr(torchvision_npu, module).__all__}
    assert [name for name in names if f"`{name}" not in REFERENCE] == []


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_the_reference_has_every_flag(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"torchvision_npu.cli.{command}").add_arguments(parser)
    rows = re.search(rf"\| `torchvision-npu {command}.*\n(\| &nbsp;.*\n)*", REFERENCE)[0]
    flags = {flag for action in parser._actions for flag in action.option_strings}
    assert set(re.findall(r"`(--?[\w-]+)", rows)) == flags


def test_the_example_of_a_transform_is_the_real_code():
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL
    )
    parts = re.findall(r"^# ([\w/.]+): .*\n((?:[^#\n].*\n|\n)+)", example, re.MULTILINE)
    assert len(parts) == 5
    for name, code in parts:
        source = (PACKAGE / name).read_text()
        assert code.strip() in source or textwrap.indent(code.strip(), "    ") in source, name


def test_the_path_through_the_code_names_real_files():
    path = (ROOT / "CONTRIBUTING.md").read_text().partition("## A path")[2].partition("\n## ")[0]
    names = re.findall(r"`(\w+/[\w/.]+)`", path)
    assert names and [name for name in names if not (PACKAGE / name).exists()] == []


def test_each_row_names_a_benchmark_of_its_own():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("libraries.md", "performance.md"))
    names = re.findall(r"\| `([a-z\d-]+)` \| \d", pages)
    assert len(names) == len(set(names)) > 30 and set(names) <= {*WORKLOADS, *FRAMEWORKS}
