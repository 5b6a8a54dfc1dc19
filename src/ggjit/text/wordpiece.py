"""WordPiece: the `bert` kind of tokenizer. GGUF marks the start of a word where checkpoints mark its continuation."""

import string
import unicodedata
from collections.abc import Mapping
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.merging import encode_words
from ggjit.text.specials import Lexicon
from ggjit.text.splitting import WHITE_SPACE, normalize
from ggjit.text.vocabulary import PREFIX, SPACE_MARK, Vocabulary, read_value

# Each ideograph is a word. Extension E starts at U+2B820, but the tokenizers that models are used with say U+2B920.
_IDEOGRAPHS = (
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2B81F),
    (0x2B920, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)


class WordPiece:
    add_bos = True
    space_prefix = False
    drops_first_space = True

    def __init__(self, metadata: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self._lowercase = read_value(metadata, PREFIX + "normalizer.lowercase", bool, True)
        self._strip_accents = read_value(metadata, PREFIX + "normalizer.strip_accents", bool, self._lowercase)
        self._ids = vocabulary.ordinary
        self._unknown = vocabulary.roles.get("unknown")
        self._lexicon = Lexicon(self._ids)
        self._cache: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        if self._strip_accents:
            text = normalize("NFD", text)
        words = text.translate({ord(char): self._normalize(char) for char in set(text)}).split()
        return encode_words(words, self._encode_word, self._cache)

    def _normalize(self, char: str) -> str:
        category = unicodedata.category(char)
        if char in WHITE_SPACE:
            return " "
        if category in ("Cc", "Cf", "Co", "Cs") or char == "\ufffd" or (self._strip_accents and category == "Mn"):
            return ""
        if category[0] == "P" or char in string.punctuation or any(a <= ord(char) <= b for a, b in _IDEOGRAPHS):
            return f" {char} "
        return char.lower() if self._lowercase else char

    def _encode_word(self, word: str) -> list[int]:
        marked = SPACE_MARK + word
        found = []
        start = 0
        while start < len(marked):
            if not (piece := self._lexicon.longest(marked, start)):
                if self._unknown is None:
                    raise ArgumentError(f"the vocabulary cannot spell {word[:40]!r}, and has no token for unknown text")
                return [self._unknown]
            found.append(self._ids[piece])
            start += len(piece)
        return found

    def to_bytes(self, token: str) -> bytes:
        return token.replace(SPACE_MARK, " ").encode("utf-8", "surrogateescape")
