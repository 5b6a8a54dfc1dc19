"""Conversations kept in the cache, so that a prompt which begins as one of them does is not read again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ggjit.errors import OutOfMemoryError
from ggjit.runtime.kv_cache import Cache, SequenceState

MOST_KEPT = 64  # each new prompt is compared with all of them


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    tokens: list[int]  # the history's, and the last one chosen, which nothing has read
    history: SequenceState


class PrefixCache:
    """A kept history never changes: a request goes on from a fork of it, which shares its pages."""

    def __init__(self, cache: Cache, budget: int) -> None:
        self._cache, self._budget = cache, budget
        self.kept: list[CachedPrefix] = []  # the least recently used first

    def start(self, prompt: list[int], short: bool, running: Iterable[SequenceState] = ()) -> SequenceState:
        """A history with as much of the prompt as any has, but for its last token, whose logits are needed."""
        histories = [*(each.history for each in self.kept), *running]
        usable = [
            each.reach(min(shared(each.tokens, prompt), len(prompt) - 1)) if each.short == short else 0
            for each in histories
        ]
        if not any(usable):
            history = SequenceState(short=short)
        else:
            best = max(range(len(usable)), key=lambda at: (usable[at], at))
            history = self._cache.fork(histories[best], usable[best])
            if best < len(self.kept):
                self.kept = [*self.kept[:best], *self.kept[best + 1 :], self.kept[best]]
        self._trim(least=0)
        return history

    def keep(self, new: CachedPrefix) -> None:
        """The latest stays whatever its size, until the next request has taken from it."""
        tokens, short = new.history.tokens, new.history.short
        others = [
            each
            for each in self.kept
            if each.history.short != short or each.history.tokens != tokens[: len(each.history.tokens)]
        ]
        self.kept = [*others, new]
        self._trim(least=1)

    def reserve(self, history: SequenceState, tokens: int) -> None:
        """`Cache.reserve`, at the cost of everything that is kept if memory is short."""
        try:
            self._cache.reserve(history, tokens)
        except OutOfMemoryError:
            if not self.kept:
                raise
            self.kept = []
            self._cache.reserve(history, tokens)

    def _trim(self, least: int) -> None:
        while len(self.kept) > least and (
            len(self.kept) > MOST_KEPT or self._cache.held_bytes([each.history for each in self.kept]) > self._budget
        ):
            del self.kept[0]


def shared(a: list[int], b: list[int]) -> int:
    """The length of their common beginning. Bisection leaves the comparing to native code."""
    low, high = 0, min(len(a), len(b)) if a[:1] == b[:1] else 0
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
