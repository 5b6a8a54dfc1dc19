"""The attention cache's pages: who holds which, and the memory behind them."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggjit import dtypes
from ggjit.backends import Device
from ggjit.kernels.paging import PAGE

DTYPE = dtypes.F16
FIRST_PAGES = 16


@dataclass(eq=False)
class History:
    """One sequence: the tokens that the cache holds for it, and its pages in order."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


class Cache:
    """A buffer of pages for each layer. It grows as sequences do, so a long context costs nothing until it is used."""

    def __init__(self, device: Device, page_shapes: Sequence[tuple[int, ...]]) -> None:
        self._device = device
        self._page_bytes = [DTYPE.nbytes(math.prod(shape)) for shape in page_shapes]
        self.buffers = [device.allocate(FIRST_PAGES * nbytes) for nbytes in self._page_bytes]
        self.pages = FIRST_PAGES
        self._taken = 0  # pages below this have been handed out, and are either held or in `_free`
        self._free: list[int] = []

    def reserve(self, history: History, tokens: int) -> None:
        """Makes room for the history to hold `tokens` in all."""
        while len(history.pages) * PAGE < tokens:
            if not self._free:
                if self._taken == self.pages:
                    self._grow()
                self._taken += 1
                self._free.append(self._taken - 1)
            history.pages.append(heapq.heappop(self._free))

    def truncate(self, history: History, tokens: int) -> None:
        """Forgets all but the first `tokens` tokens."""
        del history.tokens[tokens:]
        while len(history.pages) > -(-tokens // PAGE):
            heapq.heappush(self._free, history.pages.pop())

    def _grow(self) -> None:
        pages = self.pages + self.pages // 2
        for layer, nbytes in enumerate(self._page_bytes):  # a layer at a time, so that little is held twice
            larger = self._device.allocate(pages * nbytes)
            self._device.copy(larger, self.buffers[layer], self.pages * nbytes)
            self.buffers[layer] = larger
        self.pages = pages
