"""Random chains of the operations that a processor's tensors record, beside torch's own results."""

import math
import random

import pytest
import torch
from torch.nn.functional import pad
from torchvision.transforms.v2 import functional as v2

from torchvision_npu.deferred import recorded
from torchvision_npu.deferred.recording import Recording

from .comparing import assert_identical, needs_swapping

pytestmark = needs_swapping


def factors(rng, number):
    parts = []
    while number > 1 and len(parts) < 5:
        parts.append(rng.choice([it for it in range(1, number + 1) if number % it == 0]))
        number //= parts[-1]
    return [*parts, number]


def random_operation(rng, x):
    """A function of that tensor, with nothing random left in it."""
    axis = rng.randrange(x.ndim)
    length = x.shape[axis]
    start = rng.randrange(length)
    cut = (slice(None),) * axis + (slice(start, rng.randint(start + 1, length), rng.choice([1, 1, 1, 2])),)
    order = rng.sample(range(x.ndim), x.ndim)
    shape, split = factors(rng, x.numel()), factors(rng, length)
    borders = [rng.choice([0, 0, 1, 2, 4]) for _ in range(2 * rng.randint(1, min(x.ndim, 3)))]
    counts = [rng.choice([1, 1, 2]) for _ in range(x.ndim + rng.randint(0, 1))]
    per_channel = torch.arange(1.0, length + 1).view(-1, *[1] * (x.ndim - axis - 1)) / 7
    window = rng.randint(1, length)
    size = [rng.randint(2, 14), rng.randint(2, 14)]
    dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64])
    operations = [
        lambda x: x[cut],
        lambda x: x.select(axis, start) if x.ndim > 1 else x[None],
        lambda x: x.permute(order),
        lambda x: x.reshape(shape),
        lambda x: x.unflatten(axis, split),
        lambda x: x.flatten(axis),
        lambda x: x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]),
        lambda x: x.unsqueeze(axis),
        lambda x: x.unfold(axis, window, window),
        lambda x: x.contiguous(),
        lambda x: x.clone(),
        lambda x: x.to(dtype),
        lambda x: x * (1 / 255),
        lambda x: 3 - x,
        lambda x: x.float().clone().sub_(0.3).div_(0.7),
        lambda x: (x - per_channel) / per_channel if length <= 4 else x / 3,
        lambda x: x.repeat(counts),
        lambda x: pad(x, borders, value=7),
        lambda x: torch.cat([x, x[cut]], axis),
        lambda x: torch.stack([x, x.contiguous()], axis - x.ndim),
        lambda x: torch.stack(x.unbind(axis)[::-1]) if x.ndim > 1 else x,
    ]
    if x.ndim in (3, 4) and x.dtype is torch.uint8 and x.shape[-3] in (1, 3) and x.shape[-1] > 1:
        operations += [lambda x: v2.resize(x, size, antialias=True)] * 6
    return rng.choice(operations)


def random_pixels(rng):
    shape = [
        *[rng.randint(1, 3)] * rng.randint(0, 1),
        rng.choice([1, 3, 3]),
        *rng.choices([4, 6, 9, 12, 40], k=2),
    ]
    pixels = torch.frombuffer(bytearray(rng.randbytes(math.prod(shape))), dtype=torch.uint8).view(shape)
    if rng.random() < 0.5:
        pixels = pixels.movedim(-3, -1).contiguous().movedim(-1, -3)
    return pixels.float() if rng.random() < 0.15 else pixels


@pytest.fixture
def any_size(monkeypatch, npu):
    monkeypatch.setattr(recorded, "LEAST_VALUES", 1)


def run_chain(seed):
    """Whether it ran in one pass."""
    rng = random.Random(seed)
    expected = [pixels := random_pixels(rng)]
    with Recording(lambda size: None) as recording:
        actual = [recorded.borrowed(recording, pixels)]
        while len(actual) < 9 and expected[-1].numel() < 200_000 and expected[-1].ndim < 9:
            operation = random_operation(rng, expected[-1])
            expected.append(operation(expected[-1]))
            actual.append(operation(actual[-1]))
            assert actual[-1].stride() == expected[-1].stride()
    assert_identical(actual, expected)
    return not (recording.was_interrupted or recording.reason)


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_chains_equal_torchs(any_size, first):
    assert sum(run_chain(seed) for seed in range(first, first + 200)) > 120


def test_views_share_memory_and_copies_do_not(any_size):
    def job(x):
        floats = x.float()
        row, copy = floats[:, 1], floats.clone()
        floats.div_(255)
        row.zero_()
        return floats, row, copy

    pixels = random_pixels(random.Random(1))
    with Recording(lambda size: None) as recording:
        actual = job(recorded.borrowed(recording, pixels))
    assert_identical(actual, job(pixels))
    assert actual[0].untyped_storage().data_ptr() == actual[1].untyped_storage().data_ptr()


def test_a_copy_keeps_its_values_when_the_given_tensor_is_then_changed(any_size):
    pixels = torch.full((3, 8, 8), 9, dtype=torch.uint8)
    with Recording(lambda size: None) as recording:
        given = recorded.borrowed(recording, pixels)
        copy = given.float()
        given.add_(1)
        assert type(copy) is recorded.RecordedTensor  # so it has yet to read them
    assert copy.eq(9).all() and pixels.eq(10).all()


@pytest.mark.parametrize("odd", [0.5, -1.0, 256.0, -0.0, math.nan, math.inf, 1e-30, 2.0**23 + 256])
def test_floats_that_are_not_whole_levels_are_left_to_torch(any_size, odd):
    pixels = torch.arange(3 * 50 * 50.0).view(3, 50, 50) % 256
    pixels[2, 49, 47] = odd
    with Recording(lambda size: None) as recording:
        actual = recorded.borrowed(recording, pixels) / 255
    assert_identical(actual, pixels / 255)
    assert recording.reason == "div: the floats are not whole levels"
