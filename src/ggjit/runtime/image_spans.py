"""The spans of a sequence that images fill, and the index arrays with which a pass reads them.

In a sequence's tokens, a span holds a negative id that stands for its image, so that a comparison of tokens compares
images too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ImageInput:
    """How a decoder reads a tower's embeddings."""

    deepstack: int = 0  # a token has that many more rows, which are added to the outputs of the first layers
    mrope: Literal["mrope", "imrope"] | None = None  # the mode of `rope`, if a token's place in its grid counts
    bidirectional: Literal["all", "sliding"] | None = None  # the layers in which a span's tokens see all of it
    token: int = 0  # the id that layers see for an image's tokens
    width: int = 0  # of the decoder; `load_tower` fills it in

    @property
    def columns(self) -> int:
        return self.width * (1 + self.deepstack)


@dataclass(frozen=True)
class Span:
    """Adjacent tokens that are a grid of an image's embeddings, row by row."""

    rows: int
    columns: int

    def __len__(self) -> int:
        return self.rows * self.columns


@dataclass(eq=False)
class EncodedImage:
    """It has `patches` until the encoder has made its `embeddings`."""

    id: int
    decoder: ImageInput
    patches: Sequence[Any]
    embeddings: NDArray[np.float32] | None = None

    @property
    def nbytes(self) -> int:
        arrays = [each for run in self.patches for each in run.values()]
        return sum(each.nbytes for each in (*arrays, self.embeddings) if each is not None)


@dataclass(frozen=True)
class PlacedSpan:
    start: int  # in its sequence
    grid: Span
    image: EncodedImage
    first_row: int  # of the image's embeddings

    @property
    def end(self) -> int:
        return self.start + len(self.grid)


class SpanIndices:
    """Collects what a pass needs of its sequences' spans. See `Batch` for the arrays."""

    def __init__(self) -> None:
        self.embeddings: list[NDArray[np.float32]] = []
        self._rows, self._limits, self._axes = list[int](), list[int](), list[NDArray[np.int64]]()

    def add(self, start: int, end: int, spans: Sequence[PlacedSpan]) -> None:
        """Adds a sequence's tokens from `start` to `end`."""
        rows, limits = [0] * (end - start), list(range(start, end))
        axes = np.tile(limits, (4, 1))  # time, row, column, and time again for the pairs that none of them takes
        for span in (each for each in spans if each.start < end):
            low, high = max(span.start, start), min(span.end, end)
            if low < high:
                assert span.image.embeddings is not None, "an image is encoded before its span is read"
                own, within = slice(low - start, high - start), np.arange(low, high) - span.start
                taken = 1 + sum(map(len, self.embeddings))
                self.embeddings.append(span.image.embeddings[span.first_row + within])
                rows[own], limits[own] = range(taken, taken + high - low), [high - 1] * (high - low)
                axes[:, own] -= within
                axes[1:3, own] += divmod(within, span.grid.columns)
            axes[:, max(span.end - start, 0) :] -= len(span.grid) - max(span.grid.rows, span.grid.columns)
        self._rows += rows
        self._limits += limits
        self._axes.append(axes)

    def indices(self) -> dict[str, list[int]]:
        grid = np.concatenate(self._axes, 1).reshape(-1).tolist()
        return {"image_rows": self._rows, "span_ends": self._limits, "grid_positions": grid}
