"""Transcribes audio of any length, a window at a time. docs/speech.md gives the rules, and which are OpenAI's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.engine import Engine
from ggjit.engine.input_processor import InputProcessor
from ggjit.errors import ArgumentError, UnsupportedError, check_number
from ggjit.speech.activity import LEAD, Activity
from ggjit.speech.audio import RATE, Audio, AudioSource
from ggjit.speech.decoding import Decoded, compression_ratio, decode, detect_language
from ggjit.speech.features import HOP, WINDOW, log_mel, power_spectrum
from ggjit.speech.segments import MAX_RATIO, Phrase, is_loop, settle, split
from ggjit.speech.transcript import Segment, Transcript
from ggjit.speech.vocabulary import Vocabulary
from ggjit.speech.window import Window

TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MIN_LOGPROB, NO_SPEECH = -1.0, 0.6
MAX_PROMPTING_TEMPERATURE = 0.5  # text that was drawn above it is too doubtful to prompt the next window
STALE = 4.0  # seconds without words. Text from before that leads the model to skip phrases, or to copy it.
FAINT, BRIEF = -50.0, 1.0  # dBFS and seconds of sound, below which NO_SPEECH alone decides
MAX_LEAD = 1.0  # seconds of silence that a window may start with
MIN_CONTEXT = 16
MAX_PROMPT = 1 << 14  # characters that are tokenized, at the prompt's end


class Transcriber:
    """A model's speech side. With any other model, each method is an error."""

    def __init__(self, engine: Engine, inputs: InputProcessor, metadata: Mapping[str, Any]) -> None:
        self.engine, self.context, self._inputs, self._metadata = engine, inputs.context, inputs, metadata

    @property
    def mels(self) -> int:
        if not (audio := self.engine.get_executor().audio):
            raise UnsupportedError("this model reads text, not audio; load a speech model, such as openai/whisper-base")
        return audio.encoder.features[0]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._inputs.tokenizer, self._metadata, self.engine.get_executor().vocab)

    def logits(self, source: AudioSource, tokens: list[int]) -> NDArray[np.float32]:
        mels, audio = self.mels, Audio(source)
        try:
            samples = audio.read(0, WINDOW + 1)
        finally:
            audio.close()
        if len(samples) > WINDOW or not tokens:
            raise ArgumentError(f"logits need a token, and audio of at most {WINDOW // RATE} s")
        with Window(self.engine, log_mel(power_spectrum(samples), mels)).held() as window:
            return window.logits(tokens, len(tokens))


@dataclass(frozen=True)
class Options:
    """See `Model.transcribe`."""

    language: str | None
    task: str
    prompt: str | None
    temperature: float | Sequence[float] | None
    condition_on_previous_text: bool
    seed: int

    def temperatures(self) -> Sequence[float]:
        given: Any = TEMPERATURES if self.temperature is None else self.temperature
        values = [given] if isinstance(given, numbers.Real | str) or not isinstance(given, Iterable) else list(given)
        for each in values or [given]:
            check_number("temperature", each, 0, 2)
        return list(map(float, values))


class Transcription:
    """Yields each `Segment` as it is decoded. One thread reads it, and any may close it.

    `seconds` is how far it has come. `duration` is the audio's length if that is known, and `language` its language.
    """

    def __init__(self, model: Transcriber, source: AudioSource, sample_rate: int | None, options: Options) -> None:
        self._model, self._mels, self._options = model, model.mels, options
        self._vocabulary = vocabulary = model.vocabulary
        self.language, self._temperatures = vocabulary.language(options.language), options.temperatures()
        if options.task not in ("transcribe", "translate"):
            raise ArgumentError(f'task must be "transcribe" or "translate", not {options.task!r:.60}')
        if options.task == "translate" and not vocabulary.multilingual:
            raise ArgumentError("this model knows only English, so it cannot translate")
        if not isinstance(options.prompt, str | None):
            raise ArgumentError(f"the prompt must be a str, not {type(options.prompt).__name__}")
        if model.context < MIN_CONTEXT:
            raise ArgumentError(f"transcribing needs a context of at least {MIN_CONTEXT} tokens")
        check_number("seed", options.seed, 0, whole=True)
        self._earlier = vocabulary.encode((options.prompt or "")[-MAX_PROMPT:])
        self._rng, self._audio = np.random.default_rng(options.seed), Audio(source, sample_rate)
        self._seek, self._unread, self._closed, self._ended = 0, list[Segment](), False, False
        self._spoken = math.inf  # when the last segment ended

    @property
    def seconds(self) -> float:
        return self._seek / RATE

    @property
    def duration(self) -> float | None:
        return self._audio.duration

    def __iter__(self) -> Iterator[Segment]:
        while self._unread or self.advance():
            while self._unread:
                yield self._unread.pop(0)

    def finish(self) -> Transcript:
        """Waits for the segments that have not been read yet."""
        return Transcript.of(list(self), self.language, self.seconds)

    def take(self) -> list[Segment]:
        """The segments that `advance` has decoded, and that have not been read yet."""
        taken, self._unread = self._unread, []
        return taken

    def close(self) -> None:
        """Stops it after the pass that is running."""
        self._closed = True

    def advance(self) -> bool:
        """Decodes one more window. False at the end of the audio."""
        if self._ended:
            return False
        try:
            self._check()
            samples = self._audio.read(self._seek, WINDOW)
            self._ended = not len(samples)
            if self._ended:
                self._model.engine.trim()
            else:
                self._seek += min(max(round(self._hear(samples) * RATE), 1), len(samples))
        except BaseException:
            self._closed = True  # or going on would lose what was being read
            self._audio.close()
            raise
        return not self._ended

    def _check(self) -> None:
        self._model.engine.get_executor()
        if self._closed:
            raise ArgumentError("this transcription has been closed or has failed")

    def _hear(self, samples: NDArray[np.float32]) -> float:
        """Adds a window's segments, and returns how many of its seconds are done with."""
        power, length, full = power_spectrum(samples), len(samples) / RATE, len(samples) == WINDOW
        activity, vocabulary = Activity(power, len(samples)), self._vocabulary
        if not activity.seconds():
            return length - MAX_LEAD * full  # a word may begin at the very end
        if (onset := activity.onset()) > MAX_LEAD:
            return onset - LEAD
        if full and length / 2 < (pause := activity.last_pause()) < length:
            return self._hear(samples[: round((pause - LEAD) * RATE)])  # the model finishes a cut phrase by guessing
        if self.seconds > self._spoken + STALE:
            self._earlier = []
        with Window(self._model.engine, log_mel(power, self._mels), self._check).held() as window:
            language = self.language or detect_language(window, vocabulary)
            if not (best := self._decode(window, language, activity, length)):
                return length - MAX_LEAD * full
        self.language, (decoded, phrases) = language, best
        kept, done = settle(phrases, activity, length, full)
        ratio = compression_ratio(vocabulary.text(decoded.tokens))
        scores = self._seek // HOP, decoded.temperature, decoded.avg_logprob, ratio, decoded.no_speech_prob
        for each in kept:
            start, end = (round(self.seconds + time, 2) for time in activity.without_pauses(each.start, each.end))
            self._unread.append(Segment(start, end, each.text, each.tokens, *scores))
            self._spoken = end
        self._earlier = self._earlier[-self._model.context :] + [token for each in kept for token in each.tokens]
        # Text that repeats would lead the next window to repeat it whatever it holds.
        doubtful = decoded.temperature > MAX_PROMPTING_TEMPERATURE or ratio > MAX_RATIO
        if doubtful or not self._options.condition_on_previous_text:
            self._earlier = []
        return done

    def _decode(
        self, window: Window, language: str, activity: Activity, length: float
    ) -> tuple[Decoded, list[Phrase]] | None:
        """The first good result as the temperature rises, or else the best. None if the window has no speech."""
        vocabulary, context, tried = self._vocabulary, self._model.context, []
        prompt = [vocabulary.previous, *self._earlier[1 - context // 2 :]] if self._earlier else []
        prompt += vocabulary.opening(language, self._options.task)
        most, slight = min(context // 2, context - len(prompt)), activity.peak < FAINT or activity.seconds() < BRIEF
        for temperature in self._temperatures:
            decoded = decode(window, vocabulary, prompt, most, temperature, self._rng)
            unsure = decoded.avg_logprob < MIN_LOGPROB
            if decoded.no_speech_prob > NO_SPEECH and (unsure or slight):
                return None
            phrases = split(decoded, vocabulary, length)
            looping = is_loop(phrases, decoded.ended, activity)
            if not looping and not unsure:
                return decoded, phrases
            tried.append(((not looping, decoded.avg_logprob), (decoded, phrases)))
        return max(tried, key=lambda each: each[0])[1]
