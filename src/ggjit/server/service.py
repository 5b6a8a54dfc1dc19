"""The state that all HTTP requests share (`Service`), and what each one holds (`RequestContext`)."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from typing import TypeVar

from ggjit.engine.outputs import Delta
from ggjit.engine.stream import Stream
from ggjit.model import Model
from ggjit.server.errors import ApiError
from ggjit.server.metrics import Metrics
from ggjit.server.pool import ModelPool, ServedModel
from ggjit.server.settings import Settings
from ggjit.server.workers import DaemonExecutor, started_pool

T = TypeVar("T")

LARGE_BODY = 256 << 10  # bytes, which take a noticeable time to tokenize


class Service:
    """The models, the queue's count and the worker threads. Only the event loop's thread changes it."""

    def __init__(self, pool: ModelPool, settings: Settings) -> None:
        self.pool, self.settings, self.metrics = pool, settings, Metrics(pool.stats)
        self.slots = 0  # sequences that are running or waiting
        self.tasks: set[asyncio.Task[None]] = set()
        self.stopping = False
        # Few threads, as each competes with the engine for the GIL. Large requests delay only one another.
        self.small_work = started_pool(4, "ggjit-request")
        self.large_work = DaemonExecutor("ggjit-large-request", "read a large request")
        self.model_work = started_pool(2, "ggjit-passes")

    def stop(self) -> None:
        """Ends every request with an error that says why."""
        self.stopping = True
        for task in self.tasks:
            task.cancel()


class RequestContext:
    """One HTTP request's model, queue slots and streams. However the request ends, `close` releases them."""

    def __init__(self, service: Service) -> None:
        self._service, self.pool, self.settings = service, service.pool, service.settings
        self._served: ServedModel | None = None
        self._holding = False
        self.streams: list[Stream] = []
        self.body_size, self.generating = 0, False
        self.has_images = False  # even a small file can take long to decode, and much memory
        self._slots = 0
        self.began = self.loaded = self.first_token = time.perf_counter()

    async def use(self, name: str | None, keep_alive: float | None = None) -> None:
        """Holds the model that `name` picks, and waits until it is loaded. `keep_alive` is as in `ServedModel`."""
        self._served = served = self.pool.find(name)
        if not served.model:
            self.admit(max(self._slots, 1))
        self.pool.hold(served, keep_alive)
        self._holding = True
        self.model: Model = await self.pool.loaded(served)
        self.name, self.loaded = served.name, time.perf_counter()

    def failed(self, error: ApiError) -> None:
        if error.status >= 500 and self._served and self._served.model:
            self._served.failure = True
            if error.code == "out_of_memory":
                self.pool.relieve(at_least_one=True)

    def admit(self, sequences: int) -> None:
        """Takes this many slots, or raises 429. An idle server admits any number, since a retry would not help."""
        service, queue = self._service, self.settings.queue_size
        others = service.slots - self._slots
        if others and others + sequences > self.pool.parallel + queue:
            message = f"the server is busy: it runs {self.pool.parallel} sequences at once, and {queue} may wait"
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
                    self.first_token = time.perf_counter()
                    self._service.metrics.first_token.observe(self.first_token - self.began)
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
        if self._served and self._holding:
            self._holding = False
            self.pool.release(self._served)

    def _release(self, slots: int) -> None:
        self._slots -= slots
        self._service.slots -= slots
