"""The loader, `decode_jpeg`, `encode_jpeg` and `write_jpeg`."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from device.npu import assert_close, pixels, reasons, routes, simulated, simulator, two_devices
from PIL import Image, ImageFilter, UnidentifiedImageError
from support import assert_declined
from torchvision.datasets.folder import default_loader
from torchvision.io import ImageReadMode
from torchvision.transforms import functional as F

from torchvision_npu import profile, settings
from torchvision_npu.engines.host.selfcheck import as_440
from torchvision_npu.testing.parity import difference
from torchvision_npu.testing.parity_cases import exif, jpeg_file, picture

pytestmark = [pytest.mark.usefixtures("dvpp"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

IMAGE = picture(81, 59)
WHOLE = jpeg_file(IMAGE)
DAMAGED = WHOLE[:900] + WHOLE[1400:]  # its header and its end are intact


def other_file(format="PNG"):
    file = io.BytesIO()
    IMAGE.save(file, format)
    return file.getvalue()


ON_DVPP = {
    **{sampling: jpeg_file(IMAGE, subsampling=sampling) for sampling in ("4:2:0", "4:2:2", "4:4:4")},
    "gray": jpeg_file(IMAGE.convert("L")),
    "the smallest": jpeg_file(picture(32, 32)),
    "upright EXIF": jpeg_file(IMAGE, exif=exif(1)),
    "MPO": jpeg_file(IMAGE, "MPO", save_all=True, append_images=[picture(40, 40)]),
    "a trailer": WHOLE + b"a camera's notes",
}
ON_HOST = {
    "a JPEG that is not baseline": jpeg_file(IMAGE, progressive=True),
    "not 8-bit gray or three-channel": jpeg_file(IMAGE.convert("CMYK")),
    "not a JPEG": other_file("BMP"),
    "4:4:0": as_440(jpeg_file(picture(48, 48), subsampling="4:2:2")),
    "outside 32x32": jpeg_file(picture(40, 31)),
    "EXIF rotation": jpeg_file(IMAGE, exif=exif(6)),
    "not baseline": WHOLE.replace(b"\xff\xc0\x00\x11", b"\xff\xc1\x00\x11"),
    "not YCbCr": WHOLE[:2] + b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00" + WHOLE[20:],
}


def with_pillow(data):
    with settings.using("PIL"):
        return torch.from_numpy(np.array(Image.open(io.BytesIO(data)).convert("RGB"))).permute(2, 0, 1)


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "file.jpg").write_bytes(data)
        with profile() as seen:
            return default_loader(tmp_path / "file.jpg"), seen

    return load


@pytest.mark.parametrize("kind", ON_DVPP)
def test_the_loader_decodes_on_dvpp(load, kind):
    image, seen = load(ON_DVPP[kind])
    assert routes(seen) == {"dvpp"}
    assert type(image) is torch.Tensor
    assert_close(image, with_pillow(ON_DVPP[kind])[None])
    assert_close(F.to_tensor(image).squeeze(0), with_pillow(ON_DVPP[kind]) / 255, 1e-3)


@pytest.mark.parametrize("reason", ON_HOST)
def test_other_files_are_decoded_on_the_host_and_uploaded(load, reason):
    image, seen = load(ON_HOST[reason])
    assert "dvpp" not in routes(seen)
    assert reason in reasons(seen)
    assert_close(image, with_pillow(ON_HOST[reason])[None])


@pytest.mark.parametrize(
    ("data", "error"), [(b"", UnidentifiedImageError), (WHOLE[:1500], OSError)], ids=["empty", "cut"]
)
def test_a_corrupt_file_is_named(load, data, error):
    with pytest.raises(error, match=r"file\.jpg"):
        load(data)
    assert_close(load(WHOLE)[0], with_pillow(WHOLE)[None])


def test_auto_gives_a_damaged_file_pillows_picture(load, auto):
    image, seen = load(DAMAGED)
    assert "damaged" in reasons(seen) and "dvpp" not in routes(seen)
    assert_close(image, with_pillow(DAMAGED)[None])
    assert routes(load(WHOLE)[1]) == {"dvpp"}


@simulated
@pytest.mark.parametrize("late", [True, False])
def test_dvpp_skips_the_check_and_names_the_damaged_file(load, late):
    with simulator.late(late), pytest.raises(RuntimeError, match=r"file\.jpg'\. It has damaged data"):
        load(DAMAGED)


def test_fast_takes_440_chroma(load, fast):
    image, seen = load(ON_HOST["4:4:0"])
    assert routes(seen) == {"dvpp"}
    assert_close(image, with_pillow(ON_HOST["4:4:0"])[None], 2)


@two_devices
def test_decode_jpeg_leaves_a_rank_on_its_device():
    with torch.npu.device(1):
        image = torchvision.io.decode_jpeg(as_tensor(WHOLE), device="npu")
        assert (image.device.index, torch.npu.current_device()) == (1, 1)


@simulated
@pytest.mark.parametrize("phase", [1, 2, "device"])
def test_a_device_failure_is_not_taken_for_damage(load, phase):
    with simulator.inject("DecodeJpeg", phase), pytest.raises(RuntimeError, match=r"DecodeJpeg.*file\.jpg"):
        load(WHOLE)


@pytest.mark.skipif("TORCHVISION_NPU_TEST_SHARED" not in os.environ, reason="needs the conformance files")
def test_conformance_files_give_pillows_result_or_error():
    paths = sorted(Path(os.environ["TORCHVISION_NPU_TEST_SHARED"], "odd-files").glob("*/*.*g"))
    with profile() as seen:
        for path in paths:
            try:
                expected = with_pillow(path.read_bytes())
            except (OSError, SyntaxError) as error:
                with pytest.raises(type(error)):
                    default_loader(path)
            else:
                assert_close(default_loader(path), expected[None])
    assert 0 < seen.calls("decode", "dvpp") < len(paths)


@pytest.mark.parametrize("mode", [ImageReadMode.UNCHANGED, ImageReadMode.GRAY, ImageReadMode.RGB])
def test_decode_jpeg_takes_lists_and_modes(mode):
    files = [as_tensor(data) for data in (WHOLE, ON_DVPP["gray"], ON_HOST["a JPEG that is not baseline"])]
    with profile() as seen:
        images = torchvision.io.decode_jpeg(files, mode, device="npu")
    assert (seen.calls("decode", "dvpp"), seen.calls("decode", "stock")) == (2, 1)
    assert_declined(seen, {"decode": "a JPEG that is not baseline"})
    assert isinstance(images, list)
    for image, file in zip(images, files):
        assert_close(image, torchvision.io.decode_jpeg(file, mode))


@pytest.mark.parametrize(("applied", "shape"), [(True, (3, 81, 59)), (False, (3, 59, 81))])
def test_decode_jpeg_honours_the_exif_option(applied, shape):
    file = as_tensor(ON_HOST["EXIF rotation"])
    image = torchvision.io.decode_jpeg(file, device="npu", apply_exif_orientation=applied)
    assert image.shape == shape
    assert_close(image, torchvision.io.decode_jpeg(file, apply_exif_orientation=applied))


@two_devices
@pytest.mark.parametrize("data", [WHOLE, ON_HOST["a JPEG that is not baseline"]], ids=["dvpp", "host"])
def test_decode_jpeg_needs_no_backend_and_uses_the_named_device(data):
    torchvision.set_image_backend("PIL")
    image = torchvision.io.decode_jpeg(as_tensor(data), device=torch.device("npu:1"))
    assert image.device.index == 1
    assert_close(image, with_pillow(data))


def test_without_dvpp_the_host_codes_for_the_device(monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", "host")
    with profile() as seen:
        image = torchvision.io.decode_jpeg(as_tensor(WHOLE), device="npu")
        file = torchvision.io.encode_jpeg(image)
    assert routes(seen) == {"stock"}
    assert_declined(seen, "TORCHVISION_NPU_ENGINE is host")
    assert_close(file, torchvision.io.encode_jpeg(with_pillow(WHOLE)))


@pytest.mark.parametrize(
    "call",
    [
        lambda device: torchvision.io.decode_jpeg([], device=device),
        lambda device: torchvision.io.decode_jpeg([b"bytes"], device=device),
        lambda device: torchvision.io.decode_jpeg(as_tensor(other_file()), device=device),
        lambda device: torchvision.io.decode_jpeg(as_tensor(WHOLE[:1500]), device=device),
        lambda device: torchvision.io.decode_jpeg(as_tensor(WHOLE).float(), device=device),
        lambda device: torchvision.io.decode_jpeg(as_tensor(WHOLE), ImageReadMode.RGB_ALPHA, device),
        lambda device: torchvision.io.encode_jpeg(pixels(size=(32, 32)).to(device), 0),
        lambda device: torchvision.io.encode_jpeg(pixels(size=(32, 32)).float().to(device)),
        lambda device: torchvision.io.encode_jpeg(pixels(channels=2).to(device)),
        lambda device: torchvision.io.encode_jpeg(pixels(2).to(device)),
    ],
)
def test_bad_arguments_raise_stocks_error(call):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        call("cpu")
    with pytest.raises(expected.type) as actual:
        call("npu")
    assert str(actual.value) == str(expected.value)


def smooth(width, height):
    return torch.from_numpy(np.array(picture(width, height).filter(ImageFilter.GaussianBlur(4)))).permute(
        2, 0, 1
    )


def assert_shows(data, image):
    assert data.endswith(b"\xff\xd9")
    assert len(data) < image.numel()
    loss = difference(torchvision.io.decode_jpeg(torchvision.io.encode_jpeg(image, 95)), image)
    assert difference(with_pillow(data), image) <= 2 * loss


def test_encode_jpeg_gives_each_files_true_length():
    images = [smooth(64, 48), smooth(130, 96)]
    with profile() as seen:
        files = torchvision.io.encode_jpeg([images[0].npu(), images[1].npu()[None]], quality=95)
    assert seen.calls("encode", "dvpp") == 2
    for file, image in zip(files, images):
        assert (file.device.type, file.dtype, file.ndim) == ("npu", torch.uint8, 1)
        assert file.untyped_storage().nbytes() < image.numel()
        assert_shows(file.cpu().numpy().tobytes(), image)


def test_write_jpeg(tmp_path):
    with profile() as seen:
        torchvision.io.write_jpeg(smooth(64, 48).npu(), str(tmp_path / "out.jpg"), 95)
    assert routes(seen) == {"dvpp"}
    assert_shows((tmp_path / "out.jpg").read_bytes(), smooth(64, 48))


@pytest.mark.parametrize(
    ("shape", "reason"),
    [((3, 33, 40), "odd"), ((3, 30, 40), "outside"), ((1, 40, 40), "gray"), ((3, 1120, 1120), "overflow")],
)
def test_what_dvpp_cannot_encode_is_encoded_on_the_host(shape, reason):
    noise = torch.randint(0, 256, shape, dtype=torch.uint8)
    with profile() as seen:
        file = torchvision.io.encode_jpeg(noise.npu(), 100)
    assert reason in reasons(seen)
    assert_close(file, torchvision.io.encode_jpeg(noise, 100))


def test_a_length_that_is_not_the_files_is_an_error(monkeypatch):
    monkeypatch.setattr("torchvision_npu.engines.dvpp.binding._length_of", lambda *_: 100)
    with pytest.raises(RuntimeError, match="not a whole JPEG"):
        torchvision.io.encode_jpeg(smooth(64, 48).npu())
