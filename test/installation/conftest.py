"""The project as users get it: a repository, an sdist, a wheel, and environments to install them in."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from support import ROOT, python

PIP_OPTIONS = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"


class Environment:
    """A new virtual environment. It borrows the libraries of this one, but none of its .pth files."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.packages,) = folder.glob("lib/*/site-packages")
        libraries = [path for path in sys.path if path.endswith("-packages")]
        (self.packages / "borrowed.pth").write_text("\n".join(libraries))

    def run(self, *command, check=True, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        inherited["PATH"] = f"{self.folder / 'bin'}{os.pathsep}{inherited['PATH']}"
        result = subprocess.run(
            list(map(str, command)),
            env={**inherited, **variables},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def try_to_install(self, *what, check=False, **variables):
        command = "python", "-m", "pip", "install", *PIP_OPTIONS, "--ignore-installed", *what
        return self.run(*command, check=check, **variables)

    def install(self, *what, **variables):
        self.try_to_install(*what, check=True, **variables)
        return self


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "torchvision_npu", folder / "torchvision_npu", ignore=unbuilt)
    for name in "setup.py", "pyproject.toml", "requirement.txt", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    for command in ("init", "-q"), ("add", "."), ("commit", "-qm", "Add the project"):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def sdist(repository):
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=repository)
    (archive,) = (repository / "dist").iterdir()
    return archive


@pytest.fixture(scope="session")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "pip", "wheel", *PIP_OPTIONS, "-w", folder, sdist)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("installed")).install(wheel)


@pytest.fixture
def empty(tmp_path):
    return Environment(tmp_path / "environment")
