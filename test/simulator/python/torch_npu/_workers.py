"""How the device meets DataLoader workers and other child processes."""

import functools
import sys
from multiprocessing.reduction import ForkingPickler

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from . import npu


def _reduce_by_value(tensor):
    if tensor.device.type != "npu":
        return reduce_tensor(tensor)
    return _upload, (tensor.detach().cpu(), tensor.device, tensor.requires_grad)


def _upload(tensor, device, requires_grad):
    return tensor.to(device).requires_grad_(requires_grad)


def install() -> None:
    start_workers = _MultiProcessingDataLoaderIter.__init__

    # torch_npu does the same, which is why a forked worker can never use the device.
    @functools.wraps(start_workers)
    def synchronize_then_start(self, *args, **kwargs):
        try:
            npu.synchronize()
        except RuntimeError as error:
            print(error, file=sys.stderr)
        start_workers(self, *args, **kwargs)

    _MultiProcessingDataLoaderIter.__init__ = synchronize_then_start  # type: ignore[method-assign]
    ForkingPickler.register(torch.Tensor, _reduce_by_value)
