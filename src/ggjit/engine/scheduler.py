"""Continuous batching with chunked prefill: chooses each batch's tokens, and samples from its logits.

Every decoding request gets one token in each batch, and prompts fill the rest in their order of arrival.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ggjit.engine.prefix_cache import CachedPrefix, PrefixCache, common_prefix_length
from ggjit.engine.request import Request
from ggjit.engine.speculative import MAX_DRAFT_TOKENS, Drafter
from ggjit.errors import Error, check_number
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, Executor, Rows
from ggjit.runtime.kv_cache import SequenceState
from ggjit.sampling.candidates import Candidates, Source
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
class ScheduledRequest:
    request: Request
    entry: BatchEntry
    draft: Sequence[int] = ()  # speculative tokens, at the end of the entry


@dataclass(frozen=True)
class InFlightBatch:
    """A batch that the executor has started. `rows` waits for its logits."""

    scheduled: list[ScheduledRequest]
    began: float
    narrow: bool  # whether the cache had less than f32's range when it started
    rows: Callable[[], Rows]


class Scheduler:
    """Not thread-safe. Ctrl-C may land anywhere in it, and aborts at most the request that is being sampled."""

    def __init__(self, executor: Executor, config: SchedulerConfig, drafter: Drafter | None) -> None:
        self.executor, self.config, self._drafter = executor, config, drafter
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
            began, narrow = time.perf_counter(), self.executor.narrow
            rows = self.executor.start([each.entry for each in scheduled])
            self._in_flight.append(InFlightBatch(scheduled, began, narrow, rows))
            for each in scheduled:
                if self.executor.cache.forgets and len(each.entry.sequence.tokens) in each.request.snapshot_points:
                    each.entry.sequence.snapshot()
        return self._in_flight.popleft() if self._in_flight else None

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
        decoding = [each for each in requests if each.sequence and len(each.sequence.tokens) == len(each.tokens) - 1]
        draft = self._propose(decoding[:most], most)
        scheduled = [self._schedule_request(request, 1, draft.get(request, ())) for request in decoding[:most]]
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

    def free_finished(self) -> None:
        """Moves the sequences of finished requests to the prefix cache."""
        for request in [request for request in self._running if request.done]:
            if request.sequence and isinstance(request.error, SamplingInterruptedError | None):
                self._cache_prefix(request.sequence, request.tokens)
            if self._drafter:
                self._drafter.forget(request)
            request.sequence = None
            self._running.remove(request)  # last, so that the next call finishes what Ctrl-C cuts short

    def _cache_prefix(self, sequence: SequenceState, tokens: list[int]) -> None:
        sequence.truncate(len(tokens))
        sequence.settle()
        if sequence.tokens:
            self.prefix_cache.insert(CachedPrefix(list(tokens), sequence))

    def _is_short(self, request: Request) -> bool:
        return self.executor.is_short(len(request.tokens))

    def _match_prefix(self, request: Request) -> SequenceState:
        running = [each.sequence for each in self._running if each.sequence]
        return self.prefix_cache.match(request.tokens, self._is_short(request), running)

    def _sample_request(self, item: ScheduledRequest, source: Source, first: int, narrow: bool) -> None:
        request = item.request
        self.totals.drafted_tokens += len(item.draft)
        for row, drafted in zip(range(first, first + item.entry.wanted), (*item.draft, None), strict=False):
            if request.done:
                return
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
        if item.draft:  # now, since the next request may fork this sequence
            item.entry.sequence.truncate(len(request.tokens) - 1)

    def _propose(self, decoding: Sequence[Request], batch_size: int) -> dict[Request, list[int]]:
        # A batch that fills a matmul's panel is compute-bound, and a draft token then costs as much as a real one.
        most = min(int(self.config.draft_tokens), CHUNK_STEP // max(batch_size, 1) - 1)
        wanted = {}
        for request in decoding:
            # A row past LongRoPE's short context needs the long factors.
            left = self.executor.short_context - len(request.tokens) if self._is_short(request) else most
            if count := min(most, request.remaining_tokens - 1, left):
                wanted[request] = count
        return self._drafter.propose(wanted) if self._drafter and most > 0 and wanted else {}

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
            self.prefix_cache.reserve(sequence, end + len(draft))
        except Error as error:
            request.abort(error.with_traceback(None))
            return None
        if draft:
            sequence.snapshot(passing=True)
        wanted = 1 + len(draft) if end == len(request.tokens) else 0
        return ScheduledRequest(request, BatchEntry(sequence, [*request.tokens[start:end], *draft], wanted), draft)
