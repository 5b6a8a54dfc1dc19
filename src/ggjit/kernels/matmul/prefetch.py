"""Loads weight blocks into registers one iteration early. A GPU's compiler would put each load beside its use."""

from collections.abc import Callable

from ggjit import lang
from ggjit.dtypes.blocks import Block, Field
from ggjit.lang import Index, Value


def chunk_range(first: Value, length: int, chunks: int) -> list[Value]:
    """`length` adjacent chunks from `first`, clamped to a row of `chunks`."""
    if chunks % length:
        return [lang.minimum(first + i, chunks - 1) for i in range(length)]
    return [lang.minimum(first, chunks - length) + i for i in range(length)]


class Prefetch:
    """Holds in registers the words that `decode(block(chunk), chunk)` reads, for several chunks."""

    def __init__(
        self, block: Callable[[Value], Block], decode: Callable[[Block, Value], object], chunks: list[Value]
    ) -> None:
        self._block, self._decode = block, decode
        self._words = [[lang.Var(word) for word in words] for words in self._load(chunks)]

    def _load(self, chunks: list[Value]) -> list[list[Value]]:
        """Runs the decoder only to record its loads. The rest of it is dropped as dead code."""
        found = []
        for chunk in chunks:
            self._decode(recorder := _Recorder(self._block(chunk)), chunk)
            found.append(recorder.words)
        return found

    def fetch(self, chunks: list[Value]) -> None:
        for variables, words in zip(self._words, self._load(chunks), strict=True):
            for each, word in zip(variables, words, strict=True):
                each.value = word

    def take(self) -> list[Block]:
        """A block for each chunk that was fetched last, valid for one call of `decode`."""
        return [_Replay([each.value for each in variables]) for variables in self._words]


class _Recorder(Block):
    def __init__(self, block: Block) -> None:
        self._block, self.words = block, list[Value]()

    def read(self, field: Field, at: Index, width: int) -> Value:
        self.words.append(self._block.read(field, at, width))
        return self.words[-1]


class _Replay(Block):
    """Gives a decoder the words that `_Recorder` loaded for it, in the same order."""

    def __init__(self, words: list[Value]) -> None:
        self._words = iter(words)

    def read(self, field: Field, at: Index, width: int) -> Value:
        return next(self._words)
