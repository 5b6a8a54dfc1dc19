"""The KV cache: what each layer stores, and which pages and slots each sequence has.

There are three pools. Attention stores `PAGE` tokens in each of its "pages" (vLLM's blocks). Sliding-window attention
has its own "window" pages, and frees those behind the window. A recurrent layer stores its state in one of the "slots":
a pass reads one slot and writes another, so a snapshot copies nothing and a failed pass corrupts nothing. Sequences
with a common prefix share pages and slots.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from ggjit.dtypes import F32, DType
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.ops.paged_attention import float_shape

Pool = Literal["pages", "window", "slots"]
POOLS: tuple[Pool, ...] = get_args(Pool)
SequenceKey = tuple[bool, tuple[float, ...]]

FIRST_PAGES = 16
FIRST_SIZES: Mapping[Pool, int] = {"pages": FIRST_PAGES, "window": FIRST_PAGES, "slots": 3}
ZERO_SLOT = 0  # the slot of a sequence that has no tokens: all zeros, and never written
NO_PAGE = -1  # in place of a page that has left the window
MAX_SNAPSHOTS = 4  # per sequence: the first, which is likely to follow a system prompt, and the latest ones


@dataclass(frozen=True, eq=False)
class CacheSpec:
    """Describes one cache tensor of a layer. `shape` is that of a single page or slot."""

    layer: str
    pool: Pool
    shape: tuple[int, ...]
    dtype: DType
    window: int = 0  # tokens that a sliding window sees, the newest among them
    optional: bool = False  # its layer also runs without it, on whole sequences, as training needs

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    def widened(self) -> CacheSpec:
        """The same state, stored as f32."""
        return replace(self, shape=float_shape(self.shape, self.dtype), dtype=F32)

    def nbytes_for(self, tokens: int) -> int:
        """The fewest bytes that one sequence of that length needs."""
        cached = min(tokens, self.window + 2 * PAGE) if self.window else tokens
        return self.nbytes * (FIRST_SIZES["slots"] if self.pool == "slots" else -(-cached // PAGE))


@dataclass(frozen=True)
class Snapshot:
    """A length that a sequence can roll back to, with the slot and the window pages that it had then."""

    tokens: int = 0
    slot: int = ZERO_SLOT
    window: tuple[int, ...] = ()
    min_length: int = 0
    passing: bool = False  # kept only until the next snapshot, to undo rejected draft tokens


@dataclass(eq=False)
class SequenceState:
    """A sequence's cached tokens, and its page tables.

    Fields that must agree are changed in one call, so that Ctrl-C cannot leave them inconsistent.
    """

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    window: list[int] = field(default_factory=list)
    min_length: int = 0  # the shortest length whose window is still in the window pages
    slot: int = ZERO_SLOT
    next_slot: int = ZERO_SLOT  # the slot that the next pass writes
    snapshots: list[Snapshot] = field(default_factory=list)
    shared: int = 0  # copy-on-write: a page is copied before a position below this is written
    short: bool = False  # its keys are rotated by LongRoPE's short factors; see `Executor.is_short`
    adapters: tuple[float, ...] = ()  # the scale of each adapter and control vector; empty for those of the load

    @property
    def key(self) -> SequenceKey:
        """What its cache depends on, besides its tokens."""
        return self.short, self.adapters

    def snapshot(self, passing: bool = False) -> None:
        """Makes the present length one that `truncate` can return to."""
        earlier = [each for each in self.snapshots if not each.passing and (passing or each.tokens < len(self.tokens))]
        if len(earlier) >= MAX_SNAPSHOTS and not passing:
            del earlier[1]
        self.snapshots = [*earlier, Snapshot(len(self.tokens), self.slot, tuple(self.window), self.min_length, passing)]

    def reach(self, tokens: int) -> int:
        """The length that `truncate` would leave. Recurrent states and freed windows can only return to a snapshot."""
        return last.tokens if (last := self._snapshot_for(tokens)) else min(tokens, len(self.tokens))

    def truncate(self, tokens: int) -> None:
        """Rolls back to at most `tokens` tokens."""
        changes: dict[str, object] = {}
        window = self.window
        if last := self._snapshot_for(tokens):
            tokens, window = last.tokens, list(last.window)
            changes = {"slot": last.slot, "min_length": last.min_length}
            if last.window:  # other sequences may share those pages by now
                changes["shared"] = max(self.shared, tokens + 1)
        pages, snapshots = -(-tokens // PAGE), [each for each in self.snapshots if each.tokens <= tokens]
        vars(self).update(
            changes, tokens=self.tokens[:tokens], pages=self.pages[:pages], window=window[:pages], snapshots=snapshots
        )

    def clear(self) -> None:
        """Frees all that it holds, even if a traceback keeps it alive."""
        self.truncate(0)
        self.settle()

    def at(self, tokens: int) -> SequenceState:
        """A settled copy, rolled back to at most `tokens` tokens, with the same pages."""
        earlier = replace(self)
        earlier.truncate(tokens)
        earlier.settle()
        return earlier

    def settle(self) -> None:
        """Frees the pages, slot and temporary snapshots that only a further pass would need."""
        self.truncate(len(self.tokens))
        self.snapshots, self.next_slot = [each for each in self.snapshots if not each.passing], ZERO_SLOT

    def _snapshot_for(self, tokens: int) -> Snapshot | None:
        if tokens >= len(self.tokens) or (self.slot == ZERO_SLOT and tokens >= self.min_length):
            return None
        return next((each for each in reversed(self.snapshots) if each.tokens <= tokens), Snapshot())

    def advance(self, tokens: Sequence[int]) -> None:
        """Appends the tokens that a pass has just read."""
        vars(self).update(tokens=[*self.tokens, *tokens], slot=self.next_slot, next_slot=ZERO_SLOT)

    def held(self, pool: Pool) -> list[int]:
        if pool == "window":
            return [*self.window, *(page for each in self.snapshots for page in each.window)]
        return self.pages if pool == "pages" else [self.slot, self.next_slot, *(each.slot for each in self.snapshots)]

    def renumber(self, pool: Pool, moved: Mapping[int, int]) -> None:
        """Follows the pages or slots that have been copied to other places."""

        def new(numbers: Iterable[int]) -> list[int]:
            return [moved.get(number, number) for number in numbers]

        if pool == "pages":
            self.pages = new(self.pages)
        elif pool == "window":
            snapshots = [replace(each, window=tuple(new(each.window))) for each in self.snapshots]
            vars(self).update(window=new(self.window), snapshots=snapshots)
        else:
            slot, next_slot, *slots = new(self.held(pool))
            snapshots = [replace(each, slot=at) for each, at in zip(self.snapshots, slots, strict=True)]
            vars(self).update(slot=slot, next_slot=next_slot, snapshots=snapshots)


def paged_pools(states: Collection[CacheSpec]) -> list[Pool]:
    """The pools for which a pass needs a page table."""
    return [pool for pool in POOLS if pool != "slots" and any(state.pool == pool for state in states)]
