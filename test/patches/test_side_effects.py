"""The script's own code runs as often as on stock, and its warnings stay as it set them."""

import io

import pytest
from PIL import Image
from support import DOG, python, stock
from torchvision.transforms import functional as F
from torchvision.transforms.v2 import functional as v2


def opened():
    return Image.open(DOG).convert("RGB")


def number(fail):
    return type("Number", (), {"__index__": fail, "__hash__": fail, "__repr__": lambda _: "a number"})()


def unreadable(fail):
    image = Image.open(stream := type("Stream", (io.BytesIO,), {})(DOG.read_bytes()))
    stream.read = fail
    return image


def pair(fail):
    return type("Pair", (list,), {"__iter__": fail})([3, 3])


MISTAKES = {
    "a function that raises": lambda fail, note: opened().point(fail),
    "a function that returns nothing": lambda fail, note: opened().point(lut=note),
    "an iterator": lambda fail, note: opened().point(map(note, range(768))),
    "a size": lambda fail, note: opened().resize((number(fail), 9)),
    "a warp's size": lambda fail, note: opened().transform((number(fail), 9), 0, (1, 0, 0, 0, 1, 0)),
    "a file, on resizing": lambda fail, note: unreadable(fail).resize((9, 9)),
    "a file, on warping": lambda fail, note: unreadable(fail).transform((9, 9), 0, (1, 0, 0, 0, 1, 0)),
    "an interpolation": lambda fail, note: F.resized_crop(opened(), 0, 0, 20, 20, [9, 9], number(fail)),
    "v2's interpolation": lambda fail, note: v2.resized_crop(opened(), 0, 0, 20, 20, [9, 9], number(fail)),
    "a functional's list": lambda fail, note: F.gaussian_blur(opened(), pair(fail)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_type_error_of_the_scripts_comes_from_one_call(npu, name):
    def outcome():
        calls = []

        def fail(*_):
            calls.append(None)
            raise TypeError(f"the script's mistake, on call {len(calls)}")

        with pytest.raises((TypeError, ValueError)) as caught:
            MISTAKES[name](fail, calls.append)
        return len(calls), repr(caught.value), repr(caught.value.__context__)

    with stock():
        expected = outcome()
    assert outcome() == expected


def test_first_use_in_threads_silences_no_warning():
    python(f"""
        import sys, threading, warnings
        import torchvision, torchvision_npu
        from PIL import Image

        torchvision.set_image_backend("npu")
        sys.setswitchinterval(1e-5)
        warnings.simplefilter("always")
        shown, given, start, filters = [], 0, threading.Barrier(9), list(warnings.filters)
        warnings.showwarning = lambda *warning: shown.append(warning)

        def load():
            start.wait()
            Image.open({str(DOG)!r}).resize((20, 20)).tobytes()

        for thread in (threads := [threading.Thread(target=load) for _ in range(8)]):
            thread.start()
        start.wait()
        while any(thread.is_alive() for thread in threads):
            warnings.warn("the script's own")
            given += 1
        assert len(shown) == given > 0 and warnings.filters == filters
    """)
