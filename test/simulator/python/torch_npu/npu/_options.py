"""The settings that ordinary scripts make."""

from types import SimpleNamespace

from npu_simulator._runtime import runtime

from .._C import _npu_get_soc_version
from ._devices import init


class _Matmul:
    @property
    def allow_hf32(self) -> bool:
        return runtime.sim_is_on(b"hf32")

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        runtime.sim_set_switch(b"hf32", allowed)


config = SimpleNamespace(allow_internal_format=False)
conv = SimpleNamespace(allow_hf32=True)
matmul = _Matmul()

_FIRST_910B = 220
_chosen = {}


def set_compile_mode(jit_compile=False) -> None:
    _chosen["jit_compile"] = jit_compile


def is_jit_compile_false() -> bool:
    """The chips before the 910B compile by default."""
    init()
    return not _chosen.get("jit_compile", _npu_get_soc_version() < _FIRST_910B)
