"""`Stream`: the caller's handle on a request, which reads its output while it is generated."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Self

from ggjit.engine.engine import Engine
from ggjit.engine.outputs import Completion, Delta, add_delta
from ggjit.engine.request import Request


class Stream(Iterator[str], AsyncIterator[str]):
    """Text as it is generated, in whole characters, for `for` or `async for`. Work begins with the first read.

    `completion` holds what has been read so far.
    """

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request, self._submitted, self._closed = engine, request, False, False
        self.completion = Completion(prompt_tokens=request.prompt_tokens)
        weakref.finalize(self, engine.drop, request).atexit = False

    def __repr__(self) -> str:
        state = "finished" if self.completion.finish_reason else "closed" if self._closed else "open"
        return f"<Stream ({state}), read so far: {self.completion.text!r}>"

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
        self._engine.cancel(self._request)

    def finish(self) -> Completion:
        """Waits for the rest."""
        try:
            self._request.final_only = True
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
            self._engine.submit([self._request])

    def _take(self) -> Delta | None:
        request = self._request
        if request.outputs and not self._closed:
            self.completion.cached_tokens = request.cached_tokens
            add_delta(self.completion, delta := request.outputs.popleft())
            return delta
        if request.error and not self._closed:
            self._closed = True
            raise request.error
        return None


class Deltas(Iterator[Delta], AsyncIterator[Delta]):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __next__(self) -> Delta:
        stream = self._stream
        if not stream._request.ready:
            try:
                stream._submit()
                stream._engine.wait(stream._request)
            except BaseException:  # interrupting the reader aborts its request
                stream.close()
                raise
        if (delta := stream._take()) is None:
            raise StopIteration
        return delta

    async def __anext__(self) -> Delta:
        import asyncio  # slow to import, and a program that gets here has it already

        stream, request = self._stream, self._stream._request
        while not request.ready:
            try:
                stream._submit()
                changed = asyncio.Event()
                request.listener = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
                stream._engine.start_background_loop()
                if not request.ready:
                    await changed.wait()
            except BaseException:  # so does cancelling its task
                stream.close()
                raise
        if (delta := stream._take()) is None:
            raise StopAsyncIteration
        return delta


def finish_all(streams: Sequence[Stream]) -> list[Completion]:
    """Runs new streams of one model in shared batches. If one fails, the others are stopped."""
    try:
        for stream in streams:
            stream._request.final_only = stream._submitted = True
        if streams:
            streams[0]._engine.submit([stream._request for stream in streams])
        return [stream.finish() for stream in streams]
    finally:
        for stream in streams:
            stream.close()
