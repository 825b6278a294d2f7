"""DataLoader batches that are built on the device."""

import gc
import multiprocessing
import os
import threading
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torchvision
from device.loaders import (
    BICUBIC,
    BILINEAR,
    CROP,
    FLIP,
    HALVES,
    PHOTOGRAPHS,
    TRAIN,
    WHOLE,
    assert_stocks,
    compare,
    epochs,
    moved,
    on_dvpp,
    write_folder,
)
from device.npu import PINNED, reasons, simulated, simulator, two_devices
from PIL import ImageFilter
from support import python
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

from torchvision_npu import open_image, profile
from torchvision_npu.cli.recipes import TwoViews, recipe
from torchvision_npu.engines import cuda, selection
from torchvision_npu.testing.parity_cases import jpeg_file, picture

pytestmark = [
    pytest.mark.usefixtures("dvpp"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


@simulated
@pytest.mark.parametrize("root", PHOTOGRAPHS, ids=lambda path: path.name)
def test_the_imagenet_recipe(root):
    options = {"batch_size": 32 if root.name == "photos" else 12, "num_workers": 2}
    expected, state = epochs("PIL", lambda: ImageFolder(root, recipe("train")), **options)
    simulator.reset()
    with profile() as seen:
        actual, actual_state = epochs("npu", lambda: ImageFolder(root, recipe("train")), **options)
    counters = simulator.counters()
    sizes = [os.path.getsize(path) for path, _ in ImageFolder(root).samples]

    assert_stocks(actual, expected)
    assert torch.equal(actual_state, state)
    assert on_dvpp(seen) == counters.launches["DecodeJpeg"] == len(sizes)
    assert not simulator.children_that_used_device()
    assert (counters.downloads.bytes, counters.ai_cpu) == (3 * 256 * 4, {})  # the conversions' results
    assert counters.streams["recorded"] == len(actual)
    assert counters.uploads.bytes <= sum(sizes) + 16_000 * len(sizes)  # dense weights would take megabytes
    assert counters.uploads.copies - 1 == counters.uploads.pinned_copies == len(actual)
    # torch_npu itself waits for the device once, before it starts workers. The copies try the conversions.
    assert counters.synchronizations == {"stream": len(actual), "device": 1, "copy": 2}
    assert len(counters.stream_launches) == counters.streams["taken"] == 4
    assert (0, 0) not in counters.stream_launches
    for operation in "hflip", "to_tensor", "normalize":
        assert seen.calls(operation) == len(actual)


@pytest.mark.parametrize(
    "options",
    [
        {},
        PINNED,
        {"num_workers": 1, "prefetch_factor": 1},
        {"num_workers": 2},
        {"num_workers": 2, **PINNED, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True},
    ],
    ids=str,
)
def test_loader_options(folder, options):
    assert on_dvpp(compare(lambda: ImageFolder(folder, TRAIN), count=2, batch_size=5, **options)) == 24
    assert not simulator or not simulator.children_that_used_device()


def test_the_file_system_sharing_strategy(folder):
    strategy = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        assert on_dvpp(compare(lambda: ImageFolder(folder, TRAIN), num_workers=2)) == 12
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)


FLOAT = v2.ToDtype(torch.float32, scale=True)
V2_CROP = v2.RandomResizedCrop(48, antialias=True)
RECORDS = {
    "uint8": [CROP, FLIP, T.RandomVerticalFlip(), T.PILToTensor()],
    "no resize": [T.RandomCrop(60, 4), FLIP, T.CenterCrop(50), T.ToTensor(), T.Normalize(HALVES, HALVES)],
    "v2 last": [V2_CROP, v2.RandomHorizontalFlip(), v2.ToImage(), FLOAT, v2.ToPureTensor()],
    "half": [
        T.CenterCrop(40),
        T.PILToTensor(),
        T.ConvertImageDtype(torch.float16),
        T.RandomErasing(value=0.3),
    ],
    "erasing": [T.CenterCrop(60), T.ToTensor(), T.RandomErasing(), T.RandomErasing(value="random")],
    "evaluation": [T.Resize(56, antialias=True), T.CenterCrop(48), T.ToTensor()],
    "bicubic": [T.Resize(56, BICUBIC), T.CenterCrop(48), lambda x: x.convert("RGB"), T.ToTensor()],
    "nearest": [T.Resize((48, 99), InterpolationMode.NEAREST), T.ToTensor()],
    "levels": [CROP, T.RandomPosterize(3), T.RandomSolarize(99), T.RandomInvert(), T.ToTensor()],
    "around a resize": [
        T.Pad(3, 9),
        FLIP,
        CROP,
        FLIP,
        T.RandomCrop(40, 2, padding_mode="reflect"),
        T.ToTensor(),
    ],
    "two resizes": [T.RandomApply([T.Resize(60)]), T.RandomInvert(), CROP, T.ToTensor()],
}


@pytest.mark.parametrize("name", RECORDS)
def test_the_record_runs_on_the_device(folder, name):
    if simulator:
        simulator.reset()
    assert on_dvpp(compare(lambda: ImageFolder(folder, T.Compose(RECORDS[name])))) == 12
    if simulator:  # the test's own three downloads, and the first use of a conversion
        assert simulator.counters().synchronizations == {"stream": 3, "copy": 3 if name == "uint8" else 5}


INEXACT = {
    "adjust_hue": [T.CenterCrop(48), T.ColorJitter(hue=0.3)],
    "warp": [T.CenterCrop(48), T.RandomRotation(30, BILINEAR)],
    "equalize": [T.CenterCrop(48), T.RandomEqualize(1)],
    "autocontrast": [T.CenterCrop(48), T.RandomAutocontrast(1)],
    "adjust_sharpness": [CROP, T.RandomAdjustSharpness(2, 1)],
    "adjust_brightness": [CROP, T.ColorJitter(0.4)],
    "adjust_contrast": [CROP, T.ColorJitter(contrast=0.4)],
    "adjust_saturation": [CROP, T.ColorJitter(saturation=0.4)],
    "rgb_to_grayscale": [CROP, T.Grayscale(3)],
    "gaussian_blur": [CROP, T.GaussianBlur(3)],
    "to_tensor": [T.ToTensor(), T.RandomErasing(), CROP, FLIP, T.Normalize(HALVES, HALVES)],
    "resize": [T.PILToTensor(), CROP, FLIP, T.ConvertImageDtype(torch.float32)],
}


@pytest.mark.parametrize(
    "operation",
    [pytest.param(name, marks=pytest.mark.host_blur if "blur" in name else ()) for name in INEXACT],
)
def test_what_a_device_computes_differently_stays_on_the_host_unless_fast(folder, operation, monkeypatch):
    def dataset():
        ending = [] if operation in ("to_tensor", "resize") else [T.ToTensor()]
        return ImageFolder(folder, T.Compose(INEXACT[operation] + ending))

    seen = compare(dataset)
    assert seen.calls("decode", "host") == 12
    assert ("resize in floats" if operation == "resize" else f"a device's {operation} could") in reasons(seen)
    assert not seen.calls("normalize", "stock")  # of floats, which no table covers
    expected, _ = epochs("PIL", dataset)
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    with profile() as seen:
        actual, _ = epochs("npu", dataset)
    assert on_dvpp(seen) == 12
    assert operation == "to_tensor" or seen.calls(operation) == seen.calls(operation, "dvpp") >= 12
    for (images, _), (expected_images, _) in zip(actual, expected):  # an approximation, but of this picture
        assert (images.cpu() - expected_images).abs().median() <= 8 / 255


@pytest.mark.parametrize("workers", [0, 2])
def test_files_that_dvpp_cannot_decode_keep_their_places(odd_folder, workers):
    seen = compare(lambda: ImageFolder(odd_folder, TRAIN), batch_size=12, num_workers=workers)
    assert (seen.calls("decode", "dvpp"), seen.calls("decode")) == (7, 12)


def test_samples_that_needed_pixels_keep_their_places(folder):
    on_image = T.RandomApply([lambda image: image.filter(ImageFilter.EDGE_ENHANCE)], 0.3)
    on_tensor = T.RandomApply([lambda tensor: 1 - tensor], 0.3)
    transform = T.Compose([CROP, FLIP, on_image, T.ToTensor(), on_tensor, T.RandomErasing()])
    seen = compare(lambda: ImageFolder(folder, transform), batch_size=12, count=2, num_workers=2)
    assert min(seen.calls("decode", "dvpp"), seen.calls("decode", "host")) > 3


def test_subsets_and_concatenations_with_different_endings(folder):
    def dataset():
        normalized = T.Compose([TRAIN, T.Normalize(HALVES, [1.0] * 3)])
        return ConcatDataset([Subset(ImageFolder(folder, TRAIN), range(5)), ImageFolder(folder, normalized)])

    assert on_dvpp(compare(dataset, batch_size=9, num_workers=2)) == 17


def test_many_crops_in_a_dictionary_decode_their_file_once(folder):
    small = T.Compose([T.RandomResizedCrop(20, antialias=True), T.PILToTensor()])

    def views(image):
        return {"global": TwoViews(TRAIN)(image), "local": small(image), "width": image.width}

    assert on_dvpp(compare(lambda: ImageFolder(folder, views), num_workers=2, **PINNED)) == 12


class Stream(IterableDataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*/*.jpg"))

    def __iter__(self):
        share = self.paths[:3] if torch.utils.data.get_worker_info().id else self.paths[3:]
        if torchvision.get_image_backend() == "PIL":
            return (TRAIN(torchvision.datasets.folder.pil_loader(path)) for path in share)
        return (TRAIN(open_image(path)) for path in share)


def test_an_iterable_dataset_with_uneven_workers(folder):
    assert on_dvpp(compare(lambda: Stream(folder), batch_size=2, num_workers=2, shuffle=False)) == 12


def mix_up(samples):
    images, labels = default_collate(samples)
    return images.roll(1, 0).lerp(images, 0.3), labels


def fast_collate(samples):
    return torch.from_numpy(np.stack([np.asarray(image) for image, _ in samples])), 0


@pytest.mark.parametrize(("transform", "collate_fn"), [(TRAIN, mix_up), (CROP, fast_collate)])
def test_a_collate_fn_gets_the_hosts_pixels(folder, transform, collate_fn):
    options = {"num_workers": 2, "collate_fn": collate_fn}
    expected, _ = epochs("PIL", lambda: ImageFolder(folder, transform), **options)
    with profile() as seen:
        actual, _ = epochs("npu", lambda: ImageFolder(folder, transform), **options)
    assert seen.calls("decode", "host") == 12
    assert all(torch.equal(ours[0].cpu(), theirs[0]) for ours, theirs in zip(actual, expected))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_cuda_engines_own_code_with_this_device_in_place_of_a_gpu(odd_folder, monkeypatch):
    class Borrowed(cuda.CudaEngine):
        device_type, runtime = "npu", torch.npu

    calls = []

    def decoder(files, mode, device):
        calls.append(len(files))
        return [
            torchvision.io.decode_jpeg(file, torchvision.io.ImageReadMode[mode]).to(device) for file in files
        ]

    choice = selection.Choice(Borrowed(decoder), {})
    monkeypatch.setattr(selection, "choice", lambda: choice)
    seen = compare(lambda: ImageFolder(odd_folder, TRAIN), batch_size=12, num_workers=2)
    assert calls[-1] == seen.calls("decode", "cuda") == 10  # after the trial's
    calls.clear()
    assert seen.calls(engine="dvpp") == 0
    assert torchvision.datasets.folder.default_loader(odd_folder / "class00/file0.jpg").shape == (
        1,
        3,
        130,
        70,
    )
    assert calls == [1]


def test_float64_stays_on_the_host(folder):
    transform = T.Compose([CROP, T.PILToTensor(), T.ConvertImageDtype(torch.float64)])
    images, _ = next(iter(DataLoader(ImageFolder(folder, transform), 4)))
    assert type(images) is torch.Tensor and images.dtype == torch.float64


def test_indexing_gives_an_ordinary_sample(folder):
    with profile() as seen:
        sample, _ = ImageFolder(folder, TRAIN)[0]
    assert (type(sample), sample.device.type, sample.shape) == (torch.Tensor, "cpu", (3, 48, 48))
    assert seen.calls(engine="dvpp") == 0


def test_a_batch_outlives_the_loop_on_the_scripts_own_stream(folder):
    expected, _ = epochs("PIL", lambda: ImageFolder(folder, TRAIN), num_workers=2)
    torchvision.set_image_backend("npu")
    torch.manual_seed(0)
    with torch.npu.stream(torch.npu.Stream()):
        loader = DataLoader(ImageFolder(folder, TRAIN), 4, shuffle=True, num_workers=2)
        flipped = [T.functional.hflip(images.npu(non_blocking=True)) for images, _ in loader]
        assert_stocks(flipped, [images.flip(-1) for images, _ in expected])


def test_looking_ahead_leaves_a_samplers_random_numbers_in_order(folder):
    class Lazy:
        def __iter__(self):
            return (int(torch.randint(12, ())) for _ in range(24))

    def run(backend):
        torchvision.set_image_backend(backend)
        torch.manual_seed(0)
        loader = DataLoader(ImageFolder(folder, TRAIN), 2, sampler=Lazy(), num_workers=2)
        return [(labels.tolist(), torch.rand(()).item()) for _, labels in map(moved, loader)]

    assert run("npu") == run("PIL")


def test_a_worker_may_wait_for_the_step_on_the_batch_before(folder):
    steps = [multiprocessing.Event() for _ in range(6)]

    class Gated(ImageFolder):
        def __getitem__(self, index):
            assert index < 2 or steps[index // 2 - 1].wait(30), "the loop was kept from its batch"
            return super().__getitem__(index)

    torchvision.set_image_backend("npu")
    with profile() as seen:
        for step, (images, _) in zip(steps, DataLoader(Gated(folder, TRAIN), 2, num_workers=2)):
            images.npu()
            step.set()
    assert steps[-1].is_set() and seen.calls("decode", "dvpp")


def test_abandoned_iterators_leave_nothing_behind(folder, tmp_path):
    def held():
        return Counter(
            processes=len(multiprocessing.active_children()),
            threads=sum("QueueFeeder" not in thread.name for thread in threading.enumerate()),
            memory=torch.npu.memory_allocated(),
        )

    healthy = DataLoader(ImageFolder(folder, TRAIN), 4, num_workers=2, **PINNED)
    failing = DataLoader(ImageFolder(write_folder(tmp_path, [WHOLE, b""]), TRAIN), num_workers=2)
    gc.collect()
    before = held()
    gc.disable()  # a reference cycle would keep the workers until some later collection
    try:
        for loader in [healthy, failing] * 3:
            moved(next(iter(loader)))
            assert held() == before
    finally:
        gc.enable()


def test_device_memory_is_flat_over_1000_batches(tmp_path):
    write_folder(tmp_path, [jpeg_file(picture(32, 32, seed)) for seed in range(2)])
    dataset = ImageFolder(tmp_path, T.Compose([T.RandomResizedCrop(8, antialias=True), FLIP, T.ToTensor()]))
    loader = DataLoader(dataset, 2, sampler=[0, 1] * 1000, num_workers=1)
    held = [
        (torch.npu.memory_allocated(), len(os.listdir("/dev/fd"))) for _ in map(moved, islice(loader, 1000))
    ]
    assert len(held) == 1000
    memory, files = zip(*held)
    assert max(memory[100:]) <= max(memory[:100])
    assert max(files[100:]) <= max(files[:100]) + 4  # shared memory in flight


@two_devices
def test_a_script_that_sets_its_device_at_module_level_and_has_no_c_core(odd_folder, tmp_path):
    script = """
        import sys
        sys.modules["torchvision_npu._core"] = None
        import torch, torch_npu, torchvision, torchvision_npu
        from torchvision import transforms as T

        torch.npu.set_device(1)

        def epoch(backend):
            torchvision.set_image_backend(backend)
            torch.manual_seed(0)
            steps = [T.RandomResizedCrop(48), T.RandomHorizontalFlip(), lambda x: x, T.ToTensor()]
            dataset = torchvision.datasets.ImageFolder(sys.argv[1], T.Compose(steps))
            return torch.cat([x.npu() for x, _ in torch.utils.data.DataLoader(dataset, 4, num_workers=2)])

        with torchvision_npu.profile() as seen:
            ours = epoch("npu")
            loaded = torchvision.datasets.folder.default_loader(sys.argv[1] + "/class00/file0.jpg")
        levels = round(255 * (ours - epoch("PIL")).abs().max().item())
        print(ours.device, loaded.device, seen.calls("decode", "dvpp"), levels)
    """
    assert python(script, odd_folder).stdout.split() == ["npu:1", "npu:1", "1", "0"]


def test_a_batch_built_ahead_of_inference_can_be_trained_on(folder):
    batches = iter(DataLoader(ImageFolder(folder, TRAIN), 4, num_workers=1))
    with torch.inference_mode():
        moved(next(batches))
        next(batches)
    images = next(batches)[0].npu()
    assert images.device.type == "npu" and not images.is_inference()
