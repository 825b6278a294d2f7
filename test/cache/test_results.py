"""The cache changes no result, on a miss or on a hit."""

import io
import pickle
import random
import warnings
import zlib

import numpy as np
import pytest
import torch
from cache.files import KINDS, as_new_process, chunk, counts, entries, gray_png, make, read
from PIL import Image, ImageFile
from support import (
    INFO_BEFORE_LOADING,
    SHARED,
    assert_same,
    compare,
    encode,
    load,
    noise,
    pillow,
    seed,
    stock,
)
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder, folder

import torchvision_npu
from torchvision_npu import settings
from torchvision_npu.cli.recipes import recipe
from torchvision_npu.patches import files as file_patches
from torchvision_npu.patches import mechanics


def outcome(file, before=lambda image: None):
    """All that a script can see of opening and loading a file."""
    stream = io.BytesIO(file) if isinstance(file, bytes) else None
    seen = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            image = Image.open(stream or file)
            own = image.fp
            before(image)
            image.load()
            seen.update(closed=own.closed, position=stream and stream.tell(), info=list(image.info.items()))
            for name in "fp", "tile", "readonly", "decoderconfig", "text", "private_chunks", "mode", "size":
                seen[name] = getattr(image, name, None)
            rgb = image.convert("RGB")
            seen.update(type=type(image), rgb=rgb.tobytes(), rgb_info=rgb.info, pixels=image.tobytes())
            seen.update(palette=image.getpalette(), pickled=pickle.loads(pickle.dumps(image)).tobytes())
        except Exception as error:
            seen["error"] = type(error), str(error).partition("<_io")[0]
    return {**seen, "warnings": [str(warning.message) for warning in caught]}


def epochs(file, before=lambda image: None):
    """Compares two loads with stock's. Returns whether the second was a hit."""
    with settings.using("PIL"):
        expected = outcome(file, before)
    for _ in range(2):
        with torchvision_npu.profile() as profile:
            assert outcome(file, before) == expected
    hits, misses = counts(profile)
    return hits > 0 and not misses


@pytest.mark.parametrize("kind", KINDS)
def test_an_opened_file_is_stocks_in_every_way(cache, tmp_path, kind):
    data = make(kind)
    (tmp_path / "图.BIN").write_bytes(make(kind, seed=5))
    assert epochs(data) and epochs(tmp_path / "图.BIN") and len(entries(cache)) == 2
    assert epochs(data + bytes(range(256)) * 2000)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hit_decodes_nothing_and_crops_as_stock(cache, kind):
    data = make(kind, (301, 203))
    crops = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor()])
    first, later = (compare(lambda: crops(load(data)), ["resize"]) for _ in range(2))
    assert (counts(first), counts(later), later.calls("decode")) == ((0, 1), (1, 0), 0)
    for transform in (
        crops,
        T.TenCrop(40),
        T.Compose([T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandomRotation(20)]),
    ):
        with stock():
            seed(1)
            expected = transform(Image.open(io.BytesIO(data)).convert("RGB"))
        seed(1)
        assert_same(transform(Image.open(io.BytesIO(data)).convert("RGB")), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [(20, 16), (160, 140)])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_blur_does_not_depend_on_a_hit(cache, monkeypatch, kind, size, mode):
    data = make(kind, size)

    def blurred():
        return np.asarray(T.GaussianBlur(5, 1.3)(Image.open(io.BytesIO(data)).convert(mode)))

    miss, hit = blurred(), blurred()
    monkeypatch.delenv("TORCHVISION_NPU_CACHE")
    assert np.array_equal(miss, blurred()) and np.array_equal(hit, miss)


@pytest.mark.parametrize("kind", ["png", "webp"])
def test_a_warp_of_an_unread_file_has_stocks_info(cache, kind):
    data = make(kind)
    for _ in range(2):
        compare(lambda: Image.open(io.BytesIO(data)).rotate(30), declines={"warp": INFO_BEFORE_LOADING})


@pytest.mark.parametrize("kind", ["png", "png rgba", "png gray", "png palette", "webp"])
def test_drawing_on_a_hit_changes_that_image_alone(cache, kind):
    data = make(kind)

    def job():
        image = Image.open(io.BytesIO(data))
        earlier = image.convert("RGB")
        image.load()[1, 1] = 9
        image.paste(200, (5, 5, 20, 20))
        return earlier, image.convert("RGB"), image.copy()

    with stock():
        expected = job()
    for _ in range(3):
        assert_same(job(), expected)
    assert read(data) == (1, 0)


@pytest.mark.parametrize("kind", ["baseline", "png", "png rgba"])
def test_a_hit_outlives_unpatching_and_its_folder(cache, kind):
    data = make(kind)
    read(data)
    image = Image.open(io.BytesIO(data))
    image.load()
    entries(cache)[0].unlink()
    with stock():
        assert image.tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_loaders_share_entries_and_give_stocks_batches(cache, tmp_path, context):
    (tmp_path / "data/a").mkdir(parents=True)
    for number, kind in enumerate(KINDS):
        (tmp_path / f"data/a/{number}.png").write_bytes(make(kind, (120, 90), number))
    options = {"num_workers": 1 + (context == "fork"), "multiprocessing_context": context} if context else {}

    def epoch(**options):
        seed(3)
        return list(DataLoader(ImageFolder(tmp_path / "data", recipe("eval")), 4, **options))

    with stock():
        expected = epoch()
    for wanted, own in ((0, len(KINDS)), options), ((len(KINDS), 0), {}):
        with torchvision_npu.profile() as profile:
            assert_same(epoch(**own), expected)
        assert counts(profile) == wanted


@pytest.mark.parametrize("kind", ["baseline", "png"])
def test_content_finds_an_entry_and_a_path_does_not(cache, tmp_path, kind):
    path, (first, second) = tmp_path / "file", (make(kind, seed=number) for number in (1, 2))
    path.write_bytes(first)
    assert read(path, first) == (1, 1)
    path.write_bytes(second)
    assert read(path) == (0, 1)


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("torchvision_npu.__version__", "99.0", (1, 0)),
        ("PIL.__version__", "99.0", (0, 1)),
        ("PIL.features.version", lambda _: "99.0", (0, 1)),
        ("platform.machine", lambda: "other", (0, 1)),
    ],
)
def test_only_another_decoder_has_other_entries(cache, monkeypatch, name, value, wanted):
    read(data := make("png"))
    monkeypatch.setattr(name, value)
    as_new_process()
    assert read(data) == wanted


def test_it_is_off_unless_asked_for(cache, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE", "")
    assert read(make("png"), make("baseline")) == (0, 0)
    monkeypatch.setenv("TORCHVISION_NPU_CACHE", str(cache))
    pillow(make("png")), pillow(make("webp")), pillow(make("progressive"))
    assert not cache.exists()


@pytest.mark.parametrize("kind", ["baseline", "progressive"])
def test_draft_bypasses_it(cache, kind):
    data = make(kind)
    read(data)
    assert not epochs(data, lambda image: image.draft("RGB", (20, 15))) and len(entries(cache)) == 1


def test_scaled_decodes_bypass_it(cache, monkeypatch):
    data = make("baseline", (320, 240))
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    cold = np.asarray(T.Resize(30)(load(data)))
    assert not cache.exists() and read(data) == (0, 1)
    assert np.array_equal(T.Resize(30)(load(data)), cold)
    assert not np.array_equal(T.Resize(30)(pillow(data)), cold)


def test_a_webp_file_is_what_it_was_when_opened(cache):
    first, second = make("webp", seed=1), make("webp", seed=2)
    read(first, second)
    stream = io.BytesIO(first)
    image = Image.open(stream)
    stream.seek(0), stream.write(second), stream.close()
    with torchvision_npu.profile() as profile:
        assert np.array_equal(image, pillow(first))
    assert counts(profile) == (1, 0)


ROWS = b"".join(b"\0" + random.Random(row).randbytes(9) for row in range(8))
STREAM, SHORT = zlib.compress(ROWS), zlib.compress(ROWS[:-10])
WHOLE = chunk(b"IDAT", STREAM)
PNGS = {  # and whether each may be admitted
    "text after the pixels": (
        (WHOLE, chunk(b"tEXt", b"k\0v"), chunk(b"prVt", b"x"), chunk(b"eXIf", b"MM")),
        True,
    ),
    "many parts": (
        [chunk(b"IDAT", part) for part in (b"", STREAM[:9], STREAM[9:-4], STREAM[-4:], b"")],
        True,
    ),
    "a bad chunk after the pixels": ((WHOLE, chunk(b"pHYs", b"x")), True),
    "a warning after the pixels": ((WHOLE, chunk(b"acTL", bytes(8))), True),
    "a warning before the pixels": ((chunk(b"acTL", bytes(8)), WHOLE), True),
    "the fill's own level": ((chunk(b"IDAT", zlib.compress((b"\0" + b"[" * 9) * 8)),), True),
    "interrupted": (
        (chunk(b"IDAT", STREAM[:20]), chunk(b"tEXt", b"k\0v"), chunk(b"IDAT", STREAM[20:])),
        False,
    ),
    "a row short": ((chunk(b"IDAT", SHORT),), False),
    "a row short, in parts": ((chunk(b"IDAT", SHORT[:-4]), chunk(b"IDAT", SHORT[-4:])), False),
    "a wrong sum": ((chunk(b"IDAT", STREAM[:-4] + bytes(4)),), False),
}


@pytest.mark.parametrize("name", PNGS)
def test_unusual_pngs(cache, monkeypatch, name):
    chunks, is_admitted = PNGS[name]
    for forgives in True, False:
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", forgives)
        assert epochs(gray_png((9, 8), *chunks)) == is_admitted


def test_an_interlaced_png(cache):
    passes = b"\0\1" + b"\0\2" + b"\0\3\4"
    assert epochs(gray_png((2, 2), chunk(b"IDAT", zlib.compress(passes)), interlace=1))


@pytest.mark.parametrize("kind", ["baseline", "progressive", "png", "png palette", "webp"])
def test_damaged_files_fare_as_on_stock_whatever_is_forgiven(cache, monkeypatch, kind):
    data, draw, hits = make(kind, (40, 30)), random.Random(0), []
    for _ in range(30):
        at = draw.randrange(len(data) // 3, len(data))
        damaged = data[:at] + draw.choice([b"", draw.randbytes(1) + data[at + 1 :], b"\xff\xd9" + data[at:]])
        for forgives in True, False:
            monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", forgives)
            hits.append(epochs(damaged))
    assert not all(hits) and epochs(data)


def test_what_it_does_not_hold(cache):
    with settings.using("PIL"):
        frames = [noise(20, 20, number) for number in range(2)]
        files = [
            encode(frames[0], format, save_all=True, append_images=frames[1:]) for format in ("PNG", "WEBP")
        ]
        files += [encode(Image.new(mode, (9, 9)), "PNG") for mode in ("1", "I;16")]
        files += [encode(frames[0], "BMP"), encode(frames[0].convert("CMYK"), progressive=True)]
    assert not any(map(epochs, files)) and read(*files) == (0, 0) and not entries(cache)


@pytest.mark.parametrize("kind", ["baseline", "progressive", "png", "webp"])
def test_a_file_that_warns_does_so_on_every_epoch(cache, monkeypatch, kind):
    data = make(kind)
    read(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4000)
    for _ in range(2):
        with pytest.warns(Image.DecompressionBombWarning) as caught:
            torchvision_npu.open_image(data).tobytes()
        assert len(caught) == 1


def test_an_error_names_its_file_on_every_epoch(cache, tmp_path):
    (tmp_path / "cut.png").write_bytes(make("png")[:900])
    for _ in range(2):
        with pytest.raises(OSError, match=r"truncated.*cut\.png"):
            torchvision_npu.open_image(tmp_path / "cut.png")
    assert not entries(cache)


def test_the_loaders_tensor(cache, tmp_path):
    (tmp_path / "a.png").write_bytes(make("png rgba"))
    expected = T.PILToTensor()(pillow(tmp_path / "a.png"))
    for wanted in (0, 1), (1, 0):
        with torchvision_npu.profile() as profile:
            assert torch.equal(folder.default_loader(tmp_path / "a.png")[0], expected)
        assert counts(profile) == wanted


@pytest.mark.skipif(not SHARED, reason="needs the conformance files")
def test_conformance_files(cache):
    paths = [path for path in (SHARED / "odd-files").rglob("*") if path.suffix in (".jpg", ".png")]
    assert sum(epochs(path.read_bytes()) for path in paths) > len(paths) // 4


def test_a_name_that_has_moved_in_a_plugin_costs_only_speed(cache, monkeypatch):
    monkeypatch.setattr(file_patches, "_WEBP_LOADED_FRAME", "_moved")
    assert not epochs(make("webp")) and epochs(make("png"))
    monkeypatch.setattr(file_patches, "_PNG_BYTES_LEFT", "_moved")
    monkeypatch.setattr(mechanics, "_reported", set())
    with pytest.warns(UserWarning, match="could not find PIL.PngImagePlugin"), stock():
        pass
    assert not epochs(make("png")) and epochs(make("baseline"))
    monkeypatch.undo()
    with stock():  # which applies every patch again
        pass
