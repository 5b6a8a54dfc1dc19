"""WordPiece, which splits a word greedily, taking the longest matching token each time."""

from ggjit.text.tokenizers.special_tokens import PrefixMatcher
from ggjit.text.tokenizers.steps import Json, setting
from ggjit.text.tokenizers.vocabulary import Vocabulary
from ggjit.text.tokenizers.word_model import WordModel


class WordPiece(WordModel):
    def __init__(self, model: Json, vocabulary: Vocabulary, byte_level: bool) -> None:
        super().__init__(model, vocabulary, byte_level)
        self._prefix = prefix = setting(model, "continuing_subword_prefix", "##")
        self._longest_word = setting(model, "max_input_chars_per_word", 100)
        self._starts = PrefixMatcher(self._ids)
        self._continuations = PrefixMatcher(text[len(prefix) :] for text in self._ids if text.startswith(prefix))

    def _encode_word(self, word: str) -> list[int]:
        found = []
        start = 0
        while start < len(word):
            piece = (self._continuations if start else self._starts).longest(word, start)
            if not piece or len(word) > self._longest_word:
                return [self._unknown_id(word)]
            found.append(self._ids[self._prefix + piece if start else piece])
            start += len(piece)
        return found
