"""The prefix cache: finished sequences stay in the KV cache, so that a prompt that begins like one skips that part."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ggjit.engine.outputs import Delta
from ggjit.runtime.block_manager import BlockManager
from ggjit.runtime.kv_cache import SequenceKey, SequenceState

MAX_ENTRIES = 64  # each new prompt is compared with all of them


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    tokens: list[int]  # the sequence's, and the last sampled token, which is not in the KV cache
    sequence: SequenceState
    unread: Sequence[Delta] = ()  # the queue of the stream that it came from
    ended: bool = True  # as opposed to a request that has paused, and will go on from here

    @property
    def read_tokens(self) -> list[int]:
        """Without those that a stream generated ahead of its reader."""
        return self.tokens[: len(self.tokens) - sum(len(each.tokens) for each in list(self.unread))]


class PrefixCache:
    """A cached sequence never changes: a request continues from a fork of it, which shares its pages."""

    def __init__(self, cache: BlockManager, budget: int) -> None:
        self._cache, self._budget = cache, budget
        self.entries: list[CachedPrefix] = []  # the least recently used first

    def match(self, prompt: list[int], key: SequenceKey, running: Iterable[SequenceState] = ()) -> SequenceState:
        """Forks the sequence that has most of the prompt. The last token is left out, as its logits are needed."""
        sequences = [*(each.sequence for each in self.entries), *running]
        usable = [
            each.reach(min(common_prefix_length(each.tokens, prompt), len(prompt) - 1)) if each.key == key else 0
            for each in sequences
        ]
        if not any(usable):
            sequence = SequenceState(short=key[0], adapters=key[1])
        else:
            best = max(range(len(usable)), key=lambda at: (usable[at], at))
            sequence = self._cache.fork(sequences[best], usable[best])
            if best < len(self.entries):
                self.entries = [*self.entries[:best], *self.entries[best + 1 :], self.entries[best]]
        self._evict(least=0)
        return sequence

    def insert(self, new: CachedPrefix) -> None:
        """The newest entry stays whatever its size, until the next request has been matched against it."""
        tokens, key = new.sequence.tokens, new.sequence.key
        others = [
            each
            for each in self.entries
            if each.sequence.key != key or each.sequence.tokens != tokens[: len(each.sequence.tokens)]
        ]
        self.entries = [*others, new]
        self._evict(least=1)

    def evict_oldest(self) -> bool:
        """False if there is no entry."""
        return bool(self.entries and self.entries.pop(0))

    def _evict(self, least: int) -> None:
        while len(self.entries) > least and (
            len(self.entries) > MAX_ENTRIES
            or self._cache.held_bytes([each.sequence for each in self.entries]) > self._budget
        ):
            del self.entries[0]


def common_prefix_length(a: list[int], b: list[int]) -> int:
    """Bisects, which leaves the comparing to native code."""
    low, high = 0, min(len(a), len(b)) if a[:1] == b[:1] else 0
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
