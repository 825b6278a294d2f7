"""A long clip from `read_video` is decoded when it is used."""

import copy
import gc
import io
import multiprocessing
import os
import pickle
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from loader.libraries import require

av = pytest.importorskip("av")

from video import clips  # noqa: E402
from video.clips import is_deferred  # noqa: E402

import torchvision_npu  # noqa: E402
from torchvision_npu.deferred.tensor import can_become_ordinary  # noqa: E402
from torchvision_npu.video import frame_buffer, held, memory, nal  # noqa: E402

FRAME_BYTES = 144 * 128 * 3
DEFERRED = [*clips.FOR_DVPP, "444.mp4", "10-bit.mp4", "intra-refresh.mp4", "raw-interlaced.h264", "h264.avi"]

pytestmark = pytest.mark.usefixtures("small_clips_wait")


def read(path, *span, **options):
    return torchvision.io.read_video(path, *span, pts_unit="sec", **options)[0]


def deferred(*args, **options):
    frames = read(*args, **options)
    assert is_deferred(frames)
    return frames


def at_once(*args, **options):
    torchvision.set_video_backend("pyav")
    try:
        return torchvision_npu.video.read_video(*args, pts_unit="sec", **options)[0]
    finally:
        torchvision.set_video_backend("npu")


@pytest.fixture
def work(monkeypatch):
    """Counts the packets that are decoded, and the frames that are converted to RGB."""
    counts, packet, put = {"packets": 0, "frames": 0}, held.Held.packet, frame_buffer.FrameBuffer.put

    def counting(name, original):
        def method(*arguments):
            counts[name] += 1
            return original(*arguments)

        return method

    monkeypatch.setattr(held.Held, "packet", counting("packets", packet))
    monkeypatch.setattr(frame_buffer.FrameBuffer, "put", counting("frames", put))
    return counts


@pytest.mark.parametrize("name", DEFERRED)
def test_every_way_to_a_frame_gives_pyavs(clip, name):
    expected, times = clips.plain(clip(name))
    with torchvision_npu.profile() as seen:
        assert torch.equal(deferred(clip(name))[[31, 2, 2, 23, -3]], expected[[31, 2, 2, 23, -3]])
        assert all(torch.equal(*pair) for pair in zip(deferred(clip(name)), expected))
        frames = deferred(clip(name))
        assert all(torch.equal(frames[number], expected[number]) for number in (11, 23, 24, -1))
        assert torch.equal(deferred(clip(name)), expected)
        part = deferred(clip(name), times[2], times[34])
        assert torch.equal(part[0], expected[2]) and torch.equal(part, expected[2:35])
    assert clips.routes(seen) == {("host", "")}


@pytest.mark.parametrize("name", clips.COLOURS)
def test_colours(clip, name, monkeypatch):
    monkeypatch.setattr(held, "_FEWEST_FRAMES", 1)
    assert torch.equal(deferred(clip(name))[[1]], clips.plain(clip(name))[0][[1]])


def test_colours_that_only_the_container_states(clip, tmp_path):
    data = Path(clip("b-frames.mp4")).read_bytes()
    at = data.rindex(b"btrt") - 4  # a box of 20 bytes that nothing needs
    path = tmp_path / "a.mp4"
    path.write_bytes(data[:at] + clips.box(b"colr", b"nclx\0\1\0\1\0\1\x80\0") + data[at + 20 :])
    expected = clips.plain(path)[0]
    assert not torch.equal(expected, clips.plain(clip("b-frames.mp4"))[0])
    assert torch.equal(deferred(path)[[3, 30]], expected[[3, 30]])


def test_what_it_is_needs_no_pixels(clip, work):
    frames = deferred(clip("sound.mp4"), output_format="TCHW")
    assert (frames.shape, frames.size(0), len(frames), frames.ndim) == ((40, 3, 128, 144), 40, 40, 4)
    assert (frames.dtype, frames.device.type, frames.is_contiguous()) == (torch.uint8, "cpu", False)
    assert frames[3:30:2][4].permute(1, 2, 0).stride() == (432, 3, 1) and isinstance(frames, torch.Tensor)
    assert work == {"packets": 0, "frames": 0}


READS = {
    "tensor": (lambda it: it[torch.tensor([36, 8, 8])], 2),
    "list": (lambda it: it[[8, -4]], 2),
    "array": (lambda it: it[np.array([8, 36], np.int32)], 2),
    "range": (lambda it: it[range(0, 40, 10)], 4),
    "mask": (lambda it: it[torch.arange(40) % 20 == 0], 2),
    "table": (lambda it: it[torch.tensor([[1, 2], [3, 4]])], 4),
    "none": (lambda it: it[[]], 0),
    "and a crop": (lambda it: it[[8, 36], 1:3, ..., 1:], 2),
    "and a list": (lambda it: it[[8, 36], [0, 2]], 2),
    "subsampled": (torchvision.transforms.v2.UniformTemporalSubsample(4), 4),
    "integer": (lambda it: it[-3].float(), 1),
    "numpy integer": (lambda it: it[np.int64(3)] / 255, 1),
    "tensor's element": (lambda it: it[torch.tensor(3)].clone(), 1),
    "slice": (lambda it: it[3::15].contiguous(), 3),
    "empty slice": (lambda it: it[7:7].sum(), 0),
    "slice of a slice": (lambda it: it[2:][::3][1:4, 1:].sum(0), 3),
    "list of a slice": (lambda it: it[4::2, 1:][[0, -1]], 2),
    "permuted": (lambda it: it[::15].permute(3, 0, 1, 2).to(torch.float16), 3),
    "list of rows": (lambda it: it[5][[0, 2]], 1),
    "reshaped": (lambda it: it[::15].reshape(-1) + 1, 3),
    "flattened": (lambda it: it[4:6].flatten()[100:] * 2, 2),
    "expanded": (lambda it: it[4][None].expand(2, -1, -1, -1).clone(), 1),
    "stacked": (lambda it: torch.stack([it[number] for number in (30, 1, 17)]), 3),
    "split": (lambda it: torch.cat(it[:9].split(2)[1:3]), 4),
    "difference": (lambda it: it[5] - it[4], 2),
    "copied": (lambda it: torch.zeros(it.shape[1:]).copy_(it[5]), 1),
    "pixel": (lambda it: torch.tensor(it[5, 1, 1, 1].item()), 1),
    "printed": (lambda it: torch.tensor(list(repr(it[5]).encode())), 1),
}


@pytest.mark.parametrize("layout", ["THWC", "TCHW"])
@pytest.mark.parametrize("name", READS)
def test_indexing_decodes_only_those_frames(clip, work, name, layout):
    use, count = READS[name]
    expected = use(at_once(clip("b-frames.mp4"), output_format=layout))
    work["frames"], frames = 0, deferred(clip("b-frames.mp4"), output_format=layout)
    result = use(frames)
    assert work["frames"] == count and not is_deferred(result)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=bool(count))
    result.zero_()
    assert torch.equal(use(frames), expected)


def test_random_chains_of_views(clip):
    steps = [
        lambda it, draw: it[draw(len(it))],
        lambda it, draw: it[draw(4) : draw(41) : 1 + draw(9)],
        lambda it, draw: it[..., draw(3) :: 1 + draw(2)],
        lambda it, draw: it[[draw(len(it)), -1]],
        lambda it, draw: it.transpose(0, draw(it.ndim)),
        lambda it, draw: it.unsqueeze(draw(it.ndim)),
        lambda it, draw: it.flatten(0, draw(it.ndim)),
        lambda it, draw: it.unflatten(0, (2, -1)) if len(it) % 2 == 0 else it,
        lambda it, draw: it.contiguous(),
    ]
    whole = at_once(clip("b-frames.mp4"), output_format="TCHW")
    for seed in range(60):
        results = []
        for tensor in whole, deferred(clip("b-frames.mp4"), output_format="TCHW"):
            draws = random.Random(seed)
            tensor = tensor[draws.randrange(5) :: 4]
            for step in draws.choices(steps, k=4):
                tensor = step(tensor, draws.randrange) if tensor.ndim and tensor.numel() else tensor
            results.append((tensor.clone(), tensor.is_contiguous()))
        torch.testing.assert_close(*results, rtol=0, atol=0, msg=str(seed))


def test_only_the_needed_packets_are_decoded(clip, work):
    deferred(clip("b-frames.mp4"))[[8, 36]]
    assert work["packets"] == 5


@pytest.mark.parametrize(
    "key", [40, -41, [40], (0, 0, 0, 0, 0), slice(None, None, -1), torch.tensor([0.5])], ids=str
)
def test_a_bad_index_gives_stocks_error(clip, key):
    with pytest.raises((IndexError, TypeError, ValueError)) as stock:
        at_once(clip("b-frames.mp4"))[key]
    with pytest.raises(stock.type):
        deferred(clip("b-frames.mp4"))[key]


@pytest.mark.parametrize(
    "use",
    [
        torch.sum,
        torch.Tensor.numpy,
        np.asarray,
        copy.deepcopy,
        pickle.dumps,
        lambda it: it.permute(3, 0, 1, 2),
    ],
)
def test_any_other_use_decodes_it_once(clip, work, use):
    frames = deferred(clip("b-frames.mp4"))
    view = frames[3]
    use(frames)
    assert is_deferred(frames) != can_become_ordinary
    assert torch.equal(frames, clips.plain(clip("b-frames.mp4"))[0]) and torch.equal(view, frames[[3]][0])
    assert work == {"packets": 40, "frames": 40}


WRITES = {
    "in place": lambda it: it[3].add_(1),
    "operator": lambda it: it[3:9:2].__ixor__(255),
    "item": lambda it: it[3].__setitem__(0, 7),
    "another frame": lambda it: it.__setitem__(3, it[20]),
    "out": lambda it: torch.add(it[4], it[5], out=it[3]),
    "flag": lambda it: torch.nn.functional.threshold(it[3], 100, 0, inplace=True),
    "array": lambda it: it[3].numpy().fill(9),
    "dlpack": lambda it: torch.from_dlpack(it[3]).zero_(),
    "data": lambda it: it[3].data.zero_(),
    "same dtype": lambda it: it[3].to(torch.uint8).cpu().zero_(),
    "view of a view": lambda it: it[2:9].permute(1, 0, 2, 3)[5].detach().zero_(),
    "unlisted view": lambda it: it[3].diagonal().zero_(),
    "undeclared view": lambda it: torch.broadcast_tensors(it[3], it[4])[0].zero_(),
    "other dtype": lambda it: it[3].view(torch.int8).zero_(),
    "strides": lambda it: it[3].as_strided((9,), (FRAME_BYTES,), 5).zero_(),
    "subclass": lambda it: torchvision.tv_tensors.Video(it[2:5]).zero_(),
    "iteration": lambda it: [frame.zero_() for frame in it[2:5]],
}


@pytest.mark.parametrize("name", WRITES)
def test_views_alias_as_on_stock(clip, name):
    expected, frames = at_once(clip("b-frames.mp4")), deferred(clip("b-frames.mp4"))
    earlier = frames[3]
    assert torch.equal(earlier, expected[3])
    WRITES[name](expected), WRITES[name](frames)
    assert not torch.equal(expected, clips.plain(clip("b-frames.mp4"))[0])
    assert torch.equal(earlier, expected[3]) and torch.equal(frames[[3]], expected[[3]])
    assert torch.equal(frames, expected) and earlier.data_ptr() == frames.data_ptr() + 3 * FRAME_BYTES


def test_inference_mode_is_that_of_the_read(clip):
    frames = deferred(clip("b-frames.mp4"))
    with torch.inference_mode():
        view, inferred = frames[3], deferred(clip("b-frames.mp4"))
        assert frames[[3]].is_inference() and view.float().is_inference()
        view.numpy()
    assert not inferred[[3]].is_inference()
    view.zero_(), frames.add_(1)
    assert inferred.is_inference() and frames[3].max() == 1


@pytest.mark.parametrize(
    ("rows", "most"),
    [
        (range(80), 1),
        ([slice(start, start + 8) for start in range(0, 80, 8)], 1.15),
        (range(79, -1, -1), 2),
        (random.Random(0).sample(range(80), 80), 2.5),
    ],
    ids=["forwards", "in parts", "backwards", "at random"],
)
def test_frame_by_frame_costs_about_one_decode(clip, work, rows, most):
    expected, frames = clips.plain(clip("raw-long-gop.h264"))[0], deferred(clip("raw-long-gop.h264"))
    for row in rows:
        assert torch.equal(frames[row], expected[row]) and frames[row].sum() == expected[row].sum()
    assert 80 <= work["packets"] <= most * 80


def test_it_is_refused_only_for_the_frames_asked_for(clip, monkeypatch):
    expected = clips.plain(clip("b-frames.mp4"))[0]
    monkeypatch.setattr(memory, "free_memory", lambda: 10 * FRAME_BYTES)
    frames = deferred(clip("b-frames.mp4"))
    for use in torch.sum, lambda it: it[:11].clone(), lambda it: it[0].numpy():
        with pytest.raises(MemoryError, match=r"b-frames\.mp4: \d+ frames of 144x128"):
            use(frames)
    assert torch.equal(frames[::4], expected[::4])
    assert all(torch.equal(frames[number], expected[number]) for number in range(39, -1, -1))
    monkeypatch.setattr(memory, "free_memory", lambda: 100)
    with pytest.raises(MemoryError, match=r"b-frames\.mp4: its 0 MiB of packets"):
        read(clip("b-frames.mp4"))


def test_it_holds_no_file_and_no_thread(clip, tmp_path):
    expected, path = clips.plain(clip("sound.mp4"))[0], clips.joined(tmp_path / "a.mp4", clip("sound.mp4"))
    files, threads = set(os.listdir("/proc/self/fd")), set(os.listdir("/proc/self/task"))
    file = io.BytesIO(Path(path).read_bytes())
    both, reference = (deferred(path), deferred(file)), weakref.ref(file)
    Path(path).write_bytes(b"something else")
    del file
    for frames in both:
        assert torch.equal(frames[[5, 30]], expected[[5, 30]]) and torch.equal(frames[7], expected[7])
    assert reference() is None and set(os.listdir("/proc/self/fd")) <= files
    assert clips.threads_since(threads) == set()


def test_threads_and_a_fork_share_a_clip(clip, work, monkeypatch):
    expected, frames = clips.plain(clip("h265.mp4"))[0], deferred(clip("h265.mp4"))
    assert torch.equal(frames[4], expected[4])

    def check(rows=(5, [30, 2], 6)):
        assert all(np.array_equal(frames[row].clone(), expected[row]) for row in rows)

    child = multiprocessing.get_context("fork").Process(target=lambda: (torch.set_num_threads(1), check()))
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda: 10 * FRAME_BYTES)
        child.start()
    child.join(60)
    assert child.exitcode == 0 and work["frames"] == 1
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [[number, [number, 0]] for number in range(40)]))
        work["frames"], frames = 0, deferred(clip("h265.mp4"))
        assert len(set(pool.map(lambda _: frames[0].data_ptr(), range(4)))) == 1 and work["frames"] == 40


def test_forked_workers_share_one_decode_of_the_clips_that_fit(clip, work, monkeypatch):
    expected = clips.plain(clip("b-frames.mp4"))[0]

    def epoch(frames):
        loader = torch.utils.data.DataLoader(
            frames, 20, num_workers=1, multiprocessing_context="fork", timeout=60
        )
        assert torch.equal(torch.cat(list(loader)), expected)

    gc.collect()  # of other tests' clips
    monkeypatch.setattr(memory, "free_memory", lambda: 100 * FRAME_BYTES)
    frames, other = deferred(clip("b-frames.mp4")), deferred(clip("b-frames.mp4"))
    epoch(frames)
    assert work["frames"] == 0  # each would fit, but not both
    del other
    monkeypatch.setattr(held.Held, "decoder", only_in(os.getpid(), held.Held.decoder))
    epoch(frames), epoch(frames)
    assert work["frames"] == 40


def only_in(process, function):
    return lambda *arguments: function(*arguments) if os.getpid() == process else None


class Parts(list):
    def __getitem__(self, index):
        return deferred(self.path)[super().__getitem__(index)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_in_a_loader(clip, workers, batch_size, npu):
    parts = Parts([slice(None, None, 15), [3, 30], ...])
    parts.path = clip("b-frames.mp4")
    options = {"multiprocessing_context": "fork", "timeout": 60} if workers else {}
    batches = list(torch.utils.data.DataLoader(parts, batch_size, num_workers=workers, **options))
    for batch, key in zip(batches, parts):
        assert torch.equal(batch[0] if batch_size else batch, clips.plain(parts.path)[0][key])


def test_a_traced_or_compiled_function_takes_a_view(clip):
    expected = clips.plain(clip("b-frames.mp4"))[0][::9] / 2
    compiled = torch.compile(lambda frames: frames / 2, backend="eager")
    assert torch.equal(compiled(deferred(clip("b-frames.mp4"))[::9]), expected)
    traced = torch.jit.trace(lambda frames: frames / 2, torch.zeros(1, dtype=torch.uint8))
    assert torch.equal(traced(deferred(clip("b-frames.mp4"))[::9]), expected)


def test_transforms_and_collation_decode_only_a_views_frames(clip, work, npu):
    v1, v2 = torchvision.transforms.functional, torchvision.transforms.v2.functional
    expected = at_once(clip("b-frames.mp4"), output_format="TCHW")[::15]
    for use in (
        lambda it: v1.resize(it, [64, 72], antialias=True),
        lambda it: v2.horizontal_flip(v2.center_crop(it, [90, 90])),
        lambda it: v2.to_dtype(v1.crop(it, 1, 2, 30, 40), scale=True),
        lambda it: next(iter(torch.utils.data.DataLoader([it]))),
    ):
        work["frames"] = 0
        assert torch.equal(use(deferred(clip("b-frames.mp4"), output_format="TCHW")[::15]), use(expected))
        assert work["frames"] == 3
    frames = deferred(clip("b-frames.mp4"), output_format="TCHW")
    v2.erase(frames[3], 0, 0, 128, 144, torch.zeros(3, 1, 1, dtype=torch.uint8), True)
    assert not frames[3].any()


def test_a_processor_decodes_only_a_views_frames(clip, work, npu):
    require("transformers.image_processing_backends")
    processor = require("transformers").Qwen2VLVideoProcessor()
    expected = processor([at_once(clip("b-frames.mp4"), output_format="TCHW")[::15]], return_tensors="pt")
    work["frames"] = 0
    with torchvision_npu.profile() as profile:
        actual = processor([deferred(clip("b-frames.mp4"), output_format="TCHW")[::15]], return_tensors="pt")
    assert torch.equal(actual["pixel_values_videos"], expected["pixel_values_videos"])
    assert (work["frames"], profile.calls("preprocess", "host")) == (3, 1)


def test_unpatch_decodes_it(clip):
    view = deferred(clip("b-frames.mp4"))[::9]
    torchvision_npu.unpatch()
    assert torch.equal(view, clips.plain(clip("b-frames.mp4"))[0][::9])
    assert is_deferred(view) != can_become_ordinary


def test_which_backends_defer(clip, no_video_backend):
    path = clip("b-frames.mp4")
    assert not is_deferred(torchvision_npu.video.read_video(path)[0])
    torchvision.set_image_backend("npu")
    assert is_deferred(read(path)) and torchvision.get_video_backend() == "pyav"
    torchvision.set_video_backend("pyav")
    assert not is_deferred(torchvision_npu.video.read_video(path)[0])


def test_which_clips_are_deferred(clip, tmp_path, monkeypatch):
    for name in "vp9.webm", "mpeg4.mp4":
        assert not is_deferred(read(clip(name)))
    assert not is_deferred(read(clip("b-frames.mp4"), 0, 1))
    other = clips.write(tmp_path / "other.h264", size=(64, 48), count=5)
    with pytest.raises(ValueError, match="the frame size changes"):
        read(clips.joined(tmp_path / "both.h264", clip("raw.h264"), other))
    monkeypatch.undo()
    assert not is_deferred(read(clip("b-frames.mp4")))
    grey = np.full((480, 640, 3), 128, np.uint8)
    assert is_deferred(read(clips.write(tmp_path / "long.mp4", size=(640, 480), draw=lambda *_: grey)))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_size_that_changes_inside_a_container_is_found_by_the_call(clip, tmp_path, name):
    parts = clip("no-b-frames.mp4"), clips.write(tmp_path / "other.mp4", size=(64, 48), count=5, b_frames=0)
    if not hasattr(av.Packet, "set_sidedata"):
        pytest.skip("this PyAV does not show a packet's side data")
    with av.open(tmp_path / name, "w") as container, av.open(parts[0]) as first, av.open(parts[1]) as second:
        stream, header = container.add_stream_from_template(first.streams[0]), second.streams[0].codec_context
        packets = [packet for part in (first, second) for packet in part.demux() if packet.size]
        if name == "a.mp4":  # a second description of the track
            kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
            side_data = av.packet.PacketSideData(kind, header.extradata_size)
            side_data.update(header.extradata)
            packets[40].set_sidedata(side_data)
        else:
            splitter = nal.Splitter("h264", header.extradata)
            sets = b"".join(splitter.framed(unit.data) for unit in splitter.initial_sets)
            packets[40] = av.Packet(sets + bytes(packets[40]))
        for number, packet in enumerate(packets):
            packet.stream, packet.time_base, packet.pts, packet.dts = stream, Fraction(1, 25), number, number
            container.mux(packet)
    with pytest.raises(ValueError, match="the frame size changes from 144x128 to 64x48"):
        read(tmp_path / name)


def scramble(packet):
    count = len(packet) // 4
    packet[-count:] = np.random.default_rng(0).bytes(count)


def break_header(packet):
    """In each slice, past the fields that tell the frame's order."""
    start = 0
    while start < len(packet):
        if packet[start + 4] & 31 in (1, 5):
            packet[start + 7 : start + 13] = b"\0\1\xff\0\1\xff"
        start += 4 + int.from_bytes(packet[start : start + 4], "big")


def assert_any_order_gives(path, expected):
    for rows in range(40), range(39, -1, -1), [[number, 39] for number in range(0, 40, 3)]:
        frames = deferred(path)
        assert all(torch.equal(frames[row], expected[row]) for row in rows)
    for number in *range(11, 25), 38:
        assert torch.equal(deferred(path)[number], expected[number])
        assert torch.equal(deferred(path)[[number, 0]], expected[[number, 0]])


@pytest.mark.parametrize("number", [12, 13, 15, 37], ids=["key frame", "reference", "spare", "near the end"])
def test_concealed_damage_gives_the_pixels_of_a_read_at_once(clip, tmp_path, number):
    path = clips.with_packet_damaged(clip("b-frames.mp4"), tmp_path / "a.mp4", number, scramble)
    expected = clips.plain(path)[0]
    assert torch.equal(at_once(path), expected)
    assert len(expected) == 40 and not torch.equal(expected, clips.plain(clip("b-frames.mp4"))[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(deferred(path), expected)
        assert_any_order_gives(path, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_lost_frame_is_the_last_good_one(clip, tmp_path):
    path = clips.with_packet_damaged(clip("no-b-frames.mp4"), tmp_path / "bad.mp4", 15, break_header)
    assert len(at_once(path)) == 15
    expected = clips.plain(clip("no-b-frames.mp4"))[0]
    expected[15:24] = expected[14]  # up to the next key frame
    with pytest.warns(RuntimeWarning, match=r"bad\.mp4 is damaged, so the last good frame stands in for 9"):
        assert torch.equal(deferred(path), expected)
    assert_any_order_gives(path, expected)


def test_without_a_good_frame_it_raises(clip, tmp_path):
    whole = clip("no-b-frames.mp4")
    frames = deferred(clips.with_packet_damaged(whole, tmp_path / "bad.mp4", 0, break_header))
    with pytest.raises(RuntimeError, match=r"bad\.mp4: frame 3 is damaged, and so are all before it"):
        frames[[3, 20]]
    assert torch.equal(frames[20], clips.plain(whole)[0][20])
