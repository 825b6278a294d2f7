"""Video on DVPP. Tests that steer or count the device need the simulated one."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torchvision
from torchvision.transforms import v2

pytest.importorskip("av")
pytest.importorskip("torch_npu")

from device.npu import PINNED
from video import clips

from torchvision_npu import profile
from torchvision_npu.engines import selection
from torchvision_npu.engines.dvpp import vdec, vdec_abi, vdec_channel, vdec_limits
from torchvision_npu.testing.video import reference, video_outcomes
from torchvision_npu.video import backend, held, read_frames

BOUND = 3
DVPP = {("dvpp", "")}
FORMAT = vdec_limits.Format("h264", "High", 30, "yuv420p", 128, 128, 2, False, False, 0)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return clips.maker(tmp_path_factory.mktemp("clips"))


@pytest.fixture(autouse=True)
def _npu_video_backend():
    torchvision.set_video_backend("npu")
    selection.opened()
    yield
    backend.name = None
    if "NPU_SIMULATOR_BUILD" in os.environ:
        from npu_simulator.video import open_channels

        assert open_channels() == 0


@pytest.fixture
def simulator():
    module = pytest.importorskip("npu_simulator")
    module.reset()
    return module


def read(path, *span, **options):
    return torchvision.io.read_video(path, *span, pts_unit="sec", **options)[0]


def assert_on_dvpp(call, expected):
    with profile() as seen:
        frames = call()
    assert clips.routes(seen) == DVPP
    assert (frames.device.type, frames.dtype, frames.shape) == ("npu", torch.uint8, expected.shape)
    assert frames.is_contiguous()
    assert (frames.cpu().short() - expected.short()).abs().max() <= BOUND


def assert_on_host(path, reason):
    with profile() as seen:
        frames = read(path)
    ((engine, given),) = clips.routes(seen)
    assert engine == "host" and reason in given
    assert frames.device.type == "npu" and torch.equal(frames.cpu(), clips.plain(path)[0])


@pytest.mark.parametrize("name", [*clips.FOR_DVPP, "h264.avi"])
def test_whole_clip(clip, name):
    assert_on_dvpp(lambda: read(clip(name)), clips.plain(clip(name))[0])


@pytest.mark.parametrize("name", clips.COLOURS)
def test_the_streams_own_colour_matrix_and_range(clip, name):
    if "smpte170m" in name or int(clips.av.__version__.partition(".")[0]) > 15:
        assert_on_dvpp(lambda: read(clip(name), output_format="TCHW"), reference(clip(name)))
    else:
        assert_on_host(clip(name), "ignores the stream's colour matrix")


@pytest.mark.parametrize("name", [*clips.FOR_DVPP, "intra-refresh.mp4"])
def test_parts(clip, name):
    expected, times = clips.plain(clip(name))
    expected = expected.permute(0, 3, 1, 2)
    for span in clips.ranges(times):
        part = expected[clips.between(times, *span)]
        assert_on_dvpp(lambda span=span: read(clip(name), *span, output_format="TCHW"), part)
    for indices in [31, 2, 2, 23, -3], [1, 26]:
        assert_on_dvpp(lambda indices=indices: read_frames(clip(name), indices), expected[indices])


def test_raw_stream_that_states_its_parameters_once(clip, tmp_path):
    with open(clip("raw.h264"), "rb") as file:
        units = file.read().split(b"\0\0\1")
    kept = units[:3] + [unit for unit in units[3:] if unit[0] & 31 not in (7, 8)]
    assert len(kept) < len(units)
    path = tmp_path / "once.h264"
    path.write_bytes(b"\0\0\1".join(kept))
    assert_on_dvpp(lambda: read_frames(path, [27]), clips.plain(path)[0][[27]].permute(0, 3, 1, 2))


def test_audio_stays_on_the_cpu(clip):
    frames, audio, info = torchvision.io.read_video(clip("sound.mp4"))
    assert (frames.device.type, audio.device.type) == ("npu", "cpu")
    assert audio.shape[1] >= 25600 and info == {"video_fps": 25.0, "audio_fps": 16000}


def test_backend_decides_the_device(clip):
    torchvision.set_video_backend("pyav")
    assert read_frames(clip("b-frames.mp4"), [0]).device.type == "cpu"


def test_transforms_take_the_clip(clip):
    recipe = v2.Compose(
        [v2.CenterCrop(64), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)]
    )
    frames = read_frames(clip("b-frames.mp4"), [1, 9, 17])
    expected = recipe(frames.cpu())
    torchvision.set_image_backend("npu")
    result = recipe(torchvision.tv_tensors.Video(frames))
    assert result.device.type == "npu"
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("vp9.webm", "only H.264 and H.265"),
        ("small.mp4", "128x128 to 4096x4096"),
        ("444.mp4", "only 4:2:0"),
        ("10-bit.mp4", "10-bit"),
    ],
)
def test_other_streams_use_the_host(clip, name, reason):
    assert_on_host(clip(name), reason)


def test_interlaced_stream_uses_the_host(clip):
    assert_on_host(clip("raw-interlaced.h264"), "interlaced")


def test_other_colour_matrix_uses_the_host(tmp_path):
    assert_on_host(clips.write(tmp_path / "a.mp4", count=3, params="colormatrix=smpte240m"), "colour matrix")


def test_changing_format_uses_the_host(clip, tmp_path):
    second = clips.write(tmp_path / "second.h264", count=3, params="colormatrix=bt709")
    assert_on_host(clips.joined(tmp_path / "both.h264", clip("raw.h264"), second), "format changes")


@pytest.mark.parametrize(
    "change",
    [{"is_interlaced": True}, {"width": 4098}, {"height": 126}, {"level": 52}, {"profile": "High 10"}],
)
def test_limits(change):
    vdec_limits.require_decodable(FORMAT._replace(width=4096, level=51))
    with pytest.raises(vdec.Declined):
        vdec_limits.require_decodable(FORMAT._replace(**change))


def test_fast_precision_takes_ten_bits(clip, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    with profile() as seen:
        frames = read(clip("10-bit.mp4"))
    assert clips.routes(seen) == DVPP
    # No bound is promised, but each frame is nearer to its own reference than to any other.
    distances = torch.cdist(
        frames.cpu().flatten(1).float(), clips.plain(clip("10-bit.mp4"))[0].flatten(1).float()
    )
    assert distances.argmin(1).tolist() == list(range(40))


def test_damaged_file_gives_what_the_host_gives(clip, tmp_path):
    assert_on_host(clips.damaged(clip("raw.h264"), tmp_path / "cut.h264", keep=0.6), "damaged")


def test_full_queue_is_drained_and_memory_stays_near_the_result(clip, simulator):
    path, before = clip("raw-long-gop.h264"), simulator.counters().live_bytes
    frames = read(path)
    counts = simulator.counters()
    assert counts.launches["VdecSend"] == 80 and counts.rejections["VdecSend"] > 0
    assert counts.downloads.copies == 0
    assert counts.peak_bytes - before <= frames.numel() + 40 * frames[0].numel()
    del frames
    assert simulator.counters().live_bytes == before


def test_only_the_needed_packets_are_sent(clip, simulator):
    read_frames(clip("b-frames.mp4"), [8, 36])
    launches = simulator.counters().launches
    assert (launches["VdecSend"], launches["VdecCreate"]) == (5, 1)


@pytest.mark.parametrize(("flag", "nth"), [(1, 1), (2, 7), (3, 20), (4, 40)])
def test_failed_frame_uses_the_host(clip, simulator, flag, nth):
    with simulator.inject("VdecFrame", "device", nth, status=flag):
        assert_on_host(clip("b-frames.mp4"), "failed to decode a frame")


def test_failed_reference_frame_uses_the_host(clip, simulator):
    with simulator.inject("VdecFrame", "device", nth=2, status=1), profile() as seen:
        read_frames(clip("no-b-frames.mp4"), [2])
    assert clips.routes(seen) == {("host", "DVPP failed to decode a frame")}


def test_padded_rows_use_the_host(clip, simulator):
    with simulator.inject("VdecStride", "device", status=176):
        assert_on_host(clip("unaligned.mp4"), "padded rows")


def test_no_free_channel_uses_the_host(clip, simulator):
    path = clip("b-frames.mp4")
    torch.npu.current_stream()
    with ExitStack() as taken:
        for _ in range(31):
            taken.enter_context(vdec_channel.opened(FORMAT, None))
        assert_on_dvpp(lambda: read(path), clips.plain(path)[0])
        taken.enter_context(vdec_channel.opened(FORMAT, None))
        assert_on_host(path, "no free video channel")


@pytest.mark.parametrize("call", ["Create", "Matrix", "Start", "Send", "Get", "Stop", "Status", "Reset"])
def test_failed_call_names_the_file_and_frees_the_channel(clip, simulator, call):
    path = clip("b-frames.mp4")
    with (
        simulator.inject(f"Vdec{call}", status=0xA0058011 - 2**32),
        pytest.raises(RuntimeError, match=r"hi_mpi_\w+ failed .*0xa0058011 \(a bad address\).*b-frames\.mp4"),
    ):
        read_frames(path, [8, 36])


@pytest.mark.parametrize("nth", [3, 39], ids=["sending", "draining"])
def test_stalled_decoder_times_out(clip, simulator, monkeypatch, nth):
    monkeypatch.setattr(vdec, "PATIENCE_SECONDS", 0.2)
    with simulator.inject("VdecStall", "device", nth), pytest.raises(RuntimeError, match="no progress"):
        read(clip("b-frames.mp4"))


def test_interrupt_frees_the_channel_and_leaves_no_thread(clip, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    path = clip("b-frames.mp4")
    read(path)
    before = set(os.listdir("/proc/self/task"))
    monkeypatch.setattr(vdec._Pump, "_deliver", interrupt)
    with pytest.raises(KeyboardInterrupt):
        read(path)
    assert clips.threads_since(before) == set()


def test_clip_too_large_for_the_device(clip, monkeypatch):
    def exhausted(shape, *, device, **options):
        if device == "npu":
            raise RuntimeError("NPU out of memory. Tried to allocate 4.00 MiB")
        return empty(shape, device=device, **options)

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", exhausted)
    with pytest.raises(MemoryError, match=r"b-frames\.mp4: 40 frames of 144x128 take 2 MiB.*read_frames"):
        read(clip("b-frames.mp4"))


def test_threads_use_their_own_device_stream_and_channel(clip):
    path = clip("h265.mp4")

    def on(index):
        with torch.npu.device(index), torch.npu.stream(torch.npu.Stream()):
            frames = read(path)
            return frames.device.index, frames.cpu()

    indices = [n % torch.npu.device_count() for n in range(4)]
    with profile() as seen, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(on, indices))
    assert seen.calls("read_video", "dvpp") == 4 and [index for index, _ in results] == indices
    assert all(torch.equal(frames, read(path).cpu()) for _, frames in results)


def test_workers_use_the_host(clip, simulator):
    path = clip("b-frames.mp4")
    read(path)
    loader = torch.utils.data.DataLoader(
        clips.Reader(path), batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    with profile() as seen:
        ((frames, device, backend),) = loader
    assert (device, backend) == ("cpu", "npu") and torch.equal(frames, clips.plain(path)[0])
    assert clips.routes(seen) == {
        ("host", "the call is in a worker or a forked process, or the chip has no DVPP")
    }
    assert simulator.children_that_used_device() == []


def device_type_of(path):
    return read(path).device.type


def test_forked_process_uses_the_host(clip):
    assert device_type_of(clip("b-frames.mp4")) == "npu"
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(device_type_of(clip("b-frames.mp4"))), daemon=True)
    child.start()
    assert receiver.poll(60) and receiver.recv() == "cpu"
    child.join(60)


def test_check():
    outcomes = list(video_outcomes())
    assert len(outcomes) == 9
    outcomes = [it for it in outcomes if not (it.passed and "this PyAV ignores" in it.note)]
    assert {(outcome.route, outcome.bound, outcome.passed) for outcome in outcomes} == {("dvpp", BOUND, True)}


def test_check_reports_a_failure_and_goes_on(simulator):
    with simulator.inject("VdecSend", status=vdec_abi.UNSUPPORTED - 2**32):
        first, *rest = video_outcomes()
    assert not first.passed and "hi_mpi_vdec_send_stream" in first.note
    assert all(outcome.passed for outcome in rest)


class Clips(list):
    def __getitem__(self, index):
        return read(super().__getitem__(index))


@pytest.mark.parametrize("options", [{}, PINNED, {"num_workers": 1}], ids=str)
def test_a_loader_gets_the_hosts_frames_on_the_cpu(clip, options):
    torch.ones(1, device="npu")
    path = clip("b-frames.mp4")
    with profile() as seen:
        (batch,) = torch.utils.data.DataLoader(Clips([path]), **options)
    assert batch.is_cpu and torch.equal(batch[0].permute(0, 3, 1, 2), reference(path))
    assert seen.calls("read_video", "host" if "num_workers" in options else "dvpp") == 1
    assert read(path).device.type == "npu"


def in_a_loader(call):
    """Its result, and its routes."""
    with profile() as seen:
        (result,) = torch.utils.data.DataLoader([0], collate_fn=lambda _: call())
    return result, clips.routes(seen)


@pytest.mark.parametrize("name", [*clips.COLOURS, "unaligned.mp4", "h265.mp4", "raw-open-gop.h264"])
def test_dvpps_frames_in_a_loader_are_exact(clip, name):
    torch.ones(1, device="npu")
    expected = clips.plain(clip(name))[0]
    for call, part in (
        (lambda: read(clip(name)), expected),
        (lambda: read_frames(clip(name), [-1, 1, 1]).permute(0, 2, 3, 1), expected[[-1, 1, 1]]),
    ):
        frames, routes = in_a_loader(call)
        assert routes == DVPP and frames.is_cpu and torch.equal(frames, part)


@pytest.mark.parametrize("name", ["10-bit.mp4", "raw-interlaced.h264"])
def test_a_loaders_frames_are_exact_under_any_precision(clip, name, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    torch.ones(1, device="npu")
    frames, ((engine, reason),) = in_a_loader(lambda: read(clip(name)))
    assert engine == "host" and "not be exact" in reason and torch.equal(frames, clips.plain(clip(name))[0])


def test_a_loader_uses_the_host_when_a_frame_fails(clip, simulator):
    torch.ones(1, device="npu")
    with simulator.inject("VdecFrame", "device", 7, status=1):
        frames, routes = in_a_loader(lambda: read(clip("b-frames.mp4")))
    assert routes == {("host", "DVPP failed to decode a frame")}
    assert torch.equal(frames, clips.plain(clip("b-frames.mp4"))[0])


def test_only_frames_for_the_cpu_are_deferred(clip, simulator, monkeypatch):
    monkeypatch.setattr(held, "_FEWEST_BYTES", 0)
    path, expected = clip("b-frames.mp4"), clips.plain(clip("b-frames.mp4"))[0]
    assert_on_dvpp(lambda: read(path), expected)
    frames, routes = in_a_loader(lambda: read(path)[[8, 36]])
    assert routes == DVPP and torch.equal(frames, expected[[8, 36]])
    assert simulator.counters().launches["VdecSend"] == 40 + 5

    monkeypatch.setattr(backend, "name", None)
    torchvision.set_image_backend("npu")
    frames = read(path)
    assert frames.is_cpu and torch.equal(frames[::9].npu().cpu(), expected[::9])
    assert torch.equal(frames[3].to("npu").cpu(), expected[3]) and clips.is_deferred(frames[0])
    assert simulator.counters().launches["VdecSend"] == 40 + 5


def test_a_loader_opens_no_device_and_keeps_to_the_one_in_use(clip, simulator):
    script = """if True:
        import sys, torch, torch_npu, torchvision, torchvision_npu
        torchvision.set_video_backend("npu")
        def engine():
            read = lambda _: torchvision.io.read_video(sys.argv[1])
            with torchvision_npu.profile() as seen:
                list(torch.utils.data.DataLoader([0], collate_fn=read))
            return next(row.engine for row in seen.rows if row.operation == "read_video")
        print(engine(), torch.npu.is_initialized())
        torch.ones(1, device="npu:1")
        print(engine(), torch.npu.max_memory_allocated(0), torch.npu.current_device())
    """
    command = [sys.executable, "-c", script, clip("b-frames.mp4")]
    assert subprocess.check_output(command, text=True, timeout=120).split() == [
        "host",
        "False",
        "dvpp",
        "0",
        "0",
    ]


def test_ascend_950_leaves_video_to_the_host(clip, simulator, monkeypatch):
    monkeypatch.setenv("NPU_SIMULATOR_CHIP", "Ascend950PR")
    with profile() as seen:
        frames = read(clip("b-frames.mp4"), output_format="TCHW")
    assert frames.device.type == "npu" and torch.equal(frames.cpu(), reference(clip("b-frames.mp4")))
    assert clips.routes(seen) == {("host", "this chip is not known to have a video decoder")}


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_read_frames_applies_the_rotation(tmp_path, degrees):
    path = clips.write_rotated(tmp_path / "phone.mp4", degrees)
    stored = clips.plain(path)[0]
    assert_on_dvpp(lambda: read(path), stored)
    upright = stored.permute(0, 3, 1, 2).rot90(degrees // 90, (2, 3))
    assert_on_dvpp(lambda: read_frames(path, [30, 2]), upright[[30, 2]])
