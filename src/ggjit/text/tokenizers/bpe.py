"""Byte-pair encoding, over characters or, in byte-level models, over bytes."""

import re
from collections.abc import Callable, Iterable, Mapping
from heapq import heapify, heappop, heappush
from typing import Any

from ggjit.text.tokenizers.special_tokens import any_of
from ggjit.text.tokenizers.steps import Json, setting
from ggjit.text.tokenizers.vocabulary import PREFIX, SPACE_MARK, Vocabulary, read_list
from ggjit.text.tokenizers.word_model import WordModel

# A space separates the two halves of a merge, so a space within a half is written as this Unicode noncharacter.
SPACE_IN_MERGE = "\ufdd0"
_UNKNOWN = "\ud800unknown"  # a symbol that no merge has


class BPE(WordModel):
    """Beside the fields of tokenizer.json, `model` may have these, for GGUF and SentencePiece files:

    - `ranks`: any two symbols that make a token merge, in the order of the tokens' "scores" or "ids".
    - `merges_first`: unknown characters are replaced after merging, as in llama.cpp, and not before.
    - `whole_line_breaks`: `ignore_merges` for runs of line breaks.
    """

    def __init__(self, model: Json, metadata: Mapping[str, Any], vocabulary: Vocabulary, byte_level: bool) -> None:
        super().__init__(model, vocabulary, byte_level)
        self._prefix = setting(model, "continuing_subword_prefix", "")
        self._suffix = setting(model, "end_of_word_suffix", "")
        self._fuse_unk = setting(model, "fuse_unk", False)
        self._ignore_merges = setting(model, "ignore_merges", False)
        self._merges_first = setting(model, "merges_first", False)
        self._whole_line_breaks = setting(model, "whole_line_breaks", False)
        has_unknown = model.get("unk_token") is not None or (self._merges_first and not byte_level)
        self._unknown = self._unknown if has_unknown else None
        self._separator = "" if "ranks" in model else " "
        self._ranks = _ranks(model.get("ranks"), metadata, vocabulary, self._merges_first)
        self._boundary = None
        spells_all = self._byte_fallback or self._unknown is not None
        if SPACE_MARK in self._ids and spells_all and not (self._prefix or self._suffix or self._ignore_merges):
            # SentencePiece merges over the whole text. If no token has some character before a space, no merge
            # joins the two, so splitting there changes nothing and lets words be cached.
            binding = {*re.findall(f"([^\0])(?={SPACE_MARK})", "\0".join(self._ids)), "\0", "\n"}
            self._boundary = None if byte_level else re.compile(f"(?={SPACE_MARK})(?<!{any_of(binding)})")

    def encode(self, words: Iterable[str]) -> list[int]:
        if self._boundary:
            words = [part for word in words for part in self._boundary.split(word) if part]
        return super().encode(words)

    def _encode_word(self, word: str) -> list[int]:
        ids = self._ids
        if word in ids and (self._ignore_merges or (self._whole_line_breaks and not word.strip("\n"))):
            return [ids[word]]
        symbols = list(word)
        if self._prefix or self._suffix:
            symbols[1:] = [self._prefix + char for char in word[1:]]
            symbols[-1] += self._suffix
        if not self._merges_first and not all(map(ids.__contains__, symbols)):
            symbols = self._replace_unknown(symbols)
        spaced = self._separator and " " in word
        if spaced:
            symbols = [symbol.replace(" ", SPACE_IN_MERGE) for symbol in symbols]
        symbols = merge(symbols, self._ranks.get, self._separator, len(self._prefix))
        if spaced:
            symbols = [symbol.replace(SPACE_IN_MERGE, " ") for symbol in symbols]
        if not all(map(ids.__contains__, symbols)):
            # Merges may also have made the text of a control token, which is taken apart again.
            symbols = self._replace_unknown([it for symbol in symbols for it in self._parts(symbol)])
        return [self._unknown if symbol is _UNKNOWN else ids[symbol] for symbol in symbols]  # type: ignore[misc]

    def _parts(self, symbol: str) -> list[str]:
        return [symbol] if symbol is _UNKNOWN or symbol in self._ids else list(symbol)

    def _replace_unknown(self, symbols: list[str]) -> list[str]:
        """`symbols`, with each that is no token turned into its bytes or the unknown token."""
        found: list[str] = []
        for symbol in symbols:
            if symbol is _UNKNOWN or symbol in self._ids:
                found.append(symbol)
            elif names := self._byte_tokens(symbol):
                found += names
            elif self._unknown is not None or (self._byte_fallback and self._merges_first):
                self._unknown_id(symbol)  # raises if there is none
                found += [] if self._fuse_unk and found and found[-1] is _UNKNOWN else [_UNKNOWN]
            # Otherwise it is left out. SmolLM2's vocabulary lacks a few control bytes, and it was trained so.
        return found


def merge(start: Iterable[str], rank_of: Callable[[str], float | None], separator: str, prefix: int = 0) -> list[str]:
    """Join neighbours, the lowest rank first and the leftmost among equals, until no pair has a rank.

    A pair's rank is `rank_of(left + separator + right)`. On joining, the right one loses its first `prefix` characters.
    The time is O(n log n) in the number of symbols.
    """
    symbols = list(start)
    size = len(symbols)
    previous, following = list(range(-1, size)), list(range(1, size + 2))
    queue = [
        (rank, left, left + 2)
        for left in range(size - 1)
        if (rank := rank_of(symbols[left] + separator + symbols[left + 1])) is not None
    ]
    heapify(queue)
    while queue:
        _, left, end = heappop(queue)
        right = following[left]
        if following[right] != end or not symbols[left]:
            continue  # one of the pair has merged with something else since it was queued
        symbols[left] = joined = symbols[left] + symbols[right][prefix:]
        symbols[right] = ""
        previous[end], following[left] = left, end
        if left and (rank := rank_of(symbols[previous[left]] + separator + joined)) is not None:
            heappush(queue, (rank, previous[left], end))
        if end < size and (rank := rank_of(joined + separator + symbols[end])) is not None:
            heappush(queue, (rank, left, following[end]))
    return [symbol for symbol in symbols if symbol]


def _ranks(
    source: object, metadata: Mapping[str, Any], vocabulary: Vocabulary, first_wins: bool
) -> Mapping[str, float]:
    if source == "ids":
        return vocabulary.ordinary
    if source == "scores":
        scores = [0.0] * len(vocabulary.tokens)
        if PREFIX + "scores" in metadata:
            scores = read_list(metadata, PREFIX + "scores", float, int, length=len(scores))
        return {text: -scores[token] for text, token in vocabulary.ordinary.items()}
    merges = read_list(metadata, PREFIX + "merges", str)
    # Of two equal merges, llama.cpp keeps the first and `tokenizers` the last.
    if first_wins:
        return dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
    return dict(zip(merges, range(len(merges)), strict=True))
