"""The `torchvision-npu` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import torchvision

from .. import __version__, settings
from ..engines import Unusable

ENABLE = "TORCHVISION_NPU_ENABLE"
_COMMANDS = ("demo", "doctor", "check", "bench", "run", "cache")


class UserError(Exception):
    """Shown as one line, without a traceback."""


def _prepare(command: str) -> None:
    if command != "run" and os.environ.pop(ENABLE, ""):  # these compare with stock, in children too
        settings.script_is_unedited = False
        torchvision.set_image_backend("PIL")
    if command != "doctor":  # which reports a bad variable among its findings
        try:
            settings.requested_engine()
            settings.precision()
        except ValueError as error:
            raise UserError(error) from None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchvision-npu", description="Faster torchvision image loading.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = import_module(f".{name}", __package__)
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        _prepare(options.command)
        return options.run(options)
    except (UserError, Unusable) as error:
        print(f"torchvision-npu: {error}", file=sys.stderr)
        return 2
    except (OSError, ValueError) as error:  # a bad file; a script's own errors keep their traceback
        if options.command == "run":
            raise
        print(f"torchvision-npu: {error}", file=sys.stderr)
        return 2
