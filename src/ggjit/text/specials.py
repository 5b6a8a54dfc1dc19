"""Finding special tokens in text."""

import re
from collections.abc import Iterator, Mapping

_FEW_STARTS = 256  # with more, trying each in turn is slower than looking at every place in the text


class SpecialTokens:
    """A set of tokens that are matched as literal text.

    Some vocabularies have thousands, too many for one expression to try in turn, so the expression finds only their
    first two characters and a dictionary does the rest.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._lengths = sorted(set(map(len, ids)), reverse=True)
        if len(starts := {text[:2] for text in ids}) <= _FEW_STARTS:
            self._start = re.compile("|".join(map(re.escape, sorted(starts))) or "(?!)")
        else:
            self._start = re.compile(".", re.DOTALL)

    def find(self, text: str, start: int = 0) -> tuple[int, str] | None:
        """The first token at or after `start`, the longest where several begin together, and its position."""
        while match := self._start.search(text, start):
            start = match.start()
            for length in self._lengths:
                if (candidate := text[start : start + length]) in self.ids:
                    return start, candidate
            start += 1
        return None

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the tokens in `text`, and the non-empty stretches between them, in order."""
        done = 0
        while found := self.find(text, done):
            start, token = found
            if start > done:
                yield text[done:start]
            yield self.ids[token]
            done = start + len(token)
        if done < len(text):
            yield text[done:]
