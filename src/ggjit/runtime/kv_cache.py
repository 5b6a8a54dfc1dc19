"""The KV cache: what each layer stores, which pages and slots each sequence has, and the buffers behind them.

There are three pools. Attention stores `PAGE` tokens in each of its "pages" (vLLM's blocks). Sliding-window attention
has its own "window" pages, and frees those behind the window. A recurrent layer stores its state in one of the "slots":
a pass reads one slot and writes another, so a snapshot copies nothing and a failed pass corrupts nothing. Sequences
with a common prefix share pages and slots.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, get_args

import numpy as np

from ggjit.backends import Device
from ggjit.dtypes import F32, DType
from ggjit.errors import OutOfMemoryError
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


class Store(Protocol):
    """What a `BlockManager` needs of its buffers, which may be in other processes."""

    def grow(self, pool: Pool, size: int) -> None: ...

    def copy(self, pool: Pool, source: int, target: int) -> None: ...


class CacheBuffers:
    """A buffer for each state, on its layer's device."""

    def __init__(self, states: Mapping[CacheSpec, Device]) -> None:
        self.states, self.sizes = states, dict(FIRST_SIZES)
        self.buffers = [device.allocate(self.sizes[state.pool] * state.nbytes) for state, device in states.items()]
        for (state, device), buffer in zip(states.items(), self.buffers, strict=True):
            if state.pool == "slots":
                device.write(buffer, np.zeros(state.nbytes, np.uint8))

    def grow(self, pool: Pool, size: int) -> None:
        """Reallocates one layer at a time, so that little is held twice."""
        for at, (state, device) in enumerate(self.states.items()):
            if state.pool == pool:
                larger = device.allocate(size * state.nbytes)
                device.copy(larger, self.buffers[at], min(larger.nbytes, self.buffers[at].nbytes))
                self.buffers[at] = larger
        self.sizes[pool] = size

    def copy(self, pool: Pool, source: int, target: int) -> None:
        for (state, device), buffer in zip(self.states.items(), self.buffers, strict=True):
            if state.pool == pool:
                device.write(buffer, device.read(buffer, state.nbytes, source * state.nbytes), target * state.nbytes)


class BlockManager:
    """Allocates pages and slots to sequences. Pools grow on demand, so a long context costs nothing until it is used.

    There are no reference counts: a page or slot is free when no live sequence lists it. An interrupted request
    therefore cannot leak one.
    """

    def __init__(self, states: Collection[CacheSpec], store: Store) -> None:
        self._store, self._used = store, {state.pool for state in states}
        self._window = max((state.window for state in states), default=0)
        self.sizes = dict(FIRST_SIZES)
        self.paged = paged_pools(states)
        self.measure(states)
        self._sequences: weakref.WeakSet[SequenceState] = weakref.WeakSet()
        self._free: dict[Pool, list[int]] = {pool: [] for pool in POOLS}  # known to be free; lowest last

    def measure(self, states: Collection[CacheSpec]) -> None:
        """Records the bytes that one page or slot of each pool takes, over all layers."""
        self._unit_bytes = {pool: sum(state.nbytes for state in states if state.pool == pool) for pool in POOLS}

    def clear(self) -> None:
        """Empties every sequence, after the buffers were lost or replaced."""
        for sequence in list(self._sequences):
            vars(sequence).update(vars(SequenceState(short=sequence.short, adapters=sequence.adapters)))
        self._free, self.sizes = {pool: [] for pool in POOLS}, dict(FIRST_SIZES)

    @property
    def recurs(self) -> bool:
        return "slots" in self._used

    @property
    def forgets(self) -> bool:
        """Whether rolling a sequence back can need a snapshot."""
        return bool(self._used - {"pages"})

    @property
    def nbytes(self) -> int:
        return sum(self.sizes[pool] * self._unit_bytes[pool] for pool in POOLS)

    def held_bytes(self, sequences: Sequence[SequenceState]) -> int:
        return sum(len(_held(sequences, pool)) * self._unit_bytes[pool] for pool in self._used)

    def fork(self, sequence: SequenceState, tokens: int) -> SequenceState:
        """A new sequence that shares the first `tokens` tokens of this one, or as many as it can roll back to."""
        fork = SequenceState(
            [*sequence.tokens], [*sequence.pages], [*sequence.window], sequence.min_length, sequence.slot
        )
        fork.snapshots, (fork.short, fork.adapters) = sequence.snapshots, sequence.key
        fork.truncate(tokens)
        fork.settle()
        # The parent may go on writing in a partly filled last page; the fork must copy it first.
        sequence.shared, fork.shared = max(sequence.shared, len(fork.tokens)), len(fork.tokens) + 1
        self._sequences.add(fork)
        return fork

    def reserve(self, sequence: SequenceState, tokens: int) -> None:
        """Allocates what a pass needs, after which the sequence will hold `tokens` tokens in all."""
        self._sequences.add(sequence)
        if (start := len(sequence.tokens)) < sequence.shared:
            if start % PAGE:
                self._copy_page("pages", sequence.pages, start // PAGE)
                self._copy_page("window", sequence.window, start // PAGE)
            sequence.shared = start - start % PAGE
        pages = -(-tokens // PAGE)
        if "pages" in self._used:
            sequence.pages += self._allocate("pages", pages - len(sequence.pages))
        if "window" in self._used:
            # One page more than the window needs is kept, so that a short roll-back needs no snapshot.
            expired = (len(sequence.tokens) - self._window) // PAGE - 1
            if expired > 0 and sequence.window[expired - 1] != NO_PAGE:
                sequence.min_length, sequence.window[:expired] = expired * PAGE + self._window, [NO_PAGE] * expired
            sequence.window += self._allocate("window", pages - len(sequence.window))
        if "slots" in self._used and sequence.next_slot == ZERO_SLOT:
            (sequence.next_slot,) = self._allocate("slots", 1)

    def _copy_page(self, pool: Pool, pages: list[int], at: int) -> None:
        if pool in self._used:
            (new,) = self._allocate(pool, 1)
            self._store.copy(pool, pages[at], new)
            pages[at] = new

    def _allocate(self, pool: Pool, count: int) -> list[int]:
        if count > len(self._free[pool]):
            held = _held(self._sequences, pool) | ({ZERO_SLOT} if pool == "slots" else set())
            if (needed := len(held) + count) > self.sizes[pool]:
                self._grow(pool, needed)
            self._free[pool] = [number for number in reversed(range(self.sizes[pool])) if number not in held]
        return [self._free[pool].pop() for _ in range(count)]

    def _grow(self, pool: Pool, needed: int) -> None:
        old = self.sizes[pool]
        for size in (max(needed, old + old // 2), needed):  # with room to spare if there is any
            try:
                self._store.grow(pool, size)
            except OutOfMemoryError as error:
                reason = str(error)
            else:
                self.sizes[pool] = size
                return
        what = f"{needed:,} recurrent states" if pool == "slots" else f"{needed * PAGE:,} tokens"
        nbytes = needed * self._unit_bytes[pool]
        raise OutOfMemoryError(f"the cache cannot grow to {what}, which take {nbytes:,} bytes: {reason}")


def paged_pools(states: Collection[CacheSpec]) -> list[Pool]:
    """The pools for which a pass needs a page table."""
    return [pool for pool in POOLS if pool != "slots" and any(state.pool == pool for state in states)]


def _held(sequences: Iterable[SequenceState], pool: Pool) -> set[int]:
    return set[int]().union(*(each.held(pool) for each in sequences)) - {ZERO_SLOT if pool == "slots" else NO_PAGE}
