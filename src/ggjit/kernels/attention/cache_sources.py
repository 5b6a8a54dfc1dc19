"""The caches, as attention's templates read them."""

import math

from ggjit import lang
from ggjit.kernels.attention.cpu import LINE
from ggjit.kernels.attention.paged_cache import KEY, PAGE, Pages, place_in_page
from ggjit.kernels.attention.quantized_cache import NIBBLES, CodedPage, Coding
from ggjit.kernels.attention.template import KVSource
from ggjit.kernels.core.operands import Column, Operand, Row, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import Value


class PagedSource(KVSource):
    transposed = True
    stretch = 3 * PAGE  # what is prefetched for a longer one has left the first-level cache by the time it is read

    def __init__(self, source: Source, size: int, pages: Pages, head: Value) -> None:
        self.cache, self.pages, self.head, self.key_size, self.value_size = View(source), pages, head, size, size

    def page(self, number: Value) -> Value:
        return self.pages[number]

    def element(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        return Operand(self.cache.source)[page, self.head, half, place_in_page(half, slot, d, self.key_size)]

    def prefetch(self, page: Value, half: int, part: Value) -> None:
        self.cache.buffer.prefetch(self.cache.place((page, self.head, half, part * PAGE)) * self.cache.dtype.size)


class QuantizedSource(PagedSource):
    def __init__(self, source: Source, size: int, pages: Pages, head: Value, coding: Coding) -> None:
        super().__init__(source, size, pages, head)
        self.coding, self.block, self.anchored = coding, coding.block, coding.bits == 4
        self.load_width = NIBBLES if coding.bits == 4 else 1

    def _half(self, page: Value, half: int) -> CodedPage:
        return CodedPage(self.cache, (page, self.head, half), self.coding, self.key_size, half == KEY)

    def element(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        return self._half(page, half).code(slot, d)

    def scale(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        return self._half(page, half).scale(slot, d)

    def share(self, page: Value, slot: Value, d: Value) -> Value:
        return self._half(page, KEY).share(slot, d)

    def decoder(self, page: Value, half: int, slot: Value, block: Value) -> Column:
        return self._half(page, half).decoder(slot, block)

    def prefetch(self, page: Value, half: int, part: Value) -> None:
        self._half(page, half).prefetch(part)


class LatentSource(KVSource):
    values_in_keys = True
    stretch = PAGE

    def __init__(self, source: Source, rank: int, rope: int, pages: Pages, coding: Coding | None) -> None:
        self.cache, self.pages, self.key_size, self.value_size = View(source), pages, rank + rope, rank
        self.coding, self.load_width = coding, math.gcd(self.key_size, 8)

    def page(self, number: Value) -> Value:
        return self.pages[number]

    def element(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        if self.coding:
            return CodedPage(self.cache, (page,), self.coding, self.key_size, False).decoder(slot, d)(d)
        return Operand(self.cache.source).row((page, slot)).f32(d)

    def prefetch(self, page: Value, half: int, part: Value) -> None:
        view = self.cache
        if self.coding:
            return CodedPage(view, (page,), self.coding, self.key_size, False).prefetch(part)
        for offset in range(0, PAGE * view.dtype.size, 4 * LINE):
            view.buffer.prefetch((view.place((page, 0, 0)) + part * PAGE) * view.dtype.size + offset)

    def prefetch_row(self, page: Value, slot: Value) -> None:
        view = self.cache
        row_bytes = self.key_size * (self.coding.bits if self.coding else 8 * view.dtype.size) // 8
        for offset in range(0, row_bytes, 4 * LINE):
            view.buffer.prefetch(view.place((page, 0, 0)) * view.dtype.size + slot * row_bytes + offset)


class PickedSource(KVSource):
    """The keys of another source that are listed for one token. Key n is the nth of that list.

    If a key stands for `ratio` tokens, the list counts in those, and a key lies in the page of its last token.
    """

    stretch = PAGE

    def __init__(self, whole: KVSource, pages: Pages, picks: Row, ratio: int) -> None:
        self.whole, self.pages, self.picks, self.ratio = whole, pages, picks, ratio
        self.key_size, self.value_size, self.values_in_keys = whole.key_size, whole.value_size, whole.values_in_keys
        self.load_width = whole.load_width

    def page(self, number: Value) -> Value:
        return number

    def locate(self, key: Value) -> tuple[Value, Value]:
        return lang.index(0), key

    def _place(self, key: Value) -> tuple[Value, Value]:
        pick = lang.maximum(lang.index(self.picks[lang.minimum(key, self.picks.size - 1)]), 0)
        position = pick * self.ratio + (self.ratio - 1)
        return self.pages.clamped(position // PAGE), position % PAGE // self.ratio

    def element(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        page, slot = self._place(page * PAGE + slot)
        return self.whole.decoder(page, half, slot, d)(d)

    def prefetch_rows(self, key_row: Value, value_row: Value) -> None:
        if isinstance(self.whole, LatentSource):
            self.whole.prefetch_row(*self._place(key_row))
