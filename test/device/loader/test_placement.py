"""Under `auto`, each file goes where it wins."""

import io
import os
import tracemalloc

import numpy as np
import pytest
import torch
from device.loaders import (
    CROP,
    FLIP,
    PHOTOGRAPHS,
    TRAIN,
    assert_stocks,
    compare,
    epochs,
    on_dvpp,
    write_folder,
)
from device.npu import reasons, simulated, simulator
from PIL import Image, ImageOps
from support import assert_declined, python
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from torchvision_npu import profile
from torchvision_npu.cli.recipes import recipe
from torchvision_npu.loader import usage
from torchvision_npu.loader.device import place
from torchvision_npu.loader.late_batch import late_fields_of
from torchvision_npu.records import steps
from torchvision_npu.testing.parity_cases import jpeg_file, picture

pytestmark = [
    pytest.mark.usefixtures("auto"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


CROPPING = (steps.Crop(240, 300, 0, 0), steps.Resize(224, 224, "bilinear"), steps.HorizontalFlip())


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    """Thumbnails, ImageNet's usual size, and 2 megapixels."""
    files = [jpeg_file(picture(*size)) for size in [(96, 64), (500, 375), (1600, 1200)]]
    return write_folder(tmp_path_factory.mktemp("sizes"), files * 2)


@pytest.mark.parametrize(
    ("nbytes", "size", "workers", "wins"),
    [
        (112_000, (375, 500), 1, True),
        (112_000, (375, 500), 4, False),
        (3_000_000, (3000, 4000), 4, True),
        (3_000_000, (3000, 4000), 16, False),  # the decoder takes 2.8 ms of each stream
        (3_000_000, (3000, 4000), 192, False),
    ],
)
def test_the_rule(nbytes, size, workers, wins):
    assert place.device_wins(nbytes, size, [CROPPING], workers, 4) == wins


def test_the_rule_counts_the_products_of_a_resize():
    whole = [[steps.Resize(side, side, "bilinear")] for side in (224, 2900)]
    assert [place.device_wins(3_000_000, (3000, 4000), [each], 4, 4) for each in whole] == [True, False]


@pytest.mark.parametrize("side", [980, 3000])  # the least and nearly the most that RandomResizedCrop takes
def test_the_rule_gives_dvpp_every_crop_of_twelve_megapixels_with_four_workers(side):
    assert place.device_wins(200_000, (3000, 4000), [(steps.Crop(side, side, 0, 0), *CROPPING[1:])], 4, 4)


def test_many_small_crops_of_one_file_are_not_worth_their_launches():
    small = (steps.Crop(100, 100, 0, 0), steps.Resize(96, 96, "bilinear"))
    assert [place.device_wins(112_000, (375, 500), [small] * count, 1, 4) for count in (1, 8)] == [
        True,
        False,
    ]


@simulated
@pytest.mark.parametrize("root", PHOTOGRAPHS, ids=lambda path: path.name)
def test_eight_workers_leave_the_training_process_next_to_nothing(root):
    count = len(ImageFolder(root))
    options = {"batch_size": 32, "num_workers": 8, "shuffle": False}
    options["sampler"] = [index % count for index in range(max(count, 64))]
    expected, _ = epochs("PIL", lambda: ImageFolder(root, recipe("train")), **options)
    simulator.reset()
    with profile() as seen:
        actual, _ = epochs("npu", lambda: ImageFolder(root, recipe("train")), **options)
    counters, images = simulator.counters(), len(options["sampler"])
    print(f"{counters.device_calls} calls for {images} images", seen, sep="\n")

    assert counters.device_calls <= images / 2
    assert counters.uploads.copies - 1 == counters.uploads.pinned_copies == len(actual)
    # torch_npu waits for the device itself, and the copies try the conversions.
    assert counters.synchronizations == {"stream": len(actual), "device": 1, "copy": 2}
    assert counters.uploads.bytes < 1.5 * images * 3 * 224 * 224
    assert not counters.ai_cpu and not simulator.children_that_used_device()
    assert seen.calls("sample", "host") + seen.calls("sample", "dvpp") == images
    assert "with 8 workers, the host is quicker" in reasons(seen)
    assert_stocks(actual, expected)


@pytest.mark.parametrize(
    ("workers", "threads", "on_device", "situation"),
    [(0, 1, 4, "1 host thread"), (0, 4, 2, "4 host threads"), (1, 4, 4, "1 worker"), (4, 1, 2, "4 workers")],
)
def test_one_batch_mixes_both_routes(sizes, workers, threads, on_device, situation, monkeypatch):
    torch.set_num_threads(threads)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(4))
    seen = compare(lambda: ImageFolder(sizes, TRAIN), batch_size=6, num_workers=workers)
    assert {(row.engine, row.calls, row.reason) for row in seen.rows if row.operation == "sample"} == {
        ("dvpp", on_device, f"with {situation}, the device is quicker for files of this size"),
        ("host", 6 - on_device, f"with {situation}, the host is quicker for files of this size"),
    }
    assert (seen.calls("decode", "dvpp"), seen.calls("decode")) == (on_device, 6)


def test_threads_are_counted_by_the_calling_threads_affinity(sizes):
    cores = os.sched_getaffinity(0)
    torch.set_num_threads(8)
    os.sched_setaffinity(0, [min(cores)])  # as CPU_AFFINITY_CONF=2 does
    try:
        seen = compare(lambda: ImageFolder(sizes, TRAIN), batch_size=6)
    finally:
        os.sched_setaffinity(0, cores)
    assert "with 1 host thread, the device is quicker" in reasons(seen)


def test_four_workers_leave_twelve_megapixels_to_dvpp(tmp_path):
    write_folder(tmp_path, [jpeg_file(picture(400, 300).resize((4000, 3000)))])
    assert on_dvpp(compare(lambda: ImageFolder(tmp_path, recipe("train")), num_workers=4)) == 1


def test_the_hosts_crops_are_exact_and_travel_as_uint8(folder):
    seen = compare(lambda: ImageFolder(folder, T.Compose([CROP, FLIP, T.ToTensor(), T.RandomErasing()])))
    assert (seen.calls("decode", "host"), seen.calls("to_tensor", "stock")) == (12, 3)
    assert_declined(
        seen, {"to_tensor": "torch does it once for the whole batch", "erase": "torch writes only the box"}
    )
    assert not simulator or simulator.counters().uploads.bytes < 1.1 * 12 * 3 * 48 * 48


def test_under_fast_too_the_same_seed_gives_the_same_pixels(sizes, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    first, second = (epochs("npu", lambda: ImageFolder(sizes, TRAIN), num_workers=2)[0] for _ in range(2))
    assert all(torch.equal(one[0], other[0]) for one, other in zip(first, second))


def with_file(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def upright(path):
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        image.load()
        return ImageOps.exif_transpose(image).convert("RGB")


class OwnFiles:
    def __init__(self, root, opener):
        self.paths, self.opener = sorted(root.glob("*/*.jpg")), opener

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return TRAIN(self.opener(self.paths[index])), index


@pytest.mark.parametrize("opener", [Image.open, with_file, upright], ids=["path", "file", "BytesIO"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_scripts_own_image_open_is_placed_as_an_image_folder_is(sizes, opener, workers):
    seen = compare(lambda: OwnFiles(sizes, opener), num_workers=workers)
    assert (seen.calls("decode", "dvpp"), seen.calls("decode")) == (4, 6)
    own, _ = epochs("npu", lambda: OwnFiles(sizes, opener), num_workers=workers)
    folders, _ = epochs("npu", lambda: ImageFolder(sizes, TRAIN), num_workers=workers)
    assert all(torch.equal(one[0], other[0]) for one, other in zip(own, folders))


def test_without_the_core_stock_code_makes_the_batches(sizes, tmp_path):
    script = """
        import sys
        sys.modules["torchvision_npu._core"] = None
        import torch, torchvision, torchvision_npu
        from torchvision import transforms as T

        torchvision.set_image_backend("npu")
        dataset = torchvision.datasets.ImageFolder(sys.argv[1], T.Compose([T.CenterCrop(48), T.ToTensor()]))
        with torchvision_npu.profile() as seen:
            images, _ = next(iter(torch.utils.data.DataLoader(dataset, 6)))
            images = images.npu()
        print(images.device.type, seen.calls(engine="dvpp"), "on the host. Reason: the C core" in str(seen))
    """
    assert python(script, sizes).stdout.split() == ["npu", "0", "True"]


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    """Each takes about 200 kB, and its sample on stock 28 kB."""
    levels = np.random.default_rng(0).integers(256, size=(470, 470, 3), dtype=np.uint8)
    return write_folder(tmp_path_factory.mktemp("large"), [jpeg_file(Image.fromarray(levels))] * 8)


def waiting_bytes(batches):
    return sum(late_fields_of(images).packed.payload.numel() for images, _ in batches)


@pytest.mark.parametrize("engine", ["auto", "dvpp"])
@pytest.mark.parametrize(("workers", "shares"), [(0, 2), (1, 4), (2, 6)])
def test_each_batch_has_a_fixed_share_of_memory_for_files(large_files, workers, shares, engine, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", engine)
    monkeypatch.setattr(place, "device_wins", lambda *_: True)
    monkeypatch.setattr(usage, "SPARE_BYTES", shares * 600_000)
    options = {"batch_size": 8, "num_workers": workers, "shuffle": False, "sampler": [*range(8)] * 3}
    seen = compare(lambda: ImageFolder(large_files, TRAIN), **options)
    assert (seen.calls("decode", "dvpp"), seen.calls("decode")) == (9, 24)
    assert {row.reason for row in seen.rows if row[:2] == ("sample", "host")} == {
        "the files that wait for the device would take too much memory"
    }
    for batch in DataLoader(ImageFolder(large_files, TRAIN), **options):
        assert 600_000 < waiting_bytes([batch]) <= 600_000 + batch[0].nbytes


def test_files_past_the_share_do_not_wait_for_the_collation_either(large_files, monkeypatch):
    monkeypatch.setattr(usage, "SPARE_BYTES", 2 * 600_000)
    peaks = []
    for count in 8, 64:
        loader = DataLoader(ImageFolder(large_files, TRAIN), count, sampler=[0] * count)
        tracemalloc.start()
        next(iter(loader))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1_000_000  # 56 more files take 11 MB


def test_batches_that_the_script_keeps_count_against_the_spare_memory(large_files, monkeypatch):
    monkeypatch.setattr(usage, "SPARE_BYTES", 2 * 600_000)
    with profile() as seen:
        batches = list(DataLoader(ImageFolder(large_files, TRAIN), 4, sampler=[0] * 40))
    assert 600_000 < waiting_bytes(batches) <= 2 * 600_000 + sum(images.nbytes for images, _ in batches)
    assert "keeps many batches" in reasons(seen)
