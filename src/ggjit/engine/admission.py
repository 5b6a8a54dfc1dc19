"""Decides which requests hold a sequence in the KV cache: admission by memory, preemption, and release.

A request is admitted once there is room for its whole prompt. When room is short, it is taken from the prefix cache,
then from paused requests, then from younger ones, which are recomputed later. So the oldest request always advances,
and a request fails only if it does not fit alone.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Sequence

from ggjit.engine.config import SchedulerConfig, Stats
from ggjit.engine.disk_cache import DiskCache
from ggjit.engine.prefix_cache import CachedPrefix, PrefixCache, common_prefix_length
from ggjit.engine.request import RETRIES, Request, SamplingInterruptedError
from ggjit.engine.speculative import Speculator
from ggjit.errors import Error, OutOfMemoryError
from ggjit.runtime.executor import BatchEntry, Executor
from ggjit.runtime.kv_cache import SequenceKey, SequenceState

CHUNK_STEP = 32  # tokens; fewer would leave part of a matmul's panel empty
IDLE_SLACK, BUSY_SLACK = 1.25, 2  # the cache shrinks later while requests run, since it would soon have to grow again


class Admission:
    """Not thread-safe. `active` lists the requests that may run, oldest first, and `pinned` those in a running pass."""

    def __init__(
        self,
        executor: Executor,
        config: SchedulerConfig,
        totals: Stats,
        speculator: Speculator | None,
        disk: DiskCache | None,
    ) -> None:
        self._executor, self._cache, self._config, self._totals = executor, executor.cache, config, totals
        self._speculator, self._disk = speculator, disk
        self._cache.limit = config.limit_bytes
        self.prefix_cache = PrefixCache(self._cache, config.cache_bytes)
        self.borrowers: list[SequenceState] = []  # of texts that are being read for no request, oldest first
        self._holders: list[Request] = []
        self._blocked = weakref.WeakSet[Request]()  # they found no room, and wait until a request ends or pauses
        self._paused, self._cache.resting = 0, IDLE_SLACK * config.cache_bytes
        self.awaited: dict[Request, int] = {}  # the length of its prompt that another request waits to share

    def key(self, request: Request) -> SequenceKey:
        return self._executor.is_short(len(request.tokens)), request.adapters

    @property
    def may_shrink(self) -> bool:
        return self._cache.exceeds(self._config.cache_bytes)

    def is_blocked(self, request: Request) -> bool:
        return not request.sequence and request in self._blocked

    def admit(self, active: Sequence[Request], pinned: Collection[Request]) -> None:
        """Gives a sequence to each request that has none and for which there is room."""
        if (paused := len(set(self._holders).difference(active))) > self._paused:
            self._blocked.clear()
        self._paused, self.awaited, oldest = paused, {}, True
        for request in active:
            may_change = self._executor.short_context and request not in pinned  # to LongRoPE's long factors
            if may_change and request.sequence and request.sequence.key != self.key(request):
                self._release(request, ended=False)
            if not request.sequence and not request.done and (oldest or request not in self._blocked):
                if len(self._holders) >= self._config.parallel and (idle := self._longest_paused(active, pinned)):
                    self._release(idle, ended=False)
                self._admit(request, active, pinned, oldest)
            oldest = oldest and not request.sequence

    def reserve(
        self,
        request: Request,
        tokens: int,
        active: Sequence[Request],
        pinned: Collection[Request],
        preempt: bool = True,
    ) -> bool:
        """Makes room for the request to cache that many tokens. False if the request must wait, or has failed."""
        assert request.sequence is not None
        headroom = True
        while True:
            try:
                self._cache.reserve(request.sequence, tokens, len(request.tokens), headroom)
                return True
            except MemoryError as error:
                if self.prefix_cache.evict_oldest():
                    continue
                younger = active[active.index(request) + 1 :] if preempt else ()
                running = (each for each in reversed(younger) if each.sequence and each not in pinned)
                if victim := self._longest_paused(active, pinned) or next(running, None):
                    self._preempt(victim)
                elif pinned or len(self._holders) > 1:
                    return False
                elif headroom:
                    headroom = False
                elif request.sequence.snapshots:  # they would only save later requests some time
                    request.sequence.snapshots = []
                else:
                    self._starve(request, error)
                    return False
            except Error as error:
                request.abort(error.with_traceback(None))
                return False

    def relieve(self, active: Sequence[Request], error: MemoryError) -> None:
        """Frees memory after a pass has found none. The pass is then tried again, with one request fewer."""
        running = [each for each in active if each.sequence]
        if len(running) > 1:
            self._preempt(running.pop())
        elif active:
            self._starve((running or active)[0], error)
        self.reclaim(running)

    def reclaim(self, spared: Collection[Request]) -> None:
        """Gives back all of the memory that the `spared` requests do not hold."""
        self.prefix_cache.entries = []
        for request in [each for each in self._holders if each not in spared]:
            self._preempt(request)
        self._cache.shrink(self._cache.pools, 1)

    def release_finished(self, may_run: bool) -> None:
        """Moves the sequences of finished requests to the prefix cache, and gives back memory that is then unused."""
        finished = [request for request in self._holders if request.done]
        for request in finished:
            if may_run and request.sequence and not request.error:
                self._read_undone(request, request.sequence)
            self._release(request, ended=True)
        if finished:
            self._blocked.clear()
            self.trim()

    def trim(self) -> None:
        busy = any(request.runnable for request in self._holders)
        with contextlib.suppress(Error):  # a stage has failed, which the next pass will find
            self._cache.trim(self._config.cache_bytes, BUSY_SLACK if busy else IDLE_SLACK)

    def _admit(self, request: Request, active: Sequence[Request], pinned: Collection[Request], oldest: bool) -> None:
        """It waits if another request is about to prefill much of the same prompt."""
        key, tokens = self.key(request), request.tokens
        if (needed := self._cache.page_bytes(len(tokens))) > self._cache.limit:  # before anything is evicted for it
            reason = f"cache_limit allows the whole cache {self._cache.limit:,.0f} bytes"
            return request.abort(OutOfMemoryError(f"{len(tokens):,} tokens take {needed:,} bytes, but {reason}"))
        others = [each for each in active if each is not request and self.key(each) == key]
        common = [min(common_prefix_length(each.tokens, tokens), len(tokens) - 1) for each in others]
        for other, length in zip(others, common, strict=True):
            if (image := other.unencoded) and image.id not in tokens[:length]:  # it reads nothing until that is encoded
                continue
            if other.sequence and not other.done and len(other.sequence.tokens) + CHUNK_STEP <= length:
                other.snapshot_points.add(length)
                self.awaited[other] = min(length, self.awaited.get(other, length))
                return
        if request not in self._holders:
            self._holders.append(request)
        running = [each.sequence for each in self._holders if each.sequence]
        request.sequence = sequence = self.prefix_cache.match(tokens, key, running)
        del running  # or it would keep the pages of requests that are preempted
        if not self.reserve(request, len(sequence.tokens) + 1, active, pinned, preempt=oldest):
            self._forget(request)
            self._blocked.add(request)
            return
        if self._disk:
            known = len(sequence.tokens)
            common.append(self._disk.restore(sequence, tokens))
            self._totals.disk_tokens += len(sequence.tokens) - known
        if not request.admitted:
            request.admitted, request.cached_tokens = True, len(sequence.tokens)
            self._totals.prompt_tokens += request.prompt_tokens
            self._totals.cached_tokens += request.cached_tokens
        if self._cache.forgets:
            # Later prompts are likely to diverge from this one where it diverges from others, or near its end.
            common += [common_prefix_length(each.tokens, tokens[:-1]) for each in self.prefix_cache.entries]
            likely = (max(common, default=0), (request.prompt_tokens - 1) // CHUNK_STEP * CHUNK_STEP)
            request.snapshot_points |= {point for point in likely if point >= CHUNK_STEP}

    def _longest_paused(self, active: Sequence[Request], pinned: Collection[Request]) -> Request | None:
        paused = (each for each in self._holders if each not in active and each not in pinned)
        return min(paused, key=lambda each: each.last_pass, default=None)

    def _starve(self, request: Request, error: MemoryError) -> None:
        """The request is alone and still has no room. Another thread or process may be about to free some."""
        request.shortages += not self.borrowers
        if request.shortages > RETRIES:
            request.abort(error.with_traceback(None))

    def _preempt(self, request: Request) -> None:
        self._totals.preemptions += not request.done
        if request.sequence:
            request.sequence.clear()  # a batch that is being sampled may keep it alive
        self._forget(request)
        if request.runnable:
            self._blocked.add(request)

    def _release(self, request: Request, ended: bool) -> None:
        """Moves a request's sequence to the prefix cache."""
        if (sequence := request.sequence) and isinstance(request.error, SamplingInterruptedError | None):
            sequence.truncate(len(request.tokens))
            sequence.settle()
            if sequence.tokens:
                unread = () if request.final_only else request.outputs
                self.prefix_cache.insert(CachedPrefix(list(request.tokens), sequence, unread, ended))
                if self._disk:
                    self._disk.save(sequence, request.prompt_tokens)
        elif sequence:
            sequence.clear()
        self._forget(request)

    def _forget(self, request: Request) -> None:
        if self._speculator:
            self._speculator.forget(request)
        request.sequence, request.undone = None, 0
        self._holders.remove(request)  # last, so that the next call finishes what Ctrl-C cuts short

    def _read_undone(self, request: Request, sequence: SequenceState) -> None:
        """Leaves as much in the cache for the next turn as there would be without drafts."""
        start = len(sequence.tokens)
        if 0 < request.undone <= request.uncached_tokens <= 1 + request.undone:
            undone, request.undone = request.tokens[start : start + request.undone], 0
            with contextlib.suppress(Error, MemoryError):  # the answer is complete, and the cache is only a saving
                self._executor([BatchEntry(sequence, undone, 0, spans=request.spans)])
