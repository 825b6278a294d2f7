"""Show the versions, which engine is chosen, and why the others are not."""

from __future__ import annotations

import argparse
import platform
import site
from pathlib import Path

import numpy
import PIL
import torch
import torchvision

from .. import __version__, settings
from ..engines import Unusable, dvpp, selection
from ..engines.host import engine as host
from ..patches import compose
from . import ENABLE, cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _show(lines: dict[str, str]) -> None:
    print("\n".join(f"{name:<18}{text}" for name, text in lines.items()), end="\n\n")


def _startup_hook() -> str:
    folders = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    if any(Path(folder, "_torchvision_npu_startup.pth").exists() for folder in folders):
        return "installed"
    return f"missing, so {ENABLE} does nothing. `pip install` adds it, except with --target"


def run(options: argparse.Namespace) -> int:
    _show(
        {
            "torchvision_npu": __version__,
            "Python": f"{platform.python_version()} on {platform.machine()}",
            **{module.__name__: module.__version__ for module in (torch, torchvision, PIL, numpy)},
            "start-up hook": _startup_hook(),
            **dvpp.describe(),
        }
    )
    _show({**host.describe(), "fused Compose": compose.describe(), "cache": cache.describe()})
    try:
        choice, precision = selection.opened(), settings.precision()
    except (Unusable, ValueError) as error:
        _show({"engine": f"none: {error}"})
        return 1
    passed_over = {f"not {name}": reason for name, reason in choice.passed_over.items()}
    _show({"engine": choice.name, **passed_over, "precision": precision})
    return 0
