"""Code between `ToTensor` and the collation may do anything to a sample."""

import copy
import ctypes
import io
import pickle
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torchvision
from support import DATA, compare, stock
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from torchvision_npu.deferred import sample as deferred

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assigned_to_data(x):
    buffer = torch.empty(0)
    buffer.data = x
    x.add_(1)
    return buffer


def data_replaced(x):
    x.data = torch.ones(2)
    return x


def set_to(x):
    return torch.empty(0).set_(x)


def as_gradient(x):
    weight = torch.zeros(x.shape, requires_grad=True)
    weight.grad = x
    return weight.grad + 1


def differentiated(x):
    x.requires_grad_()
    (x**2).sum().backward()
    return x.grad, x.is_leaf


def required_by_attribute(x):
    x.requires_grad = True
    return torch.autograd.grad((x * x).sum(), x)[0]


class Negated(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        return -x * weight

    @staticmethod
    def backward(context, gradient):
        return None, -(gradient * context.saved_tensors[0]).sum()


def through_own_function(x):
    weight = torch.ones((), requires_grad=True)
    return torch.autograd.grad(Negated.apply(x, weight).sum(), weight)[0]


def first_read_in(mode):
    def use(x):
        with mode():
            x.sum()
        return x.mul_(2), x.is_inference(), str(x.dtype)

    return use


def tagged(duplicate):
    def use(x):
        x.tag = [1]
        return duplicate(x).tag[0], x.tag[0], x

    return use


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def pointer(x):
    return ctypes.c_float.from_address(x.data_ptr()).value


def kept_by_identity(x):
    reference, names = weakref.ref(x), {x: "sample"}
    x.sum()
    return reference() is x, names[x], x.contiguous() is x, x.float() is x


def written_by_threads(x):
    start = threading.Barrier(4)

    def write(row):
        start.wait()
        x[:, row] = row

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(4)))
    finally:
        sys.setswitchinterval(interval)
    return x


def traced(trace, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return trace(x)(torch.ones(x.shape)).detach()


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


USES = {
    "assigned to data": assigned_to_data,
    "data replaced": data_replaced,
    "set_": set_to,
    "as a gradient": as_gradient,
    "as an output": lambda x: torch.add(torch.ones(x.shape), 1, out=x),
    "parameter": lambda x: torch.nn.Parameter(x).detach(),
    "backward": differentiated,
    "requires_grad attribute": required_by_attribute,
    "own function": through_own_function,
    "module": lambda x: torch.nn.Conv2d(3, 2, 3)(x).detach(),
    "func.grad": lambda x: torch.func.grad(lambda y: (y * y).sum())(x),
    "closure of vmap": lambda x: (torch.vmap(lambda k: x * k)(torch.arange(2.0)), x + 1),
    "inference mode": first_read_in(torch.inference_mode),
    "autocast": first_read_in(lambda: torch.autocast("cpu")),
    "default device": first_read_in(lambda: torch.device("meta")),
    "deepcopy": tagged(copy.deepcopy),
    "copy": tagged(copy.copy),
    "pickle": tagged(lambda x: pickle.loads(pickle.dumps(x))),
    "save": saved,
    "pointer": pointer,
    "identity": kept_by_identity,
    "threads": written_by_threads,
    "compiled": lambda x: torch.compile(doubled, backend="eager")(x),
    "scripted": lambda x: torch.jit.script(doubled)(x),
    "traced": partial(traced, lambda x: torch.jit.trace(lambda y: y * 2, x)),
    "traced module": partial(traced, lambda x: torch.jit.trace(torch.nn.Conv2d(3, 2, 3), x)),
    "traced by keyword": partial(traced, lambda x: torch.jit.trace(doubled, example_kwarg_inputs={"x": x})),
    "a trace's constant": partial(traced, lambda x: torch.jit.trace(lambda y: y * x, torch.ones(1))),
}


# Older releases give a new object for a computed sample.
NEED_A_SWAP = ("identity",)


@pytest.mark.parametrize("use", USES)
def test_a_sample_behaves_as_stocks(use, request):
    if use in NEED_A_SWAP and torch.__version__ < "2.3":
        request.applymarker(pytest.mark.xfail(strict=True, reason="torch cannot swap a tensor's contents"))
    was_deferred = []

    def noting(sample):
        was_deferred.append(deferred.pending(sample) is not None)
        return sample

    transform = T.Compose([T.CenterCrop(12), T.ToTensor(), noting, USES[use]])
    compare(lambda: list(DataLoader(Subset(ImageFolder(DATA, transform), range(4)), 2)), ["decode"])
    assert was_deferred == [False] * 4 + [True] * 4


class Unwrapping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def test_a_subclass_sees_stocks_data_attribute(npu):
    class Asked(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)

    seen, stocks = [], torch.Tensor.__base__.data
    assert torch.Tensor.data is not stocks
    tensor = torch.ones(2).as_subclass(Asked)
    tensor.data = tensor.data
    assert seen[0] == stocks.__get__
    assert [func.__self__.__name__ for func in seen] == ["data", "data"]


def test_compiled_code_reads_the_data_of_a_subclass():
    def job():
        torch.compiler.reset()
        double = torch.compile(lambda x: x.data * 2, backend="eager", fullgraph=True)
        return double(torch.ones(2).as_subclass(Unwrapping)).tolist()

    with stock():
        try:
            expected = job()
        except Exception:
            pytest.skip("this torch cannot compile it")
    torchvision.set_image_backend("npu")
    assert job() == expected


class Tagged(torch.Tensor):
    pass


class Learned(torch.nn.Parameter):
    pass


@pytest.mark.parametrize(
    "cast",
    [
        Tagged,
        lambda sample: torch.Tensor._make_subclass(Tagged, sample),
        lambda sample: torch.Tensor.as_subclass(sample, Tagged),
        lambda sample: torch.nn.Parameter(data=sample),
        Learned,
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_sample_takes_a_scripts_class_and_keeps_its_memory(cast, mode):
    was_deferred = []

    def describe(sample):
        was_deferred.append(deferred.pending(sample) is not None)
        result = cast(sample)
        return type(result).__name__, result.data_ptr() == sample.data_ptr(), float(result.detach().sum())

    def job():
        with mode():
            dataset = ImageFolder(DATA, T.Compose([T.CenterCrop(32), T.ToTensor(), describe]))
            return next(iter(DataLoader(dataset, 2)))

    compare(job, ["decode"])
    assert was_deferred == [False, False, True, True]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cast_that_changes_nothing_leaves_a_sample_deferred(mode):
    was_deferred = []

    def cast(sample):
        assert sample.float() is sample.to(torch.float32) is sample
        was_deferred.append(deferred.pending(sample) is not None)
        return sample

    transform = T.Compose([T.CenterCrop(12), T.ToTensor(), cast])
    compare(mode()(lambda: next(iter(DataLoader(ImageFolder(DATA, transform), 2)))), ["decode"])
    assert was_deferred == [False, False, True, True]


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_traced_function_may_load_its_own_images(is_batched):
    transform = T.Compose([T.Resize((12, 12)), T.ToTensor(), T.Normalize([0.4], [0.3])])

    def scaled(factor):
        dataset = ImageFolder(DATA, transform)
        return (next(iter(DataLoader(dataset, 2))) if is_batched else dataset[0])[0] * factor

    trace = partial(torch.jit.trace, scaled, check_trace=False)
    declines = {"to_tensor": "a torch mode, such as a default device, is active"}
    compare(lambda: traced(trace, torch.ones(1)), ["decode"], declines=declines)
