"""A `Compose` of stock's classes is one call, and whatever a script does to its parts still counts."""

import contextlib
import inspect
import io
import random
import sys
import warnings
from dataclasses import dataclass
from functools import partial, wraps
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torchvision
from PIL import Image, ImageEnhance
from support import DATA, LEAVES_IMAGE, compare, encode, noise, stock
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F

import torchvision_npu
from torchvision_npu.native import core
from torchvision_npu.originals import WRAPPED

FILE = encode(noise(90, 70), comment=b"kept")


def opened(data=FILE):
    return Image.open(io.BytesIO(data)).convert("RGB")


def outcome(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "'mode' parameter")  # Pillow 11.3's, inside stock's `adjust_hue`
        try:
            result = job()
        except Exception as error:
            result = type(error).__name__
    return result, [each.category.__name__ for each in caught]


def calls_module(job):
    """Whether the job goes through `torch.nn.Module.__call__`, as each transform does alone."""
    seen = []
    sys.setprofile(lambda frame, event, argument: seen.append(frame.f_code.co_name))
    try:
        job()
    finally:
        sys.setprofile(None)
    return "_call_impl" in seen


def any_transform(rng):
    side = lambda: rng.choice([rng.randint(1, 60)] * 30 + [0, -1, 100, 2.5, True])  # noqa: E731
    size = rng.choice([side(), (side(), side()), [side(), side()], [side()]])
    mode = rng.choice([*InterpolationMode, *[InterpolationMode.BICUBIC] * 6, 2])
    antialias, fill = rng.choice([True] * 6 + [False, None]), rng.choice([0, 0, 7, (1, 2, 3), 300, 1.5])
    padding = rng.choice([None, 3, (1, 2), [1, 2, 3, 4], -1]), rng.random() < 0.5, fill
    return rng.choice(
        [
            lambda: T.RandomResizedCrop(size, interpolation=mode, antialias=antialias),
            lambda: T.Resize(size, mode, rng.choice([None, None, 50]), antialias),
            lambda: T.RandomCrop(size, *padding, rng.choice(["constant", "constant", "edge", "reflect"])),
            lambda: T.CenterCrop(size),
            lambda: T.ColorJitter(*(rng.choice([0, 0.3]) for _ in range(4))),
            T.RandomHorizontalFlip,
            T.RandomVerticalFlip,
            lambda: T.RandomInvert(),
        ]
    )()


@pytest.mark.parametrize(
    ("make_image", "more_reasons"),
    [(opened, []), (partial(noise, 40, 30), ["unusual arguments"]), (partial(noise, 200, 150), [])],
)
def test_any_list_of_stocks_classes_with_any_arguments(make_image, more_reasons):
    endings = (
        [],
        [T.ToTensor()],
        [T.PILToTensor()],
        [T.ToTensor(), T.Normalize(0.4, 0.2, True), T.CenterCrop(9)],
    )
    endings += (
        [T.PILToTensor(), T.Normalize(0, 1)],
        [T.ToTensor(), T.Normalize([1, 2], 1)],
        [T.ToTensor()] * 2,
    )

    def job():
        rng, results = random.Random(0), []
        for _ in range(300):
            image = make_image()

            def run(image=image):
                chosen = [any_transform(rng) for _ in range(rng.randint(0, 3))]
                result = T.Compose([*chosen, *rng.choice(endings)])(image)
                return result, result is image

            results.append(outcome(run))
        return results

    declines = [LEAVES_IMAGE, "the image is empty or too long", *more_reasons]
    declines += "negative padding", "a fill that is not whole levels"
    compare(job, ["crop", "resize", "pad", "adjust_hue", "to_tensor", "normalize"], declines=declines)


def crop_and_flip():
    return T.Compose([T.RandomResizedCrop(20, antialias=True), T.RandomHorizontalFlip(1), T.ToTensor()])


def test_it_is_one_call_only_under_the_backend(npu):
    assert not calls_module(lambda: crop_and_flip()(opened()))
    torchvision.set_image_backend("PIL")
    assert calls_module(lambda: crop_and_flip()(opened()))


def upside_down(image):
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


def on_images(module, inputs, output):
    return upside_down(output) if isinstance(module, T.RandomResizedCrop) else None


@dataclass
class Always:
    value: float

    def __call__(self, *size):
        return torch.full(size, self.value)


EDITS = {
    "hook": lambda steps: steps[0].register_forward_hook(on_images),
    "pre-hook": lambda steps: steps[1].register_forward_pre_hook(lambda _, given: upside_down(*given)),
    "global hook": lambda steps: torch.nn.modules.module.register_module_forward_hook(on_images),
    "own forward": lambda steps: mock.patch.object(steps[1], "forward", upside_down),
    "own get_params": lambda steps: mock.patch.object(steps[0], "get_params", lambda *_: (1, 2, 9, 9)),
    "class's forward": lambda steps: mock.patch.object(T.RandomHorizontalFlip, "forward", lambda _, x: x),
    "class's call": lambda steps: mock.patch.object(T.ToTensor, "__call__", lambda _, x: x),
    "attribute": lambda steps: mock.patch.object(steps[1], "p", 0),
    "functional": lambda steps: mock.patch.object(F, "hflip", upside_down),
    "torch.rand": lambda steps: mock.patch("torch.rand", return_value=torch.ones(1)),
    "torch's other function": lambda steps: mock.patch("torch.rand", torch.ones),
    "a partial": lambda steps: mock.patch("torch.rand", partial(torch.ones, dtype=torch.float32)),
    "an unhashable callable": lambda steps: mock.patch("torch.rand", Always(2.0)),
    "a tensor's method": lambda steps: mock.patch.object(
        torch.Tensor, "uniform_", lambda x, *_: x.fill_(0.2) + 0
    ),
    "another functional": lambda steps: mock.patch.object(F, "hflip", F.vflip),
    "another kernel": lambda steps: mock.patch.object(F.F_pil, "hflip", F.F_pil.vflip),
    "another module": lambda steps: mock.patch.object(
        T.transforms, "F", SimpleNamespace(**{**vars(F), "hflip": F.vflip})
    ),
    "class's _call_impl": lambda steps: mock.patch.object(
        T.RandomHorizontalFlip, "_call_impl", lambda _, x: x
    ),
    "another's forward": lambda steps: mock.patch.object(
        steps[1], "forward", T.RandomHorizontalFlip(0).forward
    ),
    "list": lambda steps: steps.insert(1, upside_down) or contextlib.nullcontext(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_later_edit_counts(edit):
    def job():
        transform = crop_and_flip()
        state, before = torch.get_rng_state(), transform(opened())
        torch.set_rng_state(state)
        with EDITS[edit](transform.transforms):
            after = transform(opened())
        assert not (torch.is_tensor(after) and torch.equal(before, after))
        return after

    compare(job, ["decode", "resize"])
    assert not calls_module(lambda: crop_and_flip()(opened())), "it is one call again once the edit is gone"


EARLY_EDITS = {
    "torch.rand": (torch, "rand", torch.ones),
    "the same name in another module": (F, "resize", v2.functional.resize),
    "functional": (F, "hflip", F.vflip),
    "kernel": (F.F_pil, "hflip", inspect.unwrap(F.F_pil.vflip)),
    "forward": (T.RandomHorizontalFlip, "forward", T.RandomVerticalFlip.forward),
    "Module's call": (torch.nn.Module, "__call__", lambda self, x: upside_down(self._call_impl(x))),
    "class": (T.transforms, "RandomHorizontalFlip", partial(T.RandomHorizontalFlip, 0)),
}


@pytest.mark.parametrize("edit", EARLY_EDITS)
def test_an_edit_from_before_the_patches_counts(edit):
    transform = crop_and_flip()
    torchvision_npu.unpatch()
    with mock.patch.object(*EARLY_EDITS[edit]):
        try:
            compare(lambda: transform(opened()), ["decode"])
            assert calls_module(lambda: transform(opened()))
        finally:
            torchvision_npu.unpatch()


@pytest.mark.parametrize("owner", [T.RandomResizedCrop, torch.nn.Module], ids=["class", "base"])
def test_an_attribute_that_only_the_class_has_is_read(owner, monkeypatch):
    transform = crop_and_flip()
    del transform.transforms[0].scale
    for scale in (0.1, 0.2), (0.8, 0.9):
        monkeypatch.setattr(owner, "scale", scale, raising=False)
        compare(lambda: transform(opened()), ["resize"])
        assert not calls_module(lambda: transform(opened()))


@pytest.mark.parametrize(("index", "name", "value"), [(0, "size", (7, 9)), (1, "p", 0)])
def test_a_property_added_to_the_class_wins_and_is_given_the_transform(index, name, value):
    def job():
        transform, readers = crop_and_flip(), []
        edited = transform.transforms[index]
        transform(opened())
        with mock.patch.object(
            type(edited), name, property(lambda it: readers.append(it) or value), create=True
        ):
            result = transform(opened())
            assert readers == [edited]
            assert calls_module(lambda: transform(opened())) == (torchvision.get_image_backend() == "PIL")
        return result

    compare(job, ["resize"])


def test_a_missing_attribute_raises_stocks_error():
    def job():
        transform = crop_and_flip()
        del transform.transforms[0].ratio
        with pytest.raises(AttributeError) as caught:
            transform(opened())
        return str(caught.value)

    compare(job)


def test_a_transform_that_replaces_a_function_affects_the_next_one():
    def job():
        with contextlib.ExitStack() as stack:

            def replacing(image):
                stack.enter_context(mock.patch.object(F, "hflip", F.vflip))
                return image

            return T.Compose([T.CenterCrop(20), replacing, T.RandomHorizontalFlip(1)])(opened())

    compare(job, ["crop", "vflip"])


def test_a_crop_past_the_pixel_limit_warns(monkeypatch):
    def job():
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
        image = opened()
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
        result = outcome(lambda: T.Compose([T.CenterCrop(50), T.Resize(9, antialias=True)])(image))
        assert result[1] == ["DecompressionBombWarning"]
        return result

    compare(job, ["resize"])


def test_a_scripts_own_resize_is_called(monkeypatch):
    monkeypatch.setattr(F, "resize", lambda image, size, *args, **kwargs: image.resize((3, 5)))
    compare(lambda: crop_and_flip()(opened()), ["resize"])


@pytest.mark.parametrize("api", [T, v2])
@pytest.mark.parametrize("is_first", [False, True], ids=["after ours", "before ours"])
@pytest.mark.parametrize("name", ["crop", "resize", "transpose"])
def test_a_scripts_wrapper_on_pillow_is_called(api, name, is_first):
    transform = api.Compose([api.RandomResizedCrop(20, antialias=True), api.RandomHorizontalFlip(1)])
    compare(
        lambda: transform(opened()), ["hflip"]
    )  # the self-check must not be the first to meet the wrapper

    def job():
        patches_after = is_first and torchvision.get_image_backend() == "npu"
        if patches_after:
            torchvision_npu.unpatch()
        method = getattr(Image.Image, name)

        @wraps(method)
        def darkening(*args, **kwargs):
            return method(*args, **kwargs).point(lambda level: level // 2)

        with mock.patch.object(Image.Image, name, darkening):
            if not patches_after:
                return transform(opened())
            torchvision_npu.patch()
            torchvision.set_image_backend("npu")
            result = transform(opened())
            torchvision_npu.unpatch()
        torchvision_npu.patch()
        return result

    compare(job, ["decode", "resize"])


def test_a_scripts_choice_of_filter_is_used(monkeypatch):
    monkeypatch.setitem(F.pil_modes_mapping, InterpolationMode.BILINEAR, Image.Resampling.HAMMING)
    for api in T, v2:
        compare(
            lambda api=api: api.Compose([api.RandomResizedCrop(20, antialias=True)])(opened()), ["resize"]
        )


def test_files_that_differ_only_in_where_their_icc_profile_stands():
    segment = b"\xff\xe2\0\x14ICC_PROFILE\0\1\1abcd"
    for marker in b"\xff\xc0", b"\xff\xc4":
        data = FILE.replace(marker, segment + marker, 1)
        assert torchvision_npu.open_image(data).info == Image.open(io.BytesIO(data)).info


@pytest.mark.parametrize("side", [8, 256])
def test_tracing_a_uint8_tensor_gives_stocks_warnings(side):
    pixels = F.pil_to_tensor(noise(side, side))
    for transform in (
        lambda x: F.convert_image_dtype(x),
        lambda x: F.resize(x, [5, 5], antialias=True),
        lambda x: v2.functional.to_dtype(x, torch.float32, True),
        lambda x: v2.functional.pad(x, [2]),
        lambda x: v2.functional.adjust_brightness(x, 1.2),
    ):
        compare(partial(outcome, lambda transform=transform: torch.jit.trace(transform, pixels)(pixels)))


class Files:
    def __init__(self, files, transform):
        self.files, self.transform = files, transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(opened(self.files[index]))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_of_any_samples_takes_one_call_to_the_core(threads, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    counts, run = [], core.run
    monkeypatch.setattr(core, "run", lambda *given: counts.append(len(given[0])) or run(*given))
    files = [encode(noise(60 + seed, 50, seed), subsampling=seed % 3) for seed in range(30)]
    files += [encode(noise(60, 50).convert("L")), encode(noise(60, 50), "PNG"), FILE[:700] + FILE[-2:]]
    transform = T.Compose(
        [
            T.RandomResizedCrop(24, (0.5, 1), antialias=True),
            T.RandomHorizontalFlip(),
            T.RandomVerticalFlip(),
            T.RandomApply([lambda image: image.transpose(Image.Transpose.ROTATE_90)], 0.2),
            T.RandomInvert(0.2),
            T.ToTensor(),
            T.RandomApply([T.Normalize(0.4, 0.2)]),
            T.RandomErasing(),
        ]
    )
    profile = compare(
        lambda: list(DataLoader(Files(files, transform), len(files))),
        ["decode", "vflip", "normalize", "erase"],
        declines={"decode": "the JPEG's data is damaged"},
    )
    assert 33 in counts
    assert (profile.calls("decode", "host"), profile.calls("resize", "host")) == (32, 33), str(profile)
    assert profile.calls("to_tensor", "host") == 33


@pytest.mark.parametrize(
    ("owner", "name", "wrap"),
    [
        (
            ImageEnhance.Brightness,
            "enhance",
            lambda original: lambda self, factor: original(self, factor / 2),
        ),
        (Image, "new", lambda original: lambda mode, size, color=0: original(mode, size, "white")),
        (
            Image.Image,
            "paste",
            lambda original: lambda self, im, *rest: original(self, im.rotate(180), *rest),
        ),
    ],
)
def test_a_wrapper_on_what_pillows_helpers_call_gets_the_picture(npu, owner, name, wrap):
    def job():
        return T.Compose([T.Pad(2), T.ColorJitter((0.5, 0.5))])(opened())

    plain = job().tobytes()
    with mock.patch.object(owner, name, wrap(getattr(owner, name))):
        with stock():
            expected = job().tobytes()
        with torchvision_npu.profile() as profile:
            assert job().tobytes() == expected != plain
    assert WRAPPED in {row.reason for row in profile.rows} and job().tobytes() == plain


@pytest.mark.parametrize("step", [T.RandomErasing(1), T.ConvertImageDtype(torch.float64)])
def test_v1_keeps_a_samples_class_where_stock_does(step):
    steps = v2.Compose([v2.CenterCrop(40), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    dataset = partial(torchvision.datasets.ImageFolder, DATA, lambda image: step(steps(image)))
    compare(lambda: list(DataLoader(dataset(), sampler=[0], collate_fn=list)), ["decode"])
