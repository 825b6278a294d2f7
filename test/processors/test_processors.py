"""transformers' processors give stock's result in one pass. `make test-processors` runs this on 4.57 too."""

import functools
import multiprocessing
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from loader.large import block_of
from loader.libraries import require
from PIL import Image
from support import assert_declined, encode, noise, python
from torch.utils.data import DataLoader

import torchvision_npu
from torchvision_npu.engines.host import assembly
from torchvision_npu.patches import mechanics

from .comparing import IMAGES, PHOTOGRAPH, VIDEOS, assert_identical, clip, needs_swapping, outcome, photograph

pytestmark = needs_swapping

SMALL = "the picture, or a part cut from it, is small"
PROCESSORS = {
    "Qwen2VLImageProcessor": {},
    "CLIPImageProcessor": {},
    "SiglipImageProcessor": {"do_convert_rgb": True},
    "Siglip2ImageProcessor": {},
    "LlavaNextImageProcessor": {},
    "LlavaOnevisionImageProcessor": {},
    "GotOcr2ImageProcessor": {"crop_to_patches": True, "max_patches": 6},
    "ViTImageProcessor": {},
    "DetrImageProcessor": {"size": {"shortest_edge": 200, "longest_edge": 900}},
    "Qwen2VLVideoProcessor": {},
    "Qwen3VLVideoProcessor": {"do_sample_frames": False},
}


def class_of(name):
    transformers = require("transformers")
    is_renamed = "Image" in name and transformers.__version__ < "5"
    return getattr(transformers, name + "Fast" * is_renamed)


def make(name="Qwen2VLImageProcessor", **settings):
    return class_of(name)(**PROCESSORS[name] | settings)


def run_both(job):
    (expected, _), (actual, profile) = outcome(job, "stock"), outcome(job, "ours")
    assert_identical(actual, expected)
    return actual[0], profile


def in_one_pass(job, calls=1):
    result, profile = run_both(job)
    assert profile.calls("preprocess", "host") == calls and profile.calls("lay_out", "host"), (
        result,
        str(profile),
    )
    assert_declined(profile, ())
    return result, profile


def left_to_stock(job, reason):
    _, profile = run_both(job)
    assert [row.reason for row in profile.rows if row.operation == "preprocess"] == [reason], str(profile)


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_common_processors_run_in_one_pass(name):
    processor, inputs = make(name), VIDEOS if "Video" in name else IMAGES
    for kind in ("RGB", "frames", "mixed batch") if "Video" in name else ("RGB", "array", "RGB batch"):
        _, profile = in_one_pass(lambda kind=kind: processor(inputs[kind](), return_tensors="pt"))
        assert profile.calls("resize", "host"), str(profile)


@pytest.mark.parametrize("name", PROCESSORS)
def test_odd_inputs_give_stocks_results_and_errors(name):
    processor, inputs = make(name), VIDEOS if "Video" in name else IMAGES
    converts = bool(getattr(processor, "do_convert_rgb", False))
    passes = {"gray": converts, "RGBA": converts, "tiny": False, "wide": True}
    if "Video" in name:
        passes |= {"gray": require("transformers").__version__ >= "5", "RGBA": False, "floats": False}
    else:
        passes |= {"mixed batch": False}  # it has a tiny picture
    for kind, is_one_pass in passes.items():
        _, profile = run_both(lambda kind=kind: processor(inputs[kind](), return_tensors="pt"))
        assert profile.calls("preprocess", "host") == is_one_pass, (kind, str(profile))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_tensors": "pt", "disable_grouping": False},
        {"return_tensors": "pt", "do_normalize": False},
        {"return_tensors": "pt", "do_rescale": False, "do_normalize": False},
        {"return_tensors": "pt", "do_pad": True, "pad_size": {"height": 250, "width": 301}},
        {"return_tensors": "pt", "crop_size": {"height": 251, "width": 260}},  # which pads before the table
        {"return_tensors": "pt", "device": "cpu", "resample": Image.Resampling.BILINEAR},
    ],
    ids=str,
)
def test_options(options):
    processor = make("CLIPImageProcessor")
    in_one_pass(lambda: processor(IMAGES["RGB batch"](), **options))


def test_a_picture_that_was_resized_beforehand_is_decoded_once():
    processor = make(patch_size=16)
    _, profile = in_one_pass(
        lambda: processor.preprocess(photograph().resize((256, 192)), do_resize=False, return_tensors="pt")
    )
    assert profile.calls("decode", "host") == profile.calls("resize", "host") == 1


def test_paths(tmp_path):
    if require("transformers").__version__ < "5":
        pytest.skip("its processors take no paths")
    paths = [tmp_path / "照片.JPG", tmp_path / "really-png.jpg"]
    paths[0].write_bytes(PHOTOGRAPH), paths[1].write_bytes(encode(noise(150, 140), "PNG"))
    processor = make()
    _, profile = in_one_pass(lambda: processor(list(map(str, paths)), return_tensors="pt"))
    assert profile.calls("decode", "host") == 2
    paths[0].write_bytes(PHOTOGRAPH[:20]), paths[1].write_text("no picture")
    (error, _), _ = run_both(lambda: processor(list(map(str, paths))))
    assert error in ("RuntimeError", "ValueError")
    run_both(lambda: processor.fetch_images(image_url_or_urls=[photograph().tobytes()]))


@pytest.mark.parametrize("frames", [3, 4])
def test_float_clips_are_served_only_if_they_are_whole_levels(frames):
    processor = make("Qwen3VLVideoProcessor")
    floats = torch.from_numpy(clip(frames, 96, 128)).permute(0, 3, 1, 2).float()
    in_one_pass(lambda: processor([floats], do_resize=False, return_tensors="pt"))
    floats[-1, -1, -1, -1] = 0.5
    _, profile = run_both(lambda: processor([floats], do_resize=False, return_tensors="pt"))
    (row,) = (row for row in profile.rows if row.operation == "preprocess")
    assert row.reason.endswith("the floats are not whole levels")


def test_the_given_pixels_are_unchanged_and_the_result_is_its_own():
    pixels = torch.from_numpy(np.array(photograph())).permute(2, 0, 1).contiguous()
    before, processor = pixels.clone(), make("ViTImageProcessor", do_resize=False)
    result, _ = in_one_pass(lambda: processor(pixels, return_tensors="pt"))
    kept = pickle.dumps(result)
    assert pixels.equal(before) and b"torchvision_npu" not in kept
    pixels.zero_()
    assert_identical(result, pickle.loads(kept))


def test_small_pictures_are_left_to_stock():
    processor = make("ViTImageProcessor")
    left_to_stock(lambda: processor(noise(32, 32), return_tensors="pt"), SMALL)


def test_an_unknown_operation_computes_the_pixels_once():
    processor = class_of("MobileViTImageProcessor")()
    _, profile = run_both(lambda: processor(photograph(), return_tensors="pt"))
    assert (
        profile.calls("preprocess", "stock")
        == profile.calls("decode")
        == profile.calls("resize", "host")
        == 1
    )


def test_a_traceback_holds_ordinary_tensors(npu):
    with pytest.raises(ValueError, match="negative") as caught:
        make("ViTImageProcessor")(photograph(), do_pad=True, pad_size={"height": 9, "width": 9})
    values = [value for frame, _ in traceback.walk_tb(caught.tb) for value in frame.f_locals.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    assert tensors and all(type(it) is torch.Tensor and it.data_ptr() for it in tensors)


def test_what_a_scripts_wrapper_of_a_functional_keeps_is_ordinary_afterwards():
    functional, processor, kept = torchvision.transforms.v2.functional, make(), []
    resize = functional.resize

    def keeping(*args, **kwargs):
        kept.append(resize(*args, **kwargs))
        return kept[-1]

    def job():
        with mock.patch.object(functional, "resize", keeping):
            return processor(photograph(), return_tensors="pt"), kept[-1]

    in_one_pass(job)


def _checking(original):
    @functools.wraps(original)
    def method(self, images, *args, **kwargs):
        assert type(images) is torch.Tensor and images.data_ptr()
        return original(self, images, *args, **kwargs)

    return method


@pytest.mark.parametrize("where", ["subclass", "partialmethod", "class", "instance"])
def test_a_scripts_own_method_gets_ordinary_tensors(where, monkeypatch):
    cls, name = class_of("ViTImageProcessor"), "rescale_and_normalize"
    method = _checking(getattr(cls, name))
    members = {"subclass": {name: method}, "partialmethod": {name: functools.partialmethod(method)}}
    processor = type("Remote", (cls,), members[where])() if where in members else cls()
    if where == "class":
        monkeypatch.setattr(cls, name, method, raising=False)
    elif where == "instance":
        setattr(processor, name, functools.partial(method, processor))
    left_to_stock(lambda: processor(photograph()), f"the script, or a remote model, has its own `{name}`")


def test_a_subclass_that_only_wraps_the_call_gains():
    class Wrapping(class_of("ViTImageProcessor")):
        def preprocess(self, images, **options):
            result = super().preprocess(images, **options)
            return result, type(result["pixel_values"])

    processor = Wrapping()
    in_one_pass(lambda: processor(photograph(), return_tensors="pt"))


def test_modes():
    processor = make()
    in_one_pass(torch.inference_mode()(lambda: processor(IMAGES["RGB batch"](), return_tensors="pt")))
    left_to_stock(torch.autocast("cpu")(lambda: processor(photograph())), "a torch mode is active")


def test_many_threads_share_a_processor_and_a_picture():
    processor = make("LlavaNextImageProcessor")

    def job():
        (shared := photograph()).load()
        with ThreadPoolExecutor(6) as threads:
            return list(
                threads.map(
                    lambda i: processor([shared, noise(200 + i, 150)], return_tensors="pt"), range(12)
                )
            )

    in_one_pass(job, 12)


def test_several_threads_write_one_large_result(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    processor = make()
    in_one_pass(lambda: processor(noise(1300, 900), return_tensors="pt"))


@pytest.mark.parametrize("in_collate_fn", [False, True])
def test_in_forked_workers(in_collate_fn):
    processor = make("DetrImageProcessor")

    def process(_):
        return dict(processor([photograph()] * 2, return_tensors="pt"))

    class Pictures:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index if in_collate_fn else process(index)

    options = {"collate_fn": process} if in_collate_fn else {}
    context = multiprocessing.get_context("fork")
    in_one_pass(
        lambda: list(DataLoader(Pictures(), num_workers=2, multiprocessing_context=context, **options)), 4
    )


def test_a_workers_result_is_in_shared_memory_already(npu):
    processor = make()

    def collate(_):
        values = processor(photograph(), return_tensors="pt")["pixel_values"]
        return values, block_of(values)

    *_, (values, written_in) = DataLoader(
        range(3), num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    )
    assert written_in and written_in == block_of(values)


def test_a_release_that_has_moved_a_method_costs_only_speed(monkeypatch):
    processor = make()
    expected = outcome(lambda: processor(photograph(), return_tensors="pt"), "stock")[0][0]
    torchvision_npu.unpatch()
    name = "process_image" if hasattr(processor, "process_image") else "_process_image"
    setattr(processor, name, getattr(processor, name))  # so that its own code still finds it
    for cls in type(processor).__mro__:
        if name in vars(cls):
            monkeypatch.delattr(cls, name)
    monkeypatch.setattr(mechanics, "_reported", set())
    torchvision_npu.patch()
    with pytest.warns(UserWarning, match="could not find transformers.*process_image"):
        torchvision.set_image_backend("npu")
    with torchvision_npu.profile() as profile:
        assert_identical(processor(photograph(), return_tensors="pt"), expected)
    assert profile.calls("decode", "host") and not profile.calls("preprocess")
    torchvision_npu.unpatch()


@pytest.mark.parametrize("name", ["CLIPImageProcessor", "MobileViTImageProcessor"])  # at the end, and early
def test_ctrl_c_stays_itself_and_leaves_whole_tensors(name, npu, monkeypatch):
    processor, write, interrupts = class_of(name)(), assembly.write_pieces, [KeyboardInterrupt]

    def interrupted(*args):
        if interrupts:
            raise interrupts.pop()
        write(*args)

    monkeypatch.setattr(assembly, "write_pieces", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        processor(IMAGES["RGB batch"](), return_tensors="pt")
    values = [value for frame, _ in traceback.walk_tb(caught.tb) for value in frame.f_locals.values()]
    tensors = [
        it for value in values for it in (value if type(value) is list else [value]) if torch.is_tensor(it)
    ]
    assert tensors and all(type(it) is torch.Tensor for it in tensors)
    if name == "CLIPImageProcessor":
        expected = processor(IMAGES["RGB batch"](), return_tensors="pt")["pixel_values"]
        assert any(it.shape == expected.shape and it.equal(expected) for it in tensors)


def test_a_wrapper_of_the_base_class_gets_ordinary_tensors(monkeypatch):
    base, processor = require("transformers").BaseImageProcessor, make()
    call, seen = base.__call__, []

    def wrapper(*args, **kwargs):
        seen.append(type((result := call(*args, **kwargs))["pixel_values"]))
        return result

    monkeypatch.setattr(base, "__call__", wrapper)
    reason = "the script, or a remote model, has its own `__call__`"
    left_to_stock(lambda: processor(photograph(), return_tensors="pt"), reason)
    assert set(seen) <= {torch.Tensor} and (seen or require("transformers").__version__ < "5")


def test_a_picture_with_pixels_may_be_edited_afterwards():
    def job():
        result = processor(picture := noise(200, 150), return_tensors="pt")
        picture.paste(0, (0, 0, 99, 99))
        return result, np.array(picture)

    processor = make()
    in_one_pass(job)


def test_it_is_never_imported_and_is_served_whenever_the_script_imports_it():
    name = class_of("ViTImageProcessor").__name__
    script = f"""
        import sys, warnings, torch, torchvision, torchvision_npu
        torchvision.set_image_backend("npu")
        assert "transformers" not in sys.modules
        warnings.filterwarnings("error", "torchvision_npu")
        from transformers import {name} as Processor
        import transformers.image_processing_utils_fast

        def passes():
            with torchvision_npu.profile() as profile:
                Processor()(torch.ones(3, 99, 99, dtype=torch.uint8))
            return profile.calls("preprocess", "host")

        assert passes() == 1
        torchvision_npu.unpatch()
        assert passes() == 0 and "torchvision_npu" not in Processor.preprocess.__code__.co_filename
    """
    assert "deprecated" not in python(script).stderr
