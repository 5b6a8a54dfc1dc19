"""What `Model.transcribe` returns, and its forms as subtitles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    """A phrase, with its times in seconds. The last five are of the whole window that it was decoded in."""

    start: float
    end: float
    text: str  # it begins with a space, in languages that have them
    tokens: list[int]
    seek: int  # where the window starts, in hundredths of a second
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    text: str
    segments: list[Segment]
    language: str | None  # the code of the spoken one; None if it was left to detection and there is no speech
    duration: float  # of the audio, in seconds

    @staticmethod
    def of(segments: list[Segment], language: str | None, duration: float) -> "Transcript":
        return Transcript("".join(each.text for each in segments).strip(), segments, language, duration)

    def srt(self) -> str:
        return "".join(subtitles(self.segments, vtt=False))

    def vtt(self) -> str:
        return "".join(subtitles(self.segments, vtt=True))


def subtitles(segments: Iterable[Segment], vtt: bool) -> Iterator[str]:
    """SubRip or WebVTT, a cue at a time. A blank line or an arrow in the text would end its cue."""
    if vtt:
        yield "WEBVTT\n\n"
    for number, segment in enumerate(segments, 1):
        text, times = " ".join(segment.text.split()), f"{_clock(segment.start)} --> {_clock(segment.end)}"
        if vtt:
            yield f"{times}\n{text.replace('&', '&amp;').replace('<', '&lt;').replace('>', '&gt;')}\n\n"
        else:
            yield f"{number}\n{times.replace('.', ',')}\n{text.replace('-->', '→')}\n\n"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
