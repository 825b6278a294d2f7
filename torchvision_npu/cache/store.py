"""One process's use of the cache: finding entries, and admitting new ones. A failure costs only speed."""

from __future__ import annotations

import errno
import math
import os
import time
from time import monotonic
from typing import Callable, Optional

from .. import report
from ..native import core
from ..reasons import Cure, Reason
from ..records import Declined
from ..records.source import Instruction, Source
from ..sources.jpeg import DAMAGED
from . import eviction, space
from .eviction import UNKNOWN
from .folder import Folder, Ledger, Owner
from .folder import name as folder_name
from .format import Entry, Keys

HIT, MISS = "cache hit", "cache miss"
FULL = Reason("the cache is full", Cure.LARGER_CACHE)
FOREIGN = "its entry's place holds something else"
UNUSABLE = "the cache's folder cannot be used"
TOO_LARGE = "its pixels take over 1 GiB"
CLEARED = "the cache has just been cleared"
_LARGEST_ENTRY = 1 << 30
_PAUSE = 60.0  # seconds between visits to the ledger, and until a folder that failed is tried again
_EVICTED_PART = 16  # of the bound at a time, since each time takes a survey of the whole folder
_REMOVED_AT_ONCE = 64  # others wait for the lock meanwhile

Decode = Callable[[Source], Optional["core.Picture"]]  # all of it, or None if that fails


class Cache:
    """Threads and forked children may share one."""

    _keys: Keys | None = None
    _unstamped: eviction.Unstamped | None = None
    _me, _stamp = b"", 0  # this process's owner
    _next_visit = _paused_until = 0.0
    _room, _full_at = math.inf, 0  # what was left when it was found full, and the folder's time of change
    _has_warned = False

    def __init__(self, parent: str, bound: int | None, warn: Callable[[str], None], decode: Decode) -> None:
        self._parent, self._bound, self._warn, self._decode = parent, bound, warn, decode
        self._path = os.path.join(parent, folder_name())

    def entry(self, data: bytes, method: str, shape: tuple[int, int, int]) -> Entry | None:
        """For a file's bytes, decoded by `method` to [H, W, bytes for each pixel]. None is a noted miss."""
        if monotonic() >= self._next_visit:
            self._visit()
        if self._keys is None:
            report.note(MISS, "host", reason=UNUSABLE)
            return None
        entry = Entry(self._path, self._keys, data, method, shape)
        if unstamped := self._unstamped:
            unstamped.adopt(entry, self._stamp)
        return entry

    def wants(self, entry: Entry) -> bool:
        """Whether to decode all of a missed file for its entry. If not, notes the miss. It takes no lock."""
        reason, unstamped = self._refusal(entry), self._unstamped
        if not reason or (reason == FULL and unstamped and entry.size in unstamped.samples):
            return True
        report.note(MISS, "host", reason=reason)
        return False

    def reserve(self, entry: Entry, source: Source) -> bool:
        """Makes room for the entry, and its empty file. If it cannot, notes the miss."""
        unstamped = self._unstamped
        try:
            is_sampled = unstamped and entry.size in unstamped.samples
            if unstamped and is_sampled and unstamped.hold_duplicates(entry, self._decode(source)):
                with Folder(self._path, lock=True) as folder:
                    self._check_in(folder, found_duplicates=True)
            if not (reason := self._refusal(entry)):
                self._reserve(entry)
                return True
        except Declined as declined:
            reason = declined.reason
        except OSError as error:
            reason = UNUSABLE
            self._pause(error)
        report.note(MISS, "host", reason=reason)
        return False

    def writing(self, entry: Entry) -> Instruction:
        return entry.writing(self._stamp)

    def abandon(self, entry: Entry, status: int) -> None:
        """After the program that was to write it has failed with that status."""
        try:
            self._remove([entry.name])
            if status > 0 and status != errno.ENOENT:
                raise OSError(status, os.strerror(status))
        except OSError as error:
            self._pause(error)
        report.note(
            MISS, "host", reason=DAMAGED if status < 0 else CLEARED if status == errno.ENOENT else UNUSABLE
        )

    def _refusal(self, entry: Entry) -> str:
        if self._paused_until and monotonic() < self._paused_until:
            return UNUSABLE
        if entry.size > _LARGEST_ENTRY:
            return TOO_LARGE
        try:  # a damaged entry is paid for, so even a full cache repairs it
            is_full = entry.size > self._room and os.stat(self._path).st_mtime_ns == self._full_at
        except OSError:
            return ""
        return FULL if is_full and not os.access(entry.path, os.F_OK) else ""

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"the cache in {self._parent!r} {message}")

    def _pause(self, error: OSError) -> None:
        self._paused_until = monotonic() + _PAUSE
        self._warn_once(f"takes no new images ({error.strerror}). Only speed is lost.")

    def _visit(self) -> None:
        try:
            with Folder(self._path, lock=True) as folder:
                ledger, owners = self._check_in(folder)
                mine = owners[self._me]
                if is_due := abs(mine.seen - mine.surveyed) > eviction.DAY:
                    mine.surveyed, mine.is_refused = mine.seen, False
                    folder.write_owners(ledger, owners)
            if is_due:
                self._evict(ledger, owners, 0)
        except OSError as error:
            if self._keys is None:  # a read-only folder fails later, and its entries still serve
                self._pause(error)
        else:
            if self._bound is None and not ledger.bound:
                self._warn_once(
                    "has no room to spare. Choose another folder, or set TORCHVISION_NPU_CACHE_GB."
                )
        self._next_visit = monotonic() + _PAUSE

    def _check_in(self, folder: Folder, found_duplicates: bool = False) -> tuple[Ledger, dict[bytes, Owner]]:
        """Follows the ledger, or makes one, and notes in it that our decoders are in use."""
        keys, now = self._keys, time.time_ns()
        if not (ledger := folder.read_ledger()):
            if not keys:
                folder.empty()  # without their secret they cannot be found again
            bound = space.default_bound(folder) if self._bound is None else self._bound
            folder.write_ledger(ledger := Ledger(keys.secret if keys else os.urandom(32), bound))
        if not keys or keys.secret != ledger.secret:
            self._keys = keys = Keys(ledger.secret)
        if not self._me and self._bound not in (None, ledger.bound):
            ledger.bound = self._bound or 0
            folder.write_ledger(ledger)
        self._me, self._room = keys.decoders[:8], math.inf
        if not (owners := folder.read_owners(ledger)):
            ledger.changed = 0  # whoever left no owners may have counted in other blocks
            folder.count(ledger)
            owners = {UNKNOWN: Owner(0, now, now)} if ledger.used else {}
        mine = owners.setdefault(self._me, eviction.arrival(owners, now))
        self._stamp, mine.seen = mine.stamp, now
        if unknown := owners.get(UNKNOWN):
            unstamped = self._unstamped or eviction.Unstamped(self._path)
            unstamped.owners, self._unstamped = owners, unstamped
            if found_duplicates:
                unknown.seen, mine.is_refused = 0, False
            elif unstamped.are_ours:
                unknown.seen, unstamped.are_ours = now, False
        else:
            self._unstamped = None
        folder.write_owners(ledger, owners)
        return ledger, owners

    def _reserve(self, entry: Entry, may_evict: bool = True) -> None:
        with Folder(self._path, lock=True) as folder:
            ledger = folder.read_ledger()
            if not ledger or ledger.secret != entry.keys.secret:
                ledger = self._check_in(folder)[0]
                if ledger.secret != entry.keys.secret:
                    raise Declined(CLEARED)
            folder.count(ledger)
            is_new = not os.access(entry.name, os.F_OK, dir_fd=folder.fd, follow_symlinks=False)
            if not (is_new or folder.is_ours(entry.name)):
                raise Declined(FOREIGN)
            size, spare = folder.charge(entry.name), space.spare(folder)
            excess = ledger.used + size - ledger.bound if is_new else 0
            if excess <= 0 and size <= spare:
                if is_new:
                    folder.change(ledger, added=entry.name)
                return
            owners = self._check_in(folder)[1]
            is_final = len(owners) == 1 or owners[self._me].is_refused or size > ledger.bound
            if is_final and excess > 0:
                room = ledger.bound - ledger.used
                self._room, self._full_at = room - room % folder.block, ledger.changed
            if is_final or not may_evict:
                raise Declined(FULL) if excess > 0 else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._evict(ledger, owners, max(excess, size - spare, ledger.used // _EVICTED_PART))
        self._reserve(entry, may_evict=False)

    def _evict(self, ledger: Ledger, owners: dict[bytes, Owner], wanted: int) -> None:
        now = owners[self._me].seen
        with Folder(self._path) as folder:  # unlocked, since a survey of a large one takes seconds
            victims, has_unknown = eviction.survey(folder, owners, self._me, ledger.bound, wanted, now)
        for start in range(0, len(victims), _REMOVED_AT_ONCE):
            self._remove(victims[start : start + _REMOVED_AT_ONCE])
        with Folder(self._path, lock=True) as folder:
            ledger, owners = self._check_in(folder)
            unknown = owners.pop(UNKNOWN, Owner(0, now, now))
            owners = {each: o for each, o in owners.items() if now - o.seen <= eviction.LONGEST_ABSENCE}
            for owner in owners.values():
                owner.is_refused &= not victims
            if wanted and not victims:
                owners[self._me].is_refused = True
            folder.write_owners(ledger, {**owners, UNKNOWN: unknown} if has_unknown else owners)

    def _remove(self, names: list[str]) -> None:
        with Folder(self._path, lock=True) as folder:
            if ledger := folder.read_ledger():
                folder.count(ledger)
                folder.change(ledger, removed=names)
