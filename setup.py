"""Builds the host engine's C core, and installs the start-up hook.

The metadata is here too, because the setuptools of openEuler 22.03 and Ubuntu 22.04 ignores pyproject.toml's.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import sysconfig
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = "torchvision_npu/engines/host/csrc"
WITH_CORE = os.environ.get("TORCHVISION_NPU_NO_CORE") != "1"
# Set by wheels/build.py, which puts every library in the wheel.
IS_BUNDLING = os.environ.get("TORCHVISION_NPU_BUNDLING") == "1"
# Pixels equal Pillow's only if both round alike. Its wheels fuse a multiply and an add on aarch64, where
# that is GCC's default, and never on x86-64. Clang and -march=native would each choose otherwise.
CONTRACTION = "fast" if sysconfig.get_platform() == "linux-aarch64" else "off"  # the target's
# Each with its header, and the newest function that the core calls.
OPTIONAL_LIBRARIES = {
    "deflate": ("libdeflate.h", "libdeflate_zlib_decompress_ex"),
    "webp": ("webp/decode.h", "WebPDecode"),
}
WHEEL_WRITERS = "setuptools.command.bdist_wheel", "wheel"
NO_CORE = """
torchvision_npu cannot build its C core, and without it you would get stock's speed. Do one of these:
- Install a compiler and the headers, then try again.
    Debian, Ubuntu: apt install gcc python3-dev libjpeg-dev libdeflate-dev libwebp-dev
    openEuler:      yum install gcc python3-devel libjpeg-turbo-devel libwebp-devel
- Install the manylinux wheel, which needs neither. In a clone, `make wheels` builds it.
- Set TORCHVISION_NPU_NO_CORE=1 to install without the core."""
OTHER_LIBJPEG = """torchvision_npu cannot build its C core: {path} is not libjpeg-turbo's.
The build finds it first, so it hides any other. Conda's `jpeg` package does this. Do one of these:
- In a clone, build a wheel with a Python 3.9 or later from outside the environment, and install it here:
    /usr/bin/python3 -m pip wheel --no-deps . && pip install torchvision_npu-*.whl
- Replace that libjpeg. Conda also removes the packages that need it, so install those again afterwards:
    conda remove jpeg && conda install -c conda-forge libjpeg-turbo
- Install the manylinux wheel. In a clone, `make wheels` builds it.
- Set TORCHVISION_NPU_NO_CORE=1 to install without the core, at stock's speed."""

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("torchvision_npu does not support free-threaded Python: use a Python that has the GIL.")
if {"dist_info", "bdist_wheel"} & {*sys.argv} and not any(map(find_spec, WHEEL_WRITERS)):
    sys.exit("This setuptools is older than 70.1, so it needs the `wheel` package beside it.")


class BuildWithStartupHook(build_py):
    """Python reads .pth files only at the top of site-packages, which package data cannot reach."""

    def run(self) -> None:
        super().run()
        # An editable wheel is packed from `install_lib`, and leaves `build_lib` out.
        is_editable = getattr(self, "editable_mode", False)  # since setuptools 64
        top = self.get_finalized_command("install").install_lib if is_editable else self.build_lib
        for suffix in "pth", "py":
            self.copy_file(
                f"torchvision_npu/cli/startup.{suffix}", f"{top}/_torchvision_npu_startup.{suffix}"
            )


class BuildCore(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if path := self._other_jpeg_header() or self._other_jpeg_library():
            sys.exit(OTHER_LIBJPEG.format(path=path))
        for name, (header, function) in OPTIONAL_LIBRARIES.items():
            if self._can_link(name, header, function):
                extension.libraries.append(name)
                extension.define_macros.append((f"HAVE_LIB{name.upper()}", "1"))
            elif IS_BUNDLING:
                sys.exit(f"a manylinux wheel needs lib{name}")
        if sys.platform == "linux" and not IS_BUNDLING:
            for name in [name for name in extension.libraries if name != "m"]:
                self._link_by_path(extension, name)
        self.force = True  # a library may have been installed since the last build
        try:
            super().build_extension(extension)
        except Exception as error:  # its class depends on the release of setuptools
            sys.exit(f"{error}\n{NO_CORE}")

    def _linker(self, output: str) -> list[str]:
        path = Path(self.build_temp, output).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        folders = [f"-L{folder}" for folder in self.compiler.library_dirs]
        return [*self.compiler.linker_so, *folders, "-o", str(path)]

    def _can_link(self, name: str, header: str, function: str) -> bool:
        source = f"#include <{header}>\nvoid *probe(void) {{ return (void *){function}; }}\n"
        folders = [f"-I{folder}" for folder in self.compiler.include_dirs]
        command = [*self._linker("probe.so"), *folders, "-fPIC", "-xc", "-", f"-l{name}"]
        try:
            return subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0
        except OSError:
            return False

    def _other_jpeg_header(self) -> str | None:
        """The jpeglib.h that the build would use, if it is not libjpeg-turbo's."""
        folders = [f"-I{folder}" for folder in self.compiler.include_dirs]
        command = [*self.compiler.compiler_so, *folders, "-E", "-dD", "-xc", "-"]
        try:
            text = subprocess.run(
                command, input="#include <jpeglib.h>", text=True, capture_output=True
            ).stdout
        except OSError:
            return None
        found = re.search(r'"(.*/jpeglib\.h)"', text)
        is_other = "#define JPEG_LIB_VERSION" in text and "#define JCS_EXTENSIONS" not in text
        return found[1] if found and is_other else None

    def _other_jpeg_library(self) -> str | None:
        """The same for the library. With the right header it would link, and then fail to load."""
        path = self._find_library("jpeg")
        return path if path and b"libjpeg-turbo" not in Path(path).read_bytes() else None

    def _find_library(self, name: str) -> str | None:
        command = [*self._linker("probe.so"), "-Wl,--trace", f"-l{name}"]
        try:
            trace = subprocess.run(command, text=True, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return None  # the build proper will say what is missing
        found = re.search(rf"(/[^\s()]*lib{name}\.so)", trace)
        # libjpeg.so.62 outlasts an upgrade; libjpeg.so.62.3.0 does not.
        path = found and re.sub(r"(\.so\.\d+)[.\d]*$", r"\1", os.path.realpath(found[1]))
        return path if path and os.path.exists(path) else None

    def _link_by_path(self, extension: Extension, name: str) -> None:
        """A link by name gets whichever copy was loaded first, such as torchvision 0.16's ancient libjpeg.

        The linker records a library's soname, so an empty library whose soname is the path stands in.
        """
        if path := self._find_library(name):
            link = self._linker(f"lib{name}_by_path.so")
            subprocess.check_call([*link, f"-Wl,-soname,{path}", "-lm"])
            extension.libraries.remove(name)
            extension.extra_link_args += ["-Wl,--no-as-needed", link[-1]]


core = Extension(
    "torchvision_npu._core",
    sources=sorted(glob(f"{SOURCES}/*.c")),
    depends=sorted(glob(f"{SOURCES}/*.h")),
    libraries=["jpeg", "m"],
    define_macros=[("Py_LIMITED_API", "0x03090000")],
    py_limited_api=True,
    # Without -fno-trapping-math, loops that clamp a float are not vectorised. It changes no result.
    extra_compile_args=[
        "-std=gnu11",
        "-pthread",
        "-O3",
        "-fno-trapping-math",
        "-fno-math-errno",
        "-fvisibility=hidden",
        f"-ffp-contract={CONTRACTION}",
    ],
)

setup(
    name="torchvision_npu",
    version=re.findall(r'__version__ = "(.+)"', Path("torchvision_npu/__init__.py").read_text("utf-8"))[0],
    description="Faster torchvision image loading with the same results, on Ascend DVPP or on the host",
    long_description=Path("README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="BSD-3-Clause",
    license_files=["LICENSE"],
    python_requires=">=3.9",
    install_requires=Path("requirement.txt").read_text("utf-8").splitlines(),
    extras_require={
        # An extra, because torch_npu without CANN breaks `import torch`.
        "npu": ["torch_npu"],
        "video": ["av>=14"],
        "test": [
            *("pytest", "pytest-xdist", "av>=14", "setuptools>=77", "wheel"),
            # The libraries whose pipelines are tested and measured.
            *("accelerate", "datasets", "lightning", "pycocotools", "timm", "torchcodec", "torchdata"),
            *("transformers", "webdataset"),
        ],
    },
    entry_points={"console_scripts": ["torchvision-npu = torchvision_npu.cli:main"]},
    packages=find_packages(include=["torchvision_npu*"]),
    package_data={"": ["py.typed", "*.pyi"]},
    ext_modules=[core] if WITH_CORE else [],
    cmdclass={"build_ext": BuildCore, "build_py": BuildWithStartupHook},
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
