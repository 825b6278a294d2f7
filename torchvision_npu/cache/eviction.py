"""Whose entries give up their space. docs/cache-format.md has the rules and their reasons."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import islice

from ..native import core
from .folder import Folder, Owner, size_of
from .format import Entry

DAY = 86400 * 10**9
LONGEST_ABSENCE = 14 * DAY
UNKNOWN = bytes(8)  # the owner of entries that have nobody's stamp
_TICK = 2 * 10**9  # every file system keeps times as coarse as this
_SAMPLES, _SEARCHED, _TAIL = 32, 4096, 64
_DUPLICATES = 3  # different pictures; one may be only a copy with other tags, or a blank mask


def arrival(owners: dict[bytes, Owner], now: int) -> Owner:
    stamp = now - now % _TICK
    while any(owner.stamp == stamp for owner in owners.values()):
        stamp -= _TICK
    return Owner(stamp, now, now)


def owned(folder: Folder, owners: dict[bytes, Owner]) -> Iterator[tuple[bytes, str]]:
    """Each entry's owner and name."""
    by_stamp = {owner.stamp: name for name, owner in owners.items()}
    for name in folder.names():
        with suppress(FileNotFoundError):
            yield by_stamp.get(os.lstat(name, dir_fd=folder.fd).st_mtime_ns, UNKNOWN), name


def survey(
    folder: Folder, owners: dict[bytes, Owner], me: bytes, bound: int, wanted: int, now: int
) -> tuple[list[str], bool]:
    """The entries to remove, for `wanted` bytes if the rules allow. Also whether any has no known owner."""
    entries: dict[bytes, list[str]] = {each: [] for each in (*owners, UNKNOWN)}
    for each, name in owned(folder, owners):
        entries[each].append(name)
    used = {each: sum(map(folder.charge, names)) for each, names in entries.items()}
    since = max(owners[me].arrived, now - LONGEST_ABSENCE)
    living = {me, *(each for each, owner in owners.items() if owner.seen >= since)} - {UNKNOWN}
    share, victims = bound // len(living), []
    for each, owner in sorted(owners.items(), key=lambda item: item[1].seen):
        has_left = now - owner.seen > LONGEST_ABSENCE
        if each == me or (each == UNKNOWN and not has_left):
            continue
        for name in filter(folder.is_ours, entries[each]) if each == UNKNOWN else entries[each]:
            size = folder.charge(name)
            if wanted <= 0 and (not has_left or (each == UNKNOWN and owner.seen)):  # unless it has duplicates
                break
            if each not in living or used[me] + size <= share <= used[each] - size:
                victims.append(name)
                wanted, used[me], used[each] = wanted - size, used[me] + size, used[each] - size
    return victims, bool(entries[UNKNOWN])


class Unstamped:
    """Finds out whether the entries with no known owner are of our decoders. Their keys do not tell."""

    owners: dict[bytes, Owner]
    are_ours = False  # one has been looked up since the ledger was last told

    def __init__(self, path: str) -> None:
        self._path = path
        self._duplicates: set[bytes] = set()

    def adopt(self, entry: Entry, stamp: int) -> None:
        with suppress(OSError):
            if os.lstat(entry.path).st_mtime_ns != stamp:
                self.are_ours, self.samples = True, {}
                os.utime(entry.path, ns=(stamp, stamp), follow_symlinks=False)

    @cached_property
    def samples(self) -> dict[int, dict[str, bytes]]:
        """By size, the names and the last bytes of a few."""
        found: dict[int, dict[str, bytes]] = {}
        with suppress(OSError), Folder(self._path) as folder:
            names = (name for each, name in islice(owned(folder, self.owners), _SEARCHED) if each == UNKNOWN)
            for name in islice(filter(folder.is_ours, names), _SAMPLES):
                size = size_of(name)
                found.setdefault(size, {})[name] = folder.read(name, _TAIL, max(0, size - _TAIL))
        return found

    def hold_duplicates(self, entry: Entry, picture: core.Picture | None) -> bool:
        """Whether this is the last of several with the same pixels under another key, by other decoders."""
        flat = b"" if not picture else picture.rgb_bytes() if entry.shape[2] == 3 else picture.tobytes()
        for name, tail in self.samples.get(entry.size, {}).items():
            if flat and name != entry.name and tail.endswith(flat[-_TAIL:]):
                with Folder(self._path) as folder:
                    if folder.read(name, len(flat), entry.rows_at) == flat:
                        self._duplicates.add(sha256(flat).digest())
                        break
        if len(self._duplicates) < _DUPLICATES:
            return False
        self.samples = {}
        return True
