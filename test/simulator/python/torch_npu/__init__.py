"""A stand-in for torch_npu that drives the simulated device."""

import torch
from npu_simulator._runtime import LIBRARIES

from . import _C, _autocast, _operators, _profiling, _workers, npu
from ._formats import get_npu_format, npu_format_cast

__all__ = ["_C", "get_npu_format", "npu", "npu_format_cast"]
__version__ = torch.__version__.partition("+")[0]

torch.ops.load_library(str(LIBRARIES / "libnpu_backend.so"))
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_autocast.install()
_operators.install()
_workers.install()
_profiling.install()


def npu_fusion_attention(*arguments, **keywords):
    """transformers imports it wherever there is an NPU."""
    raise NotImplementedError("the simulated device has no attention kernels")
