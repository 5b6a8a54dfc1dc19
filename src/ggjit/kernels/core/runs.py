"""Loops in vectors over a size that is known when the kernel is built."""

from collections.abc import Iterator

from ggjit import lang
from ggjit.lang import Value


def spans(size: int, width: int) -> Iterator[tuple[Value, int]]:
    """Starts and lengths that cover `range(size)`: first inside a loop over whole `width`s, then for what is left."""
    whole = size // width * width
    if whole > width:
        with lang.loop(0, whole, width) as start:
            yield start, width
    elif whole:
        yield lang.index(0), width
    if whole < size:
        yield lang.index(whole), size - whole


def runs(size: int, width: int) -> Iterator[Value]:
    """The spans as vectors of indices."""
    for start, length in spans(size, width):
        yield lang.ramp(start, length)


def vectors_of(start: Value, length: int) -> list[Value]:
    """A span as indices for one register at a time."""
    lanes = lang.capabilities().lanes
    return [lang.ramp(start + offset, min(lanes, length - offset)) for offset in range(0, length, lanes)]
