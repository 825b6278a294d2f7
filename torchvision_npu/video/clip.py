"""An open file whose packets can be read more than once."""

from __future__ import annotations

import io
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import dropwhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av

from .download import NETWORK_SECONDS, Download
from .rotation import Orientation, orientation_of

_RAW_FORMATS = ("h264", "hevc")
# These stamp a block of bytes and not a frame. FFmpeg works out the other frames' times by counting.
_BLOCK_STAMPED_FORMATS = ("mpeg", "mpegts")
_DECODING_ORDER_FORMATS = ("avi", "asf")
_NO_TIMESTAMPS = 0x80  # AVFMT_NOTIMESTAMPS
_ASSUMED_RATE = Fraction(25)  # FFmpeg's, for a stream that states none


class Unreadable(RuntimeError):
    """The file cannot be opened. The message names it and gives the cause."""


class Missing(Unreadable, FileNotFoundError):
    """Also a RuntimeError, which is what torchvision raised."""


class Clip:
    def __init__(self, source: Any, notes_orientation: bool = False) -> None:
        if isinstance(source, bytes) and b"\0" in source:
            raise TypeError("filename seems to hold a file's contents. Wrap them in io.BytesIO.")
        self._source: Any = os.fsdecode(source) if isinstance(source, (bytes, os.PathLike)) else source
        is_path = isinstance(self._source, str)
        self.name: str = self._source if is_path else str(getattr(source, "name", "the file object"))
        if os.path.exists(self.name) and Path(self.name).is_fifo() if is_path else not _can_seek(source):
            raise ValueError(f"{self.name} cannot seek, and reading video needs to")
        self._download = None
        if is_path and ":" in self.name:
            if os.path.exists(self.name):
                self._source = f"file:{self.name}"  # FFmpeg would take the 12 of 12:30.mp4 for a protocol
            else:
                with self._naming_errors():
                    self._download = Download.if_needed(self.name)
                self._source = self._download or self.name
        self._orientation: Orientation | None = None if notes_orientation else Orientation()
        self._position = None if isinstance(self._source, str) else self._source.tell()
        self._methods = {} if self._position is None else _methods_of(self._source)
        try:
            self._open()
        except BaseException:
            self._let_go()
            raise

    def _rewind(self) -> None:
        if self._position is not None:
            self._source.seek(self._position)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, av.error.ProtocolNotFoundError) as error:
            if "://" in self.name and not isinstance(error, FileNotFoundError):
                raise Unreadable(f"{self.name} cannot be opened: {error.strerror}") from error
            raise Missing(f"File not found: {self.name}") from None
        except (av.FFmpegError, OSError) as error:
            raise Unreadable(f"{self.name} cannot be opened: {error.strerror or error}") from error

    def _open(self) -> None:
        self._rewind()
        timeout = NETWORK_SECONDS if "://" in self.name and not self._download else None
        source = self._loan() if self._methods else self._source
        # FFmpeg lets a file object name local files, and a URL not.
        options = {"protocol_whitelist": "none"} if self._download else {}
        with self._naming_errors():
            self.container: Any = av.open(
                source, "r", container_options=options, metadata_errors="ignore", timeout=timeout
            )
        self.video: Any = next((it for it in self.container.streams.video if not _is_cover(it)), None)
        self._is_at_start = True

    def _loan(self) -> Any:
        """Held packets keep their container alive, and it must not keep the file.

        Methods written in Python would lose a Ctrl-C, which PyAV drops when FFmpeg is the caller.
        """
        methods = {name: weakref.proxy(method) for name, method in self._methods.items()}
        return SimpleNamespace(name=self.name, **methods)  # FFmpeg takes its extension as a hint

    def _let_go(self) -> None:
        self._rewind()
        self._methods.clear()
        if self._download:
            self._download.close()

    def reopen(self) -> None:
        """Also gives fresh decoders, whose settings are fixed once they have run."""
        self.container.close()
        self._open()

    def __enter__(self) -> Clip:
        return self

    def __exit__(self, *error: object) -> None:
        self.container.close()
        self._let_go()
        if self._download and (cause := self._download.error):
            message = f"{self.name}: the download stopped early: {cause.strerror}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @contextmanager
    def file(self) -> Iterator[Any]:
        """The bytes that FFmpeg reads, from their start. None if only FFmpeg can reach them."""
        if self._position is not None:
            position = self._source.tell()
            self._rewind()
            try:
                yield self._source
            finally:
                self._source.seek(position)
        elif os.path.isfile(self.name):
            with open(self.name, "rb") as file:
                yield file
        else:
            yield None

    @property
    def misleads_stock(self) -> bool:
        """torchvision's reader seeks in any source, and takes the first stream even if it is a cover."""
        return bool(self._download) or any(map(_is_cover, self.container.streams.video[:1]))

    @property
    def context(self) -> Any:
        """The video's parameters."""
        return self.video.codec_context

    def decoder(self) -> Any:
        return self.context

    @property
    def audio(self) -> Any:
        return next(iter(self.container.streams.audio), None)

    @property
    def codec(self) -> str:
        if self.context is None:
            raise RuntimeError(f"{self.name}: PyAV has no decoder for its video codec")
        return self.context.name

    @property
    def is_raw(self) -> bool:
        return self.container.format.name in _RAW_FORMATS

    @property
    def is_unframed(self) -> bool:
        """Whether the container would not notice a last packet that is cut short."""
        return self.is_raw or self.container.format.name == "mpegts"

    @property
    def is_timed(self) -> bool:
        """Whether the container knows the order of display."""
        is_in_decoding_order = self.container.format.name in _DECODING_ORDER_FORMATS
        return not (self.is_raw or (is_in_decoding_order and self.codec in _RAW_FORMATS))

    @property
    def is_block_stamped(self) -> bool:
        return self.container.format.name in _BLOCK_STAMPED_FORMATS

    def starts_anew(self, before: int | None, time: int | None, is_key: bool) -> bool:
        """Whether the clock goes back, as at a join. Only MPEG's streams can be cut between key frames."""
        return before is not None and time is not None and time < before and (is_key or self.is_block_stamped)

    @property
    def _is_stamped(self) -> bool:
        """Otherwise every time is counted from the start of the file."""
        return not int(self.container.format.flags) & _NO_TIMESTAMPS

    @property
    def rate(self) -> Fraction | None:
        # The average of a raw stream is the demuxer's default, whatever the stream says.
        return (self.is_raw and self.context.framerate) or self.video.average_rate

    def even_times(self, count: int) -> list[int]:
        """Timestamps for frames that have none."""
        period = 1 / ((self.rate or _ASSUMED_RATE) * self.video.time_base)
        first = (self._is_stamped and self.video.start_time) or 0
        return [first + round(index * period) for index in range(count)]

    def packets(self, origin: int, kind: str = "video") -> Iterator[Any]:
        """The video or audio packets from about `origin`, the same ones each time."""
        seeks = self._is_stamped and (origin > 0 or not self.is_block_stamped)
        if seeks:
            try:
                self.container.seek(origin, stream=getattr(self, kind))
            except av.FFmpegError:
                self.reopen()
        elif not self._is_at_start:
            self.reopen()
        self._is_at_start = False
        packets = (packet for packet in self.container.demux(getattr(self, kind)) if packet.size)
        return _from_a_true_timestamp(packets) if seeks and self.is_block_stamped else packets

    def frames(self, origin: int, kind: str = "video") -> Iterator[Any]:
        """Those packets, decoded one by one."""
        packets = self.packets(origin, kind)
        decoder = getattr(self, kind).codec_context
        if not decoder.is_open:
            # On several threads, FFmpeg leaves damaged blocks unwritten instead of concealing them.
            decoder.thread_count = 1
        for packet in packets:
            yield from map(self.noted, decoder.decode(packet))
        yield from map(self.noted, decoder.decode(None))

    def noted(self, frame: Any) -> Any:
        """PyAV tells a stream's rotation only through its decoded frames."""
        if self._orientation is None and isinstance(frame, av.VideoFrame):
            self._orientation = orientation_of(frame)
        return frame

    def orientation(self) -> Orientation:
        """As a player shows the frames. It may have to decode one."""
        if self._orientation is None and not self.is_raw:
            with suppress(av.FFmpegError):
                next(self.frames(0), None)
        return self._orientation or Orientation()

    def origins(self, start: float, kind: str = "video") -> list[int]:
        """Where to seek for `start`, best first. Some containers land after the key frame that it needs."""
        if start <= 0 or not self._is_stamped or (kind == "video" and not self.is_timed):
            return [0]
        second = 1 / getattr(self, kind).time_base
        earlier = (int(min(start, 2**62) - seconds * second) for seconds in (0, 2, 20))
        return [*(origin for origin in earlier if origin > 0), 0]


def _methods_of(file: Any) -> dict[str, Any]:
    return {name: partial(getattr(file, name)) for name in ("read", "seek", "tell")}


def _is_cover(stream: Any) -> bool:
    if hasattr(stream, "disposition"):
        return bool(stream.disposition & av.stream.Disposition.attached_pic)
    return not (stream.average_rate or stream.frames) and stream.name in ("mjpeg", "png", "bmp")  # PyAV 14.0


def _from_a_true_timestamp(packets: Iterator[Any]) -> Iterator[Any]:
    """A seek lands inside a frame, whose tail takes the next frame's stamp and so shifts those after it.

    Counting is right again once the parser has seen a key frame's headers, and then a new block's stamp.
    """
    next(packets, None)
    next((packet for packet in packets if packet.is_keyframe), None)
    stamped = dropwhile(lambda packet: packet.pos is None, packets)
    yield from dropwhile(lambda packet: not packet.is_keyframe, stamped)


def _can_seek(file: Any) -> bool:
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError(f"filename must be a path or a binary file, not {type(file).__name__}")
    return file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")
