"""A stand-in for torch_npu that drives the simulated device.

Where torch_npu's releases differ, it behaves like the least forgiving.

- A fault stops every stream of its device until `restart_device`, and every later wait raises.
- `stop_device` drops the queued work, and every call then raises "FORCE STOP". After a restart with
  `rebuild_all_resources`, reading an older tensor raises until it has been written.
- An error in the task queue is raised once. Later torch operations and event records are dropped in silence.
- With `torch.npu.matmul.allow_hf32`, the float32 factors of `mm`, `bmm`, `addmm` and `baddbmm` keep 10 bits
  after the first.
- Naming the chip, counting devices and opening one are calls into the runtime, and the first call fixes
  ASCEND_RT_VISIBLE_DEVICES. torch_npu 2.7.1.post4 counts through the driver if it can.
- Each `iter(loader)` gives the iterator's class a new `__next__`, around the one that it had at this import.
- `record_stream` refuses an `ExternalStream`, and the pool hands its streams out in turn.
- Leaving `torch.npu.device(-1)` moves the thread to device 0.
- Addresses are multiples of 64 bytes, and not of 128.
- `mx_driving`'s kernel works only if it was imported before the device was opened.
"""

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
