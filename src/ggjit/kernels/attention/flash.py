"""What the schedules of `flash_attn_ext` share.

A query is one token of one head. Its keys are cut into splits that run in parallel, and each leaves a partial result as
in `paging`: a weighted sum of values, the largest score, and the sum of weights. The fewer the queries, the more splits
fit in the room for those.

A hidden key has the score LOWEST, and a running maximum starts at FLOOR. So its weight is 0 with no test, and no
infinity is needed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggjit import lang
from ggjit.kernels.attention.paged_cache import TAIL
from ggjit.kernels.core.grid import count, matrix_of
from ggjit.kernels.core.operands import LOWEST, Column, Operand, View, check, scalar
from ggjit.kernels.core.sources import Source, Stored
from ggjit.lang import F32, Index, Value

FLOOR = LOWEST / 2
SPLIT_KEYS = 128  # a split of fewer costs more to start and merge than it saves
MANY = 12  # queries with one key head, from which tiles of them are faster than one token at a time
LINE = 64  # bytes


@dataclass(frozen=True)
class Settings:
    """What a model fixes."""

    key_size: int
    value_size: int
    heads: int  # of one token, that share their keys, values and mask, and that one task takes
    many: bool | None  # whether there are MANY queries with one key head; None if that varies
    splits: int  # at most
    has_mask: bool
    has_rows: bool


@dataclass(frozen=True)
class Merged:
    """A query's result. A key's share in it is exp(score - peak) * inverse."""

    result: Column
    peak: Value
    inverse: Value


def splits_used(room: Index, queries: Index, keys: Index, most: int) -> Value:
    fitting = lang.index(room) // lang.maximum(lang.index(queries), 1)
    return lang.clamp(lang.minimum(fitting, lang.index(keys) // SPLIT_KEYS), 1, most)


def alibi_power(heads: int) -> int:
    """The largest power of two within the number of heads."""
    return 1 << max(heads.bit_length() - 1, 0)


def slope(head: Value, power: Value, max_bias: Value) -> Value:
    """ALiBi's factor for a head's mask. `power` is from `alibi_power`."""
    halves = lang.select(head < power, head * 2 + 2, (head - power) * 2 + 1)
    return lang.exp(halves.cast(F32) / power.cast(F32) * max_bias * (-0.5 * math.log(2)))


def capped(score: Value, softcap: Value) -> Value:
    """softcap * tanh(score), unless softcap is 0."""
    return lang.choose(softcap.eq(0.0), lambda: score, lambda: lang.tanh(score) * softcap)


def biased(score: Value, bias: Value, slope: Value) -> Value:
    """A hidden key's own score may be anything, even NaN."""
    return lang.select(is_hidden(bias), LOWEST, lang.fma(bias, slope, score))


def is_hidden(bias: Value) -> Value:
    return bias <= LOWEST


def merge(partial: Operand, query: Value, queries: Value, splits: Value, sink: Value, most: int) -> Merged:
    """Joins a query's partial results. `sink` is one more score, which has no value."""
    size, factors = partial.shape[1] - TAIL, lang.array(F32, most)
    peak = lang.Var(lang.maximum(FLOOR, sink))
    with lang.loop(splits) as split:
        peak.value = lang.maximum(partial[split * queries + query, size], peak.value)
    weight = lang.Var(lang.exp(sink - peak.value))
    with lang.loop(splits) as split:
        row = partial.row([split * queries + query])
        factors[split] = factor = lang.exp(row[size] - peak.value)
        weight.value = lang.fma(row[size + 1], factor, weight.value)
    inverse = lang.select(weight.value.bitcast(lang.U32).eq(0), 0.0, 1.0 / weight.value)

    def result(d: Value) -> Value:
        total = lang.Var(partial[query, d] * factors[0])
        with lang.loop(1, splits) as split:
            total.value = lang.fma(partial[split * queries + query, d], factors[split], total.value)
        return total.value * inverse

    return Merged(result, peak.value, inverse)


class Flash:
    """(..., H, T, DK) queries, keys, values, a mask and a list of rows, to (room, DV + TAIL) partial results."""

    def __init__(self, output: Source, *sources: Source, settings: Settings) -> None:
        self.out, self.settings, rest = View(output, writable=True), settings, iter(sources)
        self.q, self.k, self.v = (Operand(next(rest)) for _ in range(3))
        self.mask = View(next(rest)) if settings.has_mask else None
        self.rows = Operand(next(rest)) if settings.has_rows else None
        # `group` adjacent query heads have the same keys and values.
        self.scale, self.max_bias, self.softcap, self.group, self.power = map(scalar, rest)
        *self.batch, self.heads, self.tokens, _ = self.q.shape
        self.keys = self.rows.shape[-1] if self.rows else self.k.shape[-2]
        self.queries = count(self.q.shape[:-1])
        self.splits = splits_used(self.out.shape[0], self.queries, self.keys, settings.splits)

    @property
    def hides(self) -> bool:
        return self.settings.has_mask or self.settings.has_rows


class Team:
    """A task's query heads, from `head` on, and its split of their keys."""

    def __init__(self, problem: Flash, batch: Sequence[Value], head: Value, split: Value) -> None:
        self.problem, self.batch, self.head, self.split = problem, batch, head, split
        self._k, self._v = (matrix_of(x, (*batch, head), problem.q.shape) for x in (problem.k, problem.v))
        length = lang.ceil_div(problem.keys, problem.splits * 16) * 16
        self.start, self.stop = split * length, lang.minimum(split * length + length, problem.keys)

    def query(self, token: Value, head: Value, dimension: Value) -> Value:
        return self.problem.q.row((*self.batch, head, token)).f32(dimension) * self.problem.scale

    def key(self, row: Value, dimension: Value) -> Value:
        return self.problem.k.row((*self._k, row)).f32(dimension)

    def value(self, row: Value, dimension: Value) -> Value:
        return self.problem.v.row((*self._v, row)).f32(dimension)

    def row(self, key: Value) -> Value:
        """Where a key lies in K and V; -1 for padding, and for a row that does not exist."""
        if self.problem.rows is None:
            return key
        listed = lang.saturate(self.problem.rows[*self.batch, key], lang.capabilities().index)
        row = lang.Var(lang.index(-1))
        with lang.when(listed >= 0):
            _, good = check(listed, self.problem.k.shape[-2])
            row.value = lang.select(good, listed, -1)
        return row.value

    def mask_row(self, token: Value, head: Value) -> Value:
        """Where a query's row of the mask starts."""
        mask = self.problem.mask
        if mask is None:
            return lang.index(0)
        return mask.place((*(i % size for i, size in zip((*self.batch, head), mask.shape, strict=False)), token, 0))

    def bias(self, mask_row: Value, key: Value, row: Value) -> Value:
        """The mask's entry, with LOWEST for a hidden key. `row` is the key's."""
        mask, bias = self.problem.mask, lang.const(0.0, F32)
        if mask is not None:
            flat = replace(mask.source, shape=(1, 1), strides=(1, mask.source.strides[-1]), offset=0)
            bias = lang.maximum(LOWEST, Operand(flat).row([mask_row]).f32(key))
        return bias if self.problem.rows is None else lang.select(row < 0, LOWEST, bias)

    def slope(self, head: Value) -> Value:
        return slope(head, self.problem.power, self.problem.max_bias)

    def result(self, token: Value, head: Value) -> Value:
        """The row for a query's partial result."""
        problem, number = self.problem, self.split
        for i, size in zip((*self.batch, token, head), (*problem.batch, problem.tokens, problem.heads), strict=True):
            number = number * size + i
        return number

    def prefetch(self, key_row: Value, value_row: Value) -> None:
        problem, settings = self.problem, self.problem.settings
        _prefetch(problem.k.source, (*self._k, key_row, 0), settings.key_size)
        _prefetch(problem.v.source, (*self._v, value_row, 0), settings.value_size)


def _prefetch(source: Source, at: Sequence[Index], size: int) -> None:
    assert isinstance(source, Stored)
    if source.layout is None and source.strides[-1] == 1:
        view, dtype = View(source), source.dtype
        first = view.place(at) // dtype.block * dtype.size
        for offset in range(0, size * dtype.size // dtype.block, LINE):
            view.buffer.prefetch(first + offset)
