"""TORCHVISION_NPU_PRECISION=fast on the host."""

import numpy as np
import pytest
import torchvision
from support import compare, encode, load, pillow

import torchvision_npu
from torchvision_npu.cli.pictures import draw
from torchvision_npu.native import core

LARGE = encode(draw("dog", (1003, 757), 0), quality=90)


@pytest.mark.parametrize(("side", "shrink"), [(400, 1), (300, 2), (150, 4), (60, 8), (9, 8)])
def test_decodes_at_the_smallest_scale_that_need_not_be_enlarged(monkeypatch, npu, side, shrink):
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    scales, run = [], core.run
    monkeypatch.setattr(core, "run", lambda *given: scales.append(given[0][0][0]) or run(*given))
    images = torchvision_npu.open_image(LARGE), pillow(LARGE)
    scales.clear()
    fast, exact = (
        np.asarray(image.crop((101, 53, 1003, 757)).resize((side, side), 2), int) for image in images
    )
    assert [read[3] for read in scales if read[0] == "decode"] == [shrink]
    assert np.abs(fast - exact).mean() < 1


def test_the_default_is_exact_on_large_images():
    compare(lambda: load(LARGE).resize((60, 60), 2), ["decode", "resize"])


@pytest.mark.parametrize("variable", ["TORCHVISION_NPU_PRECISION", "TORCHVISION_NPU_ENGINE"])
def test_a_wrong_value_is_refused_by_name(monkeypatch, variable):
    monkeypatch.setenv(variable, "quick")
    with pytest.raises(ValueError, match=f"{variable} is 'quick'"):
        torchvision.set_image_backend("npu")
    assert torchvision.get_image_backend() == "PIL"
