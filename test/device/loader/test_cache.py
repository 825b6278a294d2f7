"""The cache of decoded pixels has no say in where a file is decoded."""

import pytest
import torch
from device.loaders import TRAIN, epochs, write_folder
from torchvision.datasets import ImageFolder

from torchvision_npu import profile
from torchvision_npu.testing.parity_cases import jpeg_file, picture


@pytest.mark.usefixtures("auto")
def test_files_bound_for_dvpp_bypass_the_cache_even_if_it_holds_them(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    root = write_folder(tmp_path / "data", [jpeg_file(picture(*size)) for size in [(96, 64), (500, 375)]])

    def epoch():
        with profile() as seen:
            ((batch, _),), _ = epochs("npu", lambda: ImageFolder(root, TRAIN))
        return batch.cpu(), (seen.calls("decode", "dvpp"), seen.calls("cache hit"), seen.calls("cache miss"))

    expected, _ = epoch()
    monkeypatch.setenv("TORCHVISION_NPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", "0.1")
    first = epoch()
    for image, _ in ImageFolder(root):
        image.tobytes()
    later = epoch()
    assert len(list(tmp_path.glob("cache/*/*-*"))) == 2 and (first[1], later[1]) == ((1, 0, 1), (1, 1, 0))
    assert torch.equal(first[0], expected) and torch.equal(later[0], expected)
