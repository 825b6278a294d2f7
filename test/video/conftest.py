import warnings

import pytest
import torchvision

import torchvision_npu
from torchvision_npu.patches.backend import inherited_state
from torchvision_npu.video import backend


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    from video import clips

    return clips.maker(tmp_path_factory.mktemp("clips"))


@pytest.fixture(autouse=True)
def _npu_video_backend_on_the_host(monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", "host")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a missing C core, which video does not use
        torchvision.set_video_backend("npu")
    yield
    torchvision_npu.patch()
    backend.name = None
    inherited_state().pop("torchvision_npu.video", None)


@pytest.fixture
def small_clips_wait(monkeypatch):
    monkeypatch.setattr("torchvision_npu.video.held._FEWEST_BYTES", 0)


@pytest.fixture
def no_video_backend(_npu_video_backend_on_the_host):
    backend.name = None
