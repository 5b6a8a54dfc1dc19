"""Loading a row's blocks a turn before they are decoded. Left alone, a GPU's compiler puts each load by its use."""

from collections.abc import Callable

from ggjit import lang
from ggjit.dtypes.blocks import Block, Field
from ggjit.lang import Index, Value


def run_of(first: Value, run: int, chunks: int) -> list[Value]:
    """Adjacent chunks. A row's last stand in for any beyond it."""
    if chunks % run:
        return [lang.minimum(first + i, chunks - 1) for i in range(run)]
    return [lang.minimum(first, chunks - run) + i for i in range(run)]


class Prefetch:
    """Holds in registers what `decode(block, chunk)` reads, for a run of chunks."""

    def __init__(
        self, block: Callable[[Value], Block], decode: Callable[[Block, Value], object], chunks: list[Value]
    ) -> None:
        self._block, self._decode = block, decode
        self._words = [[lang.Var(word) for word in words] for words in self._load(chunks)]

    def _load(self, chunks: list[Value]) -> list[list[Value]]:
        """Runs the decoder only to find what it reads."""
        found = []
        for chunk in chunks:
            self._decode(noted := _Noted(self._block(chunk)), chunk)
            found.append(noted.words)
        return found

    def fetch(self, chunks: list[Value]) -> None:
        for variables, words in zip(self._words, self._load(chunks), strict=True):
            for each, word in zip(variables, words, strict=True):
                each.value = word

    def take(self) -> list[Block]:
        """A block for each chunk that was fetched last, which serves one call of `decode`."""
        return [_Replayed([each.value for each in variables]) for variables in self._words]


class _Noted:
    def __init__(self, block: Block) -> None:
        self._block, self.write = block, block.write
        self.words: list[Value] = []

    def read(self, field: Field, at: Index, width: int) -> Value:
        self.words.append(self._block.read(field, at, width))
        return self.words[-1]


class _Replayed:
    """Gives a decoder the words that `_Noted` read for it, in turn."""

    def __init__(self, words: list[Value]) -> None:
        self._words = iter(words)

    def read(self, field: Field, at: Index, width: int) -> Value:
        return next(self._words)

    def write(self, field: Field, at: Index, value: Value, width: int) -> None:
        raise TypeError("a decoder only reads")
