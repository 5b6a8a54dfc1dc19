"""From texts to vectors."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError
from ggjit.llm.states import States
from ggjit.models.checkpoint import ModelFile
from ggjit.models.pooling import Pooling
from ggjit.text import Tokenizer


class Embedder:
    def __init__(self, file: ModelFile, states: States, encoder: bool) -> None:
        self._metadata, self._states, self._encoder = file.metadata, states, encoder

    def embed(
        self,
        texts: Iterable[str | Iterable[int]],
        normalize: bool | None,
        pooling: str | None,
        tokenizer: Callable[[], Tokenizer],
        checked: Callable[[Iterable[int], str], list[int]],
    ) -> NDArray[np.float32]:
        pool = Pooling.read(self._metadata, self._encoder, pooling, normalize)
        if not isinstance(texts, Iterable) or isinstance(texts, bytes | bytearray | Mapping):
            raise ArgumentError(f"expected a text, or a list of texts or of lists of ids, not {type(texts).__name__}")
        lists = list[list[int]]()
        for number, text in enumerate(texts):
            lists.append(checked(tokenizer().encode(text) if isinstance(text, str) else text, f"text {number}"))
            if not lists[-1]:
                raise ArgumentError(f"text {number} has no tokens, and an embedding needs at least one")
        return self._states.pooled(lists, pool)
