"""Guesses at the next tokens, which one pass then checks together.

The model still samples every token itself, with the request's own random numbers, and a guess only lets the pass go on
to the next position. So guesses change the speed and never the answer.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from ggjit.engine.prefix_cache import CachedPrefix, PrefixCache, shared
from ggjit.engine.request import Request
from ggjit.errors import ArgumentError
from ggjit.runtime.executor import MAX_TOKENS, Executor, LocalExecutor, Part, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

MAX_DRAFT_TOKENS = 31  # a sliding window can go back by a page with no snapshot
MOST_RENAMED = 256  # tokens: models of one family name their spare control tokens differently
NGRAMS = (4, 2)  # lengths of the endings that are looked up, in this order
LEAST_ODDS = 0.3  # that a draft model gives a whole guess; a further token in a pass costs about this share of one


class Drafter(Protocol):
    def guess(self, most: Mapping[Request, int]) -> dict[Request, list[int]]:
        """For each job, up to that many tokens."""

    def forget(self, job: Request) -> None: ...


def load_drafter(
    source: str | os.PathLike[str], file: ModelFile, target: Executor, context: int | None, budget: int
) -> Drafter:
    if isinstance(source, str) and source == "lookup":
        return Lookup()
    draft = open_model(source, None)
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", []) for each in (file, draft))
    if (different := sum(a != b for a, b in zip(ours, theirs, strict=False))) > min(MOST_RENAMED, len(ours) // 10):
        raise ArgumentError(f"a draft model needs the main model's tokens, but {different:,} of them differ")
    network = load_network(draft, target.device, True, context)
    if network.whole:
        raise ArgumentError("a draft model must generate text, and this one is an encoder")
    return DraftModel(LocalExecutor(network, target.threads), target.vocab, budget // 4)


class Lookup:
    """Guesses that the text goes on as it did when it last ended in the same tokens."""

    def __init__(self) -> None:
        self._indices: dict[Request, tuple[int, dict[tuple[int, ...], int]]] = {}

    def guess(self, most: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {job: self._guess(job, count) for job, count in most.items()}

    def forget(self, job: Request) -> None:
        self._indices.pop(job, None)

    def _guess(self, job: Request, most: int) -> list[int]:
        tokens, (seen, follows) = job.tokens, self._indices.get(job, (0, {}))
        for size in NGRAMS:
            follows.update((tuple(tokens[at - size : at]), at) for at in range(max(seen, size), len(tokens)))
        self._indices[job] = len(tokens), follows
        at = next((at for size in NGRAMS if (at := follows.get(tuple(tokens[-size:])))), 0)
        # A match is trusted for about as far ahead as it reaches back.
        behind = shared(tokens[max(at - most - 1, 0) : at][::-1], tokens[-most - 1 :][::-1])
        return [tokens[at + ahead % (len(tokens) - at)] for ahead in range(behind - 1)]


class DraftModel:
    """Guesses what a smaller model with the same tokens would say."""

    def __init__(self, forward: LocalExecutor, vocab: int, budget: int) -> None:
        self._forward, self._vocab = forward, min(vocab, forward.vocab)  # they may be padded to different sizes
        self._prefixes = PrefixCache(forward.cache, budget)
        self._histories: dict[Request, tuple[SequenceState, int]] = {}  # and how much of each is known to be the job's

    def guess(self, most: Mapping[Request, int]) -> dict[Request, list[int]]:
        guesses: dict[Request, list[int]] = {job: [] for job in most}
        odds, unread = dict.fromkeys(most, 1.0), {job: self._catch_up(job, MAX_TOKENS // len(most)) for job in most}
        while unread:
            parts = [Part(self._histories[job][0], tokens, 1) for job, tokens in unread.items()]
            rows = self._forward(parts)
            if self._forward.narrow and np.isnan(rows[:, 0]).any():
                self._forward.widen()
                break
            for job, part, row in zip(list(unread), parts, rows, strict=True):
                if not guesses[job]:
                    part.history.snapshot(passing=True)
                token = int(row[: self._vocab].argmax())
                odds[job] /= float(np.exp(row - row[token]).sum())
                if odds[job] >= LEAST_ODDS:
                    guesses[job].append(token)
                unread[job] = [token]
                if not odds[job] >= LEAST_ODDS or len(guesses[job]) == most[job]:
                    del unread[job]
        return guesses

    def forget(self, job: Request) -> None:
        if entry := self._histories.pop(job, None):
            self._prefixes.keep(CachedPrefix(entry[0].tokens, entry[0]))

    def _catch_up(self, job: Request, most: int) -> list[int]:
        """Drops wrong guesses, reads all but the job's last `most` tokens, and returns those."""
        short, entry = self._forward.is_short(len(job.tokens)), self._histories.get(job)
        history, known = entry if entry and entry[0].short == short else (self._prefixes.start(job.tokens, short), 0)
        history.truncate(min(known + shared(history.tokens[known:], job.tokens[known:]), len(job.tokens) - 1))
        self._histories[job] = history, len(history.tokens)
        unread = [token if token < self._vocab else 0 for token in job.tokens[len(history.tokens) :]]
        earlier = unread[:-most]
        for start in range(0, len(earlier), MAX_TOKENS):
            self._forward([Part(history, earlier[start : start + MAX_TOKENS], 0)])
        return unread[-most:]
