"""Unigram, which splits a word into the tokens whose scores have the highest sum."""

import math
from collections.abc import Mapping
from typing import Any

from ggjit.text.tokenizers.special_tokens import PrefixMatcher
from ggjit.text.tokenizers.steps import Json
from ggjit.text.tokenizers.vocabulary import PREFIX, Vocabulary, read_list
from ggjit.text.tokenizers.word_model import WordModel

_UNKNOWN_PENALTY = 10.0  # below the lowest score, as in SentencePiece


class Unigram(WordModel):
    def __init__(self, model: Json, metadata: Mapping[str, Any], vocabulary: Vocabulary, byte_level: bool) -> None:
        super().__init__(model, vocabulary, byte_level)
        self._scores = read_list(metadata, PREFIX + "scores", float, int, length=len(vocabulary.tokens))
        self._unknown_score = min(map(self._scores.__getitem__, self._ids.values()), default=0) - _UNKNOWN_PENALTY
        self._lexicon = PrefixMatcher(self._ids)

    def _encode_word(self, word: str) -> list[int]:
        # Viterbi search. For each position: the best score of a split that ends there, and its last piece's length.
        best, last = [0.0] + [-math.inf] * len(word), [1] * (len(word) + 1)
        for start, char in enumerate(word):
            longest = self._lexicon.longest(word, start)
            options = [(len(it), self._scores[self._ids[it]]) for it in self._lexicon.prefixes.get(longest, ())]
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
        return [self._ids[name] for name in self._byte_tokens(text)] or [self._unknown_id(text)]
