"""A batch is on the CPU until the script moves it."""

import copy
import gc
import io
import multiprocessing
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision
from device.loaders import CROP, FLIP, HALVES, TRAIN, moved, on_dvpp, write_folder
from device.npu import PINNED, on_stand_in, reasons, simulated, simulator, two_devices
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, TensorDataset, get_worker_info
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchvision_npu
from torchvision_npu import profile
from torchvision_npu.testing.parity_cases import jpeg_file

pytestmark = [
    pytest.mark.usefixtures("dvpp"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

EXACT = T.Compose([T.CenterCrop(32), T.ToTensor()])


def both_ways(job):
    """Stock's result, ours, and our profile."""
    results = []
    for backend in "PIL", "npu":
        torchvision.set_image_backend(backend)
        torch.manual_seed(0)
        with profile() as seen:
            results.append(job())
    return *results, seen


def first_batch(folder, transform=TRAIN, **options):
    return next(iter(DataLoader(ImageFolder(folder, transform), 4, **options)))[0]


def saved(batch):
    torch.save(batch, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def sent_to_a_process(batch):
    here, there = multiprocessing.Pipe()
    here.send(batch)
    return there.recv()


def assigned_to_data(batch):
    holder = torch.empty(0)
    holder.data = batch
    return holder


def edited(batch):
    batch.numpy()[:, 0] = 0
    return batch.npu().cpu()


def traced(function, example, *inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = torch.jit.trace(function, example, strict=False)
    return module(*inputs).detach().cpu()


def optimised(batch):
    images = torch.nn.Parameter(batch)
    (images**2).sum().backward()
    assert type(images) is torch.nn.Parameter and images.data_ptr() == batch.data_ptr()
    return images.grad


ONES = torch.ones(4, 3, 48, 48)
READS = {
    "traced": lambda x: traced(torch.nn.Conv2d(3, 2, 3), x, ONES),
    "traced in a dictionary": lambda x: traced(lambda d: d["x"] * 2, ({"x": x},), {"x": ONES}),
    "traced with its move": lambda x: traced(lambda y: y.to("npu") * 2, x, ONES),
    "a trace's constant": lambda x: traced(lambda y: x.npu() * y, ONES.npu(), ONES.npu() * 2),
    "a parameter": optimised,
    "contiguous": lambda x: x.contiguous(),
    "a cast": lambda x: x.half(),
    "a cast that copies": lambda x: x.to(torch.float32, copy=True),
    "a cast to another layout": lambda x: (
        x.float(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1)
    ),
    "a grid for a plot": lambda x: torch.from_numpy(torchvision.utils.make_grid(x).numpy()),
    "a sum on the CPU": lambda x: torch.zeros(3).add_(x.mean((2, 3)).sum(0)),
    "a model on the CPU": lambda x: torch.nn.Conv2d(3, 2, 3)(x).detach(),
    "to the CPU, not blocking": lambda x: x.to("cpu", non_blocking=True),
    "to a dtype": lambda x: x.to(torch.float64),
    "with a label": lambda x: x.flatten(1)[:, 0] + torch.arange(4),
    "copied from": lambda x: torch.empty(x.shape).copy_(x),
    "copied into": lambda x: x.copy_(torch.ones(x.shape)),
    "edited, then moved": edited,
    "an array": lambda x: torch.from_numpy(np.asarray(x)),
    "a transform": lambda x: v2.Normalize(HALVES, HALVES)(T.CenterCrop(9)(x)),
    "dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "assigned to data": assigned_to_data,
    "saved": saved,
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "deep copy": copy.deepcopy,
    "sent to a process": sent_to_a_process,
    "compiled": lambda x: torch.compile(lambda y: y * 2, backend="eager")(x),
    "moved by compiled code": lambda x: torch.compile(lambda y: y.to("npu"), backend="eager")(x).cpu(),
}


@pytest.mark.parametrize("read", READS)
def test_any_other_use_makes_it_an_ordinary_tensor_with_stocks_values(folder, read):
    def job():
        batch = first_batch(folder)
        return READS[read](batch), batch

    expected, actual, seen = both_ways(job)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert type(actual[1]) is torch.Tensor
    assert (seen.calls("decode", "host"), seen.calls(engine="dvpp")) == (4, 0)


FLOATS = T.Compose([T.ToTensor(), T.RandomErasing(1), CROP, T.Normalize(HALVES, HALVES, inplace=True)])
RECORDS = {
    "uint8": T.Compose([CROP, FLIP, T.PILToTensor()]),
    "erased": T.Compose([TRAIN, T.Normalize(HALVES, HALVES), T.RandomErasing(1, value="random")]),
    "floats first": FLOATS,
    "two views": lambda image: [TRAIN(image), {"small": EXACT(image)}],
    "some computed": T.Compose([TRAIN, T.RandomApply([lambda x: 1 - x])]),
}


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, **PINNED}], ids=str)
@pytest.mark.parametrize("name", RECORDS)
def test_every_kind_of_batch_is_exact_on_the_cpu(odd_folder, name, options, monkeypatch):
    if name == "floats first":  # or the worker would finish it
        monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    expected, actual, _ = both_ways(
        lambda: list(DataLoader(ImageFolder(odd_folder, RECORDS[name]), 12, **options))
    )
    with profile() as seen:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert seen.calls("decode", "host") and not seen.calls(engine="dvpp")


def test_samples_with_different_endings_are_exact_on_the_cpu(folder):
    def job():
        endings = [ImageFolder(folder, TRAIN), ImageFolder(folder, RECORDS["erased"])]
        return next(iter(DataLoader(ConcatDataset(endings), 24, shuffle=True)))[0].clone()

    expected, actual, seen = both_ways(job)
    assert torch.equal(actual, expected) and seen.calls("decode", "host") == 24


def test_questions_and_pinning_need_no_pixels(folder):
    def job():
        x = first_batch(folder)
        pinned = x.pin_memory("npu") if torch.__version__ < (2, 7) else x.pin_memory()
        facts = (
            x.shape,
            x.size(0),
            x.ndim,
            len(x),
            x.dtype,
            x.device,
            x.is_cpu,
            x.is_cuda,
            x.is_npu,
            x.stride(),
        )
        return *facts, x.numel(), x.is_contiguous(), x.requires_grad, x.is_pinned(), pinned.is_pinned()

    expected, actual, seen = both_ways(job)
    assert actual == expected and not seen.calls("decode")


UNCHANGING = {
    "float": (TRAIN, lambda x: x.float()),
    "to": (TRAIN, lambda x: x.to(torch.float32)),
    "to, by keyword": (TRAIN, lambda x: x.to(dtype=torch.float32, non_blocking=True)),
    "type": (TRAIN, lambda x: x.type(torch.float32)),
    "to, with its defaults": (TRAIN, lambda x: x.to(torch.float32, True, copy=False)),
    "float, with its default": (TRAIN, lambda x: x.float(memory_format=torch.preserve_format)),
    "type, by class": (TRAIN, lambda x: x.type(torch.FloatTensor)),
    "byte": (RECORDS["uint8"], lambda x: x.byte()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", UNCHANGING)
def test_a_cast_that_changes_nothing_gives_the_batch_itself(folder, name, mode):
    transform, cast = UNCHANGING[name]

    @mode()
    def job():
        loader = DataLoader(ImageFolder(folder, transform), 4)
        return [(cast(images) is images, cast(images).npu().cpu()) for images, _ in loader]

    expected, actual, seen = both_ways(job)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert on_dvpp(seen) == 12


@pytest.mark.parametrize("was_moved", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_another_loaders_worker_reads_a_pinned_batch(folder, workers, was_moved):
    def job():
        batches = iter(DataLoader(ImageFolder(folder, TRAIN), 4, num_workers=workers, **PINNED))
        if was_moved:  # so that the next is built ahead
            moved(next(batches))
        kept = TensorDataset(next(batches)[0])
        return list(DataLoader(kept, 2, num_workers=1, timeout=60)), kept.tensors[0].npu().cpu()

    expected, actual, seen = both_ways(job)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert seen.calls("decode", "dvpp") >= 4
    assert not simulator or not simulator.children_that_used_device()


@on_stand_in
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_that_fails_only_raises(folder, non_blocking):
    def job():
        batch = first_batch(folder)
        with pytest.raises(RuntimeError):
            torch.empty(5, 3, 48, 48, device="npu").copy_(batch, non_blocking=non_blocking).cpu()
        gc.collect()
        return batch.npu().cpu()

    expected, actual, seen = both_ways(job)
    assert torch.equal(actual, expected) and on_dvpp(seen)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pinned_batch_is_still_pinned_once_it_is_read(folder, workers):
    batch = first_batch(folder, num_workers=workers, **PINNED)
    assert batch.numpy().any() and batch.is_pinned()


@pytest.mark.skipif(torch.__version__ < (2, 4), reason="torch gives a null pointer")
def test_code_beneath_torchs_dispatch_gets_an_error_or_filled_memory(folder):
    try:
        expected, actual, _ = both_ways(lambda: torch.from_dlpack(torch._C._to_dlpack(first_batch(folder))))
    except RuntimeError as error:
        assert "data pointer" in str(error)
    else:  # older releases of torch take a view first
        assert torch.equal(actual, expected)


MOVES = {
    "to": lambda x: x.to("npu"),
    "npu": lambda x: x.npu(non_blocking=True),
    "with a dtype": lambda x: x.to(device=torch.device("npu", 0), dtype=torch.float16),
    "with a layout": lambda x: x.to("npu", memory_format=torch.contiguous_format),
    "like another": lambda x: x.to(torch.empty(0, dtype=torch.float16, device="npu")),
    "type_as": lambda x: x.type_as(torch.empty(0, device="npu")),
    "as_tensor": lambda x: torch.as_tensor(x, device="npu"),
    "into a buffer": lambda x: torch.empty(x.shape, device="npu").copy_(x, non_blocking=True),
    "twice": lambda x: (x.npu().zero_(), x.npu())[1],
    **({"channels last": lambda x: x.to("npu", memory_format=torch.channels_last)} if simulator else {}),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("move", MOVES)
def test_a_move_builds_it_on_the_device(folder, move, mode):
    expected, actual, seen = both_ways(mode()(lambda: MOVES[move](first_batch(folder, EXACT))))
    assert type(actual) is torch.Tensor
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)
    assert (actual.device, actual.stride()) == (expected.device, expected.stride())
    assert seen.calls("decode", "dvpp") >= 4 and not seen.calls("decode", "host")


@pytest.mark.parametrize("read", ["to the CPU, not blocking", "to a dtype", "copied from"])
def test_what_moves_nothing_is_a_read_in_inference_mode_too(folder, read):
    expected, actual, _ = both_ways(torch.inference_mode()(lambda: READS[read](first_batch(folder))))
    assert type(actual) is torch.Tensor and torch.equal(actual, expected)


def test_a_moved_batch_is_still_exact_on_the_cpu(folder):
    def job():
        batch = first_batch(folder)
        batch.npu().zero_()
        return batch

    expected, actual, seen = both_ways(job)
    assert torch.equal(actual, expected) and seen.calls("decode", "dvpp") == 4


def test_a_batch_of_tv_images_keeps_its_class(folder):
    def job():
        with tv_tensors.set_return_type("TVTensor"):
            batch = first_batch(folder, v2.Compose([v2.CenterCrop(32), v2.ToImage()]))
            return type(batch.to("npu")), type(batch + 1), type(batch)

    expected, actual, seen = both_ways(job)
    assert actual == expected == (tv_tensors.Image,) * 3 and seen.calls("decode", "dvpp") == 4


def told_to_finish(seen):
    return sum(row.calls for row in seen.rows if "reads its batches on the CPU" in row.reason)


@pytest.mark.parametrize("pause", [0, 0.05])
@pytest.mark.parametrize(("workers", "in_flight"), [(0, 0), (1, 2), (2, 4)])
def test_after_a_read_the_workers_finish_all_but_the_batches_in_flight(folder, workers, in_flight, pause):
    loader = DataLoader(ImageFolder(folder, TRAIN), 1, num_workers=workers)
    for finished in 11 - in_flight, 12:
        with profile() as seen:
            for images, _ in loader:
                time.sleep(pause)
                images.sum()
        assert told_to_finish(seen) == finished and not seen.calls(engine="dvpp")


@pytest.mark.parametrize(("workers", "lag"), [(0, 1), (2, 5)])
def test_training_after_a_look_at_the_first_batch_returns_to_dvpp(folder, workers, lag):
    loader = DataLoader(ImageFolder(folder, TRAIN), 1, num_workers=workers)
    next(iter(loader))[0].numpy()
    with profile() as seen:
        list(map(moved, loader))
    assert (seen.calls("decode", "host"), seen.calls("decode", "dvpp")) == (lag, 12 - lag)


@pytest.mark.parametrize(("every", "decoded"), [(3, 12), (1, 2)])
def test_only_a_log_of_every_moved_batch_gives_the_work_to_the_host(folder, every, decoded):
    with profile() as seen:
        for step, (images, _) in enumerate(DataLoader(ImageFolder(folder, TRAIN), 1)):
            images.npu()
            if step % every == 0:
                images.numpy()
    assert seen.calls("decode", "dvpp") == decoded


class Uneven(IterableDataset):
    """The first worker runs dry after one sample, and says so at once or late."""

    def __init__(self, folder, pause):
        self.paths, self.pause = sorted(folder.glob("*/*.jpg")), pause

    def __iter__(self):
        is_first = get_worker_info().id == 0
        yield from (TRAIN(Image.open(path)) for path in (self.paths[:1] if is_first else self.paths[1:]))
        time.sleep(self.pause * is_first)


def test_under_fast_a_streams_pixels_do_not_depend_on_when_a_worker_runs_dry(folder, fast):
    def epoch(pause):
        torch.manual_seed(0)
        batches = enumerate(DataLoader(Uneven(folder, pause), 1, num_workers=2))
        return torch.cat([(images.clone() if step == 1 else images).npu().cpu() for step, images in batches])

    with profile() as seen:
        assert torch.equal(epoch(0), epoch(0.5))
    assert seen.calls("decode", "dvpp")


def test_under_fast_pixels_do_not_depend_on_how_far_a_background_thread_has_fetched(folder, fast):
    def epoch(pause):
        torch.manual_seed(0)
        batches = iter(DataLoader(ImageFolder(folder, TRAIN), 1))
        with ThreadPoolExecutor(1) as background:
            fetched = [background.submit(lambda: time.sleep(0.01) or next(batches)) for _ in range(12)]
            time.sleep(pause)
            first = fetched[0].result()[0].clone()
            return torch.cat([first, *(batch.result()[0].npu().cpu() for batch in fetched[1:])])

    assert torch.equal(epoch(0), epoch(0.5))


def test_a_list_of_all_batches_takes_no_device_memory_and_few_files(folder):
    loader = DataLoader(ImageFolder(folder, TRAIN), 1, sampler=[0] * 40, num_workers=1)
    before = torch.npu.memory_allocated()
    with profile() as seen:
        batches = list(loader)
    assert torch.npu.memory_allocated() <= before and all(images.is_cpu for images, _ in batches)
    assert seen.calls("decode", "host") == 21 and "keeps many batches" in reasons(seen)


def test_batches_that_wait_in_an_abandoned_iterator_do_not_count_as_kept(folder):
    dataset = ImageFolder(folder, TRAIN)
    loader = DataLoader(dataset, 1, sampler=[0] * 24, num_workers=1, prefetch_factor=20, **PINNED)
    abandoned = iter(loader)
    while abandoned._data_queue.qsize() < 20:
        time.sleep(0.01)
    with profile() as seen:
        list(map(moved, loader))
    assert on_dvpp(seen) == 24


@simulated
def test_once_a_batch_has_been_moved_the_next_is_queued_before_the_loop_gets_this_one(folder):
    loader, decoded = DataLoader(ImageFolder(folder, TRAIN), 3, num_workers=2), []
    for _ in range(2):
        for images, _ in loader:
            decoded.append(simulator.counters().launches["DecodeJpeg"])
            images.npu()
    assert decoded == [0, 9, 12, 12, 18, 21, 24, 24]


@simulated
def test_a_script_that_stops_moving_its_batches_does_not_fill_the_device(folder):
    loader = DataLoader(ImageFolder(folder, TRAIN), 1, num_workers=1)
    moved(next(iter(loader)))
    assert len(list(loader)) == 12 and simulator.counters().launches["DecodeJpeg"] == 4


@two_devices
@simulated
@pytest.mark.parametrize("options", [{}, {"loader": torchvision_npu.open_image}], ids=["default", "own"])
def test_set_accelerate_npu_starts_the_first_batch_on_its_device(folder, options):
    torchvision.set_image_backend("PIL")
    dataset = ImageFolder(folder, TRAIN, **options)
    dataset.set_accelerate_npu(npu=1)
    images, _ = next(iter(DataLoader(dataset, 4, num_workers=1)))
    assert images.is_cpu and simulator.counters().launches["DecodeJpeg"] == 8
    images.to(dataset.device)
    assert {device for device, _ in simulator.counters().stream_launches} == {1}
    assert simulator.counters().launches["DecodeJpeg"] == 8 and torch.npu.current_device() == 0


@two_devices
def test_the_script_may_change_its_device_between_batches(folder):
    def job():
        batches = enumerate(DataLoader(ImageFolder(folder, EXACT), 2, num_workers=1))
        return [images.to(f"npu:{step // 3}") for step, (images, _) in batches]

    expected, actual, seen = both_ways(job)
    assert [batch.device for batch in actual] == [batch.device for batch in expected]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
    assert not seen.calls("decode", "host")


def test_late_batches_and_their_loop_outlive_unpatch(folder):
    def job():
        batches = iter(DataLoader(ImageFolder(folder, TRAIN), 4, num_workers=1))
        first = next(batches)
        if torchvision.get_image_backend() == "npu":
            torchvision_npu.unpatch()
        return [first, *batches]

    expected, actual, _ = both_ways(job)
    assert all(type(images) is torch.Tensor for images, _ in actual)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_whole_files_take_no_more_shared_memory_than_stocks_batches(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(1000, 1000, 3), dtype=np.uint8)
    write_folder(tmp_path, [jpeg_file(Image.fromarray(noise))])
    mapped = []

    def job():
        for batch in DataLoader(ImageFolder(tmp_path, EXACT), 4, sampler=[0] * 12, num_workers=1):
            moved(batch)
            with open("/proc/self/maps") as lines:
                ranges = [line.split()[0].split("-") for line in lines if "/dev/shm/torch" in line]
            mapped.append(sum(int(end, 16) - int(start, 16) for start, end in ranges))
        return max(mapped[-3:])

    expected, actual, seen = both_ways(job)
    assert seen.calls("decode", "dvpp") == 12 and actual <= expected


def test_files_travel_in_memory_on_a_python_without_memfd_create(folder, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    batch = first_batch(folder, num_workers=1)
    with open("/proc/self/maps") as maps:
        assert "memfd:torchvision_npu" in maps.read() and batch.npu().any()
