"""The merge loop that byte-level BPE and SentencePiece share."""

from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush

# Together these hold a cache to some tens of megabytes, whatever text a server is sent.
_CACHED_WORDS = 1 << 16
_LONGEST_CACHED_WORD = 64


def merge(word: str, rank_of: Callable[[str], float | None], joint: str) -> list[str]:
    """Join neighbours, the lowest rank first and the leftmost among equals, until no pair has a rank.

    A pair's rank is `rank_of(left + joint + right)`. The time is O(n log n) in the word's length.
    """
    size = len(word)
    # A symbol stays at the index of its first character, so the next one is at index + len(symbol).
    symbols = list(word)
    previous = list(range(-1, size))
    queue = [
        (rank, left, left + 2)
        for left in range(size - 1)
        if (rank := rank_of(word[left] + joint + word[left + 1])) is not None
    ]
    heapify(queue)
    while queue:
        _, left, end = heappop(queue)
        right = left + len(symbols[left])
        if not left < right < end or right + len(symbols[right]) != end:
            continue  # one of the pair has merged with something else since it was queued
        symbols[left] = joined = word[left:end]
        symbols[right] = ""
        previous[end] = left
        if left and (rank := rank_of(symbols[previous[left]] + joint + joined)) is not None:
            heappush(queue, (rank, previous[left], end))
        if end < size and (rank := rank_of(joined + joint + symbols[end])) is not None:
            heappush(queue, (rank, left, end + len(symbols[end])))
    return [symbol for symbol in symbols if symbol]


def encode_words(words: Iterable[str], encode: Callable[[str], list[int]], cache: dict[str, list[int]]) -> list[int]:
    """The ids of all `words`, encoding only those that `cache` lacks."""
    ids: list[int] = []
    for word in words:
        found = cache.get(word)
        if found is None:
            found = encode(word)
            if len(word) <= _LONGEST_CACHED_WORD:
                if len(cache) >= _CACHED_WORDS:
                    cache.clear()
                cache[word] = found
        ids += found
    return ids
