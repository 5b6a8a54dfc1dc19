"""WordPiece, which takes the longest token again and again from the start of a word."""

from collections.abc import Iterable

from ggjit.errors import ArgumentError
from ggjit.text.tokenizers.merging import encode_words
from ggjit.text.tokenizers.specials import Lexicon
from ggjit.text.tokenizers.steps import Json, setting
from ggjit.text.tokenizers.vocabulary import Vocabulary, spell_bytes


class WordPiece:
    def __init__(self, model: Json, vocabulary: Vocabulary, as_bytes: bool) -> None:
        self._ids, self._as_bytes = vocabulary.ordinary, as_bytes
        self._unknown = vocabulary.roles.get("unknown")
        self._prefix = prefix = setting(model, "continuing_subword_prefix", "##")
        self._longest_word = setting(model, "max_input_chars_per_word", 100)
        self._starts = Lexicon(self._ids)
        self._continuations = Lexicon(text[len(prefix) :] for text in self._ids if text.startswith(prefix))
        self._cache: dict[str, list[int]] = {}

    def encode(self, words: Iterable[str]) -> list[int]:
        return encode_words(words, self._encode_word, self._cache)

    def _encode_word(self, word: str) -> list[int]:
        word = spell_bytes(word) if self._as_bytes else word
        found = []
        start = 0
        while start < len(word):
            piece = (self._continuations if start else self._starts).longest(word, start)
            if not piece or len(word) > self._longest_word:
                if self._unknown is None:
                    raise ArgumentError(f"the vocabulary cannot spell {word[:40]!r}, and has no token for unknown text")
                return [self._unknown]
            found.append(self._ids[self._prefix + piece if start else piece])
            start += len(piece)
        return found
