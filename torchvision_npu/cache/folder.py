"""The user's private folder of entries, and the ledger through which all processes keep one bound.

Readers of entries take no lock. A writer does this:

    lock the folder -> create the entry, and charge the ledger -> unlock -> write

So a killed writer leaves only an entry that is paid for and fails its checks, which the next one rewrites.
The ledger notes the folder's time of change. If that differs, someone has died under the lock or removed
files by hand, and the entries are counted again. Their names give their sizes, even if they are cut or empty.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from hashlib import sha256

from .format import HEADER_SIZE, OPEN_FLAGS, PREFIX, VERSION

LEDGER = "ledger"
_LEDGER_PREFIX = b"TVNPULDG" + struct.pack("<I", VERSION)
_LEDGER = struct.Struct("<12s4x32sQQq")  # prefix, then the fields of `Ledger`
_OWNER = struct.Struct("<8sqqqq?")  # name, then the fields of `Owner`
_OWNERS_AT = _LEDGER.size + 32
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-[0-9]{1,10}")
_LARGEST_BLOCK = 1 << 16  # ZFS and network file systems give their largest transfer instead
_LONGEST_WAIT = 2.0  # seconds; the holder of the lock may have been suspended


@dataclass
class Ledger:
    secret: bytes  # keys the hash, so that nobody else can make two files share an entry
    bound: int
    used: int = 0
    changed: int = 0  # the folder's `st_mtime_ns` when `used` was right, or 0


@dataclass
class Owner:
    """One set of decoders that uses the folder. Times are in nanoseconds."""

    stamp: int  # its entries have this as their time of modification
    arrived: int
    seen: int
    surveyed: int = 0
    is_refused: bool = False  # it has looked for room among the others' entries, and may take none


def name(version: object = VERSION) -> str:
    return f"torchvision_npu-{os.geteuid()}-v{version}"


class Folder:
    """An open folder. Whatever changes it needs the lock."""

    _ledger_file: int | None = None

    def __init__(self, path: str, lock: bool = False) -> None:
        """To lock it, makes it if it is missing, as after `clear`."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            self.fd = os.open(path, flags)
        except FileNotFoundError:
            if not lock:
                raise
            os.makedirs(path, 0o700, exist_ok=True)
            self.fd = os.open(path, flags)
        try:
            if lock:
                self._lock()
            self.status, self.system = os.fstat(self.fd), os.fstatvfs(self.fd)
            if self.status.st_uid != os.geteuid() or self.status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError(errno.EACCES, "Other users can write to it", path)
        except BaseException:
            self.__exit__()
            raise
        self.block = min(self.system.f_frsize or 1, _LARGEST_BLOCK)

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *error: object) -> None:
        if self._ledger_file is not None:
            os.close(self._ledger_file)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        except OSError:
            pass  # the file system has no locks
        finally:
            os.close(self.fd)

    def _lock(self) -> None:
        deadline = 0.0
        while True:
            try:
                return fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                deadline = deadline or time.monotonic() + _LONGEST_WAIT
                if time.monotonic() > deadline:
                    raise TimeoutError(errno.ETIMEDOUT, "Another process keeps it locked") from None
                time.sleep(1e-4)

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | OPEN_FLAGS, 0o600, dir_fd=self.fd)

    def read(self, name: str, size: int, offset: int = 0) -> bytes:
        try:
            file = self.open(name, os.O_RDONLY)
        except FileNotFoundError:
            return b""
        try:
            return os.pread(file, size, offset)
        finally:
            os.close(file)

    def _write_to_ledger(self, data: bytes, offset: int) -> int:
        if self._ledger_file is None:
            self._ledger_file = self.open(LEDGER, os.O_WRONLY | os.O_CREAT)
        os.pwrite(self._ledger_file, data, offset)
        return self._ledger_file

    def read_ledger(self) -> Ledger | None:
        """None if it is missing or damaged."""
        data = self.read(LEDGER, _OWNERS_AT)
        is_sound = data[:12] == _LEDGER_PREFIX and data[-32:] == sha256(data[: _LEDGER.size]).digest()
        return Ledger(*_LEDGER.unpack_from(data)[1:]) if is_sound else None

    def write_ledger(self, ledger: Ledger) -> None:
        fields = _LEDGER.pack(_LEDGER_PREFIX, ledger.secret, ledger.bound, ledger.used, ledger.changed)
        self._write_to_ledger(fields + sha256(fields).digest(), 0)

    def read_owners(self, ledger: Ledger) -> dict[bytes, Owner]:
        """Empty if the table is missing or damaged."""
        data = self.read(LEDGER, 1 << 16, _OWNERS_AT)
        rows = data[32:] if data[:32] == sha256(ledger.secret + data[32:]).digest() else b""
        return {name: Owner(*fields) for name, *fields in _OWNER.iter_unpack(rows)}

    def write_owners(self, ledger: Ledger, owners: dict[bytes, Owner]) -> None:
        rows = b"".join(_OWNER.pack(name, *astuple(owner)) for name, owner in owners.items())
        data = sha256(ledger.secret + rows).digest() + rows
        os.ftruncate(self._write_to_ledger(data, _OWNERS_AT), _OWNERS_AT + len(data))

    def names(self) -> Iterator[str]:
        with os.scandir(self.fd) as files:
            yield from (file.name for file in files if _ENTRY_NAME.fullmatch(file.name))

    def charge(self, name: str) -> int:
        """An entry's size, in the whole blocks that a file system gives out."""
        return -(-size_of(name) // self.block) * self.block

    def count(self, ledger: Ledger) -> None:
        if ledger.changed != self.status.st_mtime_ns:
            ledger.changed, ledger.used = self.status.st_mtime_ns, sum(map(self.charge, self.names()))
            self.write_ledger(ledger)

    def change(self, ledger: Ledger, added: str = "", removed: Iterable[str] = ()) -> None:
        """Makes an empty entry, or removes some. If it fails or is killed, the ledger asks for a count."""
        ledger.changed = 0
        self.write_ledger(ledger)
        for name in removed:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.fd)
                ledger.used = max(0, ledger.used - self.charge(name))
        if added:
            os.close(self.open(added, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
            ledger.used += self.charge(added)
        ledger.changed = os.fstat(self.fd).st_mtime_ns
        self.write_ledger(ledger)

    def is_ours(self, name: str) -> bool:
        """Damage changes an entry's size or its header. A killed writer leaves it short, or with zeros."""
        with suppress(OSError):
            status = os.lstat(name, dir_fd=self.fd)
            return stat.S_ISREG(status.st_mode) and (
                name == LEDGER
                or HEADER_SIZE < status.st_size == size_of(name)
                or PREFIX.startswith(self.read(name, 8).rstrip(b"\0"))
            )
        return False

    def empty(self) -> list[int]:
        """Removes the entries, and returns their charges."""
        names = list(filter(self.is_ours, self.names()))
        for name in names:
            os.unlink(name, dir_fd=self.fd)
        self.status = os.fstat(self.fd)
        return list(map(self.charge, names))


def size_of(name: str) -> int:
    return int(name[33:])


def clear(parent: str) -> tuple[list[int], list[str]]:
    """Removes this user's entries, of every version. Returns their charges, and the paths that it left."""
    charges: list[int] = []
    left: list[str] = []
    for own in os.listdir(parent) if os.path.exists(parent) else ():
        if re.fullmatch(name(r"\d+"), own):
            with Folder(path := os.path.join(parent, own), lock=True) as folder:
                charges += folder.empty()
                if folder.is_ours(LEDGER):
                    os.unlink(LEDGER, dir_fd=folder.fd)
                if others := os.listdir(folder.fd):
                    left += (os.path.join(path, other) for other in sorted(others))
                else:
                    os.rmdir(path)
    return charges, left
