"""Run a script with the 'npu' backend set, without editing it."""

from __future__ import annotations

import argparse
import atexit
import builtins
import multiprocessing
import os
import sys
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torchvision

from .. import report, settings
from ..engines import Unusable
from ..patches.backend import inherited_state
from . import ENABLE, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", action="store_true", help="at the end, show what ran where, with advice")
    parser.add_argument(
        "-m", action="store_true", dest="is_module", help="SCRIPT is a module, as for python -m"
    )
    # One argument, because argparse would otherwise drop a `--` that is meant for the script.
    parser.add_argument("command_line", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENTS]")


def _print_profile(profile: report.Profile, who: str) -> None:
    sys.stderr.write(f"\ntorchvision_npu, {who}:\n{profile}\n")  # one write: ranks share it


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


def enable() -> None:
    """Turns the plugin on for a script that was written for stock torchvision."""
    settings.script_is_unedited = True
    torchvision.set_image_backend("npu")


def enable_from_variable() -> None:
    """Runs inside the script's `import torchvision`. Libraries swallow an import's errors, so it exits."""
    value = os.environ.get(ENABLE) or "0"  # the script may have changed it since Python started
    if value not in ("0", "1"):
        sys.exit(f"torchvision_npu: {ENABLE} is {value!r}; it must be 1 or 0")
    try:
        if value == "1":
            enable()
    except (Unusable, ValueError) as error:
        sys.exit(f"torchvision_npu: {error}")


def _load_script(name: str, main: ModuleType) -> CodeType:
    script = Path(name)
    if not script.is_file():
        raise UserError(f"run needs a Python script, and {name!r} is not a file")
    main.__file__ = str(script.absolute())
    main.__loader__ = SourceFileLoader("__main__", main.__file__)
    sys.path[0] = str(script.resolve().parent)
    return compile(script.read_bytes(), main.__file__, "exec", dont_inherit=True)


def _load_module(name: str, main: ModuleType) -> CodeType:
    """Launchers and spawned workers read `__spec__` to start the same module again."""
    sys.path[0], sys.argv[0] = os.getcwd(), "-m"
    try:
        spec: Any = None if name.startswith(".") else find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # from inside a parent package
        spec = None
    if spec and spec.submodule_search_locations is not None:
        spec = find_spec(f"{name}.__main__")
    code = spec and spec.loader.get_code(spec.name)
    if not code:
        raise UserError(f"run -m needs a module, or a package with a __main__, and {name!r} is neither")
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__ = sys.argv[0] = spec.origin
    vars(main)["__cached__"] = spec.cached
    return code


def run(options: argparse.Namespace) -> int:
    command_line = options.command_line[options.command_line[:1] == ["--"] :]
    if not command_line:
        raise UserError("run needs a Python script, or -m and a module")
    sys.argv = command_line
    enable()
    os.environ[ENABLE] = "1"  # for ranks that are new interpreters, as Lightning's are
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None, __annotations__={})  # as in Python's own
    code = (_load_module if options.is_module else _load_script)(command_line[0], main)
    with ExitStack() as stack:
        if options.profile:
            inherited_state()["torchvision_npu.profile"] = _ProfiledChildren()
            profile = stack.enter_context(report.profile())
            stack.callback(_print_profile, profile, f"rank {os.environ.get('RANK', 0)}")
        # As `python` does. `runpy` would put our `__main__` back before the script's exit hooks run.
        sys.modules["__main__"] = main
        exec(code, vars(main))
    return 0
