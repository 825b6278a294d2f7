"""With a device, masks and gray images stay exact."""

import io

import pytest
import torch
from PIL import Image
from support import assert_same, encode, noise, seed, stock
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from torchvision_npu import profile


class Samples(list):
    def __init__(self, wrap):
        super().__init__(range(4))
        picture = noise(200, 150)
        self.files = encode(picture), encode(picture.quantize(21), "PNG"), encode(picture.convert("L"))
        self.wrap = wrap

    def __getitem__(self, index):
        image, mask, gray = (Image.open(io.BytesIO(file)) for file in self.files)
        geometry = v2.Compose([v2.Resize(170, antialias=True), v2.RandomCrop(140), v2.RandomHorizontalFlip()])
        image, mask, gray = geometry(image.convert("RGB"), self.wrap(mask), gray)
        return v2.ToImage()(image, mask, gray, gray.convert("RGB"))


@pytest.mark.parametrize("wrap", [lambda mask: mask, tv_tensors.Mask], ids=["PIL", "Mask"])
def test_only_colour_images_are_decoded_on_the_device(dvpp, wrap):
    def batch():
        seed(3)
        return next(iter(DataLoader(Samples(wrap), 4)))

    with stock():
        expected = batch()
    with profile() as report:
        image, mask, gray, gray_as_rgb = (field.npu().cpu() for field in batch())
    assert report.calls("decode", "dvpp") == 4
    assert_same([mask, gray], expected[1:3])
    assert torch.equal(gray_as_rgb, expected[3])
    torch.testing.assert_close(image, expected[0], rtol=0, atol=2)
