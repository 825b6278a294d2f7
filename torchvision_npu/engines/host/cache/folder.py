"""The user's private folder of entries, and the ledger through which all processes keep one bound.

Readers of entries take no lock. A writer does this:

    lock the folder -> create the entry, and charge the ledger -> unlock -> decode -> write

So a killed writer leaves only an entry that is paid for and fails its checks, which the next one rewrites.
The ledger notes the folder's time of change. If that differs, someone has died under the lock or removed
files by hand, and the entries are counted again. Their names give their sizes, even if they are cut or empty.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from . import entry, space

LEDGER = "ledger"
_LEDGER_PREFIX = b"TVNPULDG" + struct.pack("<I", entry.VERSION)
_LEDGER_FIELDS = struct.Struct("<12s4x32sQQq")  # prefix, then the fields of `Ledger`
_ANY_MAGIC = b"TVNPU"  # every version's files start with this
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-([0-9]{1,10})")
_PAGE = 4096
_LONGEST_WAIT = 2.0  # seconds; the holder of the lock may have been suspended


class Ledger(NamedTuple):
    secret: bytes  # keys the hash, so that nobody else can make two files share an entry
    bound: int
    used: int
    changed: int  # the folder's `st_mtime_ns` when `used` was right, or 0


def name(version: object = entry.VERSION) -> str:
    return f"torchvision_npu-{os.geteuid()}-v{version}"


def charge(size: int) -> int:
    """File systems give out whole pages."""
    return size + -size % _PAGE


class Folder:
    """An open folder. Only `read_ledger` and `sizes` may be called without its lock."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        status = os.fstat(self.fd)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            os.close(self.fd)
            raise PermissionError(errno.EACCES, "Other users can write to it", path)

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # the file system may have no locks
            fcntl.flock(self.fd, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        os.close(self.fd)

    def lock(self) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while True:
            try:
                return fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(errno.ETIMEDOUT, "Another process keeps it locked") from None
                time.sleep(1e-4)

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | entry.OPEN_FLAGS, 0o600, dir_fd=self.fd)

    @contextmanager
    def _opened(self, name: str, flags: int) -> Iterator[int]:
        file = self.open(name, flags)
        try:
            yield file
        finally:
            os.close(file)

    def read_ledger(self) -> Ledger | None:
        """None if it is missing or damaged."""
        with suppress(FileNotFoundError), self._opened(LEDGER, os.O_RDONLY) as file:
            fields, digest = os.read(file, _LEDGER_FIELDS.size), os.read(file, 32)
            if fields.startswith(_LEDGER_PREFIX) and digest == hashlib.sha256(fields).digest():
                return Ledger(*_LEDGER_FIELDS.unpack(fields)[1:])
        return None

    def write_ledger(self, ledger: Ledger) -> None:
        with self._opened(LEDGER, os.O_WRONLY | os.O_CREAT) as file:
            _write(file, ledger)

    def new_ledger(self, secret: bytes | None, bound: int | None) -> Ledger:
        if secret is None:
            self.remove_ours(entry.PREFIX)  # without their secret they cannot be found again
        ledger = Ledger(
            secret or os.urandom(32), space.default_bound(self.fd) if bound is None else bound, 0, 0
        )
        self.write_ledger(ledger)
        return ledger

    def _changed(self) -> int:
        return os.fstat(self.fd).st_mtime_ns

    def _entries(self) -> Iterator[tuple[str, int]]:
        """Each one's name and charge."""
        with os.scandir(self.fd) as files:
            for file in files:
                if found := _ENTRY_NAME.fullmatch(file.name):
                    yield file.name, charge(int(found[1]))

    def sizes(self) -> Iterator[int]:
        return (size for _, size in self._entries())

    def counted(self, ledger: Ledger) -> Ledger:
        if ledger.changed != (changed := self._changed()):
            ledger = ledger._replace(used=sum(self.sizes()), changed=changed)
            self.write_ledger(ledger)
        return ledger

    @contextmanager
    def charging(self, ledger: Ledger, growth: int) -> Iterator[None]:
        """Around a change to an entry. If that fails or is killed, the ledger asks for a new count."""
        with self._opened(LEDGER, os.O_WRONLY) as file:
            _write(file, ledger._replace(changed=0))
            yield
            _write(file, ledger._replace(used=max(0, ledger.used + growth), changed=self._changed()))

    def holds(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd, follow_symlinks=False)

    def is_ours(self, name: str, prefix: bytes = entry.PREFIX) -> bool:
        """A killed writer or a power cut may leave a file short, or with zeros for its header."""
        with suppress(OSError), self._opened(name, os.O_RDONLY) as file:
            is_plain = stat.S_ISREG(os.fstat(file).st_mode)
            return is_plain and prefix.startswith(os.read(file, len(prefix)).rstrip(b"\0"))
        return False

    def remove_ours(self, prefix: bytes = _ANY_MAGIC) -> tuple[int, int]:
        """Returns how many entries it removed, and their charge."""
        count = total = 0
        for name, size in list(self._entries()):
            if self.is_ours(name, prefix):
                os.unlink(name, dir_fd=self.fd)
                count, total = count + 1, total + size
        return count, total


def _write(file: int, ledger: Ledger) -> None:
    fields = _LEDGER_FIELDS.pack(_LEDGER_PREFIX, *ledger)
    os.pwrite(file, fields + hashlib.sha256(fields).digest(), 0)


def locked(path: str) -> Folder:
    """Makes the folder if it is missing, as after `clear`."""
    try:
        folder = Folder(path)
    except FileNotFoundError:
        os.makedirs(path, 0o700, exist_ok=True)
        folder = Folder(path)
    try:
        folder.lock()
    except BaseException:
        folder.__exit__()
        raise
    return folder


def clear(parent: str) -> tuple[int, int, list[str]]:
    """Removes this user's entries, of every version. Returns their count and charge, and what it left."""
    count = total = 0
    left: list[str] = []
    for own in filter(
        re.compile(name(r"\d+")).fullmatch, os.listdir(parent) if os.path.exists(parent) else ()
    ):
        path = os.path.join(parent, own)
        with locked(path) as folder:
            removed = folder.remove_ours()
            count, total = count + removed[0], total + removed[1]
            if folder.is_ours(LEDGER, _ANY_MAGIC):
                os.unlink(LEDGER, dir_fd=folder.fd)
            if others := os.listdir(folder.fd):
                left += (os.path.join(path, other) for other in sorted(others))
            else:
                os.rmdir(path)
    return count, total, left
