"""A phone stores portrait video sideways, with a rotation in the container."""

import pytest
import torch
import torchvision

pytest.importorskip("av")

from video import clips

from torchvision_npu.video import read_frames, rotation


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])  # planned, and decoded from the start
@pytest.mark.parametrize("has_core", [True, False])
@pytest.mark.parametrize("mirrored", [False, True])
def test_only_read_frames_applies_it(tmp_path, monkeypatch, degrees, codec, has_core, mirrored):
    if not has_core:
        monkeypatch.setattr(rotation, "MISSING", "no core")
    path = clips.write_rotated(tmp_path / "phone.mp4", degrees, mirrored=mirrored, codec=codec, count=9)
    stored = torchvision.io.read_video(path, pts_unit="sec", output_format="TCHW")[0]
    assert stored.shape == (9, 3, 128, 144)
    expected = stored.rot90(degrees // 90, (2, 3)).flip([3] * mirrored)
    assert torch.equal(read_frames(path, [7, 0, 7]), expected[[7, 0, 7]])
    assert read_frames(path, []).shape == expected[:0].shape
