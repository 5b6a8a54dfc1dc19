"""The paged and latent attention caches: their layouts, which pages a token sees, and the kernels that write them.

A paged cache is (pages, kv_heads, 2, PAGE * D). Within a page, keys lie as (D, PAGE) and values as (PAGE, D). Adjacent
lanes or threads then take adjacent keys when scoring, and adjacent dimensions when summing, so no sum crosses lanes.

A Q8_0 cache is (pages, kv_heads, 2, 17 * D) of i16. Its codes are bytes, in that same order. After them come f16 scales
as (D / BLOCK, PAGE): one for each BLOCK dimensions of a token.

A latent cache is (pages, PAGE, rank + rope). A token's row is every head's key, and its first `rank` numbers are every
head's value too.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from ggjit import dtypes, lang
from ggjit.dtypes.encoding import Run, rounded_codes
from ggjit.kernels.core.grid import gather, is_gpu, row_slices
from ggjit.kernels.core.operands import Column, Operand, Row, View, check, checked
from ggjit.kernels.core.sources import Source
from ggjit.lang import Index, Value

PAGE = 32  # tokens
BLOCK = 32  # dimensions that share a scale
KEY, VALUE = 0, 1  # the halves of a page
CODED = dtypes.I16  # the type of a Q8_0 cache
SPLIT_PAGES = 4  # a split of fewer pages costs more to start and merge than it saves
SPLIT_TOKENS = 32  # on a GPU, each this many tokens in a batch make a split SPLIT_PAGES longer
BATCH_SPLITS = 2048  # the most on a GPU, for all tokens together: even an unused split has a workgroup to start
HALF_LIMIT = 65520.0  # the least number that rounds to infinity in f16


def most_splits(most: Index, tokens: Value) -> Index:
    return lang.clamp(BATCH_SPLITS // lang.maximum(tokens, 1), 1, most) if is_gpu() else most


class KeyRange:
    """The positions that a token sees: from `first` up to and including `last`.

    On a CPU, how they are cut into splits depends on nothing else, so a token's result is the same in any batch. A GPU
    is kept busy by a prompt's `tokens`, so there a batch of 512 splits only contexts of more than 2,048.
    """

    def __init__(self, position: Value, last: Value, window: Value) -> None:
        self.first, self.last = lang.clamp(position - window + 1, 0, last), last
        self._page = self.first // PAGE
        self._pages = last // PAGE - self._page + 1

    def has_pages_of(self, other: KeyRange) -> Value:
        return self._page.eq(other._page) & self._pages.eq(other._pages)

    def splits(self, most: Index, tokens: Value) -> Value:
        length = lang.maximum(tokens // SPLIT_TOKENS, 1) * SPLIT_PAGES if is_gpu() else SPLIT_PAGES
        return lang.clamp((self._pages - 1) // length + 1, 1, most_splits(most, tokens))

    def split(self, number: Value, most: int, tokens: Value) -> tuple[Value, Value, Value]:
        """Whether a split is used, its first page, and the page after its last."""
        used = self.splits(most, tokens)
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

    def key_range(self, last: Value | None, window: Value) -> KeyRange:
        last = self.position if last is None else checked(last, self._table.shape[1] * PAGE)
        return KeyRange(self.position, last, window)


def storable(x: Value, dtype: dtypes.DType) -> Value:
    """A number that is too large for a cache becomes NaN, which reaches the result of every token that sees it.

    Infinity would not do: a key could score minus infinity, and be left out in silence.
    """
    return x if dtype == dtypes.F32 else lang.select(abs(x) < HALF_LIMIT, x, math.nan)


class Cache:
    """The content of a paged cache. A slot or a dimension may be a vector of them."""

    def __init__(self, source: Source, size: Index, writable: bool = False) -> None:
        self._view, self._size = View(source, writable), size
        self.shape, self.quantized = self._view.shape, source.dtype == CODED

    def _number(self, half: int, slot: Index, d: Index) -> Value:
        return lang.index(d) * PAGE + slot if half == KEY else lang.index(slot) * self._size + d

    def _start(self, page: Value, head: Value, half: int) -> Value:
        return self._view.place((page, head, half, 0)) * self._view.dtype.size

    def _scale_at(self, page: Value, head: Value, half: int, slot: Index, d: Value) -> Value:
        return (d // BLOCK * PAGE + slot) * 2 + (self._start(page, head, half) + self._size * PAGE)

    def element(self, page: Value, head: Value, half: int, slot: Index, d: Index) -> Value:
        """In f32. A quantized cache gives a code, which is still to be multiplied by its `scale`."""
        number = self._number(half, slot, d)
        if self.quantized:
            return self._view.buffer.load(lang.I32, number + self._start(page, head, half), 1).cast(lang.F32)
        return Operand(self._view.source)[page, head, half, number]

    def scale(self, page: Value, head: Value, half: int, slot: Index, d: Value) -> Value:
        return lang.from_half(self._view.buffer.load(lang.U32, self._scale_at(page, head, half, slot, d), 2))

    def prefetch(self, page: Value, head: Value, half: int, d: Value) -> None:
        """Hints at one of D equal parts of a page's keys or values. In f16 that is a cache line."""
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


def write(output: Source, keys: Source, values: Source, *batch: Source) -> None:
    """Stores (T, kv_heads, D) keys and values at their tokens' positions."""
    k, v = Operand(keys), Operand(values)
    cache = Cache(output, k.shape[2], writable=True)
    with row_slices(
        (*k.shape[:2], k.shape[2] // BLOCK) if cache.quantized else k.shape, k.reduces or v.reduces
    ) as mine:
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


def write_latents(output: Source, latents: Source, keys: Source, *batch: Source) -> None:
    """Stores (T, rank) latents and (T, rope) keys side by side at their tokens' positions."""
    cache, parts = View(output, writable=True), (Operand(latents), Operand(keys))
    with row_slices((parts[0].shape[0], cache.shape[2]), whole_rows=True) as mine:
        pages = Pages(mine.outer[0], cache.shape[0], *batch)
        (page, good), slot = pages.own(), pages.position % PAGE
        rows = [part.row(mine.outer) for part in parts]

        def copy(row: Row, start: Value) -> None:
            def store(d: Value, x: Value) -> None:
                cache[page, slot, d + start] = storable(x, cache.dtype)

            replace(mine, stop=row.size).each(row.f32, store)

        with lang.when(good):
            copy(rows[0], lang.index(0))
            copy(rows[1], rows[0].size)
