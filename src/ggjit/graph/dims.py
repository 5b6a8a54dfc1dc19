"""Sizes that vary from run to run, up to a bound."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ggjit.errors import ArgumentError, ShapeError

Symbol: TypeAlias = tuple[str, int]  # a name and its bound


@dataclass(frozen=True, slots=True)
class Dim:
    """A constant times a product of symbols: all that the sizes and strides of a varying tensor can be."""

    symbols: tuple[Symbol, ...]
    factor: int = 1

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Dim):
            return Dim(tuple(sorted(self.symbols + other.symbols)), self.factor * other.factor)
        return Dim(self.symbols, self.factor * other) if other else 0

    __rmul__ = __mul__

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        if not isinstance(other, Dim) or other.symbols != self.symbols:
            raise ShapeError(f"a varying size can only be multiplied, so {self} + {other} is not a size")
        return Dim(self.symbols) * (self.factor + other.factor)

    __radd__ = __add__

    def __repr__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1) + [name for name, _ in self.symbols])


Size: TypeAlias = int | Dim


def dim(name: str, bound: int) -> Dim:
    """A size from 0 to `bound`, for `compile(..., dynamic=...)`."""
    if not isinstance(bound, int) or bound < 1:
        raise ArgumentError(f"the bound of {name!r} must be a positive integer, not {bound!r}")
    return Dim(((name, bound),))


def product(sizes: tuple[Size, ...]) -> Size:
    return math.prod(sizes)


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is exact whatever the symbols are."""
    a, b = (each if isinstance(each, Dim) else Dim((), each) for each in (size, divisor))
    left = list(a.symbols)
    for symbol in b.symbols:
        if symbol not in left:
            return None
        left.remove(symbol)
    if b.factor == 0 or a.factor % b.factor:
        return None
    return Dim(tuple(left), a.factor // b.factor) if left else a.factor // b.factor


def bound(size: Size) -> int:
    return size.factor * math.prod(most for _, most in size.symbols) if isinstance(size, Dim) else size


def resolve(size: Size, values: Mapping[Symbol, int]) -> int:
    return size.factor * math.prod(values[symbol] for symbol in size.symbols) if isinstance(size, Dim) else size
