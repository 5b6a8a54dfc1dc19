"""The state that all HTTP requests share (`Service`), and what each one holds (`RequestContext`)."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from ggjit.engine.outputs import Delta
from ggjit.engine.stream import Stream
from ggjit.model import Model
from ggjit.server.errors import ApiError
from ggjit.server.metrics import Metrics
from ggjit.server.settings import Settings
from ggjit.system import machine, process

T = TypeVar("T")

LARGE_BODY = 256 << 10  # bytes, which take a noticeable time to tokenize


class _DaemonExecutor(Executor):
    """Runs one call at a time. Unlike a `ThreadPoolExecutor`, it does not make the process's exit wait for one."""

    def __init__(self) -> None:
        self._turn = threading.Lock()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()

        def run() -> None:
            with self._turn:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function(*args, **kwargs))
                    except Exception as error:
                        future.set_exception(error)

        if not process.start_thread(threading.Thread(target=run, name="ggjit-large-request", daemon=True)):
            raise process.no_memory("read a large request")
        return future


def _started_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """A pool would start its threads under load, when there may be no memory for them."""
    machine.limit_arenas()
    pool, started = ThreadPoolExecutor(threads, name), threading.Event()
    try:
        for _ in range(threads):
            pool.submit(started.wait)
    except RuntimeError:
        raise process.no_memory("start the server's threads") from None
    finally:
        started.set()
    return pool


class Service:
    """The model, the queue's count and the worker threads. Only the event loop's thread changes it."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.metrics = model, settings, Metrics(model)
        self.slots = 0  # sequences that are running or waiting
        self.tasks: set[asyncio.Task[None]] = set()
        self.stopping = False
        self.failure = False  # a request has had a 5xx, and the model has not passed a trial since
        # Few threads, as each competes with the engine for the GIL. Large requests delay only one another.
        self.small_work = _started_pool(4, "ggjit-request")
        self.large_work = _DaemonExecutor()
        self.model_work = _started_pool(2, "ggjit-passes")

    def stop(self) -> None:
        """Ends every request with an error that says why."""
        self.stopping = True
        for task in self.tasks:
            task.cancel()


class RequestContext:
    """One HTTP request's queue slots and streams. However the request ends, `close` releases them."""

    def __init__(self, service: Service) -> None:
        self._service, self.model, self.settings = service, service.model, service.settings
        self.streams: list[Stream] = []
        self.body_size, self.generating = 0, False
        self.has_images = False  # even a small file can take long to decode, and much memory
        self._slots, self._began = 0, time.perf_counter()

    def admit(self, sequences: int) -> None:
        """Takes this many slots, or raises 429. An idle server admits any number, since a retry would not help."""
        service, queue = self._service, self.settings.queue_size
        others = service.slots - self._slots
        if others and others + sequences > self.model.parallel + queue:
            message = f"the server is busy: it runs {self.model.parallel} sequences at once, and {queue} may wait"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        service.slots, self._slots = others + sequences, sequences

    async def work(self, function: Callable[[], T]) -> T:
        """Runs Python that may be slow, off the event loop."""
        threads = (
            self._service.large_work if self.body_size > LARGE_BODY or self.has_images else self._service.small_work
        )
        return await asyncio.wrap_future(threads.submit(function))

    async def compute(self, function: Callable[[], T]) -> T:
        """Runs a call that blocks on the model, off the event loop."""
        return await asyncio.wrap_future(self._service.model_work.submit(function))

    async def open(self, make: Callable[[T], Stream], choices: Iterable[T]) -> None:
        """Makes the streams, each in a call of its own so that other requests can run in between."""
        for choice in choices:  # one that is made after the client has left is never read, and so never runs
            self.streams.append(await self.work(partial(make, choice)))

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta | None]]:
        """The streams' deltas as they come, each with its stream's index. None says that a stream has ended."""
        self.generating = True
        arrived = asyncio.Queue[tuple[int, Delta | Exception | None]](len(self.streams))

        async def forward(index: int, stream: Stream) -> None:
            try:
                async for delta in stream.deltas():
                    await arrived.put((index, delta))
            except Exception as error:
                await arrived.put((index, error))
            else:
                await arrived.put((index, None))

        tasks = [asyncio.create_task(forward(*each)) for each in enumerate(self.streams)]
        try:
            left, first = len(tasks), True
            while left:
                index, item = await arrived.get()
                if isinstance(item, Exception):
                    raise item
                if first:
                    self._service.metrics.first_token.observe(time.perf_counter() - self._began)
                    first = False
                if item is None:
                    left -= 1
                    self._release(1)
                yield index, item
        finally:
            for task in tasks:
                task.cancel()

    async def finish(self) -> None:
        async for _ in self.deltas():
            pass

    def close(self) -> None:
        for stream in self.streams:
            stream.close()
        self._release(self._slots)

    def _release(self, slots: int) -> None:
        self._slots -= slots
        self._service.slots -= slots
