import pytest
import torchvision

from torchvision_npu.deferred import fetch


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder that the variable names."""
    monkeypatch.setenv("TORCHVISION_NPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", "0.1")
    monkeypatch.setattr(fetch, "_given_warnings", set())
    torchvision.set_image_backend("npu")
    return tmp_path / "cache"
