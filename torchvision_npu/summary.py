"""A profile in plain words: what was accelerated, what was not, and the change that would gain most."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .reasons import Cure, cure_of

_CACHE = (
    "set TORCHVISION_NPU_CACHE to a local folder, so later epochs skip decoding. "
    "It takes 3 bytes for each pixel, and slows the first epoch."
)
_ADVICE = {
    Cure.INSTALL_CORE: "install the C core. `torchvision-npu doctor` says how.",
    Cure.INSTALL_DECODER: "install the library that `torchvision-npu doctor` names for these files.",
    Cure.WORKERS: "give the DataLoader workers (num_workers), so that loading overlaps with the model.",
    Cure.CACHE: _CACHE,
    Cure.LARGER_CACHE: "raise TORCHVISION_NPU_CACHE_GB, or give the cache a larger folder.",
    Cure.PILLOW_AND_CACHE: f"open files with PIL.Image.open, and {_CACHE}",
    Cure.CONVERT_TO_RGB: 'call `.convert("RGB")` on each image before the first transform.',
    Cure.CONVERT_LAST: "open files with PIL.Image.open, and convert them to tensors after the crops and "
    "resizes, so that only what is kept gets decoded.",
    Cure.FAST: "set TORCHVISION_NPU_PRECISION=fast, so DVPP shrinks images too. "
    "It does so without antialiasing, which may change your model's accuracy.",
}
_TURN_ON_CACHE = Cure.CACHE, Cure.PILLOW_AND_CACHE
_NOTHING_RAN = (
    "No image was decoded or transformed under the 'npu' backend. If some should have been, set it before "
    "building the dataset, or set TORCHVISION_NPU_ENABLE=1."
)
_UNLISTED = (
    "Anything not listed ran at stock speed: the script's and its libraries' own code, "
    "and tensor operations at which torch is as quick."
)
_NO_DECODING = (
    "if the script decodes its files with another library, such as OpenCV, use PIL.Image.open. "
    "The plugin saw no JPEG, PNG or WebP file being decoded."
)
_NO_CURE = "nothing here stands out. If the model still waits for data, add DataLoader workers."
_PLACES = {"host": "on the host", "dvpp": "on DVPP", "cuda": "on the GPU"}
_HIT, _MISS = "cache hit", "cache miss"
_NOT_OPERATIONS = ("sample", "batch", _HIT, _MISS)
_LEAST_SHARE = 0.05  # of the time in the profile, for a change to be worth the user's while


class ProfileRow(NamedTuple):
    operation: str
    engine: str  # docs/usage.md lists the names
    reason: str  # why a faster way was not taken, or ''
    calls: int
    seconds: float


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    groups: dict[str, dict[str, None]] = {}
    for key, name in pairs:
        groups.setdefault(key, {})[name] = None
    return {key: ", ".join(names) for key, names in groups.items()}


def _calls(rows: Sequence[ProfileRow], operation: str) -> int:
    return sum(row.calls for row in rows if row.operation == operation)


def best_change(rows: Sequence[ProfileRow], has_workers: bool) -> str:
    """Each cure is credited with the time of the rows that it would speed up."""
    has_cache = any(row.operation in (_HIT, _MISS) for row in rows)
    decoding = sum(row.seconds for row in rows if row.operation == "decode")
    gains: Counter[Cure] = Counter()
    for row in rows:
        cure = cure_of(row.reason)
        if cure is None and (row.operation, row.engine) == ("decode", "host"):
            cure = Cure.CACHE if has_workers else Cure.WORKERS
        if cure in _ADVICE and not (has_cache and cure in _TURN_ON_CACHE):
            seconds = decoding / 2 if row.operation == _MISS else row.seconds
            gains[cure] += seconds  # type: ignore[assignment]
    for cure, seconds in gains.most_common(1):
        if seconds > _LEAST_SHARE * sum(row.seconds for row in rows):
            return _ADVICE[cure]
    return _NO_CURE if has_cache or _calls(rows, "decode") else _NO_DECODING


def summarize(rows: Sequence[ProfileRow], has_workers: bool) -> str:
    if not rows:
        return _NOTHING_RAN
    work = [
        row._replace(engine="torch") if cure_of(row.reason) is Cure.NONE_NEEDED else row
        for row in rows
        if row.operation not in _NOT_OPERATIONS
    ]
    ours = _grouped(
        (_PLACES.get(row.engine, "on the device"), row.operation) for row in work if row.engine != "stock"
    )
    stock = _grouped(
        (row.reason, f"{row.operation} ({row.calls} of {_calls(work, row.operation)} calls)")
        for row in work
        if row.engine == "stock"
    )
    lines = [f"Accelerated {place}: {names}." for place, names in ours.items()] or ["Accelerated: nothing."]
    lines += [f"Not accelerated: {names}. Reason: {reason}." for reason, names in stock.items()]
    lines.append(_UNLISTED)
    for row in rows:
        if row.operation == "sample":
            lines.append(f"{row.calls} samples were made {_PLACES.get(row.engine)}. Reason: {row.reason}.")
        elif row.operation == "batch":
            lines.append(f"{row.calls} batches were finished on the host. Reason: {row.reason}.")
    if any(row.operation in (_HIT, _MISS) for row in rows):
        lines.append(f"The cache had {_calls(rows, _HIT)} hits and {_calls(rows, _MISS)} misses.")
    return "\n".join([*lines, f"To gain most: {best_change(rows, has_workers)}"])
