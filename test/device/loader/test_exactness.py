"""A moved batch has stock's bits, whatever the script has set and whatever the chip gets wrong."""

import random
import re
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import torchvision
from device.loaders import BICUBIC, CROP, FLIP, TRAIN, compare, epochs, on_dvpp, write_folder
from device.npu import reasons, simulated, simulator
from PIL import Image
from support import DATA
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks import exact_resize
from torchvision_npu import cli
from torchvision_npu.cli.recipes import MEAN, STD
from torchvision_npu.engines import Unusable
from torchvision_npu.engines.dvpp import table
from torchvision_npu.loader.device import chunks, place, trial
from torchvision_npu.records import steps
from torchvision_npu.testing.parity_cases import jpeg_file, picture

pytestmark = pytest.mark.usefixtures("dvpp")

NORMALIZED = T.Compose([TRAIN, T.Normalize(MEAN, STD)])


def noise(width, height, seed=0):
    """Black and white, so that sums overshoot."""
    levels = np.random.default_rng(seed).integers(2, size=(height, width, 3), dtype=np.uint8) * 255
    return jpeg_file(Image.fromarray(levels), quality=98, subsampling=0)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    sizes = (33, 32), (200, 41), (47, 211), (131, 129), (64, 64), (301, 173)
    return write_folder(tmp_path_factory.mktemp("noisy"), [noise(*size) for size in sizes])


@contextmanager
def hf32():
    torch.npu.matmul.allow_hf32 = True
    try:
        yield
    finally:
        torch.npu.matmul.allow_hf32 = False


def test_any_of_pillows_resizes_share_a_stack(noisy):
    def resized(image):
        for _ in range(random.randint(1, 2)):
            box = [random.uniform(0, 0.4) * side for side in image.size]
            box += [random.uniform(0.6, 1) * side for side in image.size]
            size = [random.choice([side, random.randint(12, 90)]) for side in image.size]
            image = image.resize(size, random.randrange(6), random.choice([None, box]))
        return T.PILToTensor()(T.RandomCrop(12)(image))

    with hf32():
        seen = compare(lambda: ImageFolder(noisy, resized), count=30, batch_size=6)
    assert on_dvpp(seen) == 180 and seen.calls("resize") == seen.calls("resize", "torch") > 180


@pytest.mark.parametrize("size", [(23, 150), (150, 23), (40, 40), (3, 4)])
def test_bicubic_is_clipped_between_its_passes_and_in_pillows_order(noisy, size):
    transform = T.Compose([T.Resize(size, BICUBIC), T.ToTensor()])
    assert on_dvpp(compare(lambda: ImageFolder(noisy, transform))) == 6


def has_integer_weights(interpolation):
    """Where it has no vector kernel, v2 goes through floats."""
    image = torch.from_numpy(np.random.default_rng(0).integers(256, size=(3, 99, 99), dtype=np.uint8))
    resize = v2.Resize((40, 40), interpolation, antialias=True)
    return not torch.equal(resize(image), resize(image.float()).clamp(0, 255).round().byte())


@pytest.mark.parametrize("interpolation", [T.InterpolationMode.BILINEAR, BICUBIC])
@pytest.mark.parametrize("name", ["training", "evaluation", "flipped first"])
def test_v2s_resize_of_uint8(noisy, name, interpolation):
    options = {"interpolation": interpolation, "antialias": True}
    geometry = {
        "training": [v2.RandomResizedCrop(48, **options), v2.RandomHorizontalFlip()],
        "evaluation": [v2.Resize(64, **options), v2.CenterCrop(48)],
        "flipped first": [v2.RandomHorizontalFlip(), v2.Resize((64, 50), **options)],
    }
    transform = v2.Compose(
        [v2.ToImage(), *geometry[name], v2.ToDtype(torch.float32, True), v2.ToPureTensor()]
    )
    with hf32():
        seen = compare(lambda: ImageFolder(noisy, transform), count=3)
    assert on_dvpp(seen) == 18 if has_integer_weights(interpolation) else "in floats" in reasons(seen)


@pytest.mark.parametrize(("width", "engine"), [(448, "dvpp"), (450, "host")])
def test_the_widest_sums_that_float32_holds(tmp_path, width, engine):
    write_folder(tmp_path, [noise(4 * width, 40), jpeg_file(Image.new("RGB", (4 * width, 40), "white"))])
    shrink = T.Compose([T.Resize((40, 4), T.InterpolationMode.BOX), T.PILToTensor()])
    assert compare(lambda: ImageFolder(tmp_path, shrink)).calls("decode", engine) == 2


@simulated
def test_the_simulated_products_do_lose_bits_under_hf32():
    left, right = torch.full((1, 1, 1), 4097.0).npu(), torch.ones(1, 1, 1).npu()

    def products():
        return {
            it.item() for it in (left.bmm(right), right[0].mm(left[0]), (right - 1).baddbmm_(left, right))
        }

    with hf32():
        assert products() == {4096}
    assert products() == {4097}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_hf32_change_nothing(folder, dtype, new_chip):
    with hf32(), torch.autocast("npu", dtype), torch.autocast("cpu"):
        assert on_dvpp(compare(lambda: ImageFolder(folder, NORMALIZED), num_workers=1)) == 12


@simulated
def test_a_resize_adds_one_call_for_each_image_and_little_to_the_upload():
    def cost(count):
        simulator.reset()
        sampler = [index % 12 for index in range(count)]
        epochs("npu", lambda: ImageFolder(DATA, TRAIN), batch_size=count, shuffle=False, sampler=sampler)
        return simulator.counters()

    cost(8)  # takes the streams, and tries the conversion
    few, many = cost(12), cost(36)
    assert many.device_calls - few.device_calls == 2 * 24 and few.device_calls - 2 * 12 <= 45
    assert few.uploads.bytes - sum(file.stat().st_size for file in DATA.glob("*/*.jpg")) < 12 * 10_000


@simulated
def test_chunks_bound_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_BYTES", 2 << 20)
    files = [jpeg_file(picture(*size)) for size in [(60, 50), (220, 200)] * 12 + [(600, 500)]]
    write_folder(tmp_path, files)
    shrink = T.Compose([T.Resize((16, 16)), FLIP, T.PILToTensor()])
    with simulator.late(False):
        simulator.reset()
        seen = compare(lambda: ImageFolder(tmp_path, shrink), batch_size=25)
    counters = simulator.counters()
    assert seen.calls("decode", "dvpp") == 24 and "too much of the device's memory" in reasons(seen)
    assert counters.fallbacks["aten::scatter"] == 5  # one for the small files, and three large ones in each
    assert counters.peak_bytes < 4 << 20  # in one stack they would take 14 MB


def dividing_by_way_of_the_reciprocal(monkeypatch):
    divide = torch.Tensor.div_
    monkeypatch.setattr(torch.Tensor, "div_", lambda x, by: divide(x, by) if x.is_cpu else x.mul_(1 / by))


@pytest.mark.parametrize("is_alike", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_conversions_are_looked_up_where_the_device_differs(odd_folder, is_alike, dtype, monkeypatch):
    if not is_alike:
        dividing_by_way_of_the_reciprocal(monkeypatch)
    ending = [T.PILToTensor(), T.ConvertImageDtype(dtype), T.Normalize(MEAN, STD), T.RandomErasing()]
    seen = compare(lambda: ImageFolder(odd_folder, T.Compose([CROP, *ending])))
    assert ("looked up" in reasons(seen)) != is_alike and seen.calls("decode", "dvpp") == 7


@pytest.fixture
def new_chip(monkeypatch):
    """One that has not had its trial."""
    monkeypatch.setattr(trial, "_differing", {})
    monkeypatch.setattr(trial, "_warned_of", set())


def with_sums(monkeypatch, narrowed):
    def multiply(sums, left, right, beta, alpha):
        return sums * beta + narrowed(torch.bmm(left, right)) * alpha

    monkeypatch.setattr(torch.Tensor, "baddbmm", multiply)
    monkeypatch.setattr(torch.Tensor, "baddbmm_", multiply)
    return nullcontext()


def with_wrong_operator(monkeypatch, kind, *invocation):
    monkeypatch.setitem(table.ROWS, kind, table.ROWS[kind]._replace(kernel=lambda *_: invocation))
    return nullcontext()


# How it comes about, what the warning names, and how many of the folder's 12 files DVPP keeps.
FLAWS = {
    "4:2:2": (lambda _: simulator.coarse_chroma(2, 1), "decode of 4:2:2 JPEG", 8),
    "4:2:0": (lambda _: simulator.coarse_chroma(2, 2), "decode of 4:2:0 JPEG", 8),
    "half precision": (lambda patch: with_sums(patch, lambda sums: sums.half().float()), "resize", 0),
    "overflow": (lambda patch: with_sums(patch, lambda sums: sums.clamp(-(2**16), 2**16)), "resize", 0),
    "invert": (lambda patch: with_wrong_operator(patch, steps.Invert, "Posterize", 1), "invert", 0),
    "a step that is not used": (lambda _: simulator.inject("Solarize"), "solarize", 12),
    "a flip": (lambda patch: with_wrong_operator(patch, steps.VerticalFlip, "Invert"), "vflip", 12),
}
INVERTED = T.Compose([CROP, T.RandomInvert(1), T.ToTensor()])


@simulated
@pytest.mark.parametrize("flaw", FLAWS)
def test_what_the_chip_gets_wrong_is_the_hosts_with_one_warning(auto, folder, flaw, new_chip, monkeypatch):
    monkeypatch.setattr(place, "device_wins", lambda *_: True)
    make, name, kept = FLAWS[flaw]
    with make(monkeypatch), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(lambda: ImageFolder(folder, INVERTED), num_workers=1)  # some were planned before the trial
        seen = compare(lambda: ImageFolder(folder, INVERTED), num_workers=1)
    (warning,) = [str(it.message) for it in caught if "torchvision_npu" in str(it.message)]
    assert f"differ from stock's in: {name}." in warning
    assert (seen.calls("decode", "dvpp"), seen.calls("decode")) == (kept, 12)
    assert (f"{name} differs" in reasons(seen)) == (kept < 12)


@simulated
def test_under_dvpp_it_is_an_error_and_under_fast_it_is_allowed(folder, new_chip, monkeypatch):
    with simulator.coarse_chroma(2, 2):
        for _ in range(2):
            with pytest.raises(Unusable, match=r"ENGINE is dvpp, but .* decode of 4:2:0"):
                epochs("npu", lambda: ImageFolder(folder, TRAIN))
        monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
        simulator.reset()
        epochs("npu", lambda: ImageFolder(folder, TRAIN))
    assert simulator.counters().launches["DecodeJpeg"] == 12


def test_demo_fails_on_the_least_difference(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchvision_npu.cli.demo._FEWEST_IMAGES", 12)
    command = ["demo", str(DATA), "--output", str(tmp_path / "sheet.png")]
    assert cli.main(command) == 0 and "Samples match: identical" in capsys.readouterr().out
    dividing_by_way_of_the_reciprocal(monkeypatch)  # after the device has been found to agree
    assert cli.main(command) == 1 and "DO NOT MATCH" in capsys.readouterr().out


def test_the_benchmark_of_the_resize_finds_it_exact(capsys):
    torchvision.set_image_backend("PIL")
    assert exact_resize.main([str(DATA), "--device", "npu", "--batch", "2", "--rounds", "1"]) == 0
    exact, reduced, torchs = re.findall(r" (\d+)  [\d.]+ \(", capsys.readouterr().out)
    assert exact == reduced == "0" != torchs
