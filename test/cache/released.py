"""A folder of format 1 as release 0.1.0 wrote it, with the files that it holds, for every later one to serve.

`released.zip` came from running this file on the code of commit 7c926f5. Never write it with later code.
"""

import os
import platform
import tempfile
import zipfile
from pathlib import Path

import PIL
import pytest
import torchvision
from cache.files import KINDS, make, read

from torchvision_npu.native import core

ARCHIVE = Path(__file__).with_suffix(".zip")


def pin_decoders(monkeypatch):
    """Keys hold these, so the folder would otherwise serve only the machine that wrote it."""
    versions = {"jpg": "6.2", "libjpeg_turbo": "3.1.1", "zlib": "1.3.1", "webp": "1.5.0"}
    monkeypatch.setattr("PIL.features.version", versions.get)
    monkeypatch.setattr(PIL, "__version__", "11.3.0")
    monkeypatch.setattr(core, "LIBJPEG_TURBO", "2.1.5")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


def unpack(cache):
    """Returns the image files."""
    own = cache / f"torchvision_npu-{os.geteuid()}-v1"
    own.mkdir(0o700, parents=True)
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(own, [name for name in archive.namelist() if name not in KINDS])
        return [archive.read(name) for name in archive.namelist() if name in KINDS]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent, zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as out:
        os.environ.update(TORCHVISION_NPU_CACHE=parent, TORCHVISION_NPU_CACHE_GB="0.1")
        torchvision.set_image_backend("npu")
        pin_decoders(pytest.MonkeyPatch())
        for number, kind in enumerate(KINDS):
            out.writestr(kind, data := make(kind, (21, 18), number))
            read(data)
        for path in Path(parent).glob("*/*"):
            out.write(path, path.name)
