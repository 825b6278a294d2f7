"""Builds the host engine's C core, and installs the start-up hook.

Without a compiler or libjpeg-turbo the install goes on without the core. Without libdeflate or libwebp
the core is built without that decoder.
"""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = "torchvision_npu/engines/host/csrc"
# A published wheel must never lack the core, and auditwheel gives it a libjpeg of its own.
IS_RELEASE = "CIBUILDWHEEL" in os.environ
# Pixels equal Pillow's only if both round alike. Its wheels fuse a multiply and an add on aarch64, where
# that is GCC's default, and never on x86-64. Clang and -march=native would each choose otherwise.
CONTRACTION = "fast" if platform.machine() == "aarch64" else "off"
# Each with its header, and the newest function that the core calls.
OPTIONAL_LIBRARIES = {
    "deflate": ("libdeflate.h", "libdeflate_zlib_decompress_ex"),
    "webp": ("webp/decode.h", "WebPDecode"),
}


class BuildWithStartupHook(build_py):
    """Python reads .pth files only at the top of site-packages, which package data cannot reach."""

    def run(self) -> None:
        super().run()
        # An editable wheel is packed from `install_lib`, and leaves `build_lib` out.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for suffix in "pth", "py":
            self.copy_file(
                f"torchvision_npu/cli/startup.{suffix}", f"{top}/_torchvision_npu_startup.{suffix}"
            )


class BuildCore(build_ext):
    def build_extension(self, extension: Extension) -> None:
        for name, (header, function) in OPTIONAL_LIBRARIES.items():
            if self._can_link(name, header, function):
                extension.libraries.append(name)
                extension.define_macros.append((f"HAVE_LIB{name.upper()}", "1"))
            elif IS_RELEASE:
                raise RuntimeError(f"a published wheel needs lib{name}")
        if sys.platform == "linux" and not IS_RELEASE:
            for name in [name for name in extension.libraries if name != "m"]:
                self._link_by_path(extension, name)
        self.force = True  # a library may have been installed since the last build
        super().build_extension(extension)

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

    def _link_by_path(self, extension: Extension, name: str) -> None:
        """A link by name gets whichever copy was loaded first, such as torchvision 0.16's ancient libjpeg.

        The linker records a library's soname, so an empty library whose soname is the path stands in.
        """
        link = self._linker(f"lib{name}_by_path.so")
        try:
            trace = subprocess.check_output([*link, "-Wl,--trace", f"-l{name}"], text=True)
        except (OSError, subprocess.CalledProcessError):
            return  # the build proper will say what is missing
        found = re.search(rf"(/[^\s()]*lib{name}\.so)", trace)
        # libjpeg.so.62 outlasts an upgrade; libjpeg.so.62.3.0 does not.
        path = found and re.sub(r"(\.so\.\d+)[.\d]*$", r"\1", os.path.realpath(found[1]))
        if path and os.path.exists(path):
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
    optional=not IS_RELEASE,
)

setup(
    ext_modules=[core],
    cmdclass={"build_ext": BuildCore, "build_py": BuildWithStartupHook},
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
