"""Each way to install works away from the checkout, with the core or without."""

import textwrap

import pytest
from support import DATA, DOG


def test_the_demo_runs_from_a_wheel(wheel, installed):
    assert "abi3" in wheel.name
    assert list(installed.packages.rglob("_core.abi3.so"))
    assert (installed.packages / "torchvision_npu" / "py.typed").exists()
    shown = installed.run("torchvision-npu", "demo").stdout
    assert "Samples match: identical" in shown and "decode              host" in shown


def test_doctor_says_whether_the_startup_hook_is_there(installed, empty):
    assert "start-up hook     installed" in installed.run("torchvision-npu", "doctor").stdout
    on_path = empty.run("python", "-m", "torchvision_npu", "doctor", PYTHONPATH=str(installed.packages))
    assert "start-up hook     missing" in on_path.stdout


def test_without_the_core_pillow_does_the_work_and_the_user_is_told_once(sdist, empty):
    empty.install(sdist, CC="false", TORCHVISION_NPU_NO_CORE="1")
    assert not list(empty.packages.rglob("*.so"))
    script = f"""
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
    result = empty.run("python", "-c", textwrap.dedent(script))
    assert result.stdout == "[1, 3, 375, 500]\n{'stock'} 61\n"
    assert result.stderr.count("libjpeg-turbo-devel") == 1


@pytest.mark.parametrize("way", ["git URL", "editable"])
def test_the_startup_hook_comes_and_goes_with_the_package(way, repository, empty):
    what = ["-e", repository] if way == "editable" else [f"git+{repository.as_uri()}"]
    empty.install(*what, TORCHVISION_NPU_NO_CORE="1")  # the hook needs no core, and building one takes long
    script = "import sys, torchvision as t; print(t.get_image_backend(), sys.modules['torchvision_npu'])"
    shown = empty.run("python", "-c", script, TORCHVISION_NPU_ENABLE="1").stdout
    assert shown.startswith("npu ") and str(repository if way == "editable" else empty.packages) in shown
    empty.run("python", "-m", "pip", "uninstall", "-y", "torchvision_npu")
    assert [path.name for path in empty.packages.rglob("*") if path.is_file()] == ["borrowed.pth"]
