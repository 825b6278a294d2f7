import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import torchvision

import torchvision_npu
from torchvision_npu.testing.video import video_outcomes
from torchvision_npu.video import read_frames


def test_backend_is_reported_and_is_not_the_image_backend():
    assert (torchvision.get_video_backend(), torchvision.get_image_backend()) == ("npu", "PIL")
    with pytest.raises(ValueError, match="Invalid video backend 'NPU'"):
        torchvision.set_video_backend("NPU")
    assert torchvision.get_video_backend() == "npu"
    torchvision.set_video_backend("pyav")
    assert torchvision.get_video_backend() == "pyav"


def test_readers_have_torchvisions_names_and_signatures():
    from torchvision.io.video import read_video, read_video_timestamps

    assert read_video is torchvision.io.read_video
    defaults = {"start_pts": 0, "end_pts": None, "pts_unit": "pts", "output_format": "THWC"}
    for function, rest in (read_video, defaults), (read_video_timestamps, {"pts_unit": "pts"}):
        found = [(name, each.default) for name, each in inspect.signature(function).parameters.items()]
        assert found == [("filename", inspect.Parameter.empty), *rest.items()]
        assert pickle.loads(pickle.dumps(function)) is function


def test_unpatch_takes_back_what_was_supplied():
    stock = getattr(torchvision.io.read_video, "__wrapped__", None)
    torchvision_npu.unpatch()
    left = getattr(torchvision.io, "read_video", None)
    assert left.__code__ is stock.__code__ if stock else left is None
    assert ("torchvision.io.video" in sys.modules) == (stock is not None)
    torchvision_npu.patch()
    assert torchvision.get_video_backend() == "pyav"


def test_import_leaves_pyav_alone():
    script = (
        "import sys, torchvision; had = 'av' in sys.modules\n"
        "import torchvision_npu; print(('av' in sys.modules) == had)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "True\n"


def test_without_pyav_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for read in (
        torchvision.io.read_video,
        torchvision.io.read_video_timestamps,
        lambda f: read_frames(f, [0]),
    ):
        with pytest.raises(ImportError, match="pip install -U av"):
            read("any.mp4")
    (outcome,) = video_outcomes()
    assert outcome.passed and outcome.route == "skipped" and "pip install -U av" in outcome.note


def test_the_check_for_pyav_that_scripts_import(monkeypatch):
    pytest.importorskip("av")
    from torchvision.io.video import _check_av_available

    assert _check_av_available() is None
    if not hasattr(torchvision.io.read_video, "__wrapped__"):  # stock's own looked at import
        monkeypatch.setitem(sys.modules, "av", None)
        with pytest.raises(ImportError, match="needs PyAV"):
            _check_av_available()


def test_old_pyav_is_named(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("av"), "__version__", "10.0.0")
    with pytest.raises(ImportError, match=r"or later, not 10\.0\.0"):
        read_frames("any.mp4", [0])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_keep_the_backend(request, method):
    pytest.importorskip("av")
    from video import clips

    path = request.getfixturevalue("clip")("b-frames.mp4")
    expected = torchvision.io.read_video(path)[0]  # the parent has used its threads before it forks
    loader = torch.utils.data.DataLoader(
        clips.Reader(path), batch_size=None, num_workers=1, multiprocessing_context=method, timeout=120
    )
    with torchvision_npu.profile() as seen:
        ((frames, _, backend),) = loader
    assert backend == "npu" and torch.equal(frames, expected)
    assert clips.routes(seen) == {("host", "")}
