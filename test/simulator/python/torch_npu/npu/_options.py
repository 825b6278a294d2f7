"""The settings that ordinary scripts make."""

from types import SimpleNamespace

from .._C import _npu_get_soc_version
from ._devices import init

config = SimpleNamespace(allow_internal_format=False)
conv = SimpleNamespace(allow_hf32=True)
matmul = SimpleNamespace(allow_hf32=False)

_FIRST_910B = 220
_chosen = {}


def set_compile_mode(jit_compile=False) -> None:
    _chosen["jit_compile"] = jit_compile


def is_jit_compile_false() -> bool:
    """The chips before the 910B compile by default."""
    init()
    return not _chosen.get("jit_compile", _npu_get_soc_version() < _FIRST_910B)
