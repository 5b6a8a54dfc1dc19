"""The merge loop of BPE, and the cache of encoded words."""

from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush

# Together these hold a cache to some tens of megabytes, whatever text a server is sent.
_CACHED_WORDS = 1 << 16
_LONGEST_CACHED_WORD = 64


def merge(start: Iterable[str], rank_of: Callable[[str], float | None], joint: str, prefix: int = 0) -> list[str]:
    """Join neighbours, the lowest rank first and the leftmost among equals, until no pair has a rank.

    A pair's rank is `rank_of(left + joint + right)`. On joining, the right one loses its first `prefix` characters.
    The time is O(n log n) in the number of symbols.
    """
    symbols = list(start)
    size = len(symbols)
    previous, following = list(range(-1, size)), list(range(1, size + 2))
    queue = [
        (rank, left, left + 2)
        for left in range(size - 1)
        if (rank := rank_of(symbols[left] + joint + symbols[left + 1])) is not None
    ]
    heapify(queue)
    while queue:
        _, left, end = heappop(queue)
        right = following[left]
        if following[right] != end or not symbols[left]:
            continue  # one of the pair has merged with something else since it was queued
        symbols[left] = joined = symbols[left] + symbols[right][prefix:]
        symbols[right] = ""
        previous[end], following[left] = left, end
        if left and (rank := rank_of(symbols[previous[left]] + joint + joined)) is not None:
            heappush(queue, (rank, previous[left], end))
        if end < size and (rank := rank_of(joined + joint + symbols[end])) is not None:
            heappush(queue, (rank, left, following[end]))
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
