"""Replaces this process with a command whose environment holds the simulated device."""

import os
import resource
import sys
import time
from pathlib import Path

from compilation import CACHE, SOURCES, build

MEMORY_CAP = 6 << 30


def new_use_log() -> Path:
    """Names the file in which this run's processes note that they used the device."""
    folder = CACHE / "uses"
    folder.mkdir(exist_ok=True)
    # Nothing is left to clean up after exec, so each run sweeps for earlier ones.
    for log in folder.iterdir():
        if not Path("/proc", log.name.partition("-")[0]).exists():
            log.unlink(missing_ok=True)
    return folder / f"{os.getpid()}-{time.time_ns()}"


def prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def cap_memory() -> None:
    """torch_npu caches device memory, which here is the host's. The cap is on each process's private data."""
    limits = [limit for limit in resource.getrlimit(resource.RLIMIT_DATA) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min([MEMORY_CAP, *limits]),) * 2)


def main(command: list[str]) -> None:
    real_wheel = command[:1] == ["--real-torch-npu"]
    command = command[real_wheel:]
    if not command:
        sys.exit("usage: test/simulate [--real-torch-npu] COMMAND...")
    home = build(real_wheel)
    prepend("LD_LIBRARY_PATH", home / "lib64")
    prepend("PYTHONPATH", SOURCES / "control")
    if real_wheel:
        os.environ.update(ASCEND_OPP_PATH=str(home / "opp"), NPU_SIMULATOR_REAL_TORCH_NPU="1")
        cap_memory()
    else:
        prepend("PYTHONPATH", SOURCES / "python")
        # An installed torch_npu's entry point would load the stand-in halfway through `import torch`.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if os.environ.get("PYTHON"):
        prepend("PATH", Path(sys.executable).parent)
    plugins = [os.environ.get("PYTEST_PLUGINS"), "npu_simulator.pytest_plugin"]
    os.environ.update(
        ASCEND_HOME_PATH=str(home),
        ASCEND_TOOLKIT_HOME=str(home),
        NPU_SIMULATOR_BUILD=str(home),
        NPU_SIMULATOR_USE_LOG=str(new_use_log()),
        PYTEST_PLUGINS=",".join(filter(None, plugins)),
    )
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"test/simulate: {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
