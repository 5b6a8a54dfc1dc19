"""Horizontal sums of several vectors at once, for about three instructions a vector."""

from collections.abc import Sequence

from ggjit import lang
from ggjit.lang import Value


def folded(vectors: Sequence[Value]) -> Value:
    """For N vectors, a power of two: in each run of N lanes, lane n is the sum of that run of vector n."""
    lanes, step = vectors[0].lanes, 1
    while len(vectors) > 1:
        even = lang.const([lane & step for lane in range(lanes)], lang.I32).eq(0)
        partners = [lane ^ step for lane in range(lanes)]
        vectors = [
            lang.select(even, a, b) + lang.shuffle(lang.select(even, b, a), partners)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        step *= 2
    return vectors[0]


def sums_of(vectors: Sequence[Value]) -> Value:
    """Lane n is the sum of vector n. Their count is a power of two, and at most their lanes."""
    total = folded(vectors)
    while (half := total.lanes // 2) >= len(vectors):
        total = lang.shuffle(total, range(half)) + lang.shuffle(total, range(half, 2 * half))
    return total
