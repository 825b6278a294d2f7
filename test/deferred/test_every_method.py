"""Random programs see the same on deferred images as on stock Pillow's.

TORCHVISION_NPU_TEST_ROUNDS=500 makes a long run. A round has one program for each action.
"""

import inspect
import os
import random

import pytest
from deferred.arguments import Arguments
from deferred.observing import on_both
from deferred.programs import ACTIONS, CALLS, OWNERS, Program, parameters_of
from PIL import Image, ImageShow

from torchvision_npu.deferred import image as deferred_image

ROUNDS = int(os.environ.get("TORCHVISION_NPU_TEST_ROUNDS") or 12)
_TAKE_NO_IMAGE = """effect_mandelbrot effect_noise frombuffer frombytes fromqimage fromqpixmap
    getmodebandnames getmodebands getmodebase getmodetype init isImageType linear_gradient new open preinit
    radial_gradient register_decoder register_encoder register_extension register_extensions register_mime
    register_open register_save register_save_all registered_extensions"""
_NOT_CALLS = {
    *(f"Image.{name}" for name in _TAKE_NO_IMAGE.split()),
    *(f"ImageFilter.{name}Filter" for name in ("", "Builtin", "Multiband")),  # abstract
    "ImageOps.SupportsGetMesh",
    # Every program compares these after every call, or has a use for them.
    *(f"image.{name}" for name in ("format", "format_description", "height", "mode", "size", "width")),
    *(f"image.{name}" for name in ("has_transparency_data", "im", "readonly")),
}
_RECORDED = """image.convert image.copy image.crop image.point image.resize image.rotate image.transform
    image.transpose ImageOps.autocontrast ImageOps.expand ImageOps.fit ImageOps.pad ImageEnhance.Brightness
    ImageEnhance.Color ImageEnhance.Contrast ImageEnhance.Sharpness ImageFilter.GaussianBlur
    Image.fromarray image.reduce image.split image.getchannel with_alpha"""


def public_names():
    for label, owner in OWNERS.items():
        for name in dir(owner):
            value = getattr(owner, name)
            is_own = inspect.isclass(owner) or getattr(value, "__module__", None) == owner.__name__
            if is_own and not name.startswith("_") and (owner is not Image or inspect.isfunction(value)):
                yield f"{label}.{name}"


def test_the_programs_cover_all_of_the_installed_pillow():
    assert set(public_names()) - _NOT_CALLS == set(CALLS)
    unknown = [
        f"{name}({parameter.name})"
        for name in CALLS
        for parameter in parameters_of(name)
        if not Arguments(random.Random(0), name, Image.Image(), [], []).maker(parameter.name)
    ]
    assert not unknown


class _Viewer(ImageShow.Viewer):
    def show(self, image, **options):
        return image.tobytes()


def difference(ours, stock):
    """The program up to where the two runs part, and the smallest parts that differ there."""
    for count, ((_, actual), (_, expected)) in enumerate(zip(ours.trace, stock.trace), 1):
        if actual != expected:
            while type(actual) is type(expected) in (list, tuple) and len(actual) == len(expected):
                pair = next(pair for pair in zip(actual, expected) if pair[0] != pair[1])
                if type(pair[0]) not in (list, tuple, dict):
                    break
                actual, expected = pair
            labels = [label for label, _ in stock.trace[:count]]
            return "\n".join([*labels, f"ours:  {actual}", f"stock: {expected}"])
    return None


def run_round(number, folder):
    seeds = list(enumerate(ACTIONS, 1000 * number))
    ours, stock = on_both(lambda: [Program(seed, action, folder) for seed, action in seeds])
    assert not any(program.done_to_deferred for program in stock)
    found = ((seed, difference(*pair)) for (seed, _), pair in zip(seeds, zip(ours, stock)))
    return ours, [f"Seed {seed}:\n{text}" for seed, text in found if text]


def test_random_programs_see_no_difference(folder, monkeypatch):
    monkeypatch.setattr(deferred_image, "_LEAST_PIXELS", 32 * 32)  # so that some of these count as large
    monkeypatch.setattr(ImageShow, "_viewers", [_Viewer()])
    done_to_deferred, gave_deferred = set(), set()
    for number in range(ROUNDS):
        programs, differences = run_round(number, folder)
        if differences:
            pytest.fail("\n\n".join(differences[:5]), pytrace=False)
        done_to_deferred.update(*(program.done_to_deferred for program in programs))
        gave_deferred.update(*(program.gave_deferred for program in programs))
    assert set(ACTIONS) - done_to_deferred == set()
    assert set(_RECORDED.split()) - gave_deferred == set()
