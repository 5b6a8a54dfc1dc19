"""What BPE, Unigram and WordPiece share: a cache of encoded words, and the handling of unknown text."""

from collections.abc import Iterable

from ggjit.errors import ArgumentError
from ggjit.text.tokenizers.steps import Json, setting
from ggjit.text.tokenizers.vocabulary import Vocabulary, spell_bytes

# Together these hold the cache to some tens of megabytes, whatever text a server is sent.
_CACHED_WORDS = 1 << 16
_LONGEST_CACHED_WORD = 64


class WordModel:
    """`model` has the fields of tokenizer.json's. With `byte_level`, words are first mapped to GPT-2's alphabet."""

    def __init__(self, model: Json, vocabulary: Vocabulary, byte_level: bool) -> None:
        self._ids, self._byte_level = vocabulary.ordinary, byte_level
        self._unknown = vocabulary.roles.get("unknown")
        self._byte_fallback = setting(model, "byte_fallback", False)
        self._cache: dict[str, list[int]] = {}

    def encode(self, words: Iterable[str]) -> list[int]:
        ids: list[int] = []
        cache = self._cache
        for word in words:
            found = cache.get(word)
            if found is None:
                found = self._encode_word(spell_bytes(word) if self._byte_level else word)
                if len(word) <= _LONGEST_CACHED_WORD:
                    if len(cache) >= _CACHED_WORDS:
                        cache.clear()
                    cache[word] = found
            ids += found
        return ids

    def _encode_word(self, word: str) -> list[int]:
        raise NotImplementedError

    def _byte_tokens(self, text: str) -> list[str]:
        """The `<0x41>` tokens for `text`, or none if the model cannot fall back on bytes."""
        names = [f"<0x{byte:02X}>" for byte in text.encode("utf-8", "surrogateescape")]
        return names if self._byte_fallback and all(name in self._ids for name in names) else []

    def _unknown_id(self, text: str) -> int:
        if self._unknown is None:
            raise ArgumentError(f"the vocabulary cannot spell {text[:40]!r}, and has no token for unknown text")
        return self._unknown
