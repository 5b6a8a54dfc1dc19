"""The paged attention cache: its layout, the kernel that writes it, and what the attention schedules share.

A cache is (pages, kv_heads, 2, PAGE * D). Within a page, keys lie as (D, PAGE) and values as (PAGE, D): adjacent lanes
or threads then take adjacent keys when scoring, and adjacent dimensions when summing, so neither sums across lanes.

A Q8_0 cache is (pages, kv_heads, 2, 17 * D) of i16. Its codes are bytes, in that same order. After them come f16 scales
as (D / BLOCK, PAGE): one for each BLOCK dimensions of a token.

A token's keys are cut into splits that run in parallel. Each leaves a partial result: its weighted sum of values, then
its largest score and its sum of weights. The cut depends only on which positions the token sees, so its result is the
same in any batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ggjit import dtypes, lang
from ggjit.dtypes.encoding import Run, rounded_codes
from ggjit.kernels.core.grid import gather, share
from ggjit.kernels.core.operands import Column, Operand, View, check, checked, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import Index, Value

PAGE = 32  # tokens
BLOCK = 32  # dimensions that share a scale
KEY, VALUE = 0, 1  # the halves of a page
CODED = dtypes.I16  # the type of a Q8_0 cache
SPLIT_PAGES = 4  # a split of fewer pages costs more to start and merge than it saves
TAIL = 16  # floats after a partial result's sum: two are used, and the rest keep the next one aligned
LARGEST_EXPONENT = 80.0  # of a sink's weight, which then stays finite
HALF_LIMIT = 65520.0  # the least number that rounds to infinity in f16
MOST_HEADS = 8  # in a task: each takes registers, and shared or private memory


@dataclass(frozen=True)
class Heads:
    size: int
    group: int  # query heads that one task takes, all of one key head
    groups: int  # for each key head
    splits: int

    @staticmethod
    def of(size: int, per_key_head: int, splits: int, most: int = MOST_HEADS) -> Heads:
        group = max(count for count in range(1, most + 1) if per_key_head % count == 0)
        return Heads(size, group, per_key_head // group, splits)


class Sight:
    """The positions that a token sees: from `first` up to and including `last`."""

    def __init__(self, position: Value, last: Value, window: Value) -> None:
        self.first, self.last = lang.clamp(position - window + 1, 0, last), last
        self._page = self.first // PAGE
        self._pages = last // PAGE - self._page + 1

    def has_pages_of(self, other: Sight) -> Value:
        return self._page.eq(other._page) & self._pages.eq(other._pages)

    def splits(self, most: Index) -> Value:
        return lang.clamp((self._pages - 1) // SPLIT_PAGES + 1, 1, most)

    def split(self, number: Value, most: int) -> tuple[Value, Value, Value]:
        """Whether a split is used, its first page, and the page after its last."""
        used = self.splits(most)
        first, end = (self._page + each * self._pages // used for each in (number, number + 1))
        return number < used, first, end


class Pages:
    """Where one token's sequence lies in the cache."""

    def __init__(self, token: Value, pages: Value, positions: Source, sequences: Source, table: Source) -> None:
        self._table, self._pages = Operand(table), pages
        self.sequence, good_sequence = check(Operand(sequences)[token], self._table.shape[0])
        self.position, good_position = check(Operand(positions)[token], self._table.shape[1] * PAGE)
        self._good = good_sequence & good_position

    def __getitem__(self, number: Value) -> Value:
        return checked(self._table[self.sequence, number], self._pages)

    def own(self) -> tuple[Value, Value]:
        """The token's own page, and whether every index on the way to it was good."""
        page, good = check(self._table[self.sequence, self.position // PAGE], self._pages)
        return page, good & self._good

    def sight(self, last: Value | None, window: Value) -> Sight:
        last = self.position if last is None else checked(last, self._table.shape[1] * PAGE)
        return Sight(self.position, last, window)


def storable(x: Value, dtype: dtypes.DType) -> Value:
    """A number that is too large for a cache becomes NaN, which reaches the result of every token that sees it.

    Infinity would not do: a key could score minus infinity, and be left out in silence.
    """
    return x if dtype == dtypes.F32 else lang.select(abs(x) < HALF_LIMIT, x, math.nan)


class Cache:
    """The pages' content. A slot or a dimension may be a vector of them."""

    def __init__(self, source: Source, size: Index, writable: bool = False) -> None:
        self._view, self._size = View(source, writable), size
        self.shape, self.quantized = self._view.shape, source.dtype == CODED

    @property
    def run(self) -> Index:
        """Dimensions that need no change of scale."""
        return BLOCK if self.quantized else self._size

    def _number(self, half: int, slot: Index, d: Index) -> Value:
        return lang.index(d) * PAGE + slot if half == KEY else lang.index(slot) * self._size + d

    def _start(self, page: Value, head: Value, half: int) -> Value:
        return self._view.place((page, head, half, 0)) * self._view.dtype.size

    def _scale_at(self, page: Value, head: Value, half: int, slot: Index, d: Value) -> Value:
        return (d // BLOCK * PAGE + slot) * 2 + (self._start(page, head, half) + self._size * PAGE)

    def element(self, page: Value, head: Value, half: int, slot: Index, d: Index) -> Value:
        """In f32. That of a quantized cache is still to be multiplied by its `scale`."""
        number = self._number(half, slot, d)
        if self.quantized:
            return self._view.buffer.load(lang.I32, number + self._start(page, head, half), 1).cast(lang.F32)
        return Operand(self._view.source)[page, head, half, number]

    def scale(self, page: Value, head: Value, half: int, slot: Index, d: Value) -> Value:
        return lang.from_half(self._view.buffer.load(lang.U32, self._scale_at(page, head, half, slot, d), 2))

    def prefetch(self, page: Value, head: Value, half: int, d: Value) -> None:
        """One of D equal parts of a half: in f16, a cache line."""
        part = PAGE + 2 * PAGE // BLOCK if self.quantized else PAGE * self._view.dtype.size
        self._view.buffer.prefetch(self._start(page, head, half) + d * part)

    def store(self, page: Value, head: Value, half: int, slot: Value, d: Value, x: Value) -> None:
        self._view[page, head, half, self._number(half, slot, d)] = storable(x, self._view.dtype)

    def store_block(self, page: Value, head: Value, half: int, slot: Value, first: Value, row: Column) -> None:
        """Rounds as Q8_0 does."""
        x, buffer, lanes = Run(gather(row, first, BLOCK), BLOCK), self._view.buffer, lang.capabilities().lanes
        scale = storable(x.magnitude(), CODED) / 127.0
        codes, start = rounded_codes(x, scale), self._start(page, head, half)
        buffer.store(self._scale_at(page, head, half, slot, first), lang.to_half(scale), 2)
        with lang.rolled(0, BLOCK, lanes) as at:
            some = lang.ramp(at, lanes)
            buffer.store(self._number(half, slot, some + first) + start, codes[some], 1)


class Attention:
    """(T, H, D) queries to (splits, T, H, D + TAIL) partial results: what a schedule is given."""

    def __init__(self, output: Source, queries: Source, cache: Source, *rest: Source, heads: Heads) -> None:
        self.out, self.q, self.cache, self.heads = (
            View(output, writable=True),
            Operand(queries),
            Cache(cache, heads.size),
            heads,
        )
        self._batch, self._limits = rest[:3], rest[3:-2]
        self.scale, self._window = map(scalar, rest[-2:])
        # Tokens last, since neighbours then read the same pages.
        self.grid = (self.cache.shape[1] * heads.groups, heads.splits, self.q.shape[0])

    def pages(self, token: Value) -> tuple[Pages, Sight]:
        pages = Pages(token, self.cache.shape[0], *self._batch)
        return pages, pages.sight(Operand(self._limits[0])[token] if self._limits else None, self._window)


def write(output: Source, keys: Source, values: Source, *batch: Source) -> None:
    """Stores (T, kv_heads, D) keys and values at their tokens' positions."""
    k, v = Operand(keys), Operand(values)
    cache = Cache(output, k.shape[2], writable=True)
    with share((*k.shape[:2], k.shape[2] // BLOCK) if cache.quantized else k.shape, k.reduces or v.reduces) as mine:
        token, head = mine.outer
        pages = Pages(token, cache.shape[0], *batch)
        (page, good), slot = pages.own(), pages.position % PAGE
        rows = k.row(mine.outer), v.row(mine.outer)
        with lang.when(good):
            for half, row in enumerate(rows):
                if cache.quantized:
                    with mine.loop() as block:
                        cache.store_block(page, head, half, slot, block * BLOCK, row.f32)
                else:
                    mine.each(row.f32, functools.partial(cache.store, page, head, half, slot))


def merge(
    at: Sequence[Value], partial: Operand, sinks: Operand | None, places: Sequence[Operand], window: Value, size: int
) -> Value:
    """An element of the (T, heads * size) result, from the (splits, T, heads, size + TAIL) partial results.

    `places` are the positions, and then the limits if there are any.
    """
    token, head, dimension = at[0], at[1] // size, at[1] % size

    def split(number: Index) -> list[Value]:
        return [partial[number, token, head, column] for column in (dimension, size, size + 1)]

    total, peak, weight = map(lang.Var, split(0))
    position, last = (lang.maximum(lang.index(each[token]), 0) for each in (places[0], places[-1]))
    with lang.loop(1, Sight(position, last, window).splits(partial.shape[0])) as number:
        its_total, its_peak, its_weight = split(number)
        higher = its_peak > peak.value
        shrink = lang.exp(-abs(its_peak - peak.value))
        old, new = lang.select(higher, shrink, 1.0), lang.select(higher, 1.0, shrink)
        total.value = total.value * old + its_total * new
        weight.value = weight.value * old + its_weight * new
        peak.value = lang.maximum(its_peak, peak.value)
    if sinks is not None:
        weight.value += lang.exp(lang.minimum(sinks[head].cast(lang.F32) - peak.value, LARGEST_EXPONENT))
    return total.value * (1.0 / weight.value)
