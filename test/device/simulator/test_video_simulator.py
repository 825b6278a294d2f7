"""The stand-in decoder is as awkward and as strict as the video tests rely on."""

import os

import pytest
import torch

av = pytest.importorskip("av")
if "NPU_SIMULATOR_BUILD" not in os.environ:
    pytest.skip("needs the simulated device: run under test/simulate", allow_module_level=True)

import npu_simulator as simulator  # noqa: E402
from video import clips  # noqa: E402

from torchvision_npu.engines.dvpp import vdec_abi, vdec_channel, vdec_limits  # noqa: E402

FORMAT = vdec_limits.Format("h264", "High", 30, "yuv420p", 144, 128, 2, False, False, 0)
FRAME_BYTES = 3 * 144 * 128


@pytest.fixture(scope="module")
def packets(tmp_path_factory):
    with av.open(clips.write(tmp_path_factory.mktemp("clips") / "a.h264", count=8, b_frames=0)) as container:
        return [bytes(packet) for packet in container.demux() if packet.size]


def upload(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to("npu")


def output():
    return torch.empty(FRAME_BYTES, dtype=torch.uint8, device="npu")


@pytest.fixture
def channel():
    torch.npu.synchronize()
    kept = []
    with vdec_channel.opened(FORMAT, kept) as opened:
        opened.begin()
        opened.kept = kept
        yield opened


def test_frames_come_late_and_out_of_order_from_a_short_queue(channel, packets):
    channel.kept += [(upload(packet), output()) for packet in packets[:7]]
    torch.npu.synchronize()
    assert [channel.offer(n, *buffers) for n, buffers in enumerate(channel.kept)] == [True] * 6 + [False]
    assert channel.fetch(0) is None
    assert channel.fetch(0).pts == 5
    is_unwritten = [bool((buffer.cpu() == 0xCD).all()) for _, buffer in channel.kept[:6]]
    assert is_unwritten == [True] * 5 + [False]
    assert [channel.fetch(0).pts for _ in range(5)] == [4, 3, 2, 1, 0]


def test_refusals(channel, packets):
    good = upload(packets[0])
    for packet, cause in [
        (good.cpu(), "not on this device"),
        (good[1:], "not aligned"),
        (good[:0], "empty"),
        (upload(b"\0\0\0\5hello"), "not Annex B"),
    ]:
        torch.npu.synchronize()
        with pytest.raises(RuntimeError, match=cause):
            channel.offer(1, packet, None)
    assert vdec_abi.library().hi_mpi_vdec_destroy_chn(0) == vdec_abi.NOT_PERMITTED


def test_nv12_has_padded_rows_and_alternating_chroma(packets):
    (frame,) = av.CodecContext.create("h264", "r").decode(av.Packet(packets[0]))
    planes = torch.from_numpy(frame.to_ndarray())
    buffers = upload(packets[0]), output()
    torch.npu.synchronize()
    with vdec_channel.opened(FORMAT, buffers, vdec_abi.PicInfo(144, 128, 160, 130, vdec_abi.NV12)) as channel:
        channel.begin()
        channel.offer(1, *buffers), channel.offer_end(), channel.fetch(0)
        assert channel.fetch(0).width_stride[0] == 160
    rows = buffers[1].cpu()[: 195 * 160].view(195, 160)
    assert torch.equal(rows[:128, :144], planes[:128]) and (rows[:, 144:] == 0xCD).all()
    assert torch.equal(rows[130:194, :144].reshape(-1, 2).T, planes[128:].view(2, -1))


@pytest.mark.parametrize("strides", [(0, 0), (152, 128), (144, 129)])
def test_nv12_needs_aligned_strides(packets, strides):
    buffers = upload(packets[0]), output()
    torch.npu.synchronize()
    with vdec_channel.opened(FORMAT, buffers, vdec_abi.PicInfo(144, 128, *strides, vdec_abi.NV12)) as channel:
        channel.begin()
        with pytest.raises(RuntimeError, match="NV12 needs a"):
            channel.offer(1, *buffers)


def test_violations(channel, packets):
    packet, buffer = upload(packets[0]), output().zero_()
    channel.offer(1, packet, buffer)
    assert [found.partition(":")[0] for found in simulator.violations()] == ["unordered"]
    del packet
    channel.offer_end()
    channel.fetch(0)
    channel.fetch(-1)
    assert [found.partition(":")[0] for found in simulator.violations()] == ["freed early", "endless wait"]
