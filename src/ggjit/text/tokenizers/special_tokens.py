"""Finds special tokens in text, in near-linear time however many and long they are."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

_WINDOW = 64
_MAX_ALTERNATIVES = 64


class PrefixMatcher:
    """Longest-prefix matching against many words, by binary search."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words = sorted(dict.fromkeys(words))

    def longest(self, text: str, start: int) -> str:
        """The longest word at `start`, or ""."""
        words, size = self._words, _WINDOW
        while True:
            window = text[start : start + size]
            place = bisect_right(words, window)
            if len(window) < size or place == len(words) or not words[place].startswith(window):
                break
            size *= 8
        # Every word that is a prefix of the window is also a prefix of the word that sorts just before it.
        before = words[place - 1] if place else ""
        if window.startswith(before):
            return before
        within = self.prefixes[before]
        found = bisect_left(within, True, key=lambda word: not window.startswith(word))
        return within[found - 1] if found else ""

    @cached_property
    def prefixes(self) -> dict[str, tuple[str, ...]]:
        """For each word, the words that are its prefixes, the shortest first."""
        found, chain = {}, list[str]()
        for word in self._words:
            while chain and not word.startswith(chain[-1]):
                chain.pop()
            chain.append(word)
            found[word] = tuple(chain)
        return found

    def continues(self, text: str) -> bool:
        """Whether a longer word begins with `text`."""
        place = bisect_right(self._words, text)
        return place < len(self._words) and self._words[place].startswith(text)


def any_of(characters: Collection[str]) -> str:
    """An expression for `characters` and perhaps others: `re` would try those beyond U+FFFF one by one."""
    near = sorted(char for char in characters if char <= "\uffff")
    if len(characters) - len(near) <= _MAX_ALTERNATIVES:
        return f"[{re.escape(''.join(sorted(characters)))}]"
    return f"[{re.escape(''.join(near))}\U00010000-\U0010ffff]"


class SpecialTokens:
    """A set of tokens that are matched as literal text.

    Some vocabularies have thousands, too many for one expression to try in turn, so the expression finds only their
    first characters and a lexicon does the rest.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._longest, self._lexicon = max(map(len, ids), default=0), PrefixMatcher(ids)
        starts = {text[:2] for text in ids}
        if len(starts) > _MAX_ALTERNATIVES:
            self._start = re.compile(any_of({start[0] for start in starts}))
        else:
            self._start = re.compile("|".join(map(re.escape, sorted(starts))) or "(?!)")

    def find(self, text: str, start: int = 0) -> tuple[int, str] | None:
        """The first token at or after `start`, the longest where several begin together, and its position."""
        while match := self._start.search(text, start):
            start = match.start()
            if token := self._lexicon.longest(text, start):
                return start, token
            start += 1
        return None

    def find_all(self, text: str) -> Iterator[tuple[int, str]]:
        """`find` at every place, so these may overlap."""
        start = 0
        while found := self.find(text, start):
            yield found
            start = found[0] + 1

    def occurring(self, text: str) -> set[str]:
        return {word for token in {token for _, token in self.find_all(text)} for word in self._lexicon.prefixes[token]}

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
