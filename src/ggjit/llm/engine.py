"""Runs sequences through a forward pass: chunked prompts, prefix reuse, and sharing between threads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError
from ggjit.models.cache import History
from ggjit.models.forward import MAX_TOKENS, Forward, Part

# Python sees Ctrl-C only between passes, so a prompt is cut into passes of about this long.
PASS_SECONDS = 0.5
CHUNK_STEP = 32  # tokens; fewer would leave a product's panel part empty


class Engine:
    def __init__(self, forward: Forward) -> None:
        self._forward: Forward | None = forward
        self._lock = threading.Lock()
        self._chunk = CHUNK_STEP
        # The last generation's history. An abandoned stream hands its own in from the garbage collector, with no lock.
        self._idle: deque[History] = deque(maxlen=1)

    def open_forward(self) -> Forward:
        """The forward pass, unless the model is closed."""
        if (forward := self._forward) is None:
            raise ArgumentError("the model is closed")
        return forward

    def close(self) -> None:
        """A pass in flight keeps what it needs, so this need not wait, and a signal handler may call it."""
        self._forward = None

    @contextmanager
    def history(self, prompt: Sequence[int]) -> Iterator[History]:
        """A sequence of one's own, which holds as much of the prompt as the last generation left in the cache."""
        with self._lock:
            history = self._idle.pop() if self._idle else History()
        history.truncate(_shared(history.tokens, prompt[:-1]))  # the last token is always read again, for its logits
        try:
            yield history
        finally:
            self._idle.append(history)

    def read(self, history: History, tokens: Sequence[int], wanted: int) -> Iterator[NDArray[np.float32]]:
        """Appends tokens to a history, and yields the logits of the last `wanted` of them, a pass at a time."""
        start = 0
        while start < len(tokens):
            chunk = tokens[start : start + self._chunk]
            start += len(chunk)
            rows = min(len(chunk), max(0, start - (len(tokens) - wanted)))
            with self._lock:
                began = time.perf_counter()
                logits = self.open_forward()([Part(history, chunk, rows)])
                if len(chunk) >= CHUNK_STEP:
                    fitting = int(len(chunk) * PASS_SECONDS / (time.perf_counter() - began))
                    self._chunk = min(max(fitting // CHUNK_STEP, 1) * CHUNK_STEP, MAX_TOKENS)
            if rows:
                yield logits

    def read_each(self, texts: Sequence[Sequence[int]], wanted: Callable[[int], int]) -> Iterator[NDArray[np.float32]]:
        """For each text in turn, the results of its last `wanted(length)` tokens. Short texts share a pass."""
        encoder = self.open_forward().encoder
        for group in _groups(texts, MAX_TOKENS):
            if len(group) == 1 and not encoder:
                yield np.concatenate(list(self.read(History(), group[0], wanted(len(group[0])))))
                continue
            parts = [Part(History(), text, wanted(len(text))) for text in group]
            with self._lock:
                rows = self.open_forward()(parts)
            yield from np.split(rows, np.cumsum([part.wanted for part in parts[:-1]], dtype=int))


def _groups(texts: Sequence[Sequence[int]], most: int) -> Iterator[list[Sequence[int]]]:
    """Runs of texts with at most `most` tokens in all. A longer text is alone."""
    group: list[Sequence[int]] = []
    tokens = 0
    for text in texts:
        if group and tokens + len(text) > most:
            yield group
            group, tokens = [], 0
        group.append(text)
        tokens += len(text)
    if group:
        yield group


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
