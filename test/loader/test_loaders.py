"""Whatever a script puts in, around or after a DataLoader meets ordinary batches."""

import collections
import dataclasses
from collections.abc import Mapping

import pytest
import torch
import torchvision
from support import DATA, DOG, assert_same, compare, stock
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchvision_npu

CROP = T.Compose([T.CenterCrop(24), T.ToTensor()])


def loader(then=lambda sample: sample, workers=0, **options):
    return DataLoader(ImageFolder(DATA, T.Compose([CROP, then])), 4, num_workers=workers, **options)


def plain(value):
    """A container checks only batches: a sample may still be a deferred tensor."""
    assert isinstance(value, torch.Tensor) and (value.ndim == 3 or type(value) is torch.Tensor), type(value)
    return value


class CheckedDict(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, plain(value))

    def update(self, fields):
        super().update({key: plain(value) for key, value in fields.items()})


class CheckedList(list):
    def __setitem__(self, index, value):
        super().__setitem__(index, plain(value))


class CheckedUserDict(collections.UserDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, plain(value) * 2)


class Frozen(Mapping):
    def __init__(self, fields):
        self._fields = {key: plain(value).clone() for key, value in fields.items()}

    def __getitem__(self, key):
        return self._fields[key]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


class Doubled(collections.namedtuple("Doubled", "image")):
    def __new__(cls, image):
        return super().__new__(cls, plain(image) * 2 if image.ndim == 4 else image)


CONTAINERS = {
    "dict subclass": lambda x: CheckedDict(image=x),
    "list subclass": lambda x: CheckedList([x]),
    "UserDict": lambda x: CheckedUserDict(image=x),
    "mapping": lambda x: Frozen({"image": x}),
    "named tuple": Doubled,
    "Counter": lambda x: collections.Counter(image=x),
    "OrderedDict": lambda x: collections.OrderedDict(b=x, a=T.functional.hflip(x)),
    "user's inside a plain one": lambda x: {"plain": x, "own": [CheckedDict(image=x)]},
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_users_container_is_given_finished_tensors(kind, workers):
    def job():
        batches = [batch for batch, _ in loader(CONTAINERS[kind], workers)]
        return [(type(batch), dict(batch) if isinstance(batch, Mapping) else batch) for batch in batches]

    compare(job, ["decode", "to_tensor"])


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_code_that_wraps_a_workers_fetch_is_given_the_batch(is_wrapped_first):
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher

    def job():
        backend = torchvision.get_image_backend()
        if is_wrapped_first:
            torchvision_npu.unpatch()
        inner = fetcher.fetch
        fetcher.fetch = lambda *args: plain(inner(*args)[0]) * 2
        try:
            if is_wrapped_first and backend == "npu":
                torchvision_npu.patch()
                torchvision.set_image_backend(backend)
            return list(loader(workers=1))
        finally:
            if is_wrapped_first:
                torchvision_npu.unpatch()
            fetcher.fetch = inner

    compare(job)


def test_what_collation_refuses_is_refused_in_stocks_words():
    def job():
        with pytest.raises(TypeError) as caught:
            list(loader(dataclasses.make_dataclass("Sample", ["image"])))
        return str(caught.value)

    compare(job)


@pytest.mark.parametrize("workers", [0, 1])
def test_next_data_gives_the_batch(workers):
    def job():
        batches = iter(loader(workers=workers))
        return [batches._next_data() for _ in range(3)]

    compare(job, ["decode"])


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": 1, "persistent_workers": True}], ids=str)
def test_a_loop_outlives_unpatch(npu, options):
    with stock():
        expected = list(loader())
    torchvision.set_image_backend("npu")
    ours = loader(**options)
    batches = iter(ours)
    with torchvision_npu.profile() as profile:
        first = next(batches)
    torchvision_npu.unpatch()
    assert profile.calls("decode", "host")
    assert_same([first, *batches], expected)
    assert_same(list(ours), expected)


def test_samples_that_a_script_kept_outlive_unpatch(npu):
    kept = []
    with stock():
        expected = list(next(iter(loader()))[0])
    next(iter(loader(lambda sample: (kept.append(sample), torch.ones(1))[1])))
    torchvision_npu.unpatch()
    assert_same([sample + 0 for sample in kept], expected)


def test_unpatch_inside_a_sample(npu):
    with stock():
        expected = list(loader())
    assert_same(list(loader(lambda sample: (torchvision_npu.unpatch(), sample)[1])), expected)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_the_return_type_of_tv_tensors_is_followed(return_type, workers):
    steps = [v2.ToImage(), v2.CenterCrop(24), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0], [2])]

    def job():
        with tv_tensors.set_return_type(return_type):
            return [
                list(DataLoader(ImageFolder(DATA, v2.Compose(steps + more)), 4, num_workers=workers))
                for more in ([], [v2.RandomHorizontalFlip()], [v2.ToPureTensor()])
            ]

    compare(job, ["decode"])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_loop_inside_a_mode_and_one_after_it(mode, workers):
    def job():
        with mode():
            inside = [(images.is_inference(), images.clone()) for images, _ in loader(workers=workers)]
        return inside, [images.mul_(2).clone() for images, _ in loader(workers=workers)]

    compare(job, ["decode"])


def test_a_loop_inside_a_compiled_function():
    def job():
        torch.compiler.reset()
        return torch.compile(lambda: [images + 1 for images, _ in loader()], backend="eager")()

    compare(job, ["decode"])


def test_a_loader_inside_a_dataset():
    class Nested(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            own = next(iter(loader(collate_fn=lambda samples: [type(image) for image, _ in samples])))
            assert all(cls is torch.Tensor for cls in own)
            return next(iter(loader()))[0] + index

    compare(lambda: list(DataLoader(Nested(), 2)), ["decode"])


def load(index):
    return CROP(torchvision.datasets.folder.default_loader(str(DOG)))


class Indexed(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return load(index)


class NotADataset:
    __len__ = Indexed.__len__

    def __getitem__(self, index):
        return load(index)


class Preloaded(Indexed):
    def __init__(self):
        self.samples = list(map(load, range(4)))

    def __getitem__(self, index):
        return self.samples[index]


class Streamed(IterableDataset):
    def __iter__(self):
        yield from map(load, range(4))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [Indexed, NotADataset, Preloaded, Streamed])
def test_default_loader_gives_a_scripts_own_dataset_an_image(make, workers):
    compare(lambda: [next(iter(make())), *DataLoader(make(), 2, num_workers=workers)], ["decode", "crop"])


def test_default_loader_gives_a_collate_fn_an_image():
    compare(
        lambda: list(DataLoader(range(4), 2, collate_fn=lambda batch: list(map(load, batch)))), ["decode"]
    )


def test_a_script_may_replace_the_default_collate(monkeypatch):
    def doubling(samples, original=torch.utils.data.default_collate):
        return original(samples)[0] * 2

    monkeypatch.setattr(torch.utils.data, "default_collate", doubling)
    compare(lambda: list(loader(collate_fn=doubling)), ["decode"])
