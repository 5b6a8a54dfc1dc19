"""Reading an answer while it is generated."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Self

from ggjit.engine.engine import Engine
from ggjit.engine.outputs import Completion, Delta, extend
from ggjit.engine.request import Request


class Stream(Iterator[str], AsyncIterator[str]):
    """Text as it is generated, in whole characters, for `for` or `async for`. Work begins with the first read.

    `completion` holds what has been read so far.
    """

    def __init__(self, engine: Engine, job: Request) -> None:
        self._engine, self._job, self._submitted, self._closed = engine, job, False, False
        self.completion = Completion(prompt_tokens=job.prompt_tokens)
        weakref.finalize(self, job.end)

    def __next__(self) -> str:
        for delta in self.deltas():
            if delta.text:
                return delta.text
        raise StopIteration

    async def __anext__(self) -> str:
        async for delta in self.deltas():
            if delta.text:
                return delta.text
        raise StopAsyncIteration

    def deltas(self) -> Deltas:
        """The same stream, with all that each token adds: reasoning, pieces of tool calls, log-probabilities."""
        return Deltas(self)

    def close(self) -> None:
        """Stops generating, and gives the request's place to the next. Any thread may call it."""
        self._closed = True
        self._job.end()
        self._engine.wake()

    def finish(self) -> Completion:
        """Waits for the rest."""
        try:
            self._job.whole = True
            for _ in self.deltas():
                pass
        except BaseException:
            self.close()
            raise
        return self.completion

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self) -> None:
        if not self._submitted:
            self._submitted = True
            self._engine.submit([self._job])

    def _take(self) -> Delta | None:
        job = self._job
        if job.outbox and not self._closed:
            self.completion.cached_tokens = job.cached_tokens
            extend(self.completion, delta := job.outbox.popleft())
            return delta
        if job.error and not self._closed:
            self._closed = True
            raise job.error
        return None


class Deltas(Iterator[Delta], AsyncIterator[Delta]):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __next__(self) -> Delta:
        stream = self._stream
        if not stream._job.ready:
            try:
                stream._submit()
                stream._engine.wait(stream._job)
            except BaseException:  # a reader that is interrupted takes its request with it
                stream.close()
                raise
        if (delta := stream._take()) is None:
            raise StopIteration
        return delta

    async def __anext__(self) -> Delta:
        import asyncio  # takes longer than a token, and a program that gets here has it already

        stream, job = self._stream, self._stream._job
        while not job.ready:
            try:
                stream._submit()
                changed = asyncio.Event()
                job.listener = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
                stream._engine.attend()
                if not job.ready:
                    await changed.wait()
            except BaseException:  # and so does one that is cancelled
                stream.close()
                raise
        if (delta := stream._take()) is None:
            raise StopAsyncIteration
        return delta


def finish_all(streams: Sequence[Stream]) -> list[Completion]:
    """Runs them together. If one fails, the others are stopped."""
    try:
        for stream in streams:
            stream._job.whole = True
            stream._submit()
        return [stream.finish() for stream in streams]
    finally:
        for stream in streams:
            stream.close()
