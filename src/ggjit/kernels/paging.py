"""The paged attention cache: its layout, the kernel that writes it, and what the attention schedules share.

A cache is (pages, kv_heads, 2, PAGE * D). Within a page, keys lie as (D, PAGE) and values as (PAGE, D): adjacent lanes
or threads then take adjacent keys when scoring, and adjacent dimensions when summing, so neither sums across lanes.

A token's keys are cut into splits that run in parallel. Each leaves a partial result: its weighted sum of values, then
its largest score and its sum of weights. The cut depends only on which positions the token sees, so its result is the
same in any batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggjit import lang
from ggjit.kernels.grid import share
from ggjit.kernels.operands import Operand, View, check, checked, scalar
from ggjit.kernels.sources import Source
from ggjit.lang import Index, Value

PAGE = 32  # tokens
SPLIT_PAGES = 4  # a split of fewer pages costs more to start and merge than it saves
TAIL = 16  # floats after a partial result's sum: two are used, and the rest keep the next one aligned
LARGEST_EXPONENT = 80.0  # of a sink's weight, which then stays finite
MOST_HEADS = 8  # in a task: each takes registers, and shared or private memory


@dataclass(frozen=True)
class Heads:
    size: int
    group: int  # query heads that one task takes, all of one key head
    groups: int  # for each key head
    splits: int

    @staticmethod
    def of(size: int, per_key_head: int, splits: int) -> Heads:
        group = max(count for count in range(1, MOST_HEADS + 1) if per_key_head % count == 0)
        return Heads(size, group, per_key_head // group, splits)


class Sight:
    """The positions that a token sees: from `first` up to and including `last`."""

    def __init__(self, position: Value, last: Value, window: Value) -> None:
        self.first, self.last = lang.clamp(position - window + 1, 0, last), last
        self._page = self.first // PAGE
        self._pages = last // PAGE - self._page + 1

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
        self._sequence, good_sequence = check(Operand(sequences)[token], self._table.shape[0])
        self.position, good_position = check(Operand(positions)[token], self._table.shape[1] * PAGE)
        self._good = good_sequence & good_position

    def __getitem__(self, number: Value) -> Value:
        return checked(self._table[self._sequence, number], self._pages)

    def own(self) -> tuple[Value, Value]:
        """The token's own page, and whether every index on the way to it was good."""
        page, good = check(self._table[self._sequence, self.position // PAGE], self._pages)
        return page, good & self._good

    def sight(self, last: Value | None, window: Value) -> Sight:
        last = self.position if last is None else checked(last, self._table.shape[1] * PAGE)
        return Sight(self.position, last, window)


class Attention:
    """(T, H, D) queries to (splits, T, H, D + TAIL) partial results: what a schedule is given."""

    def __init__(self, output: Source, queries: Source, cache: Source, *rest: Source, heads: Heads) -> None:
        self.out, self.q, self.cache, self.heads = View(output, writable=True), Operand(queries), Operand(cache), heads
        self._batch, self._limits = rest[:3], rest[3:-2]
        self.scale, self._window = map(scalar, rest[-2:])
        # Tokens last, since neighbours then read the same pages.
        self.grid = (self.cache.shape[1] * heads.groups, heads.splits, self.q.shape[0])

    def pages(self, token: Value) -> tuple[Pages, Sight]:
        pages = Pages(token, self.cache.shape[0], *self._batch)
        return pages, pages.sight(Operand(self._limits[0])[token] if self._limits else None, self._window)

    def prefetch(self, at: Sequence[Index]) -> None:
        view = View(self.cache.source)
        view.buffer.prefetch(view.place(at) * view.dtype.size)


def key_at(page: Value, head: Value, slot: Index, dimension: Index) -> tuple[Index, ...]:
    return page, head, 0, lang.index(dimension) * PAGE + slot


def value_at(page: Value, head: Value, slot: Index, dimension: Index, size: Index) -> tuple[Index, ...]:
    return page, head, 1, lang.index(slot) * size + dimension


def write(output: Source, keys: Source, values: Source, *batch: Source) -> None:
    """Stores (T, kv_heads, D) keys and values at their tokens' positions."""
    cache, k, v = View(output, writable=True), Operand(keys), Operand(values)
    with share(k.shape, k.reduces or v.reduces) as mine:
        token, head = mine.outer
        pages = Pages(token, cache.shape[0], *batch)
        (page, good), slot, size = pages.own(), pages.position % PAGE, k.shape[2]
        key, value = k.row(mine.outer), v.row(mine.outer)
        with lang.when(good):
            mine.each(key.f32, lambda d, x: cache.__setitem__(key_at(page, head, slot, d), x))
            mine.each(value.f32, lambda d, x: cache.__setitem__(value_at(page, head, slot, d, size), x))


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
