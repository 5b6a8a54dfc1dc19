"""Splits text at added tokens, honouring flags such as `lstrip`, and normalizes the text between them.

As in the `tokenizers` package, tokens that are not `normalized` are found first. The text between them is normalized,
and the other tokens, normalized too, are found in that.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import groupby

from ggjit.text.tokenizers.normalizers import Normalizer
from ggjit.text.tokenizers.oniguruma import WORD, Pattern
from ggjit.text.tokenizers.pipeline import Pipeline
from ggjit.text.tokenizers.special_tokens import SpecialTokens
from ggjit.text.tokenizers.vocabulary import Vocabulary

Parts = list[str | int]  # stretches of text, and the ids of the added tokens between them


class AddedTokens:
    """`spaces` are the characters that `lstrip` and `rstrip` remove."""

    def __init__(self, pipeline: Pipeline, vocabulary: Vocabulary, spaces: str) -> None:
        self.normalize, self._spaces = Normalizer(pipeline.normalizer), spaces
        self._lstrip, self._rstrip = set(pipeline.lstrip), set(pipeline.rstrip)
        self._single_word = set(pipeline.single_word)
        self._word = Pattern(f"[{WORD}]") if self._single_word else None
        added = vocabulary.user_defined | vocabulary.controls
        self._texts = {token: text for text, token in added.items()}
        self._normalized = {token: self.normalize(vocabulary.tokens[token]) for token in pipeline.normalized}
        self._normalized |= {token: vocabulary.tokens[token] for token in pipeline.symbols}
        self._in_raw = SpecialTokens({text: token for text, token in added.items() if token not in self._normalized})
        self._in_normalized = SpecialTokens({text: token for token, text in self._normalized.items() if text})

    def split(self, text: str, as_text: Collection[int]) -> Iterator[str | int]:
        """The parts of `text`. The tokens in `as_text` stay text."""
        for part in self._apply_flags(list(self._in_raw.split(text)), self._texts, as_text):
            yield from [part] if isinstance(part, int) else self._split_normalized(part, as_text)

    def split_prompt(self, parts: Parts, guarded: Collection[int]) -> Iterator[str | int]:
        """`split` for a chat prompt whose tokens are already found. Its text may not produce a `guarded` token."""
        result = self._apply_flags(parts, self._texts, (), deferred=self._normalized)
        for raw, group in groupby(result, lambda part: isinstance(part, int) and part not in self._normalized):
            stretch = list(group)
            if raw:
                yield from stretch
                continue
            # Normalized together, the template's tokens and users' text cannot be told apart. So that result is
            # used only if every guarded token in it came from the template.
            whole = self._split_normalized(
                "".join(it if isinstance(it, str) else self._texts[it] for it in stretch), ()
            )
            written = iter(stretch)  # each search goes on from the last
            if not self._normalized or (
                all(part in written for part in whole if part in guarded)
                and not any(it in guarded for text in stretch if isinstance(text, str) for it in self._found(text))
            ):
                yield from whole
                continue
            for part in self._apply_flags(stretch, self._texts, ()):
                yield from [part] if isinstance(part, int) else self._split_normalized(part, guarded)

    def _found(self, text: str) -> Iterator[int]:
        return (self._in_normalized.ids[token] for token in self._in_normalized.occurring(self.normalize(text)))

    def _split_normalized(self, text: str, as_text: Collection[int]) -> Parts:
        text = self.normalize(text)
        if not self._normalized:
            return [text]
        return self._apply_flags(list(self._in_normalized.split(text)), self._normalized, as_text) or [""]

    def _apply_flags(
        self, parts: Parts, texts: Mapping[int, str], as_text: Collection[int], deferred: Collection[int] = ()
    ) -> Parts:
        """Turns tokens that are in `as_text` or inside a word back into text, and strips the text beside the rest."""
        strings = ["", *(part if isinstance(part, str) else texts[part] for part in parts), ""]
        result: Parts = []
        pending: list[str] = []
        rstrip = False
        for index, part in enumerate([*parts, -1]):
            flagged = part not in deferred
            if isinstance(part, str) or part in as_text or (flagged and self._in_a_word(part, strings, index + 1)):
                pending.append(strings[index + 1])
                continue
            text = "".join(pending).lstrip(self._spaces * rstrip)
            text = text.rstrip(self._spaces) if flagged and part in self._lstrip else text
            result += [text, part] if text else [part]
            pending, rstrip = [], flagged and part in self._rstrip
        return result[:-1]

    def _in_a_word(self, token: int, strings: list[str], index: int) -> bool:
        if not self._word or token not in self._single_word:
            return False
        return len(self._word.split(strings[index - 1][-1:] + strings[index + 1][:1])) > 1
