"""The sources of draft tokens: the text so far, a smaller model, and a model's own next-token prediction layer."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.prefix_cache import CachedPrefix, PrefixCache, common_prefix_length
from ggjit.engine.request import Request
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, LocalExecutor
from ggjit.runtime.kv_cache import SequenceState

# A match of at least this many tokens goes on with about this probability, in SmolLM2's new texts.
MATCH_PRIORS = {1: 0.15, 2: 0.35, 3: 0.45, 4: 0.6, 6: 0.7, 8: 0.8, 12: 0.9, 24: 0.96}
_BY_LENGTH = [MATCH_PRIORS[max(size for size in MATCH_PRIORS if size <= length)] for length in range(1, 64)]
MIN_CONFIDENCE = 0.3  # a model's draft ends with the token that takes its probability below this
SURE, UNSURE = 0.75, 0.2  # the priors of its other tokens, and of that one

Draft = list[tuple[int, float]]  # tokens, each with a prior probability that it is accepted if those before it are


class Lookup:
    """Prompt lookup for one request: proposes what followed the latest of the longest matches of the text's ending."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which `str.rfind` searches with no index

    def propose(self, tokens: list[int], most: int) -> Draft:
        text = self._text = self._text + "".join([chr(each % sys.maxunicode) for each in tokens[len(self._text) :]])
        end, length = len(text) - 1, 0
        for size in MATCH_PRIORS:
            if (start := text.rfind(text[-size:], 0, end)) < 0:
                break
            end, length = start + size, size
        period = len(tokens) - end
        draft = ((tokens[end + at % period], _BY_LENGTH[length + at - 1]) for at in range(most if length else 0))
        return list(takewhile(lambda each: each[0] >= 0, draft))  # an image cannot be drafted


class ModelDrafter(ABC):
    """A network proposes its likeliest tokens, one pass for each, until its confidence falls below a threshold."""

    def __init__(self, executor: LocalExecutor, vocab: int) -> None:
        self._executor, self._vocab = executor, min(vocab, executor.vocab)  # they may be padded to different sizes

    def propose(self, most: Mapping[Request, int]) -> dict[Request, Draft]:
        drafts: dict[Request, Draft] = {request: [] for request in most}
        confidence = dict.fromkeys(most, 1.0)
        entries = {request: entry for request in most if (entry := self._catch_up(request, MAX_TOKENS // len(most)))}
        while entries:
            rows, end = self._executor.start(list(entries.values()))(), 0
            for number, (request, entry) in enumerate(list(entries.items())):
                row, end = rows[number], end + len(entry.tokens)
                token = int(row[: self._vocab].argmax())
                if not np.isfinite(row[token]):
                    if self._executor.narrow:
                        self._executor.widen()
                    return drafts
                if not drafts[request]:
                    entry.sequence.snapshot(passing=True)
                confidence[request] /= float(np.exp(row - row.max()).sum())
                sure = confidence[request] >= MIN_CONFIDENCE
                drafts[request].append((token, SURE if sure else UNSURE))
                hidden = None if rows.hidden is None else rows.hidden[end - 1 : end]
                entries[request] = BatchEntry(entry.sequence, [token], 1, hidden)
                if not sure or len(drafts[request]) == most[request]:
                    del entries[request]
        return drafts

    def read(self, request: Request, start: int, hidden: NDArray[np.float32]) -> None:  # noqa: B027
        """Takes the main model's final states for the request's tokens from `start` on."""

    @abstractmethod
    def forget(self, request: Request) -> None: ...

    @abstractmethod
    def _catch_up(self, request: Request, most: int) -> BatchEntry | None:
        """Drops the last draft, reads all but the request's last `most` tokens, and returns the entry for those."""


class DraftModel(ModelDrafter):
    """A small model with the same vocabulary."""

    def __init__(self, executor: LocalExecutor, vocab: int, budget: int) -> None:
        super().__init__(executor, vocab)
        self._prefix_cache, self._budget = PrefixCache(executor.cache, budget), budget
        self._sequences: dict[Request, tuple[SequenceState, int]] = {}  # each with its count of verified tokens

    def forget(self, request: Request) -> None:
        if entry := self._sequences.pop(request, None):
            self._prefix_cache.insert(CachedPrefix(entry[0].tokens, entry[0]))
            self._executor.cache.trim(self._budget, slack=2)

    def _catch_up(self, request: Request, most: int) -> BatchEntry:
        short, entry = self._executor.is_short(len(request.tokens)), self._sequences.get(request)
        sequence, known = (
            entry if entry and entry[0].short == short else (self._prefix_cache.match(request.tokens, (short, ())), 0)
        )
        sequence.truncate(
            min(known + common_prefix_length(sequence.tokens[known:], request.tokens[known:]), len(request.tokens) - 1)
        )
        self._sequences[request] = sequence, len(sequence.tokens)
        unread = [token if token < self._vocab else 0 for token in request.tokens[len(sequence.tokens) :]]
        earlier = unread[:-most]
        for start in range(0, len(earlier), MAX_TOKENS):
            self._executor([BatchEntry(sequence, earlier[start : start + MAX_TOKENS], 0)])
        return BatchEntry(sequence, unread[-most:], 1)


@dataclass
class _NextNState:
    unread: NDArray[np.float32]  # the main model's final states, at the positions just before `end`
    end: int
    sequence: SequenceState = field(default_factory=SequenceState)
    verified: int = 0  # the part of `sequence` that was made from the main model's states


class NextN(ModelDrafter):
    """The main model's multi-token prediction layer.

    It reads at most the latest MAX_TOKENS states at a time, which bounds what a long prompt costs. It never
    sees a prefix that was cached. Either gap can only make its drafts less likely.
    """

    def __init__(self, executor: LocalExecutor, vocab: int) -> None:
        super().__init__(executor, vocab)
        self._states: dict[Request, _NextNState] = {}

    def read(self, request: Request, start: int, hidden: NDArray[np.float32]) -> None:
        hidden = hidden[: len(request.tokens) - 1 - start]  # those whose next token is known
        state = self._states.setdefault(request, _NextNState(hidden[:0], start))
        state.sequence.adapters = request.adapters
        if len(new := hidden[max(state.end - start, 0) :]):  # a recurrent model reads some tokens twice
            earlier = state.unread if start <= state.end else hidden[:0]
            state.unread, state.end = np.concatenate([earlier, new])[-MAX_TOKENS:], start + len(hidden)

    def forget(self, request: Request) -> None:
        self._states.pop(request, None)
        self._executor.cache.trim(0, slack=2)

    def _catch_up(self, request: Request, most: int) -> BatchEntry | None:
        state = self._states.get(request)
        if state is None or not len(state.unread) or state.end != len(request.tokens) - 1:
            return None
        sequence, hidden, tokens = state.sequence, state.unread, request.tokens[-len(state.unread) :]
        sequence.truncate(state.verified)
        state.unread, state.verified = hidden[:0].copy(), len(sequence.tokens) + len(tokens)
        if len(tokens) > most:
            self._executor([BatchEntry(sequence, tokens[:-most], 0, hidden[:-most])])
        return BatchEntry(sequence, tokens[-most:], 1, hidden[-most:])
