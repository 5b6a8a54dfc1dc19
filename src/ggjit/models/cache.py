"""The attention cache's pages: who holds which, and the memory behind them."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggjit import dtypes
from ggjit.backends import Device
from ggjit.errors import OutOfMemoryError
from ggjit.kernels.paging import PAGE

DTYPE = dtypes.F16
FIRST_PAGES = 16


@dataclass(eq=False)
class History:
    """One sequence: the tokens that the cache holds for it, and its pages in order."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)

    def truncate(self, tokens: int) -> None:
        """Forgets all but the first `tokens` tokens."""
        del self.tokens[tokens:]
        del self.pages[-(-tokens // PAGE) :]


class Cache:
    """A buffer of pages for each layer. It grows as sequences do, so a long context costs nothing until it is used.

    A page is free when no living history lists it. Nothing has to be handed back, so no interruption can lose a page.
    """

    def __init__(self, device: Device, page_shapes: Sequence[tuple[int, ...]]) -> None:
        self._device = device
        self._page_bytes = [DTYPE.nbytes(math.prod(shape)) for shape in page_shapes]
        self.pages = FIRST_PAGES
        self.buffers = [device.allocate(self.pages * nbytes) for nbytes in self._page_bytes]
        self._holders: weakref.WeakSet[History] = weakref.WeakSet()
        self._free: list[int] = []  # some of the free pages, lowest last

    def reserve(self, history: History, tokens: int) -> None:
        """Makes room for the history to hold `tokens` in all."""
        missing = -(-tokens // PAGE) - len(history.pages)
        if missing <= 0:
            return
        self._holders.add(history)
        if missing > len(self._free):
            held = set[int]().union(*(holder.pages for holder in self._holders))
            if len(held) + missing > self.pages:
                self._grow(len(held) + missing)
            self._free = [page for page in reversed(range(self.pages)) if page not in held]
        for _ in range(missing):
            history.pages.append(self._free.pop())

    def _grow(self, needed: int) -> None:
        for pages in (max(needed, self.pages + self.pages // 2), needed):  # with room to spare if there is any
            try:
                for layer, nbytes in enumerate(self._page_bytes):  # a layer at a time, so that little is held twice
                    larger = self._device.allocate(pages * nbytes)
                    self._device.copy(larger, self.buffers[layer], self.pages * nbytes)
                    self.buffers[layer] = larger
            except OutOfMemoryError as error:
                reason = str(error)
            else:
                self.pages = pages
                return
        raise OutOfMemoryError(
            f"the attention cache cannot grow to {needed * PAGE:,} tokens, "
            f"which take {needed * sum(self._page_bytes):,} bytes: {reason}"
        )
