"""Runs torchvision's own transform tests with the backend on: `make test-upstream`.

The tests are of one release, and some fail on another with no plugin at all. So the failures run again on
stock, and those that pass there must be exactly the ones in known_differences.txt.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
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


def run_pytest(folder, arguments, **job):
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(json.dumps(job))
        variables = {
            "UPSTREAM_JOB": str(job_file),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
            "PYTHONHASHSEED": "0",  # some tests take their names from the order of a set
            "TORCHVISION_NPU_ENABLE": "0",
            "TORCHVISION_NPU_ENGINE": "host",
        }
        options = "-p", "outcomes", "-p", "no:cacheprovider", "-q", "-rN", "--tb=no", "--disable-warnings"
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        status = subprocess.run(command, cwd=folder, env=os.environ | variables).returncode
        if status not in (0, 1):
            sys.exit(f"pytest did not run to the end under {job['backend']!r}: its status is {status}")
        return json.loads(job_file.read_text())


def known_differences():
    lines = (HERE / "known_differences.txt").read_text().splitlines()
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
    parser.add_argument("prefix", type=Path, help="where conda-forge's torchvision-tests is installed")
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="run a fixed sample of the tests")
    parser.add_argument("--files", nargs="+", default=FILES)
    options, for_pytest = parser.parse_known_args()
    (settings,) = options.prefix.rglob("pytest.ini")
    arguments = [*options.files, *for_pytest]

    ours = run_pytest(settings.parent, arguments, backend="npu", one_in=options.one_in)
    if not ours["host_calls"]:
        sys.exit("No test reached the host engine.")
    passed = [test for test, has_passed in ours["passed"].items() if has_passed]
    failed = [test for test, has_passed in ours["passed"].items() if not has_passed]
    on_stock = run_pytest(settings.parent, arguments, backend="PIL", only=failed)["passed"] if failed else {}
    differing = [test for test in failed if on_stock.get(test, True)]
    found = problems(differing, passed, known_differences())
    print(
        *found,
        f"{len(passed)} pass, with {ours['host_calls']} calls on the host engine. "
        f"{len(failed) - len(differing)} fail on stock too. {len(differing)} differ. {len(found)} problems.",
        sep="\n",
    )
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
