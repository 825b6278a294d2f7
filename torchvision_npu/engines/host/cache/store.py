"""One process's use of the cache: finding entries, and admitting new ones. A failure costs only speed."""

from __future__ import annotations

import errno
import hashlib
import os
import platform
from contextlib import suppress
from importlib import import_module
from time import monotonic, perf_counter
from typing import Callable, NamedTuple

import numpy as np
import PIL
from PIL import features

from .... import report
from ....records import Declined
from ..native import core
from . import folder, space
from .entry import HASH_KEY_SIZE, VERSION, Entry
from .writer import Writer

HIT, MISS = "cache hit", "cache miss"
FULL = "the cache is full"
FOREIGN = "its entry's place holds something else"
UNUSABLE = "the cache's folder cannot be used"
_LARGEST_ENTRY = 1 << 30
_PAUSE = 60.0  # seconds until a folder that failed is tried again


class Decoded(NamedTuple):
    pixels: np.ndarray  # dense uint8 [H, W, bytes for each pixel]
    end: int = 0


def decoders() -> tuple[object, ...]:
    """The version of everything that can decide a pixel."""
    package = import_module(__name__.partition(".")[0])
    libraries = map(features.version, ("jpg", "libjpeg_turbo", "zlib", "webp"))
    return package.__version__, core.LIBJPEG_TURBO, PIL.__version__, *libraries, platform.machine()


class Cache:
    """Threads and forked children may share one."""

    def __init__(
        self, parent: str, bound: int | None, warn: Callable[[str], None], writer: Callable[[], Writer | None]
    ) -> None:
        self._parent, self._bound, self._warn, self._writer = parent, bound, warn, writer
        self._is_admitting = False  # the last miss was admitted, so the next probably will be
        self._path = os.path.join(parent, folder.name())
        self._secret: bytes | None = None
        self._keys: tuple[bytes, bytes] | None = None  # for the hash, and for all else that names an entry
        self._paused_until = 0.0
        self._has_warned = False

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(message)

    def _pause(self, error: OSError) -> None:
        self._paused_until = monotonic() + _PAUSE
        self._warn_once(
            f"the cache in {self._parent!r} takes no new images ({error.strerror}). Only speed is lost."
        )

    def _ledger(self, locked: folder.Folder) -> folder.Ledger:
        ledger = locked.read_ledger() or locked.new_ledger(self._secret, self._bound)
        if ledger.secret != self._secret:
            self._secret = ledger.secret
            self._keys = (
                hashlib.shake_256(ledger.secret).digest(HASH_KEY_SIZE),
                hashlib.sha256(ledger.secret + repr((VERSION, decoders())).encode()).digest(),
            )
        return ledger

    def _connect(self) -> None:
        """A read-only folder fails only after its secret is known, so its entries still serve."""
        try:
            with folder.locked(self._path) as locked:
                ledger = self._ledger(locked)
                if self._bound not in (None, ledger.bound):
                    locked.write_ledger(ledger._replace(bound=self._bound))
        except OSError as error:
            return self._pause(error)
        if self._bound is None and not ledger.bound:
            self._warn_once(
                f"the cache in {self._parent!r} has no room to spare. Choose another folder, "
                "or set TORCHVISION_NPU_CACHE_GB."
            )

    def entry(self, data: bytes, method: str, shape: tuple[int, int, int]) -> Entry | None:
        """For a file's bytes, decoded by `method` to [H, W, bytes for each pixel]."""
        if self._keys is None and monotonic() >= self._paused_until:
            self._connect()
        if self._keys is None:
            report.note(MISS, "host", reason=UNUSABLE)
            return None
        hash_key, common = self._keys
        key = hashlib.sha256(common + f"{method} {shape} {len(data)}\n".encode())
        key.update(core.digest_blocks(data, hash_key))
        return Entry(self._path, key.digest(), hash_key, shape)

    def admit(self, entry: Entry, decode: Callable[[], Decoded]) -> Decoded | None:
        """Notes a miss. Calls `decode`, which may decline, only if there is room for its result."""
        started, decoded, reason, decoding = perf_counter(), None, "", 0.0
        try:
            file = self._reserve(entry)
            try:
                decoding = -perf_counter()
                try:
                    decoded = decode()
                finally:
                    decoding += perf_counter()
                entry.write(file, *decoded)
            except (Declined, OSError):
                self._release(entry)
                raise
            finally:
                os.close(file)
        except Declined as declined:
            reason = str(declined)
        except OSError as error:
            reason = UNUSABLE
            self._pause(error)
        self._is_admitting = not reason
        report.note(MISS, "host", started + decoding, reason)
        return decoded

    def admit_behind(self, entry: Entry, decode: Callable[[], Decoded]) -> Decoded | None:
        """The same, but a spare core may do the writing."""
        writer = self._writer() if self._is_admitting else None
        if writer is None:
            return self.admit(entry, decode)
        if writer.latest and writer.latest[0] == entry.key:
            report.note(HIT, "host")
            return writer.latest[1]
        try:
            decoded = decode()
        except Declined as declined:
            report.note(MISS, "host", reason=str(declined))
            return None
        writer.submit(entry.key, decoded, lambda: self.admit(entry, lambda: decoded))
        return decoded

    def _reserve(self, entry: Entry) -> int:
        """The entry's file, open for writing and paid for."""
        if monotonic() < self._paused_until:
            raise Declined(UNUSABLE)
        if entry.size > _LARGEST_ENTRY:
            raise Declined("its pixels take over 1 GiB")
        with folder.locked(self._path) as locked:
            ledger = locked.counted(self._ledger(locked))
            if not self._keys or entry.hash_key != self._keys[0]:
                raise Declined("the cache has just been cleared")
            is_new, charge = not locked.holds(entry.name), folder.charge(entry.size)
            if not (is_new or locked.is_ours(entry.name)):
                raise Declined(FOREIGN)
            if is_new and ledger.used + charge > ledger.bound:
                raise Declined(FULL)
            if not space.has_room(locked.fd, charge):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if not is_new:
                return locked.open(entry.name, os.O_WRONLY)
            with locked.charging(ledger, charge):
                return locked.open(entry.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def _release(self, entry: Entry) -> None:
        with suppress(OSError), folder.locked(self._path) as locked:
            if locked.is_ours(entry.name):
                with locked.charging(locked.counted(self._ledger(locked)), -folder.charge(entry.size)):
                    os.unlink(entry.name, dir_fd=locked.fd)
