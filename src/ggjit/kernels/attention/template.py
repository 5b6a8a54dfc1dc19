"""What the attention templates, cpu.py and gpu.py, are written against.

Attention is cut into tasks. A `Task` is a few queries that share a key head, and one split of their keys. It reads keys
and values from a `KVSource`, and its `Scoring` modifies and masks the scores. paged.py makes the tasks for the paged
and latent caches, and flash.py those for plain tensors.

Splits run in parallel. Each leaves a partial result for each query: the weighted sum of values, then the largest score
and the sum of weights. A later step merges them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ggjit import lang
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.attention.scoring import Scoring
from ggjit.kernels.core.operands import LOWEST, Column, View
from ggjit.lang import Index, Value

TAIL = 16  # floats after a partial result's sum: two are used, and the rest keep the next one aligned


class KVSource(ABC):
    """The keys and values of one key head. A key lies in a slot of a page, and `half` is KEY or VALUE."""

    key_size: int
    value_size: int
    # A page's keys lie as (D, PAGE). Otherwise each key is a row, and slots count on past the end of a page.
    transposed = False
    values_in_keys = False  # a value is the start of its key
    sparse = False  # a hidden key may hold anything, even NaN, and many may be hidden
    has_gaps = False  # it is sparse, and some keys do not exist
    block: int | None = None  # dimensions that share a `scale`, if the elements are codes
    anchored = False  # a block of a key also has a `share` of the first key of its page
    load_width = 1  # dimensions of a key that a GPU's thread loads at once
    stretch: int  # keys that a CPU takes between updates of the softmax, which fixes the order of its sums

    @abstractmethod
    def page(self, number: Value) -> Value:
        """The page that holds the keys from position `number` * PAGE on."""

    @abstractmethod
    def element(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        """In f32. The slot or the dimension may be a vector."""

    def locate(self, key: Value) -> tuple[Value, Value]:
        """A key's page and slot. A sparse source gives page 0, and slot -1 for a key that does not exist."""
        return self.page(key // PAGE), key % PAGE

    def scale(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        raise NotImplementedError

    def share(self, page: Value, slot: Value, d: Value) -> Value:
        raise NotImplementedError

    def decoder(self, page: Value, half: int, slot: Value, block: Value) -> Column:
        """From a dimension to its number, within the block that has the dimension `block`."""
        return lambda d: self.element(page, half, slot, d)

    def prefetch(self, page: Value, half: int, part: Value) -> None:  # noqa: B027
        """Hints at one of `key_size` equal parts of a page's keys or values."""

    def prefetch_rows(self, key_row: Value, value_row: Value) -> None:  # noqa: B027
        """Hints at one key and one value. A source has this or `prefetch`."""


class Task(ABC):
    """The work of a CPU's thread or a GPU's workgroup. Its queries are rows, numbered by token and then head."""

    source: KVSource
    scoring: Scoring
    scale: Value
    out: View
    final = False  # this split is the only one, so its sums are divided by their weights, and have no tail
    capacity: int  # the most rows
    rows: Value
    group: int  # adjacent rows that have the same `span`
    start: Value  # of the split's keys; PAGE divides it
    stop: Value

    @abstractmethod
    def query(self, row: Value) -> Sequence[tuple[int, int, Column]]:
        """Its parts: the first dimension of each, its size and its elements. A whole workgroup calls this together."""

    @abstractmethod
    def head(self, row: Value) -> Value: ...

    @abstractmethod
    def position(self, row: Value) -> Value:
        """What `scoring` knows the query by."""

    @abstractmethod
    def result(self, row: Value) -> tuple[Value, ...]:
        """The indices of its row in `out`."""

    def span(self, number: Index) -> tuple[Value, Value]:
        """The first and last keys that one `group` of rows sees. Only over transposed keys is that less than all."""
        return self.start, self.stop - 1

    def bias(self, position: Value, key: Value, slot: Value) -> Value:
        """The mask's bias, which is also LOWEST for a key that does not exist."""
        bias = self.scoring.bias(position, key)
        return lang.select(slot < 0, LOWEST, bias) if self.source.has_gaps else bias

    def store_sum(self, at: Sequence[Value], d: Value, total: Value, weight: Value) -> None:
        self.out[*at, d] = total * (1.0 / weight) if self.final else total

    def store_tail(self, at: Sequence[Value], peak: Value, weight: Value) -> None:
        if not self.final:
            self.out[*at, self.source.value_size], self.out[*at, self.source.value_size + 1] = peak, weight
