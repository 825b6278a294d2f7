"""Run a script with the 'npu' backend set, without editing it."""

from __future__ import annotations

import argparse
import atexit
import multiprocessing
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torchvision

from .. import report, settings
from ..patches.backend import inherited_state
from . import UserError

# Part of a reason for declining, and what the user can do about it.
_ADVICE = {
    "progressive": "Progressive JPEGs load at stock speed. `jpegtran` makes them baseline without loss.",
    "not a JPEG": "Only JPEG files are decoded by region, or on a device. Other formats load at stock speed.",
    "C core": "The C core is missing. `torchvision-npu doctor` says how to get it.",
    "not RGB": 'Convert images with `.convert("RGB")` before the first transform.',
    "PIL images only": "Put ToTensor, PILToTensor or ToImage after the crops and resizes.",
    "antialias": "TORCHVISION_NPU_PRECISION=fast lets DVPP shrink images too, with different pixels.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", action="store_true", help="at the end, show what ran where, with advice")
    # One argument, because argparse would otherwise drop a `--` that is meant for the script.
    parser.add_argument("command_line", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENTS]")


def advise(profile: report.Profile) -> list[str]:
    reasons = " ".join(row.reason for row in profile.rows)
    advice = [sentence for cause, sentence in _ADVICE.items() if cause in reasons]
    if not profile.calls():
        advice.append("No torchvision loader or transform ran in this process or in its DataLoader workers.")
    elif not profile.calls("decode"):
        advice.append(
            "The script decodes its own files. Use `torchvision_npu.open_image(file)` "
            'in place of `Image.open(file).convert("RGB")`.'
        )
    return advice


def _print_profile(profile: report.Profile, who: str) -> None:
    advice = "".join(f"\n- {sentence}" for sentence in advise(profile)) or " nothing that the profile shows."
    sys.stderr.write(
        f"\ntorchvision_npu, {who}:\n{profile}\n\nTo gain more:{advice}\n"
    )  # one write: ranks share it


def _profile_child() -> _ProfiledChildren:
    stack = ExitStack()
    profile = stack.enter_context(report.profile())

    def finish() -> None:
        stack.close()
        process = multiprocessing.current_process()
        if profile.calls() and not process.daemon:  # a DataLoader's workers report to their parent
            _print_profile(profile, process.name)

    atexit.register(finish)
    return _ProfiledChildren()


class _ProfiledChildren:
    """Travels to the ranks that a script starts with `mp.spawn`, so that each prints its own profile."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _profile_child, ()


def _execute(script: Path) -> None:
    """As `python` does. `runpy` would put our `__main__` back before the script's exit hooks run."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script.absolute())
    sys.path[0] = str(script.resolve().parent)
    exec(compile(script.read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


def run(options: argparse.Namespace) -> int:
    if not options.command_line or not Path(options.command_line[0]).is_file():
        raise UserError(f"run needs a Python script, and got {options.command_line[:1]}")
    settings.script_is_unedited = True
    torchvision.set_image_backend("npu")
    sys.argv = options.command_line
    with ExitStack() as stack:
        if options.profile:
            inherited_state()["torchvision_npu.profile"] = _ProfiledChildren()
            profile = stack.enter_context(report.profile())
            stack.callback(_print_profile, profile, f"rank {os.environ.get('RANK', 0)}")
        _execute(Path(sys.argv[0]))
    return 0
