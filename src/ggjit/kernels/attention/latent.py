"""The latent attention cache: its layout, the kernel that writes it, and what the attention schedules share.

A cache is (pages, PAGE, rank + rope). A token's row is every head's key, and its first `rank` numbers are every head's
value too. Keys are cut into splits as in `paging`, but a lone split's result is final, and has no tail.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggjit import lang
from ggjit.kernels.attention.paged_cache import PAGE, Pages, Sight, storable
from ggjit.kernels.core.grid import share
from ggjit.kernels.core.operands import Operand, Row, View, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import Value


@dataclass(frozen=True)
class Sizes:
    rank: int
    rope: int
    splits: int

    @property
    def width(self) -> int:
        return self.rank + self.rope


class LatentAttention:
    """(T, H, rank) and (T, H, rope) queries to (splits, T, H, rank + any tail) results: what a schedule is given."""

    def __init__(
        self, output: Source, absorbed: Source, turned: Source, cache: Source, *rest: Source, sizes: Sizes
    ) -> None:
        self.out, self.cache, self.sizes = View(output, writable=True), Operand(cache), sizes
        self._queries = Operand(absorbed), Operand(turned)
        *self._batch, scale, window = rest
        self._window = scalar(window)
        self.scale, (self.tokens, self.heads, _) = scalar(scale), self._queries[0].shape

    def grid(self, group: int) -> tuple[Value | int, ...]:
        """Neighbours read the same pages."""
        return self.sizes.splits, self.tokens, lang.ceil_div(self.heads, group)

    def pages(self, token: Value) -> tuple[Pages, Sight]:
        pages = Pages(token, self.cache.shape[0], *self._batch)
        return pages, pages.sight(None, self._window)

    def query(self, token: Value, head: Value) -> list[tuple[int, Row]]:
        """Its two parts, each with the column at which it starts. The last head stands in for any beyond."""
        at = token, lang.minimum(head, self.heads - 1)
        return [(start, part.row(at)) for start, part in zip((0, self.sizes.rank), self._queries, strict=True)]

    def store_sum(self, at: Sequence[Value], column: Value, total: Value, weight: Value) -> None:
        self.out[*at, column] = total if self.sizes.splits > 1 else total * (1.0 / weight)

    def store_tail(self, at: Sequence[Value], peak: Value, weight: Value) -> None:
        if self.sizes.splits > 1:
            self.out[*at, self.sizes.rank], self.out[*at, self.sizes.rank + 1] = peak, weight


def write(output: Source, latents: Source, keys: Source, *batch: Source) -> None:
    """Stores (T, rank) latents and (T, rope) keys side by side at their tokens' positions."""
    cache, parts = View(output, writable=True), (Operand(latents), Operand(keys))
    with share((parts[0].shape[0], cache.shape[2]), whole_rows=True) as mine:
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
