"""Checks a caller's prompt and options, and makes a `Request` of them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from ggjit.engine.chat import Chat
from ggjit.engine.infill import Infill
from ggjit.engine.outputs import Detokenizer
from ggjit.engine.request import Request
from ggjit.engine.stop_strings import StopFilter
from ggjit.errors import ArgumentError, ContextError, RangeError, check_number
from ggjit.ops.core.creation import plain_array
from ggjit.sampling.defaults import ModelDefaults
from ggjit.sampling.sampler import Sampler
from ggjit.text import Tokenizer

Prompt = str | Iterable[int]


class InputProcessor:
    def __init__(self, metadata: Mapping[str, Any], vocab_size: int, context: int) -> None:
        self._metadata, self._vocab_size, self.context = metadata, vocab_size, context
        self.has_tokenizer = metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def _defaults(self) -> ModelDefaults:
        return ModelDefaults(self._metadata, self._vocab_size)

    def check_ids(self, ids: Iterable[int], subject: str = "the prompt") -> list[int]:
        if isinstance(ids, str | bytes | bytearray):  # bytes would pass for ids
            raise ArgumentError(f"expected token ids, not {type(ids).__name__}; Tokenizer.encode makes them from a str")
        if isinstance(ids, memoryview) or hasattr(ids, "__dlpack__"):
            ids = plain_array(ids)
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise ArgumentError(f"token ids must be a flat list of integers, not {ids!r:.60}") from None
        if (bad := next((token for token in tokens if not 0 <= token < self._vocab_size), None)) is not None:
            raise RangeError(f"token id {bad} is out of range for a vocabulary of {self._vocab_size}")
        return check_ids_fit(tokens, self.context, subject)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.check_ids(self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)

    def request(
        self,
        prompt: Prompt | Chat | Infill,
        max_tokens: int | None,
        stop: str | Iterable[str] | None,
        ignore_eos: bool,
        **options: Any,
    ) -> Request:
        """`options` are fields of `Sampling`."""
        sampling, stops = self._defaults.sampling(**options), StopFilter(self._defaults.stop(stop))
        chat = prompt if isinstance(prompt, Chat) else None
        if chat and chat.spans:
            ids = check_ids_fit(list(chat.ids), self.context, "the prompt")
            text = self.check_ids(token for token in ids if token >= 0)
        else:
            ids = text = self.encode(prompt.ids if isinstance(prompt, Chat | Infill) else prompt)
        if not ids:
            raise ArgumentError("the prompt is empty, and a model needs at least one token to continue")
        limit = self.context - len(ids) + 1  # the last new token is never run, so it takes no place in the cache
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 0, whole=True)
            limit = min(limit, int(max_tokens))
        tokenizer = self.tokenizer if self.has_tokenizer else None  # a model with none can still continue ids
        ends = frozenset[int]()
        if tokenizer and not ignore_eos:
            ends = prompt.ends if isinstance(prompt, Infill) else tokenizer.stop_tokens
        continuation, parser, guide = not chat or bool(chat.form.prefill), None, None
        if chat:
            sampling, parser = chat.sampling_and_parser(sampling, self.tokenizer, limit)
            guide = chat.guide(sampling, parser, self.tokenizer, ends)
        banned = self._defaults.banned_first
        sampler = Sampler(sampling, tuple(text), self._vocab_size, tokenizer, ends, continuation, banned, guide)
        writer = Detokenizer(tokenizer, ends, stops, continuation, parser)
        return Request(
            ids, limit, sampler, writer, (chat and chat.snapshot_points) or [len(ids)], chat.spans if chat else ()
        )


def check_ids_fit(ids: list[int], context: int, subject: str) -> list[int]:
    if len(ids) > context:
        raise ContextError(f"{subject} has {len(ids)} tokens, but the context holds {context}")
    return ids
