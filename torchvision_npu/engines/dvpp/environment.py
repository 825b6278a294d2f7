"""Whether DVPP can work here and, if not, the cause and the cure."""

from __future__ import annotations

import os
import re
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Callable

import torch

from .. import Unusable
from . import cann

_KNOWN_CHIP = re.compile(r"Ascend910(B\d|_93)")  # plain Ascend910B is the first generation
_DEVICE_FILES = Path("/dev")
_SET_ENV_SCRIPTS = ("/usr/local/Ascend/cann/set_env.sh", "/usr/local/Ascend/ascend-toolkit/set_env.sh")
_VERSION_FILES = ("*-linux/ascend_toolkit_install.info", "compiler/version.info")


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _installed_version() -> str | None:
    try:
        return metadata.version("torch_npu")
    except metadata.PackageNotFoundError:
        return None


def _require_matching(version: str | None) -> None:
    wanted = _release(torch.__version__)
    if version and _release(version) != wanted:
        raise Unusable(
            f"torch_npu {version} does not match torch {torch.__version__}; "
            f"install the matching one with: pip install 'torch_npu=={wanted}.*'"
        )


def _cure_for_missing_library() -> str:
    if home := os.environ.get("ASCEND_HOME_PATH"):
        return (
            f"check that {home}/lib64 is on LD_LIBRARY_PATH, as CANN's set_env.sh arranges, and that the "
            "chip's operator package is installed there, in the release that torch_npu was built for"
        )
    script = next(filter(os.path.exists, _SET_ENV_SCRIPTS), _SET_ENV_SCRIPTS[0])
    return f"CANN's environment is not set, so run this before starting Python: source {script}"


def _runtime() -> Any:
    try:
        runtime = import_module(".runtime", __package__)
    except Exception as error:  # torch_npu runs much code of its own and of CANN's on import
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            raise Unusable(
                "torch_npu is not installed; on an Ascend machine, install it with: "
                f"pip install 'torch_npu=={_release(torch.__version__)}.*'"
            ) from error
        _require_matching(_installed_version())
        cause = f"{type(error).__name__}: {str(error).strip()}"
        raise Unusable(f"importing torch_npu raised {cause}; {_cure_for_missing_library()}") from error
    return runtime


def _libraries() -> cann.Libraries:
    _runtime()  # CANN expects to be loaded after it
    try:
        return cann.libraries()
    except (OSError, AttributeError) as error:
        raise Unusable(
            f"CANN's DVPP libraries do not load ({error}); {_cure_for_missing_library()}"
        ) from error


def chip() -> str:
    """Asks CANN first, because older releases of torch_npu open device 0 to answer."""
    return (_libraries().chip_name() or b"").decode() or _runtime().get_device_name(0)


def _command_list_is_unmapped() -> bool:
    return (_DEVICE_FILES / "davinci_manager").exists() and not (_DEVICE_FILES / "dvpp_cmdlist").exists()


def is_known_chip() -> bool:
    """CANN's manuals give every operator, and the video decoder, for Atlas A2 and A3."""
    return bool(_KNOWN_CHIP.match(chip()))


def require_software() -> None:
    """Calls nothing in CANN."""
    _require_matching(_runtime().VERSION)


def require_hardware() -> None:
    if not _runtime().device_count():
        raise Unusable(
            "torch_npu finds no NPU; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES, and in a container "
            "map /dev/davinci<N>, /dev/davinci_manager, /dev/devmm_svm and /dev/hisi_hdc"
        )
    if "DecodeJpeg" not in _libraries().operators:
        raise Unusable("this release of CANN has no acldvppDecodeJpeg; install CANN 8.0 or later")
    if is_known_chip() and _command_list_is_unmapped():  # Ascend 950 has no such file
        raise Unusable("/dev/dvpp_cmdlist is missing; start the container with --device /dev/dvpp_cmdlist")


def _cann() -> str:
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home:
        return "ASCEND_HOME_PATH is not set"
    for file in (file for pattern in _VERSION_FILES for file in Path(home).glob(pattern)):
        if found := re.search(r"^version=(\S+)", file.read_text(), re.IGNORECASE | re.MULTILINE):
            return f"{found[1]} in {home}"
    return f"in {home}"


def _operators() -> str:
    missing = sorted(cann.OPERATORS.keys() - _libraries().operators.keys())
    return f"all but {', '.join(missing)}" if missing else f"all {len(cann.OPERATORS)} found"


def _or_else(read: Callable[[], object], fallback: str) -> str:
    try:
        return str(read())
    except Exception:  # `doctor` shows the cause with the engine
        return fallback


def describe() -> dict[str, str]:
    installed = _or_else(lambda: _installed_version() or "", "")
    lines = {
        "torch_npu": _or_else(
            lambda: _runtime().VERSION,
            f"{installed}, which does not import" if installed else "not available",
        ),
        "CANN": _or_else(_cann, "unreadable"),
    }
    if count := _or_else(lambda: _runtime().device_count(), ""):
        lines["NPUs"] = count
        lines["chip"] = _or_else(chip, "unknown")
        lines["DVPP operators"] = _or_else(_operators, "the libraries do not load")
    return lines
