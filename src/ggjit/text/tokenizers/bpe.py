"""Byte-pair encoding, over characters or over bytes that are spelt as characters."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.tokenizers.merging import encode_words, merge
from ggjit.text.tokenizers.specials import any_of
from ggjit.text.tokenizers.steps import Json, setting
from ggjit.text.tokenizers.vocabulary import PREFIX, SPACE_MARK, Vocabulary, read_list, spell_bytes

# A space parts the two halves of a merge, so one within a half is written as this, which is no character of Unicode's.
SPACE_IN_MERGE = "\ufdd0"
_UNKNOWN = "\ud800unknown"  # a symbol that no merge has


class BPE:
    """`model` has the fields of tokenizer.json's, and these for other sources:

    - `ranks`: any two symbols that make a token merge, in the order of the tokens' "scores" or "ids".
    - `merges_first`: what the vocabulary lacks is dealt with after merging, as in llama.cpp, and not before.
    - `whole_line_breaks`: `ignore_merges` for runs of line breaks.
    """

    def __init__(self, model: Json, metadata: Mapping[str, Any], vocabulary: Vocabulary, as_bytes: bool) -> None:
        self._ids, self._as_bytes = vocabulary.ordinary, as_bytes
        self._prefix = setting(model, "continuing_subword_prefix", "")
        self._suffix = setting(model, "end_of_word_suffix", "")
        self._byte_fallback, self._fuse_unk = setting(model, "byte_fallback", False), setting(model, "fuse_unk", False)
        self._ignore_merges = setting(model, "ignore_merges", False)
        self._merges_first = setting(model, "merges_first", False)
        self._whole_line_breaks = setting(model, "whole_line_breaks", False)
        has_unknown = model.get("unk_token") is not None or (self._merges_first and not as_bytes)
        self._unknown = vocabulary.roles.get("unknown") if has_unknown else None
        self._joint = "" if "ranks" in model else " "
        self._ranks = _ranks(model.get("ranks"), metadata, vocabulary, self._merges_first)
        self._cache: dict[str, list[int]] = {}
        self._boundary = None
        spells_all = self._byte_fallback or self._unknown is not None
        if SPACE_MARK in self._ids and spells_all and not (self._prefix or self._suffix or self._ignore_merges):
            # SentencePiece merges over the whole text. But no merge crosses into a space from a character that
            # precedes one in no token, so cutting there changes nothing and lets words be cached.
            binding = {*re.findall(f"([^\0])(?={SPACE_MARK})", "\0".join(self._ids)), "\0", "\n"}
            self._boundary = None if as_bytes else re.compile(f"(?={SPACE_MARK})(?<!{any_of(binding)})")

    def encode(self, words: Iterable[str]) -> list[int]:
        if self._boundary:
            words = [part for word in words for part in self._boundary.split(word) if part]
        return encode_words(words, self._encode_word, self._cache)

    def _encode_word(self, word: str) -> list[int]:
        ids = self._ids
        word = spell_bytes(word) if self._as_bytes else word
        if word in ids and (self._ignore_merges or (self._whole_line_breaks and not word.strip("\n"))):
            return [ids[word]]
        symbols = list(word)
        if self._prefix or self._suffix:
            symbols[1:] = [self._prefix + char for char in word[1:]]
            symbols[-1] += self._suffix
        if not self._merges_first and not all(map(ids.__contains__, symbols)):
            symbols = self._known(symbols)
        spaced = self._joint and " " in word
        if spaced:
            symbols = [symbol.replace(" ", SPACE_IN_MERGE) for symbol in symbols]
        symbols = merge(symbols, self._ranks.get, self._joint, len(self._prefix))
        if spaced:
            symbols = [symbol.replace(SPACE_IN_MERGE, " ") for symbol in symbols]
        if not all(map(ids.__contains__, symbols)):
            # Merges may also have made the text of a control token, which is taken apart again.
            symbols = self._known([it for symbol in symbols for it in self._parts(symbol)])
        return [self._unknown if symbol is _UNKNOWN else ids[symbol] for symbol in symbols]  # type: ignore[misc]

    def _parts(self, symbol: str) -> list[str]:
        return [symbol] if symbol is _UNKNOWN or symbol in self._ids else list(symbol)

    def _known(self, symbols: list[str]) -> list[str]:
        """`symbols`, with each that is no token turned into its bytes or the unknown token."""
        found: list[str] = []
        for symbol in symbols:
            if symbol is _UNKNOWN or symbol in self._ids:
                found.append(symbol)
                continue
            names = [f"<0x{byte:02X}>" for byte in symbol.encode("utf-8", "surrogateescape")]
            if self._byte_fallback and all(name in self._ids for name in names):
                found += names
            elif self._unknown is not None:
                found += [] if self._fuse_unk and found and found[-1] is _UNKNOWN else [_UNKNOWN]
            elif self._byte_fallback and self._merges_first:
                raise ArgumentError(f"the vocabulary cannot spell {symbol!r}, and has no token for unknown text")
            # Otherwise it is left out. SmolLM2's vocabulary lacks a few control bytes, and it was trained so.
        return found


def _ranks(
    source: object, metadata: Mapping[str, Any], vocabulary: Vocabulary, first_counts: bool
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
    if first_counts:
        return dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
    return dict(zip(merges, range(len(merges)), strict=True))
