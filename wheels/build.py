"""Builds the sdist, and from it a manylinux wheel for each machine. `make wheels` provides its tools."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}  # conda's names
POLICY = "manylinux_2_17"
# By conda-forge's package: the oldest release that will do, the name that setup.py links, and the file.
LIBRARIES = {
    "libjpeg-turbo": ("3.2", "jpeg", "libjpeg.so"),
    "libdeflate": ("1.25", "deflate", "libdeflate.so"),
    "libwebp-base": ("1.6", "webp", "libwebpdecoder.so"),
}
NOTICE = """\
This wheel holds conda-forge's builds of the libraries below, with their files and symbols renamed.
This software is based in part on the work of the Independent JPEG Group.

"""


def run(*command: str | Path, **variables: str) -> str:
    return subprocess.check_output(command, env={**os.environ, **variables}, text=True)


def tool(module: str, *arguments: str | Path, **variables: str) -> str:
    return run(sys.executable, "-m", module, *arguments, **variables)


def only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def fetch(machine: str, prefix: Path) -> None:
    """The libraries, and the headers of the oldest Python."""
    packages = [f"{package}>={oldest}" for package, (oldest, _, _) in LIBRARIES.items()]
    options = "-q", "-y", "--no-deps", "--override-channels", "-c", "conda-forge"
    target = "--platform", PLATFORMS[machine], "-p", prefix
    run("micromamba", "create", *options, *target, "python=3.9", *packages, CONDA_OVERRIDE_GLIBC="2.17")


def build(machine: str, sdist: Path, prefix: Path, libraries: Path, folder: Path) -> Path:
    """Returns the unpacked wheel."""
    compiler = f"{machine}-conda-linux-gnu-gcc"
    tool(
        *("pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", folder, sdist),
        CC=compiler,
        # These replace this Python's own flags, which are for this machine.
        CFLAGS=f"-DNDEBUG -fwrapv -fPIC -I{prefix}/include -I{prefix}/include/python3.9",
        LDSHARED=f"{compiler} -shared -pthread -s -L{libraries}",
        LDFLAGS="",
        TORCHVISION_NPU_NO_CORE="",
        TORCHVISION_NPU_BUNDLING="1",
        _PYTHON_HOST_PLATFORM=f"linux-{machine}",
    )
    tool("wheel", "unpack", "-d", folder, only(folder, "*.whl"))
    return only(folder, "*/*.dist-info").parent


def rename_symbols(machine: str, core: Path, libraries: Path) -> None:
    """auditwheel renames only the files. A copy that is loaded globally would still capture our calls."""
    files = [path for path in libraries.iterdir() if not path.is_symlink()]
    listing = f"{machine}-conda-linux-gnu-nm", "-D", "--defined-only", "--without-symbol-versions"
    rows = [line.split() for path in files for line in run(*listing, path).splitlines()]
    names = {name for _, kind, name in rows if kind != "A"}  # "A" marks a version
    table = libraries.with_name("symbols")
    table.write_text("".join(f"{name} torchvision_npu_{name}\n" for name in sorted(names)))
    for path in core, *files:
        run("patchelf", "--remove-rpath", path)
        run("patchelf", "--rename-dynamic-symbols", table, path)


def add_licences(prefix: Path, folder: Path) -> None:
    notice = NOTICE
    for package in LIBRARIES:
        record = json.loads(only(prefix, f"conda-meta/{package}-[0-9]*.json").read_text())
        shutil.copytree(Path(record["extracted_package_dir"], "info", "licenses"), folder / package)
        notice += f"{package} {record['version']} ({record['build']})\n"
    shutil.copy(prefix / "share/doc/libjpeg-turbo/README.ijg", folder / "libjpeg-turbo")
    (folder / "NOTICE").write_text(notice)
    print(notice.removeprefix(NOTICE), end="")


def make_wheel(machine: str, sdist: Path, work: Path) -> None:
    prefix, libraries = work / "prefix", work / "libraries"
    fetch(machine, prefix)
    libraries.mkdir()
    for _, name, file in LIBRARIES.values():
        soname = run("patchelf", "--print-soname", prefix / "lib" / file).strip()
        shutil.copy(prefix / "lib" / file, libraries / soname)
        (libraries / f"lib{name}.so").symlink_to(soname)
    unpacked = build(machine, sdist, prefix, libraries, work / "built")
    rename_symbols(machine, unpacked / "torchvision_npu" / "_core.abi3.so", libraries)
    add_licences(prefix, only(unpacked, "*.dist-info") / "licenses")
    tool("wheel", "pack", "-d", work, unpacked)
    tag = f"{POLICY}_{machine}"
    tool("auditwheel", "repair", "--ldpaths", libraries, "-w", DIST, only(work, "*.whl"))
    wheel = only(DIST, f"torchvision_npu-*_{machine}.whl")
    shown = " ".join(tool("auditwheel", "show", wheel).split())
    if f'is consistent with the following platform tag: "{tag}"' not in shown:
        sys.exit(f"auditwheel does not confirm {tag}: {shown}")
    print(f"{wheel.relative_to(ROOT)}: auditwheel confirms {tag}")


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for earlier in DIST.glob("torchvision_npu-*"):
        earlier.unlink()
    tool("build", "-q", "--sdist", "--no-isolation", "-o", DIST, ROOT)
    for machine in PLATFORMS:
        with tempfile.TemporaryDirectory() as work:
            make_wheel(machine, only(DIST, "torchvision_npu-*.tar.gz"), Path(work))


if __name__ == "__main__":
    main()
