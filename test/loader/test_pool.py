"""Large tensors travel in reused memory, and nothing that can still be reached is overwritten."""

import gc
import multiprocessing
import os
import pickle
import signal
import time
import weakref

import numpy as np
import pytest
import torch
from loader.large import LENGTH, block_of, filled, held, loader, mapping_of, open_blocks, stacked
from support import DATA, assert_same, compare, python
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from torchvision_npu import pool

CROPS = T.Compose([T.Resize((224, 224)), T.ToTensor()])


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_whatever_holds_a_large_tensor_it_travels_in_a_reused_block(npu, context):
    blocks = set()
    for number, batch in enumerate(loader(held, multiprocessing_context=context)):
        for image in batch["pixels"].images:
            assert image.is_shared() and (image == number).all()
            blocks.add(block_of(image))
    assert None not in blocks and len(blocks) <= 12


def test_sizes_that_change_at_every_step_share_blocks(npu):
    blocks = set()
    for number, batch in enumerate(loader(lambda numbers: filled(numbers, LENGTH + 999 * numbers[0]))):
        assert batch.untyped_storage().nbytes() == 4 * (LENGTH + 999 * number) and (batch == number).all()
        blocks.add(block_of(batch))
    assert None not in blocks and len(blocks) <= 6


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, lambda samples: [samples[0][0]]], ids=["default", "own"])
def test_our_own_results_are_reused(npu, workers, collate_fn):
    decoys, places = [], set()
    for images, *_ in DataLoader(
        ImageFolder(DATA, CROPS), sampler=[0] * 24, num_workers=workers, collate_fn=collate_fn
    ):
        places.add(block_of(images) if workers else images.data_ptr())
        decoys.append(torch.empty_like(images))  # takes what malloc would have reused
    assert None not in places and len(places) <= 8


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="no huge pages")
def test_a_huge_result_asks_for_huge_pages(npu):
    dataset = ImageFolder(DATA, T.Compose([T.Resize((900, 900)), T.ToTensor()]))
    images, _ = next(iter(DataLoader(dataset, 4, sampler=[0] * 4)))
    stocks = torch.empty_like(images)  # too large for the heap, where earlier advice may linger
    assert ["hg" in mapping_of(it[2]).split() for it in (images, stocks)] == [True, False]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "keep",
    [lambda it: it, lambda it: it[..., 2:], torch.Tensor.numpy, torch.Tensor.untyped_storage],
    ids=["tensor", "view", "array", "storage"],
)
def test_what_the_script_keeps_is_never_overwritten(workers, keep):
    def job():
        batches = DataLoader(ImageFolder(DATA, CROPS), num_workers=workers)
        kept = [keep(images) for images, _ in batches]
        for images, _ in batches:
            images.zero_()
        return [torch.empty(0).set_(it) if isinstance(it, torch.UntypedStorage) else it for it in kept]

    compare(job, ["decode"])


def test_what_the_collate_fn_keeps_is_never_overwritten():
    def job():
        kept = []

        def collate(samples):
            kept.append((samples[0][0], torch.stack([samples[0][0]])))
            return kept[-1], [[each.double().sum() for each in pair] for pair in kept]

        batches = DataLoader(ImageFolder(DATA, CROPS), num_workers=1, collate_fn=collate)
        return [sums for _, sums in batches]

    compare(job, ["decode"])


@pytest.mark.parametrize("way", ["inherited", "sent"])
def test_a_batch_that_another_process_has_is_never_overwritten(npu, way):
    def read_later(inherited, connection):
        batch = connection.recv() if inherited is None else inherited
        connection.send("has it")
        connection.recv()
        connection.send(np.unique(batch.numpy()).tolist())

    def started(inherited):
        child = multiprocessing.get_context("fork").Process(target=read_later, args=(inherited, theirs))
        child.start()
        return child

    ours, theirs = multiprocessing.Pipe()
    child = started(None) if way == "sent" else None
    batches = iter(loader(stacked))
    batch = [next(batches) for _ in range(3)][-1]
    assert block_of(batch)
    if child:
        ours.send(batch)
    else:
        child = started(batch)
    ours.recv()
    del batch
    assert sum(1 for _ in batches) == 21
    ours.send("read")
    assert ours.recv() == [2]
    child.join()


def test_views_still_share_their_storage_and_keep_their_strides():
    def collate(numbers):
        whole = torch.arange(float(LENGTH)).view(400, -1) + numbers[0]
        return whole.t(), whole[3:, ::2], whole.view(torch.int32)[0].expand(2, -1)

    def job():
        batches = list(loader(collate, 3))
        in_pool.append(all(block_of(it) for each in batches for it in each))
        for first, *_ in batches:
            first.mul_(2)
        return [[(it, it.stride(), it.storage_offset(), it.is_shared()) for it in each] for each in batches]

    in_pool = []
    compare(job)
    assert in_pool == [False, True]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_tensor_that_the_worker_holds_stays_one_with_the_scripts(npu, is_shared):
    table = torch.zeros(LENGTH).share_memory_() if is_shared else torch.zeros(LENGTH)
    batches = loader(lambda _: (table, table[0].item()), 1, persistent_workers=True)
    ((first, _),) = batches
    first[0] = 5
    ((_, seen),) = batches
    assert seen == 5 and not block_of(first)


def test_text_and_small_tensors_are_untouched(npu):
    def collate(numbers):
        return "text", torch.stack([filled(numbers, 99)]), torch.stack, open_blocks()

    gc.collect()
    before = open_blocks()
    for _, batch, stack, blocks in loader(collate, 4):
        assert batch.is_shared() and not block_of(batch) and stack is torch.stack and blocks == before


def test_a_batch_can_be_saved_and_pickled(npu, tmp_path):
    *_, batch = loader(stacked, 3)
    torch.save(batch, tmp_path / "batch")
    assert (tmp_path / "batch").stat().st_size < batch.nbytes + 4096
    assert_same([torch.load(tmp_path / "batch"), pickle.loads(pickle.dumps(batch))], [stacked([2])] * 2)


def test_large_arrays_arrive_writable():
    def job():
        before = open_blocks()
        batches = loader(lambda numbers: (filled(numbers, 3 * LENGTH).numpy(), open_blocks()), 8)
        arrays, blocks = zip(*batches)
        in_pool.append(max(blocks) > before)
        return arrays, [array.flags.writeable for array in arrays]

    in_pool = []
    gc.collect()
    compare(job)
    assert in_pool == [False, True]


@pytest.mark.parametrize("collate_fn", ["None", "lambda samples: [torch.stack([it for it, _ in samples])]"])
def test_under_file_system_kept_batches_hold_no_files_open(collate_fn):
    script = f"""
        import os, sys, torch, torchvision, torchvision_npu
        from torchvision import transforms as T

        torch.multiprocessing.set_sharing_strategy("file_system")
        torchvision.set_image_backend(sys.argv[1])
        steps = T.Compose([T.Resize((224, 224)), T.ToTensor()])
        dataset = torchvision.datasets.ImageFolder({str(DATA)!r}, steps)
        kept = list(torch.utils.data.DataLoader(
            dataset, sampler=list(range(12)) * 5, num_workers=1, collate_fn={collate_fn}
        ))
        print(len(os.listdir("/proc/self/fd")) < 30, [(it[0].is_shared(), it[0].sum()) for it in kept])
    """
    ours, stock = (python(script, backend).stdout for backend in ("npu", "PIL"))
    assert ours == stock and ours.startswith("True")


def test_a_killed_worker_is_reported_and_kept_batches_survive(npu):
    def collate(numbers):
        if numbers[0] == 12:
            os.kill(os.getpid(), signal.SIGKILL)
        return stacked(numbers)

    kept = []
    with pytest.raises((RuntimeError, ConnectionError, FileNotFoundError, EOFError)):
        kept.extend(loader(collate))
    assert len(kept) >= 9
    assert_same(kept, [stacked([number]) for number in range(len(kept))])


@pytest.mark.parametrize("side", ["sending", "receiving"])
def test_an_error_on_the_way_takes_that_batchs_place(npu, side):
    class Awkward:
        def __reduce__(self):
            return (int, ("no number",)) if side == "receiving" else int("no number")

    batches = iter(loader(lambda numbers: Awkward() if numbers == [1] else stacked(numbers), 3))
    assert_same(next(batches), stacked([0]))
    with pytest.raises(ValueError, match="no number"):
        next(batches)
    assert_same(list(batches), [stacked([2])])


def test_an_idle_worker_gives_its_blocks_back(npu, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.5)
    gc.collect()
    inherited = open_blocks()
    batches = loader(
        lambda numbers: (stacked(numbers), os.getpid(), open_blocks()), 6, persistent_workers=True
    )
    *_, (last, worker, while_busy) = batches
    assert while_busy > inherited
    deadline = time.monotonic() + 30
    while open_blocks(worker) > inherited:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert_same([last, *(batch for batch, *_ in batches)], [stacked([number]) for number in (5, *range(6))])


def test_blocks_that_cannot_serve_again_are_not_kept():
    loaders_pool, size = pool.Pool(), 8 << 20
    loaders_pool.private(size)
    spoilt = torch.empty(0, dtype=torch.uint8).set_(loaders_pool.private(size))
    spoilt.numpy()
    loaders_pool.start_batch()
    assert loaders_pool.block_of(spoilt.untyped_storage()) is None or not hasattr(
        torch.UntypedStorage, "resizable"
    )

    block = weakref.ref(loaders_pool.block_of(loaders_pool.private(size)))
    loaders_pool.start_batch()
    loaders_pool.private(size + 1)  # the results' size has changed
    assert block() is None


def test_an_ordinary_sample_can_be_resized():
    def collate(samples):
        image = samples[0][0]
        is_shared, size = image.is_shared(), image.untyped_storage().nbytes()
        return default_collate([image.resize_(4, 224, 224)[:3]]), is_shared, size

    compare(lambda: list(DataLoader(ImageFolder(DATA, CROPS), num_workers=1, collate_fn=collate)), ["decode"])


def test_a_batch_that_the_script_shares_anew_is_not_taken_for_a_later_one(npu):
    batches = iter(loader(filled, 14))
    torch.multiprocessing.set_sharing_strategy("file_system")  # which the worker does not learn
    try:
        assert [batch[0] for batch in [each.share_memory_() for each in batches]] == list(range(14))
    finally:
        torch.multiprocessing.set_sharing_strategy("file_descriptor")


def test_a_file_that_a_batch_misses_is_not_taken_for_a_dead_worker(npu, tmp_path):
    class Opener:
        def __reduce__(self):
            return open, (str(tmp_path / "missing"),)

    batches = iter(loader(lambda numbers: numbers if numbers[0] else Opener(), 2))
    with pytest.raises(FileNotFoundError):
        next(batches)
    assert list(batches) == [[1]]
