"""Functionals on CPU tensors, and torchvision's decoders: stock's values, strides, types and errors."""

# ruff: noqa: B023

import random
import warnings

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import DOG, encode, noise, stock
from torchvision import io, tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

import torchvision_npu
from torchvision_npu import settings
from torchvision_npu.engines.host import selfcheck
from torchvision_npu.engines.host.tensor import decoder as tensor_decoder
from torchvision_npu.engines.host.tensor import kernels as tensor_kernels
from torchvision_npu.engines.host.tensor import roundings

pytestmark = [pytest.mark.usefixtures("npu"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
MODES = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST


@pytest.fixture(autouse=True)
def any_size_wins(monkeypatch):
    monkeypatch.setattr(tensor_kernels, "_LEAST_VALUES", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def outcome(job):
    try:
        result = job()
    except Exception as error:
        return type(error), str(error)
    return type(result), result.dtype, result.shape, result.stride(), result.contiguous().numpy().tobytes()


def runs_on_host(job, operation, case=None):
    """Asserts that the outcome is stock's."""
    with settings.using("PIL"):
        expected = outcome(job)
    with torchvision_npu.profile() as profile:
        is_same = outcome(job) == expected
    assert is_same, (case, expected[:4], outcome(job)[:4])
    return profile.calls(operation, "host") > 0


def random_tensor(rng, dtype=torch.uint8, channels=(1, 3, 3, 3), longest=130):
    """In one of the layouts that pipelines make."""
    count, channel_count = rng.choice((0, 0, 1, 3)), rng.choice(channels)
    height, width = rng.randint(4, longest), rng.randint(4, longest)
    shape = max(count, 1), height, width, channel_count
    data = bytearray(rng.randbytes(shape[0] * height * width * channel_count))
    tensor = torch.frombuffer(data, dtype=torch.uint8).to(dtype).view(shape).permute(0, 3, 1, 2)
    if rng.random() < 0.5 or channel_count not in (1, 3):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if count < 2 and (count == 0 or rng.random() < 0.5):
        tensor = tensor[0][None] if count else tensor[0]
    if dtype == torch.uint8:
        tensor = tensor[..., rng.choice((0, 0, 2)) :, rng.choice((0, 0, 2)) :]
    return tensor


def as_any_class(rng, tensor):
    return rng.choice(
        (tensor, tv_tensors.Image(tensor), tv_tensors.Video(tensor) if tensor.ndim > 3 else tensor)
    )


def random_size(rng, tensor):
    size = [rng.choice((rng.randint(2, 12), rng.randint(2, 150), side)) for side in tensor.shape[-2:]]
    return size if size != list(tensor.shape[-2:]) else [size[0] + 1, size[1]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("api", [v1, v2])
def test_resize(api, mode):
    rng = random.Random(0)
    for _ in range(250):
        tensor = as_any_class(rng, random_tensor(rng))
        size = random_size(rng, tensor)
        case = tensor.shape, tensor.stride(), size
        assert runs_on_host(lambda: api.resize(tensor, size, mode, antialias=True), "resize", case), case


def test_resized_crop():
    rng = random.Random(0)
    for _ in range(200):
        tensor, api, mode = as_any_class(rng, random_tensor(rng)), rng.choice((v1, v2)), rng.choice(MODES)
        height, width = (rng.randint(2, side) for side in tensor.shape[-2:])
        box = (
            rng.randint(0, tensor.shape[-2] - height),
            rng.randint(0, tensor.shape[-1] - width),
            height,
            width,
        )
        assert runs_on_host(lambda: api.resized_crop(tensor, *box, [151, 33], mode, antialias=True), "resize")


def test_masks():
    rng = random.Random(0)
    for _ in range(200):
        planes = random_tensor(rng, channels=(1, 1, 2, 3, 7))
        mask, mode = tv_tensors.Mask(planes[0] if rng.random() < 0.3 else planes), rng.choice(MODES)
        size, box = random_size(rng, mask), (0, 0, 2, mask.shape[-1])
        is_plain = mask.stride(-1) == 1 or mask.ndim == planes.ndim
        assert runs_on_host(lambda: v2.resize(mask, size, mode), "resize") >= is_plain
        assert runs_on_host(lambda: v2.resized_crop(mask, *box, [9, 5], mode), "resize") >= is_plain


def test_conversion():
    rng = random.Random(0)
    for _ in range(300):
        tensor, scale = as_any_class(rng, random_tensor(rng, longest=40)), rng.random() < 0.7
        case = tensor.shape, tensor.stride()
        # torch keeps a stride that no step is taken along, even one that tells of a crop.
        is_plain = 1 not in tensor.shape or tensor.storage_offset() == 0
        assert runs_on_host(lambda: v2.to_dtype(tensor, torch.float32, scale), "to_dtype", case) >= is_plain
        assert runs_on_host(lambda: v1.convert_image_dtype(tensor), "to_dtype", case) >= is_plain


ADJUSTMENTS = "adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue"


@pytest.mark.parametrize("name", ADJUSTMENTS)
def test_colour(name):
    rng = random.Random(0)
    for _ in range(80):
        tensor = as_any_class(rng, random_tensor(rng, channels=(3,), longest=rng.choice((20, 20, 400))))
        factor = rng.choice((0.0, 0.5, rng.random() / 2, rng.random() / 2))
        factor *= rng.choice((-1, 1) if name == "adjust_hue" else (1, 2, 4))
        case = tensor.shape, tensor.stride(), factor
        assert runs_on_host(lambda: getattr(v2, name)(tensor, factor), name, case), case


@pytest.mark.parametrize("name", ADJUSTMENTS)
def test_colour_on_grays_and_ties_and_with_odd_arguments(name):
    levels = torch.tensor([*range(0, 256, 5), 1, 2, 254], dtype=torch.uint8)
    tensor = torch.cartesian_prod(levels, levels, levels).view(len(levels), -1, 3).permute(2, 0, 1)
    for factor in 1 / 3, 1 / 6, 1e-9, -1e-9, -1 / 3, 2, -1.0, 1e30, float("nan"):
        is_ours = runs_on_host(lambda: getattr(v2, name)(tensor, factor), name, factor)
        assert is_ours or not 0 < factor < 0.5
    assert not runs_on_host(lambda: getattr(v1, name)(tensor, 0.3), name)
    assert not runs_on_host(lambda: getattr(v2, name)(tensor[:2], 0.3), name)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", ADJUSTMENTS)
def test_colour_follows_the_default_dtype(name, dtype):
    tensor = v1.pil_to_tensor(noise(90, 70))
    assert runs_on_host(lambda: getattr(v2, name)(tensor, 0.35), name)
    torch.set_default_dtype(dtype)
    try:
        assert not runs_on_host(lambda: getattr(v2, name)(tensor, 0.35), name)
    finally:
        torch.set_default_dtype(torch.float32)


def test_pad():
    rng = random.Random(0)
    for _ in range(200):
        tensor, sides = (
            as_any_class(rng, random_tensor(rng, longest=30)),
            [rng.randrange(5) for _ in range(4)],
        )
        fill = rng.choice((None, 7, 7.0, [9], [1, 2, 3], 7.5, 256, -1))
        is_ours = runs_on_host(lambda: v2.pad(tensor, sides, fill), "pad", (tensor.stride(), sides, fill))
        assert is_ours == (tensor.stride(-1) == 3 and any(sides) and fill not in (7.5, 256, -1))


def test_normalize():
    rng = random.Random(0)
    for _ in range(300):
        tensor, api = random_tensor(rng, torch.float32, (1, 2, 3, 3, 6), 40), rng.choice((v1, v2))
        mean, std = ([rng.uniform(0.1, 99) for _ in range(tensor.shape[-3])] for _ in range(2))
        assert runs_on_host(lambda: api.normalize(tensor, mean, std), "normalize", tensor.stride())
        assert runs_on_host(lambda: api.normalize(tensor.clone(), mean, std, True), "normalize")


@pytest.mark.parametrize("api", [v1, v2])
@pytest.mark.parametrize("mean", [[[[0.1]], [[0.2]], [[0.3]]], ([0.1], [0.2], [0.3]), [[0.1, 0.2]], [{}]])
def test_nested_statistics_get_stocks_result_or_error(api, mean):
    compose = torchvision.transforms.Compose([v1.to_tensor, torchvision.transforms.Normalize(mean, [0.5])])
    assert not runs_on_host(lambda: api.normalize(torch.ones(3, 9, 9), mean, [0.5]), "normalize")
    compose.transforms[0] = torchvision.transforms.ToTensor()
    assert not runs_on_host(lambda: compose(noise(9, 9)), "normalize")


LEADING_AXES = {
    "a batch of clips": lambda clips: clips,
    "one clip": lambda clips: clips[0][None],
    "one frame each": lambda clips: clips[:, 0][:, None],
    "one frame": lambda clips: clips[0, 0][None, None],
    "some frames": lambda clips: clips[:, 1:3],
    "every other frame": lambda clips: clips[:, ::2],
    "a crop": lambda clips: clips[..., 2:, 1:],
    "six axes": lambda clips: clips.unflatten(1, (2, 2)),
}


@pytest.mark.parametrize("view", LEADING_AXES.values(), ids=LEADING_AXES)
@pytest.mark.parametrize("is_planar", [True, False])
def test_any_leading_axes(view, is_planar):
    clips = torch.from_numpy(np.array(noise(21, 3 * 4 * 18))).view(3, 4, 18, 21, 3).permute(0, 1, 4, 2, 3)
    clips = clips.contiguous() if is_planar else clips
    pixels, values = view(clips), view(clips / 255)
    for mode in MODES:
        assert runs_on_host(lambda: v2.resize(pixels, [9, 31], mode, antialias=True), "resize")
    assert not runs_on_host(lambda: v1.resize(pixels, [9, 31], antialias=True), "resize")  # it raises
    assert runs_on_host(lambda: v2.to_dtype(pixels, scale=True), "to_dtype")
    for api in v1, v2:
        assert runs_on_host(lambda: api.normalize(values, [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]), "normalize")
    for name in ADJUSTMENTS:
        assert runs_on_host(lambda: getattr(v2, name)(pixels, 0.3), name)


ODD_TENSORS = {
    "one row": lambda x: x[:, :1],
    "transposed": lambda x: x.transpose(1, 2),
    "every other column": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand(3, -1, -1),
    "expanded batch": lambda x: x.expand(2, -1, -1, -1),
    "empty": lambda x: x[:, :0],
    "two axes": lambda x: x[0],
    "int16": lambda x: x.short(),
    "bool": lambda x: x.bool(),
}


@pytest.mark.parametrize("odd", ODD_TENSORS.values(), ids=ODD_TENSORS)
def test_odd_tensors_go_to_stock(odd):
    tensor = odd(v1.pil_to_tensor(noise(30, 20)).contiguous())
    for api in v1, v2:
        assert not runs_on_host(lambda: api.resize(tensor, [9, 8], antialias=True), "resize")
        assert not runs_on_host(lambda: api.convert_image_dtype(tensor), "to_dtype")
    assert not runs_on_host(lambda: v2.resize(tv_tensors.Mask(tensor.mT), [0, 8]), "resize")


@pytest.mark.parametrize(
    "options",
    [
        {"size": [0, 5]},
        {"size": [-1]},
        {"size": [1, 5]},
        {"size": [4.0, 5.0]},
        {"size": [1, 2, 3]},
        {"size": [20, 30]},
        {"size": [9], "max_size": 4},
        {"size": [9, 9], "max_size": 40},
        {"size": [9, 9], "antialias": False},
        {"size": [9, 9], "interpolation": "cubic"},
        {"size": [9, 9], "interpolation": InterpolationMode.BOX},
        {"size": [9, 9], "interpolation": InterpolationMode.NEAREST_EXACT},
    ],
    ids=str,
)
def test_odd_arguments_get_stocks_result_or_error(options):
    tensor, options = v1.pil_to_tensor(noise(30, 20)), {"antialias": True, **options}
    for api in v1, v2:
        assert not runs_on_host(lambda: api.resize(tensor, **options), "resize")
    runs_on_host(lambda: v2.resize(tv_tensors.Mask(tensor), **options), "resize")
    runs_on_host(lambda: v2.resize(tensor, [9, 9], "bicubic", antialias=True), "resize")


@pytest.fixture
def unchecked():
    caches = (
        tensor_kernels._plan,
        tensor_kernels._plan_for,
        roundings.of_resize,
        tensor_decoder._agreeing_kinds,
    )
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_the_self_check_draws_no_random_number(unchecked):
    tensor, state = v1.pil_to_tensor(noise(30, 20)), (torch.get_rng_state().tolist(), random.getstate())
    assert runs_on_host(lambda: v1.resize(tensor, [9, 8], antialias=True), "resize")
    assert (torch.get_rng_state().tolist(), random.getstate()) == state


def test_a_torch_that_differs_in_the_last_bit_keeps_its_resize(unchecked, monkeypatch):
    tensor, interpolate = v1.pil_to_tensor(noise(30, 20)), torch.nn.functional.interpolate
    monkeypatch.setattr(
        torch.nn.functional,
        "interpolate",
        lambda *args, **kwargs: interpolate(*args, **kwargs) * (1 + 2**-23),
    )
    assert not runs_on_host(lambda: v1.resize(tensor, [9, 8], antialias=True), "resize")


def test_tiny_tensors_go_straight_to_torch(monkeypatch):
    monkeypatch.undo()
    for side in 32, 96:
        image = v1.pil_to_tensor(noise(side, side))
        with torchvision_npu.profile() as profile:
            v2.to_dtype(v2.resize(image[None].clone(), [side, side + 1], antialias=True))
        assert {row.engine for row in profile.rows} == ({"host"} if side > 32 else set())


@pytest.mark.parametrize(
    "name, shape, is_planar, is_ours",
    [
        ("adjust_brightness", (1, 80, 80), False, False),
        ("adjust_brightness", (16, 32, 32), False, True),
        ("adjust_brightness", (1, 224, 224), True, False),
        ("adjust_brightness", (8, 224, 224), True, True),
        ("adjust_contrast", (512, 32, 32), False, False),
        ("adjust_contrast", (2, 112, 112), False, True),
        ("adjust_contrast", (1, 224, 224), True, False),
        ("adjust_contrast", (1, 600, 600), True, True),
    ],
)
def test_torch_keeps_the_recolouring_that_it_does_sooner(monkeypatch, name, shape, is_planar, is_ours):
    monkeypatch.undo()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    count, height, width = shape
    batch = torch.from_numpy(np.array(noise(width, count * height))).view(*shape, 3).permute(0, 3, 1, 2)
    batch = batch.contiguous() if is_planar else batch
    assert runs_on_host(lambda: getattr(v2, name)(batch, 1.3), name) == is_ours


@pytest.mark.parametrize("threads, side, is_ours", [(1, 224, False), (1, 300, True), (2, 300, False)])
def test_torch_keeps_the_conversions_that_it_does_sooner(monkeypatch, threads, side, is_ours):
    monkeypatch.undo()
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensor = v1.pil_to_tensor(noise(side, side))
    assert runs_on_host(lambda: v1.convert_image_dtype(tensor), "to_dtype") == is_ours
    with torchvision_npu.profile() as profile:
        v1.convert_image_dtype(tensor)
    assert [row.engine for row in profile.rows] == ["host"] * is_ours  # declining would take time too


def test_many_threads_keep_large_tensors(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    for side, is_ours in (64, True), (700, False):
        tensor = v1.pil_to_tensor(noise(side, side))
        assert runs_on_host(lambda: v2.adjust_hue(tensor, 0.1), "adjust_hue") == is_ours


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


@pytest.mark.parametrize("mode", ["UNCHANGED", "GRAY", "RGB"])
def test_decoders(mode, tmp_path):
    rng, mode, path = random.Random(0), io.ImageReadMode[mode], tmp_path / "picture.png"

    def routes(data):
        path.write_bytes(data + b"trailer")
        jobs = lambda: io.decode_image(as_tensor(data), mode), lambda: io.decode_jpeg(as_tensor(data), mode)
        return {runs_on_host(job, "decode") for job in (*jobs, lambda: io.read_image(str(path), mode))}

    for kind in 5 * [0, 1, 2, "gray"]:
        image = noise(rng.randint(90, 130), rng.randint(90, 130), rng.randrange(99))
        image, subsampling = (image.convert("L"), 0) if kind == "gray" else (image, kind)
        taken = routes(encode(image, quality=95, subsampling=subsampling))
        assert taken == {True} or torchvision.__version__.startswith("0.16.")  # IJG's libjpeg differs
    # Older builds of libjpeg-turbo round 4:4:0 otherwise, and then keep such files.
    assert len(routes(selfcheck.as_440(encode(noise(96, 96), quality=95, subsampling=1)))) == 1


def test_other_and_damaged_files_get_stocks_result_or_error():
    image, rng, exif = noise(120, 90), random.Random(0), Image.Exif()
    exif[0x0112], data = 6, encode(image, quality=95)
    others = encode(image, "WEBP", lossless=True), encode(image.convert("CMYK"))
    for file in *others, data[:-2], data[:7000], bytes(9000):
        for decode in io.decode_image, io.decode_jpeg:
            assert not runs_on_host(lambda: decode(as_tensor(file)), "decode")
    turned = as_tensor(encode(image, quality=95, exif=exif))
    assert not runs_on_host(lambda: io.decode_jpeg(turned, apply_exif_orientation=True), "decode")
    assert not runs_on_host(lambda: io.decode_jpeg(turned, io.ImageReadMode.RGB_ALPHA), "decode")
    assert not runs_on_host(lambda: io.decode_jpeg(turned.repeat_interleave(2)[::2].short()), "decode")
    for _ in range(300):
        damaged, at = bytearray(data), rng.randrange(700, len(data))
        damaged[at : at + rng.choice((1, 1, 30))] = rng.choice((rng.randbytes(1), b"\xff"))
        runs_on_host(lambda: io.decode_image(as_tensor(damaged)), "decode")


def test_decoders_keep_their_warnings_and_can_be_scripted():
    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            io.read_image(str(DOG))
        return [(warning.category, str(warning.message), warning.filename) for warning in caught]

    def decode(data):
        return torch.ops.image.decode_image(data, 3)

    with stock():
        expected, pixels = job(), io.read_image(str(DOG))
    assert job() == expected
    assert torch.equal(torch.jit.script(decode)(io.read_file(str(DOG))), pixels)


def test_a_decoded_buffer_can_be_resized_for_the_next_file():
    buffer = torch.empty(0, dtype=torch.uint8)
    for side in 90, 130:
        file = as_tensor(encode(noise(side, side).convert("L"), quality=95))
        buffer.resize_(len(file)).copy_(file)
        is_ours = runs_on_host(lambda: io.decode_image(buffer), "decode")
        assert is_ours or torchvision.__version__.startswith("0.16.")


@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_v1_gives_an_image_stocks_type(return_type):
    image = tv_tensors.Image(v1.pil_to_tensor(noise(250, 200)))
    with tv_tensors.set_return_type(return_type):
        resized = runs_on_host(lambda: v1.resize(image, [40, 30], antialias=True), "resize")
        normalized = runs_on_host(lambda: v1.normalize(image / 255, 0.4, 0.2), "normalize")
    assert normalized == (return_type == "Tensor") and resized <= normalized


def test_arguments_that_only_stock_refuses():
    pixels = v1.pil_to_tensor(noise(90, 70))
    values, means = pixels / 255, np.array([0.1, 0.2, 0.3])
    assert runs_on_host(lambda: v1.normalize(values, means, [1.0]), "normalize")
    for odd in means[::-1], means.astype(object), means.astype(">f8"):
        assert not runs_on_host(lambda: v1.normalize(values, odd, [1.0]), "normalize")
    assert not runs_on_host(lambda: v2.pad(pixels, True), "pad")
