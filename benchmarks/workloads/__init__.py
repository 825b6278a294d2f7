"""Input pipelines as people write them, on the real libraries. pipelines.py times them, and tests run them.

Nothing here imports torchvision_npu, so that a process can run them on stock alone.
"""

from . import classification, dense, large, processors, unfavourable  # noqa: F401
from .registry import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Workload"]
