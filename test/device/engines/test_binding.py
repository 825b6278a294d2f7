"""The ctypes binding: memory, streams, processes and failures, and proof that the tests notice a slip."""

import ctypes
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from device.npu import assert_close, pixels, reasons, routes, simulated, simulator, torch_npu, two_devices
from support import ROOT
from torchvision.datasets.folder import default_loader
from torchvision.transforms import functional as F

from torchvision_npu import profile
from torchvision_npu.engines import dvpp as dvpp_engine
from torchvision_npu.engines import selection
from torchvision_npu.engines.dvpp import binding, cann, runtime, table, warps
from torchvision_npu.testing.parity_cases import CASES

pytestmark = pytest.mark.usefixtures("dvpp")

VIEWS = {
    "misaligned": lambda x: torch.stack([x, x])[1],
    "a window": lambda x: F.pad(x, [3])[:, 3:-3, 3:-3],
    "channels last": lambda x: x.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "a private format": lambda x: torch_npu.npu_format_cast(x, 29),
}


def flip_on_dvpp(image):
    with profile() as seen:
        flipped = F.hflip(image)
    assert routes(seen) == {"dvpp"}
    return flipped


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("leading", [(), (2,)])
def test_any_view_is_taken(kind, leading):
    image = pixels(dtype=torch.float32)
    view = VIEWS[kind](image.npu()).expand(*leading, *image.shape)
    assert_close(flip_on_dvpp(view), image.flip(-1).expand_as(view))


@simulated
def test_aligned_images_cost_no_copy_and_no_wait():
    batch = pixels(3, size=(32, 32)).npu()
    simulator.reset()
    flip_on_dvpp(batch)
    counters = simulator.counters()
    assert counters.launches == {"HorizontalFlip": 3}
    assert (counters.device_copies.copies, counters.fallbacks, counters.synchronizations) == (0, {}, {})


def test_launches_keep_their_place_among_torch_operations():
    image, expected = pixels().npu(), pixels()
    for _ in range(3):
        image, expected = flip_on_dvpp(image // 2) + 9, (expected // 2).flip(-1) + 9
    assert_close(image, expected)


def test_the_current_stream_is_used():
    stream = torch.npu.Stream()
    with torch.npu.stream(stream):
        assert_close(flip_on_dvpp(pixels().npu()), pixels().flip(-1))
    assert not simulator or simulator.counters().stream_launches == {(0, stream.stream_id): 1}


@two_devices
def test_the_device_is_the_tensors():
    flipped = flip_on_dvpp(pixels().to("npu:1"))
    assert (flipped.device.index, torch.npu.current_device()) == (1, 0)
    assert_close(flipped, pixels().flip(-1))


def test_threads_need_no_preparation():
    images = [pixels(size=(20 + extra, 30)) for extra in range(8)]
    on_device = [image.npu() for image in images]
    with profile() as seen, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(F.hflip, on_device))
    assert seen.calls("hflip", "dvpp") == 8
    for result, image in zip(results, images):
        assert_close(result, image.flip(-1))


@simulated
@pytest.mark.parametrize(("phase", "function"), [(1, "acldvppPadGetWorkspaceSize"), (2, "acldvppPad ")])
def test_a_failure_names_the_operator_the_status_and_the_cause(phase, function):
    image = pixels().npu()
    failing = simulator.inject("Pad", phase, status=306001, message="the queue is full")
    with failing, pytest.raises(RuntimeError, match=f"{function}.*306001.*the queue is full"):
        F.pad(image, [2])
    assert simulator.counters().leaked_descriptors == 0
    assert_close(F.pad(image, [2]), F.pad(pixels(), [2]))


@simulated
def test_a_failed_initialisation_is_tried_again(monkeypatch):
    monkeypatch.setattr(binding, "_initialised_in", None)
    with simulator.inject("Init", status=206001), pytest.raises(RuntimeError, match=r"acldvppInit.*206001"):
        F.hflip(pixels().npu())
    assert_close(flip_on_dvpp(pixels().npu()), pixels().flip(-1))


def test_an_operator_that_cann_lacks_is_declined(monkeypatch):
    monkeypatch.delitem(cann.libraries().operators, "Invert")
    monkeypatch.setattr(selection, "opened", lambda index: selection.Choice(engine, {}))
    engine = dvpp_engine.create()
    engine.open(None)
    with profile() as seen:
        assert_close(F.invert(pixels().npu()), 255 - pixels())
    assert "lacks the operator" in reasons(seen)


def in_forked_child(work):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(work()))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    return answers.get()


def test_a_forked_child_leaves_the_device_alone():
    path, image = ROOT / "Data/dog/dog.0001.jpg", pixels().npu()
    expected = default_loader(path).cpu()

    def work():
        with pytest.raises(RuntimeError, match="forked"):
            binding.launch("HorizontalFlip", image, (), image)
        loaded = default_loader(path)
        return loaded.mode, loaded.tobytes() == expected[0].permute(1, 2, 0).numpy().tobytes()

    assert in_forked_child(work) == ("RGB", True)
    assert not simulator or not simulator.children_that_used_device()


@simulated
class TestTheTestsHaveTeeth:
    @staticmethod
    def compare(name):
        case = next(case for case in CASES if case.name == name)
        assert_close(case.call(F, pixels().npu()), case.call(F, pixels()), case.bound)

    def passes_until(self, name, slip):
        self.compare(name)
        slip()
        with pytest.raises((AssertionError, binding.DvppError)):
            self.compare(name)

    def test_a_wrong_argument_type(self, monkeypatch):
        def slip():
            api = cann.libraries()
            monkeypatch.setitem(cann.OPERATORS, "AdjustBrightness", (ctypes.c_double,))
            monkeypatch.setitem(
                api.operators, "AdjustBrightness", cann.declare_operator(api.dvpp, "AdjustBrightness")
            )

        self.passes_until("adjust_brightness", slip)

    @pytest.mark.parametrize("name", ["resize up", "resize nearest"])
    def test_swapped_interpolation_codes(self, name, monkeypatch):
        self.passes_until(
            name, lambda: monkeypatch.setattr(table, "INTERPOLATIONS", {"nearest": 0, "bilinear": 1})
        )

    def test_an_inverted_matrix(self, monkeypatch, fast):
        self.passes_until(
            "affine",
            lambda: monkeypatch.setattr(
                warps, "affine_matrix", lambda step: warps.perspective_matrix(step)[:6]
            ),
        )

    def test_a_remembered_stream(self, monkeypatch):
        image, remembered = pixels().npu(), torch.npu.current_stream().npu_stream
        monkeypatch.setattr(runtime, "raw_stream", lambda stream: remembered)
        F.hflip(image + 1)
        assert [violation.partition(":")[0] for violation in simulator.violations()] == ["stale stream"]
