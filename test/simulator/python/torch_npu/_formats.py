"""Storage formats. A private one is a mark on the memory, which the CANN stand-ins refuse."""

import torch
from npu_simulator._runtime import runtime

_UNMARKED, _NCHW, _ND = -1, 0, 2


def get_npu_format(tensor: torch.Tensor) -> int:
    if tensor.device.type != "npu":
        raise RuntimeError(f"expected an NPU tensor, got one on {tensor.device}")
    marked = runtime.sim_format(tensor.untyped_storage().data_ptr())
    if marked != _UNMARKED:
        return marked
    return _NCHW if tensor.dim() == 4 else _ND


def npu_format_cast(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    if get_npu_format(tensor) == acl_format:
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)
    runtime.sim_set_format(copy.data_ptr(), int(acl_format))
    return copy
