"""Scripts that were written for stock's batches: prefetchers, threads, and loaders of their own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torchvision
from device.loaders import (
    epochs,
)
from device.npu import (
    PINNED,
    simulated,
    two_devices,
)
from loader.libraries import require
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F1

from torchvision_npu import keep_on_cpu, profile

pytestmark = [
    pytest.mark.usefixtures("dvpp"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


EXACT = T.Compose([T.CenterCrop(32), T.PILToTensor()])


def stock_pixels(folder):
    return torch.cat(
        [images for images, _ in epochs("PIL", lambda: ImageFolder(folder, EXACT), shuffle=False)[0]]
    )


def loader_of(folder, transform=EXACT, **options):
    torchvision.set_image_backend("npu")
    return DataLoader(ImageFolder(folder, transform), 4, **options)


@contextmanager
def setting(set_stream, stream):
    previous = torch.npu.current_stream()
    set_stream(stream)
    yield
    set_stream(previous)


WAYS_TO_SWITCH = {
    "stream": lambda side: torch.npu.stream(side),
    "set_stream": lambda side: setting(torch.npu.set_stream, side),
    **(
        {"accelerator": lambda side: setting(torch.accelerator.set_stream, side)}
        if hasattr(torch, "accelerator")
        else {}
    ),
    **({"with": lambda side: side} if hasattr(torch.Stream, "__enter__") else {}),
}


@pytest.mark.parametrize("engine", ["auto", "dvpp"])
@pytest.mark.parametrize("way", WAYS_TO_SWITCH)
def test_a_prefetcher_reads_the_batch_on_a_side_stream(folder, way, engine, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", engine)
    side, training, results = torch.npu.Stream(), torch.npu.current_stream(), []
    for images, _ in loader_of(folder, num_workers=1, **PINNED):
        with WAYS_TO_SWITCH[way](side):
            images = images.to("npu", non_blocking=True).float()
        training.wait_stream(side)
        images.record_stream(training)
        results.append(images + 0)
    assert torch.equal(torch.cat(results).cpu(), stock_pixels(folder).float())


@pytest.mark.parametrize(
    "work", [torch.Tensor.detach, lambda images: images.flip(0).flip(0)], ids=["alias", "new"]
)
@pytest.mark.parametrize("way", WAYS_TO_SWITCH)
def test_a_prefetcher_reads_what_the_script_made_of_the_batch(folder, way, work):
    side, batches, results = torch.npu.Stream(), iter(loader_of(folder)), []
    for _ in range(3):
        images = work(next(batches)[0])
        with WAYS_TO_SWITCH[way](side):
            results.append(images.to("npu", non_blocking=True).float())
    side.synchronize()
    assert torch.equal(torch.cat(results).cpu(), stock_pixels(folder).float())


class Sample(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)


def in_own_container(image):
    return Sample(image=EXACT(image))


def test_a_prefetcher_reads_a_batch_from_the_users_own_container(folder):
    side, results = torch.npu.Stream(), []
    for sample, _ in loader_of(folder, in_own_container):
        assert type(sample) is Sample and type(sample["image"]) is torch.Tensor
        with torch.npu.stream(side):
            results.append(sample.pop("image").npu(non_blocking=True).float())
    side.synchronize()
    assert torch.equal(torch.cat(results).cpu(), stock_pixels(folder).float())


def test_timms_prefetcher(folder):
    from timm.data.loader import PrefetchLoader

    plain = {"mean": (0.0,) * 3, "std": (1 / 255,) * 3}
    prefetcher = PrefetchLoader(loader_of(folder, num_workers=1), **plain, device=torch.device("npu"))
    assert torch.equal(torch.cat([images.cpu() for images, _ in prefetcher]), stock_pixels(folder).float())


def test_a_prefetcher_may_wait_for_the_training_stream_in_place_of_record_stream(folder):
    side, training, results = torch.npu.Stream(), torch.npu.current_stream(), []
    for images, _ in loader_of(folder, num_workers=1):
        side.wait_stream(training)
        with torch.npu.stream(side):
            images = images.npu(non_blocking=True)
        training.wait_stream(side)
        results.append(images + 0)
        side.wait_stream(training)
    assert torch.equal(torch.cat(results).cpu(), stock_pixels(folder))


def test_a_blocking_move_is_safe_to_read_on_any_stream(folder):
    first, second, results = torch.npu.Stream(), torch.npu.Stream(), []
    for images, _ in loader_of(folder):
        with torch.npu.stream(first):
            images = images.npu()
        with torch.npu.stream(second):
            results.append(images.cpu())
    assert torch.equal(torch.cat(results), stock_pixels(folder))


@simulated
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_move_on_an_external_stream(folder, non_blocking):
    external = torch.npu.ExternalStream(torch.npu.Stream().npu_stream)
    with profile() as seen, torch.npu.stream(external):
        results = [images.npu(non_blocking=non_blocking) for images, _ in loader_of(folder)]
    assert torch.equal(torch.cat(results).cpu(), stock_pixels(folder))
    assert seen.calls("decode", "dvpp") == 12


@two_devices
@pytest.mark.parametrize("workers", [0, 1])
def test_a_background_thread_puts_nothing_on_its_own_device(folder, workers):
    loader, before = loader_of(folder, num_workers=workers), torch.npu.memory_allocated(0)
    with torch.npu.device(1), ThreadPoolExecutor(1) as background, profile() as seen:
        images = [batch.npu() for batch, _ in background.submit(list, loader).result()]
    assert {batch.device.index for batch in images} == {1} and torch.npu.memory_allocated(0) <= before
    assert torch.equal(torch.cat(images).cpu(), stock_pixels(folder))
    assert seen.calls("decode", "dvpp") == 12


def test_another_thread_uploads_on_its_own_stream(folder):
    def upload(images):
        with torch.npu.stream(torch.npu.Stream()):
            return images.to("npu", non_blocking=True).clone().cpu()

    with ThreadPoolExecutor(1) as background, profile() as seen:
        results = [background.submit(upload, images) for images, _ in loader_of(folder, num_workers=1)]
        results = [result.result() for result in results]
    assert torch.equal(torch.cat(results), stock_pixels(folder))
    assert seen.calls("decode", "dvpp") >= 12 and not seen.calls("decode", "host")


def decoders(loader):
    """The engines that decode in an epoch whose batches are moved."""
    with profile() as seen:
        for images, _ in loader:
            images.npu()
    return {row.engine for row in seen.rows if row.operation == "decode"}


def why_on_cpu(seen):
    (reason,) = {row.reason for row in seen.rows if row.operation == "batch"}
    return reason


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_keep_on_cpu(folder, options):
    expected, loader, other = stock_pixels(folder), loader_of(folder, **options), loader_of(folder)
    assert decoders(loader) == {"dvpp"}
    assert keep_on_cpu(loader) is loader
    with profile() as seen:
        assert np.array_equal(np.concatenate([images.numpy() for images, _ in loader]), expected)
    assert seen.calls("decode", "host") == 12 and "keep_on_cpu" in why_on_cpu(seen)
    assert decoders(other) == {"dvpp"} and decoders(loader) == {"host"}


def test_keep_on_cpu_survives_libraries_that_rebuild_the_loader(folder):
    prepare = require("accelerate.data_loader").prepare_data_loader
    rebuild = require("lightning.pytorch.utilities.data")._update_dataloader
    assert decoders(prepare(loader_of(folder))) == {"dvpp"}
    kept = keep_on_cpu(loader_of(folder))
    for loader in prepare(kept), keep_on_cpu(prepare(loader_of(folder))), rebuild(kept, kept.sampler):
        with profile() as seen:
            assert all(type(images) is torch.Tensor for images, _ in loader)
        assert "keep_on_cpu" in why_on_cpu(seen)


def test_keep_on_cpu_refuses_a_wrapper(folder):
    with pytest.raises(TypeError, match="takes a DataLoader, not enumerate"):
        keep_on_cpu(enumerate(loader_of(folder)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"collate_fn": lambda samples: default_collate(samples)}, "its own collate_fn"),
        ({"transform": T.Compose([EXACT, lambda x: x + 1])}, "already finished on the CPU"),
        ({"transform": T.Compose([EXACT, T.ConvertImageDtype(torch.float64)])}, "float64"),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_the_profile_says_why_the_host_finishes_batches(folder, options, reason, workers):
    with profile() as seen:
        assert all(
            type(images) is torch.Tensor for images, _ in loader_of(folder, num_workers=workers, **options)
        )
    assert reason in why_on_cpu(seen) and seen.calls("batch") == 3


def test_the_profile_names_the_variable_that_keeps_them_there(folder, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", "host")
    with profile() as seen:
        assert all(type(images) is torch.Tensor for images, _ in loader_of(folder))
    assert why_on_cpu(seen) == "TORCHVISION_NPU_ENGINE is host"


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_reaches_dvpp_until_the_script_reads_on_the_cpu(folder, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    expected = stock_pixels(folder)
    loader = stateful.StatefulDataLoader(loader_of(folder).dataset, 4, num_workers=workers)
    assert decoders(loader) == {"dvpp"}
    for _ in range(2):
        with profile() as seen:
            assert torch.equal(torch.cat([images.clone() for images, _ in loader]), expected)
    assert [row.calls for row in seen.rows if "reads its batches on the CPU" in row.reason] == [12]


class Segmentation:
    """An RGB image, and fields of one channel."""

    def __init__(self, folder):
        self.path = folder / "class00/file0.jpg"
        self.geometry = v2.Compose([v2.RandomResizedCrop(40, antialias=True), v2.RandomHorizontalFlip()])

    def __len__(self):
        return 4

    def __getitem__(self, index):
        labels = Image.fromarray(np.random.default_rng(index).integers(21, size=(130, 70), dtype=np.uint8))
        image, mask = self.geometry(Image.open(self.path), tv_tensors.Mask(labels))
        palette = F1.resize(labels.convert("P"), [33, 21], InterpolationMode.NEAREST)
        gray = F1.center_crop(Image.open(self.path).convert("L"), [32, 32])
        fields = mask, F1.pil_to_tensor(F1.hflip(palette)), F1.pil_to_tensor(labels), F1.to_tensor(gray)
        return F1.to_tensor(image), *fields


@pytest.mark.parametrize("precision", ["match", "fast"])
def test_masks_and_gray_images_are_exact(folder, precision, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", precision)
    ((_, *expected),), _ = epochs("PIL", lambda: Segmentation(folder), num_workers=1)
    with profile() as seen:
        ((images, *fields),), _ = epochs("npu", lambda: Segmentation(folder), num_workers=1)
    assert (images.device.type, seen.calls("decode", "dvpp")) == ("npu", 4)
    torch.testing.assert_close([field.cpu() for field in fields], expected, rtol=0, atol=0)


@two_devices
def test_a_folder_datasets_accelerate_enable_and_device(folder):
    on = ImageFolder(folder, EXACT)
    torchvision.set_image_backend("PIL")
    off = ImageFolder(folder, EXACT)
    assert (on.accelerate_enable, on.device, off.accelerate_enable, off.device) == (
        True,
        "npu:0",
        False,
        "cpu",
    )
    with torch.npu.device(1):
        assert on.device == "npu:1"
    on.accelerate_enable = False
    assert (on.device, decoders(DataLoader(on))) == ("cpu", set())
    on.set_accelerate_npu(1)
    assert (on.accelerate_enable, on.device, decoders(DataLoader(on))) == (True, "npu:1", {"dvpp"})


def test_a_datasets_own_device_attribute_wins(folder):
    class Mixin:
        device = "the mixin's"

    class Mixed(ImageFolder, Mixin):
        pass

    dataset = ImageFolder(folder)
    dataset.device = "its own"
    assert (dataset.device, Mixed(folder).device) == ("its own", "the mixin's")
