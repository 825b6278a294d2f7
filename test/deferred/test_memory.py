"""Memory is used again only when nothing can reach it, and a small result holds no large file."""

import gc
import io
import multiprocessing
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from support import DATA, assert_same, compare, encode, noise, python, stock
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchvision_npu
from torchvision_npu.deferred.image import pixels_of

CROP = T.Compose([T.CenterCrop(24), T.ToTensor()])


def loader(workers, **options):
    return DataLoader(ImageFolder(DATA, CROP), 2, num_workers=workers, **options)


def through_queue(batch):
    queue = torch.multiprocessing.Queue()
    queue.put(batch)
    return queue.get()


def view_then(share):
    def keep(batch):
        view = batch.numpy()
        share(batch)
        return view

    return keep


# Each keeps one way to a batch's memory, and reads it afterwards.
HOLDERS = {
    "slice": (lambda batch: batch[:], np.asarray),
    "detached": (torch.Tensor.detach, np.asarray),
    "data": (lambda batch: batch.data, np.asarray),
    "array": (torch.Tensor.numpy, np.asarray),
    "buffer": (lambda batch: memoryview(batch.numpy()), np.asarray),
    "capsule": (torch.utils.dlpack.to_dlpack, lambda capsule: torch.from_dlpack(capsule).numpy()),
    "storage": (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage).numpy()),
    "graph": (
        lambda batch: (batch * torch.ones((), requires_grad=True)).grad_fn,
        lambda node: node._saved_self.numpy(),
    ),
    "shared": (torch.Tensor.share_memory_, np.asarray),
    "received": (through_queue, np.asarray),
}
# On stock too, these leave a view valid only if the batch was shared already.
HOLDERS_OF_SHARED = {
    "array, then shared": (view_then(torch.Tensor.share_memory_), np.asarray),
    "array, then sent": (view_then(through_queue), np.asarray),
}


@pytest.mark.parametrize(
    "holder, workers",
    [*((name, n) for name in HOLDERS for n in (0, 1)), *((name, 1) for name in HOLDERS_OF_SHARED)],
)
def test_later_batches_never_overwrite_an_earlier_one(holder, workers):
    keep, read = {**HOLDERS, **HOLDERS_OF_SHARED}[holder]

    def job():
        held = [keep(images) for images, _ in loader(workers)]
        return [read(each).ravel().copy() for each in held]

    compare(job, ["decode"])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_shared_and_resizable_where_stocks_is(workers):
    def job():
        facts = [(images.is_shared(), images.untyped_storage().nbytes()) for images, _ in loader(workers)]
        grown = [images.resize_(3, 3, 24, 24)[:2].clone() for images, _ in loader(0)]
        return facts, grown

    compare(job, ["decode"])


def _report_when_asked(batch, pipe):
    pipe.recv()
    pipe.send(batch.numpy().copy())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_forked_child_keeps_the_batch_that_its_parent_drops(npu, workers):
    with stock():
        expected = next(iter(loader(0)))[0].numpy()
    context, batches = multiprocessing.get_context("fork"), iter(loader(workers))
    ours, childs = context.Pipe()
    child = context.Process(target=_report_when_asked, args=(next(batches)[0], childs))
    child.start()
    for images, _ in batches:
        images.zero_()
    ours.send(None)
    assert_same(ours.recv(), expected)
    child.join()


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    root, data = tmp_path_factory.mktemp("large"), encode(noise(700, 700), quality=95)
    (root / "class").mkdir()
    for index in range(16):
        (root / "class" / f"{index}.jpg").write_bytes(data)
    return root, len(data)


def traced(job):
    """A file's bytes are a Python object, so tracemalloc sees them. Returns what is held, and the peak."""
    job()
    gc.collect()
    tracemalloc.start()
    try:
        result = job()
        return *tracemalloc.get_traced_memory(), result
    finally:
        tracemalloc.stop()


def thumbnail(path):
    image = Image.open(path).convert("RGB")
    image.thumbnail((32, 32))
    return image


SMALL_RESULTS = {
    "resize": lambda path: Image.open(path).resize((32, 32)),
    "crop": lambda path: Image.open(path).crop((5, 5, 37, 37)),
    "transform": lambda path: T.Compose([T.Resize(40), T.CenterCrop(32)])(Image.open(path)),
    "gray": lambda path: Image.open(path).resize((32, 32)).convert("L"),
    "thumbnail": thumbnail,
}


@pytest.mark.parametrize("kind", SMALL_RESULTS)
def test_a_list_of_small_images_does_not_hold_their_files(npu, large_files, kind):
    root, size = large_files
    held, _, _ = traced(lambda: [SMALL_RESULTS[kind](path) for path in root.glob("*/*")])
    assert held < 3 * size


@pytest.mark.parametrize("steps", [[CROP], [T.Resize(24), T.ToTensor()]])
def test_a_batch_being_made_does_not_hold_all_its_files(npu, large_files, steps, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    root, size = large_files
    _, peak, _ = traced(lambda: next(iter(DataLoader(ImageFolder(root, T.Compose(steps)), 16))))
    assert peak < 6 * size


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_list_of_smaller_copies_does_not_hold_their_pixels(npu, mode):
    data, sources = encode(noise(300, 200), "PNG"), []

    def smaller():
        image = Image.open(io.BytesIO(data)).resize((250, 150))
        sources.append(weakref.ref(pixels_of(image).record().source))
        return image.convert(mode)

    images = [smaller() for _ in range(5)]
    assert len(images) == 5 and [source() for source in sources[:-1]] == [None] * 4


def test_images_that_the_script_keeps_are_computed_before_a_fork(npu):
    class Preloaded(list):
        def __getitem__(self, index):
            return CROP(super().__getitem__(index))

    def job():
        dataset = Preloaded(Image.open(path).convert("RGB") for path in sorted(DATA.glob("*/*.jpg")))
        return [list(DataLoader(dataset, 4, num_workers=2)) for _ in range(2)]

    assert compare(job, ["decode"]).calls("decode") == 12


def test_nothing_keeps_the_latest_image_alive(npu, large_files):
    def job():
        image = Image.open(next(large_files[0].glob("*/*"))).convert("RGB")
        for left in 0, 300:
            np.asarray(image.crop((left, 0, left + 9, 9)))
        image.close()

    held, _, _ = traced(job)
    assert held < large_files[1] // 2


def test_tiles_of_a_resized_image_share_its_resize():
    def job():
        image = Image.open(io.BytesIO(encode(noise(300, 200)))).convert("RGB").resize((240, 160))
        return [
            T.ToTensor()(image.crop((x, y, x + 80, y + 80))) for x in range(0, 161, 20) for y in (0, 40, 80)
        ]

    assert compare(job, ["resize"]).calls("resize") <= 4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_scripts_collate_fn_gets_ordinary_samples_in_memory_of_their_own(workers):
    def collate(samples):
        return [
            (type(image), image.untyped_storage().nbytes(), image.stride(), image + 0) for image, _ in samples
        ]

    compare(lambda: list(loader(workers, collate_fn=collate)), ["decode", "to_tensor"])


@pytest.mark.parametrize(
    "crop",
    [
        v2.RandomResizedCrop(20, antialias=True),
        v2.Compose([v2.CenterCrop(100), v2.Resize(20, antialias=True)]),
    ],
)
def test_a_scripts_collate_fn_gets_stocks_strides_and_inference_mode(crop):
    def sample(image):
        with torch.inference_mode(torch.rand(()).item() < 0.5):
            return v2.ToDtype(torch.float32, scale=True)(crop(v2.ToImage()(image)))

    def described(samples):
        return [(image, image.stride(), image.is_inference()) for image, _ in samples]

    compare(
        lambda: list(DataLoader(ImageFolder(DATA, sample), 6, collate_fn=described)), ["decode", "resize"]
    )


def test_a_fork_does_not_hold_every_kept_image_twice():
    script = """
        import os, resource, sys, numpy, torchvision_npu
        from PIL import Image

        torchvision_npu.set_image_backend(sys.argv[1])
        kept = [Image.fromarray(numpy.full((1000, 1000, 3), 7, "uint8")) for _ in range(100)]
        os.wait() if os.fork() else os._exit(0)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    ours, stock = (int(python(script, backend).stdout) for backend in ("npu", "PIL"))
    assert ours < 1.1 * stock


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("collate_fn", [None, list])
@pytest.mark.parametrize(
    "last",
    [
        lambda x: x,
        lambda x: torch.cat([x * 2 - 1]),
        T.Resize(9, antialias=False),
        T.Compose([T.CenterCrop(9), T.RandomErasing(1), T.RandomGrayscale(1), T.ToPILImage(), np.array]),
    ],
)
def test_samples_leave_no_cycles(npu, tmp_path, format, collate_fn, last):
    """Scripts turn the collector off, to keep their ranks in step."""
    (tmp_path / "a").mkdir()
    for index in range(8):
        (tmp_path / "a" / f"{index}.jpg").write_bytes(encode(noise(200, 150, index), format))
    steps = [T.RandomResizedCrop(64), T.RandAugment(), T.ToTensor(), last]
    loader = DataLoader(ImageFolder(tmp_path, T.Compose(steps)), 4, collate_fn=collate_fn)
    list(loader)
    gc.collect()
    gc.disable()
    try:
        with torchvision_npu.profile() as profile:
            for _ in range(5):
                list(loader)
        assert gc.collect() < 40 <= profile.calls("decode", "host")
    finally:
        gc.enable()
