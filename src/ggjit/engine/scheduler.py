"""Continuous batching with chunked prefill: chooses each batch's tokens, and samples from its logits.

Every decoding request gets one token in each batch, and prompts share the rest. Such a batch is slow, so batches with
no prompts follow it, until decoding has had as much time.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ggjit.engine import speculative
from ggjit.engine.admission import CHUNK_STEP, Admission
from ggjit.engine.config import MAX_DRAFT_TOKENS, SchedulerConfig, Stats
from ggjit.engine.disk_cache import DiskCache
from ggjit.engine.images import Images
from ggjit.engine.request import BACKLOG, Request, SamplingInterruptedError
from ggjit.engine.speculative import ScheduledRequest, Speculator
from ggjit.errors import Error
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, Executor, Ranker, Rows
from ggjit.sampling.candidates import FEWEST_ROWS, Candidates, Source
from ggjit.sampling.sampler import Shortlist
from ggjit.system import process

MAX_OWED = 1.0  # seconds that prompts wait for decoding; a batch that took longer was probably compiling


@dataclass(frozen=True)
class InFlightBatch:
    """A batch that the executor has started. `rows` waits for its logits."""

    scheduled: list[ScheduledRequest]
    began: float
    narrow: bool  # whether the cache had less than f32's range when it started
    rows: Callable[[], Rows]


class Scheduler:
    """Ctrl-C may land anywhere in it, and aborts at most the request that is being sampled.

    Every method but `sample`, which calls users' code, needs `lock`.
    """

    def __init__(
        self,
        executor: Executor,
        config: SchedulerConfig,
        speculator: Speculator | None,
        disk: DiskCache | None,
        images: Images | None = None,
    ) -> None:
        self.executor, self.config, self._speculator, self._disk = executor, config, speculator, disk
        self.totals, self.lock = Stats(), process.rlock()  # guards the executor and its cache
        self.admission = Admission(executor, config, self.totals, speculator, disk)
        self._owed = 0.0  # seconds, by prompts to decoding
        self._candidates = Candidates(executor.threads)
        if executor.columns == executor.vocab:  # it gives logits: compile now, not in the first request
            self._candidates.prepare(executor.device, 1, executor.columns)
        self._in_flight: deque[InFlightBatch] = deque()
        self._overflowed = False
        self.images, self.encoded = images, False  # whether the latest `schedule` ran a stage of the image encoder
        self._encode_after = 0.0  # the time until which other requests have the executor
        self._oldest_next = True  # whose image gets the encoder's next stage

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
        pinned = self.pinned()
        self.admission.admit(active, pinned)
        requests = [request for request in active if request.sequence and request not in busy]
        requests = self._with_images_encoded(requests)
        most = -(-len(active) // self.executor.depth)  # each batch in flight decodes an equal part of the requests
        for request in requests:
            if request.sequence and len(request.sequence.tokens) >= len(request.tokens):
                request.sequence.truncate(len(request.tokens) - 1)  # rejected drafts, or logits that were never sampled
        decoding = [each for each in requests if each.decoding][:most]
        drafts = self._propose(decoding, most)
        counts = {each: self._readable(each) for each in decoding}
        used = sum(counts.values()) + sum(map(len, drafts.values()))
        # A new request's first chunk never waits, so a short prompt is answered at once.
        waits = self._owed > 0 and any(not each.bulk for each in decoding)
        prompts = [each for each in requests if not each.decoding and not (waits and each.last_pass)]
        if prompts:
            budget = min(max(chunk - used, CHUNK_STEP - used % CHUNK_STEP), MAX_TOKENS - used)
            counts |= self._keeping_spans_whole(self._share(prompts, budget), MAX_TOKENS - used)
        scheduled = [
            self._schedule_request(request, counts[request], drafts.get(request, ()))
            for request in requests  # oldest first, since making room preempts only younger ones
            if counts.get(request)
            and request.sequence
            and self.admission.reserve(request, len(request.sequence.tokens) + counts[request], active, pinned)
        ]
        if not scheduled:
            self._owed = 0
        return scheduled

    def _with_images_encoded(self, requests: list[Request]) -> list[Request]:
        """Those that wait for no image. The encoder has half of the time, for the oldest and the shortest in turn."""
        waiting = {each: image for each in requests if each.spans and (image := each.unencoded)}
        if self.images:
            self.images.abandon(but=waiting.values())
        if not waiting:
            self.encoded = False
            return requests
        ready, began = [each for each in requests if each not in waiting], time.perf_counter()
        self.encoded = not ready or began >= self._encode_after
        if self.images and self.encoded:
            self._oldest_next = not (oldest := self._oldest_next)
            request = next(iter(waiting)) if oldest else min(waiting, key=self._tokens_to_wait)
            try:
                self.images.advance(waiting[request])
            except MemoryError:
                raise
            except Error as error:
                request.abort(error)
            self._encode_after = min(2 * (now := time.perf_counter()) - began, now + MAX_OWED)
        return ready

    def _keeping_spans_whole(self, counts: dict[Request, int], room: int) -> dict[Request, int]:
        """Moves the end of each chunk out of a span whose tokens see all of it. Such a span is served first."""
        ends = {each: len(each.tokens) - each.uncached_tokens + count for each, count in counts.items()}
        spans = {each: span for each in counts if each.spans and (span := each.unbroken_span(ends[each]))}
        for request in sorted(counts, key=lambda each: each not in spans) if spans else ():
            start = ends[request] - counts[request]
            end = spans[request].end if request in spans else ends[request]
            end = min(end, start + room)
            counts[request] = max(span.start - start, 0) if (span := request.unbroken_span(end)) else end - start
            room -= counts[request]
        return counts

    def pinned(self) -> set[Request]:
        return {each.request for batch in self._in_flight for each in batch.scheduled}

    def _share(self, prompts: Sequence[Request], budget: int) -> dict[Request, int]:
        """Half of the budget is the oldest prompt's, so that none starves. The rest goes to the shortest first."""
        counts = {each: min(self._readable(each), budget // 2) for each in prompts[:1]}
        budget -= sum(counts.values())
        for request in sorted(prompts, key=self._tokens_to_wait):
            more = min(self._readable(request) - counts.setdefault(request, 0), budget)
            counts[request], budget = counts[request] + more, budget - more
        return counts

    def _tokens_to_wait(self, request: Request) -> int:
        """What it must read before it can be answered, or before a request that shares its beginning can start."""
        end = len(request.tokens)
        return request.uncached_tokens - (end - self.admission.awaited.get(request, end))

    def _readable(self, request: Request) -> int:
        """The most tokens that one batch may take of a request. A snapshot can only be taken where a batch ends."""
        if (uncached := request.uncached_tokens) == 1 or not self.executor.cache.forgets:
            return uncached
        start = len(request.tokens) - uncached
        points = (point for point in request.snapshot_points if point > start and not request.unbroken_span(point))
        return min([len(request.tokens), *points]) - start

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
        seconds = speculative.clock() - batch.began
        with self.lock:
            self._account(batch.scheduled, seconds)
            if self._speculator:
                self._speculator.observe(batch.scheduled, rows, seconds)

    def free_finished(self) -> None:
        self.admission.release_finished(may_run=not self._in_flight)

    def _account(self, scheduled: Sequence[ScheduledRequest], seconds: float) -> None:
        """Charges a batch's time to prompts and to decoding, by their tokens, and stores the prompts that are due."""
        prompts = [each for each in scheduled if not each.decoding]
        if not (prompts or self._owed):
            return
        share = sum(len(each.entry.tokens) for each in prompts) / sum(len(each.entry.tokens) for each in scheduled)
        paced = any(each.decoding and not each.request.bulk for each in scheduled)
        self._owed = min(max(self._owed + seconds * (2 * share - 1), 0), MAX_OWED) if paced else 0
        if self._disk and prompts:
            due = self._disk.due and self.executor.depth == 1  # in a pipeline, reading the cache stalls every stage
            for each in prompts:
                if due or each.entry.wanted:
                    self._disk.save(each.entry.sequence, each.request.prompt_tokens)

    def _sample_request(self, item: ScheduledRequest, source: Source, first: int, narrow: bool) -> None:
        request, sequence, unverified = item.request, item.entry.sequence, len(item.draft)
        self.totals.drafted_tokens += len(item.draft)
        request.undone, request.shortages, request.last_pass = 0, 0, self.totals.passes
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
        if item.draft:
            with self.lock:  # now, since the next request may fork this sequence
                if request.sequence is sequence and sequence.tokens:  # else it was released or lost meanwhile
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
            if self.executor.is_short(len(request.tokens)):  # a later row would need LongRoPE's long factors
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

    def _schedule_request(self, request: Request, count: int, draft: Sequence[int]) -> ScheduledRequest:
        sequence = request.sequence
        assert sequence is not None
        start, cache = len(sequence.tokens), self.executor.cache
        if (cache.forgets and start + count in request.snapshot_points) or count < request.uncached_tokens:
            draft = ()
        if draft:
            try:
                cache.reserve(sequence, start + count + len(draft))
                sequence.snapshot(passing=True)
            except MemoryError:
                draft = ()
        wanted = 1 + len(draft) if count == request.uncached_tokens else 0
        entry = BatchEntry(sequence, [*request.tokens[start : start + count], *draft], wanted, spans=request.spans)
        return ScheduledRequest(request, entry, draft, request.decoding, start)
