"""Compiles the simulator's libraries, reusing whatever has not changed."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parent
CACHE = SOURCES.parents[1] / "build" / "simulator"
COMPILER = os.environ.get("CXX", "g++")
COMMON_FLAGS = ["-std=c++20", "-fPIC", "-Wall", "-pthread"]
# The real torch_npu links to these. Their few functions that it needs are found in libascendcl, through them.
EMPTY_LIBRARIES = ("acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl")


class Library(NamedTuple):
    name: str
    folder: Path
    compile_flags: list[str]
    link_flags: list[str]

    def objects(self) -> dict[Path, Path]:
        """Maps each source to an object file named after everything that affects it."""
        visible = {SOURCES / "runtime", SOURCES / "cann", self.folder}
        headers = [path.read_text() for folder in sorted(visible) for path in sorted(folder.glob("*.h"))]
        shared = [COMPILER, *COMMON_FLAGS, *abi_flags(), *self.compile_flags, *headers]
        return {
            source: CACHE / "objects" / f"{source.stem}-{digest(source.read_text(), *shared)}.o"
            for source in sorted(self.folder.glob("*.cpp"))
        }


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


@functools.cache
def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"test/simulate: {sys.executable} has no {name}; set PYTHON to an interpreter that has")
    return Path(spec.origin).parent


def abi_flags() -> list[str]:
    """Wheels before torch 2.7 use the old `std::string`, which passes between all of these libraries."""
    configuration = (package_folder("torch") / "share/cmake/Torch/TorchConfig.cmake").read_text()
    return re.findall(r"-D_GLIBCXX_USE_CXX11_ABI=\d", configuration)[:1]


def search(folder: Path) -> list[str]:
    return [f"-L{folder}", f"-Wl,-rpath,{folder}"]


def torch_library(name: str, folder: Path, *link_flags: str) -> Library:
    torch = package_folder("torch")
    version = importlib.metadata.version("torch")
    # The first macro is unused: it puts the whole version into the cache key.
    macros = [f"-DBUILT_FOR_TORCH={version}", f"-DTORCH_MINOR={version.split('.')[1]}"]
    return Library(
        name,
        folder,
        ["-O0", *macros, "-isystem", str(torch / "include")],
        [*link_flags, "-lnpu_runtime", *search(torch / "lib"), "-lc10", "-ltorch_cpu"],
    )


def real_wheel_libraries() -> list[Library]:
    """What the real torch_npu needs in place of the backend: CANN's arithmetic, and libraries to link to."""
    wheel, sources = package_folder("torch_npu"), SOURCES / "real_wheel"
    kernels = torch_library("npu_kernels", sources / "npu_kernels", *search(wheel / "lib"), "-ltorch_npu")
    kernels.compile_flags.extend(["-isystem", str(wheel / "include")])
    return [
        *(
            Library(name, sources / name, [], ["-Wl,--no-as-needed", "-lascendcl"])
            for name in EMPTY_LIBRARIES
        ),
        torch_library("opapi", sources / "opapi", "-lnnopbase"),
        kernels,
    ]


def cann_library(folder: Path) -> Library:
    flags_file = folder / "link-flags"
    flags = flags_file.read_text().split() if flags_file.exists() else []
    return Library(folder.name, folder, ["-O2", "-ffp-contract=off"], [*flags, "-lnpu_runtime"])


def libraries_in_link_order(real_wheel: bool) -> list[Library]:
    folders = {source.parent for source in SOURCES.glob("cann/*/*.cpp")}
    cann = sorted(folders, key=lambda folder: (folder.name != "nnopbase", folder.name))
    runtime = Library("npu_runtime", SOURCES / "runtime", ["-O2"], [])
    above = real_wheel_libraries() if real_wheel else [torch_library("npu_backend", SOURCES / "backend")]
    return [runtime, *map(cann_library, cann), *above]


def run_compiler(*arguments: object) -> None:
    if shutil.which(COMPILER) is None:
        sys.exit(f"test/simulate: {COMPILER} is not installed")
    if subprocess.run([COMPILER, *COMMON_FLAGS, *map(str, arguments)], check=False).returncode:
        sys.exit("test/simulate: the build failed")


def compile_object(library: Library, source: Path, target: Path) -> None:
    if not target.exists():
        partial = target.with_suffix(".partial")
        run_compiler(*abi_flags(), *library.compile_flags, f"-I{SOURCES}", "-c", source, "-o", partial)
        partial.rename(target)


def link(library: Library, objects: list[Path], folder: Path) -> None:
    name = f"lib{library.name}.so"
    options = f"-Wl,-soname,{name},-rpath,$ORIGIN,--no-undefined"
    run_compiler("-shared", *objects, "-o", folder / name, options, f"-L{folder}", *library.link_flags)


def build(real_wheel: bool) -> Path:
    """Returns a folder laid out like a CANN installation, building it if need be."""
    plan = [(library, library.objects()) for library in libraries_in_link_order(real_wheel)]
    recipe = [[lib.name, lib.link_flags, [path.name for path in objects.values()]] for lib, objects in plan]
    home = CACHE / digest(repr(recipe))
    if home.exists():
        return home
    (CACHE / "objects").mkdir(parents=True, exist_ok=True)
    (CACHE / ".gitignore").write_text("*\n")
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if home.exists():
            return home
        print("test/simulate: building the simulated device", file=sys.stderr)
        jobs = [(library, *pair) for library, objects in plan for pair in objects.items()]
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
            list(pool.map(lambda job: compile_object(*job), jobs))
        partial = home.with_suffix(".partial")
        for name in "lib64", "compiler", "opp", "runtime":  # torch_npu checks that the last three exist
            (partial / name).mkdir(parents=True, exist_ok=True)
        for library, objects in plan:
            link(library, list(objects.values()), partial / "lib64")
        partial.rename(home)
    return home
