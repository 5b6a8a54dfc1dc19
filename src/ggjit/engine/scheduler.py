"""Continuous batching with chunked prefill: chooses each batch's tokens, and samples from its logits.

Every decoding request gets one token in each batch, and prompts fill the rest in their order of arrival.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ggjit.engine import speculative
from ggjit.engine.outputs import Delta
from ggjit.engine.prefix_cache import CachedPrefix, PrefixCache, common_prefix_length
from ggjit.engine.request import BACKLOG, Request
from ggjit.engine.speculative import MAX_DRAFT_TOKENS, ScheduledRequest, Speculator
from ggjit.errors import Error, OutOfMemoryError, check_number
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, Executor, Ranker, Rows
from ggjit.runtime.kv_cache import SequenceState
from ggjit.sampling.candidates import FEWEST_ROWS, Candidates, Source
from ggjit.sampling.sampler import Shortlist

CHUNK_STEP = 32  # tokens; fewer would leave part of a matmul's panel empty
MAX_PARALLEL = 256


class SamplingInterruptedError(Error):
    """A request's sampler and output were left half updated. Its KV cache is still right."""


@dataclass
class Stats:
    """The first three are of this moment, and the others are totals since the model was loaded."""

    running: int = 0  # requests that are being batched
    waiting: int = 0
    cache_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, the ones found in the prefix cache
    generated_tokens: int = 0
    passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those


@dataclass(frozen=True)
class SchedulerConfig:
    """The arguments of `ggjit.load` that the scheduler takes."""

    parallel: int = 16
    cache_ram: int = 1024  # MiB, for the prefix cache
    draft_tokens: int = 8

    def __post_init__(self) -> None:
        check_number("parallel", self.parallel, 1, MAX_PARALLEL, whole=True)
        check_number("cache_ram", self.cache_ram, 0, whole=True)
        check_number("draft_tokens", self.draft_tokens, 0, MAX_DRAFT_TOKENS, whole=True)

    @property
    def cache_bytes(self) -> int:
        return int(self.cache_ram) << 20


@dataclass(frozen=True)
class InFlightBatch:
    """A batch that the executor has started. `rows` waits for its logits."""

    scheduled: list[ScheduledRequest]
    began: float
    narrow: bool  # whether the cache had less than f32's range when it started
    rows: Callable[[], Rows]


class Scheduler:
    """Not thread-safe. Ctrl-C may land anywhere in it, and aborts at most the request that is being sampled."""

    def __init__(self, executor: Executor, config: SchedulerConfig, speculator: Speculator | None) -> None:
        self.executor, self.config, self._speculator = executor, config, speculator
        self.prefix_cache, self.totals = PrefixCache(executor.cache, config.cache_bytes), Stats()
        self._running: list[Request] = []
        self._candidates = Candidates(executor.threads)
        if executor.columns == executor.vocab:  # it gives logits: compile now, not in the first request
            self._candidates.prepare(executor.device, 1, executor.columns)
        self._in_flight: deque[InFlightBatch] = deque()
        self._overflowed = False

    def next_batch(self, requests: Sequence[Request], chunk: int) -> InFlightBatch | None:
        """Starts as many batches as the executor can work on at once, and returns the oldest."""
        overflowed, self._overflowed = self._overflowed, False
        if overflowed and self.executor.narrow:
            self.executor.widen()
        while len(self._in_flight) < self.executor.depth:
            busy = {each.request for batch in self._in_flight for each in batch.scheduled if each.entry.wanted}
            if not (scheduled := self.schedule(requests, chunk, busy)):
                break
            began, narrow = speculative.clock(), self.executor.narrow
            rows = self.executor.start([each.entry for each in scheduled], self._ranker(scheduled))
            self._in_flight.append(InFlightBatch(scheduled, began, narrow, rows))
            for each in scheduled:
                if self.executor.cache.forgets and len(each.entry.sequence.tokens) in each.request.snapshot_points:
                    each.entry.sequence.snapshot()
        return self._in_flight.popleft() if self._in_flight else None

    def _ranker(self, scheduled: Sequence[ScheduledRequest]) -> Ranker | None:
        if not any(each.entry.wanted and not each.request.sampler.needs_whole_row for each in scheduled):
            return None
        rows = sum(each.entry.wanted for each in scheduled)
        return self._candidates.ranker(self.executor.device, rows, self.executor.columns)

    def abandon(self) -> None:
        """Drops the batches in flight after a failure. Requests that continue are scheduled again."""
        self._in_flight.clear()

    def schedule(self, active: Sequence[Request], chunk: int, busy: Collection[Request] = ()) -> list[ScheduledRequest]:
        """Chooses about `chunk` tokens for the next batch. `busy` requests are waiting for an earlier batch."""
        self.free_finished()
        requests = [request for request in active if request not in busy]
        most = -(-len(active) // self.executor.depth)  # each batch in flight decodes an equal part of the requests
        for request in requests:
            if request.sequence and request.sequence.short != self._is_short(request):  # LongRoPE's factors change
                self._cache_prefix(request.sequence, request.tokens)
                request.sequence = self._match_prefix(request)
            if request.sequence and len(request.sequence.tokens) >= len(request.tokens):
                request.sequence.truncate(len(request.tokens) - 1)  # rejected drafts, or logits that were never sampled
        decoding = [each for each in requests if each.sequence and each.uncached_tokens <= 1 + each.undone]
        drafts = self._propose(decoding[:most], most)
        scheduled = [self._schedule_request(each, 1 + each.undone, drafts.get(each, ())) for each in decoding[:most]]
        used = sum(len(each.entry.tokens) for each in scheduled if each)
        budget = min(max(chunk - used, CHUNK_STEP - used % CHUNK_STEP), MAX_TOKENS - used)
        for request in requests:
            if budget and request not in decoding and (request.sequence or self._admit(request, active)):
                scheduled.append(item := self._schedule_request(request, budget))
                budget -= len(item.entry.tokens) if item else 0
        return [each for each in scheduled if each]

    def sample(self, batch: InFlightBatch, rows: Rows) -> None:
        self.totals.passes += 1
        source = self._candidates.of(rows)
        firsts = itertools.accumulate((each.entry.wanted for each in batch.scheduled), initial=0)
        for item, first in zip(batch.scheduled, firsts, strict=False):
            request = item.request
            try:
                self._sample_request(item, source, first, batch.narrow)
            except Exception as error:  # a user's callback may raise anything, which fails only its own request
                request.abort(error)
            except BaseException:
                request.abort(SamplingInterruptedError("the thread that was sampling for this request was interrupted"))
                raise
        if self._speculator:
            self._speculator.observe(batch.scheduled, rows, speculative.clock() - batch.began)

    def free_finished(self) -> None:
        """Moves the sequences of finished requests to the prefix cache."""
        for request in [request for request in self._running if request.done]:
            if request.sequence and isinstance(request.error, SamplingInterruptedError | None):
                self._read_undone(request, request.sequence)
                self._cache_prefix(request.sequence, request.tokens, () if request.final_only else request.outputs)
            if self._speculator:
                self._speculator.forget(request)
            request.sequence = None
            self._running.remove(request)  # last, so that the next call finishes what Ctrl-C cuts short

    def _read_undone(self, request: Request, sequence: SequenceState) -> None:
        """Leaves as much in the cache for the next turn as there would be without drafts."""
        start = len(sequence.tokens)
        if 0 < request.undone <= request.uncached_tokens <= 1 + request.undone and not self._in_flight:
            undone, request.undone = request.tokens[start : start + request.undone], 0
            with contextlib.suppress(Error, MemoryError):  # the answer is complete, and the cache is only a saving
                self.executor([BatchEntry(sequence, undone, 0)])

    def _cache_prefix(self, sequence: SequenceState, tokens: list[int], unread: Sequence[Delta] = ()) -> None:
        sequence.truncate(len(tokens))
        sequence.settle()
        if sequence.tokens:
            self.prefix_cache.insert(CachedPrefix(list(tokens), sequence, unread))

    def _is_short(self, request: Request) -> bool:
        return self.executor.is_short(len(request.tokens))

    def _match_prefix(self, request: Request) -> SequenceState:
        running = [each.sequence for each in self._running if each.sequence]
        return self.prefix_cache.match(request.tokens, (self._is_short(request), request.adapters), running)

    def _sample_request(self, item: ScheduledRequest, source: Source, first: int, narrow: bool) -> None:
        request, sequence, unverified = item.request, item.entry.sequence, len(item.draft)
        self.totals.drafted_tokens += len(item.draft)
        request.undone = 0
        for row, drafted in zip(range(first, first + item.entry.wanted), (*item.draft, None), strict=False):
            if request.done:
                break
            logits = source(row, request.sampler)
            if narrow and not math.isfinite(logits.logits[0] if isinstance(logits, Shortlist) else logits[0]):
                self._overflowed = True  # the request is run again with an f32 cache
                break
            choice = request.sampler(logits)
            request.append(choice)
            self.totals.generated_tokens += 1
            if choice.token != drafted or request.done:
                break
            self.totals.accepted_tokens += 1
            unverified -= 1
        if item.draft and sequence.tokens:  # now, since the next request may fork this sequence
            verified = len(sequence.tokens) - unverified
            sequence.truncate(verified)
            sequence.settle()
            request.undone = verified - len(sequence.tokens)

    def _propose(self, decoding: Sequence[Request], batch_size: int) -> dict[Request, list[int]]:
        # More rows would need a larger program to rank them, and such a batch is nearly compute-bound anyway.
        longest = int(self.config.draft_tokens)
        room = max(FEWEST_ROWS, longest + 1) - batch_size
        if not (self._speculator and decoding and longest and room > 0):
            return {}
        most, undone = {}, sum(request.undone for request in decoding)
        for request in decoding:
            limits = [longest, request.remaining_tokens - 1, MAX_DRAFT_TOKENS - undone]
            if self._is_short(request):  # a row past LongRoPE's short context needs the long factors
                limits.append(self.executor.short_context - len(request.tokens))
            if not request.final_only:
                limits.append(BACKLOG - 1 - len(request.outputs))
            # A callback may share state with its stream's reader or with other requests, and drafts reorder those.
            if (
                request.sampler.processors
                and self._speculator.automatic
                and (len(decoding) > 1 or not request.final_only)
            ):
                limits.append(0)
            most[request] = max(min(limits), 0)
        return self._speculator.propose(most, room)

    def _admit(self, request: Request, requests: Sequence[Request]) -> bool:
        """Gives a request its sequence, unless another request is about to prefill much of the same prompt."""
        others = [each for each in requests if each is not request and self._is_short(each) == self._is_short(request)]
        common = [min(common_prefix_length(each.tokens, request.tokens), len(request.tokens) - 1) for each in others]
        for other, length in zip(others, common, strict=True):
            if other.sequence and not other.done and len(other.sequence.tokens) + CHUNK_STEP <= length:
                other.snapshot_points.add(length)
                return False
        self._running.append(request)
        request.sequence = self._match_prefix(request)
        request.cached_tokens = len(request.sequence.tokens)
        self.totals.prompt_tokens += request.prompt_tokens
        self.totals.cached_tokens += request.cached_tokens
        if self.executor.cache.forgets:
            # Later prompts are likely to diverge from this one where it diverges from others, or near its end.
            common += [common_prefix_length(each.tokens, request.tokens[:-1]) for each in self.prefix_cache.entries]
            likely = (max(common, default=0), (request.prompt_tokens - 1) // CHUNK_STEP * CHUNK_STEP)
            request.snapshot_points |= {point for point in likely if point >= CHUNK_STEP}
        return True

    def _schedule_request(self, request: Request, most: int, draft: Sequence[int] = ()) -> ScheduledRequest | None:
        sequence = request.sequence
        assert sequence is not None
        start = len(sequence.tokens)
        snapshot_points = [point for point in request.snapshot_points if point > start and self.executor.cache.forgets]
        end = min(start + most, len(request.tokens), *snapshot_points)
        if end in snapshot_points:
            draft = ()  # a snapshot can only be taken where a batch ends
        try:
            self.prefix_cache.reserve(sequence, end)
        except Error as error:
            request.abort(error.with_traceback(None))
            return None
        if draft:
            try:
                self.executor.cache.reserve(sequence, end + len(draft))
                sequence.snapshot(passing=True)
            except OutOfMemoryError:
                draft = ()
        wanted = 1 + len(draft) if end == len(request.tokens) else 0
        entry = BatchEntry(sequence, [*request.tokens[start:end], *draft], wanted)
        return ScheduledRequest(request, entry, draft, request.uncached_tokens <= 1 + request.undone, start)
