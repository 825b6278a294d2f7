"""What collation makes of one field of the samples, before an engine has run."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ..records.program import Program


@dataclass
class RecordBatch:
    """Samples of one shape and dtype, in order. A tensor is a sample that other code has computed."""

    items: list[Program | torch.Tensor]
    shape: tuple[int, ...]  # of one sample
    dtype: torch.dtype
    cls: type = torch.Tensor  # of the finished batch

    @property
    def nbytes(self) -> int:
        return len(self.items) * math.prod(self.shape) * self.dtype.itemsize
