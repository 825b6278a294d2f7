"""Vision-language frameworks' own data pipelines with one worker, in CPU time, as ratios to stock.

python benchmarks/frameworks.py FOLDER_OF_PHOTOGRAPHS [ROW ...]

It needs the packages in benchmarks/frameworks.txt, which says how to install them.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from workloads import layouts
from workloads.frameworks import FRAMEWORKS
from workloads.runner import script_process

TARGETS = {"ms-swift": 3, "llama-factory": 3}
BATCH_SIZE, BATCHES = 2, 8
# Nothing is downloaded or reported, and LLaMA-Factory is not to refuse a newer PyAV.
QUIET = "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DISABLE_VERSION_CHECK", "USE_HF"


def row(name: str, options: argparse.Namespace) -> str:
    images = BATCH_SIZE * BATCHES
    with tempfile.TemporaryDirectory() as root, script_process(False) as stock, script_process(True) as ours:

        def both(*call: object) -> list:
            return [script(*call).result() for script in (stock, ours)]

        FRAMEWORKS[name].layout(layouts.choose_photographs(options.folder, images), Path(root))
        both("make_loader", name, Path(root), BATCH_SIZE, 1)
        expected, actual = both("digests")
        if actual != expected:
            sys.exit(f"{name}: the batches or the random state are not stock's")
        rounds = [both("cpu_seconds") for _ in range(options.rounds)]
        if options.profile:
            print(ours("profile").result(), file=sys.stderr)
    ratios, target = [slow / fast for slow, fast in rounds], TARGETS.get(name, 1)
    median, rate = statistics.median(ratios), images / statistics.median(slow for slow, _ in rounds)
    verdict = f"{target:.1f}x: {'yes' if median >= target else 'no'}"
    return f"| {name} | {rate:.1f} | {median:.2f}x ({min(ratios):.2f}-{max(ratios):.2f}) | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=" ".join(FRAMEWORKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also show what ran where")
    options = parser.parse_args()
    os.environ.update(dict.fromkeys(QUIET, "1"), LOG_LEVEL="ERROR", LLAMAFACTORY_VERBOSITY="ERROR")
    del sys.path[0]  # transformers would take our kernels.py for a package of that name
    print("| Framework | Stock images for a CPU second | Gain | Target |\n|---|---|---|---|", flush=True)
    for name in options.rows or FRAMEWORKS:
        print(row(name, options), flush=True)


if __name__ == "__main__":
    main()
