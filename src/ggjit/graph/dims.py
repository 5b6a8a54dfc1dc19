"""Symbolic sizes, which vary from run to run up to a bound, and their arithmetic."""

from __future__ import annotations

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import TypeAlias

from ggjit.errors import ArgumentError, ShapeError

Symbol: TypeAlias = tuple[str, int]  # a name and its bound
Term: TypeAlias = tuple[tuple[Symbol, ...], int]  # symbols and their factor


@dataclass(frozen=True, slots=True)
class Dim:
    """A constant times a product of symbols, plus more such terms: all that a varying size or stride can be.

    The terms have one sign, so a size is never negative and is largest at its symbols' bounds.
    """

    symbols: tuple[Symbol, ...]
    factor: int = 1
    rest: Size = 0  # the lesser terms, in the order of `_total`

    def __mul__(self, other: Size) -> Size:
        if type(other) is int and other:  # most of tracing's arithmetic, which leaves the terms in their order
            return self if other == 1 else Dim(self.symbols, self.factor * other, self.rest * other)
        if not isinstance(other, Dim | Integral):
            if isinstance(other, Real):
                raise ShapeError(f"a varying size can only be multiplied by integers, so {self} * {other} is not one")
            return NotImplemented
        return _total(((*a, *b), m * n) for a, m in terms(self) for b, n in terms(other))

    __rmul__ = __mul__

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Dim | Integral):
            total = _total([*terms(self), *terms(other)])
            if len({factor > 0 for _, factor in terms(total)}) < 2:
                return total
        raise ShapeError(f"a varying size can only be multiplied and added to, so {self} + {other} is not a size")

    __radd__ = __add__

    def __repr__(self) -> str:
        first = "*".join([str(self.factor)] * (self.factor != 1) + [name for name, _ in self.symbols])
        return f"{first}+{self.rest}" if self.rest else first


class Argument(Dim):
    """An integer that varies from run to run, and is no size: it decides nothing about a launch."""

    __slots__ = ()


class FloatArgument(Argument):
    """The same for a float. The value of its one symbol is `float_bits` of it."""

    __slots__ = ()


Size: TypeAlias = int | Dim


_from_f32, _as_i32 = struct.Struct("<f").pack, struct.Struct("<i").unpack


def float_bits(number: float) -> int:
    """The bits of the nearest f32, as an integer."""
    try:
        return _as_i32(_from_f32(number))[0]  # type: ignore[no-any-return]
    except OverflowError:
        return float_bits(math.copysign(math.inf, number))


def terms(size: Size) -> list[Term]:
    if isinstance(size, Dim):
        return [(size.symbols, size.factor), *terms(size.rest)]
    return [((), int(size))] if size else []


def _total(parts: Iterable[Term]) -> Size:
    """The sum in canonical form, with terms of more symbols first, so that equal sizes compare equal."""
    factors: dict[tuple[Symbol, ...], int] = defaultdict(int)
    for symbols, factor in parts:
        factors[tuple(sorted(symbols))] += factor
    total: Size = factors.pop((), 0)
    for symbols in sorted(factors, key=lambda symbols: (len(symbols), symbols)):
        total = Dim(symbols, factors[symbols], total) if factors[symbols] else total
    return total


def dim(name: str, bound: int) -> Dim:
    """A size from 0 to `bound`, for `compile(..., dynamic=...)`."""
    if not isinstance(name, str):
        raise ArgumentError(f"a varying size's name must be a str, not {type(name).__name__}")
    if not isinstance(bound, Integral | int) or not 0 < bound < 1 << 63:
        raise ArgumentError(f"the bound of {name!r} must be a positive integer below 2^63, not {bound!r}")
    return Dim(((name, int(bound)),))


def product(sizes: tuple[Size, ...]) -> Size:
    return math.prod(sizes)


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is exact whatever the symbols are."""
    if divisor == 0:
        return None
    if not isinstance(size, Dim) and not isinstance(divisor, Dim):
        return None if size % divisor else size // divisor
    return _long_division(size, divisor)


@lru_cache(maxsize=1024)  # every layer of a model repeats the same divisions
def _long_division(size: Size, divisor: Size) -> Size | None:
    (symbols, factor), found = terms(divisor)[0], []
    while size != 0:  # by the leading terms
        own, number = terms(size)[0]
        if number % factor or Counter(symbols) - Counter(own):
            return None
        left, times = tuple((Counter(own) - Counter(symbols)).elements()), number // factor
        found.append((left, times))
        size = _total([*terms(size), *(((*left, *each), -times * n) for each, n in terms(divisor))])
    return _total(found)


def multiple(size: Size) -> int:
    """The largest number that divides the size whatever the symbols are."""
    return math.gcd(*(factor for _, factor in terms(size)))


def bound(size: Size) -> int:
    if not isinstance(size, Dim):
        return size
    return size.factor * math.prod(most for _, most in size.symbols) + bound(size.rest)


def resolve(size: Size, values: Mapping[Symbol, int]) -> int:
    if not isinstance(size, Dim):
        return size
    return size.factor * math.prod(values[symbol] for symbol in size.symbols) + resolve(size.rest, values)
