"""Decodes one window at one temperature, under Whisper's rules for timestamps and suppressed tokens."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggjit.speech.vocabulary import Vocabulary
from ggjit.speech.window import Window

LATEST_START = 50  # ticks: a window's first timestamp is within a second


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]  # text and timestamps
    ended: bool  # by the end token, and not for lack of room
    temperature: float
    avg_logprob: float
    no_speech_prob: float


def detect_language(window: Window, vocabulary: Vocabulary) -> str:
    (logits,) = window.logits([vocabulary.start])
    return max(vocabulary.languages, key=lambda code: logits[vocabulary.languages[code]])


def decode(
    window: Window, vocabulary: Vocabulary, prompt: list[int], most: int, temperature: float, rng: np.random.Generator
) -> Decoded:
    """Up to `most` tokens after `prompt`."""
    rows = window.logits(prompt, len(prompt) - prompt.index(vocabulary.start))
    no_speech = math.exp(rows[0, vocabulary.no_speech] - log_sum_exp(rows[0]))
    suppressed, tokens, total = np.array(vocabulary.suppressed), list[int](), 0.0
    while len(tokens) < most:
        logits = window.logits(prompt + tokens)[0] if tokens else rows[-1]
        logits[suppressed] = -np.inf
        normalizer = apply_timestamp_rules(logits, tokens, vocabulary)
        noisy = logits + temperature * rng.gumbel(size=len(logits)) if temperature else logits
        total += float(logits[token := int(noisy.argmax())]) - normalizer
        if token == vocabulary.end:
            break
        tokens.append(token)
    return Decoded(tokens, len(tokens) < most, temperature, total / (len(tokens) + 1), no_speech)


def apply_timestamp_rules(logits: NDArray[np.float32], tokens: Sequence[int], vocabulary: Vocabulary) -> float:
    """Hides what may not follow `tokens`, and returns the log-sum-exp of the rest.

    A segment is a time, some text and a later time. The next one starts no earlier than that.
    """
    zero = vocabulary.first_time
    others, times = logits[:zero], logits[zero:]
    if not tokens:
        others[:] = times[LATEST_START + 1 :] = -np.inf
    else:
        closed = len(tokens) > 1 and tokens[-2] < zero <= tokens[-1]
        latest = next(token for token in reversed(tokens) if token >= zero) - zero
        times[: latest + (not closed)] = -np.inf
        if closed:
            others[: vocabulary.end] = -np.inf
        elif tokens[-1] >= zero:
            times[:] = -np.inf
    any_time = log_sum_exp(times)
    if any_time > others.max():  # a time is likelier than any one word, though it is spread over many tokens
        others[:] = -np.inf
        return any_time
    return float(np.logaddexp(log_sum_exp(others), any_time))


def log_sum_exp(logits: NDArray[np.float32]) -> float:
    peak = float(logits.max())
    return peak if peak == -math.inf else peak + math.log(np.exp(logits - peak).sum())


def compression_ratio(text: str) -> float:
    data = text.strip().encode()
    return len(data) / len(zlib.compress(data))
