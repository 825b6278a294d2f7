"""Builds the host engine's C core. Without a compiler or libjpeg-turbo the install goes on without it."""

import os
from glob import glob

from setuptools import Extension, setup

SOURCES = "torchvision_npu/engines/host/csrc"

core = Extension(
    "torchvision_npu.engines.host._core",
    sources=sorted(glob(f"{SOURCES}/*.c")),
    depends=sorted(glob(f"{SOURCES}/*.h")),
    libraries=["jpeg", "m"],
    define_macros=[("Py_LIMITED_API", "0x03090000")],
    py_limited_api=True,
    # Without -fno-trapping-math, loops that clamp a float are not vectorised. It changes no result.
    extra_compile_args=["-std=gnu11", "-O3", "-fno-trapping-math", "-fno-math-errno", "-fvisibility=hidden"],
    # A published wheel must never lack the core.
    optional="CIBUILDWHEEL" not in os.environ,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp39"}})
