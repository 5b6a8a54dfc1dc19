"""Helpers for encoders (ggml's quantize_row_*): loops over one block's elements, and rounding.

One thread encodes a block. Each step is a loop over short vectors, so that a kernel stays small on a GPU, where each
lane is a line of source.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

from ggjit import lang
from ggjit.lang import F32, I32, Array, Index, Value, Var

Term = Callable[[Value], Value]

LARGEST_HALF = 65504.0


def lanes_for(count: int) -> int:
    """How many of `count` numbers, a power of two, to take at once. A CPU gets several registers' worth."""
    return min(count, 32 if lang.capabilities().lanes > 1 else 4)


@dataclass(frozen=True)
class Run:
    """A slice of a private array. It holds the elements or codes of a block or group, or a number for each group."""

    array: Array
    size: int
    start: Index = 0

    @staticmethod
    def empty(size: int, type: lang.Type = F32) -> Run:
        return Run(lang.array(type, size), size)

    def __getitem__(self, at: Index) -> Value:
        return self.array[lang.index(at) + self.start]

    def __setitem__(self, at: Index, value: Value) -> None:
        self.array[lang.index(at) + self.start] = value

    def part(self, number: Index, size: int) -> Run:
        return Run(self.array, size, lang.index(number) * size + self.start)

    def fill(self, term: Term) -> Run:
        """Sets the number at each position to `term(position)`."""
        with lang.rolled(0, self.size, lanes_for(self.size)) as first:
            at = lang.ramp(first, lanes_for(self.size))
            self[at] = term(at)
        return self

    def codes(self, code: Term, into: Run | None = None) -> Run:
        """Applies `code` to each number, and truncates the results to i32."""
        return (into or Run.empty(self.size, I32)).fill(lambda at: code(self[at]).cast(I32))

    def fold(self, combine: lang.Combine, term: Term = lambda x: x) -> Value:
        lanes = lanes_for(self.size)
        total = Var(term(self[lang.ramp(0, lanes)]))
        if lanes < self.size:
            with lang.rolled(lanes, self.size, lanes) as first:
                total.value = combine(total.value, term(self[lang.ramp(first, lanes)]))
        return lang.across_lanes(total.value, combine)

    def sum(self, term: Term = lambda x: x) -> Value:
        return self.fold(operator.add, term)

    def magnitude(self) -> Value:
        return self.fold(lang.maximum, abs)

    def extreme(self) -> Value:
        """The first number that has the largest magnitude, with its sign."""
        least, most = self.fold(lang.minimum), self.fold(lang.maximum)
        found = Var(lang.select(-least > most, least, most))
        with lang.when((-least).eq(most)):
            found.value = lang.const(0.0, F32)
            with lang.rolled(self.size) as at:
                found.value = lang.select(abs(self[at]) > abs(found.value), self[at], found.value)
        return found.value


def reciprocal(x: Value) -> Value:
    """1 / x, or 0 where that would overflow: a block that small is stored as zeros."""
    return lang.select(abs(x) > 1e-37, 1.0 / x, 0.0)


def rounded_codes(x: Run, step: Value, zero: int = 0) -> Run:
    """`round(x / step) + zero`. As in ggml, a tie goes away from zero."""
    inverse = reciprocal(step)

    def code(value: Value) -> Value:
        # The float just under a half: a half itself would carry 0.49999997 up to 1.
        nudge = ((value * inverse).bitcast(I32) & -1 << 31 | 0x3EFFFFFF).bitcast(F32)
        return (value * inverse + nudge).cast(I32) + zero

    return x.codes(code)


def require(fits: Value) -> None:
    """Reports an overflow unless `fits`. One element out of range would silently spoil the whole block's scale."""
    with lang.when(~fits):
        lang.report_overflow()
