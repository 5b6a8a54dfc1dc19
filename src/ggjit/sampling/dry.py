"""The DRY penalty ("don't repeat yourself"), on each token that would extend a repetition of earlier tokens."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggjit.sampling.filters import Logits
from ggjit.sampling.options import Sampling
from ggjit.text import Tokenizer

BREAKER_LENGTH, BREAKER_TOKENS = 40, 20  # llama.cpp cuts a breaker to these characters, and then to these tokens
LARGEST = 1e30  # a penalty that is as good as a ban, and that leaves a logit finite


class Dry:
    """For one request. `ids` is always the prompt and the answer so far.

    It keeps, for each distance, how many of the latest tokens equal those that far before them. A new token then costs
    one vectorized comparison with the window, where llama.cpp searches the window anew.
    """

    def __init__(self, sampling: Sampling, prompt: Sequence[int], tokenizer: Tokenizer | None) -> None:
        self._multiplier, self._base = float(sampling.dry_multiplier), float(sampling.dry_base)
        self._allowed = int(sampling.dry_allowed_length)
        self._window = int(sampling.dry_penalty_last_n) if sampling.dry_penalty_last_n > 0 else 1 << 62
        self._lengths = np.array(_self_matches(prompt[-self._window :][::-1]), np.int32)  # by distance
        self._distances = np.flatnonzero(self._lengths)
        texts = [text[:BREAKER_LENGTH] for text in sampling.dry_sequence_breakers if text]
        self._breakers = _Breakers(texts, tokenizer) if tokenizer and texts else None
        self._break = self._breakers and self._breakers.latest(prompt, self._window)

    def add(self, ids: NDArray[np.int32]) -> None:
        """`ids` has one more token than before."""
        recent = ids[-self._window :]
        if self._lengths.size < recent.size:
            self._lengths = np.pad(self._lengths, (0, recent.size + 64))
        distances = recent.size - 1 - np.flatnonzero(recent[:-1] == recent[-1])
        lengths = self._lengths[distances] + 1
        self._lengths[self._distances] = 0
        self._lengths[distances], self._distances = lengths, distances
        if self._breakers:
            self._break = self._breakers.latest(ids, self._breakers.most_tokens) or self._break

    def apply(self, ids: NDArray[np.int32], row: Logits) -> None:
        window = longest = min(ids.size, self._window)
        if self._break and self._break[0] >= ids.size - window:
            longest = ids.size - self._break[1]
        distances = self._distances if self._allowed else np.arange(1, window)
        lengths = np.minimum(self._lengths[distances], window - distances).clip(max=longest)
        repeated = lengths >= self._allowed
        if not repeated.any():
            return
        worst = np.full(row.size, -1, np.int32)  # for each token, the longest repetition that it would extend
        np.maximum.at(worst, ids[ids.size - distances[repeated]], (lengths[repeated] - self._allowed).astype(np.int32))
        tokens = np.flatnonzero(worst >= 0).tolist()
        if self._breakers:
            tokens = [token for token in tokens if () not in self._breakers.tails(token)]
        with np.errstate(over="ignore"):
            row[tokens] -= np.minimum(self._multiplier * self._base ** worst[tokens], LARGEST)


def _self_matches(tokens: Sequence[int]) -> list[int]:
    """The Z-function: for each place after the first, how many tokens from there equal those from the start."""
    size, start, end = len(tokens), 0, 0  # `start` to `end` is the match that reaches furthest
    lengths = [0] * size
    for place in range(1, size):
        if tokens[place] == tokens[0]:
            length = min(lengths[place - start], end - place) if place < end else 0
            while place + length < size and tokens[length] == tokens[place + length]:
                length += 1
            lengths[place] = length
            if place + length > end:
                start, end = place, place + length
    return lengths


class _Breakers:
    """Texts that a repetition cannot cross. One may lie within a token, or begin in a token and go on in the next."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer) -> None:
        rests: dict[bytes, set[tuple[int, ...]]] = {}  # the tokens that complete each beginning of a text
        for text in texts:
            for cut in range(1, len(text) + 1):
                rest = tuple(tokenizer.encode(text[cut:], add_special=False)[:BREAKER_TOKENS])
                rests.setdefault(text[:cut].encode(), set()).add(rest)
        whole = re.compile(b"|".join(re.escape(text.encode()) for text in texts))
        longest = max(map(len, rests))
        self.most_tokens = 1 + max(len(rest) for each in rests.values() for rest in each)

        @cache
        def tails(token: int) -> set[tuple[int, ...]]:
            """The tokens that would make a breaker of this one by following it. () if it holds a breaker itself."""
            piece = tokenizer.piece(token) if token < len(tokenizer) else b""
            piece = piece.removeprefix(b" " * tokenizer.drops_first_space)
            begun = {rest for size in range(min(len(piece), longest)) for rest in rests.get(piece[-size - 1 :], ())}
            return begun | {()} if whole.search(piece) else begun

        self.tails = tails

    def latest(self, ids: Sequence[int] | NDArray[np.int32], within: int) -> tuple[int, int] | None:
        """The start and the end of the last breaker that begins `within` the latest tokens."""
        for start in range(len(ids) - 1, max(len(ids) - within, 0) - 1, -1):
            tails = self.tails(int(ids[start]))
            if found := [len(tail) for tail in tails if tuple(ids[start + 1 : start + 1 + len(tail)]) == tail]:
                return start, start + 1 + max(found)
        return None
