"""`Model.rerank`: scores each document against a query, with a classifier's head or with the logits of yes and no."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.engine import Engine
from ggjit.engine.hidden_states import HiddenStates
from ggjit.engine.input_processor import InputProcessor
from ggjit.engine.prefill import Prefiller
from ggjit.errors import ArgumentError, UnsupportedError
from ggjit.runtime.model_loader import model_settings, require_output
from ggjit.weights.pair_input import PairInput
from ggjit.weights.pooling import ANSWER_KEYS, Pooling


class Reranker:
    def __init__(
        self,
        metadata: Mapping[str, object],
        pooling: Pooling,
        inputs: InputProcessor,
        engine: Engine,
        states: HiddenStates,
    ) -> None:
        self._metadata, self._pooling, self._inputs = metadata, pooling, inputs
        self._logits, self._states = Prefiller(engine), states

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        prompt: str | None,
        prompt_name: str | None,
        adapters: tuple[float, ...],
    ) -> NDArray[np.float32]:
        reader, head = PairInput.read(self._metadata, model_settings(self._metadata)), self._pooling
        answers = [] if head.ranks and head.modes else self._answer_tokens(reader)
        if not isinstance(query, str):
            raise ArgumentError(f"the query must be a str, not {type(query).__name__}")
        if isinstance(documents, str | bytes | bytearray | Mapping) or not isinstance(documents, Iterable):
            raise ArgumentError(f"expected a list of documents, not {type(documents).__name__}")
        inputs, texts, types = self._inputs, [], []
        encode = reader.encoder(inputs.tokenizer, inputs.context, reader.text.prompt(prompt, prompt_name), query)
        for number, document in enumerate(documents):
            if not isinstance(document, str):
                raise ArgumentError(f"document {number} must be a str, not {type(document).__name__}")
            ids, kinds = encode(document)
            if not ids:
                raise ArgumentError(f"the query and document {number} have no tokens, and a score needs at least one")
            texts.append(inputs.check_ids(ids, f"document {number}"))
            types.append(kinds)
        if answers:
            rows = (logits[0, answers] for logits in self._logits.each(texts, lambda _: 1, adapters=adapters))
            return np.array([row[0] - row[1:].sum() for row in rows], np.float32)
        finals = self._states.final(texts, head.rows, types, adapters)
        return np.array([head(states)[0] for states in finals], np.float32)

    def _answer_tokens(self, reader: PairInput) -> list[int]:
        """The token whose logit is the score, and any whose logit is taken from that.

        Nothing in its files tells the first Qwen3-Reranker from any other Qwen 3, so they all get its prompt.
        """
        settings, executor = model_settings(self._metadata), self._logits.executor
        embeds = executor.encoder or self._pooling.modes or self._pooling.modules
        if embeds or not (self._pooling.ranks or reader.chat or reader.template):
            own = "gives embeddings (Model.embed)" if embeds else "generates text"
            raise UnsupportedError(f"this model is no reranker: it {own}; load a cross-encoder or Qwen3-Reranker")
        require_output(self._metadata)
        if self._pooling.ranks:
            keys = [key for key in ANSWER_KEYS if settings.get(key) is not None]
            return [settings.count(key, least=0, most=executor.vocab - 1) for key in keys]
        yes, no = map(partial(self._inputs.tokenizer.encode, add_special=False), ("yes", "no"))
        if len(yes) != 1 or len(no) != 1:
            raise UnsupportedError('this model is no reranker: its vocabulary lacks a token for "yes" or for "no"')
        return yes + no
