"""Datasets: their classes, their loaders, and the backend that each keeps."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torchvision
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from support import DATA, DOG, BackendProbe, assert_same, compare, encode, noise, python, stock
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision import transforms as T
from torchvision.datasets import DatasetFolder, ImageFolder, folder

import torchvision_npu
from torchvision_npu.cli.recipes import recipe
from torchvision_npu.originals import WRAPPED


def engines_used(dataset):
    with torchvision_npu.profile() as profile:
        dataset[0]
        next(iter(DataLoader(dataset, 2)))
    return {row.engine for row in profile.rows}


def test_two_datasets_keep_the_backends_they_were_built_under():
    built = {}
    for name in "PIL", "npu":
        torchvision.set_image_backend(name)
        built[name] = ImageFolder(DATA, recipe("eval"))
    for name in "PIL", "npu":
        torchvision.set_image_backend(name)
        assert engines_used(built["PIL"]) == set()
        assert engines_used(built["npu"]) == {"host"}


def test_set_accelerate_npu_turns_one_dataset_on():
    dataset = ImageFolder(DATA, recipe("eval"))
    dataset.set_accelerate_npu()
    assert engines_used(dataset) == {"host"}
    assert torchvision.get_image_backend() == "PIL"
    with pytest.raises(ValueError, match="device index"):
        dataset.set_accelerate_npu("npu:0")


def test_subclasses_explicit_loaders_and_later_transforms():
    class WithPath(ImageFolder):
        def __getitem__(self, index):
            path = self.samples[index][0]
            return self.transform(self.loader(path)), path

    def job():
        late = ImageFolder(DATA)
        late.transform = recipe("train")
        explicit = DatasetFolder(DATA, folder.default_loader, (".jpg",), recipe("train"))
        return late[1], explicit[2], WithPath(DATA, recipe("train"))[3]

    assert compare(job).calls("decode", "host") == 3


def test_a_custom_loader_is_called(npu):
    assert ImageFolder(DATA, loader=len)[0][0] == len(str(DATA / "cat" / "cat.0001.jpg"))


@pytest.mark.skipif(torchvision.__version__ < "0.22", reason="Food101 opens its own files")
def test_other_datasets_that_default_to_the_loader(tmp_path):
    root = tmp_path / "food-101"
    (root / "meta").mkdir(parents=True)
    (root / "images").symlink_to(DATA)
    (root / "meta" / "train.json").write_text('{"dog": ["dog/dog.0001"]}')
    compare(lambda: datasets.Food101(tmp_path, transform=recipe("train"))[0], ["decode", "resize"])


def test_the_classes_are_still_torchvisions():
    assert issubclass(datasets.ImageNet, ImageFolder)
    with stock():
        assert datasets.ImageFolder is ImageFolder


def test_datasets_pickle_whenever_they_were_built():
    with stock():
        before = ImageFolder(DATA, recipe("eval"))
    torchvision.set_image_backend("npu")
    after = ImageFolder(DATA, recipe("eval"))
    for dataset in before, after:
        assert engines_used(pickle.loads(pickle.dumps(dataset))) == {"host"}
    expected = after[0]
    with stock():
        assert_same(pickle.loads(pickle.dumps(after))[0], expected)


def test_a_pickled_dataset_opens_without_this_package(npu, tmp_path):
    (tmp_path / "dataset").write_bytes(pickle.dumps(ImageFolder(DATA, T.Resize(9))))
    script = f"""
        import pickle, sys
        sys.modules["torchvision_npu"] = None
        print(pickle.load(open({str(tmp_path / "dataset")!r}, "rb"))[0][0].size)
    """
    assert python(script).stdout == "(12, 9)\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_keep_the_backend(npu, method):
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
    assert list(DataLoader(BackendProbe(), 2, **options)) == [["npu", "npu"]]
    with stock():
        expected = list(DataLoader(ImageFolder(DATA, recipe("eval")), 6))
    with torchvision_npu.profile() as profile:
        assert_same(list(DataLoader(ImageFolder(DATA, recipe("eval")), 6, **options)), expected)
    assert profile.calls("decode", "host") == 12


def test_eight_threads_on_one_dataset(npu):
    with stock():
        expected = list(ImageFolder(DATA, recipe("eval"))) * 8
    dataset = ImageFolder(DATA, recipe("eval"))
    with torchvision_npu.profile() as profile, ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(dataset.__getitem__, list(range(12)) * 8)), expected)
    assert profile.calls("decode", "host") == 96


def test_pil_loader_still_gives_an_image(npu):
    assert isinstance(folder.pil_loader(DOG), Image.Image)


def test_a_loader_that_wraps_the_default_one_gives_stock_samples():
    compare(
        lambda: ImageFolder(DATA, recipe("eval"), loader=lambda path: folder.default_loader(path))[0],
        ["decode"],
    )


def test_a_mixins_loader_is_found():
    class Mixin:
        def loader(self):
            return "mine"

    class Mixed(datasets.VisionDataset, Mixin):
        pass

    assert Mixed("root").loader() == "mine" and not hasattr(datasets.VisionDataset("root"), "loader")


@pytest.mark.parametrize("workers", [0, 2])
def test_default_loader_gives_images_in_a_datasets_own_threads(workers):
    paths = sorted(map(str, DATA.rglob("*.jpg")))[:2]

    class Pairs(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            with ThreadPoolExecutor(2) as pool:
                return [isinstance(image, Image.Image) for image in pool.map(folder.default_loader, paths)]

    torchvision.set_image_backend("npu")
    assert Pairs()[0] == [True, True]
    assert list(DataLoader(Pairs(), None, num_workers=workers)) == [[True, True]] * 2


def _upright(original):
    return lambda *args, **kwargs: ImageOps.exif_transpose(original(*args, **kwargs))


def _inverting(original):
    return functools.wraps(original)(lambda *args, **kwargs: ImageOps.invert(original(*args, **kwargs)))


def _naming(original):
    def named(file, *args, **kwargs):
        image = original(file, *args, **kwargs)
        image.info["name"] = getattr(file, "name", None)
        return image

    return named


@pytest.mark.parametrize(
    ("owner", "name", "wrap"),
    [
        (Image, "open", _upright),
        (Image, "open", _inverting),
        (Image, "open", _naming),
        (Image, "open", lambda original: functools.partial(_upright(original))),
        (Image.Image, "convert", _inverting),
    ],
)
def test_a_scripts_wrapper_around_pillow_gets_the_whole_file(tmp_path, owner, name, wrap):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "turned.jpg").write_bytes(encode(noise(64, 48), exif=exif))

    def job():
        with mock.patch.object(owner, name, wrap(getattr(owner, name))):
            return ImageFolder(tmp_path)[0][0]

    compare(job, ["decode"])


def _drafting(original):
    return lambda image: (original(image), image.draft("RGB", (16, 12)))[0]


def _marking(original):
    return lambda image, *args: (image.info.update(was_wrapped=True), original(image, *args))[1]


@pytest.mark.parametrize(
    ("name", "wrap", "declines"),
    [
        ("_open", _drafting, ()),
        ("load", _marking, ()),
        ("load_read", _marking, WRAPPED),
        ("load_end", _marking, WRAPPED),
    ],
)
def test_a_wrapper_on_the_jpeg_class_is_called(tmp_path, name, wrap, declines):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "0.jpg").write_bytes(encode(noise(64, 48)))

    def job():
        with mock.patch.object(JpegImageFile, name, wrap(getattr(JpegImageFile, name))):
            return ImageFolder(tmp_path)[0][0]

    compare(job, declines=declines)
