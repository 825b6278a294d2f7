"""A wheel built from the sdist works away from the checkout, with a compiler or without."""

import shutil
import zipfile

import pytest
from support import DATA, DOG, ROOT, python


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "torchvision_npu", source / "torchvision_npu", ignore=shutil.ignore_patterns("*.so")
    )
    for name in "setup.py", "pyproject.toml", "requirement.txt", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    (archive,) = (source / "dist").iterdir()
    return archive


def install(sdist, folder, **environment):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
    python("-m", "pip", "wheel", *options, "-w", folder, sdist, **environment)
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder)
    assert (folder / "torchvision_npu" / "py.typed").exists()
    return wheel


def test_the_demo_runs_from_a_wheel(sdist, tmp_path):
    assert "abi3" in install(sdist, tmp_path).name
    assert list(tmp_path.rglob("_core.abi3.so"))
    shown = python("-m", "torchvision_npu", "demo", cwd=tmp_path).stdout
    assert "Samples match: identical" in shown and "decode              host" in shown


def test_without_a_compiler_pillow_does_the_work_and_the_user_is_told_once(sdist, tmp_path):
    install(sdist, tmp_path, CC="false")
    assert not list(tmp_path.rglob("*.so"))
    script = f"""
        import sys
        # An editable install would otherwise supply the core from the checkout.
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
        import torch, torchvision, torchvision_npu
        from torchvision_npu.cli.recipes import RECIPES, recipe

        def epoch(backend, name):
            torchvision.set_image_backend(backend)
            torch.manual_seed(0)
            dataset = torchvision.datasets.ImageFolder({str(DATA)!r}, recipe(name))
            return list(torch.utils.data.DataLoader(dataset, 6, num_workers=name == "train"))

        with torchvision_npu.profile() as profile:
            for name in RECIPES:
                torch.testing.assert_close(epoch("npu", name), epoch("PIL", name), rtol=0, atol=0)
            torchvision.set_image_backend("npu")
            print(list(torchvision.datasets.folder.default_loader({str(DOG)!r}).shape))
        print({{row.engine for row in profile.rows}}, profile.calls("decode"))
    """
    result = python(script, PYTHONPATH=str(tmp_path))
    assert result.stdout == "[1, 3, 375, 500]\n{'stock'} 61\n"
    assert result.stderr.count("libjpeg-turbo-devel") == 1
