"""A printed profile says what was accelerated, what was not, and what to change."""

import io
import time

import pytest
import torch
import torchvision
from PIL import Image
from support import DATA, DOG, encode, noise, python
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from torchvision_npu import open_image, profile, summary
from torchvision_npu.reasons import Cure, Reason
from torchvision_npu.report import LoaderTime, ProfileRow


def printed(job):
    job()  # the first use's checks would outweigh the work
    with profile() as report:
        for _ in range(5):
            job()
    return str(report).split("\n\n")[1].splitlines()


def resized(mode="RGB", **options):
    data = encode(noise(300, 300).convert(mode), **options)
    return lambda: T.Resize(20)(Image.open(io.BytesIO(data))).tobytes()


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"format": "PNG"}, {"format": "WEBP"}], ids=str
)
def test_a_file_that_the_core_decodes(npu, options):
    accelerated, rest, advice = printed(resized(**options))
    assert accelerated == "Accelerated on the host: decode, resize."
    assert "ran at stock speed" in rest and "TORCHVISION_NPU_CACHE" in advice


@pytest.mark.parametrize(("workers", "advice"), [(0, "num_workers"), (1, "TORCHVISION_NPU_CACHE")])
def test_workers_come_first_and_then_the_cache(npu, workers, advice):
    dataset = ImageFolder(DATA, T.Compose([T.CenterCrop(200), T.ToTensor()]))
    loader = DataLoader(dataset, 6, num_workers=workers)
    assert advice in printed(lambda: list(loader))[-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_whole_time_is_split(npu, workers):
    """Sleeping gives lower bounds, which hold on a machine of any speed."""
    dataset = ImageFolder(DATA, lambda image: time.sleep(0.01) or T.ToTensor()(T.Resize((9, 9))(image)))
    loader = DataLoader(dataset, 6, num_workers=workers, collate_fn=lambda _: time.sleep(0.1))
    with profile() as report:
        list(loader)
    spent = report.loader_time
    assert (spent.batches, spent.batches_from_workers) == (2, 2 * workers)
    assert spent.dataset >= 0.12 and spent.collate_fn >= 0.2 and (spent.sending > 0) == bool(workers)
    assert spent.ours >= sum(row.seconds for row in report.rows) * 0.99 > 0
    assert "in the dataset's other code" in str(report)


def test_advice_is_weighed_against_the_loaders_whole_time():
    rows = [ProfileRow("decode", "host", "", 9, 1.0)]
    assert summary.best_change(rows, LoaderTime(1, 1, ours=1, collate_fn=79)).startswith("nothing")
    assert "up to 25% of the loader's time" in summary.best_change(rows, LoaderTime(1, 1, ours=1, dataset=3))


def test_a_png_that_only_pillow_decodes(npu):
    _, rest, _, advice = printed(resized("P", format="PNG", bits=4))
    assert rest.startswith("Not accelerated: decode (5 of 5 calls). Reason: a PNG that is interlaced, or")
    assert advice.startswith("To gain most: set TORCHVISION_NPU_CACHE")


@pytest.mark.parametrize("opener", [Image.open, open_image])
def test_the_cache_is_no_cure_for_a_format_that_it_does_not_hold(npu, opener):
    data = encode(noise(300, 300), "TIFF")
    assert "CACHE" not in printed(lambda: T.Resize(20)(opener(io.BytesIO(data))).tobytes())[-1]


def test_an_image_with_alpha(npu):
    data = encode(noise(300, 300).convert("RGBA"), "PNG")
    lines = printed(lambda: T.ColorJitter(contrast=(2, 2))(Image.open(io.BytesIO(data))))
    assert lines[1].startswith("Not accelerated: adjust_contrast") and '.convert("RGB")' in lines[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_decoding_to_a_tensor(npu):
    data = torch.frombuffer(bytearray(encode(noise(300, 300))), dtype=torch.uint8)
    assert "after the crops" in printed(lambda: torchvision.io.decode_jpeg(data))[-1]
    data = torch.frombuffer(bytearray(encode(noise(300, 300).convert("P"), "PNG")), dtype=torch.uint8)
    assert "open files with PIL.Image.open, and set" in printed(lambda: torchvision.io.decode_image(data))[-1]


def test_pixels_from_another_decoder_and_no_work_at_all(npu):
    for job in lambda: T.Resize(20)(noise(300, 300)).tobytes(), lambda: None:
        lines = "\n".join(printed(job))
        assert "The backend is on" in lines and "OpenCV" in lines
        assert "ENABLE" not in lines and "Image.open" not in lines


def test_only_a_backend_that_is_off_is_to_be_turned_on():
    assert "TORCHVISION_NPU_ENABLE" in printed(resized())[0]


def test_the_dearest_cause_wins_and_a_trifle_is_no_advice():
    hits, alpha = (
        ProfileRow("cache hit", "host", "", 9, 1.0),
        ProfileRow("resize", "stock", Reason("alpha", Cure.CONVERT_TO_RGB), 1, 0.01),
    )
    assert summary.best_change([hits, alpha], LoaderTime()).startswith("nothing")
    assert "RGB" in summary.best_change([hits, alpha._replace(seconds=0.5)], LoaderTime())
    full = ProfileRow("cache miss", "host", Reason("full", Cure.LARGER_CACHE), 9, 0.0)
    assert "CACHE_GB" in summary.best_change(
        [hits, alpha, full, ProfileRow("decode", "host", "", 9, 2.0)], LoaderTime()
    )


def test_finishing_a_batch_on_the_device_counts_as_accelerated():
    rows = [ProfileRow("normalize", "stock", Reason("once", Cure.NONE_NEEDED), 6, 0.1)]
    assert summary.summarize(rows, LoaderTime(), True).startswith(
        "Accelerated on the device: normalize.\nAnything not listed"
    )


def test_a_full_cache(npu, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", "0")
    *_, counts, advice = printed(resized("P", format="PNG", bits=4))
    assert counts == "The cache had 0 hits and 5 misses." and "raise TORCHVISION_NPU_CACHE_GB" in advice


def test_without_the_core():
    result = python(f"""
        import sys
        sys.modules["torchvision_npu._core"] = None
        import torchvision, torchvision_npu
        torchvision.set_image_backend("npu")
        with torchvision_npu.profile() as report:
            torchvision_npu.open_image({str(DOG)!r}).tobytes()
        print(report)
    """)
    assert result.stdout.splitlines()[-1].startswith("To gain most: install the C core")
