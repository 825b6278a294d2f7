"""Applying and undoing the patches, and what must not notice them."""

import functools
import inspect
import pickle
import pkgutil
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from deferred.observing import is_deferred
from PIL import Image, ImageEnhance, ImageOps
from support import DATA, DOG, ROOT, assert_same, noise, python, stock
from torch._subclasses.fake_tensor import FakeTensorMode
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F
from torchvision.transforms import v2
from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY

import torchvision_npu
from torchvision_npu.cli.recipes import MEAN, STD, recipe
from torchvision_npu.patches import mechanics, table


def snapshot():
    """Every attribute of torchvision's and DataLoader's modules and classes, and every v2 kernel."""
    modules = [
        module
        for name, module in sys.modules.items()
        if name.startswith(("torchvision.", "torch.utils.data"))
    ]
    owners = [
        torchvision,
        *modules,
        *(v for module in modules for v in vars(module).values() if isinstance(v, type)),
    ]
    attributes = {(id(owner), name): value for owner in owners for name, value in vars(owner).items()}
    return attributes | {
        (op, cls): kernel for op, kernels in _KERNEL_REGISTRY.items() for cls, kernel in kernels.items()
    }


def changed(before, after):
    return [key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)]


def test_both_are_idempotent_and_unpatch_restores_every_original(npu):
    torchvision_npu.unpatch()
    originals = snapshot()
    assert torchvision.get_image_backend() == "PIL"
    assert not [
        v
        for v in originals.values()
        if inspect.isfunction(v) and "torchvision_npu/" in v.__code__.co_filename
    ]
    torchvision_npu.patch()
    patched = snapshot()
    assert len(changed(originals, patched)) > 50
    torchvision_npu.patch()
    assert not changed(patched, snapshot())
    torchvision_npu.unpatch()
    torchvision_npu.unpatch()
    assert not changed(originals, snapshot())


def test_replacements_keep_their_signatures_and_both_pickle():
    with stock():
        originals, to_tensor = snapshot(), F.to_tensor
    patched = snapshot()
    for key in changed(originals, patched):
        if inspect.isfunction(originals.get(key)):
            assert inspect.signature(patched[key]) == inspect.signature(originals[key]), key
    assert pickle.loads(pickle.dumps([to_tensor, F.to_tensor])) == [to_tensor, F.to_tensor]


@pytest.mark.parametrize("path", ["torch.to_dlpack", "torch.utils.dlpack.to_dlpack"])
def test_a_replacement_for_what_is_defined_elsewhere_pickles(npu, path):
    replacement = mechanics.resolve(path)
    assert replacement.__wrapped__ and pickle.loads(pickle.dumps(replacement)) is replacement


@pytest.mark.host_blur
def test_the_image_may_be_passed_by_name(npu):
    with torchvision_npu.profile() as profile:
        F.to_tensor(pic=F.gaussian_blur(img=noise(9, 9), kernel_size=3))
    assert profile.calls("gaussian_blur", "host") == profile.calls("to_tensor", "host") == 1


def test_nothing_runs_until_a_backend_is_set():
    with stock():
        expected = ImageFolder(DATA, recipe("eval"))[0]
    with torchvision_npu.profile() as profile:
        assert_same(ImageFolder(DATA, recipe("eval"))[0], expected)
    assert profile.rows == []
    with pytest.raises(TypeError):
        F.to_tensor(torch.zeros(1, 3, 4, 4, dtype=torch.uint8))


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match=r"Invalid backend 'gpu'.*'npu'"):
        torchvision_npu.set_image_backend("gpu")


def test_importing_last_accelerates_warns_once_and_loads_nothing_optional():
    result = python(
        f"""
        import sys
        from torchvision.datasets import ImageFolder
        from torchvision.datasets.folder import default_loader
        from torchvision.transforms.functional import resize
        import torchvision
        built_before = ImageFolder({str(DATA)!r})
        import torchvision_npu
        assert not {{"av", "cv2", "torch_npu", "torchvision_npu.cli"}} & set(sys.modules) - loaded
        for _ in range(3):
            torchvision.set_image_backend("npu")
        with torchvision_npu.profile() as profile:
            for dataset in built_before, ImageFolder({str(DATA)!r}, loader=default_loader):
                resize(dataset[0][0], 9).tobytes()
        print(profile.calls("decode", "host"), profile.calls("resize", "host"))
    """.replace("import torchvision_npu\n", "loaded = set(sys.modules); import torchvision_npu\n")
    )
    assert result.stdout == "2 2\n"
    assert result.stderr.count("using the host engine, because") == 1


def test_a_moved_internal_is_skipped_with_one_warning():
    gone = [
        mechanics.Patch(f"torchvision.transforms.{name}", id, "")
        for name in ("gone.resize", "functional.gone")
    ]
    with stock():
        with pytest.warns(UserWarning, match=r"transforms\.gone, .*functional\.gone") as caught:
            mechanics.apply_all([*gone, *table.PATCHES])
        assert len(caught) == 1
        torchvision.set_image_backend("npu")


@pytest.mark.parametrize("t", [T, v2])
def test_torchscript_sees_stock_code(npu, t):
    pipeline = torch.nn.Sequential(
        *(t.Resize([20, 20], antialias=True), t.CenterCrop([16, 16]), t.RandomHorizontalFlip(1), t.Pad([1])),
        *(t.GaussianBlur(3, 1.0), t.RandomInvert(1), t.RandomRotation((9, 9)), t.ColorJitter((0.5, 0.5))),
        *(t.ConvertImageDtype(torch.float32), t.Normalize(MEAN, STD)),
    )
    image = torch.randint(0, 256, (3, 30, 30), dtype=torch.uint8)
    with warnings.catch_warnings(), torchvision_npu.profile() as profile:
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(pipeline)(image)
        direct = torch.jit.script(v2.functional.normalize)(scripted, [0.5], [2.0])
        traced = torch.jit.trace(t.Normalize(MEAN, STD), torch.rand(3, 4, 4), check_trace=False)
    assert profile.rows == []
    with stock():
        torch.testing.assert_close(scripted, pipeline(image), atol=2.1 / 255 / min(STD), rtol=0)
        assert_same(direct, F.normalize(scripted, [0.5], [2.0]))
        assert_same(traced(scripted), F.normalize(scripted, MEAN, STD))


@pytest.mark.parametrize("name", ["AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"])
def test_automatic_augmentations_still_script(npu, name):
    image = torch.randint(0, 256, (3, 30, 30), dtype=torch.uint8)

    def scripted():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.jit.script(getattr(T, name)())(image)

    ours = scripted()
    with stock():
        assert_same(ours, scripted())


def test_a_table_of_magnitudes_is_kept_only_while_it_holds(npu):
    def shears(augment, bins=5):
        return augment._augmentation_space(bins, (30, 30))["ShearX"][0]

    class Own(T.AugMix):
        pass

    augment, own = T.AugMix(), Own()
    assert shears(augment) is shears(augment)
    assert shears(own) is not shears(own)
    assert len(shears(augment, 6)) == 6
    augment.all_ops = False
    assert "Color" not in augment._augmentation_space(5, (30, 30))
    with torch.device("meta"):
        assert shears(augment).is_meta
    with FakeTensorMode():
        shears(augment, 3)
    assert shears(augment, 3).tolist() == pytest.approx([0, 0.15, 0.3])


def test_a_table_of_magnitudes_follows_a_replaced_function_and_the_class(npu):
    augment = T.AugMix()

    def table():
        return augment._augmentation_space(3, (30, 30))

    kept = table()["Rotate"][0]
    with mock.patch("torch.linspace", torch.logspace):
        assert table()["Rotate"][0].equal(torch.logspace(0, 30, 3))
    with mock.patch.object(T.AugMix, "all_ops", property(lambda _: False), create=True):
        assert "Color" not in table()
    with mock.patch.object(T.AugMix, "forward"):
        assert table()["Rotate"][0] is not kept
    assert table()["Rotate"][0] is kept and kept.tolist() == [0, 15, 30] and "Color" in table()


@pytest.mark.parametrize("on_class", [False, True])
def test_a_wrapper_that_edits_the_magnitudes_starts_afresh(npu, monkeypatch, on_class):
    augment = T.RandAugment()
    owner = T.RandAugment if on_class else augment
    inner = owner._augmentation_space

    def halving(*args):
        table = inner(*args)
        table["Rotate"][0].mul_(0.5)
        return table

    monkeypatch.setattr(owner, "_augmentation_space", halving)
    assert [augment._augmentation_space(31, (9, 9))["Rotate"][0][-1].item() for _ in range(3)] == [15] * 3


def test_a_wrapper_from_before_the_patch_runs_for_every_image():
    python("""
        import torchvision
        from torchvision.transforms import RandAugment

        inner, calls = RandAugment._augmentation_space, []

        def counting(self, *args):
            calls.append(args)
            return inner(self, *args)

        RandAugment._augmentation_space = counting
        import torchvision_npu
        torchvision.set_image_backend("npu")
        assert RandAugment._augmentation_space is not counting
        augment = RandAugment()
        for _ in range(3):
            augment._augmentation_space(31, (9, 9))
        assert len(calls) == 3, calls
    """)


@pytest.mark.parametrize("functional", [F, v2.functional])
def test_torch_compile_sees_the_same_graphs(npu, functional):
    def graphs():
        found = []
        torch._dynamo.reset()

        def pipeline(x):
            return functional.normalize(
                functional.hflip(functional.resize(x, [8, 8], antialias=True)), MEAN, STD
            )

        def backend(graph, inputs):
            found.extend(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
            return graph.forward

        return torch.compile(pipeline, backend=backend)(torch.arange(432.0).view(3, 12, 12)), found

    with stock():
        expected = graphs()
    assert expected[1]
    assert_same(graphs(), expected)


def test_gradients_vmap_masks_and_boxes_get_stock_code(npu):
    x = torch.rand(2, 3, 4, 4)
    with torchvision_npu.profile() as profile:
        assert F.normalize(x.clone().requires_grad_(), MEAN, STD).grad_fn
        mapped = torch.vmap(lambda image: v2.functional.normalize(image, MEAN, STD))(x)
        mask, boxes = v2.RandomHorizontalFlip(1)(
            tv_tensors.Mask(torch.eye(4)),
            tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 4)),
        )
    assert profile.rows == []
    assert_same(mapped, F.normalize(x, MEAN, STD))
    assert type(mask) is tv_tensors.Mask and boxes.tolist() == [[3, 0, 4, 1]]


@pytest.mark.skipif(torchvision.__version__ < "0.29", reason="the page lists the newest release's patches")
def test_the_documented_list_is_current():
    generated = python(ROOT / "docs" / "write_patches.py", "--print").stdout
    assert (ROOT / "docs" / "patches.md").read_text() == generated, "run python docs/write_patches.py"


@pytest.mark.parametrize(
    ("path", "call"),
    [
        ("torchvision.transforms.functional.to_tensor", "F.to_tensor(image)"),
        ("torchvision.transforms._functional_pil.adjust_brightness", "F.adjust_brightness(image, 1.3)"),
        (
            "torchvision.transforms._functional_tensor.normalize",
            "F.normalize(torch.ones(3, 9, 9), [0.1], [0.2])",
        ),
        ("torchvision.transforms.v2.functional.pil_to_tensor", "v2.pil_to_tensor(image)"),
        ("torchvision.transforms.v2.functional.to_image", "v2.to_image(image)"),
        ("torchvision.datasets.folder.pil_loader", "torchvision.datasets.ImageFolder(DATA)[0]"),
        ("torchvision.datasets.folder.default_loader", "torchvision.datasets.folder.default_loader(DOG)"),
        ("PIL.Image.fromarray", "Image.fromarray(np.zeros((200, 200, 3), np.uint8))"),
        ("PIL.Image.Image.tobytes", "image.tobytes()"),
        ("PIL.Image.Image.transform", "image.rotate(9)"),
        ("PIL.ImageOps.expand", "ImageOps.expand(image, 2)"),
        ("PIL.ImageEnhance.Contrast.__init__", "ImageEnhance.Contrast(image)"),
    ],
)
def test_a_wrapper_from_before_the_patches_is_still_called(npu, path, call):
    owner, name = path.rsplit(".", 1)
    owner, calls = pkgutil.resolve_name(owner), []
    torchvision_npu.unpatch()
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: (calls.append(1), original(*a, **k))[1]))
    try:
        torchvision_npu.patch()
        torchvision.set_image_backend("npu")
        image = Image.open(DOG).convert("RGB").crop((0, 0, 200, 200))
        assert is_deferred(image)
        calls.clear()
        names = {"F": torchvision.transforms.functional, "v2": torchvision.transforms.v2.functional}
        eval(
            call,
            {
                **globals(),
                **names,
                "image": image,
                "ImageOps": ImageOps,
                "ImageEnhance": ImageEnhance,
                "np": np,
            },
        )
        assert calls
    finally:
        torchvision_npu.unpatch()
        setattr(owner, name, original)
