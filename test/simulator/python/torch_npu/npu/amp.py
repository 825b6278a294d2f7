"""`torch.npu.amp`."""

from functools import partial

import torch

autocast = partial(torch.autocast, "npu")
GradScaler = partial(torch.amp.GradScaler, "npu")
