"""The simulated device's own tests. They call its CANN libraries directly, without the package."""

import ctypes
import io
import math
import os
import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int, c_int64, c_uint32, c_uint64, c_void_p

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as F

if "NPU_SIMULATOR_BUILD" not in os.environ:
    pytest.skip("needs the simulated device: run under test/simulate", allow_module_level=True)

import npu_simulator as simulator
import torch_npu
from device.npu import PINNED

from torchvision_npu.engines.host.selfcheck import as_440

BLACK = [0.0, 0.0, 0.0]
ENCODER_CAPACITY = 2 << 20

base = ctypes.CDLL("libnnopbase.so")
dvpp = ctypes.CDLL("libacl_dvpp_op.so")
acl = ctypes.CDLL("libascendcl.so")
acl.aclGetRecentErrMsg.restype = c_char_p
base.aclCreateTensor.restype = base.aclCreateIntArray.restype = base.aclCreateFloatArray.restype = c_void_p


class CannError(Exception):
    pass


def check(status):
    if status:
        raise CannError(f"{status} {acl.aclGetRecentErrMsg().decode()}")


def int64s(values):
    return (c_int64 * len(values))(*values)


def describe(tensor, shape=None):
    shape = shape or tensor.shape
    strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    dtype = {torch.float32: 0, torch.float16: 1, torch.uint8: 4}[tensor.dtype]
    dims, layout = (int64s(shape), c_uint64(len(shape))), c_int(0 if len(shape) == 4 else 2)
    data = c_void_p(tensor.data_ptr())
    return c_void_p(base.aclCreateTensor(*dims, dtype, int64s(strides), c_int64(0), layout, *dims, data))


def to_c(value, cleanup):
    if isinstance(value, torch.Tensor):
        handle, destroy = describe(value), base.aclDestroyTensor
    elif isinstance(value, list) and isinstance(value[0], float):
        handle = c_void_p(base.aclCreateFloatArray((c_float * len(value))(*value), c_uint64(len(value))))
        destroy = base.aclDestroyFloatArray
    elif isinstance(value, list):
        handle = c_void_p(base.aclCreateIntArray(int64s(value), c_uint64(len(value))))
        destroy = base.aclDestroyIntArray
    else:
        return {bool: c_bool, int: c_uint32, float: c_float}.get(type(value), lambda same: same)(value)
    cleanup.callback(destroy, handle)
    return handle


def plan(operator, *arguments):
    size, executor = c_uint64(), c_void_p()
    check(getattr(dvpp, f"acldvpp{operator}GetWorkspaceSize")(*arguments, byref(size), byref(executor)))
    return size, executor


def launch(operator, size, executor, raw_stream=None):
    workspace = torch.empty(size.value, dtype=torch.uint8, device="npu")
    stream = c_void_p(raw_stream or torch.npu.current_stream().npu_stream)
    check(getattr(dvpp, f"acldvpp{operator}")(c_void_p(workspace.data_ptr()), size, executor, stream))


def run(operator, *arguments, raw_stream=None):
    """Performs both phases, and returns the last argument, which is the output."""
    with ExitStack() as cleanup:
        launch(operator, *plan(operator, *(to_c(value, cleanup) for value in arguments)), raw_stream)
    return arguments[-1]


def invert(image, **options):
    return run("Invert", image, torch.empty_like(image), **options)


def noise(*shape):
    return torch.randint(10, 240, shape or (1, 3, 32, 48), generator=torch.Generator().manual_seed(0)).byte()


def blank(*shape, dtype=torch.uint8, device="npu"):
    return torch.empty(shape or (1, 3, 32, 48), dtype=dtype, device=device)


def jpeg(mode="RGB", size=(48, 32), **options):
    file = io.BytesIO()
    F.to_pil_image(noise()[0]).resize(size).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def decode(file, height=32, width=48):
    data = torch.frombuffer(bytearray(file), dtype=torch.uint8).npu()
    return run("DecodeJpeg", data, 3, True, blank(1, 3, height, width))


def violation_kinds():
    return {violation.partition(":")[0] for violation in simulator.violations()}


def run_script(source, **environment):
    command = [sys.executable, "-c", "import torch, torch_npu\n" + textwrap.dedent(source)]
    env = {**os.environ, **environment}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture(autouse=True)
def fresh_device():
    torch.npu.set_device(0)
    assert dvpp.acldvppInit(None) in (0, 106102)
    with simulator.late():
        simulator.reset()
        yield


class TestTensors:
    def test_values_and_views_survive_both_devices(self):
        tensor = torch.arange(12.0).view(3, 4).npu().to("npu:1")
        tensor.t()[0] += 100
        assert tensor.device == torch.device("npu:1")
        assert tensor[:, :2].tolist() == [[100, 1], [104, 5], [108, 9]]
        assert torch.equal(deepcopy(tensor), tensor)

    @pytest.mark.parametrize("other", ["cpu", "npu:1"])
    def test_devices_cannot_be_mixed(self, other):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2).npu() + torch.ones(2, device=other)

    def test_a_training_step_equals_the_cpus(self):
        on_cpu = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
        on_npu = deepcopy(on_cpu).npu()
        for model, device in [(on_cpu, "cpu"), (on_npu, "npu")]:
            model(noise().to(device) / 255).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        torch.testing.assert_close(on_npu.state_dict(), on_cpu.state_dict(), check_device=False)

    def test_autocast_computes_in_half_precision(self):
        layer = torch.nn.Linear(4, 2).npu()
        with torch.autocast("npu"):
            scores = layer(torch.ones(3, 4).npu())
            loss = torch.nn.functional.cross_entropy(scores, torch.tensor([0, 1, 0]).npu())
        loss.backward()
        assert scores.dtype == torch.float16
        assert loss.dtype == layer.weight.grad.dtype == torch.float32

    def test_random_tensors_leave_the_hosts_generator_alone(self):
        state = torch.manual_seed(1).get_state()
        first = torch.rand(4, device="npu")
        assert torch.equal(torch.get_rng_state(), state)
        torch.manual_seed(1)
        assert torch.equal(torch.rand(4, device="npu"), first)

    def test_events_can_be_timed(self):
        start, end = (torch.npu.current_stream().record_event(torch.npu.Event(True)) for _ in range(2))
        end.synchronize()
        assert start.elapsed_time(end) >= 0

    def test_float64_can_be_refused(self):
        with simulator.refuse_float64(), pytest.raises(RuntimeError, match="float64"):
            torch.ones(2).npu().double()

    def test_the_fallback_can_be_denied_by_namespace(self):
        boxes, scores = torch.tensor([[0.0, 0, 4, 4]]).npu(), torch.ones(1).npu()
        with simulator.deny("aten"), pytest.raises(RuntimeError, match=r"aten::flip .* denied"):
            boxes.flip(1)
        with simulator.deny("torchvision"):
            assert boxes.flip(1).tolist() == [[4, 4, 0, 0]]
        assert torchvision.ops.nms(boxes, scores, 0.5).tolist() == [0]


class TestCounters:
    def test_transfers_and_waits(self):
        tensor = torch.ones(100).npu()
        torch.ones(10).pin_memory().npu(non_blocking=True)
        tensor.flip(0)[0].item()
        tensor.nonzero()
        tensor.cpu()
        torch.npu.current_stream().record_event().synchronize()
        torch.npu.current_stream().synchronize()
        torch.npu.synchronize()
        counts = simulator.counters()
        assert counts.uploads == simulator.Transfers(copies=2, bytes=440, pinned_copies=1, pinned_bytes=40)
        assert counts.downloads == simulator.Transfers(copies=2, bytes=404)
        assert counts.fallbacks == {"aten::flip": 1, "aten::nonzero": 1}
        assert counts.synchronizations == Counter(copy=2, item=1, result=1, event=1, stream=1, device=1)

    def test_live_and_peak_memory(self):
        before, before_on_second = simulator.counters().live_bytes, torch.npu.memory_allocated(1)
        tensor = blank(1000, device="npu:1")
        assert torch.npu.memory_allocated(1) == before_on_second + 1024
        del tensor
        assert (simulator.counters().live_bytes, simulator.counters().peak_bytes) == (before, before + 1024)

    def test_launches_by_operator_and_stream(self):
        side = torch.npu.Stream(1)
        invert(blank())
        with torch.npu.stream(side):
            invert(blank())
        assert simulator.counters().launches == {"Invert": 2}
        assert simulator.counters().stream_launches == {(0, 0): 1, (1, side.stream_id): 1}

    def test_leaks(self):
        image, out = blank(), blank()
        with ExitStack() as cleanup:
            planned = plan("Invert", to_c(image, cleanup), to_c(out, cleanup))
            assert (simulator.counters().leaked_descriptors, simulator.counters().leaked_executors) == (2, 1)
            launch("Invert", *planned)
        assert (simulator.counters().leaked_descriptors, simulator.counters().leaked_executors) == (0, 0)


def resized(mode, size):
    return lambda image: F.resize(image, size, mode, antialias=False)


def shifted(image):
    return F.affine(image, 0, [5, 2], 1, [0, 0])


# Operator, its arguments between input and output, torchvision's equivalent, bound in uint8 levels.
EQUIVALENTS = [
    ("Resize", [0], resized(InterpolationMode.BILINEAR, [9, 13]), 1),
    ("Resize", [1], resized(InterpolationMode.NEAREST, [50, 31]), 0),
    ("Resize", [2], resized(InterpolationMode.BICUBIC, [50, 70]), 1),
    ("Crop", [1, 2, 10, 20], lambda x: F.crop(x, 1, 2, 10, 20), 0),
    ("CropAndResize", [1, 2, 10, 20, [30, 25], 0], lambda x: F.resized_crop(x, 1, 2, 10, 20, [30, 25]), 1),
    *[
        ("Pad", [[1, 2, 3, 4], code, BLACK], lambda x, mode=mode: F.pad(x, [1, 2, 3, 4], 0, mode), 0)
        for code, mode in enumerate(["constant", "edge", "reflect", "symmetric"])
    ],
    ("HorizontalFlip", [], F.hflip, 0),
    ("VerticalFlip", [], F.vflip, 0),
    ("Invert", [], F.invert, 0),
    ("AutoContrast", [None, None], F.autocontrast, 0),
    ("Erase", [1, 2, 10, 20, BLACK], lambda x: F.erase(x, 1, 2, 10, 20, torch.tensor(0)), 0),
    ("AdjustBrightness", [1.3], lambda x: F.adjust_brightness(x, 1.3), 1),
    ("AdjustContrast", [0.4], lambda x: F.adjust_contrast(x, 0.4), 1),
    ("AdjustSaturation", [0.4], lambda x: F.adjust_saturation(x, 0.4), 1),
    ("AdjustSharpness", [1.7], lambda x: F.adjust_sharpness(x, 1.7), 1),
    ("AdjustHue", [-0.3], lambda x: F.adjust_hue(x, -0.3), 1),
    ("RgbToGrayscale", [1], F.rgb_to_grayscale, 0),
    ("GaussianBlur", [[3, 5], [0.6, 2.0], 2], lambda x: F.gaussian_blur(x, [3, 5], [0.6, 2.0]), 1),
    ("WarpAffine", [[1.0, 0, 5, 0, 1, 2], 1, 0, BLACK], shifted, 0),
    ("WarpPerspective", [[1.0, 0, -5, 0, 1, -2, 0, 0, 1], 0, 0, BLACK], shifted, 0),
    ("Rotate", [90.0, 1, True, None, 0, BLACK], lambda x: x.rot90(1, [2, 3]), 0),
    ("Rotate", [20.0, 0, False, None, 0, BLACK], lambda x: F.rotate(x, 20, InterpolationMode.BILINEAR), 1),
    ("Normalize", [[1.0, 2, 3], [4.0, 5, 6]], lambda x: F.normalize(x.float(), [1, 2, 3], [4, 5, 6]), 0),
]
UINT8_EQUIVALENTS = [
    ("Equalize", [], F.equalize, 0),
    ("Posterize", [3], lambda x: F.posterize(x, 3), 0),
    ("Solarize", [[100.0, 100.0]], lambda x: F.solarize(x, 100), 0),
    ("ImgToTensor", [], lambda x: x / 255, 0),
]


class TestOperators:
    @pytest.mark.parametrize(("operator", "arguments", "reference", "bound"), EQUIVALENTS + UINT8_EQUIVALENTS)
    def test_uint8_agrees_with_torchvision(self, operator, arguments, reference, bound):
        expected = reference(noise())
        out = run(operator, noise().npu(), *arguments, blank(*expected.shape, dtype=expected.dtype))
        torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=bound)

    @pytest.mark.parametrize(("operator", "arguments", "reference"), [case[:3] for case in EQUIVALENTS])
    def test_float_agrees_with_torchvision(self, operator, arguments, reference):
        expected = reference(noise() / 255)
        out = run(operator, (noise() / 255).npu(), *arguments, blank(*expected.shape, dtype=torch.float32))
        torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=2e-4)

    @pytest.mark.parametrize("angle", [17.0, 89.0, -135.0, 180.0])
    def test_an_expanding_rotation_has_pillows_size(self, angle):
        width, height = Image.new("L", (47, 32)).rotate(angle, expand=True).size
        run("Rotate", blank(1, 1, 32, 47), angle, 1, True, None, 0, BLACK, blank(1, 1, height, width))
        assert simulator.counters().launches == {"Rotate": 1}

    @pytest.mark.parametrize("file", [jpeg(subsampling=0), jpeg(subsampling=2), jpeg("L")], ids=len)
    def test_decoding_equals_pillows(self, file):
        assert torch.equal(
            decode(file).cpu()[0], F.pil_to_tensor(Image.open(io.BytesIO(file)).convert("RGB"))
        )

    @pytest.mark.parametrize(
        ("file", "reason"),
        [
            (jpeg(progressive=True), "baseline"),
            (jpeg("CMYK"), "YCbCr"),
            (jpeg()[:-100], "FF D9"),
            (jpeg()[:-100] + b"\xff\xd9", "Corrupt"),
            (jpeg() + jpeg(), "goes on after"),
            (b"not a picture\xff\xd9", "Not a JPEG"),
            (jpeg(size=(64, 32)), "out must be 64x32"),
            (jpeg(exif=b"Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0\6\0\0\0\0\0\0"), "orientation 6"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_refused_file_is_a_device_fault(self, file, reason):
        decode(file)
        with pytest.raises(RuntimeError, match=f"DecodeJpeg: .*{reason}"):
            torch.npu.synchronize()
        simulator.replace_devices()
        with simulator.late(False), pytest.raises(CannError, match=f"306001 .*{reason}"):
            decode(file)

    def test_the_encoders_length_reaches_its_descriptor_after_a_wait(self):
        def length(descriptor):
            dims, rank = POINTER(c_int64)(), c_uint64()
            check(base.aclGetViewShape(descriptor, byref(dims), byref(rank)))
            [value] = dims[: rank.value]
            ctypes.CDLL("libstdc++.so.6")._ZdaPv(dims)
            return value

        image, buffer = noise().npu(), blank(ENCODER_CAPACITY)
        with ExitStack() as cleanup:
            out = to_c(buffer, cleanup)
            run("EncodeJpeg", image, 75, out)
            assert length(out) == ENCODER_CAPACITY
            torch.npu.synchronize()
            file = buffer[: length(out)].cpu().numpy().tobytes()
            with pytest.raises(CannError, match="one call"):
                run("EncodeJpeg", image, 75, out)
        assert file.endswith(b"\xff\xd9")
        assert np.array_equal(Image.open(io.BytesIO(file)), Image.open(io.BytesIO(jpeg(quality=75))))


class TestRefusals:
    @pytest.mark.parametrize(
        ("make_input", "reason"),
        [
            (noise, "not in live device memory"),
            (lambda: noise().pin_memory(), "not in live device memory"),
            (lambda: blank(2, 3, 33, 33)[1:], "aligned"),
            (lambda: blank(2, 3, 32, 48), "N = 1"),
            (lambda: blank(1, 4, 32, 48), "channels"),
            (lambda: blank(1, 3, 4, 5), "range"),
            (lambda: blank(1, 1, 4, 4097), "range"),
            (lambda: blank(dtype=torch.float16), "uint8 or float32"),
            (lambda: blank(device="npu:1"), "current device"),
            (lambda: blank(1, 1, 32, 48).expand(1, 3, 32, 48), "overruns"),
            (lambda: torch_npu.npu_format_cast(blank(), 29), "private format"),
        ],
    )
    def test_bad_images(self, make_input, reason):
        with pytest.raises(CannError, match=f"106002 Invert: self .*{reason}"):
            run("Invert", make_input(), blank())
        assert simulator.counters().rejections == {"Invert": 1}
        assert acl.aclGetRecentErrMsg() is None

    def test_a_private_format_can_be_cast_back(self):
        private = torch_npu.npu_format_cast(noise().npu(), 29)
        assert torch_npu.get_npu_format(private) == 29
        assert torch.equal(invert(torch_npu.npu_format_cast(private, 2)).cpu(), 255 - noise())

    def test_an_output_that_is_the_input(self):
        image = blank()
        with pytest.raises(CannError, match="overlaps"):
            run("HorizontalFlip", image, image)

    def test_an_executor_used_twice(self):
        image, out = blank(), blank()
        with ExitStack() as cleanup:
            planned = plan("Invert", to_c(image, cleanup), to_c(out, cleanup))
            launch("Invert", *planned)
            with pytest.raises(CannError, match="already been launched"):
                launch("Invert", *planned)

    def test_a_descriptor_destroyed_between_the_phases(self):
        image, out = blank(), blank()
        with ExitStack() as cleanup:
            planned = plan("Invert", to_c(image, cleanup), to_c(out, cleanup))
        with pytest.raises(CannError, match="between the phases"):
            launch("Invert", *planned)

    def test_a_descriptor_destroyed_twice(self):
        descriptor = describe(blank())
        assert [base.aclDestroyTensor(descriptor) for _ in range(2)] == [0, 106002]
        assert violation_kinds() == {"bad handle"}

    def test_another_devices_stream(self):
        with pytest.raises(CannError, match="stream is on npu:1"):
            invert(blank(), raw_stream=torch.npu.current_stream(1).npu_stream)

    def test_a_thread_without_a_device(self):
        with ThreadPoolExecutor(1) as pool, pytest.raises(CannError, match="not set a device"):
            pool.submit(run, "Invert", blank(), blank()).result()

    def test_use_before_init(self):
        dvpp.acldvppFinalize()
        with pytest.raises(CannError, match="106101"):
            invert(blank())
        assert dvpp.acldvppInit(None) == 0

    def test_an_unsupported_chip(self, monkeypatch):
        monkeypatch.setenv("NPU_SIMULATOR_CHIP", "Ascend910B")
        assert (torch.npu.get_device_name(), torch_npu._C._npu_get_soc_version()) == ("Ascend910B", 100)
        with pytest.raises(CannError, match="206001"):
            invert(blank())

    @pytest.mark.parametrize("phase", [1, 2])
    def test_an_injected_status_fails_the_nth_call_only(self, phase):
        with simulator.inject("Invert", phase, nth=2, status=561103, message="on fire"):
            invert(blank())
            with pytest.raises(CannError, match="561103 Invert: on fire"):
                invert(blank())
            invert(blank())
        assert (simulator.counters().launches, simulator.counters().leaked_executors) == ({"Invert": 2}, 0)

    def test_an_injected_fault_surfaces_at_the_next_wait_or_as_a_violation(self):
        with simulator.inject("Invert", "device"), simulator.inject("Invert", "device", nth=2):
            out = invert(blank())
            with pytest.raises(RuntimeError, match="Invert: injected failure"):
                out.cpu()
            simulator.replace_devices()
            invert(blank())
        assert violation_kinds() == {"unnoticed fault"}


class TestFailures:
    def test_a_fault_stops_every_stream_of_its_device_for_good(self):
        image, side = noise().npu(), torch.npu.Stream()
        with simulator.inject("Invert", "device"):
            invert(image)
        later = invert(image)
        for wait in torch.npu.synchronize, side.synchronize, later.cpu, torch.npu.synchronize:
            with pytest.raises(RuntimeError, match="device fault: Invert"):
                wait()
        assert ctypes.string_at(later.data_ptr(), 4) == b"\xcd" * 4
        with torch.npu.stream(side), pytest.raises(CannError, match=r"306001.*device fault"):
            invert(blank())
        assert torch.ones(1, device="npu:1").item() == 1

    @pytest.mark.parametrize("late", [True, False])
    def test_a_queue_error_is_raised_once_and_later_work_is_dropped(self, late):
        image = noise().npu()
        failing = simulator.inject("aten::flip", "queue")
        with simulator.late(late), failing, pytest.raises(RuntimeError, match="task queue error: aten::flip"):
            image.flip(0)
            torch.npu.synchronize()
        later = image + 1
        torch.npu.synchronize()
        assert ctypes.string_at(later.data_ptr(), 4) == b"\xcd" * 4
        with pytest.raises(RuntimeError, match="never end"):
            torch.npu.current_stream().record_event().synchronize()
        assert violation_kinds() == {"endless wait"}


class TestTorchNpusHabits:
    @pytest.mark.parametrize(("setting", "size"), [("", 8), ("32", 32)])
    def test_the_pool_of_streams_goes_round(self, setting, size, monkeypatch):
        monkeypatch.setenv("STREAMS_PER_DEVICE", setting)
        assert len({torch.npu.Stream().stream_id for _ in range(64)}) == size
        assert simulator.counters().streams["taken"] == 64

    def test_leaving_device_minus_one_moves_to_device_zero(self):
        torch.npu.set_device(1)
        with torch.npu.device(-1):
            assert torch.npu.current_device() == 1
        assert torch.npu.current_device() == 0

    def test_addresses_are_aligned_to_64_bytes_and_no_more(self):
        assert {blank(size).data_ptr() % 128 for size in (1, 512, 100_000)} == {64}

    def test_only_some_dtypes_flip_on_the_ai_core(self):
        noise().npu().float().flip(-1)
        assert not simulator.counters().ai_cpu
        noise().npu().flip(-1)
        assert simulator.counters().ai_cpu == {"aten::flip": 1}

    def test_440_chroma_is_rounded_as_by_an_old_libjpeg_turbo(self):
        file = as_440(jpeg(size=(48, 48), subsampling="4:2:2"))
        expected = F.pil_to_tensor(Image.open(io.BytesIO(file))).int()
        difference = (decode(file, 48, 48).cpu()[0] - expected).abs()
        assert (difference[:, 0::2].max(), difference[:, 1::2].max()) == (0, 2)

    def test_an_ordinary_scripts_settings_and_mixed_precision(self, monkeypatch):
        torch.npu.set_compile_mode(jit_compile=False)
        monkeypatch.setattr(torch.npu.config, "allow_internal_format", False)
        assert torch.npu.is_jit_compile_false()
        layer, scaler = torch.nn.Linear(4, 1, bias=False).npu(), torch.npu.amp.GradScaler(init_scale=8.0)
        before = layer.weight.detach().cpu()
        with torch.npu.amp.autocast():
            scores = layer(torch.ones(1, 4).npu())
        scaler.scale(scores.float().sum()).backward()
        scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
        scaler.update()
        assert scores.dtype == torch.float16
        torch.testing.assert_close(layer.weight.cpu(), before - 1)


class TestLateLaunches:
    def test_work_waits_until_it_is_needed(self):
        out = invert(noise().npu())
        assert ctypes.string_at(out.data_ptr(), 4) == b"\xcd" * 4
        assert torch.equal(out.cpu(), 255 - noise())

    def test_work_runs_at_once_when_switched_off(self):
        with simulator.late(False):
            out = invert(noise().npu())
            assert ctypes.string_at(out.data_ptr(), out.numel()) == (255 - noise()).numpy().tobytes()

    @pytest.mark.parametrize("waits", [True, False])
    def test_reading_another_streams_result(self, waits):
        image, side = noise().npu(), torch.npu.Stream()
        with torch.npu.stream(side):
            out = invert(image)
        if waits:
            torch.npu.current_stream().wait_event(side.record_event())
        assert torch.equal(out.cpu(), 255 - noise()) == waits
        assert violation_kinds() == (set() if waits else {"unordered"})

    def test_torch_operations_are_checked_too(self):
        tensor = torch.ones(4, device="npu")
        with torch.npu.stream(torch.npu.Stream()):
            tensor.flip(0)
        assert violation_kinds() == {"unordered"}

    def test_streams_may_fill_separate_parts_of_a_batch(self):
        image, batch, main = noise().npu(), blank(2, 3, 32, 48), torch.npu.current_stream()
        for part in batch.split(1):
            with torch.npu.stream(torch.npu.Stream()):
                run("Invert", image, part)
                main.wait_stream(torch.npu.current_stream())
        assert torch.equal(batch.cpu(), 255 - noise().expand(2, -1, -1, -1))
        assert violation_kinds() == set()

    def test_new_memory_may_still_be_in_use_on_its_own_stream(self):
        image = noise().npu()
        invert(image)
        out = blank()
        with torch.npu.stream(torch.npu.Stream()):
            run("Invert", image, out)
        assert violation_kinds() == {"unordered"}

    @pytest.mark.parametrize("records", [True, False])
    def test_freeing_what_another_stream_uses(self, records):
        image, side = noise().npu(), torch.npu.Stream()
        with torch.npu.stream(side):
            invert(image)
        if records:
            image.record_stream(side)
        del image
        assert violation_kinds() == (set() if records else {"freed early"})

    @pytest.mark.parametrize("waits", [True, False])
    def test_refilling_a_pinned_buffer(self, waits):
        pinned = torch.ones(4).pin_memory()
        uploaded = pinned.npu(non_blocking=True)
        if waits:
            torch.npu.current_stream().record_event().synchronize()
        pinned.zero_()
        assert uploaded.tolist() == [1 if waits else 0] * 4
        assert violation_kinds() == (set() if waits else {"pinned memory changed"})

    @pytest.mark.parametrize("through_alias", [True, False])
    def test_dropping_a_pinned_buffer(self, through_alias):
        pinned = torch.ones(4).pin_memory()
        uploaded = (torch.from_numpy(pinned.numpy()) if through_alias else pinned).npu(non_blocking=True)
        del pinned
        assert uploaded.tolist() == [1] * 4
        assert violation_kinds() == ({"freed early"} if through_alias else set())

    def test_a_download_arrives_when_polling_finds_it_done(self):
        downloaded = torch.ones(4, device="npu").to("cpu", non_blocking=True)
        event = torch.npu.current_stream().record_event()
        assert (event.query(), downloaded.tolist() == [1] * 4) == (False, False)
        assert (event.query(), downloaded.tolist() == [1] * 4) == (True, True)
        assert not simulator.counters().synchronizations

    def test_a_well_ordered_pipeline_needs_no_host_wait_and_no_more_memory(self):
        file = torch.frombuffer(bytearray(jpeg()), dtype=torch.uint8)
        main, streams = torch.npu.current_stream(), [torch.npu.Stream() for _ in range(3)]

        def next_batch():
            data, batch = file.pin_memory().npu(non_blocking=True), blank(len(streams), 3, 8, 8)
            ready = main.record_event()
            for stream, part in zip(streams, batch.split(1)):
                stream.wait_event(ready)
                with torch.npu.stream(stream):
                    run("Resize", run("DecodeJpeg", data, 3, True, blank()), 0, part)
                main.wait_stream(stream)
            return batch / 255

        next_batch()
        first = simulator.counters()
        for _ in range(50):
            next_batch()
        last = simulator.counters()
        assert last.launches == {"DecodeJpeg": 153, "Resize": 153}
        assert (last.peak_bytes, last.pinned_bytes) == (first.peak_bytes, first.pinned_bytes)
        assert (last.synchronizations, last.downloads.copies, violation_kinds()) == ({}, 0, set())

    def test_a_cached_raw_stream(self):
        cached = torch.npu.current_stream().npu_stream
        invert(blank().fill_(1), raw_stream=cached)
        assert violation_kinds() == {"stale stream"}


def tries_the_device(samples):
    try:
        torch.ones(1).npu()
    except RuntimeError as error:
        return str(error), dvpp.acldvppInit(None)
    return "no error", 0


class TestProcesses:
    def test_workers_that_keep_off_the_device_yield_pinned_batches(self):
        [batch] = DataLoader(torch.ones(2, 3), batch_size=2, num_workers=1, **PINNED, timeout=120)
        assert batch.is_pinned()
        assert simulator.children_that_used_device() == []

    def test_a_forked_worker_is_refused_and_noticed(self):
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
        [(message, status)] = DataLoader([0], collate_fn=tries_the_device, **options)
        assert ("forked subprocess" in message, status) == (True, 306001)
        assert len(simulator.children_that_used_device()) == 1
        simulator.reset()
        assert simulator.children_that_used_device() == []

    def test_a_fresh_interpreter_is_initialised_by_a_loader_and_not_by_queries(self):
        result = run_script(
            """
            print(torch.npu.is_available(), torch.npu.device_count(), torch.npu.get_device_name())
            torch.manual_seed(0)
            print(torch.npu.is_initialized())
            list(torch.utils.data.DataLoader([0], num_workers=1))
            print(torch.npu.is_initialized())
            """,
            NPU_SIMULATOR_CHIP="Ascend910_9391",
        )
        assert result.stdout.split() == ["True", "2", "Ascend910_9391", "False", "True"], result.stderr
        assert len(simulator.children_that_used_device()) == 1

    def test_an_uncollected_violation_fails_a_test(self, tmp_path):
        (tmp_path / "test_careless.py").write_text(
            "import ctypes\n"
            "def test_destroys_a_wild_handle():\n"
            "    ctypes.CDLL('libnnopbase.so').aclDestroyTensor(ctypes.c_void_p(16))\n"
        )
        command = [sys.executable, "-m", "pytest"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 1
        assert "bad handle" in result.stdout

    def test_an_uncollected_violation_fails_the_process(self):
        result = run_script(
            """
            pinned = torch.ones(4).pin_memory()
            pinned.npu(non_blocking=True)
            pinned.zero_()
            """,
            NPU_SIMULATOR_LATE="1",
        )
        assert result.returncode == 70
        assert "pinned memory changed" in result.stderr


class TestInstalledMachine:
    def test_each_iteration_drops_a_patch_on_next(self, monkeypatch):
        kind = type(iter(DataLoader([0])))
        monkeypatch.setattr(kind, "__next__", lambda iterator: "patched")
        assert next(iter(DataLoader([7]))).tolist() == [7]
        assert not hasattr(kind.__next__, "__wrapped__")

    def test_transfer_to_npu_gives_cuda_names_to_the_npu(self):
        result = run_script(
            """
            from torch_npu.contrib import transfer_to_npu
            one = torch.ones(1)
            moved = one.cuda(), one.to("cuda:1"), one.to(1), torch.rand(1, device=torch.device("cuda"))
            print(*(tensor.device for tensor in moved), torch.cuda.is_available(), moved[0].is_cuda)
            print(torch.nn.Linear(1, 1).cuda().weight.device, torch.cuda.current_stream("cuda:1").device)
            """
        )
        expected = ["npu:0", "npu:1", "npu:1", "npu:0", "True", "True", "npu:0", "npu:1"]
        assert result.stdout.split() == expected, result.stderr

    @pytest.mark.parametrize(
        "call",
        ["CDLL('libascendcl.so').aclrtGetSocName()", "torch.npu.device_count()", "torch.ones(1).npu()"],
    )
    def test_the_first_call_fixes_the_visible_devices(self, call):
        result = run_script(
            f"""
            import os, npu_simulator
            from ctypes import CDLL
            print(npu_simulator.visible_devices())
            for devices in "2,3", "4,5":
                os.environ["ASCEND_RT_VISIBLE_DEVICES"] = devices
                {call}
                print(npu_simulator.visible_devices())
            """
        )
        assert result.stdout.split() == ["None", "2,3", "2,3"], result.stderr

    def test_an_external_stream_works_but_cannot_be_recorded(self):
        raw = torch.npu.Stream().npu_stream
        with torch.npu.stream(torch.npu.ExternalStream(raw)):
            assert torch.npu.current_stream().npu_stream == raw
            image = invert(noise().npu())
            assert torch.equal(image.cpu(), 255 - noise())
            with pytest.raises(RuntimeError, match="external stream"):
                image.record_stream(torch.npu.current_stream())

    def test_a_950_only_decodes_jpeg(self, monkeypatch):
        monkeypatch.setenv("NPU_SIMULATOR_CHIP", "Ascend950PR")
        file = io.BytesIO()
        Image.new("RGB", (48, 32), "white").save(file, "JPEG")
        data = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).npu()
        image = run("DecodeJpeg", data, 3, True, blank())
        assert image.cpu().unique().tolist() == [255]
        with pytest.raises(CannError, match="206001"):
            invert(image)
        assert ctypes.CDLL("libacl_dvpp_mpi.so").hi_mpi_sys_init() != 0

    def test_a_virtual_npu_without_dvpp_still_computes(self):
        result = run_script(
            """
            from ctypes import CDLL
            print(torch.ones(2).npu().sum().item(), CDLL("libacl_dvpp_op.so").acldvppInit(None))
            """,
            NPU_SIMULATOR_DVPP="0",
        )
        assert result.stdout.split() == ["2.0", "306001"], result.stderr
