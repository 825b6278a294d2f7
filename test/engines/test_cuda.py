"""The CUDA engine. Choosing its decoder needs no GPU; everything else is skipped without one."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torchvision
from support import DATA
from torch.utils.data import DataLoader
from torchvision import transforms as T

from benchmarks import exact_resize
from torchvision_npu import profile
from torchvision_npu.engines import Unusable, cuda

# nvJPEG upsamples chroma in its own way, so single pixels differ from libjpeg's by more than this.
MEAN_LEVELS = 2

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", "cuda")
    try:
        torchvision.set_image_backend("npu")
    except Unusable as cause:
        pytest.skip(str(cause))


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_asking_for_it_without_a_gpu_is_an_error(monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", "cuda")
    with pytest.raises(Unusable, match="TORCHVISION_NPU_ENGINE is cuda, but torch finds no CUDA device"):
        torchvision.set_image_backend("npu")


def test_torchcodec_comes_first_and_gets_the_whole_batch(monkeypatch):
    decoders = SimpleNamespace(decode_jpeg=lambda files, *, mode, device: [files, mode, device])
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", decoders)
    assert cuda.find_decoder()([1, 2], "RGB", "cuda:1") == [[1, 2], "RGB", "cuda:1"]


@pytest.mark.parametrize(("release", "calls"), [("0.16.2", [1, 2]), ("0.20.1+cu124", [[1, 2]])])
def test_torchvisions_decoder_is_used_until_it_is_deprecated(monkeypatch, release, calls):
    seen = []
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda files, mode, device: seen.append(files))
    monkeypatch.setattr(torchvision, "__version__", release)
    cuda.find_decoder()([1, 2], "RGB", "cuda")
    assert seen == calls
    monkeypatch.setattr(torchvision, "__version__", "0.29.0")
    with pytest.raises(Unusable, match="pip install 'torchcodec"):
        cuda.find_decoder()


@needs_gpu
def test_the_loader(engine):
    path = DATA / "dog/dog.0001.jpg"
    with profile() as seen:
        image = torchvision.datasets.folder.default_loader(path)
    torchvision.set_image_backend("PIL")
    expected = T.functional.pil_to_tensor(torchvision.datasets.folder.default_loader(path))[None]
    assert (image.device.type, image.shape, seen.calls("decode", "cuda")) == ("cuda", expected.shape, 1)
    assert (image.cpu().float() - expected).abs().mean() <= MEAN_LEVELS


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "pin_memory": True}], ids=str)
def test_batches_are_built_on_the_gpu(engine, options):
    def epoch(backend):
        torchvision.set_image_backend(backend)
        torch.manual_seed(0)
        transform = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor()])
        dataset = torchvision.datasets.ImageFolder(DATA, transform)
        return [(images.cuda(), labels) for images, labels in DataLoader(dataset, 4, shuffle=True, **options)]

    with profile() as seen:
        ours = epoch("npu")
    assert seen.calls("decode", "cuda") == seen.calls("decode") == 12
    for (images, labels), (expected, expected_labels) in zip(ours, epoch("PIL")):
        assert (type(images), images.device.type) == (torch.Tensor, "cuda")
        assert torch.equal(labels, expected_labels)
        assert (images - expected).abs().mean((1, 2, 3)).max() * 255 <= MEAN_LEVELS


@needs_gpu
def test_the_exact_resize_equals_pillows_with_tf32_off_and_on(capsys):
    assert exact_resize.main([str(DATA), "--device", "cuda", "--rounds", "1"]) == 0, capsys.readouterr().out
