"""The decoders of torchvision.io and TorchCodec: their own result, or their own error."""

# ruff: noqa: B023

import random
import subprocess
import sys
import zlib

import pytest
import torch
import torchvision
from engines.test_tensors import as_tensor, runs_on_host
from PIL import Image
from support import encode, noise

pytestmark = [pytest.mark.usefixtures("npu"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
MODES = "UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB", "RGB_ALPHA"
needs_libjpeg_turbo = pytest.mark.skipif(torchvision.__version__.startswith("0.16."), reason="IJG's libjpeg")


def torchcodec_decoders():
    if torch.__version__ < "2.14":
        pytest.skip("the newest TorchCodec does not load beside this torch")
    return pytest.importorskip("torchcodec.decoders")


@pytest.fixture(params=["torchvision", "torchcodec"])
def decode(request):
    """Applies the orientation, as TorchCodec always does."""
    if request.param == "torchcodec":
        decoders = torchcodec_decoders()
        return lambda data, mode="RGB": decoders.decode_image(bytes(data), mode=mode)
    turning = (True,) if "apply_exif_orientation" in torchvision.io.decode_image.__code__.co_varnames else ()
    return lambda data, mode="RGB": torchvision.io.decode_image(
        as_tensor(data), torchvision.io.ImageReadMode[mode], *turning
    )


def is_ours(decode, *arguments):
    return runs_on_host(lambda: decode(*arguments), "decode")


def picture(mode):
    image = noise(131, 97)
    image.putalpha(noise(131, 97, 1).convert("L"))
    return image.convert("RGB").convert(mode) if mode == "P" else image.convert(mode)


def with_chunk(data, name, content, at=33):
    named = name + content
    return (
        data[:at] + len(content).to_bytes(4, "big") + named + zlib.crc32(named).to_bytes(4, "big") + data[at:]
    )


@pytest.mark.parametrize(
    ("stored", "ours"),
    [
        ("L", {"UNCHANGED", "GRAY", "RGB"}),
        ("RGB", {"UNCHANGED", "RGB"}),
        ("LA", {"RGB", "RGB_ALPHA"}),
        ("RGBA", {"UNCHANGED", "RGB", "RGB_ALPHA"}),
    ],
)
def test_png(decode, stored, ours):
    data = encode(picture(stored), "PNG")
    assert {mode for mode in MODES if is_ours(decode, data, mode)} == ours


@needs_libjpeg_turbo
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg(decode, progressive):
    for stored, subsampling in ("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0):
        data = encode(picture(stored), quality=98, subsampling=subsampling, progressive=progressive)
        assert {mode for mode in MODES if is_ours(decode, data, mode)} >= {"UNCHANGED", "GRAY", "RGB"}


def test_webp_and_palettes_stay_with_the_library(decode):
    assert not is_ours(decode, encode(picture("P"), "PNG"))
    assert not is_ours(decode, encode(picture("RGBA"), "WEBP", quality=99))


@needs_libjpeg_turbo
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_orientation(decode, format):
    def turned(orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        return encode(picture("RGB"), format, exif=exif, quality=98)

    assert is_ours(decode, turned(1)) == (format == "JPEG")
    assert not any(is_ours(decode, turned(orientation)) for orientation in range(2, 9))


@pytest.mark.parametrize("at", [33, -12])
def test_orientation_in_a_text_chunk(at):
    decoders = torchcodec_decoders()
    (exif := Image.Exif())[0x0112] = 6
    stored, data = exif.tobytes(), encode(picture("RGB"), "PNG")
    text = b"Raw profile type exif\0\nexif\n%8d\n%b\n" % (len(stored), stored.hex().encode())
    data = with_chunk(data, b"tEXt", text, at % len(data))
    assert not is_ours(lambda: decoders.decode_png(torch.frombuffer(bytearray(data), dtype=torch.uint8)))


def test_chunks_that_change_libpngs_result(decode):
    data = encode(picture("RGB"), "PNG")
    assert is_ours(decode, with_chunk(data, b"gAMA", (20000).to_bytes(4, "big")))
    assert is_ours(decode, with_chunk(data, b"tEXt", b"a\0b", len(data) - 12))
    for name, content in (b"tRNS", bytes(6)), (b"NEWs", b""), (b"a1B2", b""), (b"abcd", b""), (b"IEND", b""):
        for at in 33, len(data) - 12:
            assert not is_ours(decode, with_chunk(data, name, content, at), "UNCHANGED")
    for odd in data[:-12], data[:-1], data[:30] + b"\0\0" + data[32:], data + b"trailer":
        assert not is_ours(decode, odd)


@pytest.mark.parametrize("options", [{"format": "PNG"}, {"progressive": True, "quality": 95}])
def test_damaged_files(decode, options, request):
    if options.get("format") and request.node.callspec.params["decode"] == "torchvision":
        pytest.skip("torchvision's own decoder crashes on a damaged PNG")
    rng, data, declined = random.Random(0), encode(picture("RGB"), **options), 0
    for _ in range(150):
        damaged, at = bytearray(data), rng.randrange(8, rng.choice((60, len(data))))
        damaged[at : at + rng.choice((1, 1, 30))] = rng.randbytes(1)
        if options.get("format") or at > 700:  # a JPEG's header may ask for gigabytes
            declined += not is_ours(decode, damaged)
    assert declined


def test_torchcodecs_dtypes():
    decoders, data = torchcodec_decoders(), encode(picture("RGB"), "PNG")
    for dtype in torch.uint8, "auto", torch.uint16:
        assert is_ours(lambda: decoders.decode_png(data, output_dtype=dtype)) == (dtype != torch.uint16)
    assert not is_ours(lambda: decoders.decode_jpeg(data))


@pytest.mark.parametrize(
    "order", ["{theirs}; {ours}", "{ours}; assert 'torchcodec' not in sys.modules; {theirs}"]
)
def test_torchcodec_in_either_order_of_import(order, tmp_path):
    torchcodec_decoders()
    picture("RGB").save(path := tmp_path / "a.png")
    imports = order.format(
        theirs="from torchcodec.decoders import decode_image",
        ours="import torchvision, torchvision_npu; torchvision.set_image_backend('npu')",
    )
    script = f"""import sys; {imports}
with torchvision_npu.profile() as profile:
    decode_image(sys.argv[1])
    torchvision_npu.unpatch()
    decode_image(sys.argv[1])
print(profile.calls("decode", "host"), [it for it in sys.meta_path if "_npu.patches" in repr(type(it))])"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "1 []\n"


@pytest.mark.parametrize("name", ["_image_decoders", "_image_decoders._decode_png"])
def test_a_torchcodec_that_has_moved_its_decoders_gives_one_warning(name, tmp_path):
    torchcodec_decoders()
    picture("RGB").save(path := tmp_path / "a.jpg", quality=100)
    script = f"""import sys, torchcodec.decoders as decoders; del decoders.{name}
import torchvision, torchvision_npu; torchvision.set_image_backend('npu')
with torchvision_npu.profile() as profile:
    print(len(decoders.decode_jpeg(sys.argv[1])), profile.calls())"""
    result = subprocess.run([sys.executable, "-c", script, path], text=True, capture_output=True)
    assert result.stdout == "3 0\n" and result.stderr.count("could not find torchcodec") == 1, result.stderr
