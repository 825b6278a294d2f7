"""`run`, as a user would call it."""

import os
import re
import sys
import textwrap

import pytest
from support import DATA, DOG, python

from torchvision_npu import settings
from torchvision_npu.cli import main


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("SIZE = 20")
    (tmp_path / "train.py").write_text(
        textwrap.dedent(f"""
        import atexit, pickle, sys
        import PIL.Image, torch
        import torchvision.datasets as datasets
        from torchvision import transforms
        from neighbour import SIZE

        def train(rank):
            transform = transforms.Compose([transforms.Resize((SIZE, SIZE)), transforms.ToTensor()])
            if "--by-hand" in sys.argv:
                return transform(PIL.Image.new("RGB", (64, 64)))
            list(torch.utils.data.DataLoader(datasets.ImageFolder({str(DATA)!r}, transform), 4))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train) if "--spawn" in sys.argv else train(0)
            assert isinstance(datasets.folder.default_loader({str(DOG)!r}), PIL.Image.Image)
            atexit.register(pickle.dumps, train)
            print(sys.argv[1:])
            sys.exit(3 if "--fail" in sys.argv else 0)
        """)
    )
    return tmp_path / "train.py"


def test_run_passes_on_arguments_and_status_and_gives_advice(script):
    result = python(
        "-m",
        "torchvision_npu",
        "run",
        "--profile",
        "--",
        script,
        "--",
        "--by-hand",
        "--fail",
        "-h",
        check=False,
    )
    assert (result.returncode, result.stdout) == (3, "['--', '--by-hand', '--fail', '-h']\n")
    assert re.search(r"resize +host +1 ", result.stderr) and "Pickling" not in result.stderr
    assert "saw no file being decoded" in result.stderr


def test_run_reaches_ranks_from_spawn(script):
    result = python("-m", "torchvision_npu", "run", "--profile", script, "--spawn")
    assert re.search(r"decode +host +12 ", result.stderr)


def test_run_under_torchrun(script):
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29641",
    )
    result = python(*torchrun, "-m", "torchvision_npu", "run", "--profile", script)
    assert len(re.findall(r"decode +host +12 ", result.stderr)) == 2 and "rank 1" in result.stderr


def test_run_a_package_as_python_does(script):
    package = script.parent / "project"
    package.mkdir()
    (package / "__init__.py").write_text("NAME = 'own'")
    report = "from . import NAME; print(NAME, __spec__.name, sys.argv[0] == __file__)"
    (package / "train.py").write_text(script.read_text().replace("print(sys", f"{report}; print(sys"))
    command = "-m", "torchvision_npu", "run", "--profile", "-m", "project.train", "--spawn", "-m"
    result = python(*command, cwd=script.parent)
    assert result.stdout == "own project.train True\n['--spawn', '-m']\n"
    assert re.search(r"decode +host +12 ", result.stderr)


@pytest.mark.parametrize("arguments", ["project/train.py", "-m project.train"])
def test_the_script_has_the_globals_that_python_gives(tmp_path, arguments):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "__init__.py").write_text("import sys; print(sys.argv)")
    (tmp_path / "project" / "train.py").write_text(
        "__builtins__.print(type(__loader__), __file__, globals().get('__cached__'))"
    )
    expected = python(*arguments.split(), cwd=tmp_path).stdout
    assert python("-m", "torchvision_npu", "run", *arguments.split(), cwd=tmp_path).stdout == expected


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the command in this process, and puts back all that it changes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHVISION_NPU_ENABLE", "")
    monkeypatch.setattr(settings, "script_is_unedited", False)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    return lambda *arguments: main(["run", *arguments])


def test_a_package_runs_its_main_and_children_are_told(run, tmp_path, capsys):
    (tmp_path / "a_package").mkdir()
    (tmp_path / "a_package" / "__main__.py").write_text("print(__name__, __spec__.name)")
    assert run("-m", "a_package") == 0
    assert capsys.readouterr().out == "__main__ a_package.__main__\n"
    assert os.environ["TORCHVISION_NPU_ENABLE"] == "1"


@pytest.mark.parametrize(
    "arguments", ["absent.py", "-- absent.py", "-m absent", "-m absent.train", "-m json.absent", "-m .absent"]
)
def test_a_wrong_name_is_one_line(run, arguments, capsys):
    assert run(*arguments.split()) == 2
    errors = capsys.readouterr().err
    assert "absent" in errors and errors.count("\n") == 1


@pytest.mark.parametrize("arguments", ["", "--", "-m", "-m email", "-m sys", "-m random.py"])
def test_nothing_to_run_is_one_line(run, arguments, capsys):
    assert run(*arguments.split()) == 2
    assert re.fullmatch(r"torchvision-npu: run .*needs .*\n", capsys.readouterr().err)
