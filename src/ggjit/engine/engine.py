"""The engine loop, which runs the requests of many threads and asyncio tasks on one executor.

A step (`Engine._step`) asks the scheduler for a batch, waits for its logits and samples a token for each request.

There is no engine thread: whichever caller is waiting runs steps for everyone until its own request is ready, and then
another takes over. So a lone caller pays for no thread switch, and Ctrl-C reaches the work. A background thread is
started only where the caller must not block: for `async for`, and to give back the memory of a dropped stream.

Ctrl-C can land in any Python code, so locks are taken only by `with` on the lock itself. `threading.Condition` and
`contextmanager` would put Python code between taking a lock and the block that releases it.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import TypeVar

from ggjit.engine import speculative
from ggjit.engine.admission import CHUNK_STEP
from ggjit.engine.config import Stats
from ggjit.engine.images import Images
from ggjit.engine.prefix_cache import CachedPrefix
from ggjit.engine.request import RETRIES, Request
from ggjit.engine.scheduler import Scheduler
from ggjit.errors import ArgumentError, DeviceError, Error
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, CacheLostError, Executor
from ggjit.runtime.kv_cache import SequenceState
from ggjit.system import process

# Ctrl-C, new requests and every stream wait for the current step, so prompts are prefilled in chunks this long, or
# half as long while others are waiting.
STEP_SECONDS = 0.5
RETRY_SECONDS = 0.02  # before a request that found no memory tries again
EXIT_SECONDS = 10  # to wait for the background thread; a user's callback may never return

T = TypeVar("T")


class _EngineThread(threading.Thread):
    def __init__(self, engine: Engine, target: Callable[[], None]) -> None:
        super().__init__(target=target, name="ggjit-engine", daemon=True)
        self.engine = weakref.ref(engine)


class ChunkSize:
    """The number of tokens that an executor reads in STEP_SECONDS."""

    def __init__(self) -> None:
        self._tokens = CHUNK_STEP

    def get(self, executor: Executor, shared: bool) -> int:
        return max(self._tokens // (1 + shared) // CHUNK_STEP * CHUNK_STEP, CHUNK_STEP, executor.min_chunk)

    def observe(self, entries: Sequence[BatchEntry], seconds: float) -> None:
        if (tokens := sum(len(entry.tokens) for entry in entries)) >= CHUNK_STEP:
            self._tokens = min(int(tokens * STEP_SECONDS / seconds), MAX_TOKENS)


class Engine:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._chunk_size, self._executor_lock = ChunkSize(), scheduler.lock
        self._priority_lock = process.rlock()  # lets `_between_steps` go first, so that steps cannot starve it
        self._steps_until = 0.0  # the time before which `beside` leaves the executor to the requests
        self._lock = process.rlock()  # guards the five below
        self._waiters: list[SimpleQueue[None]] = []
        self._requests: dict[Request, None] = {}  # those that have had a place in the batch, oldest first
        self._queues: deque[deque[Request]] = deque()  # the others, by the call that made them; calls take turns
        self._runner: int | None = None  # the thread that is running steps
        self._thread: threading.Thread | None = None
        process.notify_after_fork(self)

    def after_fork(self) -> None:
        """Aborts other threads' requests in the child, or all requests if a step may have left them half updated."""
        if self._runner == threading.get_ident():  # a callback has forked
            return
        for request in self._every_request():
            if self._runner or request.final_only or request.listener:
                request.listener = None
                request.abort(Error("this process was forked while another thread ran this request; make it again"))
        self._runner = self._thread = None
        if scheduler := self._scheduler:
            scheduler.abandon()
            scheduler.admission.borrowers.clear()

    def get_executor(self) -> Executor:
        """The executor. Raises if the model is closed."""
        return self._open().executor

    def get_images(self) -> Images:
        images = self._open().images
        assert images
        return images

    def close(self) -> None:
        """Does not wait, since a running batch holds what it needs. So a signal handler may call it."""
        self._scheduler = None

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.reader, request.bulk = threading.get_ident(), len(requests) > 1
        with self._lock:
            self._queues.append(deque(requests))

    def wait(self, request: Request) -> None:
        """Runs steps, or waits for the thread that does, until the request has output or is done."""
        if self._runner == threading.get_ident():
            raise ArgumentError("a callback cannot generate with the model that called it")
        self._check_not_reentered()
        self._open()
        request.reader = threading.get_ident()
        self._run_until(lambda: request.ready)

    def wake(self) -> None:
        """Has every waiting caller look at its request again."""
        with self._lock:
            for waiter in self._waiters:
                waiter.put(None)
            self._waiters = []

    def start_background_loop(self) -> None:
        """Makes sure that a thread runs steps for as long as an asyncio reader needs them."""
        if not self._start_thread():
            self._between_steps(lambda scheduler: scheduler.admission.reclaim(scheduler.pinned()))
            if not self._start_thread():
                raise DeviceError(
                    "the system would not start a thread for `async for`; "
                    "raise its limit on threads or on memory, or read with `for`"
                )

    def _start_thread(self) -> bool:
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                if not process.start_thread(thread := _EngineThread(self, self._background_loop)):
                    return False
                self._thread = thread
        return True

    def stats(self) -> Stats:
        scheduler = self._open()
        with self._lock:
            requests = {request for request in self._every_request() if not request.done}
        runnable = [each for each in requests if each.runnable and not scheduler.admission.is_blocked(each)]
        running = min(len(runnable), scheduler.config.parallel)
        nbytes = scheduler.executor.cache.nbytes
        return replace(scheduler.totals, running=running, waiting=len(requests) - running, cache_bytes=nbytes)

    def latest_prefix(self, tokens: list[int] | None = None) -> CachedPrefix | None:
        """The conversation that ended last, or the last one that begins with `tokens`."""

        def find(scheduler: Scheduler) -> CachedPrefix | None:
            scheduler.free_finished()
            entries = (each for each in reversed(scheduler.admission.prefix_cache.entries) if each.ended)
            return next((each for each in entries if not tokens or each.tokens[: len(tokens)] == tokens), None)

        return self._between_steps(find)

    def restore_prefix(self, prefix: CachedPrefix) -> None:
        def restore(scheduler: Scheduler) -> None:
            scheduler.free_finished()
            scheduler.admission.prefix_cache.insert(prefix)

        self._between_steps(restore)

    def beside(self, work: Callable[[bool], T], own: Sequence[SequenceState] = ()) -> T:
        """Runs a batch that is no request's, such as embeddings. Requests then get as much time, before the next one.

        `work` is told whether any are running. If it finds no memory, it is called again with what the prefix cache
        held. Then it waits for the `borrowers` older than its `own`, and then takes what everyone else holds.
        """
        me = threading.get_ident()

        def others() -> bool:
            with self._lock:
                return any(each.runnable and (each.listener or each.reader != me) for each in self._every_request())

        def run(scheduler: Scheduler) -> list[T]:
            began, admission = time.perf_counter(), scheduler.admission
            try:
                with contextlib.suppress(MemoryError):
                    return [work(others())]
                with self._lock:
                    running = {each for each in self._requests if each.runnable}
                admission.reclaim(running | scheduler.pinned())
                with contextlib.suppress(MemoryError):
                    return [work(others())]
                borrowers = list(admission.borrowers)
                waits = may_wait and borrowers and borrowers[0] not in own
                for each in own if waits else set(borrowers).difference(own):
                    each.clear()
                if waits:
                    return []
                admission.reclaim(scheduler.pinned())
                return [work(True)]
            finally:
                owed = max(self._steps_until - began, 0) if may_wait and others() else 0  # by other threads' batches
                self._steps_until = 2 * time.perf_counter() - began + owed
                with self._lock:
                    for request in self._requests:
                        request.shortages = 0  # it is not alone

        self._check_not_reentered()
        may_wait = self._runner != me  # or a callback is calling
        while True:
            if may_wait:
                self._run_until(lambda: time.perf_counter() >= self._steps_until or not others())
            if results := self._between_steps(run):
                return results[0]
            time.sleep(RETRY_SECONDS)

    @contextlib.contextmanager
    def borrowing(self, *own: SequenceState) -> Iterator[None]:
        """For sequences that are kept from one call of `beside` to the next. Others wait for their memory."""
        borrowers = self._open().admission.borrowers
        try:
            borrowers += own
            yield
        finally:
            try:
                for each in own:
                    each.clear()
            finally:
                for each in set(own).intersection(borrowers):
                    borrowers.remove(each)

    def trim(self, other: Executor | None = None) -> None:
        """Gives back the memory that finished work has left in the cache, or in that of an `other` executor."""

        def run(scheduler: Scheduler) -> None:
            scheduler.free_finished()
            if other:
                other.cache.trim(0)
            else:
                scheduler.admission.trim()

        with contextlib.suppress(Error):  # the model is closed, or a signal handler is calling
            self._between_steps(run)

    def cancel(self, request: Request) -> None:
        """Ends a request and frees its memory. It waits for no step, and does not block an event loop."""
        if request.listener or self._runner:
            self.drop(request)
            self.wake()
        else:
            request.abort()
            self.wake()
            if request.sequence:
                self.trim()

    def drop(self, request: Request) -> None:
        """Ends a request. The garbage collector may call it under any lock, so a thread gives the memory back."""
        ends, scheduler = not request.done, self._scheduler
        request.abort()
        if ends and request.sequence and scheduler and scheduler.admission.may_shrink:
            process.start_thread(_EngineThread(self, self.trim))

    def _every_request(self) -> Iterator[Request]:
        return itertools.chain(self._requests, *self._queues)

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
                shared = len(requests) > 1 and not all(request.bulk for request in requests)
                if batch := scheduler.next_batch(requests, self._chunk_size.get(scheduler.executor, shared)):
                    rows = batch.rows()
                    self._chunk_size.observe(
                        [each.entry for each in batch.scheduled], speculative.clock() - batch.began
                    )
            except MemoryError as error:
                scheduler.abandon()
                batch, self._chunk_size = None, ChunkSize()
                traceback.clear_frames(error.__traceback__)  # they hold the batch's sequences
                scheduler.admission.relieve(requests, error)
            except Error as error:  # the device failed, which affects every request in the batch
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
            batch.scheduled.clear()  # or it would hold their pages while another thread looks for memory
        for request in requests:
            if request.ready:
                request.notify()
        if any(request.done for request in requests):
            with self._executor_lock:
                scheduler.free_finished()
        if turn_ends := 0 < self._steps_until <= time.perf_counter():
            self._steps_until = 0
        if turn_ends or any(request.ready for request in requests):
            self.wake()
        elif not batch and not scheduler.encoded:
            time.sleep(RETRY_SECONDS)

    def _runnable_requests(self, most: int) -> list[Request]:
        requests, finished = list[Request](), []
        for request in itertools.takewhile(lambda _: len(requests) < most, self._requests):
            if request.done:
                finished.append(request)
            elif request.runnable:
                requests.append(request)
        for request in finished:
            del self._requests[request]
        while len(requests) < most and self._queues:
            if not (queue := self._queues[0]):
                self._queues.popleft()
                continue
            if not (request := queue[0]).done and request not in self._requests:
                self._requests[request] = None
                requests.append(request)
            queue.popleft()  # last, so that Ctrl-C loses no request
            self._queues.rotate(-1)
        return requests

    def _background_loop(self) -> None:
        def idle() -> bool:
            with self._lock:
                return not any(request.listener and request.runnable for request in self._every_request())

        while True:
            try:
                self._run_until(idle)
                self.trim()  # readers may have left
            except (Exception, SystemExit) as error:  # a callback raised, or the interpreter is exiting
                with self._lock:
                    for request in self._every_request():
                        if request.listener:
                            request.abort(error)
            with self._lock:
                if idle():
                    self._thread = None
                    return


@atexit.register
def _stop_threads() -> None:
    """No batch may be running while the interpreter frees its code and memory."""
    for thread in threading.enumerate():
        if isinstance(thread, _EngineThread) and (engine := thread.engine()):
            engine.close()
            thread.join(EXIT_SECONDS)
