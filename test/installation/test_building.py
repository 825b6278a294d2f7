"""A build from source works with what an offline host has, or stops and says what it lacks."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from typing import TYPE_CHECKING

import pytest
from support import ROOT, python

if TYPE_CHECKING:
    from .conftest import Environment

# Loads the core by its file, which needs no torch.
LIBRARIES = """
import glob, importlib.util as util, sys
(path,) = glob.glob(sys.argv[1] + "/torchvision_npu/_core.abi3.so")
core = util.module_from_spec(util.spec_from_file_location("_core", path))
print(*map(bool, (core.LIBJPEG_TURBO, core.LIBDEFLATE, core.LIBWEBP)))
"""


def script(path: Path, body: str) -> str:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def compiler(folder: Path, *without: str) -> str:
    """A gcc that cannot include those headers, and is quick because it does not optimise."""
    for header in without:
        path = folder / "hidden" / header
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#error {header}: No such file or directory\n")
    return script(folder / "cc", f'exec gcc -isystem "{folder}/hidden" "$@" -O0 -g0')


@pytest.mark.parametrize("lacking", ["compiler", "jpeglib.h"])
def test_an_install_that_cannot_build_the_core_stops(
    lacking: str, sdist: Path, empty: Environment, tmp_path: Path
) -> None:
    cc = str(tmp_path / "absent") if lacking == "compiler" else compiler(tmp_path, lacking)
    result = empty.try_to_install(sdist, CC=cc)
    assert result.returncode and not list(empty.packages.glob("*torchvision_npu*"))
    for cure in "libjpeg-dev", "libjpeg-turbo-devel", "manylinux wheel", "TORCHVISION_NPU_NO_CORE=1":
        assert cure in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["jpeglib.h", "libjpeg.so"])
def test_another_libjpeg_that_hides_libjpeg_turbo_is_named(
    name: str, sdist: Path, empty: Environment, tmp_path: Path
) -> None:
    """Conda's Python puts its own folders first in the same way."""
    other = tmp_path / name
    if name == "jpeglib.h":
        other.write_text("#define JPEG_LIB_VERSION 90\n")
    else:
        subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", other], check=True)
    cc = script(tmp_path / "cc", f'exec gcc -isystem "{tmp_path}" "-L{tmp_path}" "$@"')
    result = empty.try_to_install(sdist, CC=cc)
    assert result.returncode and f"{other} is not libjpeg-turbo's" in result.stderr
    assert "conda remove jpeg" in result.stderr and "pip wheel" in result.stderr
    assert "libjpeg-dev" not in result.stderr and "Traceback" not in result.stderr


def test_libdeflate_and_libwebp_are_optional(sdist: Path, empty: Environment, tmp_path: Path) -> None:
    empty.install(sdist, CC=compiler(tmp_path, "libdeflate.h", "webp/decode.h"))
    assert python(LIBRARIES, empty.packages).stdout == "True False False\n"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="those releases do not run on this Python")
@pytest.mark.parametrize("release", ["59.4.0", "65.5.0"])  # as in openEuler 22.03, and in Python 3.11
def test_an_offline_install_with_an_old_setuptools(
    release: str, sdist: Path, installed: Environment, tmp_path: Path
) -> None:
    """`installed` was built with this environment's setuptools, which is new."""
    folder = tmp_path / "old"
    venv.create(folder, symlinks=True, with_pip=True)
    pip = folder / "bin" / "python", "-m", "pip", "install"
    if installed.run(*pip, "--retries=1", f"setuptools=={release}", check=False).returncode:
        pytest.skip("needs PyPI")
    offline = *pip, "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", sdist
    assert "needs the `wheel` package" in installed.run(*offline, check=False).stderr
    installed.run(*pip, "wheel==0.37.1")
    installed.run(*offline, CC=compiler(tmp_path))
    (packages,) = folder.glob("lib/*/site-packages")
    assert python(LIBRARIES, packages).stdout == python(LIBRARIES, installed.packages).stdout
    assert (folder / "bin" / "torchvision-npu").exists()

    def contents(site: Path) -> tuple[set[Path], set[str]]:
        files = [*site.glob("_torchvision_npu*"), *site.glob("torchvision_npu/**/*.[ps][yo]*")]
        (metadata,) = site.glob("torchvision_npu-*/METADATA")
        wanted = "Version:", "Requires-Python:", "Requires-Dist:torch>", "Provides-Extra:"
        lines = re.sub(r"[ ()]", "", metadata.read_text()).splitlines()
        return {path.relative_to(site) for path in files}, {line for line in lines if line.startswith(wanted)}

    assert contents(packages) == contents(installed.packages)


def test_free_threaded_python_is_refused_in_one_line(repository: Path) -> None:
    pretend = "import runpy, sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1"
    result = python(
        "-c", f"import setuptools; {pretend}; runpy.run_path('setup.py')", check=False, cwd=repository
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "free-threaded" in result.stderr


def prerequisites(
    folder: Path, user: int, *without: str, python: str = sys.executable
) -> subprocess.CompletedProcess[str]:
    """Runs the Makefile's set-up on a stand-in for openEuler, whose yum has only libjpeg-turbo."""
    script(folder / "bin" / "id", f"echo {user}")
    script(folder / "bin" / "yum", f'[ "$4" = libjpeg-turbo-devel ] && /bin/rm "{folder}/hidden/jpeglib.h"')
    cc = compiler(folder, *without)
    script(folder / "bin" / "gcc", f'PATH="{os.environ["PATH"]}" exec "{cc}" "$@"')
    variables = {name: value for name, value in os.environ.items() if name != "CC"}
    return subprocess.run(
        [shutil.which("bash") or "", ROOT / ".ci" / "prerequisites", python, folder / "libraries"],
        env={**variables, "PATH": str(folder / "bin"), "CXX": "gcc"},
        capture_output=True,
        text=True,
    )


def test_make_installs_what_it_can_as_root(tmp_path: Path) -> None:
    result = prerequisites(tmp_path, 0, "jpeglib.h", "libdeflate.h")
    assert result.returncode == 0 and "Going on without libdeflate-devel" in result.stderr
    assert not (tmp_path / "hidden" / "jpeglib.h").exists()


def test_make_finds_the_headers_of_a_conda_environment(tmp_path: Path) -> None:
    """Only its Python's flags lead to them."""
    (tmp_path / "jpeglib.h").touch()
    conda = script(tmp_path / "python", f'case "$2" in *CFLAGS*) echo "-I{tmp_path}";; esac')
    result = prerequisites(tmp_path, 1000, "jpeglib.h", python=conda)
    assert result.returncode == 0 and "libjpeg" not in result.stderr


def test_make_stops_with_one_line_where_it_can_install_nothing(tmp_path: Path) -> None:
    result = prerequisites(tmp_path, 1000, "jpeglib.h")
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "root runs: yum install libjpeg-turbo-devel" in result.stderr
