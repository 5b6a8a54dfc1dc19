"""Tokenizes a query with each document for a reranker, as sentence-transformers' CrossEncoder does."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text import Tokenizer
from ggjit.text.tokenizers.pipeline import FIRST, SECOND
from ggjit.text.tokenizers.vocabulary import read_value
from ggjit.weights.embedding_input import EmbeddingInput, shared_ending
from ggjit.weights.mapping import Settings

# The prompt that Qwen3-Reranker was trained on. Its first checkpoints have it only on their model card.
QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

Pair = tuple[list[int], list[int]]  # ids, and their token types


@dataclass(frozen=True)
class PairInput:
    """A pair goes in the model's chat template, or in `template`, or else between the tokenizer's special tokens."""

    text: EmbeddingInput
    chat: bool  # the chat template takes messages whose roles are "query" and "document"
    template: str  # with {query} and {document}, as in llama.cpp

    @staticmethod
    def read(metadata: Mapping[str, Any], settings: Settings) -> PairInput:
        """A sentence-transformers folder says whether it uses its chat template. For others, the template shows it."""
        source = read_value(metadata, "tokenizer.chat_template", str, "")
        takes_pairs = all(re.search(f"[\"']{role}[\"']", source) for role in ("query", "document"))
        is_qwen3 = metadata["general.architecture"] == "qwen3" and settings.get("embed.chat") is None
        template = read_value(metadata, "tokenizer.chat_template.rerank", str, QWEN3_TEMPLATE if is_qwen3 else "")
        return PairInput(EmbeddingInput.read(settings), settings.flag("embed.chat", takes_pairs), template)

    def encoder(self, tokenizer: Tokenizer, context: int, prompt: str, query: str) -> Callable[[str], Pair]:
        """The function from a document to its pair with `query`. Control tokens' names in the two stay text."""
        length, cased = self.text.length(context), self.text.cased
        if not (self.chat or self.template):
            first = tokenizer.encode(cased(prompt + query), add_special=False)
            return lambda text: self._joined(tokenizer, first, tokenizer.encode(cased(text), add_special=False), length)

        def encode(query: str, document: str) -> list[int]:
            return self._templated(tokenizer, cased(prompt), cased(query), cased(document))

        ending = shared_ending(encode("0", "0"), encode("1 2 3 4", "1 2 3 4"))

        def pair(document: str) -> Pair:
            ids = encode(query, document)
            ids = self.text.cut(ids, length, [], ending) if len(ids) > length else ids
            return ids, [0] * len(ids)

        return pair

    def _templated(self, tokenizer: Tokenizer, prompt: str, query: str, document: str) -> list[int]:
        texts = ({"system": prompt} if prompt else {}) | {"query": query, "document": document}
        if self.chat:
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            return tokenizer.encode_chat(messages, self.text.generation_prompt)
        template = re.sub("(?<=<Instruct>: ).*", "{system}", self.template) if prompt else self.template
        if prompt and "{system}" not in template:
            raise ArgumentError("this model's rerank template has no place for a prompt")
        return tokenizer.encode_template(template, texts)

    def _joined(self, tokenizer: Tokenizer, first: list[int], second: list[int], length: int) -> Pair:
        """If the two do not fit, the longer is cut, and both once they are equally long."""
        if (room := length - len(tokenizer.pair) + 2) < 2:
            raise ArgumentError(f"{length} tokens leave no room for a pair beside the {length - room} that frame it")
        share = room // 2 + (room % 2 and len(first) > len(second))
        most = min(len(first), max(share, room - len(second)))
        texts = {FIRST: self._cut(first, most), SECOND: self._cut(second, room - most)}
        typed = [(token, kind) for part, kind in tokenizer.pair for token in texts.get(part, [part])]
        return [token for token, _ in typed], [kind for _, kind in typed]

    def _cut(self, ids: list[int], most: int) -> list[int]:
        return ids[max(len(ids) - most, 0) :] if self.text.cuts_start else ids[:most]
