"""Fused operators that run on any device."""

from ._aggregation import deformable_aggregation
from ._swiglu import swiglu_group, swiglu_group_backward

__all__ = ["deformable_aggregation", "swiglu_group", "swiglu_group_backward"]
