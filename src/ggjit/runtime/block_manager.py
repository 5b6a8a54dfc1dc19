"""Allocates the KV cache's pages and slots to sequences, and sizes its pools."""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Sequence

from ggjit.errors import OutOfMemoryError
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.cache_buffers import Store
from ggjit.runtime.kv_cache import FIRST_SIZES, NO_PAGE, POOLS, ZERO_SLOT, CacheSpec, Pool, SequenceState, paged_pools

SMALL_BYTES = 16 << 20  # less than this is not worth giving back


class BlockManager:
    """Pools grow on demand, so a long context costs nothing until it is used, and `trim` shrinks them.

    There are no reference counts: a page or slot is free when no live sequence lists it. An interrupted request
    therefore cannot leak one.
    """

    def __init__(self, states: Collection[CacheSpec], store: Store) -> None:
        self.store, self.pools = store, [pool for pool in POOLS if any(state.pool == pool for state in states)]
        self.window = max((state.window for state in states), default=0)
        self.sizes, self.paged = dict(FIRST_SIZES), paged_pools(states)
        self.recurs = "slots" in self.pools
        self.forgets = self.recurs or "window" in self.pools  # whether rolling a sequence back can need a snapshot
        self.limit = math.inf  # bytes, for all pools together
        self.resting = 0.0  # bytes up to which its owner does not trim it
        self.measure(states)
        self._sequences: weakref.WeakSet[SequenceState] = weakref.WeakSet()
        self._free: dict[Pool, list[int]] = {pool: [] for pool in POOLS}  # known to be free; lowest last
        self._oversized: set[Pool] = set()  # whose buffers may be larger than `sizes` says

    def measure(self, states: Collection[CacheSpec]) -> None:
        """Records the bytes that one page or slot of each pool takes, over all layers."""
        self.unit_bytes = {pool: sum(state.nbytes for state in states if state.pool == pool) for pool in POOLS}
        self.states = list(states)

    def clear(self) -> None:
        """Empties every sequence, after the buffers were lost or replaced."""
        for sequence in list(self._sequences):
            vars(sequence).update(vars(SequenceState(short=sequence.short, adapters=sequence.adapters)))
        self._free, self.sizes = {pool: [] for pool in POOLS}, dict(FIRST_SIZES)

    @property
    def nbytes(self) -> int:
        return sum(self.sizes[pool] * self.unit_bytes[pool] for pool in POOLS)

    def exceeds(self, nbytes: float) -> bool:
        """Whether it is larger by enough to be worth shrinking."""
        return self.nbytes - SMALL_BYTES > nbytes

    def page_bytes(self, tokens: int) -> int:
        """What full attention alone takes for that many tokens."""
        return -(-tokens // PAGE) * self.unit_bytes["pages"]

    def held_bytes(self, sequences: Sequence[SequenceState] | None = None) -> int:
        """What these sequences take together, or all that are alive."""
        holders = list(self._sequences) if sequences is None else sequences
        return sum(len(_held(holders, pool)) * self.unit_bytes[pool] for pool in self.pools)

    def fork(self, sequence: SequenceState, tokens: int) -> SequenceState:
        """A new sequence that shares the first `tokens` tokens of this one, or as many as it can roll back to."""
        fork = sequence.at(tokens)
        # The parent may go on writing in a partly filled last page; the fork must copy it first.
        sequence.shared, fork.shared = max(sequence.shared, len(fork.tokens)), len(fork.tokens) + 1
        self._sequences.add(fork)
        return fork

    def reserve(self, sequence: SequenceState, tokens: int, ahead: int = 0, headroom: bool = True) -> None:
        """Allocates what a pass needs, after which the sequence will hold `tokens` tokens in all.

        It also allocates the "pages" of `ahead` tokens. Without `headroom`, it may take the last of the memory.
        """
        self._sequences.add(sequence)
        if (start := len(sequence.tokens)) < sequence.shared:
            for pool in self.paged if start % PAGE else ():
                (new,) = self.allocate(pool, 1, headroom)
                pages = sequence.pages if pool == "pages" else sequence.window
                self.store.copy(pool, pages[start // PAGE], new, 1)
                pages[start // PAGE] = new
            sequence.shared = start - start % PAGE
        if "pages" in self.pools and (more := -(-max(tokens, ahead) // PAGE) - len(sequence.pages)) > 0:
            sequence.pages += self.allocate("pages", more, headroom)
        if "window" in self.pools:
            # One page more than the window needs is kept, so that a short roll-back needs no snapshot.
            expired = (len(sequence.tokens) - self.window) // PAGE - 1
            if expired > 0 and sequence.window[expired - 1] != NO_PAGE:
                sequence.min_length, sequence.window[:expired] = expired * PAGE + self.window, [NO_PAGE] * expired
            sequence.window += self.allocate("window", -(-tokens // PAGE) - len(sequence.window), headroom)
        if "slots" in self.pools and sequence.next_slot == ZERO_SLOT:
            (sequence.next_slot,) = self.allocate("slots", 1, headroom)

    def allocate(self, pool: Pool, count: int, headroom: bool = True) -> list[int]:
        """Free pages or slots, which a reserved sequence must list before the next call. It may move other pools'."""
        if count > len(self._free[pool]):
            held = self._in_use(pool)
            if (needed := len(held) + count) > self.sizes[pool]:
                self._grow(pool, needed, headroom)
            self._free[pool] = [number for number in reversed(range(self.sizes[pool])) if number not in held]
        return [self._free[pool].pop() for _ in range(count)]

    def trim(self, keep: int, slack: float = 1.25) -> None:
        """Gives memory back, if the cache is over `slack` times both `keep` bytes and what its sequences hold."""
        if self.exceeds(slack * keep) and self.exceeds(slack * self.held_bytes()):
            self.shrink(self.pools)
        for pool in list(self._oversized):
            self._cut(pool, self.sizes[pool])

    def shrink(self, pools: Iterable[Pool], slack: float = 1.125) -> bool:
        """Moves what is held to the front of each pool, and cuts it to `slack` times that. False if none changed."""
        before = self.nbytes
        for pool in pools:
            held = self._in_use(pool)
            size = min(max(int(slack * len(held)), FIRST_SIZES[pool]), self.sizes[pool])
            if size < self.sizes[pool]:
                self._free[pool], holes = [], (number for number in range(size) if number not in held)
                with contextlib.suppress(MemoryError):
                    self._move(pool, dict(zip(sorted(each for each in held if each >= size), holes, strict=False)))
                    self._cut(pool, size)
        return self.nbytes < before

    def _cut(self, pool: Pool, size: int) -> None:
        self._oversized.add(pool)
        self.sizes[pool] = size
        with contextlib.suppress(MemoryError):  # even a smaller buffer takes room first
            self.store.resize(pool, size, False)
            self._oversized.remove(pool)

    def _move(self, pool: Pool, moved: dict[int, int]) -> None:
        """Both copies are valid until the pool is cut, so Ctrl-C may leave some sequences with the old numbers."""
        runs = itertools.groupby(enumerate(moved.items()), lambda each: (each[1][0] - each[0], each[1][1] - each[0]))
        for _, run in runs:
            (_, (source, target)), *rest = run
            self.store.copy(pool, source, target, 1 + len(rest))
        for sequence in list(self._sequences) if moved else ():
            sequence.renumber(pool, moved)

    def _in_use(self, pool: Pool) -> set[int]:
        return _held(self._sequences, pool) | ({ZERO_SLOT} if pool == "slots" else set())

    def _grow(self, pool: Pool, needed: int, headroom: bool) -> None:
        """A growth may copy the pool, so it takes a good part more than it needs if it can."""
        old, unit = self.sizes[pool], self.unit_bytes[pool]
        most = (self.limit - self.nbytes) / unit + old
        reason = f"cache_limit allows the whole cache {self.limit:,.0f} bytes"
        # Growing needlessly past `resting` would be undone at each request's end. Half the room is left to other pools.
        if needed <= (room := (self.resting - self.nbytes) / unit + old):
            most = min(most, (needed + room) / 2)
        wishes = (old + old // 2, old + old // 8, old + old // 32 if headroom else needed)
        for size in dict.fromkeys(max(int(min(wish, most)), needed) for wish in wishes) if needed <= most else ():
            try:
                self.store.resize(pool, size, headroom or size > needed)
            except OutOfMemoryError as error:
                reason = str(error)
                self._oversized.add(pool)  # other stages may have grown
            else:
                self.sizes[pool] = size
                return
        # A pool that is nearly full would only have to grow again, so it is shrunk only as a last resort.
        others = [each for each in self.pools if each != pool]
        if headroom:
            others = [each for each in others if self.sizes[each] > 1.5 * len(self._in_use(each))]
        if self.shrink(others, 1.125 if headroom else 1):
            return self._grow(pool, needed, headroom)
        what = f"{needed:,} recurrent states" if pool == "slots" else f"{needed * PAGE:,} tokens"
        raise OutOfMemoryError(f"the cache cannot grow to {what}, which take {needed * unit:,} bytes: {reason}")


def _held(sequences: Iterable[SequenceState], pool: Pool) -> set[int]:
    return set[int]().union(*(each.held(pool) for each in sequences)) - {ZERO_SLOT if pool == "slots" else NO_PAGE}
