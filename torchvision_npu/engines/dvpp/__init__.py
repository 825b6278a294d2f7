"""The DVPP engine."""

from __future__ import annotations

from .. import DeviceEngine, Unusable


def create() -> DeviceEngine:
    try:
        import torch_npu  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        raise Unusable(f"torch_npu cannot be imported ({error})") from error
    raise Unusable("this release has no DVPP binding")
