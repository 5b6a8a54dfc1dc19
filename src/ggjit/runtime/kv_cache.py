"""What layers remember of a sequence, who holds which part of it, and the memory behind it.

Attention keeps pages of tokens, whether of keys and values or of latents. A sliding window keeps pages too, and lets go
of those behind it. A recurrence keeps one slot: a pass reads the sequence's slot and writes another, so a snapshot
copies nothing, and a pass that fails spoils nothing. Sequences that begin alike share their pages and slots.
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

FIRST_PAGES = 16
FIRST_SIZES: Mapping[Pool, int] = {"pages": FIRST_PAGES, "window": FIRST_PAGES, "slots": 3}
BLANK = 0  # the slot of a sequence that has no tokens: all zeros, and never written
GONE = -1  # in place of a page that has left the window
SNAPSHOTS = 4  # that a sequence keeps: its first, which is likely to follow a system prompt, and the latest


@dataclass(frozen=True, eq=False)
class State:
    """One tensor of a layer's memory: any number of pages, or of slots, of this shape."""

    layer: str
    pool: Pool
    shape: tuple[int, ...]
    dtype: DType
    window: int = 0  # tokens that a sliding window sees, the newest among them

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    def widened(self) -> State:
        """The same in f32."""
        return replace(self, shape=float_shape(self.shape, self.dtype), dtype=F32)

    def nbytes_for(self, tokens: int) -> int:
        """What one sequence of that length needs at the least."""
        kept = min(tokens, self.window + 2 * PAGE) if self.window else tokens
        return self.nbytes * (FIRST_SIZES["slots"] if self.pool == "slots" else -(-kept // PAGE))


@dataclass(frozen=True)
class Snapshot:
    tokens: int = 0
    slot: int = BLANK
    window: tuple[int, ...] = ()
    floor: int = 0
    passing: bool = False  # it serves until the next snapshot, to take back a guess


@dataclass(eq=False)
class SequenceState:
    """One sequence: the tokens that the cache holds for it, and where.

    Fields that must agree change in one call, so that Ctrl-C cannot land between them.
    """

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    window: list[int] = field(default_factory=list)
    floor: int = 0  # the fewest tokens that the window's pages can still serve
    slot: int = BLANK
    next_slot: int = BLANK  # that the coming pass writes
    snapshots: list[Snapshot] = field(default_factory=list)
    shared: int = 0  # to write at a position below this, it must first copy the page
    short: bool = False  # its keys are rotated by LongRoPE's short factors; see `Executor.is_short`

    def snapshot(self, passing: bool = False) -> None:
        """Makes the present length one that `truncate` can return to."""
        earlier = [each for each in self.snapshots if not each.passing and (passing or each.tokens < len(self.tokens))]
        if len(earlier) >= SNAPSHOTS and not passing:
            del earlier[1]
        self.snapshots = [*earlier, Snapshot(len(self.tokens), self.slot, tuple(self.window), self.floor, passing)]

    def reach(self, tokens: int) -> int:
        """What `truncate` would leave. A recurrence, or a window that has moved on, can only go to a snapshot."""
        return last.tokens if (last := self._snapshot_for(tokens)) else min(tokens, len(self.tokens))

    def truncate(self, tokens: int) -> None:
        """Rolls back to at most `tokens` tokens."""
        changes: dict[str, object] = {}
        window = self.window
        if last := self._snapshot_for(tokens):
            tokens, window = last.tokens, list(last.window)
            changes = {"slot": last.slot, "floor": last.floor}
            if last.window:  # they may be pages that it has since left to others
                changes["shared"] = max(self.shared, tokens + 1)
        pages, snapshots = -(-tokens // PAGE), [each for each in self.snapshots if each.tokens <= tokens]
        vars(self).update(
            changes, tokens=self.tokens[:tokens], pages=self.pages[:pages], window=window[:pages], snapshots=snapshots
        )

    def settle(self) -> None:
        """Lets go of what only a further pass would need."""
        self.truncate(len(self.tokens))
        self.snapshots, self.next_slot = [each for each in self.snapshots if not each.passing], BLANK

    def _snapshot_for(self, tokens: int) -> Snapshot | None:
        if tokens >= len(self.tokens) or (self.slot == BLANK and tokens >= self.floor):
            return None
        return next((each for each in reversed(self.snapshots) if each.tokens <= tokens), Snapshot())

    def advance(self, tokens: Sequence[int]) -> None:
        """After a pass has read these."""
        vars(self).update(tokens=[*self.tokens, *tokens], slot=self.next_slot, next_slot=BLANK)

    def held(self, pool: Pool) -> list[int]:
        if pool == "window":
            return [*self.window, *(page for each in self.snapshots for page in each.window)]
        return self.pages if pool == "pages" else [self.slot, self.next_slot, *(each.slot for each in self.snapshots)]


class Store(Protocol):
    """What a `Cache` needs of its memory, which may be in other processes."""

    def grow(self, pool: Pool, size: int) -> None: ...

    def copy(self, pool: Pool, source: int, target: int) -> None: ...


class Memory:
    """A buffer for each state, on its layer's device."""

    def __init__(self, states: Mapping[State, Device]) -> None:
        self.states, self.sizes = states, dict(FIRST_SIZES)
        self.buffers = [device.allocate(self.sizes[state.pool] * state.nbytes) for state, device in states.items()]
        for (state, device), buffer in zip(states.items(), self.buffers, strict=True):
            if state.pool == "slots":
                device.write(buffer, np.zeros(state.nbytes, np.uint8))

    def grow(self, pool: Pool, size: int) -> None:
        """A layer at a time, so that little is held twice."""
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


class Cache:
    """Hands out pages and slots. It grows as sequences do, so a long context costs nothing until it is used.

    A page or slot is free when no living history lists it. Nothing is handed back, so no interruption can lose one.
    """

    def __init__(self, states: Collection[State], store: Store) -> None:
        self._store, self._used = store, {state.pool for state in states}
        self._window = max((state.window for state in states), default=0)
        self.sizes = dict(FIRST_SIZES)
        self.paged = paged_pools(states)
        self.measure(states)
        self._holders: weakref.WeakSet[SequenceState] = weakref.WeakSet()
        self._free: dict[Pool, list[int]] = {pool: [] for pool in POOLS}  # some of the free ones, lowest last

    def measure(self, states: Collection[State]) -> None:
        """Notes what a page or a slot of each pool takes."""
        self._unit_bytes = {pool: sum(state.nbytes for state in states if state.pool == pool) for pool in POOLS}

    def clear(self) -> None:
        """For a store that has lost its content and starts afresh. Every history is left with no tokens."""
        for history in list(self._holders):
            vars(history).update(vars(SequenceState(short=history.short)))
        self._free, self.sizes = {pool: [] for pool in POOLS}, dict(FIRST_SIZES)

    @property
    def recurs(self) -> bool:
        return "slots" in self._used

    @property
    def forgets(self) -> bool:
        """Whether going back in a sequence can need a snapshot."""
        return bool(self._used - {"pages"})

    @property
    def nbytes(self) -> int:
        return sum(self.sizes[pool] * self._unit_bytes[pool] for pool in POOLS)

    def held_bytes(self, histories: Sequence[SequenceState]) -> int:
        return sum(len(_held(histories, pool)) * self._unit_bytes[pool] for pool in self._used)

    def fork(self, history: SequenceState, tokens: int) -> SequenceState:
        """A new sequence with as many of a history's first `tokens` as it can go back to."""
        fork = SequenceState([*history.tokens], [*history.pages], [*history.window], history.floor, history.slot)
        fork.snapshots, fork.short = history.snapshots, history.short
        fork.truncate(tokens)
        fork.settle()
        # The rest of a last page that is partly filled stays the elder's.
        history.shared, fork.shared = max(history.shared, len(fork.tokens)), len(fork.tokens) + 1
        self._holders.add(fork)
        return fork

    def reserve(self, history: SequenceState, tokens: int) -> None:
        """Makes room for a pass after which the history holds `tokens` in all."""
        self._holders.add(history)
        if (start := len(history.tokens)) < history.shared:
            if start % PAGE:
                self._copy_page("pages", history.pages, start // PAGE)
                self._copy_page("window", history.window, start // PAGE)
            history.shared = start - start % PAGE
        pages = -(-tokens // PAGE)
        if "pages" in self._used:
            history.pages += self._take("pages", pages - len(history.pages))
        if "window" in self._used:
            # One page more than the window needs is kept, so that a short roll-back needs no snapshot.
            if (behind := (len(history.tokens) - self._window) // PAGE - 1) > 0 and history.window[behind - 1] != GONE:
                history.floor, history.window[:behind] = behind * PAGE + self._window, [GONE] * behind
            history.window += self._take("window", pages - len(history.window))
        if "slots" in self._used and history.next_slot == BLANK:
            (history.next_slot,) = self._take("slots", 1)

    def _copy_page(self, pool: Pool, pages: list[int], at: int) -> None:
        if pool in self._used:
            (new,) = self._take(pool, 1)
            self._store.copy(pool, pages[at], new)
            pages[at] = new

    def _take(self, pool: Pool, count: int) -> list[int]:
        if count > len(self._free[pool]):
            held = _held(self._holders, pool) | ({BLANK} if pool == "slots" else set())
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


def paged_pools(states: Collection[State]) -> list[Pool]:
    """Those for which a pass needs a table."""
    return [pool for pool in POOLS if pool != "slots" and any(state.pool == pool for state in states)]


def _held(histories: Iterable[SequenceState], pool: Pool) -> set[int]:
    return set[int]().union(*(each.held(pool) for each in histories)) - {BLANK if pool == "slots" else GONE}
