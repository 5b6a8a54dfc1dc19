"""Speculative decoding: a drafter proposes the next tokens, and the model checks them all in one batch.

The model still samples every token itself, with the request's own random numbers. A draft token that matches only lets
sampling go on to the next row of logits, so drafts change the speed and never the answer.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from ggjit.engine.prefix_cache import CachedPrefix, PrefixCache, common_prefix_length
from ggjit.engine.request import Request
from ggjit.errors import ArgumentError
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, Executor, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

MAX_DRAFT_TOKENS = 31  # a sliding window can go back by a page with no snapshot
MAX_RENAMED = 256  # tokens: models of one family name their spare control tokens differently
NGRAMS = (4, 2)  # lengths of the endings that are looked up, in this order
MIN_CONFIDENCE = 0.3  # probability of a whole draft; an extra token in a batch costs about this part of a step


class Drafter(Protocol):
    def propose(self, most: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Returns up to `most[request]` draft tokens for each request."""

    def forget(self, request: Request) -> None: ...


def load_drafter(
    source: str | os.PathLike[str], file: ModelFile, target: Executor, context: int | None, budget: int
) -> Drafter:
    if isinstance(source, str) and source == "lookup":
        return NgramDrafter()
    draft = open_model(source, None)
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", []) for each in (file, draft))
    if (different := sum(a != b for a, b in zip(ours, theirs, strict=False))) > min(MAX_RENAMED, len(ours) // 10):
        raise ArgumentError(f"a draft model needs the main model's tokens, but {different:,} of them differ")
    network = load_network(draft, target.device, True, context)
    if network.encoder_context:
        raise ArgumentError("a draft model must generate text, and this one is an encoder")
    return DraftModel(LocalExecutor(network, target.threads), target.vocab, budget // 4)


class NgramDrafter:
    """Prompt lookup: proposes the tokens that followed the last time that the text ended in the same n-gram."""

    def __init__(self) -> None:
        self._indices: dict[Request, tuple[int, dict[tuple[int, ...], int]]] = {}

    def propose(self, most: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {request: self._propose(request, count) for request, count in most.items()}

    def forget(self, request: Request) -> None:
        self._indices.pop(request, None)

    def _propose(self, request: Request, most: int) -> list[int]:
        tokens, (seen, follows) = request.tokens, self._indices.get(request, (0, {}))
        for size in NGRAMS:
            follows.update((tuple(tokens[at - size : at]), at) for at in range(max(seen, size), len(tokens)))
        self._indices[request] = len(tokens), follows
        at = next((at for size in NGRAMS if (at := follows.get(tuple(tokens[-size:])))), 0)
        # A match is trusted for about as far ahead as it reaches back.
        behind = common_prefix_length(tokens[max(at - most - 1, 0) : at][::-1], tokens[-most - 1 :][::-1])
        return [tokens[at + ahead % (len(tokens) - at)] for ahead in range(behind - 1)]


class DraftModel:
    """A small model with the same vocabulary proposes tokens until its confidence falls below a threshold."""

    def __init__(self, executor: LocalExecutor, vocab: int, budget: int) -> None:
        self._executor, self._vocab = executor, min(vocab, executor.vocab)  # they may be padded to different sizes
        self._prefix_cache = PrefixCache(executor.cache, budget)
        self._sequences: dict[Request, tuple[SequenceState, int]] = {}  # each with its count of verified tokens

    def propose(self, most: Mapping[Request, int]) -> dict[Request, list[int]]:
        drafts: dict[Request, list[int]] = {request: [] for request in most}
        confidence = dict.fromkeys(most, 1.0)
        unread = {request: self._catch_up(request, MAX_TOKENS // len(most)) for request in most}
        while unread:
            parts = [BatchEntry(self._sequences[request][0], tokens, 1) for request, tokens in unread.items()]
            rows = self._executor(parts)
            if self._executor.narrow and np.isnan(rows[:, 0]).any():
                self._executor.widen()
                break
            for request, part, row in zip(list(unread), parts, rows, strict=True):
                if not drafts[request]:
                    part.sequence.snapshot(passing=True)
                token = int(row[: self._vocab].argmax())
                confidence[request] /= float(np.exp(row - row[token]).sum())
                if confidence[request] >= MIN_CONFIDENCE:
                    drafts[request].append(token)
                unread[request] = [token]
                if not confidence[request] >= MIN_CONFIDENCE or len(drafts[request]) == most[request]:
                    del unread[request]
        return drafts

    def forget(self, request: Request) -> None:
        if entry := self._sequences.pop(request, None):
            self._prefix_cache.insert(CachedPrefix(entry[0].tokens, entry[0]))

    def _catch_up(self, request: Request, most: int) -> list[int]:
        """Drops rejected drafts, prefills all but the request's last `most` tokens, and returns those."""
        short, entry = self._executor.is_short(len(request.tokens)), self._sequences.get(request)
        sequence, known = (
            entry if entry and entry[0].short == short else (self._prefix_cache.match(request.tokens, short), 0)
        )
        sequence.truncate(
            min(known + common_prefix_length(sequence.tokens[known:], request.tokens[known:]), len(request.tokens) - 1)
        )
        self._sequences[request] = sequence, len(sequence.tokens)
        unread = [token if token < self._vocab else 0 for token in request.tokens[len(sequence.tokens) :]]
        earlier = unread[:-most]
        for start in range(0, len(earlier), MAX_TOKENS):
            self._executor([BatchEntry(sequence, earlier[start : start + MAX_TOKENS], 0)])
        return unread[-most:]
