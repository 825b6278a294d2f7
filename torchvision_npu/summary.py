"""A profile in plain words: where the time went, what was accelerated, and what would gain most."""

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
    Cure.CACHE: _CACHE,
    Cure.LARGER_CACHE: "raise TORCHVISION_NPU_CACHE_GB, or give the cache a larger folder.",
    Cure.PILLOW_AND_CACHE: f"open files with PIL.Image.open, and {_CACHE}",
    Cure.CONVERT_TO_RGB: 'call `.convert("RGB")` on each image before the first transform.',
    Cure.CONVERT_LAST: "open files with PIL.Image.open, and convert them to tensors after the crops and "
    "resizes, so that only what is kept gets decoded.",
    Cure.FAST: "set TORCHVISION_NPU_PRECISION=fast, so DVPP shrinks images too. "
    "It does so without antialiasing, which may change your model's accuracy.",
}
_WORKERS = (
    "give the DataLoader workers (num_workers). That would take nearly all of the loader's time off the "
    "training process."
)
_TURN_ON_CACHE = Cure.CACHE, Cure.PILLOW_AND_CACHE
_IS_OFF = (
    "No image was decoded or transformed under the 'npu' backend. If some should have been, set it before "
    "building the dataset, or set TORCHVISION_NPU_ENABLE=1."
)
_UNLISTED = (
    "Anything not listed ran at stock speed: the script's and its libraries' own code, "
    "and tensor operations at which torch is as quick."
)
_NO_DECODING = (
    "The backend is on, and saw no file being decoded. It cannot speed up another library's decoding, "
    "such as OpenCV's or a video reader's, nor an ImageFolder that was built before it was set."
)
_NO_CURE = "nothing. No setting of this package would save a tenth of the time."
_PLACES = {"host": "on the host", "dvpp": "on DVPP", "cuda": "on the GPU"}
_HIT, _MISS = "cache hit", "cache miss"
_NOT_OPERATIONS = ("sample", "batch", _HIT, _MISS)
_LEAST_SHARE = 0.1  # of the time, for a change to be worth the user's while


class ProfileRow(NamedTuple):
    operation: str
    engine: str  # docs/usage.md lists the names
    reason: str  # why a faster way was not taken, or ''
    calls: int
    seconds: float


class LoaderTime(NamedTuple):
    """Of all DataLoaders, in seconds, summed over their workers."""

    batches: int = 0
    batches_from_workers: int = 0
    ours: float = 0
    dataset: float = 0
    collate_fn: float = 0
    sending: float = 0

    @property
    def total(self) -> float:
        return self.ours + self.dataset + self.collate_fn + self.sending

    def __str__(self) -> str:
        parts = {
            "this package": self.ours,
            "the dataset's other code": self.dataset,
            "the collate_fn": self.collate_fn,
        }
        if self.batches_from_workers:
            parts["sending"] = self.sending
        shares = ", ".join(f"{seconds / self.total:.0%} in {name}" for name, seconds in parts.items())
        return f"A batch took the loader {1e3 * self.total / self.batches:.1f} ms: {shares}."


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    groups: dict[str, dict[str, None]] = {}
    for key, name in pairs:
        groups.setdefault(key, {})[name] = None
    return {key: ", ".join(names) for key, names in groups.items()}


def _calls(rows: Sequence[ProfileRow], operation: str) -> int:
    return sum(row.calls for row in rows if row.operation == operation)


def best_change(rows: Sequence[ProfileRow], loader: LoaderTime) -> str:
    """Each cure is credited with the time of the rows that it would speed up."""
    has_cache = any(row.operation in (_HIT, _MISS) for row in rows)
    decoding = sum(row.seconds for row in rows if row.operation == "decode")
    gains: Counter[Cure] = Counter()
    for row in rows:
        cure = cure_of(row.reason)
        if cure is None and (row.operation, row.engine) == ("decode", "host"):
            cure = Cure.CACHE
        if cure in _ADVICE and not (has_cache and cure in _TURN_ON_CACHE):
            seconds = decoding / 2 if row.operation == _MISS else row.seconds
            gains[cure] += seconds  # type: ignore[assignment]
    total = max(loader.total, sum(row.seconds for row in rows))
    cure, seconds = next(iter(gains.most_common(1)), (None, 0))
    if loader.batches and not loader.batches_from_workers and cure is not Cure.INSTALL_CORE:
        return _WORKERS
    if cure and seconds > _LEAST_SHARE * total:
        whole = "the loader's time" if loader.batches else "the time listed"
        return f"{_ADVICE[cure]} That would save up to {seconds / total:.0%} of {whole}."
    return _NO_CURE


def summarize(rows: Sequence[ProfileRow], loader: LoaderTime, is_on: bool) -> str:
    if not (rows or is_on):
        return _IS_OFF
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
    if not any(row.operation.startswith(("decode", "read_", _HIT)) for row in rows):
        lines.append(_NO_DECODING)
    for row in rows:
        if row.operation == "sample":
            lines.append(f"{row.calls} samples were made {_PLACES.get(row.engine)}. Reason: {row.reason}.")
        elif row.operation == "batch":
            lines.append(f"{row.calls} batches were finished on the host. Reason: {row.reason}.")
    if any(row.operation in (_HIT, _MISS) for row in rows):
        lines.append(f"The cache had {_calls(rows, _HIT)} hits and {_calls(rows, _MISS)} misses.")
    if loader.total:
        lines.append(str(loader))
    return "\n".join([*lines, f"To gain most: {best_change(rows, loader)}"])
