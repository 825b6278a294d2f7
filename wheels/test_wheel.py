"""An installed manylinux wheel, in the sandbox of `wheels/test`, which runs the parity tests too."""

from __future__ import annotations

import io
import os
import platform
import re
import struct
import subprocess
import sys
import textwrap
import zlib
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
from PIL import Image
from sources.files import picture
from support import DATA, ROOT, compare, encode
from torchvision.transforms import functional as F

from torchvision_npu import native
from torchvision_npu.engines.host import blur, selfcheck
from torchvision_npu.engines.host.kernels import KERNELS
from torchvision_npu.engines.host.run import run_alone
from torchvision_npu.records import Declined
from torchvision_npu.records.program import Program
from torchvision_npu.records.steps import GaussianBlur

CORE = Path(native.core.__file__)
BUNDLED = sorted(CORE.parents[1].glob("torchvision_npu.libs/*"))
COMMAND = Path(sys.prefix, "bin", "torchvision-npu")
FILES = {
    "baseline": ("JPEG", {}),
    "progressive": ("JPEG", {"progressive": True}),
    "PNG": ("PNG", {}),
    "lossy": ("WEBP", {}),
    "lossless": ("WEBP", {"lossless": True}),
}


def python(*arguments: str | Path, check: bool = True, **variables: str) -> subprocess.CompletedProcess[str]:
    """With far more patience than the ordinary tests', for the emulator's sake."""
    command, environment = [sys.executable, *map(str, arguments)], {**os.environ, **variables}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert not check or result.returncode == 0, result.stdout + result.stderr[-5000:]
    return result


def file_of(kind: str, size: tuple[int, int] = (301, 203)) -> bytes:
    format, options = FILES[kind]
    return encode(picture(*size), format, **options)


def test_the_system_has_no_headers_no_libraries_and_no_checkout() -> None:
    assert not list(Path("/usr").glob("*")) and not (ROOT / "torchvision_npu").exists()
    assert CORE.is_relative_to(sys.prefix) and platform.libc_ver() == ("glibc", "2.28")
    for name in "libjpeg.so.62", "libjpeg.so.8", "libdeflate.so.0", "libwebp.so.7", "libwebpdecoder.so.3":
        # In a new process, because torchvision has loaded copies of its own here.
        assert "No such file" in python("-c", f"import ctypes; ctypes.CDLL({name!r})", check=False).stderr


def test_each_library_comes_with_its_licence() -> None:
    assert [path.name.partition("-")[0] for path in BUNDLED] == ["libdeflate", "libjpeg", "libwebpdecoder"]
    read = metadata.distribution("torchvision_npu").read_text
    for name, words in {
        "LICENSE": "BSD 3-Clause",
        "NOTICE": "based in part on the work of the Independent JPEG Group",
        "libjpeg-turbo/LICENSE.md": "libjpeg-turbo Licenses",
        "libjpeg-turbo/README.ijg": "LEGAL ISSUES",
        "libdeflate/COPYING": "Eric Biggers",
        "libwebp-base/COPYING": "Google",
    }.items():
        assert words in (read(f"licenses/{name}") or ""), name


@pytest.mark.parametrize("path", [CORE, *BUNDLED], ids=lambda path: path.name)
def test_it_loads_with_the_largest_pages_of_its_machine(path: Path) -> None:
    """Many aarch64 kernels have pages of 64 KiB, and the emulator would not notice."""
    page, data = 65536 if platform.machine() == "aarch64" else 4096, path.read_bytes()
    start, size, count = struct.unpack_from("<Q14xHH", data, 32)
    headers = [struct.unpack_from("<I4xQQ16xQQ", data, start + index * size) for index in range(count)]
    loaded = [header[1:] for header in headers if header[0] == 1]
    end = 0
    for offset, address, length, alignment in loaded:
        assert alignment >= page and (address - offset) % page == 0 and address - address % page >= end
        end = address + length
    assert loaded


def test_doctor() -> None:
    facts = {line[:18].strip(): line[18:] for line in python(COMMAND, "doctor").stdout.splitlines()}
    assert facts["vector path"] == {"x86_64": "AVX2", "aarch64": "NEON"}[platform.machine()]
    assert (facts["kernels"], facts["start-up hook"]) == ("all agree with Pillow", "installed")
    notice = metadata.distribution("torchvision_npu").read_text("licenses/NOTICE") or ""
    for library in "libjpeg-turbo", "libdeflate", "libwebp":
        assert f"{library} {facts[library]} " in notice.replace("-base", "")


def test_demo() -> None:
    shown = python(COMMAND, "demo").stdout
    assert "Samples match: identical" in shown and "decode              host" in shown


def test_an_unedited_script() -> None:
    script = f"""
        import hashlib, sys, torch
        from torchvision import datasets, transforms as T

        def epoch():
            torch.manual_seed(0)
            steps = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor()])
            loader = torch.utils.data.DataLoader(datasets.ImageFolder({str(DATA)!r}, steps), 4, num_workers=2)
            print(hashlib.sha256(torch.cat([images for images, _ in loader]).numpy()).hexdigest())

        epoch()
        if plugin := sys.modules.get("torchvision_npu"):  # only to say who did the work
            with plugin.profile() as profile:
                epoch()
            print(profile.calls("decode", "host"), profile.calls("resize", "host"))
    """
    command = "-c", textwrap.dedent(script)
    (stock,) = python(*command).stdout.splitlines()
    assert python(*command, TORCHVISION_NPU_ENABLE="1").stdout.splitlines() == [stock, stock, "12 12"]


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_decoded_by_the_core(kind: str) -> None:
    data = file_of(kind)
    compare(lambda: F.resize(Image.open(io.BytesIO(data)), [50, 60]), ["decode", "resize"])


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_from_the_cache(kind: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TORCHVISION_NPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", "0.1")
    data = file_of(kind)
    epochs = [compare(lambda: F.resize(Image.open(io.BytesIO(data)), [50, 60]), ["resize"]) for _ in range(2)]
    assert [profile.calls("decode") for profile in epochs] == [1, 0]


@pytest.mark.parametrize("scale", [2, 4, 8])
def test_a_draft_is_decoded_by_the_core(scale: int) -> None:
    data = file_of("baseline")

    def job() -> Image.Image:
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (301 // scale, 203 // scale))
        return F.resize(image, [20, 30])

    compare(job, ["decode", "resize"])


def test_pixels_in_memory_are_resized_by_the_core() -> None:
    compare(lambda: F.resize(picture(301, 203), [50, 60]), ["resize"])


@pytest.mark.parametrize("step_type", KERNELS, ids=lambda step_type: step_type.__name__)
def test_a_kernel_equals_pillows_and_is_not_withdrawn(step_type: type) -> None:
    kernel = KERNELS[step_type]
    examples = kernel.examples
    if step_type is GaussianBlur:
        try:
            examples = (blur.prepared(GaussianBlur((9, 5), (2.0, 0.7), "v1"), 3, (40, 48)),)
        except Declined as declined:
            pytest.skip(declined.reason)
    assert examples
    for step in examples:
        assert step.operation not in selfcheck.withdrawn()
        for image, source in map(selfcheck._example, kernel.modes(step)):
            ours = run_alone(Program(source, (selfcheck._for_mode(step, image.mode),)))
            assert selfcheck._levels_between(ours, kernel.with_pillow(image, step)) == 0


def test_every_order_of_import_decodes_alike(tmp_path: Path) -> None:
    expected = {}
    for kind in "baseline", "PNG", "lossy":
        path = tmp_path / f"picture.{FILES[kind][0].lower()}"
        path.write_bytes(file_of(kind, (83, 71)))
        expected[f"{path.name} {zlib.crc32(Image.open(path).tobytes())}"] = 24 * 4
    assert Counter(python(ROOT / "wheels" / "import_orders.py", tmp_path).stdout.splitlines()) == expected


@pytest.mark.parametrize("first", ["ours", "theirs"])
def test_no_symbol_crosses_even_between_global_libraries(first: str) -> None:
    """The dynamic linker lists what it binds. Whichever library is global and first captures equal names."""
    patterns = "PIL/_imaging.*so", "PIL/_webp.*so", "torchvision/image*.so", "cv2/cv2.*so"
    theirs = [next(CORE.parents[1].glob(pattern)) for pattern in patterns]
    script = "import ctypes, sys, torch; [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in sys.argv[1:]]"
    order = [CORE, *theirs] if first == "ours" else [*theirs, CORE]
    trace = python("-c", script, *order, LD_DEBUG="bindings").stderr
    ours = {path.name for path in (CORE, *BUNDLED)}
    pairs = set(re.findall(r"binding file \S*/(\S+) \[0\] to \S*/(\S+) \[0\]", trace))
    assert {user for user, owner in pairs if owner in ours} == ours
    system = re.compile(r"(python|lib(c|m|pthread)\.so|ld-linux)")
    assert {owner for user, owner in pairs if user in ours and not system.match(owner)} <= ours
