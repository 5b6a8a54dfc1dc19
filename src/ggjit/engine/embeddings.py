"""`Model.embed`: tokenizes texts, runs them, and pools their final hidden states into vectors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.hidden_states import HiddenStates
from ggjit.engine.input_processor import InputProcessor
from ggjit.errors import ArgumentError
from ggjit.runtime.model_loader import find_tensor, model_settings
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.embedding_input import EmbeddingInput
from ggjit.weights.pooling import Pooling


class Embedder:
    def __init__(self, file: ModelFile, inputs: InputProcessor, states: HiddenStates, encoder: bool) -> None:
        settings = model_settings(file.metadata)
        self.pooling = Pooling.load(settings, file.tensors, partial(find_tensor, file.tensors))
        self._input = replace(EmbeddingInput.read(settings), encoder=encoder)
        self._inputs, self._states, self._encoder = inputs, states, encoder

    def embed(
        self,
        texts: Iterable[str | Iterable[int]],
        normalize: bool | None,
        pooling: str | None,
        truncate: bool,
        prompt: str | None,
        prompt_name: str | None,
        adapters: tuple[float, ...],
    ) -> NDArray[np.float32]:
        pool, prefix = self.pooling.chosen(self._encoder, pooling, normalize), self._input.prompt(prompt, prompt_name)
        if not isinstance(texts, Iterable) or isinstance(texts, bytes | bytearray | Mapping):
            raise ArgumentError(f"expected a text, or a list of texts or of lists of ids, not {type(texts).__name__}")
        inputs = self._inputs
        length, lists, skipped = self._input.length(inputs.context), [], []
        for number, text in enumerate(texts):
            is_text = isinstance(text, str)
            if not is_text and (prompt or prompt_name):
                raise ArgumentError(f"text {number} is given as ids, which are taken as they are and get no prompt")
            ids = self._input.encode(inputs.tokenizer, prefix, text) if isinstance(text, str) else text
            if truncate and isinstance(ids, Iterable) and not isinstance(ids, bytes | bytearray):
                if len(ids := list(ids)) > length:
                    frame = self._input.frame(inputs.tokenizer, prefix) if inputs.has_tokenizer else ([], [])
                    ids = self._input.cut(ids, length, *frame)
            elif is_text:
                self._input.check_length(len(list(ids)), inputs.context, f"text {number}")
            lists.append(inputs.check_ids(ids, f"text {number}"))
            skipped.append(self._input.unpooled(inputs.tokenizer, prefix) if is_text else 0)
            if len(lists[-1]) <= skipped[-1]:
                raise ArgumentError(f"text {number} has no tokens, and an embedding needs at least one")
        vectors = np.empty((len(lists), pool.size), np.float32)
        for number, states in enumerate(self._states.final(lists, pool.rows, adapters=adapters)):
            vectors[number] = pool(states, skipped[number])
        return vectors
