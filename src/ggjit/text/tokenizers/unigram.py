"""Unigram, which cuts a word into the tokens whose scores have the highest sum."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.tokenizers.merging import encode_words
from ggjit.text.tokenizers.specials import Lexicon
from ggjit.text.tokenizers.steps import Json, setting
from ggjit.text.tokenizers.vocabulary import PREFIX, Vocabulary, read_list, spell_bytes

_UNKNOWN_PENALTY = 10.0  # below the lowest score, as in SentencePiece


class Unigram:
    def __init__(self, model: Json, metadata: Mapping[str, Any], vocabulary: Vocabulary, as_bytes: bool) -> None:
        self._ids, self._as_bytes = vocabulary.ordinary, as_bytes
        self._scores = read_list(metadata, PREFIX + "scores", float, int, length=len(vocabulary.tokens))
        self._unknown = vocabulary.roles.get("unknown")
        self._unknown_score = min(map(self._scores.__getitem__, self._ids.values()), default=0) - _UNKNOWN_PENALTY
        self._byte_fallback = setting(model, "byte_fallback", False)
        self._lexicon = Lexicon(self._ids)
        self._cache: dict[str, list[int]] = {}

    def encode(self, words: Iterable[str]) -> list[int]:
        return encode_words(words, self._encode_word, self._cache)

    def _encode_word(self, word: str) -> list[int]:
        word = spell_bytes(word) if self._as_bytes else word
        # For each place, the best sum of a cut that ends there, and the length of that cut's last piece.
        best, last = [0.0] + [-math.inf] * len(word), [1] * (len(word) + 1)
        for start, char in enumerate(word):
            longest = self._lexicon.longest(word, start)
            options = (
                [(len(it), self._scores[self._ids[it]]) for it in self._lexicon.within[longest]] if longest else []
            )
            for length, score in options if char in self._ids else [*options, (1, self._unknown_score)]:
                if best[start] + score > best[start + length]:
                    best[start + length], last[start + length] = best[start] + score, length
        found: list[int] = []
        end = len(word)
        while end:
            start = end - last[end]
            if (token := self._ids.get(word[start:end])) is None:
                while start and last[start] == 1 and word[start - 1] not in self._ids:
                    start -= 1  # unknown characters in a row are one piece
            found += reversed(self._fall_back(word[start:end])) if token is None else [token]
            end = start
        return found[::-1]

    def _fall_back(self, text: str) -> list[int]:
        names = [f"<0x{byte:02X}>" for byte in text.encode("utf-8", "surrogateescape")]
        if self._byte_fallback and all(name in self._ids for name in names):
            return [self._ids[name] for name in names]
        if self._unknown is None:
            raise ArgumentError(f"the vocabulary cannot spell {text[:40]!r}, and has no token for unknown text")
        return [self._unknown]
