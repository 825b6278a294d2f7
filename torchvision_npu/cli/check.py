"""Compares each operation on the current engine with Pillow and torchvision."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Callable

import torchvision

from ..engines import selection
from ..testing.outcome import Outcome


def _sources(damaged_files: bool) -> list[Callable[[], Iterable[Outcome]]]:
    """Imported here, because every command loads this module."""
    from ..testing.operator_report import operator_outcomes
    from ..testing.parity import on_device, on_host
    from ..testing.parity_questions import outcomes as open_questions
    from ..testing.video import video_outcomes

    engine = selection.choice().device_engine
    device = engine.device_type if engine else "cpu"
    operators, questions = partial(operator_outcomes, device), partial(open_questions, damaged_files)
    return [on_host, on_device, operators, video_outcomes, questions]


def _outcomes(damaged_files: bool) -> Iterator[Outcome]:
    for source in _sources(damaged_files):
        yield from source()


def _line(outcome: Outcome) -> str:
    bound = "-" if outcome.bound is None else f"{outcome.bound:.3g}"
    verdict = "" if outcome.bound is None else "ok" if outcome.passed else "FAILED"
    return (
        f"{outcome.name:<46}{outcome.route:<12}{outcome.difference:>10.3g}{bound:>8}"
        f"{outcome.seconds * 1e3:>9.2f}  {verdict:<7}{outcome.note}"
    ).rstrip()


def _as_json(outcome: Outcome) -> dict[str, Any]:
    difference = outcome.difference if math.isfinite(outcome.difference) else None  # JSON has no infinity
    return {**outcome._asdict(), "difference": difference, "passed": outcome.passed}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument(
        "--damaged-files",
        action="store_true",
        help="also send the chip damaged and unsupported JPEG files, which may stop it",
    )


def run(options: argparse.Namespace) -> int:
    torchvision.set_image_backend("npu")
    engine = selection.opened().name
    if not options.json:
        print(f"Engine: {engine}. Differences are in levels of 255, or relative for operators.\n")
        print(f"{'operation':<46}{'route':<12}{'difference':>10}{'bound':>8}{'ms':>9}")
    outcomes = []
    for outcome in _outcomes(options.damaged_files):
        outcomes.append(outcome)
        if not options.json:
            print(_line(outcome), flush=True)
    breaches = sum(not outcome.passed for outcome in outcomes)
    if options.json:
        lines = [_as_json(outcome) for outcome in outcomes]
        print(json.dumps({"engine": engine, "passed": not breaches, "outcomes": lines}, indent=1))
    else:
        print(f"\n{breaches} of {len(outcomes)} checks are outside their bounds.")
    return 1 if breaches else 0
