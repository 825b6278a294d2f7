"""A URL that cannot seek, as a file that can. FFmpeg fetches it, once, and only as far as it is read."""

from __future__ import annotations

import errno
import io
import math
import re
from typing import Any

import av

from . import memory

NETWORK_SECONDS = 60.0

_BYTE_STREAMS = re.compile(r"(https?|ftp|tcp|tls|unix|pipe|fd):")
_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|<\?xml|<MPD|ffconcat|v=0)")
_HEAD = 64  # bytes that tell a playlist
_BEYOND_BUFFER = 1 << 19  # FFmpeg goes back a shorter way in its own memory
_CHECKED_EVERY = 1 << 26


class Download:
    def __init__(self, url: str) -> None:
        self.name = url
        options = {"raw_packet_size": "65536", "probesize": "32"}
        self._container: Any = av.open(url, format="data", options=options, timeout=NETWORK_SECONDS)
        self._packets: Any = self._container.demux()
        self._data, self._size = io.BytesIO(), 0
        self._whole_size = max(self._container.size or 0, 0)  # 0 if the server does not say
        self._has_ended = False
        self.error: av.FFmpegError | None = None  # that ended it early
        self._interrupt: BaseException | None = None

    @staticmethod
    def if_needed(url: str) -> Download | None:
        """None where FFmpeg can seek, and for a playlist, whose entries are relative to its URL."""
        if not _BYTE_STREAMS.match(url):
            return None
        download = Download(url)
        download._fetch(_HEAD)
        if _PLAYLIST.match(download._data.read(_HEAD)) or download._goes_back():
            download.close()
            return None
        return download

    def _goes_back(self) -> bool:
        """PyAV does not tell whether a source can seek. Where it cannot, trying loses no byte."""
        self._fetch(_BEYOND_BUFFER)
        self.seek(0)
        if self._has_ended:
            return False
        self._container.seek(1, unsupported_byte_offset=True)
        return self._fetch(self._size + 1) == 1

    def _fetch(self, size: float) -> int | None:
        """Returns the position that its last block has in the source."""
        position, at = self._data.tell(), None
        self._data.seek(self._size)
        while self._size < size and not self._has_ended:
            try:
                packet = next(self._packets)
            except av.FFmpegError as error:
                # FFmpeg gives the same error at the true end, after a failed seek or without a length.
                is_cut = self._size < self._whole_size or error.errno != errno.EIO
                self.error, self._has_ended = error if is_cut else None, True
                break
            if (self._size + packet.size) // _CHECKED_EVERY > self._size // _CHECKED_EVERY:
                memory.require_room(self.name, "the rest of its download", 2 * _CHECKED_EVERY)
            self._size += self._data.write(bytes(packet)) if packet.size else 0
            at, self._has_ended = packet.pos, not packet.size
        self._data.seek(position)
        return at

    def read(self, size: int = -1) -> bytes:
        try:
            self._fetch(math.inf if size < 0 else self.tell() + size)
        except (KeyboardInterrupt, SystemExit) as interrupt:  # PyAV passes on only an Exception
            self._interrupt, self._has_ended = interrupt, True
            raise InterruptedError from None
        return self._data.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_END:
            return self._data.seek(offset, whence)
        size = self._size if self._has_ended else self._whole_size
        return self._data.seek(size + offset) if size else -1  # a live stream has no end

    def tell(self) -> int:
        return self._data.tell()

    def close(self) -> None:
        self._packets.close()
        self._container.close()
        self._data.close()
        if self._interrupt:
            raise self._interrupt from None
