"""Continuous batching: what each pass holds, and what becomes of its logits.

Every answer under way gets its next token in each pass, and prompts fill the rest in their order of arrival.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ggjit.engine.prefix_cache import CachedPrefix, PrefixCache, shared
from ggjit.engine.request import Request
from ggjit.engine.speculative import Drafter
from ggjit.errors import Error
from ggjit.runtime.executor import MAX_TOKENS, Executor, Part, Rows
from ggjit.runtime.kv_cache import SequenceState
from ggjit.sampling.candidates import Candidates, Source
from ggjit.sampling.sampler import Shortlist

CHUNK_STEP = 32  # tokens; fewer would leave a product's panel part empty
MAX_PARALLEL = 256


class SamplingInterruptedError(Error):
    """A request's sampler and writer were left half updated. What the cache holds for it is still right."""


@dataclass
class Stats:
    """The first three are of this moment, and the others are totals since the model was loaded."""

    running: int = 0  # requests that are in the passes
    waiting: int = 0
    cache_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, the ones that did not have to be read
    generated_tokens: int = 0
    passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those


@dataclass(frozen=True)
class Settings:
    parallel: int = 1
    cache_bytes: int = 0  # for conversations that are over
    draft_tokens: int = 0


@dataclass(frozen=True)
class Share:
    job: Request
    part: Part
    guesses: Sequence[int] = ()  # the last of the part's tokens


@dataclass(frozen=True)
class InFlightBatch:
    """A pass that has been started."""

    shares: list[Share]
    began: float
    narrow: bool  # whether the cache was, then
    rows: Callable[[], Rows]


class Scheduler:
    """Not for two threads at once. It can be interrupted anywhere, which ends at most the job that is being sampled."""

    def __init__(self, forward: Executor, settings: Settings, drafter: Drafter | None) -> None:
        self.forward, self.settings, self._drafter = forward, settings, drafter
        self.prefixes, self.totals = PrefixCache(forward.cache, settings.cache_bytes), Stats()
        self._begun: list[Request] = []
        self._candidates = Candidates(forward.threads)
        if forward.columns == forward.vocab:  # it gives logits, and a first request should compile nothing
            self._candidates.prepare(forward.device, 1, forward.columns)
        self._flights: deque[InFlightBatch] = deque()
        self._overflowed = False

    def next_flight(self, jobs: Sequence[Request], chunk: int) -> InFlightBatch | None:
        """Starts as many passes as the model can work on at once, and hands over the oldest."""
        overflowed, self._overflowed = self._overflowed, False
        if overflowed and self.forward.narrow:
            self.forward.widen()
        while len(self._flights) < self.forward.depth:
            busy = {each.job for flight in self._flights for each in flight.shares if each.part.wanted}
            if not (shares := self.plan(jobs, chunk, busy)):
                break
            began, narrow = time.perf_counter(), self.forward.narrow
            self._flights.append(
                InFlightBatch(shares, began, narrow, self.forward.start([each.part for each in shares]))
            )
            for each in shares:
                if self.forward.cache.forgets and len(each.part.history.tokens) in each.job.marks:
                    each.part.history.snapshot()
        return self._flights.popleft() if self._flights else None

    def abandon(self) -> None:
        """After a pass has failed. Jobs that go on will ask for their logits again."""
        self._flights.clear()

    def plan(self, everyone: Sequence[Request], chunk: int, busy: Collection[Request] = ()) -> list[Share]:
        """The next pass: about `chunk` tokens, from its share of the jobs. Those that are `busy` await another."""
        self.retire()
        jobs, most = [job for job in everyone if job not in busy], -(-len(everyone) // self.forward.depth)
        for job in jobs:
            if job.history and job.history.short != self._is_short(job):  # it has outgrown LongRoPE's short factors
                self._keep(job.history, job.tokens)
                job.history = self._start(job)
            if job.history and len(job.history.tokens) >= len(job.tokens):  # wrong guesses, or logits never used
                job.history.truncate(len(job.tokens) - 1)
        answering = [job for job in jobs if job.history and len(job.history.tokens) == len(job.tokens) - 1]
        guesses = self._guesses(answering[:most], most)
        shares = [self._share(job, 1, guesses.get(job, ())) for job in answering[:most]]
        used = sum(len(each.part.tokens) for each in shares if each)
        room = min(max(chunk - used, CHUNK_STEP - used % CHUNK_STEP), MAX_TOKENS - used)
        for job in jobs:
            if room and job not in answering and (job.history or self._begin(job, everyone)):
                shares.append(share := self._share(job, room))
                room -= len(share.part.tokens) if share else 0
        return [each for each in shares if each]

    def sample(self, flight: InFlightBatch, rows: Rows) -> None:
        self.totals.passes += 1
        source = self._candidates.of(rows)
        firsts = itertools.accumulate((each.part.wanted for each in flight.shares), initial=0)
        for share, first in zip(flight.shares, firsts, strict=False):
            job = share.job
            try:
                self._advance(share, source, first, flight.narrow)
            except Exception as error:  # a user's callback may raise anything, and only its own request hears of it
                job.end(error)
            except BaseException:
                job.end(SamplingInterruptedError("the thread that was sampling for this request was interrupted"))
                raise

    def retire(self) -> None:
        """Lets go of the jobs that are over. What they have read stays for others."""
        for job in [job for job in self._begun if job.done]:
            if job.history and isinstance(job.error, SamplingInterruptedError | None):
                self._keep(job.history, job.tokens)
            if self._drafter:
                self._drafter.forget(job)
            job.history = None
            self._begun.remove(job)  # last, so that the next call finishes what Ctrl-C cuts short

    def _keep(self, history: SequenceState, tokens: list[int]) -> None:
        history.truncate(len(tokens))
        history.settle()
        if history.tokens:
            self.prefixes.keep(CachedPrefix(list(tokens), history))

    def _is_short(self, job: Request) -> bool:
        return self.forward.is_short(len(job.tokens))

    def _start(self, job: Request) -> SequenceState:
        running = [each.history for each in self._begun if each.history]
        return self.prefixes.start(job.tokens, self._is_short(job), running)

    def _advance(self, share: Share, source: Source, first: int, narrow: bool) -> None:
        job = share.job
        self.totals.drafted_tokens += len(share.guesses)
        for row, guess in zip(range(first, first + share.part.wanted), (*share.guesses, None), strict=False):
            if job.done:
                return
            logits = source(row, job.sampler)
            if narrow and not math.isfinite(logits.logits[0] if isinstance(logits, Shortlist) else logits[0]):
                self._overflowed = True  # the job asks for this row again, from a wider cache
                break
            choice = job.sampler(logits)
            job.append(choice)
            self.totals.generated_tokens += 1
            if choice.token != guess or job.done:
                break
            self.totals.accepted_tokens += 1
        if share.guesses:  # at once, since the next request may fork this history
            share.part.history.truncate(len(job.tokens) - 1)

    def _guesses(self, answering: Sequence[Request], jobs: int) -> dict[Request, list[int]]:
        # Once a pass has a panel of tokens it is bound by arithmetic, and a guess costs as much as a token.
        most = min(self.settings.draft_tokens, CHUNK_STEP // max(jobs, 1) - 1)
        wanted = {}
        for job in answering:
            # A row past LongRoPE's short context needs the long factors.
            left = self.forward.short_context - len(job.tokens) if self._is_short(job) else most
            if count := min(most, job.room - 1, left):
                wanted[job] = count
        return self._drafter.guess(wanted) if self._drafter and most > 0 and wanted else {}

    def _begin(self, job: Request, jobs: Sequence[Request]) -> bool:
        """Gives a job its history, unless another is about to read much of the same prompt for it."""
        others = [each for each in jobs if each is not job and self._is_short(each) == self._is_short(job)]
        common = [min(shared(each.tokens, job.tokens), len(job.tokens) - 1) for each in others]
        for other, length in zip(others, common, strict=True):
            if other.history and not other.done and len(other.history.tokens) + CHUNK_STEP <= length:
                other.marks.add(length)
                return False
        self._begun.append(job)
        job.history = self._start(job)
        job.cached_tokens = len(job.history.tokens)
        self.totals.prompt_tokens += job.prompt_tokens
        self.totals.cached_tokens += job.cached_tokens
        if self.forward.cache.forgets:
            # Later prompts are likely to part from this one where it parts from others, or near its end.
            common += [shared(each.tokens, job.tokens[:-1]) for each in self.prefixes.kept]
            likely = (max(common, default=0), (job.prompt_tokens - 1) // CHUNK_STEP * CHUNK_STEP)
            job.marks |= {mark for mark in likely if mark >= CHUNK_STEP}
        return True

    def _share(self, job: Request, most: int, guesses: Sequence[int] = ()) -> Share | None:
        history = job.history
        assert history is not None
        start = len(history.tokens)
        marks = [mark for mark in job.marks if mark > start and self.forward.cache.forgets]
        end = min(start + most, len(job.tokens), *marks)
        if end in marks:
            guesses = ()  # a snapshot can only be taken where a pass ends
        try:
            self.prefixes.reserve(history, end + len(guesses))
        except Error as error:
            job.end(error.with_traceback(None))
            return None
        if guesses:
            history.snapshot(passing=True)
        wanted = 1 + len(guesses) if end == len(job.tokens) else 0
        return Share(job, Part(history, [*job.tokens[start:end], *guesses], wanted), guesses)
