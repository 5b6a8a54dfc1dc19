"""The paged and latent attention caches: their layouts, which pages a token sees, and the kernels that write them.

A paged cache is (pages, kv_heads, 2, PAGE * D). Within a page, keys lie as (D, PAGE) and values as (PAGE, D). Adjacent
lanes or threads then take adjacent keys when scoring, and adjacent dimensions when summing, so no sum crosses lanes.

A latent cache is (pages, PAGE, rank + rope). A token's row is every head's key, and its first `rank` numbers are every
head's value too.

quantized_cache.py has the caches that are not of floats.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ggjit import dtypes, lang
from ggjit.kernels.core.grid import is_gpu, row_slices
from ggjit.kernels.core.operands import Operand, Row, View, check, checked
from ggjit.kernels.core.sources import Source
from ggjit.lang import Index, Value

PAGE = 32  # tokens
KEY, VALUE = 0, 1  # the halves of a page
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

    def clamped(self, number: Value) -> Value:
        """A page, with no report of a bad index, so that a loop can look it up once."""
        page = self._table[self.sequence, lang.minimum(number, self._table.shape[1] - 1)]
        return lang.clamp(lang.index(page), 0, self._pages - 1)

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


def place_in_page(half: int, slot: Index, d: Index, size: Index) -> Value:
    return lang.index(d) * PAGE + slot if half == KEY else lang.index(slot) * size + d


def write(output: Source, keys: Source, values: Source, *batch: Source) -> None:
    """Stores (T, kv_heads, D) keys and values at their tokens' positions."""
    cache, k, v = View(output, writable=True), Operand(keys), Operand(values)
    with row_slices(k.shape, k.reduces or v.reduces) as mine:
        token, head = mine.outer
        pages = Pages(token, cache.shape[0], *batch)
        (page, good), slot = pages.own(), pages.position % PAGE
        rows = k.row(mine.outer), v.row(mine.outer)
        with lang.when(good):
            for half, row in enumerate(rows):

                def store(d: Value, x: Value, half: int = half) -> None:
                    cache[page, head, half, place_in_page(half, slot, d, k.shape[2])] = storable(x, cache.dtype)

                mine.each(row.f32, store)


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
