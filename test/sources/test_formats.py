"""PNG, progressive JPEG and WebP files: stock's in all that a script sees, and decoded by the core."""

import io
import itertools
import mmap
import os
import random
import struct
import zlib

import pytest
import torch
from cache.files import chunk
from PIL import Image, ImageFile, ImageOps
from sources.files import OPENERS, picture
from sources.test_opening import CALLS, Trace, traced_alike
from support import (
    DIFFERS,
    INFO_BEFORE_LOADING,
    PNG_MODE,
    SHARED,
    assert_same,
    compare,
    encode,
    encode_drawing,
    load,
    noise,
    pillow,
    python,
    stock,
)
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import torchvision_npu
from torchvision_npu.deferred import files
from torchvision_npu.engines.host import engine, selfcheck
from torchvision_npu.native import core
from torchvision_npu.sources import known_good

pytestmark = pytest.mark.skipif(not (core.LIBDEFLATE and core.LIBWEBP), reason="needs libdeflate and libwebp")

FAULTY = "the file is damaged, cut short or laid out unusually"
UNCOVERED_PNG = "a PNG that is interlaced, or has other than 8 bits a value"

KINDS = {
    **{f"PNG {mode}": (mode, "PNG", {}) for mode in ("RGB", "RGBA", "L", "LA", "P")},
    "PNG with a clear colour": ("RGB", "PNG", {"transparency": (1, 2, 3)}),
    "PNG with a clear level": ("L", "PNG", {"transparency": 90}),
    "PNG with a clear entry": ("P", "PNG", {"transparency": 3}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "progressive 4:2:2": ("RGB", "JPEG", {"progressive": True, "subsampling": 1, "restart_marker_blocks": 3}),
    "progressive 4:4:4": ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
    "progressive gray": ("L", "JPEG", {"progressive": True}),
    "WebP": ("RGB", "WEBP", {}),
    "WebP with metadata": ("RGB", "WEBP", {"icc_profile": b"odd", "exif": Image.Exif().tobytes()}),
    "WebP with alpha": ("RGBA", "WEBP", {}),
    "WebP lossless": ("RGB", "WEBP", {"lossless": True}),
    "WebP lossless with alpha": ("RGBA", "WEBP", {"lossless": True}),
}


def make(kind, size=(83, 71), seed=0):
    return encode_drawing(picture, size, seed, *KINDS[kind])


@pytest.fixture(autouse=True)
def no_file_is_known(monkeypatch):
    monkeypatch.setattr(known_good, "_table", mmap.mmap(-1, len(known_good._table)))


def decodes(profile):
    return profile.calls("decode", "host"), profile.calls("decode", "stock")


def route(data, *calls):
    """Compares two loads with stock's, and says who decoded: "host", or the reason why stock code did."""
    with torchvision_npu.profile() as profile:
        traced_alike(lambda: {n: Trace(io.BytesIO(data), *(calls or ("load", "convert"))) for n in range(2)})
    rows = [row for row in profile.rows if row.operation == "decode"]
    return {row.reason if row.engine == "stock" else row.engine for row in rows}


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_open_one(tmp_path, kind):
    path = tmp_path / "file"
    path.write_bytes(make(kind) + bytes(200_000))
    with torchvision_npu.profile() as profile:
        traces = traced_alike(
            lambda: {
                name: Trace(opener(path), "exif_transpose", "convert") for name, opener in OPENERS.items()
            }
        )
    assert decodes(profile)[0] and not decodes(profile)[1]
    assert KINDS[kind][0] == "P" or all(trace.deferred[-1] for trace in traces.values())


@pytest.mark.parametrize("kind", ["PNG RGBA", "PNG LA", "PNG with a clear entry", "progressive", "WebP"])
def test_any_two_calls_behave_as_stocks(kind):
    data = make(kind)
    traced_alike(lambda: {pair: Trace(io.BytesIO(data), *pair) for pair in itertools.product(CALLS, CALLS)})


@pytest.mark.parametrize("kind", KINDS)
def test_any_region_of_a_known_file(kind):
    draw = random.Random(0)
    for size in (301, 203), (1, 5000), (5000, 1), (65, 66):
        data = make(kind, size)

        def crops(boxes, data=data):
            # Another file in between, or the first would keep its pixels for more crops.
            return [
                (load(data).crop(box).tobytes(), load(make("progressive", (9, 9))).tobytes()) for box in boxes
            ]

        edges = [[sorted(draw.sample(range(side + 1), 2)) for side in size] for _ in range(12)]
        boxes = [(left, top, right, bottom) for (left, right), (top, bottom) in edges]
        compare(lambda boxes=boxes: crops(boxes), ["decode"])


@pytest.mark.parametrize("kind", KINDS)
def test_load_decodes_only_a_file_that_might_fail(npu, kind):
    data = make(kind)
    for at_load in (not kind.startswith("progressive"), False):
        with torchvision_npu.profile() as profile:
            image = Image.open(io.BytesIO(data))
            image.load()
            assert decodes(profile) == (at_load, 0)
            image.tobytes()
        assert decodes(profile) == (1, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_gives_stocks_batches_and_tells_the_next(tmp_path, workers):
    (tmp_path / "a").mkdir()
    for number, kind in enumerate(KINDS):
        (tmp_path / f"a/{number}.png").write_bytes(make(kind, (160, 140), number))
    steps = T.Compose([T.Resize(64), T.RandomCrop(48), T.RandomHorizontalFlip(), T.ToTensor()])
    for _ in range(2):
        profile = compare(
            lambda: list(DataLoader(ImageFolder(tmp_path, steps), 6, num_workers=workers)), ["resize"]
        )
        assert decodes(profile) == (len(KINDS), 0)
    with torchvision_npu.profile() as profile:
        torchvision_npu.open_image(tmp_path / "a/0.png")
    assert decodes(profile) == (0, 0)


def test_alpha_survives_a_copy_and_a_conversion():
    def job(data):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        return image.convert("RGB").convert("RGBA"), image.copy(), image.resize((30, 20)), image

    for kind in "PNG RGBA", "PNG LA", "WebP with alpha":
        compare(lambda data=make(kind): job(data), ["decode"])  # noqa: B008


def png(*chunks, size=(70, 70), depth=8, color_type=0, interlace=0):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, color_type, 0, 0, interlace))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + chunk(b"IEND")


ROWS = b"".join(bytes([row % 5]) + random.Random(row).randbytes(70) for row in range(70))
STREAM = zlib.compress(ROWS)
WHOLE, TEXT = chunk(b"IDAT", STREAM), chunk(b"tEXt", b"k\0v")
PNGS = {  # and who decodes each
    "text after the pixels": (png(WHOLE, TEXT, chunk(b"prVt", b"x"), chunk(b"eXIf", b"MM")), {"host"}),
    "many parts": (
        png(*(chunk(b"IDAT", it) for it in (b"", STREAM[:9], STREAM[9:-2], STREAM[-2:], b""))),
        {"host"},
    ),
    "a bad chunk after the pixels": (png(WHOLE, chunk(b"pHYs", b"x")), {"host"}),
    "no palette": (png(WHOLE, color_type=3), {"host"}),
    "a short palette": (
        png(chunk(b"PLTE", bytes(range(31))), chunk(b"tRNS", b"\1\2"), WHOLE, color_type=3),
        {"host"},
    ),
    "a long palette": (png(chunk(b"PLTE", bytes(900)), WHOLE, color_type=3), set()),
    "no end": (png(WHOLE)[:-12], {FAULTY}),
    "a chunk's wrong sum": (png(WHOLE[:-4] + bytes(4)), {FAULTY}),
    "a row too many": (png(chunk(b"IDAT", zlib.compress(ROWS + bytes(71)))), {FAULTY}),
    "more after the stream": (png(chunk(b"IDAT", STREAM + b"more")), {FAULTY}),
    "a second header": (png(png()[8:33], WHOLE, size=(9, 9)), {FAULTY}),
    "four bits": (png(WHOLE, size=(140, 70), depth=4), {UNCOVERED_PNG}),
    "sixteen bits": (png(WHOLE, size=(35, 70), depth=16), {PNG_MODE}),
    "interlaced": (png(chunk(b"IDAT", zlib.compress(bytes(9999))), interlace=1), {UNCOVERED_PNG}),
    "an unknown filter": (png(chunk(b"IDAT", zlib.compress(b"\5" + ROWS[1:]))), None),
    "a row short": (png(chunk(b"IDAT", zlib.compress(ROWS[:-71]))), None),
    "the stream's wrong sum": (png(chunk(b"IDAT", STREAM[:-4] + bytes(4))), None),
    "interrupted": (png(chunk(b"IDAT", STREAM[:20]), TEXT, chunk(b"IDAT", STREAM[20:])), None),
}


@pytest.mark.parametrize("name", PNGS)
@pytest.mark.parametrize("is_large", [False, True])
def test_unusual_pngs(monkeypatch, name, is_large):
    data, engines = PNGS[name]
    monkeypatch.setattr(files, "_LARGEST_HELD", 0 if is_large else 1 << 20)
    for forgives in True, False:
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", forgives)
        found = route(data)
        assert found == engines if engines else found <= {FAULTY}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "PNG" in kind])
def test_a_large_png_goes_straight_to_pillows_memory(monkeypatch, kind):
    monkeypatch.setattr(files, "_LARGEST_HELD", 0)
    assert route(make(kind, (1100, 1000)) + bytes(300_000), "load") == {"host"}


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_large_png_needs_little_more_memory_than_its_pixels(tmp_path, mode):
    rows = b"".join(b"\4" + os.urandom(5000 * len(mode)) for _ in range(4000))
    stream = zlib.compress(rows, 0)
    parts = [chunk(b"IDAT", stream[at : at + 65536]) for at in range(0, len(stream), 65536)]
    (tmp_path / "a.png").write_bytes(png(*parts, size=(5000, 4000), color_type=2 if mode == "RGB" else 6))
    script = """
        import re, sys, torchvision, torchvision_npu, PIL.Image
        def megabytes(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
        torchvision.set_image_backend("npu")
        before = megabytes("VmRSS")
        with torchvision_npu.profile() as profile:
            PIL.Image.open(sys.argv[1]).load()[0, 0]
        print(profile.calls("decode", "host"), megabytes("VmHWM") - before)
    """
    calls, growth = map(float, python(script, tmp_path / "a.png").stdout.split())
    assert calls == 1 and growth < 1.25 * 5000 * 4000 * 4 / 2**20


def test_a_progressive_jpeg_with_scans_missing_is_left_to_pillow():
    data = make("progressive")
    assert route(data[: data.rindex(b"\xff\xc4")] + b"\xff\xd9") == {
        "the JPEG is damaged, cut short or laid out unusually"
    }


def test_animations_are_left_to_pillow():
    frames = [picture(70, 70, number) for number in range(2)]
    for format in "PNG", "WEBP":
        with stock():
            data = encode(frames[0], format, save_all=True, append_images=frames[1:])
        assert route(data, "convert", "next frame", "convert") == {"an animation"}


@pytest.mark.parametrize(
    "kind", ["PNG RGBA", "progressive", "progressive 4:2:2", "WebP with alpha", "WebP lossless"]
)
def test_a_damaged_file_fails_where_it_does_on_stock(capfd, kind):
    data, draw = make(kind), random.Random(0)
    places = [draw.randrange(len(data)) for _ in range(150)]
    damaged = [
        data[:at] + draw.choice([b"", draw.randbytes(1) + data[at + 1 :], data[at + 3 :]]) for at in places
    ]
    traced_alike(lambda: {n: Trace(io.BytesIO(it), "load", "crop") for n, it in enumerate(damaged * 2)})
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["PNG RGB", "progressive", "WebP"])
def test_pillows_limit_on_pixels_holds(npu, monkeypatch, kind):
    data = make(kind)
    torchvision_npu.open_image(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4000)
    with pytest.warns(Image.DecompressionBombWarning):
        torchvision_npu.open_image(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    with pytest.raises(Image.DecompressionBombError):
        torchvision_npu.open_image(data)


@pytest.mark.parametrize("kind", ["PNG RGB", "progressive", "WebP"])
def test_open_image_rewinds_a_file_that_has_been_read(kind):
    file = io.BytesIO(data := make(kind))
    file.read()
    assert_same(torchvision_npu.open_image(file), pillow(data))


def test_fast_precision_decodes_a_progressive_jpeg_at_a_smaller_scale(npu, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    data = make("progressive", (320, 240))
    for shrink in 2, 4, 8:
        size = 320 // shrink, 240 // shrink
        with stock():
            expected = Image.open(io.BytesIO(data))
            expected.draft("RGB", size)
            expected = T.PILToTensor()(expected)
        assert torch.equal(T.PILToTensor()(T.Resize(size[::-1])(load(data))), expected)


@pytest.mark.parametrize(("kind", "library"), [("PNG RGB", "libdeflate"), ("WebP", "libwebp")])
def test_without_its_library_a_format_is_pillows_and_the_cure_is_named(monkeypatch, kind, library):
    monkeypatch.setattr(core, library.upper(), "")
    reason = f"the C core was built without {library}"
    profile = compare(lambda: load(make(kind)).resize((9, 9)), declines={"decode": reason})
    assert f"built without {library}" in str(profile) and "`torchvision-npu doctor` names" in str(profile)
    assert f"apt install {library}-dev, or yum install {library}-devel" in engine.describe()[library]


@pytest.mark.parametrize(("kind", "decoder"), [("PNG RGB", "decode_png"), ("WebP", "decode_webp")])
def test_a_decoder_that_differs_from_pillow_is_withdrawn(monkeypatch, kind, decoder):
    monkeypatch.setattr(core, decoder, lambda *_: core.Picture(bytes(4), 1, 1))
    selfcheck.decodes_format_alike.cache_clear()
    try:
        assert (
            route(make(kind)) == {DIFFERS} and f"decode of {kind.split()[0]}" in engine.describe()["kernels"]
        )
    finally:
        selfcheck.decodes_format_alike.cache_clear()


@pytest.mark.skipif(not SHARED, reason="needs the conformance files")
def test_conformance_files():
    for path in (SHARED / "odd-files").glob("png/*.png"):
        is_covered = path.stem[3] == "n" and path.stem.endswith("08")
        reason = PNG_MODE if path.stem[4:] in ("0g01", "0g16") else UNCOVERED_PNG
        assert route(path.read_bytes()) == {"host" if is_covered else reason}, path.name
    for path in (SHARED / "odd-files").glob("jpeg/progressive*"):
        is_covered = not any(word in path.stem for word in ("x12_", "cmyk", "dnl")) or "x12x8" in path.stem
        assert ("host" in route(path.read_bytes())) == is_covered, path.name


@pytest.mark.parametrize(
    "warp", [lambda image: T.functional.rotate(image, 30), lambda image: T.RandomAffine(20)(image)]
)
def test_a_warp_of_an_unread_file_gets_the_info_from_before_loading(warp):
    data = encode(noise(200, 150), "WEBP")
    compare(
        lambda: warp(Image.open(io.BytesIO(data))).info, ["decode"], declines={"warp": INFO_BEFORE_LOADING}
    )
