"""Lets tests observe and steer the simulated device: see docs/simulated-device.md."""

from ._counters import Counters, Transfers, children_that_used_device, counters, reset
from ._runtime import replace_devices, violations, visible_devices
from ._switches import coarse_chroma, deny, inject, late, refuse_float64

__all__ = [
    "Counters",
    "Transfers",
    "children_that_used_device",
    "coarse_chroma",
    "counters",
    "deny",
    "inject",
    "late",
    "refuse_float64",
    "replace_devices",
    "reset",
    "violations",
    "visible_devices",
]
