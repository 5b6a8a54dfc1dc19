"""The decoder's logits over one window of audio. Its passes take turns with other threads'."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.engine import Engine
from ggjit.errors import FormatError
from ggjit.runtime.encoder_runner import Clip
from ggjit.runtime.executor import BatchEntry
from ggjit.runtime.kv_cache import SequenceState


class Window:
    """The audio is encoded at the first call, and once only. `check` is called before each pass, and may raise."""

    def __init__(self, engine: Engine, features: NDArray[np.float32], check: Callable[[], None] = lambda: None) -> None:
        self._engine, self._clip, self._text, self._check = engine, Clip(features), SequenceState(), check
        self._own = self._clip.sequence, self._text

    @contextmanager
    def held(self) -> Iterator[Self]:
        """Work that finds no memory meanwhile waits for this window's."""
        with self._engine.borrowing(*self._own):
            yield self

    def logits(self, tokens: Sequence[int], wanted: int = 1) -> NDArray[np.float32]:
        """(wanted, vocab): the scores after each of the last tokens. What continues the last call's is run alone."""
        first = len(tokens) - wanted
        while True:
            self._check()
            if (logits := self._engine.beside(lambda _: self._advance(tokens, first), self._own)) is not None:
                return logits

    def _advance(self, tokens: Sequence[int], first: int) -> NDArray[np.float32] | None:
        executor, text = self._engine.get_executor(), self._text
        assert executor.audio
        if executor.audio.advance(self._clip):
            return None
        if len(text.tokens) > first or text.tokens != tokens[: len(text.tokens)]:
            text.truncate(0)
        new = tokens[len(text.tokens) :]
        logits = executor.start([BatchEntry(text, new, len(tokens) - first, audio=self._clip.sequence)])().numpy()
        if math.isfinite(logits.sum()):
            return logits
        if not executor.narrow:
            raise FormatError(
                "the model's results are not finite, even with its cache in f32; "
                "its weights may be damaged, so download or convert it again"
            )
        executor.widen()
        return None
