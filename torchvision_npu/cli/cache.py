"""Empty the cache of decoded pixels that TORCHVISION_NPU_CACHE names."""

from __future__ import annotations

import argparse
import os

from .. import settings
from ..cache import folder
from ..engines.host import engine as host
from . import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["clear"], help="remove your entries, and nothing else")


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.3f} GB"


def describe() -> str:
    """For `doctor`. It writes nothing."""
    parent = settings.cache_folder()
    if not parent:
        return f"off; {settings.CACHE}=FOLDER turns it on"
    if not host.has_core:
        return "off, because it needs the C core"
    try:
        bound = settings.cache_bound()
        with folder.Folder(os.path.join(parent, folder.name())) as opened:
            ledger, sizes = opened.read_ledger(), list(map(opened.charge, opened.names()))
            is_writable = os.access(".", os.W_OK, dir_fd=opened.fd)
    except FileNotFoundError:
        return f"{parent}: empty"
    except (OSError, ValueError) as error:
        return f"{parent}: unusable: {error}"
    if bound is None and ledger:
        bound = ledger.bound
    limit = "" if bound is None else f" of {_gigabytes(bound)}"
    access = "" if is_writable else ", read-only"
    return f"{parent}: {len(sizes):,} images, {_gigabytes(sum(sizes))}{limit}{access}"


def run(options: argparse.Namespace) -> int:
    parent = settings.cache_folder()
    if not parent:
        raise UserError(f"set {settings.CACHE} to the cache's folder")
    sizes, left = folder.clear(parent)
    print(f"Removed {len(sizes):,} images, {_gigabytes(sum(sizes))}, from {parent}")
    for path in left:
        print(f"Left {path!r}, which is not a file of the cache")
    return 0
