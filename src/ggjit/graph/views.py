"""Strided views. They count logical elements, so they mean the same for every type and layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ggjit.graph.dims import Size, quotient

Shape = tuple[Size, ...]


@lru_cache(maxsize=1024)
def _row_major(shape: Shape) -> Shape:
    strides: Shape = (1,) if shape else ()
    for size in shape[:0:-1]:
        strides = (size * strides[0], *strides)
    return strides


class View(NamedTuple):
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def of(shape: Shape, offset: Size = 0) -> View:
        """Row-major."""
        return View(shape, _row_major(shape), offset)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_contiguous(self) -> bool:
        wanted = _row_major(self.shape)
        if self.strides == wanted or self.is_empty:
            return True
        return all(a == b or n == 1 for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def covers(self, shape: Shape) -> bool:
        """Whether it is the whole of a row-major tensor of this shape, in that same shape."""
        return self.shape == shape and self.offset == 0 and self.is_contiguous

    def keeps_blocks(self, block: int) -> bool:
        """Whether each row is a run of whole blocks."""
        if not self.shape or self.strides[-1] != 1:
            return False
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size != 1]
        return all(quotient(each, block) is not None for each in (self.shape[-1], self.offset, *steps))

    def permute(self, order: Sequence[int]) -> View:
        return View(tuple(self.shape[axis] for axis in order), tuple(self.strides[axis] for axis in order), self.offset)

    def broadcast(self, shape: Shape) -> View:
        own = [
            stride if size == new else 0
            for size, stride, new in zip(*map(reversed, (self.shape, self.strides, shape)), strict=False)
        ]
        return View(shape, (0,) * (len(shape) - len(own)) + tuple(reversed(own)), self.offset)

    def narrow(self, axis: int, start: Size, size: Size, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return View(tuple(shape), tuple(strides), self.offset + start * self.strides[axis] if size else 0)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in another shape of the same size, or None if no strides can express that."""
        if self.is_contiguous:
            return View.of(shape, self.offset)
        runs: list[tuple[Size, Size]] = []  # sizes and strides of the stretches that one stride walks, innermost first
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        strides: list[Size] = []
        left: Size = 1
        stride = 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop(0)
            rest = quotient(left, size)
            if rest is None:
                return None
            strides.append(stride)
            left, stride = rest, stride * size
        return View(shape, tuple(reversed(strides)), self.offset)
