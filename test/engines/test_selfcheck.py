"""A kernel that differs from the installed Pillow is withdrawn."""

from support import DIFFERS, DOG, compare, load
from torchvision.transforms import functional as F

from torchvision_npu.engines.host import selfcheck
from torchvision_npu.records import geometry


def test_every_kernel_agrees_with_this_pillow():
    assert selfcheck.withdrawn() == frozenset()


def test_a_differing_kernel_costs_speed_and_not_fidelity(monkeypatch):
    monkeypatch.setattr(geometry, "_PILLOW_ORDERS_PASSES", not geometry._PILLOW_ORDERS_PASSES)
    selfcheck.withdrawn.cache_clear()
    try:
        profile = compare(
            lambda: F.resize(load(DOG.read_bytes()), [50, 400]), ["decode"], declines={"resize": DIFFERS}
        )
    finally:
        selfcheck.withdrawn.cache_clear()
    assert [row.reason for row in profile.rows if row.operation == "resize"] == [DIFFERS]
