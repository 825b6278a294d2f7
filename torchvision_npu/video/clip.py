"""An open file whose packets can be read more than once."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

_RAW_FORMATS = ("h264", "hevc")
_NETWORK_SECONDS = 60.0
_ASSUMED_RATE = Fraction(25)  # FFmpeg's, for a stream that states none


class Unreadable(RuntimeError):
    """The file cannot be opened. The message names it and gives the cause."""


class Missing(Unreadable, FileNotFoundError):
    """Also a RuntimeError, which is what torchvision raised."""


class Clip:
    def __init__(self, source: Any) -> None:
        if isinstance(source, bytes) and b"\0" in source:
            raise TypeError("filename seems to hold a file's contents. Wrap them in io.BytesIO.")
        self._source: Any = os.fsdecode(source) if isinstance(source, (bytes, os.PathLike)) else source
        is_path = isinstance(self._source, str)
        self.name: str = self._source if is_path else str(getattr(source, "name", "the file object"))
        if os.path.exists(self.name) and Path(self.name).is_fifo() if is_path else not _can_seek(source):
            raise ValueError(f"{self.name} cannot seek, and reading video needs to")
        if is_path and ":" in self.name and os.path.exists(self.name):
            self._source = f"file:{self.name}"  # FFmpeg would take the 12 of 12:30.mp4 for a protocol
        self._position = None if is_path else source.tell()
        self._open()

    def _rewind(self) -> None:
        if self._position is not None:
            self._source.seek(self._position)

    def _open(self) -> None:
        self._rewind()
        timeout = _NETWORK_SECONDS if "://" in self.name else None
        try:
            self.container: Any = av.open(self._source, "r", metadata_errors="ignore", timeout=timeout)
        except (FileNotFoundError, av.error.ProtocolNotFoundError) as error:
            if "://" in self.name and not isinstance(error, FileNotFoundError):
                raise Unreadable(f"{self.name} cannot be opened: {error.strerror}") from error
            raise Missing(f"File not found: {self.name}") from None
        except (av.FFmpegError, OSError) as error:
            self._rewind()
            raise Unreadable(f"{self.name} cannot be opened: {error.strerror or error}") from error
        self._is_at_start = True

    def reopen(self) -> None:
        """Also gives fresh decoders, whose settings are fixed once they have run."""
        self.container.close()
        self._open()

    def __enter__(self) -> Clip:
        return self

    def __exit__(self, *error: object) -> None:
        self.container.close()
        self._rewind()

    @property
    def video(self) -> Any:
        return next(iter(self.container.streams.video), None)

    @property
    def audio(self) -> Any:
        return next(iter(self.container.streams.audio), None)

    @property
    def codec(self) -> str:
        context = self.video.codec_context
        if context is None:
            raise RuntimeError(f"{self.name}: PyAV has no decoder for its video codec")
        return context.name

    @property
    def is_raw(self) -> bool:
        return self.container.format.name in _RAW_FORMATS

    @property
    def is_timed(self) -> bool:
        """Whether the container knows the order of display. AVI stamps H.264 in the order of decoding."""
        is_avi = self.container.format.name == "avi"
        return not (self.is_raw or (is_avi and self.codec in _RAW_FORMATS))

    @property
    def rate(self) -> Fraction | None:
        # The average of a raw stream is the demuxer's default, whatever the stream says.
        return (self.is_raw and self.video.codec_context.framerate) or self.video.average_rate

    def even_times(self, count: int) -> list[int]:
        """Timestamps for frames that have none."""
        period = 1 / ((self.rate or _ASSUMED_RATE) * self.video.time_base)
        return [round(index * period) for index in range(count)]

    def packets(self, origin: int) -> Iterator[Any]:
        """The video packets from about `origin`, the same ones each time."""
        if self.is_raw:
            if not self._is_at_start:
                self.reopen()
        else:
            try:
                self.container.seek(origin, stream=self.video)
            except av.FFmpegError:
                self.reopen()
        self._is_at_start = False
        return (packet for packet in self.container.demux(self.video) if packet.size)

    def origins(self, start: float) -> list[int]:
        """Where to seek for `start`, best first. Some containers land after the key frame that it needs."""
        if start <= 0 or not self.is_timed:
            return [0]
        second = 1 / self.video.time_base
        earlier = (int(min(start, 2**62) - seconds * second) for seconds in (0, 2, 20))
        return [*(origin for origin in earlier if origin > 0), 0]


def _can_seek(file: Any) -> bool:
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError(f"filename must be a path or a binary file, not {type(file).__name__}")
    return file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")
