"""The DVPP engine: Ascend's image unit, through CANN's C interface.

Workers import `limits` and `planning`, so nothing here loads torch_npu or CANN before `create` is called.
"""

from __future__ import annotations

from .. import DeviceEngine


def create() -> DeviceEngine:
    from . import environment

    environment.require_software()

    from .engine import DvppEngine

    return DvppEngine()


def describe() -> dict[str, str]:
    """What `doctor` shows of the Ascend software and hardware. Never raises."""
    from . import environment

    return environment.describe()
