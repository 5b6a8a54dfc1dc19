"""Reads audio from a file, bytes or an array, as a stream of mono samples at 16 kHz. PyAV decodes and resamples."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggjit.errors import ArgumentError, FormatError, UnsupportedError, check_number, quoted
from ggjit.gguf.files import as_path, unreadable

if TYPE_CHECKING:
    from av import AudioFrame

RATE = 16000
MIN_RATE, MAX_RATE = 1000, 768_000  # at a lower rate, a few bytes would be hours
MAX_CHANNELS = 64
LOUDEST = 256  # floats may pass 1, but these are integers that were not scaled
BLOCK = 1 << 16  # samples of an array that are converted at a time
# Only containers that hold their own audio. Playlists and the like, which name other files or addresses, are not among
# them, and no protocol is allowed that could open one.
_EXACT = ("flac", "ogg", "mov", "matroska", "aiff", "caf")  # these declare their length. Others' is only estimated.
_FORMATS = (
    *_EXACT,
    "wav",
    "w64",
    "au",
    "mp3",
    "aac",
    "ac3",
    "eac3",
    "amr",
    "wv",
    "asf",
    "avi",
    "flv",
    "mpeg",
    "mpegts",
)
_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}
_KINDS = "WAV, MP3, M4A, FLAC, Ogg or WebM"
MIN_GAP, MAX_GAP = 0.1, 600.0  # seconds that a track skips. Less is jitter, and more is a clock that was reset.
MOST_MISSING = 1.0  # seconds that a file may lack of the length that it declares
MOST_BAD_PACKETS = 4  # in a row. A tag between joined MP3 files, or a last frame that was cut, makes one or two.

Samples = NDArray[np.float32]
AudioSource = str | os.PathLike[str] | bytes | BinaryIO | ArrayLike


class Audio:
    """`read` gives the samples in order. Only the part that was last asked for is held."""

    def __init__(self, source: AudioSource, sample_rate: int | None = None) -> None:
        self.duration: float | None = None  # in seconds: what the file declares, and then what it held
        self._start, self._held = 0, np.empty(0, np.float32)
        if isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read"):
            if sample_rate is not None:
                raise ArgumentError("sample_rate is for an array of samples; a file gives its own")
            self._blocks = self._from_file(source)
        else:
            self._blocks = self._from_array(source, RATE if sample_rate is None else sample_rate)
        self.read(0, 1)  # so that what is no audio is refused now

    def read(self, start: int, count: int) -> Samples:
        """Fewer than `count` at the end. `start` is within what the last call returned, or at its end."""
        parts = [self._held[start - self._start :]]
        size = len(parts[0])
        while size < count:
            if (block := next(self._blocks, None)) is None:
                self.duration = (start + size) / RATE
                break
            parts.append(block)
            size += len(block)
        self._start, self._held = start, np.concatenate(parts)
        if not np.abs(self._held).max(initial=0) <= LOUDEST:
            raise FormatError("the audio has samples that are NaN, or far outside the range of -1 to 1")
        return self._held[:count]

    def close(self) -> None:
        self._blocks.close()

    def _from_array(self, source: Any, rate: int) -> Generator[Samples]:
        check_number("sample_rate", rate, MIN_RATE, MAX_RATE, whole=True)
        try:
            array = np.asarray(source)
        except (ValueError, TypeError):
            array = np.asarray(None)
        if array.ndim not in (1, 2) or (array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32)):
            raise ArgumentError(
                "audio must be a path, a file or its bytes, or samples of float, int16 or int32 in one or two axes, "
                f"not {source!r:.60}"
            )
        if not array.size:
            raise ArgumentError("the audio has no samples")
        array = array[:, None] if array.ndim == 1 else array if array.shape[0] >= array.shape[1] else array.T
        if array.shape[1] > MAX_CHANNELS:
            raise ArgumentError(f"samples of shape {np.shape(source)} have no axis of {MAX_CHANNELS} channels or fewer")
        self.duration, unit = len(array) / rate, 1 if array.dtype.kind == "f" else 2 ** (8 * array.itemsize - 1)
        blocks = (_mono(array[at : at + BLOCK]) / np.float32(unit) for at in range(0, len(array), BLOCK))
        yield from blocks if rate == RATE else _resampled((_frame(each, int(rate)) for each in blocks), "the audio")

    def _from_file(self, source: Any) -> Generator[Samples]:
        av, samples = _av(), 0
        path = as_path(source) if isinstance(source, str | os.PathLike) else None
        name = quoted(path) if path else "the audio"
        if isinstance(source, io.TextIOBase):
            raise ArgumentError('the audio file is open as text; open it with mode "rb"')
        with ExitStack() as stack:
            if path:  # FFmpeg never sees a name, which it could take for an address
                try:
                    source = stack.enter_context(path.open("rb"))
                except OSError as error:
                    raise unreadable(path, error) from error
            reader = _Reader(source if hasattr(source, "read") else io.BytesIO(source))
            # Tags may be in any encoding. PyAV 18, the last for Python 3.11, must be told to let that pass.
            lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
            try:
                container = stack.enter_context(av.open(reader, "r", options=_OPTIONS, **lenient))
            except (av.FFmpegError, OSError):
                reader.check()
                problem = f"is damaged, or is not {_KINDS}" if reader.has_read else "is empty"
                raise FormatError(f"{name} {problem}") from None
            if (stream := container.streams.best("audio")) is None or stream.codec_context is None:
                raise FormatError(f"{name} has no audio track that can be decoded")
            kind = container.format.name.partition(",")[0]
            start, whole = ((each or 0) / av.time_base for each in (container.start_time, container.duration))
            declared = float((stream.duration or 0) * stream.time_base) or whole * (len(container.streams) == 1)
            self.duration, frames = declared or whole or None, _decoded(container.demux(stream), reader)
            try:
                for block in _resampled(frames if kind == "flac" else _on_time(frames, start), name):
                    samples += len(block)
                    yield block
            except av.FFmpegError as error:
                problem = f"is damaged after {samples / RATE:.1f} s: {error.strerror}"
            else:
                problem = "" if samples else "has no samples"
            reader.check()
            if kind == "mov" and not samples and not reader.seekable():
                problem = "is an MP4 or M4A file with its index at the end, which a pipe cannot reach; give its path"
            if problem:
                raise FormatError(f"{name} {problem}")
            exact = reader.seekable() and kind in _EXACT  # what writes a pipe cannot know
            if exact and start + samples / RATE < declared - MOST_MISSING:  # some count the length from time 0
                raise FormatError(f"{name} is damaged or cut short: it has {samples / RATE:.1f} s of {declared:.1f} s")


class _Reader:
    """A file for FFmpeg. What a read raises, such as Ctrl-C, cannot pass through it, and waits for `check`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.has_read = file, False
        self._error: BaseException | None = None

    def read(self, size: int) -> bytes:
        try:
            data = b"" if self._error else self._file.read(size)
        except BaseException as error:
            self._error, data = error, b""
        self.has_read |= bool(data)
        return data

    def seekable(self) -> bool:
        return hasattr(self._file, "seekable") and self._file.seekable()

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged file may point anywhere
            return -1

    def tell(self) -> int:
        return self._file.tell()

    def check(self) -> None:
        if self._error:
            raise self._error


def _av() -> ModuleType:
    try:
        import av
    except ImportError:
        message = 'decoding and resampling audio needs PyAV; run `pip install ".[audio]"` in ggjit\'s folder'
        raise UnsupportedError(message) from None
    return av


def _decoded(packets: Iterable[Any], reader: _Reader) -> Iterator[AudioFrame]:
    failures = 0
    for packet in packets:
        reader.check()
        try:
            frames, failures = packet.decode(), 0
        except _av().InvalidDataError:
            frames, failures = [], failures + 1
            if failures > MOST_BAD_PACKETS:
                raise
        yield from frames


def _on_time(frames: Iterable[AudioFrame], clock: float) -> Iterator[AudioFrame]:
    """With silence where a track starts after the picture or skips ahead, so that times are a player's."""
    for frame in frames:
        if MIN_GAP < (gap := (frame.time or clock) - clock) < MAX_GAP:
            for left in range(round(gap * RATE), 0, -BLOCK):
                yield _frame(np.zeros(min(left, BLOCK), np.float32), RATE)
        clock += max(gap, 0) + frame.samples / (frame.sample_rate or RATE)
        yield frame


def _frame(samples: Samples, rate: int) -> AudioFrame:
    frame: AudioFrame = _av().AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = rate
    return frame


def _resampled(frames: Iterable[AudioFrame], name: str) -> Iterator[Samples]:
    """A stream may change its rate or its channels on the way, as joined files do."""
    kinds = itertools.groupby(frames, lambda each: (each.sample_rate, each.layout.nb_channels, each.format.name))
    for (rate, channels, _), run in kinds:
        if not MIN_RATE <= rate <= MAX_RATE or channels > MAX_CHANNELS:
            raise UnsupportedError(
                f"{name} has {channels} channels at {rate:,} Hz; "
                f"the limits are {MAX_CHANNELS} channels and {MIN_RATE:,} to {MAX_RATE:,} Hz"
            )
        resampler = _av().AudioResampler("flt", rate=RATE)
        for frame in itertools.chain(run, [None]):
            for each in resampler.resample(frame):
                yield _mono(each.to_ndarray().reshape(-1, channels))


def _mono(samples: NDArray[Any]) -> Samples:
    """From (samples, channels). NumPy's `mean` is slow over so short an axis."""
    channels = samples.T.astype(np.float32)
    mean = np.asarray(sum(channels) / np.float32(len(channels)))
    # A balanced microphone in a stereo socket gives two opposite channels, which would cancel.
    return channels[0] if len(channels) == 2 and 10 * abs(mean).max() < abs(channels[0]).max() else mean
