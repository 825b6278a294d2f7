"""TORCHVISION_NPU_ENABLE=1 reaches every Python process under a command, however it is started."""

import socket
import textwrap

import pytest
from loader.libraries import require
from support import DATA, DOG

ON = {"TORCHVISION_NPU_ENABLE": "1"}
# An unedited script. It looks the plugin up only to say where its files were decoded.
PRELUDE = f"""
import os, sys
import PIL.Image, torch
import torchvision.datasets as datasets
from torchvision import transforms

def loader(**options):
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    return torch.utils.data.DataLoader(datasets.ImageFolder({str(DATA)!r}, steps), 2, **options)

def report(work):
    assert isinstance(datasets.folder.default_loader({str(DOG)!r}), PIL.Image.Image)
    with sys.modules["torchvision_npu"].profile() as profile:
        work()
    rank = os.environ.get("LOCAL_RANK", 0)
    sys.stdout.write(f"rank {{rank}} decoded {{profile.calls('decode', 'host')}}\\n")
"""


def write_script(folder, body="report(lambda: list(loader()))"):
    path = folder / "train.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def reports(result):
    return sorted(line for line in result.stdout.splitlines() if line.startswith("rank "))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def modules_at_start(environment, **variables):
    return set(environment.run("python", "-c", "import sys; print(*sys.modules)", **variables).stdout.split())


def test_it_imports_nothing_when_off_and_only_itself_when_on(installed, empty):
    plain = modules_at_start(empty)
    for value in "", "0":
        assert modules_at_start(installed, TORCHVISION_NPU_ENABLE=value) == plain
    assert modules_at_start(installed) == plain
    added = {name for name in modules_at_start(installed, **ON) - plain if "importlib" not in name}
    assert added - {"__future__", "types", "warnings"} == {"_torchvision_npu_startup"}


def test_it_waits_through_look_ups_and_failed_imports(installed):
    script = """
        import importlib.util, sys
        assert importlib.util.find_spec("torchvision") and "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            import torchvision
        except ImportError:
            del sys.modules["torch"]
        import torch
        assert "torchvision_npu" not in sys.modules
        from torchvision.transforms import v2
        import torchvision
        print(torchvision.get_image_backend(), vars(torchvision.__loader__).keys() - {"name", "path"})
        print([finder for finder in sys.meta_path if "startup" in repr(finder)])
    """
    assert installed.run("python", "-c", textwrap.dedent(script), **ON).stdout == "npu set()\n[]\n"


def test_a_script_may_import_the_plugin_first_and_choose_another_backend(installed, tmp_path):
    (tmp_path / "own.py").write_text(
        textwrap.dedent("""
        import multiprocessing, torchvision_npu

        if __name__ == "__main__":
            print(torchvision_npu.get_image_backend())
            torchvision_npu.set_image_backend("PIL")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(torchvision_npu.get_image_backend))
        """)
    )
    result = installed.run("python", tmp_path / "own.py", **ON)
    assert result.stdout == "npu\nPIL\n" and result.stderr.count("using the host engine") <= 1


@pytest.mark.parametrize("variable", ["TORCHVISION_NPU_ENABLE", "TORCHVISION_NPU_PRECISION"])
def test_a_bad_variable_ends_the_script_with_one_line(installed, variable):
    script = "try:\n    import torchvision\nexcept Exception:\n    pass"
    result = installed.run("python", "-c", script, check=False, **{**ON, variable: "yes"})
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert f"{variable} is 'yes'; it must be" in result.stderr


def test_python_in_a_shell_script(installed, tmp_path):
    (tmp_path / "launch.sh").write_text(f'cd / && python "{write_script(tmp_path)}"')
    assert reports(installed.run("sh", tmp_path / "launch.sh", **ON)) == ["rank 0 decoded 12"]


def test_torchrun(installed, tmp_path):
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    result = installed.run("python", "-m", "torch.distributed.run", *options, write_script(tmp_path), **ON)
    assert reports(result) == ["rank 0 decoded 12", "rank 1 decoded 12"]


def test_accelerate_launch(installed, tmp_path):
    require("accelerate")
    command = "python", "-m", "accelerate.commands.launch", "--cpu", write_script(tmp_path)
    assert reports(installed.run(*command, HF_HOME=str(tmp_path), **ON)) == ["rank 0 decoded 12"]


def test_run_reaches_the_rank_that_lightning_starts(installed, tmp_path):
    require("lightning")
    body = """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Conv2d(3, 1, 1)

            def training_step(self, batch, index):
                return self.layer(batch[0]).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True)
        report(lambda: trainer.fit(Model(), loader(num_workers=1)))
    """
    result = installed.run("torchvision-npu", "run", write_script(tmp_path, body), GLOO_SOCKET_IFNAME="lo")
    assert reports(result) == ["rank 0 decoded 6", "rank 1 decoded 6"]
