"""Deferred tensors and batches in a DataLoader, on the host engine."""

import collections
import copy
import gc
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from support import DATA, assert_same, compare, python, seed, stock
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchvision_npu
from torchvision_npu.cli.recipes import MEAN, STD, recipe

SMALL = [T.RandomResizedCrop(24), T.ToTensor(), T.Normalize(MEAN, STD)]
Pair = collections.namedtuple("Pair", "image name")


def epoch(transform, workers=0, batch_size=5, **options):
    return list(
        DataLoader(ImageFolder(DATA, T.Compose(transform)), batch_size, num_workers=workers, **options)
    )


def changed_in_place(tensor):
    tensor[0] += 1
    tensor.unsqueeze_(0)
    assert tensor.shape == (1, 3, 24, 24)
    return tensor


def changed_through_a_crop(tensor, change):
    crop = T.functional.crop(tensor, 1, 2, 8, 8)
    change(crop)
    return tensor, crop


USES = {
    "arithmetic": lambda x: x * 2 + x.mean(),
    "only some samples": lambda x: x + 1 if torch.rand(()) < 0.5 else x,
    "in place": changed_in_place,
    "numpy": lambda x: (x.numpy(), np.asarray(x)),
    "constructors": lambda x: (
        torch.as_tensor(x),
        torch.cat([x, x]),
        torch.empty(x.shape).copy_(x),
        torch.Tensor(x),
    ),
    "pointer": lambda x: x.data_ptr() != 0 and x.untyped_storage().nbytes(),
    "dlpack": lambda x: (torch.from_dlpack(x), torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))),
    "list subclass": lambda x: torch.stack(type("Views", (list,), {})([x, x])),
    "changed crop": lambda x: changed_through_a_crop(x, lambda crop: crop.zero_()),
    "changed base": lambda x: changed_through_a_crop(x, lambda crop: x.zero_()),
    "image in place": lambda x: changed_in_place(v2.functional.to_image(x)),
    "copies": lambda x: (copy.deepcopy(x), copy.copy(x), pickle.loads(pickle.dumps(x)), x.clone()),
    "text": lambda x: (repr(x), f"{x.tolist()[0][0][0]}"),
    "metadata": lambda x: (len(x), x.size(1), x.ndim, str(x.dtype), str(x.device), x.stride()),
    "to image": T.Compose([T.ToPILImage(), T.PILToTensor()]),
    "v2 colour": v2.Compose([v2.ToImage(), v2.RandomInvert(1), v2.Pad(1), v2.FiveCrop(9)]),
    "v2 wrap": lambda x: tv_tensors.wrap(x + 1, like=v2.functional.to_image(x)),
    "nested": lambda x: {"views": [x, T.functional.hflip(x)], "pair": Pair(x, "text"), "n": 3},
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("use", USES)
def test_code_after_the_conversion_sees_an_ordinary_tensor(use, workers):
    compare(lambda: epoch([*SMALL, USES[use]], workers), ["decode", "normalize"])


def test_a_custom_collate_fn_and_unbatched_loading_get_plain_tensors():
    def collate(samples):
        assert all(type(image) is torch.Tensor for image, _ in samples)
        return default_collate(samples)

    for workers in 0, 1:
        compare(lambda n=workers: epoch(SMALL, n, collate_fn=collate), ["decode", "to_tensor"])
        compare(lambda n=workers: epoch(SMALL, n, None), ["decode", "to_tensor"])


def test_samples_of_different_sizes_raise_stocks_error(npu):
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        epoch([T.ToTensor()])


def test_wrapped_and_iterable_datasets():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(ImageFolder(DATA, T.Compose(SMALL)))

    def job():
        folder = ImageFolder(DATA, T.Compose(SMALL))
        return [
            list(DataLoader(dataset, 5))
            for dataset in (ConcatDataset([Subset(folder, [3, 1]), folder]), Stream())
        ]

    compare(job, ["decode", "normalize"])


@pytest.mark.parametrize("workers", [0, 2])
def test_held_batches_and_their_views_are_never_overwritten(npu, workers):
    def loader():
        seed(0)
        return DataLoader(ImageFolder(DATA, T.Compose(SMALL)), 2, num_workers=workers)

    with stock():
        expected = [images for images, _ in loader()]
    held = [images for images, _ in list(loader())]
    views = [images[1, :, 2:].numpy() for images, _ in loader()]
    for images, _ in loader():
        images.zero_()
    assert_same(held, expected)
    assert_same(views, [images[1, :, 2:].numpy() for images in expected])


def test_threads_share_a_batch_and_a_fork_afterwards_is_safe(npu, monkeypatch):
    from torchvision_npu.native import core

    calls, run = [], core.run
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with monkeypatch.context() as patched:
            patched.setattr(core, "run", lambda *given: calls.append(given[1:]) or run(*given))
            compare(lambda: epoch([recipe("train")]), ["decode"])
        with torch.inference_mode():
            compare(lambda: epoch([*SMALL, T.RandomErasing(1)]), ["erase"])
        compare(lambda: epoch([recipe("train")], 2, timeout=60), ["decode"])
    finally:
        torch.set_num_threads(threads)
    assert (2,) in calls


def test_epochs_differ_and_a_seeded_rerun_repeats():
    def two_epochs():
        loader = DataLoader(ImageFolder(DATA, T.Compose(SMALL)), 6, num_workers=2, persistent_workers=True)
        first, second = list(loader), list(loader)
        assert not torch.equal(first[0][0], second[0][0])
        return first, second

    compare(two_epochs, ["decode"])


def test_the_profile_includes_workers_that_started_before_it(npu):
    loader = DataLoader(ImageFolder(DATA, T.Compose(SMALL)), 6, num_workers=2, persistent_workers=True)
    list(loader)
    with torchvision_npu.profile() as profile:
        list(loader)
    assert profile.calls("decode", "host") == profile.calls("normalize", "host") == 12
    assert "decode" in str(profile)


def test_abandoned_iterators_leave_nothing_behind(npu):
    loader = DataLoader(ImageFolder(DATA, T.Compose(SMALL)), 2, num_workers=1)
    gc.collect()
    before = len(multiprocessing.active_children())
    for _ in range(5):
        next(iter(loader))
    assert len(multiprocessing.active_children()) == before


def test_an_in_place_step_on_a_crop_shows_in_its_base():
    def use(x):
        return changed_through_a_crop(x, T.Normalize(MEAN, STD, inplace=True))

    compare(lambda: epoch([*SMALL, use]), ["decode", "normalize"])


def test_a_users_entry_in_the_collate_map_gets_plain_tensors(monkeypatch):
    from torch.utils.data._utils.collate import default_collate_fn_map

    monkeypatch.setitem(
        default_collate_fn_map, Pair, lambda pairs, collate_fn_map: [pair.image for pair in pairs]
    )
    compare(lambda: epoch([*SMALL, lambda x: Pair(x, "")]), ["decode"])


@pytest.mark.parametrize("steps", [[T.Resize((24, 24))], SMALL], ids=["images", "tensors"])
def test_a_users_cache_stops_the_decoding(steps):
    class Cached(ImageFolder):
        def __getitem__(self, index):
            if index not in self.cache:
                self.cache[index] = super().__getitem__(index)[0]
            sample = self.cache[index]
            return sample if isinstance(sample, torch.Tensor) else T.ToTensor()(sample)

    def five_epochs():
        dataset = Cached(DATA, T.Compose(steps))
        dataset.cache = {}
        return [list(DataLoader(dataset, 4)) for _ in range(5)]

    assert compare(five_epochs, ["decode"]).calls("decode") <= 2 * 12


def test_a_thread_goes_on_loading_after_the_main_thread_has_ended():
    script = f"""
        import threading, torch, torchvision, torchvision_npu
        from torchvision import transforms as T

        def train():
            threading.main_thread().join()
            steps = T.Compose([T.Resize((9, 9)), T.ToTensor()])
            dataset = torchvision.datasets.ImageFolder({str(DATA)!r}, steps)
            with torchvision_npu.profile() as profile:
                list(torch.utils.data.DataLoader(dataset, 6))
            print(profile.calls("decode", "host"))

        torch.set_num_threads(2)
        torchvision.set_image_backend("npu")
        threading.Thread(target=train).start()
    """
    assert python(script).stdout == "12\n"
