"""Shares one forward pass among threads and tasks.

There is no thread of the engine's own while callers wait: one of them runs the passes, for everybody, until its own
answer is ready, and then another takes over. So a single caller pays for no hand-over, and Ctrl-C reaches the work.
Only for asyncio's readers, which cannot run passes, is a thread started.

Ctrl-C can land in any Python code, so locks are taken only by `with` on the lock itself. `threading.Condition` and
`contextmanager` would put Python code between taking a lock and the block that releases it.
"""

from __future__ import annotations

import atexit
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.prefix_cache import CachedPrefix
from ggjit.engine.request import Request
from ggjit.engine.scheduler import CHUNK_STEP, Scheduler, Settings, Stats
from ggjit.engine.speculative import Drafter
from ggjit.errors import ArgumentError, DeviceError, Error, FormatError
from ggjit.runtime.executor import MAX_TOKENS, CacheLostError, Executor, Part
from ggjit.runtime.kv_cache import SequenceState
from ggjit.system import process

# Ctrl-C, a new request and an answer's next token all wait for the pass, so prompts are cut into passes this long.
PASS_SECONDS = 0.5
EXIT_SECONDS = 10  # a user's callback may never return. The devices wait for their own work.
RETRIES = 2  # of a request whose cache was lost with a stage; more, and it may be what kills the stage

T = TypeVar("T")

_with_threads: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    def __init__(self, forward: Executor, settings: Settings | None = None, drafter: Drafter | None = None) -> None:
        self._scheduler: Scheduler | None = Scheduler(forward, settings or Settings(), drafter)
        self._chunk = CHUNK_STEP
        self._turn = process.rlock()  # for the pass and the cache
        self._gate = process.rlock()  # held by one who waits for a turn, so that generation cannot keep it for ever
        self._lock = process.rlock()  # guards the four below
        self._waiters: list[SimpleQueue[None]] = []
        self._jobs: dict[Request, None] = {}  # in order of arrival
        self._driver: int | None = None  # the thread that is running passes
        self._thread: threading.Thread | None = None
        process.tell_of_forks(self)

    def after_fork(self) -> None:
        """Other threads' requests end. If one of those threads was running passes, any request may be half updated."""
        if self._driver == threading.get_ident():  # a callback has forked
            return
        for job in self._jobs:
            if self._driver or job.whole or job.listener:
                job.listener = None
                job.end(Error("this process was forked while another thread ran this request; make it again"))
        self._driver = self._thread = None
        if scheduler := self._scheduler:
            scheduler.abandon()

    def open_forward(self) -> Executor:
        """The forward pass, unless the model is closed."""
        return self._open().forward

    def beside(self, forward: Executor) -> Engine:
        """For another pass on the same device, which takes turns with this one."""
        other = Engine(forward)
        other._turn, other._gate = self._turn, self._gate
        return other

    def close(self) -> None:
        """A pass in flight keeps what it needs, so this need not wait, and a signal handler may call it."""
        self._scheduler = None

    def submit(self, jobs: Iterable[Request]) -> None:
        with self._lock:
            self._jobs.update(dict.fromkeys(jobs))

    def wait(self, job: Request) -> None:
        """Returns when a job is ready."""
        if self._driver == threading.get_ident():
            raise ArgumentError("a callback cannot generate with the model that called it")
        self._check_not_in_pass()
        self._open()
        self._drive(lambda: job.ready)

    def wake(self) -> None:
        """For a job that was ended outside a pass."""
        with self._lock:
            for waiter in self._waiters:
                waiter.put(None)
            self._waiters = []

    def attend(self) -> None:
        """Sees to it that passes run for as long as a job with a listener needs them."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                thread = threading.Thread(target=self._serve, name="ggjit-engine", daemon=True)
                _with_threads.add(self)
                if not process.start_thread(thread):
                    raise DeviceError(
                        "the system would not start a thread for `async for`; "
                        "raise its limit on threads or on memory, or read with `for`"
                    )
                self._thread = thread

    def stats(self) -> Stats:
        scheduler = self._open()
        with self._lock:
            jobs = [job for job in self._jobs if not job.done]
        running = min(sum(job.runnable for job in jobs), scheduler.settings.parallel)
        nbytes = scheduler.forward.cache.nbytes
        return replace(scheduler.totals, running=running, waiting=len(jobs) - running, cache_bytes=nbytes)

    def latest(self, tokens: list[int] | None = None) -> CachedPrefix | None:
        """The last conversation to end, or the last that began with these tokens."""

        def find(scheduler: Scheduler) -> CachedPrefix | None:
            scheduler.retire()
            kept = reversed(scheduler.prefixes.kept)
            return next((each for each in kept if not tokens or each.tokens[: len(tokens)] == tokens), None)

        return self._alone(find)

    def restore(self, kept: CachedPrefix) -> None:
        def keep(scheduler: Scheduler) -> None:
            scheduler.retire()
            scheduler.prefixes.keep(kept)

        self._alone(keep)

    def read(
        self, history: SequenceState, tokens: Sequence[int], wanted: int, length: int = 0
    ) -> Iterator[NDArray[np.float32]]:
        """Reads tokens into an empty history, and yields the logits of the last `wanted` of them, a pass at a time.

        `length` is that of the whole sequence, if these are only its beginning.
        """
        history.short, first = self.open_forward().is_short(length or len(tokens)), len(tokens) - wanted

        def next_part() -> list[Part]:
            start = len(history.tokens)  # 0 again if the cache has been emptied
            chunk = tokens[start : start + self._chunk]
            return [Part(history, chunk, min(len(chunk), max(0, start + len(chunk) - first)))]

        while first < len(tokens):
            if len(logits := self._read(next_part)):
                first += len(logits)
                yield logits

    def read_each(self, texts: Sequence[Sequence[int]], wanted: Callable[[int], int]) -> Iterator[NDArray[np.float32]]:
        """For each text in turn, the results of its last `wanted(length)` tokens. Short texts share a pass."""
        encoder, is_short = self.open_forward().encoder, self.open_forward().is_short

        def parts(group: Sequence[Sequence[int]]) -> list[Part]:
            return [Part(SequenceState(short=is_short(len(text))), text, wanted(len(text))) for text in group]

        for group in _groups(texts, MAX_TOKENS):
            if len(group) == 1 and not encoder:
                yield np.concatenate(list(self.read(SequenceState(), group[0], wanted(len(group[0])))))
                continue
            ends = np.cumsum([wanted(len(text)) for text in group[:-1]], dtype=int)
            yield from np.split(self._read(partial(parts, group)), ends)

    def _open(self) -> Scheduler:
        if (scheduler := self._scheduler) is None:
            raise ArgumentError("the model is closed")
        return scheduler

    def _check_not_in_pass(self) -> None:
        if self._turn._is_owned():  # type: ignore[attr-defined]
            raise ArgumentError("a signal handler cannot run the model that it interrupted; it can only close it")

    def _alone(self, work: Callable[[Scheduler], T]) -> T:
        """Between two passes."""
        self._check_not_in_pass()
        with process.needing_memory("run the model"), self._gate, self._turn:
            return work(self._open())

    def _read(self, next_parts: Callable[[], Sequence[Part]]) -> NDArray[np.float32]:
        """A pass's results, all finite. It asks for the parts again if it has had to widen, and so empty, the cache."""

        def run(scheduler: Scheduler) -> NDArray[np.float32]:
            began, parts = time.perf_counter(), next_parts()
            for part in parts:
                scheduler.prefixes.reserve(part.history, len(part.history.tokens) + len(part.tokens))
            results = scheduler.forward(parts)
            self._pace(parts, time.perf_counter() - began)
            if math.isfinite(results.min(initial=0)) and math.isfinite(results.max(initial=0)):
                return results
            if not scheduler.forward.narrow:
                raise FormatError(
                    "the model's results are not finite, even with its cache in f32; "
                    "its weights may be damaged, so download or convert it again"
                )
            scheduler.forward.widen()
            return run(scheduler)

        return self._alone(run)

    def _pace(self, parts: Sequence[Part], seconds: float) -> None:
        if (tokens := sum(len(part.tokens) for part in parts)) >= CHUNK_STEP:
            fitting = int(tokens * PASS_SECONDS / seconds)
            self._chunk = min(max(fitting // CHUNK_STEP, 1) * CHUNK_STEP, MAX_TOKENS)

    def _drive(self, over: Callable[[], bool]) -> None:
        try:
            if self._take_over(over):
                while not over():
                    self._step()
                self._hand_over()  # not in a `finally`, where Ctrl-C could cut it short for good
        except BaseException:
            with self._lock:
                for job in list(self._jobs):
                    if job.ready:
                        job.tell()
            self._hand_over()
            raise

    def _take_over(self, over: Callable[[], bool]) -> bool:
        """Waits until this thread is the one to run passes, or until it has no need to."""
        me, woken = threading.get_ident(), SimpleQueue[None]()
        while True:
            with self._lock:
                self._waiters.append(woken)
                if not (needless := over()) and self._driver is None:
                    self._driver = me
            if needless or self._driver == me:
                return not needless
            woken.get()

    def _hand_over(self) -> None:
        if self._driver == threading.get_ident():
            self._driver = None
        self.wake()

    def _step(self) -> None:
        scheduler = self._open()
        with self._lock:
            jobs = self._next_jobs(scheduler.settings.parallel)
        with self._gate:
            self._open()  # it may have been closed meanwhile
        with self._turn:
            try:
                if flight := scheduler.next_flight(jobs, self._chunk):
                    rows = flight.rows()
                    self._pace([each.part for each in flight.shares], time.perf_counter() - flight.began)
            except (Error, MemoryError) as error:  # the device's, and so no one request's
                scheduler.abandon()
                for job in jobs:
                    job.losses += 1
                    if not isinstance(error, CacheLostError) or job.losses > RETRIES:
                        job.end(error)
                flight = None
        if flight:
            scheduler.sample(flight, rows)
            if scheduler.forward.depth > 1:  # it may have been started for jobs that have since lost their places
                jobs = list({*jobs, *(each.job for each in flight.shares)})
        for job in jobs:
            if job.ready:
                job.tell()
        if any(job.done for job in jobs):
            with self._turn:
                scheduler.retire()
        if any(job.ready for job in jobs):
            self.wake()

    def _next_jobs(self, most: int) -> list[Request]:
        jobs, over = list[Request](), []
        for job in itertools.takewhile(lambda _: len(jobs) < most, self._jobs):
            if job.done:
                over.append(job)
            elif job.runnable:
                jobs.append(job)
        for job in over:
            del self._jobs[job]
        return jobs

    def _serve(self) -> None:
        def idle() -> bool:
            with self._lock:
                return not any(job.listener and job.runnable for job in self._jobs)

        while True:
            try:
                self._drive(idle)
            except (Exception, SystemExit) as error:  # a callback's, or the interpreter's end
                with self._lock:
                    for job in self._jobs:
                        if job.listener:
                            job.end(error)
            with self._lock:
                if idle():
                    self._thread = None
                    return


@atexit.register
def _stop_threads() -> None:
    """A pass must not be in flight while the interpreter frees its code and memory."""
    for engine in list(_with_threads):
        if thread := engine._thread:
            engine.close()
            thread.join(EXIT_SECONDS)


def _groups(texts: Sequence[Sequence[int]], most: int) -> Iterator[list[Sequence[int]]]:
    """Runs of texts with at most `most` tokens in all. A longer text is alone."""
    group: list[Sequence[int]] = []
    tokens = 0
    for text in texts:
        if group and tokens + len(text) > most:
            yield group
            group, tokens = [], 0
        group.append(text)
        tokens += len(text)
    if group:
        yield group
