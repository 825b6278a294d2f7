"""Runs torchvision's own transform tests, or all of Pillow's, with the backend on: `make test-upstream`.

Some fail with no plugin at all, as when they are of another release. So the failures run again on stock, and
those that pass there must be exactly the ones in the library's list of differences.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
FILES = [
    "test/test_functional_tensor.py",
    "test/test_transforms.py",
    "test/test_transforms_tensor.py",
    "test/test_transforms_v2.py",
    "test/test_transforms_v2_utils.py",
    "test/test_tv_tensors.py",
]


def torchvision_tests(prefix):
    (settings,) = prefix.rglob("pytest.ini")
    return settings.parent, FILES


def pillow_tests(parent):
    """Those of the installed release, from its source package."""
    folder = parent / version("pillow")
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            download = "pip", "download", "-q", "--no-deps", "--no-binary=pillow", f"pillow=={folder.name}"
            subprocess.run([sys.executable, "-m", *download], cwd=scratch, check=True)
            subprocess.run(["tar", "xf", *os.listdir(scratch), "--no-same-owner"], cwd=scratch, check=True)
            next(Path(scratch).glob("*/Tests")).parent.rename(folder)
    return folder, ["Tests"]


# Where its tests are, and whether each pass has a cache. Of two that have, the first fills it.
SUITES = {"torchvision": (torchvision_tests, [False]), "pillow": (pillow_tests, [False, True, True])}


def run_pytest(folder, arguments, cache="", **job):
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(json.dumps(job))
        variables = {
            "UPSTREAM_JOB": str(job_file),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
            "PYTHONHASHSEED": "0",  # some tests take their names from the order of a set
            "TORCHVISION_NPU_ENABLE": "0",
            "TORCHVISION_NPU_ENGINE": "host",
            "TORCHVISION_NPU_CACHE": cache,
        }
        options = "-p", "outcomes", "-p", "no:cacheprovider", "-q", "-rN", "--tb=no", "--disable-warnings"
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        status = subprocess.run(command, cwd=folder, env=os.environ | variables).returncode
        if status not in (0, 1):
            sys.exit(f"pytest did not run to the end under {job['backend']!r}: its status is {status}")
        return json.loads(job_file.read_text())


def known_differences(library):
    lines = (HERE / f"{library}_differences.txt").read_text().splitlines()
    return [re.compile(line) for line in lines if line and not line.startswith("#")]


def problems(differing, passed, known):
    """A listed test that passes is one too, so that the list cannot outlive its causes."""
    listed = {test for test in (*differing, *passed) if any(pattern.search(test) for pattern in known)}
    return [
        *(f"fails only with the plugin: {test}" for test in differing if test not in listed),
        *(f"listed, yet passes: {test}" for test in passed if test in listed),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("library", choices=SUITES)
    parser.add_argument("folder", type=Path, help="where torchvision-tests is, or Pillow's tests are kept")
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="run a fixed sample of the tests")
    parser.add_argument("--files", nargs="+")
    options, for_pytest = parser.parse_known_args()
    find, passes = SUITES[options.library]
    folder, files = find(options.folder.resolve())
    arguments = [*(options.files or files), *for_pytest]

    with tempfile.TemporaryDirectory() as cache:
        runs = [
            run_pytest(folder, arguments, cache if has_cache else "", backend="npu", one_in=options.one_in)
            for has_cache in passes
        ]
    if not (host_calls := sum(run["host_calls"] for run in runs)):
        sys.exit("No test reached the host engine.")
    failed = sorted({test for run in runs for test, has_passed in run["passed"].items() if not has_passed})
    passed = [test for test in runs[0]["passed"] if test not in failed]
    on_stock = run_pytest(folder, arguments, backend="PIL", only=failed)["passed"] if failed else {}
    differing = [test for test in failed if on_stock.get(test, True)]
    found = problems(differing, passed, known_differences(options.library))
    print(
        *found,
        f"{len(passed)} pass, with {host_calls} calls on the host engine. "
        f"{len(failed) - len(differing)} fail on stock too. {len(differing)} differ. {len(found)} problems.",
        sep="\n",
    )
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
