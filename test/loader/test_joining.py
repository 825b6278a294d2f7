"""In a worker's collate_fn, `torch.stack` and `torch.cat` write into the pool, and give stock's results."""

import random

import pytest
import torch
from loader.large import LENGTH, block_of, filled, loader
from support import DATA, compare, python
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder

from torchvision_npu.loader import joining


@pytest.fixture(autouse=True)
def _without_other_tests_subclasses(monkeypatch):
    monkeypatch.setattr(joining, "_scripts_subclass_sees_calls", lambda: False)


@pytest.mark.parametrize(
    "join",
    [
        lambda parts: torch.stack(parts),
        lambda parts: torch.cat(parts, dim=0),
        lambda parts: torch.concat(parts),
        default_collate,
    ],
    ids=["stack", "cat", "concat", "default_collate"],
)
def test_the_result_is_written_where_it_is_sent_from(npu, join):
    def collate(numbers):
        batch = join([filled(numbers), filled(numbers)])
        return batch, block_of(batch)

    *_, (batch, written_in) = loader(collate, 8)
    assert written_in and written_in == block_of(batch) and (batch == 7).all()


def random_parts(rng):
    shape, order = [3, 210, 220, 2][: rng.choice([3, 4])], None
    dtype = rng.choice([torch.float32, torch.int64, torch.bfloat16])
    parts = []
    for _ in range(rng.choice([1, 2, 3])):
        order = order if order and rng.random() < 0.7 else rng.sample(range(len(shape)), len(shape))
        parts.append(torch.empty_permuted(shape, order, dtype=dtype).random_(99))
    change = rng.choice(
        [
            *[lambda it: it] * 6,
            lambda it: it.double(),
            lambda it: it.float().requires_grad_(),
            lambda it: it[:1].expand(shape),
            lambda it: it[1:],
            lambda it: it.new_empty(0),
            lambda it: it.to(torch.complex64).conj(),
            tv_tensors.Image,
        ]
    )
    return rng.choice([list, tuple])([change(parts[0]), *parts[1:]])


def test_strides_dtype_class_gradient_and_errors_are_stocks():
    def collate(numbers):
        rng = random.Random(numbers[0])
        parts, name, dim = random_parts(rng), rng.choice(["stack", "cat"]), rng.randint(-5, 4)
        try:
            with torch.inference_mode(rng.random() < 0.2):
                it = getattr(torch, name)(parts, dim)
        except (RuntimeError, IndexError) as error:
            return filled(numbers), str(error), None
        facts = str(type(it)), it.dtype, it.stride(), it.grad_fn and it.grad_fn.name(), it.is_inference()
        return it.detach().resolve_conj(), (*facts, it.untyped_storage().nbytes()), block_of(it)

    def job():
        batches = [(batch.flatten()[::97].clone(), *rest) for batch, *rest in loader(collate, 150)]
        in_pool.append(sum(block is not None for *_, block in batches))
        return [batch[:2] for batch in batches]

    in_pool = []
    compare(job)
    assert in_pool[0] == 0 and in_pool[1] > 25


def test_our_own_patches_go_on_working_inside_the_collate_fn():
    steps = T.Compose([T.Resize((224, 224)), T.ToTensor()])

    def collate(samples):
        batch = torch.stack([steps(image) for image, _ in samples])
        return T.Normalize([0.5] * 3, [0.2] * 3)(batch)

    report = compare(lambda: list(DataLoader(ImageFolder(DATA), 2, num_workers=1, collate_fn=collate)))
    assert [report.calls(name, "host") for name in ("decode", "resize", "normalize")] == [12, 12, 6]


def test_a_scripts_wrapper_stays_and_the_dataset_sees_torchs_own(npu, monkeypatch):
    class Dataset:
        def __getitem__(self, index):
            return filled([index]), torch.cat is cat

    def collate(samples):
        return torch.stack([samples[0][0]] * 2), samples[0][1]

    stack, cat = torch.stack, torch.cat
    monkeypatch.setattr(torch, "stack", lambda parts: stack(parts) + 1)
    batches = DataLoader(Dataset(), sampler=range(6), num_workers=1, collate_fn=collate)
    for number, (batch, is_torchs) in enumerate(batches):
        assert is_torchs and batch.shape == (2, LENGTH) and (batch == number + 1).all()


@pytest.mark.parametrize("has_subclass", [False, True])
def test_a_scripts_subclass_is_shown_torchs_own_function(has_subclass):
    script = f"""
        import torch, torchvision, torchvision_npu
        from torch import stack

        if {has_subclass}:
            class Tagged(torch.Tensor):
                __torch_function__ = classmethod(lambda *_: None)

        torchvision.set_image_backend("npu")
        collate = lambda _: (torch.ones({LENGTH}), stack is torch.stack)
        *_, (_, is_own) = torch.utils.data.DataLoader(range(8), num_workers=1, collate_fn=collate)
        print(is_own)
    """
    assert python(script).stdout.strip() == str(has_subclass)


@pytest.mark.parametrize("join", [default_collate, lambda parts: torch.stack(parts)])
def test_a_kept_result_stays_one_with_the_scripts(npu, join):
    def collate(numbers):
        if numbers[0] >= 6 and not kept:
            kept.append(join([filled([7])] * 2))
        return kept[0] if kept else filled(numbers)

    kept = []
    batches = list(loader(collate, 30))[6:]
    batches[0].fill_(9)
    assert all(batch[0, 0] == 9 for batch in batches)


def test_default_collates_result_is_shared_and_never_moves():
    def collate(numbers):
        batch = default_collate([filled(numbers)] * 2)
        array, was_shared = batch.numpy(), batch.is_shared()
        batch.share_memory_()
        return torch.stack([filled([-1])] * 2), was_shared, array[0, 0].item(), block_of(batch)

    def job():
        batches = list(loader(collate, 8))
        in_pool.append(batches[-1][-1] is not None)
        return [batch[:-1] for batch in batches]

    in_pool = []
    compare(job)
    assert in_pool == [False, True]
