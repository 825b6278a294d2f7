"""A processor that is given `device="npu"`, as SGLang gives it."""

import pytest
import torch
from device.npu import assert_close
from loader.libraries import require
from PIL import Image
from support import DOG, pillow, stock

from torchvision_npu import profile

NAMES = ["Qwen2VLImageProcessor", "SiglipImageProcessor", "Qwen2VLVideoProcessor"]


def both_ways(name, stocks_device, resample):
    require("transformers.image_processing_backends")
    # These leave the values in [0, 1], where the bounds are in levels.
    processor = getattr(require("transformers"), name)(image_mean=[0.0] * 3, image_std=[1.0] * 3)
    pictures, options = [pillow(DOG).resize((160, 110))] * 2, {"return_tensors": "pt", "resample": resample}
    with stock():
        expected, *_ = processor(pictures, device=stocks_device, **options).values()
    with profile() as report:
        actual, *_ = processor(pictures, device="npu", **options).values()
    assert type(actual) is torch.Tensor
    assert [row.reason for row in report.rows if row.operation == "preprocess"] == [
        "the pixels go to a device"
    ]
    return actual, expected.cpu(), report


@pytest.mark.parametrize("name", NAMES)
def test_dvpps_resize_is_within_its_bound_of_the_cpus(dvpp, name):
    actual, expected, report = both_ways(name, "cpu", Image.Resampling.BILINEAR)
    assert_close(actual, expected, bound=2)
    assert report.calls("resize", "dvpp") and not report.calls("resize", "stock"), str(report)


@pytest.mark.parametrize("name", NAMES)
def test_bicubic_is_stocks_own_on_the_device(dvpp, name):
    """No device clips between the passes as the CPU does, so stock's two results differ by more."""
    actual, expected, report = both_ways(name, "npu", Image.Resampling.BICUBIC)
    assert_close(actual, expected)
    assert report.calls("resize", "stock") and not report.calls("resize", "dvpp"), str(report)
