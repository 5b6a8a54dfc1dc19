"""The engine loop, which runs the requests of many threads and asyncio tasks on one executor.

A step (`Engine._step`) asks the scheduler for a batch, waits for its logits and samples a token for each request.

There is no engine thread: whichever caller is waiting runs steps for everyone until its own request is ready, and then
another takes over. So a lone caller pays for no thread switch, and Ctrl-C reaches the work. A background thread is
started only for `async for`, since an event loop must not block.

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

from ggjit.engine import speculative
from ggjit.engine.prefix_cache import CachedPrefix
from ggjit.engine.request import Request
from ggjit.engine.scheduler import CHUNK_STEP, Scheduler, SchedulerConfig, Stats
from ggjit.engine.speculative import Speculator
from ggjit.errors import ArgumentError, DeviceError, Error, FormatError
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, CacheLostError, Executor
from ggjit.runtime.kv_cache import SequenceState
from ggjit.system import process

# Ctrl-C, new requests and every stream wait for the current step, so prompts are prefilled in chunks this long.
STEP_SECONDS = 0.5
EXIT_SECONDS = 10  # to wait for the background thread; a user's callback may never return
RETRIES = 2  # of a request whose cache was lost with a pipeline stage; the request may be what kills the stage

T = TypeVar("T")

_background_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    def __init__(self, executor: Executor, config: SchedulerConfig, speculator: Speculator | None = None) -> None:
        self._scheduler: Scheduler | None = Scheduler(executor, config, speculator)
        self._chunk_size = CHUNK_STEP
        self._executor_lock = process.rlock()  # guards the executor and its cache
        self._priority_lock = process.rlock()  # lets `_between_steps` go first, so that steps cannot starve it
        self._lock = process.rlock()  # guards the four below
        self._waiters: list[SimpleQueue[None]] = []
        self._requests: dict[Request, None] = {}  # in order of arrival
        self._runner: int | None = None  # the thread that is running steps
        self._thread: threading.Thread | None = None
        process.notify_after_fork(self)

    def after_fork(self) -> None:
        """Aborts other threads' requests in the child, or all requests if a step may have left them half updated."""
        if self._runner == threading.get_ident():  # a callback has forked
            return
        for request in self._requests:
            if self._runner or request.final_only or request.listener:
                request.listener = None
                request.abort(Error("this process was forked while another thread ran this request; make it again"))
        self._runner = self._thread = None
        if scheduler := self._scheduler:
            scheduler.abandon()

    def get_executor(self) -> Executor:
        """The executor. Raises if the model is closed."""
        return self._open().executor

    def with_executor(self, executor: Executor) -> Engine:
        """An engine for another executor on the same device. The two never run at the same time."""
        other = Engine(executor, SchedulerConfig())
        other._executor_lock, other._priority_lock = self._executor_lock, self._priority_lock
        return other

    def close(self) -> None:
        """Does not wait, since a running batch holds what it needs. So a signal handler may call it."""
        self._scheduler = None

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            self._requests.update(dict.fromkeys(requests))

    def wait(self, request: Request) -> None:
        """Runs steps, or waits for the thread that does, until the request has output or is done."""
        if self._runner == threading.get_ident():
            raise ArgumentError("a callback cannot generate with the model that called it")
        self._check_not_reentered()
        self._open()
        self._run_until(lambda: request.ready)

    def wake(self) -> None:
        """Has every waiting caller look at its request again."""
        with self._lock:
            for waiter in self._waiters:
                waiter.put(None)
            self._waiters = []

    def start_background_loop(self) -> None:
        """Makes sure that a thread runs steps for as long as an asyncio reader needs them."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                thread = threading.Thread(target=self._background_loop, name="ggjit-engine", daemon=True)
                _background_engines.add(self)
                if not process.start_thread(thread):
                    raise DeviceError(
                        "the system would not start a thread for `async for`; "
                        "raise its limit on threads or on memory, or read with `for`"
                    )
                self._thread = thread

    def stats(self) -> Stats:
        scheduler = self._open()
        with self._lock:
            requests = [request for request in self._requests if not request.done]
        running = min(sum(request.runnable for request in requests), scheduler.config.parallel)
        nbytes = scheduler.executor.cache.nbytes
        return replace(scheduler.totals, running=running, waiting=len(requests) - running, cache_bytes=nbytes)

    def latest_prefix(self, tokens: list[int] | None = None) -> CachedPrefix | None:
        """The conversation that ended last, or the last one that begins with `tokens`."""

        def find(scheduler: Scheduler) -> CachedPrefix | None:
            scheduler.free_finished()
            entries = reversed(scheduler.prefix_cache.entries)
            return next((each for each in entries if not tokens or each.tokens[: len(tokens)] == tokens), None)

        return self._between_steps(find)

    def restore_prefix(self, prefix: CachedPrefix) -> None:
        def restore(scheduler: Scheduler) -> None:
            scheduler.free_finished()
            scheduler.prefix_cache.insert(prefix)

        self._between_steps(restore)

    def prefill(
        self, sequence: SequenceState, tokens: Sequence[int], wanted: int, length: int = 0
    ) -> Iterator[NDArray[np.float32]]:
        """Runs `tokens` into an empty sequence, and yields the logits of the last `wanted`, a chunk at a time.

        `length` is the whole sequence's, if these tokens are only its beginning.
        """
        sequence.short, first = self.get_executor().is_short(length or len(tokens)), len(tokens) - wanted

        def next_part() -> list[BatchEntry]:
            start = len(sequence.tokens)  # 0 again if the cache has been emptied
            chunk = tokens[start : start + max(self._chunk_size, self.get_executor().min_chunk)]
            return [BatchEntry(sequence, chunk, min(len(chunk), max(0, start + len(chunk) - first)))]

        while first < len(tokens):
            if len(logits := self._run_batch(next_part)):
                first += len(logits)
                yield logits

    def prefill_each(
        self, texts: Sequence[Sequence[int]], wanted: Callable[[int], int]
    ) -> Iterator[NDArray[np.float32]]:
        """Yields, for each text, the outputs of its last `wanted(length)` tokens. Short texts share a batch."""
        encoder, is_short = self.get_executor().encoder, self.get_executor().is_short

        def parts(group: Sequence[Sequence[int]]) -> list[BatchEntry]:
            return [BatchEntry(SequenceState(short=is_short(len(text))), text, wanted(len(text))) for text in group]

        for group in _groups(texts, MAX_TOKENS):
            if len(group) == 1 and not encoder:
                yield np.concatenate(list(self.prefill(SequenceState(), group[0], wanted(len(group[0])))))
                continue
            ends = np.cumsum([wanted(len(text)) for text in group[:-1]], dtype=int)
            yield from np.split(self._run_batch(partial(parts, group)), ends)

    def _open(self) -> Scheduler:
        if (scheduler := self._scheduler) is None:
            raise ArgumentError("the model is closed")
        return scheduler

    def _check_not_reentered(self) -> None:
        if self._executor_lock._is_owned():  # type: ignore[attr-defined]
            raise ArgumentError("a signal handler cannot run the model that it interrupted; it can only close it")

    def _between_steps(self, work: Callable[[Scheduler], T]) -> T:
        """Calls `work` while no batch is running."""
        self._check_not_reentered()
        with process.needing_memory("run the model"), self._priority_lock, self._executor_lock:
            return work(self._open())

    def _run_batch(self, next_parts: Callable[[], Sequence[BatchEntry]]) -> NDArray[np.float32]:
        """Runs one batch. If its outputs overflow, changes to an empty f32 cache and calls `next_parts` again."""

        def run(scheduler: Scheduler) -> NDArray[np.float32]:
            began, parts = time.perf_counter(), next_parts()
            for part in parts:
                scheduler.prefix_cache.reserve(part.sequence, len(part.sequence.tokens) + len(part.tokens))
            results = scheduler.executor(parts)
            self._tune_chunk_size(parts, time.perf_counter() - began)
            if math.isfinite(results.min(initial=0)) and math.isfinite(results.max(initial=0)):
                return results
            if not scheduler.executor.narrow:
                raise FormatError(
                    "the model's results are not finite, even with its cache in f32; "
                    "its weights may be damaged, so download or convert it again"
                )
            scheduler.executor.widen()
            return run(scheduler)

        return self._between_steps(run)

    def _tune_chunk_size(self, parts: Sequence[BatchEntry], seconds: float) -> None:
        if (tokens := sum(len(part.tokens) for part in parts)) >= CHUNK_STEP:
            fitting = int(tokens * STEP_SECONDS / seconds)
            self._chunk_size = min(max(fitting // CHUNK_STEP, 1) * CHUNK_STEP, MAX_TOKENS)

    def _run_until(self, finished: Callable[[], bool]) -> None:
        try:
            if self._become_runner(finished):
                while not finished():
                    self._step()
                self._release_runner()  # not in a `finally`, where Ctrl-C could cut it short for good
        except BaseException:
            with self._lock:
                for request in list(self._requests):
                    if request.ready:
                        request.notify()
            self._release_runner()
            raise

    def _become_runner(self, finished: Callable[[], bool]) -> bool:
        """Waits until this thread may run steps (True), or until another has finished its work for it (False)."""
        me, woken = threading.get_ident(), SimpleQueue[None]()
        while True:
            with self._lock:
                self._waiters.append(woken)
                if not (needless := finished()) and self._runner is None:
                    self._runner = me
            if needless or self._runner == me:
                return not needless
            woken.get()

    def _release_runner(self) -> None:
        if self._runner == threading.get_ident():
            self._runner = None
        self.wake()

    def _step(self) -> None:
        scheduler = self._open()
        with self._lock:
            requests = self._runnable_requests(scheduler.config.parallel)
        with self._priority_lock:
            self._open()  # it may have been closed meanwhile
        with self._executor_lock:
            try:
                if batch := scheduler.next_batch(requests, max(self._chunk_size, scheduler.executor.min_chunk)):
                    rows = batch.rows()
                    self._tune_chunk_size([each.entry for each in batch.scheduled], speculative.clock() - batch.began)
            except (Error, MemoryError) as error:  # the device failed, which affects every request in the batch
                scheduler.abandon()
                for request in requests:
                    request.failures += 1
                    if not isinstance(error, CacheLostError) or request.failures > RETRIES:
                        request.abort(error)
                batch = None
        if batch:
            scheduler.sample(batch, rows)
            if scheduler.executor.depth > 1:  # the batch may hold requests that are no longer among `requests`
                requests = list({*requests, *(each.request for each in batch.scheduled)})
        for request in requests:
            if request.ready:
                request.notify()
        if any(request.done for request in requests):
            with self._executor_lock:
                scheduler.free_finished()
        if any(request.ready for request in requests):
            self.wake()

    def _runnable_requests(self, most: int) -> list[Request]:
        requests, finished = list[Request](), []
        for request in itertools.takewhile(lambda _: len(requests) < most, self._requests):
            if request.done:
                finished.append(request)
            elif request.runnable:
                requests.append(request)
        for request in finished:
            del self._requests[request]
        return requests

    def _background_loop(self) -> None:
        def idle() -> bool:
            with self._lock:
                return not any(request.listener and request.runnable for request in self._requests)

        while True:
            try:
                self._run_until(idle)
            except (Exception, SystemExit) as error:  # a callback raised, or the interpreter is exiting
                with self._lock:
                    for request in self._requests:
                        if request.listener:
                            request.abort(error)
            with self._lock:
                if idle():
                    self._thread = None
                    return


@atexit.register
def _stop_threads() -> None:
    """No batch may be running while the interpreter frees its code and memory."""
    for engine in list(_background_engines):
        if thread := engine._thread:
            engine.close()
            thread.join(EXIT_SECONDS)


def _groups(texts: Sequence[Sequence[int]], most: int) -> Iterator[list[Sequence[int]]]:
    """Groups consecutive texts, with at most `most` tokens in a group. A longer text is a group of its own."""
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
