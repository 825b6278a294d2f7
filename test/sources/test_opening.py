"""A JPEG from `Image.open` is deferred, and its file, errors and warnings are stock's at every call."""

import io
import random
import warnings

import numpy as np
import pytest
from deferred.observing import is_deferred, on_both, outcome, pixels, seen
from PIL import Image, ImageFile, ImageOps
from sources.files import OPENERS, ORIENTATION, all_files, deferred_files, other_files, picture, turned
from support import DOG, SHARED, encode, noise

import torchvision_npu

CALLS = {
    "load": lambda image: image.load() and None,
    "convert": lambda image: image.convert("RGB"),
    "getexif": lambda image: image.getexif(),
    "exif_transpose": ImageOps.exif_transpose,
    "exif_transpose in place": lambda image: ImageOps.exif_transpose(image, in_place=True),
    "draft": lambda image: image.draft("RGB", (11, 9)),
    "draft at full size": lambda image: image.draft("RGB", image.size),
    "draft gray": lambda image: image.draft("L", None),
    "thumbnail": lambda image: image.thumbnail((9, 9)),
    "crop": lambda image: image.crop((0, 0, image.width - 1, 1)),
    "array": np.asarray,
    "exit": lambda image: image.__exit__(None, None, None),
    "close": lambda image: image.close(),
    "verify": lambda image: image.verify(),
    "next frame": lambda image: image.seek(1),
}


class Trace:
    """Opens a file and makes calls on the image. Keeps what each showed, and then every image's pixels."""

    def __init__(self, file, *calls):
        self.images, self.events = [], []
        self._note(lambda: Image.open(file), file)
        image = self.images[0] if self.images else None
        self.own_file = getattr(image, "fp", None)
        for call in calls if image else ():
            self._note(lambda call=call: CALLS.get(call, call)(image), file, self.own_file)
        self.deferred = [is_deferred(image) for image in self.images]
        self.events += [outcome(lambda image=image: pixels(image), tuple) for image in self.images]
        for stream in file, self.own_file:
            if isinstance(stream, io.IOBase):
                stream.close()

    def _note(self, call, *files):
        def describe(result):
            self.images += [result] if isinstance(result, Image.Image) else []
            return seen(result)

        self.events.append((outcome(call, describe), seen(self.images), seen(files)))


def traced_alike(run):
    """`run` gives traces by name. Returns ours."""
    ours, stock = on_both(run)
    for name in stock:
        assert ours[name].events == stock[name].events, name
    return ours


def errors(trace):
    return [entry[0][0][1] for entry in trace.events if entry[0][0][0] == "raised"]


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize(
    "calls",
    [
        ("load",),
        ("convert", "exit"),
        ("load", "exit", "convert"),
        ("getexif", "load", "getexif", "exif_transpose", "convert"),
        ("exif_transpose", "exit"),
        ("load", "exif_transpose in place"),
    ],
    ids=", ".join,
)
def test_a_whole_file_stays_deferred(folder, opener, calls):
    traces = traced_alike(
        lambda: {kind: Trace(OPENERS[opener](folder / kind), *calls) for kind in all_files()}
    )
    for kind in deferred_files():
        if not (kind == "turned" and "in place" in calls[-1]):  # Pillow reads `im` to move it across
            assert all(traces[kind].deferred), kind
    for kind in "progressive", "PNG RGB", "PNG L":
        assert all(traces[kind].deferred), kind
    for kind in "CMYK", "cut short", "no end marker":
        assert not any(traces[kind].deferred), kind


@pytest.mark.parametrize("opener", ["str", "file"])
@pytest.mark.parametrize("first", CALLS)
def test_any_two_calls_behave_as_stocks(folder, opener, first):
    kinds = "turned", "gray", "MPO", "cut short", "bad EXIF"
    traces = traced_alike(
        lambda: {
            (kind, second): Trace(OPENERS[opener](folder / kind), first, second)
            for kind in kinds
            for second in CALLS
        }
    )
    if first in ("load", "convert", "getexif", "exif_transpose", "crop"):
        assert all(traces["turned", "convert"].deferred)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_without_decoding(orientation):
    data = turned(picture(40, 27), orientation)
    trace = traced_alike(lambda: {0: Trace(io.BytesIO(data), "exif_transpose")})[0]
    upright = trace.images[1]
    assert trace.deferred == [True, True]
    assert upright.size == ((27, 40) if orientation > 4 else (40, 27))
    assert upright.getexif().get(ORIENTATION, 1) == 1


def _padded_to(data, length):
    """By comments, so that the picture ends there."""
    missing = length - len(data)
    sizes = [missing // 3, missing // 3, missing - missing // 3 * 2]
    return (
        data[:2] + b"".join(b"\xff\xfe" + (n - 2).to_bytes(2, "big") + bytes(n - 4) for n in sizes) + data[2:]
    )


def test_the_file_is_left_where_stock_leaves_it():
    small, block = deferred_files()["4:2:0"], ImageFile.MAXBLOCK
    pictures = [small, DOG.read_bytes(), encode(noise(300, 300), quality=100, subsampling=0)]
    pictures += [_padded_to(small, blocks * block + beyond) for blocks in (1, 2) for beyond in range(-2, 4)]

    def run():
        return {
            (len(data), trailer): Trace(io.BytesIO(data + bytes(trailer)), "load")
            for data in pictures
            for trailer in (0, 1, 10 * block)
        }

    assert all(trace.deferred == [True] for trace in traced_alike(run).values())


class _Trickling(io.BytesIO):
    def read(self, size=-1):
        return super().read(min(size, 700))


class _Failing(io.BytesIO):
    def read(self, size=-1):
        if size > 1000:
            raise OSError("the share has gone")
        return super().read(size)


class _Bare:
    """The least that Pillow asks of a file."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.seek, self.tell = file.read, file.seek, file.tell

    def __repr__(self):
        return f"at {self.tell()}"


@pytest.mark.parametrize("stream", [_Trickling, _Failing, _Bare])
def test_unusual_streams(stream):
    trace = traced_alike(lambda: {0: Trace(stream(deferred_files()["4:4:4"]), "load", "convert")})[0]
    assert all(trace.deferred) == (stream is _Bare)
    assert bool(errors(trace)) == (stream is _Failing)


@pytest.mark.parametrize("opener", ["str", "unbuffered file"])
@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize(
    "change", ["deleted", "emptied", "same size", "4:2:2", "gray", "cut short", "PNG RGB"]
)
def test_a_file_may_change_after_it_is_opened(tmp_path, opener, loads_first, change):
    path = tmp_path / "Föto.JPG"
    contents = {**all_files(), "emptied": b"", "same size": encode(picture(45, 37, 99))}

    def alter(image):
        path.unlink() if change == "deleted" else path.write_bytes(contents[change])

    def run():
        path.write_bytes(contents["4:2:0"])
        return {0: Trace(OPENERS[opener](path), *["load"] * loads_first, alter, "convert")}

    trace = traced_alike(run)[0]
    assert trace.deferred == [True, True] or not loads_first


@pytest.mark.parametrize("loads_first", [False, True])
def test_the_script_may_close_or_reuse_its_file(loads_first):
    def run():
        files = [io.BytesIO(deferred_files()["4:2:0"]) for _ in range(2)]
        changes = lambda _: files[0].close(), lambda _: (files[1].seek(700), files[1].write(bytes(99)))
        return {n: Trace(files[n], *["load"] * loads_first, changes[n], "convert") for n in range(2)}

    traces = traced_alike(run)
    assert errors(traces[0]) == ([] if loads_first else [ValueError])


@pytest.mark.parametrize("at_load", [False, True])
@pytest.mark.parametrize("afterwards", [False, True])
def test_load_truncated_images_counts_at_load(monkeypatch, at_load, afterwards):
    def allow(value):
        return lambda _: monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", value)

    traces = traced_alike(
        lambda: {
            kind: Trace(io.BytesIO(data), allow(at_load), "load", allow(afterwards), "convert")
            for kind, data in all_files().items()
        }
    )
    assert bool(errors(traces["cut short"])) != at_load
    assert traces["4:2:0"].deferred == [True, True]


@pytest.mark.parametrize("limit", [None, 1665, 1664, 833, 832, 20])
@pytest.mark.parametrize("is_set_first", [False, True])
def test_max_image_pixels_warns_and_refuses_where_stock_does(monkeypatch, limit, is_set_first):
    def lower(image=None):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)

    def run():
        monkeypatch.undo()
        if is_set_first:
            lower()
        calls = lower, "load", "crop", "convert", lambda image: ImageOps.fit(image, (50, 50))
        trace = Trace(io.BytesIO(deferred_files()["4:2:0"]), *calls)
        monkeypatch.undo()
        return {0: trace}

    traced_alike(lambda: {0: Trace(io.BytesIO(deferred_files()["4:2:0"]), "load")})  # the engine's self-check
    trace = traced_alike(run)[0]
    assert all(trace.deferred)
    assert bool(trace.images) == (not is_set_first or limit not in (832, 20))


def test_a_wrong_argument_is_refused_as_by_stock():
    large = encode(picture(200, 200))
    files = large[:-400], encode(picture(200, 200), "PNG"), deferred_files()["gray"]
    calls = lambda image: image.resize((99, 99), 77), lambda image: image.rotate(9, fillcolor=(np.int64(1),))
    traces = traced_alike(lambda: {data: Trace(io.BytesIO(data), *calls) for data in files})
    assert all(errors(trace)[:2] == [ValueError, TypeError] for trace in traces.values())


def test_a_warning_made_an_error_raises_at_the_same_call():
    def run():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(UserWarning, match="Corrupt EXIF") as caught:
                ImageOps.exif_transpose(Image.open(io.BytesIO(other_files()["bad EXIF"])))
        return [entry.name for entry in caught.traceback]

    ours, stock = on_both(run)
    assert ours == stock


def test_damage_anywhere_shows_at_the_same_call():
    chance = random.Random(0)
    files = []
    for _ in range(600):
        data = bytearray(deferred_files()[chance.choice(["4:2:0", "4:2:2", "4:4:4", "gray", "turned"])])
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(data))
            data[at] = chance.choice([0, 0xFF, data[at] ^ 1, chance.randrange(256)])
        frame = data.find(b"\xff\xc0")
        if not (data[frame + 5] or data[frame + 7]):  # or the picture has become large
            files.append(bytes(data))
    traces = traced_alike(lambda: {data: Trace(io.BytesIO(data), "load", "crop") for data in files}).values()
    assert sum(any(trace.deferred) for trace in traces) > 200
    assert sum(bool(errors(trace)) for trace in traces) > 20


@pytest.mark.skipif(not SHARED, reason="needs TORCHVISION_NPU_TEST_SHARED")
def test_conformance_files():
    paths = sorted((SHARED / "odd-files").glob("*/*"))
    traces = traced_alike(lambda: {path: Trace(path, "load", "convert", "crop") for path in paths})
    assert sum(any(trace.deferred) for trace in traces.values()) > 20


def test_reading_only_the_header_reads_nothing_more(npu):
    file = io.BytesIO(DOG.read_bytes())
    with torchvision_npu.profile() as profile, Image.open(file) as image:
        assert image.size and image.getexif() is not None
        assert file.tell() < 1000
    assert not profile.rows
