"""Taking added tokens out of text, by their flags, and normalizing what is left.

As in the `tokenizers` package, tokens that are not `normalized` are found first. The text between them is normalized,
and the other tokens, normalized too, are found in that.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import groupby

from ggjit.text.tokenizers.normalizers import Normalizer
from ggjit.text.tokenizers.patterns import WORD, Pattern
from ggjit.text.tokenizers.pipeline import Pipeline
from ggjit.text.tokenizers.specials import SpecialTokens
from ggjit.text.tokenizers.vocabulary import Vocabulary

Parts = list[str | int]  # stretches of text, and the ids of the added tokens between them


class AddedTokens:
    """`blanks` are the characters that `lstrip` and `rstrip` remove."""

    def __init__(self, pipeline: Pipeline, vocabulary: Vocabulary, blanks: str) -> None:
        self.normalize, self._blanks = Normalizer(pipeline.normalizer), blanks
        self._lstrip, self._rstrip = set(pipeline.lstrip), set(pipeline.rstrip)
        self._single_word = set(pipeline.single_word)
        self._word = Pattern(f"[{WORD}]") if self._single_word else None
        added = vocabulary.user_defined | vocabulary.controls
        self._texts = {token: text for text, token in added.items()}
        self._normalized = {token: self.normalize(vocabulary.tokens[token]) for token in pipeline.normalized}
        self._normalized |= {token: vocabulary.tokens[token] for token in pipeline.symbols}
        self._in_raw = SpecialTokens({text: token for text, token in added.items() if token not in self._normalized})
        self._in_normalized = SpecialTokens({text: token for token, text in self._normalized.items() if text})

    def split(self, text: str, barred: Collection[int]) -> Iterator[str | int]:
        """The parts of `text`. The tokens in `barred` stay text."""
        for part in self._settle(list(self._in_raw.split(text)), self._texts, barred):
            yield from [part] if isinstance(part, int) else self._split_normalized(part, barred)

    def split_prompt(self, parts: Parts, guarded: Collection[int]) -> Iterator[str | int]:
        """The same for a chat prompt, whose tokens have been found. Its text must give none that is `guarded`."""
        settled = self._settle(parts, self._texts, (), unsettled=self._normalized)
        for raw, group in groupby(settled, lambda part: isinstance(part, int) and part not in self._normalized):
            stretch = list(group)
            if raw:
                yield from stretch
                continue
            # Normalizing loses track of who wrote what. So it spans the template's tokens only if no other is near.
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
            for part in self._settle(stretch, self._texts, ()):
                yield from [part] if isinstance(part, int) else self._split_normalized(part, guarded)

    def _found(self, text: str) -> Iterator[int]:
        return (self._in_normalized.ids[token] for token in self._in_normalized.occurring(self.normalize(text)))

    def _split_normalized(self, text: str, barred: Collection[int]) -> Parts:
        text = self.normalize(text)
        if not self._normalized:
            return [text]
        return self._settle(list(self._in_normalized.split(text)), self._normalized, barred) or [""]

    def _settle(
        self, parts: Parts, texts: Mapping[int, str], barred: Collection[int], unsettled: Collection[int] = ()
    ) -> Parts:
        """Turn tokens back into text where they are barred or within a word, and strip the text beside the others."""
        spelt = ["", *(part if isinstance(part, str) else texts[part] for part in parts), ""]
        settled: Parts = []
        pending: list[str] = []
        rstrip = False
        for index, part in enumerate([*parts, -1]):
            flagged = part not in unsettled
            if isinstance(part, str) or part in barred or (flagged and self._in_a_word(part, spelt, index + 1)):
                pending.append(spelt[index + 1])
                continue
            text = "".join(pending).lstrip(self._blanks * rstrip)
            text = text.rstrip(self._blanks) if flagged and part in self._lstrip else text
            settled += [text, part] if text else [part]
            pending, rstrip = [], flagged and part in self._rstrip
        return settled[:-1]

    def _in_a_word(self, token: int, spelt: list[str], index: int) -> bool:
        if not self._word or token not in self._single_word:
            return False
        return len(self._word.split(spelt[index - 1][-1:] + spelt[index + 1][:1])) > 1
