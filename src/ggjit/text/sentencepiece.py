"""Merging of characters with a fallback to bytes: the `llama` (SentencePiece) and `gemma4` kinds of tokenizer."""

import re
from collections.abc import Mapping
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.merging import encode_words, merge
from ggjit.text.specials import any_of
from ggjit.text.vocabulary import PREFIX, SPACE_MARK, Vocabulary, read_list, read_value


class _CharacterMerges:
    """`ranks` is keyed by `left + joint + right`."""

    add_bos = True

    def __init__(self, vocabulary: Vocabulary, ranks: Mapping[str, float], joint: str) -> None:
        self._ids = vocabulary.ordinary
        self._unknown = vocabulary.roles.get("unknown")
        self._ranks = ranks
        self._joint = joint
        self._cache: dict[str, list[int]] = {}
        # These kinds merge over the whole text. But no merge crosses into a space from a character that precedes
        # one in no token, so cutting there changes nothing and lets words be cached.
        binding = {*re.findall(f"([^\0])(?={SPACE_MARK})", "\0".join(self._ids)), "\0"}
        self._boundary = re.compile(f"(?={SPACE_MARK})(?<!{any_of(binding)})")

    def encode(self, text: str) -> list[int]:
        return encode_words(self._boundary.split(text.replace(" ", SPACE_MARK)), self._encode_word, self._cache)

    def _encode_word(self, word: str) -> list[int]:
        found = []
        for symbol in merge(word, self._ranks.get, self._joint):
            found += [self._ids[symbol]] if symbol in self._ids else self._fall_back(symbol)
        return found

    def _fall_back(self, symbol: str) -> list[int]:
        names = [f"<0x{byte:02X}>" for byte in symbol.encode("utf-8", "surrogateescape")]
        if all(name in self._ids for name in names):
            return [self._ids[name] for name in names]
        if self._unknown is None:
            raise ArgumentError(f"the vocabulary cannot spell {symbol!r}, and has no token for unknown text")
        return [self._unknown]

    def to_bytes(self, token: str) -> bytes:
        return token.replace(SPACE_MARK, " ").encode("utf-8", "surrogateescape")


class SentencePiece(_CharacterMerges):
    """Two symbols merge if they make a token, the highest score first."""

    def __init__(self, metadata: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        scores = [0.0] * len(vocabulary.tokens)
        if PREFIX + "scores" in metadata:
            scores = read_list(metadata, PREFIX + "scores", float, int, length=len(scores))
        super().__init__(vocabulary, {text: -scores[token] for text, token in vocabulary.ordinary.items()}, "")
        self.space_prefix = self.drops_first_space = read_value(metadata, PREFIX + "add_space_prefix", bool, True)


class Gemma4(_CharacterMerges):
    """Two symbols merge if the list of merges has them; line breaks merge only with each other."""

    space_prefix = False
    drops_first_space = False

    def __init__(self, metadata: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        merges = read_list(metadata, PREFIX + "merges", str)
        super().__init__(vocabulary, dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True)), " ")

    def encode(self, text: str) -> list[int]:
        found = []
        for part in re.findall("\n+|[^\n]+", text):
            found += [self._ids[part]] if part[0] == "\n" and part in self._ids else super().encode(part)
        return found
