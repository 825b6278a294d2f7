"""What the device has been asked to do, and by which processes."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from ._runtime import runtime

_forgotten_children: set[int] = set()


@dataclass(frozen=True)
class Transfers:
    copies: int = 0
    bytes: int = 0
    pinned_copies: int = 0
    pinned_bytes: int = 0


@dataclass(frozen=True)
class Counters:
    """Counts since `reset`.

    Attributes:
        launches, rejections: CANN calls by operator, such as "Resize": those queued, and those refused.
        stream_launches: CANN launches by (device index, stream_id). The default stream's id is 0.
        fallbacks: torch operations by name, such as "aten::flip". All but copies and views take the fallback.
        ai_cpu: Those of them that a chip would run on its slow AI CPU.
        synchronizations: Host waits by cause: "stream", "event", "item", "copy" (blocking or unpinned),
            "device" (starting a DataLoader's workers is one), and "result" (`nonzero`, `equal` and the like,
            and fallbacks outside `aten`).
        events: Those "recorded" and "waited_for".
        streams: Those "taken" from the pool, and "recorded" by `record_stream`.
        runtime_calls: Calls into CANN's runtime by name. The stand-in `torch_npu` makes none itself.
        leaked_descriptors, leaked_executors: Made, and not yet destroyed or launched.
        live_bytes, peak_bytes, pinned_bytes: Memory held on both devices, its peak, and pinned memory held.
    """

    launches: Counter[str]
    rejections: Counter[str]
    stream_launches: Counter[tuple[int, ...]]
    fallbacks: Counter[str]
    ai_cpu: Counter[str]
    synchronizations: Counter[str]
    events: Counter[str]
    streams: Counter[str]
    runtime_calls: Counter[str]
    uploads: Transfers
    downloads: Transfers
    device_copies: Transfers
    leaked_descriptors: int
    leaked_executors: int
    live_bytes: int
    peak_bytes: int
    pinned_bytes: int

    @property
    def device_calls(self) -> int:
        """Launches, torch operations, copies, events, `record_stream` calls and host waits."""
        named = self.launches, self.fallbacks, self.synchronizations, self.events
        copies = self.uploads.copies + self.downloads.copies + self.device_copies.copies
        return sum(sum(counts.values()) for counts in named) + copies + self.streams["recorded"]


def counters() -> Counters:
    """Returns a snapshot of the counts since `reset`."""
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for line in runtime.sim_counts().decode().splitlines():
        group, key, amount = line.split()
        groups[group][key] = int(amount)
    return Counters(
        launches=groups["launches"],
        rejections=groups["rejections"],
        stream_launches=Counter(
            {tuple(map(int, stream.split(":"))): count for stream, count in groups["stream_launches"].items()}
        ),
        fallbacks=groups["fallbacks"],
        ai_cpu=groups["ai_cpu"],
        synchronizations=groups["synchronizations"],
        events=groups["events"],
        streams=groups["streams"],
        runtime_calls=groups["runtime_calls"],
        uploads=Transfers(**groups["uploads"]),
        downloads=Transfers(**groups["downloads"]),
        device_copies=Transfers(**groups["device_copies"]),
        leaked_descriptors=groups["leaked"]["descriptors"],
        leaked_executors=groups["leaked"]["executors"],
        live_bytes=groups["memory"]["live"],
        peak_bytes=groups["memory"]["peak"],
        pinned_bytes=groups["memory"]["pinned"],
    )


def children_that_used_device() -> list[int]:
    """Returns the ids of the descendant processes that used the device, or tried to."""
    log = Path(os.environ["NPU_SIMULATOR_USE_LOG"])
    lineages = [list(map(int, line.split())) for line in log.read_text().splitlines()] if log.exists() else []
    children = {pid for pid, *ancestors in lineages if os.getpid() in ancestors}
    return sorted(children - _forgotten_children)


def reset() -> None:
    """Zeroes the counts and the peak, and forgets children that have exited. Violations stay."""
    runtime.sim_reset()
    # A process logs its first use only, so one that is still running has to stay on the list.
    _forgotten_children.update(
        pid for pid in children_that_used_device() if not Path(f"/proc/{pid}").exists()
    )
